"""Serial work in a GPU program moves to the host by itself. Each `check_*` runs on the stand-in driver."""

import re

import jax
import numpy as np
import pytest
from jax import P
from support import gpu_free, stand_in
from support.on_gpu import normal, on_the_cpu, summary
from support.oracles import same

import loopax
from loopax._src.base import settings
from loopax._src.runtime import offload

f32 = np.float32
N = 50_000
with_a_host = pytest.mark.usefixtures("with_host")


@pytest.fixture
def with_host(cuda_plan):
    with settings.override(host=True):
        yield


def devices(f, *args):
    return ["host" if "host" in x else "GPU" for x in re.findall(r"stage: [^,]*", summary(f, *args))]


def decay(x, last):
    y = x.copy()
    for i in range(1, last):
        y[i] += f32(0.5) * y[i - 1]
    return y


def bumpy(x):
    return np.sin(x) * np.cos(3 * x) + np.exp(-x * x)


def between(x, scale, last):
    """Costly maps around two serial loops, and between those a short sum whose order is fixed."""
    y = decay(bumpy(scale * x), last)
    y[0] = (y[:1030] * y[1:1031]).sum() + y[: last % 50].sum()
    return bumpy(decay(y, last))


@with_a_host
def test_a_serial_launch_runs_on_the_host_and_raises_as_the_cpu_does():
    k, x = loopax.kernel(lambda x, last: decay(x, last)[-1]), normal(N)
    assert devices(k, x, N) == ["host"] and "wait: once" not in summary(k, x, N)
    np.testing.assert_allclose(k(x, N), decay(x, N)[-1], rtol=1e-6)
    with pytest.raises(Exception, match=f"index {N} is out of bounds"):
        jax.jit(k)(x, N + 1).block_until_ready()
    assert "host" not in devices(jax.vmap(k, (0, None)), jax.ShapeDtypeStruct((4096, N), f32), N)
    assert devices(loopax.kernel(lambda x: decay(x, 100)), normal(100)) == ["GPU"]


@with_a_host
def test_neighbouring_stages_join_and_have_the_cpus_bits():
    k, x = jax.vmap(loopax.kernel(between, on_error="nan"), (None, 0, 0)), normal(N)
    args = x, f32([1, 2, 3]), np.int32([N, N + 1, N - 20])
    assert devices(k, *args) == ["GPU", "host", "GPU"]
    found = k(*args)
    np.testing.assert_array_equal(found, on_the_cpu(k, *args))
    np.testing.assert_allclose(found[2], between(x, f32(3), N - 20), atol=2e-3)
    assert np.isnan(found[1]).all()


def test_a_loop_does_not_cross_the_bus_in_each_step():
    def relax(x):
        for _ in range(50):
            x = decay(x, len(x)) * f32(0.4)
        return x

    assert "a loop" not in summary(loopax.kernel(relax), normal(N))
    assert devices(loopax.kernel(relax), normal(N)).count("host") == 1


@with_a_host
def test_a_gradient_sums_over_items_and_runs_in_a_scan():
    def loss(x, scale):
        return (decay(bumpy(scale * x), len(x)) ** 2).sum()

    k, x = loopax.kernel(loss), normal(N)
    slope = jax.grad(lambda x, scales: jax.vmap(k, (None, 0))(x, scales).sum())
    assert {"GPU", "host"} == set(devices(slope, x, f32([1, 2])))

    def descend(x):
        return jax.lax.scan(lambda x, scales: (x - slope(x, scales) / 100, None), x, f32([[1, 2], [2, 3]]))[0]

    same(descend(x), on_the_cpu(descend, x), 1e-4, 1e-4)


def depth(n):
    return 0 if n == 0 else 1 + depth(n - 1)


def collatz(n):
    seen = []
    for k in range(n):
        if k % 3:
            seen.append(k)
    return len(seen) + seen[-1]


@with_a_host
def test_a_few_items_have_the_hosts_stack_and_heap():
    assert loopax.kernel(depth)(np.int32(5000)) == 5000
    assert loopax.kernel(collatz)(np.int32(3_000_000)) == 2_000_000 + 2_999_999
    assert devices(jax.vmap(loopax.kernel(depth)), np.zeros(10_000, np.int32)) == ["GPU"]


def test_where_no_section_can_be_made_the_kernel_stays_on_the_gpu(monkeypatch):
    def text(*platforms):
        f = jax.jit(lambda x: loopax.kernel(decay)(x, len(x)))
        return jax.export.export(f, platforms=platforms, disabled_checks=loopax.export_checks())(normal(N))

    pytest.importorskip("flatbuffers")
    monkeypatch.setattr(offload, "REFINEMENT_KEEPS_SECTIONS", False)
    assert "_xla_compute_type" in text("cuda").mlir_module()
    both = text("cpu", "cuda")
    assert "_xla_compute_type" not in both.mlir_module()
    np.testing.assert_allclose(both.call(normal(N)), decay(normal(N), N), atol=1e-5)


def programs(mesh):
    whole, staged = (jax.vmap(loopax.kernel(f), (0, None)) for f in (last_of_decay, around))
    x = jax.ShapeDtypeStruct((2, N), f32, sharding=jax.NamedSharding(mesh, P("x")))
    found = {}
    for name, f in {"whole": whole, "staged": staged}.items():
        exported = jax.export.export(jax.jit(f), platforms=["cuda"], disabled_checks=loopax.export_checks())

        def stepped(x, last, f=f):
            return jax.lax.scan(lambda x, _: (x * f(x, last).sum(), None), x, length=3)[0]

        found |= {
            f"{name}_sharded": (f, x, N),
            f"{name}_manual": (jax.shard_map(f, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x")), x, N),
            f"{name}_gradient": (jax.grad(lambda x, last, f=f: f(x, last).sum()), x, N),
            f"{name}_scan": (stepped, x, N),
            f"{name}_exported": (exported(normal(2, N), N).call, normal(2, N), N),
        }
    return found


def last_of_decay(x, last):
    return decay(x, last)[-1]


def around(x, last):
    return bumpy(decay(bumpy(x), last))


@pytest.mark.slow
@gpu_free.needs_gpu_compiler
def test_xla_keeps_the_sections_on_the_host_for_two_gpus():
    for name, compiled in gpu_free.compile_for_gpu(programs, gpus=2).items():
        assert "HostExecute" in compiled.thunks, name
        assert "all-gather" not in compiled.hlo or "manual" not in name, name
        sections = [text for text in compiled.hlo.split("\n\n") if "loopax_cpu_v1" in text]
        assert not re.search(r"all-(gather|reduce)|partition-id", "".join(sections)), name
        assert bool(compiled.launches) == ("staged" in name) or "gradient" in name, name


# On XLA's real GPU runtime, with CUDA graphs on


@loopax.kernel
def damped(s, n):
    y = s
    for _ in range(n):
        y = y / 2 + s
    return y


def test_the_reverse_of_a_long_loop_runs_on_the_host():
    assert devices(jax.grad(damped), f32(1), np.array(N)) == ["host"]


def check_a_whole_launch():
    f, x = jax.jit(loopax.kernel(last_of_decay)), normal(N)
    for _ in range(2):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="IndexError"):
            f(x, N + 1).block_until_ready()
        np.testing.assert_allclose(found := f(x, N), last_of_decay(x, N), rtol=1e-6)
    assert found.device.platform == "gpu"
    assert float(jax.vjp(lambda s: damped(s, np.int32(N)), f32(1))[1](f32(1))[0]) == 2


def check_a_recursion_past_the_gpus_capacity():
    assert int(loopax.kernel(depth)(np.int32(5000))) == 5000


def check_a_stage_between_graphs():
    def chain(x):
        y = np.empty_like(x)
        for _ in (0, 1, 2, 3, 4, 5):
            y[:] = bumpy(x[::-1])
            x = y.copy()
        return decay(x, N)

    stand_in.translate_all()
    f, before = jax.jit(loopax.kernel(chain)), stand_in.graph_launches()
    assert devices(f, normal(N))[-2:] == ["GPU", "host"]
    for seed in range(3):
        np.testing.assert_allclose(f(x := normal(N, seed=seed)), chain(x), atol=1e-2)
    assert stand_in.graph_launches() >= before + 2


@pytest.fixture(scope="module")
def outcomes():
    return stand_in.run_checks(__file__)


@stand_in.needs_stand_in
@pytest.mark.parametrize("name", [name for name in globals() if name.startswith("check_")])
def test_on_the_stand_in(outcomes, name):
    assert outcomes[name] is None, outcomes[name]
