"""NumPy's and cmath's functions that kernels compile through their `jax.numpy` twins, or as views."""

import cmath
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import arrays, operators, pairs, scalars, traced, ufuncs, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.library import builtins
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import inexact
from loopax._src.frontend.values import Access, Complex, is_static, static_int

# Only those that mean the same in both libraries, and return new arrays. By how many arrays they take first.
_TWINS = {
    1: """angle argsort average conj conjugate count_nonzero diff frexp median modf nanmax nanmean
        nanmin nansum pad ptp repeat roll sinc sort std tile trace tril triu var iscomplex isreal
        linalg.det linalg.inv linalg.matrix_power linalg.norm linalg.slogdet""",
    2: """allclose append array_equal convolve correlate cross float_power heaviside inner isclose kron
        logaddexp logaddexp2 nextafter outer polyval searchsorted tensordot vdot linalg.solve""",
    3: "interp",
}
_JOINS = "column_stack concatenate hstack stack vstack"
_VIEWS = """atleast_1d atleast_2d broadcast_to diagonal expand_dims flip fliplr flipud matrix_transpose
    moveaxis squeeze swapaxes"""
_CMATH = "exp log10 sqrt sin cos tan sinh cosh tanh isnan isinf isfinite"


def _find(module: Any, path: str) -> Any:
    return getattr(module.linalg, path.removeprefix("linalg.")) if "." in path else getattr(module, path)


def twin(name: str, function: Callable[..., Any], count: int) -> Rule:
    """Calls `function`, which unlike NumPy takes no list for its first `count` arguments."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        given = [*(arrays.from_sequence(cx, x) for x in args[:count]), *args[count:]]
        return traced.call_as_numpy(cx, name, function, given, keywords)

    return rule


def _join(name: str) -> Rule:
    def rule(cx: Context, pieces: Any, *args: Any, **keywords: Any) -> Any:
        pieces = [arrays.from_sequence(cx, x) for x in pieces] if isinstance(pieces, tuple | list) else pieces
        return traced.call_as_numpy(cx, name, getattr(jnp, name), [pieces, *args], keywords)

    return rule


def _view(function: Callable[..., Any]) -> Rule:
    """NumPy itself works out the view, on a model of the array that is never read."""

    def rule(cx: Context, a: Any, *args: Any, **keywords: Any) -> Any:
        a, args = arrays.as_array(cx, a), tuple(x if static_int(x) is None else static_int(x) for x in args)
        if (model := views.model(a)) is None or not is_static((args, keywords)):
            raise KernelError(
                f"`{function.__name__}` needs its options and the array's layout at trace time.",
                "Give it one array, such as a copy, and literal axes.",
            )
        found = run_static(function, model, *args, **keywords)
        if not found.shape:
            return arrays.get(cx, a, [0] * len(a.shape))
        moved = found.ctypes.data - model.ctypes.data if found.size else 0
        return dataclasses.replace(
            a,
            offset=cx.b.op("add", a.offset, moved),
            strides=tuple(ir.Const(a.offset.dtype, step) for step in found.strides),
            shape=found.shape,
            access=Access.MIXED if a.access == Access.MUTABLE and not found.flags.writeable else a.access,
        )

    return rule


def _diag(cx: Context, v: Any, k: Any = 0) -> Any:
    v = arrays.as_array(cx, v)
    return (_view(np.diagonal) if len(v.shape) == 2 else twin("diag", jnp.diag, 1))(cx, v, k)


def _running(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy widens small integers here, as both libraries do in `sum`."""

    def widening(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return function(a, axis, jnp.sum(a).dtype if dtype is None else dtype)

    return widening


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


def _reciprocal(x: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        raise KernelError("np.reciprocal of an integer truncates.", "Write 1 / x.")
    return 1 / x


def _of_complex(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda z: function(z if jnp.iscomplexobj(z) else z + 0j)


def _complex_log(z: Any, base: Any = None) -> Any:
    log = _of_complex(jnp.log)
    return log(z) if base is None else log(z) / log(base)


def _complex(cx: Context, real: Any = 0.0, imag: Any = 0.0) -> Any:
    if isinstance(real, str):
        return run_static(complex, real)
    if isinstance(real, Complex) or isinstance(imag, Complex):
        return operators.binary(cx, "add", real, operators.binary(cx, "mul", Complex(0.0, 1.0), imag))
    if is_static((real, imag)):
        return run_static(complex, real, imag)
    kind = inexact(cx, scalars.common(cx, real, imag))
    dtype = pairs.complex_dtype(kind.dtype)
    return arrays.scalar(dtype, arrays.parts_of(cx, Complex(real, imag), dtype), kind.weak)


def _remainder(x: Any, y: Any) -> Any:
    """IEEE's: the quotient is rounded to the nearest even integer. Each subtraction is exact."""
    size = jnp.abs(y)
    rest = jnp.abs(jnp.fmod(x, 2 * size))
    once = jnp.where(2 * rest > size, rest - size, rest)
    return jnp.copysign(1, x) * jnp.where((2 * rest > size) & (2 * once >= size), once - size, once)


_OTHERS: dict[Any, tuple[Callable[..., Any], int]] = {
    np.cumsum: (_running(jnp.cumsum), 1),
    np.cumprod: (_running(jnp.cumprod), 1),
    np.linalg.cholesky: (_cholesky, 1),
    np.einsum: (_einsum, 0),
    np.nan_to_num: (_nan_to_num, 1),
    np.reciprocal: (_reciprocal, 1),
    math.frexp: (jnp.frexp, 0),
    math.nextafter: (jnp.nextafter, 0),
    math.remainder: (_remainder, 0),
    math.dist: (lambda p, q: jnp.linalg.norm(p - q), 2),
    **{getattr(cmath, name): (_of_complex(getattr(jnp, name)), 0) for name in _CMATH.split()},
    cmath.log: (_complex_log, 0),
    cmath.phase: (jnp.angle, 0),
    cmath.polar: (lambda z: (jnp.abs(z), jnp.angle(z)), 0),
    cmath.rect: (lambda r, phi: r * jnp.exp(1j * phi), 0),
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
    np.diag: _diag,
    np.divmod: builtins.FUNCTIONS[divmod],
    complex: _complex,
}


def _sort(cx: Context, a: Any, axis: Any = -1) -> None:
    ufuncs.check_writable(cx, a := arrays.as_array(cx, a))
    arrays.fill(cx, a, lambda x: x, FUNCTIONS[np.sort](cx, a, axis))


_METHODS = "argsort cumprod cumsum diagonal repeat searchsorted squeeze std swapaxes trace var"

METHODS: dict[str, Rule] = {
    **{name: FUNCTIONS[getattr(np, name)] for name in _METHODS.split()},
    "sort": _sort,
}
