"""Emits the maps that are spread over the lanes and the threads of a CPU.

Note [The first failure]. Lanes run a body op by op, so a later iteration may fail before an earlier one does.
A run that has failed is therefore repeated `carefully`, with one iteration in each group, to find the failure
that Python would meet first. Among threads, the runtime keeps that of the earliest chunk. A program that
updates an input in place cannot be repeated, so it runs carefully at once.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.dtypes import DType
from loopax._src.base.llvm import I1, I8, I32, I64, PTR
from loopax._src.codegen import messages, polls, scalar, vectors
from loopax._src.codegen.arena import Arena
from loopax._src.codegen.body import Body, Fail
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.memory import Group, Local, Memory
from loopax._src.codegen.scratch import Machine, Scratch
from loopax._src.codegen.tape import Stack, Variable
from loopax._src.codegen.vectors import Mask
from loopax._src.ir import reductions

_LINE_BYTES, _LEAST_ALIGNED_GROUPS = 64, 8
_MOST_OPS_TWICE = 400  # a second body, for full groups, takes as long to compile as the first


_Group = Callable[[ll.Value, ll.Value | None], None]


class Host(NamedTuple):
    """What a function on the CPU knows of its run."""

    worker: ll.Value
    carefully: ll.Value
    polled: frozenset[ir.Op]
    arena: Arena

    def poll(self, b: ll.IRBuilder, op: ir.Repeat) -> None:
        if op in self.polled:
            polls.emit(b, self.worker)


def needs_care(block: ir.Block) -> bool:
    return any(op.spreading and op.spreading.lanes > 1 and op.body.has(ir.Check) for op in block.find(ir.Map))


def scratch_of(schedule: ir.Schedule, op: ir.Map) -> Scratch:
    """What each thread needs for a map that they share."""
    assert op.spreading is not None
    return Scratch(schedule, Machine(gpu=False, sharers=op.spreading.lanes), op.body)


def new_stack(frame: Frame, worker: ll.Value) -> Stack:
    assert frame.schedule.tape is not None
    grows = frame.schedule.tape.grows
    return Stack(frame, worker if grows else None, lambda: messages.no_memory_for_tape(frame, worker))


class _Typed(NamedTuple):
    value: ll.Value
    dtype: DType


class HostBody(Body):
    """A body on the CPU. If it has one lane, it may hold maps."""

    def __init__(self, memory: Memory, mask: Mask, tape: Stack | None, fail: Fail, host: Host) -> None:
        super().__init__(memory, mask, tape, fail, functools.partial(host.poll, memory.b))
        self.host = host

    def _map(self, op: ir.Map) -> list[ll.Value]:
        assert op.spreading is not None
        b, count = self.b, llvm.resize(self.b, self._get(op.count), I64, dtypes.is_signed(op.count.dtype))
        count = llvm.intrinsic(b, "smax", count, I64(0)) if op.static_count is None else I64(op.static_count)
        if op.spreading.threads:
            self._fork(op, count)
            return []
        return [self._bits(op, count)] if op.kinds == ("bits",) else self._iterate(op, I64(0), count)

    def _alloc(self, op: ir.Alloc) -> None:
        if op.used is None or not op.buffer.buffer.is_unbounded:
            return super()._alloc(op)
        self._reserve(op, op.used)
        self.memory.locals[op.buffer] = Local(self.host.arena.pointer(op.buffer), 1, op.buffer.buffer, None)

    def _grow(self, op: ir.Grow) -> None:
        self._reserve(op, op.used)

    def _export(self, op: ir.Export) -> list[ll.Value]:
        b, memory, count = self.b, self.memory, llvm.resize(self.b, self._get(op.count), I64)
        copy = llvm.call(b, "malloc", PTR, size := b.mul(count, I64(op.buffer.dtype.itemsize)))
        with b.if_then(b.icmp_unsigned("==", copy, PTR(None)), likely=False):
            messages.no_memory(memory.frame, self.host.worker, memory.coordinates, op, count)
        llvm.call(b, "memcpy", PTR, copy, memory.locals[op.buffer].pointer, size)
        return [b.ptrtoint(copy, I64)]

    def _reserve(self, op: ir.Alloc | ir.Grow, used: ir.Value) -> None:
        memory, count = self.memory, llvm.resize(self.b, self._get(used), I64)
        fail = functools.partial(
            messages.no_memory, memory.frame, self.host.worker, memory.coordinates, op, count
        )
        self.host.arena.reserve(op.buffer, count, isinstance(op, ir.Grow), fail)

    def _print(self, op: ir.Print) -> None:
        b, offsets = self.b, [0, *itertools.accumulate(x.dtype.itemsize for x in op.values)]
        data = llvm.stack(b, ll.ArrayType(I8, offsets[-1]))
        for x, offset in zip(op.values, offsets, strict=False):
            b.store(
                scalar.to_memory(b, self._get(x), x.dtype), llvm.offset(b, data, I8, I64(offset)), align=1
            )
        worker, record = self.host.worker, llvm.stack(b, ll.ArrayType(I64, 4))
        for k, word in enumerate(
            [I64(self._prints.index(op)), data, I64(offsets[-1]), abi.message_of(b, worker)]
        ):
            b.store(word, llvm.offset(b, record, I64, I64(k)))
        send = b.load(field := abi.field_of(b, worker, abi.PRINT), typ=ll.PointerType(abi.PRINT_TYPE))
        with b.if_then(b.icmp_unsigned("!=", send, PTR(None))):
            status = b.call(send, [record])
            with b.if_then(b.icmp_unsigned("!=", status, I32(abi.PRINTED)), likely=False):
                b.store(PTR(None), field)
                with b.if_then(b.icmp_unsigned("!=", status, I32(abi.PRINT_FAILED))):
                    messages.interrupted(b, worker, "KeyboardInterrupt")  # which `raise_interrupt` knows
                b.ret(I32(1))

    @functools.cached_property
    def _prints(self) -> list[ir.Print]:
        return list(self.schedule.program.body.find(ir.Print))

    # Lanes

    def _iterate(self, op: ir.Map, begin: ll.Value, end: ll.Value) -> list[ll.Value]:
        """Runs the iterations from `begin`, which is a multiple of the lanes, to `end`."""
        assert op.spreading is not None
        b, lanes = self.b, op.spreading.lanes
        if lanes == 1:
            with llvm.counting(b, begin, end) as i:
                self.values[op.counter] = llvm.resize(b, i, scalar.register_type(op.counter.dtype))
                self.poll(op)
                self._block(op.body)
            return []
        empty = reductions.empty_state(op)
        state = [Variable(b, llvm.vector_of(scalar.register_type(x.dtype), lanes)) for x in empty]
        for variable, x in zip(state, empty, strict=True):
            variable.set(llvm.splat(b, self._get(x), lanes))
        group = functools.partial(self._group, op, state)
        has_checks = op.body.has(ir.Check) and not self.schedule.flags
        carefully = self.host.carefully if has_checks else I1(0)
        n, is_long = op.static_count or 0, (op.most or 2**31) >= _LEAST_ALIGNED_GROUPS * lanes
        # Groups start this much early, so that they store to whole cache lines.
        early = self._misalignment(op) if is_long and not op.kinds else None
        if n >= lanes and not has_checks and _is_idempotent(op):  # groups may overlap, so none needs a mask
            stop = b.select(b.icmp_unsigned("==", end, I64(n)), b.add(end, early), end) if early else end
            with llvm.counting(b, begin, stop, I64(lanes)) as i:
                i = llvm.intrinsic(b, "usub.sat", i, early) if early else i
                group(llvm.intrinsic(b, "umin", i, I64(n - lanes)), None)
        elif n and n % lanes == 0 and not has_checks:
            with llvm.counting(b, begin, end, I64(lanes)) as i:
                group(i, None)
        elif (op.most or lanes) >= lanes and sum(1 for _ in op.inner()) <= _MOST_OPS_TWICE:
            self._with_masked_ends(group, lanes, begin, end, early, carefully)
        else:
            self._masked_groups(group, lanes, begin, end, carefully)
        return self._results(op, end, [_Typed(v.get(), x.dtype) for v, x in zip(state, empty, strict=True)])

    def _masked_groups(
        self, group: _Group, lanes: int, begin: ll.Value, end: ll.Value, carefully: ll.Value
    ) -> None:
        b = self.b
        step = b.select(carefully, I64(1), I64(lanes))
        with llvm.counting(b, begin, end, step) as i:
            group(i, llvm.intrinsic(b, "umin", b.sub(end, i), step))

    def _with_masked_ends(
        self,
        group: _Group,
        lanes: int,
        begin: ll.Value,
        end: ll.Value,
        early: ll.Value | None,
        carefully: ll.Value,
    ) -> None:
        b = self.b
        first = (
            llvm.intrinsic(b, "umin", b.add(begin, b.and_(b.neg(early), I64(lanes - 1))), end)
            if early
            else begin
        )
        last = b.select(carefully, first, b.add(first, b.and_(b.sub(end, first), I64(-lanes))))

        def full_groups(start: ll.Value) -> None:
            with llvm.counting(b, start, last, I64(lanes)) as i:
                group(i, None)

        if early is None:
            full_groups(first)
            return self._masked_groups(group, lanes, last, end, carefully)
        # To emit each body once, one turn runs the first end and the full groups, and another the last end.
        with llvm.counting(b, I32(0), I32(2)) as turn:
            is_first = b.icmp_unsigned("==", turn, I32(0))
            self._masked_groups(
                group, lanes, b.select(is_first, begin, last), b.select(is_first, first, end), carefully
            )
            full_groups(b.select(is_first, first, last))

    def _misalignment(self, op: ir.Map) -> ll.Value | None:
        """By how many elements the map's first run of stores starts past the beginning of a cache line."""
        assert op.spreading is not None
        b, inside = self.b, self.addresses.defined_in(op)
        for store in op.body.find(ir.Store):
            terms = ir.linear_form(store.index, inside)
            if (
                terms.pop(op.counter, 0) == 1
                and store.buffer not in inside
                and inside.keys().isdisjoint(terms)
            ):
                per_line = min(_LINE_BYTES // store.buffer.dtype.itemsize, op.spreading.lanes)
                return b.zext(b.and_(self.addresses.sum(terms), I32(per_line - 1)), I64)
        return None

    def _on_lanes(self, op: ir.Map, position: ll.Value, left: ll.Value | None) -> Body:
        """Runs one group of lanes, of which `left` have an iteration, or else all."""
        assert op.spreading is not None
        b, lanes = self.b, op.spreading.lanes
        group = Group(lanes, op.spreading.mask_bits, op.counter, op.most or 2**31 - 1, position, left)
        self.poll(op)
        inner = Body(self.memory.across(group), group.entry_mask(b), self.tape, self.fail, self.poll)
        inner.values, inner.uses, inner.widened = self.values, self.uses, dict(self.widened)
        self.values[op.counter] = scalar.register_type(op.counter.dtype)(0)
        inner.addresses.innermost = inner.addresses.map = op
        inner._block(op.body)
        return inner

    def _bits(self, op: ir.Map, count: ll.Value) -> ll.Value:
        assert op.spreading is not None
        b, lanes, word = self.b, op.spreading.lanes, Variable(self.b, I64)

        def group(position: ll.Value, left: ll.Value | None) -> None:
            inner = self._on_lanes(op, position, left)
            terms = vectors.where(b, inner.mask, inner._get(op.body.yields[0], True), 0)
            word.set(
                b.or_(word.get(), b.shl(llvm.resize(b, b.bitcast(terms, ll.IntType(lanes)), I64), position))
            )

        word.set(self._get(op.inits[0]))
        if op.static_count and op.static_count % lanes == 0:
            for position in range(0, op.static_count, lanes):
                group(I64(position), None)
        else:
            self._masked_groups(group, lanes, I64(0), count, I1(0))
        return word.get()

    def _group(self, op: ir.Map, state: list[Variable], position: ll.Value, left: ll.Value | None) -> None:
        b, inner = self.b, self._on_lanes(op, position, left)
        if op.kinds:
            counter, *terms = (_Typed(inner._get(x, True), x.dtype) for x in (op.counter, *op.body.yields))
            own = reductions.state_of(op.kinds, terms, counter)
            old = [_Typed(variable.get(), x.dtype) for variable, x in zip(state, own, strict=True)]
            new = reductions.combine(self._typed, op.kinds, old, own)
            for variable, x, y in zip(state, new, old, strict=True):
                variable.set(x.value if inner.mask is None else b.select(inner.mask, x.value, y.value))

    def _typed(self, kind: str, *args: _Typed) -> _Typed:
        source, result = args[-1].dtype, ir.ELEMENTWISE[kind].result
        result = source if result is None else result
        return _Typed(scalar.emit(self.b, kind, source, result, [x.value for x in args]), result)

    def _results(self, op: ir.Map, count: ll.Value, state: list[_Typed]) -> list[ll.Value]:
        """Combines the lanes, as Note [Order of sums] says."""
        b, results = self.b, []
        while state and llvm.lanes_of(state[0].value.type) > 1:
            halves = [[_Typed(half, x.dtype) for half in vectors.halves(b, x.value)] for x in state]
            state = reductions.combine(self._typed, op.kinds, *zip(*halves, strict=True))
        for kind, init, total in zip(op.kinds, op.inits, reductions.totals_of(op.kinds, state), strict=True):
            x, start = total.value, self._get(init)
            if kind in reductions.FOLDS:
                results.append(scalar.emit(b, kind, init.dtype, init.dtype, [start, x]))
            else:
                x = llvm.resize(b, x, start.type) if kind in reductions.SEARCHES else x
                results.append(b.select(b.icmp_signed(">", count, I64(0)), x, start))
        return results

    # Threads

    def _fork(self, op: ir.Map, count: ll.Value) -> None:
        """Makes the body a task, and has the runtime share its groups of lanes among threads."""
        assert op.spreading is not None
        b, frame, lanes = self.b, self.memory.frame, op.spreading.lanes
        free = ir.free_values(op.body)
        shared = {x: self.memory.locals[x].pointer for x in free if x in self.memory.locals}
        scalars = [x for x in free if not x.is_buffer]
        # With flags, a failed check is no failure of the run. The task marks it here.
        has_failed = llvm.stack(b, I8)
        b.store(I8(0), has_failed)
        extras = [count, self.host.carefully, has_failed, *self.memory.coordinates, *map(self._get, scalars)]
        scratch = scratch_of(self.schedule, op)
        types = [I64, I64, PTR, *(x.type for x in extras)]
        task = Frame(b.module, "map", scratch, scratch.locals, types, list(shared))
        self._define_task(task, op, list(shared), scalars)

        arrays = task.arguments(frame.pointers | shared)
        context, entry = _entry(b, task, arrays, frame.sizes, extras)
        groups = b.udiv(b.add(count, I64(lanes - 1)), I64(lanes))
        cost = b.udiv(b.mul(groups, I64(op.spreading.cycles)), I64(ir.CYCLES_PER_NANOSECOND))
        fork = b.load(abi.field_of(b, self.host.worker, abi.FORK), typ=ll.PointerType(abi.FORK_TYPE))
        status = b.call(fork, [self.host.worker, entry, context, groups, cost, I64(scratch.size)])
        with b.if_then(b.icmp_unsigned("!=", status, I32(0)), likely=False):
            for check in list(op.body.find(ir.Check))[:1] if self.schedule.flags else ():
                with b.if_then(b.icmp_unsigned("!=", b.load(has_failed, typ=I8), I8(0))):
                    assert self.fail is not None
                    self.fail(check, [], None)
            b.ret(I32(1))

    def _define_task(self, task: Frame, op: ir.Map, shared: list[ir.Value], scalars: list[ir.Value]) -> None:
        assert op.spreading is not None
        b, lanes, rank = task.b, I64(op.spreading.lanes), self.schedule.rank
        begin, end, worker, count, carefully, has_failed, *rest = task.extras

        def mark_failure(*_: object) -> None:
            b.atomic_rmw("xchg", has_failed, I8(1), "monotonic")
            b.ret(I32(1))

        report = functools.partial(messages.failed_check, task, worker, rest[:rank])
        fail: Fail = mark_failure if self.schedule.flags else report
        memory = Memory.of_item(
            task, rest[:rank], {x: Local(task.pointers[x], 1, x.buffer, None) for x in shared}
        )
        tape = new_stack(task, worker) if op.body.has(ir.Push) else None
        body = HostBody(
            memory, None, tape, fail, Host(worker, carefully, self.host.polled, Arena(task, worker))
        )
        body.values.update(zip(scalars, rest[rank:], strict=True))
        body.uses = self.uses
        body._iterate(op, b.mul(begin, lanes), llvm.intrinsic(b, "umin", b.mul(end, lanes), count))
        b.ret(I32(0))
        task.function.attributes.add("noinline")


def _is_idempotent(op: ir.Map) -> bool:
    """Whether an iteration may run twice."""
    own = {alloc.buffer for alloc in op.body.find(ir.Alloc)}
    read = {buffer for inner in op.inner() for buffer in inner.reads}
    read.update(store.buffer for store in op.body.find(ir.Store) if store.combine)
    return not op.kinds and all(x in own or x not in read for inner in op.inner() for x in inner.writes)


def _entry(
    b: ll.IRBuilder,
    task: Frame,
    arrays: Sequence[ll.Value],
    sizes: Sequence[ll.Value],
    extras: Sequence[ll.Value],
) -> tuple[ll.Value, ll.Function]:
    """Packs a call's arguments into a context. Gives that, and the function that unpacks it."""
    values = [*arrays, *sizes, *extras]
    record = ll.LiteralStructType([x.type for x in values])

    def field(b: ll.IRBuilder, context: ll.Value, k: int) -> ll.Value:
        return b.gep(context, [I32(0), I32(k)], source_etype=record)

    context = llvm.stack(b, record)
    for k, x in enumerate(values):
        b.store(x, field(b, context, k))
    entry = ll.Function(b.module, abi.TASK_TYPE, b.module.get_unique_name("task"))
    entry.linkage = "internal"
    e, (given, begin, end, worker) = ll.IRBuilder(entry.append_basic_block()), entry.args
    loaded = iter([e.load(field(e, given, k), typ=x.type) for k, x in enumerate(values)])
    arrays, sizes = [next(loaded) for _ in arrays], [next(loaded) for _ in sizes]
    scratch = e.load(abi.field_of(e, worker, abi.SCRATCH), typ=PTR)
    e.ret(task.call(e, arrays, scratch, sizes, begin, end, worker, *loaded))
    return context, entry
