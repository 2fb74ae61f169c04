"""Whatever reverse and forward mode choose to keep, a random program's derivatives have the same bits.

Small programs repay no keeping, so these tests take its costs to be nothing. LOOPAX_PROGRAMS and LOOPAX_SEED
give a longer run.
"""

import contextlib
import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import nests
from support.oracles import load, same
from support.programs import drawing, programs, running_on
from support.recursive_programs import recursive_program

import loopax
from loopax._src.autodiff import costs, hoisting, residuals
from loopax._src.autodiff.tape import budget

FIRST = 10**6 * int(os.environ.get("LOOPAX_SEED", 0))

pytestmark = pytest.mark.filterwarnings("ignore:This prange loop")


def seeds(quick, count):
    every = range(FIRST, FIRST + int(os.environ.get("LOOPAX_PROGRAMS", count)))
    cases = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= FIRST + quick)) for seed in every]
    return pytest.mark.parametrize("seed", cases)


@contextlib.contextmanager
def keeping_all():
    free = {"LEAST_CYCLES": -math.inf, "moving": lambda nbytes: 0}
    with (
        mock.patch.multiple(residuals, **free),
        mock.patch.multiple(hoisting, **free),
        mock.patch.multiple(budget, _LEAST_SIDE=2, _LARGE_STATE_BYTES=0, _UNEVEN=1),
        mock.patch.object(costs.Costs, "keeping", lambda self, x: 1e-9),
    ):
        yield


def in_scan(f):
    return jax.jit(jax.grad(lambda x: jax.lax.scan(lambda _, x: (None, f(x)), None, x[None])[1][0]))


def in_batch(f):
    return lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, x]))[1]


def along_two(derivative):
    """Columns of the Jacobian of `derivative(f)`, as `jacfwd` takes them."""

    def transform(f):
        return jax.jit(
            lambda x: jax.vmap(lambda v: jax.jvp(derivative(f), [x], [v])[1])(jnp.stack([x, x * x]))
        )

    return transform


def for_two_cotangents(f):
    return jax.jit(lambda x: jax.vmap(jax.vjp(f, x)[1])(np.array([1.0, -2.0]))[0])


WAYS = [
    jax.grad,
    along_two(lambda f: f),
    lambda f: jax.jit(jax.grad(f)),
    in_scan,
    in_batch,
    along_two(jax.grad),
    for_two_cotangents,
]


def check(seed, kernel_with, x, call):
    """`call(k, x)` runs a kernel. The loss stands outside it."""

    def loss(k):
        results = lambda x: jax.tree.leaves(call(k, x))  # noqa: E731
        return lambda x: sum(jnp.sin(y).sum() for y in results(x) if jnp.result_type(y).kind == "f")

    way, plain = WAYS[seed % len(WAYS)], loss(kernel_with().py_func)
    with jax.enable_x64(), running_on(("scalar", "simd")[seed % 2]), np.errstate(all="ignore"):
        try:
            slopes = [(plain(x + h * x) - plain(x - h * x)) / (2 * h) for h in (1e-6, 1e-7)]
        except (IndexError, AssertionError, UnboundLocalError):
            return
        frugal = way(loss(kernel_with(tape_bytes=1)))(x)
        with keeping_all():
            found = way(loss(kernel_with(tape_bytes=(None, 2**10, None)[seed % 3])))(x)
        same(found, frugal)
        if found.shape == x.shape and way is not WAYS[1] and np.isclose(*slopes, 1e-5):
            same(np.vdot(found, x), slopes[0], 1e-4, 1e-6)


@pytest.mark.slow
@drawing(7, programs(exact=False))
def test_scalar_programs(program):
    *mapped, table = program.arguments(1, exact=False)
    *scalars, row = (x[0] for x in mapped)
    check(program.seed, program.load, row, lambda k, row: k(*scalars, row, table))


@seeds(2, 14)
def test_loop_nests(seed, tmp_path):
    print(text := nests.source("nest", f"choice {seed}"))
    f = load(tmp_path / "nests.py", f"{nests.HEADER}\n{text}".encode()).nest
    x, *rest = nests.arguments(np.random.default_rng(seed))
    check(seed, lambda **options: loopax.kernel(f, **options), x, lambda k, x: k(x, *rest))


@seeds(0, 3)
def test_recursion(seed):
    print(program := recursive_program(seed))
    check(seed, program.load, np.random.default_rng(seed).uniform(-1, 1, 5), lambda k, x: k(x, np.int64(4)))
