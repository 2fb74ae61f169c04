"""Operators on any values: numbers, arrays, and static objects."""

import functools
import operator
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL
from loopax._src.base.errors import KernelError
from loopax._src.frontend import iteration, lists, ndarrays, records, reductions, scalars, traced, ufuncs
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.values import (
    Array,
    Complex,
    Dynamic,
    Num,
    Pair,
    Stack,
    describe,
    has_pairs,
    is_number,
    is_ragged,
    is_static,
    static_int,
)


def binary(cx: Context, name: str, x: Any, y: Any) -> Any:
    """`name` is the operator's name in Python's `operator` module."""
    if isinstance(x, Array) or isinstance(y, Array):
        x, y = ndarrays.from_sequence(cx, x), ndarrays.from_sequence(cx, y)
        if name == "matmul":
            return _on_pairs(cx, name, x, y) if has_pairs(x) or has_pairs(y) else reductions.matmul(cx, x, y)
        return ufuncs.apply(cx, functools.partial(binary, cx, name), x, y)
    if all(is_number(z) or isinstance(z, Pair) for z in (x, y)) and (has_pairs(x) or has_pairs(y)):
        return _on_pairs(cx, name, x, y)
    if is_number(x) and is_number(y) and name != "matmul":
        return scalars.binary(cx, name, x, y)
    if name in ("eq", "ne") and (isinstance(x, records.Member) or isinstance(y, records.Member)):
        return records.equal(cx, x, y, negated=name == "ne")
    if name in ("eq", "ne") and isinstance(x, tuple | list) and type(x) is type(y) and not is_static((x, y)):
        same: ir.Value = ir.Const(BOOL, len(x) == len(y))
        for pair in zip(x, y, strict=False):
            same = cx.b.op("and", same, truth(cx, binary(cx, "eq", *map(cx.lift, pair))))
        return Num(same if name == "eq" else cx.b.op("not", same), weak=True)
    x, y = (static_int(z) if isinstance(z, Num) and static_int(z) is not None else z for z in (x, y))
    for given, times in ((x, y), (y, x)):
        if name == "mul" and type(given) is list and isinstance(times, Num) and dtypes.is_int(times.dtype):
            return lists.repeated(cx, given, times)
    joins_sequences = name in ("add", "mul") and not isinstance(x, Dynamic) and not isinstance(y, Dynamic)
    if not joins_sequences and not is_static((x, y)):
        raise KernelError(
            f"This operator does not take {describe(x)} and {describe(y)}.", "Use numbers or arrays."
        )
    return run_static(getattr(operator, name), x, y)


def _on_pairs(cx: Context, name: str, *xs: Any) -> Any:
    """JAX does the arithmetic of complex numbers, and refuses that of keys."""
    return cx.lift(traced.call_as_numpy(cx, name, getattr(operator, name), xs, {}))


def unary(cx: Context, name: str, x: Any) -> Any:
    return ufuncs.apply(cx, functools.partial(_on_pairs if has_pairs(x) else scalars.unary, cx, name), x)


def truth(cx: Context, x: Any) -> ir.Value:
    x = lists.length(cx, x) if isinstance(x, Stack) else x
    if isinstance(x, Array):
        if is_ragged(x) or x.size != 1:
            raise KernelError("The truth of an array is ambiguous.", "Use a.any() or a.all().")
        x = ndarrays.get(cx, x, [0] * len(x.shape))
    if isinstance(x, Complex):
        return cx.b.op("or", scalars.truth(cx, x.first), scalars.truth(cx, x.second))
    if isinstance(x, Pair):
        raise KernelError("A key is neither true nor false.", "Compare it with None, or with another key.")
    if isinstance(x, Num):
        return scalars.truth(cx, x)
    return ir.Const(BOOL, run_static(bool, x))


def contains(cx: Context, container: Any, x: Any) -> ir.Value:
    if isinstance(container, Stack) and container.items.tree is None:
        return ir.FALSE
    if is_static(x) and (isinstance(container, dict) or is_static(container)):
        return ir.Const(BOOL, run_static(operator.contains, container, x))
    if isinstance(container, Stack):
        equal = binary(cx, "eq", ndarrays.from_nested(cx, container), x)
        rows = reductions.reduce(cx, "all", equal, tuple(range(1, equal.ndim)))
        return truth(cx, reductions.reduce(cx, "any", rows))
    if isinstance(container, Array):
        return truth(cx, reductions.reduce(cx, "any", binary(cx, "eq", container, x)))
    found: ir.Value = ir.FALSE
    for item in iteration.unroll(
        cx, sorted(container) if isinstance(container, set | frozenset) else container
    ):
        found = cx.b.op("or", found, truth(cx, binary(cx, "eq", x, item)))
    return found
