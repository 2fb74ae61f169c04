"""The elements of arrays: IR values, or pairs of them for complex numbers and keys."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, FLOAT64
from loopax._src.frontend import pairs
from loopax._src.frontend.values import Element

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def parts(*elements: Element) -> list[ir.Value]:
    return [part for x in elements for part in (x if isinstance(x, tuple) else (x,))]


def element(values: Sequence[ir.Value]) -> Element:
    return tuple(values) if values[1:] else values[0]


def regroup(values: Iterable[ir.Value], like: Iterable[Element]) -> list[Element]:
    """The inverse of `parts`."""
    rest = iter(values)
    return [element([next(rest) for _ in parts(x)]) for x in like]


def dtype_of(x: Element) -> Any:
    if not isinstance(x, tuple):
        return x.dtype
    return pairs.complex_dtype(x[0].dtype) if dtypes.is_float(x[0].dtype) else pairs.key_dtype()


def constant(dtype: Any, value: Any) -> Element:
    part = pairs.part_dtype(dtype)
    if pairs.is_complex(dtype):
        return ir.Const(part, complex(value).real), ir.Const(part, complex(value).imag)
    return element([ir.Const(part, value)] * pairs.width(dtype))


def convert(b: ir.Builder, x: Element, dtype: Any) -> Element:
    part = pairs.part_dtype(dtype)
    if pairs.width(dtype) == 2:
        return tuple(b.convert(z, part) for z in (x if isinstance(x, tuple) else (x, ir.Const(part, 0))))
    if isinstance(x, tuple) and dtype == BOOL:
        return b.op("or", b.convert(x[0], BOOL), b.convert(x[1], BOOL))
    return b.convert(parts(x)[0], dtype)


def select(b: ir.Builder, c: ir.Value, x: Element, y: Element) -> Element:
    return element([b.op("select", c, *both) for both in zip(parts(x), parts(y), strict=True)])


def choose(b: ir.Builder, c: ir.Value, then: Callable[[], Element], other: Callable[[], Element]) -> Element:
    """Unlike `select`, it evaluates only one side."""
    return element(b.if_(c, lambda: parts(then()), lambda: parts(other())))


def op_for(kind: str, dtype: Any) -> str:
    """The op that stands for `kind` on `dtype`: bools have logic in place of arithmetic."""
    return _ON_BOOLS.get(kind, kind) if dtype == BOOL else kind


def combine(b: ir.Builder, kind: str, x: Element, y: Element) -> Element:
    """One of the ops that reductions use. Complex numbers have only sums and products."""
    if not isinstance(x, tuple):
        return b.op(op_for(kind, x.dtype), x, y)
    if kind != "mul":
        return b.op(kind, x[0], y[0]), b.op(kind, x[1], y[1])
    real = b.op("sub", b.op("mul", x[0], y[0]), b.op("mul", x[1], y[1]))
    return real, b.op("add", b.op("mul", x[0], y[1]), b.op("mul", x[1], y[0]))


def term(b: ir.Builder, x: Element, y: Element) -> Element:
    """A product that only a sum reads, so that the two may fuse. See Note [One rounding] in fusing.py."""
    return b.op("fusable_mul", x, y) if dtype_of(x) in (FLOAT32, FLOAT64) else combine(b, "mul", x, y)


def ordinal(b: ir.Builder, x: ir.Value) -> ir.Value:
    """An integer that sorts as the float `x` does in IEEE's total order."""
    if not dtypes.is_float(x.dtype):
        return x
    bits = b.bitcast(x, dtypes.int_type(x.dtype.itemsize, signed=True))
    return b.op("select", b.op("lt", bits, 0), b.op("xor", bits, dtypes.bounds(bits.dtype)[1]), bits)
