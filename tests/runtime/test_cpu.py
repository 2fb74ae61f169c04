"""The handler, driven by hand-written modules."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.payloads import double, payload, total

from loopax._src.base.abi import SUMMED, WRITTEN, ZEROED
from loopax._src.runtime import cpu
from loopax._src.runtime.cores import cores

Shape = jax.ShapeDtypeStruct
RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
HEAVY = 10**9

needs_two_cores = pytest.mark.skipif(cores() < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def launcher(code, result, **options):
    jitted = jax.jit(lambda *operands: cpu.launch(code, [result], *operands, **options)[0])
    return lambda *operands: np.asarray(jitted(*operands))


@pytest.mark.parametrize("cost", [0, HEAVY, 2**62])
@pytest.mark.parametrize("size", [0, 1, 7, 100_003])
def test_every_unit_runs_once(size, cost):
    x = np.arange(size, dtype=np.int32)
    count = launcher(total("i32", cost=cost), Shape((), np.int32))
    for _ in range(3):
        assert count(x) == x.sum(dtype=np.int32)


@pytest.mark.parametrize("optimise", [False, True])
def test_written_results(optimise):
    x = np.arange(50_001, dtype=np.float32)
    np.testing.assert_array_equal(launcher(double(optimise=optimise), x)(x), 2 * x)


def test_the_full_pipeline_vectorises():
    assert cpu.vector_bits() in (128, 256, 512)
    assert re.search(r"addps|fadd\s+v\d+\.4s", cpu.assembly(double(optimise=True)))


@pytest.mark.parametrize("mode", [ZEROED, SUMMED])
@pytest.mark.parametrize(("units", "size"), [(0, 5), (3, 5), (3, 1_000_003)])
def test_results_are_zeroed(mode, units, size):
    zeros = launcher(payload("ret i32 0", "x dirt out", [mode]), Shape((size,), np.float32), aliases={1: 0})
    assert not zeros(np.ones(units), np.full(size, np.nan, np.float32)).any()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, jnp.bfloat16, np.complex64])
def test_zeroing_knows_each_item_size(dtype):
    dirt = np.ones((3, 5), dtype)
    zeros = launcher(payload("ret i32 0", "x out", [ZEROED]), dirt, aliases={0: 0})
    assert not zeros(dirt).any()


def test_an_aliased_written_result_is_left_alone():
    x = jnp.arange(5.0)
    np.testing.assert_array_equal(launcher(payload("ret i32 0", "x out", [WRITTEN]), x, aliases={0: 0})(x), x)


SCATTER = """
  %p = getelementptr i32, ptr %index, i64 %i
  %k = load i32, ptr %p
  %q = getelementptr TYPE, ptr %out, i32 %k
  %old = load TYPE, ptr %q
  %new = ADD TYPE %old, ONE
  store TYPE %new, ptr %q
  %n = load i32, ptr %count
  %m = add i32 %n, 1
  store i32 %m, ptr %count
  ret i32 0
"""


@pytest.mark.parametrize("bins", [19, 300_001])
@pytest.mark.parametrize(
    ("dtype", "type_"), [("f4", "float"), ("f8", "double"), ("u4", "i32"), ("i8", "i64")]
)
def test_summed_histograms(dtype, type_, bins):
    add, one = ("fadd", "1.0") if dtype[0] == "f" else ("add", "1")
    body = SCATTER.replace("TYPE", type_).replace("ADD", add).replace("ONE", one)
    code = payload(body, "index out count", [SUMMED, SUMMED], cost=10_000)
    index = np.random.default_rng(0).integers(bins, size=5000, dtype=np.int32)
    index[-1] = bins - 1
    with jax.enable_x64():
        histogram, count = cpu.launch(code, [Shape((bins,), dtype), Shape((), np.int32)], index)
    np.testing.assert_array_equal(histogram, np.bincount(index, minlength=bins))
    assert count == len(index)


@pytest.mark.parametrize("cost", [0, 1000])
def test_sums_repeat_bit_for_bit_under_any_load(cost):
    x = np.random.default_rng(0).normal(size=200_000).astype(np.float32)
    add = launcher(total(cost=cost), Shape((), np.float32))
    with ThreadPoolExecutor(4) as pool:
        sums = {result.tobytes() for result in pool.map(add, [x] * 100)}
    assert sums == {launcher(total(cost=cost), Shape((), np.float32))(x).tobytes()}
    np.testing.assert_allclose(add(x), x.sum(dtype=np.float64), atol=0.05)


# Each unit from `%first` on waits, for 10 s at most, until two of them are running. It counts if so.
MEET = """
  %from = load i64, ptr %first
  %early = icmp slt i64 %i, %from
  br i1 %early, label %sleep, label %arrive
sleep:
  call i32 @usleep(i32 2000)
  ret i32 0
arrive:
  atomicrmw add ptr %arrived, i32 1 seq_cst
  br label %wait
wait:
  %tries = phi i32 [0, %arrive], [%more, %wait]
  %more = add i32 %tries, 1
  call i32 @usleep(i32 100)
  %here = load atomic i32, ptr %arrived seq_cst, align 4
  %alone = icmp slt i32 %here, 2
  %patient = icmp slt i32 %tries, 100000
  %again = and i1 %alone, %patient
  br i1 %again, label %wait, label %leave
leave:
  %subnormal = load volatile float, ptr %x
  %doubled = fadd float %subnormal, %subnormal
  %slot = getelementptr float, ptr %out, i64 %i
  %note = select i1 %alone, float -1.0, float %doubled
  store float %note, ptr %slot
  ret i32 0
"""


@needs_two_cores
@pytest.mark.parametrize(
    ("mode", "units", "first", "cost"), [(ZEROED, 2, 0, HEAVY), (SUMMED, 2, 0, HEAVY), (ZEROED, 64, 1, 1)]
)
def test_long_jobs_get_threads_that_flush_alike(mode, units, first, cost):
    code = payload(
        MEET, "x first arrived out", [ZEROED, mode], cost=cost, declarations="declare i32 @usleep(i32)"
    )
    x = np.full(units, 1e-40, np.float32)
    _, notes = cpu.launch(code, [Shape((), np.int32), x], x, np.array([first, 0], np.int32))
    assert not np.asarray(notes).view(np.int32).any()


@needs_two_cores
@pytest.mark.parametrize("mode", [ZEROED, SUMMED])
def test_a_site_remembers_that_it_was_underestimated(mode):
    code = payload(MEET, "x first arrived out", [ZEROED, mode], declarations="declare i32 @usleep(i32)")
    x = np.zeros(2, np.float32)
    meet = jax.jit(lambda first: cpu.launch(code, [Shape((), np.int32), x], x, first)[1])
    meet(np.array([2, 0], np.int32)).block_until_ready()
    assert not np.asarray(meet(np.array([0, 0], np.int32))).any()


FAIL = """
  %p = getelementptr i8, ptr %bad, i64 %i
  %flag = load i8, ptr %p
  %fails = icmp ne i8 %flag, 0
  br i1 %fails, label %fail, label %pass
fail:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %message, i64 1024, ptr @format, i64 %i)
  ret i32 7
pass:
  ret i32 0
"""


def failing(text="unit %ld failed", **options):
    size = len(text) - 2 * text.count("\\") + 1
    declarations = (
        f'declare i32 @snprintf(ptr, i64, ptr, ...)\n@format = constant [{size} x i8] c"{text}\\00"'
    )
    return launcher(payload(FAIL, "bad out", [SUMMED], declarations=declarations, **options), Shape((), "f4"))


@pytest.mark.parametrize("cost", [0, HEAVY])
def test_the_lowest_failure_is_raised_and_the_next_call_works(cost):
    run, units = failing(cost=cost), np.arange(100_000)
    for lowest in [0, 49_999, 50_000, 99_999] * 5:
        with pytest.raises(RUNTIME_ERRORS, match=f"unit {lowest} failed"):
            run(units >= lowest)
        assert run(units < 0) == 0


def test_a_message_that_was_cut_inside_a_character_still_arrives():
    with pytest.raises(RUNTIME_ERRORS, match="unit 0 failed"):
        failing("unit %ld failed " + "\\F0\\9F\\90\\8D" * 300)(np.ones(1, bool))


# Fills the scratch, grows the tape, and fails if the scratch is misaligned or shared.
MEMORY = """
  %scratch = load ptr, ptr %worker
  %mark = trunc i64 %i to i8
  call void @llvm.memset.p0.i64(ptr %scratch, i8 %mark, i64 BYTES, i1 true)
  %tape.at = getelementptr i8, ptr %worker, i64 8
  %size.at = getelementptr i8, ptr %worker, i64 16
  %tape = load ptr, ptr %tape.at
  %size = load i64, ptr %size.at
  %larger = add i64 %size, 8
  %grown = call ptr @realloc(ptr %tape, i64 %larger)
  store ptr %grown, ptr %tape.at
  store i64 %larger, ptr %size.at
  %kept = load volatile i8, ptr %scratch
  %changed = xor i8 %kept, %mark
  %address = ptrtoint ptr %scratch to i8
  %low = and i8 %address, 63
  %wrong = or i8 %low, %changed
  %slot = getelementptr i8, ptr %out, i64 %i
  store i8 %wrong, ptr %slot
  ret i32 0
"""


def using_memory(scratch_bytes):
    body = MEMORY.replace("BYTES", str(scratch_bytes))
    declarations = "declare ptr @realloc(ptr, i64)"
    return payload(
        body, "x out", [WRITTEN], cost=HEAVY, scratch_bytes=scratch_bytes, declarations=declarations
    )


@pytest.mark.parametrize("units", [1, 200])
@pytest.mark.parametrize("scratch_bytes", [1, 16384, 16385, 3 << 20])
def test_each_worker_has_its_own_aligned_scratch(scratch_bytes, units):
    x = np.ones(units, np.int8)
    assert not launcher(using_memory(scratch_bytes), x)(x).any()


@pytest.mark.parametrize("scratch_bytes", [2**60, 2**63 - 1, -1])
def test_a_failed_allocation_raises(scratch_bytes):
    x = np.ones(200, np.int8)
    with pytest.raises(RUNTIME_ERRORS, match="could not allocate"):
        launcher(using_memory(scratch_bytes), x)(x)


@pytest.mark.parametrize("optimise", [False, True])
def test_only_the_module_decides_what_is_fused(optimise):
    body = """
      %a = load float, ptr %x
      %square = fmul float %a, %a
      %apart = fadd float %square, -1.0
      %fused = call float @llvm.fma.f32(float %a, float %a, float -1.0)
      %second = getelementptr float, ptr %out, i64 1
      store float %apart, ptr %out
      store float %fused, ptr %second
      ret i32 0
    """
    a = np.float32([1 + 2**-12])
    got = launcher(payload(body, "x out", [WRITTEN], optimise=optimise), Shape((2,), np.float32))(a)
    assert got.tolist() == [2**-11, 2**-11 + 2**-24]


def test_a_module_may_need_the_compilers_library():
    body = """
      %wide = load i128, ptr %x, align 4
      %value = sitofp i128 %wide to float
      store float %value, ptr %out
      ret i32 0
    """
    got = launcher(payload(body, "x out", [WRITTEN]), Shape((), np.float32))(np.int32([[0, 0, 1, 0]]))
    assert got == 2.0**64


def test_threads_compile_and_call_at_once():
    x = np.arange(1000, dtype=np.float32)
    with ThreadPoolExecutor(8) as pool:
        for got in pool.map(lambda cost: launcher(double(cost=cost), x)(x), range(100, 124)):
            np.testing.assert_array_equal(got, 2 * x)
