"""Statements with a slice that may be cut short.

Note [Short slices]. `x[i:i + 4]` has a static shape, unless it passes the end. Where `i` comes from counters
and the ranges do not rule that out, the statement is compiled twice: for a whole slice, and for one of
run-time length. If it assigns names, so is the rest of its block. A slice whose start is read from an array
fails where it is short, and so do all those of a kernel that cannot be compiled with such a length.
"""

import ast
import functools
from collections.abc import Iterator, Sequence

from loopax._src import ir
from loopax._src.frontend import expressions, flow, indexing, statements
from loopax._src.frontend.flow import Env, State
from loopax._src.frontend.frame import Frame
from loopax._src.frontend.values import Array

_CONDITIONAL = (
    ast.Lambda | ast.IfExp | ast.BoolOp | ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
)


def _sure(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement that run once, whenever it does."""
    if isinstance(node, ast.If | ast.For):
        yield from _sure(node.test if isinstance(node, ast.If) else node.iter)
    elif not isinstance(node, _CONDITIONAL | ast.While | ast.FunctionDef):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _sure(child)


def slices_in(f: Frame, node: ast.stmt) -> list[ast.Subscript]:
    """Those that can be tested before the statement starts."""
    if not f.cx.hints.short_slices or f.cx.cuts_slices:
        return []
    parts = list(_sure(node))
    found = [x for x in parts if isinstance(x, ast.Subscript) and (f.caller, x) in f.cx.hints.short_slices]
    return [] if any(isinstance(x, ast.NamedExpr) for x in parts) else list(filter(_is_plain, found))


def _is_plain(node: ast.Subscript) -> bool:
    """Whether its operands are names and arithmetic, which nothing earlier in the statement changes."""
    parts = (*ast.walk(node.value), *ast.walk(node.slice))
    is_nested = any(isinstance(x, ast.Slice) for x in ast.walk(node.value))
    return not is_nested and not any(isinstance(x, ast.Call | _CONDITIONAL) for x in parts)


def run(f: Frame, nodes: Sequence[ast.stmt], env: Env) -> State:
    """The first of `nodes` has such slices."""
    cx, first, found = f.cx, nodes[0], slices_in(f, nodes[0])
    f.enter(env)
    tests: list[ir.Value] = []
    for node in found:
        with f.at(node):
            if isinstance(container := expressions.evaluate(f, node.value), Array):
                indexing.view(cx, container, expressions.evaluate(f, node.slice), tests)

    def version(is_whole: bool, env: Env) -> State:
        outer = cx.cuts_slices, cx.whole_slices
        cx.cuts_slices, cx.whole_slices = not is_whole, set(tests) if is_whole else set()
        try:
            return flow.sequence(
                cx, statements.execute(f, first, env), [functools.partial(statements.block, f, nodes[1:])]
            )
        finally:
            cx.cuts_slices, cx.whole_slices = outer

    fits = functools.reduce(functools.partial(cx.b.op, "and"), [ir.TRUE, *tests])
    return flow.branch(cx, fits, env, functools.partial(version, True), functools.partial(version, False))
