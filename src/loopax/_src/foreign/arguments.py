"""Matches the arguments of `kernel_call` to the parameters of a PTX entry, which have sizes but few types."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base import narrowing
from loopax._src.foreign.bridge import Field, Load, parameter_uses
from loopax._src.foreign.ptx.literals import Type
from loopax._src.foreign.ptx.parser import Function, Variable
from loopax._src.foreign.ptx.program import round_up

POINTER = np.dtype("u8")
_MAX_WEAK_FIELDS = 12


class Slot(NamedTuple):
    """A place in a parameter."""

    offset: int
    dtype: np.dtype


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_weak(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return x.ndim == 0 and jax.typeof(x).weak_type
    return isinstance(x, int | float | complex) and not isinstance(x, bool | np.generic)


def dtype_of(x: Any) -> np.dtype:
    """The dtype as given, which JAX would narrow."""
    return (
        x.dtype
        if hasattr(x, "dtype")
        else np.dtype(next(t for t in (bool, int, float, complex) if isinstance(x, t)))
    )


def bytes_of(x: np.ndarray) -> np.ndarray:
    """The bytes of an array, in a dtype that JAX does not narrow."""
    return np.frombuffer(x.tobytes(), np.uint8)


def check_dtype(dtype: Any, label: str) -> None:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        raise TypeError(f"{label} has dtype {dtype}, which a kernel cannot read. Use jax.random.key_data.")
    if dtype.kind in "OSUMm" or (dtype.kind != "b" and jax.dtypes.itemsize_bits(dtype) < 8):
        raise TypeError(f"{label} has dtype {dtype}, which is not a number of whole bytes.")


def leaves_of(x: Any, label: str) -> Iterator[Any]:
    if isinstance(x, tuple):
        for item in x:
            yield from leaves_of(item, label)
    elif isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        check_dtype(dtype_of(x), label)
        yield x
    elif jax.export.is_symbolic_dim(x):
        yield jnp.asarray(x)
    else:
        raise TypeError(f"{label} must be an array, a number or a tuple of those, not {type(x).__name__}.")


def _c_layout(x: Any, dtypes: Iterator[np.dtype]) -> tuple[list[Slot], int, int]:
    """The members of a struct, its size and its alignment."""
    if not isinstance(x, tuple):
        dtype = next(dtypes)
        return [Slot(0, dtype)], dtype.itemsize, dtype.itemsize
    members, end, widest = [], 0, 1
    for item in x:
        inner, size, align = _c_layout(item, dtypes)
        start = round_up(end, align)
        members += [Slot(start + member.offset, member.dtype) for member in inner]
        end, widest = start + size, max(widest, align)
    return members, round_up(end, widest), widest


def _misses(members: list[Slot], loads: list[Load], exactly: bool) -> int:
    """How many loads do not read a member. A compiler may read only the low part of an integer."""
    sizes = {m.offset: (m.dtype.itemsize, exactly or is_float(m.dtype)) for m in members}
    return sum(
        size != load.type.bits // 8 if exact or load.type.is_float else size < load.type.bits // 8
        for load in loads
        if load.type.bits > 8  # padding is copied in bytes
        for size, exact in [sizes.get(load.offset, (0, True))]
    )


def infer_struct(
    x: tuple, leaves: list[Any], parameter: Variable, loads: list[Load], label: str
) -> list[Slot]:
    """A Python number has no width. It takes the one that fits the struct's size and the kernel's loads."""
    advice = "Give its numbers their C types, as in np.int32(n) or np.float64(a)."
    weak = [is_weak(leaf) for leaf in leaves]
    if sum(weak) > _MAX_WEAK_FIELDS:
        raise TypeError(f"{label} has too many Python numbers to infer their types. {advice}")
    widths = {"i": ("i8", "i4"), "u": ("u8", "u4"), "f": ("f8", "f4"), "c": ("c16", "c8")}
    choices = [
        [*map(np.dtype, widths.get(dtype_of(leaf).kind, widths["f"]))]
        if has_no_width
        else [POINTER if np.ndim(leaf) else dtype_of(leaf)]
        for leaf, has_no_width in zip(leaves, weak, strict=True)
    ]
    layouts = [_c_layout(x, iter(dtypes)) for dtypes in itertools.product(*choices)]
    fitting = [
        members for members, size, _ in layouts if parameter.size in (size, round_up(size, parameter.align))
    ]
    if not fitting:
        raise TypeError(
            f"{label} is a struct of {layouts[-1][1]} bytes, and the kernel takes {parameter.size}. {advice}"
        )
    fewest = min(_misses(members, loads, exactly=False) for members in fitting)
    best = [members for members in fitting if _misses(members, loads, exactly=False) == fewest]
    # A wide integer also serves as a narrow one with padding after it. Other differences matter.
    if len({tuple((m.offset, m.dtype.kind in "iu" or m.dtype) for m in members) for members in best}) > 1:
        raise TypeError(f"{label} fits the kernel's struct in more than one way. {advice}")
    members = min(best, key=lambda members: _misses(members, loads, exactly=True))
    for (offset, dtype), load in itertools.product(members, loads):
        agrees = dtype.kind == "c" or (is_float(dtype) and load.type.bits == 8 * dtype.itemsize)
        if load.offset == offset and load.type.is_float and not agrees:
            raise TypeError(
                f"{label} has {dtype} at byte {offset}, where the kernel reads {load.type}. {advice}"
            )
    return members


def _scalar_dtype(x: Any, parameter: Variable, loads: list[Load]) -> np.dtype:
    """What a parameter that is not a struct holds, given that it is passed `x`."""
    type_, dtype = parameter.type, dtype_of(x)
    if type_.bits == 16 and is_float(dtype) and dtype.itemsize == 2:
        return dtype  # compilers declare 16-bit floats as integers
    holds_float = type_.is_float
    if type_.kind == "b":  # untyped
        holds_float = any(load.type.is_float for load in loads) or (
            is_float(dtype) and type_.bits in (16, 32)
        )
    return np.dtype(f"{'f' if holds_float else 'i'}{type_.bits // 8}")


def _bytes(x: Any, dtype: np.dtype, label: str) -> bytes:
    """A value that is known now, in the parameter's type. It does not pass through JAX's narrower dtypes."""
    if dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            return np.asarray(x, dtype).tobytes()
    value, bits = x.item() if hasattr(x, "item") else x, 8 * dtype.itemsize
    # PTX does not say whether an integer is signed.
    if not -(2 ** (bits - 1)) <= value < 2**bits or value != math.floor(value):
        raise ValueError(f"{label} is {value}, which does not fit the kernel's {bits}-bit integer.")
    return (int(value) % 2**bits).to_bytes(dtype.itemsize, "little")


class Arguments:
    """Collects the operands of a call. Operand 0 holds every number that is known when the call is traced."""

    def __init__(self, entry: Function) -> None:
        self.entry = entry
        self._constants = bytearray()
        self._arrays: list[Any] = []
        self.labels = ["the scalar arguments"]
        self.by_value = {0}
        self.conditions: list[tuple[jax.Array, str]] = []
        """Traced bools that the launch must find true, and what each says."""

    @property
    def operands(self) -> list[Any]:
        return [np.frombuffer(bytes(self._constants) or bytes(8), np.uint32), *self._arrays]

    def operand(self, array: Any, label: str) -> int:
        narrowing.check([array], "kernel_call")
        self._arrays.append(array)
        self.labels.append(label)
        return len(self._arrays)

    def pass_by_value(self, x: Any, member: Slot, label: str) -> list[Field]:
        offset, dtype = member
        if dtype_of(x).kind == "c" and dtype.kind != "c":
            raise TypeError(f"{label} is complex, and the kernel takes a real number.")
        size, count = math.gcd(dtype.itemsize, offset, 8), np.size(x)  # a packed struct is filled in pieces
        bits = Type("u", 8 * size)
        if not isinstance(x, jax.Array):
            buffer, start = 0, len(self._constants)
            data = x.tobytes() if np.ndim(x) else _bytes(x, dtype, label)
            self._constants += data.ljust(round_up(len(data), 8), b"\0")
        elif dtype.itemsize == 16 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(
                f"{label} is a traced complex number, which needs jax_enable_x64 to be a double2."
            )
        else:
            # JAX may have no 64-bit dtypes, so the kernel does the last step of widening.
            widens = dtype.itemsize == 8 and dtype.kind != "c" and x.dtype.itemsize < 8
            if widens and size < 8:
                raise TypeError(f"{label} is traced, and fills a misaligned field. Give it all 64 bits.")
            narrow = np.dtype("f4" if is_float(x.dtype) else "u4" if x.dtype.kind == "u" else "i4")
            buffer, start = self.operand(x.astype(narrow if widens else dtype), label), 0
            self.by_value.add(buffer)
            if widens:
                loaded = Type({"i": "s"}.get(narrow.kind, narrow.kind), 32)
                stored = Type("f" if is_float(dtype) else "u", 64)
                return [Field(offset + 8 * i, buffer, stored, loaded, 4 * i) for i in range(count)]
        positions = range(0, count * dtype.itemsize, size)
        return [Field(offset + at, buffer, bits, bits, start + at) for at in positions]

    def fill(self, x: Any, slot: Slot, label: str) -> list[Field]:
        return (
            [Field(slot.offset, self.operand(x, label))] if np.ndim(x) else self.pass_by_value(x, slot, label)
        )

    def is_used(self, parameter: Variable) -> bool:
        return bool(parameter_uses(self.entry)[parameter])

    def loads(self, parameter: Variable) -> list[Load]:
        return [load for _, found in parameter_uses(self.entry)[parameter] for load in found or ()]

    def add(self, x: Any, parameter: Variable, label: str, *, is_updated: bool) -> tuple[Field, ...]:
        """Takes one argument, and says how to fill its parameter."""
        leaves = list(leaves_of(x, label))
        # How the kernel reads a parameter is the only trace in PTX of the fields of a struct.
        loads = self.loads(parameter)
        if "array" in parameter.qualifiers or parameter.count > 1:
            members = infer_struct(x if isinstance(x, tuple) else (x,), leaves, parameter, loads, label)
            pairs = zip(leaves, members, strict=True)
            return tuple(field for leaf, member in pairs for field in self.fill(leaf, member, label))
        if isinstance(x, tuple) or parameter.size > 8:
            raise TypeError(f"{label} does not fit the kernel's .{parameter.type} parameter.")
        (x,) = leaves
        dtype = _scalar_dtype(x, parameter, loads)
        if not (np.ndim(x) or is_updated or (dtype == np.int64 and jnp.issubdtype(dtype_of(x), jnp.inexact))):
            return tuple(self.pass_by_value(x, Slot(0, dtype), label))
        _check_pointer(parameter, label)
        return (Field(0, self.operand(x, label)),)

    def check_result(self, result: jax.ShapeDtypeStruct, parameter: Variable, label: str) -> None:
        _check_pointer(parameter, label)


def _check_pointer(parameter: Variable, label: str) -> None:
    if parameter.size != 8 or parameter.type.is_float:
        kind = f"a struct of {parameter.size} bytes" if parameter.count > 1 else f"a .{parameter.type}"
        raise TypeError(
            f"{label} is passed as a pointer, but the kernel takes {kind} by value there ({parameter.name})."
        )
