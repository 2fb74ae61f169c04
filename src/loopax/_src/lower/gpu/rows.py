"""A map whose iterations each walk a row of their own, in order, as in `a @ x` written as loops.

With a thread for each row, a warp would reach 32 sectors in each access. So a team takes 32 rows. It moves
them through shared memory a tile at a time, with neighbouring threads on neighbouring elements, and a thread
for each row walks the tile.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base.dtypes import INT32
from loopax._src.ir import affine, expand
from loopax._src.lower.gpu.costs import SECTOR_BYTES, WARP, Costs

_SHORTEST = 64  # rows, and elements in each
_TILE_ROW_BYTES = 512  # of all the arrays together


class Walk(NamedTuple):
    loop: ir.Repeat
    accesses: dict[ir.Access, affine.Terms]


def walk_of(outer: ir.Map, costs: Costs) -> Walk | None:
    """The map's longest serial loop, if it has accesses that tiles would help."""
    ops = outer.body.ops
    loops = [op for op in ops if isinstance(op, ir.Repeat) and op.is_counted]
    loop = max(loops, key=lambda op: costs.alone(op, None), default=None)
    if loop is None or min(costs.trips[outer], costs.trips[loop]) < _SHORTEST or loop.count == ir.FOREVER:
        return None
    if (isinstance(loop, ir.Map) and loop.width != 1) or loop.body.has(ir.Repeat, ir.Product):
        return None
    if any(isinstance(op, ir.Alloc) for op in ops[: ops.index(loop)]) or costs.collisions(outer):
        return None
    inside, written = ir.homes(loop.body), {x for op in outer.inner() for x in op.writes}
    used = [x for op in loop.inner() for x in (*op.reads, *op.writes)]
    found = {}
    for op in (x for x in loop.inner() if isinstance(x, ir.Load | ir.Store)):
        terms = ir.linear_form(op.index, inside)
        walks = abs(terms[loop.counter]) == 1 and all(x is loop.counter or x not in inside for x in terms)
        is_apart = abs(ir.linear_form(op.index)[outer.counter]) * op.buffer.dtype.itemsize >= SECTOR_BYTES
        if isinstance(op, ir.Load):
            can_move = op.buffer not in written
        else:  # it must fill its tile
            can_move = op in loop.body.ops and not op.combine and used.count(op.buffer) == 1
        if walks and is_apart and can_move and op.buffer not in inside:
            found[op] = terms
    fits = sum(op.buffer.dtype.itemsize for op in found) * WARP <= 2 * _TILE_ROW_BYTES
    return Walk(loop, found) if found and fits else None


def emit(rewriter: ir.Rewriter, outer: ir.Map, walk: Walk, spreading: ir.Spreading) -> None:
    """A map over groups of rows, in place of `outer`."""
    assert outer.most is not None
    b, count = rewriter.b, rewriter[outer.count]
    b.map(
        expand.ceiling(b, count, WARP),
        lambda k: _Group(rewriter, outer, walk, b.op("mul", k, WARP)).emit(),
        bound=-(-outer.most // WARP),
        origin=outer.origin,
        spreading=spreading,
    )


class _Group(ir.Rewriter):
    """What a row's thread keeps from one map to the next lies in a cell."""

    def __init__(self, rewriter: ir.Rewriter, outer: ir.Map, walk: Walk, first: ir.Value) -> None:
        super().__init__(rewriter.b, rewriter.env)
        b, self.outer, (self.walked, self.accesses), self.first = self.b, outer, walk, first
        self.rows = b.op("min", b.op("sub", self[outer.count], first), WARP)
        nbytes = sum(op.buffer.dtype.itemsize for op in self.accesses)
        self.width = max(min(_TILE_ROW_BYTES // nbytes, 4 * WARP) // WARP, 1) * WARP
        # An odd stride puts the rows in different banks.
        self.tiles = {op: b.alloc(op.buffer.dtype, WARP * (self.width + 1)) for op in self.accesses}
        self.place = first  # in the tiles, of the iteration that is being written

    def access(self, op: ir.Access, buffer: ir.Value, index: ir.Value) -> list[ir.Value]:
        return super().access(op, *((self.tiles[op], self.place) if op in self.tiles else (buffer, index)))

    def _each_row(
        self, body: Callable[[ir.Value], Sequence[ir.Value] | None], *pairs: tuple[str, ir.Value]
    ) -> list[ir.Value]:
        return self.b.map(self.rows, body, pairs, bound=WARP)

    def _keep(self, cells: Sequence[ir.Value], row: ir.Value, values: Sequence[ir.Value]) -> None:
        for cell, x in zip(cells, values, strict=True):
            self.b.store(cell, row, x)

    def _state(self, inits: Sequence[ir.Value]) -> list[ir.Value]:
        return expand.first_state(self.walked, inits) if isinstance(self.walked, ir.Map) else list(inits)

    def emit(self) -> None:
        b, outer, loop = self.b, self.outer, self.walked
        position = outer.body.ops.index(loop)
        before, after = (
            ir.Block((), ops, ()) for ops in (outer.body.ops[:position], outer.body.ops[position + 1 :])
        )
        own = {outer.counter, *(x for op in before.ops for x in op.results)}
        kept = [x for x in ir.free_values(ir.Block((), (loop, *after.ops), ())) if x in own]
        cells, state = ([b.alloc(x.dtype, WARP) for x in xs] for xs in (kept, self._state(loop.inits)))
        self.starts = {op: b.alloc(op.index.dtype, WARP) for op in self.accesses}

        def begin(row: ir.Value) -> list[ir.Value]:
            self.env[outer.counter] = b.op("add", row, self.first)
            self.block(before)
            self._keep([*cells, *state], row, [*self.values(kept), *self._state(self.values(loop.inits))])
            for op, terms in self.accesses.items():
                fixed = ((x and self[x], n) for x, n in terms.items() if x is not loop.counter)
                b.store(self.starts[op], row, affine.evaluate(b, fixed, op.index.dtype))
            return [self[loop.count]] * (loop.count in own)

        def resume(row: ir.Value) -> list[ir.Value]:
            self.bind(kept, [b.load(cell, row) for cell in cells])
            return [b.load(cell, row) for cell in state]

        def walk(row: ir.Value, done: ir.Value) -> None:
            values = resume(row)
            left = b.op("min", b.op("sub", b.op("max", self[loop.count], done), done), self.width)
            steps = b.loop(
                left, ir.TRUE, values, lambda k, xs: self._step(row, done, k, xs), bound=self.width
            )
            self._keep(state, row, steps)

        def move(kind: type[ir.Op], done: ir.Value) -> None:
            def of_row(row: ir.Value) -> None:
                resume(row)
                b.map(ir.Const(done.dtype, self.width), lambda k: self._move(ops, row, done, k))

            if ops := [op for op in self.accesses if isinstance(op, kind)]:
                self._each_row(of_row)

        def tile(k: ir.Value) -> None:
            move(ir.Load, done := b.op("mul", k, self.width))
            self._each_row(lambda row: walk(row, done))
            move(ir.Store, done)

        def end(row: ir.Value) -> None:
            values = resume(row)
            if isinstance(loop, ir.Map):
                values = expand.results_of(b, loop, self[loop.count], self.values(loop.inits), values)
            self.bind(loop.results, values)
            self.block(after)

        longest = self._each_row(begin, *[("max", ir.Const(loop.count.dtype, 0))] * (loop.count in own))
        tiles = expand.ceiling(b, longest[0] if longest else self[loop.count], self.width)
        b.repeat(tiles, tile, bound=loop.most and -(-loop.most // self.width), origin=loop.origin)
        self._each_row(end)

    def _locate(self, row: ir.Value, done: ir.Value, k: ir.Value) -> ir.Value:
        """Goes to a column of the tiles, and gives the loop's counter there."""
        b, loop, i = self.b, self.walked, self.b.op("add", done, k)
        row, k = (b.convert(x, INT32) for x in (row, k))
        self.place = b.op("add", b.op("mul", row, self.width + 1), k)
        return (
            b.op("sub", b.op("sub", self[loop.count], 1), i)
            if isinstance(loop, ir.Loop) and loop.reverse
            else i
        )

    def _step(self, row: ir.Value, done: ir.Value, k: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        loop, i = self.walked, self._locate(row, done, k)
        if isinstance(loop, ir.Map):
            return [ir.TRUE, *expand.next_state(self.b, loop, state, i, self.block(loop.body, i))]
        return self.block(loop.body, i, *state)

    def _move(self, ops: Sequence[ir.Access], row: ir.Value, done: ir.Value, k: ir.Value) -> None:
        b, loop, i = self.b, self.walked, self._locate(row, done, k)
        for op in ops:
            buffer, tile = self[op.buffer], self.tiles[op]
            steps = b.op("mul", b.convert(i, op.index.dtype), self.accesses[op][loop.counter])
            index = b.op("add", b.load(self.starts[op], row), steps)
            if isinstance(op, ir.Load):  # the loop might not reach it, so it may be out of range
                b.store(
                    tile,
                    self.place,
                    b.load(buffer, b.op("min", b.op("max", index, 0), buffer.buffer.size - 1)),
                )
            else:
                exists, x = b.op("lt", b.op("add", done, k), self[loop.count]), b.load(tile, self.place)
                b.if_(exists, lambda buffer=buffer, index=index, x=x: b.store(buffer, index, x), list)
