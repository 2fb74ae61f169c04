"""Code for machines that the tests may not run on: NVIDIA GPUs, AVX-512 and NEON."""

import math
import re

import jax
import numpy as np
import pytest
from llvmlite import binding
from support import gpu_free

import loopax
from loopax._src.base import settings


def iterate(x, n):
    history = np.zeros(500, np.float32)
    y = x[0]
    for i in range(n):
        history[i] = y
        y = 0.5 * y * x[i % len(x)] + math.exp(-history[i // 2])
        if y > 10:
            break
    return y


@loopax.kernel
def orbit(x, v):
    position, velocity = x.copy(), v.copy()
    for _ in range(100):
        pull = (position[0] ** 2 + position[1] ** 2 + position[2] ** 2) ** 1.5
        for k in range(3):
            velocity[k] -= 0.01 * position[k] / pull
            position[k] += 0.01 * velocity[k]
    return position


@loopax.kernel
def histogram(i, x):
    h = np.zeros(256)
    if 0 <= x[i] < 1:
        h[int(x[i] * 256)] += x[i]
    return h


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def programs(mesh=None):
    rows, counts = floats(1000, 8), jax.ShapeDtypeStruct((1000,), np.int32)
    raising, nan = loopax.kernel(iterate), loopax.kernel(iterate, on_error="nan", tape_bytes=256)
    return {
        "value": (jax.vmap(orbit), floats(1000, 3), floats(1000, 3)),
        "raise": (jax.vmap(raising), rows, counts),
        "nan": (jax.vmap(nan), rows, counts),
        "checkpointed": (jax.vmap(jax.grad(nan)), rows, counts),
        "shared": (jax.grad(lambda x, n: jax.vmap(raising, (None, 0))(x, n).sum()), floats(8), counts),
        "histogram": (loopax.grid(histogram, 1000, sum=True), floats(1000)),
        "total": (loopax.grid(loopax.kernel(lambda i, x: x[i] * x[i]), 1000, sum=True), floats(1000)),
        "scan": (lambda x: jax.lax.scan(lambda c, _: (orbit(c, c), None), x, length=3)[0], floats(3)),
    }


def ptx(name):
    (launch,) = loopax.inspect(*programs()[name], platform="cuda")
    return launch.assembly


@gpu_free.needs_gpu_compiler
def test_xla_compiles_each_as_one_launch():
    compiled = gpu_free.compile_for_gpu(programs)
    assert {name: len(found.launches) for name, found in compiled.items()} == dict.fromkeys(programs(), 1)
    waits = {name for name, found in compiled.items() if "__xla_gpu_assert" in found.hlo}
    assert {"raise", "shared"} <= waits and not waits & {"value", "nan", "checkpointed", "total", "scan"}


@gpu_free.needs_ptxas
@pytest.mark.parametrize("name", ["value", "raise", "checkpointed", "shared", "histogram"])
def test_no_spills_and_no_float64(name):
    text = ptx(name)
    assert set(re.findall(r"(\d+) bytes spill", gpu_free.assemble(text, "sm_90"))) == {"0"}
    assert "f64" not in text


def test_small_arrays_are_registers_and_multiplies_fuse():
    text = ptx("value")
    assert ".local" not in text and "fma.rn.f32" in text
    assert not re.search(r"\b(mul|add|sub)\.f32", text)  # ptxas would fuse these as it likes


def test_a_sum_goes_by_warp_and_then_by_block():
    text = ptx("total")
    assert text.count("shfl.sync") == 5 and "bar.sync" in text and not re.search(r"\b(atom|red)\.", text)


@pytest.mark.parametrize(
    ("triple", "cpu", "lanes", "register"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 32, "zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 8, ".4s"),
    ],
)
def test_other_cpus(triple, cpu, lanes, register):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, opt=1)
    for name in ("checkpointed", "histogram"):
        with settings.override(lanes=lanes):
            (launch,) = loopax.inspect(*programs()[name])
        module = binding.parse_assembly(launch.llvm)
        module.triple, module.data_layout = triple, str(machine.target_data)
        assert register in machine.emit_assembly(module)


@pytest.mark.parametrize("wide", [False, True])
def test_a_binary_search_needs_no_checks_and_no_64_bit_indices(wide):
    @loopax.kernel
    def search(x, knots):
        low, high = 0, len(knots) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if knots[middle] <= x:
                low = middle
            else:
                high = middle
        return knots[low]

    with jax.enable_x64(wide):
        mapped, knots = jax.vmap(search, (0, None)), np.arange(100.0)
        x = np.linspace(0, 98.9, 50)
        (launch,) = loopax.inspect(mapped, x, knots)
        assert not launch.checks and "int64 =" not in launch.ir
        np.testing.assert_array_equal(mapped(x, knots), np.floor(x))
