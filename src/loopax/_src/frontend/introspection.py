"""The built-in functions, where they are given objects or ask about them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from loopax._src.base.errors import KernelError
from loopax._src.frontend import attributes, classes, construction, heap, homes, protocols, records
from loopax._src.frontend.classes import ABSENT
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Closure, Method
from loopax._src.frontend.homes import Home
from loopax._src.frontend.library import tables
from loopax._src.frontend.values import Dynamic, describe

_SPECIAL = {
    **{
        function: function.__name__
        for function in (len, abs, int, float, complex, round, divmod, iter, reversed)
    },
    **{function: function.__name__ for function in (math.floor, math.ceil, math.trunc)},
}
_ITERATES = (sum, any, all, tuple, list, zip, enumerate, min, max, sorted, itertools.product)
_COMPARES = (min, max, sorted)
# These take an object as it is, or through the operators of the kernel.
_ONLY_MOVES = (*_ITERATES, len, abs, bool, pow, divmod, dict, print, callable, iter, next, map, reversed)
_CONVERSIONS = ("iter", "len", "getitem", "array", "array_ufunc", "float", "int", "index", "str", "repr")


def _getattr(cx: Context, owner: Any, name: Any, default: Any = ABSENT, /) -> Any:
    if not isinstance(name, str):
        raise KernelError("The name of an attribute must be known at trace time.", "Branch on the choice.")
    if default is ABSENT:
        return attributes.get(cx, owner, name)
    found = attributes.find(cx, owner, name)
    if found is ABSENT and isinstance(owner, Dynamic):
        raise KernelError(
            f"A kernel cannot tell whether {describe(owner)} has an attribute `{name}`.",
            "Set it in `__init__`, or test something that is known at trace time, such as x.ndim.",
        )
    return default if found is ABSENT else found


def _type(cx: Context, x: Any, /) -> Any:
    if isinstance(x, Dynamic) and not isinstance(x, heap.Instance | records.Member):
        raise KernelError("A run-time value has no Python class.", "Test x.ndim or x.dtype.")
    return x.cls if isinstance(x, records.Member) else heap.class_of(x)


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
    if callee is isinstance and len(args) == 2 and isinstance(first, heap.Instance | records.Member):
        return run_static(issubclass, first.cls, args[1])
    if callee is callable and isinstance(first, Dynamic):
        return isinstance(first, Closure | Method) or bool(protocols.method(first, "call"))
    if _is_among(callee, _SPECIAL) and not keywords:
        return protocols.invoke(cx, first, _SPECIAL[callee], *args[1:])
    return NotImplemented


def with_iterables(cx: Context, callee: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with the items of each object that the function runs over."""
    if not _is_among(callee, _ITERATES) or (args[1:] and _is_among(callee, _COMPARES)):
        return args
    count = len(args) if callee is zip or callee is itertools.product else 1
    return [*(protocols.iterable(cx, x) for x in args[:count]), *args[count:]]


def refuse_unseen_code(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Raises where the library would pass over an object's own methods, or run them at trace time."""
    if homes.is_in(homes.maker(callee), "operator", "functools", "typing", "loopax"):
        return
    name = getattr(callee, "__name__", "this function")
    if callable(key := keywords.get("key")) and homes.of(key) == Home.USER and _is_among(callee, _COMPARES):
        raise KernelError(
            f"In a kernel, `{name}` takes no `key`.", "Order tuples that have the key in front."
        )
    if _is_among(callee, _COMPARES):
        hidden: Sequence[str] = ("lt", "gt", "eq")
    else:
        hidden = () if callee is isinstance or _is_among(callee, _ONLY_MOVES) else _CONVERSIONS
    for x in classes.within(list(args), protocols.is_object) if hidden else ():
        for special in (special for special in hidden if protocols.method(x, special)):
            raise KernelError(
                f"In a kernel, `{name}` cannot use the method `__{special}__` of {describe(x)}.",
                "Give it the fields themselves.",
            )
