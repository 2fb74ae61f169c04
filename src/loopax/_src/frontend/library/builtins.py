"""Python's built-in functions."""

import builtins
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import FLOAT64, INT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    flow,
    integers,
    iteration,
    lists,
    ndarrays,
    operators,
    reductions,
    scalars,
    traced,
    updates,
)
from loopax._src.frontend.arrays import folds
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.flow import BREAK, NEXT, VALUE, Env, State
from loopax._src.frontend.library import rounding, sharing
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import array_dtype, cast, kind_of
from loopax._src.frontend.values import (
    Array,
    Complex,
    Dynamic,
    Num,
    Stack,
    Unreachable,
    describe,
    has_pairs,
    is_static,
    static_int,
)


def static_call(function: Callable[..., Any]) -> Rule:
    """A rule for a pure function that can run only at trace time."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        args = tuple(static_int(x) if isinstance(x, Num) and static_int(x) is not None else x for x in args)
        if not is_static((args, keywords)):
            name = getattr(function, "__name__", function)
            raise KernelError(
                f"`{name}` takes only values that are known at trace time.", "Write it as a loop."
            )
        return run_static(function, *args, **keywords)

    return rule


def _len(cx: Context, x: Any) -> Any:
    if isinstance(x, Array):
        return ndarrays.size(cx, x.shape[:1])
    if isinstance(x, Stack):
        return lists.length(cx, x)
    if isinstance(x, iteration.Range | iteration.Iteration) and x.bounds:
        return to_int(cx, iteration.length(cx, iteration.iterate(cx, x)))
    if isinstance(x, Dynamic):
        raise KernelError(f"{describe(x).capitalize()} has no length.", "Was it mapped over once too often?")
    return run_static(len, x)


def to_int(cx: Context, x: Any = 0) -> Any:
    if isinstance(x, str | int) or (isinstance(x, float) and math.isfinite(x)):
        return run_static(int, x)
    kind = kind_of(cx, x)
    value = cast(cx, x, kind.dtype)
    if cx.numba:
        return Num(cx.b.convert(value, dtypes.UINT64 if kind.dtype == dtypes.UINT64 else INT64), weak=True)
    if dtypes.is_float(kind.dtype):
        return integers.of_float(cx, value)
    return integers.number(cx, value, not dtypes.holds(cx.int, *dtypes.bounds(array_dtype(cx, kind))))


def _float(cx: Context, x: Any = 0.0) -> Any:
    if not isinstance(x, Dynamic):
        return run_static(float, x)
    return Num(cast(cx, x, FLOAT64 if kind_of(cx, x).dtype == FLOAT64 else cx.float), weak=True)


def _bool(cx: Context, x: Any = False) -> Any:
    value = operators.truth(cx, x)
    return value.value if isinstance(value, ir.Const) else Num(value, weak=True)


def item(cx: Context, a: Any) -> Any:
    """The one element of `a`, as a Python number."""
    x = sharing.reshape(cx, a, ())
    if isinstance(x, Complex):
        return Complex(_float(cx, x.first), _float(cx, x.second))
    return {"b": _bool, "f": _float}.get(dtypes.KINDS[kind_of(cx, x).dtype], to_int)(cx, x)


def _round(cx: Context, number: Any, ndigits: Any = None) -> Any:
    if is_static((number, ndigits)) and (not isinstance(number, float) or math.isfinite(number)):
        return run_static(round, number, ndigits)
    kind = kind_of(cx, number)
    if ndigits is None:
        return to_int(cx, scalars.apply(cx, "rint", kind, number) if dtypes.is_float(kind.dtype) else number)
    return rounding.round_to(cx, number, ndigits, exact=kind.is_pythons)


def _pow(cx: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(cx, "pow", base, exp)
    return static_call(pow)(cx, base, exp, mod)


def _fold(cx: Context, iterable: Any, start: Any, step: Callable[[Env, Any], State]) -> Any:
    """A `for` loop with one variable, VALUE."""
    items = iteration.iterate(cx, iterable)
    if isinstance(items.count, int) and (
        items.unrolled or (isinstance(iterable, range) and items.count < 64)
    ):
        turns = [lambda env, k=k: step(env, items.item(k)) for k in range(items.count)]
        state = flow.sequence(cx, {NEXT: {VALUE: start}}, turns)
    else:
        count = iteration.count_of(cx, items)
        state = flow.loop(cx, {VALUE: start}, [VALUE], count, None, lambda env, k: step(env, items.item(k)))
    state = flow.resume(cx, state, BREAK)
    if not state:
        raise Unreachable
    return state[NEXT][VALUE]


def reduce(cx: Context, function: Callable[[Any, Any], Any], iterable: Any, start: Any) -> Any:
    return _fold(cx, iterable, start, lambda env, x: {NEXT: {VALUE: function(env[VALUE], x)}})


def as_stack(cx: Context, iterable: Any) -> Stack:
    """A new list that can change."""
    stack = lists.new(cx, cx.b.location, [])
    reduce(cx, lambda _, x: lists.append(cx, stack, x), iterable, None)
    return stack


def _list(cx: Context, iterable: Any = ()) -> Any:
    items = iteration.iterate(cx, iterable)
    is_fixed = isinstance(items.count, int) and not isinstance(iterable, Stack)
    return list(iteration.unroll(cx, items)) if is_fixed else as_stack(cx, items)


def _sum(cx: Context, iterable: Any, start: Any = 0) -> Any:
    def add(total: Any, term: Any) -> Any:
        updates.check_accumulator(cx, "add", total, term, isinstance(iterable, Array))
        return operators.binary(cx, "add", updates.variable(cx, total, term), term)

    if not isinstance(iterable, Array) or iterable.shape[0] == 0 or has_pairs(iterable) or has_pairs(start):
        return reduce(cx, add, iterable, start)
    first = add(start, Num(ir.Const(iterable.dtype, 0)))  # np.sum widens small integers, but `+` does not
    total = folds.reduce(
        cx, "add", iterable, [0], first.dtype if isinstance(first, Num) else ndarrays.dtype_of(cx, first)
    )
    total = ndarrays.settle(cx, total)
    is_scalar = isinstance(first, Num) and isinstance(total, Num)
    return operators.binary(cx, "add", start, kind_of(cx, first).number(total.value) if is_scalar else total)


def _search(wanted: bool, cx: Context, iterable: Any) -> Any:
    """`any` or `all`, which stop at the first item whose truth is `wanted`."""
    if (
        isinstance(iterable, Array)
        and iterable.ndim == 1
        and iterable.storage.expression
        and not has_pairs(iterable)
    ):
        return _bool(
            cx, reductions.reduce(cx, "any" if wanted else "all", iterable)
        )  # to stop, it would be stored

    def step(env: Env, x: Any) -> State:
        arms = [lambda _: flow.leave(BREAK, {VALUE: wanted}), lambda env: {NEXT: env}]
        return flow.branch(cx, operators.truth(cx, x), env, *(arms if wanted else arms[::-1]))

    return _fold(cx, iterable, not wanted, step)


def _extreme(name: str, cx: Context, first: Any, *rest: Any) -> Any:
    if is_static((first, rest)) and not any(
        isinstance(x, np.ndarray) for x in jax.tree.leaves((first, rest))
    ):
        return run_static(getattr(builtins, name), first, *rest)
    items = iteration.iterate(cx, (first, *rest) if rest else first)
    nonempty = cx.b.op("lt", 0, iteration.count_of(cx, items))
    if nonempty == ir.FALSE:
        raise KernelError(f"`{name}` of an empty sequence.", "Test its length first.")
    cx.b.check(nonempty, ir.Failure("ValueError", (f"{name}() of an empty sequence",)))
    choose = functools.partial(scalars.extreme, cx, name)
    return reduce(cx, choose, iteration.skip_first(cx, items), items.item(0))


def _isinstance(cx: Context, x: Any, classes: Any) -> bool:
    x = [] if isinstance(x, Stack) else x
    if isinstance(x, Dynamic):
        wanted = jax.tree.leaves(classes)
        known = tuple | list | dict | str | slice
        if not all(c is np.ndarray or (isinstance(c, type) and issubclass(c, known)) for c in wanted):
            raise KernelError("A run-time value has no Python class.", "Test x.ndim or x.dtype.")
        x = np.empty(0) if isinstance(x, Array) else x
    return run_static(isinstance, x, classes)


def _breakpoint(cx: Context, *args: Any, **keywords: Any) -> None:
    raise KernelError(
        "A compiled kernel cannot stop at a breakpoint.",
        "Print the values, or run the plain function, kernel.py_func(...), where pdb works.",
    )


FUNCTIONS: dict[Hashable, Rule] = {
    len: _len,
    range: iteration.range_,
    enumerate: iteration.enumerate_,
    zip: iteration.zip_,
    reversed: iteration.reversed_,
    itertools.product: iteration.product,
    int: to_int,
    float: _float,
    bool: _bool,
    round: _round,
    pow: _pow,
    abs: lambda cx, x: operators.unary(cx, "abs", x),
    divmod: lambda cx, x, y: (operators.binary(cx, "floordiv", x, y), operators.binary(cx, "mod", x, y)),
    min: functools.partial(_extreme, "min"),
    max: functools.partial(_extreme, "max"),
    sum: _sum,
    any: functools.partial(_search, True),
    all: functools.partial(_search, False),
    tuple: lambda cx, x=(): tuple(iteration.unroll(cx, x)),
    list: _list,
    dict: lambda cx, *args, **keywords: run_static(dict, *args, **keywords),
    slice: lambda cx, *parts: run_static(slice, *parts),
    isinstance: _isinstance,
    print: traced.print_,
    breakpoint: _breakpoint,
    **{
        function: static_call(function)
        for function in (
            *(callable, chr, getattr, hasattr, issubclass, ord, repr, sorted, str),
            *(math.comb, math.factorial, math.perm, np.dtype, np.finfo, np.iinfo, np.issubdtype),
            *(jnp.finfo, jnp.iinfo, jnp.issubdtype),
        )
    },
}
