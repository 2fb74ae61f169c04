"""The length of a list in memory, where the ops that have been emitted settle it.

So a list that each turn of a counted loop appends to gives an array of static shape.
"""

from collections.abc import Iterable

from loopax._src import ir
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Storage


def exact(cx: Context, count: Storage) -> int | None:
    """What the one element of `count` holds here. The rest of a loop that is still open might change it."""
    if count not in cx.births or count.buffer is None:
        return None
    path, birthplace, start, trips = cx.births[count]
    scopes: list[ir.Scope] = [cx.b.scope]
    while scopes[-1] is not birthplace and scopes[-1].parent:
        scopes.append(scopes[-1].parent)
    if (path, birthplace, trips) != (cx.guesses.path, scopes[-1], cx.trips):
        return None
    ops = [*birthplace.ops[start:], *(op for scope in reversed(scopes[:-1]) for op in scope.ops)]
    return _after(ops, count.buffer, 0)


def _touches(op: ir.Op, buffer: ir.Value) -> bool:
    """Whether it may change `buffer`, or give it another name."""
    return any(
        (buffer in x.operands and not isinstance(x, ir.Load)) or any(buffer in z.yields for z in x.regions)
        for x in (op, *op.inner())
    )


def _after(ops: Iterable[ir.Op], buffer: ir.Value, n: int | None) -> int | None:
    for op in (op for op in ops if _touches(op, buffer)):
        is_renamed = any(buffer in region.yields for region in op.regions) or buffer in op.operands
        if n is None:
            break
        if isinstance(op, ir.Store):
            n = _stored(op.value, buffer, n)
        elif isinstance(op, ir.If) and not is_renamed:
            one, two = (_after(arm.ops, buffer, n) for arm in op.regions)
            n = one if one == two else None
        elif isinstance(op, ir.Loop) and not is_renamed and op.is_counted and op.static_count is not None:
            one = _after(op.body.ops, buffer, n)
            two = _after(op.body.ops, buffer, one)
            is_steady = one is not None and two is not None and two - one in (0, one - n)
            n = one + (two - one) * (op.static_count - 1) if is_steady else None  # type: ignore[operator]
        else:
            n = None
    return n


def _stored(x: ir.Value, buffer: ir.Value, n: int) -> int | None:
    """A change of the length adds a constant to what it has just loaded."""
    terms = ir.linear_form(x)
    step = terms.pop(None, 0)
    loads = [(value, k) for value, k in terms.items() if k]
    if not loads:
        return step
    ((value, k), *others) = loads
    is_own = value is not None and isinstance(value.op, ir.Load) and value.op.buffer is buffer
    return n + step if is_own and k == 1 and not others else None
