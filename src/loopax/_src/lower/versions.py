"""Gives an innermost loop a second version without the checks that one test before it can settle.

In `for k in range(start, stop): x[k]`, every k is in range if the first and the last are. The original
loop still runs when they are not, so the item fails where it would have.
"""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base.dtypes import INT64

_MOST_OPS = 100  # in a longer body, the checks do not matter


def version_loops(program: ir.Program) -> ir.Program:
    on_lanes = {
        x for op in program.body.find(ir.Map) if op.spreading and op.spreading.lanes > 1 for x in op.inner()
    }
    sweeps = {op: found for op in program.body.find(ir.Loop) if op not in on_lanes and (found := _sweeps(op))}
    return _Version(sweeps).run(program) if sweeps else program


def _sweeps(loop: ir.Loop) -> dict[ir.Apply, ir.Value]:
    """The wraps and bounds tests of an index that is the counter plus a fixed start, with that start."""
    body = loop.body
    ops = list(body.walk())
    if len(ops) > _MOST_OPS or body.has(ir.Repeat, ir.Push, ir.Pop, ir.Alloc):
        return {}
    inside, found = ir.homes(body), {}
    for op in body.find(ir.Apply) if loop.count != ir.FOREVER else ():
        if op.kind in ("wrap", "below") and isinstance(op.args[1], ir.Const):
            wrap = op.args[0].made_by("wrap")
            index = wrap.args[0] if wrap and wrap.args[1] == op.args[1] else op.args[0]
            total = index.made_by("add")
            count, start = total.args if total else (index, ir.Const(index.dtype, 0))
            count = cast.args[0] if (cast := count.made_by("convert")) else count
            if count is body.params[0] and start not in inside and index.dtype.itemsize >= 4:
                found[op] = start
    return found


class _Version(ir.Rewriter):
    def __init__(self, sweeps: dict[ir.Loop, dict[ir.Apply, ir.Value]]) -> None:
        super().__init__()
        self.sweeps = sweeps
        self.settled: dict[ir.Apply, ir.Value] = {}
        self.counter: ir.Value = ir.Undef(INT64)

    def _within(self, wrap: ir.Apply) -> ir.Value:
        """The index in 64 bits, so that one register can be both the counter and the offset."""
        b = self.b
        counter, start = (b.convert(self[x], INT64) for x in (self.counter, self.settled[wrap]))
        size = b.convert(wrap.args[1], INT64)
        return b.convert(
            b.op("assume", b.op("add", counter, start), 0, b.op("sub", size, 1)), wrap.args[0].dtype
        )

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Apply) and op in self.settled:
            return [self._within(op) if op.kind == "wrap" else ir.TRUE]
        if not isinstance(op, ir.Loop) or op not in self.sweeps:
            return super().rewrite(op)
        b, sweeps, self.counter = self.b, self.sweeps[op], op.counter
        count = b.convert(self[op.count], INT64)
        fits: ir.Value = ir.TRUE
        for test, start in sweeps.items():
            first, size = b.convert(self[start], INT64), b.convert(test.args[1], INT64)
            room = b.op("sub", b.op("add", size, 1), first)
            fits = b.op("and", fits, b.op("and", b.op("below", first, size), b.op("below", count, room)))

        def version(settled: dict[ir.Apply, ir.Value]) -> Sequence[ir.Value]:
            self.settled = settled
            results, self.settled = self.loop(op), {}
            return results

        return b.if_(fits, lambda: version(sweeps), lambda: version({}))
