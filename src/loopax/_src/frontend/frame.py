"""One call of a function that is being inlined: where its names lead.

Note [Unset variables]. Most variables that some path leaves unset are never read there, and cost nothing.
When one is, the trace starts again with that variable watched: it begins as DEAD, which merges with anything,
and a second variable says whether it has been assigned. Each read checks that.

Note [Shared variables]. A variable that an inner function declares `nonlocal` has a key that names its frame.
Every call takes such variables into its own frame and hands them back, so they merge as that frame's own do.
"""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError, Location, locate
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.numba_types import Declarations
from loopax._src.frontend.source import Definition, Source
from loopax._src.frontend.values import DEAD, Missing, Num, Opaque, Unreachable, Unset

MISSING = Missing("may be unset here: not every path assigns it.", "Give it a value first.")
_SHARED = "<shared "


def flag_of(key: str) -> str:
    """The key of the variable that says whether a watched one is set."""
    return f"{key} is set"


@dataclass(eq=False)
class Frame:
    cx: Context
    source: Source
    definition: Definition
    name: str
    outer: Frame | types.FunctionType  # what holds the names that are not local
    local_names: Collection[str]
    caller: Location | None
    numba: Declarations | None = None  # of an `@njit` function
    identity: Any = None  # the function or the closure
    active: list[ast.AST] = field(default_factory=list)  # the nodes being traced, outermost first
    env: dict[str, Any] = field(default_factory=dict)  # on the path being traced
    scope: ir.Scope | None = None  # the block to which `env` belongs
    shared: Collection[str] = ()  # of the local names
    last_return: Location | None = None

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Gives the location of `node` to the ops and the errors that arise meanwhile."""
        b = self.cx.b
        outer, here = b.location, self.source.locate(node, self.name, self.caller)
        b.location = here
        self.active.append(node)
        try:
            yield
        except KernelError as error:
            locate(error, here)
            raise
        finally:
            b.location = outer
            self.active.pop()

    def enter(self, env: dict[str, Any]) -> None:
        self.env, self.scope = env, self.cx.b.scope

    def _owner(self, name: str) -> Frame:
        """The frame whose local `name` is, or else the outermost."""
        is_outside = name not in self.local_names and isinstance(self.outer, Frame)
        return self.outer._owner(name) if is_outside else self  # type: ignore[union-attr]

    def is_inside(self, name: str) -> bool:
        """Whether `name` is a variable of the kernel's own code."""
        return name in self._owner(name).local_names

    def _place(self, name: str) -> tuple[Frame, str]:
        """The frame that holds this local now, and its key there."""
        if name in self.shared:
            return self.cx.frames[-1], f"{_SHARED}{self.cx.frames.index(self)}> {name}"
        return self, name

    def lookup(self, name: str) -> Any:
        owner = self._owner(name)
        if name not in owner.local_names:
            assert not isinstance(owner.outer, Frame)
            return _enclosing(owner.outer, name)
        holder, key = owner._place(name)
        value = holder.env.get(key, MISSING)
        if isinstance(value, Missing) and (owner.definition, name) not in self.cx.hints.unset:
            self.cx.hints.unset.add((owner.definition, name))
            raise Retrace
        if isinstance(value, Unset):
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
            holder.check_assignable()
        holder.env[key] = value
        if flag_of(key) in holder.env:
            holder.env[key] = DEAD if value is MISSING else value
            holder.env[flag_of(key)] = Num(ir.FALSE if value is MISSING else ir.TRUE)

    def check_assignable(self) -> None:
        """A loop or a branch that the library makes, as for `sum`, does not carry the frame's variables."""
        if self.scope is not self.cx.b.scope:
            raise KernelError(
                "This assigns a variable from within a generator or a comprehension.", "Write a `for` loop."
            )

    def start(self) -> None:
        """Sets up the shared and the watched variables. The frame must be the innermost."""
        for name in sorted(self.local_names):
            key = self._place(name)[1]
            if name in self.shared:
                self.env[key] = self.env.pop(name, MISSING)
            if (self.definition, name) in self.cx.hints.unset:
                is_set = self.env.get(key, MISSING) is not MISSING
                self.env[key] = self.env[key] if is_set else DEAD
                self.env[flag_of(key)] = Num(ir.TRUE if is_set else ir.FALSE)
        self.enter(self.env)

    def shared_variables(self) -> dict[str, Any]:
        return {key: value for key, value in self.env.items() if key.startswith(_SHARED)}

    def carried(self, assigned: Iterable[str]) -> list[str]:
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


@dataclass(eq=False)
class Method(Opaque):
    """A method of an array or a scalar."""

    name: str
    owner: Any


@dataclass(eq=False)
class Deferred(Opaque):
    """A function that a call such as `jax.grad(f)` made. The call is repeated when that is traced."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def _enclosing(function: types.FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        if name in cells:
            return cells[name].cell_contents
        return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
    except (KeyError, ValueError):
        raise KernelError(
            f"The name `{name}` is not defined.", "Define or import it before the first call."
        ) from None
