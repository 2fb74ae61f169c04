"""The decompositions of `np.linalg`, where their twins in `jax.numpy` have other defaults."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.library.routed import twin

_EPSILON = float(np.finfo(np.float64).eps)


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


FUNCTIONS: dict[Hashable, Rule] = {
    np.linalg.svd: twin("linalg.svd", jnp.linalg.svd, 1),
    np.linalg.svdvals: twin("linalg.svdvals", jnp.linalg.svdvals, 1),
    np.linalg.qr: twin("linalg.qr", jnp.linalg.qr, 1),
    np.linalg.eigh: twin("linalg.eigh", _eigh, 1),
    np.linalg.eigvalsh: twin("linalg.eigvalsh", _eigvalsh, 1),
    np.linalg.pinv: twin("linalg.pinv", _pinv, 1),
    np.linalg.lstsq: twin("linalg.lstsq", _lstsq, 2),
    np.i0: twin("i0", jnp.i0, 1),
}
