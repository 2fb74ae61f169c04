"""The reverse of branches and loops."""

from collections.abc import Collection

from loopax._src import ir
from loopax._src.autodiff.reverse.sweep import Cotangents, Sweep, take
from loopax._src.autodiff.rules import add
from loopax._src.base.dtypes import sum_type


def reverse_if(sweep: Sweep, op: ir.If, cts: Cotangents) -> None:
    b, seeds = sweep.b, [cts.pop(result, None) for result in op.results]
    skipped, arms = b.op("not", sweep.primals[op.condition]), []
    for region in reversed(op.regions):
        with b.inside() as scope:
            sweep.primals.enter(region, scope)
            inner: Cotangents = {}
            for x, seed in zip(region.yields, seeds, strict=True):
                if seed is not None:
                    sweep.give(inner, x, seed)
            arms.append((scope, sweep.reverse(region, inner)))
    outer = list(dict.fromkeys(x for _, inner in arms for x in inner))
    (first, xs), (second, ys) = ((scope, [take(inner, x) for x in outer]) for scope, inner in arms)
    for x, ct in zip(outer, b.join(skipped, first, xs, second, ys), strict=True):
        sweep.give(cts, x, ct)


def reverse_loop(sweep: Sweep, op: ir.Loop, cts: Cotangents) -> None:
    b, count = sweep.b, sweep.primals.trip_count(op)
    carries = [carry for carry in op.carries if carry.result in sweep.linear]
    inits = [take(cts, carry.result) for carry in carries]
    with b.inside() as scope:
        sweep.primals.enter(op.body, scope, scope.param(count.dtype))
        inner: Cotangents = {}
        for carry in carries:
            sweep.give(inner, carry.next, scope.param(sum_type(carry.param.dtype)))
        sweep.reverse(op.body, inner)
        yields = [_shortened(b, take(inner, carry.param), scope.params) for carry in carries]
        # The cotangents of values from outside add up over the iterations.
        yields += (add(b, scope.param(ct.dtype), ct) for ct in inner.values())
    scope.ops[:0] = sweep.primals.pops(op)
    inits += (take(cts, x) for x in inner)
    body = scope.finish([ir.TRUE, *yields])
    if not inits and _is_parallel(sweep, op, body):
        b.emit(ir.Map(count, (), scope.finish(), (), (), bound=op.most, location=op.location))
        return
    fields = {**ir.fields_of(op), "bound": op.most, "reverse": True, "label": sweep.primals.label(op)}
    results = b.close_loop(count, ir.TRUE, inits, body, **fields)
    for x, ct in zip([*(carry.init for carry in carries), *inner], results, strict=True):
        sweep.give(cts, x, ct)


def _is_parallel(sweep: Sweep, op: ir.Loop, body: ir.Block) -> bool:
    """Whether the reversed iterations need no tape, and only add to arrays that they do not read."""
    own = {alloc.buffer for alloc in body.find(ir.Alloc)}
    read = {x for inner in body.walk() for x in inner.reads} - own
    writers = [inner for inner in body.walk() if not own.issuperset(inner.writes)]
    return (
        not body.has(ir.Pop)
        and all(sweep.nesting.sees(op, x) for x in read)
        and all(isinstance(x, ir.Store) and x.combine == "add" and x.buffer not in read for x in writers)
    )


def _shortened(b: ir.Builder, x: ir.Value, carried: Collection[ir.Value]) -> ir.Value:
    """(carry + y) * factor as one multiply-add on the carry, which is all that the next iteration awaits."""
    product = x.made_by("mul")
    total = product and product.args[0].made_by("add")
    if product and total and total.args[0] in carried and total.args[1] not in carried:
        return add(b, *(b.op("mul", term, product.args[1]) for term in reversed(total.args)))
    return x
