"""Attributes, as Python finds them. The code of a property is called as any other function is."""

import enum
import functools
import inspect
import types
from dataclasses import dataclass
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError, printable
from loopax._src.frontend import classes, containers, heap, homes, indexing, library, pools, traced
from loopax._src.frontend.classes import ABSENT
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.homes import Home
from loopax._src.frontend.source import Inlined
from loopax._src.frontend.values import (
    Dynamic,
    Maybe,
    Member,
    Opaque,
    Pointer,
    Total,
    describe,
    is_static,
)


@dataclass(eq=False)
class Super(Opaque):
    cls: type
    owner: Any

    def describe(self) -> str:
        return "the result of `super()`"


def _call(cx: Context, callee: Any, *args: Any) -> Any:
    return cx.frames[-1].call(cx, callee, args, {})


def _is_users(x: Any) -> bool:
    if isinstance(x, Dynamic):
        return isinstance(x, heap.Instance | Pointer) and not containers.is_container(x)
    cls = type(x)
    is_own = homes.of(cls) == Home.USER or classes.is_plain(cls)
    return is_own and not isinstance(x, type) and not homes.derives_from_jax(cls)


def get(cx: Context, owner: Any, name: str) -> Any:
    found = find(cx, owner, name)
    if found is ABSENT:
        raise KernelError(
            f"In a kernel, {describe(owner)} has no attribute `{name}`.",
            "Set it in `__init__`, or mend its name."
            if _is_users(owner)
            else "Mend the name, or write a loop.",
        )
    return found


def find(cx: Context, owner: Any, name: str) -> Any:
    """The attribute, or ABSENT."""
    owner = _given(cx, owner, name)
    if isinstance(owner, Member):
        return indexing.read(cx, tuple(get(cx, member, name) for member in owner.cls), owner.position)
    if isinstance(owner, Super):
        cls = owner.owner if isinstance(owner.owner, type) else heap.class_of(owner.owner)
        return _bound(cx, classes.lookup(cls, name, owner.cls), owner.owner, cls)
    if _is_users(owner):
        return _of_object(cx, owner, name)
    is_known = isinstance(owner, Dynamic | int | float) or containers.is_container(owner)
    if is_known and (found := library.attribute(cx, owner, name)) is not None:
        return found
    if isinstance(owner, traced.Made):
        return traced.call(cx, getattr, [owner, name], {})
    if isinstance(owner, Dynamic):
        return ABSENT
    if isinstance(found := classes.lookup(type(owner), name), property) and homes.derives_from_jax(
        type(owner)
    ):
        return traced.call(cx, found.fget, [owner], {}) if not is_static(owner) else _static(owner, name)
    return _static(owner, name)


def _given(cx: Context, owner: Any, name: str) -> Any:
    """None has no attributes, but the path that asks for one may never be taken."""
    if isinstance(owner, Total):
        return owner.given(cx.b)
    if not (
        isinstance(owner, Maybe) or (owner is None and not hasattr(None, name) and cx.b.scope is not cx.root)
    ):
        return owner
    text = f"'NoneType' object has no attribute '{printable(name, 200)}'"
    containers.check(cx, Maybe.of(owner).flag.value, ir.Failure("AttributeError", (text,)))
    return Maybe.of(owner).value


def _static(owner: Any, name: str) -> Any:
    return run_static(getattr, owner, name, ABSENT)


def _of_object(cx: Context, owner: Any, name: str) -> Any:
    cls = heap.class_of(owner)
    found = classes.lookup(cls, name)
    if name == "__class__":
        return cls
    if name == "__dict__" or classes.own_method(cls, "__getattribute__"):
        raise KernelError(
            f"A kernel cannot follow how `{cls.__name__}` finds `{name}`.", "Name the field itself."
        )
    if isinstance(found, property) or classes.own_method(type(found), "__set__"):
        return _bound(cx, found, owner, cls)
    if isinstance(owner, Pointer) and pools.has(owner, name):
        return pools.read(cx, owner, name)
    if not isinstance(owner, Pointer) and name in (own := heap.fields(cx, owner)):
        return heap.usable(cx, owner, name, own[name])
    if found is not ABSENT:
        return _bound(cx, found, owner, cls)
    if fallback := classes.own_method(cls, "__getattr__"):
        return _call(cx, fallback, owner, name)
    return _static(owner, name) if isinstance(owner, enum.Enum) else ABSENT


def _bound(cx: Context, found: Any, owner: Any, cls: type) -> Any:
    """What a class's attribute is for one of its objects."""
    if isinstance(found, property):
        return _call(cx, found.fget, owner)
    if isinstance(found, functools.cached_property):
        value = _call(cx, found.func, owner)
        if isinstance(owner, heap.Instance | Pointer):  # whose fields may change before it is read again
            _write(cx, owner, str(found.attrname), value)
        return value
    if isinstance(found, staticmethod | classmethod):
        return found.__get__(None, cls)
    if (getter := classes.own_method(type(found), "__get__")) and homes.of(getter) == Home.USER:
        return _call(cx, getter, found, owner, cls)
    if not hasattr(type(found), "__get__"):
        return found
    if callable(found) and (
        isinstance(owner, Dynamic) or inspect.isfunction(found) or isinstance(found, Inlined)
    ):
        return types.MethodType(found, owner)
    if isinstance(found, types.MemberDescriptorType) and classes.is_plain(cls):  # a slot that is not set
        return ABSENT
    return run_static(found.__get__, owner, cls)


def is_simple(owner: Any, name: str) -> bool:
    """Whether setting the attribute would run no code, and would not raise."""
    cls = heap.class_of(owner)
    is_frozen = isinstance(owner, tuple) or classes.is_generated(classes.lookup(cls, "__setattr__"))
    found = classes.lookup(cls, name)
    is_slot = isinstance(found, types.MemberDescriptorType)
    return not (
        is_frozen or classes.own_method(cls, "__setattr__") or (hasattr(found, "__set__") and not is_slot)
    )


def assign(cx: Context, owner: Any, name: str, value: Any) -> None:
    cls = heap.class_of(owner := _given(cx, owner, name))
    if not _is_users(owner):
        raise KernelError(
            f"A kernel cannot set an attribute of {describe(owner)}.",
            "Keep the value in a variable and return it.",
        )
    if setter := classes.own_method(cls, "__setattr__"):
        _call(cx, setter, owner, name, value)
    elif classes.is_generated(classes.lookup(cls, "__setattr__")):
        raise KernelError(f"`{cls.__name__}` is frozen.", "Make a new one, with dataclasses.replace.")
    else:
        store(cx, owner, name, value)


def store(cx: Context, owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`"""
    found = classes.lookup(heap.class_of(owner), name)
    if isinstance(found, property):
        if found.fset is None:
            raise KernelError(f"The property `{name}` has no setter.", "Set the field that it reads.")
        _call(cx, found.fset, owner, value)
    elif setter := classes.own_method(type(found), "__set__"):
        _call(cx, setter, found, owner, value)
    else:
        _write(cx, owner, name, value)


def _write(cx: Context, owner: Any, name: str, value: Any) -> None:
    (pools.write if isinstance(owner, Pointer) else heap.write)(cx, owner, name, value)
