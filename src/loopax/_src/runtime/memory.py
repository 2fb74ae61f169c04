"""Working memory that outlasts a call, as native code.

Note [Kept memory]
Fresh pages cost a fault each, which is often as much as the work done on them. So blocks that a call gives
back wait in one list, the newest first, and the oldest are freed once the list passes its cap. A block
leaves the list while it is in use, so concurrent calls never share one.
"""

import ctypes
import mmap
import os

from loopax._src.runtime.words import Code, Module, Record, Word, words_layout

ALIGNMENT = 64
KEPT_BYTES = 256 << 20
HUGE_BYTES = 4 << 20  # a block this large holds a whole huge page, wherever it starts
LARGEST = 1 << 56  # more than any machine has, and far from overflow

# The start of a block from `malloc`. A tape has it only while it is kept, since payloads `realloc` tapes.
Block = words_layout("Block", "next bytes kind")
SCRATCH, TAPE, ARENA = range(3)
_List = words_layout("List", "lock first bytes")


def define(module: Module) -> None:
    """Defines `allocate`, `most_bytes`, `take`, `keep` and `trim`."""
    module.reserve("kept", ctypes.sizeof(_List))
    for function in (_take, _trim, _keep, _most_bytes, _allocate):
        function(module)


def _kept(c: Code) -> Record:
    return c.address_of("kept").view(_List)


def _take(module: Module) -> None:
    """take(least, most, kind): the newest kept block of such a size and kind, or null."""
    c = Code(module, "take", 3)
    (least, most, kind), kept = c.args, _kept(c)
    link, found = c.variable(kept.at("first")), c.variable(0)
    with c.locked(kept.at("lock")), c.loop(lambda: (link.load().load() != 0) & (found.load() == 0)):
        block = link.load().load().view(Block)
        size = block["bytes"]
        with c.when((size >= least) & (size <= most) & (block["kind"] == kind)):
            link.load().store(block["next"])
            kept["bytes"] -= size
            found.store(block.address)
        link.store(block.at("next"))
    c.ret(found.load())


def _trim(module: Module) -> None:
    """trim(cap): frees the oldest blocks until `cap` bytes are left at most. Gives how many there were."""
    c = Code(module, "trim", 1)
    cap, kept = c.args[0], _kept(c)
    link = c.variable(kept.at("first"))
    with c.locked(kept.at("lock")):
        before, rest = kept["bytes"], c.variable(kept["first"])
        kept["bytes"] = 0
        with c.loop(lambda: rest.load() != 0) as done:
            block = rest.load().view(Block)
            total = kept["bytes"] + block["bytes"]
            c.leave_if(total > cap, done)
            kept["bytes"] = total
            link.store(block.at("next"))
            rest.store(block["next"])
        link.load().store(0)
    with c.loop(lambda: rest.load() != 0):
        block = rest.load().view(Block)
        rest.store(block["next"])
        c.call("free", block.address)
    c.ret(before)


def _keep(module: Module) -> None:
    """keep(block, bytes, kind): takes over a block from `malloc`."""
    c = Code(module, "keep", 3)
    block, (size, kind), kept = c.args[0].view(Block), c.args[1:], _kept(c)
    with c.when((size < ctypes.sizeof(Block)) | (size > KEPT_BYTES)):
        c.ret(c.call("free", block.address))
    with c.locked(kept.at("lock")):
        block.set(next=kept["first"], bytes=size, kind=kind)
        total = kept["bytes"] + size
        kept.set(first=block.address, bytes=total)
    with c.when(total > KEPT_BYTES):
        c.call("trim", KEPT_BYTES)
    c.ret()


def _most_bytes(module: Module) -> None:
    """most_bytes(wanted): the machine's memory, past which `malloc` may succeed and the process be killed."""
    c = Code(module, "most_bytes", 1)
    with c.when(c.args[0] <= KEPT_BYTES):  # asking takes a system call
        c.ret(KEPT_BYTES)
    pages = c.call("sysconf", os.sysconf_names["SC_PHYS_PAGES"])
    c.ret(c.select(pages > 0, pages * mmap.PAGESIZE, LARGEST))


def ask_for_huge_pages(block: Word, size: Word) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with block.code.when(size >= HUGE_BYTES):
            page = block & -mmap.PAGESIZE
            block.code.call_int("madvise", page, block + size - page, mmap.MADV_HUGEPAGE)


def _allocate(module: Module) -> None:
    """allocate(bytes): aligned memory, or null."""
    c = Code(module, "allocate", 1)
    with c.when((c.args[0] < 0) | (c.call("most_bytes", c.args[0]) < c.args[0])):
        c.ret(0)
    # Aligned by hand, because glibc's aligned allocations fragment the heap of a long run.
    size = c.args[0] + 2 * ALIGNMENT
    found = c.variable(c.call("take", size, size * 2, SCRATCH))
    with c.when(found.load() == 0):
        found.store(c.call("malloc", size))
        with c.when(found.load() == 0):
            c.call("trim", 0)
            found.store(c.call("malloc", size))
        with c.when(found.load() == 0):
            c.ret(0)
        ask_for_huge_pages(found.load(), size)
        found.load().view(Block)["bytes"] = size
    memory = (found.load() + (ctypes.sizeof(Block) + 8)).round_up(ALIGNMENT)
    (memory - 8).store(found.load())
    c.ret(memory)


def deallocate(c: Code, memory: Word) -> None:
    """Gives back what `allocate` gave."""
    block = (memory - 8).load().view(Block)
    c.call("keep", block.address, block["bytes"], SCRATCH)
