"""Which dtype a mix of numbers has: JAX's rules, with explicit 64-bit dtypes honoured.

Note [Default integers]. With x64 off, an int32 may be NumPy's int64 as JAX has narrowed it. So where a Python
int that is no mere literal meets one, the result has 64 bits, as it would have with x64 on. So has a sum.
Such a number is `default`: arrays and floats that are made from it have JAX's 32 bits, and it must fit them.
The same goes for a Python int, unless it is `long`: it comes from a literal or a dtype that needs 64 bits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.values import Array, Num, describe, has_pairs

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


@dataclasses.dataclass(frozen=True, eq=False)
class _Integer(Num):
    """See Note [Default integers]. A weak one is `default` if it is a variable, though it has a span."""

    default: bool = False
    long: bool = False


class Kind(NamedTuple):
    """The type of a `Num`."""

    dtype: DType
    weak: bool = False
    span: tuple[int, int] | None = None
    python: bool = False
    default: bool = False
    long: bool = False

    @property
    def is_pythons(self) -> bool:
        """Whether plain Python would have a number of its own here, and not one of NumPy's."""
        return self.weak or self.python

    @property
    def is_literal(self) -> bool:
        return self.span is not None and not self.default

    def number(self, value: ir.Value) -> Num:
        """The result of arithmetic in this kind."""
        return self.without_span().of(value)

    def of(self, value: ir.Value) -> Num:
        """A number that has this very kind."""
        if (self.default or self.long) and dtypes.is_int(value.dtype):
            return _Integer(value, *self[1:])
        return Num(value, self.weak, self.span, self.python)

    def without_span(self) -> "Kind":
        return self._replace(span=None, default=self.default and not self.weak)


def kind_of(cx: Context, x: Any) -> Kind:
    if isinstance(x, _Integer):
        return Kind(x.dtype, x.weak, x.span, x.python, x.default, x.long)
    if isinstance(x, Num):
        return Kind(x.dtype, x.weak, x.span, x.python)
    if isinstance(x, Array) and not has_pairs(x):
        return Kind(x.dtype)
    if isinstance(x, bool):
        return Kind(BOOL, True, (x, x))
    if isinstance(x, int):
        dtype = next((d for d in (cx.int, INT64, UINT64) if dtypes.holds(d, x, x)), INT64)
        return Kind(dtype, True, (x, x), long=dtype != cx.int and not cx.x64)
    if isinstance(x, float):
        return Kind(cx.float, True)
    raise KernelError(
        f"A number is needed here, not {describe(x)}.", "Use a scalar, or an element of an array."
    )


def array_dtype(cx: Context, kind: Kind) -> DType:
    """The dtype of an array that is made from such a number."""
    if not dtypes.is_int(kind.dtype) or not (kind.weak or kind.default):
        return kind.dtype
    if kind.weak:
        return UINT64 if kind.dtype == UINT64 else INT64 if kind.long else cx.int
    return dtypes.int_type(cx.int.itemsize, dtypes.is_signed(kind.dtype))


def _has_defaults(cx: Context) -> bool:
    return not (cx.x64 or cx.numba)


def as_default(cx: Context, x: Any) -> Any:
    """A sum or a product of integers, as NumPy's default integer. Anything else stays as it is."""
    if not (_has_defaults(cx) and isinstance(x, Num) and dtypes.is_int(x.dtype)):
        return x
    dtype = dtypes.int_type(8, dtypes.is_signed(x.dtype))
    return Kind(dtype, default=True).of(cx.b.convert(x.value, dtype))


def as_variable(cx: Context, kind: Kind) -> Kind:
    """The kind of a literal that a variable starts from, which an int32 must not narrow."""
    is_literal_int = kind.is_literal and dtypes.is_int(kind.dtype)
    return kind._replace(default=True) if is_literal_int and _has_defaults(cx) else kind


def as_literal(cx: Context, x: Any) -> Any:
    """`x` as an operand of whole arrays, which keep their dtype."""
    if isinstance(x, Num) and x.weak and dtypes.is_int(x.dtype) and not kind_of(cx, x).long:
        return Num(x.value, True, x.span or dtypes.bounds(x.dtype))
    return x


def is_narrowed(cx: Context, source: DType, dtype: DType) -> bool:
    """Whether the conversion may be one that NumPy would not make, as its default integer has 64 bits."""
    return _has_defaults(cx) and dtype == INT32 and source in (INT64, UINT64)


def _fits(cx: Context, x: ir.Value, dtype: DType) -> ir.Value:
    b, (low, high), (least, most) = cx.b, cx.bounds(x), dtypes.bounds(dtype)
    above = b.op("le", least, x) if low < least else ir.TRUE
    return b.op("and", above, b.op("le", x, most) if high > most else ir.TRUE)


def fitted(cx: Context, x: ir.Value, dtype: DType) -> ir.Value:
    """The integer `x` as `dtype`. The item fails unless it fits."""
    advice = "; turn on jax_enable_x64" if dtype.itemsize == 4 and not cx.x64 else ""
    text = ("the integer ", f" does not fit in {dtype}{advice}")
    cx.b.check(_fits(cx, x, dtype), ir.Failure("OverflowError", text), x)
    return cx.b.convert(x, dtype)


def held(cx: Context, x: Any, dtype: DType, is_used: Callable[[], ir.Value] = lambda: ir.TRUE) -> ir.Value:
    """The number `x`, in a dtype that stands in for its own. An integer that does not fit has overflowed."""
    b, value = cx.b, cast(cx, x, dtype, wrap=True)
    if cx.numba or not dtypes.is_int(dtype):
        return value
    ok = _fits(cx, x.value, dtype) if isinstance(x, Num) else ir.Const(BOOL, dtypes.holds(dtype, x, x))
    return value if ok == ir.TRUE else b.op("checked", b.op("or", ok, b.op("not", is_used())), value)


def cast(cx: Context, x: Any, dtype: DType, wrap: bool = False) -> ir.Value:
    """The number `x` as `dtype`. A Python int must fit, unless it may `wrap`."""
    if isinstance(x, Num):
        is_pythons = x.weak and not cx.numba and dtypes.is_int(x.dtype) and dtypes.is_int(dtype)
        if not wrap and (is_pythons or is_narrowed(cx, x.dtype, dtype)):
            return fitted(cx, x.value, dtype)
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
    return functools.reduce(functools.partial(_promote, cx), kinds).without_span()


def _promote(cx: Context, x: Kind, y: Kind) -> Kind:
    kind = _join(cx, x, y)
    return kind._replace(python=not kind.weak and x.is_pythons and y.is_pythons)


def _join(cx: Context, x: Kind, y: Kind) -> Kind:
    x, y = sorted((x, y), key=lambda k: (_RANK[dtypes.KINDS[k.dtype]], not k.weak, k.dtype.itemsize))
    if _RANK[dtypes.KINDS[x.dtype]] < _RANK[dtypes.KINDS[y.dtype]]:
        return y
    if x.weak and y.weak:
        span = (min(x.span[0], y.span[0]), max(x.span[1], y.span[1])) if x.span and y.span else None
        dtype, is_variable = UINT64 if UINT64 in (x.dtype, y.dtype) else y.dtype, x.default or y.default
        return Kind(dtype, True, span, default=is_variable and bool(span), long=x.long or y.long)
    if x.weak and cx.numba:
        needs_width = not cx.x64 and x.dtype == INT64 and x.span is None and y.dtype.itemsize < 8
        return x if needs_width else y
    if x.weak:
        is_widened = _has_defaults(cx) and y.dtype == INT32 and not x.is_literal
        return Kind(INT64, default=not x.long) if is_widened else y
    if (x.default or y.default) and Kind(UINT64) not in (x, y):
        return Kind(exact_int(x, y) or INT64, default=all(k.default or k.dtype.itemsize < 8 for k in (x, y)))
    if dtypes.is_float(x.dtype):
        return Kind(FLOAT32) if x.dtype != y.dtype and y.dtype.itemsize == 2 else y
    exact = exact_int(x, y)
    if exact is None:
        return Kind(cx.float, True)
    return Kind(INT32 if exact.itemsize > max(4, y.dtype.itemsize) and not cx.x64 else exact)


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
        return kind if x.span and y.span else kind.without_span()
    exact = exact_int(x, y)
    if exact is None:
        return kind.without_span() if kind.weak and not cx.numba else Kind(UINT64)
    dtype, weak = exact if exact.itemsize >= cx.int.itemsize else cx.int, x.weak or y.weak
    is_long = x.long or y.long or any(not k.weak and k.dtype.itemsize >= 4 for k in (x, y))
    return Kind(dtype, weak, long=weak and is_long and dtype != cx.int)


def inexact(cx: Context, kind: Kind) -> Kind:
    """The type in which NumPy's float functions, and `/`, work on `kind`."""
    if dtypes.is_float(kind.dtype):
        return kind
    is_wide = kind.dtype.itemsize == 8 and not kind.default
    return Kind(cx.float, True) if kind.weak else Kind(FLOAT64 if is_wide else FLOAT32)
