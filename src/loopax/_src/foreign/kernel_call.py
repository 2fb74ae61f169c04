"""`kernel_call`: launches a hand-written PTX or CUDA C++ kernel."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.foreign.arguments import Arguments, Slot, check_dtype
from loopax._src.foreign.bridge import Field, bridge
from loopax._src.foreign.call import (
    Callee,
    Results,
    flatten_results,
    foreign_call,
    result_positions,
    static_int,
)
from loopax._src.foreign.constants import set_constants
from loopax._src.foreign.cuda.compiler import Kernel
from loopax._src.foreign.ptx import emulate, rewrite
from loopax._src.foreign.ptx.machine import Launch
from loopax._src.foreign.ptx.parser import Function
from loopax._src.foreign.source import find_kernel
from loopax._src.foreign.typed_arguments import TypedArguments
from loopax._src.runtime import gpu

Dims = tuple[int, int, int]

# The limits of every GPU that XLA supports, except for shared memory, where it is the largest.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_STATIC_SHARED_BYTES = 48 * 1024
MAX_SHARED_BYTES = 227 * 1024


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """A bridged entry. It takes the operands, zeros for each result that updates none, and the results."""

    ptx: str
    symbol: str
    grid: Dims
    launch: Launch
    updates: tuple[tuple[int, int], ...]
    labels: tuple[str, ...]
    has_side_effect: bool

    def __call__(self, platform: str, results: Results, *operands: jax.Array) -> list[jax.Array]:
        aliases = dict(self.updates)
        fresh = [i for i in range(len(results)) if i not in aliases.values()]
        aliases |= {len(operands) + i: result for i, result in enumerate(fresh)}
        operands += tuple(jnp.zeros(results[i].shape, results[i].dtype) for i in fresh)
        if platform == "cpu":
            labels = [*self.labels, *(f"result {i}" for i in (*fresh, *range(len(results))))]
            arguments = results, operands, labels, aliases, self.has_side_effect
            return emulate.run(self.ptx, self.symbol, self.launch, self.grid, *arguments)
        return gpu.launch(
            self.ptx,
            self.symbol,
            results,
            *operands,
            grid=self.grid,
            block=self.launch.block,
            shared_bytes=self.launch.shared_bytes,
            aliases=aliases,
            has_side_effect=self.has_side_effect,
        )


def _dims(given: Any, what: str, limits: Dims) -> Dims:
    is_sequence = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    sizes = [static_int(n, what) for n in (given if is_sequence else [given])]
    if not 1 <= len(sizes) <= 3 or not all(1 <= n <= limit for n, limit in zip(sizes, limits, strict=False)):
        raise ValueError(f"{what} must be 1 to 3 positive integers, at most {limits}, not {given!r}.")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _check_launch(ptx: str, entry: Function, block: Dims, shared_bytes: int) -> None:
    most = min(math.prod(entry.directives.get("maxntid", (MAX_THREADS,))), MAX_THREADS)
    if math.prod(block) > most:
        raise ValueError(f"block_dims={block} is {math.prod(block)} threads, and the kernel allows {most}.")
    if (required := (*entry.directives.get("reqntid", block), 1, 1)[:3]) != block:
        raise ValueError(f"The kernel requires block_dims={required}, not {block}.")
    static = rewrite.program_of(ptx, entry.name).shared[1]
    if static > MAX_STATIC_SHARED_BYTES:
        raise ValueError(
            f"The kernel declares {static} bytes of shared memory, and a GPU allows "
            f"{MAX_STATIC_SHARED_BYTES}. For more, make it `extern __shared__` and set shared_mem_bytes."
        )
    if not 0 <= shared_bytes <= MAX_SHARED_BYTES - static:
        raise ValueError(
            f"shared_mem_bytes must be from 0 to {MAX_SHARED_BYTES - static}, not {shared_bytes}: no GPU "
            f"gives a block more than {MAX_SHARED_BYTES} bytes, and the kernel declares {static}."
        )


def _check_aliases(given: Mapping[int, int] | None, arguments: int, results: int) -> dict[int, int]:
    what = "input_output_aliases"
    aliases = {static_int(i, what): static_int(j, what) for i, j in dict(given or {}).items()}
    if not all(0 <= i < arguments and 0 <= j < results for i, j in aliases.items()):
        raise ValueError(
            f"{what} must map arguments in [0, {arguments}) to results in [0, {results}), not {given}."
        )
    if len(set(aliases.values())) < len(aliases):
        raise ValueError(f"{what} gives one result to two arguments: {given}.")
    return aliases


def _updated_operand(operands: list[Any], fields: Sequence[Field], result: Any, label: str) -> int:
    """The array in an argument that a result replaces."""
    types = {field.buffer: jax.typeof(operands[field.buffer]) for field in fields if field.loaded is None}
    matches = [i for i, type_ in types.items() if (type_.shape, type_.dtype) == (result.shape, result.dtype)]
    if len(matches) != 1:
        found = ", ".join(type_.str_short() for type_ in types.values()) or "no array"
        raise ValueError(
            f"input_output_aliases needs exactly one array of shape {result.shape} and dtype {result.dtype} "
            f"in {label}, which has {found}."
        )
    return matches[0]


def _add_parameters(
    kernel: Kernel, constants: Any, arguments: Arguments
) -> tuple[str, list[tuple[Field, ...]]]:
    """Makes parameters of the variables that are set and of the checks on traced numbers, and fills them."""
    ptx, fields = set_constants(kernel, constants, arguments)
    if arguments.conditions:
        ptx = rewrite.assert_flags(ptx, kernel.entry.name, tuple(text for _, text in arguments.conditions))
    for holds, text in arguments.conditions:
        fields.append(tuple(arguments.pass_by_value(holds, Slot(0, np.dtype("u1")), text)))
    return ptx, fields


def kernel_call(
    source: str | os.PathLike,
    name: str,
    result_shape_dtypes: Any,
    *args: Any,
    kernel_type: str = "ptx",
    grid_dims: int | Sequence[int] = 1,
    block_dims: int | Sequence[int] = 256,
    shared_mem_bytes: int = 0,
    output_indices: Sequence[int] | None = None,
    input_output_aliases: Mapping[int, int] | None = None,
    has_side_effect: bool = False,
    vmap_method: str | None = "sequential",
    constants: Mapping[str, Any] | None = None,
    compiler_options: Sequence[str | os.PathLike] | None = None,
    **unknown: Any,
) -> Any:
    """Launches a hand-written PTX or CUDA C++ kernel. On the CPU, the same PTX runs with checked memory.

    It has no derivative: give it one with `jax.custom_vjp` or `jax.custom_jvp`.

    Args:
        source: The source text, or the path of a file as an `os.PathLike`.
        name: The kernel. For CUDA C++ it may be qualified or a template, as in `"ops::scale<float>"`.
        result_shape_dtypes: An array or `jax.ShapeDtypeStruct`, or a pytree of them. Results start as zeros.
        *args: An array is passed as a pointer to row-major data, which the kernel must not write to. A
            number or 0-d array is passed by value in the parameter's type, except that a float for a
            pointer is passed as a pointer to it. A tuple fills a struct that is passed by value. With CUDA
            C++, an argument that the kernel would misread raises.
        kernel_type: `"ptx"`, or `"cuda"`, which needs the extra `loopax[cuda]`. A file with host code may
            also need nvcc.
        grid_dims: The number of blocks, as an int or 1 to 3 ints.
        block_dims: The number of threads in a block, likewise.
        shared_mem_bytes: The size of dynamic shared memory.
        output_indices: The position in the parameter list of each result that is not aliased. By default
            they follow the arguments.
        input_output_aliases: Maps the index of an argument to that of a result. The result has no parameter
            of its own: it is what the kernel leaves in that argument. The caller's array does not change.
        has_side_effect: Whether to run the kernel even if its results are unused.
        vmap_method: As in `jax.ffi.ffi_call`. The launch dimensions stay as given.
        constants: Maps names of `__constant__` variables to arrays, numbers or tuples, which may be traced.
        compiler_options: For CUDA C++, a list such as `["-I", folder, "-DN=4"]`.

    Returns:
        Arrays in the structure of `result_shape_dtypes`.
    """
    if "vectorized" in unknown:
        raise TypeError(
            "kernel_call has no `vectorized` argument. Use vmap_method, as with jax.ffi.ffi_call."
        )
    if unknown:
        raise TypeError(f"kernel_call() got an unexpected keyword argument {next(iter(unknown))!r}")
    if kernel_type not in ("ptx", "cuda"):
        raise ValueError(f"kernel_type must be 'ptx' or 'cuda', not {kernel_type!r}.")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}.")
    grid, block = _dims(grid_dims, "grid_dims", MAX_GRID), _dims(block_dims, "block_dims", MAX_BLOCK)
    shared_bytes = static_int(shared_mem_bytes, "shared_mem_bytes")
    results, tree = flatten_results(result_shape_dtypes)
    aliases = _check_aliases(input_output_aliases, len(args), len(results))
    fresh = [i for i in range(len(results)) if i not in aliases.values()]
    positions = result_positions(output_indices, len(args), len(fresh))
    found = find_kernel(source, name, kernel_type, () if compiler_options is None else compiler_options)
    entry = found.entry
    _check_launch(found.ptx, entry, block, shared_bytes)
    if len(entry.parameters) != len(args) + len(fresh):
        listed = f" ({', '.join(map(str, found.signature))})" if found.signature else ""
        raise ValueError(
            f"The kernel {name!r} takes {len(entry.parameters)} parameters{listed}, but the call has "
            f"{len(args)} arguments and {len(fresh)} results that are not aliased."
        )

    arguments = Arguments(entry) if found.signature is None else TypedArguments(entry, found.signature)
    others = [i for i in range(len(entry.parameters)) if i not in positions]
    fields = {
        position: arguments.add(x, entry.parameters[position], f"argument {i}", is_updated=i in aliases)
        for i, (position, x) in enumerate(zip(others, args, strict=True))
    }
    ptx, added = _add_parameters(found, {} if constants is None else constants, arguments)
    if added:
        _check_launch(ptx, entry, block, shared_bytes)
    operands = arguments.operands
    updates = {
        _updated_operand(operands, fields[others[i]], results[j], f"argument {i}"): j
        for i, j in aliases.items()
    }
    first_result = len(operands) + len(fresh)
    for position, i in zip(positions, fresh, strict=True):
        check_dtype(results[i].dtype, f"result {i}")
        arguments.check_result(results[i], entry.parameters[position], f"result {i}")
        fields[position] = (Field(0, first_result + i),)
    ptx = bridge(ptx, entry.name, (*(fields[i] for i in sorted(fields)), *added), first_result + len(results))

    title = f"kernel_call of {name!r}"
    launch = Launch(title, block, shared_bytes, inline=True)
    kernel = _Launcher(
        ptx, entry.name, grid, launch, tuple(updates.items()), tuple(arguments.labels), has_side_effect
    )
    callee = Callee(
        title, kernel, vmap_method, has_side_effect, frozenset(arguments.by_value), frozenset(updates)
    )
    return jax.tree.unflatten(tree, foreign_call(callee, results, *operands))
