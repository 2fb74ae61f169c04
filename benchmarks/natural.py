"""Functions as one would write them with no GPU in mind, each beside the way to write it with `jnp`.

Run as a script, it checks that the two agree on JAX's default device, and times them.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import array_programs
import jax
import jax.numpy as jnp
import kernels
import measure
import numpy as np
import peer_jax
import report

import loopax


def running_sum(x):
    return np.cumsum(x)


def positives(x):
    return x[x > 0].mean()


def squares(x):
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


def histogram(x):
    h = np.zeros(1024, np.float32)
    for i in range(len(x)):
        h[min(int(abs(x[i]) * 256), 1023)] += x[i] * x[i]
    return h


def histogram_in_jax(x):
    return jnp.zeros(1024).at[jnp.minimum((abs(x) * 256).astype(int), 1023)].add(x * x)


def time_warp(x, y):
    d = np.full((len(x) + 1, len(y) + 1), np.inf, np.float32)
    d[0, 0] = 0
    for i in range(len(x)):
        for j in range(len(y)):
            d[i + 1, j + 1] = (x[i] - y[j]) ** 2 + min(d[i, j], d[i, j + 1], d[i + 1, j])
    return d[-1, -1]


def time_warp_in_jax(x, y):
    return peer_jax.time_warp[-1](x[None], y[None])[0]


def updates(x):
    y = x.copy()
    for i in range(1, len(y)):
        y[i] += np.float32(0.5) * y[i - 1]
    return y


def updates_in_jax(x):
    return jax.lax.fori_loop(1, len(x), lambda i, y: y.at[i].add(0.5 * y[i - 1]), x)


def rows_times_vector(a, x):
    y = np.empty(len(a), a.dtype)
    for i in range(len(a)):
        total = np.float32(0)
        for j in range(len(x)):
            total += a[i, j] * x[j]
        y[i] = total
    return y


def smooth(u):
    for _ in range(100):
        u = (np.roll(u, 1) + u + np.roll(u, -1)) / 3
    return u


def smooth_in_jax(u):
    return jax.lax.fori_loop(0, 100, lambda _, u: (jnp.roll(u, 1) + u + jnp.roll(u, -1)) / 3, u)


def attention(q, k, v):
    scores = q @ k.T / 8
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ v


def attention_in_jax(q, k, v):
    return jax.nn.softmax(q @ k.T / 8) @ v


def cholesky(a):
    return np.linalg.cholesky(a)


def kalman(transition, observe, readings):
    """The last state of a filter that takes one number at each step."""
    n = len(transition)
    x, p = np.zeros(n, np.float32), np.eye(n, dtype=np.float32)
    for y in readings:
        x, p = transition @ x, transition @ p @ transition.T + np.float32(0.1) * np.eye(n, dtype=np.float32)
        seen = p @ observe
        gain = seen / (seen @ observe + 1)
        x, p = x + gain * (y - observe @ x), p - np.outer(gain, seen)
    return x


def kalman_in_jax(transition, observe, readings):
    def step(state, y):
        x, p = transition @ state[0], transition @ state[1] @ transition.T + 0.1 * jnp.eye(len(transition))
        seen = p @ observe
        gain = seen / (seen @ observe + 1)
        return (x + gain * (y - observe @ x), p - jnp.outer(gain, seen)), None

    return jax.lax.scan(step, (jnp.zeros_like(observe), jnp.eye(len(transition))), readings)[0][0]


class Natural(NamedTuple):
    title: str
    ours: Callable
    theirs: Callable
    inputs: Callable  # (a function from a shape to normal numbers) -> arrays

    @property
    def shapes(self):
        return jax.eval_shape(lambda: self.inputs(jnp.zeros))


def _plain(title, text, theirs, *shapes, wrap=lambda f: f):
    return Natural(title, wrap(loopax.kernel(text)), wrap(theirs), lambda new: [new(x) for x in shapes])


def _gradient(f):
    return lambda *args: jax.grad(lambda args: (f(*args) ** 2).sum())(args)


def _filters(count):
    def inputs(new):
        return new((count, 64, 64)) / 16, new((count, 64)), new((count, 100))

    title = f"{count:,} Kalman filters, 64 states, 100 steps"
    return Natural(title, jax.vmap(loopax.kernel(kalman)), jax.vmap(kalman_in_jax), inputs)


def _definite(new):
    a = new((256, 64, 64))
    return [a @ a.mT / 64 + np.eye(64, dtype=np.float32)]


_LONG, _SERIES = (10**7,), [(4096,)] * 2
ALL = {
    "softmax": _plain(
        "Softmax of 4,096 rows of 1,024", array_programs.softmax_rows, jax.nn.softmax, (4096, 1024)
    ),
    "cholesky": Natural(
        "256 Choleskys of 64 x 64", jax.vmap(loopax.kernel(cholesky)), jnp.linalg.cholesky, _definite
    ),
    "kalman_256": _filters(256),
    "kalman_8192": _filters(8192),
    "products": _plain("64 products of 512 x 512", lambda a, b: a @ b, jnp.matmul, *[(64, 512, 512)] * 2),
    "rows": _plain("`a @ x` as loops, 8,192 x 8,192", rows_times_vector, jnp.matmul, (8192, 8192), (8192,)),
    "cumsum": _plain("`cumsum` of 10 million", running_sum, jnp.cumsum, _LONG),
    "mask": _plain("`x[x > 0].mean()` of 10 million", positives, lambda x: x.mean(where=x > 0), _LONG),
    "sort": _plain("`sort` of 10 million", array_programs.sort, jnp.sort, _LONG),
    "squares": _plain("`s += x[i] * x[i]`, 10 million", squares, lambda x: x @ x, _LONG),
    "histogram": _plain("`h[k] += w`, 10 million", histogram, histogram_in_jax, _LONG),
    "time_warp": _plain("Time warping in a table, 4,096 x 4,096", time_warp, time_warp_in_jax, *_SERIES),
    "two_rows": _plain("The same in two rows", kernels.time_warp.py_func, time_warp_in_jax, *_SERIES),
    "updates": _plain("100,000 updates in order", updates, updates_in_jax, (100_000,)),
    "smooth": _plain("Gradient of `smooth`, 1 million", smooth, smooth_in_jax, (10**6,), wrap=_gradient),
    "attention": _plain(
        "Gradient of attention, 4,096 x 64", attention, attention_in_jax, *[(4096, 64)] * 3, wrap=_gradient
    ),
}


def calls(w, args):
    """For loopax and for XLA. A float32 sum in Python's order is less accurate than XLA's."""
    with jax.default_matmul_precision("highest"):  # as loopax's products are
        (ours, found), (theirs, wanted) = (peer_jax.bind(f, args, None) for f in (w.ours, w.theirs))
    for x, y in zip(found(), wanted(), strict=True):
        np.testing.assert_allclose(x, y, atol=0.05 * float(jnp.abs(y).max()), err_msg=w.title)
    return {"loopax": ours, "XLA": theirs}


def main(names):
    rows, gains, rng = [], [], np.random.default_rng(0)
    for w in (ALL[name] for name in names or ALL):
        with measure.reported(w.title):
            t = measure.best_times(calls(w, w.inputs(lambda shape: rng.standard_normal(shape, np.float32))))
            gains.append(t["XLA"] / t["loopax"])
            rows.append([w.title, report.ms(t["loopax"]), report.ms(t["XLA"]), report.ratio(gains[-1])])
    note = "Times are in ms. On a GPU, the target is a mean of 1x, and none under 0.3x."
    rows.append(["**Geometric mean**", "", "", report.mean(gains)])
    report.table("Natural functions", note, ["Function", "loopax", "XLA", "XLA / loopax"], rows)
    return bool(measure.failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
