"""Random index arithmetic on a grid's indices, which decides between vector accesses and gathers.

The rows are long enough to have an interior, and an array of the grid's shape is often owned by its items.
"""

import os
import random

import jax
import numpy as np
import pytest
from support import backends
from support.programs import Program

import loopax
from loopax._src.base import settings

SHAPE, SIZE = (2, 43), 46
FIRST = int(os.environ.get("LOOPAX_SEED", 0))


def index(rng, depth=2):
    """An expression that, or whose remainder, indexes SIZE elements."""
    if depth == 0:
        return rng.choice(["i", "j", "j", "j", "n", "k"])
    x, y, c = index(rng, depth - 1), index(rng, rng.randrange(depth)), rng.randint(-4, 4)
    return rng.choice(
        [
            f"({x} + {c})",
            f"({x} + {y})",
            f"({x} - {y})",
            f"({x} % {rng.choice([5, 16, SHAPE[1]])})",
            f"({x} // 2)",
            f"min({x}, {y})",
            f"max({x}, {c})",
            f"({x} if {y} < {rng.randrange(SHAPE[1])} else {c})",
            f"int(np.{rng.choice(['int8', 'int32', 'int64'])}({x}))",
        ]
    )


def source(rng):
    a, b, c = (index(rng, rng.randint(0, 2)) for _ in range(3))
    own = rng.choice(["i, j, 2", "i, j, k", "i, j, 2 - k", "i, j, k - 1", "i, j - 1, k", "0, j, 1"])
    return f"""
def main(i, j, n, x, w, v):
    h, total = np.zeros({SIZE}), 0.0
    for k in range({rng.choice(["2", "n", "j % 3"])}):
        p, q = {a}, {b}
        if {rng.choice(["True", "j > 0", "w[i, j] > 2"])}:
            total += v[{own}] * w[i, j]
        if -{SIZE} <= p < {SIZE} and {rng.choice(["True", "j != 4", "0 < j < 42", "x[j] > 2"])}:
            total += x[p] * w[i, {rng.choice([f"q % {SIZE}", f"min(max(q, 0), {SIZE - 1})"])}]
            h[{rng.choice(["p", f"{c} % {SIZE}"])}] += x[p] * w[i, j]
    return total, h
"""


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("LOOPAX_PROGRAMS", 9))))
def test_values_and_gradients_equal_python(seed):
    rng, draws = random.Random(seed), np.random.default_rng(seed)
    kernel = Program(source(rng), seed).load()
    shapes = (SIZE, (SHAPE[0], SIZE), (*SHAPE, 3), SIZE)
    x, w, v, c = (draws.integers(1, 6, shape).astype(float) for shape in shapes)

    def python(x, v):
        totals, hs = zip(*(kernel.py_func(*at, 2, x, w, v) for at in np.ndindex(SHAPE)), strict=True)
        return np.reshape(totals, SHAPE), sum(hs)

    def loss(results):
        return results[0].sum() + results[1] @ c

    with backends.use("simd"), settings.override(lanes=(4, 8, 16)[seed % 3]), jax.enable_x64(bool(seed % 2)):
        compiled = loopax.grid(kernel, SHAPE, sum=(False, True))
        found = compiled(2, x, w, v)
        gradients = jax.grad(lambda x, v: loss(compiled(2, x, w, v)), (0, 1))(x, v)
    for result, expected in zip(found, python(x, v), strict=True):
        np.testing.assert_array_equal(result, expected)
    # Small integers make every sum exact, and the loss is linear on either side of `x[j] > 2`.
    for _ in range(4):
        dx, dv = (draws.integers(0, 64, z.shape) / 256 for z in (x, v))
        slope = loss(python(x - dx, v - dv)) - loss(python(x - 2 * dx, v - 2 * dv))
        assert np.vdot(gradients[0], dx) + np.vdot(gradients[1], dv) == slope
