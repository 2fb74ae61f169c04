"""Replaces functions and their calls by a loop with a stack.

Note [Calls]. A function is cut at its calls into *steps*, which are runs of ops that hold no call. A loop
runs one step after another, by a variable that says which is next. A call saves what its caller still
needs on a stack of unbounded locals. So no later pass meets a function: derivatives of every order,
checkpoints and the GPU take a recursion as they take any loop, and no depth can overflow a thread's stack.

The steps stand in the order of the source, each under a test of that variable. A jump forwards falls through
in the same turn, which LLVM makes a plain branch. Only a call, a return or a loop around a call takes a turn.

A helper that is called many times goes the same way, so that its code is compiled once. The loop then spans
all its calls in a block, and has no stack: a helper keeps where it must return to in a variable.

What crosses from one step to another lies in a local of one element, which `promote` then makes a register.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.dtypes import INT32, INT64, DType

_FIRST_DEPTH = 16
_ZERO = ir.Const(INT32, 0)


def simplify_calls(program: ir.Program) -> ir.Program:
    """Inlines each helper that has one call, and makes a loop of each map that holds a call."""
    if not program.body.has(ir.Call):
        return program
    counts = Counter(op.function for op in program.body.find(ir.Call))
    program = _Inline({op for op, n in counts.items() if n == 1 and not op.is_recursive}).run(program)
    return ir.expand.serialize(program, lambda op: isinstance(op, ir.Map) and op.body.has(ir.Call))


class _Inline(ir.Rewriter):
    def __init__(self, chosen: set[ir.Function]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Call) and op.function in self.chosen:
            return self.block(op.function.body, *self.values(op.args))
        return [] if op in self.chosen else super().rewrite(op)


def remove_calls(program: ir.Program) -> ir.Program:
    """Calls must take and give scalars only."""
    return _Remove().run(program) if program.body.has(ir.Function) else program


def _calls(op: ir.Op, functions: Container[ir.Function]) -> bool:
    inner = (call for region in op.regions for call in region.find(ir.Call))
    return any(call.function in functions for call in ([op] if isinstance(op, ir.Call) else inner))


class _Remove(ir.Rewriter):
    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        helpers = [op for op in block.ops if isinstance(op, ir.Function) and not op.is_recursive]
        if not helpers:
            return super().block(block, *params)
        ops = tuple(op for op in block.ops if op not in helpers)
        places = [k for k, op in enumerate(ops) if _calls(op, helpers)]
        start, stop = (places[0], places[-1] + 1) if places else (0, 0)
        super().block(ir.Block(block.params, ops[:start], ()), *params)
        rest = ir.Block((), ops[stop:], block.yields)
        if places:  # callers come first, so that a call is a jump forwards
            _Machine(self, _Steps(ops[start:stop], helpers[::-1], ir.free_values(rest))).emit()
        return super().block(rest)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Call):
            _Machine(self, _Steps([op], [op.function], op.outputs)).emit()
        return [] if isinstance(op, ir.Function | ir.Call) else super().rewrite(op)


@dataclass(eq=False)
class _Step:
    """After its ops it gives values to some `moves`, all at once, and then jumps, calls or returns."""

    owner: ir.Function | None
    ops: list[ir.Op] = field(default_factory=list)
    moves: dict[ir.Value, ir.Value] = field(default_factory=dict)
    condition: ir.Value = ir.TRUE
    targets: Sequence[_Step] = ()  # if the condition holds, and if not. After a call, where it resumes.
    call: ir.Call | None = None
    wanted: Sequence[ir.Value] = ()  # by what follows the last step, which has no ops
    resumes: _Step | None = None  # the step whose call has just returned

    @property
    def used(self) -> list[ir.Value]:
        return ir.free_values(
            ir.Block((), tuple(self.ops), (self.condition, *self.moves.values(), *self.wanted))
        )

    @property
    def defined(self) -> list[ir.Value]:
        return [x for op in self.ops for x in op.results if not isinstance(op, ir.Function)]


class _Steps:
    """The steps that run `ops` and their calls of `functions`, and which values each needs."""

    def __init__(
        self, ops: Sequence[ir.Op], functions: list[ir.Function], wanted: Iterable[ir.Value]
    ) -> None:
        """Later ops use the `wanted` values."""
        self.all: list[_Step] = []
        self.functions, self.is_recursive = functions, functions[0].is_recursive
        self.entries: dict[ir.Function, _Step] = {}
        # What a function returns passes through variables of its own, as all its calls read them.
        self.results: dict[ir.Function, list[ir.Value]] = {}
        self.first = self._start(_Step(None))
        self.last = self._cut(ops, self.first)
        self.last.wanted = tuple(wanted)
        for function in functions:  # which `_cut` adds to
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
            if not _calls(op, self.functions):
                step.ops.append(op)
            elif isinstance(op, ir.Function):
                self.functions.append(op)
            elif isinstance(op, ir.Call):
                step.call, step.moves = op, dict(zip(op.function.body.params, op.args, strict=True))
                step.targets = [_Step(step.owner, resumes=step)]
                step = self._start(step.targets[0])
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
        live = {step: set[ir.Value]() for step in self.all}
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

    def most_turns(self) -> ir.Value:
        """Without recursion or a loop around a call, only a return takes a turn."""
        numbers = {step: k for k, step in enumerate(self.all)}
        if self.is_recursive or any(numbers[x] <= numbers[step] for step in self.all for x in step.targets):
            return ir.FOREVER
        returns = Counter[ir.Function | None]()
        for step in reversed(self.all):
            returns[step.owner] += 1 + returns[step.call.function] if step.call else 0
        return ir.Const(INT32, returns[None] + 1) if returns[None] < limits.LARGEST_BOUND else ir.FOREVER

    def saved(self, step: _Step) -> list[ir.Value]:
        """What the caller needs after the call that ends `step`, and the call may change."""
        assert step.call is not None
        if not self.is_recursive:
            return []
        calls = ir.Graph()
        for other in self.all:
            calls.link([other.owner], [other.call.function] if other.call else [])
        reached, needed = calls.reach([step.call.function]), self.live[step.targets[0]]
        return [x for x, owner in self.owners.items() if x in needed and owner in reached and not x.is_buffer]


class _Machine:
    """Writes the loop, and tells `outer` the values that later ops want."""

    def __init__(self, outer: ir.Rewriter, steps: _Steps) -> None:
        self.outer, self.b, self.steps = outer, outer.b, steps
        self.numbers = {step: ir.Const(INT32, k) for k, step in enumerate(steps.all)}
        self.saved = {step: steps.saved(step) for step in steps.all if step.call}
        self.next = self.b.alloc(INT32, 1)
        self.returns = (
            _Stack(self.b, self.saved.values()) if steps.is_recursive else _Links(self.b, steps.functions)
        )
        crossing = set().union(*steps.live.values())
        self.shared = [x for x in steps.owners if x in crossing and x.is_buffer]
        self.variables = [x for x in steps.owners if x in crossing and not x.is_buffer]
        self.cells: dict[ir.Value, ir.Value] = {}

    def _kept_over_turns(self) -> set[ir.Value]:
        steps = self.steps
        kept = {*steps.live[steps.last], *(x for results in steps.results.values() for x in results)}
        for step in steps.all:
            kept |= steps.live[step].difference(self.saved[step.resumes]) if step.resumes else set()
            for target in [steps.entries[step.call.function]] if step.call else step.targets:
                if step is steps.first or self.numbers[target].value <= self.numbers[step].value:
                    kept |= steps.live[target]
        return kept

    def emit(self) -> None:
        b, steps, kept = self.b, self.steps, self._kept_over_turns()
        for buffer in self.shared:  # no call needs what another has left in these
            used = _ZERO if buffer.buffer.is_unbounded else None
            self.outer.env[buffer] = b.local(buffer.buffer, used=used)
        self.cells = {x: b.alloc(x.dtype, 1) for x in steps.owners if x in kept and not x.is_buffer}
        self._run(steps.first)

        def turn(*_: object) -> list[ir.Value]:
            self.cells |= {x: b.alloc(x.dtype, 1) for x in self.variables if x not in kept}
            for step in (step for step in steps.all if step not in (steps.first, steps.last)):
                b.if_(b.op("eq", b.load(self.next, 0), self.numbers[step]), lambda s=step: self._run(s), list)
            return [b.op("ne", b.load(self.next, 0), self.numbers[steps.last])]

        b.loop(steps.most_turns(), ir.TRUE, [], turn)
        self.outer.env |= self._enter(steps.last)

    def _enter(self, step: _Step) -> dict[ir.Value, ir.Value]:
        """The values that it starts with."""
        b, steps = self.b, self.steps
        found = {x: b.load(self.cells[x], 0) for x in self.variables if x in steps.live[step]}
        if (caller := step.resumes) and caller.call:
            results = (b.load(self.cells[x], 0) for x in steps.results[caller.call.function])
            found.update(zip(caller.call.outputs, results, strict=True))
            found.update(zip(self.saved[caller], self.returns.restore(self.saved[caller]), strict=True))
        return found

    def _run(self, step: _Step) -> None:
        b, steps = self.b, self.steps
        writer = _StepWriter(b, self.outer.env | self._enter(step), self.shared)
        writer.block(ir.Block((), tuple(step.ops), ()))
        fresh = [*step.defined, *steps.returned_to(step), *(self.saved[step.resumes] if step.resumes else ())]
        for x, source in (*zip(fresh, fresh, strict=True), *step.moves.items()):
            if x in self.cells:
                b.store(self.cells[x], 0, writer[source])
        if step.call:
            b.location, function = step.call.location, step.call.function
            self.returns.push(function, self.numbers[step.targets[0]], writer.values(self.saved[step]))
            following: ir.Value = self.numbers[steps.entries[function]]
        elif step.targets:
            ends = self.numbers[step.targets[0]], self.numbers[step.targets[-1]]
            following = b.op("select", writer[step.condition], *ends)
        else:
            following = self.returns.pop(step.owner)
        b.store(self.next, 0, following)


class _Links:
    """Where each helper returns to. None has two calls under way, so nothing else is saved."""

    def __init__(self, b: ir.Builder, functions: Sequence[ir.Function]) -> None:
        self.b = b
        self.cells: dict[ir.Function | None, ir.Value] = {
            function: b.alloc(INT32, 1) for function in functions
        }

    def push(self, function: ir.Function, resume: ir.Value, values: Sequence[ir.Value]) -> None:
        self.b.store(self.cells[function], 0, resume)

    def pop(self, function: ir.Function | None) -> ir.Value:
        return self.b.load(self.cells[function], 0)

    def restore(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        return []


class _Stack:
    """A frame for each call under way, in a local for each dtype. It starts with where to resume."""

    def __init__(self, b: ir.Builder, frames: Iterable[Sequence[ir.Value]]) -> None:
        self.b, self.widths = b, Counter[DType]()
        for values in frames:
            self.widths |= Counter([INT32, *(x.dtype for x in values)])
        self.stacks = {
            dtype: b.local(ir.Buffer(dtype, limits.MOST_ELEMENTS, "local", limits.GPU_CALLS * n), used=_ZERO)
            for dtype, n in self.widths.items()
        }
        self.depth, self.room = (b.alloc(INT32, 1, zeroed=True) for _ in range(2))

    def pop(self, function: ir.Function | None) -> ir.Value:
        self.b.store(self.depth, 0, self.b.op("sub", self.b.load(self.depth, 0), 1))
        return self.b.load(*self._frame([])[0])

    def restore(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """What was saved of these, in the frame that has just been popped."""
        return [self.b.load(*place) for place in self._frame(values)[1:]]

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

    def push(self, function: ir.Function, resume: ir.Value, values: Sequence[ir.Value]) -> None:
        b, depth = self.b, self.b.load(self.depth, 0)

        def deepen() -> None:
            b.check(b.op("lt", depth, limits.MAX_CALLS), ir.growth.too_deep(), depth)
            b.store(self.room, 0, room := b.op("max", b.op("mul", depth, 2), _FIRST_DEPTH))
            for dtype, stack in self.stacks.items():
                b.grow(stack, b.op("mul", b.convert(room, INT64), self.widths[dtype]))

        b.if_(b.op("eq", depth, b.load(self.room, 0)), deepen, list)
        for place, x in zip(self._frame(values), (resume, *values), strict=True):
            b.store(*place, x)
        b.store(self.depth, 0, b.op("add", depth, 1))


class _StepWriter(_Remove):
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
