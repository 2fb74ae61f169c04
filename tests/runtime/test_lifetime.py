"""Machine code is freed once nothing can call it, and no sooner."""

import gc
import itertools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.payloads import double

from loopax._src.runtime import cpu

X = np.arange(50_000, dtype=np.float32)
_costs = itertools.count(900_001)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def new_payload():
    return double(cost=next(_costs))


def compile_and_drop_others(count):
    for _ in range(count):
        gc.collect(1)
        assert jax.jit(lambda x: cpu.launch(new_payload(), [x], x)[0])(X)[-1] == 2 * X[-1]


def executable_maps():
    return sum(" r-x" in line for line in Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropped_programs_leave_no_memory_maps():
    compile_and_drop_others(2)
    before = executable_maps()
    compile_and_drop_others(24)
    assert executable_maps() - before < 6


def test_code_lasts_as_long_as_any_program_that_shares_it():
    code = new_payload()
    first, second = (jax.jit(lambda x, k=k: cpu.launch(code, [x], x)[0] + k) for k in range(2))
    assert (first(X)[1], second(X)[1]) == (2, 3)
    del first
    compile_and_drop_others(2)
    assert second(X)[1] == 3
    del second
    compile_and_drop_others(2)
    assert jax.jit(lambda x: cpu.launch(code, [x], x)[0])(X)[1] == 2


def test_a_running_program_outlives_its_last_reference():
    code = new_payload()

    def many_steps(x):
        return jax.lax.fori_loop(0, 10_000, lambda _, x: cpu.launch(code, [x], x)[0] / 2, x)

    running = jax.jit(many_steps)(X)
    del many_steps
    compile_and_drop_others(3)
    np.testing.assert_array_equal(running, X)
