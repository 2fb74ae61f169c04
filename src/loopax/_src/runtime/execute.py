"""The handler's execute stage, as native code: it turns an XLA call into runs of a payload's units.

Note [Repeatable sums]
With a summed result, chunk k adds into copy k, and the copies are added in order. Copy 0 is the result
itself. The number of chunks then depends only on the plan, the results' sizes and the thread count. The
clock decides no more than which thread runs a chunk.

Note [Measured time]
A plan's cost is far off for data-dependent loops, so it only steers the first call. A site then remembers
how long its calls take. The memory fades by halves, which keeps threads at work when long and short calls
alternate. A tiny call cannot afford the precise clock and reads the coarse one. That ticks during a call in
proportion to the call's length, and a tick has the next call timed precisely.
"""

import ctypes
from ctypes import c_int64

from loopax._src.base import abi
from loopax._src.runtime import parallel, xla
from loopax._src.runtime.parallel import ALIGNMENT, STACK_BYTES, Job
from loopax._src.runtime.words import Code, Layout, Module, Record, Word, layout

TINY_NS, TINY_CHUNKS = 4_000, 4
CHUNK_NS = 4_000  # the shortest chunk worth claiming
MIN_CHUNKS, CHUNKS_PER_THREAD = 16, 64
COPIES_PER_THREAD = 8
COPIES_BYTES = 32 << 20  # past this, each thread gets one copy at most
COPY_NS, BYTES_PER_NS = 30, 4  # the cost of zeroing and adding a copy
SPARE_NS = 10_000  # what any call may spend on copies, in case its cost is underestimated
BLOCK_BYTES = 1 << 17  # large results are zeroed and added in blocks, in parallel
MAX_NS = 1 << 50  # estimates are clamped, so that products of them do not overflow

# XLA's types that can be summed, and LLVM's names for them.
_SUMMED_AS = {
    xla.S32: "i32",
    xla.U32: "i32",
    xla.S64: "i64",
    xla.U64: "i64",
    xla.F32: "float",
    xla.F64: "double",
}


def _words(name: str, fields: str) -> Layout:
    return layout(name, **dict.fromkeys(fields.split(), c_int64))


# One place in a compiled program that calls a payload. Its shapes never change.
# `releases` points to a counter: see Note [Freeing machine code].
Site = _words("Site", "plan run modes in_order cores measured_ns releases")
Buffer = _words("Buffer", "data dims")
Plan = _words("Plan", "units cost scratch_bytes")
# `offset` is the place of a summed result within each copy.
Result = _words("Result", "mode dtype data bytes offset")
Call = _words(
    "Call", "frame run buffers operands results result_count units chunks threads copies copy_bytes"
)
Blocks = _words("Blocks", "call result")


def define(module: Module) -> None:
    """Defines `XLA_FFI_Error* execute(XLA_FFI_CallFrame*, Site*)`."""
    parallel.define(module)
    for dtype in (xla.S32, xla.S64, xla.F32, xla.F64):
        _adder(module, _SUMMED_AS[dtype], xla.ITEM_BYTES[dtype])
    for function in (
        _zero_block,
        _add_block,
        _each_block,
        _run_units,
        _describe,
        _thread_count,
        _report,
        _execute,
    ):
        function(module)


def _adder(module: Module, element: str, item_bytes: int) -> None:
    """add_<type>(total, part, bytes)"""
    c = Code(module, f"add_{element}", 3)
    total, part, size = c.args
    whole = size & -ALIGNMENT
    with c.range(0, whole, ALIGNMENT) as offset:
        (total + offset).add_from(part + offset, f"<{ALIGNMENT // item_bytes} x {element}>")
    with c.range(whole, size, item_bytes) as offset:
        (total + offset).add_from(part + offset, element)
    c.ret()


def _block(c: Code) -> tuple[Record, Record, Word, Word]:
    blocks, start = c.args[0].view(Blocks), c.args[1] * BLOCK_BYTES
    result = blocks["result"].view(Result)
    return blocks["call"].view(Call), result, start, c.min(result["bytes"] - start, BLOCK_BYTES)


def _zero_block(module: Module) -> None:
    c = Code(module, "zero_block", 3)
    _, result, start, size = _block(c)
    c.call("memset", result["data"] + start, 0, size)
    c.ret()


def _copy_of(call: Record, result: Record, chunk: Word) -> Word:
    return call["copies"] + (chunk - 1) * call["copy_bytes"] + result["offset"]


def _add_block(module: Module) -> None:
    c = Code(module, "add_block", 3)
    call, result, start, size = _block(c)
    adder = c.address_of("add_float")
    for dtype, type_ in _SUMMED_AS.items():
        adder = c.select(result["dtype"] == dtype, c.address_of(f"add_{type_}"), adder)
    with c.range(1, call["chunks"]) as chunk:
        c.call(adder, result["data"] + start, _copy_of(call, result, chunk) + start, size)
    c.ret()


def _each_block(module: Module) -> None:
    """each_block(Call*, task, mode, bytes, passes): covers results of at least `mode` and over `bytes`."""
    c = Code(module, "each_block", 5)
    call, (task, mode, size, passes) = c.args[0].view(Call), c.args[1:]
    with c.range(0, call["result_count"]) as index:
        result = call["results"].view(Result, index)
        with c.when(result["mode"] >= mode), c.when(result["bytes"] > size):
            blocks = c.local(Blocks, call=call.address, result=result.address)
            count = result["bytes"].round_up(BLOCK_BYTES) // BLOCK_BYTES
            with c.when(count == 1):
                c.call(task, blocks.address, 0, 0)
            with c.when(count > 1):
                job = c.local(Job, task=task, context=blocks.address, chunks=count, scratch_bytes=0)
                job.set(threads=call["threads"], in_order=0, clock=parallel.CLOCK)
                job.set(expected_ns=result["bytes"] * passes // (8 * BYTES_PER_NS))
                c.call("parallel_for", call["frame"], job.address)
    c.ret()


def _run_units(module: Module) -> None:
    """run_units(Call*, chunk, Worker*): the task that runs the payload."""
    c = Code(module, "run_units", 3)
    call, chunk, worker = c.args[0].view(Call), c.args[1], c.args[2]
    buffers = c.variable(call["buffers"])
    with c.when((chunk > 0) & (call["copy_bytes"] > 0)):
        size = (call["operands"] + call["result_count"]) * ctypes.sizeof(Buffer)
        buffers.store(c.call("memcpy", c.stack(size), call["buffers"], size))
        with c.range(0, call["result_count"]) as index:
            result = call["results"].view(Result, index)
            with c.when(result["mode"] == abi.SUMMED):
                copy = c.call("memset", _copy_of(call, result, chunk), 0, result["bytes"])
                buffers.load().view(Buffer, call["operands"] + index)["data"] = copy
    share, rest = call["units"] // call["chunks"], call["units"] % call["chunks"]
    begin, end = (k * share + c.min(k, rest) for k in (chunk, chunk + 1))
    c.ret(c.select(c.call_int(call["run"], buffers.load(), begin, end, worker) != 0, parallel.FAILED, 0))


def _describe(module: Module) -> None:
    """describe(Call*, modes): fills the buffers and results. Zeroes small results, and counts the rest."""
    c = Code(module, "describe", 2)
    call, modes = c.args[0].view(Call), c.args[1]
    frame = call["frame"].view(xla.CallFrame)
    item_bytes = c.constant(bytes(xla.ITEM_BYTES.get(dtype, 1) for dtype in range(256)))
    large = c.variable(0)

    def take(array: Word, index: Word, position: Word) -> Record:
        buffer = (array + index * 8).load().view(xla.Buffer)
        call["buffers"].view(Buffer, position).set(data=buffer["data"], dims=buffer["dims"])
        return buffer

    with c.range(0, call["operands"]) as index:
        take(frame["args_args"], index, index)
    with c.range(0, call["result_count"]) as index:
        buffer = take(frame["rets_rets"], index, call["operands"] + index)
        result = call["results"].view(Result, index).set(mode=(modes + index).load(bits=8))
        with c.when(result["mode"] != abi.WRITTEN):
            result.set(dtype=buffer["dtype"], data=buffer["data"], offset=call["copy_bytes"])
            result["bytes"] = (item_bytes + (buffer["dtype"] & 255)).load(bits=8)
            with c.range(0, buffer["rank"]) as axis:
                result["bytes"] *= (buffer["dims"] + axis * 8).load()
            large.store(large.load() + c.select(result["bytes"] > BLOCK_BYTES, 1, 0))
            with c.when((result["bytes"] > 0) & (result["bytes"] <= BLOCK_BYTES)):
                c.call("memset", result["data"], 0, result["bytes"])
            call["copy_bytes"] += c.select(
                result["mode"] == abi.SUMMED, result["bytes"].round_up(ALIGNMENT), 0
            )
    c.ret(large.load())


def _thread_count(module: Module) -> None:
    """thread_count(CallFrame*, cores). XLA's pool may be larger than the machine, or absent."""
    c = Code(module, "thread_count", 2)
    frame, cores = c.args[0].view(xla.CallFrame), c.args[1]
    threads = c.variable(1)
    error, _ = xla.emit_call(frame, "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=threads)
    with c.when(error != 0):
        xla.emit_call(frame, "Error_Destroy", error=error)
        c.ret(1)
    c.ret(c.max(c.min(threads.load(), cores), 1))


def _summed_chunks(c: Code, threads: Word, copy_bytes: Word, estimate_ns: Word) -> Word:
    """Enough copies to balance uneven work where they are cheap, and one a thread unless they dominate."""
    copy_ns = copy_bytes // BYTES_PER_NS + COPY_NS
    cheap = c.min(estimate_ns // (copy_ns * 8), c.word(COPIES_BYTES) // copy_bytes)
    bearable = (estimate_ns * 4 + SPARE_NS) // copy_ns + 1
    return c.max(c.min(cheap // threads, COPIES_PER_THREAD) * threads, c.min(bearable, threads))


def _free_chunks(c: Code, threads: Word, measured_ns: Word) -> Word:
    """How finely to cut work that no sum ties down. A first call assumes the worst."""
    most = threads * CHUNKS_PER_THREAD
    usual = c.min(c.max(measured_ns // CHUNK_NS, MIN_CHUNKS), most)
    return c.select(measured_ns == 0, most, c.select(measured_ns < TINY_NS, TINY_CHUNKS, usual))


def _report(module: Module) -> None:
    """report(CallFrame*, message): gives XLA's error for a failed unit."""
    c = Code(module, "report", 2)
    frame, message = c.args[0].view(xla.CallFrame), c.args[1]
    # A message that fills its buffer may have been cut inside a character, which JAX could not decode.
    end = c.variable(message + (abi.MESSAGE_BYTES - 1))
    end.load().store(0, bits=8)
    with c.when(message + c.call("strlen", message) == end.load()):
        end.store(end.load() - 1)
        with c.loop(lambda: ((end.load().load(bits=8) & 0xC0) == 0x80) & (end.load() > message)):
            end.store(end.load() - 1)
        end.load().store(0, bits=8)
    c.ret(xla.emit_call(frame, "Error_Create", message=message, errc=xla.INVALID_ARGUMENT)[0])


def _execute(module: Module) -> None:
    c = Code(module, "execute", 2)
    frame, site = c.args[0].view(xla.CallFrame), c.args[1].view(Site)

    def out_of_memory() -> None:
        message = c.constant(b"MemoryError: loopax could not allocate a call's working memory\0")
        c.ret(xla.emit_call(frame, "Error_Create", message=message, errc=xla.RESOURCE_EXHAUSTED)[0])

    operands, result_count = frame["args_size"], frame["rets_size"]
    call = c.local(Call, frame=frame.address, run=site["run"], operands=operands, result_count=result_count)
    call.set(buffers=c.stack((operands + result_count) * ctypes.sizeof(Buffer)))
    call.set(results=c.stack(result_count * ctypes.sizeof(Result)), chunks=1, threads=1, copy_bytes=0)
    large_results = c.call("describe", call.address, site["modes"])
    plan = c.local(Plan)
    c.call(site["plan"], call["buffers"], plan.address)
    units, copy_bytes, measured_ns = plan["units"], call["copy_bytes"], site.at("measured_ns").atomic_load()

    with c.when((units > 1) | (large_results > 0)):
        call["threads"] = c.call("thread_count", frame.address, site["cores"])
    with c.when(large_results > 0):
        c.call("each_block", call.address, c.address_of("zero_block"), abi.ZEROED, BLOCK_BYTES, 1)
    with c.when(units <= 0):
        c.ret()
    stack = c.stack(STACK_BYTES, ALIGNMENT)
    with c.when((units == 1) & (plan["scratch_bytes"] >= 0) & (plan["scratch_bytes"] <= STACK_BYTES)):
        # A step of a loop in JAX, say: a job would cost it more than the rest of the call.
        worker = c.local(parallel.Worker, scratch=stack, tape=0, tape_bytes=0)
        failed = c.call_int(site["run"], call["buffers"], 0, 1, worker.address)
        parallel.stop_worker(c, worker, stack)
        with c.when(failed != 0):
            c.ret(c.call("report", frame.address, worker.at("message")))
        c.ret()

    job = c.local(Job, task=c.address_of("run_units"), context=call.address, expected_ns=0)
    tiny = (measured_ns > 0) & (measured_ns < TINY_NS)
    job["clock"] = c.select(tiny, parallel.COARSE_CLOCK, parallel.CLOCK)
    threads = call["threads"]
    with c.when(threads > 1):
        estimate_ns = c.min(c.max(plan["cost"], 1), c.word(MAX_NS) // units) * units
        job["expected_ns"] = c.select(measured_ns == 0, estimate_ns, measured_ns)
        call["chunks"] = c.min(units, _free_chunks(c, threads, measured_ns))
        with c.when(copy_bytes > 0):
            call["chunks"] = c.min(units, _summed_chunks(c, threads, copy_bytes, estimate_ns))
    chunks = call["chunks"]
    call.set(units=units, copies=c.call("allocate", (chunks - 1) * copy_bytes, stack))
    with c.when(call["copies"] == 0):
        out_of_memory()

    job.set(chunks=chunks, threads=threads, in_order=site["in_order"], scratch_bytes=plan["scratch_bytes"])
    status = c.call("parallel_for", frame.address, job.address)
    with c.when((status == 0) & (chunks > 1)):
        busy_ns = c.select(tiny, c.min(job["busy_ns"], TINY_NS), job["busy_ns"])
        remembered = c.max(busy_ns, measured_ns // 2) | 1
        with c.when(remembered != measured_ns):
            site.at("measured_ns").atomic("xchg", remembered)
        with c.when(copy_bytes > 0):
            c.call("each_block", call.address, c.address_of("add_block"), abi.SUMMED, 0, chunks * 2)
    parallel.deallocate(c, call["copies"], stack)
    with c.when(status == parallel.NO_MEMORY):
        out_of_memory()
    with c.when(status != 0):
        c.ret(c.call("report", frame.address, job.at("message")))
    c.ret()
