"""Dicts whose keys are known only at run time, sets and deques."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopax._src.frontend.stdlib.sequences import in_memory

_EMPTY, _REMOVED = np.int32(-1), np.int32(-2)


def hash_of(key: Any) -> Any:
    """Stands for a rule: where a search starts, and its odd step."""
    raise NotImplementedError


class _Table:
    """Keys in the order of their arrival, and an index to them with double hashing."""

    def __init__(self) -> None:
        self._keys, self._is_live, self._index = in_memory(), in_memory(), in_memory()
        self._size = self._removed = (
            0  # the keys that it has, and those that it has lost since the last rebuild
        )
        self._index.extend((_EMPTY,) * 4)

    def _slot(self, key: Any) -> Any:
        """The place in the index that has this key, or else the empty one where it belongs."""
        (slot, step), mask = hash_of(key), len(self._index) - 1
        slot &= mask
        while (k := self._index[slot]) != _EMPTY and (k == _REMOVED or self._keys[k] != key):
            slot = (slot + step) & mask
        return slot

    def _add(self, slot: Any, key: Any) -> None:
        self._index[slot] = np.int32(len(self._keys))
        self._keys.append(key)
        self._is_live.append(True)
        self._size += 1
        if 2 * (self._size + self._removed) > len(self._index):
            self._rebuild()

    def _remove(self, slot: Any) -> None:
        self._is_live[self._index[slot]] = False
        self._index[slot] = _REMOVED
        self._size -= 1
        self._removed += 1

    def _last(self) -> Any:
        if not self._size:
            raise KeyError("cannot pop from an empty dict or set")
        while not self._is_live[-1]:
            for column in self._columns():
                column.pop()
        return self._keys[-1]

    def _columns(self) -> Any:
        return self._keys, self._is_live

    def _rebuild(self) -> None:
        """Drops the entries that were removed, and leaves the index at most a third full."""
        if self._removed:
            kept = self._removed = 0
            for k in range(len(self._keys)):
                if self._is_live[k]:
                    for column in self._columns():
                        column[kept] = column[k]
                    kept += 1
            while len(self._keys) > kept:
                for column in self._columns():
                    column.pop()
        places = len(self._index) << (3 * self._size > len(self._index))
        self._index.clear()
        for _ in range(places):
            self._index.append(_EMPTY)
        for k in range(len(self._keys)):
            slot, step = hash_of(self._keys[k])
            while self._index[slot := slot & (places - 1)] != _EMPTY:
                slot += step
            self._index[slot] = np.int32(k)

    def _entries(self) -> Any:
        size, count = self._size, len(self._keys)
        for k in range(count):
            if not self._removed or self._is_live[k]:
                yield k
                if self._size != size or len(self._keys) != count:
                    raise RuntimeError("a dict or a set changed size during iteration")

    def clear(self) -> None:
        for column in self._columns():
            column.clear()
        self._size = self._removed = 0
        self._index.clear()
        self._index.extend((_EMPTY,) * 4)

    def __len__(self) -> Any:
        return self._size

    def __contains__(self, key: Any) -> Any:
        return self._index[self._slot(key)] != _EMPTY

    def __iter__(self) -> Any:
        for k in self._entries():
            yield self._keys[k]


class Set(_Table):
    stands_for = set

    def __init__(self, iterable: Any = (), /) -> None:
        super().__init__()
        self.update(iterable)

    def add(self, x: Any, /) -> None:
        slot = self._slot(x)
        if self._index[slot] == _EMPTY:
            self._add(slot, x)

    def update(self, *iterables: Any) -> None:
        for iterable in iterables:
            for x in iterable:
                self.add(x)

    def discard(self, x: Any, /) -> None:
        if self._index[slot := self._slot(x)] != _EMPTY:
            self._remove(slot)

    def pop(self) -> Any:
        self.discard(x := self._last())
        return x

    def remove(self, x: Any, /) -> None:
        if x not in self:
            raise KeyError("the set does not hold this item")
        self.discard(x)

    def copy(self) -> Any:
        return Set(self)

    def union(self, *others: Any) -> Any:
        result = Set(self)
        result.update(*others)
        return result

    def intersection(self, other: Any, /) -> Any:
        return Set(x for x in other if x in self)

    def difference(self, other: Any, /) -> Any:
        result = Set(self)
        for x in other:
            result.discard(x)
        return result

    def symmetric_difference(self, other: Any, /) -> Any:
        other = Set(other)
        return self.difference(other).union(other.difference(self))

    def difference_update(self, other: Any, /) -> None:
        for x in list(other):
            self.discard(x)

    def intersection_update(self, other: Any, /) -> None:
        self.difference_update(self.difference(other))

    def issuperset(self, other: Any, /) -> Any:
        return all(x in self for x in other)

    def issubset(self, other: Any, /) -> Any:
        return len(self.difference(other)) == 0

    def isdisjoint(self, other: Any, /) -> Any:
        return not any(x in self for x in other)

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, collections.abc.Set) and len(self) == len(other) and self.issubset(other)

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __isub__(self, other: Any) -> Any:
        self.difference_update(other)
        return self

    def __iand__(self, other: Any) -> Any:
        self.intersection_update(other)
        return self

    def __lt__(self, other: Any) -> Any:
        return len(self) < len(other) and self.issubset(other)

    def __gt__(self, other: Any) -> Any:
        return len(self) > len(other) and self.issuperset(other)

    def __rsub__(self, other: Any) -> Any:
        return Set(x for x in other if x not in self)

    __or__ = __ror__ = union
    __and__ = __rand__ = intersection
    __xor__ = __rxor__ = symmetric_difference
    __sub__, __le__, __ge__ = difference, issubset, issuperset

    def __repr__(self) -> str:
        return repr({key for key, is_live in zip(self._keys, self._is_live, strict=True) if is_live})


class Dict(_Table):
    stands_for: type = dict

    def __init__(self, pairs: Any = (), /) -> None:
        super().__init__()
        self._values = in_memory()
        self.update(pairs)

    def _columns(self) -> Any:
        return self._keys, self._values, self._is_live

    def __missing__(self, key: Any) -> Any:
        raise KeyError("the dict does not hold this key")

    def __getitem__(self, key: Any) -> Any:
        k = self._index[self._slot(key)]
        return self._values[k] if k != _EMPTY else self.__missing__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        slot = self._slot(key)
        if (k := self._index[slot]) != _EMPTY:
            self._values[k] = value
        else:
            self._values.append(value)
            self._add(slot, key)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        k = self._index[self._slot(key)]
        return self._values[k] if k != _EMPTY else default

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, default: Any = ..., /) -> Any:
        if (k := self._index[slot := self._slot(key)]) != _EMPTY:
            self._remove(slot)
            return self._values[k]
        if default is ...:
            raise KeyError("the dict does not hold this key")
        return default

    def popitem(self) -> Any:
        return (key := self._last()), self.pop(key)

    def update(self, pairs: Any = (), /) -> None:
        update(self, pairs)

    def copy(self) -> Any:
        return Dict(self)

    def keys(self) -> Any:
        return Keys(self)

    def values(self) -> Any:
        return Values(self)

    def items(self) -> Any:
        return Items(self)

    def _pairs(self) -> Any:
        for k in self._entries():
            yield self._keys[k], self._values[k]

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, dict) and are_equal(self, other)

    def __or__(self, other: Any) -> Any:
        return merged(self, other)

    def __ror__(self, other: Any) -> Any:
        return merged(other, self)

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        entries = zip(self._keys, self._values, self._is_live, strict=True)
        return repr({key: value for key, value, is_live in entries if is_live})


class DefaultDict(Dict):
    stands_for = collections.defaultdict

    def __init__(self, default_factory: Any, pairs: Any = (), /) -> None:
        super().__init__(pairs)
        self.default_factory = default_factory

    def __missing__(self, key: Any) -> Any:
        self[key] = value = self.default_factory()
        return value

    def copy(self) -> Any:
        return DefaultDict(self.default_factory, self)


class Counter(Dict):
    stands_for = collections.Counter

    def __missing__(self, key: Any) -> Any:
        return 0

    def update(self, iterable: Any = (), /) -> None:
        if isinstance(iterable, dict):
            for key, count in iterable.items():
                self[key] += count
        else:
            for key in iterable:
                self[key] += 1

    def __delitem__(self, key: Any) -> None:
        self.pop(key, 0)

    def copy(self) -> Any:
        return Counter(self)

    def total(self) -> Any:
        return sum(self.values())

    def most_common(self, n: Any = None) -> Any:
        pairs = sorted(self.items(), key=lambda pair: pair[1], reverse=True)
        return pairs if n is None else pairs[: max(n, 0)]

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, collections.Counter):
            return super().__eq__(other)
        return all(self[key] == other[key] for table in (self, other) for key in table)

    __or__ = __ror__ = __ior__ = None  # these count, where a dict's do not


class TypedDict(Dict):
    """Numba's, which converts each number that it is given."""

    def __init__(self, key_dtype: Any, value_dtype: Any) -> None:
        self._dtypes = key_dtype, value_dtype
        super().__init__()

    def _converted(self, x: Any, which: int) -> Any:
        return x if self._dtypes[which] is None else self._dtypes[which].type(x)

    def _slot(self, key: Any) -> Any:
        return super()._slot(self._converted(key, 0))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._converted(key, 0), self._converted(value, 1))


class _View:
    """Of a dict that changes."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __len__(self) -> Any:
        return len(self._table)

    def _pairs(self) -> Any:
        table = self._table
        return table._pairs() if hasattr(table, "_pairs") else ((key, table[key]) for key in table)


class Values(_View):
    stands_for: type = type({}.values())

    def __iter__(self) -> Any:
        return (value for _, value in self._pairs())


class Items(_View):
    stands_for: type = type({}.items())

    def __iter__(self) -> Any:
        return self._pairs()

    def __eq__(self, other: Any) -> Any:
        return (
            isinstance(other, collections.abc.Set)
            and len(self) == len(other)
            and all(x in other for x in self)
        )


class Keys(Items):
    stands_for: type = type({}.keys())

    def __iter__(self) -> Any:
        return iter(self._table)

    def __contains__(self, key: Any) -> Any:
        return key in self._table


def update(table: Any, pairs: Any = (), /, **named: Any) -> None:
    for key, value in pairs.items() if isinstance(pairs, Mapping) else pairs:
        table[key] = value
    for key, value in named.items():
        table[key] = value


def merged(first: Any, second: Any) -> Any:
    table = dict(first)
    table.update(second)
    return table


def are_equal(first: Any, second: Any) -> Any:
    return len(first) == len(second) and all(key in second and second[key] == x for key, x in first.items())


def look_up(pairs: Any, key: Any, default: Any = ...) -> Any:
    """A run-time key among static ones."""
    for known, value in pairs:
        if known == key:
            return value
    if default is ...:
        raise KeyError("the dict does not hold this key")
    return default


class Deque:
    """A ring, which doubles when it is full."""

    stands_for = collections.deque

    def __init__(self, iterable: Any = (), maxlen: Any = None) -> None:
        if maxlen is not None and maxlen < 0:
            raise ValueError("maxlen must be non-negative")
        self.maxlen, self._ring = maxlen, in_memory()
        self._head = self._size = 0
        self.extend(iterable)

    def _place(self, k: Any) -> Any:
        return (self._head + k) & (len(self._ring) - 1)

    def _checked(self, k: Any) -> Any:
        if not -len(self) <= k < len(self):
            raise IndexError("deque index out of range")
        return self._place(k + len(self) if k < 0 else k)

    def _make_room(self, x: Any) -> None:
        """A ring that is written out twice has its items in order from the same head."""
        if len(self._ring) == 0:
            self._ring.append(x)
        elif len(self._ring) == len(self):
            self._ring.extend(self._ring)

    def append(self, x: Any, /) -> None:
        self._make_room(x)
        self._ring[self._place(len(self))] = x
        self._size += 1
        if self.maxlen is not None and len(self) > self.maxlen:
            self.popleft()

    def appendleft(self, x: Any, /) -> None:
        self._make_room(x)
        self._head = self._place(-1)
        self._ring[self._place(0)] = x
        self._size += 1
        if self.maxlen is not None and len(self) > self.maxlen:
            self.pop()

    def pop(self) -> Any:
        x = self[-1]
        self._size -= 1
        return x

    def popleft(self) -> Any:
        x = self[0]
        self._head = self._place(1)
        self._size -= 1
        return x

    def extend(self, iterable: Any, /) -> None:
        for x in iterable:
            self.append(x)

    def extendleft(self, iterable: Any, /) -> None:
        for x in iterable:
            self.appendleft(x)

    def rotate(self, n: Any = 1, /) -> None:
        for _ in range(n % max(len(self), 1)):
            self.appendleft(self.pop())

    def clear(self) -> None:
        self._size = 0

    def copy(self) -> Any:
        return Deque(self, self.maxlen)

    def __len__(self) -> Any:
        return self._size

    def __getitem__(self, k: Any) -> Any:
        return self._ring[self._checked(k)]

    def __setitem__(self, k: Any, x: Any) -> None:
        self._ring[self._checked(k)] = x

    def __iter__(self) -> Any:
        size, head = len(self), self._head
        for k in range(size):
            yield self._ring[self._place(k)]
            if len(self) != size or self._head != head:
                raise RuntimeError("deque mutated during iteration")

    def __reversed__(self) -> Any:
        for k in range(len(self) - 1, -1, -1):
            yield self[k]

    def __eq__(self, other: Any) -> Any:
        is_alike = isinstance(other, collections.deque) and len(self) == len(other)
        return is_alike and all(self[k] == other[k] for k in range(len(self)))

    def __repr__(self) -> str:
        return repr(collections.deque(self, self.maxlen))
