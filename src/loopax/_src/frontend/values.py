"""What a Python name can hold while a kernel is traced.

Whatever is known at trace time is held as the Python object itself, and is called static. Tuples and
other pytrees hold any of these.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError, Location
from loopax._src.frontend import classes


class Dynamic:
    """A value that only the running kernel knows."""

    def __bool__(self) -> bool:
        raise KernelError("Python cannot branch on a run-time value here.", "Decorate it with loopax.kernel.")

    def describe(self) -> str:
        """Names it in a message, in the user's terms."""
        return "an iterator"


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

    @property
    def may_change(self) -> bool:
        return self in (Access.MUTABLE, Access.MIXED)


@dataclass(frozen=True)
class Length:
    """The length of an axis, where only the running kernel knows it."""

    value: ir.Value
    most: int = field(compare=False)


Extent = int | Length
Shape = tuple[Any, ...]
"""Of extents."""

Int = ir.Value | int
"""A position, an offset or a stride. A constant is a Python integer, and a value has the dtype `cx.index`."""

Index = Sequence[Int]

Element = Any
"""An IR value, or a tuple of two for a complex number or a key."""

At = Callable[[Index], Element]
"""Emits the ops that compute the element at an index."""


def most(n: Extent) -> int:
    return n if isinstance(n, int) else n.most


def is_known(shape: Sequence[Extent]) -> bool:
    return not any(isinstance(n, Length) for n in shape)


def capacity(shape: Sequence[Extent]) -> int:
    """The most elements that an array of `shape` can have."""
    return math.prod(map(most, shape))


@dataclass(frozen=True, eq=False)
class Place:
    """A point of the program that can be written to later. See `Context.reserve`."""

    scope: ir.Scope
    slot: ir.Slot
    writes: int  # how many came before it
    trips: int  # how often it runs


@dataclass(eq=False)
class Expression:
    """How to compute an array that is in no memory yet. See Note [Lazy arrays] in arrays/lazy.py."""

    at: At
    operands: Sequence[Array] = ()  # all that `at` reads
    cost: int = 0  # of an element, roughly in cycles
    is_elementwise: bool = False  # `at` reads its operands only at its own index
    is_copy: bool = False  # and it only converts what it reads
    guards: Sequence[Place] = ()  # see Note [Checks of lazy arrays]
    depth: int = 0  # of the expressions beneath it
    evaluations: int = 0  # how many elements the running kernel has been told to compute
    emitted: dict[tuple[Any, ...], Element] = field(default_factory=dict)  # by scope and index
    inlined: list[tuple[ir.Value, int, Index]] = field(default_factory=list)  # those that took ops, by part
    order: Sequence[int] | None = None  # of its axes in memory
    array: Array = field(init=False)
    place: Place = field(init=False)


clock = itertools.count()
"""Orders storages by age."""


@dataclass(eq=False)
class Storage:
    """What the views of one array share: a buffer, or the expression that can fill one."""

    type: ir.Buffer
    scope: ir.Scope
    buffer: ir.Value | None
    expression: Expression | None = None
    made: tuple[Shape, tuple[Int, ...]] | None = None  # the shape and the strides of a new array
    # Where paths meet, the storage that it is on each path, or None if unknown. See Note [Aliases].
    sources: Sequence[Storage | None] | None = ()
    meeting: object = None
    birth: int = field(default_factory=lambda: next(clock))
    copy_statement: str | None = None  # what would give a writable copy, in the first words that named it
    # For aliases.py: what it would share memory with in Python, and whether `+=` made it.
    origins: set[Array] | None = None
    is_update: bool = False


@dataclass(frozen=True, eq=False)
class Array(Dynamic):
    """A strided view of a storage. Offset and strides count scalars, of which a complex number has two."""

    shape: Shape
    dtype: Any
    storage: Storage
    offset: Int
    strides: tuple[Int, ...]
    access: Access
    at: At | None = None  # how a view finds its elements in the array that it came from, until that is stored
    guards: Sequence[Place] = ()  # see Note [Checks of lazy arrays]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, or its bound."""
        return capacity(self.shape)


@dataclass(frozen=True, eq=False)
class Flat(Array):
    """`base.flat`. Where no view can follow `base`, the fields are those of a read-only copy."""

    base: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stack(Dynamic):
    """A list in memory, with a count and columns or else an index in a pool. See Note [Lists]."""

    count: Array | None
    columns: tuple[Array, ...]
    index: Num | None
    family: Any = field(metadata={"static": True})

    cls = list

    def describe(self) -> str:
        return "a list"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pointer(Dynamic):
    """An object in memory. See Note [Pools] in pools.py."""

    index: Num
    family: Any = field(metadata={"static": True})

    @property
    def cls(self) -> type:
        return self.family.cls

    def describe(self) -> str:
        return describe_object(self.cls)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Maybe(Dynamic):
    """`value` where `flag` holds, and otherwise None."""

    flag: Any
    value: Any

    @classmethod
    def of(cls, x: Any) -> Maybe:
        if isinstance(x, Maybe):
            return x
        return cls(Num(ir.FALSE, weak=True), DEAD) if x is None else cls(Num(ir.TRUE, weak=True), x)

    def given(self, b: ir.Builder) -> Any:
        """The value, for a use that fails on None."""
        b.check(self.flag.value, ir.Failure("TypeError", ("this value is None",)))
        return self.value

    def describe(self) -> str:
        return f"{describe(self.value)} or None"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Total(Dynamic):
    """A sum of arrays that began as 0. See Note [Totals] in zeros.py."""

    flag: Any
    value: Array

    @classmethod
    def of(cls, x: Total | Array) -> Total:
        return x if isinstance(x, Total) else cls(Num(ir.TRUE, weak=True), x)

    def given(self, b: ir.Builder) -> Array:
        text = "no array was added to this total, so it has no shape; start it with np.zeros"
        b.check(self.flag.value, ir.Failure("ValueError", (text,)))
        return self.value

    def describe(self) -> str:
        return describe(self.value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Word(Dynamic):
    """One of some strings, by its position in `cx.words`. It can be printed and compared."""

    position: Any

    def describe(self) -> str:
        return "a string that depends on the path taken"


@dataclass(eq=False)
class Message(Opaque):
    """An f-string with run-time values, which `raise` and `assert` can take."""

    parts: Sequence[Any]

    def describe(self) -> str:
        return "a string with run-time values"

    def refusal(self) -> KernelError:
        return KernelError(
            "A string with run-time values can be kept only for `raise` or `assert`.",
            "Write it in the call of `print`, or keep the values in variables until then.",
        )


@dataclass(eq=False)
class Member(Opaque):
    """The member of an enum that has a run-time position in it. An `IntEnum`'s is just a number."""

    cls: Any
    position: Any

    def describe(self) -> str:
        return f"a member of {self.cls.__name__}"


@dataclass(frozen=True, eq=False)
class Walk:
    """Marks a list that something is running over, with a count that it has taken already."""

    container: Any
    site: Hashable


@dataclass(frozen=True, eq=False)
class Unset:
    """What a name holds when it has no one value. Only reading it is an error."""

    problem: str  # follows the name in a sentence
    fix: str
    location: Location | None = None
    sites: frozenset[Hashable] = frozenset()  # of the objects that, if they lay in memory, would give it one


class Missing(Unset):
    """Unset because some path does not assign it. See Note [Unset variables] in frame.py."""


DEAD: Any = object()
"""What a path holds when it never reaches the meeting point. It merges with anything."""


class Unreachable(Exception):
    """Evaluation met a call that always raises, so this path ends."""


def is_number(x: Any) -> bool:
    return isinstance(x, Num | int | float)


def has_pairs(x: Any) -> bool:
    """Whether `x` is a complex number, a key, or an array of either."""
    return isinstance(x, Pair) or (isinstance(x, Array) and x.dtype not in dtypes.KINDS)


def is_static(x: Any) -> bool:
    """Whether no run-time value is in `x`, however deep."""
    return not any(isinstance(part, Dynamic | jax.core.Tracer) for part in classes.within(x))


def static_int(x: Any) -> int | None:
    """The value of an integer that is known at trace time."""
    if isinstance(x, Num) and isinstance(x.value, ir.Const) and dtypes.is_int(x.dtype):
        return int(x.value.value)
    return x if isinstance(x, int) else None


def extents_of(x: Any) -> Shape:
    return x.shape if isinstance(x, Array) else ()


def is_ragged(x: Any) -> bool:
    """Whether `x` is an array with a run-time length."""
    return not is_known(extents_of(x))


def shape_of(x: Any) -> tuple[int, ...]:
    """The shape, which must be static."""
    if is_ragged(x):
        raise needs_static_shape("This operation")
    return extents_of(x)


def needs_static_shape(what: str) -> KernelError:
    return KernelError(
        f"{what} needs a static shape, but the length of this array is known only at run time.",
        "Loop over its elements, or slice with a fixed length, as in x[i:i + 3] or from static_argnames.",
    )


KEEP_IN_NUMBA = "Or keep this function in Numba, and call it with loopax.numba_call."


def describe_object(cls: type) -> str:
    cls = getattr(cls, "stands_for", cls)
    is_container = cls.__module__ in ("builtins", "collections")
    return f"a {cls.__name__}" if is_container else f"an object of type {cls.__name__}"


def describe(x: Any) -> str:
    """Names `x` in an error message."""
    if is_ragged(x):
        return f"a {x.ndim}-d array of {x.dtype} with a run-time length"
    if isinstance(x, Array):
        return f"an array of {x.dtype} with shape {x.shape}"
    if isinstance(x, Num):
        return f"a scalar of {x.dtype}"
    if isinstance(x, Pair):
        return "a random key" if isinstance(x, Key) else "a complex number"
    if isinstance(x, tuple | list):
        return f"a {type(x).__name__} of {len(x)}"
    if isinstance(x, enum.Enum):
        return f"{type(x).__name__}.{x.name}"
    if x is None or isinstance(x, int | float | str):
        return repr(x)
    if isinstance(x, Dynamic):
        return x.describe()
    return f"the function `{x.__name__}`" if inspect.isroutine(x) else describe_object(type(x))
