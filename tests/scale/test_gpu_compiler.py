"""Sharded programs, through XLA's GPU compiler for two GPUs."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from support import gpu_free

import loopax

pytest.importorskip("flatbuffers")
pytestmark = gpu_free.needs_gpu_compiler


def lookup(index, table):
    return table[index] ** 2


def gradient(k):
    return jax.value_and_grad(lambda table, index: jax.vmap(k, (0, None))(index, table).sum())


def programs(mesh):
    strict, lenient = loopax.kernel(lookup), loopax.kernel(lookup, on_error="nan")
    explicit = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Explicit,))

    def arguments(mesh):
        table = jax.ShapeDtypeStruct((40,), np.float32, sharding=NamedSharding(mesh, P()))
        return table, jax.ShapeDtypeStruct((1024,), np.int32, sharding=NamedSharding(mesh, P("x")))

    def local(table, index):
        return jax.lax.psum(jax.vmap(strict, (0, None))(index, table).sum(), "x")

    manual = jax.value_and_grad(jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P()))
    exported = jax.export.export(
        jax.jit(gradient(strict)), platforms=["cuda"], disabled_checks=loopax.export_checks()
    )(np.zeros(40, np.float32), np.zeros(1024, np.int32))
    stored = jax.export.deserialize(
        bytearray((Path(__file__).parent / "data/squares_v1.jaxexport").read_bytes())
    )
    return {
        "auto": (gradient(strict), *arguments(mesh)),
        "explicit": (gradient(strict), *arguments(explicit)),
        "nan": (gradient(lenient), *arguments(mesh)),
        "shard_map": (manual, *arguments(mesh)),
        "exported": (exported.call, *arguments(mesh)),
        "artifact": (jax.grad(lambda x: stored.call(x).sum()), np.ones((64, 3), np.float32)),
        "on_cpu": (loopax.on_cpu(gradient(strict)), *arguments(mesh)),
    }


@pytest.fixture(scope="module")
def compiled():
    return gpu_free.compile_for_gpu(programs, gpus=2)


@pytest.mark.parametrize("name", ["auto", "explicit", "nan", "shard_map"])
def test_each_gpu_launches_on_its_half(compiled, name):
    hlo = compiled[name].hlo
    assert len(compiled[name].launches) == 2
    assert "s32[512]" in hlo and "s32[1024]" not in hlo.partition("\n")[2]
    assert "all-reduce" in hlo and "all-gather" not in hlo
    assert hlo.count('custom_call_target="__xla_gpu_assert"') == (0 if name == "nan" else 2)


def test_an_export_gathers(compiled):
    assert len(compiled["exported"].launches) == 1  # exported for one device, where the launches merge
    assert "all-gather" in compiled["exported"].hlo


def test_the_committed_artifact_compiles_without_its_cpu_code(compiled):
    assert [name.startswith("loopax_squares") for name in compiled["artifact"].launches] == [True]
    assert "loopax_cpu_v1" not in compiled["artifact"].hlo


def test_a_cpu_section_launches_nothing_on_the_gpus(compiled):
    assert not compiled["on_cpu"].launches
    assert "loopax_cpu_v1" in compiled["on_cpu"].hlo
