"""Calls, branches and loops. Small arrays cross them as scalars, and large ones in memory."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from loopax._src import ir
from loopax._src.base import dtypes, jaxprs, limits
from loopax._src.frontend import pairs
from loopax._src.frontend.arrays import elements, folds, lazy, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import equinox, interpreter
from loopax._src.frontend.traced.equation import Equation, Rule, dtype_of
from loopax._src.frontend.values import Array

_WHILE_TRIPS = 1000  # a guess, to judge whether to store what the body reads from outside


class _Crossing:
    """Takes some arrays out of a branch, or from one iteration to the next."""

    def __init__(self, cx: Context, avals: Sequence[Any]) -> None:
        self.cx, self.avals = cx, avals
        self.homes = {
            k: lazy.new(cx, dtype_of(x), x.shape) for k, x in enumerate(avals) if x.size > limits.SMALL
        }
        self.storages = {home.storage for home in self.homes.values()}

    def send(self, xs: Sequence[Array]) -> list[ir.Value]:
        """Writes the large arrays home, all as if at once, and returns the scalars of the small ones."""
        small = [z for k, x in enumerate(xs) if k not in self.homes for z in lazy.read_all(self.cx, x)]
        maps.assign_all(self.cx, list(self.homes.values()), [xs[k] for k in self.homes])
        return elements.parts(*small)

    def receive(self, scalars: Sequence[ir.Value]) -> list[Array]:
        rest = iter(scalars)

        def small(aval: Any) -> Array:
            dtype = dtype_of(aval)
            found = [
                elements.element([next(rest) for _ in range(pairs.width(dtype))]) for _ in range(aval.size)
            ]
            return lazy.table(self.cx, aval.shape, dtype, found)

        return [self.homes[k] if k in self.homes else small(aval) for k, aval in enumerate(self.avals)]


def _call(parameter: str) -> Rule:
    return lambda cx, e, *xs: interpreter.run(cx, e[parameter], xs, e.spare)


def _cond(cx: Context, e: Equation, which: Array, *xs: Array) -> list[Array]:
    if equinox.messages(e["branches"][-1]):
        return equinox.error_if(cx, e, which, *xs)
    b, k, crossing = cx.b, lazy.read(cx, which, ()), _Crossing(cx, e.avals)

    def among(low: int, high: int) -> list[ir.Value]:
        if high - low == 1:
            return crossing.send(interpreter.run(cx, e["branches"][low], xs))
        middle = (low + high) // 2
        return b.if_(b.op("lt", k, middle), lambda: among(low, middle), lambda: among(middle, high))

    return crossing.receive(among(0, len(e["branches"])))


def _platform(cx: Context, e: Equation) -> list[Array]:
    """Every branch means the same, and one program serves all devices, so it takes the portable one."""
    platforms = e["platforms"]
    portable = next(k for k, names in enumerate(platforms) if names is None or "cpu" in names)
    return [lazy.scalar(cx, ir.Const(e.dtype, portable))]


def _two_starts(inits: list[ir.Value]) -> tuple[int, list[ir.Value], list[ir.Value]] | None:
    """If an integer carry starts at n or at n + 1: its position, and the carries in each case.

    Note [A common start]. A Runge-Kutta step skips its first stage where it can reuse the last one. The stage
    would then differ between lanes, and each read of the tableau be a gather. So the items that are behind
    take one turn before the loop, and all enter it with the same count.
    """
    for k, x in enumerate(inits):
        choice = x.made_by("select") if dtypes.is_int(x.dtype) else None
        values = sorted(z.value for z in choice.args[1:] if isinstance(z, ir.Const)) if choice else []
        if len(values) == 2 and values[0] + 1 == values[1]:
            behind, ahead = ([*inits[:k], ir.Const(x.dtype, n), *inits[k + 1 :]] for n in values)
            return k, behind, ahead
    return None


def _most_trips(inits: list[ir.Value], params: list[ir.Value], yields: list[ir.Value]) -> ir.Value:
    """The count of a loop that tests `k < n` as it adds one to k. Reverse mode sizes its tape by that."""
    starts = {
        new: init.value
        for init, param, new in zip(inits, params, yields[1:], strict=True)
        if isinstance(init, ir.Const) and dtypes.is_int(init.dtype)
        if (add := new.made_by("add")) and add.args == (param, ir.Const(init.dtype, 1))
    }
    tests, counts = yields[:1], []
    for test in tests:
        if both := test.made_by("and"):
            tests += both.args
        elif (less := test.made_by("lt")) and less.args[0] in starts and isinstance(less.args[1], ir.Const):
            counts.append(less.args[1].value - starts[less.args[0]])
    most = min(counts, default=0)
    return ir.Const(dtypes.INT32, most) if 0 < most < 2**31 else ir.FOREVER


def _while(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    first, second = e["cond_nconsts"], e["cond_nconsts"] + e["body_nconsts"]
    b, crossing = cx.b, _Crossing(cx, e.avals)

    def test(scalars: list[ir.Value]) -> Array:
        return interpreter.run(cx, e["cond_jaxpr"], [*xs[:first], *crossing.receive(scalars)])[0]

    def any_of(going: Array) -> ir.Value:
        return (
            lazy.read(cx, folds.reduce(cx, "or", going, range(going.ndim)), ())
            if mapped
            else lazy.read(cx, going, ())
        )

    def where(going: Array, new: Array, old: Array) -> Array:
        going = views.expand(cx, going, old.shape, range(going.ndim))
        return maps.elementwise(cx, functools.partial(elements.select, b), going, new, old)

    def step(scalars: list[ir.Value]) -> list[ir.Value]:
        old = crossing.receive(scalars)
        new = interpreter.run(
            cx, e["body_jaxpr"], [*xs[first:second], *old], () if mapped else crossing.storages
        )
        if mapped:
            new = list(map(functools.partial(where, test(scalars)), new, old))
        scalars = crossing.send(new)
        return [any_of(test(scalars)), *scalars]

    inits = crossing.send(xs[second:])
    going = test(inits)
    mapped = bool(going.shape)  # by jax.vmap: it runs until every item is done, and those that are stay put
    go = any_of(going)
    if not (mapped or e["cond_jaxpr"].effects) and (
        starts := _two_starts(inits)
    ):  # see Note [A common start]
        k, behind, ahead = starts
        if any_of(test(behind)) == ir.TRUE:
            is_behind = b.op("eq", inits[k], behind[k])
            go, *inits = b.if_(is_behind, lambda: step(behind), lambda: [any_of(test(ahead)), *ahead])
    if go == ir.FALSE:
        return crossing.receive(inits)
    with cx.repeating(_WHILE_TRIPS), b.inside() as scope:
        yields = step([scope.param(x.type) for x in inits])
    count, body = _most_trips(inits, scope.params, yields), scope.finish(yields)
    body = ir.Block((ir.Value(count.dtype), *body.params), body.ops, body.yields)
    return crossing.receive(b.close_loop(count, go, inits, body))


def _scan(cx: Context, e: Equation, *args: Array) -> list[Array]:
    consts, inits, xs = jaxprs.scan_split(e.eqn.params, args)
    length, crossing = e["length"], _Crossing(cx, e.avals[: len(inits)])
    stacks = [lazy.new(cx, dtype_of(aval), aval.shape) for aval in e.avals[len(inits) :]]

    def step(i: ir.Value, *scalars: ir.Value) -> list[ir.Value]:
        i = cx.b.op("sub", length - 1, i) if e["reverse"] else i
        given = [*consts, *crossing.receive(scalars), *(views.row(cx, x, [i]) for x in xs)]
        results = interpreter.run(cx, e["jaxpr"], given, crossing.storages)
        for stack, y in zip(stacks, results[len(inits) :], strict=True):
            lazy.fill(cx, views.row(cx, stack, [i]), y)
        return crossing.send(results[: len(inits)])

    return [*crossing.receive(loops.serial(cx, length, step, crossing.send(inits))), *stacks]


def _high_level(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    return interpreter.inline(cx, jaxprs.expand_high_level(e.eqn), *xs)


def _checkpoint(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    """A map with one iteration, which reverse mode runs again. It always recomputes scalar arithmetic."""
    equations = e["jaxpr"].eqns
    is_small = all(getattr(x.aval, "size", 1) <= limits.SMALL for eqn in equations for x in eqn.outvars)
    if is_small and not any(_has_loop(eqn) for eqn in equations):
        return interpreter.run(cx, e["jaxpr"], xs, e.spare)
    results = [lazy.new(cx, dtype_of(aval), aval.shape) for aval in e.avals]

    def run(_: object) -> None:
        for result, x in zip(results, interpreter.run(cx, e["jaxpr"], xs), strict=True):
            lazy.fill(cx, result, x)

    loops.map_(cx, 1, run)
    return results


def _has_loop(equation: Any) -> bool:
    inner = (eqn for jaxpr in jaxprs_in_params(equation.params) for eqn in jaxpr.eqns)
    return equation.primitive.name in ("scan", "while", "loopax") or any(map(_has_loop, inner))


RULES: dict[str, Rule] = {
    "cond": _cond,
    "platform_index": _platform,
    "while": _while,
    "scan": _scan,
    "call_hi_primitive": _high_level,
    "jit": _call("jaxpr"),
    "remat2": _checkpoint,
    "closed_call": _call("call_jaxpr"),
    "eval_jaxpr": _call("call_jaxpr"),
    "custom_jvp_call": _call("call_jaxpr"),
    "custom_vjp_call": _call("call_jaxpr"),
}
