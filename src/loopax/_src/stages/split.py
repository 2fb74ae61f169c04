"""Cuts a program whose maps are chosen into steps. See Note [Stages]."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from loopax._src import ir
from loopax._src.base.dtypes import BOOL, DType
from loopax._src.stages.choose import is_spread
from loopax._src.stages.sorts import Sort
from loopax._src.stages.steps import (
    PERIOD,
    Fresh,
    Guard,
    Library,
    Path,
    Stage,
    Step,
    When,
    While,
    is_costly_when_idle,
    walk,
)

_MOST_REPEATED = 48  # ops that a stage computes again, rather than load one value
_MOST_IDLE_STEPS = 2**16  # that a fixed loop may go on for after a failure
_LONG_PERIOD = 2**10  # the steps after which a longer one looks for a failure
_SHORT_BOUND = 64  # a loop that has this or less runs to its bound


class Split:
    def __init__(self, program: ir.Program, for_xla: Collection[ir.Op], for_host: Collection[ir.Op]) -> None:
        self.for_xla, self.for_host, self.may_fail = for_xla, for_host, program.body.has(ir.Check)
        self.is_cut = any(map(self._is_cut, program.body.walk()))
        self.repeated: dict[ir.Value, ir.Op] = {}
        """Pure ops that belong to no stage. Each stage that needs one computes it."""
        self.paths: dict[ir.Value, Path | None] = {}
        """Where each local or scalar that might cross is defined. XLA's counters have no path."""
        self.same: dict[ir.Value, ir.Value] = {}
        """A loop's result is its carry."""
        self._lengths: dict[ir.Value, int] = {}
        self._settled = set() if for_host else _settled_loads(program.body)  # whole arrays go to the host
        self.steps = self._steps(program.body.ops, ())
        self._keep_private_locals()

    def _steps(self, ops: Sequence[ir.Op], path: Path) -> list[Step]:
        steps: list[Step] = []
        for op in ops:
            self._add(op, path, steps)
        return steps

    def _is_cut(self, op: ir.Op) -> bool:
        return is_spread(op) or op in self.for_xla or (op in self.for_host and not ir.is_pure(op))

    def _add(self, op: ir.Op, path: Path, steps: list[Step]) -> None:
        self.paths.update(dict.fromkeys(op.results, path))
        length = 1 + sum(self._lengths.get(x, 0) for x in op.operands)
        if (ir.is_pure(op) or op in self._settled) and length <= _MOST_REPEATED:
            self.repeated[op.results[0]], self._lengths[op.results[0]] = op, length
        elif isinstance(op, ir.Alloc):
            _before_open_stage(steps, path, Fresh(op.buffer, op.zeroed))
        elif op in self.for_host or not any(map(self._is_cut, (op, *op.inner()))):
            _open_stage(steps, path, op in self.for_host).ops.append(op)
        elif isinstance(op, ir.Product | Sort):
            steps.append(Library(op))
        elif isinstance(op, ir.If):
            self._branch(op, path, steps)
        elif isinstance(op, ir.Loop):
            self._loop(op, path, steps)
        else:
            assert isinstance(op, ir.Map) and is_spread(op)
            steps += self._steps(op.body.ops, (*path, op))

    def _flag(self, path: Path, steps: list[Step], dtype: DType = BOOL) -> ir.Value:
        """A variable for XLA to test. It stays 0 in the threads that do not get here."""
        flag = ir.Value(dtype)
        self.paths[flag] = path
        _before_open_stage(steps, path, Fresh(flag, zeroed=True))
        return flag

    def _branch(self, op: ir.If, path: Path, steps: list[Step]) -> None:
        for result in op.results:
            _before_open_stage(steps, path, Fresh(result, zeroed=False))
        for region, wanted in ((op.then, True), (op.other, False)):
            inner = (*path, Guard(op.condition, wanted))
            body = self._steps(region.ops, inner)
            _assign(body, inner, dict(zip(op.results, region.yields, strict=True)))
            # A few launches that do nothing cost less than the wait for a condition.
            if is_costly_when_idle(body):
                go = self._flag(path, steps)
                _assign(steps, inner, {go: ir.TRUE})
                body = [When(go, body)]
            steps += body

    def _loop(self, op: ir.Loop, path: Path, steps: list[Step]) -> None:
        counter, carries = ir.Value(op.counter.dtype), op.carries
        self.paths[counter] = None
        for carry in carries:
            self.paths[carry.param], self.same[carry.result] = path, carry.param
            _before_open_stage(steps, path, Fresh(carry.param, zeroed=False))
        first, nexts = {c.param: c.init for c in carries}, {c.param: c.next for c in carries}
        before, inside = ir.Builder(), ir.Builder()
        self.same[op.counter] = (
            inside.op("sub", inside.op("sub", op.count, 1), counter) if op.reverse else counter
        )
        is_long = self.may_fail and (op.static_count or 0) > _MOST_IDLE_STEPS
        is_fixed = op.is_counted and op.static_count is not None and not is_long
        limit = ir.Value(counter.dtype)  # what the counter must be below, in a thread that takes a step
        inner = path if is_fixed else (*path, Guard(inside.op("lt", counter, limit)))
        body = self._steps(op.body.ops, inner)
        period = 1 if is_costly_when_idle(body) else PERIOD
        if is_fixed:
            length, until = op.most or 0, None
        elif op.is_counted and period > 1 and (op.most or math.inf) <= _SHORT_BOUND:
            length, until, self.same[limit] = op.most or 0, None, op.count
        else:
            length = _LONG_PERIOD if is_long and op.is_counted else period
            self.same[limit] = until = self._flag(path, steps, counter.dtype)
            first[until] = before.op("select", op.go, op.count, 0)
            nexts |= {} if op.is_counted else {until: inside.op("select", op.again, op.count, 0)}
        for test in (*before.scope.ops, *inside.scope.ops):
            self.repeated[test.results[0]] = test
        _assign(steps, path, first)
        _assign(body, inner, nexts)
        steps.append(While(counter, length, until, body))

    def _keep_private_locals(self) -> None:
        """A local that only one stage beside it uses becomes a local of that stage."""
        users: defaultdict[ir.Value, set[Stage | None]] = defaultdict(set)
        for buffer in (x for op in self.repeated.values() for x in op.reads):
            users[buffer].add(None)
        for step in walk(self.steps):
            if isinstance(step, Stage | Library):
                ops = step.ops if isinstance(step, Stage) else [step.op]
                for op in ir.Block((), tuple(ops), ()).walk():
                    for buffer in (*op.reads, *op.writes):
                        users[buffer].add(step if isinstance(step, Stage) else None)
        for steps in (self.steps, *(s.body for s in walk(self.steps) if isinstance(s, While | When))):
            for fresh in [step for step in steps if isinstance(step, Fresh) and step.array.is_buffer]:
                stage, *others = users[fresh.array] or [None]
                if stage and not others and stage in steps and stage.path == self.paths[fresh.array]:
                    stage.ops.insert(0, ir.Alloc(fresh.array, fresh.zeroed))
                    steps.remove(fresh)
                elif not users[fresh.array]:
                    steps.remove(fresh)


def _settled_loads(body: ir.Block) -> set[ir.Op]:
    """Those in loops, from locals that nothing writes any more, as a tape's are. They are as good as pure."""
    settled, found = {op.buffer for op in body.ops if isinstance(op, ir.Alloc)}, set[ir.Op]()
    for op in reversed(body.ops):
        settled.difference_update(x for each in (op, *op.inner()) for x in each.writes)
        if isinstance(op, ir.Loop):
            found.update(x for x in op.body.ops if isinstance(x, ir.Load) and x.buffer in settled)
    return found


def _is_open(steps: list[Step], path: Path) -> bool:
    last = steps[-1] if steps else None
    return isinstance(last, Stage) and last.path == path and not last.assigns


def _open_stage(steps: list[Step], path: Path, on_host: bool | None = None) -> Stage:
    """With no `on_host`, either device will do."""
    last = steps[-1] if _is_open(steps, path) else None
    if not (isinstance(last, Stage) and on_host in (None, last.on_host)):
        steps.append(last := Stage(path, bool(on_host)))
    return last


def _before_open_stage(steps: list[Step], path: Path, step: Step) -> None:
    steps.insert(len(steps) - _is_open(steps, path), step)


def _assign(steps: list[Step], path: Path, values: Mapping[ir.Value, ir.Value]) -> None:
    if values := {variable: x for variable, x in values.items() if not isinstance(x, ir.Undef)}:
        _open_stage(steps, path).assigns = values
