"""Serialises maps for a GPU thread, where partial sums stay in registers only if their loop is unrolled."""

from loopax._src import ir
from loopax._src.ir import expand, reductions
from loopax._src.lower.transform.serial import Serial

_MOST_OPS = 384  # of a round of terms, and so about twice that with the last, partial round


class Unrolled(Serial):
    def map(self, op: ir.Map) -> list[ir.Value]:
        b, count, width = self.b, self[op.count], op.width or 1
        if width == 1 or op.body.has(ir.Repeat) or width * sum(1 for _ in op.inner()) > _MOST_OPS:
            return super().map(op)
        # A reduction with no order keeps one state, and a sum has one for each place in the round.
        empty = reductions.empty_state(op)
        kinds = reductions.state_of(op.kinds, op.kinds, "pick")
        ordered = [reductions.rounds(kind, x.dtype) for kind, x in zip(kinds, empty, strict=True)]
        starts = [sum(width if own else 1 for own in ordered[:k]) for k in range(len(empty))]

        def add(values: list[ir.Value], first: ir.Value, place: int, guarded: bool) -> None:
            slots = [start + place * own for start, own in zip(starts, ordered, strict=True)]
            i, state = b.op("add", first, place), [values[slot] for slot in slots]
            found = b.if_(
                b.op("lt", i, count) if guarded else ir.TRUE,
                lambda: expand.next_state(b, op, state, i, self.block(op.body, i)),
                lambda: state,
            )
            for slot, x in zip(slots, found, strict=True):
                values[slot] = x

        def step(k: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            for place in range(width):
                add(values, b.op("mul", k, width), place, guarded=False)
            return [ir.TRUE, *values]

        rounds = b.op("floordiv", b.op("max", count, 0), width)
        inits = [x for x, own in zip(empty, ordered, strict=True) for _ in range(width if own else 1)]
        values = b.loop(rounds, ir.TRUE, inits, step, bound=op.most and op.most // width, origin=op.origin)
        for place in range(min(width - 1, op.most or width)):
            add(values, b.op("mul", rounds, width), place, guarded=True)
        state = [
            expand.tree(b, kind, values[start : start + width]) if own else values[start]
            for kind, start, own in zip(kinds, starts, ordered, strict=True)
        ]
        return expand.results_with_inits(b, op, count, self.values(op.inits), state)
