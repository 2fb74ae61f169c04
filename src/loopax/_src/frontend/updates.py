"""Augmented assignments that may not do what their author expects."""

from typing import Any

from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, liveness
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Frame
from loopax._src.frontend.promotion import kind_of
from loopax._src.frontend.values import Array, Num, is_number


def check_rebinding(f: Frame, name: str, old: Array, new: Array) -> None:
    """`name += ...` on a read-only array changes one name, where Python changes all that share its memory."""
    cx = f.cx
    if not aliases.is_numpys(cx, old):
        return
    cx.rebinds_argument = new.storage.is_update = True
    other = next(
        (
            f"`{seen}`" if frame is f else f"`{seen}` in `{frame.name}`"
            for frame in reversed(cx.frames)
            for seen in sorted(_read_later(frame))
            if (frame, seen) != (f, name) and aliases.may_share(cx, old, frame.peek(seen))
        ),
        None,
    )
    if other is None:
        return
    problem = (
        f"`{name}` is read-only, so this rebinds the name. In Python the update would also reach {other}"
    )
    fix = f"Update a copy of the whole array, made first with `.copy()`, or assign to `{name}` with `=`."
    fix += " To change the caller's array, pass `jax.new_ref(array)`."
    if name not in _read_later(f):
        raise KernelError(f"{problem}, but here it is lost.", fix)
    cx.warn(f"{problem}, which keeps its old values here.", fix)


def _read_later(f: Frame) -> frozenset[str]:
    return liveness.read_later(f.definition, f.active)


def check_accumulator(cx: Context, name: str, total: Any, term: Any) -> None:
    """Warns where a Python number gathers 8- or 16-bit integers, which wrap as they do in NumPy."""
    if cx.numba or name not in ("add", "sub", "mul"):
        return
    if not (is_number(total) and kind_of(cx, total).weak and isinstance(term, Num)):
        return
    if term.weak or not dtypes.is_int(term.dtype) or term.dtype.itemsize > 2:
        return
    if not dtypes.is_float(kind_of(cx, total).dtype):
        problem = f"This total starts as a Python integer, but takes the dtype {term.dtype} of its terms"
    elif _may_have_wrapped(term):
        problem = f"The terms of this total are computed in {term.dtype}"
    else:
        return
    cx.warn(
        f"{problem}, and can wrap around, as in NumPy.",
        f"Widen each element first, as in int(v) or np.int32(v). To wrap, start from np.{term.dtype}(...).",
    )


def _may_have_wrapped(x: Num) -> bool:
    magnitude = x.value.made_by("abs")
    return (magnitude.args[0] if magnitude else x.value).made_by("add", "sub", "mul", "shl") is not None
