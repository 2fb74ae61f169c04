"""Questions about which values flow where."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable
from typing import TypeGuard

from loopax._src.ir.core import Apply, Block, Const, Op, Undef, Value
from loopax._src.ir.ops import If, Load, Loop, Map


def use_counts(block: Block) -> Counter[Value]:
    used = list(block.yields)
    for op in block.walk():
        used += op.operands
        for region in op.regions:
            used += region.yields
    return Counter(used)


def free_values(block: Block) -> list[Value]:
    """The values and buffers that `block` takes from outside, apart from constants."""
    inside = homes(block)
    return [x for x in use_counts(block) if x not in inside and not isinstance(x, Const | Undef)]


def is_pure(op: Op) -> TypeGuard[Apply | Load]:
    """Whether `op` gives the same result wherever its operands are the same."""
    return isinstance(op, Apply) or (isinstance(op, Load) and op.buffer.buffer.kind == "in")


def is_checkpoint(op: Op) -> bool:
    """A map that runs once stands for `jax.checkpoint`: it marks a call for reverse mode to run again."""
    return isinstance(op, Map) and op.static_count == 1


def is_rare(count: Value) -> bool:
    """Whether a count is almost always 0."""
    return bool((op := count.made_by("select")) and op.args[0].made_by("rarely"))


def homes(block: Block) -> dict[Value | Op, Block]:
    """The block that holds each op and defines each value."""
    found: dict[Value | Op, Block] = {}
    for home in (block, *[region for op in block.walk() for region in op.regions]):
        for x in home.params:
            found[x] = home
        for op in home.ops:
            found[op] = home
            for x in op.results:
                found[x] = home
    return found


class Graph:
    """A directed graph. Analyses phrase themselves as reachability in one, which takes linear time."""

    def __init__(self) -> None:
        self._edges: defaultdict[Hashable, list[Hashable]] = defaultdict(list)

    def link(self, sources: Iterable[Hashable], targets: Iterable[Hashable]) -> None:
        targets = list(targets)
        for source in sources:
            self._edges[source].extend(targets)

    def link_one(self, source: Hashable, *targets: Hashable) -> None:
        self._edges[source] += targets

    def link_merges(self, op: Op) -> None:
        """Adds the ways that values take through a branch, a loop or a map."""
        if isinstance(op, If):
            for result, x, y in op.merges:
                self.link([x, y], [result])
        elif isinstance(op, Loop):
            for carry in op.carries:
                self.link([carry.init, carry.next], [carry.param, carry.result])
        elif isinstance(op, Map):
            for reduction in op.reductions:
                self.link([reduction.init, reduction.term], [reduction.result])

    def reach(self, roots: Iterable[Hashable], ends: Container[Hashable] = ()) -> set[Hashable]:
        """What `roots` lead to, on paths that go no further than one of `ends`."""
        seen = set(roots)
        pending = list(seen)
        while pending:
            for target in self._edges.get(pending.pop(), ()):
                if target not in seen:
                    seen.add(target)
                    if target not in ends:
                        pending.append(target)
        return seen
