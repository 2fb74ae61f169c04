"""Runs a sweep along its diagonals, as in time warping, an alignment or Gauss and Seidel's method.

Note [Skewing]. In two nested loops, cell (i, j) may need cells of earlier rows and earlier cells of its own.
If each lies at a constant distance, some `skew` makes t = j + skew * i grow along every dependence. The cells
of one t are then a map. So are tiles that are rectangles in i and t, along their own diagonals. Each cell
computes what it did before, from the same values, so the bits are Python's.

What the inner loop carries is kept for each row. What the outer loop carries must be a reduction that has no
order, and meets the rows afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base.dtypes import INT32, INT64
from loopax._src.ir.expand import ceiling
from loopax._src.lower.analysis import dependence, guards
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.passes.parallel import carries

_MOST_SKEW = 4
_LONGEST = 2**26  # a loop, so that every t fits 32 bits


class Sweep(NamedTuple):
    outer: ir.Loop
    inner: ir.Loop
    skew: int
    most: tuple[int, int]  # rows and columns, past which the distances may not hold
    reductions: Sequence[carries.Reduction]


class Tiles(NamedTuple):
    rows: int  # of a tile
    steps: int  # of t in a tile
    band: int  # rows that step together


def inner_loop(outer: ir.Loop) -> ir.Loop | None:
    """The one loop in `outer`, if the two might be a sweep."""
    loops = [op for op in outer.body.ops if op.regions and not isinstance(op, ir.If)]
    if len(loops) != 1 or not isinstance(inner := loops[0], ir.Loop):
        return None
    are_plain = all(x.is_counted and not x.reverse and x.count != ir.FOREVER for x in (outer, inner))
    others = (ir.Push, ir.Pop, ir.Print, ir.Grow, ir.Product, ir.Copy, ir.Export)
    return inner if are_plain and not outer.body.has(*others) else None


def sweep_of(ints: Integers, outer: ir.Loop) -> Sweep | None:
    nest, inner = ints.nest, inner_loop(outer)
    if inner is None or outer.body.has(ir.Check) or nest.level(inner.count) >= nest.depths[outer]:
        return None
    before, after = _around(outer, inner)
    written = {x for op in outer.inner() for x in op.writes if not nest.is_inside(x, inner)}
    if not all(isinstance(op, ir.Apply | ir.Load | ir.Store) for op in before):
        return None
    if not all(isinstance(op, ir.Apply) for op in after):
        return None
    # Cells and the reductions compute again what they take from the start of the row.
    taken = [*ir.free_values(inner.body), *ir.free_values(ir.Block((), after, outer.body.yields))]
    if any(x in written for op in ir.needed(ir.Block((), before, tuple(taken))).ops for x in op.reads):
        return None
    reductions = carries.without_order(ints, outer)
    found = dependence.distances(ints, outer, inner)
    if reductions is None or found is None or (inner.inits and outer.is_open):
        return None
    distances, (rows, columns) = found
    skew = max([1, *(-((dj - 1) // di) for di, dj in distances if di)])
    most = min(rows, _LONGEST), min(columns, _LONGEST)
    fits = all((op.static_count or 0) <= n for op, n in zip((outer, inner), most, strict=True))
    return (
        Sweep(outer, inner, skew, most, reductions) if fits and min(most) > 2 and skew <= _MOST_SKEW else None
    )


def _around(outer: ir.Loop, inner: ir.Loop) -> tuple[tuple[ir.Op, ...], tuple[ir.Op, ...]]:
    k = outer.body.ops.index(inner)
    return outer.body.ops[:k], outer.body.ops[k + 1 :]


Chosen = Mapping[ir.Loop, tuple[Sweep, Tiles | None]]
"""With no tiles, each diagonal is one map."""


def skew(program: ir.Program, ints: Integers, chosen: Chosen, least: int) -> ir.Program:
    """With under `least` rows or columns, a sweep runs as it was."""
    return ir.prune(_Skew(ints, chosen, least).run(program)) if chosen else program


class _Skew(ir.Rewriter):
    def __init__(self, ints: Integers, chosen: Chosen, least: int) -> None:
        super().__init__()
        self.nest, self.chosen, self.least = ints.nest, chosen, least

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op not in self.chosen:
            return super().loop(op)
        sweep, tiles = self.chosen[op]
        b, counts = self.b, [self[op.count], guards.hoist(self.nest, sweep.inner.count, op, self)]
        suits: ir.Value = ir.TRUE
        for count, most in zip(counts, sweep.most, strict=True):
            n = b.convert(count, INT64)
            suits = b.op("and", suits, b.op("and", b.op("le", self.least, n), b.op("le", n, most)))
        return b.if_(
            suits,
            lambda: _Diagonals(self, sweep, *(b.convert(n, INT32) for n in counts)).emit(tiles),
            lambda: ir.Rewriter.loop(self, op),
        )


class _Diagonals:
    def __init__(self, new: ir.Rewriter, sweep: Sweep, rows: ir.Value, columns: ir.Value) -> None:
        self.new, self.b, self.sweep, self.rows, self.columns = new, new.b, sweep, rows, columns
        self.states = [self.b.alloc(x.dtype, sweep.outer.most or 0) for x in sweep.inner.inits]
        self.before, self.after = _around(sweep.outer, sweep.inner)
        self.origin = ir.Origin.of_all([sweep.outer.origin, sweep.inner.origin])

    def emit(self, tiles: Tiles | None) -> list[ir.Value]:
        b, s = self.b, self.sweep.skew
        steps = b.op("add", self.columns, b.op("mul", b.op("sub", self.rows, 1), s))
        if tiles is None:
            bounds = self.sweep.outer.most, self.sweep.inner.most
            most = bounds[0] and bounds[1] and s * bounds[0] + bounds[1]
            b.repeat(steps, lambda t: self._diagonal(t, ir.Const(INT32, 0), self.rows, bounds[0]), bound=most)
        else:
            self._waves(tiles, steps)
        return self._reduce()

    def _start_row(self, i: ir.Value) -> None:
        """Emits all that comes before the inner loop, but for its stores."""
        outer = self.sweep.outer
        for reduction in self.sweep.reductions:
            self.new.bind((carry.param for carry in reduction.carries), reduction.starts(self.new))
        ops = tuple(op for op in self.before if not op.writes)
        self.new.block(ir.Block((outer.counter,), ops, ()), self.b.convert(i, outer.counter.dtype))

    def _cell(self, i: ir.Value, j: ir.Value) -> None:
        b, new, inner = self.b, self.new, self.sweep.inner

        def first() -> list[ir.Value]:
            return new.block(ir.Block((), self.before, inner.inits))

        self._start_row(i)
        state = b.if_(b.op("eq", j, 0), first, lambda: [b.load(x, i) for x in self.states])
        self._start_row(i)
        _, *state = new.block(inner.body, b.convert(j, inner.counter.dtype), *state)
        for buffer, x in zip(self.states, state, strict=True):
            b.store(buffer, i, x)

    def _cells(self, t: ir.Value, first: ir.Value, count: ir.Value, bound: int | None) -> None:
        b = self.b

        def cell(r: ir.Value) -> None:
            i = b.op("add", r, first)
            self._cell(i, b.op("add", b.op("mul", i, -self.sweep.skew), t))

        b.map(count, cell, bound=bound, origin=self.origin)

    def _diagonal(self, t: ir.Value, top: ir.Value, bottom: ir.Value, bound: int | None) -> None:
        """The cells of `t` that exist, from row `top` up to `bottom`."""
        b, s = self.b, self.sweep.skew
        first = b.op("max", b.op("add", b.op("floordiv", b.op("sub", t, self.columns), s), 1), top)
        stop = b.op("min", b.op("add", b.op("floordiv", t, s), 1), bottom)
        self._cells(t, first, b.op("sub", stop, first), bound)

    def _waves(self, tiles: Tiles, steps: ir.Value) -> None:
        b, s, (height, width, _) = self.b, self.sweep.skew, tiles
        down, pace = ceiling(b, self.rows, height), width + s * height
        longest = self.sweep.inner.most and (self.sweep.inner.most + s * height + width) // pace + 1

        def wave(w: ir.Value) -> None:
            """Tile k of it has the rows from k * height on, and the steps from (w - k) * width on."""
            reached = b.op("mul", w, width)
            passed = b.op("sub", b.op("sub", reached, self.columns), s * (height - 1))
            first = b.op("max", b.op("add", b.op("floordiv", passed, pace), 1), 0)
            stop = b.op("min", b.op("add", b.op("floordiv", b.op("add", reached, width - 1), pace), 1), down)

            def tile(k: ir.Value) -> None:
                k = b.op("add", k, first)
                top, start = b.op("mul", k, height), b.op("mul", b.op("sub", w, k), width)
                bands = height // tiles.band
                b.repeat(
                    bands, lambda n: self._band(b.op("add", b.op("mul", n, tiles.band), top), start, tiles)
                )

            b.map(b.op("sub", stop, first), tile, bound=longest, origin=self.origin)

        b.repeat(b.op("sub", b.op("add", down, ceiling(b, steps, width)), 1), wave)

    def _band(self, top: ir.Value, start: ir.Value, tiles: Tiles) -> None:
        b, s, rows = self.b, self.sweep.skew, tiles.band
        bottom, corner = b.op("min", b.op("add", top, rows), self.rows), b.op("mul", top, s)
        end = b.op("add", b.op("add", corner, s * (rows - 1)), self.columns)
        first, stop = b.op("max", start, corner), b.op("min", b.op("add", start, tiles.steps), end)
        # Between these two, every row has a cell.
        low = b.op("min", b.op("max", first, b.op("add", corner, s * (rows - 1))), stop)
        high = b.op("max", b.op("min", stop, b.op("add", corner, self.columns)), low)
        high = b.op("select", b.op("eq", b.op("sub", bottom, top), rows), high, low)

        def run(begin: ir.Value, end: ir.Value, body: Callable[[ir.Value], None]) -> None:
            b.repeat(b.op("sub", end, begin), lambda k: body(b.op("add", k, begin)), bound=tiles.steps)

        def turn(n: ir.Value) -> None:  # two of them, so that each body is written once
            pairs = (first, high), (low, stop), (high, stop)
            begin, middle, end = (b.op("select", b.op("eq", n, 0), *pair) for pair in pairs)
            run(begin, middle, lambda t: self._diagonal(t, top, bottom, rows))
            run(middle, end, lambda t: self._cells(t, top, ir.Const(INT32, rows), None))

        b.repeat(2, turn)

    def _reduce(self) -> list[ir.Value]:
        b, new, (outer, inner, _, _, reductions) = self.b, self.new, self.sweep
        entries = [x.entries(new, ir.Const(INT32, 0)) for x in reductions]

        def terms(i: ir.Value) -> list[ir.Value]:
            self._start_row(i)
            new.bind(inner.results, [b.load(x, i) for x in self.states])
            new.block(ir.Block((), self.after, ()))
            return [term for x in reductions for term in x.terms(new, i)]

        found = iter(b.map(self.rows, terms, [x for group in entries for x in group], bound=outer.most))
        for x, group in zip(reductions, entries, strict=True):
            new.bind((carry.result for carry in x.carries), x.results(new, [next(found) for _ in group]))
        return new.values(outer.results)
