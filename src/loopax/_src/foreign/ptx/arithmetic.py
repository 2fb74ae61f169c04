"""Instructions that only compute: arithmetic, comparisons, moves and conversions."""

import functools
import math
import operator
from collections.abc import Callable

from loopax._src.foreign.ptx import floats, integers
from loopax._src.foreign.ptx.floats import PAIRS
from loopax._src.foreign.ptx.frame import Frame, require, split_types
from loopax._src.foreign.ptx.literals import TYPES, PtxError, Type
from loopax._src.foreign.ptx.values import F32, F64, PRED, S32, U32, Value

ROUNDINGS = ("rn", "rz", "rm", "rp")


def _extreme(a: Value, b: Value, name: str) -> Value:
    """Ignores a NaN, and orders -0 below 0."""
    return floats.is_nan(a).select(b, floats.is_nan(b).select(a, a.intrinsic(name, b)))


def _is_subnormal(a: Value) -> Value:
    return a.ne(0.0) & (a.intrinsic("fabs") < floats.smallest(a.type))


# Approximate instructions are computed accurately, which is within their error bounds.
FLOAT: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a.intrinsic("fma", b, c),
    "mad": lambda a, b, c: a.intrinsic("fma", b, c),
    "neg": lambda a: -a,
    "abs": lambda a: a.intrinsic("fabs"),
    "copysign": lambda a, b: b.intrinsic("copysign", a),
    "min": lambda a, b: _extreme(a, b, "minimum"),
    "max": lambda a, b: _extreme(a, b, "maximum"),
    "min.NaN": lambda a, b: a.intrinsic("minimum", b),
    "max.NaN": lambda a, b: a.intrinsic("maximum", b),
    "rcp": lambda a: a.like(1.0) / a,
    "sqrt": lambda a: a.intrinsic("sqrt"),
    "rsqrt": lambda a: a.like(1.0) / a.intrinsic("sqrt"),
    "sin": lambda a: a.intrinsic("sin"),
    "cos": lambda a: a.intrinsic("cos"),
    "tanh": lambda a: a.intrinsic("tanh"),
    "ex2": lambda a: a.intrinsic("exp2"),
    "lg2": lambda a: a.intrinsic("log2"),
    "testp.finite": lambda a: a.intrinsic("fabs") < math.inf,
    "testp.infinite": lambda a: a.intrinsic("fabs").eq(math.inf),
    "testp.number": lambda a: a.eq(a),
    "testp.notanumber": lambda a: a.ne(a),
    "testp.normal": lambda a: (a.intrinsic("fabs") < math.inf) & ~_is_subnormal(a),
    "testp.subnormal": lambda a: _is_subnormal(a),
}
_CONSTRAINED = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rcp": "fdiv", "sqrt": "sqrt"}
_CONSTRAINED |= {"fma": "fma", "mad": "fma"}
_FLOAT_OPTIONS = {*ROUNDINGS, "approx", "full", "ftz", "sat", "relu", *PAIRS}

_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
_FLOAT_COMPARISONS = {name: f"fcmp o{name}" for name in _ORDERS} | {"num": "fcmp ord", "nan": "fcmp uno"}
_FLOAT_COMPARISONS |= {f"{name}u": f"fcmp u{name}" for name in _ORDERS}
_UNSIGNED_COMPARISONS = {"eq": "icmp eq", "ne": "icmp ne"} | {name: f"icmp u{name}" for name in _ORDERS[2:]}
_UNSIGNED_COMPARISONS |= {"lo": "icmp ult", "ls": "icmp ule", "hi": "icmp ugt", "hs": "icmp uge"}
_SIGNED_COMPARISONS = _UNSIGNED_COMPARISONS | {name: f"icmp s{name}" for name in _ORDERS[2:]}


def _parameters(row: Callable[..., Value]) -> tuple[str, ...]:
    return row.__code__.co_varnames[: row.__code__.co_argcount]


def _enter(x: Value, options: list[str]) -> Value:
    """A float operand, ready for arithmetic."""
    if "ftz" not in options or x.type == F64:
        return floats.widen(x)
    return floats.flush(floats.widen(x), x.type)


def _leave(x: Value, type_: Type, options: list[str], mode: str = "rn") -> Value:
    if "sat" in options:
        x = floats.saturate(x)
    if "relu" in options:
        x = (x <= 0.0).select(x.like(0.0), x)
    if "ftz" in options and type_ != F64:
        x = floats.flush(x, type_)
    return x if type_ in (F32, F64) else floats.narrow(x, type_, mode)


def _read_lanes(frame: Frame, texts: tuple[str, ...], name: str) -> list[tuple[Value, ...]]:
    """The operands of type `name`: once, or for each half of a pair."""
    if name in PAIRS:
        return list(zip(*(floats.halves(frame.read(text, U32), PAIRS[name]) for text in texts), strict=True))
    return [tuple(frame.read(text, TYPES[name]) for text in texts)]


def _float(frame: Frame, type_name: str, options: list[str]) -> None:
    opcode, type_ = frame.instruction.opcode, PAIRS.get(type_name) or TYPES[type_name]
    key = ".".join([opcode, *(option for option in options if option not in _FLOAT_OPTIONS)])
    mode = next((option for option in options if option in ROUNDINGS), "rn")
    require(key in FLOAT and (mode == "rn" or (key in _CONSTRAINED and type_ in (F32, F64))))
    require(opcode != "testp" or (type_ in (F32, F64) and len(options) == 1))
    target, *sources = frame.operands(1 + len(_parameters(FLOAT[key])))
    results = []
    for lane in _read_lanes(frame, tuple(sources), type_name):
        args = [_enter(x, options) for x in lane]
        if mode == "rn":
            result = FLOAT[key](*args)
        else:
            result = floats.directed(
                _CONSTRAINED[key], mode, type_, *[args[0].like(1.0)] * (key == "rcp"), *args
            )
        results.append(_leave(result, type_, options))
    frame.write(target, floats.pair(*results) if type_name in PAIRS else results[0])


def _carrying(frame: Frame, type_: Type, options: list[str]) -> None:
    opcode = frame.instruction.opcode
    product = [option for option in options if option != "cc"]
    require(
        opcode[:3] in ("add", "sub", "mad") and product in ([["lo"], ["hi"]] if "mad" in opcode else [[]])
    )
    target, *sources = frame.operands(3 + len(product))
    a, b, *c = (frame.read(source, type_) for source in sources)
    if product:
        a, b = a * b if product == ["lo"] else integers.high(a, b), c[0]
    carry = frame.get(frame.carry) if opcode.endswith("c") else 0
    result, carry = integers.with_carry(a, b, carry, subtract=opcode.startswith("sub"))
    frame.write(target, result)
    if "cc" in options:
        frame.set(frame.carry, carry)


def _integer_pairs(frame: Frame, type_: Type) -> None:
    opcode = frame.instruction.opcode
    require(opcode in ("add", "min", "max") and len(frame.instruction.modifiers) == 1)
    target, *sources = frame.operands(3)
    halves = (floats.halves(frame.read(source, U32), type_) for source in sources)
    frame.write(target, floats.pair(*map(integers.INTEGER[opcode], *halves)))


def compute(frame: Frame) -> None:
    opcode = frame.instruction.opcode
    types, options = split_types(frame.instruction)
    if options in (["s16x2"], ["u16x2"]):
        return _integer_pairs(frame, TYPES[options[0].removesuffix("x2")])
    pairs = [option for option in options if option in PAIRS]
    require(len(types) + len(pairs) == 1)
    if pairs or types[0].is_float:
        return _float(frame, pairs[0] if pairs else str(types[0]), options)
    (type_,) = types
    require(type_.bits in (16, 32, 64) or (type_ == PRED and opcode in integers.LOGICAL))
    if "cc" in options or opcode in ("addc", "subc", "madc"):
        return _carrying(frame, type_, options)
    key = ".".join([opcode, *options])
    require(key in integers.INTEGER)
    row = integers.INTEGER[key]
    target, *sources = frame.operands(1 + len(_parameters(row)))
    special = {"n": U32, "k": U32, "w": Type(type_.kind, 2 * type_.bits)}
    args = [
        frame.read(text, special.get(p, type_)) for text, p in zip(sources, _parameters(row), strict=True)
    ]
    frame.write(target, row(*args))


def _dot(frame: Frame) -> None:
    types, options = split_types(frame.instruction)
    forms = {"dp4a": (4, 0), "dp2a.lo": (2, 0), "dp2a.hi": (2, 2)}
    key = ".".join([frame.instruction.opcode, *options])
    require(key in forms and len(types) == 2 and {*types} <= {U32, S32})
    target, a, b, c = frame.operands(4)
    args = frame.read(a, types[0]), frame.read(b, types[1]), frame.read(c, S32)
    frame.write(target, integers.dot(*args, *forms[key]))


def _compare(frame: Frame) -> None:
    """`setp` and `set`."""
    modifiers = frame.instruction.modifiers
    names = [name for name in modifiers if name in TYPES or name in PAIRS]
    options = [name for name in modifiers if name not in names]
    test, *combiners = [option for option in options if option != "ftz"] or [""]
    require(len(names) == (2 if frame.instruction.opcode == "set" else 1))
    type_ = PAIRS.get(names[-1]) or TYPES[names[-1]]
    tests = _SIGNED_COMPARISONS if type_.kind == "s" else _UNSIGNED_COMPARISONS
    tests = _FLOAT_COMPARISONS if type_.is_float else tests
    require(test in tests and combiners in ([], ["and"], ["or"], ["xor"]))
    target, left, right, *other = frame.operands(3 + len(combiners))
    outcomes = []
    for lane in _read_lanes(frame, (left, right), names[-1]):
        a, b = (_enter(x, options) for x in lane) if type_.is_float else lane
        outcomes.append(a.apply(tests[test], b))
    if "|" in target and len(outcomes) == 1:
        outcomes.append(~outcomes[0])
    if combiners:
        outcomes = [integers.LOGICAL[combiners[0]](p, frame.read(other[0], PRED)) for p in outcomes]
    if len(names) == 1:
        for name, outcome in zip(target.split("|"), outcomes, strict=False):
            frame.write(name.strip(), outcome)
        return
    result = PAIRS.get(names[0]) or TYPES[names[0]]
    true = frame.code.bits(result, {F32: 0x3F800000, floats.F16: 0x3C00, floats.BF16: 0x3F80}.get(result, -1))
    values = [outcome.select(true, 0) for outcome in outcomes]
    frame.write(target, floats.pair(*values) if names[-1] in PAIRS else values[0])


def _select(frame: Frame) -> None:
    """`selp` and `slct`."""
    types, options = split_types(frame.instruction)
    by_sign = frame.instruction.opcode == "slct"
    require(len(types) == 1 + by_sign and options in ([], ["ftz"]) and types[1:] in ([], [S32], [F32]))
    target, yes, no, test = frame.operands(4)
    condition = frame.read(test, types[1] if by_sign else PRED)
    if by_sign:
        condition = (_enter(condition, options) if types[1] == F32 else condition) >= 0
    frame.write(target, condition.select(frame.read(yes, types[0]), frame.read(no, types[0])))


def _move(frame: Frame) -> None:
    types, options = split_types(frame.instruction)
    require(len(types) == 1 and options in ([], ["v2"], ["v4"]))
    (type_,) = types
    targets, sources = map(frame.elements, frame.operands(2))
    if len(targets) == len(sources):
        values = [frame.read(source, type_) for source in sources]
    else:
        parts = max(len(targets), len(sources))
        if min(len(targets), len(sources)) > 1 or parts not in (2, 4) or type_.bits < 8 * parts:
            raise PtxError("its operands do not match")
        whole, part = Type("b", type_.bits), Type("b", type_.bits // parts)
        if len(targets) == 1:
            pieces = (frame.read(source, part).to(whole) << i * part.bits for i, source in enumerate(sources))
            values = [functools.reduce(operator.or_, pieces)]
        else:
            packed = frame.read(sources[0], whole)
            values = [(packed >> i * part.bits).to(part) for i in range(parts)]
    for target, value in zip(targets, values, strict=True):
        frame.write(target, value)


def _to_integer(x: Value, type_: Type, options: list[str]) -> Value:
    if x.type in (F32, F64):
        # A GPU turns NaN into 0 only from a narrow float to a narrow integer.
        nan = 1 << type_.bits - 1 if 64 in (x.type.bits, type_.bits) else 0
        return floats.is_nan(x).select(x.code.bits(type_, nan), x.to(type_))
    if "sat" in options:
        top = 2 ** (type_.bits - (type_.kind == "s"))
        x = x.to(Type("s", 128)).max(-top if type_.kind == "s" else 0).min(top - 1)
    return x.to(type_)


def _convert_one(x: Value, type_: Type, options: list[str]) -> Value:
    source = x.type
    mode = next((option for option in options if option in floats.TO_INTEGRAL), "rn")
    if source.is_float:
        x = _enter(x, options if source == F32 else [])
        if integral := next((option[:2] for option in options if option in _INTEGRAL_ROUNDINGS), None):
            x = x.intrinsic(floats.TO_INTEGRAL[integral])
    if not type_.is_float and type_ != floats.TF32:
        return _to_integer(x.to(F32) if source.is_float and source.bits == 16 else x, type_, options)
    exact = type_ if type_ in (F32, F64) else F64
    if mode in ROUNDINGS[1:] and not source.is_float:
        x = floats.directed("sitofp" if source.kind == "s" else "uitofp", mode, exact, x)
    elif mode in ROUNDINGS[1:] and exact.bits < x.type.bits:
        x = floats.directed("fptrunc", mode, exact, x)
    x = x.to(exact)
    if "satfinite" in options and type_ != exact:
        x = x.intrinsic("minimum", floats.largest(type_)).intrinsic("maximum", -floats.largest(type_))
    return _leave(x, type_, [o for o in options if o != "ftz" or type_ == F32], mode)


_INTEGRAL_ROUNDINGS = {f"{mode}i" for mode in ROUNDINGS}
_CONVERT_OPTIONS = {*floats.TO_INTEGRAL, *_INTEGRAL_ROUNDINGS, "ftz", "sat", "relu", "satfinite"}


def _convert(frame: Frame) -> None:
    modifiers = frame.instruction.modifiers
    names = [name for name in modifiers if name not in _CONVERT_OPTIONS]
    results = TYPES | PAIRS | {"tf32": floats.TF32}
    require(len(names) == 2 and names[0] in results and names[1] in TYPES)
    result, source = results[names[0]], TYPES[names[1]]
    require(8 <= result.bits <= 64 and 8 <= source.bits <= 64)
    target, *sources = frame.operands(3 if names[0] in PAIRS else 2)
    values = [_convert_one(frame.read(text, source), result, list(modifiers)) for text in sources]
    frame.write(target, floats.pair(values[1], values[0]) if names[0] in PAIRS else values[0])


INSTRUCTIONS: dict[str, Callable[[Frame], None]] = {
    **{key.partition(".")[0]: compute for key in (*FLOAT, *integers.INTEGER, "addc", "subc", "madc")},
    "dp4a": _dot,
    "dp2a": _dot,
    "setp": _compare,
    "set": _compare,
    "selp": _select,
    "slct": _select,
    "mov": _move,
    "cvt": _convert,
}
