"""Runs a payload on the CPU from a JAX program. Importing this module registers the handler."""

from collections.abc import Sequence
from typing import Any

import jax

from loopax._src.runtime import machine
from loopax._src.runtime.custom_call import custom_call
from loopax._src.runtime.handler import TARGET
from loopax._src.runtime.machine import vector_bits
from loopax._src.runtime.payload import OnFailure, unpack, with_flag

__all__ = ["TARGET", "assembly", "launch", "vector_bits"]


def launch(
    payload: bytes,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    aliases: dict[int, int] | None = None,
    has_side_effect: bool = False,
    name: str = "custom_call",
    fails_alone: bool = True,
) -> list[jax.Array]:
    """Runs every unit of `payload`. `aliases` maps an operand's index to a result's.

    A device of a `shard_map` that `fails_alone` leaves the others waiting in their next collective, and XLA
    then ends the process with no word of the failure. So the message goes to stderr too.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if fails_alone and mesh.manual_axes and mesh.size > 1:
        payload = with_flag(payload, OnFailure.ECHO)
    return custom_call(TARGET, results, operands, {"payload": payload}, aliases, has_side_effect, name)


def assembly(payload: bytes) -> str:
    """The machine code that `payload` compiles to here."""
    contents = unpack(payload)
    return machine.kernel_assembly(contents.bitcode, contents.optimise)
