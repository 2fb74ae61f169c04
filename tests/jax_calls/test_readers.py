"""The code of a function decides who reads it, and nothing runs unseen at trace time."""

import copy
import functools
import itertools
import operator
import queue
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from support.oracles import fails, load, same

import loopax
from loopax._src.frontend import calls

X = np.float32([0.5, -1.5, 2.0])


def plain(x, i):
    return x[i]


def plain_with_a_branch(x, i):
    return x[i] if x[0] > 0 else 0.0


def draws(x, i):
    return x[i] + 0 * jax.random.normal(jax.random.key(0))


def does_numpy_work(x, i):
    return np.cos(x)[0] * 0 + jnp.positive(x[i])


def in_jax(x, i):
    return jnp.positive(x[i])


def in_jax_with_a_branch(x, i):
    return jnp.positive(x[i]) if x[0] > 0 else 0.0


def in_jax_through_a_plain_one(x, i):
    return jnp.positive(plain(x, i))


def in_jax_through_a_branch(x, i):
    return jnp.positive(plain_with_a_branch(x, i))


@pytest.mark.parametrize("helper", [plain, plain_with_a_branch, draws, does_numpy_work])
def test_plain_code_checks_its_indices(helper):
    with fails("IndexError"):
        loopax.kernel(lambda x, i: helper(x, i))(X, 77).block_until_ready()


@pytest.mark.parametrize(
    "helper",
    [in_jax, in_jax_with_a_branch, in_jax_through_a_plain_one, in_jax_through_a_branch, jax.jit(plain)],
)
def test_jax_code_clamps_them(helper):
    assert loopax.kernel(lambda x, i: helper(x, i))(X, 77) == 2


def network(params, x, *, training=False, activation="tanh"):
    """Its branches are static, and it holds what the frontend could not read."""
    layers, seen = [], {}
    for i, (w, b) in enumerate(params["layers"]):
        x = jnp.dot(x, w) + b
        if i < len(params["layers"]) - 1 and x.ndim == 1 and activation == "tanh":
            x = jnp.tanh(x) / np.sqrt(w.shape[0])
        x += 1
        layers.append(x)
        seen[f"layer {i}"] = {x.shape}
    assert "scale" not in params and not training
    return jnp.concatenate(layers) * len(seen)


def test_jax_traces_its_code_whatever_python_is_in_it():
    params = {"layers": [(np.ones((3, n), np.float32), np.float32(n)) for n in (3, 2)]}
    same(loopax.kernel(lambda params, x: network(params, x))(params, X), network(params, X), 1e-6)


def test_a_helper_is_read_once_however_deep_it_lies(tmp_path, monkeypatch):
    chain = "".join(f"def g{k + 1}(a):\n  g{k}(a)\n" for k in range(30))
    source = f"def g0(a):\n  a += 1\n{chain}@loopax.kernel\ndef f(x):\n  a = x.copy()\n  g30(a)\n  return a"
    inlined, inline = [], calls._inline
    monkeypatch.setattr(calls, "_inline", lambda f, *rest: inlined.append(f.name) or inline(f, *rest))
    same(load(tmp_path / "user.py", source).f(X), X + 1)
    assert len(inlined) == 32


def first_row(m):
    return m[0], jnp.sum(m)


def test_jax_code_keeps_a_view_of_a_local():
    @loopax.kernel
    def f(x):
        m = np.zeros((2, 3), np.float32)
        row, _ = first_row(m)
        m += x
        return row

    same(f(X), X)


@functools.cache
def nodes(n):
    return np.polynomial.legendre.leggauss(n)


def weights(n):
    w = np.linalg.eigvalsh(scipy.linalg.hilbert(n)) * scipy.special.comb(4, 2)
    w[0] = scipy.stats.norm.ppf(0.9)
    return w


def test_pure_functions_of_constants_run_at_trace_time():
    f = loopax.kernel(lambda x: nodes(3)[1] @ x + weights(3) * x)
    same(f(X), f.py_func(X), 1e-5)


LOG, COUNTER, RNG = [], itertools.count(), np.random.default_rng(0)


def logs(x):
    LOG.append(1)
    return jnp.sin(x)


class Walker:
    def __init__(self):
        self.rng = RNG

    def step(self, x):
        return jnp.sin(x) + self.rng.normal()


WALKER = Walker()


def unseeded(x):
    return jnp.sin(x) + np.random.default_rng().normal()


def timed(x):
    return jnp.sin(x) + time.time()


def counts(x):
    return jnp.sin(x) + next(COUNTER)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: queue.SimpleQueue().qsize(), "`SimpleQueue`"),
        (lambda x: x + scipy.stats.norm.rvs(), "`rvs` draws"),
        (lambda x: x + RNG.normal(), "`normal` draws"),
        (lambda x: x + next(COUNTER), "`next`"),
        (lambda x: operator.iadd(x.copy(), 5.0), "`operator.iadd`"),
        (lambda x: copy.deepcopy(x), "`deepcopy`"),
        (lambda x: x + np.loadtxt("table.txt"), "`loadtxt`"),
        (lambda x: logs(x), "`logs` changes a `list`"),
        (lambda x: jax.vmap(logs)(x), "changes a `list`"),
        (lambda x: WALKER.step(x), "`step` draws from a generator"),
        (lambda x: unseeded(x), "`unseeded` calls `default_rng`"),
        (lambda x: timed(x), "`timed` calls `time`"),
        (lambda x: counts(x), "`counts` changes a `count`"),
        (lambda x: jax.vmap(lambda v: v + np.random.rand())(x), "calls `rand`"),
    ],
)
def test_what_would_run_once_is_refused_by_name(f, words):
    with pytest.raises(loopax.KernelError, match=words):
        loopax.kernel(f)(X)


def test_jit_says_that_once_is_enough():
    same(loopax.kernel(lambda x: JITTED(x))(X), np.sin(X), 1e-6)


JITTED = jax.jit(logs)


def sampler(potential):
    """It has the shape of NumPyro's `hmc`."""
    step = None

    def init(q, size):
        nonlocal step
        level = potential(q)
        step = lambda q: q - size * jax.grad(potential)(q) + level  # noqa: E731
        return jnp.asarray(q)

    return init, lambda q: step(q)


def test_closures_from_jax_code_share_their_variables():
    @loopax.kernel
    def f(x, n):
        scale, a = x[0], x.copy()
        init, advance = sampler(lambda q: scale * jnp.sum(q * a) ** 2)
        q = init(x * 1, x[2] / 10)
        for _ in range(n):
            scale = scale / 2
            a[0] += 1
            q = advance(q)
        return q

    same(f(X, 3), f.py_func(X, 3), 1e-5)


def test_a_change_to_them_in_a_loop_is_refused():
    @loopax.kernel
    def f(x):
        init, advance = sampler(jnp.sum)
        for v in x:
            init(x, v)
        return advance(x)

    with pytest.raises(loopax.KernelError, match="outside this loop or branch"):
        f(X)


@pytest.mark.slow
def test_numpyros_hmc():
    hmc = pytest.importorskip("numpyro.infer.hmc", exc_type=ImportError).hmc

    def chain(key, mean):
        init, sample = hmc(lambda q: 0.5 * jnp.sum((q - mean) ** 2), algo="NUTS")
        state = init(jnp.zeros(2), num_warmup=0, step_size=0.5, rng_key=key)
        for _ in range(3):
            state = sample(state)
        return state.z

    args = jax.random.key(0), jnp.float32([1, -2])
    same(loopax.kernel(chain)(*args), chain(*args), 1e-4, 1e-5)
