"""Compiles a jaxpr, one equation at a time. Each of its values is an `Array`, also those with no axes."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from loopax._src import ir
from loopax._src.base import dtypes, jaxprs, limits, settings, side_effect
from loopax._src.base.errors import KernelError
from loopax._src.frontend import ndarrays, pairs
from loopax._src.frontend.arrays import elements, lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import lines
from loopax._src.frontend.traced.equation import Equation, Rule, dtype_of, unsupported
from loopax._src.frontend.values import Array, Element, Storage, clock

RULES: dict[str, Rule] = {}
"""By the name of the primitive. Rules run jaxprs in turn, so primitives.py fills this in."""

UNKNOWN = ""
"""The rule under this name takes every primitive that has none."""


def run(cx: Context, closed: Any, args: Sequence[Array], owned: Collection[Storage] = ()) -> list[Array]:
    """The results of a jaxpr. It may overwrite the `owned` storages, and those that it makes."""
    jaxpr, consts = jaxprs.opened(closed)
    equations, uses = needed(jaxpr)
    terms = _terms(equations, uses)
    env: dict[Any, Array] = {}
    readers: Counter[Storage] = Counter()  # the uses that are still to come
    start = next(clock)

    def read(atom: Any) -> Array:
        return constant(cx, atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

    def define(var: Any, x: Array) -> None:
        if x.size <= limits.SMALL < x.storage.type.size and x.storage.type.kind == "local":
            x = lazy.copy(cx, x)  # as a view, it would keep its storage from being updated in place
        readers[x.storage] += uses[var]
        env[var] = x

    def is_spare(storage: Storage) -> bool:
        is_mine = storage in owned or (storage.birth > start and storage.type.kind == "local")
        return is_mine and readers[storage] == 1

    for var, value in zip(jaxpr.constvars, consts, strict=True):
        if uses[var]:
            define(var, constant(cx, value, var.aval))
    for var, x in zip(jaxpr.invars, args, strict=True):
        define(var, x)
    call, is_profiled = cx.b.location, settings.current().probe is not None
    for eqn in equations:
        cx.b.location = lines.location_of(eqn, call) if is_profiled else call
        xs = [read(atom) for atom in eqn.invars]
        storages = [x.storage for x in xs]
        spare = frozenset(filter(is_spare, storages))
        readers.subtract(storages)
        e = Equation(eqn, spare, is_term=not terms.isdisjoint(eqn.outvars))
        for var, result in zip(eqn.outvars, apply(cx, e, xs), strict=True):
            define(var, result)
    cx.b.location = call
    return [read(atom) for atom in jaxpr.outvars]


def needed(jaxpr: Any) -> tuple[list[Any], Counter[Any]]:
    """The equations that print or that the results depend on, and how often each variable is used."""
    uses = Counter(atom for atom in jaxpr.outvars if not isinstance(atom, Literal))
    equations = []
    for eqn in reversed(jaxpr.eqns):
        if any(uses[var] for var in eqn.outvars) or any(map(side_effect.is_printing, eqn.effects)):
            equations.append(eqn)
            uses.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
    return equations[::-1], uses


def _terms(equations: Sequence[Any], uses: Counter[Any]) -> set[Any]:
    """The variables that only a sum reads, and each element just once."""
    terms: set[Any] = set()
    for eqn in equations:
        if eqn.primitive.name in ("add", "add_any", "sub", "reduce_sum"):
            # A reduction of one term is that term, which anything may read.
            least = eqn.outvars[0].aval.size + (eqn.primitive.name == "reduce_sum")
            once = (x for x in eqn.invars if not isinstance(x, Literal) and uses[x] == 1)
            terms.update(x for x in once if x.aval.size >= least or (eqn.invars[1:] and not x.aval.shape))
    return terms


def apply(cx: Context, e: Equation, xs: list[Array]) -> list[Array]:
    largest = max((aval.size for aval in e.avals), default=0)
    if not dtypes.holds(cx.index, 0, largest):
        raise unsupported(cx, f"an array of {largest:,} elements")
    for aval in e.avals:
        dtype_of(aval)  # refuses those that the IR cannot hold
    return as_list(RULES.get(e.name, RULES[UNKNOWN])(cx, e, *xs))


def as_list(results: Array | list[Array]) -> list[Array]:
    return results if isinstance(results, list) else [results]


def constant(cx: Context, value: Any, aval: Any) -> Array:
    dtype = dtype_of(aval)
    if aval.dtype == jax.dtypes.float0:
        return lazy.full(cx, aval.shape, dtype, ir.FALSE)
    if isinstance(value, jax.core.Tracer) and cx.closed:
        raise KernelError(
            "A custom derivative rule closes over a traced value.", "Pass that value as an argument."
        )
    if isinstance(value, jax.core.Tracer) or not (aval.size <= limits.SMALL or cx.closed):
        operand = cx.lift(value if isinstance(value, jax.Array | np.ndarray) else np.asarray(value))
        return ndarrays.converted(cx, operand, dtype)
    if pairs.is_key(dtype):
        with jax.ensure_compile_time_eval():
            words = np.asarray(jax.random.key_data(value)).reshape(-1, 2)
        found = [tuple(ir.Const(dtypes.UINT32, word) for word in key) for key in words]
    else:
        found = [elements.constant(dtype, x) for x in np.asarray(value).flat]
    return lazy.table(cx, aval.shape, dtype, found)


def inline(cx: Context, function: Callable[..., Any], *xs: Array, **statics: Any) -> list[Array]:
    """Compiles a call to a JAX function of arrays, which stands in for a primitive."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs]
    key = (function, *types, *statics.items())
    if key not in cx.jaxprs:
        with jax.enable_x64(cx.x64 or any(pairs.part_dtype(x.dtype).itemsize == 8 for x in xs)):
            cx.jaxprs[key] = jax.make_jaxpr(functools.partial(function, **statics))(*types)
    return run(cx, cx.jaxprs[key], xs)


def on_elements(cx: Context, function: Any, *xs: Element) -> list[Element]:
    """Compiles a jaxpr, or a JAX function, of scalars."""
    args = [lazy.scalar(cx, x) for x in xs]
    results = inline(cx, function, *args) if callable(function) else run(cx, function, args)
    return [lazy.read(cx, result, ()) for result in results]
