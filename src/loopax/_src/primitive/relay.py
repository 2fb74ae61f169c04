"""Makes every CPU device raise when the items of one of them fail.

A device that raised alone would leave the others waiting for it in their next collective, until XLA ended
the process. So the call leaves its message in a buffer, and the devices agree before any of them raises.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from llvmlite import ir as ll

from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.llvm import I8, I32, I64, PTR
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, payload

MESSAGE = jax.ShapeDtypeStruct((abi.MESSAGE_BYTES,), dtypes.UINT8)


def raise_together(message: jax.Array, results: Sequence[jax.Array], peers: Peers) -> list[jax.Array]:
    """Gives `results`, unless any device has a `message`."""
    me, nobody = jax.lax.axis_index(peers.names), jax.lax.axis_size(peers.names)
    if peers.run_alike:
        first = jnp.where(message[0] != 0, jnp.int32(0), nobody)
    else:
        first = jax.lax.pmin(jnp.where(message[0] != 0, me, nobody), peers.names)

    def spread_and_raise() -> jax.Array:
        return _raise_any(jax.lax.psum(jnp.where(me == first, message, 0), peers.names), message)[0]

    # XLA runs collectives in order, so no device starts a later one before this whole branch has run.
    return _raise_any(jax.lax.cond(first < nobody, spread_and_raise, lambda: message), *results)


def _raise_any(message: jax.Array, *results: jax.Array) -> list[jax.Array]:
    """Hands `results` on in place, or raises `message` if it is not empty."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    aliases = {k + 1: k for k in range(len(results))}
    return cpu.launch(_raiser(len(results)), types, message, *results, aliases=aliases, fails_alone=False)


@functools.cache
def _raiser(results: int) -> bytes:
    module = ll.Module()
    abi.define_plan_of_one_unit(module)
    abi.define_results(module, [abi.WRITTEN] * results)
    run = ll.Function(module, abi.RUN_TYPE, abi.RUN_NAME)
    b, (buffers, _, _, worker) = ll.IRBuilder(run.append_basic_block()), run.args
    message = b.load(b.gep(buffers, [I32(0), I32(abi.DATA)], source_etype=abi.BUFFER), typ=PTR)
    with b.if_then(b.icmp_unsigned("==", b.load(message, typ=I8), I8(0))):
        b.ret(I32(0))
    llvm.call(b, "memcpy", PTR, abi.message_of(b, worker), message, I64(abi.MESSAGE_BYTES))
    b.ret(I32(1))
    return payload.pack(str(module), optimise=False)
