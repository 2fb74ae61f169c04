"""Sets a kernel's `__constant__` variables, and refuses a read of one that has no value."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.foreign import conversions
from loopax._src.foreign.arguments import Arguments, bytes_of, dtype_of, is_weak, leaves_of
from loopax._src.foreign.bridge import Field
from loopax._src.foreign.cuda import symbols
from loopax._src.foreign.cuda.compiler import Kernel
from loopax._src.foreign.cuda.signature import CType, Global, Member, array_of, scalars
from loopax._src.foreign.ptx import flow, rewrite
from loopax._src.foreign.ptx.parser import Variable, parse
from loopax._src.foreign.ptx.program import NAMES


class _Use(NamedTuple):
    variable: Variable
    is_only_read: bool
    is_pointed_to: bool
    """Whether the initialiser of a variable has its address."""


@functools.lru_cache(maxsize=256)
def _uses(ptx: str, name: str) -> dict[str, _Use]:
    """The variables in constant or global memory that an entry refers to."""
    program = rewrite.program_of(ptx, name)
    pointed_to = {found for v in program.variables for found in NAMES.findall(" ".join(v.initial))}
    return {
        v.name: _Use(
            v,
            v.space == "const" or flow.is_only_read(program, v),
            v.name in pointed_to,
        )
        for v in program.variables
        if v.space in ("const", "global")
    }


def _from_ptx(variable: Variable) -> Global:
    """Compilers write every array and struct as untyped bytes."""
    kind, bits = variable.type
    if kind in ("f", "s", "u"):
        type_ = CType(f".{variable.type}", bits // 8, np.dtype(f"{kind.replace('s', 'i')}{bits // 8}"))
    else:
        type_ = CType(f".{variable.type}", bits // 8, is_opaque=True)
    type_ = array_of(type_, [variable.count]) if variable.count != 1 else type_
    return Global(Member(symbols.plain_name(variable.name), type_), bool(variable.initial))


def _pieces(value: Any, declared: Member, label: str) -> list[tuple[Any, Member]] | None:
    type_, leaves = declared.type, list(leaves_of(value, label))
    if type_.is_opaque:
        return None
    if len(leaves) == len(type_.dtypes) == 1:  # The common case need not walk over every element.
        first = next(scalars(declared))
        if conversions.numbers_in(leaves[0]) == type_.count == type_.size // first.type.size:
            return [(leaves[0], first._replace(name=declared.name))]
    return conversions.assign(leaves, declared, lambda *_: False)


def _bytes(x: Any) -> Any:
    flat = x.reshape(-1)
    return flat.astype(np.uint8) if x.dtype == bool else flat.view(np.uint8)


def _contents(value: Any, declared: Member, label: str, arguments: Arguments) -> Any:
    """An array that has the bytes of the variable."""
    type_ = declared.type
    if type_.has_pointers:
        raise TypeError(f"{label} cannot be set: {declared} holds a pointer. Make the pointer a parameter.")
    if (pieces := _pieces(value, declared, label)) is None:
        is_array = not isinstance(value, tuple) and not is_weak(value)
        if is_array and (type_.is_opaque or (dtype_of(value) == np.uint8 and len(type_.dtypes) > 1)):
            value = jnp.asarray(value)
            if value.nbytes == type_.size:
                return value
        holds = f"an array of {type_.size} bytes" if type_.is_opaque else f"{type_.count} numbers"
        given = conversions.describe(value)
        raise TypeError(f"{label} is {given}, but {declared} holds {holds}. Pad what is too short.")
    arrays, end = [], 0
    for leaf, member in pieces:
        dtype = member.type.dtype
        is_missing = jax.dtypes.canonicalize_dtype(dtype) != dtype
        if is_missing and isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"{label} is traced, so it needs jax_enable_x64 to fill {member}.")
        array, conditions = conversions.convert(np.asarray(leaf) if is_missing else leaf, member, label)
        arguments.conditions += conditions
        arrays += [np.zeros(member.offset - end, np.uint8), array.astype(dtype)]
        end = member.offset + array.size * member.type.size
    arrays = [array for array in (*arrays, np.zeros(type_.size - end, np.uint8)) if array.size]
    if not any(isinstance(array, jax.Array) for array in arrays):
        return bytes_of(np.concatenate([_bytes(np.ascontiguousarray(array)) for array in arrays]))
    return arrays[0] if len(arrays) == 1 else jnp.concatenate(list(map(_bytes, arrays)))


def _check_unset(use: _Use, known: Global, has_source: bool) -> None:
    variable, name = use.variable, known.member.name
    fix = f"Pass constants={{{name!r}: value}}."
    if not use.is_only_read or variable.name.startswith("_ZZ"):  # No host can set a function's own variable.
        return
    if variable.initial or known.has_initialiser:
        if known.is_set_by_host:
            raise ValueError(f"The host code that sets {name!r} never runs. {fix}")
    elif variable.space == "const" and not has_source:
        raise ValueError(
            f"The __constant__ variable {name!r} has no value in the PTX. {fix} "
            "Compilers also omit an initialiser that is all zeros: if it had one, pass the zeros."
        )
    elif variable.space == "const" or (has_source and known.member.type.count):
        kind = "__constant__" if variable.space == "const" else "__device__"
        raise ValueError(
            f"The kernel reads the {kind} variable {name!r}, which nothing has set. {fix} "
            "Host code never runs."
        )


def set_constants(kernel: Kernel, given: Any, arguments: Arguments) -> tuple[str, list[tuple[Field, ...]]]:
    """PTX whose entry has one more parameter for each variable that is set, and the fields that fill them."""
    if not isinstance(given, Mapping):
        raise TypeError(f"constants must map names to values, not be a {type(given).__name__}.")
    uses = _uses(kernel.ptx, kernel.entry.name)
    variables = {symbol: _from_ptx(use.variable) for symbol, use in uses.items()} | dict(kernel.variables)
    if given:  # One mapping may serve all the kernels of a file.
        others = (v for v in parse(kernel.ptx).scope.names.values() if isinstance(v, Variable))
        variables = {v.name: _from_ptx(v) for v in others if v.space in ("const", "global")} | variables
    fields = {}
    for name, value in given.items():
        matches = [s for s, known in variables.items() if name == s] or [
            s for s, known in variables.items() if name == known.member.name
        ]
        matches = [symbol for symbol in matches if symbol in uses] or matches[:1]
        if len(matches) != 1:
            names = ", ".join(
                s if s in matches else v.member.name
                for s, v in variables.items()
                if not s.startswith(("$", "loopax_"))
            )
            raise ValueError(f"The source has no single variable named {name!r}. It has: {names or 'none'}.")
        (symbol,), label = matches, f"constants[{name!r}]"
        declared = variables[symbol].member
        if declared.type.is_const:
            raise ValueError(f"{label} cannot be set: {declared} is const, so its value is compiled in.")
        if symbol in uses:
            if uses[symbol].is_pointed_to or not uses[symbol].is_only_read:
                reason = (
                    "another variable points to it"
                    if uses[symbol].is_pointed_to
                    else "the kernel may write to it"
                )
                raise ValueError(f"{label} cannot be set, since {reason}. Make it a parameter.")
            buffer = arguments.operand(_contents(value, declared, label, arguments), label)
            arguments.by_value.add(buffer)
            fields[symbol] = (Field(0, buffer),)
    for symbol, use in uses.items():
        if symbol not in fields:
            _check_unset(use, variables[symbol], symbol in kernel.variables)
    ptx = rewrite.pass_variables(kernel.ptx, kernel.entry.name, tuple(fields)) if fields else kernel.ptx
    return ptx, list(fields.values())
