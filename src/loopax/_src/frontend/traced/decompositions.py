"""`qr`, `eigh` and `svd` of one small matrix, as JAX code.

Jacobi's method suits lanes: every item makes the same rotations in the same order, and only the number of
sweeps differs. None of this is ever differentiated, as JAX's own rules are kept.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter, linalg
from loopax._src.frontend.traced.equation import Equation, Rule, unsupported
from loopax._src.frontend.values import Array

_MOST_UNROLLED = 4  # columns
_MOST_SWEEPS = 40  # about ten are needed, since it converges quadratically


def _steps(n: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if n > _MOST_UNROLLED:
        return lax.fori_loop(0, n, step, state)
    for k in range(n):
        state = step(k, state)
    return state


def get(a: Any, k: Any, axis: int = 0) -> Any:
    return lax.dynamic_index_in_dim(a, k, axis, keepdims=False, allow_negative_indices=False)


def _put(a: Any, k: Any, x: Any, axis: int = 0) -> Any:
    return lax.dynamic_update_index_in_dim(a, x.astype(a.dtype), k, axis, allow_negative_indices=False)


def _squares(x: Any) -> Any:
    return jnp.sum((x * x.conj()).real)


def power_below(x: Any) -> Any:
    """The greatest power of two that is at most `x`, among those that have an inverse."""
    info, word = jnp.finfo(x.dtype), f"int{8 * x.dtype.itemsize}"
    bits = lax.bitcast_convert_type(jnp.clip(x, info.tiny, 1 / info.tiny), word)
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)


def normalised(a: Any) -> tuple[Any, Any]:
    """`a` over a power of two, so that squares neither overflow nor vanish, and that power."""
    scale = power_below(jnp.max(jnp.maximum(abs(a.real), abs(a.imag)), initial=0))
    return a * (1 / scale), scale


# Householder reflections, stored and signed as LAPACK has them.


def _reflect(x: Any, column: Any, tau: Any, k: Any) -> Any:
    rows = jnp.arange(len(x))
    v = jnp.where(rows == k, 1, column)
    weights = tau * jnp.sum(jnp.where((rows >= k)[:, None], v.conj()[:, None] * x, 0), 0)
    return jnp.where((rows >= k)[:, None], x - v[:, None] * weights, x)


def _geqrf(a: Any) -> Any:
    rows, columns = map(jnp.arange, a.shape)

    @jax.jit
    def step(k: Any, state: Any) -> Any:
        a, taus = state
        column = get(a, k, 1)
        x, scale = normalised(jnp.where(rows >= k, column, 0))
        first, rest = get(x, k), _squares(jnp.where(rows > k, x, 0))
        is_done = (rest == 0) & (first.imag == 0)
        last = jnp.where(is_done, first.real, -jnp.copysign(jnp.sqrt(_squares(first) + rest), first.real))
        tau = jnp.where(is_done, 0, (last - first) / last)
        v = x * jnp.where(is_done, 0, 1 / (first - last))
        a = jnp.where(columns > k, _reflect(a, v, tau.conj(), k), a)
        column = jnp.where(rows > k, v, jnp.where(rows == k, last * scale, column))
        return _put(a, k, column, 1), _put(taus, k, tau)

    return _steps(min(a.shape), step, (a, jnp.zeros(min(a.shape), a.dtype)))


def _householder_product(a: Any, taus: Any, columns: int | None = None) -> Any:
    @jax.jit
    def step(done: Any, q: Any) -> Any:
        k = len(taus) - 1 - done
        return _reflect(q, get(a, k, 1), get(taus, k), k)

    return _steps(len(taus), step, jnp.eye(len(a), a.shape[1] if columns is None else columns, dtype=a.dtype))


def _qr(a: Any, full_matrices: bool) -> Any:
    size = len(a) if full_matrices else min(a.shape)
    packed, taus = _geqrf(a)
    return _householder_product(packed, taus, size), jnp.triu(packed[:size])


# Jacobi rotations.


def _rotation(first: Any, second: Any, between: Any, wanted: Any) -> tuple[Any, Any, Any]:
    """The cosine and the sine that clear `between` in a Hermitian 2 x 2 matrix, and the diagonal's change."""
    size = abs(between)
    ratio = (second - first) / (2 * size)
    tangent = jnp.where(wanted, jnp.copysign(1, ratio) / (abs(ratio) + jnp.sqrt(1 + ratio * ratio)), 0)
    phase = jnp.where(wanted, between / size, 1) if jnp.iscomplexobj(between) else jnp.copysign(1, between)
    cosine = 1 / jnp.sqrt(1 + tangent * tangent)
    return cosine, cosine * tangent * phase, tangent * size


def rotate(a: Any, p: Any, q: Any, cosine: Any, sine: Any, axis: int = 0) -> Any:
    x, y = get(a, p, axis), get(a, q, axis)
    return _put(_put(a, p, cosine * x - sine.conj() * y, axis), q, sine * x + cosine * y, axis)


def _sweeps(n: int, turn: Callable[..., Any], *state: Any) -> Any:
    """Runs `moved, *state = turn(p, q, moved, *state)` for every pair, until a whole sweep moves nothing."""
    turn = jax.jit(turn)

    def row(p: Any, state: Any) -> Any:
        return lax.fori_loop(p + 1, n, lambda q, state: turn(p, q, *state), state)

    def sweep(carry: Any) -> Any:
        count, state = carry[0], (jnp.bool_(False), *carry[2:])
        if n > _MOST_UNROLLED:
            return count + 1, *lax.fori_loop(0, n - 1, row, state)
        for p, q in itertools.combinations(range(n), 2):
            state = turn(p, q, *state)
        return count + 1, *state

    return lax.while_loop(lambda carry: carry[1] & (carry[0] < _MOST_SWEEPS), sweep, (0, True, *state))[2:]


def _sorted(keys: Any, *matrices: Any) -> list[Any]:
    """The keys in rising order, and each matrix with its rows in that order."""
    n = len(keys)
    if n > _MOST_UNROLLED:
        order = jnp.argsort(keys)
        return [x[order] for x in (keys, *matrices)]
    groups = [list(x) for x in (keys, *matrices)]  # exchanges keep them in registers, as an index would not
    for k in (k for last in range(n - 1, 0, -1) for k in range(last)):
        swap = groups[0][k + 1] < groups[0][k]
        for x in groups:
            x[k], x[k + 1] = lax.select(swap, x[k + 1], x[k]), lax.select(swap, x[k], x[k + 1])
    return [jnp.stack(x) for x in groups]


def unless_broken(a: Any, *results: Any) -> list[Any]:
    return [jnp.where(jnp.isfinite(a).all(), x, jnp.nan) for x in results]


def _eigh(a: Any, lower: bool) -> Any:
    n, info = len(a), jnp.finfo(a.dtype)
    a, scale = normalised(jnp.tril(a if lower else a.T.conj()))
    below = jnp.tril(a, -1)

    def turn(p: Any, q: Any, moved: Any, diagonal: Any, rest: Any, vectors: Any) -> Any:
        first, second, between = get(diagonal, p), get(diagonal, q), get(get(rest, p), q)
        wanted = abs(between) > jnp.maximum(info.eps / 2 * jnp.sqrt(abs(first * second)), info.eps**2)
        cosine, sine, change = _rotation(first, second, between, wanted)
        places = jnp.arange(n)
        is_pair = (places == p) | (places == q)
        rest = rotate(rest, p, q, cosine, sine.conj())
        for k in (p, q):
            line = jnp.where(is_pair, 0, get(rest, k))
            rest = _put(_put(rest, k, line), k, line.conj(), 1)
        diagonal = _put(_put(diagonal, p, first - change), q, second + change)
        return moved | wanted, diagonal, rest, rotate(vectors, p, q, cosine, sine)

    start = jnp.diagonal(a).real, below + below.T.conj(), jnp.eye(n, dtype=a.dtype)
    values, _, vectors = _sweeps(n, turn, *start)
    values, vectors = _sorted(values, vectors)
    return unless_broken(a, vectors.T, values * scale)


def _svd(a: Any, full_matrices: bool, compute_uv: bool) -> Any:
    """Rotates the columns until they are orthogonal. A QR of them completes U, whatever their rank."""
    (m, n), info = a.shape, jnp.finfo(a.dtype)
    if m < n:
        values, *vectors = _svd(a.T, full_matrices, compute_uv)
        return values, *(x.T for x in reversed(vectors))
    a, scale = normalised(a)

    def turn(p: Any, q: Any, moved: Any, columns: Any, vectors: Any) -> Any:
        x, y = get(columns, p), get(columns, q)
        first, second, between = _squares(x), _squares(y), jnp.sum(x.conj() * y)
        noise = m**0.5 * info.eps * jnp.sqrt(first) * jnp.sqrt(second)
        wanted = (abs(between) > noise) & (jnp.minimum(first, second) > info.eps**4)
        cosine, sine, _ = _rotation(first, second, between, wanted)
        return moved | wanted, rotate(columns, p, q, cosine, sine), rotate(vectors, p, q, cosine, sine)

    columns, vectors = _sweeps(n, turn, a.T, jnp.eye(n, dtype=a.dtype))
    keys, columns, vectors = _sorted(-jax.vmap(_squares)(columns), columns, vectors)
    values = jnp.sqrt(-keys) * scale
    if not compute_uv:
        return unless_broken(a, values)
    u, r = _qr(columns.T, full_matrices)
    is_flipped = jnp.pad(jnp.diagonal(r).real < 0, (0, u.shape[1] - n))
    return unless_broken(a, values, jnp.where(is_flipped, -u, u), vectors.conj())


def matrix_rule(function: Callable[..., Any], *options: str) -> Rule:
    def one(cx: Context, e: Equation, *xs: Array) -> list[Array]:
        part = e.eqn.params.get("subset_by_index")
        if e.eqn.params.get("pivoting") or part not in (None, (0, min(xs[0].shape))):
            raise unsupported(cx, f"`{e.name}` with pivoting or subset_by_index")
        if not xs[0].size:
            raise unsupported(cx, f"`{e.name}` of an empty matrix")
        return interpreter.inline(cx, function, *xs, **{name: e[name] for name in options})

    return linalg.for_each_matrix(one)


RULES: dict[str, Rule] = {
    "geqrf": matrix_rule(_geqrf),
    "householder_product": matrix_rule(_householder_product),
    "qr": matrix_rule(_qr, "full_matrices"),
    "eigh": matrix_rule(_eigh, "lower"),
    "svd": matrix_rule(_svd, "full_matrices", "compute_uv"),
}
