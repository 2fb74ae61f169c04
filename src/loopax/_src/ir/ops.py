"""The kinds of op, beside the elementwise `Apply`. `verify.py` says which of them each stage allows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from loopax._src.base import limits
from loopax._src.base.errors import Location
from loopax._src.ir.core import FOREVER, TRUE, Block, Const, Op, Value

# Memory


@dataclass(frozen=True, slots=True, eq=False)
class Alloc(Op):
    """A new local array. If `used` is given, nothing reaches past so many elements, until it grows."""

    buffer: Value
    zeroed: bool
    used: Value | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return () if self.used is None else (self.used,)

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.buffer,)


@dataclass(frozen=True, slots=True, eq=False)
class Grow(Op):
    """Gives an unbounded local at least `used` elements. It keeps those that it has."""

    buffer: Value
    used: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.buffer, self.used)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.buffer,)


@dataclass(frozen=True, slots=True, eq=False)
class Size(Op):
    """How many elements an unbounded local has."""

    buffer: Value
    result: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.buffer,)

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.buffer,)


@dataclass(frozen=True, slots=True, eq=False)
class Export(Op):
    """The address of a copy of a local's first `count` elements, from `malloc`. See Note [Open results]."""

    buffer: Value
    count: Value
    result: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.buffer, self.count)

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.buffer,)


@dataclass(frozen=True, slots=True, eq=False)
class Load(Op):
    """The index is in range: the frontend checks it first."""

    buffer: Value
    index: Value
    result: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.buffer, self.index)

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.buffer,)


@dataclass(frozen=True, slots=True, eq=False)
class Store(Op):
    """With `combine`, it is an update: the element becomes `combine(element, value)`."""

    buffer: Value
    index: Value
    value: Value
    combine: str | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.buffer, self.index, self.value)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.buffer,)


Access = Load | Store


@dataclass(frozen=True, slots=True, eq=False)
class Copy(Op):
    """Fills all of `target` with the elements of another buffer from `start` on, converted to its dtype."""

    target: Value
    source: Value
    start: int = 0

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.target, self.source)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.target,)

    @property
    def is_whole(self) -> bool:
        return self.target.buffer.size == self.source.buffer.size


class Matrix(NamedTuple):
    """A strided view of a buffer. Its integers count elements, and may be known only at run time."""

    buffer: Value
    offset: Value
    strides: tuple[Value, Value]
    shape: tuple[Value, Value]

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.buffer, self.offset, *self.strides, *self.shape)

    @property
    def T(self) -> Matrix:
        return self._replace(strides=self.strides[::-1], shape=self.shape[::-1])

    def rename(self, new: Callable[[Value], Value]) -> Matrix:
        buffer, offset, row_stride, column_stride, rows, columns = map(new, self.values)
        return Matrix(buffer, offset, (row_stride, column_stride), (rows, columns))


@dataclass(frozen=True, slots=True, eq=False)
class Product(Op):
    """`target = left @ right`, or `+=` if it `adds`. All have one dtype, and `target` overlaps no factor.

    Note [Order of sums] in reductions.py says how it rounds.
    """

    target: Matrix
    left: Matrix
    right: Matrix
    adds: bool = False

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.target.values, *self.left.values, *self.right.values)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.left.buffer, self.right.buffer)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.target.buffer,)

    def rename(self, new: Callable[[Value], Value]) -> Product:
        target, left, right = (x.rename(new) for x in (self.target, self.left, self.right))
        return Product(target, left, right, self.adds, location=self.location)


@dataclass(frozen=True, slots=True, eq=False)
class Transfer(Op):
    """Moves each lane's row between `buffer` and a local whose lanes are interleaved.

    In a map, the row starts at `start + stride * counter`. Otherwise it is the lane's own item.
    """

    local: Value
    buffer: Value
    start: Value
    inward: bool
    stride: int = 0

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.local, self.buffer, self.start)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.buffer if self.inward else self.local,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.local if self.inward else self.buffer,)


# Control


@dataclass(frozen=True, slots=True)
class Failure:
    """What a failed check reports: its values go between the pieces of `text`."""

    error: str
    text: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Check(Op):
    """Unless `ok`, the item ends here."""

    ok: Value
    failure: Failure
    values: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.ok, *self.values)


@dataclass(frozen=True, slots=True, eq=False)
class Print(Op):
    """Sends the bytes of its values to Python. Then `show`, if it has one, takes all that have been sent.

    See Note [Printing] in primitive/printing.py.
    """

    values: tuple[Value, ...]
    show: Callable[[bytes], None] | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.values


@dataclass(frozen=True, slots=True, eq=False)
class If(Op):
    """Its `outputs` are what the chosen block yields."""

    condition: Value
    then: Block
    other: Block
    outputs: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.condition,)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs

    @property
    def regions(self) -> tuple[Block, ...]:
        return (self.then, self.other)

    @property
    def merges(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each result, with what the two blocks yield for it."""
        return zip(self.outputs, self.then.yields, self.other.yields, strict=True)


@dataclass(frozen=True, slots=True)
class Origin:
    """The `for` or `while` statement that a loop or a map comes from."""

    location: Location | None
    is_prange: bool = False
    variables: tuple[str, ...] = field(default=(), compare=False)  # those that the loop assigns
    reason: str = field(default="", compare=False)  # why its iterations must run in order
    is_tested: bool = field(default=False, compare=False)  # they need not, if a run-time test passes
    is_fallback: bool = field(default=False, compare=False)  # it runs only where such a test has failed
    joined: tuple[Origin, ...] = field(default=(), compare=False)  # other loops that the same map stands for

    @staticmethod
    def of_all(origins: Iterable[Origin | None]) -> Origin | None:
        """For a map that several have become."""
        known = [x for origin in origins if origin for x in (origin, *origin.joined)]
        return replace(known[0], joined=tuple(known[1:])) if known else None


@dataclass(frozen=True, slots=True, eq=False)
class Repeat(Op):
    """What loops and maps share: `body` runs at most `count` times, and takes the counter first."""

    count: Value
    inits: tuple[Value, ...]
    body: Block
    outputs: tuple[Value, ...]
    bound: int | None = field(kw_only=True, default=None)  # on a count that is not a constant
    origin: Origin | None = field(kw_only=True, default=None)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs

    @property
    def regions(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def counter(self) -> Value:
        return self.body.params[0]

    @property
    def static_count(self) -> int | None:
        return self.count.value if isinstance(self.count, Const) and self.count != FOREVER else None

    @property
    def most(self) -> int | None:
        """The most iterations that it can run, if that is known."""
        return self.bound if self.static_count is None else self.static_count

    @property
    def is_open(self) -> bool:
        """Whether it has no bound that memory could be set aside for."""
        return self.static_count is None and (self.bound is None or self.bound > limits.LARGEST_BOUND)

    @property
    def is_counted(self) -> bool:
        """Whether it runs for its whole count."""
        return True


class Carry(NamedTuple):
    init: Value
    param: Value
    next: Value
    result: Value


class Sorting(NamedTuple):
    """Marks the loop of a radix sort, so that a GPU may use XLA's sort in its place.

    The loop touches only unsigned words and a signed order, each two rows of `capacity`. It sorts the `first`
    row of the order stably, by that of the words, and moves it to the other row in each of its `passes`.
    """

    first: int
    passes: int
    capacity: int


@dataclass(frozen=True, slots=True, eq=False)
class Loop(Repeat):
    """The body is (i, *carries) -> (go, *carries). It runs for i = 0, 1, ... while i < count and go.

    A `reverse` loop counts down from count - 1, and its go is always true.
    """

    go: Value
    reverse: bool = False
    label: int | None = None  # shared with its reversal, until the tape is laid out
    sorting: Sorting | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.count, self.go, *self.inits)

    @property
    def again(self) -> Value:
        return self.body.yields[0]

    @property
    def carries(self) -> list[Carry]:
        return list(map(Carry, self.inits, self.body.params[1:], self.body.yields[1:], self.outputs))

    @property
    def is_counted(self) -> bool:
        return self.go == TRUE and self.again == TRUE


class Reduction(NamedTuple):
    kind: str
    init: Value
    term: Value
    result: Value


@dataclass(frozen=True, slots=True)
class Spreading:
    """How a map is spread over the machine."""

    lanes: int = 1
    threads: bool = False
    mask_bits: int = 1  # as in a `Schedule`
    cycles: int = 1  # a rough cost of one group of lanes


@dataclass(frozen=True, slots=True, eq=False)
class Map(Repeat):
    """A loop whose iterations may run in any order, or at once. The body is (i) -> (a term for each kind).

    Note [Maps]. No iteration loads or stores an element that another one writes, and locals that the body
    allocates are private to an iteration. Iterations may update one element, if all use the same `combine`.
    If several fail, the failure of the first counts.

    Each result combines its init and its terms, as `reductions.py` describes. `width` fixes the order of
    float sums and products. It is chosen in `prepare`, unless it is 1, which asks for Python's order.
    """

    kinds: tuple[str, ...]
    width: int | None = field(kw_only=True, default=None)
    spreading: Spreading | None = field(kw_only=True, default=None)

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.count, *self.inits)

    @property
    def reductions(self) -> list[Reduction]:
        return list(map(Reduction, self.kinds, self.inits, self.body.yields, self.outputs))


@dataclass(frozen=True, slots=True, eq=False)
class Function(Op):
    """Defines code for `Call` to run. The body sees the values around it, and its own `name`.

    One that `is_recursive` has one call from outside, which follows it. Any other is called from later ops of
    the same block, or from their branches and functions, but not from their loops. See Note [Calls].
    """

    name: Value
    body: Block
    is_recursive: bool

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.name,)

    @property
    def regions(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, slots=True, eq=False)
class Call(Op):
    """Its `outputs` are what the function's body yields."""

    name: Value
    args: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.name, *self.args)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs

    @property
    def function(self) -> Function:
        assert isinstance(self.name.op, Function)
        return self.name.op

    @property
    def merges(self) -> Iterator[tuple[Value, Value]]:
        """Each parameter with its argument, and each output with what the body yields for it."""
        body = self.function.body
        return zip((*body.params, *self.outputs), (*self.args, *body.yields), strict=True)


# Derivatives


@dataclass(frozen=True, slots=True, eq=False)
class Push(Op):
    """Writes a record to the tape. The `Pop` with the same label reads it."""

    label: int
    values: tuple[Value, ...]
    most: int = 1  # of these records, on the tape at once
    # It repeats another push with this label, whose values tell what is alike in all lanes.
    is_rerun: bool = False
    is_metered: bool = False  # so `most` is a guess: see Note [Meters] in autodiff/tape/budget.py

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.values


@dataclass(frozen=True, slots=True, eq=False)
class Pop(Op):
    label: int
    values: tuple[Value, ...]

    @property
    def results(self) -> tuple[Value, ...]:
        return self.values


@dataclass(frozen=True, eq=False)
class CustomRule:
    """It has one of two functions, each of which traces a program. Only float outputs take part."""

    name: str
    # Takes the positions of the inputs that move. (*inputs, *outputs, *their tangents, *output tangents)
    jvp: Callable[[tuple[int, ...]], Any] | None = None
    # (*residuals, *output cotangents, *cotangents of the other inputs)
    transpose: Callable[[], Any] | None = None
    residuals: int = 0
    # May stand beside `jvp`. Takes the positions of the linear inputs, and gives `transpose`'s program.
    flip: Callable[[tuple[int, ...]], Any] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Custom(Op):
    """A call with a derivative rule of its own. `body` reads the `inputs` and writes the `outputs`.

    Note [Custom rules]. A call whose derivative JAX defines stays a `Custom` until nothing can differentiate
    it again. Its buffers are whole inputs or fresh locals. Forward mode leaves the body as it is, and inlines
    the rule's program beside it, where further calls are `Custom` again.

    The tangent of a `custom_vjp` function may be known only by its transpose. That op never runs forwards.
    Its first inputs are the residuals, and the stores that fill them come after it, so that the backward
    sweep, which repeats those stores, has them by the time it gets to the op. A call with a `flip`
    rule becomes such an op when it is transposed.
    """

    rule: CustomRule
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    body: Block

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def regions(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.operands
