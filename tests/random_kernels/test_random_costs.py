"""The gradient of a random program does at most a fixed multiple of its value's work, and of its writes.

These tests count ops and bytes, not time. LOOPAX_PROGRAMS and LOOPAX_SEED give a longer run.
"""

import os

import jax
import numpy as np
import pytest
from support import nests
from support.counts import check_cost
from support.object_programs import object_program
from support.oracles import load
from support.programs import drawing, programs, running_on
from support.recursive_programs import recursive_program

import loopax

FIRST = 10**6 * int(os.environ.get("LOOPAX_SEED", 0))
SPARE = 100  # ops, for what even an empty gradient does

pytestmark = pytest.mark.filterwarnings("ignore:This prange loop")


def seeds(quick, count):
    every = range(FIRST, FIRST + int(os.environ.get("LOOPAX_PROGRAMS", count)))
    cases = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= FIRST + quick)) for seed in every]
    return pytest.mark.parametrize("seed", cases)


def check(kernel, *args):
    try:
        with np.errstate(all="ignore"):
            kernel.py_func(*map(np.copy, args))
    except (IndexError, AssertionError, UnboundLocalError):
        return
    with jax.enable_x64(), running_on("scalar"):
        check_cost(kernel, *args, times=6, spare=SPARE)


@drawing(2, programs(exact=False))
def test_scalar_programs(program):
    *mapped, table = program.arguments(1, exact=False)
    check(program.load(), *(x[0] for x in mapped), table)


@seeds(2, 12)
def test_loop_nests(seed, tmp_path):
    print(text := nests.source("nest", f"cost {seed}"))
    module = load(tmp_path / "nests.py", f"{nests.HEADER}\n{text}".encode())
    check(loopax.kernel(module.nest), *nests.arguments(np.random.default_rng(seed)))


@seeds(2, 8)
def test_objects_and_containers(seed):
    program, rng = object_program(seed), np.random.default_rng(seed)
    try:
        check(program.load(), rng.integers(0, 6, 6) * 1.0, rng.uniform(-1, 1, 40), np.int64(4))
    except loopax.KernelError:
        pytest.skip("the language has no such program")


@seeds(0, 3)
def test_recursion(seed):
    print(program := recursive_program(seed))
    check(program.load(), np.random.default_rng(seed).uniform(-1, 1, 5), np.int64(4))
