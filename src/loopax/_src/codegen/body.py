"""Emits the ops of one group of lanes.

Note [Masks]. A uniform value is an LLVM scalar, and any other a vector. Uniform control flow is plain
branches. Varying control flow narrows the mask of active lanes, and skips a region that has none, so code
always runs for at least one item. That makes a uniform load safe with no mask. Inactive lanes compute
garbage, which never reaches memory, a check or a result. Where every lane is known to be active, the mask
is None. A consecutive value is held as a scalar: its distance from the index along the lanes. That
does not change along a row, so an address is a fixed base plus the group's position.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import dtypes, llvm
from loopax._src.base.dtypes import INT32, INT64
from loopax._src.base.llvm import I64
from loopax._src.codegen import scalar, vectors
from loopax._src.codegen.addresses import Addresses
from loopax._src.codegen.masks import LOGIC, Masks
from loopax._src.codegen.memory import Memory, new_local
from loopax._src.codegen.tape import Stack
from loopax._src.codegen.vectors import Mask
from loopax._src.ir import Spread

Fail = Callable[[ir.Check, list[ll.Value], Mask], None]
"""Ends the current basic block for a failed check. It takes the check's values and the lanes that failed."""

_SLOW_ON_GARBAGE = ("sin", "cos", "tan", "rem")
_LOOP_ALIGNMENT = 64  # a tight loop that straddles two lines of the cache is a tenth slower
_MOST_UNROLLED_OPS = 128
_GPU_UNROLLED_CYCLES, _MOST_COPIES = 256, 32


def _unrolled_size(op: ir.Op) -> float:
    """How many ops on floats and memory `op` has once its loops are written out. Integers mostly fold."""
    if not op.regions:
        return not isinstance(op, ir.Apply) or dtypes.is_float(op.args[-1].dtype)
    count = (op.static_count or math.inf) if isinstance(op, ir.Loop) else math.inf
    return count * (1 + sum(map(_unrolled_size, op.regions[0].ops)))


def _unrolling(op: ir.Loop, schedule: ir.Schedule) -> int:
    """A GPU thread waits for each load, unless several trips' loads can start together."""
    if not op.is_counted or op.body.has(ir.Repeat, ir.Check) or not op.body.has(ir.Load):
        return 1
    if any(store.buffer in schedule.warp_sums for store in op.body.find(ir.Store)):
        return 1  # LLVM cannot unroll a loop in which a warp's threads meet, and would print a warning
    cost = sum(ir.ELEMENTWISE[x.kind].cost if isinstance(x, ir.Apply) else 1 for x in op.inner())
    return min(1 << max(int(_GPU_UNROLLED_CYCLES // cost).bit_length() - 1, 0), _MOST_COPIES)


def _goes_on_with_a_hash(op: ir.Apply) -> bool:
    """LLVM's strength reduction would follow a loop's counter through every round, and take many seconds."""
    is_sum = op.kind == "add" and op.result.dtype == dtypes.UINT32
    return is_sum and all(any(x.made_by(kind) for x in op.args) for kind in ("add", "xor"))


class Body:
    def __init__(
        self,
        memory: Memory,
        mask: Mask,
        tape: Stack | None,
        fail: Fail | None,
        poll: Callable[[ir.Repeat], None] = lambda op: None,
    ) -> None:
        self.memory, self.b, self.schedule, self.lanes = memory, memory.b, memory.schedule, memory.lanes
        self.masks = Masks(self.b, self.lanes, memory.group.mask_bits)
        self.mask = self.entry_mask = mask and self.masks.hold(mask)
        self.tape, self.fail, self.poll = tape, fail, poll
        indices = self.schedule.program.indices
        places = zip(indices, memory.coordinates[self.schedule.rank - len(indices) :], strict=True)
        self.values = {
            i: llvm.resize(self.b, I64(0) if self._varies(i) else x, scalar.register_type(i.dtype))
            for i, x in places
        }
        self.addresses = Addresses(memory, self._held)
        self.uses: dict[ir.Value, int] = {}
        # Uniform indices that are at hand in 64 bits. Widening one again would lengthen a tight loop.
        self.widened: dict[ir.Value, ll.Value] = {}
        self.inside: dict[tuple[ir.Value, ...], ll.Value] = {}  # whether a wrapped index is below its limit

    def run(self, block: ir.Block) -> None:
        self.uses = ir.use_counts(block)
        self._block(block)

    def _varies(self, x: ir.Value) -> bool:
        return x in self.schedule.spreads

    def _held(self, x: ir.Value) -> ll.Value:
        if isinstance(x, ir.Const | ir.Undef):
            return scalar.register_type(x.dtype)(x.value if isinstance(x, ir.Const) else 0)
        return self.values[x]

    def _get(self, x: ir.Value, varying: bool = False) -> ll.Value:
        if self.schedule.spread(x) == Spread.CONSECUTIVE:
            return self._consecutive(self._held(x))
        return llvm.splat(self.b, self._held(x), self.lanes) if varying else self._held(x)

    def _consecutive(self, distance: ll.Value) -> ll.Value:
        position = llvm.resize(self.b, self.memory.group.position, distance.type)
        return vectors.consecutive(self.b, self.b.add(distance, position), self.lanes)

    def _like(self, xs: Sequence[ir.Value], models: Sequence[ir.Value]) -> list[ll.Value]:
        return [self._get(x, self._varies(model)) for x, model in zip(xs, models, strict=True)]

    def _block(self, block: ir.Block) -> None:
        probe = self.memory.frame.probe
        for op in block.ops:
            emit = getattr(self, f"_{type(op).__name__.lower()}")
            results = probe.around(self, op, emit) if probe else emit(op)
            self.values.update(zip(op.results, results or (), strict=False))

    def _masked(self, mask: Mask, block: ir.Block) -> None:
        outer, self.mask = self.mask, mask
        self._block(block)
        self.mask = outer

    def _apply(self, op: ir.Apply) -> list[ll.Value]:
        varying, is_select = self._varies(op.result), op.kind == "select"
        if varying and op.kind in LOGIC and op.result.dtype == dtypes.BOOL:
            return [self.masks.logic(op.kind, *map(self._get, op.args))]
        if self.schedule.spread(op.result) == Spread.CONSECUTIVE:
            args = [self._held(x) for x in op.args]
        else:
            args = [
                self._get(x, varying and not (is_select and position == 0))
                for position, x in enumerate(op.args)
            ]
        if not varying and not self.memory.frame.machine.gpu and (index := self._uniform_index(op, args)):
            return [index]
        if varying and op.kind in _SLOW_ON_GARBAGE and self.mask is not self.entry_mask:
            args[0] = vectors.where(self.b, self.mask, args[0], 0)
        result = scalar.emit(self.b, op.kind, op.args[-1].dtype, op.result.dtype, args)
        is_hidden = not (varying or self.memory.frame.machine.gpu) and _goes_on_with_a_hash(op)
        return [llvm.opaque(self.b, result) if is_hidden else result]

    def _uniform_index(self, op: ir.Apply, args: list[ll.Value]) -> ll.Value | None:
        """The ops between an index and its address, in the form that suits a CPU."""
        b, x, result = self.b, op.args[0], op.result
        if op.kind == "convert" and (x.dtype, result.dtype) == (INT64, INT32) and x.made_by("assume", "wrap"):
            self.widened[result] = args[0]
        elif op.kind == "below" and op.args in self.inside:
            return self.inside[op.args]
        elif op.kind == "below" and x in self.widened:
            return b.icmp_unsigned("<", self.widened[x], llvm.resize(b, args[1], I64))
        elif op.kind == "wrap":
            # A branch keeps the wrap off the path to the load, and stands for the bounds check there too.
            i, n = (llvm.resize(b, arg, I64, signed=True) for arg in args)

            def wrapped() -> list[ll.Value]:
                found = scalar.emit(b, "wrap", INT64, INT64, [i, n])
                return [found, b.icmp_unsigned("<", found, n)]

            is_plain = b.icmp_unsigned("<", i, n)
            wide, self.inside[result, op.args[1]] = llvm.choose(
                b, is_plain, lambda: [i, llvm.I1(1)], wrapped, True
            )
            self.widened[result] = wide
            return llvm.resize(b, wide, args[0].type)
        return None

    def _index(self, op: ir.Access) -> ll.Value:
        x, counter = op.index, self.memory.group.counter
        spread = self.schedule.spread(x)
        if spread == Spread.UNIFORM:
            return self.widened.get(x) or self.addresses.stepping(op) or self._get(x)
        if spread == Spread.CONSECUTIVE and counter is not None and counter.dtype == INT32:
            # Both it and the lanes' index lie in [0, 2**31), so their distance has not wrapped.
            return self._consecutive(
                self.addresses.stepping(op) or llvm.resize(self.b, self._held(x), I64, signed=True)
            )
        return self._get(x)

    def _alloc(self, op: ir.Alloc) -> None:
        self.memory.locals[op.buffer] = new_local(
            self.memory.frame, self.lanes, op.buffer, self.mask, op.zeroed
        )

    def _load(self, op: ir.Load) -> list[ll.Value]:
        if strided := self.addresses.strided(op):
            return [self.memory.load_strided(op.buffer, *strided, self.mask)]
        return [self.memory.load(op.buffer, self._index(op), self.schedule.spread(op.index), self.mask)]

    def _store(self, op: ir.Store) -> None:
        if strided := self.addresses.strided(op):
            x = self._get(op.value, True)
            return self.memory.write_strided(op.buffer, *strided, x, self.mask, op.combine)
        index, spread = self._index(op), self.schedule.spread(op.index)
        self.memory.write(op.buffer, index, spread, self._get(op.value), self.mask, op.combine)

    def _transfer(self, op: ir.Transfer) -> None:
        self.memory.transfer(op, self._get(op.start))

    def _push(self, op: ir.Push) -> None:
        assert self.tape is not None
        first = self.tape.records[op.label] if op.is_rerun else op
        pairs = zip(op.values, map(self._varies, first.values), strict=True)
        self.tape.push(
            first, self.lanes, [self._get(x, True) if varies else self._common(x) for x, varies in pairs]
        )

    def _common(self, x: ir.Value) -> ll.Value:
        """What every active lane holds, whether or not the analysis knows that they agree."""
        b, held = self.b, self._get(x)
        if not self._varies(x):
            return held
        if x.dtype == dtypes.BOOL:
            return self._running(self.mask, held)[1]
        bits = b.bitcast(held, ll.VectorType(ll.IntType(8 * x.dtype.itemsize), self.lanes))
        return b.bitcast(self._greatest(bits, self.mask), held.type.element)

    def _pop(self, op: ir.Pop) -> list[ll.Value]:
        assert self.tape is not None
        return self.tape.pop(op, self.lanes)

    def _not(self, x: ll.Value) -> ll.Value:
        return self.masks.logic("not", x) if llvm.lanes_of(x.type) > 1 else self.b.not_(x)

    def _check(self, op: ir.Check) -> None:
        assert self.fail is not None
        lanes, failed = self._running(self.mask, self._not(self._get(op.ok)))
        with self.b.if_then(failed, likely=False):
            self.fail(op, [self._get(x) for x in op.values], lanes)

    def _if(self, op: ir.If) -> list[ll.Value]:
        b, c = self.b, self._get(op.condition)

        def arm(region: ir.Block, mask: Mask) -> list[ll.Value]:
            self._masked(mask, region)
            return self._like(region.yields, op.results)

        def if_any(region: ir.Block, chosen: ll.Value) -> list[ll.Value]:
            if not region.ops:
                return self._like(region.yields, op.results)
            mask, is_taken = self._running(self.mask, chosen)
            nothing = self._like([ir.Undef(result.type) for result in op.results], op.results)
            return llvm.choose(b, is_taken, lambda: arm(region, mask), lambda: nothing)

        then, other = op.regions
        if not self._varies(op.condition):
            whole = op.condition.made_by("and", "or") is not None
            return llvm.choose(b, c, lambda: arm(then, self.mask), lambda: arm(other, self.mask), whole=whole)
        c = self.masks.hold(c)
        sides = zip(then.yields, if_any(then, c), other.yields, if_any(other, self._not(c)), strict=True)
        return [
            x if isinstance(old_y, ir.Undef) else y if isinstance(old_x, ir.Undef) else b.select(c, x, y)
            for old_x, x, old_y, y in sides
        ]

    def _running(self, mask: Mask, *conditions: ll.Value) -> tuple[Mask, ll.Value]:
        """The lanes for which every condition holds, and whether there are any."""
        b, uniform, narrowed = self.b, llvm.I1(1), mask
        for condition in conditions:
            if llvm.lanes_of(condition.type) > 1:
                narrowed = (
                    self.masks.logic("and", narrowed, condition) if narrowed else self.masks.hold(condition)
                )
            else:
                uniform = b.and_(uniform, condition)
        return narrowed, uniform if narrowed is mask else b.and_(uniform, self.masks.any(narrowed))

    def _conjuncts(self, c: ir.Value) -> list[ll.Value]:
        """Conditions that all hold just where `c` does. The uniform ones need no mask."""
        op = c.made_by("and")
        if op and self._varies(c) and not all(map(self._varies, op.args)):
            return [self._get(arg) for arg in op.args]
        return [self._get(c)]

    def _within(self, i: ll.Value, count: ir.Value) -> ll.Value:
        if count == ir.FOREVER:
            return llvm.I1(1)
        n = self._get(count)
        return scalar.compare(
            self.b, dtypes.is_signed(count.dtype), "<", llvm.splat(self.b, i, llvm.lanes_of(n.type)), n
        )

    def _loop(self, op: ir.Loop) -> list[ll.Value]:
        b, body, count, carries = self.b, op.body, op.count, op.carries
        diverges = any(map(self._varies, (count, op.go, op.again)))
        signed, counter_type = dtypes.is_signed(count.dtype), scalar.register_type(count.dtype)
        mask, enter = self._running(self.mask, *self._conjuncts(op.go), self._within(counter_type(0), count))
        if diverges and mask is None:
            mask = self.masks.hold(llvm.I1(1))
        first = b.sub(self._longest(count, mask), counter_type(1)) if op.reverse else counter_type(0)
        inits = self._like([carry.init for carry in carries], body.params[1:])
        early = self._like([carry.init for carry in carries], op.results)
        before, top, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.cbranch(enter, top, after)

        b.position_at_end(top)
        i, params = llvm.phi(b, (first, before)), [llvm.phi(b, (x, before)) for x in inits]
        # A lane's result is what the carry held when it left. Only results that are used pay for a blend.
        blended = [diverges and (op.reverse or self.uses[carry.result] > 0) for carry in carries]
        held = [
            llvm.phi(b, (x, before)) if blend and x.type != param.type else param
            for x, param, blend in zip(early, params, blended, strict=True)
        ]
        active = self.mask
        if diverges:
            active = (
                self.masks.logic("and", mask, self._within(i, count))
                if op.reverse
                else self.masks.phi(mask, before)
            )
        self.values.update(zip(body.params, [i, *params], strict=True))
        outer, self.addresses.innermost = self.addresses.innermost, op
        self.poll(op)
        self._masked(active, body)
        self.addresses.innermost = outer

        finals = self._like(body.yields[1:], op.results)
        finals = [
            b.select(active, x, old) if blend else x
            for x, old, blend in zip(finals, held, blended, strict=True)
        ]
        for carry, param, kept, final, blend in zip(carries, params, held, finals, blended, strict=True):
            if blend:
                kept.add_incoming(final, b.block)
            if kept is not param or not blend:
                param.add_incoming(self._get(carry.next, self._varies(carry.param)), b.block)
        step = (b.sub if op.reverse else b.add)(i, counter_type(1), flags=["nsw"] if signed else [])
        if op.reverse:
            again = b.icmp_unsigned("!=", i, counter_type(0))
        else:
            still, again = self._running(active, *self._conjuncts(op.again), self._within(step, count))
            if diverges:
                self.masks.close(active, still)
        i.add_incoming(step, b.block)
        last = b.block
        latch = b.cbranch(again, top, after)
        if self.lanes == 1 and not self.memory.frame.machine.gpu and not body.has(ir.Repeat):
            llvm.hint_loop(latch, "align", llvm.I32(_LOOP_ALIGNMENT))
        elif self.addresses.map and not diverges and _unrolled_size(op) <= _MOST_UNROLLED_OPS:
            llvm.hint_loop(latch, "unroll.full")
        elif self.memory.frame.machine.gpu and (copies := _unrolling(op, self.schedule)) > 1:
            llvm.hint_loop(latch, "unroll.count", llvm.I32(copies))
        b.position_at_end(after)
        return [llvm.phi(b, (x, before), (final, last)) for x, final in zip(early, finals, strict=True)]

    def _longest(self, count: ir.Value, mask: Mask) -> ll.Value:
        """The greatest count among the lanes of `mask`, whose counts are positive."""
        n = self._get(count)
        return self._greatest(n, mask) if self._varies(count) else n

    def _greatest(self, n: ll.Value, mask: Mask) -> ll.Value:
        name = f"llvm.vector.reduce.umax.{llvm.suffix(n.type)}"
        return llvm.call(self.b, name, n.type.element, vectors.where(self.b, mask, n, 0))
