"""Results whose length comes from data, and arrays of such lengths in JAX's functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import check_derivatives, fails, same

import loopax
from loopax._src import frontend

rng = np.random.default_rng(0)


def peaks(x, level):
    found = []
    for i in range(1, len(x) - 1):
        if x[i - 1] < x[i] > x[i + 1]:
            found.append((i, x[i]))
    high = x[x > level]
    return {"pairs": found, "high": high, "table": np.outer(high, x[: len(found)]).T * 1j, "count": len(high)}


def test_each_call_gives_its_own_lengths_from_one_compilation(backend, monkeypatch):
    k = loopax.kernel(peaks)
    for level in (0.0, 1.0, 9.0):
        x = rng.normal(size=30).astype(np.float32)
        got = k(x, level)
        same(got, peaks(x, level), 1e-6)
        assert isinstance(got["high"], jax.Array) and type(got["pairs"][0][0]) is int
        monkeypatch.setattr(frontend, "trace", None)


def test_a_result_of_any_size():
    k = loopax.kernel(lambda n: np.arange(n[0]) % 7)
    for n in (5, 3_000_000, 0):
        same(k(np.array([n])), np.arange(n) % 7)
    with fails("length -1"):
        loopax.kernel(lambda n: np.ones(n[0]))(np.array([-1]))
    with backends.use("ptx"), pytest.raises(Exception, match="that a GPU holds"):
        loopax.kernel(k.py_func)(np.array([3_000_000]))


def test_beside_a_write_and_a_print(capsys):
    @loopax.kernel
    def take_positive(x):
        taken = x[x > 0]
        x[x > 0] = 0
        print(len(taken))
        return taken

    x = np.float32([1, -2, 3])
    same((take_positive(x), x), (np.float32([1, 3]), np.float32([0, -2, 0])))
    assert capsys.readouterr().out == "2\n"


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacobian])
def test_a_transformation_needs_static_shapes(transform):
    k, x = loopax.kernel(lambda x: x[x > 0]), jnp.ones((2, 2))
    assert k(x).shape == (4,)
    with pytest.raises(loopax.KernelError, match=r"Only a direct call(.|\n)*fixed length and the count"):
        transform(k)(x)


def test_an_integer_that_sets_a_shape_is_still_static():
    k = loopax.kernel(lambda x, n: x[:n] * 2)
    assert k(jnp.ones(5), 3).shape == jax.jit(lambda x: k(x, 3))(jnp.ones(5)).shape == (3,)


def through_jax(x):
    some, others = x[x > -0.5], x[: len(x[x > -0.5])]
    table = np.outer(some, x[:3])
    return (
        jax.nn.log_softmax(some)[0],
        jax.scipy.special.logsumexp(table, axis=0),
        jnp.sum(jnp.where(some > 0, jnp.exp(some), others)),
        jax.nn.relu(some).sum() + jnp.logaddexp(some, 1.0).sum(),
        jnp.mean(table) + jnp.argmax(some) + jnp.max(table) + jnp.linalg.norm(some),
        jax.nn.softmax(table, axis=0)[-1],
        jax.jit(lambda a, b: jnp.std(a) + jnp.dot(a, b) + jnp.concatenate([a, b]).mean())(some, others),
    )


def test_softmax_and_its_kin_take_run_time_lengths():
    def f(x):
        some = x[x > 0]
        return jax.nn.log_softmax(some)[0] + jax.nn.logsumexp(some) + jax.nn.relu(some - 2).sum()

    same(loopax.kernel(f)(x := np.float32([1, -2, 3])), f(x), 1e-6)


@pytest.mark.slow
def test_jax_functions_take_run_time_lengths(backend, x64):
    check_derivatives(loopax.kernel(through_jax), np.random.default_rng(1).normal(size=(2, 9)))


def test_jax_functions_refuse_what_they_would_in_python():
    x = np.float32([1, 2, 3])
    assert loopax.kernel(lambda x: jnp.sum(x[x > 5]))(x) == 0
    with fails("`max` cannot take an empty array"):
        jax.block_until_ready(loopax.kernel(lambda x: jnp.max(x[x > 5]))(x))
    with fails("lengths 2 and 3"):
        jax.block_until_ready(loopax.kernel(lambda x: jnp.dot(x[x > 1], x[x > 0]))(x))
    with pytest.raises(loopax.KernelError, match="`fft` needs a static shape"):
        loopax.kernel(lambda x: jnp.fft.fft(x[x > 0])[0])(x)
