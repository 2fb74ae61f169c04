"""The functions of numbers, in NumPy, SciPy, math and cmath, that are compiled through their twins in JAX."""

import cmath
import importlib
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import ndarrays, operators, pairs, scalars, traced, ufuncs
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.library import builtins, creation, numeric
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import inexact
from loopax._src.frontend.values import Complex, is_static

_ELEMENTWISE = "angle conj heaviside i0 iscomplex isreal nextafter"
_CMATH = "exp sqrt sin cos tan sinh cosh tanh isnan isinf isfinite"


def _of_scalars(name: str, function: Callable[..., Any]) -> Rule:
    return lambda cx, *args, **keywords: traced.call_as_numpy(cx, name, function, args, keywords)


def elementwise(name: str, function: Callable[..., Any]) -> Rule:
    """JAX traces `function` on one element, so the arrays may have any lengths."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        given = (ndarrays.from_sequence(cx, x) for x in args)
        return ufuncs.apply(
            cx, lambda *xs: cx.lift(traced.call_as_numpy(cx, name, function, xs, keywords)), *given
        )

    return rule


def _float_power(cx: Context, x: Any, y: Any) -> Any:
    """It works in 64 bits, and gives the default float unless it is given a wider one."""
    given = [ndarrays.as_array(cx, z) for z in (x, y)]
    dtype = np.result_type(cx.float, *(z.dtype for z in given if z.dtype.kind in "fc"))
    wide = [ndarrays.settle(cx, ndarrays.converted(cx, z, np.result_type(dtype, np.float64))) for z in given]
    return creation.convert(cx, operators.binary(cx, "pow", *wide), dtype)


def _frexp(cx: Context, x: Any) -> Any:
    return tuple(elementwise("frexp", lambda z, k=k: jnp.frexp(z)[k])(cx, x) for k in (0, 1))


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """It lacks `copy`, which JAX would ignore."""
    return jnp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def _sinc(x: Any) -> Any:
    """Near 0 the derivative of the quotient cancels, so Taylor's series stands in."""
    far = jnp.sinc(x)
    x = jnp.asarray(x, far.dtype)
    near = abs(x) < 0.3
    square = (math.pi * jnp.where(near, x, 0)) ** 2
    series = jnp.zeros_like(x)
    for k in reversed(range(10)):
        series = 1 / math.factorial(2 * k + 1) - square * series
    return jnp.where(near, series, far)


def _reciprocal(x: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        raise KernelError("np.reciprocal of an integer truncates.", "Write 1 / x.")
    return 1 / x


def _of_complex(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda z: function(z if jnp.iscomplexobj(z) else z + 0j)


def _complex_log10(z: Any) -> Any:
    log = _complex_log(z)
    return jax.lax.complex(log.real / math.log(10), log.imag / math.log(10))


def _complex_log(z: Any, base: Any = None) -> Any:
    log = _of_complex(jnp.log)
    return log(z) if base is None else log(z) / log(base)


def _rect(r: Any, phi: Any) -> Any:
    phi = jnp.where((r == 0) & ~jnp.isfinite(phi), 0, phi)
    return jax.lax.complex(
        r * jnp.cos(phi), jnp.where(jnp.isinf(r) & (phi == 0), phi * jnp.sign(r), r * jnp.sin(phi))
    )


def _complex(cx: Context, real: Any = 0.0, imag: Any = 0.0) -> Any:
    if isinstance(real, str):
        return run_static(complex, real)
    if isinstance(real, Complex) or isinstance(imag, Complex):
        return operators.binary(cx, "add", real, operators.binary(cx, "mul", Complex(0.0, 1.0), imag))
    if is_static((real, imag)):
        return run_static(complex, real, imag)
    kind = inexact(cx, scalars.common(cx, *(numeric.as_python_float(cx, x) for x in (real, imag))))
    dtype = pairs.complex_dtype(kind.dtype)
    return ndarrays.scalar(ndarrays.element_of(cx, Complex(real, imag), dtype), kind.weak)


def _remainder(x: Any, y: Any) -> Any:
    """IEEE's: the quotient is rounded to the nearest even integer. Each subtraction is exact."""
    size = jnp.abs(y)
    sign = jnp.copysign(1, jax.lax.stop_gradient(x))
    rest = jnp.fmod(sign * x, 2 * size)  # not abs, whose slope at -0.0 is 1
    once = jnp.where(2 * rest > size, rest - size, rest)
    return sign * jnp.where((2 * rest > size) & (2 * once >= size), once - size, once)


_OF_PYTHON_NUMBERS: dict[Any, Callable[..., Any]] = {
    math.frexp: jnp.frexp,
    math.nextafter: jnp.nextafter,
    math.remainder: _remainder,
    **{getattr(cmath, name): _of_complex(getattr(jnp, name)) for name in _CMATH.split()},
    cmath.log: _complex_log,
    cmath.log10: _complex_log10,
    cmath.phase: jnp.angle,
    cmath.polar: lambda z: (jnp.abs(z), jnp.angle(z)),
    cmath.rect: _rect,
}

FUNCTIONS: dict[Hashable, Rule] = {
    **{getattr(np, name): elementwise(name, getattr(jnp, name)) for name in _ELEMENTWISE.split()},
    np.nan_to_num: elementwise("nan_to_num", _nan_to_num),
    np.sinc: elementwise("sinc", _sinc),
    np.reciprocal: elementwise("reciprocal", _reciprocal),
    np.frexp: _frexp,
    np.float_power: _float_power,
    **{
        function: numeric.of_python_floats(_of_scalars(function.__name__, ours))
        for function, ours in _OF_PYTHON_NUMBERS.items()
    },
    np.divmod: builtins.FUNCTIONS[divmod],
    complex: _complex,
}


# Those whose twins in `jax.scipy.special` mean the same, and are made of primitives that kernels know.
_SPECIAL = """betainc betaln digamma entr erf erfc erfinv expit gamma gammainc gammaincc gammaln i0 i0e i1 i1e
    log_ndtr logit ndtr ndtri rel_entr xlog1py xlogy beta betaincinv boxcox boxcox1p comb cosm1 dawsn erfcinv
    erfcx exp1 expi factorial gammainccinv gammaincinv gammasgn kl_div loggamma ndtri_exp owens_t spence"""
_SPECIAL_OF_ARRAYS = ("logsumexp", "softmax", "log_softmax")


def of_scipy(callee: Any) -> Rule | None:
    """The rule for a function of `scipy.special`. Whoever holds one has imported that module."""
    module = sys.modules.get("scipy.special")
    names = (*_SPECIAL.split(), *_SPECIAL_OF_ARRAYS) if module and callable(callee) else ()
    name = next((name for name in names if getattr(module, name, None) is callee), None)
    if name is None or (twin := getattr(importlib.import_module("jax.scipy.special"), name, None)) is None:
        return None

    def of_array(cx: Context, a: Any, axis: Any = None, **keywords: Any) -> Any:
        a = ndarrays.as_array(cx, a)
        a = ndarrays.converted(cx, a, a.dtype if a.dtype.kind in "fc" else cx.float)
        return traced.call_as_numpy(cx, name, twin, [a], {"axis": axis, **keywords})

    if name in _SPECIAL_OF_ARRAYS:
        return of_array

    def rule(cx: Context, *args: Any) -> Any:
        def of_floats(*xs: Any) -> Any:
            return traced.call_as_numpy(cx, name, twin, [numeric.as_python_float(cx, x) for x in xs], {})

        return ufuncs.apply(
            cx, lambda *xs: cx.lift(of_floats(*xs)), *(ndarrays.from_sequence(cx, x) for x in args)
        )

    return rule
