"""Helpers for tests of `kernel_call`."""

import functools
import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopax
from loopax._src.foreign.cuda import compiler, inputs, nvcc, nvrtc
from loopax._src.runtime import gpu
from support import gpu_free

DATA = Path(__file__).parents[1] / "foreign" / "data"
HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n"

# JAX raises either class for a failure at run time.
RUN_TIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def _has_nvrtc():
    try:
        nvrtc.architectures()
    except ImportError:
        return False
    return True


needs_nvrtc = pytest.mark.skipif(not _has_nvrtc(), reason="needs loopax[cuda]")
needs_nvcc = pytest.mark.skipif(not (nvcc.find() and shutil.which("g++")), reason="needs nvcc and g++")


def on_the_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def array(shape, dtype="float32"):
    return jax.ShapeDtypeStruct((shape,) if isinstance(shape, int) else shape, dtype)


def to_ptx(text, *options, path=None):
    return compiler.compile_module(inputs.gather(text, path, inputs.parse_options(options)))


@functools.cache
def compiled(file, *options):
    return to_ptx((DATA / file).read_text(), *options, path=DATA / file)


def run(source, name, results, *args, **options):
    """`kernel_call` on NumPy arrays, which checks that no input changes."""
    given = jax.tree.map(lambda x: jnp.array(x) if isinstance(x, np.ndarray) else x, args)
    outputs = jax.tree.map(np.asarray, loopax.kernel_call(source, name, results, *given, **options))
    for before, after in zip(jax.tree.leaves(args), jax.tree.leaves(given), strict=True):
        np.testing.assert_array_equal(np.asarray(after), np.asarray(before, getattr(after, "dtype", None)))
    return outputs


def launched_ptx(function, *args):
    """The PTX that a GPU would be given."""
    with mock.patch.object(gpu, "launch", wraps=gpu.launch) as launch:
        jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))
    return launch.call_args.args[0]


def entry(body, parameters=".param .u64 out", before=""):
    """A module with the entry `k`. In `body`, %out holds its last parameter and %t the thread's index."""
    return f"""{HEADER}{before}.entry k({parameters}) {{
    .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<8>, %t; .reg .b64 %d<8>, %out;
    ld.param.u64 %out, [out]; mov.u32 %t, %tid.x;
    {body}
}}"""


def cuda(source, name, results, *args, block_dims=1, **options):
    return loopax.kernel_call(
        source, name, results, *args, kernel_type="cuda", block_dims=block_dims, **options
    )


def check_on_gpu_assembler(function, *args):
    ptx = launched_ptx(function, *args)
    if gpu_free.find_ptxas():
        gpu_free.assemble(ptx, "sm_90")
    return ptx
