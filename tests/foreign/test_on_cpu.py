"""`on_cpu` on the default device, and its placement by XLA's real GPU compiler."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import compute_on
from jax.extend.mlir import ir, refine_polymorphic_shapes
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.gpu_free import compile_for_gpu, needs_gpu_compiler

import loopax
from loopax import numba_call, on_cpu
from loopax._src.runtime.offload import REFINEMENT_KEEPS_SECTIONS

X = np.float32([1, 2, 3])
running_sum = on_cpu(jnp.cumsum)


def mixed(x):
    return running_sum(2 * x) + 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_running_sum_between_other_work(transform):
    assert transform(mixed)(X).tolist() == [3, 7, 13]
    assert transform(jax.grad(lambda x: mixed(x).sum()))(X).tolist() == [6, 4, 2]


def body(x, w):
    return jnp.cumsum(jnp.sin(x) * w) * jnp.max(x)


TRANSFORMS = {
    "vmap": lambda f: lambda x: jax.vmap(f, (1, None), 1)(jnp.outer(x, x), 2.0),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, w: (f(c, w), c), x, x),
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, lambda x, w: x, x, 2.0),
    "grad of scan": lambda f: jax.grad(lambda x: jax.lax.scan(lambda c, w: (f(c, w), None), x, x)[0].sum()),
    "hessian": lambda f: jax.hessian(lambda x: f(x, x[0]).sum()),
    "remat": lambda f: jax.grad(lambda x: jax.checkpoint(f)(x, 2.0).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x, x[0]), (x, x[1])),
    "jacfwd": lambda f: jax.jacfwd(lambda x: f(x, 2.0)),
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(lambda w: f(x, w * w).sum())(x[0])),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f, (None, 0))(x, x).sum()),
    "grad of cond": lambda f: jax.grad(lambda x: jax.lax.cond(x[0] > 0, f, lambda x, w: x, x, x[1]).sum()),
    "remat of two": lambda f: jax.grad(jax.checkpoint(lambda x: f(jnp.sin(f(x, x[0])), 2.0).sum())),
    "remat in scan": lambda f: jax.grad(
        lambda x: jax.lax.scan(jax.checkpoint(lambda c, w: (f(c, w), None)), x, x)[0].sum()
    ),
    "linearize": lambda f: lambda x: jax.linearize(lambda x: f(x, x[0]), x)[1](x),
    "transpose": lambda f: lambda x: jax.linear_transpose(jax.linearize(f, x, x[0])[1], x, x[0])(x),
    "keywords": lambda f: lambda x: f(w=x[1], x=x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_give_what_the_plain_function_gives(name):
    got, expected = (jax.jit(TRANSFORMS[name](f))(X) for f in (on_cpu(body), body))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), got, expected)


def awkward(x, n):
    grown = jax.lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, x))[1]
    return {"loop": grown, "einsum": jnp.einsum("i,j->i", x, x), "index": jnp.argmax(x), "fixed": jnp.sin(n)}


def test_results_that_a_transformation_does_not_reach_stay_plain():
    def then_a_callback(f, x):  # which raises if its argument has a tangent
        results = f(x, 2)
        return results["loop"] + jax.pure_callback(np.sin, results["fixed"], results["fixed"])

    def outcomes(f):
        out_axes = {"loop": 0, "einsum": 0, "index": 0, "fixed": None}
        return (
            jax.vmap(f, (0, None), out_axes)(np.outer(X, X), 2),
            jax.jvp(lambda x: then_a_callback(f, x), (X,), (X,)),
            jax.grad(lambda x: f(x, 2)["einsum"] @ x)(X),
        )

    jax.tree.map(np.testing.assert_allclose, outcomes(on_cpu(awkward)), outcomes(awkward))


def test_a_section_sees_the_name_of_a_mapped_axis():
    share = on_cpu(lambda x: x / jax.lax.psum(x, "i"))
    np.testing.assert_allclose(jax.vmap(share, axis_name="i")(X), X / 6, rtol=1e-6)
    position = on_cpu(lambda: jax.lax.axis_index("i"))
    assert jax.vmap(position, axis_name="i", axis_size=3)().tolist() == [0, 1, 2]


@pytest.mark.parametrize("transform", [jax.value_and_grad, jax.jacfwd])
def test_a_derivative_runs_the_function_once(transform):
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(x)

    with jax.default_device(jax.devices("cpu")[0]):
        jax.block_until_ready(jax.jit(transform(on_cpu(noisy)))(1.0))
    jax.effects_barrier()
    assert seen == [1.0]


def test_pytrees_closures_keys_and_nesting():
    def loss(w):
        def section(tree):
            noise = jax.random.normal(tree["key"], (3,))
            return {"y": running_sum(tree["x"] * w + X), "rest": (None, noise)}

        out = on_cpu(section)({"x": X, "key": jax.random.key(1)})
        return out["y"].sum(), out["rest"][1]

    for transform in (lambda f: f, jax.jit):
        gradient, noise = transform(jax.grad(loss, has_aux=True))(2.0)
        assert gradient == 10
        np.testing.assert_allclose(noise, jax.random.normal(jax.random.key(1), (3,)), rtol=1e-5)


@loopax.kernel
def prefix(x, n):
    y = x.copy()
    for i in range(1, n):
        y[i] += y[i - 1]
    return y


def test_a_kernel_inside():
    def f(x):
        return on_cpu(prefix)(2 * x, 3) + 1

    assert jax.jit(jax.vmap(f))(X[None]).tolist() == [[3, 7, 13]]
    assert jax.jit(jax.grad(lambda x: f(x).sum()))(X).tolist() == [6, 4, 2]


def test_a_custom_rule_inside_holds():
    assert jax.grad(on_cpu(jax.nn.relu))(0.0) == 0
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (7 * g,))
    assert jax.grad(on_cpu(clipped))(1.0) == 7


def test_eager_calls_compile_once_and_come_back_to_the_callers_device(caplog):
    x = jax.device_put(X, jax.devices()[-1])
    on_cpu(body)(x, x)
    jax.vjp(on_cpu(body), x, x)[1](x)
    with jax.log_compiles():
        jax.vjp(on_cpu(body), x, x)[1](x)
        assert on_cpu(body)(x, x).sharding == x.sharding
    assert "compil" not in caplog.text.lower()


def test_a_cpu_program_is_unchanged():
    def instructions(f):
        x = jax.device_put(X, jax.devices("cpu")[0])
        text = jax.jit(lambda x: f(2 * x, 3.0) + 1).lower(x).compile().as_text()
        return sorted(re.findall(r"= \S+ ([\w-]+)\(", text))

    assert instructions(on_cpu(body)) == instructions(body) != []


def test_many_eigenvalue_sections_without_waiting():
    if jax.default_backend() == "cpu":
        pytest.skip("needs a GPU; without one, this runs on the stand-in driver")
    eigenvalues = jax.jit(on_cpu(jnp.linalg.eigvalsh))
    matrix = jnp.diag(jnp.arange(1.0, 401))
    assert {float(x.sum()) for x in [eigenvalues(matrix) for _ in range(200)]} == {80_200}


def lower_for(platform, f):
    return jax.jit(f).trace(X).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "it calls Python"),
        (jax.jit(lambda x: jax.debug.print("{}", x)), "it calls Python"),
        (lambda x: jax.debug.print("{}", x, ordered=True), "ordered callback"),
        (lambda x: jax.ffi.ffi_call("unheard_of", x)(x), "no FFI handler"),
    ],
)
def test_what_xla_would_abort_on_raises(f, message):
    with pytest.raises(NotImplementedError, match=message):
        lower_for("cuda", on_cpu(f))


def test_other_platforms_and_other_objects_are_refused():
    with pytest.raises(NotImplementedError, match="NVIDIA"):
        lower_for("tpu", running_sum)
    with pytest.raises(TypeError, match="takes a function"):
        on_cpu(X)


def test_export_keeps_the_placement():
    exported = jax.export.export(jax.jit(mixed), platforms=["cuda"])(X)
    assert '_xla_compute_type = "host"' in exported.mlir_module()
    for_both = jax.export.export(jax.jit(mixed), platforms=["cpu", "cuda"])
    if REFINEMENT_KEEPS_SECTIONS:
        assert for_both(X).call(X).tolist() == [3, 7, 13]
    else:
        with pytest.raises(NotImplementedError, match="upgrade JAX"):
            for_both(X)
    with pytest.raises(NotImplementedError, match="loads the export"):
        jax.export.export(jax.jit(on_cpu(lambda x: jnp.linalg.inv(jnp.diag(x)))), platforms=["cuda"])(X)


@pytest.mark.skipif(not REFINEMENT_KEEPS_SECTIONS, reason="needs JAX 0.11.2")
def test_symbolic_sizes_are_resolved_in_an_exported_section():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), X.dtype)
    exported = jax.export.export(jax.jit(on_cpu(jnp.sin)), platforms=["cuda"])(rows)
    lowered = jax.jit(exported.call).trace(np.ones((5, 3), X.dtype)).lower(lowering_platforms=("cuda",))
    refined = refine_polymorphic_shapes(lowered.as_text().encode(), True, True, True)
    with mlir.make_ir_context():
        text = str(ir.Module.parse(refined))
    assert '_xla_compute_type = "host"' in text
    assert re.search(r"annotate_device_placement.* -> tensor<5x3xf32>", text)


def test_a_kernel_under_jaxs_own_compute_on_is_lowered_for_the_cpu():
    wrap = getattr(compute_on, "compute_on2", compute_on.compute_on)
    f = wrap(lambda x: prefix(x, 3), compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    assert "@loopax_cpu_v1" in lower_for("cuda", f).as_text()


def programs(mesh):
    import numba

    add_one = numba.njit(lambda x: x + 1)

    def host_only(x):
        return numba_call(add_one, x, x)

    rows = jax.ShapeDtypeStruct((4, 3), np.float32, sharding=NamedSharding(mesh, P("x")))
    shared = jax.jit(lambda x: jnp.linalg.eigvalsh(jnp.diag(x)))
    return {
        "value": (mixed, X),
        "derivative": (jax.value_and_grad(lambda x: on_cpu(body)(2 * x, 3.0).sum()), X),
        "scan": (TRANSFORMS["scan"](on_cpu(body)), X),
        "lapack": (on_cpu(shared), X),
        "kernel": (jax.vmap(lambda x: on_cpu(prefix)(x, 3)), rows),
        "both devices": (lambda x: on_cpu(prefix)(prefix(x, 3), 3), X),
        "numba": (host_only, X),
        "mapped numba": (jax.vmap(host_only), np.ones((4, 3), np.float32)),
        "sharded": (jax.vmap(mixed), rows),
        "shard_map": (jax.shard_map(host_only, mesh=mesh, in_specs=P("x"), out_specs=P("x")), rows),
    }


@needs_gpu_compiler
@pytest.mark.parametrize("gpus", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_xla_makes_each_section_a_host_computation(gpus):
    pytest.importorskip("numba")
    compiled = compile_for_gpu(programs, gpus)
    for name, program in compiled.items():
        assert program.thunks.count("kHostExecuteStart") == (2 if name == "derivative" else 1), name
    assert (len(compiled["kernel"].launches), len(compiled["both devices"].launches)) == (0, 1)
    assert "kWhile" not in compiled["mapped numba"].thunks
    assert not re.search("sine|cosine", compiled["derivative"].thunks)
    assert "all-gather" not in compiled["shard_map"].hlo
