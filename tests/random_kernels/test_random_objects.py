"""Random programs with classes, closures and containers. Each equals plain Python, or is refused."""

import os

import jax
import numpy as np
import pytest
from support.object_programs import HEADER, object_program
from support.programs import running_on

import loopax

ITEMS = 9


def is_compiled(seed):
    program, rng = object_program(seed), np.random.default_rng(seed)
    kernel = program.load()
    args = rng.integers(0, 6, (ITEMS, 6)) * 1.0, rng.uniform(-1, 1, (ITEMS, 40)), rng.integers(0, 5, ITEMS)
    expected = [kernel.py_func(row, noise, int(n)) for row, noise, n in zip(*args, strict=True)]
    try:
        with running_on(("scalar", "simd")[seed % 2]):
            found = np.array(jax.vmap(kernel)(*args), float).T
    except loopax.KernelError:
        return False
    np.testing.assert_array_equal(
        found, expected, err_msg=f"seed {seed}:{program.source.removeprefix(HEADER)}"
    )
    return True


@pytest.mark.lengthy
def test_each_program_is_right_or_refused(x64):
    count, first = int(os.environ.get("LOOPAX_PROGRAMS", 24)), 10**6 * int(os.environ.get("LOOPAX_SEED", 0))
    assert sum(map(is_compiled, range(first, first + count))) > count // 2
