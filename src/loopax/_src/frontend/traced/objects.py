"""Python objects that hold run-time values, though they are no pytrees."""

import gc
import types
from typing import Any

import jax
from jax.extend.core import Jaxpr

from loopax._src.frontend.values import Dynamic

FROM_KERNEL = "<kernel>"
"""A key among the globals of each function that is made from a definition in a kernel."""


def captures(x: Any) -> bool:
    """Whether a run-time value, or a function that the kernel defines, can be reached from `x`."""
    pending = [x]
    seen: dict[int, Any] = {}
    while pending:
        x = pending.pop()
        if isinstance(x, jax.core.Tracer | Dynamic):
            return True
        if id(x) in seen or isinstance(x, type | types.ModuleType | types.FrameType | Jaxpr | jax.Array):
            continue
        seen[id(x)] = x  # holding it keeps its id taken
        if isinstance(x, jax.tree_util.PyTreeDef):
            pending += (x.node_data(), *x.children())
        elif not isinstance(x, types.FunctionType):
            pending += gc.get_referents(x)
        elif FROM_KERNEL in x.__globals__:
            return True
        else:
            pending += (x.__closure__, x.__defaults__, x.__kwdefaults__)
    return False


def has_run_time_fields(x: Any) -> bool:
    """Whether `x` is an instance of a plain class, which can be taken apart and put together again."""
    return _is_plain(x) and _has_values(x, set())


def _is_plain(x: Any) -> bool:
    cls = type(x)
    return (
        cls.__new__ is object.__new__
        and hasattr(x, "__dict__")
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and cls.__module__.partition(".")[0] not in ("jax", "loopax")
        and not jax.tree_util.is_tree_node(cls)
    )


def _has_values(x: Any, seen: set[int]) -> bool:
    seen.add(id(x))
    return any(
        isinstance(leaf, jax.core.Tracer | Dynamic)
        or (_is_plain(leaf) and id(leaf) not in seen and _has_values(leaf, seen))
        for leaf in jax.tree.leaves(list(vars(x).values()))
    )


def assemble(cls: type, fields: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(fields)
    return instance
