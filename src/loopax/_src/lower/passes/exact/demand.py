"""How many low bits of each integer a program reads. Sums and products get those right even if they wrap."""

from collections import defaultdict
from collections.abc import Iterator

from loopax._src import ir
from loopax._src.base import dtypes

_WHOLE = 65  # more bits than any dtype has
_RING = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "convert")


def read_whole(program: ir.Program) -> set[ir.Op]:
    """The `checked` ops whose true values matter."""
    sources: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
    pending: list[tuple[ir.Value, int]] = []
    for op in program.body.walk():
        roots = () if isinstance(op, ir.Apply) else op.operands
        if isinstance(op, ir.If):
            sources.update((result, sides) for result, *sides in op.merges)
        elif isinstance(op, ir.Loop):
            roots, surely_runs = (op.count, op.go, op.again), op.go == ir.TRUE and (op.static_count or 0) > 0
            for carry in op.carries:
                sources[carry.param] = [carry.init, carry.next]
                sources[carry.result] = [carry.next] if surely_runs else [carry.init, carry.next]
        elif isinstance(op, ir.Map):
            roots += op.body.yields
        pending += ((x, _WHOLE) for x in roots)
    bounds, bits = ir.intervals.Bounds({}), defaultdict[ir.Value, int](int)
    while pending:
        x, wanted = pending.pop()
        if wanted > bits[x]:
            bits[x] = wanted
            pending += _of_args(x.op, wanted, bounds) if isinstance(x.op, ir.Apply) else ()
            pending += ((source, wanted) for source in sources.get(x, ()))
    return {mark for x, n in bits.items() if n == _WHOLE and (mark := x.made_by("checked"))}


def _of_args(op: ir.Apply, bits: int, bounds: ir.intervals.Bounds) -> Iterator[tuple[ir.Value, int]]:
    """The bits of each argument that decide so many of the result."""
    wanted = [_WHOLE] * len(op.args)
    if not all(dtypes.is_int(x.dtype) for x in (op.result, op.args[-1])):
        pass
    elif op.kind == "checked":
        wanted = [_WHOLE if bits == _WHOLE else 0, bits]
    elif op.kind == "select":
        wanted = [_WHOLE, bits, bits]
    elif op.kind == "shl":
        wanted[0] = bits
    elif op.kind == "shr" and isinstance(count := op.args[1], ir.Const) and count.value >= 0:
        wanted[0] = min(bits + count.value, _WHOLE)
    elif op.kind in _RING:
        wanted = [bits] * len(op.args)
    if op.kind == "and" and dtypes.is_int(op.result.dtype):
        # An unsigned value may be the low bits of a negative number, unless it is a constant.
        masks = [k for k, x in enumerate(op.args) if isinstance(x, ir.Const) or dtypes.is_signed(x.dtype)]
        widths = [(high.bit_length(), k) for k in masks for low, high in [bounds(op.args[k])] if low >= 0]
        if widths:
            width, k = min(widths)
            wanted[1 - k] = min(bits, width)
    return zip(op.args, wanted, strict=True)
