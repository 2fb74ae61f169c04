"""GPU programs on XLA's real GPU runtime, over a stand-in driver. Each `check_*` runs in that process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import payloads
from support.stand_in import emulate, graph_launches, needs_stand_in, run_checks

import loopax
from loopax import numba_call, on_cpu
from loopax._src.runtime import cpu, gpu
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.offload import REFINEMENT_KEEPS_SECTIONS

numba = pytest.importorskip("numba")

RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
X = np.float32([1, 2, 3])

AFFINE = """
.version 6.3
.target sm_75
.address_size 64
.visible .entry affine(.param .u64 x, .param .u64 a, .param .u64 out, .param .u64 ok) { ret; }
"""
launches = []


def _affine(launch):
    x, (a, b) = launch.array(0, "f4", 3), launch.array(1, "f4", 2)
    launch.array(2, "f4", 3)[:] = a * x + b
    launch.array(3, "?", 1)[:] = a != 0
    launches.append(launch[:4])


emulate("affine", _affine)
emulate(gpu.FENCE, lambda launch: None)


def affine(x, a_and_b):
    results = [x, jax.ShapeDtypeStruct((), bool)]
    sizes = {"grid": (2, 3, 4), "block": (32, 2, 1), "shared_bytes": 512}
    out, ok = gpu.launch(AFFINE, "affine", results, x, a_and_b, **sizes)
    return gpu.require(ok, "the slope is 0", [out])[0]


@numba.njit
def reciprocal(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = 6 // int(x[i])
    return out


@loopax.kernel
def prefix(x, n):
    y = x.copy()
    for i in range(1, n):
        y[i] += y[i - 1]
    return y


def check_a_launch_gets_its_arguments():
    y = jax.jit(lambda x: affine(x, np.float32([2, 5])))(X)
    assert y.tolist() == [7, 9, 11]
    assert y.device.platform == "gpu"
    assert launches[-1] == (AFFINE, (2, 3, 4), (32, 2, 1), 512)


def check_launches_are_replayed_in_a_graph_on_new_arrays():
    @jax.jit
    def chain(x, a_and_b):
        for _ in range(8):
            sizes = {"grid": (1, 1, 1), "block": (32, 1, 1)}
            x, ok = gpu.launch(AFFINE, "affine", [x, jax.ShapeDtypeStruct((), bool)], x, a_and_b, **sizes)
        return gpu.require(ok, "the slope is 0", [x])[0]

    before = graph_launches()
    results = [chain(X, np.float32([1, b])) for b in range(4)]
    assert [y.tolist() for y in results] == [(X + 8 * b).tolist() for b in range(4)]
    with pytest.raises(RUNTIME_ERRORS, match="the slope is 0"):
        chain(X, np.float32([0, 1])).block_until_ready()
    assert graph_launches() >= before + 4


def check_a_failed_launch_raises():
    with pytest.raises(RUNTIME_ERRORS, match="the slope is 0"):
        jax.jit(lambda x: affine(x, np.float32([0, 5])))(X).block_until_ready()
    check_a_launch_gets_its_arguments()


def check_a_section_between_launches():
    f = jax.jit(lambda x, plus_one: affine(on_cpu(jnp.cumsum)(affine(x, np.float32([2, 0]))), plus_one))
    plus_one = np.float32([1, 1])
    assert f.lower(X, plus_one).compile()(X, plus_one).tolist() == [3, 7, 13]


def check_eager_sections_and_their_derivatives():
    y, pull_back = jax.vjp(on_cpu(lambda x: jnp.cumsum(x * x)), X)
    assert y.tolist() == [1, 5, 14]
    assert y.sharding == jax.device_put(X).sharding
    assert pull_back(np.ones(3, np.float32))[0].tolist() == [6, 8, 6]


def check_sections_that_do_little():
    assert on_cpu(lambda x: x)(X).tolist() == [1, 2, 3]
    assert on_cpu(lambda: jnp.arange(2))().tolist() == [0, 1]
    assert [y.tolist() for y in on_cpu(lambda x: (x + 1, x.sum()))(X[:0])] == [[], 0]


def check_sections_in_control_flow():
    twice = on_cpu(lambda x: on_cpu(jnp.add)(x, x))
    emulate("loop_add_fusion", lambda launch: None)  # the counter of a loop whose length XLA knows
    emulate("wrapped_add", lambda launch: None)
    assert jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: twice(x), x))(X).tolist() == [8, 16, 24]
    choose = jax.jit(lambda k, x: jax.lax.switch(k, [twice, on_cpu(jnp.cumsum)], x))
    emulate("loop_clamp_fusion", lambda launch: launch.array(1, "i4", 1).put(0, launch.array(0, "i4", 1)))
    assert [choose(k, X).tolist() for k in (0, 1)] == [[2, 4, 6], [1, 3, 6]]


def check_numba_values_and_errors():
    f = jax.jit(lambda x: numba_call(reciprocal, x, x))
    for _ in range(2):
        with pytest.raises(RUNTIME_ERRORS, match="ZeroDivisionError"):
            f(X - 1).block_until_ready()
        assert f(X).tolist() == [6, 3, 2]
    assert jax.vmap(f)(np.stack([X, 2 * X])).tolist() == [[6, 3, 2], [3, 1, 1]]
    assert on_cpu(lambda x: f(x) + 1)(X).tolist() == [7, 4, 3]


def check_kernel_values_errors_and_derivatives():
    f = jax.jit(on_cpu(prefix))
    for _ in range(2):
        with pytest.raises(RUNTIME_ERRORS, match="IndexError"):
            f(X, 4).block_until_ready()
        assert f(X, 3).tolist() == [1, 3, 6]
    rows = np.arange(30_000, dtype=np.float32).reshape(-1, 3)
    np.testing.assert_array_equal(jax.vmap(f, (0, None))(rows, 3), rows.cumsum(axis=1))
    assert jax.vjp(lambda x: f(x, 3), X)[1](np.ones(3, np.float32))[0].tolist() == [3, 2, 1]


def check_a_call_runs_no_python():
    code = payloads.total(cost=1001)
    f = jax.jit(on_cpu(lambda x: cpu.launch(code, [x], x)[0])).lower(np.ones(100_000, np.float32)).compile()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HANDLER, "preload", None)
        assert np.asarray(f(np.ones(100_000, np.float32)))[0] == 100_000


def check_an_exported_section_loads_its_code_when_it_runs():
    f = jax.jit(on_cpu(lambda x: cpu.launch(payloads.double(cost=77), [x], x)[0]))
    checks = loopax.export_checks()
    platforms, x = ["cuda"], X
    if REFINEMENT_KEEPS_SECTIONS:
        platforms, x = ["cpu", "cuda"], jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype)
    exported = jax.export.export(f, platforms=platforms, disabled_checks=checks)(x)
    for _ in range(2):
        assert exported.call(X).tolist() == [2, 4, 6]


def alone_many_eigenvalue_sections():
    total = jax.jit(on_cpu(lambda m: jnp.linalg.eigvalsh(m).sum()))
    matrix = jax.device_put(np.diag(np.arange(1, 401, dtype=np.float32)))
    assert {float(x) for x in [total(matrix) for _ in range(200)]} == {80_200}


@pytest.fixture(scope="module")
def outcomes():
    return run_checks(__file__)


@needs_stand_in
@pytest.mark.parametrize("name", [name for name in globals() if name.startswith("check_")])
def test_on_the_stand_in(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@needs_stand_in
def test_sections_do_not_hang_on_one_core():
    assert list(run_checks(__file__, "alone_", one_core=True).values()) == [None]
