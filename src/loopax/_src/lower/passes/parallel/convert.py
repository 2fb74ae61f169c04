"""Rewrites the user's loops as maps, by their plans."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, errors
from loopax._src.base.dtypes import INT64, DType
from loopax._src.lower.analysis import guards, ragged
from loopax._src.lower.analysis.integers import Integers, subscript
from loopax._src.lower.analysis.nest import bounds_tests
from loopax._src.lower.passes.parallel import updates
from loopax._src.lower.passes.parallel.induction import close_counters
from loopax._src.lower.passes.parallel.plan import Plan, plan

_MOST_VERSIONED_OPS = 100  # in a longer serial loop, the checks do not matter


def find_maps(program: ir.Program) -> ir.Program:
    """Each of the user's loops becomes a map, or gets the reason why not. A serial `prange` warns."""
    if not any(op.origin for op in program.body.find(ir.Loop)):
        return program
    if any(op.inits and op.count != ir.FOREVER for op in program.body.find(ir.Loop)):
        program = ir.prune(program)  # a carry that nothing needs must not keep its loop serial
        program = close_counters(program)
    rewriter = _Parallelize(program)
    program = rewriter.run(program)
    for (file, line), reason in rewriter.warnings.items():
        errors.warn(f"This prange loop stays serial: {reason}.", file, line)
    return program


def version_loops(program: ir.Program, chosen: Collection[ir.Loop] | None = None) -> ir.Program:
    """Gives loops a version without the checks that one test before them can settle.

    Unless some are `chosen`, those are the short innermost ones.
    """
    if chosen is None:
        spread = (op for op in program.body.find(ir.Map) if op.spreading and op.spreading.lanes > 1)
        on_lanes = {inner for op in spread for inner in op.inner()}
        chosen = [op for op in program.body.find(ir.Loop) if op not in on_lanes and _has_costly_checks(op)]
    loops = {op for op in chosen if not (op.origin and op.origin.is_fallback)}
    return _VersionLoops(program, loops).run(program) if loops else program


def _has_costly_checks(loop: ir.Loop) -> bool:
    body = loop.body
    if loop.count == ir.FOREVER or body.has(ir.Repeat, ir.Push, ir.Pop, ir.Alloc):
        return False
    return body.has(ir.Check) and sum(1 for _ in body.walk()) <= _MOST_VERSIONED_OPS


def _with_origin(op: ir.Loop, **fields: Any) -> ir.Loop:
    return dataclasses.replace(op, origin=op.origin and dataclasses.replace(op.origin, **fields))


class _Versioner(ir.Rewriter):
    """Leaves out the wraps and the bounds tests that `ints` has settled."""

    index_type: DType | None = None  # in which to compute a settled index, if not in the narrowest

    def __init__(self, program: ir.Program) -> None:
        super().__init__()
        self.ints = Integers.of(program)
        self.nest = self.ints.nest
        self.is_fallback = False  # a test has failed, so what is being written gets no further versions

    @contextmanager
    def using(self, **fields: Any) -> Iterator[None]:
        old = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        yield
        vars(self).update(old)

    def assuming(self, tests: Sequence[ir.Apply]) -> Integers:
        return Integers(self.nest, self.ints.budget, {*self.ints.in_range, *tests}) if tests else self.ints

    def fit(self, checks: dict[ir.Apply, guards.Conditions], loop: ir.Loop) -> ir.Value:
        return guards.emit(self.ints, [[conditions] for conditions in checks.values()], loop, self)

    def most(self, op: ir.Loop) -> int | None:
        """A bound on the count, from the length of an axis that the counter is known to stay within."""
        if isinstance(self[op.count], ir.Const) or not self.ints.in_range:
            return None
        most, (counter,) = self.ints.range(op.count)[1], self.ints.exact(op.counter).atoms
        for test in (test for x in op.body.ops if isinstance(x, ir.Check) for test in bounds_tests(x)):
            if test in self.ints.in_range:
                step = self.ints.form(subscript(test)).split(counter)[0]
                if step.is_constant and step.constant:
                    most = min(most, self.ints.range(test.args[1])[1])
        return max(most, 0)

    def settles(self, test: ir.Apply) -> bool:
        return test in self.ints.in_range

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Apply) and op.kind == "below" and self.settles(op):
            return [ir.TRUE]
        if isinstance(op, ir.Apply) and op.kind == "wrap":
            for test, _ in self.nest.uses[op.result]:
                if not (isinstance(test, ir.Apply) and test.kind == "below" and test.args[0] is op.result):
                    continue
                if self.nest.paths[test] == self.nest.paths[op] and self.settles(test):
                    return [self._index(test)]
        return super().rewrite(op)

    def _index(self, test: ir.Apply) -> ir.Value:
        b, x, most = self.b, subscript(test), self.ints.range(test.args[1])[1]
        form, index = self.ints.form(x), self[x]
        dtype = self.index_type or dtypes.index_type(most)
        atoms = [self.ints.atoms[number].value for number in form.atoms]
        if dtype != x.dtype and all(atoms):
            index = guards.evaluate(self.ints, b, form, dtype, self.__getitem__)
        return b.convert(b.op("assume", index, 0, max(most - 1, 0)), x.dtype)


class _VersionLoops(_Versioner):
    index_type = INT64  # so that one register can be both the counter and the offset

    def __init__(self, program: ir.Program, loops: set[ir.Loop]) -> None:
        super().__init__(program)
        self.loops = loops

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if self.is_fallback:
            return super().loop(_with_origin(op, is_fallback=True))
        if op not in self.loops or not (checks := guards.settled_checks(self.ints, op)):
            return super().loop(op)

        def version(**fields: Any) -> list[ir.Value]:
            with self.using(**fields):
                if self.is_fallback:
                    return self.loop(op)
                most = min(self.most(op) or 2**31, op.bound or 2**31)
                return ir.Rewriter.loop(self, dataclasses.replace(op, bound=most) if most < 2**31 - 1 else op)

        fits = self.fit(checks, op)
        return self.b.if_(
            fits, lambda: version(ints=self.assuming(list(checks))), lambda: version(is_fallback=True)
        )


class _Parallelize(_Versioner):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.plans: dict[tuple[ir.Loop, Integers, frozenset[ir.Value]], Plan | str] = {}
        self.warnings: dict[tuple[str, int], str] = {}
        # These describe the version that is being written.
        self.in_map = False
        self.unordered: frozenset[ir.Value] = frozenset()
        self.scattered: dict[ir.Op, updates.Update] = {}  # by load and by store

    def settles(self, test: ir.Apply) -> bool:
        return self.ints.is_in_range(test) if self.in_map else super().settles(test)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if op in self.nest.repeated:
            return []
        if not isinstance(op, ir.Load | ir.Store) or (update := self.scattered.get(op)) is None:
            return super().rewrite(op)
        if isinstance(op, ir.Load):
            return [updates.neutral(update.kind, op.result.dtype)]
        self.b.store(self[op.buffer], self[op.index], self[op.value], update.kind)
        return []

    def _plan(self, op: ir.Loop, ints: Integers) -> Plan | str:
        if (key := (op, ints, self.unordered)) not in self.plans:
            self.plans[key] = plan(ints, op, self.unordered)
        return self.plans[key]

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op.origin is None:
            return super().loop(op)
        if self.is_fallback:
            found = self._plan(op, self.ints)
            return self._emit(op, found.untested if isinstance(found, Plan) and found.untested else found)
        checks = guards.settled_checks(self.ints, op)
        ints = self.assuming(list(checks))
        found = self._plan(op, ints)
        outside, goals = ints, []  # what holds outside ragged rows, and what settles the checks within them
        if isinstance(found, str) and ragged.may_be_ragged(ints, op):
            more = ragged.Ragged(ints, op).checks()
            again = self._plan(op, within := self.assuming([*checks, *more])) if more else found
            if isinstance(again, Plan) and again.rows:
                found, ints, goals = again, within, [goal for each in more.values() for goal in each]
        if checks and isinstance(found, str) and not self._helps_maps(op, checks, ints):
            checks, ints = {}, self.ints
        guard, rows = (found.guard, found.rows) if isinstance(found, Plan) else ([], [])
        if isinstance(found, str) and op.origin.is_prange and (where := op.origin.location):
            self.warnings.setdefault((where.file, where.line), found)
        if not (guard or rows or checks):
            return self._emit(op, found)
        tested = dataclasses.replace(op.origin, is_tested=bool(guard or rows))

        def version(**fields: Any) -> list[ir.Value]:
            with self.using(**fields):
                return self.loop(op) if self.is_fallback else self._emit(op, found, tested)

        fits = self.b.op("and", self.fit(checks, op), guards.emit(ints, guard, op, self))

        def test_rows() -> list[ir.Value]:
            are_inside = ragged.Ragged(outside, op).always(self, goals)
            return [self.b.op("and", are_inside, ragged.Ragged(ints, op).in_order(self, rows))]

        (fits,) = self.b.if_(fits, test_rows, lambda: [ir.FALSE]) if rows else [fits]
        return self.b.if_(fits, lambda: version(ints=ints), lambda: version(is_fallback=True))

    def _helps_maps(self, op: ir.Loop, checks: dict[ir.Apply, guards.Conditions], ints: Integers) -> bool:
        """Whether a serial loop holds a map with one of these checks, which is then tested only once."""
        around = (step.op for test in checks for step in self.nest.steps_within(self.nest.paths[test], op))
        loops = dict.fromkeys(inner for inner in around if isinstance(inner, ir.Loop) and inner.origin)
        return any(isinstance(self._plan(inner, ints), Plan) for inner in loops)

    def _emit(self, op: ir.Loop, found: Plan | str, origin: ir.Origin | None = None) -> list[ir.Value]:
        origin = origin or op.origin
        assert origin is not None
        if isinstance(found, str):
            origin = dataclasses.replace(origin, reason=found, is_fallback=self.is_fallback)
            return super().loop(dataclasses.replace(op, origin=origin))
        b, count = self.b, self[op.count]
        if (most := self.most(op)) is not None:  # range analysis then knows it
            count = b.op("min", b.op("max", count, 0), most)
        entries = [x.entries(self, ir.Const(count.dtype, 0)) for x in found.reductions]
        outer = {buffer: self[buffer] for buffer in found.private}
        loads = {update.load: update for update in found.scattered.values() if update.load}

        def body(i: ir.Value) -> list[ir.Value]:
            self.bind(outer, [self._another(buffer) for buffer in outer])
            for x in found.reductions:
                self.bind((carry.param for carry in x.carries), x.starts(self))
            with self.using(
                in_map=True,
                unordered=self.unordered | found.unordered,
                scattered={**self.scattered, **found.scattered, **loads},
            ):
                self.block(op.body, b.convert(i, op.counter.dtype))
            b.location = op.location
            return [term for x in found.reductions for term in x.terms(self, i)]

        width = 1 if found.in_order else None
        pairs = [entry for group in entries for entry in group]
        results = iter(b.map(count, body, pairs, bound=op.bound, origin=origin, width=width))
        self.env.update(outer)
        for x, group in zip(found.reductions, entries, strict=True):
            self.bind((carry.result for carry in x.carries), x.results(self, [next(results) for _ in group]))
        return self.values(op.results)

    def _another(self, buffer: ir.Value) -> ir.Value:
        assert isinstance(buffer.op, ir.Alloc)
        return self.b.local(buffer.buffer, False, *self.values(buffer.op.operands))
