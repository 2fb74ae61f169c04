"""With a loss outside the kernel, the value's launch hands the backward one what is costly to compute."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.counts import counted
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(0)
STEPS = 3000


def orbit(x, steps=STEPS):
    y, k = x[0], 0
    while math.sin(k * 0.001 * x[2]) < 0.999:  # a search, which no derivative passes through
        k += 1
    for i in range(steps):
        y = math.sin(y) * x[1] + x[(i + k) % 3] / 8
    return x * y


kept = loopax.kernel(orbit)
again = loopax.kernel(orbit, tape_bytes=1)  # with no room for a residual
X = np.array([0.3, 0.9, 0.5])


def loss(k):
    return lambda x: (k(x) ** 2).sum()


def test_the_function_runs_once_with_the_same_bits():
    (gradient,), counts = counted(jax.grad(loss(kept)), X)
    assert counts.sines == counted(kept, X)[1].sines
    same(gradient, jax.grad(loss(again))(X))
    same(jax.grad(loss(kept))(X), gradient)
    v = rng.normal(size=3)
    same(gradient @ v, (loss(orbit)(X + 1e-7 * v) - loss(orbit)(X - 1e-7 * v)) / 2e-7, 1e-6)


def in_scan(k):
    return jax.grad(lambda x: jax.lax.scan(lambda x, _: (x + k(x) ** 2 / 9, None), x, length=3)[0].sum())


def mapped_inside(k):
    return jax.grad(lambda x: loss(jax.vmap(k))(jnp.stack([x, x * 1.1])))


def mapped_outside(k):
    return lambda x: jax.vmap(jax.grad(loss(k)))(jnp.stack([x, x * 1.1]))


def jacobian(k):
    return jax.jacrev(lambda x: jnp.sin(k(x)))


def curvature(k):
    return jax.hessian(loss(k))


def twice_backwards(k):
    return jax.grad(lambda x: (jax.grad(loss(k))(x) ** 2).sum())


def in_a_mapped_branch(k):
    """The branch that is not taken gets zeros for its residual."""
    chosen = jax.grad(lambda x, c: jax.lax.cond(c, loss(k), jnp.sum, x))
    return lambda x: jax.vmap(chosen, (None, 0))(x, np.array([True, True]))


def in_a_kernel(k):
    return loopax.kernel(lambda x: jax.grad(lambda x: (k(x) ** 2).sum())(x))


def linearised(k):
    return lambda x: jax.linearize(k, x)[1](x)


def takes_words(jaxpr):
    return "u32[" in str(jaxpr)


SLOW = (mapped_inside, jacobian, curvature, twice_backwards, in_a_mapped_branch, in_a_kernel, linearised)


@pytest.mark.parametrize(
    "transform", [in_scan, mapped_outside, *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW)]
)
def test_under_transformations(transform):
    assert transform is in_a_kernel or takes_words(jax.make_jaxpr(transform(kept))(X))
    wanted = jax.jit(transform(again))(X)
    same(transform(kept)(X), wanted, 1e-12)
    same(jax.jit(transform(kept))(X), wanted, 1e-12)


def test_a_large_batch_drops_its_residual_and_each_pullback_is_still_right():
    xs = X * rng.uniform(1, 1.1, (100, 3))
    _, pulls = jax.vmap(lambda x: jax.vjp(kept, x))(xs)
    assert not any(x.any() for x in jax.tree.leaves(pulls) if x.dtype == np.uint32)
    same(jax.tree.map(lambda x: x[7], pulls)(X), jax.vjp(kept, xs[7])[1](X))
    compiled = jax.jit(jax.vmap(jax.grad(loss(jax.jit(kept))))).lower(xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * xs.nbytes


def test_under_jit_the_whole_budget_serves():
    def temporaries(f, k):
        compiled = jax.jit(jax.value_and_grad(f(k))).lower(X).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled(X)

    def long(x):
        return orbit(x, 10**5)

    k = loopax.kernel(long)
    size, found = temporaries(loss, k)
    assert size > 16 * 10**5 > 10 * sum(x.nbytes for x in jax.tree.leaves(jax.vjp(k, X)[1]))
    same(found, jax.value_and_grad(loss(k))(X))
    assert temporaries(lambda k: lambda x: k(x).sum(), kept)[0] < 1000  # it is one launch


@pytest.mark.slow
def test_checkpoints_are_a_residual_too():
    k = loopax.kernel(lambda x: orbit(x, 10**5), tape_bytes=2**17)
    (gradient,), counts = counted(jax.grad(loss(k)), X)
    assert counts.sines < 2.1 * 10**5
    same(gradient, jax.grad(loss(loopax.kernel(k.py_func)))(X))


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in backends.NAMES])
def test_a_product_and_a_failure(name):
    def layer(x, w, i):
        return jnp.tanh(x @ w) * x[i, 0]

    x, w = np.float32(rng.normal(size=(2, 2, 128, 128)) / 9)
    k = loopax.kernel(lambda x, w, i: np.tanh(x @ w) * x[i, 0], on_error="nan")
    ours, theirs = (jax.grad(lambda x, i, f=f: (jax.vmap(f)(x, w, i) ** 2).sum()) for f in (k, layer))
    i = np.array([3, 128])
    with backends.use(name):
        assert takes_words(jax.make_jaxpr(ours)(x, i))
        found = ours(x, i)
    same(found[0], theirs(x, i)[0], 1e-3, 1e-6)
    assert np.isnan(found[1]).all()


SHARDED = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
import test_residuals as t

xs = t.X * np.linspace(1, 1.1, 4)[:, None]
wanted = jax.grad(t.loss(jax.vmap(t.again)))(xs)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(kind,))):
        batch, given = jax.vmap(t.kept), jax.device_put(xs, jax.P("i"))
        for f in (batch, jax.shard_map(batch, in_specs=jax.P("i"), out_specs=jax.P("i"))):
            gradient = jax.jit(jax.grad(t.loss(f)))
            text = gradient.lower(given).compile().as_text()
            assert "u32[2," in text and "all-gather" not in text
            np.testing.assert_array_equal(gradient(given), wanted)
"""


@pytest.mark.slow
def test_each_device_keeps_its_own(request):
    folders = [str(request.path.parent), str(request.path.parents[1])]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += {folders}\n{SHARDED}"], check=True)
