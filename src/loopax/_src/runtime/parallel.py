"""A parallel-for on XLA's thread pool, as native code.

Note [Sharing a job]
The caller starts alone, with the job on its stack, and recruits helpers once the work that remains looks
long enough, by the estimate or by the clock. The job then moves to the heap and is reference-counted,
because a busy pool may start a helper long after the call has returned. Such a helper finds no chunk and
touches nothing else. The caller waits only for helpers that have started, so it cannot deadlock.

The shared chunks lie in one stretch for each thread. A thread starts on the stretch that its core picks, and
then helps with the others. So a core meets the same data in each step of a simulation, still in its cache.
If a chunk may wait for an earlier one, that could leave every thread waiting for a chunk that none has
started. Such a job is `in_order`, and has a single stretch.

A failure stops only the chunks after it, so the lowest failing chunk is always seen.
"""

import ctypes
import sys
import time
from ctypes import c_char, c_int64

from loopax._src.base import abi
from loopax._src.runtime import xla
from loopax._src.runtime.words import Code, Module, Record, Word, layout

ALIGNMENT = 64
STACK_BYTES = 16384  # more comes from the heap: XLA's threads may have small stacks
HELPER_NS = 15_000  # the work that pays for waking one more thread
SPIN_NS = 2_000_000  # how long the caller waits for helpers before it starts to sleep
NAP_US = 50
CLOCK = time.CLOCK_MONOTONIC
COARSE_CLOCK = 6 if sys.platform == "linux" else CLOCK  # ticks every few ms, and is far cheaper to read
FAILED, NO_MEMORY = 1, 2
MOST_STRETCHES = 64

_Message = c_char * abi.MESSAGE_BYTES
_FloatEnvironment = c_int64 * 8  # room for any system's fenv_t

Worker = layout("Worker", scratch=c_int64, tape=c_int64, tape_bytes=c_int64, message=_Message)
Job = layout(
    "Job",
    task=c_int64,  # int task(context, chunk, Worker*), which gives 0 or FAILED
    context=c_int64,
    chunks=c_int64,
    scratch_bytes=c_int64,
    threads=c_int64,
    in_order=c_int64,
    expected_ns=c_int64,
    clock=c_int64,  # what the caller reads while it is alone
    # Results
    status=c_int64,
    busy_ns=c_int64,  # over all threads
    message=_Message,
    # State
    next=c_int64,  # the first chunk that the caller has not run alone
    stretches=c_int64,
    claimed=c_int64 * MOST_STRETCHES,  # how many chunks of each
    is_drained=c_int64,
    failed_chunk=c_int64,
    lock=c_int64,
    active=c_int64,
    references=c_int64,
    float_environment=_FloatEnvironment,
)


def define(module: Module) -> None:
    """Defines `parallel_for(CallFrame*, Job*)`, which fills the job's results and gives its status."""
    for function in (_now, _allocate, _fail, _release, _drain, _help, _recruit, _parallel_for):
        function(module)


def _now(module: Module) -> None:
    c = Code(module, "now", 1)
    timespec = c.stack(16)
    c.call_int("clock_gettime", c.args[0], timespec)
    c.ret(timespec.load() * 1_000_000_000 + (timespec + 8).load())


def _allocate(module: Module) -> None:
    """allocate(bytes, stack): `stack` if STACK_BYTES are enough, and otherwise heap memory or null."""
    c = Code(module, "allocate", 2)
    size, stack = c.args
    with c.when((size >= 0) & (size <= STACK_BYTES)):
        c.ret(stack)
    # Aligned by hand, because glibc's aligned allocations fragment the heap of a long run.
    block = c.call("malloc", c.select(size < 0, -1, size + ALIGNMENT))
    with c.when(block == 0):
        c.ret(0)
    memory = (block + 8).round_up(ALIGNMENT)
    (memory - 8).store(block)
    c.ret(memory)


def deallocate(c: Code, memory: Word, stack: Word) -> None:
    with c.when((memory != stack) & (memory != 0)):
        c.call("free", (memory - 8).load())


def _fail(module: Module) -> None:
    """fail(Job*, chunk, status, message): keeps the failure of the lowest chunk."""
    c = Code(module, "fail", 4)
    job, (chunk, status, message) = c.args[0].view(Job), c.args[1:]
    with c.loop(lambda: job.at("lock").atomic("xchg", 1) != 0):
        c.call_int("sched_yield")
    with c.when(chunk < job["failed_chunk"]):
        job.at("failed_chunk").atomic("xchg", chunk)
        job["status"] = status
        c.call("memcpy", job.at("message"), message, abi.MESSAGE_BYTES)
    job.at("lock").atomic("xchg", 0)
    c.ret()


def _release(module: Module) -> None:
    c = Code(module, "release", 1)
    job = c.args[0].view(Job)
    with c.when(job.at("references").atomic("sub", 1) == 1):
        c.call("free", job.address)
    c.ret()


def _start_worker(c: Code) -> tuple[Record, Word]:
    worker = c.local(Worker, scratch=0, tape=0, tape_bytes=0)
    return worker, c.stack(STACK_BYTES, ALIGNMENT)


def stop_worker(c: Code, worker: Record, stack: Word) -> None:
    deallocate(c, worker["scratch"], stack)
    with c.when(worker["tape"] != 0):
        c.call("free", worker["tape"])


def _run_chunk(c: Code, job: Record, chunk: Word, worker: Record, stack: Word) -> None:
    with c.when(worker["scratch"] == 0):
        worker["scratch"] = c.call("allocate", job["scratch_bytes"], stack)
    status = c.variable(NO_MEMORY)
    with c.when(worker["scratch"] != 0):
        status.store(c.call(job["task"], job["context"], chunk, worker.address))
    with c.when(status.load() != 0):
        c.call("fail", job.address, chunk, status.load(), worker.at("message"))


def _drain(module: Module) -> None:
    """drain(Job*, Worker*, stack): runs chunks of a shared job until none is left."""
    c = Code(module, "drain", 3)
    job, worker, stack = c.args[0].view(Job), c.args[1].view(Worker), c.args[2]
    start = c.call("now", CLOCK)
    stretches, shared = job["stretches"], job["chunks"] - job["next"]
    core = c.max(c.call_int("sched_getcpu"), 0) if sys.platform == "linux" else c.word(0)
    with c.range(core, core + stretches) as turn:
        stretch = turn % stretches
        first, stop = (job["next"] + shared * k // stretches for k in (stretch, stretch + 1))
        claimed = job.at("claimed") + stretch * 8
        chunk = c.variable(first + claimed.atomic("add", 1))
        with c.loop(lambda: chunk.load() < stop):
            with c.when(chunk.load() < job.at("failed_chunk").atomic_load()):
                _run_chunk(c, job, chunk.load(), worker, stack)
            chunk.store(first + claimed.atomic("add", 1))
    job.at("is_drained").atomic("xchg", 1)
    job.at("busy_ns").atomic("add", c.call("now", CLOCK) - start)
    c.ret()


def _help(module: Module) -> None:
    """help(Job*): what a thread of the pool runs. It rounds and flushes as the caller does."""
    c = Code(module, "help", 1)
    job = c.args[0].view(Job)
    with c.when(job.at("is_drained").atomic_load() == 0):
        worker, stack = _start_worker(c)
        own_environment = c.stack(ctypes.sizeof(_FloatEnvironment))
        c.call_int("fegetenv", own_environment)
        c.call_int("fesetenv", job.at("float_environment"))
        job.at("active").atomic("add", 1)
        c.call("drain", job.address, worker.address, stack)
        job.at("active").atomic("sub", 1)
        c.call_int("fesetenv", own_environment)
        stop_worker(c, worker, stack)
    c.ret(c.call("release", job.address))


def _recruit(module: Module) -> None:
    """recruit(CallFrame*, Job*, helpers, Worker*, stack): finishes the job with helpers, if it can."""
    c = Code(module, "recruit", 5)
    frame, own, (helpers, worker, stack) = c.args[0].view(xla.CallFrame), c.args[1].view(Job), c.args[2:]
    own.set(stretches=c.select(own["in_order"] != 0, 1, c.min(helpers + 1, MOST_STRETCHES)), is_drained=0)
    c.call("memset", own.at("claimed"), 0, Job.claimed.size)
    job = c.call("malloc", ctypes.sizeof(Job)).view(Job)
    with c.when(job.address == 0):
        c.call("drain", own.address, worker, stack)
        own["next"] = own["chunks"]
        c.ret()
    c.call("memcpy", job.address, own.address, ctypes.sizeof(Job))
    job.set(active=0, references=helpers + 1)
    c.call_int("fegetenv", job.at("float_environment"))
    with c.range(0, helpers):
        task = c.address_of("help")
        error, _ = xla.emit_call(frame, "ThreadPool_Schedule", ctx=frame["ctx"], task=task, data=job.address)
        with c.when(error != 0):
            xla.emit_call(frame, "Error_Destroy", error=error)
            c.call("release", job.address)
    c.call("drain", job.address, worker, stack)
    start = c.call("now", CLOCK)
    with c.loop(lambda: job.at("active").atomic_load() != 0):
        c.call_int("sched_yield")
        with c.when(c.call("now", CLOCK) - start > SPIN_NS):
            c.call_int("usleep", NAP_US)
    own.set(next=job["chunks"], status=job["status"], busy_ns=job.at("busy_ns").atomic_load())
    with c.when(job["status"] != 0):
        c.call("memcpy", own.at("message"), job.at("message"), abi.MESSAGE_BYTES)
    c.ret(c.call("release", job.address))


def _parallel_for(module: Module) -> None:
    c = Code(module, "parallel_for", 2)
    frame, job = c.args[0], c.args[1].view(Job)
    chunks = job["chunks"]
    job.set(status=0, busy_ns=0, next=0, failed_chunk=chunks, lock=0)
    worker, stack = _start_worker(c)
    shareable = (chunks > 1) & (job["threads"] > 1)
    start = c.variable(0)
    with c.when(shareable):
        start.store(c.call("now", job["clock"]))
    with c.loop(lambda: (job["next"] < chunks) & (job["status"] == 0)):
        chunk = job["next"]
        with c.when(shareable & (c.max(job["expected_ns"], job["busy_ns"] * chunks) >= 2 * HELPER_NS)):
            left = chunks - chunk
            chunk_ns = c.max(job["expected_ns"] // chunks, job["busy_ns"] // c.max(chunk, 1))
            helpers = c.min(c.min(job["threads"], left), chunk_ns * left // HELPER_NS) - 1
            with c.when(helpers > 0):
                c.call("recruit", frame, job.address, helpers, worker.address, stack)
        with c.when(job["next"] < chunks):
            job["next"] = chunk + 1
            _run_chunk(c, job, chunk, worker, stack)
            with c.when(shareable):
                job["busy_ns"] = c.call("now", job["clock"]) - start.load()
    stop_worker(c, worker, stack)
    c.ret(job["status"])
