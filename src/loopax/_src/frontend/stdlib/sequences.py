"""The methods and operators of lists, `heapq` and `bisect`."""

from typing import Any


def in_memory(items: Any = None) -> Any:
    """Stands for a rule: a new list that is free to grow, or with `items` makes sure that they are one."""
    raise NotImplementedError


def put_new(items: Any, k: Any, x: Any) -> None:
    """Stands for a rule: gives a place in a new list its first item."""
    raise NotImplementedError


def fill(items: Any, iterable: Any) -> None:
    for k, x in enumerate(iterable):
        put_new(items, k, x)


def forwards(items: Any) -> Any:
    k = 0
    while k < len(items):
        yield items[k]
        k += 1


def backwards(items: Any) -> Any:
    k = len(items) - 1
    while 0 <= k < len(items):
        yield items[k]
        k -= 1


def getitem_(items: Any, key: Any) -> Any:
    return items[key]


def contains_(items: Any, x: Any) -> Any:
    return x in items


def len_(items: Any) -> Any:
    return len(items)


def sliced(items: Any, start: Any, count: Any, step: Any) -> Any:
    return [items[start + k * step] for k in range(count)]


def joined(*parts: Any) -> Any:
    items = []
    for part in parts:
        items.extend(part)
    return items


def flattened(rows: Any) -> Any:
    return [x for row in rows for x in row]


def repeated(items: Any, times: Any) -> Any:
    return [items[k % len(items)] for k in range(len(items) * max(times, 0))]


def iadd(items: Any, iterable: Any) -> None:
    items.extend(iterable)


def imul(items: Any, times: Any) -> None:
    items[:] = items * times


def compared(relation: Any, first: Any, second: Any) -> Any:
    for k in range(min(len(first), len(second))):
        if first[k] != second[k]:
            return bool(relation(first[k], second[k]))
    return relation(len(first), len(second))


def is_in_range(x: Any, start: Any, stop: Any, step: Any) -> Any:
    return (start <= x < stop if step > 0 else stop < x <= start) and (x - start) % step == 0


def are_equal(first: Any, second: Any) -> Any:
    return len(first) == len(second) and all(first[k] == second[k] for k in range(len(first)))


def contains(items: Any, x: Any) -> Any:
    for item in items:  # noqa: SIM110
        if item == x:
            return True
    return False


def gathered(iterable: Any) -> Any:
    items = []
    for x in iterable:
        items.append(x)
    return items


def extend(items: Any, iterable: Any) -> None:
    for x in iterable:
        items.append(x)


def extend_by_list(items: Any, others: Any) -> None:
    """They may be the list itself."""
    for k in range(len(others)):
        items.append(others[k])


def replace(items: Any, start: Any, count: Any, step: Any, iterable: Any) -> None:
    """Assigns to a slice."""
    new = list(iterable)
    if step == 1 and len(new) != count:
        rest = items[start + count :]
        del items[start:]
        items.extend(new)
        items.extend(rest)
    elif len(new) != count:
        raise ValueError(f"cannot assign {len(new)} items to an extended slice of {count}")
    else:
        for k, x in enumerate(new):
            items[start + k * step] = x


def delete(items: Any, start: Any, count: Any, step: Any) -> None:
    """Deletes a slice."""
    if count > 0:
        first, gap = min(start, start + (count - 1) * step), abs(step)
        for k in range(first, len(items) - count):
            skipped = count if gap == 1 else min((k - first) // max(gap - 1, 1) + 1, count)
            items[k] = items[k + skipped]
        for _ in range(count):
            items.pop()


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


def reverse(items: Any, /) -> None:
    for k in range(len(items) // 2):
        items[k], items[-1 - k] = items[-1 - k], items[k]


def _sink(heap: Any, k: Any, size: Any) -> None:
    """Moves an item down to its place among the first `size`."""
    x = heap[k]
    while 2 * k + 1 < size:
        child = 2 * k + 1
        if child + 1 < size and not heap[child] < heap[child + 1]:
            child += 1
        if x < heap[child]:
            break
        heap[k] = heap[child]
        k = child
    heap[k] = x


def _merge_sort(items: Any, before: Any) -> None:
    """Runs of eight by insertion, which are then merged in pairs."""
    n = len(items)
    for k in range(1, n):
        x, place = items[k], k
        while place % 8 != 0 and before(x, items[place - 1]):
            items[place] = items[place - 1]
            place -= 1
        items[place] = x
    left, width = in_memory(), 8
    while width < n:
        for start in range(0, n - width, 2 * width):
            left.clear()
            for k in range(start, start + width):
                left.append(items[k])
            taken, right, stop = 0, start + width, min(start + 2 * width, n)
            while taken < width:
                place = taken + right - width
                if right < stop and before(items[right], left[taken]):
                    items[place] = items[right]
                    right += 1
                else:
                    items[place] = left[taken]
                    taken += 1
        width *= 2


def sort(items: Any, key: Any, reverse: Any) -> None:
    if key is None:
        _merge_sort(items, lambda x, y: y < x if reverse else x < y)
    else:
        pairs = [(key(x), x) for x in items]
        _merge_sort(in_memory(pairs), lambda x, y: y[0] < x[0] if reverse else x[0] < y[0])
        for k, (_, x) in enumerate(pairs):
            items[k] = x


def heapify(heap: Any, /) -> None:
    for k in range(len(in_memory(heap)) // 2 - 1, -1, -1):
        _sink(heap, k, len(heap))


def heappush(heap: Any, x: Any, /) -> None:
    k = len(in_memory(heap))
    heap.append(x)
    while k > 0 and x < heap[(k - 1) // 2]:
        heap[k] = heap[(k - 1) // 2]
        k = (k - 1) // 2
    heap[k] = x


def heapreplace(heap: Any, x: Any, /) -> Any:
    least = heap[0]
    heap[0] = x
    _sink(heap, 0, len(heap))
    return least


def heappop(heap: Any, /) -> Any:
    last = in_memory(heap).pop()
    return heapreplace(heap, last) if heap else last


def heappushpop(heap: Any, x: Any, /) -> Any:
    return heapreplace(heap, x) if heap and heap[0] < x else x


def nsmallest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key)[: max(n, 0)]


def nlargest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]


def _bisect(a: Any, x: Any, lo: Any, hi: Any, key: Any, is_right: bool) -> Any:
    if lo < 0:
        raise ValueError("lo must be non-negative")
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        item = a[middle] if key is None else key(a[middle])
        if not x < item if is_right else item < x:
            lo = middle + 1
        else:
            hi = middle
    return lo


def bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _bisect(a, x, lo, hi, key, False)


def bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _bisect(a, x, lo, hi, key, True)


def insort_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(_bisect(a, x if key is None else key(x), lo, hi, key, False), x)


def insort_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(_bisect(a, x if key is None else key(x), lo, hi, key, True), x)
