"""Operators on any values: numbers, arrays, and static objects."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.dtypes import BOOL
from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    classes,
    containers,
    flow,
    heap,
    iteration,
    keys,
    lists,
    ndarrays,
    protocols,
    records,
    reductions,
    scalars,
    snapshots,
    traced,
    ufuncs,
    zeros,
)
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Closure, Generator
from loopax._src.frontend.stdlib import mappings, sequences
from loopax._src.frontend.values import (
    Array,
    Complex,
    Dynamic,
    Maybe,
    Member,
    Message,
    Num,
    Pair,
    Stack,
    Total,
    Word,
    describe,
    has_pairs,
    is_number,
    is_ragged,
    is_static,
    static_int,
)

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NUMBERS = (Num, Array, int, float)


def binary(cx: Context, name: str, x: Any, y: Any) -> Any:
    """`name` is the operator's name in Python's `operator` module."""
    are_plain = type(x) in _NUMBERS and type(y) in _NUMBERS
    if not are_plain:
        if Total in (type(x), type(y)):
            x, y = (containers.given(cx, z) if name == "matmul" else z for z in (x, y))
        if Total in (type(x), type(y)):
            return zeros.operate(cx, functools.partial(binary, cx, name), x, y)
        if Message in (type(x), type(y)):
            raise (x if isinstance(x, Message) else y).refusal()
        if Maybe in (type(x), type(y)):
            return _on_optionals(cx, name, x, y)
        if (
            name in ("eq", "ne")
            and Word in (type(x), type(y))
            and all(isinstance(z, str | Word) for z in (x, y))
        ):
            return binary(cx, name, cx.word(x).position, cx.word(y).position)
        for rule in (_on_objects, _on_containers):
            if (result := rule(cx, name, x, y)) is not NotImplemented:
                return result
        x, y = containers.plain(cx, x), containers.plain(cx, y)
    if isinstance(x, Array) or isinstance(y, Array):
        x, y = (ndarrays.from_sequence(cx, snapshots.for_numpy(cx, z)) for z in (x, y))
        if name == "matmul":
            return reductions.matmul(cx, x, y)
        return ufuncs.apply(cx, functools.partial(binary, cx, name), x, y)
    if all(is_number(z) or isinstance(z, Pair) for z in (x, y)) and (has_pairs(x) or has_pairs(y)):
        return _on_pairs(cx, name, x, y)
    if is_number(x) and is_number(y) and name != "matmul":
        return scalars.binary(cx, name, x, y)
    if name in ("eq", "ne") and (isinstance(x, Member) or isinstance(y, Member)):
        return records.equal(cx, x, y, negated=name == "ne")
    are_sequences = any(isinstance(x, kind) and isinstance(y, kind) for kind in (tuple, list))
    if are_sequences and name in _COMPARISONS:  # a subclass's own `len` and `iter` have no part in these
        x, y = (tuple(tuple.__iter__(z)) if isinstance(z, tuple) else z for z in (x, y))
    is_compiled = not is_static((x, y)) or any(map(protocols.is_object, classes.within((x, y))))
    if name in ("lt", "le", "gt", "ge") and are_sequences and is_compiled:
        return _ordered(cx, name, x, y)
    if name in ("eq", "ne") and are_sequences and is_compiled:
        same: ir.Value = ir.Const(BOOL, len(x) == len(y))
        for pair in zip(x, y, strict=False):
            same = cx.b.op("and", same, truth(cx, binary(cx, "eq", *map(cx.lift, pair))))
        return Num(same if name == "eq" else cx.b.op("not", same), weak=True)
    x, y = (static_int(z) if isinstance(z, Num) and static_int(z) is not None else z for z in (x, y))
    joins_sequences = name in ("add", "mul") and not isinstance(x, Dynamic) and not isinstance(y, Dynamic)
    if (
        name in ("eq", "ne")
        and any(z is None or isinstance(z, str) for z in (x, y))
        and not is_static((x, y))
    ):
        return name == "ne"
    if not joins_sequences and not is_static((x, y)):
        raise KernelError(
            f"This operator does not take {describe(x)} and {describe(y)}.", "Use numbers or arrays."
        )
    result = run_static(getattr(operator, name), x, y)
    return containers.made(cx, result, name) if type(result) in (list, dict, set) else result


def _on_optionals(cx: Context, name: str, x: Any, y: Any) -> Any:
    if name not in ("eq", "ne"):
        return binary(cx, name, containers.given(cx, x), containers.given(cx, y))
    x, y = (x, y) if isinstance(x, Maybe) else (y, x)
    return flow.choose(
        cx, x.flag.value, lambda: binary(cx, name, x.value, y), lambda: binary(cx, name, None, y)
    )


def _on_containers(cx: Context, name: str, x: Any, y: Any) -> Any:
    """NotImplemented, unless it takes a loop or memory."""
    if heap.class_of(x) is heap.class_of(y) is dict:
        if name == "or_":
            return containers.call(cx, mappings.merged, x, y)
        return _equal(cx, name, mappings.are_equal, x, y) if not is_static((x, y)) else NotImplemented
    if containers.is_list(x) and containers.is_list(y):
        if not any(isinstance(containers.plain(cx, z), Stack) for z in (x, y)):
            return NotImplemented
        if name == "add":
            return containers.call(cx, sequences.joined, x, y)
        if name in ("lt", "le", "gt", "ge"):
            return containers.call(cx, sequences.compared, getattr(operator, name), x, y)
        return _equal(cx, name, sequences.are_equal, x, y)
    items, times = (x, y) if containers.is_list(x) else (y, x)
    if name != "mul" or not (containers.is_list(items) and is_number(times)):
        return NotImplemented
    items, count = containers.plain(cx, items), static_int(times)
    if isinstance(items, list) and count is not None and len(items) * count <= limits.SMALL:
        return NotImplemented
    return containers.call(cx, sequences.repeated, items, times)


def _equal(cx: Context, name: str, function: Any, x: Any, y: Any) -> Any:
    if name not in ("eq", "ne"):
        return NotImplemented
    same = truth(cx, containers.call(cx, function, x, y))
    return Num(same if name == "eq" else cx.b.op("not", same), weak=True)


def _on_objects(cx: Context, name: str, x: Any, y: Any) -> Any:
    """NotImplemented, unless a class decides what the operator does."""
    if (result := protocols.binary(cx, name, x, y)) is not NotImplemented:
        return result
    inverts = name == "ne" and all(
        heap.class_of(z).__ne__ is object.__ne__ for z in (x, y) if protocols.method(z, "eq")
    )
    if inverts and (same := protocols.binary(cx, "eq", x, y)) is not NotImplemented:
        return Num(cx.b.op("not", truth(cx, same)), weak=True)
    if not (protocols.is_object(x) or protocols.is_object(y)):
        return NotImplemented
    if fields := protocols.compared_fields(cx, name, x, y):
        return binary(cx, name, *fields)
    if name in ("eq", "ne") and not (isinstance(x, Array) or isinstance(y, Array)):
        same = protocols.is_same(cx, x, y)
        return same if name == "eq" else binary(cx, "eq", same, False)
    raise KernelError(
        f"This operator does not take {describe(x)} and {describe(y)}.",
        f"Give the class a method `__{name.rstrip('_')}__`, or use the fields themselves.",
    )


def _ordered(cx: Context, name: str, xs: Sequence[Any], ys: Sequence[Any]) -> Any:
    """The first items that differ decide."""
    if not (xs and ys):
        return getattr(operator, name)(len(xs), len(ys))
    x, y = cx.lift(xs[0]), cx.lift(ys[0])
    rest = functools.partial(_ordered, cx, name, xs[1:], ys[1:])

    def decide() -> Any:
        """Python gets here only on a tie, which a heap of tuples may never have."""
        is_ordered = any(
            classes.lookup(heap.class_of(z), f"__{op}__") is not getattr(object, f"__{op}__")
            for z in (x, y)
            for op in ("lt", "le", "gt", "ge")
        )
        if protocols.is_object(x) and not is_ordered:
            containers.check(cx, ir.FALSE, ir.Failure("TypeError", (f"{describe(x)} has no order",)))
        return binary(cx, name, x, y)

    return flow.choose(cx, truth(cx, binary(cx, "eq", x, y)), rest, decide)


def _on_pairs(cx: Context, name: str, *xs: Any) -> Any:
    """JAX does the arithmetic of complex numbers, and refuses that of keys."""
    return cx.lift(traced.call_as_numpy(cx, name, getattr(operator, name), xs, {}))


def unary(cx: Context, name: str, x: Any) -> Any:
    if isinstance(x, Total):
        return Total(x.flag, unary(cx, name, x.value))
    x = containers.given(cx, x)
    if (result := protocols.invoke(cx, x, name)) is not NotImplemented:
        return result
    return ufuncs.apply(cx, functools.partial(_on_pairs if has_pairs(x) else scalars.unary, cx, name), x)


def truth(cx: Context, x: Any) -> ir.Value:
    if isinstance(x, Maybe):
        if protocols.is_object(x.value) and not any(
            protocols.method(x.value, name) for name in ("bool", "len")
        ):
            return x.flag.value
        return flow.choose(cx, x.flag.value, lambda: Num(truth(cx, x.value)), lambda: Num(ir.FALSE)).value
    for name in ("bool", "len"):
        if (result := protocols.invoke(cx, x, name)) is not NotImplemented:
            return truth(cx, result)
    if protocols.is_object(x) or isinstance(x, Closure | Generator):
        return ir.TRUE
    x = containers.plain(cx, x)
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
    container, x = containers.given(cx, container), keys.known(x)
    if (result := protocols.invoke(cx, container, "contains", x)) is not NotImplemented:
        return truth(cx, result)
    container = (
        containers.plain(cx, container)
        if containers.is_container(container)
        else protocols.iterable(cx, container)
    )
    if isinstance(container, Stack | Generator) or (
        isinstance(container, iteration.Iteration) and not container.bounds
    ):
        return truth(cx, containers.call(cx, sequences.contains, container, x))
    if (
        isinstance(container, range | iteration.Range | iteration.Iteration)
        and isinstance(x, Num | int)
        and not is_static((container, x))
    ):
        bounds = (
            (container.start, container.stop, container.step)
            if isinstance(container, range)
            else container.bounds
        )
        return truth(cx, containers.call(cx, sequences.is_in_range, x, *bounds))
    is_searched = isinstance(container, tuple | list) and any(
        map(protocols.is_object, classes.within(container))
    )
    if is_static(x) and (isinstance(container, dict) or is_static(container)) and not is_searched:
        return ir.Const(BOOL, run_static(operator.contains, container, x))
    if isinstance(container, Array):
        return truth(cx, reductions.reduce(cx, "any", binary(cx, "eq", container, x)))
    found: ir.Value = ir.FALSE
    for item in iteration.unroll(
        cx, sorted(container, key=repr) if isinstance(container, set | frozenset) else container
    ):
        found = cx.b.op("or", found, truth(cx, binary(cx, "eq", x, item)))
    return found
