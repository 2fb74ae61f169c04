"""The reverse of what moves elements: a load adds to an array's adjoint, and a store takes from it."""

from collections.abc import Callable

from loopax._src import ir
from loopax._src.autodiff import custom
from loopax._src.autodiff.reverse.sweep import Cotangents, Sweep
from loopax._src.base import limits

_MOST_BETWEEN = 64  # ops


def reverse_load(sweep: Sweep, op: ir.Load, cts: Cotangents) -> None:
    """Where the element has just been cleared, as for `a[i] = f(a[i])`, one store does both."""
    b, adjoint, index, ct = sweep.b, sweep.adjoint(op.buffer), sweep.primals[op.index], cts.pop(op.result)
    recent = reversed(b.scope.ops[-_MOST_BETWEEN:])
    last = next((x for x in recent if x.regions or adjoint in x.operands), None)
    if isinstance(last, ir.Store) and (last.index, last.value, last.combine) == (
        index,
        ir.Const(ct.dtype, 0),
        None,
    ):
        b.scope.ops.remove(last)
        b.store(adjoint, index, b.op("add", ct, 0))  # 0.0 + -0.0 is 0.0
    else:
        b.accumulate(adjoint, index, ct)


def reverse_store(sweep: Sweep, op: ir.Store, cts: Cotangents) -> None:
    """In a map only this iteration touches an element that it stores, so it alone touches the adjoint."""
    b, adjoint, index = sweep.b, sweep.adjoint(op.buffer), sweep.primals[op.index]
    if op.buffer not in sweep.linear:  # see Note [Custom rules]
        b.store(adjoint, index, sweep.primals[op.value])
        return
    if op.value in sweep.linear:
        sweep.give(cts, op.value, b.load(adjoint, index))
    if op.combine is None and sweep.must_clear(op):
        b.store(adjoint, index, ir.Const(adjoint.dtype, 0))


def reverse_copy(sweep: Sweep, op: ir.Copy, cts: Cotangents) -> None:
    b, target = sweep.b, sweep.adjoint(op.target)
    if op.source in sweep.linear:
        _add_all(b, sweep.adjoint(op.source), target, op.start)
    if sweep.must_clear(op):
        _each(b, target, lambda i: b.store(target, i, ir.Const(target.dtype, 0)))


def reverse_custom(sweep: Sweep, op: ir.Custom, cts: Cotangents) -> None:
    assert op.rule.transpose is not None
    b, count, inputs = sweep.b, op.rule.residuals, op.inputs

    def in_own_dtype(buffer: ir.Value) -> ir.Value:
        if (adjoint := sweep.adjoint(buffer)).dtype == buffer.dtype:
            return adjoint
        b.copy(narrow := b.alloc(buffer.dtype, buffer.buffer.size), adjoint)
        return narrow

    shares = [b.alloc(buffer.dtype, buffer.buffer.size) for buffer in inputs[count:]]
    given = map(in_own_dtype, (*inputs[:count], *custom.float_outputs(op)))
    ir.splice(b, custom.drop_rules(sweep.prepare(op.rule.transpose())), [*given, *shares])
    for buffer, share in zip(inputs[count:], shares, strict=True):
        if buffer in sweep.linear:
            _add_all(b, sweep.adjoint(buffer), share)


def _add_all(b: ir.Builder, target: ir.Value, source: ir.Value, start: int = 0) -> None:
    def add(i: ir.Value) -> None:
        x = b.convert(b.load(source, i), target.dtype)
        b.accumulate(target, b.op("add", b.index(target, i), start), x)

    _each(b, source, add)


def _each(b: ir.Builder, buffer: ir.Value, body: Callable[[ir.Value], None]) -> None:
    """A small buffer is unrolled, to stay in registers."""
    if buffer.buffer.size > limits.SMALL:
        b.map(buffer.buffer.size, body)
    else:
        for i in range(buffer.buffer.size):
            body(b.index(buffer, i))
