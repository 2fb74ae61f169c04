"""Whole programs with classes and containers, against plain Python."""

import jax
import numpy as np
import pytest
from support import whole_programs
from support.whole_programs import X

import loopax


@pytest.mark.parametrize("name", ["river_basin", "waiting_time"])
def test_the_value(name, x64):
    f = getattr(whole_programs, name)
    np.testing.assert_allclose(loopax.kernel(f)(X), f(X), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("f", whole_programs.PROGRAMS, ids=lambda f: f.__name__)
def test_the_value_and_the_gradient(f, x64):
    value, slopes = jax.value_and_grad(loopax.kernel(f))(X)
    direction = np.cos(np.arange(len(X)))
    np.testing.assert_allclose(value, f(X), rtol=1e-9)
    np.testing.assert_allclose(
        slopes @ direction, (f(X + 1e-7 * direction) - f(X - 1e-7 * direction)) / 2e-7, rtol=1e-5
    )
