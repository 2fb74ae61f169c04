"""Calls that keep JAX's derivative rule. See Note [Custom rules] in ir/ops.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.interpreters import ad

from loopax._src import ir
from loopax._src.base import dtypes, jaxprs
from loopax._src.base.errors import KernelError, locate
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import elements, lazy
from loopax._src.frontend.context import Callee, Context
from loopax._src.frontend.traced import boundary, interpreter, linear
from loopax._src.frontend.traced.equation import Equation, Rule, dtype_of
from loopax._src.frontend.values import Access, Array

_WITH_USER_RULES = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")


def _is_inexact(x: Any) -> bool:
    return dtypes.is_float(pairs.part_dtype(dtype_of(x)))


def _type(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))


def _may_vary(e: Equation, xs: Sequence[Array]) -> bool:
    """Whether the results can have a derivative at all."""
    return any(map(_is_inexact, xs)) and any(map(_is_inexact, e.avals))


def _compiler(cx: Context) -> Callable[..., ir.Program]:
    """Compiles functions later, when the kernel is differentiated, under the settings that hold now."""
    x64, wide, location, name = cx.x64, cx.index == dtypes.INT64, cx.b.location, cx.callee.name

    def compile_(function: Callable[..., Any], types: Sequence[Any]) -> ir.Program:
        with jax.enable_x64(x64):
            inner = Context(wide)
        inner.closed, inner.b.location = True, location
        given = [_parameter(inner, x, "in") for x in types]
        inner.inputs += (lazy.buffer_of(inner, array) for array in given)
        try:
            with jax.enable_x64(x64 or any(buffer.dtype.itemsize == 8 for buffer in inner.inputs)):
                jaxpr = boundary.jaxpr_of(f"the derivative of {name}", function, types)
            with inner.compiling(Callee(f"the derivative of {name}")):
                results = interpreter.run(inner, jaxpr, given)
            outputs = [_parameter(inner, x, "out") for x in results]
            for output, x in zip(outputs, results, strict=True):
                lazy.initialize(inner, output, x)
        except KernelError as error:
            raise locate(error, location) from error.__cause__
        params = tuple(lazy.buffer_of(inner, array) for array in (*given, *outputs))
        return lazy.finish(inner, ir.Program(name, params, (), (), inner.b.scope.finish(), location))

    return compile_


def _on_pairs(transpose: Callable[..., list[Any]], fixed: int) -> Callable[..., list[Any]]:
    """JAX's complex cotangents are the conjugates of the IR's. They come after `fixed` other arguments."""

    def conjugates(xs: Sequence[Any]) -> list[Any]:
        return [jnp.conj(x) if jnp.iscomplexobj(x) else x for x in xs]

    return lambda *args: conjugates(transpose(*args[:fixed], *conjugates(args[fixed:])))


def _parameter(cx: Context, x: Any, kind: str) -> Array:
    dtype = dtype_of(x)
    return layouts.whole(ir.Value(pairs.buffer(dtype, x.size, kind)), cx.root, x.shape, dtype, Access.INPUT)


def buffer_of(cx: Context, x: Array) -> ir.Value:
    """A buffer that holds just `x`, and passes through no branch or loop."""
    return lazy.buffer_of(
        cx, x if x.storage.buffer in cx.inputs and layouts.is_whole(x) else lazy.evaluate(cx, x)
    )


def _emit(
    cx: Context,
    e: Equation,
    rule: ir.CustomRule,
    inputs: Sequence[ir.Value],
    body: Callable[[], list[Array]],
) -> list[Array]:
    outputs = [lazy.new(cx, dtype_of(aval), aval.shape) for aval in e.avals]
    with cx.b.inside() as scope, cx.compiling(cx.callee._replace(has_rule=True)):
        for output, x in zip(outputs, body(), strict=True):
            lazy.initialize(cx, output, x)
    buffers = tuple(lazy.buffer_of(cx, output) for output in outputs)
    cx.b.emit(ir.Custom(rule, tuple(inputs), buffers, scope.finish(), location=cx.b.location))
    return [lazy.copy(cx, output) for output in outputs]  # nothing else may take their buffers


def keeping_derivative(rule: Rule, applies: Callable[[Equation], bool]) -> Rule:
    """`rule`, with JAX's derivative for the equations that this `applies` to."""

    def guarded(cx: Context, e: Equation, *xs: Array) -> Any:
        if (cx.callee.has_rule and not _has_transpose(e)) or not _may_vary(e, xs) or not applies(e):
            return rule(cx, e, *xs)
        return _with_jvp(cx, e, xs, lambda: interpreter.as_list(rule(cx, Equation(e.eqn), *xs)))

    return guarded


def _has_transpose(e: Equation) -> bool:
    """Whether the primitive may be linear though its steps are not, as an iterative solver is."""
    if e.name in interpreter.RULES:
        return e.name in ("custom_linear_solve", "triangular_solve")
    return e.eqn.primitive in ad.primitive_transposes


def _values_and_tangents(function: Callable[..., list[Any]], moving: Sequence[int], *args: Any) -> list[Any]:
    inputs = args[: -len(moving)]

    def of_moving(*values: Any) -> tuple[list[Any], list[Any]]:
        results = function(*(dict(enumerate(inputs)) | dict(zip(moving, values, strict=True))).values())
        return list(filter(_is_inexact, results)), results

    starts, tangents = [inputs[k] for k in moving], list(args[-len(moving) :])
    _, tangents, results = jax.jvp(of_moving, starts, tangents, has_aux=True)
    return [*results, *tangents]


def _given_values(e: Equation, closed: Any, args: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The tangents of a rule, with the call's own `values` in place of those that it would compute again.

    A user's rule may return other values than the function does, so it must plainly call the function.
    """
    jaxpr, consts = jaxprs.opened(closed)
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def is_the_call(eqn: Any) -> bool:
        texts = (str(x.params.get("call_jaxpr", x.params)) for x in (eqn, e.eqn))
        is_alike = eqn.primitive is e.eqn.primitive and eqn.invars == jaxpr.invars[: len(e.eqn.invars)]
        return is_alike and len(set(texts)) == 1

    known = jaxpr.outvars
    if e.name in _WITH_USER_RULES:
        known = next((eqn.outvars for eqn in jaxpr.eqns if is_the_call(eqn)), [])
    env = {x: value for x, value in zip(known, values, strict=False) if not isinstance(x, Literal)} | env

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        if not all(x in env for x in eqn.outvars) or eqn.effects:
            results = jaxprs.as_function(eqn)(*map(read, eqn.invars))
            env.update({x: y for x, y in zip(eqn.outvars, results, strict=True) if x not in env})
    return list(map(read, jaxpr.outvars[len(values) :]))


def _with_jvp(cx: Context, e: Equation, xs: Sequence[Array], body: Callable[[], list[Array]]) -> list[Array]:
    function, compile_ = jaxprs.as_function(e.eqn), _compiler(cx)
    types = [_type(atom.aval) for atom in e.eqn.invars]

    @functools.cache
    def jvp(moving: tuple[int, ...]) -> ir.Program:
        def tangents(*args: Any) -> list[Any]:
            inputs, outputs = args[: len(types)], args[len(types) : -len(moving)]
            both = jax.make_jaxpr(functools.partial(_values_and_tangents, function, moving))
            given = (*inputs, *args[-len(moving) :])
            return _given_values(e, both(*given), given, outputs)

        return compile_(tangents, [*types, *map(_type, e.avals), *(types[k] for k in moving)])

    @functools.cache
    def flip(moving: tuple[int, ...]) -> ir.Program:
        fixed = [k for k in range(len(types)) if k not in moving]

        def cotangents(*args: Any) -> list[Any]:
            def of_moving(*values: Any) -> list[Any]:
                given = dict(zip([*fixed, *moving], [*args[: len(fixed)], *values], strict=True))
                return [y for y in function(*map(given.get, range(len(types)))) if _is_inexact(y)]

            transposed = jax.linear_transpose(of_moving, *(types[k] for k in moving))
            return list(transposed(list(args[len(fixed) :])))

        given = [*(types[k] for k in fixed), *map(_type, filter(_is_inexact, e.avals))]
        return compile_(_on_pairs(cotangents, len(fixed)), given)

    rule = ir.CustomRule(cx.callee.name, jvp=jvp, flip=flip if _has_transpose(e) else None)
    return _emit(cx, e, rule, [buffer_of(cx, x) for x in xs], body)


def _custom_linear(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    """The tangent of a `custom_vjp` function, of which only the transpose is known."""
    function, count = jaxprs.as_function(e.eqn), e["num_res"]
    moving = [k for k in range(count, len(xs)) if _is_inexact(e.eqn.invars[k].aval)]
    wanted = [k for k, aval in enumerate(e.avals) if _is_inexact(aval)]
    types = [_type(atom.aval) for atom in e.eqn.invars]
    backward_types = [*types[:count], *(_type(e.avals[k]) for k in wanted)]

    def backward(*args: Any) -> list[Any]:
        atoms = zip(e.eqn.invars, args[:count], strict=False)
        kept = [atom.val if isinstance(atom, Literal) else x for atom, x in atoms]  # a rule may branch on it

        def forward(*tangents: Any) -> list[Any]:
            given = [*kept, *(linear.zeros(type_) for type_ in types[count:])]
            for k, tangent in zip(moving, tangents, strict=True):
                given[k] = tangent
            results = function(*given)
            return [results[k] for k in wanted]

        return list(jax.linear_transpose(forward, *(types[k] for k in moving))(list(args[count:])))

    def forward(*args: Any) -> tuple[Any, ...]:
        transposed = jax.linear_transpose(functools.partial(backward, *args[:count]), *backward_types[count:])
        found = iter(transposed(list(args[count:])))
        return tuple(next(found) if k in wanted else jnp.zeros(y.shape, bool) for k, y in enumerate(e.avals))

    jaxpr = boundary.jaxpr_of(cx.callee.name, backward, backward_types)
    if linear.is_linear(jaxpr, [k >= count for k in range(len(backward_types))]):
        return interpreter.inline(cx, forward, *xs[:count], *(xs[k] for k in moving))
    residuals = [lazy.new(cx, x.dtype, x.shape) for x in xs[:count]]
    inputs = [*(lazy.buffer_of(cx, array) for array in residuals), *(buffer_of(cx, xs[k]) for k in moving)]
    transpose = functools.cache(functools.partial(_compiler(cx), _on_pairs(backward, count), backward_types))
    blanks = [(aval.shape, dtype_of(aval)) for aval in e.avals]
    results = _emit(
        cx,
        e,
        ir.CustomRule(cx.callee.name, transpose=transpose, residuals=count),
        inputs,
        lambda: [lazy.full(cx, shape, dtype, elements.constant(dtype, 0)) for shape, dtype in blanks],
    )
    for array, x in zip(residuals, xs, strict=False):
        lazy.fill(cx, array, x)
    return results


RULES: dict[str, Rule] = {"custom_lin": _custom_linear}
