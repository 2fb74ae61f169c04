"""Emits an item that a warp or a block shares. See Note [Teams] in lower/gpu/teams.py.

A check in a team's scalar code fails in all its threads at once. A thread that fails inside a map only leaves
the map. At its end the team votes, and fails together. So no barrier is left waiting.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import dtypes, limits, llvm
from loopax._src.base.llvm import I1, I8, I32, I64, PTR
from loopax._src.codegen import atomics, barriers, scalar, warps
from loopax._src.codegen.body import Body, Fail
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.memory import Local, Memory
from loopax._src.codegen.scratch import Machine, Scratch, lifetimes
from loopax._src.codegen.tape import Variable
from loopax._src.codegen.warps import WARP
from loopax._src.ir import expand, reductions

_MOST_UNROLLED_OPS, _MOST_COPIES = 128, 8


@dataclass(eq=False)
class _Slot:
    """Memory that locals use in turn. There is a copy for each `team` of threads."""

    team: int
    itemsize: int
    busy_until: int = 0
    size: int = 0
    offset: int | None = None  # in scratch, unless it lies in shared memory


def _owners(block: ir.Block, team: int, machine: Machine) -> Iterator[tuple[ir.Alloc, int]]:
    """Each local, with the threads that share it. A large one of serial code needs only one copy."""
    for op in block.ops:
        if isinstance(op, ir.Alloc):
            yield op, team
        elif not isinstance(op, ir.Map):
            for region in op.regions:
                yield from _owners(region, team, machine)
        elif barriers.team_of(op) > 1:
            yield from _owners(op.body, WARP, machine)
        else:
            for x in op.body.find(ir.Alloc):
                is_shared = op.most == 1 and x.buffer.buffer.nbytes > machine.stack_bytes
                yield x, team if is_shared else 1


def _skews(body: ir.Block) -> dict[ir.Value, int]:
    """For each local whose columns a warp walks, the power of two in its stride, if that is large.

    The column would lie in one or two of shared memory's banks, so a gap is left after so many elements.
    """
    found = {}
    for op in (op for op in body.find(ir.Map) if barriers.team_of(op) == 1):
        for access in (x for x in op.inner() if isinstance(x, ir.Load | ir.Store)):
            stride = abs(ir.linear_form(access.index)[op.counter])
            if stride and stride % (WARP // 2) == 0 and access.buffer.buffer.nbytes < limits.GPU_SHARED_BYTES:
                found[access.buffer] = (stride & -stride).bit_length() - 1
    return found


class TeamScratch(Scratch):
    """Puts the locals that threads share in shared memory, from the smallest, and the rest in scratch."""

    def __init__(self, schedule: ir.Schedule, machine: Machine) -> None:
        body, threads = schedule.program.body, machine.sharers
        teams = {op.buffer: team for op, team in _owners(body, schedule.team, machine)}
        own = {x for x, team in teams.items() if team == 1}
        leaves = (op for op in body.find(ir.Map) if any(x.buffer in own for x in op.body.find(ir.Alloc)))
        ops = (x for op in leaves if barriers.team_of(op) == 1 for x in op.body.ops)
        super().__init__(schedule, machine, ir.Block((), tuple(ops), ()), excluded=teams.keys() - own)
        self.slots: dict[ir.Value, _Slot] = {}
        self.skews = {x: shift for x, shift in _skews(body).items() if teams.get(x, 1) > 1}
        lives, slots = lifetimes(body), list[_Slot]()
        for x in sorted((x for x in teams if x not in own), key=lives.__getitem__):
            kind, (birth, death), size = (teams[x], x.dtype.itemsize), lives[x], max(self.extent(x), 1)
            free = [slot for slot in slots if (slot.team, slot.itemsize) == kind and slot.busy_until < birth]
            # A small local would take a large slot with it into scratch.
            if not (free := [slot for slot in free if size / 4 <= slot.size <= size * 4]):
                slots += (free := [_Slot(*kind)])
            slot = self.slots[x] = min(free, key=lambda slot: abs(slot.size - size))
            slot.size, slot.busy_until = max(slot.size, size), death
        states = max((len(reductions.empty_state(op)) for op in body.find(ir.Map)), default=0)
        self.exchange = states * threads // WARP * (schedule.team > WARP)  # words, for the warps' results
        sums = sum(x.buffer.nbytes + 8 for x in schedule.partials) * threads // WARP
        room, self.spills = limits.GPU_SHARED_BYTES - 8 * self.exchange - sums, False
        for slot in sorted(slots, key=self.nbytes):
            if (room := room - self.nbytes(slot) - 8) < 0:
                slot.offset, self.spills = self._take(self.nbytes(slot)), True

    def extent(self, x: ir.Value) -> int:
        """Its elements and its gaps."""
        return x.buffer.size + (x.buffer.size >> self.skews.get(x, 63))

    def nbytes(self, slot: _Slot) -> int:
        return slot.size * slot.itemsize * (self.machine.sharers // slot.team)


def run_item(frame: Frame, position: Sequence[ll.Value], partials: dict[ir.Value, Local]) -> None:
    """Every thread of the item's team must get here."""
    b, schedule, memory = frame.b, frame.schedule, Memory.of_item(frame, position, partials)
    for output in schedule.modes:  # or LLVM would move their loads and stores across barriers
        frame.pointers[output].attributes.discard("noalias")
    failed, done = b.append_basic_block(), b.append_basic_block()
    body = _TeamBody(memory, lambda *_: b.branch(failed))
    body.run(schedule.program.body)
    b.branch(done)
    b.position_at_end(failed)
    with b.if_then(b.icmp_unsigned("==", body.rank(), I32(0))):
        for flag in schedule.flags:  # other teams may fail at once
            pointer = memory.address(flag, I32(0))
            if flag.dtype == dtypes.BOOL:
                b.asm(ll.FunctionType(llvm.VOID, [PTR]), "st.relaxed.gpu.u8 [$0], 0;", "l", [pointer], True)
            else:
                b.atomic_rmw("add", pointer, I32(1), "monotonic")
    b.branch(done)
    b.position_at_end(done)


class _TeamBody(Body):
    def __init__(self, memory: Memory, fail: Fail) -> None:
        super().__init__(memory, None, None, fail)
        assert isinstance(memory.frame.scratch, TeamScratch)
        schedule, self.scratch = self.schedule, memory.frame.scratch
        self.team = schedule.team  # the threads that run the ops that are being emitted
        self.thread = warps.register(self.b, "tid.x")
        outputs = {x: x for x in schedule.modes if x not in (*schedule.partials, *schedule.flags)}
        self.places = {**outputs, **self.scratch.slots}
        self.waits = barriers.Barriers(schedule.program.body, self.team, self.places).before
        self._memory_of = functools.cache(lambda key, *type_: warps.shared(self.b.module, *type_))

    def rank(self) -> ll.Value:
        return self.b.and_(self.thread, I32(self.team - 1))

    def _block(self, block: ir.Block) -> None:
        for op in block.ops:
            if op in self.waits:
                warps.barrier(self.b, self.team)
            self.values.update(
                zip(op.results, getattr(self, f"_{type(op).__name__.lower()}")(op) or (), strict=False)
            )

    def _alloc(self, op: ir.Alloc) -> None:
        if (slot := self.scratch.slots.get(op.buffer)) is None:
            return super()._alloc(op)
        b, element = self.b, scalar.memory_type(op.buffer.dtype)
        if slot.offset is None:
            start = b.addrspacecast(self._memory_of(slot, I8, self.scratch.nbytes(slot)), PTR)
        else:
            start = llvm.offset(b, self.memory.frame.scratch_pointer, I8, I64(slot.offset))
        if slot.team < self.scratch.machine.sharers:
            copy = b.zext(b.udiv(self.thread, I32(slot.team)), I64)
            start = llvm.offset(b, start, element, b.mul(copy, I64(slot.size)))
        self.memory.locals[op.buffer] = Local(start, 1, op.buffer.buffer, None)
        if op.zeroed:  # only in serial code
            with llvm.counting(b, I64(0), I64(self.scratch.extent(op.buffer))) as i:
                b.store(element(0), llvm.offset(b, start, element, i))

    def _index(self, op: ir.Access) -> ll.Value:
        index, shift = self._get(op.index), self.scratch.skews.get(op.buffer)
        return self.b.add(index, self.b.lshr(index, index.type(shift))) if shift else index

    def _load(self, op: ir.Load) -> list[ll.Value]:
        if op.buffer not in self.schedule.flags:
            return super()._load(op)
        # A stage asks whether its item has failed. Another team may be failing now, so this one must agree.
        b = self.b
        count = b.load_atomic(self.memory.address(op.buffer, I32(0)), "monotonic", 4, typ=I32)
        return [b.zext(warps.any_thread(b, self.team, b.icmp_unsigned("!=", count, I32(0))), I32)]

    def _store(self, op: ir.Store) -> None:
        if not op.combine or op.buffer not in self.places:
            return super()._store(op)
        pointer = self.memory.address(op.buffer, self._index(op))
        atomics.update(self.b, pointer, self._get(op.value), op.combine, op.buffer.dtype)

    def _computed(self, build: Callable[[ir.Builder], Sequence[ir.Value]]) -> list[ir.Value]:
        """Emits scalar ops of the IR."""
        found = build(builder := ir.Builder())
        self._block(builder.scope.finish())
        return list(found)

    def _named(self, xs: Sequence[ll.Value], like: Sequence[ir.Value]) -> list[ir.Value]:
        names = [ir.Value(x.dtype) for x in like]
        self.values.update(zip(names, xs, strict=True))
        return names

    def _combined(self, op: ir.Map, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> list[ir.Value]:
        return self._computed(lambda b: reductions.combine(b.op, op.kinds, left, right))

    def _map(self, op: ir.Map) -> list[ll.Value]:
        b, empty, team, fail = self.b, reductions.empty_state(op), self.team, self.fail
        state = [Variable(b, scalar.register_type(x.dtype)) for x in empty]
        has_failed, end = Variable(b, I1), b.append_basic_block()
        for variable, x in zip((*state, has_failed), (*empty, ir.FALSE), strict=True):
            variable.set(self._get(x))

        def leave(*_: object) -> None:
            has_failed.set(I1(1))
            b.branch(end)

        def iteration() -> None:
            self.team, self.fail = barriers.team_of(op), leave
            self._block(op.body)
            own = reductions.state_of(op.kinds, op.body.yields, op.counter)
            new = self._combined(op, self._named([x.get() for x in state], empty), own)
            for variable, x in zip(state, new, strict=True):
                variable.set(self._get(x))
            if self.team > 1:
                warps.barrier(b, self.team)
            self.team, self.fail = team, fail

        self._iterate(op, iteration)
        b.branch(end)
        b.position_at_end(end)
        if op.body.has(ir.Check):
            with b.if_then(warps.any_thread(b, team, has_failed.get()), likely=False):
                assert fail is not None
                fail(next(op.body.find(ir.Check)), [], None)
        elif barriers.ends_with_barrier(op, team):
            warps.barrier(b, team)
        if not op.kinds:
            return []
        total = self._total(op, self._named([x.get() for x in state], empty))
        results = self._computed(lambda b: expand.results_with_inits(b, op, op.count, op.inits, total))
        return [self._get(x) for x in results]

    def _iterate(self, op: ir.Map, iteration: Callable[[], None]) -> None:
        """Runs this thread's iterations."""
        assert op.spreading is not None
        b, lanes, each = self.b, op.spreading.lanes, barriers.team_of(op)
        type_, signed = I32 if (op.most or 2**31) < 2**30 else I64, dtypes.is_signed(op.count.dtype)
        count = self._get(op.count)
        count = llvm.resize(b, llvm.intrinsic(b, "smax", count, count.type(0)) if signed else count, type_)
        first = llvm.resize(b, b.udiv(self.rank(), I32(each)), type_)
        if lanes * each < self.team:
            count = b.select(b.icmp_unsigned("<", first, type_(lanes)), count, type_(0))
        is_short = op.most is not None and op.most <= lanes
        with (
            b.if_then(b.icmp_unsigned("<", first, count))
            if is_short
            else llvm.counting(b, first, count, type_(lanes)) as i
        ):
            self.values[op.counter] = llvm.resize(
                b, first if is_short else i, scalar.register_type(op.counter.dtype)
            )
            iteration()
            latch = b.block
        # A thread waits for each load, unless those of several iterations can start together.
        copies = min(_MOST_UNROLLED_OPS // (len(list(op.inner())) + 1), _MOST_COPIES)
        is_plain = not op.body.has(ir.Repeat, ir.Check, ir.Alloc) and not any(
            x.combine for x in op.body.find(ir.Store)
        )
        if not is_short and is_plain and copies > 1 and op.body.has(ir.Load):
            llvm.hint_loop(latch.terminator, "unroll.count", I32(1 << copies.bit_length() - 1))

    def _total(self, op: ir.Map, state: list[ir.Value]) -> list[ir.Value]:
        """The state of all the threads together, in each of them. A block has just passed a barrier."""
        assert op.spreading is not None
        b, lanes = self.b, op.spreading.lanes
        state = self._tree(op, state, min(lanes, WARP))
        if self.team > WARP:
            count, words = -(-lanes // WARP), self._memory_of(None, I64, self.scratch.exchange)
            warp = b.udiv(self.thread, I32(WARP))

            def word(warp: ll.Value, k: int) -> ll.Value:
                return b.gep(words, [I32(0), b.add(b.mul(warp, I32(len(state))), I32(k))])

            with b.if_then(b.icmp_unsigned("==", b.and_(self.thread, I32(WARP - 1)), I32(0))):
                for k, x in enumerate(state):
                    b.store(warps.to_bits(b, self._get(x), I64), word(warp, k))
            warps.barrier(b, self.team)
            source = b.and_(self.thread, I32(count - 1))
            found = [
                warps.from_bits(b, b.load(word(source, k)), self._get(x).type) for k, x in enumerate(state)
            ]
            if count == 1:
                return self._named(found, state)
            state = self._tree(op, self._named(found, state), count)
        return self._named([warps.shuffle(b, "idx", self._get(x), I32(0)) for x in state], state)

    def _tree(self, op: ir.Map, state: list[ir.Value], lanes: int) -> list[ir.Value]:
        """Leaves that of a warp's first `lanes` in its first thread, as Note [Order of sums] says."""
        while lanes := lanes // 2:
            upper = [warps.shuffle(self.b, "down", self._get(x), I32(lanes)) for x in state]
            state = self._combined(op, state, self._named(upper, state))
        return state
