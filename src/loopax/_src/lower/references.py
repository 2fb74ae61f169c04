"""Removes buffers from the results of `if` and `loop`, so that every access names one buffer.

Note [Families]. Buffers that can meet in one variable form a family. Each reference in it becomes a small
integer, its slot, and an `alloc` takes a slot that no live reference holds. What a slot means depends on
the family:

- Large locals share one pool, and the slot is a place in it. `prev, cur = cur, prev` swaps two integers.
- Small locals are copied where they meet, so that they can live in registers. The slot tells which
  references are the same array, and a store is repeated for those.
- If one is unbounded, the slot is the number of a shelf: see Note [Unbounded locals].
- Inputs are read-only, so a load just picks among them.

A function may have many calls under way, each with arrays of its own. A family with such arrays is *stacked*:
it lies on shelves, and each level of calls takes its slots from a range of its own. An array that is returned
changes numbers with a free shelf of the caller, so nothing is copied.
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

_FIRST = ir.Const(INT32, 0)
_PAGE = 4096
_STAGGER = 17 * 64  # a load would wait for a store that it seems to overlap, going by the low bits alone


@dataclass(eq=False)
class _Family:
    members: list[ir.Value] = field(default_factory=list)
    grows: bool = False
    is_called: bool = False  # a member lies in a function
    is_stacked: bool = False
    count: int = 0  # of its slots, in each level of calls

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


def resolve_references(program: ir.Program) -> ir.Program:
    families = _families(program)
    if program.body.has(ir.Function):
        _find_stacked(program, families)
    for op in program.body.find(ir.Grow):
        if op.buffer in families:
            families[op.buffer].grows = True
    return _Resolve(program, families).run(program) if families else program


def _families(program: ir.Program) -> dict[ir.Value, _Family]:
    families: dict[ir.Value, _Family] = {}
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
            family, *others = sorted(known, key=lambda family: -len(family.members)) or [_Family()]
            for ref in (*refs, *(member for other in others for member in other.members)):
                if families.get(ref) is not family:
                    family.members.append(ref)
                    families[ref] = family
    return families


def _find_stacked(program: ir.Program, families: dict[ir.Value, _Family]) -> None:
    """Also gives a family to each other local of a function that must outlast a call."""
    called = {
        x for op in program.body.find(ir.Function) for x in ir.homes(op.body) if isinstance(x, ir.Value)
    }
    made = [op.buffer for op in program.body.find(ir.Alloc) if op.buffer in called]
    every = {buffer: _Family([buffer]) for buffer in made} | families
    live, crossing = _Liveness(program, every), set[_Family]()
    for op in program.body.find(ir.Call):
        passed = (x for pair in op.merges for x in pair if x in every)
        crossing.update(every[x] for x in (*passed, *called.intersection(live.needed(op))))
    for buffer in made:
        if every[buffer] in crossing:
            families[buffer] = every[buffer]
            families[buffer].is_stacked = True
    for ref in called.intersection(families):
        families[ref].is_called = True


def _as_scalar(x: ir.Value) -> ir.Type:
    return INT32 if x.is_buffer else x.type


def _depths(block: ir.Block, depth: int = 0) -> dict[ir.Block, int]:
    found = {block: depth}
    for region in (region for op in block.ops for region in op.regions):
        found |= _depths(region, depth + 1)
    return found


class _Liveness:
    """For each call, and each alloc and write in a family, the references that are still needed."""

    def __init__(self, program: ir.Program, families: dict[ir.Value, _Family]) -> None:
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
        self.level: ir.Value = ir.Const(INT32, 0)  # of the calls under way
        # A pool lies in the outermost block that has a member, so it stays private to an iteration of a map.
        homes = ir.homes(program.body)
        self.pools: defaultdict[ir.Block, list[_Family]] = defaultdict(list)
        depths = _depths(program.body)
        self.outside: dict[
            ir.Value | ir.Op, ir.Block
        ] = {}  # where the outermost function around a value lies
        for op in reversed(list(program.body.find(ir.Function))):
            self.outside |= dict.fromkeys(ir.homes(op.body), homes[op])
        for family in dict.fromkeys(families.values()):
            if family.is_pooled:
                places = ((family.is_stacked and self.outside.get(x)) or homes[x] for x in family.members)
                self.pools[min(places, key=depths.__getitem__)].append(family)
                family.count = max(map(self._slots_needed, family.members))

    def _slots_needed(self, ref: ir.Value) -> int:
        if not isinstance(ref.op, ir.Alloc | ir.Call):
            return 1
        return len(self.live.others(ref.op, ref)) + sum(x.is_buffer for x in ref.op.results)

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        for family in self.pools[block]:
            if family.is_stacked:
                self.shelves[family] = Shelves(
                    self.b, family.buffer, family.count * (limits.GPU_CALLS + 1), True
                )
                self.shelves[family].extend(ir.Const(INT32, family.count))
            elif family.buffer.is_unbounded:
                self.shelves[family] = Shelves(self.b, family.buffer, family.count)
            shelves = self.shelves.get(family)
            pool = (
                shelves.pool if shelves else self.b.alloc(family.buffer.dtype, family.count * family.stride)
            )
            self.storage.update(dict.fromkeys(family.members, pool))
        return super().block(block, *params)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Function):
            return self._function(op)
        if isinstance(op, ir.Call):
            return self._call(op)
        if not any(x in self.families for x in (*op.operands, *op.results)):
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
            case ir.Custom():
                self._custom(op)
        return []

    def _function(self, op: ir.Function) -> Sequence[ir.Value]:
        """It takes its level as one more parameter."""
        b, outer = self.b, self.level
        name = self.env[op.name] = ir.Value(op.name.type)
        with b.inside() as scope:
            self.level = scope.param(INT32)
            for family in dict.fromkeys(
                self.families.get(x) for x in ir.homes(op.body) if isinstance(x, ir.Value)
            ):
                if family and family.is_stacked:
                    self.shelves[family].extend(b.op("mul", b.op("add", self.level, 1), family.count))
            self._receive(op.body.params, [scope.param(_as_scalar(x)) for x in op.body.params])
            self.block(op.body)
            yields = [self.slots.get(x, _FIRST) if x.is_buffer else self[x] for x in op.body.yields]
        self.level = outer
        return b.emit(ir.Function(name, scope.finish(yields), location=op.location))

    def _call(self, op: ir.Call) -> Sequence[ir.Value]:
        b, args = self.b, self._pass_on(op.args, op.function.body.params)
        found = b.call(self[op.name], [b.op("add", self.level, 1), *args], [*map(_as_scalar, op.outputs)])
        for k, ref in enumerate(op.outputs):
            if ref.is_buffer and (family := self.families[ref]).is_stacked:
                kin = [j for j, x in enumerate(op.outputs) if self.families.get(x) is family]
                free, old = self._free_slot(op, ref, [found[j] for j in kin if j != k]), found[k]
                is_deeper = b.op("le", b.op("mul", b.op("add", self.level, 1), family.count), old)
                new = b.op("select", is_deeper, free, old)
                self.shelves[family].swap(old, new)
                for j in kin:
                    found[j] = b.op("select", b.op("eq", found[j], old), new, found[j])
        self._receive(op.outputs, found)
        return []

    def _custom(self, op: ir.Custom) -> None:
        """Its buffers must be whole, so it gets copies."""
        b, own = self.b, ir.Rewriter(self.b, dict(self.env))
        for ref in filter(self.families.__contains__, op.operands):
            own.env[ref] = b.alloc(ref.dtype, ref.buffer.size)
            if ref in op.inputs:
                ir.expand.copy_as_map(b, own[ref], ref, 0, self._load)
        own.rewrite(op)
        for ref in filter(self.families.__contains__, op.outputs):
            ir.expand.copy_as_map(b, ref, own[ref], 0, None, lambda x, i, z: b.store(*self._place(x, i), z))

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

    def _free_slot(self, op: ir.Op, ref: ir.Value, more: Sequence[ir.Value] = ()) -> ir.Value:
        b, taken = self.b, [*(self.slots[other] for other in self.live.others(op, ref)), *more]
        first = b.op("mul", self.level, self.families[ref].count) if self.families[ref].is_stacked else _FIRST
        slot = b.op("add", first, len(taken))
        for candidate in (b.op("add", first, k) for k in reversed(range(len(taken)))):
            free = functools.reduce(functools.partial(b.op, "and"), (b.op("ne", t, candidate) for t in taken))
            slot = b.op("select", free, candidate, slot)
        return slot

    def _alloc(self, op: ir.Alloc, ref: ir.Value) -> None:
        b, slot = self.b, self._free_slot(op, ref)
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
        unused = _FIRST if self.families[target] in self.shelves else ir.Undef(INT32)
        return self.slots.get(source, unused)

    def _receive(self, olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            (self.slots if old.is_buffer else self.env)[old] = new
            if (family := self.families.get(old)) in self.shelves and not family.grows:
                self.starts[old] = self.shelves[family].start(new)
