"""The built-in functions, where they are given objects or ask about them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    attributes,
    classes,
    construction,
    containers,
    heap,
    homes,
    operators,
    protocols,
)
from loopax._src.frontend.classes import ABSENT
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Closure, Method
from loopax._src.frontend.library import builtins, tables
from loopax._src.frontend.values import Dynamic, Maybe, Member, Num, Pointer, Stack, describe

_SPECIAL = {
    **{function: function.__name__ for function in (len, abs, int, float, complex, round, divmod, reversed)},
    **{function: function.__name__ for function in (math.floor, math.ceil, math.trunc)},
}
# These take an object as it is, or through the operators of the kernel.
_ONLY_MOVES = (len, abs, bool, pow, divmod, print, callable, isinstance)
_WITH_A_CLASS = heap.Instance | Pointer | Stack | Member
_CONVERSIONS = ("iter", "len", "getitem", "array", "array_ufunc", "float", "int", "index", "str", "repr")


def _getattr(cx: Context, owner: Any, name: Any, default: Any = ABSENT, /) -> Any:
    if not isinstance(name, str):
        raise KernelError("The name of an attribute must be known at trace time.", "Branch on the choice.")
    if default is ABSENT:
        return attributes.get(cx, owner, name)
    found = attributes.find(cx, owner, name)
    if found is ABSENT and isinstance(owner, Dynamic) and not containers.is_container(owner):
        raise KernelError(
            f"A kernel cannot tell whether {describe(owner)} has an attribute `{name}`.",
            "Set it in `__init__`, or test something that is known at trace time, such as x.ndim.",
        )
    return default if found is ABSENT else found


def _type(cx: Context, x: Any, /) -> Any:
    x = containers.given(cx, x)
    if isinstance(x, Num) and len(found := builtins.classes_of(cx, x)) == 1:
        return found.pop()
    if isinstance(x, Dynamic) and not isinstance(x, _WITH_A_CLASS):
        raise KernelError("A run-time value has no Python class.", "Test x.ndim or x.dtype.")
    return x.cls if isinstance(x, Member) else heap.python_class(x)


_RULES: dict[Any, Callable[..., Any]] = {
    getattr: _getattr,
    hasattr: lambda cx, owner, name, /: _getattr(cx, owner, name, _getattr) is not _getattr,
    setattr: attributes.assign,
    object.__setattr__: attributes.store,
    type: _type,
    super: lambda cx, cls, owner, /: attributes.Super(cls, owner),
    dataclasses.replace: construction.replace,
    dataclasses.fields: lambda cx, x, /: run_static(
        dataclasses.fields, x if isinstance(x, type) else _type(cx, x)
    ),
}


def _is_among(callee: Any, functions: Any) -> bool:
    return any(callee is function for function in functions)


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """NotImplemented, unless an object or its class decides the result."""
    if _is_among(callee, _RULES):
        return tables.invoke(cx, callee, _RULES[callee], args, keywords)
    if not args:
        return NotImplemented
    first = args[0]
    if construction.is_implicit(callee):
        return construction.initialize(cx, callee, first, args[1:], keywords)
    if callee is isinstance and len(args) == 2 and isinstance(first, _WITH_A_CLASS):
        return run_static(issubclass, _type(cx, first), args[1])
    if callee is isinstance and len(args) == 2 and isinstance(first, Maybe):
        given, absent = (containers.call(cx, isinstance, x, args[1]) for x in (first.value, None))
        return given if given == absent else operators.binary(cx, "eq", first.flag, given)
    if callee is callable and isinstance(first, Dynamic):
        return isinstance(first, Closure | Method) or bool(protocols.method(first, "call"))
    if _is_among(callee, _SPECIAL) and not keywords:
        return protocols.invoke(cx, containers.given(cx, first), _SPECIAL[callee], *args[1:])
    return NotImplemented


def refuse_unseen_code(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Raises where the library would pass over an object's own methods, or run them at trace time."""
    if homes.is_in(homes.maker(callee), "operator", "functools", "typing", "loopax"):
        return
    name = getattr(callee, "__name__", "this function")
    hidden = () if _is_among(callee, _ONLY_MOVES) else _CONVERSIONS
    for x in classes.within(list(args), protocols.is_object) if hidden else ():
        for special in (
            special for special in hidden if protocols.method(x, special) and not isinstance(x, jax.Array)
        ):
            raise KernelError(
                f"In a kernel, `{name}` cannot use the method `__{special}__` of {describe(x)}.",
                "Give it the fields themselves.",
            )
