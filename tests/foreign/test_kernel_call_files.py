"""CUDA files as people have them: host code, headers and compiler options, through NVRTC and nvcc."""

import math
from unittest import mock

import jax
import numpy as np
import pytest
from support.cuda_kernels import array, check_on_gpu_assembler, cuda, needs_nvcc, needs_nvrtc

import loopax
from loopax._src.foreign.cuda import nvcc, nvrtc

pytestmark = needs_nvrtc

X = np.arange(4, dtype="f4")
ONE = array((), "i4")


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(nvcc, "find", lambda: None)


def test_a_host_function_beside_the_kernel(no_nvcc):
    source = """int blocks_for(int n) { return (n + 255) / 256; }
    void defined_elsewhere(int n);
    void host() { defined_elsewhere(blocks_for(1)); }
    __global__ void k(int* out) { *out = 3; }"""
    assert cuda(source, "k", ONE) == 3
    check_on_gpu_assembler(lambda: cuda(source, "k", ONE))


STANDARD = {
    "std::sqrt(2.0f)": math.sqrt(2),
    "std::sqrt(2)": math.sqrt(2),
    "std::pow(2.0f, 3) + std::pow(2, 0.5)": 8 + math.sqrt(2),
    "sizeof(std::exp(1.0f)) + sizeof(std::floor(1)) + sizeof(std::fmax(1.0f, 1))": 20,
    "std::abs(-1.5f) + std::abs(-2) + std::isnan(NAN) + std::isinf(HUGE_VAL)": 5.5,
    "M_SQRT2 + M_LN2 + M_2_SQRTPI + M_1_PI": 2**0.5 + math.log(2) + 2 / math.pi**0.5 + 1 / math.pi,
    "(uint)-1 >> 31": 1,
    "sizeof(std::size_t) + sizeof(std::uint16_t) + sizeof(intmax_t) + (INT32_MAX == INT_MAX)": 19,
    "std::min(2, 3) + std::clamp(9, 0, 5)": 7,
    "std::numeric_limits<float>::max() == FLT_MAX": 1,
    "std::is_same_v<float, float> + std::array<int, 2>{3, 4}[1]": 5,
    "sqrt(4.0f) + pow(2.0f, 2) + min(1, 2) + abs(-1)": 8,
}


def test_the_usual_names_of_the_standard_headers(no_nvcc):
    headers = (
        "cmath math.h cuda_runtime.h cstdint cstdio cstdlib cfloat climits algorithm limits type_traits array"
    )
    source = "".join(f"#include <{header}>\n" for header in headers.split()) + "using namespace std;\n"
    body = "".join(f"out[{i}] = {expression};\n" for i, expression in enumerate(STANDARD))
    out = cuda(f"{source}__global__ void k(float* out) {{\n{body}}}", "k", array(len(STANDARD)))
    np.testing.assert_allclose(out, list(STANDARD.values()), rtol=1e-6)


def test_a_source_may_declare_those_names_itself(no_nvcc):
    source = """#include <cuda_runtime.h>
    typedef unsigned long long ulong;
    constexpr float M_SQRT2 = 1.5f;
    __global__ void k(int* out) { *out = ulong(2 * M_SQRT2); }"""
    assert cuda(source, "k", ONE) == 3


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("*out = oops;", "k", '"oops" is undefined'),
        ("\n*out = sqrtf(1)\n", "k", 'expected a ";"'),
        ("*out = 1;", "kay", "no single kernel named 'kay'"),
        ("*out = 2;", "kay<int>", "no single kernel named 'kay<int>'. Its kernels are: k"),
    ],
)
def test_a_typo_costs_one_compilation(body, name, message):
    with (
        mock.patch.object(nvrtc, "compile_ptx", wraps=nvrtc.compile_ptx) as quick,
        mock.patch.object(nvcc, "compile_ptx") as slow,
        pytest.raises(ValueError, match=message),
    ):
        cuda(f"#include <math.h>\n__global__ void k(int* out) {{ {body} }}", name, ONE)
    assert (quick.call_count, slow.call_count) == (1, 0)


def test_types_that_depend_on_the_architecture():
    source = """#if __CUDA_ARCH__ >= 900
    typedef float number;
    #else
    typedef int number;
    #endif
    extern "C" __global__ void k(number x, int* out) { *out = x; }"""
    assert cuda(source, "k", ONE, 3) == cuda(source, "k", ONE, 3, compiler_options=["-arch=sm_90"]) == 3


@pytest.mark.parametrize("include", ["<outer.h>", "HEADER"])
def test_options_and_edited_headers(tmp_path, include):
    folder = tmp_path / "my headers, new"
    folder.mkdir()
    (folder / "outer.h").write_text('#include "inner.h"')
    source = f"#include {include}\n__global__ void k(int* out) {{ *out = FACTOR * N + MORE; }}"
    options = ["-I", folder, "-DN=max(2, 1)", "-D", 'HEADER="outer.h"', "--define-macro=MORE"]
    for factor in (3, 5):
        (folder / "inner.h").write_text(f"#define FACTOR {factor}")
        assert cuda(source, "k", ONE, compiler_options=options) == 2 * factor + 1


def test_a_header_beside_the_file_comes_first(tmp_path, monkeypatch, no_nvcc):
    for folder, value in (("project", 1), ("elsewhere", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.h").write_text(f"#define A {value}")
        (tmp_path / folder / "limits.h").write_text(f"#define B {value}")
    file = tmp_path / "project" / "k.cu"
    file.write_text('#include "a.h"\n#include "limits.h"\n__global__ void k(int* out) { *out = 10 * A + B; }')
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert cuda(file, "k", ONE) == 11


@pytest.mark.parametrize(
    ("options", "message"),
    [("-DN=1", "must be a list"), ([4], "path or one line"), (["-I"], "needs a value"), (["--oops"], "oops")],
)
def test_wrong_options(options, message, no_nvcc):
    with pytest.raises((TypeError, ValueError), match=message):
        cuda("__global__ void k(int* out) {}", "k", ONE, compiler_options=options)


def test_ptx_takes_no_options():
    with pytest.raises(ValueError, match="are for kernel_type='cuda'"):
        loopax.kernel_call(".entry k() {}", "k", (), compiler_options=["-DN"])


PROGRAM = """#include <ctime>
#include <iostream>
#include "../common.h"
#include <factor.h>
namespace {
__constant__ float gain[2], zero = 0;
template <typename T> __global__ void scale(const T* x, T* out) {
    out[threadIdx.x] = x[threadIdx.x] * gain[1] * FACTOR + SHIFT + sizeof(TEXT) + zero;
}
}
int main() {
    float* x;
    cudaMalloc(&x, 16);
    scale<<<1, 4>>>((int*)x, (int*)x);
    cudaThreadSynchronize();
    std::cout << std::time(nullptr);
}
"""


@needs_nvcc
def test_a_whole_program_goes_through_nvcc(tmp_path):
    mark = tmp_path / "ran"
    root = tmp_path / "größe $(exit 1), `exit 1`"
    for folder in ("src", "include"):
        (root / folder).mkdir(parents=True)
    (root / "common.h").write_text("#define SHIFT 100")
    (root / "include" / "factor.h").write_text("#define FACTOR 2")
    (root / "src" / "my program.cu").write_text(PROGRAM)
    text = f"$(touch {mark}), `touch {mark}`"

    def scale(x, *options):
        options = [f"-I{root / 'include'}", f'-DTEXT="{text}"', *options]
        file, constants = root / "src" / "my program.cu", {"gain": (0, 3)}
        return cuda(file, "scale<float>", X, x, block_dims=4, compiler_options=options, constants=constants)

    np.testing.assert_array_equal(jax.jit(scale)(X), 6 * X + 100 + len(text) + 1)
    ptx = check_on_gpu_assembler(scale, X)
    assert "_00000000_16_loopax_source_cu_" in ptx  # the same in every process
    with pytest.raises(TypeError, match=r"int32.*`const float\* x`"):
        scale(X.astype("i4"))
    with pytest.raises(ValueError, match="to a shell"):
        scale(X, f"-Xcompiler=$(touch {mark})")
    assert not mark.exists()


@needs_nvcc
def test_errors_from_nvcc():
    with pytest.raises(ValueError, match=r'(?s)kernel.cu\(2\).*"oops" is undefined'):
        cuda("#include <ctime>\nint main() { oops; }", "k", ONE)
    with pytest.raises(ValueError, match=r"If mine.h lies in another folder, pass compiler_options=\['-I'"):
        cuda('#include "mine.h"', "k", ONE)
    with pytest.raises(RuntimeError, match=r"cannot compile even an empty file.*g\+\+"):
        cuda("#include <ctime>", "k", ONE, compiler_options=["-ccbin=/no/such/compiler"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int main() { void* x; cudaMalloc(&x, 1); cudaProfilerStop(); }", "install nvcc.*cut the host code"),
        ("#include <cublas_v2.h>", "install nvcc.*pip install nvidia-cublas"),
    ],
)
def test_without_nvcc_the_error_says_what_to_install(source, message, no_nvcc):
    with pytest.raises(ValueError, match=message):
        cuda(source, "k", ONE)


def test_a_broken_nvrtc_is_not_blamed_on_the_source(monkeypatch):
    bindings = nvrtc._bindings()[0]
    failure = (bindings.nvrtcResult.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE,)
    monkeypatch.setattr(bindings, "nvrtcCompileProgram", lambda *_: failure)
    with pytest.raises(RuntimeError, match="installation of NVRTC is broken"):
        cuda("__global__ void broken(int* out) {}", "broken", ONE)


def test_the_builtins_are_loaded_by_their_path():
    with mock.patch("ctypes.CDLL") as load:
        nvrtc._bindings.__wrapped__()
    assert any("/libnvrtc-builtins.so." in str(call.args[0]) for call in load.call_args_list)


def test_the_kernels_of_a_source_share_its_compilations():
    source = """static __global__ void a(int* out) { *out = 1; }
    namespace { __global__ void b(int* out) { *out = 2; } }"""
    with mock.patch.object(nvrtc, "compile_ptx", wraps=nvrtc.compile_ptx) as compile_ptx:
        assert [cuda(source, name, ONE) for name in "aba"] == [1, 2, 1]
    assert compile_ptx.call_count == 2
