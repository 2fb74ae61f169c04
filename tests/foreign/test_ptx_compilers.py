"""What compilers emit, against NumPy. These run on a GPU where there is one, and otherwise on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.special
from llvmlite import binding as llvm
from support import gpu_free
from support.cuda_kernels import (
    DATA,
    RUN_TIME_ERRORS,
    array,
    compiled,
    launched_ptx,
    needs_nvrtc,
    on_the_cpu,
    run,
)

import loopax
from loopax._src.foreign.cuda.compiler import limit_version
from loopax._src.foreign.ptx.parser import parse

BUILDS = {"optimised": (), "debug": ("-G",)}


@pytest.fixture(params=["nvcc", *(pytest.param(build, marks=needs_nvrtc) for build in BUILDS)])
def classics(request):
    return (
        DATA / "classics.nvcc.ptx"
        if request.param == "nvcc"
        else compiled("classics.cu", *BUILDS[request.param])
    )


@pytest.fixture(params=[pytest.param(build, marks=needs_nvrtc) for build in BUILDS])
def each_build(request):
    return compiled("features.cu", *BUILDS[request.param])


@pytest.fixture(params=[pytest.param("optimised", marks=needs_nvrtc)])
def features(request):
    return compiled("features.cu", *BUILDS[request.param])


def integers(high, shape, dtype):
    return np.random.default_rng(0).integers(0, high, shape).astype(dtype)


def classic_cases():
    """For each kernel: its arguments, its launch, and the right result."""
    x, a, b = integers(9, 1003, "f4"), integers(9, (19, 21), "f4"), integers(9, (21, 10), "f4")
    rows, letters = integers(100, (3, 160), "i4") - 50, integers(256, 5000, "u1")
    weighted = scipy.signal.correlate2d(a, np.arange(1, 10).reshape(3, 3), "same").astype("f4")
    return {
        "saxpy": ((1003, 2.5, x, x[::-1]), {"grid_dims": 4}, 2.5 * x + x[::-1]),
        "sum": ((x, 1003), {"grid_dims": 4, "shared_mem_bytes": 1024}, x.sum()),
        "matmul": ((a, b, 19, 21, 10), {"grid_dims": (2, 3), "block_dims": (8, 8)}, a @ b),
        "scan": ((rows,), {"grid_dims": 3, "block_dims": 160}, rows.cumsum(1, "i4")),
        "histogram": ((letters, 5000), {"grid_dims": 7, "block_dims": 50}, np.bincount(letters).astype("u4")),
        "stencil": ((a, 19, 21), {"grid_dims": (3, 3), "block_dims": (8, 8)}, weighted),
    }


@pytest.mark.parametrize("name", classic_cases())
def test_classic_kernels_match_numpy(classics, name):
    args, launch, expected = classic_cases()[name]
    np.testing.assert_array_equal(run(classics, name, expected, *args, **launch), expected)


def gpu_programs(mesh):
    def program(source, name, args, launch, expected, **options):
        return lambda *args: loopax.kernel_call(source, name, expected, *args, **launch, **options), *args

    cases = classic_cases()
    programs = {
        name: program(DATA / "classics.cu", name, *case, kernel_type="cuda") for name, case in cases.items()
    }
    programs["ptx saxpy"] = program(DATA / "saxpy.ptx", "saxpy", *cases["saxpy"])
    programs["ptx sum"] = program(DATA / "saxpy.ptx", "sum", *cases["sum"])
    saxpy, n, a, x, y = programs["saxpy"]
    programs["sequential"] = jax.vmap(saxpy, (None, 0, None, None)), n, np.full(3, a), x, y
    return programs


@needs_nvrtc
@gpu_free.needs_gpu_compiler
def test_xla_compiles_each_to_one_launch():
    for name, program in gpu_free.compile_for_gpu(gpu_programs).items():
        assert len(program.launches) == 1, name
        assert program.launches[0] in program.thunks


@gpu_free.needs_ptxas
@pytest.mark.parametrize("name", classic_cases())
def test_bridged_kernels_assemble_and_keep_parameters_in_registers(name):
    source = DATA / "classics.nvcc.ptx"
    args, launch, expected = classic_cases()[name]
    ptx = launched_ptx(lambda *a: loopax.kernel_call(source, name, expected, *a, **launch), *args)
    log = gpu_free.assemble(ptx, "sm_90")
    assert log.count(" 0 bytes stack frame") == log.count("stack frame") >= len(parse(ptx).entries)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cuda_math_library(features, dtype):
    x = np.linspace(0.11, 5.3, 32).astype(dtype)
    w, special = x.astype("f8"), scipy.special
    expected = [
        np.exp(w),
        np.log(w),
        np.sin((x * 100000).astype("f8")),
        np.tan(w),
        w**w,
        np.tanh(w),
        special.erf(w),
    ]
    expected += [np.arctan2(w, -2), np.cbrt(w), special.gammaln(w), np.fmod(x * 1000, 7), w**-0.5]
    with jax.enable_x64():
        found = run(features, f"math{dtype[-2:]}", array((32, 12), dtype), x, block_dims=32)
    np.testing.assert_allclose(found.T, expected, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).eps)


def test_16_bit_floats(each_build):
    x = np.linspace(-300, 3, 64).astype("f2")
    y = np.linspace(0, 1e9, 32).astype(jnp.bfloat16)
    out, roots, total = run(each_build, "halves", (x, y, array((2,), "f2")), x, y, block_dims=32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, x * x + x)
    np.testing.assert_array_equal(roots, np.sqrt(y.astype("f4")).astype(jnp.bfloat16))
    assert total.tolist() == [32, 0]


def test_vector_loads(features):
    x = integers(99, (5, 4), "f4")
    np.testing.assert_array_equal(run(features, "vectors", x, x, block_dims=5), x[:, ::-1])


def test_each_thread_keeps_its_local_array_across_a_barrier(each_build):
    x = integers(2000, (40, 17), "i2") - 1000
    np.testing.assert_array_equal(run(each_build, "sort_locally", x, x, 17, block_dims=40), np.sort(x))


def test_recursion(each_build):
    assert run(each_build, "recurse", array(4, "i4"), 7, block_dims=4).tolist() == [13, 21, 34, 55]
    with on_the_cpu(), pytest.raises(RUN_TIME_ERRORS, match="recurses more than"):
        run(each_build, "recurse", array(4, "i4"), 10**6, block_dims=4)


def test_virtual_functions(each_build):
    assert run(each_build, "dispatch", array(6, "i4"), block_dims=6).tolist() == [0, 0, 4, 4, 16, 12]


def test_variables_that_point_to_variables(features):
    assert run(features, "globals", array(4, "i4"), block_dims=4).tolist() == [2, 3, 5, 7]


def test_votes_and_shuffles(each_build):
    x = np.concatenate([integers(4, 32, "i4"), integers(3, 32, "i4")])
    found = run(each_build, "votes", array((64, 8), "u4"), x, block_dims=64)
    for t in range(64):
        lane, warp = t % 32, x[t - t % 32 :][:32].tolist()
        assert found[t].tolist() == [
            sum(1 << i for i, v in enumerate(warp) if v > 1),
            all(v < 3 for v in warp) + 2 * (3 in warp),
            sum(1 << i for i, v in enumerate(warp) if v == x[t]),
            warp[lane ^ 5],
            warp[lane // 8 * 8 + 3],
            warp[lane + 3 if lane % 16 < 13 else lane],
            (x == 1).sum() + 3000,
            warp[1 if lane % 2 else 2],
        ]


def test_cooperative_groups(features):
    x = integers(99, 64, "i4")
    np.testing.assert_array_equal(
        run(features, "tiles", array(8, "i4"), x, block_dims=64), x.reshape(8, 8).sum(1)
    )


def test_atomics_across_blocks(features):
    results = array(5, "i4"), array(2, "u4"), array(())
    out, wide, total = run(features, "atomics", results, grid_dims=41, block_dims=50)
    assert out.tolist() == [2049, -2049, np.bitwise_xor.reduce(np.arange(2050) ** 2), 50, 50]
    assert (wide.tolist(), total) == ([2050, 4100], 4100)


def test_the_last_block_sees_the_others(features):
    results = array(500, "i4"), array((), "u4"), array((), "i4")
    assert run(features, "last_block", results, grid_dims=500, block_dims=1)[2] == 500 * 501 // 2


def test_a_block_may_spin_on_an_earlier_one(features):
    assert run(features, "chain", array(3000, "i4"), grid_dims=3000, block_dims=1)[-1] == 6000


def test_a_thread_may_spin_on_a_later_one(features):
    assert run(features, "relay", array((), "i4"), block_dims=128) == 3210


def test_volatile_accesses_keep_a_warp_in_step(features):
    x = integers(99, 64, "i4")
    with on_the_cpu():
        assert run(features, "in_step", array((), "i4"), x, block_dims=64) == x.sum()


def test_printf_and_assert(each_build, capfd):
    def talk(n):
        def program():
            loopax.kernel_call(each_build, "talk", (), n, block_dims=1, has_side_effect=True)
            return jnp.zeros(())

        with on_the_cpu():
            jax.jit(program)().block_until_ready()

    talk(2)
    assert capfd.readouterr().out == "-2| 0.25|text|1099511627776|c|0xff|100%\n"
    with pytest.raises(RUN_TIME_ERRORS, match=r"the assertion `n < 10` is false \(features.cu:\d+\)"):
        talk(10)
        jax.effects_barrier()


def test_numba():
    """Numba passes an array as two unused pointers, its size, item size, data, shape and strides."""
    x, out = integers(9, (6, 150), "f4"), np.zeros(3, "f4")
    args = 0, 0, x.size, 4, x, *x.shape, *x.strides, 2, 0, 0, 3, 4, 3, 4
    ptx = limit_version((DATA / "numba.ptx").read_text(), (8, 0))  # for older drivers
    found = run(ptx, "__main__::row_norms", out, *args, output_indices=[14], grid_dims=6, block_dims=64)
    np.testing.assert_allclose(found, np.log(np.linalg.norm(x, axis=1)).reshape(3, 2).sum(1), rtol=1e-6)


LLVM_KERNEL = """
@table = internal addrspace(4) constant [3 x double] [double 0.5, double 1.5, double -2.0]

define internal {i8, half} @split(i64 %n, float %x) noinline {
  %quotient = sdiv i64 %n, 7
  %byte = trunc i64 %quotient to i8
  %half = fptrunc float %x to half
  %first = insertvalue {i8, half} poison, i8 %byte, 0
  %both = insertvalue {i8, half} %first, half %half, 1
  ret {i8, half} %both
}

define ptx_kernel void @k(i64 %n, float %x, i16 %unsigned, ptr %out) {
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %both = call {i8, half} @split(i64 %n, float %x)
  %byte = extractvalue {i8, half} %both, 0
  %half = extractvalue {i8, half} %both, 1
  %entry = getelementptr double, ptr addrspace(4) @table, i32 %t
  %a = load double, ptr addrspace(4) %entry
  %b = sitofp i8 %byte to double
  %c = fpext half %half to double
  %d = uitofp i16 %unsigned to double
  %fused = call double @llvm.fma.f64(double %a, double %b, double %c)
  %sum = fadd double %fused, %d
  %single = fptrunc double %sum to float
  %old = atomicrmw fadd ptr %out, float %single seq_cst
  ret void
}
"""


@pytest.mark.parametrize("level", [0, 3])
def test_llvm(level):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_75", opt=level)
    module = llvm.parse_assembly(LLVM_KERNEL)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    n = -(7 * 2**40 + 7 * 3)
    assert run(machine.emit_assembly(module), "k", array(()), n, 2049.0, 60000, block_dims=2) == 2 * (
        -3 + 2048 + 60000
    )
