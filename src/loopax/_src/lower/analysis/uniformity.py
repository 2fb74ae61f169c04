"""Which values differ between the lanes of a group.

Only the active lanes count. Inside a loop that lanes leave at different times, the counter is still
uniform, as all of them started together. It is the loop's results that vary.
"""

from collections.abc import Collection, Iterable

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir import Spread

_NEARLY = ("wrap", "mod", "rem", "min", "max", "select")


def spreads(
    blocks: Iterable[ir.Block], mapped: Collection[ir.Value], index: ir.Value | None
) -> dict[ir.Value, Spread]:
    """`mapped` are the parameters that differ by lane, and `index` is the grid index that does."""
    ops = [op for block in blocks for op in block.walk()]
    graph, roots = ir.Graph(), [*mapped, index]
    for op in ops:
        graph.link_merges(op)
        match op:
            case ir.Alloc():
                roots.append(op.buffer)
            case ir.If():
                chosen = (
                    r for r, x, y in op.merges if not isinstance(x, ir.Undef) and not isinstance(y, ir.Undef)
                )
                graph.link([op.condition], chosen)
            case ir.Loop():
                late_starters = op.body.params[1:] if op.reverse else ()
                graph.link([op.count, op.go, op.again], [*op.results, *late_starters])
            case ir.Push() if not op.is_rerun:
                for position, value in enumerate(op.values):
                    graph.link([value], [(op.label, position)])
            case ir.Pop():
                for position, value in enumerate(op.values):
                    graph.link([(op.label, position)], [value])
            case _:
                graph.link(op.operands, op.results)
    found = {value: Spread.VARYING for value in graph.reach(roots) if isinstance(value, ir.Value)}
    if index is not None:
        found[index] = Spread.CONSECUTIVE
        for op in ops:
            if isinstance(op, ir.Apply) and op.result in found:
                found[op.result] = _of_index(op, [found.get(arg, Spread.UNIFORM) for arg in op.args])
    return found


def _of_index(op: ir.Apply, args: list[Spread]) -> Spread:
    dtype = op.result.dtype
    if op.kind == "select":
        args = args[1:]
    moving = [spread for spread in args if spread != Spread.UNIFORM]
    if not dtypes.is_int(dtype) or dtype.itemsize < 4 or not moving or Spread.VARYING in moving:
        return Spread.VARYING
    if op.kind == "convert":  # widening could part two lanes on either side of a wrap
        return (
            moving[0]
            if dtype.itemsize <= op.args[0].dtype.itemsize or op.args[0].op is None
            else Spread.MOSTLY_CONSECUTIVE
        )
    if len(moving) == 1 and (op.kind == "add" or (op.kind == "sub" and args[1] == Spread.UNIFORM)):
        return moving[0]
    return Spread.MOSTLY_CONSECUTIVE if op.kind in _NEARLY else Spread.VARYING
