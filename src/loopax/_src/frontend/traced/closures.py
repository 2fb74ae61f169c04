"""Hands the kernel's values to a JAX function. Whatever is known only at run time becomes a tracer."""

import ast
import builtins
import dis
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend.frame import Closure, Deferred, Method
from loopax._src.frontend.traced import objects
from loopax._src.frontend.values import (
    Array,
    Complex,
    Num,
    Opaque,
    Pair,
    describe,
    is_ragged,
    is_static,
    needs_static_shape,
)

Maker = Callable[[Sequence[Any]], Any]
"""Builds a Python object from the tracers."""


class _InOrder(dict[Any, Any]):
    """Flattens in its own order, where JAX would sort a dict, and unflattens to a plain dict."""


def _as_dict(keys: Any, values: Any) -> Any:
    return dict(zip(keys, values, strict=True))


jax.tree_util.register_pytree_node(_InOrder, lambda d: (list(map(_in_order, d.values())), tuple(d)), _as_dict)


class _Fields:
    """Flattens as the fields of a plain object, and unflattens to such an object."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def flatten(self) -> tuple[list[Any], Any]:
        return [_InOrder(vars(self.instance))], type(self.instance)


jax.tree_util.register_pytree_node(
    _Fields, _Fields.flatten, lambda cls, fields: objects.assemble(cls, *fields)
)


def _in_order(x: Any) -> Any:
    def wrapped(z: Any) -> Any:
        return _InOrder(z) if type(z) is dict else _Fields(z) if objects.has_run_time_fields(z) else z

    tree: Any
    leaves, tree = jax.tree.flatten(x, lambda node: type(node) is dict)
    nodes = list(map(wrapped, leaves))
    return x if all(map(operator.is_, nodes, leaves)) else tree.unflatten(nodes)


def flatten(x: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(_in_order(x), is_leaf=lambda node: isinstance(node, Pair))


class Export:
    def __init__(self, name: str) -> None:
        self.name = name  # of the function
        self.values: list[Any] = []  # each gets a tracer
        self.key: list[Hashable] = []  # all that the trace depends on, besides their types
        self.has_closures = False
        self._open: list[Closure] = []

    def add(self, x: Any) -> Maker:
        leaves, tree = flatten(x)
        self.key.append(tree)
        makers = [self._leaf(leaf) for leaf in leaves]
        return lambda tracers: tree.unflatten([make(tracers) for make in makers])

    def _leaf(self, x: Any) -> Maker:
        if isinstance(x, Num) and x.weak and isinstance(x.value, ir.Const):
            x = x.value.value
        elif isinstance(x, Complex) and is_static(x):
            x = complex(x.first, x.second)
        if is_ragged(x):
            raise needs_static_shape(f"`{self.name}`")
        if isinstance(x, Num | Array | Pair):
            position = len(self.values)
            self.values.append(x)
            self.key.append(None)
            return lambda tracers: tracers[position]
        if isinstance(x, slice):
            return self._applied(slice, (x.start, x.stop, x.step))
        if isinstance(x, types.MethodType) and not is_static(flatten(x.__self__)[0]):
            return self._applied(types.MethodType, (x.__func__, x.__self__))
        if isinstance(x, Method):
            return self._applied(getattr, (x.owner, x.name))
        if isinstance(x, Deferred):
            return self._applied(invoke, (x.function, x.args, x.keywords))
        if isinstance(x, Closure):
            return self._closure(x)
        if isinstance(x, Opaque):
            raise KernelError(f"A JAX function cannot take {describe(x)}.", "Pass an array or a tuple.")
        self.key.append(repr(x) if type(x) in (bool, int, float, complex, str) else Identity(x))
        return lambda _: x

    def _applied(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Maker:
        self.key.append(function)
        make = self.add(args)
        return lambda tracers: function(*make(tracers))

    def _closure(self, closure: Closure) -> Maker:
        """Python compiles the definition, with the names that it reads from the kernel as its globals."""
        node, frame = closure.definition, closure.frame
        if closure in self._open:
            raise KernelError("This function calls itself, so it cannot be passed to JAX.", "Write a loop.")
        if any(isinstance(inner, ast.Nonlocal | ast.Global) for inner in ast.walk(node)):
            raise KernelError("This function assigns a name outside itself.", "Return the new value.")
        code = _compile(node, frame.source.code.co_filename)
        self.has_closures = True
        self._open.append(closure)
        self.key.append(node)
        names = {name: frame.lookup(name) for name in _globals(code)}
        make = self.add((names, closure.defaults, closure.keyword_defaults))
        self._open.pop()

        def function(tracers: Sequence[Any]) -> Any:
            names, defaults, keyword_defaults = make(tracers)
            scope = {**names, "__builtins__": builtins, objects.FROM_KERNEL: None}
            made = types.FunctionType(code, scope, argdefs=defaults)
            made.__kwdefaults__ = keyword_defaults
            return made

        return function


def invoke(function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


class Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.x is other.x


def _compile(node: ast.FunctionDef | ast.Lambda, file: str) -> types.CodeType:
    if isinstance(node, ast.Lambda):
        module = compile(ast.Expression(node), file, "eval")
    else:
        module = compile(ast.Module([node], []), file, "exec")
    name = getattr(node, "name", "<lambda>")
    return [c for c in module.co_consts if isinstance(c, types.CodeType) and c.co_name == name][-1]


def _globals(code: types.CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    return names + [name for c in code.co_consts if isinstance(c, types.CodeType) for name in _globals(c)]
