"""One call from a kernel to a JAX function: its arguments, its results and its errors."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from loopax._src.base import dtypes, jaxprs, side_effect
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, layouts, ndarrays, pairs, ufuncs
from loopax._src.frontend.arrays import lazy, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Deferred
from loopax._src.frontend.traced import closures, interpreter, state, symbolic
from loopax._src.frontend.traced.closures import Call, Made, Replay
from loopax._src.frontend.values import (
    Access,
    Array,
    Num,
    clock,
    extents_of,
    shape_of,
)

_AS_KERNEL = "Decorate it with loopax.kernel"


@dataclasses.dataclass(frozen=True)
class _Trace:
    jaxpr: Any
    tree: Any
    statics: dict[Any, Any]  # the leaves of the result that are not JAX's arrays
    replayed: Collection[int | None]  # the positions of those that cannot outlive it, or None for the whole
    changed: Collection[int]  # the calls in its history whose results it changes


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """JAX's rules hold: the results are immutable, and with x64 off, 64-bit arguments narrow."""
    return _call(cx, _name(callee), callee, args, keywords, as_numpy=False)


def call_as_numpy(cx: Context, name: str, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """`callee` stands in for NumPy's `name`: the results are new mutable arrays, and nothing narrows."""
    return _call(cx, name, callee, args, keywords, as_numpy=True)


def _name(callee: Any) -> str:
    if isinstance(callee, Deferred):
        return callee.args[1]
    if isinstance(callee, Made):
        return f"{callee.call.name}(...)"
    return getattr(callee, "__name__", None) or getattr(callee, "name", type(callee).__name__)


def _call(
    cx: Context, name: str, callee: Any, args: Sequence[Any], keywords: dict[str, Any], as_numpy: bool
) -> Any:
    this = Call(cx, name, callee, args, keywords)
    history = this.history()
    exported = [x for call in history for x in call.values]
    parts = [pairs.part_dtype(ndarrays.dtype_of(cx, x)) for x in exported]
    in_numbas_integers = cx.numba and not any(map(dtypes.is_float, parts))
    wide = as_numpy and (in_numbas_integers or any(part.itemsize == 8 for part in parts))
    symbols = symbolic.Symbols(cx, name, exported)

    def trace_for(shape: Callable[[Any], Any]) -> _Trace:
        with jax.enable_x64(cx.x64 or wide):
            types = [type_of(cx, x, shape) for x in exported]
            key = (wide, *types, *((*call.key, *map(history.index, call.needs)) for call in history))
            if key not in cx.jaxprs:
                cx.jaxprs[key] = _trace(history, types, not as_numpy and callee is not jax.debug.callback)
        return cx.jaxprs[key]

    trace = _with_symbols(symbols, trace_for) if symbols.names else trace_for(shape_of)
    if symbols.names and symbolic.suits_scalars(trace.jaxpr) and _are_positional(exported, args):
        result = ufuncs.apply(cx, lambda *xs: _call(cx, name, callee, xs, keywords, as_numpy), *args)
        return result if as_numpy else views.with_access(result, Access.FROZEN)
    statics = trace.statics | {k: Made(this, k) for k in trace.replayed}
    if trace.replayed or trace.changed:
        _keep(cx, this, [history[k] for k in trace.changed], [statics[k] for k in trace.replayed])
    if None in trace.replayed:
        return statics[None]
    given = [
        ndarrays.for_jax(cx, x, aval.dtype) for x, aval in zip(exported, trace.jaxpr.in_avals, strict=True)
    ]
    start = next(clock)
    with cx.compiling(cx.callee._replace(name=cx.callee.name or name)):  # errors name what the user called
        results = (
            symbols.run(trace.jaxpr, given) if symbols.names else interpreter.run(cx, trace.jaxpr, given)
        )
    owners = Counter(x.storage for x in results)

    def handed_over(x: Array, aval: Any) -> Any:
        if not x.shape:
            return ndarrays.scalar(lazy.read(cx, x, ()), aval.weak_type)
        if x in given and not as_numpy and not x.access.may_change:
            return x
        is_new = x.storage.birth > start and x.storage.type.kind == "local" and owners[x.storage] == 1
        x = x if is_new and layouts.is_whole(x) else lazy.copy(cx, x)
        return views.with_access(x, Access.MUTABLE if as_numpy else Access.FROZEN)

    kept = _kept_arguments(trace.jaxpr, exported) if isinstance(callee, type) else {}
    values = (
        kept[k] if k in kept else handed_over(x, aval)
        for k, (x, aval) in enumerate(zip(results, trace.jaxpr.out_avals, strict=True))
    )
    leaves = [statics[k] if k in statics else next(values) for k in range(trace.tree.num_leaves)]
    return trace.tree.unflatten(leaves)


def _with_symbols(symbols: symbolic.Symbols, trace_for: Callable[..., _Trace]) -> _Trace:
    """To JAX a symbol is at least 1. So where a function refuses an empty array, the item must fail."""

    def attempt(shape: Callable[[Any], Any]) -> _Trace | None:
        try:
            return trace_for(shape)
        except KernelError:
            return None

    if (trace := attempt(symbols.shape)) is None and len(symbols.names) > 1:
        symbols.join()
        trace = attempt(symbols.shape)
    if trace is None or trace.replayed or trace.changed:
        raise symbols.refusal()
    if not attempt(lambda x: tuple(n if isinstance(n, int) else 0 for n in extents_of(x))):
        symbols.require_elements()
    return trace


def _are_positional(values: Sequence[Any], args: Sequence[Any]) -> bool:
    """Whether each array among the values is an argument of its own."""
    return all(x in [z for z in args if isinstance(z, Array)] for x in values if isinstance(x, Array))


def _keep(cx: Context, call: Call, changed: Sequence[Call], made: Sequence[Made]) -> None:
    """Readies `call` to be repeated. See Note [Replays] in closures.py."""
    call.values = [
        lazy.copy(cx, x) if isinstance(x, Array) and x.access.may_change else x for x in call.values
    ]
    for x in made:
        x.scope = cx.b.scope
    for earlier in changed:
        if earlier.scope is not cx.b.scope:
            raise KernelError(
                f"`{call.name}` changes what `{earlier.name}` made, which is outside this loop or branch. "
                "But it is JAX code, which runs only once, when it is traced.",
                "Make the two calls side by side, with no loop, branch or early return between them.",
            )
        earlier.changes.append(call)


def _kept_arguments(closed: Any, args: Sequence[Any]) -> dict[int, Array]:
    """The results of a constructor that are its arrays as they came. As in Python, those are no copies."""
    jaxpr = jaxprs.opened(closed)[0]
    arrays = {id(var): x for var, x in zip(jaxpr.invars, args, strict=True) if isinstance(x, Array)}
    return {k: arrays[id(atom)] for k, atom in enumerate(jaxpr.outvars) if id(atom) in arrays}


def type_of(cx: Context, x: Any, shape: Callable[[Any], Any] = shape_of) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(ndarrays.dtype_of(cx, x), allow_extended_dtype=True)
    weak = all(not isinstance(z, Num | Array) or (isinstance(z, Num) and z.weak) for z in jax.tree.leaves(x))
    return jax.ShapeDtypeStruct(shape(x), dtype, weak_type=weak and dtype != dtypes.BOOL)


def _trace(history: Sequence[Call], types: Sequence[Any], is_checked: bool) -> _Trace:
    """Traces the last call of `history`. The library's own functions need not be checked for state."""
    name = history[-1].name
    found: list[Any] = []

    def flat(*tracers: Any) -> list[Any]:
        replay, rest = Replay(), iter(tracers)
        for call in history:
            replay.tracers = [next(rest) for _ in call.values]
            callee, args, keywords = given = call.arguments(replay)
            watch = _Watch(history, given, replay) if is_checked and call is history[-1] else None
            replay.results[call] = callee(*args, **keywords)
        leaves, tree = closures.flatten(replay.results[call])
        statics = {k: x for k, x in enumerate(leaves) if not isinstance(x, jax.Array)}
        replayed = _replayed(history, isinstance(callee, type), tree, statics) if watch else ()
        found.extend([tree, statics, replayed, watch.changed_calls() if watch else ()])
        return [x for x in leaves if isinstance(x, jax.Array)]

    flat.__name__ = flat.__qualname__ = name
    return _Trace(jaxpr_of(name, flat, types), *found)


class _Watch:
    """Sees what the last call of `history` changes."""

    def __init__(self, history: Sequence[Call], given: Any, replay: Replay) -> None:
        self.name, self.given = history[-1].name, state.Snapshot(given)
        self.given.refuse_hidden_sources(self.name)
        self.made = [state.Snapshot(replay.results[call], is_own=True) for call in history[:-1]]
        self.outside = state.Snapshot([call.statics for call in history] if self.made else None)

    def changed_calls(self) -> list[int]:
        """A replay repeats a change to what an earlier call made. Any other would be lost."""
        for x in self.given.changed():
            if id(x) in self.outside.held or not any(id(x) in made.held for made in self.made):
                raise state.changed_once(self.name, x)
        return [k for k, made in enumerate(self.made) if made.changed()]


def _replayed(
    history: Sequence[Call], constructs: bool, tree: Any, statics: dict[int, Any]
) -> list[int | None]:
    has_tracers = any(call.values or call.has_closures for call in history)
    if has_tracers and state.captures(tree):
        return [None]
    given = {id(x) for call in history for x in call.statics}
    new = {k: x for k, x in statics.items() if id(x) not in given and not state.is_inert(x)}
    is_object = constructs and any(not (classes.is_record(x) or state.is_jaxs_own(x)) for x in new.values())
    if history[1:] or is_object or state.remembers(list(new.values())):  # which its other results may share
        return [k for k, x in statics.items() if k in new or state.captures(x)]
    return [k for k, x in statics.items() if has_tracers and state.captures(x)]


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
