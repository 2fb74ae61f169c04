"""The IR, and records that hold it, as JSON. It knows no kind of op: it follows the fields of dataclasses.

Objects are numbered in the order in which they are met, and each becomes a row: its kind, and the numbers
of its parts. So equal programs have equal text in any process. A table can go on after its text is taken.
Later rows then refer to the earlier objects, which is how a pass's result shares parameters with its input.

A function has a number and nothing more. It can come back only as one of the earlier objects.
"""

import base64
import dataclasses
import enum
import functools
import json
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from loopax._src.base import dtypes
from loopax._src.ir.core import Const, Op, Value

_DTYPES = {dtype.name: dtype for dtype in dtypes.KINDS}
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, Value):  # its `op` is the one that has it among its results
        slots = (name for base in kind.__mro__ for name in getattr(base, "__slots__", ()))
        return tuple(name for name in slots if name != "op")
    return kind._fields if issubclass(kind, tuple) else tuple(x.name for x in dataclasses.fields(kind))


def _has_identity(kind: Any) -> bool:
    """Whether two objects with equal fields still differ. Only these may lie on a circle."""
    return kind.__eq__ is object.__eq__ and (issubclass(kind, Value) or dataclasses.is_dataclass(kind))


@functools.cache
def _reader(kind: Any) -> tuple[str, Callable[[Any], Any] | None, bool]:
    """The name of a kind, what gives the parts of its objects if they have any, and `_has_identity`."""
    name = f"{kind.__module__}:{kind.__name__}"
    if kind in _CONTAINERS.values():
        return kind.__name__, iter, False
    if kind is dict:
        return "dict", lambda x: (*x, *x.values()), False
    if kind is Const:
        return "const", operator.attrgetter("type", "value"), False
    if issubclass(kind, enum.Enum):
        return name, lambda x: (x.name,), False
    if not (issubclass(kind, Value | tuple) or dataclasses.is_dataclass(kind)):
        return name, None, False
    fields = _fields(kind)
    parts = operator.attrgetter(*fields) if fields[1:] else lambda x: [getattr(x, f) for f in fields]
    return name, parts, _has_identity(kind)


def _leaf(x: Any) -> tuple[Any, ...]:
    x = x.item() if isinstance(x, np.generic) else x
    if isinstance(x, np.dtype):
        return "dtype", x.name
    if isinstance(x, bytes):
        return "bytes", base64.b64encode(x).decode()
    if isinstance(x, float):
        return "float", repr(x)
    if x is None or type(x) in (bool, int, str):
        return type(x).__name__, x
    if callable(x):
        return ("function",)
    raise TypeError(f"A {type(x).__name__} cannot be encoded.")


class Table:
    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._rows: list[Any] = []
        self._by_id: dict[int, int] = {}
        self._by_row: dict[tuple[Any, ...], int] = {}
        self._unread: list[int] = []
        self._alive: list[Any] = []  # so that no other object takes their ids

    def encode(self, x: Any) -> bytes:
        """The rows that `x` adds."""
        start, root, number = len(self._rows), self._number(x), self._number
        while self._unread:
            y = self._objects[k := self._unread.pop()]
            name, parts, _ = _reader(y.__class__)
            self._rows[k] = (name, *map(number, parts(y)))
        return json.dumps([root, self._rows[start:]], separators=(",", ":"), check_circular=False).encode()

    def _number(self, x: Any) -> int:
        if (number := self._by_id.get(id(x))) is not None:
            return number
        name, parts, has_identity = _reader(x.__class__)
        row = None
        if has_identity:
            self._unread.append(len(self._rows))
        elif parts is None:
            row = _leaf(x)
        else:
            numbers = map(self._number, parts(x))
            row = (name, *(sorted(numbers) if name in ("set", "frozenset") else numbers))
        number = len(self._rows)
        if row is not None and row[0] not in ("function", "list", "set", "dict"):
            number = self._by_row.setdefault(row, number)
        if number == len(self._rows):
            self._rows.append(row)
            self._objects.append(x)
        else:
            self._alive.append(x)
        self._by_id[id(x)] = number
        return number

    def decode(self, text: bytes) -> Any:
        """What gave `text`, when it was encoded by a table like this one."""
        (root, rows), objects, blank = json.loads(text), list(self._objects), []
        at = objects.__getitem__
        for name, *parts in rows:
            if (leaf := _LEAVES.get(name)) is not None:
                objects.append(leaf(parts[0]))
            elif (build := _builder(name)) is not None:
                objects.append(build(list(map(at, parts))))
            else:
                objects.append(x := object.__new__(_class(name)))
                blank.append((x, parts))
                if isinstance(x, Value):
                    x.op = None
        for x, parts in blank:
            _fill(x, map(at, parts))
        for x, _ in blank:
            for result in x.results if isinstance(x, Op) else ():
                result.op = x
        return objects[root]


_LEAVES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("NoneType", "bool", "int", "str"), lambda x: x),
    "float": float,
    "dtype": _DTYPES.__getitem__,
    "bytes": base64.b64decode,
}


@functools.cache
def _class(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not module.startswith("loopax._src."):
        raise ValueError(f"{name} is not a class of loopax.")
    return getattr(sys.modules[module], attribute)


def _fill(x: Any, parts: Any) -> Any:
    for field, part in zip(_fields(x.__class__), parts, strict=True):
        object.__setattr__(x, field, part)
    return x


@functools.cache
def _builder(name: str) -> Callable[[list[Any]], Any] | None:
    """What makes an object of its parts. None for one with an identity, whose parts may come later."""
    if name in _CONTAINERS:
        return _CONTAINERS[name]
    if name == "dict":
        return lambda parts: dict(zip(parts, parts[len(parts) // 2 :], strict=False))
    if name == "const":
        return lambda parts: Const(*parts)
    kind = _class(name)
    if issubclass(kind, enum.Enum):
        return lambda parts: kind[parts[0]]
    if issubclass(kind, tuple):
        return kind._make
    return None if _has_identity(kind) else lambda parts: _fill(object.__new__(kind), parts)
