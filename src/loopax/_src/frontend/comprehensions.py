"""Comprehensions and generator expressions."""

import ast
import functools
from collections.abc import Iterator
from typing import Any

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import calls, containers, expressions, iteration, statements
from loopax._src.frontend.frame import Closure, Frame, Generator
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.library import standard
from loopax._src.frontend.source import assigned_names

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp

_FIRST = "_first_iterable_"
_TYPES = {ast.ListComp: list, ast.DictComp: dict, ast.SetComp: set}
_MOST_UNROLLED = 4 * limits.SMALL  # items


def evaluate(f: Frame, node: Comprehension) -> Any:
    """One with a single plain clause has a count. Any other is unrolled if short, or else a generator."""
    cx, first, site = f.cx, node.generators[0], containers.site_here(f.cx, node)
    targets = assigned_names(*(clause.target for clause in node.generators))
    inner = Frame(cx, f.source, f.definition, f.name, f, targets, f.caller, f.call, is_jax=f.is_jax)
    iterable, numba = expressions.iterable(f, first.iter), cx.numba
    is_plain = not (node.generators[1:] or first.ifs or isinstance(iterable, Generator))

    def element() -> Any:
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        with cx.typed_as(numba):
            values = [statements.keepable(expressions.evaluate(inner, part)) for part in parts]
        return tuple(values) if values[1:] else values[0]

    def item(k: iteration.Position) -> Any:
        statements.assign(inner, first.target, items.item(k))
        cx.pending.append(list(inner.env.values()))
        return element()

    if is_plain and not (isinstance(node, ast.ListComp) and _assigns(node)):
        items = iteration.iterate(cx, iterable)
        made: Any = iteration.Iteration(items.count, item, items.unrolled, once=True, runs_code=True)
    elif site in cx.hints.loops or isinstance(iterable, Generator) or isinstance(node, ast.GeneratorExp):
        if _assigns(node):
            raise KernelError("This assigns a variable from within a comprehension.", "Write a `for` loop.")
        made = calls.call(cx, Closure(_definition(node), f, (), {}), [iterable], {})
    else:
        made = tuple(element() for _ in _turns(inner, site, node.generators, iterable, 1))
    if isinstance(node, ast.ListComp):
        return standard.new_list(cx, made, tag=node)
    return calls.call(cx, _TYPES[type(node)], [made], {}) if type(node) in _TYPES else made


def _turns(
    f: Frame, site: Any, clauses: list[ast.comprehension], iterable: Any, outer: int
) -> Iterator[None]:
    """Sets the variables for each element in turn, unless that turns out to take a loop."""
    cx = f.cx
    items = None if isinstance(iterable, Generator) else iteration.iterate(cx, iterable)
    if items is None or not isinstance(items.count, int):
        raise _as_a_loop(f, site)
    if not items.unrolled and items.count * outer > _MOST_UNROLLED and not cx.hints.unrolls_them:
        cx.hints.has_static_loops = True
        raise _as_a_loop(f, site)
    for item in iteration.unroll(cx, items):
        statements.assign(f, clauses[0].target, item)
        tests = (expressions.condition(f, test) for test in clauses[0].ifs)
        verdict = next((test for test in tests if test != ir.TRUE), ir.TRUE)
        if not isinstance(verdict, ir.Const):
            raise _as_a_loop(f, site)
        if verdict.value and clauses[1:]:
            yield from _turns(
                f, site, clauses[1:], expressions.iterable(f, clauses[1].iter), outer * items.count
            )
        elif verdict.value:
            yield


def _as_a_loop(f: Frame, site: Any) -> Retrace:
    f.cx.hints.loops.add(site)
    return Retrace()


def _assigns(node: Comprehension) -> bool:
    return any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))


@functools.lru_cache(maxsize=256)
def _definition(node: Comprehension) -> ast.FunctionDef:
    """The generator function that Python makes of it."""
    item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
    body: ast.stmt = ast.Expr(ast.Yield(item))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        iterable = ast.Name(_FIRST, ast.Load()) if clause is node.generators[0] else clause.iter
        body = ast.For(clause.target, iterable, [body], [])
    parameters = ast.arguments([], [ast.arg(_FIRST)], None, [], [], None, [])
    fields: dict[str, Any] = {"name": "<generator>", "args": parameters, "body": [body], "decorator_list": []}
    definition = ast.FunctionDef(**fields)
    return ast.fix_missing_locations(ast.copy_location(definition, node))
