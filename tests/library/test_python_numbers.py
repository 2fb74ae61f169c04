"""What Python gives as a number of its own behaves as one, through branches and loops too."""

import math

import jax
import numpy as np
import pytest
from support.oracles import agrees

import loopax


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_of_math_keep_their_dtype_and_compare_as_pythons(x64, dtype):
    @loopax.kernel
    def lengths(x):
        total, mixed = 0.0, math.sqrt(x[0])
        for value in x:
            total += math.sqrt(value)
            mixed = mixed + value
        root = np.sqrt(total)
        return total, [(y > 1) + (y > 2) for y in (total, mixed, root)]

    total, counts = agrees(lengths, np.array([[4, 9], [0.25, 1]], dtype), rtol=1e-6)
    assert [x.dtype for x in (total, *counts)] == [dtype, np.int64, bool, bool]


def test_round_breaks_a_false_tie_as_python_does(x64):
    @loopax.kernel
    def rounded(x):
        return round(float(x), 1), round(float(x), 2), round(float(x) * 1000, -1), round(x, 1), round(x, 2)

    agrees(rounded, np.arange(-400, 400) / 200)


def test_a_distance_between_slices_checks_their_lengths():
    @loopax.kernel(on_error="nan")
    def distance(x, n):
        return math.dist(x[:n], x[2:])

    found = jax.vmap(distance, (None, 0))(np.uint8([0, 0, 30, 40]), np.array([2, 1]))
    np.testing.assert_array_equal(found, [50, np.nan])
