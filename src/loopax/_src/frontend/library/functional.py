"""`operator`, `functools` and `itertools`, and the built-in functions that take functions."""

import functools
import itertools
import operator
import typing
from collections.abc import Callable, Hashable
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import indexing, iteration, operators
from loopax._src.frontend.classes import ABSENT
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.iteration import Iteration
from loopax._src.frontend.library import builtins
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import Num

_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor matmul eq ne lt le gt ge"


def _caller(cx: Context, function: Any) -> Callable[..., Any]:
    return lambda *args: cx.lift(cx.frames[-1].call(cx, function, args, {}))


def _map(cx: Context, function: Any, /, *iterables: Any) -> Iteration:
    rows, call = iteration.zip_(cx, *iterables), _caller(cx, function)
    return Iteration(rows.count, lambda k: call(*rows.item(k)), rows.unrolled, once=True)


def _iter(cx: Context, iterable: Any, /) -> Iteration:
    items = iteration.iterate(cx, iterable)
    return Iteration(items.count, items.item, items.unrolled, once=True)


def _first(cx: Context, items: Iteration, failure: ir.Failure) -> Any:
    nonempty = cx.b.op("lt", 0, iteration.count_of(cx, items))
    if nonempty == ir.FALSE:
        raise KernelError("This has no first item.", "Test its length first.")
    cx.b.check(nonempty, failure)
    return items.item(0)


def _next(cx: Context, items: Any, /) -> Any:
    """No variable can keep an iterator, so this is its first item."""
    if not (isinstance(items, Iteration) and items.once):
        raise KernelError(
            "In a kernel, `next` takes an iterator that is made in the call.", "Write a `for` loop."
        )
    return _first(cx, items, ir.Failure("StopIteration", ("there is no first item",)))


def _reduce(cx: Context, function: Any, iterable: Any, initial: Any = ABSENT, /) -> Any:
    if initial is ABSENT:
        items = iteration.iterate(cx, iterable)
        initial = _first(cx, items, ir.Failure("TypeError", ("reduce() of an empty iterable",)))
        iterable = iteration.skip_first(cx, items)
    return builtins.reduce(cx, _caller(cx, function), iterable, initial)


def _rearranging(function: Callable[..., Any], iterables: int | None) -> Rule:
    """A function of `itertools` that only moves the items of its first arguments."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Iteration:
        given = [tuple(iteration.unroll(cx, x)) for x in args[:iterables]]
        items = []
        for item in run_static(function, *given, *args[len(given) :], **keywords):
            cx.step()
            items.append(item)
        return _iter(cx, items)

    return rule


def _partial(cx: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Python itself cannot call a function that the kernel defines."""
    return functools.partial(*(() if callable(function) else (operator.call,)), function, *args, **keywords)


def _binary(name: str) -> Rule:
    return lambda cx, x, y, /: operators.binary(cx, name, x, y)


def _unary(name: str) -> Rule:
    return lambda cx, x, /: operators.unary(cx, name, x)


FUNCTIONS: dict[Hashable, Rule] = {
    map: _map,
    iter: _iter,
    next: _next,
    functools.reduce: _reduce,
    functools.partial: _partial,
    operator.call: lambda cx, function, /, *args, **keywords: cx.frames[-1].call(
        cx, function, args, keywords
    ),
    operator.getitem: indexing.read,
    operator.not_: lambda cx, x, /: Num(cx.b.op("not", operators.truth(cx, x)), weak=True),
    typing.cast: lambda cx, _, x, /: x,
    itertools.chain: _rearranging(itertools.chain, None),
    **{
        getattr(itertools, name): _rearranging(getattr(itertools, name), 1)
        for name in ("combinations", "combinations_with_replacement", "pairwise", "permutations")
    },
    **{getattr(operator, name): _binary(name) for name in _BINARY.split()},
    **{getattr(operator, name): _unary(name) for name in ("neg", "pos", "abs", "invert")},
}
