"""The dtypes that compiled code knows."""

import math

import jax.numpy as jnp
import numpy as np

DType = np.dtype

BOOL = DType(bool)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16 = DType(jnp.bfloat16)

# Kinds as NumPy spells them, but for bfloat16, which NumPy takes for opaque bytes.
KINDS: dict[DType, str] = {
    BOOL: "b",
    **dict.fromkeys((INT8, INT16, INT32, INT64), "i"),
    **dict.fromkeys((UINT8, UINT16, UINT32, UINT64), "u"),
    **dict.fromkeys((FLOAT16, BFLOAT16, FLOAT32, FLOAT64), "f"),
}


def is_float(dtype: DType) -> bool:
    return KINDS[dtype] == "f"


def is_int(dtype: DType) -> bool:
    return KINDS[dtype] in "iu"


def is_signed(dtype: DType) -> bool:
    return KINDS[dtype] == "i"


def int_type(itemsize: int, signed: bool) -> DType:
    return DType(f"{'i' if signed else 'u'}{itemsize}")


def bounds(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype or bool."""
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)


def extremes(dtype: DType) -> tuple[float, float]:
    """`bounds`, or the infinities of a float."""
    return (-math.inf, math.inf) if is_float(dtype) else bounds(dtype)


def holds(dtype: DType, low: int, high: int) -> bool:
    least, greatest = bounds(dtype)
    return least <= low and high <= greatest


def index_type(size: int) -> DType:
    """The dtype of offsets into `size` elements."""
    return INT32 if size < 2**31 else INT64


def sum_type(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are summed across items."""
    if dtype.itemsize >= 4:
        return dtype
    return {"f": FLOAT32, "u": UINT32}.get(KINDS[dtype], INT32)
