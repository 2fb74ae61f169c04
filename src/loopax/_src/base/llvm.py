"""Small helpers over `llvmlite.ir` that treat scalars and vectors alike."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import binding
from llvmlite import ir as ll

from loopax._src.base.instructions import Builder, typed

I1, I8, I16, I32, I64 = (ll.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ll.FloatType(), ll.DoubleType()
PTR, VOID = ll.PointerType(), ll.VoidType()


def lanes_of(type_: ll.Type) -> int:
    return type_.count if isinstance(type_, ll.VectorType) else 1


def element_of(type_: ll.Type) -> ll.Type:
    return type_.element if isinstance(type_, ll.VectorType) else type_


_vector = functools.cache(ll.VectorType)  # a type remembers its text


def vector_of(element: ll.Type, lanes: int) -> ll.Type:
    return _vector(element, lanes) if lanes > 1 else element


def like(type_: ll.Type, element: ll.Type) -> ll.Type:
    """`element`, with as many lanes as `type_` has."""
    return vector_of(element, lanes_of(type_))


class _Text(ll.Value):
    """A vector constant, spelt out once: llvmlite would format each lane at each use."""

    def __init__(self, type_: ll.Type, text: str) -> None:
        self.type, self.text = type_, text

    def get_reference(self) -> str:
        return self.text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def constant(type_: ll.Type, value: float) -> ll.Value:
    """`value` in every lane."""
    scalar = ll.Constant(element_of(type_), value)
    return scalar if lanes_of(type_) == 1 else _Text(type_, f"splat ({scalar})")


def constants(element: ll.Type, values: Sequence[int]) -> ll.Value:
    return _constants(element, tuple(values))


@functools.lru_cache(maxsize=1024)
def _constants(element: ll.Type, values: tuple[int, ...]) -> ll.Value:
    text = ", ".join(f"{element} {value}" for value in values)
    return _Text(ll.VectorType(element, len(values)), f"<{text}>")


def splat(b: ll.IRBuilder, value: ll.Value, lanes: int) -> ll.Value:
    """`value` in each of `lanes` lanes, unless it is a vector already."""
    if lanes == 1 or isinstance(value.type, ll.VectorType):
        return value
    type_ = vector_of(value.type, lanes)
    if isinstance(value, ll.Constant):
        return _Text(type_, f"splat ({value})")
    first = b.insert_element(_Text(type_, "poison"), value, I32(0))
    return shuffle(b, first, first, [0] * lanes)


def shuffle(b: ll.IRBuilder, x: ll.Value, y: ll.Value, picks: Sequence[int]) -> ll.Value:
    """The lanes that `picks` names, where those of `y` follow those of `x`."""
    operands = (x, y, constants(I32, picks))
    return instruction(b, _vector(x.type.element, len(picks)), "shufflevector", *operands)


class _Instruction(ll.Instruction):
    def descr(self, buf: list[str]) -> None:
        operands = ", ".join(f"{operand.type} {operand.get_reference()}" for operand in self.operands)
        buf.append(f"{self.opname} {operands}\n")


def instruction(b: ll.IRBuilder, result: ll.Type, opname: str, *operands: ll.Value) -> ll.Value:
    """An instruction that lists its operands with their types, for those that llvmlite lacks on vectors."""
    if isinstance(b, Builder):
        return b.pure(result, f"{opname} {', '.join(map(typed, operands))}")
    made = _Instruction(b.block, result, opname, operands)
    b._insert(made)
    return made


def offset(b: ll.IRBuilder, pointer: ll.Value, element: ll.Type, index: ll.Value) -> ll.Value:
    """The address `index` elements on, or a vector of addresses for a vector of indices."""
    return instruction(b, like(index.type, PTR), f"getelementptr {element},", pointer, index)


def stack(b: ll.IRBuilder, type_: ll.Type, align: int | None = None) -> ll.Value:
    """The address of a variable in the function's frame."""
    entry = b.function.entry_basic_block
    slot = ll.AllocaInstr(entry, type_, None, "")
    slot.type, slot.align = PTR, align
    entry.instructions.insert(0, slot)
    b.position_at_end(b.block)
    return slot


def phi(b: ll.IRBuilder, *incoming: tuple[ll.Value, ll.Block]) -> ll.Value:
    node = b.phi(incoming[0][0].type)
    for value, block in incoming:
        node.add_incoming(value, block)
    return node


Arm = Callable[[], Sequence[ll.Value] | None]


def choose(
    b: ll.IRBuilder, c: ll.Value, then: Arm, other: Arm, likely: bool | None = None, whole: bool = False
) -> list[ll.Value]:
    """An if and an else, which give values of the same types.

    A `whole` condition stays one branch. LLVM would give its parts one each, and those predict worse.
    """
    first, second, after = (b.append_basic_block() for _ in range(3))
    branch = b.cbranch(c, first, second)
    if likely is not None:
        branch.set_weights([2000, 1] if likely else [1, 2000])
    if whole:
        branch.set_metadata("unpredictable", b.module.add_metadata([]))
    ends = []
    for block, arm in ((first, then), (second, other)):
        b.position_at_end(block)
        ends.append([(value, b.block) for value in list(arm() or ())])
        b.branch(after)
    b.position_at_end(after)
    return [phi(b, *incoming) for incoming in zip(*ends, strict=True)]


@contextlib.contextmanager
def counting(
    b: ll.IRBuilder, start: ll.Value, stop: ll.Value, step: ll.Value | None = None
) -> Iterator[ll.Value]:
    """A loop over range(start, stop, step), as unsigned numbers."""
    before, head, body, after = b.block, *(b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    i = phi(b, (start, before))
    b.cbranch(b.icmp_unsigned("<", i, stop), body, after)
    b.position_at_end(body)
    yield i
    i.add_incoming(b.add(i, step or i.type(1), flags=["nuw"]), b.block)
    b.branch(head)
    b.position_at_end(after)


def hint_loop(latch: ll.Instruction, name: str, *values: ll.Value) -> None:
    """Gives `llvm.loop.<name>` to the loop that the branch `latch` closes."""
    module = latch.module
    hint = module.add_metadata([f"llvm.loop.{name}", *values])
    loop = ll.MDValue(module, [], str(len(module.metadata)))
    loop.operands = (loop, hint)  # a loop's node starts with itself
    latch.set_metadata("llvm.loop", loop)


def resize(b: ll.IRBuilder, x: ll.Value, element: ll.IntType, signed: bool = False) -> ll.Value:
    """The integers `x`, widened or cut to `element`."""
    old, type_ = element_of(x.type).width, like(x.type, element)
    if old == element.width:
        return x
    return b.trunc(x, type_) if old > element.width else (b.sext if signed else b.zext)(x, type_)


def text(module: ll.Module, string: str) -> ll.Value:
    """A C string. llvmlite escapes its bytes."""
    data = bytearray(string.encode(errors="replace").replace(b"\0", b"?") + b"\0")
    variable = ll.GlobalVariable(module, ll.ArrayType(I8, len(data)), module.get_unique_name("text"))
    variable.initializer, variable.linkage, variable.global_constant = (
        variable.value_type(data),
        "private",
        True,
    )
    variable.type = PTR
    return variable


def any_lane(b: ll.IRBuilder, mask: ll.Value) -> ll.Value:
    lanes = lanes_of(mask.type)
    if lanes == 1:
        return mask
    bits = b.bitcast(mask, ll.IntType(lanes))
    return b.icmp_unsigned("!=", bits, bits.type(0))


def call(b: ll.IRBuilder, name: str, result: ll.Type, *args: ll.Value) -> ll.Value:
    """Calls an external function, and declares it on first use."""
    function = b.module.globals.get(name)
    if function is None:
        function = ll.Function(b.module, ll.FunctionType(result, [arg.type for arg in args]), name)
    return b.call(function, args)


def suffix(type_: ll.Type) -> str:
    """How the name of an overloaded intrinsic spells `type_`."""
    element = element_of(type_).intrinsic_name
    return f"v{type_.count}{element}" if isinstance(type_, ll.VectorType) else element


def intrinsic(b: ll.IRBuilder, name: str, *args: ll.Value) -> ll.Value:
    """Calls `llvm.<name>`, whose result has the type of its first argument."""
    return call(b, f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)


def opaque(b: ll.IRBuilder, x: ll.Value) -> ll.Value:
    """The integer `x`, of which LLVM then knows nothing. It costs no instruction."""
    copy = b.asm(ll.FunctionType(x.type, [x.type]), "", "=r,0", [x], side_effect=False)
    copy.attributes.update(("nounwind", "readnone"))
    return copy


def run_pipeline(
    module: binding.ModuleRef, target: binding.TargetMachine, options: binding.PipelineTuningOptions
) -> None:
    builder = binding.create_pass_builder(target, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` does nothing for a pass manager, which would leak 60 KB for each kernel.
    binding.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
