"""The state of one trace: the builder, the operands found so far, and the limits."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError, Location
from loopax._src.frontend import pairs, views
from loopax._src.frontend.guesses import Guesses
from loopax._src.frontend.values import Access, Array, Complex, Key, Num

T = TypeVar("T")


class Context:
    def __init__(self, wide: bool) -> None:
        """With `wide`, weak integers have 64 bits even if JAX's do not."""
        self.b = ir.Builder()
        self.x64: bool = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self.int = self._python_int = dtypes.INT64 if self.x64 or wide else dtypes.INT32
        self.numba = False  # the function being traced has Numba's types: see Note [Numba's integers]
        self.index = dtypes.INT64 if wide else dtypes.INT32  # it holds the size of any array
        self.float = dtypes.FLOAT64 if self.x64 else dtypes.FLOAT32
        self.operands: list[Any] = []
        self.inputs: list[ir.Value] = []
        self.frames: list[Any] = []  # of the functions being inlined, outermost first
        self.guesses = Guesses()  # of the innermost loop that is being traced
        self.copy_statements: dict[ir.Value, str] = {}  # what would make each read-only buffer writable
        self.origins: dict[ir.Value, set[Array]] = {}  # what read-only locals stand for: see aliases.py
        self.updated_copies: set[ir.Value] = set()  # what `+=` made of read-only arrays
        self.warnings: dict[tuple[str, int], str] = {}  # by file and line
        self.last_failure: tuple[str, Location | None] = ("", None)
        self.last_return: Location | None = None  # in the function that returned last
        self.jaxprs: dict[Hashable, Any] = {}  # of the JAX functions traced so far
        self.differentiable = True  # false within a function that has a derivative rule of its own
        self.callee = ""  # the name of the JAX function that is being compiled
        self.closed = False  # the program can take no further operands
        self.steps = 0
        self.root = self.b.scope
        self._lifted: dict[int, Any] = {}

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
    def calling(self, frame: Any, numba: bool) -> Iterator[None]:
        outer = self.numba, self.int
        self.numba, self.int = numba, dtypes.INT64 if numba else self._python_int
        self.frames.append(frame)
        try:
            yield
        finally:
            self.frames.pop()
            self.numba, self.int = outer

    @contextmanager
    def loop_pass(self, guesses: Guesses) -> Iterator[ir.Scope]:
        """Opens the scope for one trace of a loop's body."""
        outer, self.guesses = self.guesses, guesses
        guesses.start_pass()
        try:
            with self.b.inside() as scope:
                yield scope
        finally:
            self.guesses = outer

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
        if not isinstance(x, np.ndarray | jax.Array):
            return x
        if id(x) not in self._lifted:
            self._lifted[id(x)] = (x, self._operand(x))  # holding x keeps its id taken
        return self._lifted[id(x)][1]

    def lifted(self, x: Any) -> Any:
        """The operand that `x` has become, if it has, and otherwise `x`."""
        return self._lifted.get(id(x), (x, x))[1]

    def _operand(self, x: Any) -> Any:
        pairs.part_dtype(x.dtype)
        if not all(isinstance(size, int) for size in x.shape):
            raise KernelError(
                f"The shape {x.shape} is symbolic, but the shapes within one item must be static.",
                "Map over the symbolic axis with jax.vmap.",
            )
        if isinstance(x, np.ndarray):
            x = _canonical(x)
        self.operands.append(pairs.split(x))
        self.inputs.append(ref := ir.Value(pairs.buffer(x.dtype, x.size, "in")))
        if x.ndim:
            return views.whole(ref, x.shape, Access.INPUT, x.dtype)
        with self.b.inside(self.root):
            parts = [Num(self.b.load(ref, k), jax.typeof(x).weak_type) for k in range(ref.buffer.size)]
        return (Key if pairs.is_key(x.dtype) else Complex)(*parts) if parts[1:] else parts[0]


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
    except (KernelError, RecursionError):
        raise
    except Exception as error:
        raise KernelError(
            f"{type(error).__name__}: {error}", "Mend this line: plain Python fails here too."
        ) from error
