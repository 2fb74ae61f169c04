"""Kernels over the life of a process, and between processes."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.gpu_free import run_python

ROOT = Path(__file__).parents[2]

LIFE = """
import importlib, sys
import jax, numpy as np, loopax

jax.config.update("jax_num_cpu_devices", 2)  # raises if the import has started a back end
mesh = jax.make_mesh((2,), ("x",))
x = jax.device_put(np.float32([1, 2, 3, 4]), jax.NamedSharding(mesh, jax.P("x")))

def cell(factor):
    @importlib.import_module("loopax").kernel
    def scale(x):
        assert x > 0
        return factor * x
    return jax.jit(jax.vmap(scale))

def modules():
    return [name for name in sys.modules if name.split(".")[0] == "loopax"]

first = cell(2)
print(first(x), cell(2)(x))
importlib.reload(loopax)
for name in modules():
    if name.split(".")[-1] in ("partitioner", "sharding", "rules", "handler", "sections", "host"):
        importlib.reload(sys.modules[name])
print(cell(3)(x))
for name in modules():
    del sys.modules[name]
print(cell(4)(x), first(x), first(np.float32([5])))

@importlib.import_module("loopax").kernel
def slow(x):
    for _ in range(100_000):
        x = np.sin(x) + 1
    return x

f, many = jax.jit(jax.vmap(slow)), jax.numpy.ones(256)
in_flight = [f(argument) for argument in (x, many) for _ in range(10)]
"""

pytestmark = pytest.mark.lengthy


def test_import_reload_and_exit_with_work_in_flight(tmp_path):
    (script := tmp_path / "life.py").write_text(LIFE)
    assert run_python(script).splitlines() == [
        "[2. 4. 6. 8.] [2. 4. 6. 8.]",
        "[ 3.  6.  9. 12.]",
        "[ 4.  8. 12. 16.] [2. 4. 6. 8.] [10.]",
    ]


NOTEBOOK = """
import sys, cloudpickle, jax, numpy as np, loopax

TABLE = np.float32([1, 10, 100])

@loopax.kernel
def helper(x, k):
    return x * TABLE[k]

def make(shift):
    @loopax.kernel(static_argnames="n", on_error="nan")
    def total(x, n):
        s = shift
        for k in range(n):
            s += helper(x, k)
        return s
    return total

@loopax.kernel
def ramp(i, x):
    return i * x

total = make(0.5)
total(1.0, n=2)
open(sys.argv[1], "wb").write(cloudpickle.dumps((total, loopax.grid(ramp, 3))))
"""


def test_kernels_pickle_to_a_process_that_lacks_their_source(tmp_path):
    pytest.importorskip("cloudpickle")
    (script := tmp_path / "notebook.py").write_text(NOTEBOOK)
    run_python(script, tmp_path / "pickle")
    script.unlink()
    load = (
        "import pickle, sys, jax; total, ramp = pickle.load(open(sys.argv[1], 'rb'));"
        "print(total(2.0, n=3), jax.grad(total)(2.0, 2), ramp(2.0))"
    )
    assert run_python("-c", load, tmp_path / "pickle") == "222.5 11.0 [0. 2. 4.]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs JAX's Gloo collectives")
def test_a_gradient_across_two_processes():
    output = run_python(ROOT / "examples" / "distributed.py")
    assert sorted(re.findall(r"process (.) of 2: .* matches plain JAX", output)) == ["0", "1"]


def test_a_short_soak():
    report = json.loads(run_python(ROOT / "benchmarks" / "soak.py", "--kernels=10", "--calls=10000"))
    assert (report["kernels"], report["calls"]) == (10, 10_000)
    assert report["failing calls"] > 0
