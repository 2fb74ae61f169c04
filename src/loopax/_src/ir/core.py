"""The IR's data: values, blocks and programs. `ops.py` has the kinds of op."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import Location

if TYPE_CHECKING:
    from loopax._src.ir.ops import Origin


@dataclass(frozen=True, slots=True)
class Buffer:
    """The type of a flat array. Shapes and views exist only in the frontend.

    A local with a `capacity` is unbounded: see Note [Unbounded locals] in growth.py.
    """

    dtype: DType
    size: int
    kind: Literal["in", "out", "local"]
    capacity: int | None = None

    @property
    def is_unbounded(self) -> bool:
        return self.capacity is not None

    @property
    def index_type(self) -> DType:
        return dtypes.index_type(self.size)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


Type = DType | Buffer


class Value:
    """A scalar or a buffer. `op` defines it, unless it is a parameter or a constant."""

    __slots__ = ("dtype", "op", "type")

    def __init__(self, type_: Type) -> None:
        self.type = type_
        self.dtype: DType = type_.dtype if isinstance(type_, Buffer) else type_
        self.op: Op | None = None

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.type, Buffer)
        return self.type

    @property
    def is_buffer(self) -> bool:
        return isinstance(self.type, Buffer)

    def made_by(self, *kinds: str) -> Apply | None:
        """The op that defines this value, if it is elementwise and of one of these kinds."""
        return self.op if isinstance(self.op, Apply) and self.op.kind in kinds else None


class Const(Value):
    """A number, rounded or wrapped to its dtype. Equal constants are the same object."""

    __slots__ = ("__weakref__", "value")
    value: Any

    def __new__(cls, dtype: DType, value: Any) -> Const:
        return _whole(dtype, value) if type(value) is int else _constant(dtype, value)

    def __init__(self, dtype: DType, value: Any) -> None:
        """`__new__` has done it all."""


_constants: weakref.WeakValueDictionary[tuple[DType, str], Const] = weakref.WeakValueDictionary()
_constants_lock = threading.RLock()


def _constant(dtype: DType, value: Any) -> Const:
    if dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            value = float(dtype.type(float(value)))
    elif dtype == dtypes.BOOL:
        value = bool(value)
    else:
        low, high = dtypes.bounds(dtype)
        value = (int(value) - low) % (high - low + 1) + low
    new = object.__new__(Const)
    Value.__init__(new, dtype)
    new.value = value
    with _constants_lock:  # the text tells -0.0 from 0.0, and equates NaNs
        return _constants.setdefault((dtype, repr(value)), new)


_whole = functools.lru_cache(maxsize=4096)(_constant)


class Undef(Value):
    """Stands in for a value on a path that never uses it, so any value will do."""

    __slots__ = ()


TRUE, FALSE = Const(dtypes.BOOL, True), Const(dtypes.BOOL, False)

FOREVER = Const(dtypes.INT64, 2**63 - 1)
"""The count of a loop that only its condition ends."""


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """The base of ops. Each kind has fields of its own, and lists them here for general passes."""

    location: Location | None = field(kw_only=True, default=None)

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @property
    def results(self) -> tuple[Value, ...]:
        return ()

    @property
    def regions(self) -> tuple[Block, ...]:
        return ()

    @property
    def reads(self) -> tuple[Value, ...]:
        """The buffers whose contents it uses, apart from what its regions do."""
        return ()

    @property
    def writes(self) -> tuple[Value, ...]:
        """The buffers that it changes, apart from what its regions do."""
        return ()

    def inner(self) -> Iterator[Op]:
        """The ops of its regions, nested ones too."""
        return itertools.chain.from_iterable(map(Block.walk, self.regions))


@dataclass(frozen=True, slots=True, eq=False)
class Apply(Op):
    """One of the pure ops in `elementwise.py`."""

    kind: str
    args: tuple[Value, ...]
    result: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.args

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)


SomeOp = TypeVar("SomeOp", bound=Op)


@dataclass(frozen=True, eq=False)
class Block:
    """Ops in order. They see the values of the blocks around them."""

    params: tuple[Value, ...]
    ops: tuple[Op, ...]
    yields: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones too, in program order."""
        return iter(self._all)

    @functools.cached_property
    def _all(self) -> list[Op]:
        found = []
        for op in self.ops:
            found.append(op)
            for region in op.regions:
                found += region._all
        return found

    @functools.cached_property
    def _classes(self) -> set[type[Op]]:
        return set(map(type, self._all))

    def find(self, *classes: type[SomeOp]) -> Iterator[SomeOp]:
        """The ops of these classes, nested ones too."""
        return iter([op for op in self._all if isinstance(op, classes)] if self.has(*classes) else ())

    def has(self, *classes: type[Op]) -> bool:
        return any(issubclass(found, classes) for found in self._classes)


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    """The work of one item. `indices` is its place in a `grid` of shape `extents`.

    An output is either stored once in each element, or starts as zeros and is only added to.
    """

    name: str
    params: tuple[Value, ...]
    indices: tuple[Value, ...]
    extents: tuple[int, ...]
    body: Block
    location: Location | None = None
    origins: tuple[Origin, ...] = ()  # of all the loops that the user wrote, even those that are gone
    writes_refs: bool = False

    def __repr__(self) -> str:
        return self.name
