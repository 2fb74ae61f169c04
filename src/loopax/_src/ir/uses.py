"""Questions about which values flow where."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from loopax._src.base.dtypes import INT32, INT64
from loopax._src.ir.core import TRUE, Block, Const, Op, Value
from loopax._src.ir.ops import ELEMENTWISE


class Carry(NamedTuple):
    init: Value
    param: Value
    next: Value
    result: Value


def carries(loop: Op) -> Iterator[Carry]:
    (body,) = loop.regions
    return map(Carry, loop.args[2:], body.params[1:], body.yields[1:], loop.results)


def use_counts(block: Block) -> Counter[Value]:
    counts = Counter(block.yields)
    for op in block.walk():
        counts.update(op.args)
        for region in op.regions:
            counts.update(region.yields)
    return counts


def is_pure(op: Op) -> bool:
    """Whether `op` gives the same result wherever its arguments are the same."""
    return op.kind in ELEMENTWISE or (op.kind == "load" and op.args[0].buffer.kind == "in")


def is_counted(loop: Op) -> bool:
    """Whether `loop` runs for its whole count."""
    return loop.args[1] == TRUE and loop.regions[0].yields[0] == TRUE


def homes(block: Block) -> dict[Value | Op, Block]:
    """The block that holds each op and defines each value."""
    found: dict[Value | Op, Block] = {}
    for home in (block, *(region for op in block.walk() for region in op.regions)):
        found.update(dict.fromkeys(home.params, home))
        for op in home.ops:
            found.update(dict.fromkeys((op, *op.results), home))
    return found


class Graph:
    """A directed graph. Analyses phrase themselves as reachability in one, which takes linear time."""

    def __init__(self) -> None:
        self._edges: defaultdict[Hashable, list[Hashable]] = defaultdict(list)

    def link(self, sources: Iterable[Hashable], targets: Iterable[Hashable]) -> None:
        targets = list(targets)
        for source in sources:
            self._edges[source].extend(targets)

    def link_merges(self, op: Op) -> None:
        """Adds the ways that values take through an `if` or a `loop`."""
        if op.kind == "if":
            for result, x, y in zip(op.results, *(region.yields for region in op.regions), strict=True):
                self.link([x, y], [result])
        elif op.kind == "loop":
            for carry in carries(op):
                self.link([carry.init, carry.next], [carry.param, carry.result])

    def reach(self, roots: Iterable[Hashable]) -> set[Hashable]:
        seen = set(roots)
        pending = list(seen)
        while pending:
            for target in self._edges.get(pending.pop(), ()):
                if target not in seen:
                    seen.add(target)
                    pending.append(target)
        return seen


def linear_form(x: Value) -> Counter[Value | None]:
    """The integer `x` as a sum of multiples of other values, unless it wraps. The constant is under None."""
    terms: Counter[Value | None] = Counter()
    pending = [(x, 1)]
    for _ in range(64):  # a longer expression stays partly unexpanded
        if not pending:
            break
        x, factor = pending.pop()
        if isinstance(x, Const):
            terms[None] += factor * x.value
        elif op := x.made_by("add", "sub"):
            pending += ((op.args[0], factor), (op.args[1], factor if op.kind == "add" else -factor))
        elif op := x.made_by("neg"):
            pending.append((op.args[0], -factor))
        elif (op := x.made_by("mul")) and isinstance(op.args[1], Const):
            pending.append((op.args[0], factor * op.args[1].value))
        elif (op := x.made_by("convert")) and {x.dtype, op.args[0].dtype} == {INT32, INT64}:
            pending.append((op.args[0], factor))
        else:
            terms[x] += factor
    for x, factor in pending:
        terms[x] += factor
    return terms
