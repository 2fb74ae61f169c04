"""Kernels on four CPU devices. The oracle is the same sum or product in plain JAX or NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal
from support import backends, devices
from support.cuda_kernels import DATA

import loopax
from loopax._src.base import settings

X = np.arange(1, 33, dtype=np.float32).reshape(8, 4) / 8
W = np.float32([0.5, -1, 2, 3])
KINDS = (AxisType.Auto, AxisType.Explicit)


@loopax.kernel
def row_sum(x):
    total = 0.0
    for value in x:
        total += value
    return total


@loopax.kernel
def energy(x, w):
    total = 0.0
    for k in range(len(x)):
        assert x[k] >= 0, f"x is {x[k]}"
        total += (x[k] * w[k]) ** 2
    return total


@loopax.kernel
def times(x, w):
    return x * w


def plain_energy(x, w):
    return jnp.sum((x * w) ** 2)


def rows(f):
    return jax.vmap(f, (0, None))


def gradient(f):
    return jax.grad(lambda x, w: rows(f)(x, w).sum(), (0, 1))


def mesh_of(kind, **sizes):
    count = int(np.prod([*sizes.values()]))
    return jax.make_mesh((*sizes.values(),), (*sizes,), (kind,) * len(sizes), devices=jax.devices()[:count])


def each_mesh(**sizes):
    return [mesh_of(kind, **sizes) for kind in KINDS]


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def run(f, *args):
    """The result, and the kinds of collective in the program."""
    compiled = jax.jit(f).lower(*args).compile()
    kinds = re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)\(", compiled.as_text())
    return compiled(*args), set(kinds)


def assert_close(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), found, expected)


def assert_sharded(x, mesh, *spec):
    assert x.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), x.ndim), x.sharding


def spoilt():
    x = X.copy()
    x[5, 2] = -3
    return x


def assert_raises(f, *args, match="AssertionError: x is -3"):
    with pytest.raises(Exception, match=match):
        jax.block_until_ready(f(*args))


def check_row_sums_stay_sharded():
    for mesh in each_mesh(x=4):
        ones = put(mesh, np.ones((8, 4), np.float32), "x")
        sums, collectives = run(jax.vmap(row_sum), ones)
        assert_array_equal(sums, [4] * 8)
        assert_sharded(sums, mesh, "x")
        assert not collectives
        assert_sharded(jax.vmap(row_sum)(ones), mesh, "x")


def check_gradients_stay_sharded_and_shared_ones_are_summed():
    for mesh in each_mesh(x=4):
        with jax.set_mesh(mesh):
            (dx, dw), collectives = run(gradient(energy), put(mesh, X, "x"), W)
        assert_close((dx, dw), gradient(plain_energy)(X, W))
        assert_sharded(dx, mesh, "x")
        assert_sharded(dw, mesh)
        assert collectives == {"all-reduce"}


def check_second_derivatives_in_a_scan():
    def curvature(f):
        def loss(w, x):
            return jax.lax.scan(lambda w, _: (w / 2, rows(f)(x, w).sum()), w, length=2)[1].sum()

        return jax.hessian(loss)

    mesh = mesh_of(AxisType.Auto, x=4)
    found, collectives = run(curvature(energy), W, put(mesh, X, "x"))
    assert_close(found, curvature(plain_energy)(W, X))
    assert collectives == {"all-reduce"}


def check_two_mapped_axes_on_a_mesh_of_two_axes():
    def pairs(f):
        table = jax.vmap(jax.vmap(f, (0, None)), (None, 1), out_axes=1)
        return lambda x, ws: (table(x, ws), jax.grad(lambda *args: table(*args).sum(), (0, 1))(x, ws))

    ws = np.stack([W, W + 1, W * 2, -W], axis=1)
    for kind in KINDS:
        shuffled = np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2)
        mesh = Mesh(shuffled, ("a", "b"), axis_types=(kind,) * 2)
        with jax.set_mesh(mesh):
            found, collectives = run(pairs(energy), put(mesh, X, "b"), put(mesh, ws, None, "a"))
        assert_close(found, pairs(plain_energy)(X, ws))
        assert_sharded(found[0], mesh, "b", "a")
        assert collectives == {"all-reduce"}


def check_replicas_are_not_summed_twice():
    mesh = mesh_of(AxisType.Auto, a=2, b=2)
    for axes in ("a", "b", ("b", "a")):
        found, collectives = run(gradient(energy), put(mesh, X, axes), W)
        assert_close(found, gradient(plain_energy)(X, W))
        assert collectives == {"all-reduce"}


def check_an_item_that_is_sharded_is_gathered():
    for mesh in each_mesh(a=2, b=2):
        with jax.set_mesh(mesh):
            dx, dw = jax.jit(gradient(energy))(put(mesh, X, "a", "b"), put(mesh, W, "b"))
        assert_close((dx, dw), gradient(plain_energy)(X, W))
    assert_sharded(dx, mesh, "a", "b")


def check_padding_of_uneven_shards_is_never_an_item():
    @loopax.kernel
    def positive(x, w):
        assert x[0] > 0
        return w[0] + x[0]

    def uneven(x, w):
        return gradient(positive)(jax.lax.with_sharding_constraint(x[:6], P("x")), w)[1]

    mesh = mesh_of(AxisType.Auto, x=4)
    with jax.set_mesh(mesh):
        assert_array_equal(jax.jit(uneven)(put(mesh, X, "x"), W), [6, 0, 0, 0])
        assert jax.jit(rows(energy))(put(mesh, X[:0], "x"), W).shape == (0,)


def check_a_grid_is_whole_under_jit_and_local_in_shard_map():
    @loopax.kernel
    def weigh(i, x):
        return i * x[i]

    x = np.arange(8, dtype=np.float32)
    for mesh in each_mesh(x=4):
        with jax.set_mesh(mesh):
            sharded = put(mesh, x, "x")
            assert_array_equal(jax.jit(loopax.grid(weigh, 8))(sharded), x * x)
            assert_array_equal(jax.jit(jax.grad(loopax.grid(weigh, 8, sum=True)))(sharded), x)
            local = jax.shard_map(loopax.grid(weigh, 2), in_specs=P("x"), out_specs=P("x"))
            assert_array_equal(jax.jit(local)(sharded), x * (x % 2))
            sums, collectives = run(jax.vmap(loopax.grid(weigh, 4, sum=True)), put(mesh, X, "x"))
        assert_close(sums, X @ np.arange(4))
        assert not collectives


def check_sharded_keys_give_the_same_numbers():
    @loopax.kernel
    def draw(key):
        return jax.random.uniform(jax.random.fold_in(key, 3))

    keys = jax.random.split(jax.random.key(0), 8)
    expected = jax.vmap(draw.py_func)(keys)
    for mesh in each_mesh(x=4):
        with jax.set_mesh(mesh):
            found, collectives = run(jax.vmap(draw), put(mesh, keys, "x"))
            local = jax.shard_map(jax.vmap(draw), in_specs=P("x"), out_specs=P("x"))
            assert_array_equal(jax.jit(local)(put(mesh, keys, "x")), expected)
        assert_array_equal(found, expected)
        assert not collectives


def check_a_failure_on_one_shard_raises_and_the_next_call_works():
    for mesh in each_mesh(x=4):
        with jax.set_mesh(mesh):
            step = jax.jit(lambda x, w: (gradient(energy)(x, w), x.sum()))
            for _ in range(20):
                assert_raises(step, put(mesh, spoilt(), "x"), W)
            assert_raises(jax.jit(lambda x, y: (energy(x, W), y.sum())), spoilt()[5], put(mesh, X, "x"))
            assert_close(step(put(mesh, X, "x"), W)[0], gradient(plain_energy)(X, W))


def check_a_failure_in_shard_map_does_not_hang_a_later_sum():
    mesh = mesh_of(AxisType.Explicit, a=2, b=2)
    for check_vma in (True, False):
        total = jax.shard_map(
            lambda x, w: jax.lax.psum(rows(energy)(x, w).sum(), ("a", "b")),
            in_specs=(P(("a", "b")), P()),
            out_specs=P(),
            check_vma=check_vma,
        )
        with jax.set_mesh(mesh):
            f = jax.jit(jax.value_and_grad(total, 1))
            assert_raises(f, put(mesh, spoilt(), ("a", "b")), W)
            assert_close(f(put(mesh, X, ("a", "b")), W)[0], plain_energy(X, W))


def check_devices_may_take_different_branches_in_shard_map():
    def first_only(x):
        is_first = jax.lax.axis_index("x") == 0
        return jax.lax.cond(is_first, lambda: rows(energy)(x, W), lambda: x[:, 0] * 0)

    mesh = mesh_of(AxisType.Auto, x=4)
    found = jax.jit(jax.shard_map(first_only, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(spoilt())
    assert_close(found, np.where(np.arange(8) < 2, rows(plain_energy)(X, W), 0))


def check_nan_reaches_sums_across_devices():
    lenient = loopax.kernel(energy.py_func, on_error="nan")
    mesh, failed = mesh_of(AxisType.Auto, x=4), np.arange(8) == 5
    for name in ("simd", "ptx"):  # the second runs the CUDA plan
        with backends.use(name):
            both = jax.jit(lambda x, w: (rows(lenient)(x, w), gradient(lenient)(x, w)))
            values, (dx, dw) = both(put(mesh, spoilt(), "x"), W)
            assert_close(both(put(mesh, X, "x"), W)[1], gradient(plain_energy)(X, W))
        assert_close(values, np.where(failed, np.nan, rows(plain_energy)(X, W)))
        assert_array_equal(np.isnan(dx).any(axis=1), failed)
        assert all(np.isnan(shard.data).all() for shard in dw.addressable_shards)


def check_every_gpu_would_learn_of_a_failure():
    class Marking(backends.GpuStandIn):
        """Runs the CUDA plan, and gives -1 on each device that would raise."""

        @staticmethod
        def require(ok, message, results):
            return [jnp.where(ok, result, -1) for result in results]

    mesh = mesh_of(AxisType.Auto, x=4)
    local = jax.shard_map(rows(energy), mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    with settings.override(gpu_stand_in=Marking):
        for f in map(jax.jit, (rows(energy), local)):
            assert_close(f(put(mesh, X, "x"), W), rows(plain_energy)(X, W))
            assert_array_equal(f(put(mesh, spoilt(), "x"), W), [-1] * 8)


def through_ptx(x, w):
    return loopax.kernel_call(DATA / "saxpy.ptx", "saxpy", x, x.size, w, x, jnp.zeros(x.shape))


def check_a_mapped_foreign_call_gathers_its_items():
    for mesh in each_mesh(x=4):
        with jax.set_mesh(mesh):
            assert_array_equal(jax.jit(rows(through_ptx))(put(mesh, X, "x"), 2.0), 2 * X)


def check_foreign_calls_refuse_partial_sums():
    def local(x):
        return through_ptx(jax.lax.pcast(x.sum(axis=0), "x", to="unreduced"), 2.0)

    mesh = mesh_of(AxisType.Explicit, x=4)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="'saxpy' cannot take the partial sums"):
        jax.jit(jax.shard_map(local, in_specs=P("x"), out_specs=P()))(put(mesh, X, "x"))


def check_foreign_calls_vary_as_their_operands_do():
    mesh = mesh_of(AxisType.Auto, x=4)

    def thrice(x, w):
        assert not jax.typeof(through_ptx(w[None], w)).manual_axis_type.varying
        return jax.lax.scan(lambda x, _: (through_ptx(x, w), None), x, length=3)[0]

    f = jax.shard_map(thrice, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    assert_array_equal(jax.jit(f)(W, jnp.float32(2)), 8 * W)


def check_float64_is_lowered_as_it_was_traced():
    mesh = mesh_of(AxisType.Auto, x=4)
    with jax.enable_x64():
        x, w = X.astype(float) + 1e-12, W.astype(float)
        lowered = jax.jit(gradient(energy)).lower(sharded := put(mesh, x, "x"), w)
    compiled = lowered.compile()
    with jax.enable_x64():
        assert_allclose(compiled(sharded, w)[1], 2 * w * (x**2).sum(axis=0), rtol=1e-14)


def check_shard_map_sums_the_gradient_of_a_replicated_input():
    def local(x, w):
        return jax.lax.psum(rows(times)(x, w).sum(), "x")

    for mesh in each_mesh(x=2):
        total = jax.shard_map(local, in_specs=(P("x"), P()), out_specs=P())
        with jax.set_mesh(mesh):
            x = put(mesh, np.float32([1, 2, 3, 4]), "x")
            value, (dx, dw) = jax.jit(jax.value_and_grad(total, (0, 1)))(x, 2.0)
            assert (value, dw, dx.tolist(), total(x, 2.0)) == (20, 10, [2] * 4, 20)


def check_scan_inside_shard_map():
    def thrice(x):
        return jax.lax.scan(lambda x, _: (rows(times)(x, 2.0), None), x, length=3)[0]

    mesh = mesh_of(AxisType.Auto, x=2)
    f, x = jax.shard_map(thrice, mesh=mesh, in_specs=P("x"), out_specs=P("x")), np.float32([1, 2, 3, 4])
    assert_array_equal(jax.jit(f)(x), [8, 16, 24, 32])
    assert_array_equal(jax.jit(jax.grad(lambda x: f(x).sum()))(x), [8] * 4)


def check_varying_axes_are_those_of_the_operands():
    seen = []

    def local(x, y, w):
        seen.extend(jax.typeof(z).manual_axis_type.varying for z in (times(w, w), times(x, w), times(x, y)))
        return times(x, w)

    mesh = mesh_of(AxisType.Auto, a=2, b=2)
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(P("a"), P("b"), P()), out_specs=P()))(W, W, 2.0)
    assert seen == [set(), {"a"}, {"a", "b"}]


def check_shard_map_over_some_axes():
    for mesh in each_mesh(a=2, b=2):
        f = jax.shard_map(rows(energy), in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
        with jax.set_mesh(mesh):
            found = jax.jit(jax.grad(lambda x, w, f=f: f(x, w).sum(), (0, 1)))(put(mesh, X, ("a", "b")), W)
        assert_close(found, gradient(plain_energy)(X, W))


def check_partial_sums_are_refused_and_reduced_inputs_work():
    mesh = mesh_of(AxisType.Explicit, x=4)
    with jax.set_mesh(mesh):
        x = put(mesh, X, "x")
        partial = jax.jit(lambda x: jnp.einsum("ij,ij->j", x, x, out_sharding=P(None, unreduced={"x"})))(x)
        with pytest.raises(ValueError, match="partial sums"):
            row_sum(partial)
        dw = jax.jit(gradient(energy))(x, jax.device_put(W, P(None, reduced={"x"})))[1]
        dw = jax.sharding.reshard(dw, P())
    assert_close(dw, gradient(plain_energy)(X, W)[1])


def check_the_older_partitioner_is_right():
    mesh = mesh_of(AxisType.Auto, x=4)
    if "jax_use_shardy_partitioner" in jax.config.values:
        jax.config.update("jax_use_shardy_partitioner", False)
        try:
            assert_close(jax.jit(gradient(energy))(put(mesh, X, "x"), W), gradient(plain_energy)(X, W))
        finally:
            jax.config.update("jax_use_shardy_partitioner", True)


def check_exports_for_several_devices():
    def summed(x, w):
        return jax.lax.psum(rows(energy)(x, w).sum(), "x")

    def exported(f, platforms):
        export = jax.export.export(jax.jit(f), platforms=platforms, disabled_checks=loopax.export_checks())
        return export(x, w).call

    for mesh in each_mesh(x=4):
        local = jax.shard_map(summed, mesh=mesh, in_specs=(P("x"), P()), out_specs=P())
        with jax.set_mesh(mesh):
            x, w = put(mesh, X, "x"), put(mesh, W)
            assert_close(exported(gradient(energy), ["cpu", "cuda"])(x, w), gradient(plain_energy)(X, W))
            total, collectives = run(exported(local, ["cpu", "cuda"]), x, w)
            assert_raises(exported(local, ["cpu"]), put(mesh, spoilt(), "x"), w)
        assert_close(total, plain_energy(X, W))
        assert collectives == {"all-reduce"}


def check_results_follow_committed_inputs_and_the_default_device():
    second, third = jax.devices()[1:3]
    result = energy(jax.device_put(X[0], second), W)
    assert result.devices() == {second} and result.committed
    with jax.default_device(third):
        result = energy(X[0], W)
    assert result.devices() == {third} and not result.committed
    with pytest.raises(ValueError, match="incompatible devices"):
        energy(jax.device_put(X[0], second), jax.device_put(W, third))


def check_memory_kinds_follow_those_of_built_in_operations():
    host = jax.sharding.SingleDeviceSharding(jax.devices()[1], memory_kind="pinned_host")
    x = jax.device_put(W, host)
    for wrap in (jax.jit, lambda f: jax.jit(f, out_shardings=host)):
        found, expected = wrap(lambda x: times(x, x))(x), wrap(lambda x: x * x)(x)
        assert found.sharding == expected.sharding
        assert jax.typeof(found) == jax.typeof(expected)
        assert_array_equal(found, W * W)


def check_donated_buffers_are_read_before_they_are_reused():
    @loopax.kernel
    def reverse(x):
        assert x[0] > 0
        y = np.zeros_like(x)
        for k in range(len(x)):
            y[k] = x[-1 - k]
        return y

    f = jax.jit(jax.vmap(reverse), donate_argnums=0)
    for x in (jnp.array(X), put(mesh_of(AxisType.Auto, x=4), X.copy(), "x")):
        assert_array_equal(f(x), X[:, ::-1])


@pytest.fixture(scope="module")
def outcomes():
    return devices.run_checks(__file__)


@pytest.mark.parametrize("name", devices.names_of_checks(globals()))
def test_on_four_devices(outcomes, name):
    assert outcomes[name] is None, outcomes[name]
