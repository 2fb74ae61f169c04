"""Arithmetic on Python's integers, which is exact or raises OverflowError.

Note [Python's integers]. A weak integer is a true value, whichever dtype holds it. Each operator works in a
dtype that holds its operands and its result, as far as their bounds show. Past 64 bits it works in 64, and
marks the result as `checked`. That is no check yet: lower/exact drops the mark where only the low bits are
ever read, or where ranges prove it needless, and also narrows what loops carry.

A mask of 64 bits gives a uint64. Sums, bitwise results, and products with what is known not to be negative
then stay unsigned. All other results are signed.
"""

from typing import Any, NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, INT32, INT64, UINT64, DType
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import Kind, cast, held, kind_of, promote
from loopax._src.frontend.values import Num, static_int
from loopax._src.ir.intervals import Range, hull, of_integers

_MASK = 2**64 - 1
_BITWISE = ("and", "or", "xor")


class _Operand(NamedTuple):
    """A literal or a `Num`, with its bounds."""

    number: Any
    low: int
    high: int

    @property
    def bounds(self) -> Range:
        return self.low, self.high

    @property
    def is_signed(self) -> bool:
        """Whether an int64 holds it."""
        return dtypes.holds(INT64, self.low, self.high)


def _operand(cx: Context, x: Any) -> _Operand:
    if (n := static_int(x)) is not None:
        return _Operand(int(n), int(n), int(n))
    return _Operand(x, *cx.bounds(x.value))


def bounds(cx: Context, x: Any) -> Range:
    return _operand(cx, x).bounds


def takes(cx: Context, op: str, *xs: Any) -> bool:
    """Whether `op` on these numbers gives one of Python's integers."""
    kind = promote(cx, *(kind_of(cx, x) for x in xs))
    is_int = dtypes.is_int(kind.dtype) or (kind.dtype == BOOL and op not in _BITWISE)
    return is_int and kind.weak and not cx.numba


def number(cx: Context, value: ir.Value, long: bool = False) -> Num:
    """The integer `value` as Python's, in the narrowest dtype that is known to hold it."""
    dtype = next(d for d in (cx.int, INT64, UINT64) if dtypes.holds(d, *cx.bounds(value)))
    return Kind(dtype, True, long=long and not cx.x64).number(cx.b.convert(value, dtype))


def binary(cx: Context, op: str, x: Any, y: Any) -> Num:
    """`op` is one of the IR's. A divisor is not zero."""
    value = _RULES[op](cx, op, _operand(cx, x), _operand(cx, y))
    return number(cx, value, kind_of(cx, x).long or kind_of(cx, y).long)


def unary(cx: Context, name: str, x: Num) -> Num:
    b, operand, long = cx.b, _operand(cx, x), kind_of(cx, x).long
    if name == "pos" or (name == "abs" and operand.low >= 0):
        return number(cx, x.value, long)
    if name != "abs":
        return binary(cx, "sub", 0 if name == "neg" else -1, x)
    most = max(operand.high, -operand.low)
    value = cast(cx, x, cx.int if dtypes.holds(cx.int, 0, most) else INT64)
    ok = ir.TRUE if dtypes.holds(INT64, 0, most) else b.op("ne", value, -most)
    return number(cx, _checked(cx, ok, b.op("abs", value), (0, most)), long)


def _checked(cx: Context, ok: ir.Value, value: ir.Value, found: Range | None) -> ir.Value:
    """`value`, which has wrapped unless `ok`. Its true value lies within `found`."""
    result = cx.b.op("checked", ok, value)
    if found and result is not value:
        cx.bounds.tell(result, *found)
    return result


def _plain(cx: Context, op: str, x: _Operand, y: _Operand) -> ir.Value | None:
    """The op itself, if a dtype holds all that it meets. Only an unsigned operand makes that unsigned."""
    if found := of_integers(op, x.bounds, y.bounds):
        span = hull(found, x.bounds, y.bounds)
        for dtype in (cx.int, INT64) if x.is_signed and y.is_signed else (UINT64,):
            if dtypes.holds(dtype, *span):
                return cx.b.op(op, _bits(cx, x, dtype), _bits(cx, y, dtype))
    return None


def _bits(cx: Context, x: _Operand, dtype: DType) -> ir.Value:
    return cast(cx, x.number, dtype, wrap=True)


def _add(cx: Context, op: str, x: _Operand, y: _Operand) -> ir.Value:
    if value := _plain(cx, op, x, y):
        return value
    b, found = cx.b, of_integers(op, x.bounds, y.bounds)
    if x.is_signed and y.is_signed:
        args = _bits(cx, x, INT64), _bits(cx, y, INT64)
        return _checked(cx, b.op(f"{op}_fits", *args), b.op(op, *args), found)

    def upper_word(z: _Operand) -> ir.Value:
        if z.low >> 64 == z.high >> 64:
            return ir.Const(INT64, min(max(z.low >> 64, -4), 4))
        return b.op("shr", _bits(cx, z, INT64), 63)

    first, second = _bits(cx, x, UINT64), _bits(cx, y, UINT64)
    low = b.op(op, first, second)
    carry = b.convert(b.op("lt", low, first) if op == "add" else b.op("lt", first, second), INT64)
    high = b.op(op, b.op(op, upper_word(x), upper_word(y)), carry)
    if op == "add" and min(x.high, y.high) >= 0:
        return _checked(cx, b.op("eq", high, 0), low, found)
    low = b.convert(low, INT64)
    return _checked(cx, b.op("eq", high, b.op("shr", low, 63)), low, found)


def _multiply(cx: Context, op: str, x: _Operand, y: _Operand) -> ir.Value:
    if value := _plain(cx, op, x, y):
        return value
    b, found = cx.b, of_integers(op, x.bounds, y.bounds)
    if x.is_signed and y.is_signed:
        args = _bits(cx, x, INT64), _bits(cx, y, INT64)
        return _checked(cx, b.op("mul_fits", *args), b.op(op, *args), found)
    sizes = [_magnitude(cx, z) for z in (x, y)]
    ok, product = b.op("umul_fits", *sizes), b.op(op, _bits(cx, x, UINT64), _bits(cx, y, UINT64))
    if min(x.low, y.low) >= 0:
        return _checked(cx, ok, product, found)
    ok = b.op("and", ok, _fits_signed(b, b.op(op, *sizes), _signs_differ(cx, x, y)))
    return _checked(cx, ok, b.convert(product, INT64), found)


def _is_negative(cx: Context, x: _Operand) -> ir.Value:
    return cx.b.op("lt", _bits(cx, x, INT64), 0) if x.low < 0 <= x.high else ir.Const(BOOL, x.low < 0)


def _signs_differ(cx: Context, x: _Operand, y: _Operand) -> ir.Value:
    return cx.b.op("ne", _is_negative(cx, x), _is_negative(cx, y))


def _magnitude(cx: Context, x: _Operand) -> ir.Value:
    if isinstance(x.number, int):
        return held(cx, abs(x.number), UINT64)
    return cx.b.convert(cx.b.op("abs", _bits(cx, x, INT64)), UINT64) if x.low < 0 else _bits(cx, x, UINT64)


def _fits_signed(b: ir.Builder, magnitude: ir.Value, is_negative: ir.Value) -> ir.Value:
    return b.op("le", magnitude, b.op("add", b.convert(is_negative, UINT64), 2**63 - 1))


def _divide(cx: Context, op: str, x: _Operand, y: _Operand) -> ir.Value:
    b = cx.b
    if op == "mod" and y.low == y.high > 0 and y.low.bit_count() == 1:
        return _bitwise(cx, "and", x, _operand(cx, y.low - 1))
    if op == "floordiv" and x.low == -(2**31) and dtypes.holds(INT32, *hull(x.bounds, y.bounds)):
        # Only a divisor of -1 can take the quotient past 32 bits, and division in 64 is much slower.
        first, second = _bits(cx, x, INT32), _bits(cx, y, INT32)
        quotient = b.op(op, first, second)
        if not y.low <= -1 <= y.high:
            return quotient
        return b.op(
            "select", b.op("eq", second, -1), b.op("neg", _bits(cx, x, INT64)), b.convert(quotient, INT64)
        )
    if value := _plain(cx, op, x, y):
        return value
    if x.is_signed and y.is_signed:
        first, second = _bits(cx, x, INT64), _bits(cx, y, INT64)
        ok = b.op("or", b.op("ne", first, -(2**63)), b.op("ne", second, -1))
        return b.op("checked", ok if op == "floordiv" else ir.TRUE, b.op(op, first, second))
    size, divisor, differ = _magnitude(cx, x), _magnitude(cx, y), _signs_differ(cx, x, y)
    rest = b.op("rem", size, divisor)
    is_behind = b.op("and", differ, b.op("ne", rest, 0))
    if op == "mod":
        size = b.op("select", is_behind, b.op("sub", divisor, rest), rest)
        value = b.op("select", _is_negative(cx, y), b.op("neg", size), size)
        return b.convert(value, INT64 if y.is_signed else UINT64)
    size = b.op("add", b.op("div", size, divisor), b.convert(is_behind, UINT64))
    value = b.convert(b.op("select", differ, b.op("neg", size), size), INT64)
    return b.op("checked", _fits_signed(b, size, differ), value)


def _bitwise(cx: Context, op: str, x: _Operand, y: _Operand) -> ir.Value:
    b = cx.b
    if x.is_signed and y.is_signed:
        dtype = cx.int if dtypes.holds(cx.int, *hull(x.bounds, y.bounds)) else INT64
        return b.op(op, _bits(cx, x, dtype), _bits(cx, y, dtype))
    if op != "and" or max(x.high, y.high) > _MASK or min(x.low, y.low) < -(2**63):
        dtype = UINT64 if min(x.high, y.high) >= 0 else INT64
        return b.op(op, held(cx, x.number, dtype), held(cx, y.number, dtype))
    x, y = sorted((x, y), key=lambda z: (not isinstance(z.number, int) or z.low < 0, z.is_signed))
    if isinstance(x.number, int):
        return b.op(op, _bits(cx, y, UINT64), _bits(cx, x, UINT64))
    if y.low >= 0:
        dtype = INT64 if y.is_signed else UINT64
        return b.op(op, _bits(cx, x, dtype), _bits(cx, y, dtype))
    # As a uint64 a negative number would pass for a mask, but it keeps all the high bits of the other.
    value = _bits(cx, x, UINT64)
    return b.op("xor", value, b.op(op, value, b.op("not", _bits(cx, y, UINT64))))


def _shift(cx: Context, op: str, x: _Operand, n: _Operand) -> ir.Value:
    b = cx.b
    if n.low < 0:
        failure = ir.Failure("ValueError", ("negative shift count",))
        b.check(b.op("not", _is_negative(cx, n)), failure)
    if isinstance(n.number, int):
        n = _operand(cx, min(max(n.number, 0), 64))
    elif n.number.dtype != BOOL:
        count = n.number.value if dtypes.holds(INT32, *n.bounds) else b.op("min", n.number.value, 64)
        n = _Operand(Num(count), min(max(n.low, 0), 64), min(max(n.high, 0), 64))
    if n.high < 32 and (value := _plain(cx, op, x, n)):
        return value
    dtype = INT64 if x.is_signed or x.low < 0 else UINT64
    value, count = held(cx, x.number, dtype), _bits(cx, n, dtype)
    result, found = b.op(op, value, count), of_integers(op, x.bounds, n.bounds)
    if op == "shr" or (found and dtypes.holds(dtype, *found)):
        return result
    return _checked(cx, b.op("eq", b.op("shr", result, count), value), result, found)


_RULES = {
    **dict.fromkeys(("add", "sub"), _add),
    "mul": _multiply,
    **dict.fromkeys(("floordiv", "mod"), _divide),
    **dict.fromkeys(_BITWISE, _bitwise),
    **dict.fromkeys(("shl", "shr"), _shift),
}


def power(cx: Context, x: Any, exponent: ir.Value | int) -> Any:
    """The exponent is not negative."""
    if isinstance(exponent, int):
        if exponent < 2:
            return binary(cx, "mul", x, 1) if exponent else number(cx, ir.Const(cx.int, 1))
        half = power(cx, x, exponent // 2)
        square = binary(cx, "mul", half, half)
        return binary(cx, "mul", square, x) if exponent % 2 else square
    b, base = cx.b, _operand(cx, x)
    dtype = INT64 if base.is_signed or base.low < 0 else UINT64

    def times(is_used: ir.Value, one: ir.Value, two: ir.Value) -> ir.Value:
        fits = b.op("mul_fits" if dtype == INT64 else "umul_fits", one, two)
        return b.op(
            "select",
            is_used,
            b.op("checked", b.op("or", fits, b.op("not", is_used)), b.op("mul", one, two)),
            one,
        )

    def step(_: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        product, square, bits = carries
        again = b.convert(rest := b.op("shr", bits, 1), BOOL)
        product = times(b.convert(b.op("and", bits, 1), BOOL), product, square)
        return [again, product, times(again, square, square), rest]

    inits = [ir.Const(dtype, 1), held(cx, base.number, dtype), exponent]
    return number(cx, b.loop(ir.Const(INT32, 64), ir.TRUE, inits, step)[0], kind_of(cx, x).long)


def of_float(cx: Context, x: ir.Value) -> Num:
    """`int(x)`."""
    b, long = cx.b, x.dtype.itemsize == 8
    x = b.convert(x, x.dtype if long else FLOAT32)
    failure = ir.Failure("OverflowError", ("the float ", " cannot become an integer of 64 bits"))
    b.check(b.op("convert_fits", x), failure, x)
    # No float lies just below 2 ** 63, so a small sum with this needs no check.
    return number(cx, b.op("assume", b.convert(x, INT64), -(2**63), 2**63 - 2**10), long)


def compare_with_float(cx: Context, op: str, x: Any, y: Any, kind: Kind) -> ir.Value:
    """Compares an integer and a float of `kind`, in either order, with no rounding."""
    b, is_first = cx.b, dtypes.is_float(kind_of(cx, y).dtype)
    whole, real = _operand(cx, x if is_first else y), cast(cx, y if is_first else x, kind.dtype)

    def test(one: ir.Value, two: ir.Value) -> ir.Value:
        return b.op(op, one, two) if is_first else b.op(op, two, one)

    rounded = cast(cx, whole.number, kind.dtype)
    digits = 53 if kind.dtype.itemsize == 8 else 24
    if max(-whole.low, whole.high) <= 2**digits or whole.high > _MASK or whole.low < -(2**63):
        return test(rounded, real)
    # Rounding keeps order. Where it makes the two equal, the float is whole, and at most one past the dtype.
    dtype = next(d for d in (INT32, INT64, UINT64) if dtypes.holds(d, *whole.bounds))
    is_past = b.op("le", float(dtypes.bounds(dtype)[1] + 1), real)
    as_integers = test(_bits(cx, whole, dtype), b.convert(real, dtype))
    tied = b.op("select", is_past, test(ir.Const(INT32, 0), ir.Const(INT32, 1)), as_integers)
    return b.op("select", b.op("eq", rounded, real), tied, test(rounded, real))
