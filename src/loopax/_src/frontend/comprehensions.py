"""Comprehensions and generator expressions."""

import ast
import functools
from collections.abc import Iterator
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import expressions, flow, iteration, lists, statements
from loopax._src.frontend.flow import NEXT
from loopax._src.frontend.frame import Frame
from loopax._src.frontend.source import assigned_names
from loopax._src.frontend.values import Stack

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp


def evaluate(f: Frame, node: Comprehension) -> Any:
    """One of static length is unrolled. A generator with one clause stays a loop, for `sum` to run."""
    targets = assigned_names(*(clause.target for clause in node.generators))
    inner = Frame(f.cx, f.source, f.definition, f.name, f, targets, f.caller, f.call, is_jax=f.is_jax)
    first = node.generators[0]
    iterable = expressions.iterable(f, first.iter)
    if isinstance(node, ast.DictComp):
        made: dict[Any, Any] = {}
        for _ in _turns(inner, node, node.generators, iterable):
            made |= expressions.entries(inner, [expressions.evaluate(inner, node.key)], [node.value])
        return made

    def element(item: Any) -> Any:
        statements.assign(inner, first.target, item)
        return expressions.evaluate(inner, node.elt)

    if isinstance(node, ast.GeneratorExp) and len(node.generators) == 1 and not first.ifs:
        items = iteration.iterate(f.cx, iterable)
        return iteration.Iteration(items.count, lambda k: element(items.item(k)), items.unrolled, once=True)
    if (node, f.caller) in f.cx.hints.lists:
        stack = lists.new(f.cx, f.cx.b.location, [])
        _collect(inner, stack, node.elt, node.generators, iterable)
        return stack
    return [expressions.evaluate(inner, node.elt) for _ in _turns(inner, node, node.generators, iterable)]


def _turns(f: Frame, node: Comprehension, clauses: list[ast.comprehension], iterable: Any) -> Iterator[None]:
    """Sets the variables for each element in turn."""
    if not isinstance(iteration.iterate(f.cx, iterable).count, int):
        _depends_on_data(f, node)
    for item in iteration.unroll(f.cx, iterable):
        statements.assign(f, clauses[0].target, item)
        tests = (expressions.condition(f, test) for test in clauses[0].ifs)
        verdict = next((test for test in tests if test != ir.TRUE), ir.TRUE)
        if not isinstance(verdict, ir.Const):
            _depends_on_data(f, node)
        elif verdict.value and clauses[1:]:
            yield from _turns(f, node, clauses[1:], expressions.iterable(f, clauses[1].iter))
        elif verdict.value:
            yield


def _depends_on_data(f: Frame, node: Comprehension) -> None:
    if isinstance(node, ast.DictComp):
        raise KernelError("The keys of a dict must be known at trace time.", "Use an array as the table.")
    lists.require_stack(f.cx, (node, f.caller))


def _collect(
    f: Frame, stack: Stack, element: ast.expr, clauses: list[ast.comprehension], iterable: Any
) -> None:
    """Runs a comprehension whose length only the running kernel knows."""
    cx, clause, items = f.cx, clauses[0], iteration.iterate(f.cx, iterable)

    def keep() -> None:
        if clauses[1:]:
            _collect(f, stack, element, clauses[1:], expressions.iterable(f, clauses[1].iter))
        else:
            lists.append(cx, stack, expressions.evaluate(f, element))

    def turn(env: flow.Env, k: iteration.Position) -> flow.State:
        statements.assign(f, clause.target, items.item(k))
        tests = [functools.partial(expressions.condition, f, test) for test in clause.ifs]
        flow.choose(cx, expressions.connect(f, tests, True) if tests else ir.TRUE, keep, lambda: None)
        return {NEXT: env}

    if items.unrolled and isinstance(items.count, int):
        for k in range(items.count):
            turn({}, k)
    else:
        flow.loop(cx, {}, (), iteration.count_of(cx, items), None, turn)
