"""Removes buffers from the results of `if` and `loop`, so that every access names one buffer.

Note [Families]. Buffers that can meet in one variable form a family. Each reference in it becomes a small
integer, its slot, and an `alloc` takes a slot that no live reference holds. What a slot means depends on
the family:

- Large locals share one pool, and the slot is a place in it. `prev, cur = cur, prev` swaps two integers.
- Small locals are copied where they meet, so that they can live in registers. The slot tells which
  references are the same array, and a store is repeated for those.
- If one is unbounded, the slot is the number of a shelf: see Note [Unbounded locals].
- Inputs are read-only, so a load just picks among them.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import INT32
from loopax._src.ir.growth import Shelves

_PAGE = 4096
_STAGGER = 17 * 64  # a load would wait for a store that it seems to overlap, going by the low bits alone


@dataclass(eq=False)
class _Family:
    members: list[ir.Value] = field(default_factory=list)
    grows: bool = False

    @functools.cached_property
    def buffer(self) -> ir.Buffer:
        return max((member.buffer for member in self.members), key=lambda x: (x.capacity or 0, x.size))

    @property
    def is_copied(self) -> bool:
        return self.buffer.kind == "local" and self.buffer.size <= limits.SMALL

    @property
    def stride(self) -> int:
        """Between the slots of a pool. Large ones are never a multiple of a page apart."""
        if self.buffer.nbytes < _PAGE:
            return self.buffer.size
        return (-(-self.buffer.nbytes // _PAGE) * _PAGE + _STAGGER) // self.buffer.dtype.itemsize

    @property
    def is_pooled(self) -> bool:
        return self.buffer.kind == "local" and not self.is_copied


def resolve_references(program: ir.Program) -> ir.Program:
    families = _families(program)
    return _Resolve(program, families).run(program) if families else program


def _families(program: ir.Program) -> dict[ir.Value, _Family]:
    families: dict[ir.Value, _Family] = {}
    for op in program.body.walk():
        groups: Sequence[Sequence[ir.Value]] = []
        if isinstance(op, ir.If):
            groups = list(op.merges)
        elif isinstance(op, ir.Loop):
            groups = op.carries
        for group in (group for group in groups if group[0].is_buffer):
            refs = [ref for ref in group if not isinstance(ref, ir.Undef)]
            known = dict.fromkeys(families[ref] for ref in refs if ref in families)
            family, *others = sorted(known, key=lambda family: -len(family.members)) or [_Family()]
            for ref in (*refs, *(member for other in others for member in other.members)):
                if families.get(ref) is not family:
                    family.members.append(ref)
                    families[ref] = family
    for op in program.body.find(ir.Grow):
        if op.buffer in families:
            families[op.buffer].grows = True
    return families


def _depths(block: ir.Block, depth: int = 0) -> dict[ir.Block, int]:
    found = {block: depth}
    for region in (region for op in block.ops for region in op.regions):
        found |= _depths(region, depth + 1)
    return found


class _Liveness:
    """For each alloc and write in a family, the other references of the family that are still needed."""

    def __init__(self, program: ir.Program, families: dict[ir.Value, _Family]) -> None:
        self.families = families
        self.clock = itertools.count()
        self.born: dict[ir.Value, int] = {}
        self.last_use: dict[ir.Value, int] = {}
        self.sites: dict[ir.Op, tuple[int, list[ir.Value]]] = {}
        self._scan(program.body, [])

    def others(self, op: ir.Op, ref: ir.Value) -> list[ir.Value]:
        time, visible = self.sites[op]
        related = (
            other for other in visible if other is not ref and self.families[other] is self.families[ref]
        )
        return [other for other in related if self.last_use.get(other, -1) > time]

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
            if any(ref in self.families for ref in (op.results if isinstance(op, ir.Alloc) else op.writes)):
                self.sites[op] = (next(self.clock), list(visible))
            inside = set().union(*(self._scan(region, visible) for region in op.regions))
            used |= inside
            # What a loop uses from outside is needed again in its next iteration.
            mark(inside.intersection(visible) if isinstance(op, ir.Repeat) else (), op.results)
        mark(block.yields)
        return used


class _Resolve(ir.Rewriter):
    """Each reference has an entry in `slots`, and a local one also the buffer that holds it in `storage`."""

    def __init__(self, program: ir.Program, families: dict[ir.Value, _Family]) -> None:
        super().__init__()
        self.families = families
        self.live = _Liveness(program, families)
        self.storage: dict[ir.Value, ir.Value] = {}
        self.shelves: dict[_Family, Shelves] = {}
        self.starts: dict[ir.Value, ir.Value] = {}  # on shelves that never move while they are in use
        self.inputs = [param for param in program.params if param in families]
        self.slots: dict[ir.Value, ir.Value] = {ref: ir.Const(INT32, k) for k, ref in enumerate(self.inputs)}
        # A pool lies in the outermost block that has a member, so it stays private to an iteration of a map.
        homes = ir.homes(program.body)
        self.pools: defaultdict[ir.Block, list[_Family]] = defaultdict(list)
        depths = _depths(program.body)
        for family in dict.fromkeys(families.values()):
            if family.is_pooled:
                self.pools[min((homes[ref] for ref in family.members), key=depths.__getitem__)].append(family)

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        for family in self.pools[block]:
            allocs = [ref.op for ref in family.members if isinstance(ref.op, ir.Alloc)]
            count = 1 + max((len(self.live.others(op, op.buffer)) for op in allocs), default=0)
            if family.buffer.is_unbounded:
                self.shelves[family] = Shelves(self.b, family.buffer, count)
                pool = self.shelves[family].pool
            else:
                pool = self.b.alloc(family.buffer.dtype, count * family.stride)
            self.storage.update(dict.fromkeys(family.members, pool))
        return super().block(block, *params)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not any(x in self.families for x in (*op.operands, *op.results)) or isinstance(op, ir.Custom):
            return super().rewrite(op)
        write = functools.partial(self._write, op)
        match op:
            case ir.If() | ir.Loop():
                self._merge(op)
            case ir.Alloc():
                self._alloc(op, op.buffer)
            case ir.Grow():
                self.shelves[self.families[op.buffer]].fit(self.slots[op.buffer], self[op.used], keeps=True)
            case ir.Load():
                return [self._load(op.buffer, self[op.index])]
            case ir.Store():
                write(op.buffer, self[op.index], self[op.value], op.combine)
            case ir.Copy():
                ir.expand.copy_as_map(self.b, op.target, op.source, op.start, self._load, write)
            case ir.Product():
                self._product(op)
        return []

    def _product(self, op: ir.Product) -> None:
        """A member of a pool is a view into it. A factor of another family is first copied."""

        def view(old: ir.Matrix) -> ir.Matrix:
            ref, matrix = old.buffer, old.rename(self.__getitem__)
            if ref not in self.families:
                return matrix
            if self.families[ref].is_pooled:
                storage, offset = self._place(ref, matrix.offset)
                return matrix._replace(buffer=storage, offset=offset)
            copy = self.b.alloc(ref.dtype, ref.buffer.size)
            ir.expand.copy_as_map(self.b, copy, ref, 0, self._load)
            return matrix._replace(buffer=copy)

        target, ref = view(op.target), op.target.buffer
        self.b.product(target, view(op.left), view(op.right), op.adds)
        if ref in self.families and self.families[ref].is_copied:
            for i in range(ref.buffer.size):
                self._write(op, ref, self.b.index(ref, i), self.b.load(target.buffer, i))

    def _alloc(self, op: ir.Alloc, ref: ir.Value) -> None:
        b, taken = self.b, [self.slots[other] for other in self.live.others(op, ref)]
        slot: ir.Value = ir.Const(INT32, len(taken))
        for candidate in reversed(range(len(taken))):
            free = functools.reduce(functools.partial(b.op, "and"), (b.op("ne", t, candidate) for t in taken))
            slot = b.op("select", free, candidate, slot)
        used = b.size(ref) if op.used is None else self[op.used]
        if shelves := self.shelves.get(self.families[ref]):
            shelves.fit(slot, used, keeps=False)
        self._receive([ref], [slot])
        if self.families[ref].is_copied:
            self.storage[ref] = b.alloc(ref.dtype, ref.buffer.size, op.zeroed)
        elif op.zeroed:
            b.map(used, lambda i: b.store(*self._place(ref, i), ir.Const(ref.dtype, 0)))

    def _place(self, ref: ir.Value, index: ir.Value) -> tuple[ir.Value, ir.Value]:
        b, family, storage = self.b, self.families[ref], self.storage[ref]
        if family.is_copied:
            return storage, index
        dtype = dtypes.index_type(storage.buffer.size)
        if family in self.shelves:
            start = self.starts.get(ref) or self.shelves[family].start(self.slots[ref])
        else:
            start = b.op("mul", b.convert(self.slots[ref], dtype), family.stride)
        return storage, b.op("add", start, b.convert(index, dtype))

    def _load(self, ref: ir.Value, index: ir.Value) -> ir.Value:
        b, family = self.b, self.families.get(ref)
        if family is None:
            return b.load(self[ref], index)
        if family.buffer.kind == "local":
            return b.load(*self._place(ref, index))
        value: ir.Value = ir.Undef(ref.dtype)
        for source in (source for source in self.inputs if self.families[source] is family):
            chosen = b.op("eq", self.slots[ref], self.slots[source])
            (value,) = b.if_(chosen, lambda s=source: [b.load(s, index)], lambda v=value: [v])
        return value

    def _write(
        self, op: ir.Op, ref: ir.Value, index: ir.Value, value: ir.Value, combine: str | None = None
    ) -> None:
        b = self.b
        if ref not in self.families:
            return b.store(self[ref], index, value, combine)
        b.store(*self._place(ref, index), value, combine)
        for other in self.live.others(op, ref) if self.families[ref].is_copied else ():
            newer = max(ref, other, key=self.live.born.__getitem__)
            if not isinstance(newer.op, ir.Alloc):  # a new array differs from every older one
                same = b.op("eq", self.slots[ref], self.slots[other])
                b.if_(same, lambda o=other: b.store(self.storage[o], index, value, combine), list)

    def _merge(self, op: ir.If | ir.Loop) -> None:
        b = self.b
        for result in op.results:
            if result.is_buffer and self.families[result].is_copied:
                self.storage[result] = b.alloc(result.dtype, self.families[result].buffer.size)

        def leave(region: ir.Block, skipped: int = 0) -> list[ir.Value]:
            return [*self.block(region)[:skipped], *self._pass_on(region.yields[skipped:], op.results)]

        def step(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            self._receive(op.regions[0].params, [i, *params])
            return leave(op.regions[0], 1)

        if isinstance(op, ir.If):
            results = b.if_(self[op.condition], *(functools.partial(leave, region) for region in op.regions))
        else:
            self.storage.update(
                (c.param, self.storage[c.result]) for c in op.carries if c.result in self.storage
            )
            inits = self._pass_on(op.inits, op.results)
            results = b.loop(self[op.count], self[op.go], inits, step, **ir.fields_of(op))
        self._receive(op.results, results)

    def _pass_on(self, sources: Sequence[ir.Value], targets: Sequence[ir.Value]) -> list[ir.Value]:
        """The scalars and slots that cross a meeting point. Small arrays are copied, all at once."""
        moves = [
            (
                self.storage[target],
                i,
                self.b.load(self.storage[source], i) if known else ir.Undef(target.dtype),
            )
            for source, target in zip(sources, targets, strict=True)
            if target.is_buffer and self.families[target].is_copied
            for i in range(self.storage[target].buffer.size)
            for known in [source in self.storage and i < self.storage[source].buffer.size]
        ]
        for move in moves:
            self.b.store(*move)
        pairs = zip(sources, targets, strict=True)
        return [self._slot(x, target) if x.is_buffer else self[x] for x, target in pairs]

    def _slot(self, source: ir.Value, target: ir.Value) -> ir.Value:
        """A shelf is looked up even on a path that never uses it."""
        unused = ir.Const(INT32, 0) if self.families[target] in self.shelves else ir.Undef(INT32)
        return self.slots.get(source, unused)

    def _receive(self, olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            (self.slots if old.is_buffer else self.env)[old] = new
            if (family := self.families.get(old)) in self.shelves and not family.grows:
                self.starts[old] = self.shelves[family].start(new)
