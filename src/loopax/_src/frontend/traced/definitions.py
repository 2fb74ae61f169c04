"""A primitive that loopax has no rule for is compiled through the JAX code that defines it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import xla

from loopax._src.base import jaxprs, private
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, unsupported
from loopax._src.frontend.values import Array


def rule(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    key = (e.eqn.primitive, *(atom.aval for atom in e.eqn.invars), *e.eqn.params.items())
    if key not in cx.jaxprs:
        cx.jaxprs[key] = _definition(cx, e)
    return interpreter.run(cx, cx.jaxprs[key], xs, e.spare)


def _definition(cx: Context, e: Equation) -> Any:
    wanted, cause = [(aval.shape, aval.dtype) for aval in e.avals], None
    avals = [atom.aval for atom in e.eqn.invars]
    for function in () if e.name.endswith("callback") else _candidates(e.eqn.primitive):
        try:
            with jax.enable_x64(cx.x64 or jaxprs.is_wide([*avals, *e.avals])):
                jaxpr = jax.make_jaxpr(functools.partial(function, **e.eqn.params))(*avals)
        except Exception as error:  # it is NumPy or foreign code
            cause = error
            continue
        if [(aval.shape, aval.dtype) for aval in jaxpr.out_avals] == wanted and not _binds(jaxpr, e.eqn):
            return jaxpr
    raise unsupported(cx, f"the primitive `{e.name}`") from cause


def _candidates(primitive: Any) -> Iterator[Callable[..., Any]]:
    """What it runs outside `jit`, then the function that `mlir.lower_fun` made its lowering of."""
    if getattr(primitive.impl, "func", None) is not xla.apply_primitive:
        yield primitive.impl
    try:
        entry = private.load("Reading a lowering rule", "interpreters.mlir:_lowerings").get(primitive)
    except private.MissingName:
        return
    lowering: Any = getattr(entry, "rule", None)
    if getattr(lowering, "__qualname__", "").startswith("lower_fun."):
        yield inspect.getclosurevars(lowering).nonlocals.get("fun", primitive.bind)


def _binds(jaxpr: Any, eqn: Any) -> bool:
    """Whether `jaxpr` has this very equation in it again, and so defines nothing."""

    def signature(x: Any) -> Any:
        return x.primitive, [atom.aval for atom in x.invars], x.params

    return any(
        signature(inner) == signature(eqn) or any(_binds(z, eqn) for z in jaxprs_in_params(inner.params))
        for inner in jaxprs.opened(jaxpr)[0].eqns
    )
