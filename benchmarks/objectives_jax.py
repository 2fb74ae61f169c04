"""The functions of `objectives.py` in plain JAX. A list holds formulations of which the fastest counts."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp, sigmoid


def _scan(step, state, steps, checkpoints):
    """With `checkpoints`, in two levels of about the square root of the steps."""
    step = jax.checkpoint(step, prevent_cse=False) if checkpoints else step

    def run(state, length):
        return lax.scan(lambda state, _: (step(state), None), state, length=length)[0]

    if checkpoints < 2:
        return run(state, steps)
    inner = next(n for n in range(math.isqrt(steps), 0, -1) if steps % n == 0)
    segment = jax.checkpoint(lambda state, _: (run(state, inner), None), prevent_cse=False)
    return lax.scan(segment, state, length=steps // inner)[0]


def _waves(speed, start, steps, pads):
    inside = jnp.pad(jnp.ones_like(start[1:-1, 1:-1], bool), 1)

    def step(state):
        old, new = state
        around = new[:-2, 1:-1] + new[2:, 1:-1] + new[1:-1, :-2] + new[1:-1, 2:] - 4 * new[1:-1, 1:-1]
        if pads:
            return new, jnp.where(inside, 2 * new - old + speed * jnp.pad(around, 1), old)
        return new, old.at[1:-1, 1:-1].set((2 * new - old)[1:-1, 1:-1] + speed[1:-1, 1:-1] * around)

    return (_scan(step, (start, start), steps, 2)[1] ** 2).sum()


def _products(w, x, steps, checkpoints):
    return (_scan(lambda x: x @ w, x, steps, checkpoints) ** 2).sum()


waves = [partial(_waves, pads=pads) for pads in (False, True)]
products = [partial(_products, checkpoints=levels) for levels in (0, 2)]
pendulum = []  # `lax.while_loop` has no reverse mode


def _mixture(weights, means, scales, lower, points, order):
    factors = jnp.tril(lower, -1) + jax.vmap(jnp.diag)(jnp.exp(scales))
    z = jnp.einsum(f"kab,knb->{order}", factors, points - means[:, None])
    terms = (weights + scales.sum(1))[:, None] - 0.5 * (z * z).sum(order.index("a"))
    prior = 0.5 * (factors**2).sum() - scales.sum()
    return logsumexp(terms, 0).sum() - len(points) * logsumexp(weights) + prior


mixture = [partial(_mixture, order=order) for order in ("kna", "kan")]


def _reprojection(camera, point, weight, seen):
    offset, turn = point - camera[3:6], camera[:3]
    is_zero = (turn * turn).sum() == 0
    angle = jnp.sqrt(jnp.where(is_zero, 1, (turn * turn).sum()))
    axis, cos = turn / angle, jnp.cos(angle)
    moved = offset * cos + jnp.cross(axis, offset) * jnp.sin(angle) + axis * (axis * offset).sum() * (1 - cos)
    moved = jnp.where(is_zero, offset + jnp.cross(turn, offset), moved)
    flat = moved[:2] / moved[2]
    r2 = (flat * flat).sum()
    return weight * (flat * (1 + camera[9] * r2 + camera[10] * r2 * r2) * camera[6] + camera[7:9] - seen)


reprojection = [_reprojection]


def _lstm(weights, biases, ends, state, sequence, wrap):
    def step(state, x):
        layers = []
        for w, b, (hidden, cell) in zip(weights, biases, state, strict=True):
            forget, enter = sigmoid(x * w[0] + b[0]), sigmoid(hidden * w[1] + b[1])
            leave, change = sigmoid(x * w[2] + b[2]), jnp.tanh(hidden * w[3] + b[3])
            cell = cell * forget + enter * change
            x = leave * jnp.tanh(cell)
            layers.append((x, cell))
        return layers, x

    y = (
        lax.scan(wrap(step), [tuple(layer) for layer in state], sequence[:-1] * ends[0])[1] * ends[1]
        + ends[2]
    )
    return -(sequence[1:] * (y - jnp.log(jnp.exp(y).sum(1, keepdims=True) + 2))).mean()


lstm = [partial(_lstm, wrap=wrap) for wrap in (lambda f: f, partial(jax.checkpoint, prevent_cse=False))]


def _runge_kutta(x, checkpoints):
    h = 2 / 100

    def slope(y):
        return x * jnp.concatenate([jnp.ones(1), y[:-1]])

    def step(y):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))

    return _scan(step, jnp.zeros_like(x), 100, checkpoints).sum()


runge_kutta = [partial(_runge_kutta, checkpoints=levels) for levels in (0, 1)]


def _k_means_by_product(centres, points):
    return ((centres**2).sum(1) - 2 * points @ centres.T).min(1).sum() + (points**2).sum()


def _k_means_by_winner(centres, points):
    nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
    return ((points - centres[nearest]) ** 2).sum()


k_means = [_k_means_by_product, _k_means_by_winner]
log_sum_exp = [logsumexp]


def _least_squares_by_matrix(coefficients, times):
    powers = jnp.cumprod(jnp.ones(len(coefficients) - 1) * times[:, None], 1)
    return ((jnp.sign(times) - coefficients[0] - powers @ coefficients[1:]) ** 2).sum() / 2


def _least_squares_by_horner(coefficients, times):
    return ((jnp.sign(times) - jnp.polyval(coefficients[::-1], times)) ** 2).sum() / 2


least_squares = [_least_squares_by_matrix, _least_squares_by_horner]


def _rotation(angles):
    (cx, cy, cz), (sx, sy, sz) = jnp.cos(angles), jnp.sin(angles)
    about_x = jnp.array([[1, 0, 0], [0, cx, -sx], [0, sx, cx]])
    about_y = jnp.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]])
    about_z = jnp.array([[cz, -sz, 0], [sz, cz, 0], [0, 0, 1]])
    return jnp.eye(4).at[:3, :3].set(about_z @ about_y @ about_x)


def _hand(pose, joints, parents, rest, inverses, skin, vertices, seen, in_one_product):
    local = rest @ jax.vmap(_rotation)(joints @ pose[3:])

    def place(bone, placed):
        parent = jnp.where(parents[bone] < 0, jnp.eye(4), placed[parents[bone]])
        return placed.at[bone].set(parent @ local[bone])

    moves = (lax.fori_loop(0, len(rest), place, local) @ inverses)[:, :3]
    if in_one_product:
        return seen - jnp.einsum("vbj,bij->vi", skin[:, :, None] * vertices[:, None], moves) - pose[:3]
    return seen - (jnp.einsum("vb,bij->vij", skin, moves) * vertices[:, None]).sum(2) - pose[:3]


hand = [partial(_hand, in_one_product=choice) for choice in (False, True)]
