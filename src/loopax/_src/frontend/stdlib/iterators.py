"""The built-in functions and those of `itertools`, as `for` loops that take generators too.

A trailing underscore keeps a name from hiding the built-in one.
"""

from typing import Any


def keeps_its_shape(total: Any, term: Any, other_total: Any) -> Any:
    """Stands for a rule: `other_total` is surely None, and `total` is a number only if `term` is."""
    raise NotImplementedError


def sum_(iterable: Any, /, start: Any = 0) -> Any:
    total: Any = None  # for arrays and objects, which a number cannot meet
    for x in iterable:
        if keeps_its_shape(start, x, total):
            start = start + x
        else:
            total = start + x if total is None else total + x
    if keeps_its_shape(start, start, total):
        return start
    if total is None:
        raise ValueError("this sum has no terms to take a shape from; give it a start, such as np.zeros(3)")
    return total


def any_(iterable: Any, /) -> Any:
    for x in iterable:  # noqa: SIM110
        if x:
            return True
    return False


def all_(iterable: Any, /) -> Any:
    for x in iterable:  # noqa: SIM110
        if not x:
            return False
    return True


def extreme(iterable: Any, is_max: bool, key: Any, default: Any = ...) -> Any:
    best: Any = None
    for x in iterable:
        value = x if key is None else key(x)
        if best is None or (value > best[0] if is_max else value < best[0]):
            best = value, x
    if best is not None:
        return best[1]
    if default is ...:
        raise ValueError("min() or max() of an empty iterable")
    return default


def next_(iterator: Any, default: Any = ..., /) -> Any:
    for x in iterator:
        return x
    if default is ...:
        raise StopIteration("there is no first item")
    return default


def reduce(function: Any, iterable: Any, initial: Any = ..., /) -> Any:
    if initial is not ...:
        for x in iterable:
            initial = function(initial, x)
        return initial
    total: Any = None
    for x in iterable:
        total = (x if total is None else function(total[0], x),)
    if total is None:
        raise TypeError("reduce() of an empty iterable")
    return total[0]


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    start = int(start)
    for x in iterable:
        yield start, x
        start += 1


def zip_(before: Any, generator: Any, after: Any) -> Any:
    """As in Python, the generator is not asked for an item once one of those before it has run out."""
    if all(len(other) > 0 for other in before):
        for k, x in enumerate(generator):
            if any(k >= len(other) for other in after):
                return
            yield *[other[k] for other in before], x, *[other[k] for other in after]
            if any(k + 1 >= len(other) for other in before):
                return


def item_of(items: Any, k: Any) -> Any:
    """Stands for a rule: the item at a position of an iterator that has a count."""
    raise NotImplementedError


def zip_in_turn(rows: Any, parts: Any, counts: Any) -> Any:
    yield from rows
    least = min(counts)
    for part, count in zip(parts, counts, strict=True):
        if count == least:
            return
        item_of(part, least)


def filter_(function: Any, iterable: Any, /) -> Any:
    for x in iterable:
        if x if function is None else function(x):
            yield x


def filterfalse(function: Any, iterable: Any, /) -> Any:
    for x in iterable:
        if not (x if function is None else function(x)):
            yield x


def starmap(function: Any, iterable: Any, /) -> Any:
    for x in iterable:
        yield function(*x)


def takewhile(predicate: Any, iterable: Any, /) -> Any:
    for x in iterable:
        if not predicate(x):
            return
        yield x


def dropwhile(predicate: Any, iterable: Any, /) -> Any:
    is_dropping = True
    for x in iterable:
        is_dropping = is_dropping and bool(predicate(x))
        if not is_dropping:
            yield x


def compress(data: Any, selectors: Any) -> Any:
    for x, is_kept in zip(data, selectors):  # noqa: B905
        if is_kept:
            yield x


def chain(*iterables: Any) -> Any:
    for iterable in iterables:
        yield from iterable


def from_iterable(iterables: Any, /) -> Any:
    for iterable in iterables:
        yield from iterable


def count(start: Any = 0, step: Any = 1) -> Any:
    while True:
        yield start
        start = start + step


def cycle(iterable: Any, /) -> Any:
    items = list(iterable)
    while items:
        yield from items


def repeat(x: Any, times: Any = None) -> Any:
    if times is None:
        while True:
            yield x
    for _ in range(times):
        yield x


def islice(iterable: Any, /, *bounds: Any) -> Any:
    start, stop, step = (None, *bounds, None) if len(bounds) == 1 else (*bounds, None)[:3]
    start, step = 0 if start is None else start, 1 if step is None else step
    if start < 0 or step < 1 or (stop is not None and stop < 0):
        raise ValueError("the bounds of islice() must not be negative")
    if stop is not None and max(start, stop) == 0:
        return
    for k, x in enumerate(iterable):
        if k >= start and (k - start) % step == 0 and (stop is None or k < stop):
            yield x
        if stop is not None and k + 1 >= max(start, stop):
            return


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    total = initial
    if total is not None:
        yield total
    for x in iterable:
        total = x if total is None else total + x if func is None else func(total, x)
        yield total


def pairwise(iterable: Any, /) -> Any:
    last: Any = None
    for x in iterable:
        if last is not None:
            yield last[0], x
        last = (x,)


def _choices(items: Any, r: int, start: Any, gap: int) -> Any:
    if r == 0:
        yield ()
    else:
        for k in range(start, len(items)):
            for rest in _choices(items, r - 1, k + gap, gap):
                yield items[k], *rest


def combinations(iterable: Any, r: int) -> Any:
    return _choices(list(iterable), r, 0, 1)


def combinations_with_replacement(iterable: Any, r: int) -> Any:
    return _choices(list(iterable), r, 0, 0)


def _arrangements(items: Any, r: int, taken: Any) -> Any:
    if r == 0:
        yield ()
    else:
        for k in range(len(items)):
            if k not in taken:
                for rest in _arrangements(items, r - 1, (*taken, k)):
                    yield items[k], *rest


def permutations(iterable: Any, r: Any = None) -> Any:
    items = list(iterable)
    return _arrangements(items, len(items) if r is None else r, ())


def itemgetter(key: Any, /, *others: Any) -> Any:
    return lambda x: (x[key], *[x[other] for other in others]) if others else x[key]


def attrgetter(name: Any, /, *others: Any) -> Any:
    return lambda x: tuple(getattr(x, each) for each in (name, *others)) if others else getattr(x, name)
