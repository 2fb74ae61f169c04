"""Calls that keep JAX's derivative rule. See Note [Custom rules] in ir/ops.py."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base import dtypes, jaxprs
from loopax._src.base.errors import KernelError, locate
from loopax._src.frontend import arrays, pairs, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import boundary, interpreter, linear, tensors
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.traced.tensors import Tensor
from loopax._src.frontend.values import Access, Array


def _is_inexact(x: Any) -> bool:
    return dtypes.is_float(pairs.part_dtype(tensors.dtype_of(x)))


def _type(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))


def may_vary(e: Equation, xs: Sequence[Tensor]) -> bool:
    """Whether the results can have a derivative at all."""
    return any(map(_is_inexact, xs)) and any(map(_is_inexact, e.avals))


def _compiler(cx: Context) -> Callable[..., ir.Program]:
    """Compiles functions later, when the kernel is differentiated, under the settings that hold now."""
    x64, wide, location, name = cx.x64, cx.index == dtypes.INT64, cx.b.location, cx.callee

    def compile_(function: Callable[..., Any], types: Sequence[Any]) -> ir.Program:
        with jax.enable_x64(x64):
            inner = Context(wide)
        inner.closed, inner.b.location = True, location
        given = [_parameter(x, "in") for x in types]
        inner.inputs += (array.ref for array in given)
        try:
            with jax.enable_x64(x64 or any(x.ref.dtype.itemsize == 8 for x in given)):
                jaxpr = boundary.jaxpr_of(f"the derivative of {name}", function, types)
            with boundary.calling(inner, f"the derivative of {name}"):
                results = interpreter.run(inner, jaxpr, [tensors.stored(inner, array) for array in given])
                outputs = [tensors.write(inner, _parameter(x, "out"), x) for x in results]
        except KernelError as error:
            raise locate(error, location) from error.__cause__
        params = tuple(array.ref for array in (*given, *outputs))
        return ir.Program(name, params, (), (), inner.b.scope.finish(), location)

    return compile_


def _parameter(x: Any, kind: str) -> Array:
    dtype = tensors.dtype_of(x)
    return views.whole(ir.Value(pairs.buffer(dtype, x.size, kind)), x.shape, Access.INPUT, dtype)


def buffer_of(cx: Context, x: Tensor) -> ir.Value:
    """A buffer that holds just `x`, and passes through no branch or loop."""
    a = x.array
    if (
        a is not None
        and a.ref in cx.inputs
        and views.is_dense(a)
        and a.ref.type == pairs.buffer(a.dtype, a.size, "in")
    ):
        return a.ref
    return tensors.copy(cx, x).ref


def _emit(
    cx: Context,
    e: Equation,
    rule: ir.CustomRule,
    inputs: Sequence[ir.Value],
    body: Callable[[], list[Tensor]],
) -> list[Tensor]:
    outputs = [arrays.new(cx, tensors.dtype_of(aval), aval.shape) for aval in e.avals]
    with cx.b.inside() as scope:
        for output, x in zip(outputs, body(), strict=True):
            tensors.write(cx, output, x)
    buffers = tuple(output.ref for output in outputs)
    cx.b.emit(ir.Custom(rule, tuple(inputs), buffers, scope.finish(), location=cx.b.location))
    # As views, they are copied before anything else takes their buffers.
    return [dataclasses.replace(tensors.stored(cx, output), array=None, depth=1) for output in outputs]


def guard(cx: Context, e: Equation, xs: Sequence[Tensor], body: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`body()`, with the derivative that JAX gives the equation."""
    function, compile_ = jaxprs.as_function(e.eqn), _compiler(cx)
    types = [_type(atom.aval) for atom in e.eqn.invars]

    @functools.cache
    def jvp(moving: tuple[int, ...]) -> ir.Program:
        def tangents(*args: Any) -> list[Any]:
            def of_moving(*values: Any) -> list[Any]:
                given = dict(enumerate(args[: len(types)])) | dict(zip(moving, values, strict=True))
                return [y for y in function(*given.values()) if _is_inexact(y)]

            return jax.jvp(of_moving, [args[k] for k in moving], list(args[len(types) :]))[1]

        return compile_(tangents, [*types, *(types[k] for k in moving)])

    inputs = [buffer_of(cx, x) for x in xs]
    cx.differentiable = False
    try:
        return _emit(cx, e, ir.CustomRule(cx.callee, jvp=jvp), inputs, body)
    finally:
        cx.differentiable = True


def _custom_linear(cx: Context, e: Equation, *xs: Tensor) -> list[Tensor]:
    """The tangent of a `custom_vjp` function, of which only the transpose is known."""
    function, count = jaxprs.as_function(e.eqn), e["num_res"]
    moving = [k for k in range(count, len(xs)) if _is_inexact(e.eqn.invars[k].aval)]
    wanted = [k for k, aval in enumerate(e.avals) if _is_inexact(aval)]
    types = [_type(atom.aval) for atom in e.eqn.invars]
    backward_types = [*types[:count], *(_type(e.avals[k]) for k in wanted)]

    def backward(*args: Any) -> list[Any]:
        def forward(*tangents: Any) -> list[Any]:
            given = [*args[:count], *(linear.zeros(type_) for type_ in types[count:])]
            for k, tangent in zip(moving, tangents, strict=True):
                given[k] = tangent
            results = function(*given)
            return [results[k] for k in wanted]

        return list(jax.linear_transpose(forward, *(types[k] for k in moving))(list(args[count:])))

    def forward(*args: Any) -> tuple[Any, ...]:
        transposed = jax.linear_transpose(functools.partial(backward, *args[:count]), *backward_types[count:])
        found = iter(transposed(list(args[count:])))
        return tuple(next(found) if k in wanted else jnp.zeros(y.shape, bool) for k, y in enumerate(e.avals))

    jaxpr = boundary.jaxpr_of(cx.callee, backward, backward_types)
    if linear.is_linear(jaxpr, [k >= count for k in range(len(backward_types))]):
        return interpreter.inline(cx, forward, *xs[:count], *(xs[k] for k in moving))
    residuals = [arrays.new(cx, x.dtype, x.shape) for x in xs[:count]]
    inputs = [*(array.ref for array in residuals), *(buffer_of(cx, xs[k]) for k in moving)]
    transpose = functools.cache(functools.partial(_compiler(cx), backward, backward_types))
    blanks = [(aval.shape, tensors.dtype_of(aval)) for aval in e.avals]
    results = _emit(
        cx,
        e,
        ir.CustomRule(cx.callee, transpose=transpose, residuals=count),
        inputs,
        lambda: [tensors.uniform(shape, dtype, tensors.constant(dtype, 0)) for shape, dtype in blanks],
    )
    for array, x in zip(residuals, xs, strict=False):
        tensors.write(cx, array, x)
    return results


RULES: dict[str, Rule] = {"custom_lin": _custom_linear}
