"""Hands the kernel's values to a JAX function. Whatever is known only at run time becomes a tracer.

Note [Replays]. JAX code may return a function or an object that holds its tracers, or that has a state, as
`init, sample = hmc(potential)` does. That cannot outlive the trace, so the kernel holds a `Made` in its
place, and each later trace that needs it first repeats the call that made it, and the calls that have changed
it since. They get the values that they had then. What the later trace does not use is dropped, as any dead
code is.
"""

from __future__ import annotations

import ast
import builtins
import collections
import dis
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, snapshots
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Closure, Deferred, Method
from loopax._src.frontend.traced import state
from loopax._src.frontend.values import (
    Array,
    Complex,
    Dynamic,
    Num,
    Opaque,
    Pair,
    clock,
    describe,
    is_static,
)


@dataclass
class Replay:
    """One trace, as far as it has run."""

    tracers: Sequence[Any] = ()  # of the call that is being made
    results: dict[Call, Any] = field(default_factory=dict)
    functions: dict[Closure, types.FunctionType] = field(default_factory=dict)

    def function(self, closure: Closure) -> types.FunctionType:
        if closure not in self.functions:
            names = {"__builtins__": builtins, state.FROM_KERNEL: None}
            self.functions[closure] = types.FunctionType(_compile(closure), names)
        return self.functions[closure]


Maker = Callable[[Replay], Any]
"""Builds a Python object from the tracers."""


@dataclass(eq=False)
class Made(Opaque):
    """The result of a call, or the leaf of it at `position`."""

    call: Call
    position: int | None

    def describe(self) -> str:
        return f"what `{self.call.name}` made"


@jax.tree_util.register_pytree_node_class
@dataclass
class _Parts:
    """Flattens what JAX would take for a leaf, and a dict in its own order. It unflattens to the original."""

    form: classes.Form
    parts: Sequence[Any]

    def tree_flatten(self) -> tuple[list[Any], classes.Form]:
        return list(map(_in_order, self.parts)), self.form

    @classmethod
    def tree_unflatten(cls, form: classes.Form, parts: Sequence[Any]) -> Any:
        return form.build(parts)


def _in_order(x: Any) -> Any:
    def wrapped(z: Any) -> Any:
        found = classes.parts_of(z) if type(z) is dict else classes.opaque_parts(z)
        return _Parts(*found) if found and (type(z) is dict or not is_static(z)) else z

    tree: Any
    leaves, tree = jax.tree.flatten(x, lambda node: type(node) is dict)
    nodes = list(map(wrapped, leaves))
    return x if all(map(operator.is_, nodes, leaves)) else tree.unflatten(nodes)


def flatten(x: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(_in_order(x), is_leaf=lambda node: isinstance(node, Pair))


class Call:
    """A call to JAX code, as the kernel made it."""

    def __init__(
        self, cx: Context, name: str, callee: Any, args: Sequence[Any], keywords: dict[str, Any]
    ) -> None:
        self.cx, self.name, self.scope, self.birth = cx, name, cx.b.scope, next(clock)
        self.values: list[Any] = []  # each gets a tracer
        self.statics: list[Any] = []  # the objects that it is given as they are
        self.key: list[Hashable] = []  # all that the trace depends on, besides the types of the values
        self.needs: list[Call] = []  # those that made something that it is given
        self.changes: list[Call] = []  # the later ones that changed what it made
        self._closures: dict[Closure, Maker] = {}
        self._is_callback = callee is jax.debug.callback
        self._make = self._add((callee, tuple(args), keywords))
        # A function from the kernel reads its names when it is called, also where something has kept it.
        for earlier in self.history()[:-1]:
            for closure in earlier._closures:
                self._leaf(closure)

    @property
    def has_closures(self) -> bool:
        return bool(self._closures)

    def history(self) -> list[Call]:
        """The calls that a trace of this one runs, in order."""
        found = [self]
        for call in found:
            found += (x for x in (*call.needs, *call.changes) if x not in found)
        return sorted(found, key=lambda call: call.birth)

    def arguments(self, replay: Replay) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        """The callee and what it is given."""
        for make in self._closures.values():
            make(replay)
        return self._make(replay)

    def _add(self, x: Any) -> Maker:
        leaves, tree = flatten(snapshots.present(self.cx, x))
        self.key.append(tree)
        makers = [self._leaf(leaf) for leaf in leaves]
        return lambda replay: tree.unflatten([make(replay) for make in makers])

    def _leaf(self, x: Any) -> Maker:
        if isinstance(x, Num) and x.weak and isinstance(x.value, ir.Const):
            x = x.value.value
        elif isinstance(x, Complex) and is_static(x):
            x = complex(x.first, x.second)
        elif isinstance(x, Method) and self._is_kept(x.owner):
            x = getattr(x.owner, x.name)
        if isinstance(x, Num | Array | Pair):
            position = len(self.values)
            self.values.append(x)
            self.key.append(None)
            return lambda replay: replay.tracers[position]
        if isinstance(x, Method):
            return self._applied(getattr, (x.owner, x.name))
        if isinstance(x, Deferred):
            return self._applied(x.function, x.args)
        if isinstance(x, Made):
            return self._made(x)
        if isinstance(x, Closure):
            if x not in self._closures:
                self._closures[x] = lambda _: None  # its names may lead back to it
                self._closures[x] = self._closure(x)
            self.key.append(list(self._closures).index(x))
            return lambda replay: replay.function(x)
        if isinstance(x, Dynamic):
            raise KernelError(f"A JAX function cannot take {describe(x)}.", "Pass an array or a tuple.")
        self.key.append(repr(x) if type(x) in (bool, int, float, complex, str) else Identity(x))
        self.statics.append(x)
        return lambda _: x

    def _is_kept(self, x: Any) -> bool:
        """A callback runs later, and must find the user's own list or dict, where JAX code gets a copy."""
        return self._is_callback and isinstance(x, list | dict | set | collections.deque) and is_static(x)

    def _applied(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Maker:
        self.key.append(function)
        make = self._add(args)
        return lambda replay: function(*make(replay))

    def _made(self, x: Made) -> Maker:
        self.needs.append(x.call)
        self.key.append((Made, x.position))

        def find(replay: Replay) -> Any:
            result = replay.results[x.call]
            return result if x.position is None else flatten(result)[0][x.position]

        return find

    def _closure(self, closure: Closure) -> Maker:
        """Python compiles the definition, with the names that it reads from the kernel as its globals."""
        node, frame = closure.definition, closure.frame
        if any(isinstance(inner, ast.Nonlocal | ast.Global) for inner in ast.walk(node)):
            raise KernelError("This function assigns a name outside itself.", "Return the new value.")
        self.key.append(node)
        names = {name: frame.lookup(name) for name in _globals(_compile(closure))}
        kept = {name: x for name, x in names.items() if self._is_kept(x)}
        self.key += map(Identity, kept.values())
        names = {name: x for name, x in names.items() if name not in kept}
        make = self._add((names, closure.defaults, closure.keyword_defaults))

        def define(replay: Replay) -> None:
            names, defaults, keyword_defaults = make(replay)
            made = replay.function(closure)
            made.__globals__.update(names | kept)
            made.__defaults__, made.__kwdefaults__ = defaults, keyword_defaults

        return define


class Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.x is other.x


def _compile(closure: Closure) -> types.CodeType:
    node, file = closure.definition, closure.frame.source.code.co_filename
    if isinstance(node, ast.Lambda):
        module = compile(ast.Expression(node), file, "eval")
    else:
        module = compile(ast.Module([node], []), file, "exec")
    name = getattr(node, "name", "<lambda>")
    return [c for c in module.co_consts if isinstance(c, types.CodeType) and c.co_name == name][-1]


def _globals(code: types.CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    return names + [name for c in code.co_consts if isinstance(c, types.CodeType) for name in _globals(c)]
