"""Finds two threads of a block that touch one address with no barrier between, unless both read or both add.

Each thread has a stamp: the block's barriers that it has passed, its warp, the warp's barriers, and its lane.
A table keeps the stamps of each word's last accesses. A word that loses its cell is forgotten, so a race may
be missed, but none is made up.
"""

from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx.frame import Frame
from loopax._src.foreign.ptx.values import POINTER, PRED, U8, U64, Value

WRITES, READS, UPDATES = 1, 2, 3  # the words of a cell, after its key
_CELLS, _CELL_BYTES = 2**15, 32
_BLOCK_CLOCK, _WARP, _WARP_CLOCK, _SEVERAL = 40, 34, 6, 63  # where a stamp's fields start
_REGION_STEP = 4999  # which keeps the starts of arrays in different cells


def table_bytes(launch: m.Launch) -> int:
    return (_CELLS * _CELL_BYTES + 8 * launch.threads) * launch.finds_races


def _stamp(machine: m.Machine, thread: Value) -> Value:
    return machine.word(m.ACCESSES).load(POINTER).at(_CELLS, _CELL_BYTES).at(thread, 8)


def start_block(machine: m.Machine) -> None:
    code = machine.code
    fill = code.constant(U8, 0), code.constant(U64, _CELLS * _CELL_BYTES), code.constant(PRED, 0)
    code.call("llvm.memset.p0.i64", None, machine.word(m.ACCESSES).load(POINTER), *fill)
    with code.count(0, machine.launch.threads) as thread:
        _stamp(machine, thread).store(thread >> 5 << _WARP | thread & 31 | 1 << _BLOCK_CLOCK)


def passed_barrier(machine: m.Machine, of_block: bool) -> None:
    if machine.launch.finds_races:
        stamp = _stamp(machine, machine.thread())
        stamp.store(stamp.load(U64) + (1 << (_BLOCK_CLOCK if of_block else _WARP_CLOCK)))


def watch(frame: Frame, address: Value, size: int, kind: int) -> None:
    """Fails if this access, to a generic address, races with an earlier one."""

    def build(context: Value, key: Value) -> Value:
        machine, code = m.Machine(frame.machine.launch, context), context.code
        with code.when((key >> m.REGION_BITS).eq(m.LOCAL)):
            code.leave("ret i1 0")
        number = ((key >> 2) + (key >> m.REGION_BITS) * _REGION_STEP) & _CELLS - 1
        cell, now = (
            machine.word(m.ACCESSES).load(POINTER).at(number, _CELL_BYTES),
            _stamp(machine, machine.thread()).load(U64),
        )
        with code.when(cell.load(U64).ne(key)):
            for word in range(4):
                cell.at(word, 8).store(0 if word else key)

        def several(word: int) -> Value:
            """The fields in which the last such accesses and this one differ, if no barrier orders them."""
            change = cell.at(word, 8).load(U64) ^ now
            in_warp = ((change >> _WARP_CLOCK).eq(0) & change.ne(0)).select(now.like(_SEVERAL), 0)
            in_block = (change >> _BLOCK_CLOCK).eq(0) & (change >> _WARP).ne(0)
            return in_block.select(now.like(_SEVERAL << _WARP), in_warp)

        found = several(WRITES)
        for other in {READS, UPDATES} - {kind}:
            found |= several(other)
        cell.at(kind, 8).store(now | several(kind))
        return found.ne(0)

    for offset in range(0, size, 4):
        races = frame.code.call_helper(
            f"watch.{kind}",
            build,
            frame.machine.context,
            address + offset,
            result=PRED,
            attributes="noinline",
        )
        with frame.when(races):
            frame.fail("it races with another thread's access to %#llx.", address)
