"""CUDA C++: names, headers, errors, and what C++ makes of arguments that are passed by value."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gpu_free
from support.cuda_kernels import RUN_TIME_ERRORS, array, launched_ptx, needs_nvrtc, on_the_cpu, run, to_ptx

import loopax
from loopax._src.foreign.cuda.compiler import limit_version

pytestmark = needs_nvrtc

X = np.arange(4, dtype="f4")

NAMES = """
__host__ __device__ inline float twice(float x) { return 2 * x; }
namespace ops {
template <typename T, int Extra> __global__ void scale(const T* x, T* out) {
    out[threadIdx.x] = twice(x[threadIdx.x]) + Extra;
}
}
__global__ void __launch_bounds__(64) plain(const float* x, float* out) {
    out[threadIdx.x] = x[threadIdx.x];
}
"""


def cuda(source, name, results, *args, block_dims=4, **options):
    return run(source, name, results, *args, kernel_type="cuda", block_dims=block_dims, **options)


def test_templates_and_mangled_names():
    assert cuda(NAMES, "ops::scale<float, 1>", X, X).tolist() == [1, 3, 5, 7]
    assert cuda(NAMES, "ops::scale<short, -2>", X.astype("i2"), X.astype("i2")).tolist() == [-2, 0, 2, 4]
    with pytest.raises(ValueError, match="the kernel allows 64"):
        cuda(NAMES, "plain", X, X, block_dims=128)


def test_an_unknown_name_lists_the_kernels():
    with pytest.raises(ValueError, match=r"no single kernel named 'plane'.*plain \(_Z5plainPKfPf\)"):
        cuda(NAMES, "plane", X, X)


def test_a_compile_error_has_the_log():
    with pytest.raises(ValueError, match=r'(?s)does not compile.*kernel.cu\(2\).*"oops" is undefined'):
        cuda("__global__ void k(float* out) {\n*out = oops; }", "k", X)


def test_a_failure_names_the_line_of_the_source():
    with on_the_cpu(), pytest.raises(RUN_TIME_ERRORS, match=r"thread \(4, 0, 0\).*\(kernel.cu:9\)"):
        cuda(NAMES, "plain", X, X, block_dims=5)


def test_a_file_with_its_own_headers_and_the_usual_ones(tmp_path):
    source = """#include <cuda_runtime.h>
    #include <stdint.h>
    #include <float.h>
    #include <math.h>
    #include "factor.cuh"  // größe
    __global__ void k(int32_t* out) { *out = FACTOR * (FLT_MAX < INFINITY) * (int)M_PI; }"""
    (tmp_path / "k.cu").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    for factor in (3, 5):
        (tmp_path / "factor.cuh").write_text(f"#define FACTOR {factor}\n")
        assert cuda(tmp_path / "k.cu", "k", array((), "i4")) == 3 * factor


def test_code_for_newer_gpus_compiles_with_no_gpu():
    source = "__global__ void k(int* out) { *out = __reduce_add_sync(~0u, (int)threadIdx.x); }"
    if getattr(jax.devices()[0], "compute_capability", "") == "7.5":
        pytest.skip("needs sm_80")
    assert cuda(source, "k", array((), "i4"), block_dims=32) == 496


def test_ptx_is_labelled_for_an_older_driver():
    assert limit_version("// 9.9\n.version 9.5\n", (8, 4)) == "// 9.9\n.version 8.4\n"
    assert limit_version(".version 9.0\n", (9, 10)) == ".version 9.0\n"


BY_VALUE = """
#include <cuda_fp16.h>
struct Span { const float* data; int size; };
struct Sized { float* data; size_t size; };
struct Mixed { char tag; Span span; double scale; bool flag; float shift; };
struct Unclear { const float* data; int a, b, c; };
struct Table { int values[4]; };

__global__ void scalars(bool flag, signed char c, short s, unsigned u, long long n, float f, double d,
                        __half h, float2 z, const float* pointer, int* out) {
    int checks[] = {flag, c == -3, s == -300, u == 4000000000u, n == -7, f == 2, d == 0.25,
                    __half2float(h) == 1.5f, z.x == 1 && z.y == -2, *pointer == 8};
    for (int i = 0; i < 10; i++) out[i] = checks[i];
}
__global__ void wide(long long n, double d, double count, int* out) {
    *out = n == (1ll << 40) + 1 && d == 0.1 && count == -3;
}
__global__ void last(Span s, float* out) { *out = s.data[s.size - 1]; }
__global__ void fill(Sized s) { if (threadIdx.x < s.size) s.data[threadIdx.x] += 10; }
__global__ void mixed(Mixed m, float* out) {
    *out = m.tag + m.span.data[m.span.size] * m.scale + m.flag * m.shift;
}
__global__ void unclear(Unclear u, int* out) { *out = u.c; }
__global__ void look_up(const __grid_constant__ Table t, Table u, int i, int* out) {
    *out = t.values[i] + u.values[i];
}
"""

Span = collections.namedtuple("Span", "data size")
SCALARS = True, -3, -300, np.uint32(4_000_000_000), -7, 2, 0.25, np.float16(1.5), 1 - 2j, np.float32(8)
MIXED = np.int8(-1), Span(X, 2), 0.5, True, 100.0
CASES = {
    "scalars": (SCALARS, np.ones(10, "i4")),
    "last": (((X, 3),), np.float32(2)),
    "mixed": ((MIXED,), np.float32(100)),
    "look_up": (((1, 2, 3, 4), (10, 20, 30, 40), 2), np.int32(33)),
}


def by_value(*options):
    return to_ptx(BY_VALUE, *options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", ["constant", "x64", "debug"])
def test_arguments_by_value(name, way):
    (args, expected), ptx = CASES[name], by_value(*["-G"] * (way == "debug"))

    def call(*args):
        return loopax.kernel_call(ptx, name, expected, *args, block_dims=1)

    with jax.enable_x64(way == "x64"):
        np.testing.assert_array_equal((call if way == "constant" else jax.jit(call))(*args), expected)
        if gpu_free.find_ptxas() and way != "x64":
            gpu_free.assemble(launched_ptx(call, *args), "sm_120")


def test_64_bit_scalars_keep_their_precision_with_x64_off():
    call = jax.jit(
        lambda count: loopax.kernel_call(by_value(), "wide", array((), "i4"), 2**40 + 1, 0.1, count)
    )
    assert call(-3) == 1


def test_an_array_in_a_struct_can_be_updated():
    assert run(by_value(), "fill", X, (X, 3), input_output_aliases={0: 0}).tolist() == [10, 11, 12, 3]


@pytest.mark.parametrize(
    ("name", "struct", "message"),
    [
        ("last", (X, 1, 2, 3), "struct of 24 bytes, and the kernel takes 16"),
        ("unclear", (X, 1, 2, 3), "more than one way"),
    ],
)
def test_structs_that_do_not_fit(name, struct, message):
    with pytest.raises(TypeError, match=message):
        run(by_value(), name, array(()), struct)


def test_keys_are_refused():
    with pytest.raises(TypeError, match="key_data"):
        loopax.kernel_call(by_value(), "last", X, (jnp.asarray(jax.random.key(0)), 1))
