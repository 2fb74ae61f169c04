"""Which buffers can meet in one variable, and which of those are needed at once.

Note [Families]. Buffers that can meet in one variable form a family. Each reference in it becomes a small
integer, its slot, and an `alloc` takes a slot that no live reference holds. What a slot means depends on
the family:

- Large locals share one pool, and the slot is a place in it. `prev, cur = cur, prev` swaps two integers.
- Small locals are copied where they meet, so that they can live in registers. The slot tells which
  references are the same array, and a store is repeated for those.
- If one is unbounded, the slot is the number of a shelf: see Note [Unbounded locals].
- Inputs are read-only, so a load just picks among them.

A function takes the slots that it may fill as further arguments, which its caller picks among the free ones.

A recursive one may have many calls under way, each with arrays of its own. A family with such arrays is
*stacked*: it lies on shelves, and each level of calls takes its slots from a range of its own. An array that
is returned changes numbers with a free shelf of the caller, so nothing is copied.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from loopax._src import ir
from loopax._src.base import limits

_PAGE = 4096
_STAGGER = 17 * 64  # a load would wait for a store that it seems to overlap, going by the low bits alone


@dataclass(eq=False)
class Family:
    members: list[ir.Value] = field(default_factory=list)
    grows: bool = False
    is_called: bool = False  # a member lies in a function
    is_passed: bool = False  # it must outlast the call that makes it, or one that may make another
    is_stacked: bool = False

    @functools.cached_property
    def buffer(self) -> ir.Buffer:
        return max((member.buffer for member in self.members), key=lambda x: (x.capacity or 0, x.size))

    @property
    def is_copied(self) -> bool:
        return self.buffer.kind == "local" and self.buffer.size <= limits.SMALL and not self.is_called

    @property
    def stride(self) -> int:
        """Between the slots of a pool. Large ones are never a multiple of a page apart."""
        if self.buffer.nbytes < _PAGE:
            return self.buffer.size
        return (-(-self.buffer.nbytes // _PAGE) * _PAGE + _STAGGER) // self.buffer.dtype.itemsize

    @property
    def is_pooled(self) -> bool:
        return self.buffer.kind == "local" and not self.is_copied


def families_of(program: ir.Program) -> dict[ir.Value, Family]:
    families: dict[ir.Value, Family] = {}
    for op in program.body.walk():
        groups: Sequence[Sequence[ir.Value]] = []
        if isinstance(op, ir.If):
            groups = list(op.merges)
        elif isinstance(op, ir.Loop):
            groups = op.carries
        elif isinstance(op, ir.Call):
            groups = list(op.merges)
        for group in (group for group in groups if group[0].is_buffer):
            refs = [ref for ref in group if not isinstance(ref, ir.Undef)]
            known = dict.fromkeys(families[ref] for ref in refs if ref in families)
            family, *others = sorted(known, key=lambda family: -len(family.members)) or [Family()]
            for ref in (*refs, *(member for other in others for member in other.members)):
                if families.get(ref) is not family:
                    family.members.append(ref)
                    families[ref] = family
    if program.body.has(ir.Function):
        _find_called(program, families)
    for op in program.body.find(ir.Grow):
        if op.buffer in families:
            families[op.buffer].grows = True
    return families


def values_in(function: ir.Function) -> list[ir.Value]:
    return [x for x in ir.homes(function.body) if isinstance(x, ir.Value) and x.is_buffer]


def _find_called(program: ir.Program, families: dict[ir.Value, Family]) -> None:
    """Also gives a family to each other local of a recursive function that must outlast a call."""
    functions = list(program.body.find(ir.Function))
    repeated = {x for op in functions if op.is_recursive for x in values_in(op)}
    made = [op.buffer for op in program.body.find(ir.Alloc) if op.buffer in repeated]
    every = {buffer: Family([buffer]) for buffer in made} | families
    live = Liveness(program, every)
    for op in program.body.find(ir.Call):
        passed = (x for pair in op.merges for x in pair if x in every)
        for x in (*passed, *repeated.intersection(live.needed(op))):
            every[x].is_passed = True
    for buffer in made:
        if every[buffer].is_passed:
            families[buffer] = every[buffer]
            families[buffer].is_stacked = True
    for ref in (x for op in functions for x in values_in(op) if x in families):
        families[ref].is_called = True


class Liveness:
    """For each call, and each alloc and write in a family, the references that are still needed."""

    def __init__(self, program: ir.Program, families: dict[ir.Value, Family]) -> None:
        self.families = families
        self.clock = itertools.count()
        self.born: dict[ir.Value, int] = {}
        self.last_use: dict[ir.Value, int] = {}
        self.sites: dict[ir.Op, tuple[int, list[ir.Value]]] = {}
        self._scan(program.body, [])

    def others(self, op: ir.Op, ref: ir.Value) -> list[ir.Value]:
        return [x for x in self.needed(op) if x is not ref and self.families[x] is self.families[ref]]

    def needed(self, op: ir.Op) -> list[ir.Value]:
        time, visible = self.sites[op]
        return [ref for ref in visible if self.last_use.get(ref, -1) > time]

    def _scan(self, block: ir.Block, outer: list[ir.Value]) -> set[ir.Value]:
        """Returns the references that `block` uses."""
        visible, used = list(outer), set()

        def mark(uses: Sequence[ir.Value] | set[ir.Value], defined: Sequence[ir.Value] = ()) -> None:
            time = next(self.clock)
            for ref in filter(self.families.__contains__, uses):
                self.last_use[ref] = time
                used.add(ref)
            for ref in filter(self.families.__contains__, defined):
                self.born[ref] = time
                visible.append(ref)

        mark((), block.params)
        for op in block.ops:
            mark(op.operands)
            changed = op.results if isinstance(op, ir.Alloc) else op.writes
            if isinstance(op, ir.Call) or any(ref in self.families for ref in changed):
                self.sites[op] = (next(self.clock), list(visible))
            inside = set().union(*(self._scan(region, visible) for region in op.regions))
            used |= inside
            # What a loop uses from outside is needed again in its next iteration, and so for a function.
            again = inside.intersection(visible) if isinstance(op, ir.Repeat | ir.Function) else set()
            mark(again, op.results)
        mark(block.yields)
        return used
