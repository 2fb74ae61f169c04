"""The functions, methods and attributes that kernels know without tracing them."""

import operator
import types
from collections.abc import Sequence
from typing import Any

import jax

from loopax._src.base.errors import KernelError
from loopax._src.frontend import iteration, lists, ndarrays, origins
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Deferred, Method
from loopax._src.frontend.library import builtins, creation, functional, tables
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import Array, Num, Pair, Stack, describe, is_static

_FUNCTION = type | types.FunctionType | types.BuiltinFunctionType
# Methods that leave a static object as it is.
_PURE_METHODS = {"count", "index", "bit_length", "bit_count", "is_integer"}


def _is_typed_list(x: Any) -> bool:
    return isinstance(x, type) and (x.__module__, x.__name__) == ("numba.typed.typedlist", "List")


def _typed_list(cx: Context, item_type: Any) -> Any:
    """`numba.typed.List.empty_list`. Its items are numbers of the declared dtype, if that is a scalar's."""
    dtype = creation.scalar_type(item_type)
    return [] if dtype is None else lists.new(cx, (cx.b.location, dtype), [], dtype)


def _known(owner: Any) -> Any:
    if not is_static(owner):
        raise KernelError(
            f"This method cannot search {describe(owner)} with run-time values.", "Write a loop."
        )
    return owner


def _find(callee: Any) -> Rule | None:
    if isinstance(callee, _FUNCTION) and callee in functional.FUNCTIONS:
        return functional.FUNCTIONS[callee]
    name, owner = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
    if _is_typed_list(callee):
        return tables.FUNCTIONS[list]
    if name == "empty_list" and _is_typed_list(owner):
        return lambda cx, item_type, allocated=0: _typed_list(cx, item_type)
    if origins.is_prange(callee):
        return iteration.range_
    if isinstance(owner, dict) and name in ("get", "items", "keys", "values"):
        return lambda cx, *args: builtins.static_call(lambda *key: callee(*key, *args[1:]))(cx, *args[:1])
    if isinstance(owner, str) or (isinstance(owner, tuple | list | int | float) and name in _PURE_METHODS):
        return lambda cx, *args, **words: builtins.static_call(getattr(_known(owner), name))(
            cx, *args, **words
        )
    if isinstance(owner, tuple) and name in ("_replace", "_asdict"):
        return lambda cx, /, *args, **keywords: run_static(callee, *args, **keywords)
    dtype = creation.scalar_type(callee)
    return None if dtype is None else lambda cx, x=0: creation.convert(cx, x, dtype)


def rule_for(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Rule | None:
    """What stands for the call, if the library knows it. The rule takes the arguments."""
    if isinstance(callee, Method) and tables.has_method(callee.owner, callee.name):
        return lambda cx, /, *args, **keywords: tables.call_method(cx, callee, args, keywords)
    if (rule := tables.rule_for(callee, args, keywords) or _find(callee)) is None:
        return None
    return lambda cx, /, *args, **keywords: tables.invoke(cx, callee, rule, args, keywords)


def read_only(result: Any) -> Any:
    """For a function that keeps its results, where a write would reach its later calls."""
    return jax.tree.map(ndarrays.freeze, result) if isinstance(result, Array | tuple) else result


def attribute(cx: Context, owner: Any, name: str) -> Any:
    """An attribute of a number, an array or a list. None if it has no such one."""
    if isinstance(owner, int | float) and name in (*tables.FACTS, "astype", "item"):
        owner = creation.as_number(cx, owner)
    if isinstance(owner, Deferred) and owner.function is operator.getitem:  # as in x.at[i].set
        return Deferred(getattr, (owner, name))
    return tables.attribute(cx, owner, name) if isinstance(owner, Array | Num | Pair | Stack) else None
