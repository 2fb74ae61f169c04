"""One scan of a program: where each op stands, what uses each value, and the accesses in each loop."""

import bisect
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes


class Step(NamedTuple):
    """One of the regions around an op."""

    op: ir.Op
    block: ir.Block


Path = tuple[Step, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Access:
    """A load or a store. A copy, a product or a custom call has those of its expansion."""

    op: ir.Op
    buffer: ir.Value
    index: ir.Value
    reads: bool
    writes: bool
    time: int
    path: Path


class Use(NamedTuple):
    """`op` uses a value. If it only hands it on, through a branch or a loop, `into` has what it becomes."""

    op: ir.Op
    into: tuple[ir.Value, ...] = ()


def conjuncts(c: ir.Value, truth: bool = True) -> list[tuple[ir.Value, bool]]:
    """The conditions that together say that `c` is `truth`."""
    found: list[tuple[ir.Value, bool]] = []
    pending = [(c, truth)]
    while pending:
        c, truth = pending.pop()
        if len(found) + len(pending) > 32:
            found.append((c, truth))
        elif op := c.made_by("not"):
            pending.append((op.args[0], not truth))
        elif op := c.made_by("and" if truth else "or"):
            pending += ((arg, truth) for arg in op.args)
        elif isinstance(c.op, ir.If) and (arm := _only_arm(c.op, c, truth)):
            pending += ((c.op.condition, arm[0]), (arm[1], truth))
        else:
            found.append((c, truth))
    return found


def _only_arm(op: ir.If, c: ir.Value, truth: bool) -> tuple[bool, ir.Value] | None:
    """The one arm in which the result `c` can be `truth`, and what that arm yields."""
    x, y = next((x, y) for result, x, y in op.merges if result is c)
    opposite = ir.Const(c.dtype, not truth)
    if y == opposite or (truth and y is op.condition):
        return True, x
    return (False, y) if x == opposite or (not truth and x is op.condition) else None


class Nest:
    def __init__(self, program: ir.Program) -> None:
        self.times: dict[ir.Op | ir.Value, int] = {}  # of each op, and of the definition of each value
        self.ends: dict[ir.Op, int] = {}  # of the ops that have regions
        self.paths: dict[ir.Op, Path] = {}
        self.depths: dict[ir.Op, int] = {}  # of loops and maps. The outermost have 1
        self.levels: dict[ir.Value, int] = {}  # the depth of the innermost loop in which a value changes
        self.owners: dict[ir.Value, ir.Repeat] = {}  # of counters and carries
        self.uses: defaultdict[ir.Value, list[Use]] = defaultdict(list)
        self.sources: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}  # of the values where paths meet
        self.limits: dict[ir.Value, ir.Value] = {}  # whatever uses such an index finds it in [0, limit)
        self.repeated: set[ir.Op] = set()  # checks that have passed before
        self.accesses: list[Access] = []
        self.by_buffer: defaultdict[ir.Value, list[Access]] = defaultdict(list)
        self.extents = dict(zip(program.indices, program.extents, strict=True))
        self._stamps: dict[ir.Op, tuple[int, int]] = {}  # equal for loads with no write between them
        self._writes: Counter[ir.Value | None] = Counter()
        self._passed: dict[ir.Value, ir.Value | None] = {}  # conditions, and checked indices with limits
        self._clock = itertools.count()
        self._scan(program.body, (), 0, None)
        self._access_times = [access.time for access in self.accesses]

    def level(self, x: ir.Value) -> int:
        return self.levels.get(x, 0)

    def is_inside(self, x: ir.Op | ir.Value, op: ir.Op) -> bool:
        return self.times[op] < self.times.get(x, -1) < self.ends[op]

    def accesses_in(self, op: ir.Op) -> list[Access]:
        start, stop = (bisect.bisect(self._access_times, t) for t in (self.times[op], self.ends[op]))
        return self.accesses[start:stop]

    def steps_within(self, path: Path, op: ir.Op) -> Path:
        """The part of a path through `op` that lies in its region."""
        return path[len(self.paths[op]) + 1 :]

    def are_equal(self, x: ir.Value, y: ir.Value, depth: int = 8) -> bool:
        """Whether two values of one iteration are computed alike, from the same memory."""
        one, two = x.op, y.op
        if x == y or not depth or x.type != y.type:
            return x == y
        if isinstance(one, ir.Apply) and isinstance(two, ir.Apply):
            is_alike = one.kind == two.kind
        elif isinstance(one, ir.Load) and isinstance(two, ir.Load):
            is_alike = ir.is_pure(one) or self._stamps[one] == self._stamps[two]
        else:
            return False
        pairs = zip(one.operands, two.operands, strict=True)
        return is_alike and all(self.are_equal(*pair, depth - 1) for pair in pairs)

    def _define(self, values: tuple[ir.Value, ...], level: int) -> None:
        for x in values:
            self.times[x], self.levels[x] = next(self._clock), level

    def _scan(self, block: ir.Block, path: Path, depth: int, stands_for: ir.Op | None) -> None:
        self._define(block.params, depth)
        known, barrier = len(self._passed), next(self._clock)
        for op in block.ops:
            time = self.times[op] = next(self._clock)
            self.paths[op] = path
            if stands_for is None:
                self._note_uses(op)
            if isinstance(op, ir.Apply):
                self._define(op.results, max(self.levels.get(arg, 0) for arg in op.args))
                if op.kind == "convert" and (limit := self._passed.get(op.args[0])):
                    self._note_limit(op.result, limit)
                continue
            if isinstance(op, ir.Check):
                self._note_check(op, barrier)
            elif isinstance(op, ir.Load | ir.Store):
                self._note_access(op, stands_for or op, time, path)
            elif isinstance(op, ir.Repeat):
                self.depths[op] = depth + 1
                self.owners.update(dict.fromkeys(op.body.params, op))
                self._writes[None] += 1
            for region in op.regions:
                self._scan(region, (*path, Step(op, region)), self.depths.get(op, depth), stands_for)
            if isinstance(op, ir.Copy | ir.Product | ir.Custom):
                self._scan(_expansion(op), path, depth, op)
            barrier = self.ends[op] = next(self._clock)
            self._define(op.results, 0 if is_constant_load(op) else depth)
        while len(self._passed) > known:
            self._passed.popitem()

    def _note_uses(self, op: ir.Op) -> None:
        merges: list[tuple[tuple[ir.Value, ir.Value], tuple[ir.Value, ...]]] = []
        plain = op.operands
        if isinstance(op, ir.If):
            merges = [((x, y), (result,)) for result, x, y in op.merges]
        elif isinstance(op, ir.Loop):
            merges = [((c.init, c.next), (c.param, c.result)) for c in op.carries]
            plain = (op.count, op.go, op.again)
        elif isinstance(op, ir.Map):
            plain = (op.count, *op.body.yields)
            for r in op.reductions:
                self.uses[r.init].append(Use(op, (r.result,)))
        for x in plain:
            self.uses[x].append(Use(op))
        for sources, targets in merges:
            self.sources.update(dict.fromkeys(targets, sources))
            for x in sources:
                self.uses[x].append(Use(op, targets))

    def _note_check(self, op: ir.Check, barrier: int) -> None:
        if op.ok in self._passed:
            self.repeated.add(op)
            return
        self._passed[op.ok] = None
        for test in bounds_tests(op):
            index, limit = test.args
            self._passed.setdefault(index, limit)
            # Only pure ops stand between a new index and this check, so no access can see it unchecked.
            if index.made_by("wrap") and self.times[index] > barrier:
                self._note_limit(index, limit)

    def _note_limit(self, index: ir.Value, limit: ir.Value) -> None:
        if dtypes.is_int(index.dtype) and isinstance(limit, ir.Const):
            if dtypes.holds(index.dtype, 0, limit.value):
                self.limits.setdefault(index, limit)
        elif index.dtype == limit.dtype and self.times.get(limit, 0) < self.times[index]:
            self.limits.setdefault(index, limit)

    def _note_access(self, op: ir.Access, shown: ir.Op, time: int, path: Path) -> None:
        writes = isinstance(op, ir.Store)
        reads = not isinstance(op, ir.Store) or op.combine is not None
        self._stamps[op] = (self._writes[None], self._writes[op.buffer])
        self._writes[op.buffer] += writes
        if op.buffer.buffer.kind != "in":
            self.accesses.append(access := Access(shown, op.buffer, op.index, reads, writes, time, path))
            self.by_buffer[op.buffer].append(access)


def is_constant_load(op: ir.Op | None) -> bool:
    """Whether `op` may run anywhere, and gives the same number."""
    if not (isinstance(op, ir.Load) and op.buffer.buffer.kind == "in" and isinstance(op.index, ir.Const)):
        return False
    return 0 <= op.index.value < op.buffer.buffer.size


def bounds_tests(op: ir.Check) -> Iterator[ir.Apply]:
    return (test for c, truth in conjuncts(op.ok) if truth and (test := c.made_by("below")))


def _expansion(op: ir.Copy | ir.Product | ir.Custom) -> ir.Block:
    """Loops that touch the elements which `op` may touch."""
    b = ir.Builder()

    def read(buffer: ir.Value, index: ir.Value) -> None:
        b.load(buffer, index)

    if isinstance(op, ir.Copy):
        ir.expand.copy_as_map(b, op.target, op.source, op.start)
    elif isinstance(op, ir.Product):
        for factor in (op.left, op.right):
            ir.expand.each_element(b, factor, functools.partial(read, factor.buffer))
        target, combine = op.target.buffer, "add" if op.adds else None
        ir.expand.each_element(b, op.target, lambda i: b.store(target, i, ir.Undef(target.dtype), combine))
    else:  # its rule may read what its body does not
        for x in op.inputs:
            b.map(x.buffer.size, functools.partial(read, x))
    return b.scope.finish()
