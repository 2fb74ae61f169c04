"""Turns `a[i] = a[i] + x` on a linear array into an update, whose reverse only reads the adjoint."""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.autodiff.reverse.linearity import Parts

_LONGEST_SUM = 8


def as_updates(parts: Parts) -> Parts:
    body = parts.program.body
    blocks = (body, *(region for op in body.walk() for region in op.regions))
    paths = {store: path for block in blocks for store, path in _updates(parts, block).items()}
    return parts.of(_Update(paths).run(parts.program)) if paths else parts


def _updates(parts: Parts, block: ir.Block) -> dict[ir.Op, list[ir.Value]]:
    """For each such store, the sums that lead from the element's old value to its new one."""
    found: dict[ir.Op, list[ir.Value]] = {}
    current: dict[ir.Value, dict[ir.Value, ir.Value]] = {}  # for each array, loads since it changed
    for op in block.ops:
        if isinstance(op, ir.Load) and op.buffer in parts.linear:
            current.setdefault(op.buffer, {})[op.result] = op.index
        if isinstance(op, ir.Store) and not op.combine:
            olds = {x for x, index in current.get(op.buffer, {}).items() if index == op.index}
            if olds and len(path := _path(op.value, olds, _LONGEST_SUM)) > 1:
                found[op] = path
        for inner in (op, *op.inner()) if current else ():
            for buffer in inner.writes:
                current.pop(buffer, None)
    return found


def _path(x: ir.Value, olds: set[ir.Value], depth: int) -> list[ir.Value]:
    if x in olds:
        return [x]
    if depth and (op := x.made_by("add", "sub", "fma")):
        for term in {"add": op.args, "sub": op.args[:1], "fma": op.args[2:]}[op.kind]:
            if path := _path(term, olds, depth - 1):
                return [*path, x]
    return []


class _Update(ir.Rewriter):
    def __init__(self, paths: dict[ir.Op, list[ir.Value]]) -> None:
        super().__init__()
        self.paths = paths

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Store) or op not in self.paths:
            return super().rewrite(op)
        term, *sums = self.paths[op]
        change: ir.Value = ir.Const(term.dtype, -0.0)
        for total in sums:
            assert isinstance(total.op, ir.Apply)
            args = self.values(total.op.args)
            args[2 if total.op.kind == "fma" else total.op.args.index(term)] = change
            term, change = total, self.b.apply(total.op, args)
        self.b.accumulate(self[op.buffer], self[op.index], change)
        return []
