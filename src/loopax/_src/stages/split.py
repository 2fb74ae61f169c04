"""Cuts a program whose maps are chosen into steps. See Note [Stages]."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from loopax._src import ir
from loopax._src.base.dtypes import BOOL
from loopax._src.stages.choose import is_spread
from loopax._src.stages.steps import Dot, Fresh, Guard, Path, Stage, Step, When, While, walk

_MOST_REPEATED = 48  # ops that a stage computes again, rather than load one value


class Split:
    """`dots` are the targets of the products that go to XLA."""

    def __init__(self, program: ir.Program, dots: Collection[ir.Value]) -> None:
        self.dots = dots
        self.repeated: dict[ir.Value, ir.Op] = {}
        """Pure ops that belong to no stage. Each stage that needs one computes it."""
        self.paths: dict[ir.Value, Path | None] = {}
        """Where each local or scalar that might cross is defined. XLA's counters have no path."""
        self.same: dict[ir.Value, ir.Value] = {}
        """A loop's result is its carry."""
        self._lengths: dict[ir.Value, int] = {}
        self.steps = self._steps(program.body.ops, ())
        self._keep_private_locals()

    def _steps(self, ops: Sequence[ir.Op], path: Path) -> list[Step]:
        steps: list[Step] = []
        for op in ops:
            self._add(op, path, steps)
        return steps

    def _is_cut(self, op: ir.Op) -> bool:
        return is_spread(op) or (isinstance(op, ir.Product) and op.target.buffer in self.dots)

    def _add(self, op: ir.Op, path: Path, steps: list[Step]) -> None:
        self.paths.update(dict.fromkeys(op.results, path))
        length = 1 + sum(self._lengths.get(x, 0) for x in op.operands)
        if ir.is_pure(op) and length <= _MOST_REPEATED:
            self.repeated[op.result], self._lengths[op.result] = op, length
        elif isinstance(op, ir.Alloc):
            _before_open_stage(steps, path, Fresh(op.buffer, op.zeroed))
        elif not any(map(self._is_cut, (op, *op.inner()))):
            _open_stage(steps, path).ops.append(op)
        elif isinstance(op, ir.Product):
            steps.append(Dot(op))
        elif isinstance(op, ir.If):
            self._branch(op, path, steps)
        elif isinstance(op, ir.Loop):
            self._loop(op, path, steps)
        else:
            assert isinstance(op, ir.Map) and is_spread(op)
            steps += self._steps(op.body.ops, (*path, op))

    def _flag(self, path: Path, steps: list[Step]) -> ir.Value:
        """A variable for XLA to test. It stays false in the threads that do not get here."""
        flag = ir.Value(BOOL)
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
            if any(isinstance(step, Dot | While) for step in body):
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
        count = op.static_count if op.is_counted else None
        go = None if count is not None else self._flag(path, steps)
        if go is not None:
            first[go] = before.op("and", op.go, before.op("lt", 0, op.count))
            nexts[go] = inside.op("and", op.again, inside.op("lt", inside.op("add", counter, 1), op.count))
        for test in (*before.scope.ops, *inside.scope.ops):
            self.repeated[test.results[0]] = test
        _assign(steps, path, first)
        inner = path if go is None else (*path, Guard(go))
        body = self._steps(op.body.ops, inner)
        _assign(body, inner, nexts)
        steps.append(While(counter, count, go, body))

    def _keep_private_locals(self) -> None:
        """A local that only one stage beside it uses becomes a local of that stage."""
        users: defaultdict[ir.Value, set[Stage | None]] = defaultdict(set)
        for step in walk(self.steps):
            if isinstance(step, Stage | Dot):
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


def _is_open(steps: list[Step], path: Path) -> bool:
    last = steps[-1] if steps else None
    return isinstance(last, Stage) and last.path == path and not last.assigns


def _open_stage(steps: list[Step], path: Path) -> Stage:
    if not _is_open(steps, path):
        steps.append(Stage(path))
    assert isinstance(steps[-1], Stage)
    return steps[-1]


def _before_open_stage(steps: list[Step], path: Path, step: Step) -> None:
    steps.insert(len(steps) - _is_open(steps, path), step)


def _assign(steps: list[Step], path: Path, values: Mapping[ir.Value, ir.Value]) -> None:
    if values := {variable: x for variable, x in values.items() if not isinstance(x, ir.Undef)}:
        _open_stage(steps, path).assigns = values
