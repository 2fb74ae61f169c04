"""Where local arrays live: the smallest on the stack, and the rest in a worker's scratch or arena."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from loopax._src import ir

_ALIGNMENT = 64


@dataclass(frozen=True)
class Machine:
    """What differs between the CPU and a GPU. `sharers` lanes or threads interleave their scratch memory."""

    gpu: bool
    sharers: int

    @property
    def stack_bytes(self) -> int:
        return 512 if self.gpu else 32 * 1024


def local_bytes(buffer: ir.Value, sharers: int) -> int:
    """One more element than it has, which takes the scattered stores of inactive lanes."""
    return (buffer.buffer.size + 1) * buffer.dtype.itemsize * sharers


@dataclass
class _Slot:
    """Memory that locals use in turn."""

    buffers: list[ir.Value]
    nbytes: int
    busy_until: int


class Scratch:
    """Lays out the memory of one worker that runs `block`. On a GPU, a worker is a block of threads."""

    def __init__(
        self,
        schedule: ir.Schedule,
        machine: Machine,
        block: ir.Block | None = None,
        excluded: Container[ir.Value] = (),
    ) -> None:
        self.schedule, self.machine, self.excluded = schedule, machine, excluded
        self.size = 0
        tape = schedule.tape if (block or schedule.program.body).has(ir.Push) else None
        self.locals = self._place(block or schedule.program.body)
        self.blocks = _number_blocks(block or schedule.program.body)
        self.tape = self._take(tape.size) if tape and not tape.grows else 0

    def _take(self, nbytes: int) -> int:
        start = self.size
        self.size += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        # Arrays that lie a multiple of 4 KiB apart would contend for the same sets of the cache.
        self.size += 5 * _ALIGNMENT if nbytes >= 4096 and not self.machine.gpu else 0
        return start

    def _place(self, block: ir.Block) -> dict[ir.Value, int]:
        """The offsets of the locals that miss the stack. Those that never live at once may share one."""
        sharers = {
            x: n
            for x, n in _locals(block, self.machine.sharers)
            if not (x.buffer.is_unbounded or x in self.excluded)
        }
        room, large = self.machine.stack_bytes, {}
        for buffer in sorted(sharers, key=lambda buffer: buffer.buffer.nbytes * sharers[buffer]):
            room -= local_bytes(buffer, 1 if self.machine.gpu else sharers[buffer])
            if room < 0:
                large[buffer] = local_bytes(buffer, sharers[buffer])
        lives = lifetimes(block) if large else {}
        slots: list[_Slot] = []
        for buffer in sorted(large, key=lives.__getitem__):
            (birth, death), nbytes = lives[buffer], large[buffer]
            # A GPU's threads are not in step, so each must keep to the same bytes in every array of a slot.
            free = [
                slot
                for slot in slots
                if slot.busy_until < birth
                and not (self.machine.gpu and slot.buffers[0].dtype.itemsize != buffer.dtype.itemsize)
            ]
            if not free:
                slots += (free := [_Slot([], nbytes, death)])
            slot = min(free, key=lambda slot: abs(slot.nbytes - nbytes))
            slot.buffers.append(buffer)
            slot.nbytes, slot.busy_until = max(slot.nbytes, nbytes), death
        return {
            buffer: start for slot in slots for start in [self._take(slot.nbytes)] for buffer in slot.buffers
        }


def _number_blocks(block: ir.Block) -> dict[ir.Value, int]:
    """The arena's block for each unbounded local. Like ones that never live at once share a block."""
    unbounded = [buffer for buffer, _ in _locals(block, 1) if buffer.buffer.is_unbounded]
    lives = lifetimes(block) if unbounded else {}
    users: list[ir.Value] = []  # the latest of each block
    numbers = {}
    for buffer in sorted(unbounded, key=lives.__getitem__):
        free = (k for k, x in enumerate(users) if x.type == buffer.type and lives[x][1] < lives[buffer][0])
        numbers[buffer] = k = next(free, len(users))
        users[k : k + 1] = [buffer]
    return numbers


def thread_bytes(schedule: ir.Schedule) -> int:
    """The most that one thread of a CPU holds: for an item, for its share of a map, and on its tape."""
    shares = [
        Scratch(schedule, Machine(False, op.spreading.lanes), op.body).size
        for op in schedule.program.body.find(ir.Map)
        if op.spreading and op.spreading.threads
    ]
    grown = schedule.tape.size if schedule.tape and schedule.tape.grows else 0
    return Scratch(schedule, Machine(False, schedule.lanes)).size + max(shares, default=0) + grown


def _locals(block: ir.Block, sharers: int) -> Iterator[tuple[ir.Value, int]]:
    """Each local, with how many copies of it interleave. A map on threads has memory of its own."""
    for op in block.ops:
        if isinstance(op, ir.Alloc):
            yield op.buffer, sharers
        spreading = (isinstance(op, ir.Map) and op.spreading) or ir.Spreading()
        for region in () if spreading.threads else op.regions:
            yield from _locals(region, sharers * spreading.lanes)


def lifetimes(body: ir.Block) -> dict[ir.Value, tuple[int, int]]:
    """When each local is first and last needed. A use in a loop or a branch counts for all of it."""
    clock, lives = itertools.count(), {}

    def visit(block: ir.Block) -> set[ir.Value]:
        own: dict[ir.Value, list[int]] = {}
        used: set[ir.Value] = set()
        for op in block.ops:
            start = next(clock)
            buffers = {*op.reads, *op.writes}.union(*map(visit, op.regions))
            if isinstance(op, ir.Alloc):
                own[op.buffer] = [start] if op.zeroed or op.buffer.buffer.is_unbounded else []
            end = next(clock)
            for buffer in buffers.intersection(own):
                own[buffer] += [start, end]
            used |= buffers
        lives.update(
            {buffer: (min(times, default=0), max(times, default=0)) for buffer, times in own.items()}
        )
        return used

    visit(body)
    return lives
