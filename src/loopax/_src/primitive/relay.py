"""Makes every CPU device raise when the items of one of them fail.

A device that raised alone would leave the others waiting for it in their next collective, until XLA ended
the process. So the kernel leaves its message in a buffer, and the devices agree before any of them raises.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from llvmlite import binding
from llvmlite import ir as ll

from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.llvm import I8, I32, I64, PTR
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, payload

MESSAGE = jax.ShapeDtypeStruct((abi.MESSAGE_BYTES,), dtypes.UINT8)
_INNER = "run_until_failure"


def catching(llvm_ir: str, operands: int, modes: Sequence[int]) -> str:
    """A module that never fails. Its added last result, a `MESSAGE`, is empty unless an item failed."""
    wrapper = ll.Module()
    b, message, failure = _start_run(wrapper, operands + len(modes), [*modes, abi.ZEROED])
    with b.if_then(b.icmp_unsigned("==", b.load_atomic(message, "monotonic", 1, typ=I8), I8(0))):
        status = b.call(ll.Function(wrapper, abi.RUN_TYPE, _INNER), b.function.args)
        with b.if_then(b.icmp_unsigned("!=", status, I32(0))):
            # The first thread to fail claims the buffer with the first letter of its message.
            claim = b.cmpxchg(message, I8(0), b.load(failure, typ=I8), "monotonic", "monotonic")
            with b.if_then(b.extract_value(claim, 1)):
                _copy_message(b, message, failure, start=1)
    b.ret(I32(0))
    with binding.create_context() as context, binding.parse_assembly(llvm_ir, context) as module:
        module.get_function(abi.RUN_NAME).name = _INNER
        module.get_global_variable(abi.RESULTS_NAME).name = "inner_results"
        module.link_in(binding.parse_assembly(str(wrapper), context))
        module.name = ""
        return str(module)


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
    return cpu.launch(_raiser(len(results)), types, message, *results, aliases=aliases)


@functools.cache
def _raiser(results: int) -> bytes:
    module = ll.Module()
    abi.define_plan_of_one_unit(module)
    b, message, failure = _start_run(module, 0, [abi.WRITTEN] * results)
    with b.if_then(b.icmp_unsigned("==", b.load(message, typ=I8), I8(0))):
        b.ret(I32(0))
    _copy_message(b, failure, message, start=0)
    b.ret(I32(1))
    return payload.pack(str(module), optimise=False)


def _start_run(
    module: ll.Module, index: int, modes: Sequence[int]
) -> tuple[ll.IRBuilder, ll.Value, ll.Value]:
    """Begins the entry. Gives its builder, the data of the buffer at `index`, and the worker's message."""
    abi.define_results(module, modes)
    run = ll.Function(module, abi.RUN_TYPE, abi.RUN_NAME)
    b, (buffers, _, _, worker) = ll.IRBuilder(run.append_basic_block()), run.args
    data = b.load(b.gep(buffers, [I32(index), I32(abi.DATA)], source_etype=abi.BUFFER), typ=PTR)
    return b, data, abi.message_of(b, worker)


def _copy_message(b: ll.IRBuilder, target: ll.Value, source: ll.Value, start: int) -> None:
    pointers = (llvm.offset(b, pointer, I8, I64(start)) for pointer in (target, source))
    llvm.call(b, "memcpy", PTR, *pointers, I64(abi.MESSAGE_BYTES - start))
