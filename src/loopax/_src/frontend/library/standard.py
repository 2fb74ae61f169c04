"""The functions of Python that make containers, or run over the items of anything.

Where the items are few and their number is static, they are taken one by one here. Otherwise a function of
`stdlib` has the loop.
"""

import bisect
import builtins
import collections
import copy
import functools
import heapq
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import INT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    containers,
    heap,
    iteration,
    keys,
    lists,
    protocols,
    scalars,
)
from loopax._src.frontend.arrays import lengths
from loopax._src.frontend.containers import call
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Generator, Method
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.iteration import Iteration
from loopax._src.frontend.library import builtins as numeric
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import cast, kind_of
from loopax._src.frontend.stdlib import iterators, mappings, numbers, sequences
from loopax._src.frontend.values import Array, Maybe, Num, Pair, Stack, is_number, is_static

_LONGEST_UNROLLED = 500  # steps, of a list that could be a loop


def _items(cx: Context, x: Any) -> Any:
    """What to run over, for a function that is done with it when it returns."""
    if containers.is_container(x):
        return containers.in_order(cx, containers.plain(cx, x))
    return protocols.iterable(cx, x)


# Containers


def new_list(cx: Context, iterable: Any = (), /, tag: Hashable = None) -> Any:
    source, site = _items(cx, iterable), containers.site_here(cx, tag)
    if isinstance(source, Generator):
        return call(cx, sequences.gathered, source)
    items = iteration.iterate(cx, source)
    count = items.count
    if isinstance(count, int) and (items.unrolled or not _is_loop(cx, site, count)):
        start, made = cx.steps, []
        for x in iteration.unroll(cx, items):
            made.append(x)
            is_costly = count > 3 and (cx.steps - start) * count > _LONGEST_UNROLLED
            if is_costly and len(made) == 1 and not (items.unrolled or cx.hints.unrolls_them):
                cx.hints.require(Holding.STORED, [site])
        return containers.made(cx, made, tag)
    size = count if isinstance(count, int) else lengths.of(cx, iteration.length(cx, items).value)
    call(cx, sequences.fill, stack := containers.unfilled(cx, size, tag), Iteration(count, items.item))
    return stack


def _is_loop(cx: Context, site: Hashable, count: int) -> bool:
    """If the kernel is refused with the list in memory, it is unrolled after all."""
    is_stored = containers.holding_at(cx, site) >= Holding.STORED
    if site in cx.hints.unstorable and count > limits.MOST_UNROLLED:
        raise cx.hints.unstorable[site]
    if site in cx.hints.unstorable or not (is_stored or count > limits.SMALL):
        return False
    if count > limits.MOST_UNROLLED:
        return True
    cx.hints.has_static_loops = True
    return is_stored or not cx.hints.unrolls_them


def new_dict(cx: Context, pairs: Iterable[tuple[Any, Any]], tag: Hashable = None) -> Any:
    pairs = [(keys.known(key), value) for key, value in pairs]
    if all(is_static(key) for key, _ in pairs):
        return containers.made(cx, run_static(dict, pairs), tag)
    return call(cx, mappings.Dict, tuple(pairs))


def few(cx: Context, source: Any) -> list[Any] | None:
    """The items, unless they are many or their number is not static."""
    items = None if isinstance(source, Generator) else iteration.iterate(cx, source)
    is_few = (
        items is not None and isinstance(items.count, int) and (items.unrolled or items.count <= limits.SMALL)
    )
    return list(iteration.unroll(cx, items)) if is_few else None


def _dict(cx: Context, given: Any = (), /, **named: Any) -> Any:
    if issubclass(heap.python_class(given), collections.abc.Mapping):
        given = call(cx, call(cx, getattr, given, "items"))
    if (pairs := few(cx, source := _items(cx, given))) is None:
        return call(cx, mappings.Dict, source, **named)
    return new_dict(cx, [*(tuple(iteration.unroll(cx, _items(cx, pair))) for pair in pairs), *named.items()])


def new_set(cx: Context, iterable: Any = (), /, tag: Hashable = None) -> Any:
    if (items := few(cx, source := _items(cx, iterable))) is None:
        return call(cx, mappings.Set, source)
    known = tuple(map(keys.known, items))
    if is_static(known):
        return containers.made(cx, run_static(set, known), tag)
    return call(cx, mappings.Set, known)


def _tuple(cx: Context, iterable: Any = (), /) -> tuple[Any, ...]:
    return tuple(iteration.unroll(cx, protocols.items(cx, iterable)))


def _sorted(cx: Context, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    items = new_list(
        cx, tuple(containers.plain(cx, iterable)) if heap.class_of(iterable) is dict else iterable
    )
    call(cx, Method("sort", items), key=key, reverse=reverse)
    return items


def _in_memory(cx: Context, items: Any = None) -> Stack:
    if items is None:
        return lists.new(cx, lists.family_at(cx, containers.site_here(cx)), 0, True)
    return containers.in_memory(cx, items)


def _copy(cx: Context, x: Any, /) -> Any:
    if (own := protocols.invoke(cx, x, "copy")) is not NotImplemented:
        return own
    if containers.is_container(x) or isinstance(x, Array) or hasattr(heap.class_of(x), "stands_for"):
        return call(cx, call(cx, getattr, x, "copy"))
    if protocols.is_object(x):
        raise KernelError(
            "A kernel cannot copy an object.", "Call its class with its fields, or use dataclasses.replace."
        )
    return x


# Folds


def _sum(cx: Context, iterable: Any, /, start: Any = 0) -> Any:
    source = _items(cx, iterable)
    start = Num(ir.Const(INT64, 0)) if cx.numba and isinstance(start, int) and start == 0 else start
    if isinstance(source, range) and isinstance(start, int):
        return start + (source[0] + source[-1]) * len(source) // 2 if source else start
    total = numeric.array_sum(cx, source, start) if isinstance(source, Array) else None
    return call(cx, iterators.sum_, source, start) if total is None else total


def _keeps_its_shape(cx: Context, total: Any, term: Any, other_total: Any) -> bool:
    return other_total is None and (
        not is_number(total) or isinstance(term, Num | int | float | Pair | Maybe)
    )


def _search(name: str, cx: Context, iterable: Any, /) -> Any:
    source = _items(cx, iterable)
    found = numeric.array_search(cx, name, source) if isinstance(source, Array) else None
    return call(cx, getattr(iterators, f"{name}_"), source) if found is None else found


def _extreme(name: str, cx: Context, first: Any, /, *rest: Any, key: Any = None, **default: Any) -> Any:
    source = tuple(containers.given(cx, x) for x in (first, *rest)) if rest else _items(cx, first)
    if key is None and isinstance(source, tuple | list | range) and source:
        if isinstance(source, range) or all(isinstance(x, int | float | str) for x in source):
            return run_static(getattr(builtins, name), source)
        if all(is_number(cx.lift(x)) for x in source):
            return functools.reduce(functools.partial(scalars.extreme, cx, name), map(cx.lift, source))
    if rest or key is not None or default or isinstance(source, Generator):
        return call(cx, iterators.extreme, source, name == "max", key, **default)
    items = iteration.iterate(cx, source)
    failure = ir.Failure("ValueError", (f"{name}() of an empty sequence",))
    return call(cx, iterators.reduce, getattr(builtins, name), *_rest_and_first(cx, items, failure))


def _rest_and_first(cx: Context, items: Iteration, failure: ir.Failure) -> tuple[Iteration, Any]:
    containers.check(cx, cx.b.op("lt", 0, iteration.count_of(cx, items)), failure)
    return iteration.skip_first(cx, items), items.item(0)


def _reduce(cx: Context, function: Any, iterable: Any, initial: Any = ..., /) -> Any:
    source = _items(cx, iterable)
    if initial is ... and not isinstance(source, Generator):
        failure = ir.Failure("TypeError", ("reduce() of an empty iterable",))
        source, initial = _rest_and_first(cx, iteration.iterate(cx, source), failure)
    return call(cx, iterators.reduce, function, source, initial)


def _prod(cx: Context, iterable: Any, /, *, start: Any = 1) -> Any:
    source = _items(cx, iterable)
    items = few(cx, source)
    return call(cx, iterators.reduce, operator.mul, source if items is None else tuple(items), start)


def _next(cx: Context, iterator: Any, /, *default: Any) -> Any:
    """An iterator can be used only once, so this is its first item."""
    if not isinstance(iterator, Generator):
        raise KernelError(
            "In a kernel, `next` takes a generator or a built-in iterator.", "Write a `for` loop."
        )
    return call(cx, iterators.next_, iterator, *default)


# Iterators


def _listed(cx: Context, x: Any) -> Any:
    """A container of `stdlib` has a generator for its items, but can be run over ahead of time."""
    return new_list(cx, x) if hasattr(heap.class_of(x), "stands_for") else x


def _enumerate(cx: Context, iterable: Any, start: Any = 0) -> Any:
    source = protocols.iterable(cx, iterable)
    if isinstance(source, Generator):
        return call(cx, iterators.enumerate_, source, start)
    return iteration.enumerate_(cx, source, start)


def _zip(cx: Context, *iterables: Any, strict: Any = False) -> Any:
    """One generator can run the loop, with the others indexed beside it."""
    given = [_listed(cx, x) for x in iterables]
    sources = [protocols.iterable(cx, x) for x in given]
    drivers = [k for k, x in enumerate(sources) if isinstance(x, Generator)]
    if not drivers:
        parts = [iteration.iterate(cx, x) for x in sources]
        may_overrun = any(x.runs_code and x.count != y.count for x, y in itertools.combinations(parts, 2))
        if may_overrun and not strict:
            return _zip_in_turn(cx, parts)
        return iteration.zip_(cx, *parts, strict=strict)
    k, *others = [k for k in drivers if not containers.is_list(given[k])] or drivers[:1]
    if others or strict or any(isinstance(x, Iteration) and x.runs_code for x in sources):
        raise KernelError(
            "In a kernel, `zip` takes one generator at most, and then no `strict`.",
            "Give it list(...) of the others.",
        )
    rest = [
        x if containers.is_list(x) or isinstance(x, Array) else new_list(cx, z)
        for x, z in zip(given, sources, strict=True)
        if z is not sources[k]
    ]
    return call(cx, iterators.zip_, tuple(rest[:k]), sources[k], tuple(rest[k:]))


def _zip_in_turn(cx: Context, parts: Sequence[Iteration]) -> Any:
    """Python takes an item from each of the first, before it finds that a later one has run out."""
    rows, counts = iteration.zip_(cx, *parts), tuple(iteration.length(cx, x) for x in parts)
    return call(cx, iterators.zip_in_turn, rows, tuple(replace(x, once=False) for x in parts), counts)


def _item_of(cx: Context, items: Iteration, k: Any) -> Any:
    return items.item(k.value if isinstance(k, Num) else k)


def _map(cx: Context, function: Any, /, *iterables: Any) -> Any:
    if isinstance(rows := _zip(cx, *iterables), Generator):
        return call(cx, iterators.starmap, function, rows)
    return Iteration(
        rows.count,
        lambda k: cx.lift(call(cx, function, *rows.item(k))),
        rows.unrolled,
        once=True,
        runs_code=True,
    )


def _iter(cx: Context, iterable: Any, /) -> Any:
    if isinstance(source := protocols.iterable(cx, iterable), Generator):
        return source
    items = iteration.iterate(cx, source)
    return Iteration(items.count, items.item, items.unrolled, once=True, runs_code=items.runs_code)


def _reversed(cx: Context, x: Any, /) -> Any:
    source = protocols.iterable(cx, _listed(cx, x))
    if isinstance(source, Generator) and containers.is_list(x):
        return call(cx, sequences.backwards, x)
    if isinstance(source, Generator):
        raise KernelError("Python cannot reverse a generator.", "Reverse list(...) of it.")
    return iteration.reversed_(cx, source)


def _product(cx: Context, *iterables: Any, repeat: Any = 1) -> Iteration:
    is_indexed = (isinstance(x, Array | range | Iteration) for x in iterables)
    parts = (
        x if ok else containers.plain(cx, new_list(cx, x))
        for x, ok in zip(iterables, is_indexed, strict=True)
    )
    return iteration.product(cx, *parts, repeat=repeat)


def _rearranging(name: str, iterables: int | None) -> Rule:
    """A function of `itertools` that only moves the items of its first arguments."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        given = [containers.plain(cx, x) for x in args[:iterables]]
        is_few = all(isinstance(x, tuple | list) for x in given) and not any(isinstance(x, Num) for x in args)
        found = (
            run_static(getattr(itertools, name), *given, *args[len(given) :], **keywords) if is_few else ()
        )
        items = list(itertools.islice(found, limits.SMALL + 1))
        if not is_few or (len(items) > limits.SMALL and all(is_number(z) for x in given for z in x)):
            return call(cx, getattr(iterators, name), *args, **keywords)
        for item in found:
            cx.step()
            items.append(item)
        return _iter(cx, tuple(items))

    return rule


def _written(function: Callable[..., Any]) -> Rule:
    return lambda cx, /, *args, **keywords: call(cx, function, *args, **keywords)


def _of_integers(function: Callable[..., int]) -> Rule:
    def rule(cx: Context, *args: Any) -> Any:
        if is_static(args := keys.known(args)):
            return run_static(function, *args)
        if any(x is not None and dtypes.is_float(kind_of(cx, x).dtype) for x in args):
            raise KernelError(f"`{function.__name__}` takes integers.", "Convert them with int(...).")
        return call(cx, getattr(numbers, function.__name__), *args)

    return rule


_AS_WRITTEN = {
    itertools: "accumulate compress count cycle dropwhile filterfalse islice repeat starmap takewhile",
    heapq: "heapify heappop heappush heappushpop heapreplace nlargest nsmallest",
    bisect: "bisect_left bisect_right insort_left insort_right",
}

FUNCTIONS: dict[Hashable, Rule] = {
    list: lambda cx, iterable=(), /: new_list(cx, iterable),
    set: lambda cx, iterable=(), /: new_set(cx, iterable),
    dict: _dict,
    tuple: _tuple,
    sorted: _sorted,
    copy.copy: _copy,
    sum: _sum,
    **{function: functools.partial(_search, function.__name__) for function in (any, all)},
    **{function: functools.partial(_extreme, function.__name__) for function in (min, max)},
    functools.reduce: _reduce,
    math.prod: _prod,
    next: _next,
    enumerate: _enumerate,
    zip: _zip,
    map: _map,
    iter: _iter,
    reversed: _reversed,
    filter: _written(iterators.filter_),
    itertools.product: _product,
    itertools.chain: _rearranging("chain", None),
    itertools.chain.from_iterable: _written(iterators.from_iterable),
    **{
        getattr(itertools, name): _rearranging(name, 1)
        for name in ("combinations", "combinations_with_replacement", "pairwise", "permutations")
    },
    **{
        getattr(module, name): _written(getattr(iterators if module is itertools else sequences, name))
        for module, names in _AS_WRITTEN.items()
        for name in names.split()
    },
    **{function: _of_integers(function) for function in (math.comb, math.factorial, math.perm)},
    functools.cache: _written(numbers.cache),
    functools.lru_cache: _written(numbers.lru_cache),
    operator.itemgetter: _written(iterators.itemgetter),
    operator.attrgetter: _written(iterators.attrgetter),
    collections.deque: _written(mappings.Deque),
    collections.defaultdict: _written(mappings.DefaultDict),
    collections.Counter: _written(mappings.Counter),
    # What `stdlib` cannot write for itself.
    sequences.in_memory: _in_memory,
    sequences.put_new: lambda cx, items, k, x: lists.fill(cx, items, cast(cx, k, cx.index), x),
    iterators.keeps_its_shape: _keeps_its_shape,
    iterators.item_of: _item_of,
    mappings.hash_of: keys.hash_of,
}
