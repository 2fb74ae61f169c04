"""`eig` of one small matrix, as JAX code: Francis's double-shift QR method, made of plane rotations.

A real matrix stays real until its 2 x 2 blocks are solved, so its eigenvalues are exactly real or conjugate.
A sweep passes over all rows, and rotates by nothing outside the active block. So all lanes index alike.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from loopax._src.frontend.traced.decompositions import (
    get,
    matrix_rule,
    normalised,
    power_below,
    rotate,
    unless_broken,
)
from loopax._src.frontend.traced.equation import Rule

_SWEEPS_PER_ROW = 60  # about two are needed
_PATIENCE = 10  # sweeps, after which an odd shift breaks a cycle
_MOST_BALANCINGS = 20


def _size(x: Any) -> Any:
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def _balanced(a: Any) -> tuple[Any, Any]:
    """A similar matrix whose rows are as large as its columns, and the powers of two that make it so."""
    places = jnp.arange(len(a))

    def balance(k: Any, state: Any) -> Any:
        a, scales, moved = state
        row, column = (_size(get(a, k, axis)).sum() for axis in (0, 1))
        factor = power_below(jnp.sqrt(2 * row) / jnp.sqrt(column))
        helps = (row > 0) & (column > 0) & (column * factor + row / factor < 0.95 * (column + row))
        factors = jnp.where(helps & (places == k), factor, 1)
        return a * (factors / factors[:, None]), scales * factors, moved | helps

    def sweep(state: Any) -> Any:
        return *lax.fori_loop(0, len(a), balance, (*state[:2], False)), state[3] + 1

    start = a, jnp.ones(len(a), a.real.dtype), True, 0
    return lax.while_loop(lambda state: state[2] & (state[3] < _MOST_BALANCINGS), sweep, start)[:2]


def _turn(state: Any, p: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Rotates rows and columns `p` and `p + 1` so that (x, y) becomes (r, 0). Gives r too.

    The state is the matrix, and the product of the rotations so far if that is wanted.
    """
    is_done, length = y == 0, jnp.hypot(abs(x), abs(y))
    phase = jnp.where(x == 0, 1, x / abs(x)) if jnp.iscomplexobj(x) else jnp.copysign(1, x)
    cosine, sine = jnp.where(is_done, 1, abs(x) / length), jnp.where(is_done, 0, -phase * y.conj() / length)
    h, *basis = state
    turned = (
        rotate(z, p, p + 1, cosine, sine, 1) for z in (rotate(h, p, p + 1, cosine, sine.conj()), *basis)
    )
    return tuple(turned), jnp.where(is_done, x, phase * length)


def _at(h: Any, i: Any, j: Any) -> Any:
    return lax.dynamic_slice(h, (i, j), (1, 1), allow_negative_indices=False)[0, 0]


def _hessenberg(state: Any) -> Any:
    n = len(state[0])

    def clear(k: Any, done: Any, state: Any) -> Any:
        p = n - 2 - done
        return _turn(state, p, _at(state[0], p, k), _at(state[0], p + 1, k))[0]

    return lax.fori_loop(
        0, n - 2, lambda k, s: lax.fori_loop(0, n - 2 - k, lambda j, s: clear(k, j, s), s), state
    )


def _deflated(h: Any) -> tuple[Any, Any, Any]:
    """`h` without what is negligible below its diagonal, and the ends of its last block of over two rows."""
    n, eps = len(h), jnp.finfo(h.dtype).eps
    diagonal, below, places = _size(jnp.diagonal(h)), _size(jnp.diagonal(h, -1)), jnp.arange(n - 1)
    joins = below > jnp.maximum(eps * (diagonal[:-1] + diagonal[1:]), eps**2)
    last = jnp.max(jnp.where(joins[:-1] & joins[1:], places[:-1] + 2, 0), initial=0)
    first = jnp.max(jnp.where(~joins & (places < last), places + 1, 0), initial=0)
    return jnp.where(jnp.arange(n)[:, None] <= jnp.arange(n) + jnp.append(joins, False), h, 0), first, last


def _sweep(state: Any, first: Any, last: Any, is_stuck: Any) -> Any:
    h, n = state[0], len(state[0])
    a, b, c, d = (_at(h, last - i, last - j) for i in (1, 0) for j in (1, 0))
    jolt = _size(c) + _size(_at(h, last - 1, last - 2))
    odd = d + 0.75 * jolt
    a, d, product = (
        jnp.where(is_stuck, odd, a),
        jnp.where(is_stuck, odd, d),
        jnp.where(is_stuck, -0.4375 * jolt**2, b * c),
    )
    h00, h01, h10, h11, h21 = (
        _at(h, first + i, first + j) for i, j in ((0, 0), (0, 1), (1, 0), (1, 1), (2, 1))
    )
    start = (h00 - a) * (h00 - d) - product + h01 * h10, h10 * ((h00 - a) + (h11 - d)), h10 * h21

    def chase(p: Any, state: Any) -> Any:
        x, y, z = (jnp.where(p == first, start[k], _at(state[0], p + k, p - 1)) for k in range(3))
        is_active = (first <= p) & (p < last)
        state, y = _turn(state, jnp.minimum(p + 1, n - 2), y, jnp.where(is_active & (p + 1 < last), z, 0))
        return _turn(state, p, x, jnp.where(is_active, y, 0))[0]

    return lax.fori_loop(0, n - 1, chase, state)


def _blocks(state: Any) -> tuple[Any, Any]:
    """Leaves blocks of one or two rows on the diagonal. Tells whether it has."""

    def step(carry: Any) -> Any:
        state, first, last, count = carry
        h, *basis = _sweep(state, first, last, count % _PATIENCE == 0)
        h, first, last = _deflated(h)
        return (h, *basis), first, last, count + 1

    if (n := len(state[0])) < 3:
        return state, True
    h, *basis = _hessenberg(state)
    h, first, last = _deflated(h)
    start = (h, *basis), first, last, 1
    state, _, last, _ = lax.while_loop(lambda x: (x[2] > 0) & (x[3] < _SWEEPS_PER_ROW * n), step, start)
    return state, last == 0


def _solved_blocks(h: Any) -> tuple[Any, Any, Any]:
    """The eigenvalues, the first entry of an eigenvector of each block, and where conjugate pairs start."""
    diagonal, b, c = (jnp.diagonal(h, k) for k in (0, 1, -1))
    a, d = diagonal[:-1], diagonal[1:]
    half = (a - d) / 2
    square = half * half + b * c
    if jnp.iscomplexobj(h):
        is_pair, root = jnp.zeros(c.shape, bool), jnp.sqrt(square)
        shift = half + jnp.where((half.conj() * root).real < 0, -root, root)
    else:
        is_pair, root = square < 0, jnp.sqrt(abs(square))
        shift = lax.complex(
            half + jnp.where(is_pair, 0, jnp.copysign(root, half)), jnp.where(is_pair, root, 0)
        )
    upper = d + shift
    lower = jnp.where(is_pair, upper.conj(), d - jnp.where(shift == 0, 0, b * c / shift))
    values = jnp.where(jnp.pad(c != 0, (0, 1)), jnp.pad(upper, (0, 1)), diagonal)
    return jnp.where(jnp.pad(c != 0, (1, 0)), jnp.pad(lower, (1, 0)), values), shift, jnp.pad(is_pair, (0, 1))


def _of_triangle(t: Any, values: Any) -> Any:
    """The eigenvectors of an upper triangular matrix, as columns."""
    n, eps, places = len(t), jnp.finfo(t.dtype).eps, jnp.arange(len(t))
    least = jnp.maximum(eps * _size(values), eps**2)

    def substitute(done: Any, x: Any) -> Any:
        i = n - 2 - done
        gaps = values - get(values, i)
        row = jnp.where(places > i, get(t, i), 0) @ x / jnp.where(_size(gaps) < least, least, gaps)
        row = jnp.where(places > i, row, get(x, i))
        return jnp.where(places[:, None] == i, row, x) * (
            1 / jnp.maximum(_size(row), 1)
        )  # or it may overflow

    return lax.fori_loop(0, n - 1, substitute, jnp.eye(n, dtype=t.dtype))


def _tidied(vectors: Any, values: Any, starts_pair: Any, is_real: bool) -> Any:
    """As in LAPACK: of length one, with a real largest entry, and real or conjugate if they can be."""
    if is_real:
        vectors = jnp.where(values.imag == 0, vectors.real, vectors)
    sizes = abs(vectors)
    is_largest = jnp.arange(len(vectors))[:, None] == sizes.argmax(0)
    vectors = vectors / jnp.where(is_largest, vectors, 0).sum(0)
    vectors = jnp.where(is_largest, 1, vectors)
    vectors *= lax.rsqrt((vectors * vectors.conj()).real.sum(0))
    return jnp.where(jnp.roll(starts_pair, 1), jnp.roll(vectors, 1, 1).conj(), vectors)


def _eig(a: Any, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool) -> Any:
    n, has_vectors = len(a), compute_left_eigenvectors or compute_right_eigenvectors
    h, outer = normalised(a)
    h, scales = _balanced(h)
    h, inner = normalised(h)
    state, has_converged = _blocks((h, *[jnp.eye(n, dtype=a.dtype)] * has_vectors))
    values, shifts, starts_pair = _solved_blocks(state[0])
    found = []
    if has_vectors:
        below = jnp.diagonal(state[0], -1).astype(values.dtype)
        state = tuple(x.astype(values.dtype) for x in state)
        if n > 1:
            state = lax.fori_loop(0, n - 1, lambda p, s: _turn(s, p, get(shifts, p), get(below, p))[0], state)
        t, basis = state
    if compute_left_eigenvectors:
        flipped = _of_triangle(jnp.flip(t.T.conj()), jnp.flip(values.conj()))
        found.append(basis @ jnp.flip(flipped) * (1 / scales[:, None]))
    if compute_right_eigenvectors:
        found.append(basis @ _of_triangle(t, values) * scales[:, None])
    found = [_tidied(x, values, starts_pair, not jnp.iscomplexobj(a)) for x in found]
    return unless_broken(jnp.where(has_converged, a, jnp.nan), values * inner * outer, *found)


RULES: dict[str, Rule] = {"eig": matrix_rule(_eig, "compute_left_eigenvectors", "compute_right_eigenvectors")}
