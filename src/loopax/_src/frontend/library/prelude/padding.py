"""`np.pad`, which extends one axis after another."""

from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.precision import widened
from loopax._src.frontend.library.prelude.shapes import along, trailing

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}


def _pair(x: Any, axis: int) -> Any:
    """What an option says for the two ends of an axis."""
    if np.ndim(x) == 2:
        x = x[axis if len(x) > 1 else 0]
    return (x[0], x[-1]) if np.ndim(x) else (x, x)


def _source(places: Any, n: Any, mode: str) -> Any:
    """Where the elements at these places, which are beyond the ends, come from."""
    if mode == "wrap":
        return places % n
    period = max(2 * n - 2, 1) if mode == "reflect" else 2 * n
    return np.minimum(places % period, period - (mode == "symmetric") - places % period) % n


def _margin(a: Any, axis: int, side: int, width: Any, mode: str, value: Any) -> Any:
    n, shape = a.shape[axis], (*a.shape[:axis], width, *a.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return np.full(shape, value, a.dtype)
    if n == 0:
        raise ValueError("an empty axis can be padded only with a constant")
    if mode in ("wrap", "reflect", "symmetric"):
        return a[along(axis, _source(np.arange(width) + (n if side else -width), n, mode))]
    if mode in _STATISTICS:
        is_whole_mean = a.dtype.kind in "iu" and mode in ("mean", "median")
        found = _STATISTICS[mode](widened(a) if is_whole_mean else a, axis, keepdims=True)
        return np.broadcast_to((np.rint(found) if is_whole_mean else found).astype(a.dtype), shape)
    edge = a[along(axis, -side)][along(axis, None)] if a.ndim > 1 else a[-side]
    if mode == "edge":
        return np.broadcast_to(edge, shape)
    steps = np.arange(width)[::-1] if side else np.arange(width)
    ramp = trailing(steps, a.ndim - 1 - axis) * ((widened(edge) - value) / max(width, 1))
    return (np.floor(ramp + value) if a.dtype.kind in "iu" else ramp + value).astype(a.dtype)


def pad(
    array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0, end_values: Any = 0
) -> Any:
    if mode not in ("constant", "empty", "edge", "wrap", "reflect", "symmetric", "linear_ramp", *_STATISTICS):
        raise ValueError(f"in a kernel, there is no padding by '{mode}'")
    if np.any(np.less(pad_width, 0)):
        raise ValueError("the widths of the padding cannot be negative")
    a = np.asarray(array)
    for axis in tuple(range(a.ndim)):
        widths, values = (
            _pair(pad_width, axis),
            _pair(end_values if mode == "linear_ramp" else constant_values, axis),
        )
        before, after = [_margin(a, axis, side, int(widths[side]), mode, values[side]) for side in (0, 1)]
        a = np.concatenate((before, a, after), axis)
    return a
