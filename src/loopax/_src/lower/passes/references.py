"""Removes buffers from the results of branches, loops and calls, so that every access names one buffer.

See Note [Families] in families.py.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import INT32
from loopax._src.ir.growth import Shelves
from loopax._src.lower.passes.families import Family, Liveness, families_of, values_in

_FIRST = ir.Const(INT32, 0)


def resolve_references(program: ir.Program) -> ir.Program:
    families = families_of(program)
    return _Resolve(program, families).run(program) if families else program


def _as_scalar(x: ir.Value) -> ir.Type:
    return INT32 if x.is_buffer else x.type


def _depths(block: ir.Block, depth: int = 0) -> dict[ir.Block, int]:
    found = {block: depth}
    for region in (region for op in block.ops for region in op.regions):
        found |= _depths(region, depth + 1)
    return found


class _Resolve(ir.Rewriter):
    """Each reference has an entry in `slots`, and a local one also the buffer that holds it in `storage`."""

    def __init__(self, program: ir.Program, families: dict[ir.Value, Family]) -> None:
        super().__init__()
        self.families = families
        self.live = Liveness(program, families)
        self.storage: dict[ir.Value, ir.Value] = {}
        self.shelves: dict[Family, Shelves] = {}
        self.starts: dict[ir.Value, ir.Value] = {}  # on shelves that never move while they are in use
        self.inputs = [param for param in program.params if param in families]
        self.slots: dict[ir.Value, ir.Value] = {ref: ir.Const(INT32, k) for k, ref in enumerate(self.inputs)}
        self.level: ir.Value = ir.Const(INT32, 0)  # of the calls under way
        self.lent: dict[Family, Sequence[ir.Value]] = {}  # the slots that the present function may fill
        self.needs = functools.cache(self._needs)
        self.counts: dict[Family, int] = {}  # of slots, in each level of calls
        # A pool lies in the outermost block that has a member, so it stays private to an iteration of a map.
        homes, depths = ir.homes(program.body), _depths(program.body)
        functions = reversed(list(program.body.find(ir.Function)))
        outside = {x: homes[op] for op in functions for x in values_in(op)}
        self.pools: defaultdict[ir.Block, list[Family]] = defaultdict(list)
        for family in dict.fromkeys(families.values()):
            if family.is_pooled:
                places = ((family.is_passed and outside.get(x)) or homes[x] for x in family.members)
                self.pools[home := min(places, key=depths.__getitem__)].append(family)
                makers = {x.op for x in family.members if isinstance(x.op, ir.Alloc | ir.Call)}
                makers.update(home.find(ir.Call) if family.is_passed else ())
                self.counts[family] = max((self._slots_for(op, family) for op in makers), default=1)

    def _slots_for(self, op: ir.Op, family: Family) -> int:
        """How many must be there to choose from, at an alloc or a call."""
        live = sum(self.families[x] is family for x in self.live.needed(op))
        if not isinstance(op, ir.Call):
            return live + 1
        passed = sum(self.families.get(x) is family for x in (op.outputs if family.is_stacked else op.args))
        return live + passed + self.needs(op.function).get(family, 0)

    def _needs(self, function: ir.Function) -> dict[Family, int]:
        """How many slots its caller lends it."""
        found: dict[Family, int] = {}
        for op in () if function.is_recursive else function.body.walk():
            made = [self.families.get(op.buffer)] if isinstance(op, ir.Alloc) else []
            for family in self.needs(op.function) if isinstance(op, ir.Call) else made:
                if family and family.is_passed and not family.is_stacked:
                    found[family] = max(found.get(family, 0), self._slots_for(op, family))
        return found

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        for family in self.pools[block]:
            count = self.counts[family]
            if family.is_stacked:
                self.shelves[family] = Shelves(self.b, family.buffer, count * (limits.GPU_CALLS + 1), True)
                self.shelves[family].extend(ir.Const(INT32, count))
            elif family.buffer.is_unbounded:
                self.shelves[family] = Shelves(self.b, family.buffer, count)
            shelves = self.shelves.get(family)
            pool = shelves.pool if shelves else self.b.alloc(family.buffer.dtype, count * family.stride)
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
        """It takes its level and the slots that it is lent before its own parameters."""
        b, outer = self.b, (self.level, self.lent)
        name = self.env[op.name] = ir.Value(op.name.type)
        with b.inside() as scope:
            self.level = scope.param(INT32)
            self.lent = {
                family: [scope.param(INT32) for _ in range(n)] for family, n in self.needs(op).items()
            }
            for family in dict.fromkeys(map(self.families.get, values_in(op))):
                if family and family.is_stacked:
                    self.shelves[family].extend(self._first_slot(family, 1))
            self._receive(op.body.params, [scope.param(_as_scalar(x)) for x in op.body.params])
            self.block(op.body)
            yields = [self.slots.get(x, _FIRST) if x.is_buffer else self[x] for x in op.body.yields]
        self.level, self.lent = outer
        return b.emit(dataclasses.replace(op, name=name, body=scope.finish(yields)))

    def _call(self, op: ir.Call) -> Sequence[ir.Value]:
        b, lent = self.b, []
        for family, count in self.needs(op.function).items():
            taken = [self.slots[x] for x in op.args if self.families.get(x) is family]
            for _ in range(count):
                taken.append(self._free_slot(op, family, taken))
            lent += taken[-count:]
        args = [b.op("add", self.level, 1), *lent, *self._pass_on(op.args, op.function.body.params)]
        found = b.call(self[op.name], args, [*map(_as_scalar, op.outputs)])
        for k, ref in enumerate(op.outputs):
            if ref.is_buffer and (family := self.families[ref]).is_stacked:
                kin = [j for j, x in enumerate(op.outputs) if self.families.get(x) is family]
                free, old = self._free_slot(op, family, [found[j] for j in kin if j != k]), found[k]
                new = b.op("select", b.op("le", self._first_slot(family, 1), old), free, old)
                self.shelves[family].swap(old, new)
                for j in kin:
                    found[j] = b.op("select", b.op("eq", found[j], old), new, found[j])
        self._receive(op.outputs, found)
        return []

    def _custom(self, op: ir.Custom) -> None:
        """Its buffers must be whole, so it gets copies."""
        b, own = self.b, ir.Rewriter(self.b, dict(self.env))
        for ref in (x for x in op.operands if x in self.storage):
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

    def _first_slot(self, family: Family, deeper: int = 0) -> ir.Value:
        """That of a level of calls."""
        level = self.b.op("add", self.level, deeper) if family.is_stacked else _FIRST
        return self.b.op("mul", level, self.counts.get(family, 0))

    def _free_slot(self, op: ir.Op, family: Family, more: Sequence[ir.Value] = ()) -> ir.Value:
        b, taken = (
            self.b,
            [*(self.slots[x] for x in self.live.needed(op) if self.families[x] is family), *more],
        )
        own = self.lent.get(family) or [
            b.op("add", self._first_slot(family), k) for k in range(len(taken) + 1)
        ]
        slot = own[len(taken)]
        for candidate in reversed(own[: len(taken)]):
            free = functools.reduce(functools.partial(b.op, "and"), (b.op("ne", t, candidate) for t in taken))
            slot = b.op("select", free, candidate, slot)
        return slot

    def _alloc(self, op: ir.Alloc, ref: ir.Value) -> None:
        b, slot = self.b, self._free_slot(op, self.families[ref])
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
