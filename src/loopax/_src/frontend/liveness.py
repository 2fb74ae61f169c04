"""Which names a function may still read, from its syntax alone."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from loopax._src.frontend.source import Definition, assigned_names, nonlocal_names

Names = frozenset[str]

_FACTS = ("shape", "ndim", "size", "dtype")  # reading these does not read an array's elements


def read_later(definition: Definition, active: Sequence[ast.AST]) -> Names:
    """The names whose present values may be read once the last of the nested nodes `active` is done."""
    after = _live_after(definition, _reads)
    step = next((node for node in reversed(active) if node in after), None)
    if step is None:  # as in the default of a parameter
        return frozenset(_reads(definition))
    return after[step] - _bound(step) | frozenset(_reads(step, skipping=active[-1]))


def needed_later(definition: Definition, active: Sequence[ast.AST]) -> Names:
    """`read_later`, where an update counts as a read, and an assignment has taken its value."""
    after = _live_after(definition, _mentions)
    step = next((node for node in reversed(active) if node in after or _iterable(node) in after), None)
    if step is None:
        return frozenset(_mentions(definition))
    if step not in after:  # between the turns of a `for`
        return after[_iterable(step)]
    is_stored = isinstance(step, ast.Assign) and step.targets == [active[-1]]
    return after[step] | frozenset(() if is_stored else _reads(step, skipping=active[-1]))


def _iterable(node: ast.AST) -> Any:
    return (
        node.iter
        if isinstance(node, ast.For)
        else node.test
        if isinstance(node, ast.While | ast.If)
        else None
    )


@functools.lru_cache(maxsize=4096)
def names_in(statement: ast.AST) -> Names:
    return frozenset(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))


def handed_on(definition: Definition, loop: ast.For | ast.While) -> tuple[str, ...]:
    """The names that a loop assigns, and whose values from one turn the next may read."""
    head = loop.iter if isinstance(loop, ast.For) else loop.test
    live = _live_after(definition, _mentions).get(head, frozenset()) | names_in(head)
    return tuple(name for name in assigned_names(*loop.body) if name in live)


def last_uses(definition: Definition, statement: ast.stmt) -> Names:
    """The names in a simple statement of whose values nothing at all is asked afterwards."""
    needed = _live_after(definition, _mentions).get(statement)
    return frozenset() if needed is None else names_in(statement) - needed


@functools.lru_cache(maxsize=4096)
def read_by(statement: ast.stmt) -> Names:
    """The names of which it needs more than the shape or the dtype."""
    updated = (node.target for node in ast.walk(statement) if isinstance(node, ast.AugAssign))
    return frozenset((*_reads(statement), *(x.id for x in updated if isinstance(x, ast.Name))))


def _bound(step: ast.AST) -> Names:
    binds = not isinstance(step, ast.AugAssign) and not (
        isinstance(step, ast.AnnAssign) and step.value is None
    )
    maybe = (node.target.id for node in ast.walk(step) if isinstance(node, ast.NamedExpr))
    return frozenset(assigned_names(step) if binds else ()).difference(maybe)


def _mentions(root: ast.AST) -> Iterator[str]:
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def _reads(root: ast.AST, skipping: ast.AST | None = None) -> Iterator[str]:
    """The target of `x += y` is not among them: it matters only if `x` is read afterwards."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node is skipping or _is_fact(node):
            continue
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.Lambda | ast.FunctionDef) and node is not root:
            yield from _captured(node)
        else:
            pending.extend(ast.iter_child_nodes(node))


def _is_fact(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _FACTS and isinstance(node.value, ast.Name)
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "len"


def _captured(inner: Definition, reads: Callable[[ast.AST], Iterator[str]] = _reads) -> Names:
    parameters = {node.arg for node in ast.walk(inner.args) if isinstance(node, ast.arg)}
    own = assigned_names(*inner.body) if isinstance(inner, ast.FunctionDef) else ()
    return frozenset(reads(inner)).difference(parameters, own) | nonlocal_names(inner, False)


@functools.lru_cache(maxsize=64)
def _live_after(definition: Definition, reads: Callable[[ast.AST], Iterator[str]]) -> dict[ast.AST, Names]:
    """For each simple statement, test and iterable, the names that may be read after it."""
    if isinstance(definition, ast.Lambda):
        return {definition.body: frozenset()}
    inner = [n for n in ast.walk(definition) if isinstance(n, ast.Lambda | ast.FunctionDef)][1:]
    always = frozenset().union(
        *(_captured(node, reads) for node in inner)
    )  # an inner function may be called at any time
    given = {x for node in ast.walk(definition) if isinstance(node, ast.Call) for x in node.args}
    kept = (node for node in ast.walk(definition) if isinstance(node, ast.GeneratorExp) and node not in given)
    always = always.union(*map(reads, kept))
    after: dict[ast.AST, Names] = {}

    def step(node: ast.AST, live: Names) -> Names:
        after[node] = live | always
        return live - _bound(node) | frozenset(reads(node))

    def block(nodes: Sequence[ast.stmt], live: Names, on_break: Names, on_continue: Names) -> Names:
        for node in reversed(nodes):
            if isinstance(node, ast.If):
                then, other = (block(arm, live, on_break, on_continue) for arm in (node.body, node.orelse))
                live = step(node.test, then | other)
            elif isinstance(node, ast.While | ast.For):
                live = loop(node, live, block(node.orelse, live, on_break, on_continue))
            elif isinstance(node, ast.Break | ast.Continue):
                live = on_break if isinstance(node, ast.Break) else on_continue
            else:
                live = step(node, frozenset() if isinstance(node, ast.Return | ast.Raise) else live)
        return live

    heads: dict[ast.AST, Names] = {}

    def loop(node: ast.While | ast.For, on_break: Names, on_end: Names) -> Names:
        head = heads.get(node, on_end)
        body = block(node.body, head, on_break, head)
        if isinstance(node, ast.While):
            heads[node] = step(node.test, body | on_end)
            return heads[node]
        heads[node] = step(node.target, body) | on_end
        return step(node.iter, heads[node])

    previous = None
    while heads != previous:
        previous = dict(heads)
        block(definition.body, frozenset(), frozenset(), frozenset())
    return after
