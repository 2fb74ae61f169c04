"""Finds the syntax tree of a Python function."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import importlib.util
import inspect
import io
import linecache
import os
import re
import time
import tokenize
import types
import weakref
import zipimport
from collections.abc import Callable
from typing import Any

from loopax._src.base.errors import KernelError, Location
from loopax._src.frontend import bytecode, matches

Definition = ast.FunctionDef | ast.Lambda

_IMPORTED_AT = time.time()


class Inlined:
    """A callable that a kernel compiles from the source of `py_func`."""

    py_func: Callable[..., Any]
    _numba: Any = None  # its declarations, if it was an `@njit` function


class Source:
    """The text around one function, read when it is decorated and parsed when it is first traced."""

    def __init__(self, code: types.CodeType, module_globals: dict[str, Any]) -> None:
        self.code = code
        self.is_library = str(module_globals.get("__name__")).startswith(f"{__package__}.")
        file = code.co_filename
        loader = module_globals.get("__loader__") if module_globals.get("__file__") == file else None
        if isinstance(loader, zipimport.zipimporter):  # whose own `get_source` takes every file for UTF-8
            self.lines = io.StringIO(importlib.util.decode_source(loader.get_data(file))).readlines()
        else:
            linecache.checkcache(file)
            self.lines = linecache.getlines(file, module_globals)
        if not self.lines:
            try:
                self.lines = inspect.findsource(code)[0]  # it knows where interactive shells keep their input
            except (OSError, TypeError):
                self.lines = []
        # A shell or an import hook, such as pytest's, may rewrite code. Its text is trusted until an edit.
        self._must_match = type(loader) is importlib.machinery.SourceFileLoader or (
            os.path.isfile(file) and os.path.getmtime(file) > _IMPORTED_AT
        )

    def locate(self, node: Any, function: str, caller: Location | None) -> Location:
        if caller is not None and self.is_library:
            return caller
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        text = self.lines[node.lineno - 1]
        return Location(self.code.co_filename, node.lineno, function, text, node.col_offset, end, caller)

    @functools.cached_property
    def definition(self) -> Definition:
        code = self.code
        where = Location(code.co_filename, code.co_firstlineno, code.co_name)
        if not self.lines:
            raise KernelError(
                f"The source of `{code.co_name}` is not available, and loopax compiles from source.",
                "Define it in a cell of its own: %time and %timeit keep no source of what they run."
                if code.co_filename.startswith(("<timed ", "<magic-timeit"))
                else "Define it in a file, in IPython or in a notebook, not at a bare prompt or by exec.",
                where,
            )
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise KernelError("A kernel cannot call a coroutine.", "Write it with a plain `def`.", where)
        try:
            node = self._lambda() if code.co_name == "<lambda>" else self._def()
            if self._must_match and not bytecode.comes_from(code, "".join(self.lines)):
                node = None
        except (SyntaxError, ValueError, tokenize.TokenError):
            node = None
        if node is None:
            raise KernelError(
                f"The source of `{code.co_name}` has changed since Python loaded it.",
                "Reload its module.",
                where,
            )
        matches.rewrite(node)
        _DelegatedYields().visit(node)
        _mangle(node, code.co_qualname)
        return node

    def _def(self) -> ast.FunctionDef | None:
        """The code's first line is that of its first decorator, and the decorators are left out."""
        for first in range(self.code.co_firstlineno - 1, len(self.lines)):
            if start := re.match(r"(?:\s*\f)?(\s*)def\b", self.lines[first]):
                block = "".join(inspect.getblock(self.lines[first:]))
                # Under an `if`, an indented block parses as it stands, with its columns and strings intact.
                node = ast.parse("if 1:\n" + block if start[1] else block).body[0]
                node = node.body[0] if isinstance(node, ast.If) else node
                if isinstance(node, ast.FunctionDef) and node.name == self.code.co_name:
                    return ast.increment_lineno(node, first - bool(start[1]))
        return None

    def _lambda(self) -> ast.Lambda | None:
        """Several lambdas may share a line, so this takes the smallest whose body spans all the bytecode."""
        code, tree = self.code, ast.parse("".join(self.lines))
        nodes = [n for n in ast.walk(tree) if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
        spans = [
            ((line, start), (last, end))
            for line, last, start, end in code.co_positions()
            if start is not None and (line, start) != (last, end)
        ]

        def covered(node: ast.Lambda) -> int:
            body = node.body
            low, high = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            return sum(low <= start and end <= high for start, end in spans)

        if not spans and nodes[1:]:  # a body that folds to a constant may have no position
            nodes = [node for node in nodes if bytecode.is_lambda(code, node)]
        return max(reversed(nodes), key=covered, default=None)  # inner ones come last


class _DelegatedYields(ast.NodeTransformer):
    """Turns each statement `yield from x` into a loop."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if not isinstance(node.value, ast.YieldFrom):
            return node
        name = f"<item at {node.lineno}>"
        body: list[ast.stmt] = [ast.Expr(ast.Yield(ast.Name(name, ast.Load())))]
        loop = ast.For(ast.Name(name, ast.Store()), node.value.value, body, [])
        return ast.fix_missing_locations(ast.copy_location(loop, node))

    def generic_visit(self, node: ast.AST) -> ast.AST:
        return node if isinstance(node, ast.expr) else super().generic_visit(node)


_NAME_FIELDS = {
    ast.Name: "id",
    ast.Attribute: "attr",
    ast.arg: "arg",
    ast.FunctionDef: "name",
    ast.alias: "asname",
}


def _mangle(definition: Definition, qualified_name: str) -> None:
    """Renames `__x` to `_A__x` within a class `A`, as Python's compiler does."""
    scopes = re.sub(r"[^.]+\.<locals>\.", "", qualified_name).split(".")[:-1]
    owner = next((scope for scope in reversed(scopes) if scope.isidentifier()), "").lstrip("_")
    for node in ast.walk(definition) if owner else ():
        field = _NAME_FIELDS.get(type(node), "")
        name = getattr(node, field, None) or ""
        if name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner}{name}")


_sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()


def source_of(function: types.FunctionType) -> Source:
    source = _sources.get(function)
    if source is None or source.code is not function.__code__:
        source = _sources[function] = Source(function.__code__, function.__globals__)
    return source


@functools.lru_cache(maxsize=256)
def nonlocal_names(definition: Definition, nested: bool) -> frozenset[str]:
    """The names that the function declares `nonlocal`. With `nested`, its inner functions count too."""
    names: set[str] = set()
    pending: list[ast.AST] = [definition]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Nonlocal):
            names.update(node.names)
        elif nested or node is definition or not isinstance(node, ast.FunctionDef):
            pending.extend(ast.iter_child_nodes(node))
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def is_generator(definition: Definition) -> bool:
    pending: list[ast.AST] = list(ast.iter_child_nodes(definition))
    for node in pending:
        pending += () if isinstance(node, Definition) else ast.iter_child_nodes(node)
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in pending)


@functools.lru_cache(maxsize=4096)
def assigned_names(*nodes: ast.AST) -> tuple[str, ...]:
    """The names that these statements bind in their own function."""
    names: dict[str, None] = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names[node.id] = None
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.alias):
            names[node.asname or node.name.partition(".")[0]] = None
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            pending.extend(reversed(list(ast.iter_child_nodes(node))))
    return tuple(names)
