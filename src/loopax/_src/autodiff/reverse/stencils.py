"""The adjoint of a stencil is a stencil.

Reversed, `y[i] = x[i - 1] + x[i + 1]` adds to two neighbours, which threads cannot do at once and lanes do
slowly. Instead the map stores what it would add, in an array with a margin of zeros. A second map then
gathers each element's shares from there. Both work on flat indices, so the number of axes does not matter.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.nesting import Nesting
from loopax._src.autodiff.rules import add, guard_of
from loopax._src.base.dtypes import INT32

_LEAST_FOR_LANES, _LEAST_FOR_THREADS = 2**8, 2**14  # iterations


class _Grid(NamedTuple):
    """The iterations of a nest, at distinct flat positions from `low` to `low + span`."""

    strides: tuple[tuple[ir.Value, int], ...]
    low: int
    span: int


class _Source(NamedTuple):
    """A value that one block computes at each position of a grid."""

    value: ir.Value
    block: ir.Block
    grid: _Grid
    is_conditional: bool


class _Share(NamedTuple):
    """An update that adds `factor * source` at base + shift + position."""

    op: ir.Store
    base: frozenset[tuple[ir.Value | None, int]]
    shift: int
    factor: ir.Value  # the same in every iteration
    source: _Source


def emit(b: ir.Builder, block: ir.Block, top: ir.Scope | None) -> list[ir.Value]:
    """Emits `block`, which is a reversed map. Arrays that are zeroed only once go to `top`.

    There is no `top` inside another map, whose other iterations may own the elements between the rows.
    """
    stencils = list(_stencils(block)) if top else []
    if not top or not stencils:
        for op in block.ops:
            b.emit(op)
        return list(block.yields)
    margins: Counter[_Source] = Counter()
    for shares in stencils:
        margins |= Counter({share.source: shares[-1].shift - shares[0].shift + 1 for share in shares})
    arrays = {}
    for source, margin in margins.items():
        with b.inside(b.scope if source.is_conditional else top):
            arrays[source] = b.alloc(source.value.dtype, source.grid.span + 2 * margin, zeroed=True), margin
    results = _Store(b, stencils, arrays).block(block)
    for shares in stencils:
        _gather(b, shares, arrays)
    return results


def _stencils(block: ir.Block) -> Iterator[list[_Share]]:
    """Groups of updates that are better gathered, each in the order of its shifts."""
    nesting = Nesting(block)
    users: defaultdict[ir.Value, list[ir.Op]] = defaultdict(list)
    for op in block.walk():
        for buffer in (*op.reads, *op.writes):
            if buffer not in nesting.homes and buffer.buffer.size < 2**30:
                users[buffer].append(op)
    for ops in users.values():
        shares: list[_Share] = []
        for op in reversed(ops):  # an update can be put off only if nothing after it looks at the array
            if not (isinstance(op, ir.Store) and op.combine == "add"):
                break
            shares += filter(None, [_share(nesting, op)])
        groups = list(_neighbours(shares))
        is_large = len(groups) > 1 and groups[0][0].source.grid.span >= _LEAST_FOR_THREADS
        if any(map(_collide, groups)) or (is_large and len({group[0].base for group in groups}) > 1):
            yield from _without_one_shift(groups)


def _share(nesting: Nesting, op: ir.Store) -> _Share | None:
    terms, repeats = ir.linear_form(op.index), nesting.repeats(op)
    if not all(isinstance(x, ir.Map) and x.static_count for x in repeats):
        return None
    axes = [(x.counter, terms.pop(x.counter, 0), x.static_count or 0) for x in repeats]
    shift, low, span = terms.pop(None, 0), 0, 1
    for _, stride, count in sorted(axes, key=lambda axis: abs(axis[1])):
        if abs(stride) < span and count > 1:
            return None
        low, span = low + min(stride, 0) * (count - 1), span + abs(stride) * (count - 1)
    base = frozenset((x, factor) for x, factor in terms.items() if factor)
    iterations = math.prod(count for _, _, count in axes)
    if any(x in nesting.homes for x, _ in base) or iterations < max(_LEAST_FOR_LANES, span / 2):
        return None
    grid = _Grid(tuple((counter, stride) for counter, stride, count in axes if count > 1), low, span)
    value, factor = _unscaled(nesting, op.value)
    is_conditional = len(nesting.around(op)) > len(repeats)
    return _Share(op, base, shift, factor, _Source(value, nesting.homes[op], grid, is_conditional))


def _unscaled(nesting: Nesting, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`x` as a product, whose second factor is a constant, an outer value or a fixed element of an input."""
    if op := x.made_by("neg"):
        source, factor = _unscaled(nesting, op.args[0])
        if isinstance(factor, ir.Const):
            return source, ir.Const(x.dtype, -factor.value)
        return op.args[0], ir.Const(x.dtype, -1)
    guard = guard_of(x)
    if op := (guard.args[2] if guard else x).made_by("mul"):
        source, factor = op.args
        if _fixed_load(factor) or factor not in nesting.homes:
            return source, factor
    return x, ir.Const(x.dtype, 1)


def _fixed_load(x: ir.Value) -> ir.Load | None:
    """The load that gives `x`, if it may run anywhere."""
    if not (isinstance(op := x.op, ir.Load) and isinstance(op.index, ir.Const)):
        return None
    return op if op.buffer.buffer.kind == "in" and 0 <= op.index.value < op.buffer.buffer.size else None


def _neighbours(shares: Sequence[_Share]) -> Iterator[list[_Share]]:
    """Groups whose elements mostly overlap."""
    alike: defaultdict[object, list[list[_Share]]] = defaultdict(list)
    for share in sorted(shares, key=lambda share: share.shift):
        groups = alike[share.base, share.source.grid]
        if not groups or share.shift - groups[-1][0].shift > share.source.grid.span // 2:
            groups.append([])
        groups[-1].append(share)
    return (group for groups in alike.values() for group in groups)


def _collide(shares: Sequence[_Share]) -> bool:
    step = min(abs(stride) for _, stride in shares[0].source.grid.strides)
    shifts = {share.shift for share in shares}
    return len({shift % step for shift in shifts}) < len(shifts)


def _without_one_shift(groups: list[list[_Share]]) -> list[list[_Share]]:
    """Updates at a single shift do not collide, so those that would cost the most can stay as they are."""
    uses = Counter(share.source for group in groups for share in group)

    def saving(shares: list[_Share], group: list[_Share]) -> int:
        return 2 * (shares == group) + sum(uses[share.source] == 1 for share in shares)

    choices = (([x for x in group if x.shift == share.shift], group) for group in groups for share in group)
    best, group = max(choices, key=lambda choice: saving(*choice))
    staying = best if saving(best, group) else []
    return list(filter(None, ([share for share in group if share not in staying] for group in groups)))


class _Store(ir.Rewriter):
    def __init__(
        self, b: ir.Builder, stencils: list[list[_Share]], arrays: dict[_Source, tuple[ir.Value, int]]
    ) -> None:
        super().__init__(b)
        self.sources = {share.op: share.source for shares in stencils for share in shares}
        self.unwritten = dict(arrays)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Store) or op not in self.sources:
            return super().rewrite(op)
        if (source := self.sources[op]) in self.unwritten:
            array, margin = self.unwritten.pop(source)
            terms = [(None, margin - source.grid.low), *((self[i], k) for i, k in source.grid.strides)]
            self.b.store(array, ir.affine.evaluate(self.b, terms, INT32), self[source.value])
        return []


def _gather(b: ir.Builder, shares: list[_Share], arrays: dict[_Source, tuple[ir.Value, int]]) -> None:
    first, buffer = shares[0], shares[0].op.buffer
    grid = first.source.grid
    start = ir.affine.evaluate(b, [(None, grid.low + first.shift), *first.base], INT32)
    skipped: ir.Value = ir.Const(INT32, 0)
    count: ir.Value = ir.Const(INT32, most := grid.span + shares[-1].shift - first.shift)
    if any(share.source.is_conditional for share in shares):  # the ends may lie outside the array
        start = b.op("max", b.op("min", start, buffer.buffer.size), -most)
        skipped = b.op("max", b.op("neg", start), 0)
        count = b.op("sub", b.op("min", count, b.op("sub", buffer.buffer.size, start)), skipped)

    def gather(i: ir.Value) -> None:
        i, total = b.op("add", i, skipped), None
        for share in shares:
            array, margin = arrays[share.source]
            x = b.load(array, b.op("add", i, margin + first.shift - share.shift))
            load = _fixed_load(share.factor)
            factor = b.load(load.buffer, load.index) if load else share.factor
            if not (isinstance(factor, ir.Const) and math.isfinite(factor.value)):
                factor = b.op("select", b.op("is_zero", x), 0, factor)  # the margin must add nothing
            total = add(b, total, b.op("mul", x, factor))
        assert total is not None
        b.accumulate(buffer, b.op("add", i, start), total)

    b.map(count, gather, bound=most)
