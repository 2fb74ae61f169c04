"""The `math` module, and NumPy's ufuncs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL
from loopax._src.base.errors import KernelError
from loopax._src.frontend import flow, integers, iteration, ndarrays, scalars, ufuncs
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.library import builtins, rounding
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import Kind, cast, inexact, kind_of, unify
from loopax._src.frontend.values import Num, is_static

# IR op: (its name in math, its name in NumPy)
_FLOAT_FUNCTIONS = {
    **{op: (op, op) for op in ("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "copysign")},
    **{op: (op, op) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{op: (op, f"arc{op[1:]}") for op in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    **{op: (op, None) for op in ("erf", "erfc", "gamma", "lgamma", "pow")},
    "abs": ("fabs", "fabs"),
    "rem": ("fmod", None),
    "log": (None, "log"),
    "hypot": (None, "hypot"),
    "rint": (None, "rint"),
}

# NumPy's name: the name in Python's operator module
_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "mod": "mod",
    "power": "pow",
    "left_shift": "lshift",
    "right_shift": "rshift",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}


def _float_kind(cx: Context, *xs: Any) -> Kind:
    return inexact(cx, scalars.common(cx, *xs))


def _float_op(op: str) -> Rule:
    if ir.ELEMENTWISE[op].arity == 1:
        return lambda cx, x: scalars.apply(cx, op, _float_kind(cx, x), x)
    return lambda cx, x, y: scalars.apply(cx, op, _float_kind(cx, x, y), x, y)


def _operator(name: str) -> Rule:
    return lambda cx, x, y: scalars.binary(cx, name, _strong_bool(x), _strong_bool(y))


def _strong_bool(x: Any) -> Any:
    """A ufunc takes a Python bool as a NumPy bool."""
    if isinstance(x, bool):
        return Num(ir.Const(BOOL, x))
    return Num(x.value) if isinstance(x, Num) and x.dtype == BOOL else x


def _whole(op: str) -> Rule:
    def rule(cx: Context, x: Any) -> Any:
        kind = kind_of(cx, x)
        return scalars.apply(cx, op, kind, x) if dtypes.is_float(kind.dtype) else x

    return rule


def _test(name: str) -> Rule:
    def rule(cx: Context, x: Any) -> Num:
        b, value = cx.b, cast(cx, x, _float_kind(cx, x).dtype)
        if name == "isnan":
            return Num(b.op("ne", value, value))
        if name == "signbit":
            return Num(b.op("lt", b.op("copysign", 1.0, value), 0))
        return Num(b.op("eq" if name == "isinf" else "lt", b.op("abs", value), math.inf))

    return rule


def _scaled(factor: float) -> Rule:
    return lambda cx, x: scalars.apply(cx, "mul", _float_kind(cx, x), x, factor)


def _log(cx: Context, x: Any, base: Any = None) -> Num:
    if base is None:
        return _float_op("log")(cx, x)
    kind = _float_kind(cx, x, base)
    divisor = run_static(math.log, base) if is_static(base) else scalars.apply(cx, "log", kind, base)
    return scalars.apply(cx, "div", kind, scalars.apply(cx, "log", kind, x), divisor)


def _hypot(cx: Context, x: Any, *rest: Any) -> Num:
    return functools.reduce(functools.partial(_float_op("hypot"), cx), rest or [0.0], x)


def _dist(cx: Context, p: Any, q: Any) -> Any:
    def add(length: Any, pair: tuple[Any, Any]) -> Num:
        x, y = (as_python_float(cx, z) for z in pair)
        return _hypot(cx, length, scalars.apply(cx, "sub", _float_kind(cx, length, x, y), x, y))

    pairs = iteration.zip_(cx, p, q, strict=True)
    if pairs.unrolled:
        terms: list[Any] = [0.0, *iteration.unroll(cx, pairs)]
        return functools.reduce(add, terms)

    def turn(env: flow.Env, k: ir.Value) -> flow.State:
        return {flow.NEXT: {"length": add(env["length"], pairs.item(k))}}

    end = flow.loop(cx, {"length": 0.0}, ["length"], iteration.count_of(cx, pairs), None, turn)
    return end[flow.NEXT]["length"]


def _magnitudes(cx: Context, x: Any, y: Any) -> tuple[Kind, ir.Value, ir.Value]:
    """The kind of a gcd or an lcm, and its arguments' absolute values, which only unsigned dtypes hold."""
    b, kind = cx.b, unify(cx, kind_of(cx, x), kind_of(cx, y))
    if not dtypes.is_int(kind.dtype):
        raise KernelError("`gcd` and `lcm` take integers.", "Convert the arguments with int(...).")

    def size(z: Any) -> ir.Value:
        signed = dtypes.is_signed(kind_of(cx, z).dtype)
        value = b.op("abs", cast(cx, z, dtypes.int_type(kind.dtype.itemsize, signed), wrap=True))
        return b.convert(value, dtypes.int_type(kind.dtype.itemsize, signed=False))

    return kind, size(x), size(y)


def _euclid(b: ir.Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    def step(_: ir.Value, pair: list[ir.Value]) -> list[ir.Value]:
        rest = b.op("rem", *pair)
        return [b.op("ne", rest, 0), pair[1], rest]

    return b.loop(ir.FOREVER, b.op("ne", second, 0), [first, second], step)[0]


def _gcd(cx: Context, x: Any, y: Any) -> Num:
    kind, first, second = _magnitudes(cx, x, y)
    divisor = _euclid(cx.b, first, second)
    if kind.weak and not cx.numba:  # that of the least integer and 0 has one bit more
        cx.bounds.tell(divisor, 0, max(abs(end) for z in (x, y) for end in integers.bounds(cx, z)))
        return integers.number(cx, divisor, kind.long)
    return kind.number(cx.b.convert(divisor, kind.dtype))


def _lcm(cx: Context, x: Any, y: Any) -> Num:
    b, (kind, first, second) = cx.b, _magnitudes(cx, x, y)
    divisor = b.op("max", _euclid(b, first, second), 1)
    if kind.weak and not cx.numba:
        factors = (integers.number(cx, z, kind.long) for z in (b.op("div", first, divisor), second))
        return integers.binary(cx, "mul", *factors)
    return kind.number(b.convert(b.op("mul", b.op("div", first, divisor), second), kind.dtype))


def _of_python_ints(rule: Rule, identity: int) -> Rule:
    def over_all(cx: Context, *xs: Any) -> Any:
        given = [x if dtypes.is_float(kind_of(cx, x).dtype) else builtins.to_int(cx, x) for x in xs]
        padded = given if given[1:] else [*given, identity]
        return builtins.to_int(cx, functools.reduce(functools.partial(rule, cx), padded))

    return over_all


def _isqrt(cx: Context, n: Any) -> Num:
    b, kind = cx.b, kind_of(cx, n)
    if dtypes.is_float(kind.dtype):
        raise KernelError("`isqrt` takes an integer.", "Convert the argument with int(...).")
    kind = kind_of(cx, n := builtins.to_int(cx, n))
    given = cast(cx, n, kind.dtype)
    b.check(b.op("le", 0, given), ir.Failure("ValueError", ("isqrt() argument must be nonnegative",)))
    value = b.convert(given, dtypes.UINT64 if kind.dtype.itemsize == 8 else dtypes.UINT32)
    root = b.convert(b.op("sqrt", b.convert(value, dtypes.FLOAT64)), value.dtype)
    too_large = b.op("lt", b.op("div", value, b.op("max", root, 1)), root)  # rounding can add one at most
    cx.bounds.tell(
        root := b.op("sub", root, b.convert(too_large, root.dtype)), 0, 2 ** (4 * root.dtype.itemsize) - 1
    )
    return integers.number(cx, root, kind.long)


def _isclose(cx: Context, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Num:
    kind, op = _float_kind(cx, a, b), cx.b.op
    x, y, relative, absolute = (cast(cx, z, kind.dtype) for z in (a, b, rel_tol, abs_tol))
    gap = op("abs", op("sub", x, y))
    allowed = op("max", op("mul", relative, op("max", op("abs", x), op("abs", y))), absolute)
    return Num(
        op("or", op("eq", x, y), op("and", op("le", gap, allowed), op("lt", gap, math.inf))), weak=True
    )


def _either(cx: Context, x: Any, y: Any) -> Kind:
    """The kind in which NumPy chooses between two numbers: a float, if no integer holds both."""
    kinds = kind_of(cx, x), kind_of(cx, y)
    promoted = scalars.common(cx, x, y)
    return promoted if dtypes.is_float(promoted.dtype) else unify(cx, *kinds)


def _extremum(op: str) -> Rule:
    def rule(cx: Context, x: Any, y: Any) -> Num:
        kind = _either(cx, x, y)
        return scalars.apply(cx, {"min": "and", "max": "or"}[op] if kind.dtype == BOOL else op, kind, x, y)

    return rule


def _skipping_nan(op: str) -> Rule:
    def rule(cx: Context, x: Any, y: Any) -> Num:
        result = _extremum(op)(cx, x, y)
        for one, other in ((x, y), (y, x)):
            result = scalars.choose(cx, _test("isnan")(cx, one).value, other, result)
        return result

    return rule


def _clip(
    cx: Context, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    a_min, a_max = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if a_min is None else _extremum("max")(cx, a, a_min)
    return a if a_max is None else _extremum("min")(cx, a, a_max)


def _where(cx: Context, condition: Any, x: Any, y: Any) -> Num:
    if dtypes.is_float((kind := _either(cx, x, y)).dtype):
        x = kind.number(cast(cx, x, kind.dtype))
    return scalars.choose(cx, scalars.truth(cx, condition), x, y)


def _sign(cx: Context, x: Any) -> Num:
    b, kind = cx.b, kind_of(cx, x)
    value = cast(cx, x, kind.dtype)
    rest = b.op("stop_gradient", b.op("abs", value)) if dtypes.is_float(kind.dtype) else value  # 0 or NaN
    return kind.number(
        b.op("select", b.op("lt", value, 0), -1, b.op("select", b.op("lt", 0, value), 1, rest))
    )


def _square(cx: Context, x: Any) -> Num:
    kind = kind_of(cx, x)
    return scalars.apply(
        cx, "mul", Kind(dtypes.INT8) if kind == Kind(BOOL) else scalars.common(cx, x, 0), x, x
    )


def _bitwise_count(cx: Context, x: Any) -> Num:
    dtype = kind_of(cx, x).dtype
    if dtypes.is_float(dtype):
        raise KernelError("`bitwise_count` takes integers.", "Convert the argument with int(...).")
    size = cx.b.op("abs", cast(cx, x, dtypes.UINT8 if dtype == BOOL else dtype))
    return Num(cx.b.convert(cx.b.op("popcount", size), dtypes.UINT8))


def _fmod(cx: Context, x: Any, y: Any) -> Num:
    kind = scalars.common(cx, x, y)
    if not dtypes.is_float(kind.dtype):
        scalars.binary(cx, "mod", x, y)  # for its checks
    return scalars.apply(cx, "rem", kind, x, y)


def _logical(op: str) -> Rule:
    return lambda cx, x, y: Num(cx.b.op(op, scalars.truth(cx, x), scalars.truth(cx, y)))


def _modf(cx: Context, x: Any) -> tuple[Num, Num]:
    whole = _float_op("trunc")(cx, x)
    fraction = scalars.choose(cx, _test("isinf")(cx, x).value, 0.0, scalars.binary(cx, "sub", x, whole))
    return scalars.apply(cx, "signed_like", kind_of(cx, whole), fraction, x), whole


def _log_of_sum(exp: str, log_of_base: float) -> Rule:
    """JAX's derivative subtracts the result from an argument, which cancels when they are large."""

    def rule(cx: Context, x: Any, y: Any) -> Num:
        op, kind = cx.b.op, _float_kind(cx, x, y)
        x, y = (cast(cx, z, kind.dtype) for z in (x, y))
        high, low = (op("select", op("lt", x, y), *pair) for pair in ((y, x), (x, y)))
        same_infinity = op("and", op("eq", x, y), op("eq", op("abs", x), math.inf))
        gap = op("select", same_infinity, 0, op("sub", low, high))
        return kind.number(op("add", high, op("div", op("log1p", op(exp, gap)), log_of_base)))

    return rule


def _ldexp(cx: Context, x: Any, n: Any) -> Num:
    """2**n could overflow where the result does not. Three finite factors reach across the whole range."""
    b, kind = cx.b, _float_kind(cx, x)
    value, rest = cast(cx, x, kind.dtype), cast(cx, n, dtypes.FLOAT32)
    most = -jnp.finfo(kind.dtype).minexp
    for _ in range(3):
        part = b.op("min", b.op("max", rest, -most), most)
        value, rest = b.op("mul", value, b.op("exp2", b.convert(part, kind.dtype))), b.op("sub", rest, part)
    return kind.number(value)


def as_python_float(cx: Context, x: Any) -> Any:
    """An argument of `math`. float32 and float64 keep their precision. The rest become the default float."""
    if not isinstance(x, Num):
        return x
    if x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return Num(x.value, x.weak, python=not x.weak)
    return Num(cast(cx, x, cx.float), weak=True)


def of_python_floats(rule: Rule) -> Rule:
    """`rule` as a function of `math` or `cmath`, which take and give Python's numbers."""

    @functools.wraps(rule)
    def converting(cx: Context, *args: Any, **keywords: Any) -> Any:
        def as_result(x: Any) -> Any:
            if not isinstance(x, Num) or dtypes.is_float(x.dtype):
                return as_python_float(cx, x)
            return builtins.item(cx, x)

        given = jax.tree.map(functools.partial(as_python_float, cx), args)
        return jax.tree.map(as_result, rule(cx, *given, **keywords))

    return converting


_OF_FLOATS: dict[str, Rule] = {
    **{name: _float_op(op) for op, (name, _) in _FLOAT_FUNCTIONS.items() if name},
    **{name: _test(name) for name in ("isnan", "isinf", "isfinite")},
    "log": _log,
    "hypot": _hypot,
    "degrees": _scaled(180 / math.pi),
    "radians": _scaled(math.pi / 180),
    "isclose": _isclose,
    "modf": _modf,
}

_MATH: dict[str, Rule] = {
    **{name: of_python_floats(rule) for name, rule in _OF_FLOATS.items()},
    **{
        op: (lambda cx, x, op=op: builtins.to_int(cx, _whole(op)(cx, x))) for op in ("floor", "ceil", "trunc")
    },
    "gcd": _of_python_ints(_gcd, 0),
    "lcm": _of_python_ints(_lcm, 1),
    "isqrt": _isqrt,
    "ldexp": lambda cx, x, i: _ldexp(cx, as_python_float(cx, x), i),
}

UFUNCS: dict[str, Rule] = {
    **{name: _float_op(op) for op, (_, name) in _FLOAT_FUNCTIONS.items() if name},
    **{name: _operator(operator) for name, operator in _OPERATORS.items()},
    **{op: _whole(op) for op in ("floor", "ceil", "trunc")},
    **{name: _test(name) for name in ("isnan", "isinf", "isfinite", "signbit")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    **dict.fromkeys(("abs", "absolute"), lambda cx, x: scalars.unary(cx, "abs", x)),
    **dict.fromkeys(("degrees", "rad2deg"), _scaled(180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), _scaled(math.pi / 180)),
    "logical_not": lambda cx, x: Num(cx.b.op("not", scalars.truth(cx, x))),
    "negative": lambda cx, x: scalars.unary(cx, "neg", x),
    "positive": lambda cx, x: scalars.unary(cx, "pos", x),
    "invert": lambda cx, x: scalars.unary(cx, "invert", _strong_bool(x)),
    "square": _square,
    "bitwise_count": _bitwise_count,
    "minimum": _extremum("min"),
    "maximum": _extremum("max"),
    "fmin": _skipping_nan("min"),
    "fmax": _skipping_nan("max"),
    "sign": _sign,
    "fmod": _fmod,
    "gcd": _gcd,
    "lcm": _lcm,
    "ldexp": _ldexp,
    "logaddexp": _log_of_sum("exp", 1.0),
    "logaddexp2": _log_of_sum("exp2", math.log(2)),
    "clip": _clip,
    **dict.fromkeys(("round", "around"), lambda cx, a, decimals=0: rounding.round_to(cx, a, decimals)),
    "where": _where,
}


def _constant_first(function: Callable[..., Any], rule: Rule) -> Rule:
    """On Python numbers, `function` itself runs, so its result is as exact and as weak as a literal."""

    @functools.wraps(rule)
    def folding(cx: Context, *args: Any, **keywords: Any) -> Any:
        if all(isinstance(x, int | float) for x in (*args, *keywords.values())):
            try:
                with np.errstate(all="raise"):
                    result = function(*args, **keywords)
                if not isinstance(result, np.bool_):
                    return result.item() if isinstance(result, np.generic | np.ndarray) else result
            except (ArithmeticError, TypeError, ValueError):
                pass  # compiled instead, it gives IEEE's answer or is refused
        return rule(cx, *args, **keywords)

    return folding


def _as_numpys(x: Any) -> Any:
    """What a ufunc gives is NumPy's, even for Python's numbers. But it stays weak, so as to widen nothing."""
    if not isinstance(x, Num):
        return x
    return Num(x.value) if x.dtype == BOOL else dataclasses.replace(x, python=False)


def _mapped(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def over_arrays(cx: Context, *args: Any, **keywords: Any) -> Any:
        given = [ndarrays.from_sequence(cx, x) for x in (*args, *keywords.values())]

        def element(*xs: Any) -> Any:
            result = rule(cx, *xs[: len(args)], **dict(zip(keywords, xs[len(args) :], strict=True)))
            return _as_numpys(result)

        return ufuncs.apply(cx, element, *given)

    return over_arrays


FUNCTIONS: dict[Hashable, Rule] = {
    **{getattr(math, name): _constant_first(getattr(math, name), rule) for name, rule in _MATH.items()},
    **{getattr(np, name): _constant_first(getattr(np, name), _mapped(rule)) for name, rule in UFUNCS.items()},
    np.modf: lambda cx, x: tuple(_mapped(lambda cx, z, k=k: _modf(cx, z)[k])(cx, x) for k in (0, 1)),
    math.dist: _dist,
}
