"""The IR as text."""

from collections.abc import Iterable, Iterator

from loopax._src.ir import ops
from loopax._src.ir.core import FOREVER, Apply, Block, Buffer, Const, Op, Program, Type, Undef, Value


def show(program: Program) -> str:
    printer = _Printer()
    head = f"{program.name}({printer.declare([*program.indices, *program.params])}):"
    return "\n".join([head, *printer.block(program.body, "  ")])


def name_of(op: Op) -> str:
    return op.kind if isinstance(op, Apply) else type(op).__name__.lower()


def _type(type_: Type) -> str:
    if not isinstance(type_, Buffer):
        return str(type_)
    return f"{type_.kind} {type_.dtype}[{'?' if type_.is_unbounded else type_.size}]"


def _notes(op: Op) -> list[object]:
    """The fields that are not values. Those that are false are left out."""
    match op:
        case ops.Alloc():
            return [op.zeroed and "zeroed"]
        case ops.Store():
            return [op.combine]
        case ops.Copy():
            return [op.start and f"from {op.start}"]
        case ops.Product():
            return [op.adds and "add"]
        case ops.Transfer():
            return ["in" if op.inward else "out"]
        case ops.Check():
            return [f"else {op.failure.error}"]
        case ops.Loop():
            return [op.reverse and "reversed"]
        case ops.Map():
            spreading = op.spreading or ops.Spreading()
            lanes = spreading.lanes > 1 and f"on {spreading.lanes} lanes"
            return [*op.kinds, op.width and f"width {op.width}", lanes, spreading.threads and "on threads"]
        case ops.Push() | ops.Pop():
            return [str(op.label)]
        case ops.Custom():
            return [op.rule.name]
    return []


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.line = 0

    def name(self, value: Value) -> str:
        if isinstance(value, Const):
            return "forever" if value == FOREVER else repr(value.value)
        return "_" if isinstance(value, Undef) else self.names.setdefault(value, f"%{len(self.names)}")

    def list(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def declare(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {_type(value.type)}" for value in values)

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            if op.location and op.location.line != self.line:
                self.line = op.location.line
                yield f"{indent}# {self.line}: {op.location.text.strip()}"
            results = f"{self.declare(op.results)} = " if op.results else ""
            notes = "".join(f" {note}" for note in _notes(op) if note)
            yield f"{indent}{results}{name_of(op)}({self.list(op.operands)}){notes}"
            labels = ("then", "else") if isinstance(op, ops.If) else ("do",)
            for label, region in zip(labels, op.regions, strict=False):
                if region.ops or region.yields:
                    yield f"{indent}{label} {self.declare(region.params)}".rstrip() + ":"
                    yield from self.block(region, indent + "  ")
        if block.yields:
            yield f"{indent}yield {self.list(block.yields)}"
