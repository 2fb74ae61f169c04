"""Checks of GPU code that need no GPU: NVIDIA's assembler, and XLA's real GPU compiler."""

import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

_ROOT = Path(__file__).parents[2]

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
"""


def _in_package(package, pattern):
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else []
    return [str(path) for folder in folders for path in sorted(Path(folder).glob(pattern))]


@functools.cache
def _find_tool(name):
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    candidates = [
        *_in_package("nvidia", f"*/bin/{name}"),
        *(f"{root}/bin/{name}" for root in toolkits if root),
    ]
    return next(filter(None, map(shutil.which, [*candidates, name])), None)


def find_ptxas():
    return _find_tool("ptxas")


needs_ptxas = pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")
needs_nvdisasm = pytest.mark.skipif(
    not (find_ptxas() and _find_tool("nvdisasm")), reason="needs ptxas and nvdisasm"
)
needs_gpu_compiler = pytest.mark.skipif(
    find_ptxas() is None or not _in_package("jax_plugins", "xla_cuda*/xla_cuda_plugin.so"),
    reason="needs ptxas and JAX's CUDA plugin",
)


def assemble(ptx, arch="sm_75", disassemble=False):
    """Assembles `ptx`, and gives the log of `ptxas -v`: registers, stack and spills. Or it gives the SASS."""
    commands = [[find_ptxas(), "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]]
    commands += [[_find_tool("nvdisasm"), "-c", "kernel.cubin"]] * disassemble
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        for command in commands:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def most_loads_in_a_trip(ptx):
    """Of global memory, among the loops of an H100's machine code that have no branch inside."""
    runs = re.findall(
        r"^(\.L_x_\d+):((?:(?!BRA|^\.L).)*)BRA[^;]*`\(\1\)", assemble(ptx, "sm_90", True), re.M | re.S
    )
    return max((body.count("LDG") for _, body in runs), default=0)


def run_python(*arguments, timeout=240, **environment):
    """Runs a fresh interpreter that sees `loopax` and `support`, and gives its output."""
    path = [str(_ROOT / "src"), str(_ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(path), **environment}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, (
        f"exit status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-6000:]}"
    )
    return done.stdout


class Compiled(NamedTuple):
    thunks: str  # what the GPU would run, in order
    hlo: str  # after XLA's passes

    @property
    def launches(self):
        """The entry names of the PTX that is launched. XLA's own kernels and loopax's fence are left out."""
        calls = (line for line in self.hlo.splitlines() if 'custom_call_target="__gpu$xla.gpu.ptx"' in line)
        names = (re.search(r'\bname = "([^"]*)"', call)[1] for call in calls)
        return [name for name in names if name != "loopax_fence"]

    @property
    def counts(self):
        """Launches and waits for the host. A loop of unknown length counts as one step, and one wait."""
        bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", self.hlo, re.M | re.S))

        def count(name):
            launches = waits = 0
            for line in bodies[name].splitlines():
                kind = re.search(r"[]})] ([a-z-]+)\(", line)[1]
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                steps, inner = int(known[1]) if known else 1, []
                if kind in ("while", "conditional", "call"):
                    inner = re.findall(
                        r"%[\w.-]+",
                        re.search(r"(?:body|branch_computations|to_apply)=(\{.*?\}|\S+)", line)[1],
                    )
                is_wait = "HostExecute" in line or "__xla_gpu_assert" in line
                waits += is_wait or (kind in ("while", "conditional") and not known)
                launches += kind in ("fusion", "custom-call", "copy", "sort") and not is_wait
                more, longer = max(map(count, inner), default=(0, 0))
                launches, waits = launches + steps * more, waits + steps * longer
            return launches, waits

        return count(re.search(r"^ENTRY (%\S+)", self.hlo, re.M)[1])


def compile_for_gpu(programs, gpus=1):
    """Compiles programs for H100s, in one subprocess, since some of XLA's failures abort.

    `programs(mesh)` is a function at the top level of a file. It gives `{name: (function, *arguments)}`,
    and this gives `{name: Compiled}`. The mesh has one Auto axis, "x", of `gpus` devices. An argument is a
    pytree of arrays or `ShapeDtypeStruct`s, which are replicated unless they have a `NamedSharding`.
    """
    with tempfile.TemporaryDirectory() as folder:
        run_python(__file__, programs.__code__.co_filename, programs.__name__, gpus, folder)
        found = json.loads(Path(folder, "compiled.json").read_text())
    return {name: Compiled(*texts) for name, texts in found.items()}


def _compile_here(path, function_name, gpus, folder):
    import runpy

    import jax
    import numpy as np
    from jax.experimental import topologies
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=f"1x1x{gpus}")
    mesh = Mesh(np.array(topology.devices), ("x",))

    def place(x):
        if isinstance(getattr(x, "sharding", None), NamedSharding):
            return x
        x = jax.eval_shape(lambda x: x, x)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    found = {}
    for name, (function, *arguments) in runpy.run_path(path)[function_name](mesh).items():
        print("compiling", name, flush=True)
        dump = Path(folder, str(len(found)))
        lowered = jax.jit(function).lower(*jax.tree.map(place, arguments))
        compiled = lowered.compile(compiler_options={"xla_dump_to": str(dump)})
        thunks = "".join(file.read_text() for file in sorted(dump.glob("*thunk_sequence.txt")))
        found[name] = (thunks, compiled.as_text())
    Path(folder, "compiled.json").write_text(json.dumps(found))


if __name__ == "__main__":
    del sys.path[0]  # Files in this folder must not hide modules of the same name.
    _compile_here(*sys.argv[1:])
