"""Functions that move elements about."""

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


def axes_of(a: Any, axis: Any) -> Any:
    return tuple(range(np.ndim(a))) if axis is None else normalize_axis_tuple(axis, np.ndim(a))


def with_axis(a: Any, axis: Any) -> Any:
    """The array and the axis to work along, where None stands for all the elements in a row."""
    a = np.asarray(a)
    if axis is None:
        return (a if a.ndim == 1 else a.flatten()), 0
    return a, normalize_axis_index(axis, a.ndim)


# Views


def flip(m: Any, axis: Any = None) -> Any:
    m, axes = np.asarray(m), axes_of(m, axis)
    return m[tuple([slice(None, None, -1 if k in axes else 1) for k in range(m.ndim)])] if axes else m


def flipud(m: Any) -> Any:
    return np.asarray(m)[::-1]


def fliplr(m: Any) -> Any:
    return np.asarray(m)[:, ::-1]


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = np.asarray(a)
    sources, places = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    order = tuple([k for k in range(a.ndim) if k not in sources])
    for place, axis in sorted(tuple(zip(places, sources, strict=True))):
        order = (*order[:place], axis, *order[place:])
    return a.transpose(order)


def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    a = np.asarray(a)
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    return a.transpose([j if k == i else i if k == j else k for k in range(a.ndim)])


def matrix_transpose(x: Any, /) -> Any:
    return swapaxes(x, -2, -1)


def expand_dims(a: Any, axis: Any) -> Any:
    a = np.asarray(a)
    rank = a.ndim + (len(axis) if isinstance(axis, (tuple, list)) else 1)
    axes = normalize_axis_tuple(axis, rank)
    if a.ndim == 0:
        return a.reshape((1,) * rank)
    return a[tuple([None if k in axes else slice(None) for k in range(rank)])]


def _at_least(arrays: Any, added: Any) -> Any:
    """`added` has the new axes for each rank that is too low."""
    results = [
        expand_dims(a, added[np.ndim(a)]) if np.ndim(a) < len(added) else np.asarray(a) for a in arrays
    ]
    return results[0] if len(results) == 1 else tuple(results)


def atleast_1d(*arys: Any) -> Any:
    return _at_least(arys, (0,))


def atleast_2d(*arys: Any) -> Any:
    return _at_least(arys, ((0, 1), 0))


def atleast_3d(*arys: Any) -> Any:
    return _at_least(arys, ((0, 1, 2), (0, 2), 2))


def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return np.asarray(atleast_1d(a), dtype, "F")


def broadcast_arrays(*args: Any) -> Any:
    shape = np.shape(sum([np.not_equal(a, 0) for a in args]))
    return tuple([np.broadcast_to(a, shape) for a in args])


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    i, j = axes_of(m, axes)
    if k % 2 == 0:
        return flip(m, (i, j)) if k % 4 else np.asarray(m)[:]
    return swapaxes(flip(m, j) if k % 4 == 1 else flip(m, i), i, j)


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
    return np.concatenate((np.asarray(arr), np.asarray(values)), axis)


def hstack(tup: Any, *, dtype: Any = None) -> Any:
    pieces = [atleast_1d(x) for x in tup]
    return np.concatenate(pieces, min(pieces[0].ndim - 1, 1), dtype=dtype)


def vstack(tup: Any, *, dtype: Any = None) -> Any:
    if isinstance(tup, np.ndarray) and tup.ndim > 1:
        return np.concatenate(tup[:, None] if tup.ndim == 2 else tup, dtype=dtype)
    return np.concatenate([atleast_2d(x) for x in tup], dtype=dtype)


def dstack(tup: Any) -> Any:
    return np.concatenate([atleast_3d(x) for x in tup], 2)


def column_stack(tup: Any) -> Any:
    return np.concatenate([atleast_2d(x).T if np.ndim(x) < 2 else x for x in tup], 1)


def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    if isinstance(arrays, np.ndarray):
        return np.concatenate(
            expand_dims(arrays, normalize_axis_index(axis, arrays.ndim) + 1), axis, dtype=dtype
        )
    return np.concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


def _depth(blocks: Any) -> int:
    return 1 + _depth(blocks[0]) if isinstance(blocks, list) else 0


def _rank(blocks: Any) -> int:
    return max([_rank(x) for x in blocks]) if isinstance(blocks, list) else np.ndim(blocks)


def _joined(blocks: Any, depth: int, rank: int) -> Any:
    if _depth(blocks) != depth or isinstance(blocks, tuple):
        raise ValueError("blocks must be nested in lists, all to one depth")
    if depth == 0:
        return np.array(blocks, ndmin=rank)
    return np.concatenate([_joined(x, depth - 1, rank) for x in blocks], -depth)


def block(arrays: Any) -> Any:
    return _joined(arrays, _depth(arrays), max(_depth(arrays), _rank(arrays)))


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = with_axis(atleast_1d(a), axis)
    if np.any(np.less(repeats, 0)):
        raise ValueError("repeats may not contain negative values")
    is_listed = isinstance(repeats, (tuple, list))
    if np.ndim(repeats) == 0 or (is_listed and len(repeats) == 1):
        times = int(repeats[0] if is_listed else repeats)
        head, tail = a.shape[: axis + 1], a.shape[axis + 1 :]
        copies = np.broadcast_to(expand_dims(a, axis + 1), (*head, times, *tail))
        return copies.flatten().reshape((*head[:-1], head[-1] * times, *tail))
    counts = np.zeros(a.shape[axis], int)
    counts[:] = repeats
    total = sum([int(count) for count in repeats]) if is_listed else counts.sum()  # literals fix the shape
    sources, k = np.empty(total, int), 0
    for i, count in enumerate(counts):
        for _ in range(count):
            sources[k] = i
            k += 1
    return take(a, sources, axis)


def tile(A: Any, reps: Any) -> Any:
    reps = [int(times) for times in (reps if np.ndim(reps) else (reps,))]
    a = np.array(A, copy=None, ndmin=len(reps))
    sizes = tuple(zip([*[1] * (a.ndim - len(reps)), *reps], a.shape, strict=True))
    spread = expand_dims(a, tuple(range(0, 2 * a.ndim, 2)))
    copies = np.broadcast_to(spread, [n for both in sizes for n in both])
    return copies.flatten().reshape([times * n for times, n in sizes])


def resize(a: Any, new_shape: Any) -> Any:
    result, a = np.zeros(new_shape, np.asarray(a).dtype), np.asarray(a).flatten()
    flat = result.flatten()
    for k in range(len(flat) if len(a) else 0):
        flat[k] = a[k % len(a)]
    return flat.reshape(result.shape)


# Selecting


def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = with_axis(a, axis)
    places, n = np.asarray(indices), a.shape[axis]
    places = places.astype(int) if places.dtype == np.bool_ else places
    if mode != "raise":
        places = places.astype(np.int64)
        places = {"wrap": places % max(n, 1), "clip": np.clip(places, 0, n - 1)}[mode]
    return a[along(axis, places)].copy()


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = with_axis(arr, axis)
    if indices.ndim != arr.ndim or indices.dtype == np.bool_:
        raise ValueError("`indices` must be integers, with as many axes as `arr`")
    return arr[tuple([indices if k == axis else grid for k, grid in enumerate(grids(arr.shape))])]


def put(a: Any, ind: Any, v: Any) -> None:
    places, values = np.asarray(ind).flatten(), np.asarray(v).flatten()
    places = places.astype(int) if places.dtype == np.bool_ else places
    for k in range(len(places) if len(values) else 0):
        a.flat[places[k]] = values[k % len(values)]


def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = None) -> None:
    is_literal = np.ndim(src) == 0 and (src + dst.dtype.type(0)).dtype == dst.dtype
    if not is_literal and not np.can_cast(np.asarray(src).dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast {np.asarray(src).dtype} to {dst.dtype} by the rule '{casting}'")
    dst[...] = src if where is None else np.where(where, np.asarray(src, dst.dtype), dst)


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
        result = np.empty_like(arr, shape=(*arr.shape[:axis], len(kept), *arr.shape[axis + 1 :]))
        result[...] = arr[along(axis, kept + (kept >= obj % n))]
        return result
    is_kept = np.ones(n, np.bool_)
    is_kept[obj] = False
    return arr[along(axis, is_kept)]


def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = with_axis(arr, axis)
    n, values = arr.shape[axis], np.asarray(values).astype(arr.dtype)
    places = np.arange(n)[obj] if isinstance(obj, slice) else np.asarray(obj)
    if places.dtype == np.bool_:
        places = np.flatnonzero(places)
    if np.any((places < -n) | (places > n)):
        raise IndexError(f"an index is out of bounds for an axis of size {n}")
    values = np.array(values, ndmin=arr.ndim)
    values = values if places.ndim == 0 else moveaxis(values, axis, 0)
    places = places.astype(int).flatten()
    count = len(values) if len(places) == 1 else len(places)
    places = np.zeros(count, int) + np.where(places < 0, places + n, places)
    places[np.argsort(places)] += np.arange(count)
    result = np.empty_like(arr, shape=(*arr.shape[:axis], n + count, *arr.shape[axis + 1 :]))
    rows, is_old = moveaxis(result, axis, 0), np.ones(n + count, np.bool_)
    rows[places], is_old[places] = values, False
    rows[is_old] = moveaxis(arr, axis, 0)
    return result


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


# Matrices


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (np.arange(N)[:, None] + int(k) >= np.arange(N if M is None else M)).astype(dtype)


def tril(m: Any, k: Any = 0) -> Any:
    m = np.asarray(m)
    return np.where(tri(m.shape[-2:][0], m.shape[-1], k, bool), m, m.dtype.type(0))


def triu(m: Any, k: Any = 0) -> Any:
    m = np.asarray(m)
    return np.where(tri(m.shape[-2:][0], m.shape[-1], int(k) - 1, bool), m.dtype.type(0), m)


def diag(v: Any, k: Any = 0) -> Any:
    v, k = np.asarray(v), int(k)
    if v.ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("diag takes a vector or a matrix")
    v = np.concatenate((v, np.zeros(abs(k), v.dtype)))
    return np.where(np.eye(len(v), None, k, bool), np.where(k < 0, v, v[:, None]), v.dtype.type(0))


def diagflat(v: Any, k: Any = 0) -> Any:
    return diag(np.asarray(v).flatten(), k)


def fill_diagonal(a: Any, val: Any) -> None:
    values = np.asarray(val).flatten()
    if a.ndim < 2 or (a.ndim > 2 and min(a.shape) != max(a.shape)):
        raise ValueError("the array must be a matrix, or have axes of one length")
    for i in range(min(a.shape) if len(values) else 0):
        a[(i,) * a.ndim] = values[i % len(values)]


def trace(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def as_lists(a: Any) -> Any:
    return [as_lists(row) for row in a] if a.ndim else a.item()
