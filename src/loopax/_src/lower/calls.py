"""Replaces functions and their calls by a loop with a stack.

Note [Calls]. A function is cut at its calls into *steps*, which are runs of ops that hold no call. A loop
runs one step after another, by a variable that says which is next. A call saves what its caller still
needs on a stack of unbounded locals. So no later pass meets a function: derivatives of every order,
checkpoints and the GPU take a recursion as they take any loop, and no depth can overflow a thread's stack.

The steps stand in the order of the source, each under a test of that variable. A jump forwards falls through
in the same turn, which LLVM makes a plain branch. Only a call, a return or a loop around a call takes a turn.
What crosses from one step to another lies in a local of one element, which `promote` then makes a register.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.dtypes import INT32, INT64, DType

_FIRST_DEPTH = 16
_ZERO = ir.Const(INT32, 0)


def serialize_callers(program: ir.Program) -> ir.Program:
    """Makes a loop of each map that holds a call."""
    if not program.body.has(ir.Call):
        return program
    return ir.expand.serialize(program, lambda op: isinstance(op, ir.Map) and op.body.has(ir.Call))


def remove_calls(program: ir.Program) -> ir.Program:
    """Calls must take and give scalars only."""
    return _Remove().run(program) if program.body.has(ir.Function) else program


class _Remove(ir.Rewriter):
    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Function):
            return []
        return _Machine(self, _Steps(op)).emit() if isinstance(op, ir.Call) else super().rewrite(op)


@dataclass(eq=False)
class _Step:
    """After its ops it gives values to some `moves`, all at once, and then jumps, calls or returns."""

    owner: ir.Function | None
    ops: list[ir.Op] = field(default_factory=list)
    moves: dict[ir.Value, ir.Value] = field(default_factory=dict)
    condition: ir.Value = ir.TRUE
    targets: Sequence[_Step] = ()  # if the condition holds, and if not. After a call, where it resumes.
    call: ir.Call | None = None
    resumes: _Step | None = None  # the step whose call has just returned

    @property
    def used(self) -> list[ir.Value]:
        return ir.free_values(ir.Block((), tuple(self.ops), (self.condition, *self.moves.values())))

    @property
    def defined(self) -> list[ir.Value]:
        return [x for op in self.ops for x in op.results]


class _Steps:
    """The steps of one call from outside, and which values each needs."""

    def __init__(self, call: ir.Call) -> None:
        self.all: list[_Step] = []
        self.entries: dict[ir.Function, _Step] = {}
        # What a function returns passes through variables of its own, as all its calls read them.
        self.results: dict[ir.Function, list[ir.Value]] = {}
        self._pending = [call.function]
        self.first = self._start(_Step(None))
        self.last = self._cut([call], self.first)
        self.all.pop()
        while self._pending:
            function = self._pending.pop(0)
            entry = self.entries[function] = self._start(_Step(function))
            end = self._cut(function.body.ops, entry)
            self.results[function] = [ir.Value(x.type) for x in function.body.yields]
            end.moves = dict(zip(self.results[function], function.body.yields, strict=True))
        self.owners = {x: step.owner for step in self.all for x in (*step.defined, *self._set_by(step))}
        self.owners |= {x: function for function in self.entries for x in function.body.params}
        self.live = self._liveness()

    def _start(self, step: _Step) -> _Step:
        self.all.append(step)
        return step

    def _cut(self, ops: Iterable[ir.Op], step: _Step) -> _Step:
        """Adds `ops` from `step` on, and gives the step in which they end."""
        for op in ops:
            if isinstance(op, ir.Function):
                self._pending.append(op)
            elif isinstance(op, ir.Call):
                step.call, step.moves = op, dict(zip(op.function.body.params, op.args, strict=True))
                step.targets = [_Step(step.owner, resumes=step)]
                step = self._start(step.targets[0])
            elif not any(region.has(ir.Call) for region in op.regions):
                step.ops.append(op)
            elif isinstance(op, ir.If):
                step = self._branch(op, step)
            else:
                assert isinstance(op, ir.Loop) and not op.reverse
                step = self._loop(op, step)
        return step

    def _branch(self, op: ir.If, step: _Step) -> _Step:
        after = _Step(step.owner)
        step.condition = op.condition
        step.targets = [_Step(step.owner) if region.ops else after for region in op.regions]
        for region, arm in zip(op.regions, step.targets, strict=True):
            end = step if arm is after else self._cut(region.ops, self._start(arm))
            end.moves, end.targets = dict(zip(op.outputs, region.yields, strict=True)), end.targets or [after]
        return self._start(after)

    def _loop(self, op: ir.Loop, step: _Step) -> _Step:
        top, after = _Step(step.owner), _Step(step.owner)

        def turn(source: _Step, last: ir.Value | None, go: ir.Value, carries: Sequence[ir.Value]) -> None:
            b = ir.Builder()
            i = ir.Const(op.counter.dtype, 0) if last is None else b.op("add", last, 1)
            source.condition = go if op.count == ir.FOREVER else b.op("and", go, b.op("lt", i, op.count))
            source.ops += b.scope.ops
            source.moves = dict(zip((*op.body.params, *op.outputs), (i, *carries, *carries), strict=True))
            source.targets = [top, after]

        turn(step, None, op.go, op.inits)
        turn(self._cut(op.body.ops, self._start(top)), op.counter, op.again, op.body.yields[1:])
        return self._start(after)

    def _set_by(self, step: _Step) -> list[ir.Value]:
        """The variables of its own function that it sets, as it starts or ends."""
        return [*self.returned_to(step), *(() if step.call else step.moves)]

    def returned_to(self, step: _Step) -> Sequence[ir.Value]:
        return step.resumes.call.outputs if step.resumes and step.resumes.call else ()

    def _liveness(self) -> dict[_Step, set[ir.Value]]:
        """The variables and the locals whose values a step needs from earlier ones."""
        used = {step: self.owners.keys() & step.used for step in self.all}
        made = {step: {*step.defined, *self.returned_to(step)} for step in self.all}
        live = {step: set[ir.Value]() for step in (*self.all, self.last)}
        size = -1
        while size < (size := sum(map(len, live.values()))):
            for step in reversed(self.all):
                later = set().union(*(live[target] for target in step.targets))
                if step.call:
                    later |= live[self.entries[step.call.function]].difference(step.moves)
                else:
                    later.difference_update(step.moves)
                live[step] |= (later | used[step]) - made[step]
        return live

    def saved(self, step: _Step) -> list[ir.Value]:
        """What the caller needs after the call that ends `step`, and the call may change."""
        assert step.call is not None
        calls = ir.Graph()
        for other in self.all:
            calls.link([other.owner], [other.call.function] if other.call else [])
        reached, needed = calls.reach([step.call.function]), self.live[step.targets[0]]
        return [x for x, owner in self.owners.items() if x in needed and owner in reached and not x.is_buffer]


class _Machine:
    """Writes the loop."""

    def __init__(self, outer: ir.Rewriter, steps: _Steps) -> None:
        self.outer, self.b, self.steps = outer, outer.b, steps
        self.numbers = {step: ir.Const(INT32, k) for k, step in enumerate([*steps.all, steps.last])}
        self.saved = {step: steps.saved(step) for step in steps.all if step.call}
        self.widths = Counter[
            DType
        ]()  # of a frame on the stack of each dtype. It starts with where to resume.
        for values in self.saved.values():
            self.widths |= Counter([INT32, *(x.dtype for x in values)])
        b = self.b
        self.stacks = {
            dtype: b.local(ir.Buffer(dtype, limits.MOST_ELEMENTS, "local", limits.GPU_CALLS * n), used=_ZERO)
            for dtype, n in self.widths.items()
        }
        self.next, self.depth, self.room = (b.alloc(INT32, 1, zeroed=True) for _ in range(3))
        crossing = set().union(*steps.live.values())
        self.shared = [x for x in steps.owners if x in crossing and x.is_buffer]
        self.cells: dict[ir.Value, ir.Value] = {}
        self.variables = [x for x in steps.owners if x in crossing and not x.is_buffer]

    def _kept_over_turns(self) -> set[ir.Value]:
        steps, kept = self.steps, {x for results in self.steps.results.values() for x in results}
        for step in steps.all:
            kept |= steps.live[step].difference(self.saved[step.resumes]) if step.resumes else set()
            for target in [steps.entries[step.call.function]] if step.call else step.targets:
                if step is steps.first or self.numbers[target].value <= self.numbers[step].value:
                    kept |= steps.live[target]
        return kept

    def emit(self) -> list[ir.Value]:
        b, steps, kept = self.b, self.steps, self._kept_over_turns()
        for buffer in self.shared:  # no call needs what another has left in these
            self.outer.env[buffer] = b.local(
                buffer.buffer, used=_ZERO if buffer.buffer.is_unbounded else None
            )
        self.cells = {x: b.alloc(x.dtype, 1) for x in steps.owners if x in kept and not x.is_buffer}
        self._run(steps.first)

        def turn(*_: object) -> list[ir.Value]:
            self.cells |= {x: b.alloc(x.dtype, 1) for x in self.variables if x not in kept}
            for step in steps.all[1:]:
                b.if_(b.op("eq", b.load(self.next, 0), self.numbers[step]), lambda s=step: self._run(s), list)
            return [b.op("ne", b.load(self.next, 0), self.numbers[steps.last])]

        b.loop(ir.FOREVER, ir.TRUE, [], turn)
        assert steps.first.call is not None
        return [b.load(self.cells[x], 0) for x in steps.results[steps.first.call.function]]

    def _run(self, step: _Step) -> None:
        b, steps = self.b, self.steps
        writer = _StepWriter(b, dict(self.outer.env), self.shared)
        writer.env |= {x: b.load(self.cells[x], 0) for x in self.variables if x in steps.live[step]}
        fresh = list(step.defined)
        if (caller := step.resumes) and caller.call:
            found = [b.load(self.cells[x], 0) for x in steps.results[caller.call.function]]
            found += (b.load(*place) for place in self._frame(self.saved[caller])[1:])
            fresh += (restored := [*caller.call.outputs, *self.saved[caller]])
            writer.bind(restored, found)
        writer.block(ir.Block((), tuple(step.ops), ()))
        for x, source in (*zip(fresh, fresh, strict=True), *step.moves.items()):
            if x in self.cells:
                b.store(self.cells[x], 0, writer[source])
        if step.call:
            b.location = step.call.location
            self._push([self.numbers[step.targets[0]], *writer.values(self.saved[step])])
            following: ir.Value = self.numbers[steps.entries[step.call.function]]
        elif step.targets:
            ends = self.numbers[step.targets[0]], self.numbers[step.targets[-1]]
            following = b.op("select", writer[step.condition], *ends)
        else:
            b.store(self.depth, 0, b.op("sub", b.load(self.depth, 0), 1))
            following = b.load(*self._frame([])[0])
        b.store(self.next, 0, following)

    def _frame(self, values: Sequence[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
        """The places just above the stack's top: for where to resume, and then for these values."""
        b, depth, used = self.b, self.b.load(self.depth, 0), defaultdict[DType, int](int)
        places = []
        for dtype in (INT32, *(x.dtype for x in values)):
            places.append(
                (self.stacks[dtype], b.op("add", b.op("mul", depth, self.widths[dtype]), used[dtype]))
            )
            used[dtype] += 1
        return places

    def _push(self, values: Sequence[ir.Value]) -> None:
        b, depth = self.b, self.b.load(self.depth, 0)

        def deepen() -> None:
            b.check(b.op("lt", depth, limits.MAX_CALLS), ir.growth.too_deep(), depth)
            b.store(self.room, 0, room := b.op("max", b.op("mul", depth, 2), _FIRST_DEPTH))
            for dtype, stack in self.stacks.items():
                b.grow(stack, b.op("mul", b.convert(room, INT64), self.widths[dtype]))

        b.if_(b.op("eq", depth, b.load(self.room, 0)), deepen, list)
        for place, x in zip(self._frame(values[1:]), values, strict=True):
            b.store(*place, x)
        b.store(self.depth, 0, b.op("add", depth, 1))


class _StepWriter(ir.Rewriter):
    """A local that several steps use is made before the loop, and only readied where it was defined."""

    def __init__(self, b: ir.Builder, env: dict[ir.Value, ir.Value], shared: Sequence[ir.Value]) -> None:
        super().__init__(b, env)
        self.shared = set(shared)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not (isinstance(op, ir.Alloc) and op.buffer in self.shared):
            return super().rewrite(op)
        b, buffer = self.b, self[op.buffer]
        if op.used is not None and buffer.buffer.is_unbounded:
            b.grow(buffer, self[op.used])
        elif op.zeroed and buffer.buffer.size > limits.SMALL:
            b.map(buffer.buffer.size, lambda i: b.store(buffer, i, ir.Const(buffer.dtype, 0)))
        elif op.zeroed:
            for i in range(buffer.buffer.size):
                b.store(buffer, i, ir.Const(buffer.dtype, 0))
        return [buffer]
