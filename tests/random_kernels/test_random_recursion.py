"""Random programs with recursion, shared helpers and run-time sizes, against plain Python."""

import os

import jax
import numpy as np
import pytest
from support.oracles import agrees, check_derivatives, same
from support.programs import running_on
from support.recursive_programs import recursive_program

FIRST = 10**6 * int(os.environ.get("LOOPAX_SEED", 0))


def seeds(count):
    return range(FIRST, FIRST + int(os.environ.get("LOOPAX_PROGRAMS", count)))


def arguments(seed):
    return np.random.default_rng(seed).uniform(-1, 1, (5, 5)), np.arange(5)


@pytest.mark.parametrize("seed", seeds(1))
def test_values(seed, x64):
    print(program := recursive_program(seed))
    with running_on(("scalar", "simd", "scalar", "ptx")[seed % 4]):
        agrees(program.load(), *arguments(seed), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(3))
def test_derivatives_under_any_budget(seed, x64):
    print(program := recursive_program(seed))
    x, n = arguments(seed)
    with running_on(("scalar", "simd")[seed % 2]):
        check_derivatives(program.load(), x, n)
        same(*(jax.grad(program.load(tape_bytes=size))(x[4], n[4]) for size in (2**8, 2**28)))
