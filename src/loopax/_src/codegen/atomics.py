"""Updates of one element by many GPU threads."""

from llvmlite import ir as ll

from loopax._src.base import dtypes, llvm
from loopax._src.base.dtypes import DType
from loopax._src.codegen import scalar, warps


def update(
    b: ll.IRBuilder, pointer: ll.Value, x: ll.Value, kind: str, dtype: DType, by_warp: bool = False
) -> None:
    """The element, of 32 or 64 bits, becomes `kind(element, x)`. A sum may go `by_warp` first."""
    if by_warp:
        is_first, total = warps.sum_by_address(b, pointer, x)
        with b.if_then(is_first):
            update(b, pointer, total, kind, dtype)
    elif kind == "add" and dtypes.is_float(dtype):
        b.atomic_rmw("fadd", pointer, x, "monotonic")
    elif kind != "mul" and dtypes.is_int(dtype):
        is_unsigned = kind in ("min", "max") and not dtypes.is_signed(dtype)
        b.atomic_rmw(f"u{kind}" if is_unsigned else kind, pointer, x, "monotonic")
    else:
        _retry(b, pointer, x, kind, dtype)


def _retry(b: ll.IRBuilder, pointer: ll.Value, x: ll.Value, kind: str, dtype: DType) -> None:
    bits = ll.IntType(8 * dtype.itemsize)
    guess, before = b.load(pointer, typ=bits), b.block
    again, done = b.append_basic_block(), b.append_basic_block()
    b.branch(again)
    b.position_at_end(again)
    old = llvm.phi(b, (guess, before))
    new = scalar.emit(b, kind, dtype, dtype, [b.bitcast(old, x.type), x])
    outcome = b.cmpxchg(pointer, old, b.bitcast(new, bits), "monotonic")
    old.add_incoming(b.extract_value(outcome, 0), b.block)
    b.cbranch(b.extract_value(outcome, 1), done, again)
    b.position_at_end(done)
