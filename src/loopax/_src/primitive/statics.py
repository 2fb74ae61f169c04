"""Static arguments, and how two of them are known to mean the same.

Note [Snapshots]. JAX compares a static argument by `==`, for which 0.0 is -0.0, (1,) is (True,), and an
object is itself whatever its fields now hold. So an argument that became static by itself is compared by a
snapshot of all that can be reached from it, taken at each call. Functions and modules end the search: their
variables are read when the kernel is traced, as under `jax.jit`. An argument that `static_argnames` names
keeps JAX's comparison, but for its numbers.
"""

import contextlib
import dataclasses
import enum
import functools
import logging
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from loopax._src.base.errors import KernelError

_ATOMS = frozenset({str, bytes, int, bool, type(None)})
_NUMBERS = (float, complex, np.generic)
_CONSTANTS = (types.FunctionType, types.ModuleType, enum.Enum, np.dtype, np.ufunc, type(np.sum))
_UNREAD = (logging.Logger, type(threading.Lock()), type(threading.RLock()))  # a kernel has no use for these
_COMPILERS = ("jax", "jaxlib", "loopax", "numba")  # whose objects change only in their caches
_DATA = (int, float, complex, str, types.NoneType, tuple, list, dict, np.generic, np.ndarray, jax.Array)
_IMMUTABLE_TYPE = 1 << 8  # a bit of a class's `__flags__`


class Static:
    """A value, with what tells it from others."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self._key, self._hash = value, key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def is_constant(x: Any) -> bool:
    """Whether `x` is static with no need to say so. Objects that are only data are not."""
    if isinstance(x, int | float | complex):
        return False
    if callable(x) or isinstance(x, types.ModuleType):
        return True
    is_array = hasattr(x, "dtype") and hasattr(x, "shape")
    return not is_array and type(x).__hash__ not in (None, object.__hash__)


def equality_suffices(x: Any) -> bool:
    """Whether JAX, which compares types at the top level alone, tells `x` from all that differs."""
    return not (isinstance(x, (*_NUMBERS, tuple, frozenset)) or _is_record(x))


def declared(x: Any) -> Static:
    try:
        return Static(x, (x, _spelling(x)))
    except TypeError as error:
        raise ValueError(f"Non-hashable static arguments are not supported: {error}.") from None


def _is_record(x: Any) -> bool:
    return dataclasses.is_dataclass(type(x)) and type(x).__eq__ is not object.__eq__


def _spelling(x: Any) -> Any:
    if isinstance(x, _NUMBERS):
        return type(x), np.asarray(x).tobytes()
    if isinstance(x, tuple | frozenset):
        return type(x), *map(_spelling, x)
    if _is_record(x):
        return type(x), *(_spelling(getattr(x, f.name, None)) for f in dataclasses.fields(x) if f.compare)
    return type(x)


def snapshot(x: Any) -> Static:
    return Static(x, (type(x), x) if type(x) in _ATOMS else _Camera(x).take(x))


def _identity(x: Any) -> Static:
    return Static(x, id(x))  # holding x keeps its id taken


class _Camera:
    def __init__(self, argument: Any) -> None:
        self._argument = argument
        self._seen: dict[int, tuple[int, Any]] = {}
        self._is_temporary = False  # what is being visited may have been made just for this snapshot

    def take(self, x: Any) -> Any:
        kind = type(x)
        if kind in _ATOMS or isinstance(x, _CONSTANTS):
            return kind, x
        if isinstance(x, _NUMBERS):
            return _spelling(x)
        if kind is tuple:
            return kind, *map(self.take, x)
        if isinstance(x, types.MethodType):
            return kind, self.take(x.__func__), self.take(x.__self__)
        if isinstance(x, types.BuiltinMethodType):
            return kind, x.__name__, self.take(x.__self__) if x.__self__ is not None else x
        if id(x) in self._seen:
            return self._seen[id(x)][0]
        self._seen[id(x)] = len(self._seen), x
        if kind is list:
            return kind, *map(self.take, x)
        if kind in (dict, types.MappingProxyType):
            return kind, *map(self.take, x.items())
        if kind is np.ndarray:
            return x.dtype, x.shape, self.take(x.tolist()) if x.dtype.hasobject else x.tobytes()
        if isinstance(x, functools.partial):
            return kind, self.take((x.func, x.args, x.keywords, vars(x)))
        if isinstance(x, _UNREAD) or str(kind.__module__).partition(".")[0] in _COMPILERS:
            return _identity(x)
        if isinstance(x, type):
            return x, *map(self.take, _class_data(x))
        has_identity = kind.__eq__ is object.__eq__ and not self._is_temporary
        fields = self.take(getattr(x, "__dict__", None))
        return self.take(kind), has_identity and _identity(x), fields, self._pickled(x)

    def _pickled(self, x: Any) -> Any:
        """What `pickle` would keep, which covers slots and the state of classes written in C."""
        hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
        is_custom = any(getattr(type(x), name) is not getattr(object, name) for name in hooks)
        outer, self._is_temporary = self._is_temporary, self._is_temporary or is_custom
        try:
            with contextlib.suppress(TypeError, ValueError, NotImplementedError, RecursionError):
                parts = x.__reduce_ex__(4)
                return self.take(tuple(list(p) if isinstance(p, Iterator) else p for p in parts))
        finally:
            self._is_temporary = outer
        name = getattr(self._argument, "__qualname__", type(self._argument).__name__)
        raise KernelError(
            f"The argument `{name}` holds a {type(x).__name__}, which could change unseen between two calls.",
            "Pass the values that the kernel needs. If they never change, name it in static_argnames.",
        )


def _class_data(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if not base.__flags__ & _IMMUTABLE_TYPE:
            yield from (x for x in vars(base).items() if x[0][:2] != "__" and isinstance(x[1], _DATA))
