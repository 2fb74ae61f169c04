"""Matches the arguments of `kernel_call` to the parameters of a C++ kernel, whose types are known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.foreign import conversions
from loopax._src.foreign.arguments import (
    Arguments,
    Slot,
    bytes_of,
    dtype_of,
    infer_struct,
    is_weak,
    leaves_of,
)
from loopax._src.foreign.bridge import Field
from loopax._src.foreign.conversions import describe
from loopax._src.foreign.cuda.signature import VOID, Member, scalars
from loopax._src.foreign.ptx import flow
from loopax._src.foreign.ptx.parser import Function, Variable


def _mismatch(x: Any, declared: Member, label: str) -> TypeError:
    names = [member.type.name for member, _ in zip(scalars(declared), range(13), strict=False)]
    parts = ", ".join(names[:12] + ["..."] * (len(names) > 12))
    holds = f", which holds ({parts})" if declared.type.members else ""
    return TypeError(f"{label} is {describe(x)}, but the kernel takes {declared} by value{holds}.")


class TypedArguments(Arguments):
    def __init__(self, entry: Function, signature: tuple[Member, ...]) -> None:
        super().__init__(entry)
        self._declared = dict(zip(entry.parameters, signature, strict=True))

    def _registers(self, parameter: Variable, member: Member) -> list[Variable]:
        return [load.register for load in self.loads(parameter) if load.offset == member.offset]

    def _is_address(self, parameter: Variable, member: Member) -> bool:
        """Whether it is a pointer, or an integer that the kernel uses as one."""
        if member.type.pointee or member.type.dtype not in (np.int64, np.uint64):
            return member.type.pointee is not None
        pointers = [
            register
            for other, declared in self._declared.items()
            for scalar in scalars(declared)
            if scalar.type.pointee
            for register in self._registers(other, scalar)
        ]
        is_named_so = member.type.name.endswith(("intptr_t", "CUdeviceptr"))
        return is_named_so or flow.is_dereferenced(self.entry, self._registers(parameter, member), pointers)

    def _check_data(self, array: Any, parameter: Variable, member: Member, label: str) -> None:
        # What is empty or never read cannot be misread, so any array can stand for it.
        if 0 not in np.shape(array) and self.is_used(parameter):
            conversions.check_data(dtype_of(array), member, label)

    def _number(self, x: Any, member: Member, label: str) -> list[Field]:
        assert member.type.dtype is not None
        value, conditions = conversions.convert(x, member, label)
        self.conditions += conditions
        return self.pass_by_value(value, Slot(member.offset, member.type.dtype), label)

    def _pointer(
        self, x: Any, parameter: Variable, member: Member, label: str, is_updated: bool
    ) -> list[Field]:
        pointee, dtype = member.type.pointee or VOID, dtype_of(x)
        if not (np.ndim(x) or is_updated or jnp.issubdtype(dtype, jnp.inexact)):
            if isinstance(x, jax.Array):
                may_be_address = is_weak(x) or dtype.itemsize == 8
            else:
                may_be_address = x == 0 or int(x) >= 2**32
            if not may_be_address and self.is_used(parameter):
                raise TypeError(
                    f"{label} is {describe(x)}, but the kernel takes the pointer {member}. "
                    "To point to one integer, pass an array of shape (1,). For a null pointer, pass 0."
                )
            return self._number(x, member, label)
        if is_weak(x) and not is_updated and pointee.dtype is not None and pointee.size > 1:
            # A Python number has no dtype of its own. It may have 64 bits, like any other by value.
            value, conditions = conversions.convert(x, Member(f"*{member.name}", pointee), label)
            self.conditions += conditions
            if not isinstance(value, jax.Array):
                return [Field(member.offset, self.operand(bytes_of(value), label))]
            x = value.astype(jax.dtypes.canonicalize_dtype(pointee.dtype))
        self._check_data(x, parameter, member, label)
        return [Field(member.offset, self.operand(x, label))]

    def _by_layout(self, x: Any, parameter: Variable, label: str) -> list[tuple[Any, Member | Slot]]:
        """Pairs by offset: for a tuple that spells out padding or packed bits, a union or a bit-field."""
        declared, leaves = self._declared[parameter], list(leaves_of(x, label))
        try:
            slots = infer_struct(
                x if isinstance(x, tuple) else (x,), leaves, parameter, self.loads(parameter), label
            )
        except TypeError as error:
            details = f" {error}" if declared.type.is_opaque else ""
            raise TypeError(f"{_mismatch(x, declared, label)}{details}") from None
        unfilled = {member.offset: member for member in scalars(declared)}
        pairs: list[tuple[Any, Member | Slot]] = []
        for leaf, slot in zip(leaves, slots, strict=True):
            span = range(slot.offset, slot.offset + slot.dtype.itemsize)
            covered = [unfilled.pop(offset) for offset in span if offset in unfilled]
            if len(covered) == 1 and covered[0].offset == slot.offset and slot.dtype.kind != "c":
                is_right = not np.ndim(leaf) or self._is_address(parameter, covered[0])
                pairs.append((leaf, covered[0]))
            else:
                is_typed = not (is_weak(leaf) or np.ndim(leaf))
                is_complex = [m.type.dtype for m in covered] == [np.dtype(f"f{max(len(span) // 2, 2)}")] * 2
                is_packed = (is_typed and slot.dtype.kind == "u") or (slot.dtype.kind == "c" and is_complex)
                is_right = is_packed if covered else is_typed or declared.type.is_opaque
                pairs.append((leaf, slot))
                if is_right and not covered and is_weak(leaf):
                    raise TypeError(
                        f"{label} has a Python number for a union or bit-field of {declared}. "
                        "Give it its C type, as in np.float32(x)."
                    )
            if not is_right:
                raise _mismatch(x, declared, label)
        if unfilled:
            raise _mismatch(x, declared, label)
        return pairs

    def add(self, x: Any, parameter: Variable, label: str, *, is_updated: bool) -> tuple[Field, ...]:
        declared = self._declared[parameter]

        def is_pointer(leaf: Any, member: Member) -> bool:
            has_data = np.ndim(leaf) > 0 or is_updated or jnp.issubdtype(dtype_of(leaf), jnp.inexact)
            return member.type.pointee is not None or (has_data and self._is_address(parameter, member))

        given, names = list(getattr(x, "_fields", ())), [member.name for member in declared.type.members]
        if given != names and sorted(given) == sorted(names):
            raise TypeError(f"{label} has the fields {given}, but {declared} has them in the order {names}.")
        pairs: Any = None
        if not declared.type.is_opaque:
            pairs = conversions.assign(list(leaves_of(x, label)), declared, is_pointer)
        if pairs is None and declared.type.dtype is not None:
            raise _mismatch(x, declared, label)
        fields = []
        for leaf, place in self._by_layout(x, parameter, label) if pairs is None else pairs:
            if isinstance(place, Slot):
                fields += self.fill(leaf, place, label)
            elif is_pointer(leaf, place):
                fields += self._pointer(
                    leaf, parameter, place, label, is_updated and not isinstance(x, tuple)
                )
            else:
                fields += self._number(leaf, place, label)
        return tuple(fields)

    def check_result(self, result: jax.ShapeDtypeStruct, parameter: Variable, label: str) -> None:
        declared = self._declared[parameter]
        first = next(scalars(declared), None)
        is_address = declared.type.is_opaque if first is None else self._is_address(parameter, first)
        if parameter.size != 8 or not is_address:
            raise TypeError(
                f"{label}, {describe(result)}, is passed as a pointer, but the kernel takes {declared} "
                "by value there. output_indices says where results go."
            )
        if first:
            self._check_data(result, parameter, first, label)
