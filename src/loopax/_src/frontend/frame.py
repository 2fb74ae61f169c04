"""One call of a function that is being inlined: where its names lead."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from loopax._src.base.errors import KernelError, Location, locate
from loopax._src.frontend.context import Context
from loopax._src.frontend.numba_types import Declarations
from loopax._src.frontend.source import Definition, Source
from loopax._src.frontend.values import Opaque, Unset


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

    def lookup(self, name: str) -> Any:
        if name not in self.local_names:
            return self.outer.lookup(name) if isinstance(self.outer, Frame) else _enclosing(self.outer, name)
        value = self.env.get(name, Unset("is read before it is assigned.", "Give it a value first."))
        if isinstance(value, Unset):
            raise KernelError(f"`{name}` {value.problem}", value.fix)
        return value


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
