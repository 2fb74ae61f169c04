"""`np.linalg`, `np.fft` and `np.einsum`, through their twins in `jax.numpy`. They need fixed shapes."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import ndarrays, traced
from loopax._src.frontend.context import Context
from loopax._src.frontend.library.creation import Rule

_EPSILON = float(np.finfo(np.float64).eps)


def _twin(name: str, function: Callable[..., Any], count: int = 1) -> Rule:
    """Calls `function`, which unlike NumPy takes no list for its first `count` arguments."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        given = [ndarrays.as_array(cx, x) for x in args[:count]]
        if name != "matrix_power":  # JAX would take integers for float32
            given = [ndarrays.converted(cx, x, cx.float) if x.dtype.kind in "biu" else x for x in given]
        return traced.call_as_numpy(cx, name, function, [*given, *args[count:]], keywords)

    return rule


def _einsum(cx: Context, subscripts: str, *operands: Any, **options: Any) -> Any:
    if len(operands) < 2:
        raise KernelError("With one array, np.einsum may give a view.", "Use jnp.einsum, or a.sum() or a.T.")
    return traced.call_as_numpy(cx, "einsum", jnp.einsum, [subscripts, *operands], options)


def _cholesky(a: Any) -> Any:
    """NumPy reads only the lower triangle, where JAX averages the two."""
    return jnp.linalg.cholesky(jnp.tril(a) + jnp.tril(a, -1).conj().mT)


def _eigh(a: Any, UPLO: str = "L") -> Any:
    return jnp.linalg.eigh(a, UPLO.upper(), symmetrize_input=False)


def _eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _eigh(a, UPLO).eigenvalues


def _in_double(function: Callable[..., Any], *arrays: Any) -> Any:
    """NumPy works in float64, and its cutoffs for small singular values count on that."""
    dtype = jnp.result_type(*arrays, 1.0)

    def narrowed(x: Any) -> Any:
        return x.astype(dtype if jnp.iscomplexobj(x) else real) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    real = jnp.finfo(dtype).dtype
    with jax.enable_x64():
        wide = jnp.promote_types(dtype, jnp.float64)
        return jax.tree.map(narrowed, function(*(x.astype(wide) for x in arrays)))


def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    cutoff = rtol if rcond is None else rcond
    cutoff = max(a.shape[-2:]) * jnp.finfo(jnp.result_type(a, 1.0)).eps if cutoff is None else cutoff
    return _in_double(lambda a: jnp.linalg.pinv(a, cutoff, hermitian), a)


def _lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    def solve(a: Any, b: Any) -> Any:
        x, residuals, rank, values = jnp.linalg.lstsq(
            a, b, _EPSILON * max(a.shape) if rcond is None else rcond
        )
        return x, residuals if a.shape[0] > a.shape[1] else residuals[:0], rank.astype(jnp.int32), values

    return _in_double(solve, a, b)


_SAME = ("det", "inv", "matrix_power", "slogdet", "svd", "svdvals", "qr")
_FOURIER = ("fft", "ifft", "rfft", "irfft", "fft2", "ifft2", "rfft2", "irfft2")

FUNCTIONS: dict[Hashable, Rule] = {
    **{getattr(np.fft, name): _twin(name, getattr(jnp.fft, name)) for name in _FOURIER},
    **{getattr(np.linalg, name): _twin(name, getattr(jnp.linalg, name)) for name in _SAME},
    np.linalg.solve: _twin("solve", jnp.linalg.solve, 2),
    np.linalg.cholesky: _twin("cholesky", _cholesky),
    np.linalg.eigh: _twin("eigh", _eigh),
    np.linalg.eigvalsh: _twin("eigvalsh", _eigvalsh),
    np.linalg.pinv: _twin("pinv", _pinv),
    np.linalg.lstsq: _twin("lstsq", _lstsq, 2),
    np.einsum: _einsum,
}
