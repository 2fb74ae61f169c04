"""The memory of a worker's unbounded locals, as native code.

Note [The arena]. A payload numbers the blocks that it needs at once, and asks for each when it must be
larger. It never gives one back, so a loop pays one comparison for an array that it makes in each turn, and a
failure leaks nothing. When the worker ends, its blocks are kept so that the next call gets each again for the
same number, with its pages in place. See Note [Kept memory].
"""

import ctypes
from typing import Any

import numpy as np

from loopax._src.runtime import memory
from loopax._src.runtime.memory import ALIGNMENT, ARENA
from loopax._src.runtime.words import Code, Layout, Module, Word, words_layout

_Block = words_layout("ArenaBlock", "next bytes kind number")  # it starts as a `memory.Block` does
_HEADER = ctypes.sizeof(_Block)
_OVERHEAD = _HEADER + ALIGNMENT
_LEAST_BYTES = 4096


def define(module: Module, worker: Layout) -> None:
    """Defines `reserve`, of abi.RESERVE_TYPE. The worker's field `arena` leads to its blocks."""
    _enlarge(module)
    c = Code(module, "reserve", 4)
    first, (number, size, keeps) = c.args[0].view(worker).at("arena"), c.args[1:]
    link, others = c.variable(0), c.variable(0)
    cursor = c.variable(first)
    with c.loop(lambda: cursor.load().load() != 0):
        block = cursor.load().load().view(_Block)
        is_it = block["number"] == number
        link.store(c.select(is_it, cursor.load(), link.load()))
        others.store(others.load() + c.select(is_it, 0, block["bytes"]))
        cursor.store(block.at("next"))
    with c.when(link.load() == 0):
        found = c.variable(c.call("take", 0, memory.LARGEST, ARENA))
        with c.when(found.load() == 0):
            found.store(c.call("malloc", _LEAST_BYTES))
            with c.when(found.load() == 0):
                c.ret(0)
            found.load().view(_Block)["bytes"] = _LEAST_BYTES
        found.load().view(_Block).set(next=first.load(), number=number)
        first.store(found.load())
        link.store(first)
    wanted = size.load() + _OVERHEAD
    is_short = link.load().load().view(_Block)["bytes"] < wanted
    with c.when(is_short), c.when(c.call("enlarge", link.load(), wanted, others.load(), keeps) == 0):
        c.ret(0)
    block = link.load().load().view(_Block)
    size.store(block["bytes"] - _OVERHEAD)
    c.ret(_data(block.address))


def _data(block: Word) -> Word:
    return (block + _HEADER).round_up(ALIGNMENT)


def _enlarge(module: Module) -> None:
    """enlarge(Block**, bytes, the bytes of the other blocks, keeps): gives 0 if there is no memory."""
    c = Code(module, "enlarge", 4)
    link, wanted, others, keeps = c.args
    old = link.load().view(_Block)
    before, offset = old["bytes"], _data(old.address) - old.address
    ample = c.max(wanted, before * 2)
    size = c.min(ample, c.call("most_bytes", ample + others) - others)
    with c.when(size < wanted):
        c.ret(0)
    new = c.variable(0)
    with c.when(keeps != 0):
        new.store(c.call("realloc", old.address, size))
    with c.when(keeps == 0):
        new.store(c.call("malloc", size))
    with c.when(new.load() == 0):
        c.ret(0)
    with c.when(keeps == 0):
        c.call("memcpy", new.load(), old.address, _HEADER)
        c.call("free", old.address)
    with c.when((keeps != 0) & (_data(new.load()) != new.load() + offset)):
        c.call("memmove", _data(new.load()), new.load() + offset, before - _OVERHEAD)
    memory.ask_for_huge_pages(new.load(), size)
    new.load().view(_Block)["bytes"] = size
    link.store(new.load())
    c.ret(1)


def give_back(first: Word) -> None:
    """The block that was taken first is kept last, so it is the first to be taken again."""
    c = first.code
    rest = c.variable(first)
    with c.loop(lambda: rest.load() != 0):
        block = rest.load().view(_Block)
        rest.store(block["next"])
        c.call("keep", block.address, block["bytes"], ARENA)


def in_python() -> Any:
    """A `reserve` for a worker that Python makes. Its blocks last as long as it does."""
    blocks: dict[int, np.ndarray] = {}
    word = ctypes.c_int64

    @ctypes.CFUNCTYPE(word, word, word, ctypes.POINTER(word), word)
    def reserve(worker: int, number: int, size: Any, keeps: int) -> int:
        old = blocks.get(number, np.empty(0, np.uint8))
        if len(old) < size[0]:
            try:
                blocks[number] = np.empty(max(size[0], 2 * len(old)), np.uint8)
            except MemoryError:
                return 0
            blocks[number][: len(old)] = old
        size[0] = len(blocks[number])
        return blocks[number].ctypes.data

    return reserve
