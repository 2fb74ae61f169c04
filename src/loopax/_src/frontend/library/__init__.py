"""The functions, methods and attributes that kernels know without tracing them."""

import dataclasses
import inspect
import operator
from collections.abc import Sequence
from typing import Any

from loopax._src.base.errors import KernelError
from loopax._src.frontend import iteration, lists, origins, traced
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Deferred, Method
from loopax._src.frontend.library import builtins, creation, refused, tables
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import Array, Dynamic, Num, Pair, Stack, describe, is_static

# Methods that leave a static object as it is.
_PURE_METHODS = {"count", "get", "index", "items", "keys", "values", "bit_length", "bit_count", "is_integer"}


def _construct(cx: Context, cls: type, make: Any, /, *args: Any, **keywords: Any) -> Any:
    """Makes an object. Unless that runs the user's code, its fields alias what they are given."""
    is_simple = dataclasses.is_dataclass(cls) and not hasattr(cls, "__post_init__")
    if is_simple and (is_static((args, keywords)) or _only_stores(cls)):
        return run_static(make, *args, **keywords)
    result = traced.call(cx, make, args, keywords)
    if traced.sharing_of(cx, make, args, keywords, result).reaches_a_local:
        cx.warn(
            f"`{cls.__name__}` updates a mutable array or keeps a view of it, but JAX traces it on a copy.",
            "Pass a.copy(), or use a dataclass that only stores its fields.",
        )
    return result


def _only_stores(cls: Any) -> bool:
    """Whether `dataclasses` wrote the constructor, and Equinox has no converter or check to run in it."""
    code = getattr(inspect.unwrap(cls.__init__), "__code__", None)
    converts = any(field.metadata.get("converter") for field in dataclasses.fields(cls))
    return bool(code and code.co_filename == "<string>") and not (converts or hasattr(cls, "__check_init__"))


def _is_typed_list(x: Any) -> bool:
    return isinstance(x, type) and (x.__module__, x.__name__) == ("numba.typed.typedlist", "List")


def _typed_list(cx: Context, item_type: Any) -> Any:
    """`numba.typed.List.empty_list`. Its items are numbers of the declared dtype, if that is a scalar's."""
    dtype = creation.scalar_type(item_type)
    return [] if dtype is None else lists.new(cx, (cx.b.location, dtype), [], dtype)


def _find(callee: Any) -> Rule | None:
    if callee is dataclasses.replace:
        return lambda cx, x, /, **changes: _construct(cx, type(x), dataclasses.replace, x, **changes)
    name, owner = getattr(callee, "__name__", None), getattr(callee, "__self__", None)
    if _is_typed_list(callee):
        return tables.FUNCTIONS[list]
    if name == "empty_list" and _is_typed_list(owner):
        return lambda cx, item_type, allocated=0: _typed_list(cx, item_type)
    if origins.is_prange(callee):
        return iteration.range_
    if isinstance(owner, str) or (
        isinstance(owner, dict | tuple | list | int | float) and name in _PURE_METHODS
    ):
        return builtins.static_call(callee)
    is_named_tuple = isinstance(callee, type) and issubclass(callee, tuple) and hasattr(callee, "_fields")
    if is_named_tuple or (isinstance(owner, tuple) and name in ("_replace", "_asdict")):
        return lambda cx, /, *args, **keywords: run_static(callee, *args, **keywords)
    if isinstance(callee, type) and dataclasses.is_dataclass(callee):
        return lambda cx, /, *args, **keywords: _construct(cx, callee, callee, *args, **keywords)
    dtype = creation.scalar_type(callee)
    return None if dtype is None else lambda cx, x=0: creation.convert(cx, x, dtype)


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Calls anything that is not compiled from its source."""
    if isinstance(callee, Method) and tables.has_method(callee.owner, callee.name):
        return tables.call_method(cx, callee, args, keywords)
    if (rule := tables.rule_for(callee, args, keywords) or _find(callee)) is not None:
        return tables.invoke(cx, callee, rule, args, keywords)
    refused.check(cx, callee, args, keywords)
    if isinstance(callee, type) and inspect.isfunction(inspect.getattr_static(callee, "__init__")):
        return _construct(cx, callee, callee, *args, **keywords)
    return traced.call(cx, callee, args, keywords)


def attribute(cx: Context, owner: Any, name: str) -> Any:
    if isinstance(owner, int | float) and name in (*tables.FACTS, "astype", "item"):
        owner = creation.as_number(cx, owner)
    if not isinstance(owner, Dynamic):
        found = getattr(type(owner), name, None)
        if isinstance(found, property) and (traced.has_run_time_fields(owner) or not is_static(owner)):
            return traced.call(cx, found.fget, [owner], {})
        return run_static(getattr, owner, name)
    if (
        isinstance(owner, Array | Num | Pair | Stack)
        and (found := tables.attribute(cx, owner, name)) is not None
    ):
        return found
    if isinstance(owner, Deferred) and owner.function is operator.getitem:  # as in x.at[i].set
        return Deferred(getattr, (owner, name), {})
    if isinstance(owner, Deferred):
        return traced.call(cx, getattr, [owner, name], {})
    raise KernelError(f"In a kernel, {describe(owner)} has no attribute `{name}`.", "Write it as a loop.")
