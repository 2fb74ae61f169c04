"""Runs the threads of one block on one core.

Threads that never meet run one after another. Otherwise they take turns, warp by warp, each running until
it has to wait. A whole round in which no thread could run means that none ever will.
"""

import contextlib
from collections.abc import Callable, Iterator

from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx.collectives import BARRIERS
from loopax._src.foreign.ptx.values import POINTER, PRED, U8, U32, U64, Value

# Runs a thread until it ends or waits, and gives its status. On a failure it leaves the function.
Step = Callable[[Value], Value]


def _lowest(lanes: Value) -> Value:
    return lanes.code.call("llvm.cttz.i32", U32, lanes, lanes.code.constant(PRED, 0))


@contextlib.contextmanager
def _ordered(machine: m.Machine, count: int) -> Iterator[Value]:
    """Loops over so many warps or lanes, in the launch's order."""
    numbers = [k for k in machine.launch.order if k < count]
    with machine.code.count(0, count) as k:
        yield machine.code.string(bytes(numbers).decode()).at(k).load(U8).to(k.type) if numbers else k


def run_in_order(machine: m.Machine, step: Step) -> None:
    with machine.code.count(0, machine.launch.threads) as thread:
        step(thread)


class Turns:
    """Emits the scheduler for threads that meet."""

    def __init__(self, machine: m.Machine, step: Step) -> None:
        self.machine, self.code, self.step = machine, machine.code, step
        self.warps = machine.launch.warps
        self.live_warps, self.progress = self.code.allocate(8), self.code.allocate(8)
        # For each barrier: the warps that have arrived, those it waits for (0 for all), and its sum.
        self.arrived, self.expected, self.sums = (self.code.allocate(8 * BARRIERS) for _ in range(3))

    def run(self, each_round: Callable[[], None]) -> None:
        code, machine = self.code, self.machine
        with code.count(0, 32 * self.warps) as thread:
            machine.team(m.WAIT, thread).store(
                (thread < machine.launch.threads).select(thread.like(m.READY), m.GONE)
            )
        with code.count(0, BARRIERS) as barrier:
            self._reset(barrier)
        self.live_warps.store(self.warps)
        with code.loop() as done:
            each_round()
            self.progress.store(0)
            with _ordered(machine, self.warps) as warp:
                self._turn(warp * 32)
            code.jump_if(self.live_warps.load(U64).eq(0), done)
            with code.count(0, BARRIERS) as barrier:
                self._release_barrier(barrier)
            with code.when(self.progress.load(U64).eq(0)):
                self._report_deadlock()

    def _lanes(self, first: Value, word: Value | int, mask: int = -1) -> Value:
        return m.lanes_where(self.machine.team(m.WAIT, first), first.like(word), mask)

    @contextlib.contextmanager
    def _each(self, first: Value, lanes: Value) -> Iterator[Value]:
        """Loops over the threads whose bits are set in `lanes`."""
        if self.machine.launch.order:
            with _ordered(self.machine, 32) as lane, self.code.when((lanes >> lane).to(PRED)):
                yield first + lane
            return
        remaining = self.code.allocate(4)
        remaining.store(lanes)
        with self.code.loop() as done:
            bits = remaining.load(U32)
            self.code.jump_if(bits.eq(0), done)
            remaining.store(bits & (bits - 1))
            yield first + _lowest(bits)

    def _turn(self, first: Value) -> None:
        code, machine = self.code, self.machine
        ready = self._lanes(first, m.READY)
        with code.when(ready.ne(0)):
            self.progress.store(1)
            with self._each(first, ready) as thread, code.when(self.step(thread).ne(m.SUSPENDED)):
                machine.team(m.WAIT, thread).store(m.GONE)
            alive = ~self._lanes(first, m.GONE)
            self.live_warps.store(self.live_warps.load(U64) - alive.eq(0))
            self._release_groups(first, alive)
            self._arrive(first, alive)

    def _release_groups(self, first: Value, alive: Value) -> None:
        """Releases each group of lanes that wait for the same thing, if it is complete."""
        code, machine = self.code, self.machine
        remaining = code.allocate(4)
        remaining.store(self._lanes(first, m.AT_WARP, 0xFF) | self._lanes(first, m.AT_CONVERGENCE, 0xFF))
        with code.loop() as done:
            bits = remaining.load(U32)
            code.jump_if(bits.eq(0), done)
            word = machine.team(m.WAIT, first + _lowest(bits)).load(U64)
            group = self._lanes(first, word)
            remaining.store(bits & ~group)
            complete = group.eq(alive & word >> 32) | word.to(U8).eq(m.AT_CONVERGENCE)
            with code.when(complete), self._each(first, group) as thread:
                machine.team(m.WAIT, thread).store(m.READY)
                machine.team(m.SEEN, thread).store(machine.team(m.POSTED, thread).load(U64))
                machine.team(m.MEMBERS, thread).store(group)

    def _arrive(self, first: Value, alive: Value) -> None:
        """A warp arrives at a barrier when all its lanes that have not exited wait there."""
        code, machine = self.code, self.machine
        word = machine.team(m.WAIT, first + (_lowest(alive) & 31)).load(U64)
        waits = word.to(U8).eq(m.AT_BARRIER)
        with code.when((waits | word.to(U8).eq(m.ARRIVING)) & self._lanes(first, word).eq(alive)):
            barrier = word >> 8 & 0xFF
            arrived, total = self.arrived.at(barrier, 8), self.sums.at(barrier, 8)
            arrived.store(arrived.load(U64) + 1)
            self.expected.at(barrier, 8).store(word >> 37)
            with self._each(first, alive) as thread:
                total.store(total.load(U64) + machine.team(m.POSTED, thread).load(U64))
                machine.team(m.WAIT, thread).store(waits.select(barrier << 8 | m.PARKED, m.READY))
            self._release_barrier(barrier)

    def _release_barrier(self, barrier: Value) -> None:
        code, machine = self.code, self.machine
        arrived, expected = self.arrived.at(barrier, 8).load(U64), self.expected.at(barrier, 8).load(U64)
        with code.when(arrived >= expected.ne(0).select(expected, self.live_warps.load(U64)).max(1)):
            total = self.sums.at(barrier, 8).load(U64)
            with code.count(0, machine.launch.threads) as thread:
                wait = machine.team(m.WAIT, thread)
                with code.when(wait.load(U64).eq(barrier << 8 | m.PARKED)):
                    wait.store(m.READY)
                    machine.team(m.SEEN, thread).store(total)
            self._reset(barrier)
            self.progress.store(1)

    def _reset(self, barrier: Value) -> None:
        self.arrived.at(barrier, 8).store(0)
        self.sums.at(barrier, 8).store(0)

    def _report_deadlock(self) -> None:
        code, machine = self.code, self.machine
        with (
            code.count(0, machine.launch.threads) as thread,
            code.when(machine.team(m.WAIT, thread).load(U64).ne(m.GONE)),
        ):
            machine.word(m.THREAD).store(thread)
            problem = (
                "this barrier can never complete: it waits for threads that wait elsewhere or do not exist."
            )
            machine.report(machine.team(m.SITE, thread).load(POINTER), code.string(problem))
            code.leave("ret i32 1")
