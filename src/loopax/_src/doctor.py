"""What `python -m loopax` prints: versions, hardware, optional parts, and a self-test on each device."""

import argparse
import importlib.metadata
import importlib.util
import math
import platform
import shutil
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from llvmlite import binding as llvm

from loopax._src.base import compat
from loopax._src.foreign.cuda import inputs, nvrtc
from loopax._src.foreign.kernel_call import kernel_call
from loopax._src.foreign.numba.api import numba_call
from loopax._src.primitive.api import kernel
from loopax._src.runtime.cores import cores
from loopax._src.runtime.machine import host_features, vector_bits

_PACKAGES = ("jax", "jaxlib", "numpy", "llvmlite")
_SIMD_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "neon", "sve")
# What each optional part is for, the module that it needs, and what to install.
_OPTIONAL = {
    "numba_call": ("numba", "'loopax[numba]'"),
    "CUDA C++": ("cuda.bindings", "'loopax[cuda]'"),
    "serialised exports": ("flatbuffers", "flatbuffers"),
}
_DOUBLE = "__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"


def main(version: str, arguments: list[str] | None = None) -> int:
    """The exit status is 1 if a self-test fails. A missing optional part is not a failure."""
    argparse.ArgumentParser("python -m loopax", description="Describes and tests loopax.").parse_args(
        arguments
    )
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    _show("loopax", f"{version} on Python {platform.python_version()}, {platform.system()}")
    _show("packages", f"{packages} (LLVM {llvm.llvm_version_info[0]})")
    _show("CPU", _describe_cpu())
    _show("threads", f"up to {cores()}, from XLA's pool")
    gpus = _devices("cuda")
    _show("GPUs", ", ".join(gpu.device_kind for gpu in gpus) or f"none. {_why_no_gpu()}")
    for part, (module, requirement) in _OPTIONAL.items():
        _show(part, "installed" if _has(module) else f"missing. Fix: pip install {requirement}")

    devices = [*_devices("cpu"), *gpus]
    print()
    if not devices:
        _show("self-test", "FAILED: JAX starts neither a CPU nor an NVIDIA GPU. Fix: unset JAX_PLATFORMS")
        return 1
    passed = [_passes(device, *test) for device in devices for test in _self_tests()]
    return 0 if all(passed) else 1


def _show(label: str, text: str) -> None:
    print(f"{label:<20}{text}", flush=True)


def _describe_cpu() -> str:
    bits = vector_bits()
    listed = " ".join(filter(host_features().get, _SIMD_FEATURES)) or "features unknown"
    return f"{llvm.get_host_cpu_name()} ({listed}); {bits // 32} float32 lanes in each {bits}-bit register"


def _devices(backend: str) -> list[Any]:
    try:
        return jax.local_devices(backend=backend)
    except (RuntimeError, AssertionError):  # JAX asserts when JAX_PLATFORMS leaves it no back end
        return []


def _why_no_gpu() -> str:
    allowed = compat.option("jax_platforms")
    if not shutil.which("nvidia-smi"):
        return "No NVIDIA driver was found."
    if allowed and not {"cuda", "gpu"} & set(allowed.split(",")):
        return f"JAX_PLATFORMS={allowed} hides them. Fix: unset JAX_PLATFORMS"
    return (
        "There is a driver, but JAX sees no GPU. Fix: pip install 'jax[cuda13]'; check CUDA_VISIBLE_DEVICES"
    )


def _has(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent is missing
        return False


def _self_tests() -> Iterator[tuple[str, Callable[[], None]]]:
    yield "kernel and gradient", _test_kernel
    for part, test in (("numba_call", _test_numba), ("CUDA C++", _test_cuda)):
        if _has(_OPTIONAL[part][0]):
            yield part, test


def _passes(device: Any, name: str, test: Callable[[], None]) -> bool:
    # The name goes out first, so that it is on the screen if a driver hangs or aborts.
    print(f"{device!s:<20}{name}: ", end="", flush=True)
    if error := _failure(device, test):
        fix = _fix(device, name)
        print("FAILED\n" + textwrap.indent(f"{type(error).__name__}: {error}\nFix: {fix}", "    "))
        return False
    print("ok")
    return True


def _failure(device: Any, test: Callable[[], object]) -> Exception | None:
    try:
        with jax.default_device(device):
            test()
    except Exception as error:
        return error
    return None


def _fix(device: Any, name: str) -> str:
    """Blames another package only if it fails on its own too."""
    if _failure(device, lambda: (jax.numpy.ones(2) + 1).block_until_ready()):
        return "JAX itself fails on this device. Reinstall JAX, and for a GPU check the driver"
    if name == "numba_call" and _failure(device, lambda: _numba_add()(1.0, 2.0)):
        return "Numba fails on its own too: pip install --upgrade numba"
    if name == "CUDA C++" and _failure(device, _test_nvrtc):
        return f"NVIDIA's compiler fails on its own too: pip install --upgrade {_OPTIONAL[name][1]}"
    return (
        f"loopax is at fault, or does not suit jax {jax.__version__}. Upgrade loopax or try an earlier JAX, "
        "and report this output"
    )


def _series(x: float) -> float:
    total, term = 0.0, 1.0
    while term > 1e-9:
        total += term
        term *= x
    return math.log(total)


def _test_kernel() -> None:
    x = np.linspace(0.1, 0.8, 100, dtype=np.float32)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(kernel(_series))))(x)
    np.testing.assert_allclose(value, -np.log1p(-x), rtol=1e-4)
    np.testing.assert_allclose(slope, 1 / (1 - x), rtol=1e-4)


def _numba_add() -> Any:
    import numba

    return numba.njit(lambda a, b: a + b)


def _test_numba() -> None:
    total = numba_call(_numba_add(), jax.ShapeDtypeStruct((), np.float32), 1.0, 2.0)
    np.testing.assert_equal(float(total), 3)


def _test_nvrtc() -> None:
    nvrtc.compile_ptx(inputs.gather(_DOUBLE, None, inputs.Options()), "twice", ())


def _test_cuda() -> None:
    x = np.arange(32, dtype=np.float32)
    np.testing.assert_array_equal(
        kernel_call(_DOUBLE, "twice", x, x, kernel_type="cuda", block_dims=32), 2 * x
    )
