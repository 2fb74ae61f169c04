"""The state of one trace: the builder, the operands found so far, and the limits."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError, Location
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.guesses import Guesses, Hints, Path
from loopax._src.frontend.values import (
    Access,
    Array,
    Complex,
    Key,
    Length,
    Num,
    Place,
    Storage,
    Unreachable,
    Word,
)

T = TypeVar("T")

UNBOUNDED = 2**100
"""Stands for the turns of a loop in the kernel's own code, which may write to anything."""


class Callee(NamedTuple):
    """The JAX function that is being compiled."""

    name: str = ""
    has_rule: bool = False  # a derivative rule covers these steps, so they are never differentiated


class Made(NamedTuple):
    """A container that is Python's own."""

    container: Any  # holding it keeps its id taken
    sites: frozenset[Hashable]
    path: Path


class Birth(NamedTuple):
    """Where a list in memory was made."""

    path: Path
    scope: ir.Scope
    position: int  # among the scope's ops
    trips: int


class Listing(NamedTuple):
    """An array that was put into a container."""

    storage: Storage
    field: Any
    location: Location | None


@dataclass
class Listings:
    """See Note [Arrays in containers] in listed.py."""

    sources: list[Listing] = field(default_factory=list)
    copies: list[tuple[Storage, Any]] = field(default_factory=list)  # that reads gave, with their fields
    columns: set[Storage] = field(default_factory=set)  # of which reads give views


class Helpers(NamedTuple):
    """See Note [Shared helpers] in helpers.py."""

    tallies: dict[Hashable, Any]
    functions: dict[Hashable, Any]
    bodies: set[ir.Scope]


class Context:
    def __init__(self, wide: bool, hints: Hints | None = None) -> None:
        """With `wide`, weak integers have 64 bits even if JAX's do not."""
        self.b = ir.Builder()
        self.x64: bool = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self.int = self._python_int = dtypes.INT64 if self.x64 or wide else dtypes.INT32
        self.numba = False  # the function being traced has Numba's types: see Note [Numba's integers]
        self.index = dtypes.INT64 if wide else dtypes.INT32  # it holds the size of any array
        self.float = dtypes.FLOAT64 if self.x64 else dtypes.FLOAT32
        self.operands: list[Any] = []
        self.inputs: list[ir.Value] = []
        self.refs: list[tuple[Any, Array]] = []  # each with its local: see Note [Refs] in refs.py
        self.starts: dict[Storage, ir.Value] = {}  # the input that the local of a written argument starts as
        self.axisless: set[Any] = set()  # the numbers that in NumPy are arrays with no axes
        self.rebinds_argument = False  # by `+=`, which must write in place if it is a NumPy array
        self.closed_over: list[np.ndarray] = []  # those among the operands, as they were given
        self.hints = hints or Hints()
        self.frames: list[Any] = []  # of the functions being inlined, outermost first
        self.functions: list[Any] = []  # the recursive ones that are being traced
        self.helpers = Helpers({}, {}, set())
        self.reading: Any = None  # the frame whose code is being traced, which may be a comprehension's
        self.guesses = Guesses()  # of the innermost loop that is being traced
        self.warnings: dict[tuple[str, int], str] = {}  # by file and line
        self.jaxprs: dict[Hashable, Any] = {}  # of the JAX functions traced so far
        self.callee = Callee()
        self.closed = False  # the program can take no further operands
        self.steps = 0
        self.root = self.b.scope
        self._lifted: dict[int, Any] = {}
        self._wholes: dict[int, Any] = {}  # each Ref or view of one, by the id of the whole Ref
        self.ref_views: list[Array] = []  # that `.at` gave
        self.words: list[str] = []  # the strings that paths choose between
        # See Note [Lazy arrays] in arrays/lazy.py, and Note [Aliases] in arrays/overlap.py.
        self.writes: list[Storage] = []  # in program order
        self.trips = 1  # how often the ops that are emitted now run, at most
        self.reloads: dict[ir.Value, Any] = {}  # elements that were computed, and can be loaded instead
        self.assumed_apart: list[tuple[Storage, Storage]] = []
        # See Note [Lengths] in arrays/lengths.py.
        self.lengths: dict[ir.Value, Length] = {}  # by what `len` gave for them
        self.spans: dict[ir.Value, tuple[int, int]] = {}  # of counters, and the items of static ranges
        self.bounds = ir.intervals.Bounds(self.spans)
        # See Note [Containers] in containers.py. The first three are by the id of a container.
        self.sites: dict[int, Made] = {}
        self.moved: dict[int, tuple[Any, Any]] = {}  # with the list in memory that a stale trace has for it
        self.unordered: dict[int, Any] = {}  # the dicts whose order depends on the path taken
        self.births: dict[Storage, Birth] = {}  # by the list's count
        self.listings = Listings()
        self.tables: dict[Hashable, Any] = {}  # see lookups.py
        self.copies: dict[int, tuple[Any, Any]] = {}  # lists from outside, each with its copy
        self.memos: dict[Any, Any] = {}  # for the cached functions that are running, what stands for each
        self.pools: dict[Any, Any] = {}  # by family
        self.building: list[Any] = []  # the objects in them whose constructors are running
        self.pending: list[Any] = []  # the operands of unfinished expressions and statements, and their walks
        self.generators: list[Any] = []
        self.empty_in_loops: set[Hashable] = set()  # the sites of lists that a loop has taken to stay empty
        # See Note [Short slices] in versions.py.
        self.cuts_slices = False
        self.whole_slices: set[ir.Value] = set()  # the tests that have passed

    @property
    def most_elements(self) -> int:
        """The bound of a length that has no other."""
        return limits.MOST_ELEMENTS if self.index == dtypes.INT32 else limits.MAX_LOCAL_BYTES

    @property
    def gpu_capacity(self) -> int:
        """It grows with the arrays that the kernel is given, since scratch tends to follow them."""
        given = jax.tree.leaves([*self.frames[0].env.values()]) if self.frames else ()
        sizes = [x.size for x in given if isinstance(x, np.ndarray | jax.Array) and isinstance(x.size, int)]
        largest = max([0, *sizes, *(x.buffer.size for x in self.inputs)])
        return max(limits.GPU_CAPACITY, largest, min(2 * largest, limits.LARGEST_BOUND))

    def step(self) -> None:
        self.steps += 1
        if self.steps > limits.MAX_STEPS:
            raise KernelError(
                f"This kernel is too large: over {limits.MAX_STEPS:,} operations once its calls are inlined.",
                "Turn repeated code into a loop over range(...) or an array, or split the kernel.",
            )
        if self.b.scope.depth + len(self.frames) > limits.MAX_DEPTH:
            raise KernelError(
                f"Loops, branches and calls are nested more than {limits.MAX_DEPTH} deep here.",
                "Flatten the code: a long elif chain can become a table, or a series of `if ...: return`.",
            )

    def warn(self, problem: str, fix: str) -> None:
        """Keeps a warning for the end of the trace: a line may be traced many times."""
        if (where := self.b.location) is not None:
            self.warnings.setdefault((where.file, where.line), f"{problem} Fix: {fix}")

    @contextmanager
    def typed_as(self, numba: bool) -> Iterator[None]:
        outer = self.numba, self.int
        self.numba, self.int = numba, dtypes.INT64 if numba else self._python_int
        try:
            yield
        finally:
            self.numba, self.int = outer

    @contextmanager
    def calling(self, frame: Any, numba: bool) -> Iterator[None]:
        self.frames.append(frame)
        try:
            with self.typed_as(numba):
                yield
        finally:
            self.frames.pop()

    @contextmanager
    def loop_pass(self, guesses: Guesses) -> Iterator[ir.Scope]:
        """Opens the scope for one trace of a loop's body."""
        outer, self.guesses = self.guesses, guesses
        guesses.start_pass()
        try:
            with self.b.inside() as scope, self.repeating(UNBOUNDED):
                yield scope
        finally:
            self.guesses = outer

    @contextmanager
    def compiling(self, callee: Callee) -> Iterator[None]:
        outer, self.callee = self.callee, callee
        try:
            yield
        finally:
            self.callee = outer

    @contextmanager
    def repeating(self, times: int) -> Iterator[None]:
        outer, self.trips = self.trips, self.trips * max(times, 1)
        try:
            yield
        finally:
            self.trips = outer

    @contextmanager
    def at_the_start(self) -> Iterator[None]:
        """Emits ops outside all loops and branches, before those that are open."""
        outer = self.guesses, self.trips
        self.guesses, self.trips = Guesses(), 1
        try:
            with self.b.inside(self.root):
                yield
        finally:
            self.guesses, self.trips = outer

    def reserve(self) -> Place:
        """Keeps this point of the program open, for as long as its block is."""
        self.b.scope.ops.append(slot := ir.Slot([], location=self.b.location))
        return Place(self.b.scope, slot, len(self.writes), self.trips)

    @contextmanager
    def resuming(self, place: Place) -> Iterator[None]:
        """Goes back to `place`. The ops of its own block are out of sight, since some come after it."""
        outer = self.writes, self.trips
        self.writes, self.trips = self.writes[: place.writes], place.trips
        try:
            with self.b.inside(ir.Scope(place.scope.parent)) as scope:
                self.b.location = place.slot.location
                yield
        finally:
            self.writes, self.trips = outer
        place.slot.ops.extend(scope.finish().ops)
        place.scope.defined |= scope.defined

    def lift(self, x: Any) -> Any:
        """Makes an array from outside into an operand, and a NumPy scalar into a constant."""
        if isinstance(x, np.ndarray) and x.ndim == 0:
            x = x[()]
        if isinstance(x, np.generic) and x.dtype in dtypes.KINDS:
            # NumPy makes these two without being asked, so they do not count as explicit.
            if not self.x64 and x.dtype in (dtypes.INT64, dtypes.FLOAT64):
                return x.item()
            return Num(ir.Const(x.dtype, x))
        if isinstance(x, complex | np.complex64):
            return Complex(self.lift(x.real), self.lift(x.imag))
        if not (isinstance(x, np.ndarray | jax.Array | jax.Ref) or _is_view_of_ref(x)):
            return x
        if id(x) not in self._lifted:
            lifted = (
                self._operand(x)
                if isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.Ref)
                else self._ref(x)
            )
            self._lifted[id(x)] = (x, lifted)  # holding x keeps its id taken
        return self._lifted[id(x)][1]

    def word(self, x: str | Word) -> Word:
        if isinstance(x, str) and x not in self.words:
            self.words.append(x)
        return Word(self.words.index(x)) if isinstance(x, str) else x

    def lifted(self, x: Any) -> Any:
        """The operand that `x` has become, if it has, and otherwise `x`."""
        return self._lifted.get(id(x), (x, x))[1]

    def _ref(self, ref: Any) -> Array:
        whole = ref.ref if _is_view_of_ref(ref) else ref
        if self._wholes.setdefault(id(whole), ref) is not ref:
            raise KernelError(
                "A kernel cannot take two views of one Ref, as they may overlap.",
                "Pass the Ref itself, and take its views in the kernel.",
            )
        source = self._input(ref[...])
        if id(ref) in self.hints.read_only:
            return layouts.whole(source, self.root, ref.shape, ref.dtype, Access.INPUT)
        with self.b.inside(self.root):
            buffer = self.b.alloc(source.dtype, source.buffer.size)
            self.b.copy(buffer, source, 0)
        self.refs.append((ref, layouts.whole(buffer, self.root, ref.shape, ref.dtype, Access.MUTABLE)))
        self.starts[self.refs[-1][1].storage] = source
        return self.refs[-1][1]

    def _input(self, x: Any) -> ir.Value:
        pairs.part_dtype(x.dtype)
        if not all(isinstance(size, int) for size in x.shape):
            raise KernelError(
                f"The shape {x.shape} is symbolic, but the shapes within one item must be static.",
                "Map over the symbolic axis with jax.vmap.",
            )
        self.operands.append(pairs.split(x))
        self.inputs.append(ir.Value(pairs.buffer(x.dtype, x.size, "in")))
        return self.inputs[-1]

    def _operand(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            self.closed_over.append(x)
            x = _canonical(x)
        ref = self._input(x)
        if x.ndim:
            return layouts.whole(ref, self.root, x.shape, x.dtype, Access.INPUT)
        with self.b.inside(self.root):
            parts = [Num(self.b.load(ref, k), jax.typeof(x).weak_type) for k in range(ref.buffer.size)]
        return (Key if pairs.is_key(x.dtype) else Complex)(*parts) if parts[1:] else parts[0]


def _is_view_of_ref(x: Any) -> bool:
    """What `ref.at[...]` gives. JAX has no public name for its class."""
    return type(x).__name__ == "TransformedRef" and isinstance(x.ref, jax.Ref)


def _canonical(x: np.ndarray) -> np.ndarray:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    if dtype != x.dtype and dtypes.is_int(dtype) and x.size and not dtypes.holds(dtype, x.min(), x.max()):
        raise KernelError(
            f"This {x.dtype} array has values that JAX would cut to {dtype}.", "Turn on jax_enable_x64."
        )
    return np.array(x, dtype)  # a copy, so that later writes to the array do not reach the kernel


def run_static(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Runs Python at trace time. What it raises is reported at the user's line."""
    try:
        return function(*args, **kwargs)
    except (KernelError, RecursionError, Unreachable):
        raise
    except Exception as error:
        raise KernelError(
            f"{type(error).__name__}: {error}", "Mend this line: plain Python fails here too."
        ) from error
