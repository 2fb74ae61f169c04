"""Large sorts go to XLA. A stable order is unique, so it finds the one that the radix sort would."""

from dataclasses import dataclass
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes


@dataclass(frozen=True, slots=True, eq=False)
class Sort(ir.Op):
    """Puts `order` in the stable order of `keys`. Only a split program has one."""

    order: ir.Value
    keys: ir.Value

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.order, self.keys)

    @property
    def reads(self) -> tuple[ir.Value, ...]:
        return self.operands

    @property
    def writes(self) -> tuple[ir.Value, ...]:
        return (self.order,)


class Parts(NamedTuple):
    """What a loop with a `Sorting` works on."""

    sorting: ir.Sorting
    words: ir.Value
    order: ir.Value
    length: ir.Value


def parts_of(op: ir.Op) -> Parts | None:
    """There are none if a pass has changed its count, or has moved its arrays into others."""
    if not isinstance(op, ir.Loop) or (sorting := op.sorting) is None or op.static_count != sorting.passes:
        return None
    free = ir.free_values(op.body)
    arrays = sorted((x for x in free if x.is_buffer), key=lambda x: dtypes.is_signed(x.dtype))
    rows = (x.count for x in op.body.find(ir.Repeat) if x.most == sorting.capacity)
    lengths = {n for n in rows if isinstance(n, ir.Const) or n in free}
    found = [(dtypes.KINDS[x.dtype], x.buffer.size) for x in arrays]
    is_intact = found == [(kind, 2 * sorting.capacity) for kind in "ui"] and len(lengths) == 1
    return Parts(sorting, arrays[0], arrays[1], lengths.pop()) if is_intact else None


def emit(rewriter: ir.Rewriter, parts: Parts, spreading: ir.Spreading) -> Sort:
    """XLA sorts whole arrays, so the elements past the length get the largest key."""
    b, (first, passes, capacity) = rewriter.b, parts.sorting
    words, order, length = rewriter.values(parts[1:])
    keys, places = b.alloc(words.dtype, capacity), b.alloc(order.dtype, capacity)

    def in_row(row: int, i: ir.Value) -> ir.Value:
        return b.op("add", b.index(order, i), row % 2 * capacity)

    def fill(i: ir.Value) -> None:
        exists, word = b.op("lt", b.convert(i, length.dtype), length), b.load(words, in_row(first, i))
        b.store(keys, i, b.op("select", exists, word, dtypes.bounds(words.dtype)[1]))
        b.store(places, i, b.load(order, in_row(first, i)))

    b.map(capacity, fill, spreading=spreading)
    b.emit(sort := Sort(places, keys, location=b.location))
    b.map(
        capacity, lambda i: b.store(order, in_row(first + passes, i), b.load(places, i)), spreading=spreading
    )
    return sort
