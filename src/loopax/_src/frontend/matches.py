"""Rewrites `match` as `if` and `elif`, so that nothing else has to know it."""

import ast
from typing import Any


class _Unsupported(Exception):
    pass


class _Matches(ast.NodeTransformer):
    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        name = f"<subject at {node.lineno}>"
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            try:
                test = _test(case.pattern, ast.Name(name, ast.Load()), node.subject)
            except _Unsupported:
                return node  # the walker refuses it, if it gets there
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            chain = [_placed(ast.If(test, case.body, chain), case.pattern)]
        return [_placed(ast.Assign([ast.Name(name, ast.Store())], node.subject), node.subject), *chain]


def _placed(node: ast.stmt, like: ast.AST) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(node, like))


def _test(pattern: ast.pattern, value: ast.expr, written: ast.expr) -> ast.expr:
    """Whether `value` matches. A sequence can be taken apart only where the subject is `written` as one."""
    match pattern, written:
        case ast.MatchValue(), _:
            return ast.Compare(value, [ast.Eq()], [pattern.value])
        case ast.MatchSingleton(), _:
            return ast.Compare(value, [ast.Is()], [ast.Constant(pattern.value)])
        case ast.MatchOr(), _:
            return ast.BoolOp(ast.Or(), [_test(option, value, written) for option in pattern.patterns])
        case ast.MatchAs(), _:
            test = _test(pattern.pattern, value, written) if pattern.pattern else ast.Constant(True)
            if pattern.name is None:
                return test
            bind = ast.NamedExpr(ast.Name(pattern.name, ast.Store()), value)
            return ast.BoolOp(ast.And(), [test, ast.Tuple([bind], ast.Load())])  # a tuple of one is true
        case ast.MatchSequence(patterns=parts), ast.Tuple(elts=items) if len(parts) == len(items):
            if not any(isinstance(item, ast.Starred) for item in items):
                return _all_of(parts, value, items)
    raise _Unsupported


def _all_of(parts: list[ast.pattern], value: ast.expr, items: list[ast.expr]) -> ast.expr:
    tests = [
        _test(part, ast.Subscript(value, ast.Constant(k), ast.Load()), item)
        for k, (part, item) in enumerate(zip(parts, items, strict=True))
    ]
    tests.sort(key=lambda test: any(isinstance(node, ast.NamedExpr) for node in ast.walk(test)))  # bind last
    return ast.BoolOp(ast.And(), [ast.Constant(True), *tests])


def rewrite(definition: ast.AST) -> None:
    if any(
        isinstance(node, ast.Match) for node in ast.walk(definition)
    ):  # which, unlike a visit, never recurses
        _Matches().visit(definition)
