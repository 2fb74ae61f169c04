"""Which dtype a mix of numbers has: JAX's rules, with explicit 64-bit dtypes honoured."""

import functools
from typing import Any, NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.values import Array, Num, describe, has_pairs

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


class Kind(NamedTuple):
    """The type of a `Num`."""

    dtype: DType
    weak: bool = False
    span: tuple[int, int] | None = None
    python: bool = False

    @property
    def is_pythons(self) -> bool:
        """Whether plain Python would have a number of its own here, and not one of NumPy's."""
        return self.weak or self.python

    def number(self, value: ir.Value) -> Num:
        """The result of arithmetic in this kind."""
        return Num(value, self.weak, python=self.python)


def kind_of(cx: Context, x: Any) -> Kind:
    if isinstance(x, Num):
        return Kind(x.dtype, x.weak, x.span, x.python)
    if isinstance(x, Array) and not has_pairs(x):
        return Kind(x.dtype)
    if isinstance(x, bool):
        return Kind(BOOL, True, (x, x))
    if isinstance(x, int):
        dtype = next((d for d in (cx.int, INT64, UINT64) if dtypes.holds(d, x, x)), INT64)
        return Kind(dtype, True, (x, x))
    if isinstance(x, float):
        return Kind(cx.float, True)
    raise KernelError(
        f"A number is needed here, not {describe(x)}.", "Use a scalar, or an element of an array."
    )


def cast(cx: Context, x: Any, dtype: DType, wrap: bool = False) -> ir.Value:
    """The number `x` as `dtype`. A literal must fit, unless `wrap` says that the user asked for the cast."""
    if isinstance(x, Num):
        return cx.b.convert(x.value, dtype)
    if isinstance(x, Array):
        raise KernelError(f"A scalar is needed here, not {describe(x)}.", "Index the array, or reduce it.")
    kind_of(cx, x)
    if isinstance(x, float):
        return cx.b.convert(ir.Const(FLOAT64, x), dtype)
    if dtypes.is_int(dtype) and not wrap and not dtypes.holds(dtype, x, x):
        raise KernelError(
            f"The integer {x} does not fit in {dtype}.",
            "Convert the other value to a wider dtype, as in np.int64(x).",
        )
    return run_static(ir.Const, dtype, x)


def promote(cx: Context, *kinds: Kind) -> Kind:
    """The type of the result of arithmetic."""
    return functools.reduce(functools.partial(_promote, cx), kinds)._replace(span=None)


def _promote(cx: Context, x: Kind, y: Kind) -> Kind:
    kind = _join(cx, x, y)
    return kind._replace(python=not kind.weak and x.is_pythons and y.is_pythons)


def _join(cx: Context, x: Kind, y: Kind) -> Kind:
    x, y = sorted((x, y), key=lambda k: (_RANK[dtypes.KINDS[k.dtype]], not k.weak, k.dtype.itemsize))
    if _RANK[dtypes.KINDS[x.dtype]] < _RANK[dtypes.KINDS[y.dtype]]:
        return y
    if x.weak and y.weak:
        span = (min(x.span[0], y.span[0]), max(x.span[1], y.span[1])) if x.span and y.span else None
        return Kind(UINT64 if UINT64 in (x.dtype, y.dtype) else y.dtype, True, span)
    if x.weak:
        # With x64 off, a weak integer has 64 bits only because it needs them.
        needs_width = not cx.x64 and x.dtype == INT64 and x.span is None and y.dtype.itemsize < 8
        return x if needs_width else y
    if dtypes.is_float(x.dtype):
        return Kind(FLOAT32) if x.dtype != y.dtype and y.dtype.itemsize == 2 else y
    dtype = exact_int(x, y)
    if dtype is None:
        return Kind(cx.float, True)
    return Kind(INT32 if dtype.itemsize > max(4, y.dtype.itemsize) and not cx.x64 else dtype)


def exact_int(*kinds: Kind) -> DType | None:
    """The narrowest dtype that holds every value of these integers and is no narrower than a strong one."""
    spans = [kind.span or dtypes.bounds(kind.dtype) for kind in kinds]
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    candidates = [kind.dtype for kind in sorted(kinds, key=lambda kind: kind.weak)]
    candidates += (dtypes.INT16, INT32, INT64, UINT64)
    return next((dtype for dtype in candidates if dtypes.holds(dtype, low, high)), None)


def unify(cx: Context, x: Kind, y: Kind) -> Kind:
    """The type of a number that may be either of two. Unlike `promote`, it loses no integer."""
    if cx.numba and x.weak != y.weak:  # to Numba a literal is an int64, however small
        x, y = (k._replace(span=None) if dtypes.is_int(k.dtype) else k for k in (x, y))
    kind = _promote(cx, x, y)
    if not dtypes.is_int(kind.dtype) or all(
        dtypes.holds(kind.dtype, *(k.span or dtypes.bounds(k.dtype))) for k in (x, y)
    ):
        return kind._replace(span=kind.span if x.span and y.span else None)
    exact = exact_int(x, y)
    if exact is None:
        return Kind(UINT64)
    return Kind(exact if exact.itemsize >= cx.int.itemsize else cx.int, x.weak or y.weak)


def inexact(cx: Context, kind: Kind) -> Kind:
    """The type in which NumPy's float functions, and `/`, work on `kind`."""
    if dtypes.is_float(kind.dtype):
        return kind
    return Kind(cx.float, True) if kind.weak else Kind(FLOAT64 if kind.dtype.itemsize == 8 else FLOAT32)
