"""How often loops and maps are taken to run.

A count that is guessed too low leaves a long loop on one thread, and one that is guessed too high only wastes
threads. So a count is taken at its bound, or else at what the arrays that it indexes allow.
"""

import math
from collections import Counter
from collections.abc import Iterator

from loopax._src import ir
from loopax._src.ir.affine import Terms

_BY_DATA, _BY_ARGUMENT = 24, 200  # trips of a loop that nothing bounds
_LONE_BY_DATA, _LONE_BY_ARGUMENT = 100, 10_000  # and of one that may be most of the launch's work
_SEGMENTS = 2  # that a checkpointed gradient runs again, to reverse one
_FEW = 64  # runs of a loop, up to which it counts as lone
_SAVES, _SLOTS = 64, 128  # the copies that a loop keeps of its state, and the places that it searches for one
_MOST_ANCESTORS = 48


def strides(index: ir.Value) -> Terms:
    """The factor of each value in an index, where no subscript is negative."""
    found: Terms = Counter()
    for x, factor in ir.linear_form(index).items():
        op = x and x.made_by("wrap", "assume")
        found.update({y: factor * n for y, n in strides(op.args[0]).items()} if op else {x: factor})
    return found


def _ancestors(x: ir.Value) -> list[ir.Value]:
    """`x` and the nearest values that it is computed from."""
    found = [x]
    for y in found:
        if isinstance(y.op, ir.Apply) and len(found) < _MOST_ANCESTORS:
            found += (arg for arg in y.op.args if arg not in found)
    return found


def _is_divided(x: ir.Value) -> bool:
    return any(y.made_by("floordiv", "shr") for y in _ancestors(x))


def _is_ragged(count: ir.Value) -> bool:
    """Whether it lies between two elements of arrays, as in `range(starts[i], starts[i + 1])`."""
    loads = (x.op for x in _ancestors(count) if isinstance(x.op, ir.Load))
    return sum(not isinstance(op.index, ir.Const) for op in loads) > 1


def is_rare(op: ir.Op) -> bool:
    """Whether it is a branch or a loop that hardly ever runs."""
    tested = op.operands[:1] if isinstance(op, ir.If | ir.Repeat) else ()
    return any(y.made_by("rarely") for x in tested for y in _ancestors(x))


def frequency(op: ir.Op, region: ir.Block, runs: float) -> float:
    """In each of the `runs` of `op`. A branch that only copies arrays saves a checkpoint or a best so far."""
    if not isinstance(op, ir.If) or runs <= _SAVES or region.has(ir.Product):
        return 1

    def is_light(x: ir.Repeat) -> bool:
        stored = [store.value for store in x.body.find(ir.Store)]
        copies = bool(stored) and all(isinstance(y, ir.Const) or isinstance(y.op, ir.Load) for y in stored)
        is_short = (x.most or math.inf) <= _SLOTS
        return not x.body.has(ir.Repeat) and (is_short or (copies and x.is_counted and not x.inits))

    loops = list(region.find(ir.Repeat))
    is_large = any((x.most or math.inf) > _SLOTS for x in loops)
    return _SAVES / runs if is_large and all(map(is_light, loops)) else 1


def is_fallback(op: ir.If, arm: ir.Block) -> bool:
    """Whether it runs as a loop, where a run-time test has failed, what the other arm runs as a map."""

    def origins(block: ir.Block, kind: type[ir.Repeat]) -> set[ir.Origin]:
        return {x for each in block.find(kind) if each.origin for x in (each.origin, *each.origin.joined)}

    mapped = origins(op.other if arm is op.then else op.then, ir.Map) - origins(arm, ir.Map)
    return not mapped.isdisjoint(origins(arm, ir.Loop))


def _is_over_segments(op: ir.Repeat) -> bool:
    """Whether checkpointing has made it. The reverse of a user's loop has an origin."""
    return isinstance(op, ir.Loop) and op.reverse and op.origin is None and op.body.has(ir.Loop)


def _clocks(op: ir.Repeat) -> list[ir.Value]:
    """The carries that rise steadily until they end the loop, as in `while t < end: t += dt`."""
    if not isinstance(op, ir.Loop):
        return []
    tested, inside = _ancestors(op.again), ir.homes(op.body)

    def is_steady(carry: ir.Carry) -> bool:
        terms = ir.linear_form(carry.next, inside)
        return terms.pop(carry.param, 0) == 1 and inside.keys().isdisjoint(terms)

    return [carry.param for carry in op.carries if carry.next in tested and is_steady(carry)]


def _swept(op: ir.Repeat, clocks: list[ir.Value]) -> int:
    """The longest axis of an array that the loop walks along."""
    lengths = [0]
    for access in (x for x in op.inner() if isinstance(x, ir.Load | ir.Store)):
        terms = strides(access.index)
        if step := max(abs(terms[x]) for x in (op.counter, *clocks)):
            larger = (abs(n) for x, n in terms.items() if x is not None and abs(n) > step)
            lengths.append(min(larger, default=access.buffer.buffer.size) // step)
    return max(lengths)


def _roamed(block: ir.Block) -> Iterator[int]:
    """The sizes of the arrays in which serial code may visit every element. A bisection does not."""
    for op in block.ops:
        if isinstance(op, ir.Load | ir.Store) and not isinstance(op.index, ir.Const):
            yield 0 if _is_divided(op.index) else op.buffer.buffer.size
        for region in () if isinstance(op, ir.Map) else op.regions:
            yield from _roamed(region)


def trips(op: ir.Repeat, runs: float, batch: float) -> float:
    """Of a loop that starts so many times for each item of a `batch`."""
    if op.static_count is not None:
        return max(op.static_count, 0)
    if op.is_open and _is_over_segments(op):
        return _SEGMENTS
    clocks = _clocks(op) if op.is_open else []
    most = _swept(op, clocks) if op.is_open else op.most or 0
    if _is_ragged(op.count):  # its runs share an array between them
        return min(most or math.inf, max(most / runs, 1 if _is_divided(op.count) else _BY_DATA))
    if most or not op.is_open:
        return most
    is_counted = op.count != ir.FOREVER or bool(clocks)
    if runs * batch > _FEW:
        return _BY_ARGUMENT if is_counted else _BY_DATA
    return max([_LONE_BY_ARGUMENT if is_counted else _LONE_BY_DATA, *_roamed(op.body)])


def lengths(op: ir.Product) -> tuple[float, float, float]:
    """Its rows, columns and depth. A matrix whose shape is not fixed is taken to be square."""

    def length(matrix: ir.Matrix, axis: int) -> float:
        n, other = matrix.shape[axis], matrix.shape[1 - axis]
        if isinstance(n, ir.Const):
            return max(n.value, 0)
        size = matrix.buffer.buffer.size
        return size / max(other.value, 1) if isinstance(other, ir.Const) else math.sqrt(size)

    return (
        min(length(op.target, 0), length(op.left, 0)),
        min(length(op.target, 1), length(op.right, 1)),
        min(length(op.left, 1), length(op.right, 0)),
    )
