"""The methods and operators of lists that change, the order of tuples, and `heapq`."""

from typing import Any

import numpy as np


def less(x: Any, y: Any, or_equal: bool = False) -> Any:
    if not isinstance(x, tuple):
        return x <= y if or_equal else x < y
    for first, second in zip(x, y, strict=False):
        if first != second:
            return less(first, second, or_equal)
    return less(len(x), len(y), or_equal)


def sliced(items: Any, key: slice) -> Any:
    return [items[k] for k in np.arange(len(items))[key]]


def copy(items: Any, /) -> Any:
    return list(items)


def joined(first: Any, second: Any) -> Any:
    items: Any = []
    items.extend(first)
    items.extend(second)
    return items


def extend(items: Any, iterable: Any, /) -> None:
    if isinstance(iterable, tuple):
        for x in iterable:
            items.append(x)
    else:  # it may be the list itself
        for k in range(len(iterable)):
            items.append(iterable[k])


def insert(items: Any, index: Any, x: Any, /) -> None:
    place = min(max(index + len(items) if index < 0 else index, 0), len(items))
    items.append(x)
    for k in range(len(items) - 1, place, -1):
        items[k] = items[k - 1]
    items[place] = x


def pop(items: Any, index: Any, /) -> Any:
    x = items[index]
    for k in range(index % len(items), len(items) - 1):
        items[k] = items[k + 1]
    items.pop()
    return x


def index(items: Any, x: Any, /) -> Any:
    for k, item in enumerate(items):
        if item == x:
            return k
    raise ValueError("the list does not hold this item")


def count(items: Any, x: Any, /) -> Any:
    return sum(int(item == x) for item in items)


def remove(items: Any, x: Any, /) -> None:
    pop(items, index(items, x))


def reverse(items: Any, /) -> None:
    for k in range(len(items) // 2):
        items[k], items[-1 - k] = items[-1 - k], items[k]


def _sink(heap: Any, k: Any, size: Any) -> None:
    """Moves an item down to its place among the first `size`."""
    x = heap[k]
    while 2 * k + 1 < size:
        child = 2 * k + 1
        if child + 1 < size and not less(heap[child], heap[child + 1]):
            child += 1
        if less(x, heap[child]):
            break
        heap[k] = heap[child]
        k = child
    heap[k] = x


def sort(items: Any, /, *, reverse: Any = False) -> None:
    heapify(items)
    for size in range(len(items) - 1, 0, -1):
        items[0], items[size] = items[size], items[0]
        _sink(items, 0, size)
    if not reverse:
        items.reverse()


def sorted_(items: Any, /, *, reverse: Any = False) -> Any:
    """`items` is a new list already."""
    sort(items, reverse=reverse)
    return items


def heapify(heap: Any, /) -> None:
    for k in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, k, len(heap))


def heappush(heap: Any, x: Any, /) -> None:
    k = len(heap)
    heap.append(x)
    while k > 0 and less(x, heap[(k - 1) // 2]):
        heap[k] = heap[(k - 1) // 2]
        k = (k - 1) // 2
    heap[k] = x


def heapreplace(heap: Any, x: Any, /) -> Any:
    least = heap[0]
    heap[0] = x
    _sink(heap, 0, len(heap))
    return least


def heappop(heap: Any, /) -> Any:
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


def heappushpop(heap: Any, x: Any, /) -> Any:
    return heapreplace(heap, x) if heap and less(heap[0], x) else x
