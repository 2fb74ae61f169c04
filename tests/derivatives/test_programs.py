"""Derivatives through control flow and memory, against finite differences of plain Python."""

import math
import sys

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from support import backends
from support.gpu_free import run_python
from support.oracles import check_derivatives, same

import loopax
from loopax._src.base import settings

pytestmark = pytest.mark.usefixtures("x64")


def exits(x, n):
    total, scale = x[0], 1.0
    for i in range(n):
        if x[i % len(x)] < -0.6:
            continue
        term = x[i % len(x)]
        while abs(term) > 0.05:
            term *= 0.4 * x[1]
            total += math.sin(term) * scale
            if total > 1.5:
                return total * term, scale
            if total < -0.8:
                break
        else:
            scale *= 1 + total * total
            continue
        if i > 2:
            break
        total, scale = scale, total
    return total, scale


def swaps(x, n):
    previous, current = x.copy(), np.ones_like(x)
    first = previous
    for step in range(n):
        for i in range(len(x)):
            current[i] = current[i] * previous[i - 1] + x[i] / (2 + step)
        if current[0] > 0:
            previous, current = current, previous
        first[1] *= current[1]
    return previous, current[2] * first[0]


def scattered(x, n):
    m, kept = np.ones((2, len(x))), x.copy()
    for step in range(n):
        fresh = np.zeros_like(x)
        row, j = m[step % 2], int(abs(x[step % len(x)]) * 40) % len(x)
        fresh[j] = kept[j] * row[j - 1] + x[j]
        row[j] *= row[step % len(x)] * x[j - 2]
        row[j - 1] = 3.0
        m[0, j], m[1, j] = m[1, j], m[0, j] * fresh[j]
        if fresh[j] > 0:
            kept = fresh
    return m, kept


def items(size, count=19):
    rng = np.random.default_rng(size)
    return rng.uniform(-1, 1, (count, size)), np.arange(count) % 7


@pytest.mark.parametrize(
    ("f", "size"), [(exits, 5), pytest.param(swaps, 3, marks=pytest.mark.slow), (swaps, 20), (scattered, 70)]
)
def test_both_modes(backend, f, size):
    """This budget is so small that the loops are checkpointed."""
    check_derivatives(loopax.kernel(f, tape_bytes=64), *items(size))


@pytest.mark.parametrize(("lanes", "f", "size"), [(4, scattered, 3), (8, swaps, 20), (32, exits, 5)])
def test_other_lane_counts(lanes, f, size):
    with backends.use("simd"), settings.override(lanes=lanes):
        check_derivatives(loopax.kernel(f), *items(size, 45))


@pytest.mark.slow
def test_third_order():
    @loopax.kernel
    def relax(x):
        a, sweeps = x.copy(), 0
        while a[0] < 2:
            for i in range(len(a)):
                a[i] += 0.5 * a[i - 1] * a[(i + sweeps) % len(a)]
            sweeps += 1
        return a

    check_grads(relax, (np.array([0.5, 0.6, 0.7]),), order=3, eps=1e-6)


def test_shared_inputs_and_summed_results(backend):
    @loopax.kernel
    def pair(i, j, x, table, scale):
        force = np.zeros(40)
        gap = x[i] - x[j]
        if i != j and gap > -0.5:
            force[i] += scale * gap * table[int(abs(gap) * 20)]
            force[j] -= gap * gap
        return force, gap * table[j]

    def in_jax(x, table, scale):
        gap = x[:, None] - x
        near = (gap > -0.5) & ~np.eye(40, dtype=bool)
        pull = near * scale * gap * table[(abs(gap) * 20).astype(int)]
        return pull.sum(1) - (near * gap * gap).sum(0), gap * table

    def derivatives(f):
        def loss(*args):
            force, stacked = jax.vmap(f, (0, None, None))(*args)
            return (force**2).sum() + (stacked**2).sum()

        args = items(40, 2)[0], items(40, 3)[0][2], 1.5
        return jax.jit(lambda *args: jax.jvp(jax.grad(loss, (0, 1, 2)), args, args))(*args)

    same(derivatives(loopax.grid(pair, (40, 40), sum=(True, False))), derivatives(in_jax), 1e-9, 1e-9)


def test_a_rerun_takes_the_branches_that_the_value_took(backend):
    @loopax.kernel(tape_bytes=64)
    def visits(x):
        y, total = x, 0.0
        for _ in range(300):  # chaotic, so one rounding that differs changes the count
            scaled = 3.9 * y
            y = scaled - scaled * y
            if y > 0.5:
                total += x
        return total

    x = np.linspace(0.1, 0.9, 20, dtype=np.float32)
    total, count = jax.vmap(jax.value_and_grad(visits))(x)
    same(count, np.round(total / x))


def test_shared_gradients_repeat_bit_for_bit():
    k, rng = loopax.kernel(lambda table, x: table[int(x * 50)] * x), np.random.default_rng(0)
    gradient = jax.jit(jax.grad(lambda table, x: jax.vmap(k, (None, 0))(table, x).sum()))
    table, x = np.ones(50), rng.uniform(size=200_000)
    with jax.default_device(jax.devices("cpu")[0]):
        first, *others = (np.asarray(gradient(table, x)) for _ in range(10))
    same(others, [first] * 9)
    same(first, np.bincount((x * 50).astype(int), x), 1e-12)


OUT_OF_MEMORY = """
import resource, jax, loopax

@loopax.kernel(tape_bytes=2**30)
def power(a, n):
    p = 1.0
    for _ in range(n):
        p *= a
    return p

slope = jax.jit(jax.grad(power))
slope(1.0, 5).block_until_ready()
with open("/proc/self/statm") as statm:
    limit = int(statm.read().split()[0]) * resource.getpagesize() + 2**27
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    print(slope(1.0, 2**31 - 1))
except Exception as error:
    print(error)
print(slope(1.0, 7))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_running_out_of_memory_raises(tmp_path):
    (tmp_path / "script.py").write_text(OUT_OF_MEMORY)
    output = run_python(tmp_path / "script.py")
    assert "MemoryError" in output and output.split()[-1] == "7.0"
