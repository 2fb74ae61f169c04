"""What a Python name can hold while a kernel is traced.

Whatever is known at trace time is held as the Python object itself, and is called static. Tuples and
other pytrees hold any of these.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError, Location


class Dynamic:
    """A value that only the running kernel knows."""

    def __bool__(self) -> bool:
        raise KernelError("Python cannot branch on a run-time value here.", "Decorate it with loopax.kernel.")


@dataclass(frozen=True, eq=False)
class Num(Dynamic):
    """A scalar. A weak one stands for a Python number, and gives way to the dtype of its partner.

    `span` bounds a weak integer that can only be one of some literals. `python` marks a float from `math`. It
    keeps the precision of its argument, so it is not weak, but its comparisons give Python's bools.
    """

    value: ir.Value
    weak: bool = False
    span: tuple[int, int] | None = None
    python: bool = False

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Pair(Dynamic):
    """A scalar of two numbers. See pairs.py."""

    first: Any
    second: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Complex(Pair):
    """A real and an imaginary part. Those of a literal are Python floats."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Key(Pair):
    """The two words of a Threefry key."""


class Opaque(Dynamic):
    """Holds IR values that cannot be merged, so it is of use only in the `scope` that made it."""

    scope: ir.Scope | None = None


class Access(enum.Enum):
    INPUT = enum.auto()  # an argument, or a closed-over array
    FROZEN = enum.auto()  # a local that is immutable, as JAX's arrays are
    MUTABLE = enum.auto()
    MIXED = enum.auto()  # mutable on some paths only


@dataclass(frozen=True, eq=False)
class Array(Dynamic):
    """A strided view of a buffer. Offset and strides count elements, in the buffer's index type."""

    ref: ir.Value
    offset: ir.Value
    strides: tuple[ir.Value, ...]
    shape: tuple[int, ...]
    access: Access
    element: Any = None  # the dtype, where it is not the buffer's: see pairs.py

    @property
    def dtype(self) -> DType:
        return self.ref.dtype if self.element is None else self.element

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Length:
    """The length of an axis, where only the running kernel knows it."""

    value: ir.Value
    most: int = field(compare=False)


Extent = int | Length
Extents = tuple[Extent, ...]


@dataclass(frozen=True, eq=False)
class Window(Dynamic):
    """The leading part of each axis of `array`, whose other elements may not exist."""

    array: Array
    shape: Extents

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def access(self) -> Access:
        return self.array.access


@dataclass(frozen=True, eq=False)
class Formula(Dynamic):
    """An array that is in no memory: `at` emits the ops for the element at an index."""

    shape: Extents
    dtype: DType
    at: Callable[[Any], Any]
    reads: tuple[Array, ...]


Ragged = Window | Formula
"""An array with a `Length`. See Note [Ragged arrays] in ragged.py."""

AnyArray = Array | Ragged


@dataclass(frozen=True, eq=False)
class Unset:
    """What a name holds when it has no one value. Only reading it is an error."""

    problem: str  # follows the name in a sentence
    fix: str
    location: Location | None = None


class Unreachable(Exception):
    """Evaluation met a call that always raises, so this path ends."""


def is_number(x: Any) -> bool:
    return isinstance(x, Num | int | float)


def has_pairs(x: Any) -> bool:
    """Whether `x` is a complex number, a key, or an array of either."""
    return isinstance(x, Pair) or (isinstance(x, AnyArray) and x.dtype not in dtypes.KINDS)


def is_static(x: Any) -> bool:
    return not any(isinstance(leaf, Dynamic | jax.core.Tracer) for leaf in jax.tree.leaves(x))


def static_int(x: Any) -> int | None:
    """The value of an integer that is known at trace time."""
    if isinstance(x, Num) and isinstance(x.value, ir.Const) and dtypes.is_int(x.dtype):
        return int(x.value.value)
    return x if isinstance(x, int) else None


def extents_of(x: Any) -> Extents:
    return x.shape if isinstance(x, AnyArray) else ()


def shape_of(x: Any) -> tuple[int, ...]:
    """The shape, which must be static."""
    if isinstance(x, Ragged):
        raise needs_static_shape("This operation")
    return x.shape if isinstance(x, Array) else ()


def needs_static_shape(what: str) -> KernelError:
    return KernelError(
        f"{what} needs a static shape, but the length of this array is known only at run time.",
        "Loop over its elements, or slice with a fixed length, as in x[i:i + 3] or from static_argnames.",
    )


def describe(x: Any) -> str:
    """Names `x` in an error message."""
    if isinstance(x, Array):
        return f"an array of {x.dtype} with shape {x.shape}"
    if isinstance(x, Ragged):
        return f"a {len(x.shape)}-d array of {x.dtype} with a run-time length"
    if isinstance(x, Num):
        return f"a scalar of {x.dtype}"
    if isinstance(x, Pair):
        return "a random key" if isinstance(x, Key) else "a complex number"
    if isinstance(x, tuple | list):
        return f"a {type(x).__name__} of {len(x)}"
    if x is None or isinstance(x, int | float | str):
        return repr(x)
    return f"an object of type {type(x).__name__}"
