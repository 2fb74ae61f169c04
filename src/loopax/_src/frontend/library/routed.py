"""NumPy's and cmath's functions that kernels compile through their `jax.numpy` twins, or as views."""

import cmath
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, ndarrays, operators, pairs, scalars, traced, ufuncs
from loopax._src.frontend.arrays import lazy, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.library import builtins, numeric
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import inexact
from loopax._src.frontend.values import Access, Array, Complex, is_ragged, is_static, shape_of, static_int

# Only those that mean the same in both libraries, and return new arrays. By how many arrays they take first.
_TWINS = {
    1: """angle average conj conjugate count_nonzero diff frexp median nanmax nanmean
        nanmin nansum pad ptp repeat roll std tile trace tril triu var iscomplex isreal
        linalg.det linalg.inv linalg.matrix_power linalg.norm linalg.slogdet""",
    2: """allclose append array_equal cross float_power heaviside inner isclose kron nextafter outer
        searchsorted tensordot vdot linalg.solve""",
}
# These give their results the order in memory that their arguments have.
_ORDER_KEEPING = """angle append column_stack concatenate conj conjugate cumprod cumsum diff float_power frexp
    heaviside hstack isclose isreal modf nan_to_num nextafter pad reciprocal roll sinc sort vstack"""
_ARRAY_KEYWORDS = ("prepend", "append", "values", "weights", "v", "x")
_JOINS = "column_stack concatenate hstack stack vstack"
_VIEWS = """atleast_1d atleast_2d broadcast_to diagonal expand_dims flip fliplr flipud matrix_transpose
    moveaxis squeeze swapaxes"""
_CMATH = "exp sqrt sin cos tan sinh cosh tanh isnan isinf isfinite"


def _find(module: Any, path: str) -> Any:
    return getattr(module.linalg, path.removeprefix("linalg.")) if "." in path else getattr(module, path)


def twin(name: str, function: Callable[..., Any], count: int) -> Rule:
    """Calls `function`, which unlike NumPy takes no list for its first `count` arguments."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        if any(map(is_ragged, args)) and _is_elementwise(name):
            return ufuncs.apply(
                cx,
                lambda *xs: rule(cx, *xs, **keywords),
                *map(functools.partial(ndarrays.from_sequence, cx), args),
            )
        words = [word for word in keywords if word in _ARRAY_KEYWORDS]
        given = [*args[:count], *map(keywords.get, words)]
        is_ufunc = isinstance(getattr(np, name, None), np.ufunc)
        given = (
            [ndarrays.from_sequence(cx, x) for x in given] if is_ufunc else ndarrays.as_operands(cx, given)
        )
        keywords |= {word: given.pop() for word in reversed(words)}
        return _ordered(
            cx, name, given, traced.call_as_numpy(cx, name, function, [*given, *args[count:]], keywords)
        )

    return rule


def _is_elementwise(name: str) -> bool:
    function = getattr(np, name, None)
    if isinstance(function, np.ufunc):
        return function.nout == 1 and function.signature is None
    return name in ("angle", "isclose", "iscomplex", "isreal", "nan_to_num", "sinc", "where")


def _ordered(cx: Context, name: str, given: Any, result: Any) -> Any:
    """`result` in NumPy's order, which decides whether a reshape of it is a view."""

    def reorder(x: Any) -> Any:
        models = [
            a
            for a in jax.tree.leaves(given)
            if isinstance(x, Array) and isinstance(a, Array) and a.ndim == x.ndim
        ]
        order = list(layouts.order_of(*models)) if models else []
        return x if order == sorted(order) else lazy.copy(cx, x, order=order)

    return jax.tree.map(reorder, result) if name in _ORDER_KEEPING.split() else result


def _join(name: str) -> Rule:
    def rule(cx: Context, pieces: Any, *args: Any, **keywords: Any) -> Any:
        pieces = ndarrays.as_operands(cx, pieces) if isinstance(pieces, tuple | list) else pieces
        return _ordered(
            cx, name, pieces, traced.call_as_numpy(cx, name, getattr(jnp, name), [pieces, *args], keywords)
        )

    return rule


def _view(function: Callable[..., Any]) -> Rule:
    """NumPy itself works out the view, on a model for each axis of the array, which moves only along it."""

    def rule(cx: Context, a: Any, *args: Any, **keywords: Any) -> Any:
        a, args = ndarrays.as_array(cx, a), tuple(x if static_int(x) is None else static_int(x) for x in args)
        if not is_static((args, keywords)):
            raise KernelError(
                f"`{function.__name__}` needs its options at trace time.",
                "Give it one array, and literal axes.",
            )
        models = [layouts.model(shape_of(a), unit) for unit in np.eye(a.ndim + 1, a.ndim, dtype=int).tolist()]
        *found, like = (run_static(function, model, *args, **keywords) for model in models)
        if not like.shape:
            return ndarrays.get(cx, a, [0] * a.ndim)
        starts = [(view.ctypes.data - like.ctypes.data) * bool(like.size) for view in found]
        steps = [
            {axis: step for axis, step in enumerate(view.strides) if step and like.shape[axis] > 1}
            for view in found
        ]
        view = views.affine(cx, a, like.shape, starts, steps)
        return (
            views.with_access(view, Access.MIXED)
            if a.access == Access.MUTABLE and not like.flags.writeable
            else view
        )

    return rule


def _diag(cx: Context, v: Any, k: Any = 0) -> Any:
    v = ndarrays.as_array(cx, v)
    return (_view(np.diagonal) if len(v.shape) == 2 else twin("diag", jnp.diag, 1))(cx, v, k)


def _running(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy widens small integers here, as both libraries do in `sum`."""

    def widening(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return function(a, axis, jnp.sum(a).dtype if dtype is None else dtype)

    return widening


def _sorting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every kind of sort is the stable one."""
    return lambda a, axis=-1, kind=None, **options: function(a, axis, **options)


def _convolve(a: Any, v: Any, mode: str = "full", *, late: bool = False) -> Any:
    """JAX's takes integers for floats, and multiplies an infinity by its padding, which gives NaN.

    Where "same" has two middles, `late` takes the second.
    """
    dtype = jnp.result_type(a, v)
    long, short = sorted((jnp.atleast_1d(x).astype(dtype) for x in (a, v)), key=len, reverse=True)
    if long.ndim > 1 or short.ndim > 1 or not short.size:
        raise ValueError("it takes two vectors that are not empty")
    extra = len(short) - 1
    middle = (extra + 1 - late) // 2
    before, after = {"full": (extra, extra), "same": (middle, extra - middle), "valid": (0, 0)}[mode]
    padded = jnp.pad(long, (before, after))

    def entry(start: Any) -> Any:
        places = start - before + jnp.arange(len(short))
        terms = jax.lax.dynamic_slice(padded, [start], short.shape) * short[::-1]
        return jnp.sum(terms, where=(places >= 0) & (places < len(long))).astype(dtype)

    return jax.lax.map(entry, jnp.arange(len(padded) - extra))


def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    return _convolve(a, jnp.conj(v)[::-1], mode, late=len(v) > len(a))


def _polyval(p: Any, x: Any) -> Any:
    """JAX's would take integers for floats."""
    start = jnp.zeros(jnp.broadcast_shapes(p.shape[1:], jnp.shape(x)), jnp.result_type(p, x))
    return jax.lax.scan(lambda y, coefficient: (y * x + coefficient, None), start, p, unroll=16)[0]


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    """JAX would round integers in `fp` to float32, even for a result of float64."""
    if not jnp.issubdtype(fp.dtype, jnp.inexact):
        fp = fp.astype(jnp.result_type(x, xp, fp, 0.0))
    return jnp.interp(x, xp, fp, left, right, period)


def _cholesky(a: Any) -> Any:
    """NumPy reads only the lower triangle, where JAX averages the two."""
    return jnp.linalg.cholesky(jnp.tril(a) + jnp.tril(a, -1).conj().mT)


def _einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    if len(operands) < 2:
        raise KernelError("With one array, np.einsum may give a view.", "Use jnp.einsum, or a.sum() or a.T.")
    return jnp.einsum(subscripts, *operands, **options)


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


_OTHERS: dict[Any, tuple[Callable[..., Any], int]] = {
    np.cumsum: (_running(jnp.cumsum), 1),
    np.cumprod: (_running(jnp.cumprod), 1),
    np.sort: (_sorting(jnp.sort), 1),
    np.argsort: (_sorting(jnp.argsort), 1),
    np.convolve: (_convolve, 2),
    np.correlate: (_correlate, 2),
    np.interp: (_interp, 3),
    np.polyval: (_polyval, 2),
    np.linalg.cholesky: (_cholesky, 1),
    np.einsum: (_einsum, 0),
    np.nan_to_num: (_nan_to_num, 1),
    np.sinc: (_sinc, 1),
    np.reciprocal: (_reciprocal, 1),
}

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
    **{
        _find(np, path): twin(path, _find(jnp, path), count)
        for count, paths in _TWINS.items()
        for path in paths.split()
    },
    **{getattr(np, name): _join(name) for name in _JOINS.split()},
    **{getattr(np, name): _view(getattr(np, name)) for name in _VIEWS.split()},
    **{function: twin(function.__name__, *row) for function, row in _OTHERS.items()},
    **{
        function: numeric.of_python_floats(twin(function.__name__, ours, 0))
        for function, ours in _OF_PYTHON_NUMBERS.items()
    },
    np.diag: _diag,
    np.divmod: builtins.FUNCTIONS[divmod],
    complex: _complex,
}


def _sort(cx: Context, a: Any, axis: Any = -1, kind: Any = None) -> None:
    ufuncs.check_writable(a := ndarrays.as_array(cx, a))
    ufuncs.assign(cx, a, FUNCTIONS[np.sort](cx, a, axis))


_METHODS = "argsort cumprod cumsum diagonal repeat searchsorted squeeze std swapaxes trace var"

METHODS: dict[str, Rule] = {
    **{name: FUNCTIONS[getattr(np, name)] for name in _METHODS.split()},
    "sort": _sort,
}
