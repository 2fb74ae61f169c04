"""The functions, methods and attributes that kernels know without tracing them."""

import operator
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import containers, heap, items, iteration, lists, ndarrays, origins
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Deferred, Method
from loopax._src.frontend.library import builtins, creation, functional, methods, standard, tables
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.stdlib import mappings, sequences
from loopax._src.frontend.values import Array, Num, Pair, Stack, describe, is_static

_FUNCTION = type | types.FunctionType | types.BuiltinFunctionType
# Methods that leave a static object as it is.
_PURE_METHODS = {"count", "index", "bit_length", "bit_count", "is_integer"}


def _is_typed(x: Any, name: str) -> bool:
    return isinstance(x, type) and (x.__module__, x.__name__) == (f"numba.typed.typed{name.lower()}", name)


def _typed_list(cx: Context, item_type: Any) -> Any:
    """`numba.typed.List.empty_list`. Its items are numbers of the declared dtype, if that is a scalar's."""
    if (dtype := creation.scalar_type(item_type)) is None:
        return containers.made(cx, [])
    family = lists.family_at(cx, containers.site_here(cx, dtype))
    items.learn(cx, family, items.ITEM, [Num(ir.Const(dtype, 0))])
    return lists.new(cx, family, 0, True)


def _typed_dict(cx: Context, key_type: Any, value_type: Any, n_keys: Any = 0) -> Any:
    """`numba.typed.Dict.empty`, which converts the numbers that it is given."""
    return containers.call(cx, mappings.TypedDict, *(creation.scalar_type(x) for x in (key_type, value_type)))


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
    if _is_typed(callee, "List") or _is_typed(callee, "Dict"):
        return standard.FUNCTIONS[list if name == "List" else dict]
    if name == "empty" and _is_typed(owner, "Dict"):
        return _typed_dict
    if name == "empty_list" and _is_typed(owner, "List"):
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


def call_on_containers(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """NotImplemented, unless the call takes containers and iterators as they are."""
    if isinstance(callee, Method) and containers.is_container(callee.owner):
        return methods.invoke(cx, callee, args, keywords)
    if isinstance(callee, _FUNCTION) and callee in standard.FUNCTIONS:
        return tables.invoke(cx, callee, standard.FUNCTIONS[callee], args, keywords)
    if callee is np.concatenate:
        rows = containers.plain(cx, args[0]) if len(args) == 1 and not keywords else None
        if isinstance(rows, Stack) and isinstance(rows.family.root.fields[items.ITEM].type, items.Link):
            return containers.call(cx, np.array, containers.call(cx, sequences.flattened, rows))
    return NotImplemented


def rule_for(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Rule | None:
    """What stands for the call, if the library knows it. The rule takes the arguments."""
    if isinstance(callee, Method) and callee.name in tables.METHODS:
        return lambda cx, /, *args, **keywords: tables.call_method(cx, callee, args, keywords)
    if (rule := tables.rule_for(callee, args, keywords) or _find(callee)) is None:
        return None
    return lambda cx, /, *args, **keywords: tables.invoke(cx, callee, rule, args, keywords)


def read_only(result: Any) -> Any:
    """For a function that keeps its results, where a write would reach its later calls."""
    return jax.tree.map(ndarrays.freeze, result) if isinstance(result, Array | tuple) else result


def attribute(cx: Context, owner: Any, name: str) -> Any:
    """An attribute of a number, an array or a container. None if it has no such one."""
    if containers.is_container(owner):
        return Method(name, owner) if callable(getattr(heap.class_of(owner), name, None)) else None
    if isinstance(owner, int | float) and name in (*tables.FACTS, "astype", "item"):
        owner = creation.as_number(cx, owner)
    if isinstance(owner, Deferred) and owner.function is operator.getitem:  # as in x.at[i].set
        return Deferred(getattr, (owner, name))
    return tables.attribute(cx, owner, name) if isinstance(owner, Array | Num | Pair) else None
