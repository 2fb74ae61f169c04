"""Loops in which most iterations do nothing: searches, and loops whose work lies under a test of the data.

Note [Skipping]. An iteration is idle if it stores nothing, fails no check, changes no carry and does not
end the loop. Often that can be told from the counter and from memory that the loop leaves alone. Lanes then
ask it of a group of iterations at once, and set a bit for each that may not be idle. The body runs for those
alone, as it is and in order. So the first hit wins, sums keep their order, and few branches are mispredicted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import INT32, UINT64
from loopax._src.ir.expand import ceiling

LARGEST_GROUP = 64
_MOST_OPS = 120  # before the first that is sure to do something


class Skipping(NamedTuple):
    probe: ir.Block  # takes the loop's counter, and yields whether that iteration may do something
    group: int
    spreading: ir.Spreading


def probe_of(loop: ir.Loop) -> ir.Block | None:
    """None if no iteration can be seen to be idle."""
    if loop.reverse or loop.count == ir.FOREVER or (loop.is_counted and not loop.body.has(ir.If)):
        return None
    probe = _Probe(loop)
    with probe.b.inside() as scope:
        probe.env[loop.counter] = scope.param(loop.counter.type)
        (is_busy,) = probe.until_busy(loop.body.ops, probe.at_the_end, [])
    return None if isinstance(is_busy, ir.Const) else ir.needed(scope.finish([is_busy]))


def _unread(loop: ir.Loop) -> set[ir.Value]:
    """The carries that every iteration sets and none reads. Only the last one that runs matters to them."""
    uses = ir.use_counts(loop.body)
    return {carry.param for carry in loop.carries if not uses[carry.param]}


def _only_computes(op: ir.Op) -> bool:
    """Whether `op` may run where Python would not have got: it has no effect, and ends soon."""
    return all(
        isinstance(x, ir.Apply | ir.Load | ir.If) or (isinstance(x, ir.Repeat) and x.static_count is not None)
        for x in (op, *op.inner())
    )


def _unknown(loop: ir.Loop) -> set[object]:
    """The values that earlier iterations may decide."""
    graph, roots = ir.Graph(), list(loop.body.params[1:])
    for op in loop.inner():
        graph.link(op.operands, op.results)
        roots += op.writes
        if isinstance(op, ir.If):
            graph.link_merges(op)
        elif not _only_computes(op):
            roots += op.results
        elif isinstance(op, ir.Repeat):
            graph.link(ir.free_values(op.body), op.results)
    return set(graph.reach(roots))


class _Probe(ir.Rewriter):
    """Copies what is known of an iteration, up to the first thing that it does."""

    def __init__(self, loop: ir.Loop) -> None:
        super().__init__()
        self.loop_, self.unknown, self.left = loop, _unknown(loop), _MOST_OPS
        unread = _unread(loop)
        self.carries = [carry for carry in loop.carries if carry.param not in unread]
        self.flags: dict[tuple[ir.Value, ir.Value], ir.Value] = {}  # whether a branch's result is a carry
        self.sought: dict[ir.Value, ir.Value] = {}  # for the values that lead to a carry's next, that carry
        for carry in self.carries:
            pending = [carry.next]
            while pending:
                if (x := pending.pop()) in self.unknown and x not in self.sought:
                    self.sought[x] = carry.param
                    if isinstance(x.op, ir.If):
                        pending += (region.yields[x.op.outputs.index(x)] for region in x.op.regions)
                    elif op := x.made_by("select", "add"):
                        pending += op.args[op.kind == "select" :]

    def _keeps(self, x: ir.Value, param: ir.Value) -> ir.Value:
        """Whether `x` is surely what the carry `param` held."""
        b = self.b
        if x is param or isinstance(x, ir.Undef):
            return ir.TRUE
        self.left -= 1
        if self.left < 0 or x not in self.unknown:
            return ir.FALSE
        if (op := x.made_by("select")) and op.args[0] not in self.unknown:
            return b.op("select", self[op.args[0]], *(self._keeps(arg, param) for arg in op.args[1:]))
        if (op := x.made_by("add")) and dtypes.is_int(x.dtype) and op.args[1] not in self.unknown:
            return b.op("and", self._keeps(op.args[0], param), b.op("eq", self[op.args[1]], 0))
        return self.flags.get((x, param), ir.FALSE)

    def at_the_end(self) -> list[ir.Value]:
        b, again = self.b, self.loop_.again
        is_idle = ir.FALSE if again in self.unknown else self[again]
        for carry in self.carries:
            is_idle = b.op("and", is_idle, self._keeps(carry.next, carry.param))
        return [b.op("not", is_idle)]

    def until_busy(
        self, ops: Sequence[ir.Op], finish: Callable[[], list[ir.Value]], nothing: list[ir.Value]
    ) -> list[ir.Value]:
        """Whether the ops do something, and what `finish` gives if they do not. Otherwise, `nothing`."""
        for k, op in enumerate(ops):
            self.b.location = op.location
            if (is_busy := self._step(op)) != ir.FALSE:
                rest = ops[k + 1 :]
                return self.b.if_(
                    is_busy,
                    lambda: [ir.TRUE, *nothing],
                    lambda: self.until_busy(rest, finish, nothing),  # noqa: B023
                )
        return finish()

    def _step(self, op: ir.Op) -> ir.Value:
        self.left -= 1
        if self.left < 0:
            return ir.TRUE
        if isinstance(op, ir.Check) and op.ok not in self.unknown:
            return self.b.op("not", self[op.ok])
        if isinstance(op, ir.If) and op.condition not in self.unknown:
            return self._branch(op)
        if not _only_computes(op):
            return ir.TRUE
        if op.results and self.unknown.isdisjoint(op.results):
            self.bind(op.results, self.rewrite(op))
        return ir.FALSE

    def _branch(self, op: ir.If) -> ir.Value:
        known = [k for k, x in enumerate(op.results) if x not in self.unknown]
        sought = [(k, self.sought[x]) for k, x in enumerate(op.results) if x in self.sought]
        nothing = [*(ir.Undef(op.results[k].type) for k in known), *(ir.Undef(dtypes.BOOL) for _ in sought)]

        def arm(block: ir.Block) -> list[ir.Value]:
            def finish() -> list[ir.Value]:
                flags = [self._keeps(block.yields[k], param) for k, param in sought]
                return [ir.FALSE, *(self[block.yields[k]] for k in known), *flags]

            return self.until_busy(block.ops, finish, list(nothing))

        is_busy, *found = self.b.if_(self[op.condition], lambda: arm(op.then), lambda: arm(op.other))
        self.bind((op.results[k] for k in known), found)
        self.flags.update(zip(((op.results[k], x) for k, x in sought), found[len(known) :], strict=True))
        return is_busy


def skip(new: ir.Rewriter, loop: ir.Loop, how: Skipping, asker: ir.Rewriter) -> list[ir.Value]:
    """Rewrites `loop`. The `asker` rewrites the probe, for lanes."""
    b, count, size, location = new.b, new[loop.count], how.group, loop.location
    none, one = ir.Const(UINT64, 0), ir.Const(UINT64, 1)

    def ask(start: ir.Value, length: ir.Value) -> list[ir.Value]:
        def is_busy(k: ir.Value) -> list[ir.Value]:
            return asker.block(how.probe, b.op("add", b.convert(k, start.dtype), start))

        return b.map(
            length, is_busy, [("bits", none)], bound=size, origin=loop.origin, spreading=how.spreading
        )

    def group(g: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        start = b.op("mul", g, size)
        left = b.op("sub", count, start)
        length, whole = b.convert(b.op("min", left, size), INT32), ir.Const(INT32, size)
        is_even = isinstance(count, ir.Const) and count.value % size == 0
        is_whole = ir.TRUE if is_even else ir.FALSE if (loop.most or size) < size else b.op("le", size, left)
        (bits,) = b.if_(is_whole, lambda: ask(start, whole), lambda: ask(start, length))
        if _unread(loop):
            last = b.op("shl", one, b.convert(b.op("sub", length, 1), UINT64))
            bits = b.op("or", bits, b.op("select", b.op("le", left, size), last, none))

        def run(_: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
            bits, _, *carries = state
            lower = b.op("sub", bits, 1)
            place = b.op("popcount", b.op("and", b.op("not", bits), lower))
            again, *nexts = new.block(loop.body, b.op("add", start, b.convert(place, g.dtype)), *carries)
            b.location = location
            rest = b.op("and", bits, lower)
            return [b.op("and", again, b.op("ne", rest, 0)), rest, again, *nexts]

        return b.loop(size, b.op("ne", bits, 0), [bits, ir.TRUE, *carries], run, origin=loop.origin)[1:]

    bound = loop.most and -(-loop.most // size)
    return b.loop(ceiling(b, count, size), new[loop.go], new.values(loop.inits), group, bound=bound)
