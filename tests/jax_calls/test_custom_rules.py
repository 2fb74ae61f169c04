"""custom_jvp, custom_vjp and stop_gradient are honoured when a kernel is differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopax

X = np.float32([[0.3, -1.2, 2.0], [1.5, 0.4, -0.7]])


@jax.custom_jvp
def rounded(x, scale):
    return jnp.round(x * scale)


@rounded.defjvp
def straight_through(primals, tangents):
    return rounded(*primals), jnp.sin(primals[0]) * tangents[0] + 2 * tangents[1]


def with_backward(backward):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (backward(x, g),))
    return f


def looped(f):
    """A kernel that calls `f` in a loop and a branch, and the same in plain JAX."""

    @loopax.kernel
    def kernel(x, n):
        y = x
        for k in range(n):
            if k != 1:
                y = 3 * f(y) + x
        return (y * y).sum()

    def plain(x, n):
        y = 3 * f(3 * f(x) + x) + x
        return (y * y).sum()

    return kernel, plain


def agree(transform, f, x=X):
    found, expected = (jax.jit(jax.vmap(transform(g), (0, None)))(x, 3) for g in looped(f))
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-5)


def test_relu_has_no_slope_at_zero():
    kernel = loopax.kernel(lambda x: jax.nn.relu(x))
    assert jax.vmap(jax.grad(kernel))(np.float32([-1, 0, 1])).tolist() == [0, 0, 1]


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_a_custom_jvp(transform):
    agree(transform, lambda y: rounded(y, y[0]))


def test_the_rule_is_differentiated_in_turn():
    kernel = loopax.kernel(rounded)
    np.testing.assert_allclose(jax.grad(jax.grad(jax.grad(kernel)))(0.7, 3.0), -np.sin(0.7), rtol=1e-6)


def test_clipped_cotangents(backend):
    agree(jax.grad, with_backward(lambda x, g: jnp.clip(g, -1, 1) * x))


def test_a_rule_on_large_arrays():
    x = np.linspace(-1, 1, 80, dtype=np.float32).reshape(2, 40)
    agree(jax.grad, with_backward(lambda x, g: g / jnp.linalg.norm(g) * x[::-1]), x)
    agree(jax.grad, jax.nn.softplus, x)


def test_a_rule_that_adds_a_constant():
    agree(jax.grad, with_backward(lambda x, g: g + 0.5 * x))


def test_complex_cotangents_follow_the_convention_of_jax():
    turned = with_backward(lambda z, g: g / abs(g) * z)

    def f(x):
        solved = jnp.linalg.solve(jnp.outer(x, x) + 2j * jnp.eye(3), x + 0j)
        return ((turned(x * (1 + 2j)) + solved) * (3 - 1j)).real.sum()

    np.testing.assert_allclose(jax.grad(loopax.kernel(jax.jit(f)))(X[0]), jax.grad(f)(X[0]), rtol=1e-4)


def test_a_linear_custom_vjp_has_every_derivative():
    f = with_backward(lambda x, g: jnp.where(x > 0, 2 * g * jnp.cos(x), 0))
    agree(jax.grad, f)
    agree(lambda g: jax.jacrev(jax.grad(g)), f)


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))])
def test_any_other_gives_only_a_first_gradient(transform):
    kernel, _ = looped(with_backward(lambda x, g: jnp.clip(g, -1, 1)))
    with pytest.raises(loopax.KernelError, match="only first derivatives"):
        transform(kernel)(X[0], 3)


def test_a_custom_vjp_with_integers_and_pytrees():
    @jax.custom_vjp
    def pick(p, i):
        return {"x": p[0][i] * p[1], "i": i + 1}

    pick.defvjp(
        lambda p, i: (pick(p, i), (p, i)), lambda r, g: ((jnp.tanh(g["x"]) * r[0][0], 1.0 * r[1]), None)
    )

    def f(x, i):
        result = pick((x, x[0]), i)
        return result["x"] * result["i"]

    np.testing.assert_allclose(jax.grad(loopax.kernel(f))(X[0], 2), jax.grad(f)(X[0], 2), rtol=1e-6)


def test_stop_gradient():
    assert jax.grad(loopax.kernel(lambda x: x * jax.lax.stop_gradient(x)))(3.0) == 3


def test_a_rule_around_a_kernel_in_a_kernel():
    @jax.custom_jvp
    @loopax.kernel
    def root(a):
        x = 1.0
        while abs(x * x - a) > 1e-6:
            x = (x + a / x) / 2
        return x

    root.defjvp(lambda a, t: (root(*a), t[0] / (2 * root(*a))))
    outer = loopax.kernel(lambda a: 3 * root(a))
    assert jax.grad(outer)(1.0) == 1.5  # although Newton's method takes no step
    assert jax.grad(jax.grad(outer))(1.0) == -0.75
