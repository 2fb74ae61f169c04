"""Instructions that address memory: loads, stores, atomics and conversions of addresses."""

from collections.abc import Callable

from loopax._src.foreign.ptx import floats, races
from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx.floats import PAIRS
from loopax._src.foreign.ptx.frame import Frame, require, split_types
from loopax._src.foreign.ptx.literals import PtxError, Type
from loopax._src.foreign.ptx.parser import Variable
from loopax._src.foreign.ptx.program import is_polling
from loopax._src.foreign.ptx.values import F32, PRED, U32, U64, Value, spell

_SPACES = {space: space for space in ("global", "shared", "local", "const", "param")}
_SPACES |= {"shared::cta": "shared", "param::entry": "param", "param::func": "param"}
_ORDERINGS = {"acquire", "release", "acq_rel", "sc"}
_HINTS = {"weak", "volatile", "relaxed", "cta", "gpu", "sys", "gl", *_ORDERINGS}
_HINTS |= {"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "noftz"}
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}


def _add(old: Value, x: Value) -> Value:
    if old.type in (floats.F16, floats.BF16):
        return floats.narrow(floats.widen(old) + floats.widen(x), old.type)
    return old + x


ATOMICS: dict[str, Callable[..., Value]] = {
    "add": _add,
    "and": lambda old, x: old & x,
    "or": lambda old, x: old | x,
    "xor": lambda old, x: old ^ x,
    "min": lambda old, x: old.min(x),
    "max": lambda old, x: old.max(x),
    "inc": lambda old, x: (old < x).select(old + 1, 0),
    "dec": lambda old, x: (old.eq(0) | (old > x)).select(x, old - 1),
    "exch": lambda old, x: x,
    "cas": lambda old, expected, x: old.eq(expected).select(x, old),
}


def _decode(frame: Frame) -> tuple[list[Type], str, list[str]]:
    """The types, the address space ("" for generic) and whatever else matters on a CPU."""
    types, options = split_types(frame.instruction)
    space = next((_SPACES[option] for option in options if option in _SPACES), "")
    rest = [o for o in options if o not in _SPACES and o not in _HINTS and not o.startswith(("L1::", "L2::"))]
    return types, space, rest


def _generic(address: Value, space: str) -> Value:
    return address.to(U32).to(U64) + (m.WINDOWS[space] << m.REGION_BITS) if space in m.WINDOWS else address


def _locate(frame: Frame, text: str, space: str, size: int, kind: int) -> Value:
    """The checked host address of an operand such as `[%rd1+4]`."""
    inner = text[1:-1].strip() if text.startswith("[") and text.endswith("]") else text
    symbol, offset = frame.symbol(inner)
    if isinstance(symbol, Variable) and symbol.space in ("local", "param"):
        if 0 <= offset <= symbol.size - size:
            return frame.home(symbol).at(offset) if offset else frame.home(symbol)
        frame.fail(f"it reaches outside the {symbol.size} bytes of its variable.")
        return frame.saved
    if isinstance(symbol, Variable) and symbol.space != "reg":
        space = symbol.space
    address = frame.address_of(symbol) if symbol else frame.read(inner, U64)
    address = address + offset if offset else address
    pointer = frame.checked(frame.machine.locate(space, address, size, kind != races.READS, frame.site()))
    if frame.machine.launch.finds_races and {"nc", "relaxed", "volatile"}.isdisjoint(
        frame.instruction.modifiers
    ):
        races.watch(frame, _generic(address, space), size, kind)
    return pointer


def _fence(frame: Frame) -> None:
    frame.code.do("fence seq_cst")


def _load_or_store(frame: Frame) -> None:
    types, space, rest = _decode(frame)
    instruction, is_store = frame.instruction, frame.instruction.opcode == "st"
    require(len(types) == 1 and types[0] != PRED and (not rest or (len(rest) == 1 and rest[0] in _VECTORS)))
    first, second, *_ = frame.operands(2, 2 + ("L2::cache_hint" in instruction.modifiers))
    address, elements = (first, frame.elements(second)) if is_store else (second, frame.elements(first))
    if len(elements) != (_VECTORS[rest[0]] if rest else 1):
        raise PtxError("its vector has the wrong length")
    # Taking turns here lets a thread spin on a flag, and keeps old warp-synchronous code in step.
    if volatile := is_polling(instruction):
        frame.suspend()
    size = types[0].bits // 8
    pointer = _locate(frame, address, space, size * len(elements), races.WRITES if is_store else races.READS)
    if "release" in instruction.modifiers:
        _fence(frame)
    for i, element in enumerate(elements):
        place = pointer.at(i * size) if i else pointer
        if is_store:
            place.store(frame.read(element, types[0]), volatile)
        else:
            frame.write(element, place.load(types[0], volatile))
    if "acquire" in instruction.modifiers:
        _fence(frame)


def _update(pointer: Value, bits: Type, change: Callable[[Value], Value]) -> tuple[Value, Value]:
    """Replaces the word at `pointer` atomically, and gives its old and new values."""
    code, align = pointer.code, f"align {bits.bits // 8}"
    with code.loop() as done:
        old = code.emit(bits, f"load atomic {spell(bits)}, {pointer} monotonic, {align}")
        new = change(old)
        outcome = code.emit(bits, f"cmpxchg {pointer}, {old}, {new} seq_cst monotonic, {align}")
        code.jump_if(code.emit(PRED, f"extractvalue {{{spell(bits)}, i1}} {outcome.name}, 1"), done)
    return old, new


def _atomic(frame: Frame) -> None:
    types, space, rest = _decode(frame)
    pairs = [PAIRS[option] for option in rest if option in PAIRS]
    names = [option for option in rest if option not in PAIRS]
    require(len(types + pairs) == 1 and len(names) == 1 and names[0] in ATOMICS)
    type_, name = U32 if pairs else types[0], names[0]
    require(16 <= type_.bits <= 64 and (name in ("add", "exch") or not (pairs or type_.is_float)))
    has_result = frame.instruction.opcode == "atom"
    operands = frame.operands(has_result + 2 + (name == "cas"))
    pointer = _locate(frame, operands[has_result], space, type_.bits // 8, races.UPDATES)
    values = [frame.read(text, type_) for text in operands[has_result + 1 :]]
    bits = Type("u", type_.bits)

    def change(old: Value) -> Value:
        if pairs:
            return floats.pair(*map(_add, floats.halves(old, pairs[0]), floats.halves(values[0], pairs[0])))
        if type_ == F32 and name == "add" and space == "global":  # which a GPU flushes, unlike shared memory
            return floats.flush(floats.flush(old.view(F32)) + floats.flush(values[0])).view(bits)
        return ATOMICS[name](old.view(type_), *values).view(bits)

    if space == "shared":  # a block runs on one core
        old = pointer.load(bits)
        pointer.store(new := change(old))
    else:
        old, new = _update(pointer, bits, change)
    if has_result:
        frame.write(operands[0], old.view(type_))
        if frame.program.uses[frame.function].reads_result(frame.instruction):
            with frame.when(old.eq(new)):  # it changed nothing, so it may be spinning on a lock
                frame.suspend()


def _convert_address(frame: Frame) -> None:
    types, space, rest = _decode(frame)
    require(space and types == [U64] and rest in ([], ["to"]))
    target, source = frame.operands(2)
    address = frame.read(source, U64)
    frame.write(
        target, address - (m.WINDOWS.get(space, 0) << m.REGION_BITS) if rest else _generic(address, space)
    )


def _is_in_space(frame: Frame) -> None:
    types, space, rest = _decode(frame)
    require(space and not types and not rest)
    target, source = frame.operands(2)
    region = frame.read(source, U64) >> m.REGION_BITS
    frame.write(target, region.eq(m.WINDOWS[space]) if space in m.WINDOWS else region >= m.GLOBAL)


INSTRUCTIONS: dict[str, Callable[[Frame], None]] = {
    "ld": _load_or_store,
    "ldu": _load_or_store,
    "st": _load_or_store,
    "atom": _atomic,
    "red": _atomic,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "membar": _fence,
    "fence": _fence,
    "prefetch": lambda frame: None,
    "prefetchu": lambda frame: None,
}
