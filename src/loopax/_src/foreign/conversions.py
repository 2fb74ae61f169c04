"""What a C++ type accepts: which data a pointer may point to, and how a number becomes a value of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.foreign.arguments import dtype_of, is_float, is_weak
from loopax._src.foreign.cuda.signature import CType, Member, scalars

Condition = tuple[jax.Array, str]
"""A traced bool that the launch must find true, and what it says."""


def _is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iub"


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _reads_rightly(data: np.dtype, pointee: CType) -> bool:
    wanted = pointee.dtypes
    if pointee.is_opaque or all(dtype.kind in "iu" and dtype.itemsize == 1 for dtype in wanted):
        return True
    # JAX has no records, so an array of structs comes as bytes, or as words if its members differ.
    if pointee.members and not pointee.is_vector and pointee.count > 1:
        is_mixed = any(map(_is_integer, wanted)) and len({(_is_integer(d), d.itemsize) for d in wanted}) > 1
        if (data == np.uint8 and not pointee.name.endswith("]")) or (is_mixed and _is_integer(data)):
            return True
    if _real(data) in wanted or (_is_integer(data) and data.itemsize == 1 and np.dtype(bool) in wanted):
        return True
    if not _is_integer(data) and not all(map(_is_integer, wanted)):
        return False
    # An integer holds the bits of anything of its size.
    return any(d.kind in "iu" and d.itemsize in (data.itemsize, _real(data).itemsize) for d in wanted)


def _may_be_packed(data: np.dtype, pointee: CType) -> bool:
    """Whether these are the types with which kernels load several narrow numbers as one word."""
    if len(pointee.dtypes) != 1 or data.itemsize >= 4:
        return False
    (word,) = pointee.dtypes
    if word.kind not in "iu" or word.itemsize != 4:
        return False
    return (
        pointee.is_vector
        or (data.kind == word.kind and data.itemsize == 1)
        or (is_float(data) and word.kind == "u")
    )


def check_data(given: np.dtype, pointer: Member, label: str) -> None:
    """Raises unless a kernel that has `pointer` reads an array of dtype `given` as what it is."""
    data, pointee = np.dtype(jax.dtypes.canonicalize_dtype(given)), pointer.type.pointee
    if pointee is None or _reads_rightly(data, pointee):
        return
    wanted = " and ".join(sorted(map(str, pointee.dtypes)))
    problem = f"{label} has dtype {data}, but the kernel's {pointer} points to {wanted}."
    if _may_be_packed(data, pointee):
        count = 4 // data.itemsize
        raise TypeError(
            f"{problem} Each word holds {count} of its numbers. If that is meant, pass a .view() of it."
        )
    if pointee.has_pointers:
        raise TypeError(f"{label} has dtype {data}, but the kernel's {pointer} points to addresses.")
    if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in pointee.dtypes):
        raise TypeError(f"{problem} JAX has arrays of 64-bit numbers only with jax_enable_x64.")
    raise TypeError(f"{problem} Give it that dtype: .astype() converts values, and .view() keeps bits.")


def describe(x: Any) -> str:
    if isinstance(x, tuple):
        return f"({', '.join(map(describe, x))})"
    shape = f"[{', '.join(map(str, np.shape(x)))}]" if np.ndim(x) else ""
    return type(x).__name__ if type(x) in (int, float, complex) else f"{getattr(x, 'dtype', 'int')}{shape}"


def numbers_in(x: Any) -> int:
    return np.size(x) * (2 if dtype_of(x).kind == "c" else 1)


def assign(
    leaves: Sequence[Any], whole: Member, is_pointer: Callable[[Any, Member], bool]
) -> list[tuple[Any, Member]] | None:
    """Pairs each leaf with the first of the scalars that it fills, or gives None if they do not line up.

    An array or a complex number fills one pointer, or as many adjacent numbers of one type as it has.
    """
    pairs = []
    remaining: Iterator[Member] = scalars(whole)
    for leaf in leaves:
        if (first := next(remaining, None)) is None:
            return None
        pairs.append((leaf, first))
        count = 1 if is_pointer(leaf, first) else numbers_in(leaf)
        for i in range(1, count):
            other = next(remaining, None)
            is_adjacent = other and other.offset == first.offset + i * first.type.size
            if not (
                other and is_adjacent and other.type.dtype == first.type.dtype and not other.type.pointee
            ):
                return None
        if not count:
            return None
    return pairs if next(remaining, None) is None else None


def _fits(x: Any, low: int, high: int) -> Any:
    """Whether each number is an integer in [low, high), or None if its dtype says so."""
    if is_float(x.dtype):
        x = x.astype("f4") if x.dtype.itemsize < 4 else x
        return (x >= float(low)) & (x < float(high)) & (x == x.round())
    least, most = (0, 1) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    if low <= least and most < high:
        return None
    return (x >= x.dtype.type(max(low, least))) & (x <= x.dtype.type(min(high - 1, most)))


def _to_integer(x: Any, dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind == "b":
        return x != 0, x == x.round() if is_float(x.dtype) else None
    if is_float(x.dtype):
        dtype = jax.dtypes.canonicalize_dtype(dtype) if isinstance(x, jax.Array) else dtype
        return x.astype(dtype), _fits(x, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    bits = 8 * dtype.itemsize
    # A number may be meant as bits. `convert` looks closer at one that is known.
    is_strict = isinstance(x, jax.Array) and dtype.kind == "i" and x.dtype.itemsize > dtype.itemsize > 1
    is_widened = isinstance(x, jax.Array) and x.dtype.itemsize < 8 == dtype.itemsize
    return x if is_widened else x.astype(dtype), _fits(
        x, -(2 ** (bits - 1)), 2 ** (bits - 1) if is_strict else 2**bits
    )


def _to_float(x: Any, dtype: np.dtype, may_round: bool) -> tuple[Any, Any]:
    if x.dtype == dtype or (isinstance(x, jax.Array) and dtype.itemsize == 8):
        return x, None
    wide = x.astype(jax.dtypes.canonicalize_dtype("f8") if isinstance(x, jax.Array) else "f8")
    if dtype.itemsize >= 4:
        return x.astype(dtype), None
    back = wide.astype(dtype).astype(wide.dtype)
    is_kept = (abs(back) < np.inf) == (abs(wide) < np.inf) if may_round else (back == wide) | (wide != wide)
    return wide.astype(dtype), is_kept


def convert(given: Any, target: Member, label: str) -> tuple[Any, list[Condition]]:
    """Numbers in the dtype of `target`. A JAX array may stay narrower if that dtype has 64 bits.

    Only a float is rounded: to 32 or 64 bits, or to fewer if it is a Python number.
    """
    dtype, source = target.type.dtype, dtype_of(given)
    assert dtype is not None
    xp = jnp if isinstance(given, jax.Array) else np
    kind = f"a Python {type(given).__name__}" if type(given) in (int, float) else str(source)
    if isinstance(given, int) and not -(2**63) <= given < 2**64:
        given = float(given)
    x = xp.asarray(given)
    if x.dtype.kind == "c":
        if not is_float(dtype):
            raise TypeError(f"{label} is {source}, and the kernel's {target} is an integer.")
        x = xp.stack([x.real, x.imag], axis=-1)
    if is_float(dtype) and dtype.itemsize == x.dtype.itemsize < 4 and x.dtype.kind == "u":
        raise TypeError(
            f"{label} is {source}, which may be the value or the bits of the kernel's {target}. "
            f"Convert it to {dtype} with .astype() or .view()."
        )
    if dtype == np.uint16 and is_float(x.dtype) and x.dtype.itemsize == 2:  # C without cuda_fp16.h
        raise TypeError(
            f"{label} is {source}, and the kernel's {target} is an integer. For its bits, pass a .view()."
        )
    with np.errstate(all="ignore"):
        y, holds = _to_float(x, dtype, is_weak(given)) if is_float(dtype) else _to_integer(x, dtype)
    if holds is not None and isinstance(holds := holds.all(), jax.core.Tracer):
        return y, [(holds, f"{label} ({source}) fits {target}".replace("`", "'"))]
    value = given if np.ndim(given) == 0 else "an array"
    if holds is not None and not holds:
        what = f"{8 * dtype.itemsize}-bit integer" if dtype.kind in "iu" else dtype
        raise ValueError(f"{label} is {value} ({kind}), which does not fit the kernel's {what}, {target}.")
    # Another signedness of the same width is the same bits.
    may_wrap = xp is np and dtype.kind in "iu" and (is_weak(given) or source.itemsize != dtype.itemsize)
    if may_wrap and not target.type.is_enum and (y != x).any():
        raise ValueError(
            f"{label} is {value}, which the kernel's {target} reads as {y}. If that is meant, pass that."
        )
    return y, []
