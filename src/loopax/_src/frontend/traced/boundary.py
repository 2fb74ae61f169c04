"""One call from a kernel to a JAX function: its arguments, its results and its errors."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from loopax._src.base import dtypes, jaxprs, side_effect
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, ndarrays, pairs, records
from loopax._src.frontend.arrays import lazy, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Deferred
from loopax._src.frontend.traced import closures, interpreter, objects
from loopax._src.frontend.values import (
    Access,
    Array,
    Num,
    clock,
    shape_of,
)

_AS_KERNEL = "Decorate it with loopax.kernel"


class HiddenStateError(KernelError):
    """A function gave other numbers on a second trace. Inlining it would not help."""


@dataclasses.dataclass(frozen=True)
class _Trace:
    jaxpr: Any
    tree: Any
    statics: dict[int, Any]  # the leaves of the result that are not JAX's arrays


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """JAX's rules hold: the results are immutable, and with x64 off, 64-bit arguments narrow."""
    return _call(cx, _name(callee), callee, args, keywords, as_numpy=False)


def call_as_numpy(cx: Context, name: str, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """`callee` stands in for NumPy's `name`: the results are new mutable arrays, and nothing narrows."""
    return _call(cx, name, callee, args, keywords, as_numpy=True)


def _name(callee: Any) -> str:
    if isinstance(callee, Deferred):
        return callee.args[1] if callee.function is getattr else f"{_name(callee.function)}(...)"
    return getattr(callee, "__name__", None) or getattr(callee, "name", type(callee).__name__)


def _call(
    cx: Context, name: str, callee: Any, args: Sequence[Any], keywords: dict[str, Any], as_numpy: bool
) -> Any:
    export = closures.Export(name)
    make = export.add((callee, tuple(args), keywords))
    parts = [pairs.part_dtype(ndarrays.dtype_of(cx, x)) for x in export.values]
    in_numbas_integers = cx.numba and not any(map(dtypes.is_float, parts))
    wide = as_numpy and (in_numbas_integers or any(part.itemsize == 8 for part in parts))
    with jax.enable_x64(cx.x64 or wide):
        types = [type_of(cx, x) for x in export.values]
        key = (wide, *export.key, *types)
        if key not in cx.jaxprs:
            cx.jaxprs[key] = _trace(name, make, types)
            if _is_users(callee) and _numbers(cx.jaxprs[key]) != _numbers(_trace(name, make, types)):
                raise HiddenStateError(
                    f"`{name}` gives other numbers each time it runs, but JAX would trace it only once.",
                    "For random numbers, pass a key and use jax.random. Pass other values as arguments.",
                )
    trace = cx.jaxprs[key]
    statics, again = trace.statics, Deferred(callee, tuple(args), keywords)
    if export.values or export.has_closures:  # what holds the trace's tracers is made anew where it is used
        is_function = jax.tree_util.treedef_is_leaf(trace.tree) and callable(statics.get(0))
        if is_function or objects.captures(trace.tree):
            return again
        statics = {
            k: Deferred(_leaf, (again, k), {}) if objects.captures(x) else x for k, x in statics.items()
        }
    given = [ndarrays.converted(cx, x, type_.dtype) for x, type_ in zip(export.values, types, strict=True)]
    start = next(clock)
    with cx.compiling(cx.callee._replace(name=cx.callee.name or name)):  # errors name what the user called
        results = interpreter.run(cx, trace.jaxpr, given)
    owners = Counter(x.storage for x in results)

    def handed_over(x: Array, aval: Any) -> Any:
        if not x.shape:
            return ndarrays.scalar(lazy.read(cx, x, ()), aval.weak_type)
        if x in given and not as_numpy and not x.access.may_change:
            return x
        is_new = x.storage.birth > start and x.storage.type.kind == "local" and owners[x.storage] == 1
        x = x if is_new and layouts.is_whole(x) else lazy.copy(cx, x)
        return views.with_access(x, Access.MUTABLE if as_numpy else Access.FROZEN)

    kept = _kept_arguments(trace.jaxpr, export.values) if isinstance(callee, type) else {}
    values = (
        kept[k] if k in kept else handed_over(x, aval)
        for k, (x, aval) in enumerate(zip(results, trace.jaxpr.out_avals, strict=True))
    )
    leaves = [statics[k] if k in statics else next(values) for k in range(trace.tree.num_leaves)]
    return trace.tree.unflatten(leaves)


def _kept_arguments(closed: Any, args: Sequence[Any]) -> dict[int, Array]:
    """The results of a constructor that are its arrays as they came. As in Python, those are no copies."""
    jaxpr = jaxprs.opened(closed)[0]
    arrays = {id(var): x for var, x in zip(jaxpr.invars, args, strict=True) if isinstance(x, Array)}
    return {k: arrays[id(atom)] for k, atom in enumerate(jaxpr.outvars) if id(atom) in arrays}


def _leaf(result: Any, position: int) -> Any:
    return closures.flatten(result)[0][position]


def type_of(cx: Context, x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(ndarrays.dtype_of(cx, x), allow_extended_dtype=True)
    weak = all(not isinstance(z, Num | Array) or (isinstance(z, Num) and z.weak) for z in jax.tree.leaves(x))
    return jax.ShapeDtypeStruct(shape_of(x), dtype, weak_type=weak and dtype != dtypes.BOOL)


def _trace(name: str, make: Callable[[Sequence[Any]], Any], types: Sequence[Any]) -> _Trace:
    found: list[Any] = []

    def flat(*tracers: Any) -> list[Any]:
        given = make(tracers)
        before = _contents(given)
        leaves, tree = closures.flatten(closures.invoke(*given))
        if _contents(given) != before:
            raise KernelError(
                f"`{name}` changes one of its arguments, but JAX traces it on copies of them.",
                "Return the new value instead.",
            )
        found.extend([tree, {k: x for k, x in enumerate(leaves) if not isinstance(x, jax.Array)}])
        return [x for x in leaves if isinstance(x, jax.Array)]

    flat.__name__ = flat.__qualname__ = name
    return _Trace(jaxpr_of(name, flat, types), *found)


def _is_users(callee: Any) -> bool:
    return inspect.isfunction(callee) and (callee.__module__ or "").partition(".")[0] not in ("jax", "loopax")


def _numbers(trace: _Trace) -> list[Any]:
    """What a trace took from Python and NumPy, where a hidden state such as np.random's would show."""
    jaxpr, constants = jaxprs.opened(trace.jaxpr)
    atoms = (*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars)
    found = (*(atom.val for atom in atoms if isinstance(atom, Literal)), *constants, *trace.statics.values())
    plain = (x for x in found if isinstance(x, int | float | np.number | np.ndarray))
    return [int(x) if isinstance(x, int) else np.asarray(x).tobytes() for x in plain]


def _contents(call: Any) -> tuple[Any, list[closures.Identity]]:
    owner = call[0].__self__ if inspect.ismethod(call[0]) else None
    leaves, tree = closures.flatten(records.opened((call, owner)))
    return tree, [closures.Identity(leaf) for leaf in leaves]


def jaxpr_of(name: str, function: Callable[..., Any], types: Sequence[Any]) -> Any:
    try:
        jaxpr = jax.make_jaxpr(function)(*types)
    except (KernelError, RecursionError):
        raise
    except Exception as error:
        raise _explain(name, error) from error
    if not all(map(side_effect.is_printing, jaxpr.effects)):
        raise KernelError(
            f"`{name}` has a side effect, such as a callback, and a kernel can only print.",
            "Return the value and use it outside, or use jax.debug.print or jax.debug.callback.",
        )
    return jaxpr


def _explain(name: str, error: Exception) -> KernelError:
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return KernelError(
            f"`{name}` is traced by JAX, and it passes a run-time value to NumPy.",
            f"{_AS_KERNEL}, or use jax.numpy in it.",
        )
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return KernelError(
            f"`{name}` is traced by JAX, and it branches on a run-time value.",
            f"{_AS_KERNEL}, or use jnp.where or lax.cond in it.",
        )
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        return KernelError(
            f"`{name}` is traced by JAX, and it needs a run-time value as a Python number or a shape.",
            f"{_AS_KERNEL} if it uses range(...) or math on that value. Shapes must be static.",
        )
    first_line = str(error).strip().partition("\n")[0]
    return KernelError(
        f"JAX cannot trace `{name}`: {type(error).__name__}: {first_line}",
        f"Make the call work under jax.jit. {_AS_KERNEL} if it is plain Python that writes to arrays.",
    )
