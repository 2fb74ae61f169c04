"""The reverse of a matrix product is a product. Its tangent has two terms, so a gradient takes two."""

import math

from loopax._src import ir
from loopax._src.autodiff.reverse import matrices, specials
from loopax._src.autodiff.reverse.sweep import Cotangents, Sweep
from loopax._src.base.dtypes import INT64
from loopax._src.ir.expand import element
from loopax._src.ir.fold import number

_TINY = 2**13  # multiplies


def reverse_product(sweep: Sweep, op: ir.Product, cts: Cotangents) -> None:
    b = sweep.b

    def backward(x: ir.Matrix) -> ir.Matrix:
        x = x.rename(sweep.primals.__getitem__)
        return x._replace(buffer=sweep.adjoint(x.buffer)) if x.buffer in sweep.linear else x

    ct, left, right = map(backward, (op.target, op.left, op.right))
    is_guarded = op.target.buffer.buffer.kind == "local"
    if op.left.buffer in sweep.linear:
        _add_product(b, left, ct, right.T, is_guarded)
    elif op.right.buffer in sweep.linear:
        _add_product(b, right.T, ct.T, left, is_guarded)
    if not op.adds and sweep.must_clear(op):
        zero = ir.Const(ct.buffer.dtype, 0)
        matrices.each(b, ct, lambda i, j: b.store(ct.buffer, element(b, ct, i, j), zero))


def _add_product(b: ir.Builder, total: ir.Matrix, ct: ir.Matrix, factor: ir.Matrix, is_guarded: bool) -> None:
    """total += ct @ factor. If it `is_guarded`, a zero cotangent stays zero: see specials.py."""
    dtype, is_apart = total.buffer.dtype, _is_apart(b, total)

    # A tiny product takes special values term by term, which is far less code.
    lengths = [*(matrices.static_shape(total) or [_TINY]), number(factor.shape[0]) or _TINY]
    is_tiny = matrices.static_shape(total) and math.prod(lengths) < _TINY
    is_copied = is_guarded and not is_tiny

    def quickly() -> None:
        left = ct if ct.buffer.dtype == dtype else matrices.packed(b, ct, dtype)
        if is_copied:
            right, has_specials = specials.without(b, factor, dtype)
        else:
            right = factor if factor.buffer.dtype == dtype else matrices.packed(b, factor, dtype)
        target = total if is_apart != ir.FALSE else matrices.new_like(b, total, dtype)

        def add(i: ir.Value, j: ir.Value) -> None:
            b.accumulate(total.buffer, element(b, total, i, j), matrices.load(b, target, i, j))

        if matrices.is_by_columns(target):
            b.product(target.T, right.T, left.T, adds=target is total)
        else:
            b.product(target, left, right, adds=target is total)
        if target is not total:
            matrices.each(b, total, add)
        if is_copied:
            specials.add_terms(b, total, left, factor, has_specials)

    # Where the sizes are known only at run time, a copy fits only if the elements are apart.
    can_copy = ir.TRUE if matrices.static_shape(factor) else _is_apart(b, factor)
    can_copy = b.op("and", can_copy, specials.is_finite(b, factor) if is_guarded and is_tiny else ir.TRUE)
    is_static = matrices.static_shape(total) and is_apart == ir.FALSE
    b.if_(
        b.op("and", can_copy, ir.TRUE if is_static else is_apart),
        quickly,
        lambda: _add_term_by_term(b, total, ct, factor, is_guarded),
    )


def _add_term_by_term(
    b: ir.Builder, total: ir.Matrix, ct: ir.Matrix, factor: ir.Matrix, is_guarded: bool
) -> None:
    """It takes matrices that overlap themselves. Plain loops keep its code short."""
    dtype = total.buffer.dtype

    def term(i: ir.Value, k: ir.Value, j: ir.Value) -> None:
        x, y = b.convert(matrices.load(b, ct, i, k), dtype), b.convert(matrices.load(b, factor, k, j), dtype)
        y = b.op("select", b.op("is_zero", x), 0, y) if is_guarded else y
        b.accumulate(total.buffer, element(b, total, i, j), b.op("mul", x, y))

    (rows, depth), columns = ct.shape, total.shape[1]
    b.repeat(rows, lambda i: b.repeat(depth, lambda k: b.repeat(columns, lambda j: term(i, k, j))))


def _is_apart(b: ir.Builder, x: ir.Matrix) -> ir.Value:
    """Whether no two elements of `x` share memory, as those of a broadcast do."""

    def nests(x: ir.Matrix) -> ir.Value:
        rows, columns, down, across = (b.op("abs", b.convert(n, INT64)) for n in (*x.shape, *x.strides))
        width = b.op("mul", b.op("sub", columns, 1), across)
        in_row = b.op("or", b.op("le", columns, 1), b.op("lt", 0, across))
        return b.op("and", in_row, b.op("or", b.op("le", rows, 1), b.op("lt", width, down)))

    return b.op("or", nests(x), nests(x.T))
