"""What a user is told: which item failed, which kernel gave NaN, and advice that works."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import backends

import loopax

FAILURE = (jax.errors.JaxRuntimeError, ValueError)


@pytest.mark.parametrize("name", ["scalar", "simd"])
def test_a_failure_names_its_item(name):
    @loopax.kernel
    def read(i, j, table, places):
        return table[places[i, j]]

    places = np.zeros((2, 3, 37), np.int32)
    places[1, 2, 21] = 7
    with backends.use(name), pytest.raises(FAILURE, match=r"(?s)index 7 .* read, at item \[1, 2, 21\]"):
        jax.vmap(loopax.grid(read, (3, 37)), (None, 0))(np.ones(3), places).block_until_ready()


def test_a_failure_in_a_map_names_the_item_and_not_the_iteration():
    k = loopax.kernel(lambda table, places: table[places])
    places = np.zeros((2, 5000), np.int32)
    places[1, 4003] = 7
    with backends.use("simd"), pytest.raises(FAILURE, match=r"at item \[1\]"):
        jax.vmap(k, (None, 0))(np.ones(3), places).block_until_ready()


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.jit(jax.vmap(f))], ids=["eager", "mapped"])
def test_debug_nans_names_the_kernel(transform):
    @loopax.kernel
    def logarithm(x):
        return np.log(x)

    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"\(nan\) .* kernel logarithm \(File"):
        transform(logarithm)(-jnp.ones(2))


def test_a_grid_runs_as_python():
    @loopax.kernel
    def cell(i, j, x, scale=1):
        return {"each": x[i] * j * scale, "total": (x + i, i < j)}

    k, x = loopax.grid(cell, (2, 3), sum={"each": False, "total": True}), np.float32([1, 2])
    expected = {"each": np.outer(x, [0, 2, 4]), "total": (6 * x + 3, 3)}
    assert isinstance(k.py_func(x)["each"], np.ndarray)
    for f in (k, k.py_func):
        jax.tree.map(np.testing.assert_array_equal, f(x, scale=2), expected)


def test_a_twin_is_advised_only_if_it_works():
    with pytest.raises(loopax.KernelError, match=r"(?s)`expm` from scipy .*Use jax.scipy.linalg.expm"):
        loopax.kernel(lambda x: scipy.linalg.expm(x * np.eye(2)))(1.0)
    with pytest.raises(loopax.KernelError, match=r"(?s)`schur` from scipy .*Fix: Call it outside"):
        loopax.kernel(lambda a: scipy.linalg.schur(a))(np.eye(2))


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


class Side(enum.Enum):
    LEFT = 1


def test_members_of_two_enums_on_two_paths():
    @loopax.kernel
    def f(x):
        mode = Mode.FAST
        if x > 0:
            mode = Side.LEFT
        return mode.value

    with pytest.raises(loopax.KernelError, match=r"(?s)Side.LEFT on one path and Mode.FAST on .*\.value"):
        f(1.0)


def test_a_kernel_in_a_timed_cell():
    names = {}
    exec(compile("def f(x): return x", "<timed exec>", "exec"), names)
    with pytest.raises(loopax.KernelError, match="cell of its own"):
        loopax.kernel(names["f"])(1.0)


def test_a_redefined_helper_is_read_after_the_caches_are_cleared():
    helper = np.floor
    k = loopax.kernel(lambda x: helper(x))
    assert k(1.5) == 1
    helper = np.ceil
    assert (k(1.5), k.py_func(1.5)) == (1, 2)
    k._single._direct.clear_cache()  # what jax.clear_caches() does to every function
    assert k(1.5) == 2
