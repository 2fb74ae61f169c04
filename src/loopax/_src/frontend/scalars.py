"""Python's operators on numbers."""

import math
import operator
from collections.abc import Callable
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, INT64, UINT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import integers
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.promotion import Kind, cast, exact_int, held, inexact, kind_of, promote, unify
from loopax._src.frontend.values import Num, is_static, static_int

_LONGEST_PRODUCT = 16  # a larger whole power of a float goes to pow, which rounds less


def binary(cx: Context, name: str, x: Any, y: Any) -> Any:
    """`name` is the operator's name in Python's `operator` module."""
    if not isinstance(x, Num) and not isinstance(y, Num) and not _explodes(name, y):
        try:
            result = getattr(operator, name)(x, y)
            if not isinstance(result, complex):
                return result
        except (ArithmeticError, TypeError, ValueError):
            pass  # compiled instead, it gives IEEE's answer, fails when reached, or is refused
    return _BINARY[name](cx, x, y)


def _explodes(name: str, y: Any) -> bool:
    return name in ("pow", "lshift") and isinstance(y, int) and y > 4096


def unary(cx: Context, name: str, x: Any) -> Any:
    kind = kind_of(cx, x)
    if name == "invert" and (dtypes.is_float(kind.dtype) or (kind.dtype == BOOL and kind.weak)):
        raise KernelError(
            "`~` takes an integer or a NumPy bool. On a Python bool it gives -1 or -2.", "Write `not x`."
        )
    if not isinstance(x, Num):
        return getattr(operator, name)(x)
    if integers.takes(cx, name, x):
        return integers.unary(cx, name, x)
    if name == "invert":
        return kind.number(cx.b.op("not", x.value))
    if name == "abs" and kind == Kind(BOOL):
        return x
    kind = _arithmetic_kind(cx, x)
    value = cast(cx, x, kind.dtype)
    return kind.number(value if name == "pos" else cx.b.op(name, value))


def truth(cx: Context, x: Any) -> ir.Value:
    return cast(cx, x, BOOL)


def choose(cx: Context, c: ir.Value, x: Any, y: Any) -> Num:
    kind = unify(cx, kind_of(cx, x), kind_of(cx, y))
    first, second = held(cx, x, kind.dtype, lambda: c), held(cx, y, kind.dtype, lambda: cx.b.op("not", c))
    return kind.of(cx.b.op("select", c, first, second))


def extreme(cx: Context, name: str, x: Any, y: Any) -> Any:
    """Python's `min` or `max`: `x`, unless `y` is strictly beyond it."""
    if is_static((x, y)):
        return run_static(min if name == "min" else max, x, y)
    kinds = kind_of(cx, x), kind_of(cx, y)
    kind = unify(cx, *kinds)
    if dtypes.is_int(kind.dtype) and exact_int(*kinds) is not None:
        return apply(cx, name, kind, x, y)
    is_beyond = binary(cx, "lt" if name == "min" else "gt", y, x).value
    if not dtypes.is_int(kind.dtype) or name == "max":
        return choose(cx, is_beyond, y, x)
    # The less of a uint64 and a signed integer fits the latter.
    sides = held(cx, y, INT64, lambda: is_beyond), held(cx, x, INT64, lambda: cx.b.op("not", is_beyond))
    return kind.number(cx.b.op("select", is_beyond, *sides))


def apply(cx: Context, op: str, kind: Kind, *xs: Any) -> Num:
    """An IR op on numbers that are first converted to `kind`."""
    return kind.number(cx.b.op(op, *(cast(cx, x, kind.dtype) for x in xs)))


def common(cx: Context, *xs: Any) -> Kind:
    return promote(cx, *(kind_of(cx, x) for x in xs))


def _arithmetic_kind(cx: Context, *xs: Any) -> Kind:
    kind = common(cx, *xs)
    if kind.dtype != BOOL:
        return kind
    if not kind.weak:
        raise KernelError("NumPy has no such arithmetic on bools.", "Convert them first, as in int(x).")
    return Kind(cx.int, True)


def _ring(op: str, on_bools: str | None) -> Callable[[Context, Any, Any], Num]:
    """An operator that commutes with wrapping, so its operands may be narrowed first."""

    def rule(cx: Context, x: Any, y: Any) -> Num:
        if on_bools and common(cx, x, y) == Kind(BOOL):
            return apply(cx, on_bools, Kind(BOOL), x, y)
        if integers.takes(cx, op, x, y):
            return integers.binary(cx, op, x, y)
        return apply(cx, op, _arithmetic_kind(cx, x, y), x, y)

    return rule


def _integers(cx: Context, *xs: Any) -> Kind:
    kind = common(cx, *xs)
    if dtypes.is_float(kind.dtype):
        raise KernelError(
            "Bitwise operators take integers or bools, and uint64 does not mix with a signed dtype.",
            "Convert the operands, as in int(x) or np.uint64(x).",
        )
    return kind


def _bitwise(op: str) -> Callable[[Context, Any, Any], Num]:
    def rule(cx: Context, x: Any, y: Any) -> Num:
        kind = _integers(cx, x, y)
        return integers.binary(cx, op, x, y) if integers.takes(cx, op, x, y) else apply(cx, op, kind, x, y)

    return rule


def _exactly(cx: Context, op: str, x: Any, y: Any) -> Num:
    """An integer op on the operands' true values. Only its result wraps."""
    if integers.takes(cx, op, x, y):
        return integers.binary(cx, op, x, y)
    kind = _arithmetic_kind(cx, x, y)
    if not cx.numba:  # as in NumPy, a Python int must fit its partner
        x, y = (Num(cast(cx, z, kind.dtype)) if isinstance(z, Num) and z.weak else z for z in (x, y))
    wide = exact_int(kind, kind_of(cx, x), kind_of(cx, y)) or kind.dtype
    return kind.number(cx.b.convert(apply(cx, op, Kind(wide), x, y).value, kind.dtype))


def _shift(op: str) -> Callable[[Context, Any, Any], Num]:
    def rule(cx: Context, x: Any, y: Any) -> Num:
        _integers(cx, x, y)
        return _exactly(cx, op, x, y)

    return rule


def _divide(cx: Context, x: Any, y: Any) -> Num:
    return apply(cx, "div", inexact(cx, common(cx, x, y)), x, y)


def _floored(op: str) -> Callable[[Context, Any, Any], Num]:
    def rule(cx: Context, x: Any, y: Any) -> Num:
        kind = _arithmetic_kind(cx, x, y)
        if dtypes.is_float(kind.dtype):
            quotient, remainder = _float_divmod(cx.b, cast(cx, x, kind.dtype), cast(cx, y, kind.dtype))
            return kind.number(quotient if op == "floordiv" else remainder)
        cx.b.check(truth(cx, y), ir.Failure("ZeroDivisionError", ("integer division or modulo by zero",)))
        return _exactly(cx, op, x, y)

    return rule


def _float_divmod(b: ir.Builder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Built on the exact remainder: floor(x / y) would make 1 // 0.1 ten, where Python has nine."""
    rest = b.op("rem", x, y)
    behind = b.op("and", b.op("ne", rest, 0), b.op("ne", b.op("lt", rest, 0), b.op("lt", y, 0)))
    remainder = b.op("signed_like", b.op("select", behind, b.op("add", rest, y), rest), y)
    whole = b.op("rint", b.op("div", b.op("sub", x, rest), y))
    whole = b.op("select", behind, b.op("sub", whole, 1), whole)
    ratio = b.op("stop_gradient", b.op("div", x, y))
    return b.op("select", b.op("eq", y, 0), ratio, b.op("copysign", whole, ratio)), remainder


def _power(cx: Context, x: Any, y: Any) -> Num:
    b, kind = cx.b, _arithmetic_kind(cx, x, y)
    n = int(y) if isinstance(y, float) and y.is_integer() else static_int(y)
    if n is not None and n < 0 and kind.weak:
        kind = inexact(cx, kind)
    if dtypes.is_int(kind.dtype) and integers.takes(cx, "pow", x, y):
        return integers.power(cx, x, _exponent(cx, y) if n is None else n)
    base = cast(cx, x, kind.dtype)
    if dtypes.is_int(kind.dtype):
        value = (
            _product(b, base, n) if n is not None and n >= 0 else _integer_power(b, base, _exponent(cx, y))
        )
    elif n is not None and abs(n) <= _LONGEST_PRODUCT:
        value = whole_power(b, base, n)
    elif isinstance(y, float) and y == 0.5:
        value = b.op("sqrt", base)
    else:
        value = b.op("pow", base, cast(cx, y, kind.dtype))
    return kind.number(value)


def whole_power(b: ir.Builder, x: ir.Value, n: int) -> ir.Value:
    """The float `x` to the power `n`."""
    if x.dtype.itemsize < 4:
        return b.convert(whole_power(b, b.convert(x, FLOAT32), n), x.dtype)
    if abs(n) > _LONGEST_PRODUCT:
        return b.op("pow", x, float(n))
    if n >= 0:
        return _product(b, x, n)
    if n == -1:
        return b.op("div", 1.0, x)
    # The reciprocals of the largest floats are subnormal, and would be flushed but for the factor of 4.
    divisor = b.op("mul", b.op("mul", _product(b, x, -n // 2), 4), _product(b, x, -n - -n // 2))
    return b.op("as_power", b.op("div", 4.0, divisor), x, n)


def _product(b: ir.Builder, x: ir.Value, n: int) -> ir.Value:
    if n < 2:
        return x if n else ir.Const(x.dtype, 1)
    half = _product(b, x, n // 2)
    square = b.op("mul", half, half)
    return b.op("mul", square, x) if n % 2 else square


def _exponent(cx: Context, y: Any) -> ir.Value:
    b = cx.b
    dtype = kind_of(cx, y).dtype
    exponent = cast(cx, y, cx.int if dtype == BOOL else dtype)
    text = ("an integer cannot be raised to the negative power ", "; make the base a float")
    b.check(b.op("le", 0, exponent), ir.Failure("ValueError", text), exponent)
    return exponent


def _integer_power(b: ir.Builder, base: ir.Value, exponent: ir.Value) -> ir.Value:
    def step(_: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        product, square, bits = carries
        product = b.op("select", b.convert(b.op("and", bits, 1), BOOL), b.op("mul", product, square), product)
        bits = b.op("shr", bits, 1)
        return [b.convert(bits, BOOL), product, b.op("mul", square, square), bits]

    return b.loop(ir.Const(dtypes.INT32, 64), ir.TRUE, [ir.Const(base.dtype, 1), base, exponent], step)[0]


def _compare_floats(cx: Context, op: str, x: Any, y: Any) -> ir.Value:
    """Python compares an integer with a float exactly. So does NumPy, if a float64 holds the integer."""
    kind, is_first = common(cx, x, y), dtypes.is_int(kind_of(cx, x).dtype)
    whole, real = (x, y) if is_first else (y, x)
    own, other = kind_of(cx, whole), kind_of(cx, real)
    is_exact = other.is_pythons if own.weak else own.default or own.dtype.itemsize == 4
    if not (dtypes.is_int(own.dtype) and is_exact) or kind.dtype.itemsize < 4:
        return apply(cx, op, kind, x, y).value
    if not (isinstance(real, float) and isinstance(whole, Num) and math.isfinite(real)):
        return integers.compare_with_float(cx, op, x, y, kind)
    if op in ("eq", "ne") and not real.is_integer():
        return ir.Const(BOOL, op == "ne")
    bound = math.ceil(real) if (op == "lt") == is_first else math.floor(real)
    return _BINARY[op](cx, *((whole, bound) if is_first else (bound, whole))).value


def _comparison(op: str, swap: bool = False) -> Callable[[Context, Any, Any], Num]:
    def rule(cx: Context, x: Any, y: Any) -> Num:
        x, y = (y, x) if swap else (x, y)
        kinds = kind_of(cx, x), kind_of(cx, y)
        weak = all(kind.is_pythons for kind in kinds)
        if any(dtypes.is_float(kind.dtype) for kind in kinds):
            return Num(_compare_floats(cx, op, x, y), weak)
        if (dtype := exact_int(*kinds)) is not None:
            return apply(cx, op, Kind(dtype, weak), x, y)
        if any(isinstance(z, int) and not -(2**63) <= z < 2**64 for z in (x, y)):
            literals = (z if isinstance(z, int) else 0 for z in (x, y))
            return Num(ir.Const(BOOL, getattr(operator, op)(*literals)), weak)
        # No dtype holds both uint64 and a signed integer, but a negative one settles the matter.
        left_signed = dtypes.is_signed(kinds[0].dtype)
        negative = cx.b.op("lt", cast(cx, x if left_signed else y, INT64), 0)
        settled = ir.Const(BOOL, getattr(operator, op)(*((-1, 0) if left_signed else (0, -1))))
        unsigned = cx.b.op(op, *(cast(cx, z, UINT64, wrap=True) for z in (x, y)))
        return Num(cx.b.op("select", negative, settled, unsigned), weak)

    return rule


_BINARY: dict[str, Callable[[Context, Any, Any], Num]] = {
    "add": _ring("add", "or"),
    "sub": _ring("sub", None),
    "mul": _ring("mul", "and"),
    "truediv": _divide,
    "floordiv": _floored("floordiv"),
    "mod": _floored("mod"),
    "pow": _power,
    "lshift": _shift("shl"),
    "rshift": _shift("shr"),
    "and_": _bitwise("and"),
    "or_": _bitwise("or"),
    "xor": _bitwise("xor"),
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le")},
    "gt": _comparison("lt", swap=True),
    "ge": _comparison("le", swap=True),
}
