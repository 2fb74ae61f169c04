"""Reading and storing arrays, which are computed no sooner than they must be.

Note [Lazy arrays]. An operation on arrays emits nothing. It gives an `Expression`, which computes the element
at any index, so whatever reads it fuses with it. The expression reserves a place in the program. When the
array turns out to need memory, the loop that fills it is written there, where its operands still have the
values that they had. That happens when:

- something writes to it, or needs its buffer, as a product or the end of a branch does;
- it is read after a write that may have changed an operand;
- it is read in a loop of the kernel's that began after it, since that loop may write to anything later on;
- its readers together compute so many more elements than it has that storing them is cheaper.

Elements that were computed before that become loads when the trace ends. So nothing has to foresee how
often a name will be read.

A small array is computed at once, into a table of IR values. It is stored by the same rules, or when
something indexes it at run time.

Note [Checks of lazy arrays]. Computing an element may fail, as in x[indices], and a reader may skip it. So
such an expression starts with a guard: a loop that only runs its checks. A reader that takes every element
in the same block runs those checks anyway, and removes the guard.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError, locate
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import elements, indices, lengths, loops, overlap
from loopax._src.frontend.context import UNBOUNDED, Context
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.layouts import Order
from loopax._src.frontend.values import (
    Access,
    Array,
    Element,
    Expression,
    Index,
    Int,
    Place,
    Shape,
    Storage,
    capacity,
    is_known,
    most,
)

_STORE_COST = 12  # of putting an element in memory, in the units of `Expression.cost`
_LOAD_COST = 1
_MOST_UNROLLED_COST = 100  # of an element; more means that it has a loop
_DEEPEST = 32  # expressions fused into one loop; Python's stack holds them all


ANYTHING = Storage(ir.Buffer(dtypes.BOOL, 0, "out"), ir.Scope(None), None)
"""Among `cx.writes`, it stands for writes that are not known yet."""

# Memory


def new(cx: Context, dtype: Any, shape: Shape, order: Order | None = None, zeroed: bool = False) -> Array:
    buffer, strides = _allocate(cx, dtype, shape, order, zeroed), lengths.strides(cx, shape, dtype, order)
    storage = Storage(buffer.buffer, cx.b.scope, buffer, made=(shape, strides))
    return Array(shape, dtype, storage, 0, strides, Access.MUTABLE)


def growing(cx: Context, dtype: Any, item_shape: tuple[int, ...] = ()) -> Array:
    """An array with as many rows as can be indexed, of which only those that are reserved exist."""
    width = max(capacity(item_shape), 1) * pairs.width(dtype)
    buffer = cx.b.local(_unbounded(cx, dtype), used=indices.value(cx, 0))
    return layouts.whole(buffer, cx.b.scope, (cx.most_elements // width, *item_shape), dtype, Access.MUTABLE)


def reserve(cx: Context, a: Array, count: Int) -> None:
    """Makes the first `count` rows of a `growing` array exist. Those that are new hold garbage."""
    b, width = cx.b, capacity(a.shape[1:]) * pairs.width(a.dtype)
    b.grow(buffer_of(cx, a), b.op("mul", b.convert(indices.value(cx, count), dtypes.INT64), width))


def _unbounded(cx: Context, dtype: Any) -> ir.Buffer:
    on_gpu = min(cx.gpu_capacity * pairs.width(dtype), cx.most_elements)
    return ir.Buffer(pairs.part_dtype(dtype), cx.most_elements, "local", on_gpu)


def _buffer_type(cx: Context, dtype: Any, shape: Shape) -> ir.Buffer:
    return (
        _unbounded(cx, dtype) if layouts.is_packed(shape) else pairs.buffer(dtype, capacity(shape), "local")
    )


def _allocate(cx: Context, dtype: Any, shape: Shape, order: Order | None, zeroed: bool = False) -> ir.Value:
    if not (buffer := _buffer_type(cx, dtype, shape)).is_unbounded:
        require_indices(cx, dtype, shape, buffer.size)
    return cx.b.local(buffer, zeroed, lengths.scalars_used(cx, shape, dtype, order))


def require_indices(cx: Context, dtype: Any, shape: Shape, count: int) -> None:
    """An array needs indices up to `count`."""
    if count * pairs.part_dtype(dtype).itemsize >= limits.MAX_LOCAL_BYTES:
        raise KernelError(
            f"A {dtype} array of shape {tuple(map(most, shape))} is larger than any machine's memory.",
            "Check the numbers that give its shape.",
        )
    if not dtypes.holds(cx.index, 0, count):
        cx.hints.is_wide = True
        raise Retrace


def _addresses(cx: Context, a: Array, index: Index) -> list[tuple[ir.Value, Any]]:
    """The buffer and the offset of each part of an element."""
    buffer, offset = buffer_of(cx, a), indices.dot(cx, a.offset, index, a.strides)
    return [(buffer, indices.advance(cx, offset, k, 1)) for k in range(pairs.width(a.dtype))]


def _load(cx: Context, a: Array, index: Index) -> Element:
    return elements.element([cx.b.load(*address) for address in _addresses(cx, a, index)])


def _store(cx: Context, a: Array, index: Index, x: Element) -> None:
    for address, part in zip(_addresses(cx, a, index), elements.parts(x), strict=True):
        cx.b.store(*address, part)


def write(cx: Context, a: Array, index: Index, x: Element) -> None:
    _store(cx, a, index, x)
    cx.writes.append(a.storage)


def fill(
    cx: Context, target: Array, x: Array, combine: Callable[[Element, Element], Element] | None = None
) -> None:
    """Writes every element of `x` to `target`, converted, or `combine(old, new)` in its place.

    A write may change `x` only at its own index.
    """
    buffer_of(cx, target)

    def move(index: Index) -> None:
        new = read(cx, x, index)
        new = combine(_load(cx, target, index), new) if combine else new
        _store(cx, target, index, elements.convert(cx.b, new, target.dtype))

    _remove(guards_of(cx, x))
    loops.each(cx, target.shape, move, layouts.order_of(target))
    cx.writes.append(target.storage)


def initialize(cx: Context, target: Array, x: Array) -> None:
    """`fill`, for a target that is all of a new buffer. A copy of consecutive elements is one op."""
    while (e := x.storage.expression) and e.is_copy and x.at is None and not _is_stale(cx, e):
        if x.dtype not in (target.dtype, e.operands[0].dtype):  # it would take two conversions
            break
        x = e.operands[0]
    alike = is_known(x.shape + target.shape) and pairs.width(x.dtype) == pairs.width(target.dtype)
    if x.storage.buffer and alike and isinstance(x.offset, int) and layouts.has_strides(x, target.strides):
        cx.b.copy(buffer_of(cx, target), x.storage.buffer, x.offset)
    else:
        fill(cx, target, x)


def evaluate(cx: Context, x: Array, order: Order | None = None) -> Array:
    """A copy of `x` in new memory, made here."""
    result = new(cx, x.dtype, x.shape, order)
    initialize(cx, result, x)
    return result


def buffer_of(cx: Context, a: Array) -> ir.Value:
    """The buffer of `a`. If it has none yet, it is stored at the place where it was defined."""
    storage = a.storage
    if (e := storage.expression) is not None:
        if e.emitted:  # the loads that replace them will ask nothing of its operands
            _forget_evaluations(e)
        _remove(e.guards)
        with cx.resuming(e.place):
            try:
                buffer = _allocate(cx, e.array.dtype, e.array.shape, e.order)
            except KernelError as error:
                raise locate(error, e.place.slot.location) from None
            target = dataclasses.replace(e.array, storage=Storage(storage.type, cx.b.scope, buffer))
            initialize(cx, target, e.operands[0] if e.is_copy else dataclasses.replace(e.array, at=e.at))
        storage.buffer, storage.expression = buffer, None
        cx.reloads.update((x, (buffer, part, index, e.array.strides)) for x, part, index in e.inlined)
    assert storage.buffer is not None
    return storage.buffer


# Expressions


def define(cx: Context, shape: Shape, dtype: Any, e: Expression, order: Order | None = None) -> Array:
    """A new array, with the elements of `e`. The cost of `e` does not count its operands yet."""
    if is_small(shape):
        _remove(e.guards)
        if e.cost > _MOST_UNROLLED_COST and capacity(shape) > 3:
            array = new(cx, dtype, shape, order)
            loops.each_in_one_map(cx, shape, lambda index: _store(cx, array, index, e.at(index)))
            return array
        found = []
        for index in _indices(shape):
            cx.step()
            found.append(e.at(index))
        return table(cx, shape, dtype, found, order)
    e.cost += sum(map(cost_of, e.operands))
    e.depth = 1 + max((x.storage.expression.depth for x in e.operands if x.storage.expression), default=0)
    array = _pending(cx, shape, dtype, e, order)
    if e.depth > _DEEPEST:
        buffer_of(cx, array)
    return array


def _pending(cx: Context, shape: Shape, dtype: Any, e: Expression, order: Order | None) -> Array:
    require_indices(cx, dtype, shape, max((n for n in shape if isinstance(n, int)), default=0))
    storage = Storage(_buffer_type(cx, dtype, shape), cx.b.scope, None, e)
    strides, e.order = lengths.strides(cx, shape, dtype, order), order
    storage.made = shape, strides
    e.array, e.place = Array(shape, dtype, storage, 0, strides, Access.MUTABLE, None, e.guards), cx.reserve()
    return e.array


def _indices(shape: Shape) -> Iterator[Index]:
    return itertools.product(*map(range, shape))


def is_small(shape: Shape) -> bool:
    return is_known(shape) and capacity(shape) <= limits.SMALL


def cost_of(a: Array) -> int:
    return a.storage.expression.cost if a.storage.expression else _LOAD_COST


def table(
    cx: Context, shape: Shape, dtype: Any, found: Sequence[Element], order: Order | None = None
) -> Array:
    """An array of values that exist already, in row-major order."""
    if len(set(found)) == 1:
        return full(cx, shape, dtype, found[0], order)
    if not is_small(shape):
        array = new(cx, dtype, shape, order)
        for index, x in zip(_indices(shape), found, strict=True):
            _store(cx, array, index, x)
        return array

    def at(index: Index) -> Element:
        if all(isinstance(i, int) and 0 <= i < n for i, n in zip(index, shape, strict=True)):
            return found[indices.ravel(cx, index, shape)]  # type: ignore[index]
        return _load(cx, array, index)

    array = _pending(cx, shape, dtype, Expression(at), order)
    return array


def full(cx: Context, shape: Shape, dtype: Any, x: Element, order: Order | None = None) -> Array:
    return _pending(cx, shape, dtype, Expression(lambda _: x), order)


def scalar(cx: Context, x: Element) -> Array:
    return full(cx, (), elements.dtype_of(x), x)


def copy(cx: Context, a: Array, dtype: Any = None, order: Order | None = None) -> Array:
    """A new array with the elements that `a` has now."""
    dtype = a.dtype if dtype is None else dtype

    def at(index: Index) -> Element:
        return elements.convert(cx.b, read(cx, a, index), dtype)

    e = Expression(at, [a], is_elementwise=True, is_copy=True, guards=guards_of(cx, a))
    return define(cx, a.shape, dtype, e, order)


def read(cx: Context, a: Array, index: Index) -> Element:
    """The element at `index`, which must be in range."""
    e = a.storage.expression
    if e is None:
        return _load(cx, a, index)
    if a.at is not None:
        return a.at(index)
    if _is_stale(cx, e):
        return _load(cx, a, index)
    if e.cost <= _LOAD_COST:
        return e.at(index)
    scope = cx.b.scope
    if (key := (scope, *index)) not in e.emitted:
        e.evaluations += cx.trips // e.place.trips
        if (e.cost - _LOAD_COST) * (e.evaluations - a.size) > _STORE_COST * a.size:
            return _load(cx, a, index)
        start = len(scope.ops)
        e.emitted[key] = x = e.at(index)
        e.inlined += (
            (z, part, index) for part, z in enumerate(elements.parts(x)) if z.op in scope.ops[start:]
        )
    return e.emitted[key]


def read_all(cx: Context, a: Array) -> list[Element]:
    """The elements of a small array, in row-major order."""
    return [read(cx, a, index) for index in _indices(a.shape)]


def _is_stale(cx: Context, e: Expression) -> bool:
    """Whether computing `e` here may give other values than it would have given at its place."""
    if cx.trips // e.place.trips >= UNBOUNDED:
        return True
    written = set(cx.writes[e.place.writes :] if e.operands else ())
    if ANYTHING in written:
        return any(x.type.kind == "local" for x in _inputs(e))
    return bool(written) and overlap.any_may_alias(cx, written, set(_inputs(e)))


def _inputs(e: Expression) -> Iterator[Storage]:
    """The storages beneath `e`, down to those that are in memory."""
    pending, seen = [e], set()
    while pending:
        for x in pending.pop().operands:
            if x.storage not in seen:
                seen.add(x.storage)
                yield x.storage
                pending += [x.storage.expression] if x.storage.expression else []


def _forget_evaluations(e: Expression) -> None:
    for storage in _inputs(e):
        if storage.expression:
            storage.expression.evaluations = 0


# Checks


def guard(cx: Context, shape: Shape, e: Expression) -> None:
    """Runs the checks of all the elements of `e` here, unless a reader turns out to."""
    _remove(e.guards)
    e.guards = [cx.reserve()]
    with cx.resuming(e.guards[0]):
        loops.each(cx, shape, e.at)
    _forget_evaluations(e)


def guards_of(cx: Context, *arrays: Array) -> list[Place]:
    """The guards that are needless if every element of these arrays is read in this block."""
    return [place for a in arrays for place in a.guards if place.scope is cx.b.scope]


def _remove(guards: Iterable[Place]) -> None:
    for place in guards:
        place.slot.ops.clear()


# The end of a trace


class _Reload(ir.Rewriter):
    def __init__(self, reloads: dict[ir.Value, Any]) -> None:
        super().__init__()
        self.reloads = reloads

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        results = super().rewrite(op)  # `prune` removes what only this needed
        return [
            self._load(*self.reloads[old]) if old in self.reloads else x
            for old, x in zip(op.results, results, strict=False)
        ]

    def _load(self, buffer: ir.Value, part: int, index: Index, strides: Index) -> ir.Value:
        b, buffer = self.b, self[buffer]
        offset = b.index(buffer, part)
        for factors in zip(index, strides, strict=True):
            i, stride = (b.index(buffer, self[x] if isinstance(x, ir.Value) else x) for x in factors)
            offset = b.op("add", offset, b.op("mul", i, stride))
        return b.load(buffer, offset)


def finish(cx: Context, program: ir.Program) -> ir.Program:
    """`program`, with loads in place of the elements that were computed before their arrays were stored."""
    return _Reload(cx.reloads).run(program) if cx.reloads else program
