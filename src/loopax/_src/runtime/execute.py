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

from loopax._src.base import abi
from loopax._src.runtime import fork, interrupts, memory, parallel, team, worker, xla
from loopax._src.runtime.memory import ALIGNMENT
from loopax._src.runtime.parallel import Job
from loopax._src.runtime.payload import OnFailure
from loopax._src.runtime.words import Code, Module, Record, Word, words_layout
from loopax._src.runtime.worker import STACK_BYTES, Caller, Site

TINY_NS, TINY_CHUNKS = 4_000, 4
CHUNK_NS = 4_000  # the shortest chunk worth claiming
MIN_CHUNKS, CHUNKS_PER_THREAD = 16, 64
COPIES_PER_THREAD = 8
COPIES_BYTES = 32 << 20  # past this, each thread gets one copy at most
COPY_NS, BYTES_PER_NS = 30, 4  # the cost of zeroing and adding a copy
SPARE_NS = 10_000  # what any call may spend on copies, in case its cost is underestimated
BLOCK_BYTES = 1 << 17  # large results are zeroed and added in blocks, in parallel
MAX_NS = 1 << 50  # estimates are clamped, so that products of them do not overflow

_STDERR = 2
_ALONE = b"loopax: one device has failed, and the others will wait for it if a collective follows.\n\0"

# XLA's types that can be summed, and LLVM's names for them.
_SUMMED_AS = {
    xla.S32: "i32",
    xla.U32: "i32",
    xla.S64: "i64",
    xla.U64: "i64",
    xla.F32: "float",
    xla.F64: "double",
}

Buffer = words_layout("Buffer", "data dims")
Plan = words_layout("Plan", "units cost scratch_bytes")
# `offset` is the place of a summed result within each copy.
Result = words_layout("Result", "mode dtype data bytes offset")
Call = words_layout("Call", "caller run buffers operands results result_count units chunks copies copy_bytes")
Blocks = words_layout("Blocks", "call result")


def define(module: Module) -> None:
    """Defines `XLA_FFI_Error* execute(XLA_FFI_CallFrame*, Site*)`."""
    parallel.define(module)
    fork.define(module)
    for dtype in (xla.S32, xla.S64, xla.F32, xla.F64):
        _adder(module, _SUMMED_AS[dtype], xla.ITEM_BYTES[dtype])
    for function in (
        _zero_block,
        _add_block,
        _each_block,
        _run_units,
        _describe,
        _count_threads,
        _report,
        _run_many,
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
    c = Code(module, "zero_block", 4)
    _, result, start, size = _block(c)
    c.call("memset", result["data"] + start, 0, size)
    c.ret()


def _copy_of(call: Record, result: Record, chunk: Word) -> Word:
    return call["copies"] + (chunk - 1) * call["copy_bytes"] + result["offset"]


def _add_block(module: Module) -> None:
    c = Code(module, "add_block", 4)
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
                c.call(task, blocks.address, 0, 1, 0)
            with c.when(count > 1):
                job = c.local(Job, task=task, context=blocks.address, count=count, chunks=count)
                job.set(scratch_bytes=0, in_order=0, clock=team.CLOCK)
                job.set(expected_ns=result["bytes"] * passes // (8 * BYTES_PER_NS))
                c.call("parallel_for", call["caller"], job.address)
    c.ret()


def _run_units(module: Module) -> None:
    """run_units(Call*, chunk, chunk + 1, Worker*): the task that runs the payload."""
    c = Code(module, "run_units", 4)
    call, chunk, own = c.args[0].view(Call), c.args[1], c.args[3]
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
    c.ret(c.call_int(call["run"], buffers.load(), begin, end, own))


def _describe(module: Module) -> None:
    """describe(Call*, CallFrame*, modes): fills the tables. Zeroes small results, and counts the rest."""
    c = Code(module, "describe", 3)
    call, frame, modes = c.args[0].view(Call), c.args[1].view(xla.CallFrame), c.args[2]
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


def _count_threads(module: Module) -> None:
    """count_threads(Caller*): fills and gives `threads`. XLA's pool may exceed the machine, or be absent."""
    c = Code(module, "count_threads", 1)
    caller = c.args[0].view(Caller)
    with c.when(caller["threads"] == 0):
        frame, threads = caller["frame"].view(xla.CallFrame), c.variable(1)
        error, _ = xla.emit_call(frame, "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=threads)
        with c.when(error != 0):
            xla.emit_call(frame, "Error_Destroy", error=error)
            threads.store(1)
        caller["threads"] = c.max(c.min(threads.load(), caller["site"].view(Site)["cores"]), 1)
    c.ret(caller["threads"])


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
    """report(Caller*, status, message): gives XLA's error for a failed unit, or null if the site catches."""
    c = Code(module, "report", 3)
    caller, status, message = c.args[0].view(Caller), c.args[1], c.args[2]
    frame, on_failure = caller["frame"].view(xla.CallFrame), caller["site"].view(Site)["on_failure"]
    # A message that fills its buffer may have been cut inside a character, which JAX could not decode.
    end = c.variable(message + (abi.MESSAGE_BYTES - 1))
    end.load().store(0, bits=8)
    with c.when(message + c.call("strlen", message) == end.load()):
        end.store(end.load() - 1)
        with c.loop(lambda: ((end.load().load(bits=8) & 0xC0) == 0x80) & (end.load() > message)):
            end.store(end.load() - 1)
        end.load().store(0, bits=8)
    with c.when((on_failure & OnFailure.CATCH.value) != 0):
        last = (frame["rets_rets"] + (frame["rets_size"] - 1) * 8).load().view(xla.Buffer)
        c.call("strcpy", last["data"], message)
        c.ret()
    with c.when((on_failure & OnFailure.ECHO.value) != 0):
        for text in (c.constant(_ALONE), message, c.constant(b"\n\0")):
            c.call("write", _STDERR, text, c.call("strlen", text))
    code = c.select(status == worker.NO_MEMORY, xla.RESOURCE_EXHAUSTED, xla.INVALID_ARGUMENT)
    c.ret(xla.emit_call(frame, "Error_Create", message=message, errc=code)[0])


def _run_many(module: Module) -> None:
    """run_many(Call*, Plan*): runs the units in chunks, and gives XLA's error or null."""
    c = Code(module, "run_many", 2)
    call, plan = c.args[0].view(Call), c.args[1].view(Plan)
    caller = call["caller"].view(Caller)
    site, message = caller["site"].view(Site), c.stack(abi.MESSAGE_BYTES)
    units, copy_bytes, measured_ns = plan["units"], call["copy_bytes"], site.at("measured_ns").atomic_load()
    call.set(run=site["run"], units=units, chunks=1, copies=c.stack(STACK_BYTES, ALIGNMENT))

    job = c.local(Job, ALIGNMENT, task=c.address_of("run_units"), context=call.address, expected_ns=0)
    tiny = (measured_ns > 0) & (measured_ns < TINY_NS)
    job["clock"] = c.select(tiny, team.COARSE_CLOCK, team.CLOCK)
    threads = c.call("count_threads", caller.address)
    with c.when(threads > 1):
        estimate_ns = c.min(c.max(plan["cost"], 1), c.word(MAX_NS) // units) * units
        job["expected_ns"] = c.select(measured_ns == 0, estimate_ns, measured_ns)
        call["chunks"] = c.min(units, _free_chunks(c, threads, measured_ns))
        with c.when(copy_bytes > 0):
            call["chunks"] = c.min(units, _summed_chunks(c, threads, copy_bytes, estimate_ns))
    chunks = call["chunks"]
    copies_bytes = (chunks - 1) * copy_bytes
    with c.when(copies_bytes > STACK_BYTES):
        call["copies"] = c.call("allocate", copies_bytes)
        with c.when(call["copies"] == 0):
            c.call("strcpy", message, c.constant(worker.NO_MEMORY_MESSAGE))
            c.ret(c.call("report", caller.address, worker.NO_MEMORY, message))

    job.set(count=chunks, chunks=chunks, message=message)
    job.set(in_order=site["in_order"], scratch_bytes=plan["scratch_bytes"])
    status = c.call("parallel_for", caller.address, job.address)
    with c.when((status == 0) & (chunks > 1)):
        busy_ns = c.select(tiny, c.min(job["busy_ns"], TINY_NS), job["busy_ns"])
        remembered = c.max(busy_ns, measured_ns // 2) | 1
        with c.when(remembered != measured_ns):
            site.at("measured_ns").atomic("xchg", remembered)
        with c.when(copy_bytes > 0):
            c.call("each_block", call.address, c.address_of("add_block"), abi.SUMMED, 0, chunks * 2)
    with c.when(copies_bytes > STACK_BYTES):
        memory.deallocate(c, call["copies"])
    with c.when(status != 0):
        c.ret(c.call("report", caller.address, status, message))
    c.ret()


def _execute(module: Module) -> None:
    c = Code(module, "execute", 2)
    frame, site = c.args[0].view(xla.CallFrame), c.args[1].view(Site)
    with interrupts.stoppable(site) as flag:
        error = _run_call(c, frame, site, flag)
    c.ret(error)


def _run_call(c: Code, frame: Record, site: Record, flag: Word) -> Word:
    caller = c.local(Caller, frame=frame.address, site=site.address, stop=flag)
    caller.set(threads=0, leader=0, team=0, unshared_ns=0, solo_ns=0)
    operands, result_count = frame["args_size"], frame["rets_size"]
    call = c.local(Call, caller=caller.address, operands=operands, result_count=result_count, copy_bytes=0)
    call.set(buffers=c.stack((operands + result_count) * ctypes.sizeof(Buffer)))
    call.set(results=c.stack(result_count * ctypes.sizeof(Result)))
    with c.when(c.call("describe", call.address, frame.address, site["modes"]) > 0):
        c.call("count_threads", caller.address)
        c.call("each_block", call.address, c.address_of("zero_block"), abi.ZEROED, BLOCK_BYTES, 1)
    plan, error = c.local(Plan), c.variable(0)
    c.call(site["plan"], call["buffers"], plan.address)

    with c.when(plan["units"] > 1):
        error.store(c.call("run_many", call.address, plan.address))
    with c.when(plan["units"] == 1):
        # A step of a loop in JAX, say: a job would cost it more than the rest of the call.
        own = worker.start(c, caller.address, site["grows_tape"])
        caller["leader"] = own.address
        status = worker.run(own, plan["scratch_bytes"], site["run"], call["buffers"], 0, 1)
        worker.stop(own)
        with c.when(status != 0):
            error.store(c.call("report", caller.address, status, own.at("message")))
    team.dismiss(caller)
    return error.load()
