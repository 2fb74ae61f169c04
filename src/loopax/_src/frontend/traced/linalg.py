"""Dense linear algebra. Each algorithm works in place on one matrix, in steps that are maps.

A large matrix is taken in blocks of a few columns. One product first brings a block up to date with all that
came before it, which is nearly all of the work, and the steps then touch the block alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from loopax._src import ir
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import elements, folds, indices, lazy, loops, maps, products, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import elementwise, interpreter
from loopax._src.frontend.traced.equation import Equation, Rule, dtype_of
from loopax._src.frontend.values import Array, At, Element, Extent, Index, Int, most

_MOST_UNROLLED = 4  # steps
_MANY_COLUMNS = 8  # of a right-hand side, which can then fill lanes
_BLOCK, _MOST_UNBLOCKED = 32, 96  # columns


def _steps(cx: Context, n: Extent, step: Callable[..., Any], *start: Element) -> Sequence[Element]:
    """Runs `totals = step(k, *totals)` for each k below n."""
    if not isinstance(n, int) or n > _MOST_UNROLLED:
        return loops.serial(cx, n, step, start)
    return functools.reduce(lambda totals, k: step(k, *totals) or (), range(n), start)


class _Block(NamedTuple):
    """Neighbouring positions of an axis."""

    cx: Context
    first: Int
    width: Extent

    @property
    def is_all(self) -> bool:
        return isinstance(self.first, int)

    def before(self, a: Array, axis: int) -> Array:
        return views.along(self.cx, a, axis, 0, indices.extent(self.first, most(a.shape[axis])))

    def within(self, a: Array, axis: int) -> Array:
        return views.along(self.cx, a, axis, self.first, self.width)

    def onward(self, a: Array, axis: int) -> Array:
        return _from(self.cx, a, self.first, axis)

    def after(self, a: Array, axis: int) -> Array:
        return _from(self.cx, a, indices.op(self.cx, "add", self.first, indices.count(self.width)), axis)


def has_blocks(e: Equation) -> bool:
    """Whether its matrices are so large that JAX's derivative, in products, beats that of the steps."""
    a, x = e.eqn.invars[0].aval, e.eqn.invars[-1].aval
    if e.name == "triangular_solve":
        return a.shape[-1] > _MOST_UNBLOCKED and x.shape[-1 if e["left_side"] else -2] >= _MANY_COLUMNS
    return min(a.shape[-2:]) > _MOST_UNBLOCKED


def _blocks(cx: Context, n: int, dtype: Any, run: Callable[..., Any], *start: Element) -> Sequence[Element]:
    """Runs `totals = run(block, *totals)` for each block of n positions."""
    if n <= _MOST_UNBLOCKED or pairs.is_complex(dtype):
        return run(_Block(cx, 0, n), *start)

    def step(k: Int, *totals: Element) -> Any:
        first = indices.op(cx, "mul", k, _BLOCK)
        width = indices.op(cx, "min", indices.op(cx, "sub", n, first), _BLOCK) if n % _BLOCK else _BLOCK
        return run(_Block(cx, first, indices.extent(width, _BLOCK)), *totals)

    return loops.serial(cx, -(-n // _BLOCK), step, start)


def _from(cx: Context, a: Array, first: Int, axis: int, least: int = 0) -> Array:
    """The part of `a` from position `first` on, which is `least` or more."""
    length = indices.op(cx, "sub", indices.count(a.shape[axis]), first)
    return views.along(cx, a, axis, first, indices.extent(length, most(a.shape[axis]) - least))


def _after(cx: Context, a: Array, k: Int, *axes: int) -> Array:
    """The part of `a` that comes after position `k` of these axes."""
    for axis in axes:
        a = _from(cx, a, indices.op(cx, "add", k, 1), axis, 1)
    return a


def _update(cx: Context, a: Array, name: str, operand: At) -> None:
    """Applies the primitive `name` to each element of `a` and `operand(index)`, which is apart from it."""

    def change(index: Index) -> None:
        lazy.write(cx, a, index, elementwise.apply(cx, name, lazy.read(cx, a, index), operand(index)))

    loops.each(cx, a.shape, change, layouts.order_of(a))


def _dot(cx: Context, dtype: Any, k: Int, bound: int, factors: Callable[[Int], Sequence[Element]]) -> Element:
    """The sum of the first `k` products."""
    shape = (indices.extent(k, bound),)
    return folds.total(cx, "add", dtype, shape, lambda index: elements.term(cx.b, *factors(*index)))


def _eliminate(cx: Context, rows: Array, factors: Array, row: Array) -> None:
    """rows -= outer(factors, row)"""

    def product(index: Index) -> Element:
        return elements.term(cx.b, lazy.read(cx, factors, index[:1]), lazy.read(cx, row, index[1:]))

    _update(cx, rows, "sub", product)


def _subtract_product(cx: Context, a: Array, left: Array, right: Array) -> None:
    """a -= left @ right.T"""
    product = products.contract(cx, left, right, 0, 1, a.dtype)
    _update(cx, a, "sub", functools.partial(lazy.read, cx, product))


def _conjugate(cx: Context, x: Element) -> Element:
    return elementwise.apply(cx, "conj", x) if isinstance(x, tuple) else x


def _cholesky(cx: Context, e: Equation, matrix: Array) -> list[Array]:
    """It reads the lower triangle. A matrix that is not positive definite gives NaN."""
    b, a = cx.b, lazy.evaluate(cx, matrix)

    def run(block: _Block, positive: ir.Value) -> Sequence[Element]:
        columns, done = block.onward(block.within(a, 1), 0), block.before(a, 1)
        if block.is_all:
            return _factor_square(cx, a, positive)
        _subtract_product(cx, columns, block.onward(done, 0), block.within(done, 0))
        square = block.within(block.within(a, 0), 1)
        found = _factor_square(cx, square, positive)
        _solve_columns(cx, square, views.transpose(cx, block.after(block.within(a, 1), 0), (1, 0)), False)
        return found

    (positive,) = _blocks(cx, matrix.shape[0], a.dtype, run, ir.TRUE)

    def entry(x: Element, i: ir.Value, j: ir.Value) -> Element:
        x = elements.select(b, positive, x, elements.constant(a.dtype, float("nan")))
        return elements.select(b, b.op("lt", i, j), elements.constant(a.dtype, 0), x)

    return [maps.elementwise(cx, entry, a, maps.iota(cx, a.shape, 0), maps.iota(cx, a.shape, 1))]


def _factor_square(cx: Context, a: Array, positive: ir.Value) -> Sequence[Element]:
    """Cholesky's steps. Gives whether all is still positive."""
    b, n = cx.b, most(a.shape[0])

    def column(j: Int, positive: ir.Value) -> list[ir.Value]:
        def reduced(row: Array) -> Element:
            known = _dot(
                cx,
                a.dtype,
                j,
                n - 1,
                lambda k: (lazy.read(cx, row, [k]), _conjugate(cx, lazy.read(cx, a, [j, k]))),
            )
            return elementwise.apply(cx, "sub", lazy.read(cx, row, [j]), known)

        def solve(index: Index) -> None:
            row = views.row(cx, below, index)
            lazy.write(
                cx, row, [j], elements.element([b.op("div", x, root) for x in elements.parts(reduced(row))])
            )

        square, below = elements.parts(reduced(views.row(cx, a, [j])))[0], _after(cx, a, j, 0)
        root = b.op("sqrt", square)
        lazy.write(cx, a, [j, j], elements.convert(b, root, a.dtype))
        loops.each(cx, below.shape[:1], solve)
        return [b.op("and", positive, b.op("lt", 0, square))]

    return _steps(cx, a.shape[0], column, positive)


def _lu(cx: Context, e: Equation, matrix: Array) -> list[Array]:
    """Partial pivoting. Every row is tested for being the pivot, so no index depends on the data."""
    b, a, (m, n), index_type = cx.b, lazy.evaluate(cx, matrix), matrix.shape, dtype_of(e.avals[1])
    pivots = lazy.new(cx, index_type, (min(m, n),))
    order = lazy.evaluate(cx, maps.convert(cx, maps.iota(cx, (m,), 0), index_type))

    def magnitude(i: Int, k: Int) -> ir.Value:
        sizes = [b.op("abs", x) for x in elements.parts(lazy.read(cx, a, [i, k]))]
        return functools.reduce(functools.partial(b.op, "add"), sizes)

    def exchange(z: Array, i: Int, k: Int, rest: Index) -> None:
        x, y = (lazy.read(cx, z, [row, *rest]) for row in (i, k))
        lazy.write(cx, z, [i, *rest], y)
        lazy.write(cx, z, [k, *rest], x)

    def step(columns: Array, j: Int, k: Int) -> None:
        """Eliminates column k of `a`, which is column j of these."""

        def search(index: Index, pivot: ir.Value, largest: ir.Value) -> list[ir.Value]:
            i = indices.advance(cx, first, index[0], 1)
            size = magnitude(i, k)
            better = b.op("lt", largest, size)
            return [
                b.op("select", better, indices.value(cx, i), pivot),
                b.op("select", better, size, largest),
            ]

        def swap(i: Int) -> None:
            exchange(order, i, k, ())
            loops.each(cx, (n,), functools.partial(exchange, a, i, k))

        def swap_if_pivot(index: Index) -> None:
            i = indices.advance(cx, first, index[0], 1)
            b.if_(indices.test(cx, "eq", i, pivot), lambda: swap(i), list)

        first, factors = indices.op(cx, "add", k, 1), _after(cx, views.fixed(cx, a, {1: k}), k, 0)
        pivot, largest = loops.fold(cx, factors.shape, [indices.value(cx, k), magnitude(k, k)], search)
        lazy.write(cx, pivots, [k], b.convert(pivot, index_type))
        loops.in_order(cx, factors.shape, swap_if_pivot)
        divisor = elements.select(
            b, b.op("ne", largest, 0), lazy.read(cx, a, [k, k]), elements.constant(a.dtype, 1)
        )
        _update(cx, factors, "div", lambda _: divisor)
        rest = _after(cx, columns, j, 1)
        _eliminate(cx, _after(cx, rest, k, 0), factors, views.row(cx, rest, [k]))

    def run(block: _Block) -> None:
        if block.is_all:
            _steps(cx, block.width, lambda k: step(a, k, k))
            return
        columns, rows, lower = block.within(a, 1), block.within(a, 0), block.before(a, 1)
        upper = views.transpose(cx, block.before(a, 0), (1, 0))
        _subtract_product(cx, block.onward(columns, 0), block.onward(lower, 0), block.within(upper, 0))
        _steps(cx, block.width, lambda j: step(columns, j, indices.op(cx, "add", block.first, j)))
        _subtract_product(cx, block.after(rows, 1), block.within(lower, 0), block.after(upper, 0))
        _solve_columns(cx, block.within(rows, 1), block.after(rows, 1), True)

    _blocks(cx, min(m, n), a.dtype, run)
    return [a, pivots, order]


def _solve_column(cx: Context, lower: Array, x: Array, is_unit: bool) -> None:
    """Forward substitution in a copy of `x`, which lies in one piece."""
    n, found = x.shape[0], lazy.evaluate(cx, x)

    def step(i: Int) -> None:
        def subtract(k: Int, rest: Element) -> list[Element]:
            term = elements.term(cx.b, lazy.read(cx, lower, [i, k]), lazy.read(cx, found, [k]))
            return [elementwise.apply(cx, "sub", rest, term)]

        (rest,) = loops.serial(cx, indices.extent(i, most(n) - 1), subtract, [lazy.read(cx, found, [i])])
        rest = rest if is_unit else elementwise.apply(cx, "div", rest, lazy.read(cx, lower, [i, i]))
        lazy.write(cx, found, [i], rest)

    loops.serial(cx, n, step)
    lazy.fill(cx, x, found)


def _solve_columns(cx: Context, lower: Array, x: Array, is_unit: bool) -> None:
    loops.map_(cx, x.shape[1], lambda j: _solve_column(cx, lower, views.fixed(cx, x, {1: j}), is_unit))


def _triangular_solve(cx: Context, e: Equation, a: Array, right: Array) -> list[Array]:
    """Every case is forward substitution on some view of the arrays."""
    flipped = e["transpose_a"] == e["left_side"]
    if e["conjugate_a"] and pairs.is_complex(a.dtype):
        a = maps.elementwise(cx, functools.partial(_conjugate, cx), a)
    axes = (0, 1) if e["left_side"] else (1, 0)
    result = lazy.evaluate(cx, right, axes)
    a, x = views.transpose(cx, a, (1, 0) if flipped else (0, 1)), views.transpose(cx, result, axes)
    if e["lower"] == flipped:
        a, x = views.flip(cx, a, (0, 1)), views.flip(cx, x, (0,))
    n = x.shape[0]

    def run(block: _Block) -> None:
        rows = block.within(a, 0)
        if not block.is_all:
            known = views.transpose(cx, block.before(x, 0), (1, 0))
            _subtract_product(cx, block.within(x, 0), block.before(rows, 1), known)
        _solve_columns(cx, block.within(rows, 1), block.within(x, 0), e["unit_diagonal"])

    if n > _MOST_UNROLLED and x.shape[1] >= _MANY_COLUMNS:
        _blocks(cx, n, x.dtype, run)
        return [result]
    by_rows = x.shape[1] == 1 and layouts.order_of(a)[0] == 0  # either way, the inner loop is contiguous

    def step(i: Int) -> None:
        row = views.row(cx, x, [i])
        if by_rows:
            known = _dot(
                cx, x.dtype, i, n - 1, lambda k: (lazy.read(cx, a, [i, k]), lazy.read(cx, x, [k, 0]))
            )
            _update(cx, row, "sub", lambda _: known)
        if not e["unit_diagonal"]:
            divisor = lazy.read(cx, a, [i, i])
            _update(cx, row, "div", lambda _: divisor)
        if not by_rows:
            _eliminate(cx, _after(cx, x, i, 0), _after(cx, views.fixed(cx, a, {1: i}), i, 0), row)

    _steps(cx, n, step)
    return [result]


def for_each_matrix(algorithm: Rule) -> Rule:
    def rule(cx: Context, e: Equation, *xs: Array) -> list[Array]:
        if xs[0].ndim == 2:
            return algorithm(cx, e, *xs)
        results = [lazy.new(cx, dtype_of(aval), aval.shape) for aval in e.avals]

        def solve(batch: Index) -> None:
            found = algorithm(cx, e, *(views.row(cx, x, batch) for x in xs))
            for result, matrix in zip(results, found, strict=True):
                lazy.fill(cx, views.row(cx, result, batch), matrix)

        loops.each_in_one_map(cx, xs[0].shape[:-2], solve)
        return results

    return rule


def _permutation(pivots: Any, size: int) -> Any:
    """The order of the rows after these swaps."""
    places = lax.broadcasted_iota(pivots.dtype, (*pivots.shape[:-1], size), pivots.ndim - 1)

    def swap(k: Any, order: Any) -> Any:
        pivot = pivots[..., k, None]
        return jnp.take_along_axis(
            order, jnp.where(places == k, pivot, jnp.where(places == pivot, k, places)), -1
        )

    return lax.fori_loop(0, pivots.shape[-1], swap, places)


def _linear_solve(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    lengths = e["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return interpreter.run(cx, e["jaxprs"].solve, [*xs[start : start + lengths.solve], *xs[sum(lengths) :]])


RULES: dict[str, Rule] = {
    "cholesky": for_each_matrix(_cholesky),
    "lu": for_each_matrix(_lu),
    "lu_pivots_to_permutation": lambda cx, e, x: interpreter.inline(cx, _permutation, x, size=e.shape[-1]),
    "triangular_solve": for_each_matrix(_triangular_solve),
    "custom_linear_solve": _linear_solve,
}
