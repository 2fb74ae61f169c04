"""Lists in memory.

Note [Lists]. Such a list is a `Stack`: columns for its items, and a count. So its changes are stores, which
every name for it sees, and names for it meet as those of arrays do. Its items have the type of its family:
see Note [Families] in items.py. One that is itself in memory has no columns of its own: see Note [Pools] in
pools.py.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from loopax._src import ir
from loopax._src.frontend import columns, counts, items, listed, ndarrays, pools
from loopax._src.frontend.arrays import indices, lazy, views
from loopax._src.frontend.columns import Columns
from loopax._src.frontend.context import Birth, Context
from loopax._src.frontend.items import ITEM, Family
from loopax._src.frontend.values import Array, Extent, Length, Num, Stack, Unreachable, most

_START, _COUNT, _CAPACITY = range(3)
_LEAST_CAPACITY = 4


class _Place(NamedTuple):
    columns: Columns
    run: Array  # of a list in a pool: its start, count and capacity; of any other, its count alone

    @property
    def is_pooled(self) -> bool:
        return self.run.shape[0] > 1

    def get(self, cx: Context, what: int) -> ir.Value:
        return lazy.read(cx, self.run, [what * self.is_pooled])

    def set(self, cx: Context, what: int, x: ir.Value | int) -> None:
        lazy.write(cx, self.run, [what * self.is_pooled], indices.value(cx, x))

    def at(self, cx: Context, position: ir.Value) -> ir.Value:
        position = cx.b.convert(position, cx.index)
        return cx.b.op("add", self.get(cx, _START), position) if self.is_pooled else position


def _place(cx: Context, stack: Stack) -> _Place:
    if stack.count is not None:
        return _Place(stack.columns, stack.count)
    pool = pools.of(cx, stack.family.root)
    assert pool.runs is not None and stack.index is not None
    return _Place(pool.fields[ITEM], views.row(cx, pool.runs, [indices.of(cx, stack.index.value)]))


def family_at(cx: Context, site: Hashable) -> Family:
    """Each copy that inlining or unrolling makes of a site learns for itself."""
    number = cx.guesses.next_site(cx.hints, site)
    if number not in cx.hints.families and site in cx.hints.heirs:
        cx.hints.families[number] = cx.hints.heirs.pop(site)
    return items.family(cx, list, number)


def new(cx: Context, family: Family, length: Extent, grows: bool) -> Stack:
    """Its maker must write each item."""
    size, count = length if isinstance(length, int) and not grows else None, indices.count(length)
    if not family.sizes:
        family.sizes, family.first_count = {size}, most(length)
    items.revise(cx, family, first_count=max(family.first_count, most(length)))
    if family.size not in (None, size):
        items.revise(cx, family, sizes={None})
    if family.is_pooled:
        pool = pools.of(cx, family)
        (index, lists), (start, end) = pools.take(cx, pool, 0, 1), pools.take(cx, pool, 1, count)
        assert pool.runs is not None
        columns.reserve(cx, [pool.runs], lists)
        columns.reserve(cx, pool.fields[ITEM], end)
        place = _place(cx, stack := Stack(None, (), Num(index, weak=True), family))
        place.set(cx, _START, start)
        place.set(cx, _CAPACITY, count)
    else:
        own = columns.new(cx, family.fields[ITEM], family.capacity if family.size is None else family.size)
        place = _place(cx, stack := Stack(lazy.new(cx, cx.index, (1,)), own, None, family))
        cx.births[place.run.storage] = Birth(cx.guesses.path, cx.b.scope, len(cx.b.scope.ops), cx.trips)
        if count != 0:
            columns.reserve(cx, own, indices.value(cx, count))
    place.set(cx, _COUNT, count)
    return stack


def of(cx: Context, family: Family, given: Sequence[Any], grows: bool) -> Stack:
    items.learn(cx, family, ITEM, given)
    stack = new(cx, family.root, len(given), grows)
    for k, x in enumerate(given):
        cx.step()
        fill(cx, stack, indices.value(cx, k), x)
    return stack


def extent(cx: Context, stack: Stack) -> Extent:
    """It is static wherever the ops so far leave no doubt."""
    if (size := stack.family.root.size) is not None:
        return size
    if stack.count is not None and (known := counts.exact(cx, stack.count.storage)) is not None:
        return known
    return Length(
        _place(cx, stack).get(cx, _COUNT),
        (stack.count is not None and stack.family.root.capacity) or cx.most_elements,
    )


def length(cx: Context, stack: Stack) -> Any:
    return ndarrays.size(cx, [extent(cx, stack)])


def _learn(cx: Context, stack: Stack, x: Any) -> items.Field:
    family = stack.family.root
    if stack.count is None:
        pools.outlive(cx, family, cx.guesses.path)
        return pools.learn(cx, family, ITEM, x, family.home or ())
    birth = cx.births.get(stack.count.storage)  # unknown, once names for it have met
    return pools.learn(cx, family, ITEM, x, birth.path if birth else ())


def read(cx: Context, stack: Stack, position: ir.Value, takes: bool = False) -> Any:
    """The item at a position that is in range."""
    field = stack.family.root.fields[ITEM]
    if field.type is None:  # nothing is ever put into it, so the check before this fails
        cx.b.check(ir.FALSE, ir.Failure("IndexError", ("this list is empty",)))
        raise Unreachable
    place = _place(cx, stack)
    return columns.read(cx, field, place.columns, place.at(cx, position), takes)


def fill(cx: Context, stack: Stack, position: ir.Value, x: Any) -> None:
    """Gives a place its first item."""
    field, place = _learn(cx, stack, x), _place(cx, stack)
    columns.write(cx, field, place.columns, place.at(cx, position), x)


def replace(cx: Context, stack: Stack, position: ir.Value, x: Any) -> None:
    """Only the library moves an item within its list, and leaves no second name for it there."""
    field, place = _learn(cx, stack, x), _place(cx, stack)
    moves = cx.frames[-1].source.is_library and listed.is_in(x, place.columns)
    listed.check_replacement(cx, field, place.columns, x if moves else None)
    columns.write(cx, field, place.columns, place.at(cx, position), x, moves)


def _resizing(cx: Context, stack: Stack) -> _Place:
    family = stack.family.root
    if family.size is not None:
        items.revise(cx, family, sizes={None})
    return _place(cx, stack)


def append(cx: Context, stack: Stack, x: Any) -> None:
    b, field, place = cx.b, _learn(cx, stack, x), _resizing(cx, stack)
    count = place.get(cx, _COUNT)
    if place.is_pooled:
        listed.check_replacement(cx, field, place.columns)
        b.if_(b.op("eq", count, place.get(cx, _CAPACITY)), lambda: _move(cx, stack, place, count), list)
    else:
        birth = cx.births.get(place.run.storage)
        items.note_addition(cx, stack.family.root, birth and birth.path)
        columns.reserve(cx, place.columns, b.op("add", count, 1))
    columns.write(cx, field, place.columns, place.at(cx, count), x)
    place.set(cx, _COUNT, b.op("add", count, 1))


def _move(cx: Context, stack: Stack, place: _Place, count: ir.Value) -> None:
    capacity = cx.b.op("max", cx.b.op("mul", count, 2), _LEAST_CAPACITY)
    start, end = pools.take(cx, pools.of(cx, stack.family.root), 1, capacity)
    columns.reserve(cx, place.columns, end)
    columns.move(cx, place.columns, place.get(cx, _START), start, count)
    place.set(cx, _START, start)
    place.set(cx, _CAPACITY, capacity)


def pop(cx: Context, stack: Stack) -> Any:
    place = _resizing(cx, stack)
    count = place.get(cx, _COUNT)
    cx.b.check(cx.b.op("lt", 0, count), ir.Failure("IndexError", ("pop from empty list",)))
    listed.check_replacement(cx, stack.family.root.fields[ITEM], place.columns)
    place.set(cx, _COUNT, last := cx.b.op("add", count, -1))
    return read(cx, stack, last, takes=True)


def clear(cx: Context, stack: Stack) -> None:
    place = _resizing(cx, stack)
    listed.check_replacement(cx, stack.family.root.fields[ITEM], place.columns)
    place.set(cx, _COUNT, 0)


def column(cx: Context, stack: Stack) -> Array | None:
    """A view of all the items, if they are plain numbers or arrays."""
    field, place = stack.family.root.fields[ITEM], _place(cx, stack)
    if not isinstance(field.type, items.Kind | items.Rows):
        return None
    (found,) = columns.fitting(cx, field, place.columns)
    return views.along(cx, found, 0, indices.of(cx, place.at(cx, indices.value(cx, 0))), extent(cx, stack))
