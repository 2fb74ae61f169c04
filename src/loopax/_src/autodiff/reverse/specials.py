"""Infinities and NaNs in the factor of a cotangent's product.

A zero cotangent must stay zero whatever it multiplies: see Note [Unused values]. So the product takes a copy
of the factor with a sign in place of each special value, and maps then add the terms that those values make.
They run no iteration if there are none. No branch stands around the product, as a GPU would wait for it.
"""

from collections.abc import Callable

from loopax._src import ir
from loopax._src.autodiff.reverse import matrices
from loopax._src.base.dtypes import BOOL, DType
from loopax._src.ir.expand import element
from loopax._src.ir.fold import number


def _is_finite(b: ir.Builder, x: ir.Value) -> ir.Value:
    return b.op("is_zero", b.op("sub", x, x))


def is_finite(b: ir.Builder, x: ir.Matrix) -> ir.Value:
    return _every(b, x, lambda i, j: _is_finite(b, matrices.load(b, x, i, j)))


def _every(b: ir.Builder, x: ir.Matrix, test: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    """Whether all elements pass. If the rows lie end to end, they count as one."""
    every = [("and", ir.TRUE)]
    if matrices.is_by_columns(x):
        return _every(b, x.T, lambda j, i: test(i, j))
    if matrices.static_shape(x) and list(map(number, x.strides)) == [number(x.shape[1]), 1]:
        return b.map(matrices.size(b, x), lambda j: [test(ir.Const(j.dtype, 0), j)], every)[0]
    return b.map(x.shape[0], lambda i: b.map(x.shape[1], lambda j: [test(i, j)], every), every)[0]


def without(b: ir.Builder, x: ir.Matrix, dtype: DType) -> tuple[ir.Matrix, ir.Value]:
    """A copy of `x` that is finite, and whether `x` is not."""
    copy = matrices.new_like(b, x, dtype)

    def move(i: ir.Value, j: ir.Value) -> ir.Value:
        y = b.convert(matrices.load(b, x, i, j), dtype)
        finite = b.op("select", _is_finite(b, y), y, b.op("copysign", 1, y))
        b.store(copy.buffer, element(b, copy, i, j), finite)
        return _is_finite(b, y)

    return copy, b.op("rarely", b.op("not", _every(b, x, move)))


def add_terms(b: ir.Builder, total: ir.Matrix, ct: ir.Matrix, factor: ir.Matrix, is_needed: ir.Value) -> None:
    """Adds the terms of `ct @ factor` that have a special factor and no zero cotangent."""
    dtype, (rows, depth) = total.buffer.dtype, ct.shape

    def when_needed(count: ir.Value, body: Callable[[ir.Value], None]) -> None:
        b.map(b.op("select", is_needed, count, 0), body, bound=number(count))

    def nonzero_rows(x: ir.Matrix) -> ir.Value:
        def look(i: ir.Value, j: ir.Value) -> list[ir.Value]:
            return [b.op("is_zero", matrices.load(b, x, i, j))] * 2

        def row(i: ir.Value) -> None:
            (is_zero,) = b.loop(x.shape[1], ir.TRUE, [ir.TRUE], lambda j, _: look(i, j))
            b.store(flags, i, b.op("not", is_zero))

        flags = matrices.local_for(b, x, BOOL, x.shape[0])
        when_needed(x.shape[0], row)
        return flags

    live_rows, live_terms = nonzero_rows(ct), nonzero_rows(ct.T)

    def column(j: ir.Value) -> None:
        def widen(k: ir.Value, ends: list[ir.Value]) -> list[ir.Value]:
            is_special = b.op("not", _is_finite(b, matrices.load(b, factor, k, j)))
            counts = b.op("and", is_special, b.load(live_terms, k))
            wider = b.op("min", ends[0], k), b.op("add", k, 1)
            return [ir.TRUE, *(b.op("select", counts, *pair) for pair in zip(wider, ends, strict=True))]

        def entry(i: ir.Value) -> None:
            def term(k: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
                k = b.op("add", k, start)
                x, y = matrices.load(b, ct, i, k), b.convert(matrices.load(b, factor, k, j), dtype)
                is_skipped = b.op("or", b.op("is_zero", x), _is_finite(b, y))
                new = b.op("add", sums[0], b.op("select", is_skipped, -0.0, b.op("mul", x, y)))
                # The sum is 0, infinite or NaN, and a NaN stays.
                return [b.op("or", b.op("is_zero", new), b.op("is_zero", b.op("div", 1, new))), new]

            length = b.op("sub", stop, start)
            (found,) = b.loop(length, b.load(live_rows, i), [ir.Const(dtype, -0.0)], term)
            b.accumulate(total.buffer, element(b, total, i, j), found)

        start, stop = b.loop(depth, ir.TRUE, [depth, ir.Const(depth.dtype, 0)], widen)
        b.repeat(b.op("select", b.op("lt", start, stop), rows, 0), entry, bound=number(rows))

    when_needed(total.shape[1], column)
