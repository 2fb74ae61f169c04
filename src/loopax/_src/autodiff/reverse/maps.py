"""The reverse of a map is a map. Each iteration runs its own body again, and then sweeps back through it.

What iterations read in common they now update in common, and what they updated they read, so Note [Maps]
still holds. The cotangents of values from outside become sums.
"""

from loopax._src import ir
from loopax._src.autodiff.reverse import stencils
from loopax._src.autodiff.reverse.sweep import Cotangents, Sweep, take


def reverse_map(sweep: Sweep, op: ir.Map, cts: Cotangents) -> None:
    b, count = sweep.b, sweep.primals[op.count]
    seeds: list[tuple[ir.Value, ir.Value, ir.Value | None]] = []  # a term, its cotangent, and whose it is
    search = op.count
    for kind, init, term, result in op.reductions:
        if kind in ir.reductions.SEARCHES:
            search = sweep.primals.saves.recalled.get(result, result)
        elif result in cts:
            ct, is_pick = cts.pop(result), kind == "pick"
            seeds.append((term, ct, b.convert(sweep.primals[search], count.dtype) if is_pick else None))
            sweep.give(cts, init, b.op("select", b.op("lt", 0, count), 0, ct) if is_pick else ct)
    winners = {winner for _, _, winner in seeds}
    has_writes = any(map(sweep.parts.is_swept, sweep.nesting.written_outside(op)))
    sole = winners.pop() if len(winners) == 1 and not has_writes else None  # only its iteration is reversed

    if not sole and _only_checks(sweep, op):
        sweep.primals.checked_later.add(op.body)
    with b.inside() as backward:
        sweep.primals.enter(op.body, backward)
        inner: Cotangents = {}
        for term, ct, winner in seeds:
            is_taken = ir.TRUE if sole or winner is None else b.op("eq", op.counter, winner)
            sweep.give(inner, term, b.op("select", is_taken, ct, 0))
        sweep.reverse(op.body, inner)
    body = ir.Block(op.body.params, (*sweep.primals.forward(op.body), *backward.ops), tuple(inner.values()))
    outer = {x: sweep.primals[x] for x in ir.free_values(body)}

    most = 1 if sole else op.most
    reductions = [("add", take(cts, x)) for x in inner]
    with b.inside() as scope:
        totals = b.map(
            b.op("min", count, 1) if sole else count,
            lambda i: ir.Rewriter(b, outer).block(body, sole or i),
            reductions,
            bound=most,
            width=_width(most, len(reductions)),
            origin=None if sole else op.origin,
        )
    is_outermost = all(x.most == 1 for x in sweep.nesting.repeats(op) if isinstance(x, ir.Map))
    top = sweep.primals.scope_of(sweep.nesting.body)
    for x, ct in zip(
        inner, stencils.emit(b, scope.finish(totals), top if is_outermost else None), strict=True
    ):
        sweep.give(cts, x, ct)


def _only_checks(sweep: Sweep, op: ir.Map) -> bool:
    """Whether `op` would run forwards only to make the last checks, which its reversal can make as well."""
    nesting = sweep.nesting
    if nesting.home(op) is not nesting.body or not op.body.has(ir.Check) or sweep.parts.gives_primals(op):
        return False
    if any(x.buffer.kind == "out" and x not in sweep.linear for x in sweep.parts.program.params):
        return False  # the forward sweep may become a launch of its own: see Note [Residuals]
    *_, last = nesting.body.find(ir.Check)
    read = (x for inner in op.inner() for x in inner.reads if x not in sweep.linear and nesting.sees(op, x))
    return op.body in nesting.blocks(last) and all(nesting.is_settled(x, op) for x in read)


def _width(most: int | None, sums: int) -> int | None:
    """Many sums keep the adders busy by themselves, and their partial sums should fit in registers."""
    return min(ir.reductions.width_for(most), 32 if sums <= 4 else 16) if sums else None
