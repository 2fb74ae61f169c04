"""Splits a program that is mapped over its tangents, so that the value runs once for all of them.

Note [One pass]. `jacfwd` and `hessian` are launches whose items differ only in their tangents. The first half
runs the value, and keeps what the tangents need and cheap arithmetic cannot give: carries, costly functions,
results of loops, and what is read from locals. The second half loads those in place of computing them. What
does not fit the budget, or stands in a loop with no bound, is left for every item to compute.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.costs import COSTLY_OP, LEAST_CYCLES, Costs, moving
from loopax._src.autodiff.nesting import Nesting, capacity

_REREAD_BYTES_PER_CYCLE = 16
_MOST_ARRAYS = 200
_MOST_UNREAD = 2  # elements of a copy, for each that one load takes from it


class Hoisted(NamedTuple):
    """The last parameters of each are the `arrays` that go from the one to the other."""

    first: ir.Program
    second: ir.Program
    arrays: int


class _Kept(NamedTuple):
    """A scalar where it is defined, or an array as it is before the op `at`, in each iteration around it."""

    value: ir.Value
    at: ir.Op | ir.Value

    @property
    def size(self) -> int:
        return self.value.buffer.size if self.value.is_buffer else 1


def hoist(
    program: ir.Program, mapped: Collection[ir.Value], tangents: int, items: int, budget: int
) -> Hoisted | None:
    """There are so many `tangents` in the `mapped` inputs of each of the `items`. None, unless it pays."""
    nesting, varying, budget = Nesting(program.body), _varying(program, mapped), budget // items
    whole = Costs(nesting).block(program.body, on_lanes=True)
    for largest in (budget, budget // 16) if whole * tangents * items >= LEAST_CYCLES else ():
        loading = _Loading(nesting, varying, largest)
        second = ir.prune(loading.run(program))
        used = ir.use_counts(second.body)
        arrays = {kept: array for kept, array in loading.arrays.items() if array in used}
        if (nbytes := sum(x.buffer.nbytes for x in arrays.values())) > budget or len(arrays) > _MOST_ARRAYS:
            continue
        storing = _Storing(nesting, varying, arrays)
        inputs = (x for x in program.params if x.buffer.kind == "in" and x not in varying)
        first = ir.prune(
            dataclasses.replace(storing.run(program), params=(*inputs, *storing.arrays.values()))
        )
        saved = whole - Costs(Nesting(second.body)).block(second.body, on_lanes=True)
        # The items share the threads, and the first half may have only one.
        spent = 2 * Costs(Nesting(first.body)).block(first.body, on_lanes=items >= Costs.LANES)
        gain = items * (tangents * (saved - nbytes / _REREAD_BYTES_PER_CYCLE) - spent) - moving(
            items * nbytes
        )
        if arrays and gain >= LEAST_CYCLES:
            second = dataclasses.replace(second, params=(*second.params, *arrays.values()))
            return Hoisted(first, second, len(arrays))
    return None


def _varying(program: ir.Program, mapped: Collection[ir.Value]) -> set[Hashable]:
    """The ops, values and buffers that may differ between the tangents, or run for only some of them."""
    graph = ir.Graph()
    for op in program.body.walk():
        graph.link_merges(op)
        match op:
            case ir.Loop():
                deciding = [op.count, op.go, op.again]
            case ir.Map():
                deciding = [op.count, *(r.term for r in op.reductions if r.kind in ir.reductions.SEARCHES)]
            case _:
                deciding = list(op.operands)
        inside = (x for region in op.regions for x in (*region.params, *region.ops))
        graph.link(deciding, [op])
        graph.link([op], [*op.results, *op.writes, *inside])
    return graph.reach(mapped)


class _Half(ir.Rewriter):
    def __init__(self, nesting: Nesting, varying: set[Hashable]) -> None:
        super().__init__()
        self.nesting, self.varying = nesting, varying
        self.arrays: dict[_Kept, ir.Value] = {}

    def start(self, kept: _Kept) -> ir.Value:
        """Where the current iteration's copy lies."""
        b, array = self.b, self.arrays[kept]
        index = b.index(array, 0)
        for op in reversed(self.nesting.repeats(kept.at)):
            index = b.op("add", b.op("mul", index, op.most or 0), b.index(array, self[op.counter]))
        return b.op("mul", index, kept.size)

    def passed(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """What stands for the scalar `old`, which has been computed as `new`."""
        raise NotImplementedError

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        self.bind(block.params, params)
        for carry in block.params[1:]:
            self.env[carry] = self.passed(carry, self[carry])
        return super().block(block)


class _Loading(_Half):
    """Loads all that could be kept. Pruning then tells what the tangents need."""

    def __init__(self, nesting: Nesting, varying: set[Hashable], largest: int) -> None:
        super().__init__(nesting, varying)
        self.largest = largest

    def _elements(self, kept: _Kept) -> float:
        return capacity(self.nesting.repeats(kept.at)) * kept.size

    def _takes(self, kept: _Kept) -> bool:
        if kept not in self.arrays and kept.value not in self.varying:
            size, dtype = self._elements(kept), kept.value.dtype
            if 0 < size * dtype.itemsize <= self.largest:
                self.arrays[kept] = ir.Value(ir.Buffer(dtype, int(size), "in"))
        return kept in self.arrays

    def passed(self, old: ir.Value, new: ir.Value) -> ir.Value:
        kept = _Kept(old, old)
        is_taken = not old.is_buffer and self._takes(kept)
        return self.b.load(self.arrays[kept], self.start(kept)) if is_taken else new

    def _copy_for(self, reader: ir.Op, buffer: ir.Value) -> _Kept | None:
        """It is made as seldom as it can be, and serves its block until the array changes."""
        nesting, alloc = self.nesting, buffer.op
        if not isinstance(alloc, ir.Alloc) or alloc.used or buffer in self.varying:
            return None
        changes = [nesting.order[op] for op in (alloc, *nesting.writers.get(buffer, ()))]
        at, around = reader, nesting.around(reader, nesting.home(buffer))
        while around and not any(nesting.order[around[0]] < k <= nesting.end(around[0]) for k in changes):
            at = around.pop(0)
        if any(isinstance(op, ir.Map) for op in around):  # whose other iterations are writing to it
            return None
        since = max(k for k in changes if k < nesting.order[at])
        return _Kept(buffer, next(op for op in nesting.home(at).ops if nesting.order[op] > since))

    def _factor(self, op: ir.Product, old: ir.Matrix) -> ir.Matrix:
        b, new = self.b, old.rename(self.__getitem__)
        if not ((kept := self._copy_for(op, old.buffer)) and self._takes(kept)):
            return new
        array = self.arrays[kept]
        offset, *lengths = (b.index(array, x) for x in new.values[1:])
        down, across, rows, columns = lengths
        return ir.Matrix(array, b.op("add", offset, self.start(kept)), (down, across), (rows, columns))

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        match op:
            case ir.Check() if op not in self.varying:
                return []
            case ir.Product():
                target = op.target.rename(self.__getitem__)
                b.product(target, self._factor(op, op.left), self._factor(op, op.right), op.adds)
                return []
            case ir.Load() if kept := self._copy_for(op, op.buffer):
                each = math.inf if op in self.varying else self._elements(_Kept(op.result, op))
                if self._elements(kept) <= _MOST_UNREAD * each and self._takes(kept):
                    array = self.arrays[kept]
                    return [b.load(array, b.op("add", self.start(kept), b.index(array, self[op.index])))]
        results = super().rewrite(op)
        is_cheap = ir.is_pure(op) and (isinstance(op, ir.Load) or ir.ELEMENTWISE[op.kind].cost < COSTLY_OP)
        return results if is_cheap else list(map(self.passed, op.results, results))


class _Storing(_Half):
    def __init__(self, nesting: Nesting, varying: set[Hashable], arrays: dict[_Kept, ir.Value]) -> None:
        super().__init__(nesting, varying)
        self.copies = defaultdict[object, list[_Kept]](list)
        for kept, array in arrays.items():
            self.arrays[kept] = ir.Value(dataclasses.replace(array.buffer, kind="out"))
            self.copies[kept.at].append(kept)

    def passed(self, old: ir.Value, new: ir.Value) -> ir.Value:
        if (kept := _Kept(old, old)) in self.arrays:
            self.b.store(self.arrays[kept], self.start(kept), new)
        return new

    def _copy(self, kept: _Kept) -> None:
        b, array, start, source = self.b, self.arrays[kept], self.start(kept), self[kept.value]
        b.map(kept.size, lambda i: b.store(array, b.op("add", start, b.index(array, i)), b.load(source, i)))

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        for kept in self.copies.get(op, ()):
            self._copy(kept)
        if isinstance(op, ir.Check) and op in self.varying:
            return []
        return list(map(self.passed, op.results, super().rewrite(op)))
