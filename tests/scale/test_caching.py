"""What is compiled again, and what is not."""

import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from support.gpu_free import run_python

import loopax
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.runtime import machine

HELPER = """
import loopax

@loopax.kernel
def scale(x):
    return {factor} * x
"""

SCRIPT = """
import hashlib, json, sys
import jax, numpy as np, loopax
from helper import scale

OFFSET, closed = map(float, sys.argv[1:])
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))

def make(shift):
    @loopax.kernel
    def scaled(x, w):
        assert x > 0
        return scale(x) * w
    return {
        "helper": scaled,
        "global": loopax.kernel(lambda x, w: x * w + OFFSET),
        "closure": loopax.kernel(lambda x, w: x * w + shift),
    }

@loopax.kernel
def tangle(x, w):
    alpha, beta, gamma, local = x, w, 0.0, np.zeros(20)
    while alpha < 100:
        if beta > alpha:
            alpha, gamma = alpha + beta, np.sin(gamma)
        else:
            beta, gamma = 2 * beta + 1, gamma + np.exp(-alpha)
        local[int(beta) % 20] += gamma
    return alpha + local[3]

mesh = jax.make_mesh((2, 2), ("first", "second"), (jax.sharding.AxisType.Auto,) * 2)
spec, x = jax.P(("first", "second")), np.full(4, 4, "f4")
sharded = jax.device_put(x, jax.NamedSharding(mesh, spec))
report = {}
for name, k in make(closed).items():
    for where, argument in (("one", x), ("four", sharded)):
        events.clear()
        value = np.asarray(jax.jit(jax.vmap(k, (0, None)))(argument, 1.0))[0]
        report[f"{name} on {where}"] = [float(value), any(e.endswith("cache_hits") for e in events)]

rows, texts = jax.vmap(tangle, (0, None)), []
for f in (rows, jax.shard_map(rows, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec)):
    traced = jax.jit(jax.grad(lambda x, w: f(x, w).sum(), (0, 1))).trace(sharded, 1.0)
    texts += [traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda")]
print(json.dumps([report, [hashlib.sha256(text.encode()).hexdigest() for text in texts]]))
"""


@pytest.mark.lengthy
def test_the_persistent_cache_hits_until_the_code_changes(tmp_path):
    def run(factor, offset, closed, seed):
        (tmp_path / "helper.py").write_text(HELPER.format(factor=factor))
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        output = run_python(
            *(tmp_path / "script.py", offset, closed),
            PYTHONHASHSEED=str(seed),
            JAX_NUM_CPU_DEVICES="4",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        return json.loads(output)

    def report(values, hit):
        pairs = zip(("helper", "global", "closure"), values, strict=True)
        return {f"{name} on {where}": [value, hit] for name, value in pairs for where in ("one", "four")}

    (tmp_path / "script.py").write_text(SCRIPT)
    first, lowered = run(3, 1, 2, seed=1)
    assert first == report([12, 5, 6], hit=False)
    assert run(3, 1, 2, seed=2) == [report([12, 5, 6], hit=True), lowered]
    assert run(5, 10, 20, seed=3) == [report([20, 14, 24], hit=False), lowered]


def test_a_new_batch_size_compiles_nothing():
    @loopax.kernel
    def cube(x):
        return x * x * x + 0.123

    def check(size):
        x = np.linspace(0, 1, size, dtype=np.float32)
        values, slopes = jax.vmap(jax.value_and_grad(cube))(x)
        np.testing.assert_allclose([values, slopes], [x**3 + 0.123, 3 * x**2], rtol=1e-5)

    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(cpu_codegen, "emit", wraps=cpu_codegen.emit) as emit,
        mock.patch.object(machine, "compile_kernel", wraps=machine.compile_kernel) as compile_kernel,
    ):
        check(100)
        assert (emit.call_count, compile_kernel.call_count) == (2, 2)
        for size in (101, 5000):
            check(size)
        assert (emit.call_count, compile_kernel.call_count) == (2, 2)


def test_a_program_for_one_device_is_one_plain_call():
    f = jax.jit(jax.vmap(loopax.kernel(lambda x, index: x[index])))
    lowered = f.trace(np.ones((8, 4)), np.zeros(8, int)).lower(lowering_platforms=("cpu",))
    assert lowered.as_text().count("stablehlo.") == lowered.as_text().count("@loopax_cpu_v1") == 1
