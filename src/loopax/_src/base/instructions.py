"""A quicker `IRBuilder`. llvmlite takes as long to build and print an instruction as LLVM to optimise it."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir as ll

_I1 = ll.IntType(1)
_EQUALITIES, _ORDERS = {"==": "eq", "!=": "ne"}, {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


class _Line(ll.Instruction):
    """An instruction that is spelt out when it is made, and never changes."""

    def __init__(self, type_: ll.Type, reference: str, text: str) -> None:
        self.type, self.reference, self.text = type_, reference, text

    def get_reference(self) -> str:
        return self.reference

    @property
    def function_type(self) -> ll.Type:
        return self.type.pointee

    def __str__(self) -> str:
        return self.text


def typed(x: ll.Value) -> str:
    return f"{x.type} {x.get_reference()}"


def _binary(opname: str) -> Callable[..., ll.Value]:
    def build(b: "Builder", x: ll.Value, y: ll.Value, name: str = "", flags: Sequence[str] = ()) -> ll.Value:
        return b.pure(x.type, f"{' '.join((opname, *flags))} {typed(x)}, {y.get_reference()}")

    return build


def _cast(opname: str) -> Callable[..., ll.Value]:
    def build(b: "Builder", x: ll.Value, type_: ll.Type) -> ll.Value:
        return x if x.type == type_ else b.pure(type_, f"{opname} {typed(x)} to {type_}")

    return build


def _comparison(sign: str) -> Callable[..., ll.Value]:
    def build(b: "Builder", relation: str, x: ll.Value, y: ll.Value) -> ll.Value:
        name = _EQUALITIES.get(relation) or sign + _ORDERS[relation]
        type_ = ll.VectorType(_I1, x.type.count) if isinstance(x.type, ll.VectorType) else _I1
        return b.pure(type_, f"icmp {name} {typed(x)}, {y.get_reference()}")

    return build


class Builder(ll.IRBuilder):
    """It is the only builder of its function, and adds only to the ends of blocks. LLVM checks the types."""

    def __init__(self, block: ll.Block) -> None:
        super().__init__(block)
        self._count = 0
        self._known: dict[tuple[int, str], ll.Value] = {}

    def _line(self, type_: ll.Type, text: str) -> ll.Value:
        self._count += 1
        self._insert(line := _Line(type_, reference := f'%"v{self._count}"', f"{reference} = {text}"))
        return line

    def _insert(self, instruction: ll.Instruction) -> None:
        if self.debug_metadata is not None and isinstance(instruction, _Line):
            instruction.text += f", !dbg {self.debug_metadata.get_reference()}"
            instruction.metadata = {}
        super()._insert(instruction)

    def pure(self, type_: ll.Type, text: str) -> ll.Value:
        """An instruction with no effect, unless the block has it already. Most addresses repeat."""
        if (line := self._known.get(key := (id(self._block), text))) is None:
            line = self._known[key] = self._line(type_, text)
        return line

    add, sub, mul, shl, lshr, ashr = map(_binary, ("add", "sub", "mul", "shl", "lshr", "ashr"))
    and_, or_, xor = map(_binary, ("and", "or", "xor"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    sext, zext, trunc, bitcast = map(_cast, ("sext", "zext", "trunc", "bitcast"))
    icmp_signed, icmp_unsigned = _comparison("s"), _comparison("u")

    def select(self, c: ll.Value, x: ll.Value, y: ll.Value) -> ll.Value:
        return self.pure(x.type, f"select {typed(c)}, {typed(x)}, {typed(y)}")

    def insert_element(self, vector: ll.Value, x: ll.Value, lane: ll.Value) -> ll.Value:
        return self.pure(vector.type, f"insertelement {typed(vector)}, {typed(x)}, {typed(lane)}")

    def extract_element(self, vector: ll.Value, lane: ll.Value) -> ll.Value:
        return self.pure(vector.type.element, f"extractelement {typed(vector)}, {typed(lane)}")

    def load(self, pointer: ll.Value, align: int | None = None, *, typ: Any = None) -> ll.Value:
        typ = pointer.type.pointee if typ is None else typ
        return self._line(typ, f"load {typ}, {typed(pointer)}{_alignment(align)}")

    def store(self, x: ll.Value, pointer: ll.Value, align: int | None = None) -> None:
        self._insert(_Line(None, "", f"store {typed(x)}, {typed(pointer)}{_alignment(align)}"))


def _alignment(align: int | None) -> str:
    return "" if align is None else f", align {align}"
