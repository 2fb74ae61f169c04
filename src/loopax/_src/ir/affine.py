"""Indices as sums of multiples of other values."""

from collections import Counter
from collections.abc import Container, Iterable

from loopax._src.base.dtypes import INT32, INT64, DType
from loopax._src.ir.builder import Builder
from loopax._src.ir.core import Block, Const, Program, Value
from loopax._src.ir.ops import Access, Repeat

Terms = Counter[Value | None]
"""The factor of each value. The constant is under None."""


def linear_form(x: Value, within: Container[object] | None = None) -> Terms:
    """The integer `x` as a sum, unless it wraps. Values that are not `within` stay whole."""
    terms: Terms = Counter()
    pending = [(x, 1)]
    for _ in range(64):  # a longer expression stays partly unexpanded
        if not pending:
            break
        x, factor = pending.pop()
        if isinstance(x, Const):
            terms[None] += factor * x.value
        elif within is not None and x not in within:
            terms[x] += factor
        elif op := x.made_by("add", "sub"):
            pending += ((op.args[0], factor), (op.args[1], factor if op.kind == "add" else -factor))
        elif op := x.made_by("checked"):
            pending.append((op.args[1], factor))
        elif op := x.made_by("neg"):
            pending.append((op.args[0], -factor))
        elif (op := x.made_by("mul")) and isinstance(op.args[1], Const):
            pending.append((op.args[0], factor * op.args[1].value))
        elif (op := x.made_by("convert")) and x.dtype in (INT32, INT64) and _is_index(op.args[0]):
            pending.append((op.args[0], factor))
        else:
            terms[x] += factor
    for x, factor in pending:
        terms[x] += factor
    return terms


def _is_index(x: Value) -> bool:
    """The counter of a range whose ends are known only at run time is unsigned."""
    return x.dtype in (INT32, INT64) or (x.op is None and x.dtype.kind == "u" and x.dtype.itemsize >= 4)


def evaluate(b: Builder, terms: Iterable[tuple[Value | None, int]], dtype: DType) -> Value:
    """Emits the sum that `linear_form` describes."""
    total: Value = Const(dtype, 0)
    for x, factor in terms:
        term = Const(dtype, factor) if x is None else b.op("mul", b.convert(x, dtype), factor)
        total = b.op("add", term, total)
    return total


def short_step(op: Access, terms: Terms, counter: Value, varying: Container[object]) -> int | None:
    """How far apart the elements of neighbouring lanes lie, if a few vectors hold them all.

    `terms` are those of the index. It is so for complex numbers, short rows and reversed arrays.
    """
    is_plain = all(x is counter or x not in varying for x in terms) and op.buffer.buffer.size < 2**30
    return (
        terms[counter]
        if is_plain and terms[counter] in (-4, -3, -2, -1, 2, 3, 4) and op.buffer.dtype.itemsize >= 4
        else None
    )


def counts_of(block: Block) -> dict[Value | None, int]:
    """For each counter in `block`, a number that it stays below, where one is known."""
    return {op.counter: op.most for op in block.find(Repeat) if op.most}


def counts_with_grid(program: Program) -> dict[Value | None, int]:
    """The same for a whole program, and for the indices of its grid."""
    return counts_of(program.body) | dict(zip(program.indices, program.extents, strict=True))
