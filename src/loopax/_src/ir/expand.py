"""Maps, copies and products in terms of simpler ops. See Note [Order of sums] in reductions.py."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from loopax._src.base import dtypes
from loopax._src.ir import ops, reductions
from loopax._src.ir.builder import Builder
from loopax._src.ir.core import TRUE, Const, Op, Program, Value
from loopax._src.ir.reductions import BLOCK, DEPTH, FOLDS, SEARCHES, SHORT
from loopax._src.ir.rewrite import Rewriter

Terms = Callable[[Value], Sequence[Value]]
"""Emits one iteration of a map."""

Load = Callable[[Value, Value], Value]
Store = Callable[[Value, Value, Value], None]


def serialize(program: Program, chosen: Callable[[Op], bool]) -> Program:
    """Turns the `chosen` maps, copies and products into loops that give the same bits."""
    found = {op for op in program.body.find(ops.Map, ops.Copy, ops.Product) if chosen(op)}
    return _Serialize(found).run(program) if found else program


class _Serialize(Rewriter):
    def __init__(self, chosen: set[Op]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.chosen:
            return super().rewrite(op)
        # Its expansion is written aside, and then copied here with each of its own maps as a loop.
        b, kept = self.b, set()
        with b.inside() as scope:
            if isinstance(op, ops.Map):

                def terms(i: Value) -> list[Value]:
                    start, home = len(b.scope.ops), b.scope
                    found = self.block(op.body, i)
                    kept.update(home.ops[start:])
                    return found

                results = in_blocks(b, op, self[op.count], self.values(op.inits), terms)
            elif isinstance(op, ops.Copy):
                results = copy_as_map(b, self[op.target], self[op.source], op.start)
            else:
                assert isinstance(op, ops.Product)
                results = product_as_maps(b, op.rename(self.__getitem__))
        return _AsLoops(b, kept).block(scope.finish(results))


class _AsLoops(Rewriter):
    def __init__(self, b: Builder, kept: set[Op]) -> None:
        super().__init__(b)
        self.kept = kept

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.kept:
            return Rewriter(self.b, self.env).rewrite(op)
        if not isinstance(op, ops.Map):
            return super().rewrite(op)
        terms = functools.partial(self.block, op.body)
        return as_loop(self.b, op, self[op.count], self.values(op.inits), terms)


# Maps


def first_state(op: ops.Map, inits: Sequence[Value]) -> list[Value]:
    """The state before a map's first iteration, if it runs them in order."""
    starts = [
        init if r.kind in FOLDS else reductions.identity(r.kind, r.term.dtype)
        for r, init in zip(op.reductions, inits, strict=True)
    ]
    return reductions.state_of(op.kinds, starts, reductions.identity("min", op.counter.dtype))


def next_state(
    b: Builder, op: ops.Map, state: Sequence[Value], i: Value, terms: Sequence[Value]
) -> list[Value]:
    own = reductions.state_of(op.kinds, terms, b.convert(i, op.counter.dtype))
    return reductions.combine(b.op, op.kinds, state, own, b.op("eq", i, 0))


def results_of(
    b: Builder, op: ops.Map, count: Value, inits: Sequence[Value], state: Sequence[Value]
) -> list[Value]:
    """The results, from a state that began as `first_state`."""
    return [
        total if kind in FOLDS else b.op("select", b.op("lt", 0, count), b.convert(total, init.dtype), init)
        for kind, total, init in zip(op.kinds, reductions.totals_of(op.kinds, state), inits, strict=True)
    ]


def as_loop(b: Builder, op: ops.Map, count: Value, inits: Sequence[Value], terms: Terms) -> list[Value]:
    """A loop that does what `op` does. A sum must be cut into blocks already."""
    width = op.width or 1
    partials = {
        k: _filled(b, reductions.identity(kind, init.dtype), width)
        for k, (kind, init) in enumerate(zip(op.kinds, inits, strict=True))
        if width > 1 and reductions.rounds(kind, init.dtype)
    }
    carried = [k for k in range(len(inits)) if k not in partials]

    def of_carried(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(values[k] for k in carried)

    rest = dataclasses.replace(
        op,
        kinds=tuple(op.kinds[k] for k in carried),
        inits=of_carried(inits),
        body=dataclasses.replace(op.body, yields=of_carried(op.body.yields)),
        outputs=of_carried(op.outputs),
    )

    def step(i: Value, state: list[Value]) -> list[Value]:
        found = terms(i)
        b.location = op.location
        for k, partial in partials.items():
            slot = b.op("and", i, width - 1)
            b.store(partial, slot, b.op(op.kinds[k], b.load(partial, slot), found[k]))
        return [TRUE, *next_state(b, rest, state, i, of_carried(found))]

    state = b.loop(count, TRUE, first_state(rest, rest.inits), step, bound=op.bound, origin=op.origin)
    results = dict(zip(carried, results_of(b, rest, count, rest.inits, state), strict=True))
    for k, partial in partials.items():
        results[k] = b.op(
            op.kinds[k], inits[k], tree(b, op.kinds[k], [b.load(partial, i) for i in range(width)])
        )
    return [results[k] for k in range(len(inits))]


def unrolled(rewriter: Rewriter, op: ops.Repeat, counters: Sequence[Value]) -> list[Value]:
    """Rewrites each iteration in turn. A map must be short enough to sum in order."""
    b, inits = rewriter.b, rewriter.values(op.inits)
    if isinstance(op, ops.Map):
        state = first_state(op, inits)
        for i in counters:
            state = next_state(b, op, state, i, rewriter.block(op.body, i))
        return results_of(b, op, rewriter[op.count], inits, state)
    for i in counters:
        inits = rewriter.block(op.body, i, *inits)[1:]
    return inits


def _filled(b: Builder, x: Const, size: int) -> Value:
    buffer = b.alloc(x.dtype, size, zeroed=x.value == 0)
    if x.value != 0:
        b.repeat(size, lambda i: b.store(buffer, i, x))
    return buffer


def tree(b: Builder, kind: str, values: Sequence[Value]) -> Value:
    while half := len(values) // 2:
        values = [b.op(kind, x, y) for x, y in zip(values[:half], values[half:], strict=True)]
    return values[0]


def in_blocks(
    b: Builder, op: ops.Map, count: Value, inits: Sequence[Value], terms: Terms, always: bool = False
) -> list[Value]:
    """Maps that do what `op` does, and of which each sums in order or is one block.

    With `always`, reductions that have no order are cut into blocks too, which threads can then share.
    """
    most = count.value if isinstance(count, Const) else op.bound
    has_order = reductions.has_order(op)
    width = (op.width or reductions.width_for(most)) if has_order else None

    def whole(width: int | None, bound: int | None) -> list[Value]:
        pairs = list(zip(op.kinds, inits, strict=True))
        return b.map(count, terms, pairs, bound=bound, width=width, origin=op.origin, spreading=op.spreading)

    def interleaved() -> list[Value]:
        if most is not None and most <= BLOCK:
            return whole(width, most)
        return _in_runs(b, op, count, most, width, inits, terms)

    if width == 1 or not (has_order or (always and op.kinds)):
        return whole(width, op.bound)
    if not has_order:
        return interleaved()
    if most is not None and most <= SHORT:
        return whole(1, most)
    return b.if_(b.op("le", count, SHORT), lambda: whole(1, SHORT), interleaved)


def _in_runs(
    b: Builder,
    op: ops.Map,
    count: Value,
    most: int | None,
    width: int | None,
    inits: Sequence[Value],
    terms: Terms,
) -> list[Value]:
    """One map stores the state of each run of blocks, and a second combines those."""
    empty, dtype = reductions.empty_state(op), op.counter.dtype
    state_kinds = _state_kinds(op.kinds)
    blocks = ceiling(b, count, BLOCK)
    is_flat = most is not None and most <= BLOCK * BLOCK
    per_run = Const(count.dtype, 1) if is_flat else ceiling(b, blocks, BLOCK)
    most_runs = -(-most // BLOCK) if most is not None and is_flat else BLOCK
    stored = [b.alloc(x.dtype, most_runs) for x in empty]

    def reduce_states(n: Value, state: Terms, width: int | None, **fields: object) -> list[Value]:
        """The state of `n` states together. A search among them picks its own extreme and counter."""
        layout = [(kind, k) for k, kinds in enumerate(state_kinds) for kind in kinds]
        pairs = [(kind, Const(dtype, 0) if kind in SEARCHES else empty[k]) for kind, k in layout]

        def spread(i: Value) -> list[Value]:
            values = state(i)
            return [values[k] for _, k in layout]

        found = b.map(n, spread, pairs, width=width, **fields)
        return [x for (kind, _), x in zip(layout, found, strict=True) if kind not in SEARCHES]

    def block(k: Value) -> list[Value]:
        start = b.op("mul", k, BLOCK)
        is_full = isinstance(count, Const) and count.value % BLOCK == 0
        length = Const(count.dtype, BLOCK) if is_full else b.op("min", b.op("sub", count, start), BLOCK)

        def state(i: Value) -> list[Value]:
            at = b.op("add", i, start)
            return reductions.state_of(op.kinds, terms(at), b.convert(at, dtype))

        return reduce_states(length, state, width, bound=BLOCK, origin=op.origin)

    def run(r: Value) -> None:
        first = b.op("mul", r, per_run)
        if is_flat:
            state = block(first)
        else:
            length = b.op("min", b.op("sub", blocks, first), per_run)
            bound = most and -(-most // BLOCK**2)
            state = reduce_states(length, lambda k: block(b.op("add", k, first)), width and 1, bound=bound)
        for buffer, x in zip(stored, state, strict=True):
            b.store(buffer, r, x)

    runs = blocks if is_flat else ceiling(b, blocks, b.op("max", per_run, 1))
    b.map(runs, run, bound=most_runs, origin=op.origin)
    state = reduce_states(runs, lambda r: [b.load(x, r) for x in stored], width, bound=most_runs)
    return results_with_inits(b, op, count, inits, state)


def results_with_inits(
    b: Builder, op: ops.Map, count: Value, inits: Sequence[Value], state: Sequence[Value]
) -> list[Value]:
    """The results, from a state that began empty."""
    totals = results_of(b, op, count, inits, state)
    return [
        b.op(kind, init, total) if kind in FOLDS else total
        for kind, init, total in zip(op.kinds, inits, totals, strict=True)
    ]


def _state_kinds(kinds: Sequence[str]) -> list[tuple[str, ...]]:
    """For each value of a state, the reductions that combine it across states."""
    return [own for kind in kinds for own in ([(kind, "pick"), ("pick",)] if kind in SEARCHES else [(kind,)])]


def ceiling(b: Builder, n: Value, divisor: Value | int) -> Value:
    """n / divisor, rounded up. It is 0 if n is not positive."""
    rounded = b.op("add", b.op("floordiv", b.op("sub", n, 1), divisor), 1)
    return b.op("select", b.op("lt", 0, n), rounded, 0)


# Copies and products


def copy_as_map(
    b: Builder, target: Value, source: Value, start: int, load: Load | None = None, store: Store | None = None
) -> list[Value]:
    def move(i: Value) -> None:
        x = (load or b.load)(source, b.op("add", b.index(source, i), start))
        (store or b.store)(target, i, b.convert(x, target.dtype))

    return b.map(target.buffer.size, move)


def element(b: Builder, matrix: ops.Matrix, row: Value, column: Value) -> Value:
    """The index of an element in the matrix's buffer."""
    index = b.index(matrix.buffer, matrix.offset)
    for i, stride in zip((row, column), matrix.strides, strict=True):
        index = b.op("add", index, b.op("mul", b.index(matrix.buffer, i), b.index(matrix.buffer, stride)))
    return index


def each_element(b: Builder, matrix: ops.Matrix, body: Callable[[Value], None]) -> None:
    """Maps `body` over the indices of the matrix's elements."""
    rows, columns = matrix.shape
    b.map(rows, lambda i: b.map(columns, lambda j: body(element(b, matrix, i, j))))


def multiply_add(b: Builder, x: Value, y: Value, total: Value) -> Value:
    return b.op("fma", x, y, total) if dtypes.is_float(x.dtype) else b.op("add", total, b.op("mul", x, y))


def product_as_maps(b: Builder, op: ops.Product) -> list[Value]:
    """The plain form, one element at a time, which defines what a faster one must give."""
    target, left, right, depth = op.target, op.left, op.right, op.left.shape[1]
    zero = Const(target.buffer.dtype, 0)

    def entry(i: Value, j: Value) -> None:
        def run(r: Value, totals: list[Value]) -> list[Value]:
            start = b.op("mul", r, DEPTH)

            def step(k: Value, partials: list[Value]) -> list[Value]:
                k = b.op("add", k, start)
                x, y = (
                    b.load(left.buffer, element(b, left, i, k)),
                    b.load(right.buffer, element(b, right, k, j)),
                )
                return [TRUE, multiply_add(b, x, y, partials[0])]

            length = b.op("min", b.op("sub", depth, start), DEPTH)
            return [TRUE, b.op("add", totals[0], b.loop(length, TRUE, [zero], step, bound=DEPTH)[0])]

        (total,) = b.loop(ceiling(b, depth, DEPTH), TRUE, [zero], run)
        b.store(target.buffer, element(b, target, i, j), total, "add" if op.adds else None)

    return b.map(target.shape[0], lambda i: b.map(target.shape[1], lambda j: entry(i, j)))
