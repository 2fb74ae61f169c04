"""The IR's data: values, blocks and programs. `ops.py` has the kinds of op."""

from __future__ import annotations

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
    """The type of a flat array. Shapes and views exist only in the frontend."""

    dtype: DType
    size: int
    kind: Literal["in", "out", "local"]

    @property
    def index_type(self) -> DType:
        return dtypes.index_type(self.size)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


Type = DType | Buffer


class Value:
    """A scalar or a buffer. `op` defines it, unless it is a parameter or a constant."""

    __slots__ = ("op", "type")

    def __init__(self, type_: Type) -> None:
        self.type = type_
        self.op: Op | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype if isinstance(self.type, Buffer) else self.type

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
    """A number, rounded or wrapped to its dtype. Equal constants are the same value."""

    __slots__ = ("_key", "value")

    def __init__(self, dtype: DType, value: Any) -> None:
        super().__init__(dtype)
        self.value: Any
        if dtypes.is_float(dtype):
            with np.errstate(over="ignore"):
                self.value = float(dtype.type(float(value)))
        elif dtype == dtypes.BOOL:
            self.value = bool(value)
        else:
            low, high = dtypes.bounds(dtype)
            self.value = (int(value) - low) % (high - low + 1) + low
        self._key = (dtype, repr(self.value))  # the text tells -0.0 from 0.0, and equates NaNs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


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
        for region in self.regions:
            yield from region.walk()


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


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Ops in order. They see the values of the blocks around them."""

    params: tuple[Value, ...]
    ops: tuple[Op, ...]
    yields: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones too, in program order."""
        pending = list(reversed(self.ops))
        while pending:
            op = pending.pop()
            yield op
            for region in reversed(op.regions):
                pending.extend(reversed(region.ops))

    def find(self, *classes: type[SomeOp]) -> Iterator[SomeOp]:
        """The ops of these classes, nested ones too."""
        return (op for op in self.walk() if isinstance(op, classes))

    def has(self, *classes: type[Op]) -> bool:
        return any(True for _ in self.find(*classes))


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
