"""Assignment to a field of a dataclass.

The variable is given an updated copy, which merges as any value does. That means what it does in Python only
if nothing else refers to the object, so anything that might is refused.
"""

import ast
import copy
import dataclasses
import types
from collections.abc import Iterator
from typing import Any

import jax

from loopax._src.base.errors import KernelError
from loopax._src.frontend import records
from loopax._src.frontend.context import run_static
from loopax._src.frontend.frame import Closure, Frame
from loopax._src.frontend.source import assigned_names

_FIX = "Write `p = dataclasses.replace(p, field=value)`, and return `p` if the caller needs it."


def assign(f: Frame, target: ast.Attribute, value: Any) -> None:
    name = target.value.id if isinstance(target.value, ast.Name) else ""
    old: Any = f.lookup(name) if name else None
    if not (records.is_plain_dataclass(old) and target.attr in (x.name for x in dataclasses.fields(old))):
        raise KernelError(
            "A kernel can set an attribute only if it is a field of a dataclass in a variable.",
            "Keep the value in a variable and return it.",
        )
    if not _is_made_here(f, name):
        raise KernelError(f"`{name}` may have been made elsewhere, and then its fields cannot be set.", _FIX)
    for other, held in f.env.items():
        is_older = other in _parameters(f) and other not in _bindings(f)
        for x in () if other == name or is_older else _within(held):
            if type(x) is type(old) and not (x is held and _is_made_here(f, other)):
                raise KernelError(f"`{other}` may refer to `{name}`, but would not see this change.", _FIX)
    new = copy.copy(old)
    run_static(setattr, new, target.attr, value)
    f.bind(name, new)


def _parameters(f: Frame) -> set[str]:
    return {node.arg for node in ast.walk(f.definition.args) if isinstance(node, ast.arg)}


def _bindings(f: Frame) -> list[str]:
    """Each name once for every place that binds it."""
    found = (node for node in ast.walk(f.definition) if isinstance(node, ast.Name))
    return [node.id for node in found if isinstance(node.ctx, ast.Store)]


def _is_made_here(f: Frame, name: str) -> bool:
    """Whether `name` is only ever assigned a new object."""
    made = sum(
        isinstance(node, ast.Assign | ast.AnnAssign)
        and isinstance(node.value, ast.Call)
        and assigned_names(node) == [name]
        and _constructs(_resolve(f, node.value.func))
        for node in ast.walk(f.definition)
    )
    is_own = name in f.local_names and name not in f.shared and name not in _parameters(f)
    return is_own and made == _bindings(f).count(name)


def _resolve(f: Frame, node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(f, node.value), node.attr, None)
    return f.peek(node.id) if isinstance(node, ast.Name) else None


def _constructs(callee: Any) -> bool:
    return callee is dataclasses.replace or (isinstance(callee, type) and dataclasses.is_dataclass(callee))


def _within(value: Any) -> Iterator[Any]:
    for x in jax.tree.leaves(value, is_leaf=records.is_plain_dataclass):
        yield x
        if records.is_plain_dataclass(x):
            yield from _within([getattr(x, field.name, None) for field in dataclasses.fields(x)])
        elif isinstance(x, types.MethodType):
            yield from _within(x.__self__)
        elif isinstance(x, Closure):
            yield from _within((x.defaults, x.keyword_defaults))
