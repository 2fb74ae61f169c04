"""What the dependence analysis concludes about integers, against trying every value."""

import itertools
import os
import random

import numpy as np
import pytest
from support import interpreter

from loopax._src import ir
from loopax._src.base.dtypes import INT8, INT16, INT32, UINT8
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.analysis.nest import Nest
from loopax._src.lower.analysis.polynomials import Budget, Poly, may_hold

COUNT = 10 * int(os.environ.get("LOOPAX_PROGRAMS", 30))
SEED = int(os.environ.get("LOOPAX_SEED", 0))


def value_of(poly, atoms):
    return sum(
        k * np.prod([atoms[a] for a in m], axis=0, initial=1) if m else k for m, k in poly.terms.items()
    )


def test_elimination_never_rules_out_a_solution():
    rng, reach, refuted, empty = random.Random(SEED), 4, 0, 0
    points = np.array(list(itertools.product(range(-reach, reach + 1), repeat=4))).T
    box = [Poly({(a,): sign, (): reach}) for a in range(4) for sign in (1, -1)]
    for _ in range(3 * COUNT):
        facts = []
        for _ in range(rng.randint(1, 5)):
            terms = [
                ((a,), rng.choice([-9, -4, -3, -2, -1, -1, 1, 1, 2, 3, 5, 9]))
                for a in rng.sample(range(4), rng.randint(1, 4))
            ]
            fact = Poly.sum([*terms, ((), rng.randint(-15, 10))])
            facts += [fact, -fact] if rng.random() < 0.25 else [fact]
        exists = np.all([value_of(fact, points) >= 0 for fact in facts], axis=0).any()
        is_possible = may_hold([*facts, *box], Budget(10**6))
        assert is_possible or not exists, facts
        empty, refuted = empty + (not exists), refuted + (not is_possible)
    assert refuted > 0.9 * empty > 0


class Nests:
    """Two loops around random integer ops, in narrow dtypes so that many of them wrap."""

    KINDS = "add add add sub sub mul mul neg abs min max floordiv mod div rem shl shr and select convert wrap"

    def __init__(self, rng):
        self.rng, self.b, self.dtype = rng, ir.Builder(), rng.choice([INT8, INT8, INT16, INT32])
        index = ir.Value(INT32)
        self.values = [self.b.convert(index, self.dtype)]
        self._loop(2)
        self.program = ir.Program("nest", (), (index,), (rng.randint(1, 9),), self.b.scope.finish())

    def _loop(self, depth):
        b, rng = self.b, self.rng
        self._extend(rng.randint(0, 2))
        x, y = rng.choices(self.values, k=2)
        count = rng.choice(
            [
                lambda: ir.Const(self.dtype, 5),
                lambda: b.op("min", x, 6),
                lambda: b.op("min", b.op("distance", x, y), 6),
            ]
        )()

        def body(i):
            self.values.append(b.convert(i, self.dtype))
            self._loop(depth - 1) if depth > 1 else self._extend(8)

        b.repeat(count, body)

    def _extend(self, count):
        b, rng = self.b, self.rng
        for kind in rng.choices(self.KINDS.split(), k=count):
            x, y, z = rng.choices(self.values, k=3)
            constant = ir.Const(self.dtype, rng.choice([1, 2, 3, 4, 7, 30, 100, -1, -3]))
            if kind == "convert":
                made = b.convert(b.convert(x, rng.choice([INT8, UINT8, INT32])), self.dtype)
            elif kind == "select":
                made = b.op(kind, b.op("lt", z, constant), x, y)
            elif kind in ("neg", "abs"):
                made = b.op(kind, x)
            else:
                made = b.op(kind, x, rng.randint(1, 9) if kind == "wrap" else rng.choice([y, constant]))
            self.values += [] if isinstance(made, ir.Const) else [made]

    def runs(self):
        """The values in each innermost iteration."""
        for index in range(self.program.extents[0]):
            yield from self._runs(self.program.body, {self.program.indices[0]: index})

    def _runs(self, block, env):
        def get(x):
            return x.value if isinstance(x, ir.Const) else env[x]

        for op in block.ops:
            if isinstance(op, ir.Loop):
                for i in range(get(op.count)):
                    yield from self._runs(op.body, {**env, op.counter: i})
                return
            env[op.result] = interpreter.function(op.kind, op.result.dtype)(*map(get, op.args))
        yield env


def has_solution(ints, facts, env):
    """Whether the solver allows the values of a run. It must choose the atoms that name no value."""
    known = (Poly({(a,): 1}) - env[atom.value] for a, atom in enumerate(ints.atoms) if atom.value in env)
    return may_hold([*facts, *(side for gap in known for side in (gap, -gap))], Budget(10**6))


@pytest.mark.parametrize("part", range(2))
def test_ranges_proofs_and_facts_hold_in_every_iteration(part):
    proofs = 0
    for number in range(part, COUNT, 2):
        nests = Nests(rng := random.Random(f"{SEED} {number}"))
        ints, runs = Integers(Nest(nests.program), Budget(10**6)), list(nests.runs())
        values, context = [x for x in nests.values if runs and x in runs[0]], ir.show(nests.program)
        found = {x: np.array([env[x] for env in runs]) for x in values}
        for x in values:
            assert ints.range(x)[0] <= found[x].min() and found[x].max() <= ints.range(x)[1], context
        for x, y in itertools.permutations(values, 2):
            most = ints.maximum(ints.exact(x) - ints.exact(y))
            assert (found[x] - found[y]).max() <= most, context
            proofs += most < ints.range(x)[1] - ints.range(y)[0]
        for env in rng.sample(runs, min(len(runs), 3)):
            gaps = [ints.exact(x) - env[x] for x in values]
            facts = [*ints.facts(gaps), *gaps, *(-gap for gap in gaps)]
            assert has_solution(ints, facts, env), context
    assert proofs > COUNT
