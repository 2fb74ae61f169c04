"""What a thread needs to run a payload: scratch, a tape, an arena and a way to fork. As native code."""

from ctypes import c_char, c_int64

from loopax._src.base import abi
from loopax._src.runtime import arena, memory
from loopax._src.runtime.words import Code, Module, Record, Word, layout, words_layout

STACK_BYTES = 16384  # more comes from the heap: XLA's threads may have small stacks
FAILED, NO_MEMORY = 1, 2
NO_MEMORY_MESSAGE = b"MemoryError: loopax could not allocate a call's working memory\0"

# One place in a compiled program that calls a payload. Its shapes never change.
Site = layout(
    "Site",
    plan=c_int64,
    run=c_int64,
    modes=c_int64,
    in_order=c_int64,
    grows_tape=c_int64,
    cores=c_int64,
    measured_ns=c_int64,  # see Note [Measured time]
    releases=c_int64,  # points to a counter: see Note [Freeing machine code]
    interrupts=c_int64,  # for these two, see Note [Interrupts]
    patience=c_int64,
    on_failure=c_int64,  # a `payload.OnFailure`
    corrections=c_int64 * 256,  # see Note [Correcting a fork's cost]
)
# One call of a site. `threads` is 0 until it is needed. Only the worker `leader` may share its forks.
Caller = words_layout("Caller", "frame site stop threads leader team unshared_ns solo_ns")
Worker = layout(
    "Worker",
    scratch=c_int64,
    tape=c_int64,
    tape_bytes=c_int64,
    message=c_char * abi.MESSAGE_BYTES,
    fork=c_int64,
    stop=c_int64,
    reserve=c_int64,
    print=c_int64,
    arena=c_int64,
    caller=c_int64,
    scratch_bytes=c_int64,
)


def define(module: Module) -> None:
    memory.define(module)
    arena.define(module, Worker)
    for function in (_take_tape, _grow_scratch, _give_back):
        function(module)


def _take_tape(module: Module) -> None:
    c = Code(module, "take_tape", 1)
    tape = c.call("take", 0, memory.LARGEST, memory.TAPE).view(memory.Block)
    with c.when(tape.address != 0):
        c.args[0].view(Worker).set(tape=tape.address, tape_bytes=tape["bytes"])
    c.ret()


def _grow_scratch(module: Module) -> None:
    """grow_scratch(Worker*, bytes): gives 0, or else NO_MEMORY with a message."""
    c = Code(module, "grow_scratch", 2)
    worker, size = c.args[0].view(Worker), c.args[1]
    scratch = c.call("allocate", size)
    with c.when(scratch == 0):
        c.call("strcpy", worker.at("message"), c.constant(NO_MEMORY_MESSAGE))
        c.ret(NO_MEMORY)
    with c.when(worker["scratch_bytes"] > STACK_BYTES):
        memory.deallocate(c, worker["scratch"])
    worker.set(scratch=scratch, scratch_bytes=size)
    c.ret()


def _give_back(module: Module) -> None:
    c = Code(module, "give_back", 1)
    worker = c.args[0].view(Worker)
    with c.when(worker["scratch_bytes"] > STACK_BYTES):
        memory.deallocate(c, worker["scratch"])
    with c.when(worker["tape"] != 0):
        c.call("keep", worker["tape"], worker["tape_bytes"], memory.TAPE)
    arena.give_back(worker["arena"])
    c.ret()


def start(c: Code, caller: Word, grows_tape: Word, stop: Word | None = None) -> Record:
    """A worker on the stack. Given the flag that may `stop` it, this reads nothing of the caller."""
    worker = c.local(Worker, scratch=c.stack(STACK_BYTES, memory.ALIGNMENT), scratch_bytes=STACK_BYTES)
    worker.set(tape=0, tape_bytes=0, fork=c.address_of("fork_join"), caller=caller)
    worker.set(stop=stop or caller.view(Caller)["stop"], arena=0, reserve=c.address_of("reserve"))
    with c.when(grows_tape != 0):
        c.call("take_tape", worker.address)
    return worker


def run(worker: Record, scratch_bytes: Word, task: Word, *args: Word | int) -> Word:
    """Calls `task(*args, worker)`. Gives 0, or else FAILED or NO_MEMORY with a message in the worker."""
    c = worker.address.code
    status = c.variable(0)
    with c.when((scratch_bytes > worker["scratch_bytes"]) | (scratch_bytes < 0)):
        status.store(c.call("grow_scratch", worker.address, scratch_bytes))
    with c.when(status.load() == 0), c.when(c.call_int(task, *args, worker.address) != 0):
        status.store(FAILED)
    return status.load()


def stop(worker: Record) -> None:
    c = worker.address.code
    with c.when((worker["scratch_bytes"] > STACK_BYTES) | ((worker["tape"] | worker["arena"]) != 0)):
        c.call("give_back", worker.address)
