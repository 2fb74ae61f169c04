"""Runs checks on XLA's real GPU runtime with no GPU, over the stand-in driver of `stand_in.c`.

This shows calling conventions, CPU sections and errors. It runs no device code: a check says what each
kernel does with `emulate`, and any other launch fails, so its programs must avoid XLA's own kernels.
"""

import ctypes
import faulthandler
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from support.gpu_free import find_ptxas, run_python

_LIBRARIES = ("libcuda.so.1", "libcudart.so.13", "libnvidia-ml.so.1", "libcudnn.so.9", "libcublas.so.13")
_NOT_SUPPORTED = 801
_PATIENCE_S = 100  # for each check

needs_stand_in = pytest.mark.skipif(
    not (shutil.which("cc") and find_ptxas() and importlib.util.find_spec("jax_cuda13_plugin"))
    or any(Path("/dev").glob("nvidia*")),
    reason="needs a C compiler, ptxas, jax-cuda13-plugin and no real GPU",
)


class Launch(NamedTuple):
    ptx: str
    grid: tuple
    block: tuple
    shared_bytes: int
    parameters: object

    def pointer(self, index):
        return self.parameters[index][0]

    def array(self, index, dtype, size):
        """The memory that a parameter points to."""
        memory = (ctypes.c_char * (size * np.dtype(dtype).itemsize)).from_address(self.pointer(index))
        return np.frombuffer(memory, dtype)


_kernels = {}


def emulate(name, function):
    """Has each launch of the kernel `name` call `function(Launch)`."""
    _kernels[name] = function


def translate_all():
    """Has the kernels that loopax lowers from now on run through the PTX translator."""
    import jax

    from loopax._src.foreign.ptx import emulate as translator
    from loopax._src.runtime import gpu

    def launch(ptx, name, results, *operands, lower=gpu.launch, **options):
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        on_cpu = jax.jit(lambda *xs: translator.launch(ptx, name, results, *xs, **options))

        def run(started):
            arrays = [
                started.array(k, x.dtype, x.size).reshape(x.shape) for k, x in enumerate([*types, *results])
            ]
            with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
                for result, x in zip(arrays[len(types) :], on_cpu(*arrays[: len(types)]), strict=True):
                    result[...] = x

        emulate(name, run)
        return lower(ptx, name, results, *operands, **options)

    gpu.launch = launch


def graph_launches():
    """How many CUDA graphs have run."""
    return ctypes.c_int.in_dll(ctypes.CDLL(_LIBRARIES[0]), "graph_launches").value


def run_checks(path, prefix="check_", one_core=False):
    """Calls a file's functions that have `prefix`, in one subprocess. Gives `{name: traceback or None}`."""
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); " if one_core else ""
    with tempfile.TemporaryDirectory() as folder:
        driver = Path(folder, _LIBRARIES[0])
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", driver], check=True)
        for name in _LIBRARIES[1:]:
            Path(folder, name).symlink_to(driver)
        run_python(
            *("-c", f"{pin}from support.stand_in import _run_here; _run_here()"),
            *(path, Path(folder, "outcomes"), prefix),
            JAX_PLATFORMS="cuda,cpu",
            JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
            LD_LIBRARY_PATH=os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")])),
            XLA_FLAGS="",  # so CUDA graphs are on, as they are for users
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )
        return json.loads(Path(folder, "outcomes").read_text())


@ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)),
)
def _launch(name, image, sizes, parameters):
    try:
        ptx = image.decode(errors="replace")
        _kernels[name.decode()](Launch(ptx, tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], parameters))
    except BaseException:
        traceback.print_exc()
        return _NOT_SUPPORTED
    return 0


def _run_here():
    driver, *_ = map(ctypes.CDLL, _LIBRARIES)  # before JAX loads NVIDIA's own
    ctypes.c_void_p.in_dll(driver, "launch_hook").value = ctypes.cast(_launch, ctypes.c_void_p).value
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True
    outcomes = {}
    for name, check in runpy.run_path(sys.argv[1]).items():
        if name.startswith(sys.argv[3]):
            print(name, flush=True)
            faulthandler.dump_traceback_later(_PATIENCE_S, exit=True)
            try:
                outcomes[name] = check()
            except BaseException:
                outcomes[name] = traceback.format_exc()
    Path(sys.argv[2]).write_text(json.dumps(outcomes))
