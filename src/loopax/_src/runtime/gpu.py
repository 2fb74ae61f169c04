"""Runs PTX on an NVIDIA GPU from a JAX program, through two targets that are built into XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from loopax._src.base import compat
from loopax._src.runtime.custom_call import TOKEN, custom_call

LAUNCH_TARGET = "__gpu$xla.gpu.ptx"
ASSERT_TARGET = "__xla_gpu_assert"
TARGETS = (LAUNCH_TARGET, ASSERT_TARGET)
FENCE = "loopax_fence"


def launch(
    ptx: str,
    name: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int = 0,
    aliases: dict[int, int] | None = None,
    has_side_effect: bool = False,
) -> list[jax.Array]:
    """Launches the entry `name`, which takes one pointer per operand and then one per result.

    XLA checks none of the arguments, and does not zero the results.
    """
    attributes: dict[str, Any] = {"name": name, "kernel_type": "ptx", "kernel_data": ptx}
    for prefix, sizes in (("grid", grid), ("block", block)):
        attributes |= {f"{prefix}_{axis}": np.int32(size) for axis, size in zip("xyz", sizes, strict=True)}
    attributes["shared_mem_bytes"] = np.int32(shared_bytes)
    return custom_call(
        LAUNCH_TARGET, results, operands, attributes, aliases, has_side_effect, name.removeprefix("loopax_")
    )


def require(ok: jax.Array, message: str, results: list[jax.Array]) -> list[jax.Array]:
    """Gives `results`, and raises at run time unless the scalar `ok` is true. The host waits for `ok`.

    XLA cannot partition a call that has a side effect, and drops an unused one that has none. So an empty
    kernel takes the check's token and hands `results` on in place. Like any launch, it gathers sharded
    operands: call this where the launch is, on one device's shards.
    """
    check: Any = functools.partial(_check, message)
    mesh = jax.sharding.get_abstract_mesh()
    # XLA's partitioners abort on a token in these two places.
    if mesh.manual_axes and not compat.option("jax_use_shardy_partitioner"):
        raise NotImplementedError(
            "Inside shard_map, a GPU kernel that may fail needs the Shardy partitioner. "
            "Turn jax_use_shardy_partitioner on, or give the kernel on_error='nan'."
        )
    if mesh.manual_axes and (rest := set(mesh.axis_names) - set(mesh.manual_axes)):
        check = jax.shard_map(check, in_specs=jax.P(), out_specs=jax.P(), axis_names=rest, check_vma=False)
    return check(ok, results)


def _check(message: str, ok: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
    (token,) = custom_call(ASSERT_TARGET, [TOKEN], [ok], {"error_msg": message}, None, False)
    return fence(results, token)


def fence(results: Sequence[jax.Array], *tokens: Any) -> list[jax.Array]:
    """An empty kernel that hands `results` on in place. XLA cannot see through it, and so gathers them."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    parameters = ", ".join(f".param .u64 p{index}" for index in range(len(tokens) + 2 * len(results)))
    ptx = f".version 6.3\n.target sm_75\n.address_size 64\n.visible .entry {FENCE}({parameters}) {{ ret; }}\n"
    aliases = {index + len(tokens): index for index in range(len(results))}
    return launch(ptx, FENCE, types, *tokens, *results, grid=(1, 1, 1), block=(1, 1, 1), aliases=aliases)
