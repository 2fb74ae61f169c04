"""Forks and kept memory, driven by hand-written modules."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from support.payloads import forking, payload

from loopax._src.base.abi import WRITTEN
from loopax._src.runtime import cpu, memory
from loopax._src.runtime.cores import cores
from loopax._src.runtime.handler import HANDLER

RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
HEAVY = 10**9

needs_two_cores = pytest.mark.skipif(cores() < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        yield


def forker(task, size, declarations=""):
    """Runs `forking(task)`, whose result is `size` words that start as zeros, in a row for each unit."""
    code = forking(task, size, declarations)

    @jax.jit
    def launch(request, x):
        return cpu.launch(code, [jax.ShapeDtypeStruct((len(request), size), np.int64)], request, x)[0]

    def run(count, cost=HEAVY, scratch_bytes=0, steps=1, units=1, x=0):
        with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():  # on any thread
            request = np.array([[steps, count, cost, scratch_bytes]] * units, np.int64)
            return np.asarray(launch(request, np.asarray(x)))

    return run


# Each step must see all that the one before wrote, also at the far end, which another thread had.
MIRROR = """
  %half = and i64 %step, 1
  %other = xor i64 %half, 1
  %last = sub i64 %count, 1
  %far = sub i64 %last, %i
  %p = getelementptr [2 x i64], ptr %out, i64 %far, i64 %other
  %q = getelementptr [2 x i64], ptr %out, i64 %i, i64 %half
  %seen = load i64, ptr %p
  %old = load i64, ptr %q
  %twice = shl i64 %seen, 1
  %sum = sub i64 %twice, %old
  %new = add i64 %sum, 2
  store i64 %new, ptr %q
  ret i32 0
"""
MOST = 20_003
mirror = forker(MIRROR, 2 * MOST)


def check_mirror(count, steps, **options):
    """Step k leaves (k + 1)(k + 2) everywhere, only if each iteration runs once and after the last step."""
    expected = np.zeros((MOST, 2), np.int64)
    for step in range(steps)[-2:]:
        expected[: max(count, 0), step % 2] = (step + 1) * (step + 2)
    assert (mirror(count, steps=steps, **options) == expected.ravel()).all()


@pytest.mark.parametrize("cost", [-5, 0, 5000, HEAVY, 2**63 - 1])
@pytest.mark.parametrize("count", [-1, 0, 1, 2, 7, 65, MOST])
def test_each_fork_runs_every_iteration_once_and_joins(count, cost):
    check_mirror(count, 300, cost=cost)


def test_forks_from_a_threaded_launch():
    check_mirror(MOST, 20, units=5)


def test_concurrent_calls_fork():
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda k: check_mirror(MOST - k, 200, scratch_bytes=k << 12), range(24)))


# Iterations from `x[0]` on wait, for 10 s at most, until two of them are running in the same step.
# They note -1 if they stay alone, and otherwise the sum of two subnormals.
MEET = """
  %from = load i64, ptr %x
  %early = icmp slt i64 %i, %from
  br i1 %early, label %sleep, label %arrive
sleep:
  call i32 @usleep(i32 2000)
  ret i32 0
arrive:
  %arrived = getelementptr [2 x i64], ptr %out, i64 %step, i64 0
  atomicrmw add ptr %arrived, i64 1 seq_cst
  br label %wait
wait:
  %tries = phi i32 [0, %arrive], [%more, %wait]
  %more = add i32 %tries, 1
  call i32 @usleep(i32 100)
  %here = load atomic i64, ptr %arrived seq_cst, align 8
  %alone = icmp slt i64 %here, 2
  %patient = icmp slt i32 %tries, 50000
  %again = and i1 %alone, %patient
  br i1 %again, label %wait, label %leave
leave:
  %second = getelementptr double, ptr %x, i64 1
  %subnormal = load volatile double, ptr %second
  %doubled = fadd double %subnormal, %subnormal
  %bits = bitcast double %doubled to i64
  %note = select i1 %alone, i64 -1, i64 %bits
  %slot = getelementptr [2 x i64], ptr %out, i64 %step, i64 1
  atomicrmw or ptr %slot, i64 %note seq_cst
  ret i32 0
"""


def meeting():
    run = forker(MEET, 2, "declare i32 @usleep(i32)")
    return lambda count, first, cost: not run(count, cost, x=[first, 1])[0, 1]


@needs_two_cores
@pytest.mark.parametrize(("count", "first", "cost"), [(2, 0, HEAVY), (8, 1, 1)])
def test_long_forks_get_threads_that_flush_alike(count, first, cost):
    assert meeting()(count, first, cost)


@needs_two_cores
def test_a_site_remembers_that_a_task_was_underestimated():
    meets = meeting()
    meets(2, 2, 1)
    assert meets(2, 0, 1)


# Notes the thread and the chunk's length.
WHO = """
  %thread = call i64 @pthread_self()
  %length = sub i64 %end, %begin
  %p = getelementptr [2 x i64], ptr %out, i64 %i, i64 0
  %q = getelementptr [2 x i64], ptr %out, i64 %i, i64 1
  store i64 %thread, ptr %p
  store i64 %length, ptr %q
  ret i32 0
"""


def test_a_tiny_fork_is_one_chunk_whatever_its_estimate():
    run = forker(WHO, 32, "declare i64 @pthread_self()")
    # A pause of the thread makes the task look long for some steps.
    assert any((run(16, cost=10_000, steps=1000)[0, 1::2] == 16).all() for _ in range(20))


def test_a_threaded_launch_runs_its_forks_in_one_chunk():
    assert (forker(WHO, 32, "declare i64 @pthread_self()")(16, units=3)[:, 1::2] == 16).all()


FAIL = """
  %lowest = load i64, ptr %x
  %fails = icmp sge i64 %i, %lowest
  br i1 %fails, label %fail, label %pass
fail:
  %message = getelementptr i8, ptr %worker, i64 24
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %message, i64 1024, ptr @format, i64 %i)
  ret i32 -7
pass:
  ret i32 0
"""
FORMAT = 'declare i32 @snprintf(ptr, i64, ptr, ...)\n@format = constant [12 x i8] c"%ld failed.\\00"'


@pytest.mark.parametrize(("count", "units"), [(10, 1), (100_000, 1), (1000, 4)])
def test_the_lowest_failure_is_raised_and_the_next_call_works(count, units):
    run = forker(FAIL, 1, FORMAT)
    for lowest in [0, count // 2 - 1, count // 2, count - 1] * 5:
        with pytest.raises(RUNTIME_ERRORS, match=f" {lowest} failed"):
            run(count, count, units=units, x=lowest)
        run(count, count, units=units, steps=30, x=count)


# Fills its scratch and tape, and notes whether they or the worker are another's, or misaligned.
MEMORY = """
  %scratch = load ptr, ptr %worker
  %mark = trunc i64 %i to i8
  call void @llvm.memset.p0.i64(ptr %scratch, i8 %mark, i64 %scratch_bytes, i1 true)
  %tape.at = getelementptr i8, ptr %worker, i64 8
  %size.at = getelementptr i8, ptr %worker, i64 16
  %tape = load ptr, ptr %tape.at
  %grown = call ptr @realloc(ptr %tape, i64 4096)
  store ptr %grown, ptr %tape.at
  store i64 4096, ptr %size.at
  call void @llvm.memset.p0.i64(ptr %grown, i8 %mark, i64 4096, i1 true)
  call i32 @sched_yield()
  %kept = load volatile i8, ptr %scratch
  %taped = load volatile i8, ptr %grown
  %changed = xor i8 %kept, %mark
  %retaped = xor i8 %taped, %mark
  %address = ptrtoint ptr %scratch to i8
  %low = and i8 %address, 63
  %parents = load ptr, ptr %parent
  %same = icmp eq ptr %scratch, %parents
  %shared = zext i1 %same to i8
  %a = or i8 %changed, %retaped
  %b = or i8 %low, %shared
  %wrong = or i8 %a, %b
  atomicrmw or ptr %out, i8 %wrong seq_cst
  ret i32 0
"""
REALLOC = "declare ptr @realloc(ptr, i64)"
using_memory = forker(MEMORY, 1, f"{REALLOC}\ndeclare i32 @sched_yield()")


@pytest.mark.parametrize("scratch_bytes", [1, 16384, 16385, 1 << 20])
@pytest.mark.parametrize(("count", "units"), [(1, 1), (9, 1), (3, 3)])
def test_each_task_has_its_own_memory_in_concurrent_calls(count, units, scratch_bytes):
    with ThreadPoolExecutor(4) as pool:
        notes = pool.map(lambda _: using_memory(count, HEAVY, scratch_bytes, 2, units), range(8))
        assert not np.any(list(notes))


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("scratch_bytes", [2**55, 2**63 - 1, -1])
def test_a_failed_allocation_raises(scratch_bytes, count):
    with pytest.raises(RUNTIME_ERRORS, match="could not allocate"):
        using_memory(count, scratch_bytes=scratch_bytes)


def one_unit(body, **options):
    code = payload(body, "x out", [WRITTEN], **options)
    return lambda x: int(cpu.launch(code, [jax.ShapeDtypeStruct((), np.int64)], np.int64([x]))[0])


# Gives what the scratch held, and leaves `x` there.
SWAP = """
  %scratch = load ptr, ptr %worker
  %old = load volatile i64, ptr %scratch
  %new = load i64, ptr %x
  store i64 %new, ptr %scratch
  store i64 %old, ptr %out
  ret i32 0
"""


def test_scratch_is_kept_between_calls():
    swap = one_unit(SWAP, scratch_bytes=40 << 20)  # malloc would map this afresh
    swap(12345)
    assert swap(0) == 12345


def test_kept_memory_has_a_cap():
    HANDLER.free_kept_memory()
    sizes = [memory.KEPT_BYTES * tenths // 10 for tenths in (3, 4, 5, 11)]
    for size in sizes:
        one_unit(SWAP, scratch_bytes=size)(0)
    assert sizes[1] + sizes[2] <= HANDLER.free_kept_memory() <= memory.KEPT_BYTES


def test_a_tape_is_kept_between_calls():
    body = """
      %tape.at = getelementptr i8, ptr %worker, i64 8
      %size.at = getelementptr i8, ptr %worker, i64 16
      %tape = load ptr, ptr %tape.at
      %old = load i64, ptr %size.at
      store i64 %old, ptr %out
      %size = load i64, ptr %x
      %grown = call ptr @realloc(ptr %tape, i64 %size)
      store ptr %grown, ptr %tape.at
      store i64 %size, ptr %size.at
      ret i32 0
    """
    resize = one_unit(body, declarations=REALLOC)
    resize(100_000)
    assert resize(200_000) == 100_000


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_large_scratch_asks_for_huge_pages():
    body = "%scratch = load i64, ptr %worker\nstore i64 %scratch, ptr %out\nret i32 0"
    address, inside = one_unit(body, scratch_bytes=48 << 20)(0), False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, *values = line.split()
        if not key.endswith(":"):
            low, high = (int(bound, 16) for bound in key.split("-"))
            inside = low <= address < high
        elif inside and key == "VmFlags:":
            flags = values
    assert "hg" in flags
