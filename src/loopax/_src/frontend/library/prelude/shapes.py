"""Functions that move elements about."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple


def trailing(a: Any, count: int) -> Any:
    """`a` with further axes of length 1."""
    return a[(..., *[None] * count)] if np.ndim(a) else a


def along(axis: int, key: Any) -> Any:
    """The subscript that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def grids(shape: Any) -> Any:
    """For each axis the positions along it, shaped to broadcast with the others."""
    return [trailing(np.arange(n), len(shape) - 1 - axis) for axis, n in enumerate(shape)]


def with_axis(a: Any, axis: Any) -> Any:
    """The array and the axis to work along, where None stands for all the elements in a row."""
    a = np.asarray(a)
    if axis is None:
        return (a if a.ndim == 1 else a.flatten()), 0
    return a, normalize_axis_index(axis, a.ndim)


# Views


def flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if k in axes else 1) for k in range(m.ndim)])]


def flipud(m: Any) -> Any:
    return m[::-1]


def fliplr(m: Any) -> Any:
    return m[:, ::-1]


def moveaxis(a: Any, source: int, destination: int) -> Any:
    source, destination = normalize_axis_index(source, a.ndim), normalize_axis_index(destination, a.ndim)
    others = [k for k in range(a.ndim) if k != source]
    return a.transpose([*others[:destination], source, *others[destination:]])


def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    return a.transpose([j if k == i else i if k == j else k for k in range(a.ndim)])


def expand_dims(a: Any, axis: int) -> Any:
    return a[along(normalize_axis_index(axis, a.ndim + 1), None)]


def atleast_1d(a: Any) -> Any:
    return a


def atleast_2d(a: Any) -> Any:
    return a[None] if a.ndim == 1 else a


def atleast_3d(a: Any) -> Any:
    a = np.atleast_2d(a)
    return a[..., None] if a.ndim == 2 else a


def asfortranarray(a: Any) -> Any:
    return np.ascontiguousarray(np.asarray(a).T).T


def broadcast_arrays(*args: Any) -> Any:
    shape = np.broadcast_shapes(*[np.shape(a) for a in args])
    return tuple([np.broadcast_to(a, shape) for a in args])


def rot90(m: Any, k: int = 1) -> Any:
    if k % 2 == 0:
        return m[::-1, ::-1] if k % 4 else m[:]
    return np.swapaxes(m[:, ::-1] if k % 4 == 1 else m[::-1], 0, 1)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    axis, cuts = normalize_axis_index(axis, ary.ndim), indices_or_sections
    if np.ndim(cuts) == 0:
        size, extra = divmod(ary.shape[axis], cuts)
        cuts = [k * size + min(k, extra) for k in range(1, cuts)]
    return [ary[along(axis, slice(i, j))] for i, j in zip([0, *cuts], [*cuts, None], strict=True)]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if np.ndim(indices_or_sections) == 0 and ary.shape[axis] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, min(ary.ndim - 1, 1))


def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, 2)


def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    start, stop = 0, len(filt)
    while "f" in trim.lower() and start < stop and filt[start] == 0:
        start += 1
    while "b" in trim.lower() and start < stop and filt[stop - 1] == 0:
        stop -= 1
    return filt[start:stop]


# Joining and repeating


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((np.ravel(arr), np.ravel(values)) if axis is None else (arr, values), axis or 0)


def hstack(tup: Any) -> Any:
    pieces = [np.atleast_1d(x) for x in tup]
    return np.concatenate(pieces, min(pieces[0].ndim - 1, 1))


def vstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_2d(x) for x in tup])


def dstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_3d(x) for x in tup], 2)


def column_stack(tup: Any) -> Any:
    return np.concatenate([np.atleast_2d(x).T if np.ndim(x) < 2 else x for x in tup], 1)


def stack(arrays: Any, axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(x, axis) for x in arrays], axis)


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = with_axis(np.atleast_1d(a), axis)
    counts = np.zeros(a.shape[axis], int)
    counts[:] = repeats
    if (counts < 0).any():
        raise ValueError("repeats may not contain negative values")
    sources, k = np.empty(counts.sum(), int), 0
    for i, count in enumerate(counts):
        for _ in range(count):
            sources[k] = i
            k += 1
    return a[along(axis, sources)]


def tile(A: Any, reps: Any) -> Any:
    reps = reps if isinstance(reps, (tuple, list)) else (reps,)
    a = np.atleast_1d(A)[(*[None] * (len(reps) - max(np.ndim(A), 1)), ...)]
    shape = [n * times for n, times in zip(a.shape, [*[1] * (a.ndim - len(reps)), *reps], strict=True)]
    return a[tuple([i % max(n, 1) for i, n in zip(grids(shape), a.shape, strict=True)])]


def resize(a: Any, new_shape: Any) -> Any:
    result, a = np.zeros(new_shape, np.asarray(a).dtype), np.asarray(a).flatten()
    flat = result.flatten()
    for k in range(len(flat) if len(a) else 0):
        flat[k] = a[k % len(a)]
    return flat.reshape(result.shape)


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    source, k = with_axis(a, axis)
    n = source.shape[k]
    rolled = source[along(k, (np.arange(n) - shift % max(n, 1)) % max(n, 1))]
    return rolled.reshape(a.shape) if axis is None else rolled


# Selecting


def take(a: Any, indices: Any, axis: Any = None) -> Any:
    a, axis = with_axis(a, axis)
    return a[along(axis, np.asarray(indices) + 0)].copy()


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = with_axis(arr, axis)
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return arr[tuple([indices if k == axis else grid for k, grid in enumerate(grids(arr.shape))])]


def put(a: Any, ind: Any, v: Any) -> None:
    places, values = np.asarray(ind).flatten(), np.asarray(v).flatten()
    for k in range(len(places) if len(values) else 0):
        a.flat[places[k]] = values[k % len(values)]


def flatnonzero(a: Any) -> Any:
    return np.nonzero(with_axis(a, None)[0])[0]


def argwhere(a: Any) -> Any:
    return np.stack(np.nonzero(a), 1)


def extract(condition: Any, arr: Any) -> Any:
    return np.take(arr, np.flatnonzero(condition))


def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    return np.take(a, np.flatnonzero(condition), axis)


def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = with_axis(arr, axis)
    n = arr.shape[axis]
    if not isinstance(obj, slice) and np.ndim(obj) == 0:
        if not -n <= obj < n:
            raise IndexError(f"index {obj} is out of bounds for an axis of size {n}")
        kept = np.arange(n - 1)
        return arr[along(axis, kept + (kept >= obj % n))]
    is_kept = np.ones(n, np.bool_)
    is_kept[obj] = False
    return arr[along(axis, is_kept)]


def insert(arr: Any, obj: Any, values: Any) -> Any:
    arr, places = np.asarray(arr).flatten(), np.asarray(obj).flatten()
    values, n = np.asarray(values).astype(arr.dtype).flatten(), np.size(arr)
    if ((places < -n) | (places > n)).any():
        raise IndexError(f"an index is out of bounds for an axis of size {n}")
    count = len(values) if len(places) == 1 else len(places)
    places = np.zeros(count, int) + np.where(places < 0, places + n, places)
    places[np.argsort(places)] += np.arange(count)
    result, is_old = np.empty(n + count, arr.dtype), np.ones(n + count, np.bool_)
    result[places], is_old[places] = values, False
    result[is_old] = arr
    return result


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


# Matrices


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (np.arange(N)[:, None] + k >= np.arange(N if M is None else M)).astype(dtype)


def tril(m: Any, k: Any = 0) -> Any:
    return np.where(np.tri(m.shape[-2:][0], m.shape[-1], k, bool), m, m.dtype.type(0))


def triu(m: Any, k: Any = 0) -> Any:
    return np.where(np.tri(m.shape[-2:][0], m.shape[-1], k - 1, bool), m.dtype.type(0), m)


def diagflat(v: Any, k: int = 0) -> Any:
    v = np.asarray(v).flatten()
    result, places = np.zeros((len(v) + abs(k),) * 2, v.dtype), np.arange(len(v))
    result[places + max(-k, 0), places + max(k, 0)] = v
    return result


def fill_diagonal(a: Any, val: Any) -> None:
    values = np.asarray(val).flatten()
    if a.ndim < 2 or (a.ndim > 2 and min(a.shape) != max(a.shape)):
        raise ValueError("the array must be a matrix, or have axes of one length")
    for i in range(min(a.shape) if len(values) else 0):
        a[(i,) * a.ndim] = values[i % len(values)]


def trace(a: Any) -> Any:
    places = np.arange(min(a.shape[:2]))
    return a[places, places].sum(0)


def outer(a: Any, b: Any) -> Any:
    return with_axis(a, None)[0][:, None] * with_axis(b, None)[0]


def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = np.asarray(x)
    result = np.ones((len(x), len(x) if N is None else N), (x[:0] + np.arange(0)).dtype)
    columns = result.T if increasing else result.T[::-1]
    for k in range(1, len(columns)):
        columns[k] = columns[k - 1] * x
    return result


def as_rows(a: Any) -> Any:
    """A copy of `a` as a matrix, with the same last axis."""
    return a.flatten().reshape(math.prod(a.shape[:-1]), a.shape[-1])
