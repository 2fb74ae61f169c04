"""Diffrax, Optimistix, Lineax, Equinox and Flax in kernels, against their own values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopax
from loopax._src.frontend.traced import equinox as known

dfx, optx, lx, eqx = map(pytest.importorskip, ("diffrax", "optimistix", "lineax", "equinox"))

X = np.float32([0.6, 1.3, 2.0])
TIMES = np.linspace(0, 1, 8, dtype=np.float32)
FAILURE = (jax.errors.JaxRuntimeError, ValueError)


def field(t, y, mu):
    return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])


def oscillate(mu, solver, dt0=0.1, **options):
    return dfx.diffeqsolve(dfx.ODETerm(field), solver, 0.0, 3.0, dt0, jnp.array([2.0, 0.0]), mu, **options)


def explicit(mu):
    controller, saveat = dfx.PIDController(rtol=1e-5 * mu, atol=1e-5), dfx.SaveAt(ts=jnp.linspace(0, 3, 40))
    return oscillate(mu, dfx.Tsit5(), None, stepsize_controller=controller, saveat=saveat).ys.sum()


def implicit(mu):
    term, controller = dfx.ODETerm(lambda t, y, _: field(t, y, mu)), dfx.PIDController(rtol=1e-4, atol=1e-4)
    start = jnp.array([2.0, 0.0])
    return dfx.diffeqsolve(term, dfx.Kvaerno3(), 0.0, 1.0, 0.1, start, stepsize_controller=controller).ys[
        0, 0
    ]


def stochastic(rate):
    noise = dfx.ControlTerm(
        lambda t, y, _: 0.3 * y, dfx.VirtualBrownianTree(0, 1, 0.01, (), jax.random.key(0))
    )
    terms = dfx.MultiTerm(dfx.ODETerm(lambda t, y, _: -rate * y), noise)
    return dfx.diffeqsolve(terms, dfx.Euler(), 0.0, 1.0, 0.05, 1.0).ys[0]


def event(mu):
    crossing = dfx.Event(lambda t, y, args, **_: y[0] - 1.5, optx.Newton(1e-5, 1e-5))
    return oscillate(mu, dfx.Tsit5(), event=crossing).ts[0]


def dense(mu):
    return oscillate(mu, dfx.Bosh3(), saveat=dfx.SaveAt(dense=True, steps=True), max_steps=64).evaluate(mu)[0]


def backsolve(mu):
    return oscillate(mu, dfx.Heun(), adjoint=dfx.BacksolveAdjoint()).ys[0, 0]


def root(a):
    return optx.root_find(lambda y, a: y**3 + y - a, optx.Newton(1e-5, 1e-5), jnp.ones(2), a).value[0]


def least_squares(a):
    def misses(p, a):
        return p[0] * jnp.exp(-p[1] * TIMES) - 2 * jnp.exp(-a * TIMES) - 0.1 * TIMES

    return optx.least_squares(misses, optx.LevenbergMarquardt(1e-4, 1e-4), jnp.ones(2), a).value[1]


def minimum(a):
    def cost(p, a):
        return (p[0] - a) ** 2 + (p[1] - p[0] ** 2) ** 2

    return optx.minimise(cost, optx.BFGS(1e-4, 1e-4), jnp.ones(2), a).value[1]


def direct_solve(a):
    return lx.linear_solve(lx.MatrixLinearOperator(np.eye(3) * a + np.tri(3)), jnp.arange(3.0)).value[2]


def iterative_solve(a):
    operator = lx.MatrixLinearOperator(jnp.eye(3) * a + jnp.tri(3))
    return lx.linear_solve(operator, jnp.arange(3.0), lx.GMRES(1e-5, 1e-5)).value[2]


SLOW = [explicit, implicit, stochastic, event, dense, backsolve, least_squares, minimum, iterative_solve]


@pytest.mark.parametrize("f", [root, *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW)])
def test_values_and_gradients_are_the_librarys(f):
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(g)))(X) for g in (loopax.kernel(f), f))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_second_derivative_of_a_solve(backend):
    def plain(a):
        return jnp.linalg.solve(np.eye(3) * a + np.tri(3), jnp.arange(3.0))[2]

    found, expected = (jax.vmap(jax.grad(jax.grad(g)))(X) for g in (loopax.kernel(direct_solve), plain))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def decay(rate):
    term, controller = dfx.ODETerm(lambda t, y, _: -rate * y), dfx.PIDController(rtol=1e-5, atol=1e-7)
    return dfx.diffeqsolve(
        term, dfx.Tsit5(), 0, 1, 0.1, 1.0, stepsize_controller=controller, max_steps=50
    ).ys[0]


def test_an_ode_has_both_modes_and_throws():
    k = loopax.kernel(decay)
    np.testing.assert_allclose(jax.vmap(jax.grad(k))(X), -np.exp(-X), rtol=1e-3)
    slopes = jax.vmap(jax.jacfwd(k))  # which Equinox's own rule for the loop does not have
    np.testing.assert_allclose(slopes(X), -np.exp(-X), rtol=1e-3)
    with pytest.raises(FAILURE, match="maximum number of solver steps"):
        slopes(X * 1e4).block_until_ready()


@pytest.mark.slow
def test_equinoxs_own_rules_work_too(monkeypatch):
    monkeypatch.setattr(known, "needs_no_rule", lambda e: False)

    def power(x):
        return eqx.internal.while_loop(lambda y: y < 9, lambda y: y * x, x, max_steps=9, kind="checkpointed")

    np.testing.assert_allclose(jax.vmap(jax.grad(loopax.kernel(power)))(np.float32([2, 4])), [32, 8])


def test_errors_are_checks():
    def f(x):
        return eqx.branched_error_if(2 * x, x > 1, (x > 1.5).astype(jnp.int32), ["over 1 %s", "over 1.5"])

    for x, text in ((1.2, "over 1 %s"), (2.0, r"over 1\.5")):
        with pytest.raises(FAILURE, match=text):
            loopax.kernel(f)(x).block_until_ready()
    lenient = jax.vmap(jax.value_and_grad(loopax.kernel(f, on_error="nan")))
    np.testing.assert_allclose(lenient(X), [[1.2, np.nan, np.nan], [2, np.nan, np.nan]])


def settle(model, x):
    for _ in range(2):
        x = x + model(x)
    return x.sum()


def agree_on(model, grad):
    def loss(model, f):
        return jax.vmap(f, (None, 0))(model, jnp.stack([X, -X], 1)).sum()

    found, expected = (
        grad(lambda model, f=f: loss(model, f))(model) for f in (loopax.kernel(settle), settle)
    )
    assert jax.tree.leaves(found)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), found, expected)


@pytest.mark.slow
def test_an_equinox_module_is_an_argument():
    model = eqx.nn.MLP(2, 2, 3, 1, jnp.tanh, key=jax.random.key(0))
    agree_on(model, lambda f: eqx.filter_jit(eqx.filter_grad(f)))


@pytest.mark.slow
def test_flax_modules_are_arguments():
    # Flax uses JAX's private names, so it may fail to import beside the newest.
    nnx, linen = (pytest.importorskip(f"flax.{name}", exc_type=ImportError) for name in ("nnx", "linen"))
    rngs = nnx.Rngs(0)
    agree_on(nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), jnp.tanh, nnx.Linear(3, 2, rngs=rngs)), jax.grad)
    layer = linen.Dense(2)
    weights = layer.init(jax.random.key(0), X)
    k = loopax.kernel(lambda layer, weights, x: layer.apply(weights, x))
    np.testing.assert_allclose(k(layer, weights, X), layer.apply(weights, X), rtol=1e-5)
