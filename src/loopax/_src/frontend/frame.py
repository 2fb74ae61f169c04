"""One call of a function that is being inlined: where its names lead.

Note [Unset variables]. Most variables that some path leaves unset are never read there, and cost nothing.
When one is, the trace starts again with that variable watched: it begins as DEAD, which merges with anything,
and a second variable says whether it has been assigned. Each read checks that.

Note [Shared variables]. A variable that an inner function declares `nonlocal` has a `Cell` for its key, and
so has a field of an object that changes. Every call takes all cells into its own frame and hands them back,
so they merge as that frame's own variables do.
"""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError, Location, locate
from loopax._src.frontend import classes, liveness
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Guesses, Holding, Retrace
from loopax._src.frontend.numba_types import Declarations
from loopax._src.frontend.source import Definition, Source
from loopax._src.frontend.values import DEAD, Missing, Num, Opaque, Unreachable, Unset

MISSING = Missing("may be unset here: not every path assigns it.", "Give it a value first.")
VALUE = "<value>"


@dataclass(frozen=True)
class Cell:
    """The key of a shared variable."""

    owner: int  # the number of a frame or an object
    name: str
    birthplace: ir.Scope | None = field(default=None, compare=False)  # of an object
    birth: int = field(default=-1, compare=False)


Key = str | Cell
Env = dict[Key, Any]


def holds_code(variables: Env) -> bool:
    return any(isinstance(x, Opaque) for x in classes.within(list(variables.values())))


def flag_of(key: Key) -> Key:
    """The key of the variable that says whether a watched one is set."""
    return Cell(key.owner, f"{key.name} is set") if isinstance(key, Cell) else f"{key} is set"


@dataclass
class Entry:
    """How an inlined call began."""

    scope: ir.Scope
    steps: int
    arguments: list[Any]
    calls: int = 0  # of the same function, that have been inlined within it


@dataclass(eq=False)
class Frame:
    cx: Context
    source: Source
    definition: Definition
    name: str
    outer: Frame | types.FunctionType  # what holds the names that are not local
    local_names: Collection[str]
    caller: Location | None
    call: Callable[..., Any]  # the walker's, for the layers below it
    numba: Declarations | None = None  # of an `@njit` function
    identity: Any = None  # the function or the closure
    is_jax: bool = False  # see Note [Who reads a function]
    active: list[ast.AST] = field(default_factory=list)  # the nodes being traced, outermost first
    env: Env = field(default_factory=dict)  # on the path being traced
    scope: ir.Scope | None = None  # the block to which `env` belongs
    shared: Collection[str] = ()  # of the local names
    number: int = 0  # of the cells of those
    closures: list[Closure] = field(default_factory=list)  # those that read its names
    last_return: Location | None = None
    axisless: dict[str, Num] = field(default_factory=dict)  # the array with no axes that a name was given
    # See Note [Recursion].
    is_called: bool = False  # it traces the body of a function of the IR
    entry: Entry | None = None
    consume: Callable[[Any], Any] | None = None  # what a `yield` runs: see Note [Generators]

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Gives the location of `node` to the ops and the errors that arise meanwhile."""
        b = self.cx.b
        outer, here = b.location, self.source.locate(node, self.name, self.caller)
        b.location, reading, self.cx.reading = here, self.cx.reading, self
        self.active.append(node)
        try:
            yield
        except KernelError as error:
            locate(error, here)
            raise
        finally:
            b.location, self.cx.reading = outer, reading
            self.active.pop()

    def enter(self, env: Env) -> None:
        self.env, self.scope = env, self.cx.b.scope

    def _owner(self, name: str) -> Frame:
        """The frame whose local `name` is, or else the outermost."""
        is_outside = name not in self.local_names and isinstance(self.outer, Frame)
        return self.outer._owner(name) if is_outside else self  # type: ignore[union-attr]

    def is_inside(self, name: str) -> bool:
        """Whether `name` is a variable of the kernel's own code."""
        return name in self._owner(name).local_names

    def _place(self, name: str) -> tuple[Frame, Key]:
        """The frame that holds this local now, and its key there."""
        if name in self.shared:
            return self.cx.frames[-1], Cell(self.number, name)
        return self, name

    def lookup(self, name: str) -> Any:
        owner = self._owner(name)
        if name not in owner.local_names:
            assert not isinstance(owner.outer, Frame)
            return enclosing(owner.outer, name)
        holder, key = owner._place(name)
        value = holder.env.get(key, MISSING)
        if isinstance(value, Missing) and (owner.definition, name) not in self.cx.hints.unset:
            self.cx.hints.unset.add((owner.definition, name))
            raise Retrace
        if isinstance(value, Unset):
            self.cx.hints.require(Holding.STORED, value.sites)
            raise KernelError(f"`{name}` {value.problem}", value.fix)
        if (is_set := holder.env.get(flag_of(key))) is not None:
            failure = ir.Failure("UnboundLocalError", (f"the variable '{name}' is read while it is unset",))
            self.cx.b.check(ir.FALSE if value is DEAD else is_set.value, failure)
        if value is DEAD:
            raise Unreachable
        return value

    def peek(self, name: str) -> Any:
        """What `name` holds, if anything. Unlike `lookup`, it has no effect."""
        owner = self._owner(name)
        if name in owner.local_names:
            holder, key = owner._place(name)
            return holder.env.get(key)
        try:
            return owner.lookup(name)
        except KernelError:
            return None

    def bind(self, name: str, value: Any) -> None:
        """Assigns a variable, or with MISSING unsets it."""
        holder, key = self._owner(name)._place(name)
        if holder is not self:
            holder.check_assignable([key])
        holder.env[key] = value
        self.axisless.pop(name, None)
        self.note(name, value)
        if flag_of(key) in holder.env:
            holder.env[key] = DEAD if value is MISSING else value
            holder.env[flag_of(key)] = Num(ir.FALSE if value is MISSING else ir.TRUE)

    def note(self, name: str, value: Any) -> None:
        if isinstance(value, Num) and value in self.cx.axisless:
            self.axisless[name] = value

    def can_assign(self, keys: Iterable[Key]) -> bool:
        """A loop or a branch that the library makes, as for `sum`, does not carry the frame's variables."""
        here = self.cx.b.scope
        return self.scope is here or all(getattr(key, "birthplace", None) is here for key in keys)

    def check_assignable(self, keys: Iterable[Key]) -> None:
        if not self.can_assign(keys):
            raise KernelError(
                "This assigns a variable or a field from within a generator or a comprehension.",
                "Write a `for` loop.",
            )

    def needed(self, but: str = "") -> Iterator[Any]:
        """The values of the variables that may be read later."""
        names = liveness.needed_later(self.definition, self.active)
        yield from (self.peek(name) for name in names if name in self.local_names and name != but)

    def start(self) -> None:
        """Sets up the shared and the watched variables. The frame must be the innermost."""
        if self.shared:
            self.number = self.cx.guesses.next_site(self.cx.hints, self.caller)
        for name in sorted(self.local_names):
            key = self._place(name)[1]
            self.note(name, self.env.get(name))
            if name in self.shared:
                self.env[key] = self.env.pop(name, MISSING)
            if (self.definition, name) in self.cx.hints.unset:
                is_set = self.env.get(key, MISSING) is not MISSING
                self.env[key] = self.env[key] if is_set else DEAD
                self.env[flag_of(key)] = Num(ir.TRUE if is_set else ir.FALSE)
        self.enter(self.env)

    def shared_variables(self) -> dict[Any, Any]:
        return {key: value for key, value in self.env.items() if isinstance(key, Cell)}

    def adopt(self, closure: Closure) -> None:
        self.closures.append(closure)
        if isinstance(self.outer, Frame):
            self.outer.adopt(closure)

    def owns(self, key: Key) -> bool:
        return isinstance(key, Cell) and bool(self.shared) and key.owner == self.number

    def outgoing(self, value: Any) -> Env:
        """What a `return` hands on. A function or a generator that outlives the call needs its variables."""
        kept = {VALUE: value, **self.shared_variables()}
        return self.env | kept if holds_code(kept) else kept

    def carried(self, assigned: Iterable[str]) -> list[Key]:
        """The keys that a loop may change, if it assigns these names."""
        own = [name for name in assigned if name in self.local_names and name not in self.shared]
        return [*own, *(key for key in map(flag_of, own) if key in self.env), *self.shared_variables()]


@dataclass(eq=False)
class Closure(Opaque):
    """A `def` or a lambda inside a kernel. As in Python, it reads its frame's names when it is called."""

    definition: Definition
    frame: Frame
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]

    def describe(self) -> str:
        return f"the function `{getattr(self.definition, 'name', '<lambda>')}`"


@dataclass(eq=False)
class Generator(Opaque):
    """A call of a generator function that has not started, or an iterator that has a count."""

    frame: Frame | None
    iteration: Any
    loop: Guesses  # in which it was made
    operands: Sequence[Any] = ()  # what an iterator reads, and its walks
    is_used: bool = False

    def use(self, cx: Context) -> Any:
        """Gives the iteration, if it is one."""
        if self.is_used or self.loop is not cx.guesses:
            raise KernelError(
                "This iterator may have run already, and Python would go on from where it stopped.",
                "Make it where it is used, or keep its items with list(...).",
            )
        self.is_used = True
        cx.pending += self.operands
        return self.iteration

    def describe(self) -> str:
        return "a generator" if self.frame else "an iterator"


@dataclass(eq=False)
class Method(Opaque):
    """A method of an array, a scalar or a container."""

    name: str
    owner: Any

    def describe(self) -> str:
        return f"the method `{self.name}`"


@dataclass(eq=False)
class Deferred(Opaque):
    """A step of `x.at[i].set`, which JAX takes when the whole of it is called."""

    function: Any
    args: tuple[Any, ...]

    def describe(self) -> str:
        return "an update by `.at`"


def enclosing(function: types.FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        if name in cells:
            return cells[name].cell_contents
        return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
    except (KeyError, ValueError):
        raise KernelError(
            f"The name `{name}` is not defined.", "Define or import it before the first call."
        ) from None
