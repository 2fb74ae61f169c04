"""Gives arrays of run-time length to JAX functions.

JAX traces the function with a symbol for each length, as it does for export, so its own rules for dtypes and
special values hold. The primitives whose rules need no static shape then run as usual.
"""

import ast
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from loopax._src import ir
from loopax._src.base import jaxprs
from loopax._src.base.dtypes import INT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import pairs
from loopax._src.frontend.arrays import indices, lazy, lengths, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import (
    Array,
    Extent,
    Length,
    Shape,
    extents_of,
    is_ragged,
    needs_static_shape,
)

RULES: dict[str, Rule] = {}
"""Those that take run-time lengths. primitives.py fills in this and the next."""

ELEMENTWISE: set[str] = set()

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_SMOOTH = r"(_softmax|_logsumexp_impl) at .*\bjax._src\b"
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_FUNCTIONS = ("min", "max", "floordiv", "mod")


@functools.cache
def _scope() -> Any:
    return jax.export.SymbolicScope()


def _is_static(aval: Any) -> bool:
    return all(isinstance(n, int) for n in aval.shape)


class Symbols:
    """The run-time lengths of one call."""

    def __init__(self, cx: Context, name: str, values: Sequence[Any]) -> None:
        self.cx, self.name = cx, name
        found = dict.fromkeys(n for x in values for n in extents_of(x) if isinstance(n, Length))
        self.names = {n: f"n{k}" for k, n in enumerate(found)}
        self._extents: dict[str, Extent] = {name: n for n, name in self.names.items()}

    def shape(self, x: Any) -> tuple[Any, ...]:
        """For JAX."""
        names = (str(self.names.get(n, n)) for n in extents_of(x))
        return (
            tuple(jax.export.symbolic_shape(",".join(names), scope=_scope()))
            if is_ragged(x)
            else extents_of(x)
        )

    def join(self) -> None:
        """Gives all one symbol, as JAX cannot know that two are equal. The item fails unless they are."""
        first, *others = self.names
        failure = ir.Failure(
            "TypeError", (f"`{self.name}` got the lengths ", " and ", ", which must be equal")
        )
        for n in others:
            indices.require_equal(self.cx, first, n, failure)
        self.names = dict.fromkeys(self.names, "n0")

    def require_elements(self) -> None:
        for n in self.names:
            failure = ir.Failure("ValueError", (f"`{self.name}` cannot take an empty array",))
            self.cx.b.check(indices.test(self.cx, "lt", 0, n), failure)

    def refusal(self) -> KernelError:
        return needs_static_shape(f"`{self.name}`")

    def _value(self, node: ast.expr) -> ir.Value:
        b = self.cx.b
        match node:
            case ast.Constant(value=int(n)):
                return ir.Const(INT64, n)
            case ast.Name(id=name) if isinstance(length := self._extents[name], Length):
                self.cx.lengths[wide := b.convert(length.value, INT64)] = length
                return wide
            case ast.UnaryOp(op=ast.USub()):
                return b.op("neg", self._value(node.operand))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return b.op(_OPERATORS[type(node.op)], self._value(node.left), self._value(node.right))
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(power))):
                return functools.reduce(functools.partial(b.op, "mul"), [self._value(node.left)] * power)
            case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
                return b.op(name, *map(self._value, node.args))
        raise self.refusal()

    def value(self, dim: Any) -> ir.Value:
        """Of one of JAX's sizes, whose only public form is its text."""
        return self._value(ast.parse(str(dim).replace("^", "**"), mode="eval").body)

    def extents(self, shape: Sequence[Any]) -> Shape:
        for dim in shape:
            if not isinstance(dim, int) and str(dim) not in self._extents:
                self._extents[str(dim)] = lengths.of(self.cx, self.value(dim))
        return tuple(dim if isinstance(dim, int) else self._extents[str(dim)] for dim in shape)

    def run(self, closed: Any, args: Sequence[Array]) -> list[Array]:
        """As `interpreter.run`."""
        cx, (jaxpr, consts) = self.cx, jaxprs.opened(closed)
        env = {
            var: interpreter.constant(cx, x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)
        }

        def define(variables: Sequence[Any], xs: Sequence[Array]) -> None:
            for var, x in zip(variables, xs, strict=True):
                env[var] = views.resized(cx, x, self.extents(var.aval.shape))

        def read(atom: Any) -> Array:
            return interpreter.constant(cx, atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        define(jaxpr.invars, args)
        for eqn in interpreter.needed(jaxpr)[0]:
            define(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, xs: list[Array]) -> list[Array]:
        cx, name, avals = self.cx, eqn.primitive.name, [x.aval for x in (*eqn.invars, *eqn.outvars)]
        if name == "dim_as_value":
            return [lazy.scalar(cx, cx.b.convert(self.value(eqn.params["dim"]), avals[0].dtype))]
        if name == "jit":
            return self.run(eqn.params["jaxpr"], xs)
        if all(_is_static(x.aval) for inner in _equations([eqn]) for x in (*inner.invars, *inner.outvars)):
            return interpreter.apply(cx, Equation(eqn), xs)
        if name == "custom_jvp_call" and _needs_no_rule(eqn):
            return self.run(eqn.params["call_jaxpr"], xs)
        starts = eqn.params.get("start_indices", ())
        is_plain = all(isinstance(n, int) for n in starts) and all(pairs.width(x.dtype) == 1 for x in avals)
        if name not in RULES or not is_plain:
            raise self.refusal()
        return interpreter.as_list(RULES[name](cx, _Equation(eqn, extents=self.extents), *xs))


@dataclasses.dataclass(frozen=True)
class _Equation(Equation):
    extents: Callable[[Sequence[Any]], Shape] = tuple

    @property
    def shape(self) -> Shape:
        return self.extents(self.avals[0].shape)


def _needs_no_rule(eqn: Any) -> bool:
    """Whether it is JAX's softmax, or its logsumexp with no weights, whose steps give the same derivative."""
    source = jaxprs.opened(eqn.params["call_jaxpr"])[0].debug_info.func_src_info
    return sum(x.aval.dtype != bool for x in eqn.invars) == 1 and re.match(_SMOOTH, source) is not None


def _equations(eqns: Sequence[Any]) -> Iterator[Any]:
    """With those of the functions that they call."""
    for eqn in eqns:
        yield eqn
        if parameter := _CALLS.get(eqn.primitive.name):
            yield from _equations(jaxprs.opened(eqn.params[parameter])[0].eqns)


def suits_scalars(closed: Any) -> bool:
    """Whether it is elementwise, and has a derivative rule that only a call on scalars can keep."""
    eqns = list(_equations(jaxprs.opened(closed)[0].eqns))
    names = {
        x.primitive.name for x in eqns if x.primitive.name != "broadcast_in_dim" or x.invars[0].aval.shape
    }
    return names <= {*ELEMENTWISE, *_CALLS} and not names <= {*RULES, "jit"} and len(closed.out_avals) == 1
