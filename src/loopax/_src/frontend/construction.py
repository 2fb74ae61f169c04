"""Calls of classes."""

import dataclasses
import inspect
import types
from collections.abc import Sequence
from typing import Any

from loopax._src.base.errors import KernelError
from loopax._src.frontend import attributes, classes, containers, heap, homes, pools, traced
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.guesses import Holding


def can_construct(cls: type) -> bool:
    return classes.is_plain(cls) or _is_named_tuple(cls) or homes.derives_from_jax(cls)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and not classes.own_method(cls, "__init__")


def construct(cx: Context, cls: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """As in Python, the fields of the object are what they are given, and no copies."""
    if _is_named_tuple(cls) and not classes.is_generated(cls.__new__):
        raise KernelError(
            f"A kernel cannot follow the `__new__` of `{cls.__name__}`.",
            "Make its fields in a function instead.",
        )
    if cls is types.SimpleNamespace or _is_named_tuple(cls) or _is_library_record(cls):
        return run_static(cls, *args, **keywords)
    if homes.derives_from_jax(cls):
        return traced.call(cx, cls, args, keywords)
    if classes.own_method(type(cls), "__call__") or cls.__new__ is not object.__new__:
        raise KernelError(
            f"A kernel cannot follow how `{cls.__name__}` makes its objects.", "Make it outside the kernel."
        )
    site, init = containers.site_here(cx, cls), classes.lookup(cls, "__init__")
    if cx.hints.holding(site) >= Holding.STORED:
        # Each dict or set has its own type of key, as each list has of item.
        key = cx.guesses.next_site(cx.hints, site) if hasattr(cls, "stands_for") else cls
        with pools.building(cx, cls, key) as pointer:
            initialize(cx, init, pointer, args, keywords)
        return pointer
    made = heap.new(cx, cls, site)
    initialize(cx, init, made, args, keywords)
    return heap.finish(cx, made)


def _is_library_record(cls: type) -> bool:
    """Whether `dataclasses` wrote the constructor, and Equinox has no converter or check to run in it."""
    if not (dataclasses.is_dataclass(cls) and homes.derives_from_jax(cls)):
        return False
    converts = any(field.metadata.get("converter") for field in dataclasses.fields(cls))
    runs_code = converts or hasattr(cls, "__check_init__") or hasattr(cls, "__post_init__")
    return classes.is_generated(inspect.unwrap(cls.__init__)) and not runs_code


def is_implicit(function: Any) -> bool:
    """Whether it is an `__init__` that has no source."""
    return function is object.__init__ or (classes.is_generated(function) and function.__name__ == "__init__")


def initialize(cx: Context, init: Any, made: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    call = cx.frames[-1].call
    if not is_implicit(init):
        call(cx, init, [made, *args], keywords)
        return
    cls: Any = next(base for base in heap.class_of(made).__mro__ if vars(base).get("__init__") is init)
    signature = inspect.signature((lambda self: None) if cls is object else init)
    given = run_static(signature.bind, made, *args, **keywords).arguments
    fields = dataclasses.fields(cls) if cls is not object else ()
    for field in fields:
        if field.name in given:
            attributes.store(cx, made, field.name, given[field.name])
        elif field.default_factory is not dataclasses.MISSING:
            attributes.store(cx, made, field.name, call(cx, field.default_factory, [], {}))
        elif field.default is not dataclasses.MISSING:
            attributes.store(cx, made, field.name, field.default)
    if hasattr(cls, "__post_init__") and cls is not object:
        names = {field.name for field in fields}
        others = [p for p in list(signature.parameters.values())[1:] if p.name not in names]
        call(
            cx, attributes.get(cx, made, "__post_init__"), [given.get(p.name, p.default) for p in others], {}
        )


def replace(cx: Context, x: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`"""
    cls = heap.class_of(x)
    if homes.derives_from_jax(cls) and not _is_library_record(cls):
        return traced.call(cx, dataclasses.replace, [x], changes)
    kept = [
        field.name
        for field in run_static(dataclasses.fields, cls)
        if field.init and field.name not in changes
    ]
    return construct(cx, cls, [], {name: attributes.get(cx, x, name) for name in kept} | changes)
