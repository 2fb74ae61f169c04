"""Functions to differentiate, as a user would write them: three long programs, and eight objectives.

The objectives are the problems of GradBench, written from their mathematics.
"""

import math

import numpy as np

import loopax


def waves(speed, start, steps):
    old, new = start.copy(), start.copy()
    for _ in range(steps):
        for i in range(1, len(new) - 1):
            for j in range(1, len(new) - 1):
                around = new[i - 1, j] + new[i + 1, j] + new[i, j - 1] + new[i, j + 1] - 4 * new[i, j]
                old[i, j] = 2 * new[i, j] - old[i, j] + speed[i, j] * around
        old, new = new, old
    return (new * new).sum()


def products(w, x, steps):
    for _ in range(steps):
        x = x @ w
    return (x * x).sum()


def pendulum(state, steps):
    angle, speed, done = state[0], state[1], 0
    while done < steps:
        speed -= 0.001 * (angle - angle * angle * angle / 6)
        angle += 0.001 * speed
        done += 1
    return angle


@loopax.kernel
def _log_sum_exp(x):
    largest = x.max()
    return largest + np.log(np.exp(x - largest).sum())


def mixture(weights, means, scales, lower, points):
    """The log-likelihood of Gaussians whose precisions have triangular factors, with a Wishart prior."""
    terms, prior = np.empty((len(weights), len(points))), 0.0
    for k in range(len(weights)):
        factor = np.tril(lower[k], -1) + np.diag(np.exp(scales[k]))
        z = factor @ (points - means[k]).T
        terms[k] = weights[k] + scales[k].sum() - 0.5 * (z * z).sum(axis=0)
        prior += 0.5 * (factor * factor).sum() - scales[k].sum()
    largest = terms.max(axis=0)
    total = (largest + np.log(np.exp(terms - largest).sum(axis=0))).sum()
    return total - len(points) * _log_sum_exp(weights) + prior


def reprojection(camera, point, weight, seen):
    """A camera is a rotation vector, a centre, a focal length, a principal point and two distortions."""
    offset, turn = point - camera[3:6], camera[:3]
    angle = math.sqrt(turn @ turn)
    if angle == 0:
        moved = offset + np.cross(turn, offset)
    else:
        axis, cos = turn / angle, math.cos(angle)
        moved = offset * cos + np.cross(axis, offset) * math.sin(angle) + axis * (axis @ offset) * (1 - cos)
    flat = moved[:2] / moved[2]
    r2 = flat @ flat
    return weight * (flat * (1 + camera[9] * r2 + camera[10] * r2 * r2) * camera[6] + camera[7:9] - seen)


@loopax.kernel
def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(weights, biases, ends, state, sequence):
    """Its weights are diagonal. `ends` scales the input, and scales and shifts the output."""
    state, total = state.copy(), 0.0
    for t in range(len(sequence) - 1):
        x = sequence[t] * ends[0]
        for layer in range(len(weights)):
            w, b, hidden, cell = weights[layer], biases[layer], state[layer, 0], state[layer, 1]
            forget, enter = _sigmoid(x * w[0] + b[0]), _sigmoid(hidden * w[1] + b[1])
            leave, change = _sigmoid(x * w[2] + b[2]), np.tanh(hidden * w[3] + b[3])
            cell[:] = cell * forget + enter * change
            x = leave * np.tanh(cell)
            hidden[:] = x
        y = x * ends[1] + ends[2]
        total += (sequence[t + 1] * (y - np.log(np.exp(y).sum() + 2))).sum()
    return -total / sequence[1:].size


@loopax.kernel
def _slope(x, y):
    slope = np.empty_like(y)
    slope[0] = x[0]
    slope[1:] = x[1:] * y[:-1]
    return slope


def runge_kutta(x):
    y, h = np.zeros_like(x), 2 / 100
    for _ in range(100):
        k1 = _slope(x, y)
        k2 = _slope(x, y + h / 2 * k1)
        k3 = _slope(x, y + h / 2 * k2)
        k4 = _slope(x, y + h * k3)
        y += h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y.sum()


def k_means(centres, points):
    total = 0.0
    for i in loopax.prange(len(points)):
        total += ((centres - points[i]) ** 2).sum(axis=1).min()
    return total


def log_sum_exp(x):
    return _log_sum_exp(x)


def least_squares(coefficients, times):
    total = 0.0
    for i in loopax.prange(len(times)):
        residual, power = np.sign(times[i]), 1.0
        for c in coefficients:
            residual -= c * power
            power *= times[i]
        total += residual * residual
    return total / 2


@loopax.kernel
def _rotation(angles):
    (cx, cy, cz), (sx, sy, sz) = np.cos(angles), np.sin(angles)
    return np.array(
        [
            [cy * cz, sx * sy * cz - cx * sz, cx * sy * cz + sx * sz, 0],
            [cy * sz, sx * sy * sz + cx * cz, cx * sy * sz - sx * cz, 0],
            [-sy, sx * cy, cx * cy, 0],
            [0, 0, 0, 1],
        ]
    )


def hand(pose, joints, parents, rest, inverses, skin, vertices, seen):
    """Skins a mesh to a tree of bones. `joints` maps the pose to each bone's three angles."""
    placed, moves = np.empty_like(rest), np.empty((len(rest), 3, 4))
    for bone in range(len(rest)):
        local = rest[bone] @ _rotation(joints[bone] @ pose[3:])
        placed[bone] = local if parents[bone] < 0 else placed[parents[bone]] @ local
        moves[bone] = (placed[bone] @ inverses[bone])[:3]
    blended = (skin @ moves.reshape(len(rest), 12)).reshape(-1, 3, 4)
    return seen - (blended * vertices[:, None]).sum(axis=2) - pose[:3]
