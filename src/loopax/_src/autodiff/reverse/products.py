"""The reverse of a matrix product is a product. Its tangent has two terms, so a gradient takes two."""

from loopax._src import ir
from loopax._src.autodiff.reverse import matrices
from loopax._src.autodiff.reverse.sweep import Cotangents, Sweep
from loopax._src.base.dtypes import INT64
from loopax._src.ir.expand import element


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
    """total += ct @ factor.

    A zero cotangent must stay zero whatever it multiplies: see Note [Unused values]. That takes a slow path,
    and matters only if the factor or the result, whichever is smaller to look through, is not finite.
    """
    dtype = total.buffer.dtype

    def slowly() -> None:
        _add_term_by_term(b, total, ct, factor, is_guarded)

    shape, depth = matrices.static_shape(total), (matrices.static_shape(factor) or (0, 0))[0]
    if not dtype == ct.buffer.dtype == factor.buffer.dtype:
        if not (shape and depth):
            return slowly()
        ct, factor = (x if x.buffer.dtype == dtype else matrices.packed(b, x, dtype) for x in (ct, factor))

    def into(target: ir.Matrix, adds: bool) -> None:
        if matrices.is_by_columns(target):
            b.product(target.T, factor.T, ct.T, adds)
        else:
            b.product(target, ct, factor, adds)

    is_apart = _is_apart(b, total)
    if shape and ((is_guarded and shape[0] < depth) or is_apart == ir.FALSE):
        into(result := matrices.new_like(b, total, dtype), adds=False)

        def add(i: ir.Value, j: ir.Value) -> None:
            b.accumulate(total.buffer, element(b, total, i, j), matrices.load(b, result, i, j))

        is_sound = matrices.is_finite(b, result) if is_guarded else ir.TRUE
        b.if_(is_sound, lambda: matrices.each(b, total, add), slowly)
    else:
        is_sound = matrices.is_finite(b, factor) if is_guarded else ir.TRUE
        b.if_(b.op("and", is_apart, is_sound), lambda: into(total, adds=True), slowly)
    return None


def _add_term_by_term(
    b: ir.Builder, total: ir.Matrix, ct: ir.Matrix, factor: ir.Matrix, is_guarded: bool
) -> None:
    """It takes any dtypes, and a `total` that overlaps itself. Plain loops keep its code short."""
    dtype = total.buffer.dtype

    def term(i: ir.Value, k: ir.Value, j: ir.Value) -> None:
        x, y = b.convert(matrices.load(b, ct, i, k), dtype), b.convert(matrices.load(b, factor, k, j), dtype)
        y = b.op("select", b.op("eq", x, 0), 0, y) if is_guarded else y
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
