"""Primitives that loopax has never seen, and classes whose constructors compute."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import loopax

X = np.float32([0.3, 1.7])


def primitive(name, impl=None):
    made = Primitive(name)
    made.def_abstract_eval(lambda *xs, **_: xs[-1])
    if impl:
        made.def_impl(impl)
    return made


def test_the_definition_gives_the_value_and_the_rule_the_derivative(backend):
    rounded = primitive("rounded", lambda x, *, step: jnp.round(x / step) * step)
    ad.defjvp(rounded, lambda tangent, x, *, step: tangent * x)
    k = loopax.kernel(lambda x: rounded.bind(2 * x, step=0.5))
    values, slopes = jax.vmap(jax.value_and_grad(k))(X)
    np.testing.assert_allclose([values, slopes], [[0.5, 3.5], 4 * X])


def test_a_definition_may_be_a_lowering_but_not_numpy_code():
    cube = primitive("cube", lambda x: np.asarray(x) ** 3)
    with pytest.raises(loopax.KernelError, match="the primitive `cube`"):
        loopax.kernel(lambda x: cube.bind(x))(X)
    mlir.register_lowering(cube, mlir.lower_fun(lambda x: x**3, multiple_results=False))
    np.testing.assert_allclose(loopax.kernel(lambda x: cube.bind(x))(X), X**3, rtol=1e-6)


def test_a_definition_that_binds_itself_is_refused():
    circle = primitive("circle", lambda x: jax.jit(circle.bind)(x))
    with pytest.raises(loopax.KernelError, match="the primitive `circle`"):
        loopax.kernel(lambda x: circle.bind(x))(X)


def test_a_solver_is_transposed_by_its_rule(backend):
    def iterate(a, b):  # linear in b, though its test is not
        return jax.lax.while_loop(lambda x: abs(a * x - b) > 1e-6 * abs(b), lambda x: x + (b - a * x) / 2, b)

    divide = primitive("divide", iterate)
    ad.defjvp(
        divide, lambda da, a, b: divide.bind(a, -da * divide.bind(a, b)), lambda db, a, b: divide.bind(a, db)
    )
    ad.primitive_transposes[divide] = lambda ct, a, b: (None, divide.bind(a, ct))

    @loopax.kernel
    def twice(a):
        x = a * 0 + 1
        for _ in range(2):
            x = divide.bind(a, x)
        return x

    np.testing.assert_allclose(jax.vmap(jax.grad(twice))(X), -2 / X**3, rtol=1e-4)
    if backend == "scalar":
        np.testing.assert_allclose(jax.vmap(jax.grad(jax.grad(twice)))(X), 6 / X**4, rtol=1e-4)


@pytest.mark.slow
def test_conjugate_gradients_in_reverse_mode():
    def f(a):
        return jax.scipy.sparse.linalg.cg(a * jnp.eye(3) + 1, jnp.arange(3.0))[0][2]

    np.testing.assert_allclose(jax.grad(loopax.kernel(f))(0.7), jax.grad(f)(0.7), rtol=1e-4)


class Spring:
    def __init__(self, stiffness, rest):
        self.stiffness, self.rest = jnp.asarray(stiffness) * 2, rest
        self.force = lambda x: -self.stiffness * x

    @property
    def period(self):
        return 1 / jnp.sqrt(self.stiffness)

    def energy(self, x):
        return self.stiffness * jnp.sum((x - self.rest) ** 2)

    def stiffen(self):
        self.stiffness = self.stiffness + 1


@dataclasses.dataclass
class Unit:
    direction: jax.Array

    def __init__(self, v):
        self.direction = jnp.asarray(v) / jnp.linalg.norm(v)


def test_constructors_compute():
    def f(x):
        rest = np.zeros(2, np.float32)
        spring = Spring(x[0], rest)
        rest[0] = 1  # the object holds this very array
        return spring.energy(x) + spring.period + spring.force(x[1]) + spring.rest[0] + Unit(x).direction[1]

    np.testing.assert_allclose(loopax.kernel(f)(X), f(X), rtol=1e-6)
    np.testing.assert_allclose(jax.grad(loopax.kernel(f))(X), jax.grad(f)(X), rtol=1e-5)


def test_a_method_that_changes_its_object_is_followed():
    @loopax.kernel
    def f(x):
        spring = Spring(x[0], x)
        spring.stiffen()
        return spring.stiffness

    assert f(X) == f.py_func(X)


def test_lanes_enter_a_loop_with_one_count(backend):
    table = np.arange(1, 41, dtype=np.float32)

    @jax.jit
    def stages(x):
        def stage(state):
            return state[0] + 1, jnp.sin(state[1]) + jnp.asarray(table)[state[0]]

        return jax.lax.while_loop(lambda state: state[0] < 5, stage, (jnp.where(x > 1, 0, 1), x))[1]

    k, x = loopax.kernel(stages), np.tile(X, 32)
    np.testing.assert_allclose(
        jax.jvp(jax.vmap(k), (x,), (x,)), jax.jvp(jax.vmap(stages), (x,), (x,)), rtol=1e-4
    )
    if backend == "simd":
        (launch,) = loopax.inspect(jax.vmap(k), x)
        assert not re.search(r"call .*masked\.gather", launch.llvm)
        assert "loop(4, " in launch.ir  # and that count bounds the loop
