"""Lowers a launch. In a program for several devices, each runs its own part of `vmap`'s axes."""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from loopax._src.base import partitioner, platforms, settings
from loopax._src.base.shards import Shards
from loopax._src.primitive import placement
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.peers import Peers
from loopax._src.primitive.run import fingerprint, is_empty, on_platform, run, uses_host
from loopax._src.runtime import host


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch) -> Any:
    peers = Peers(names) if (names := partitioner.axes_in_step(ctx)) else None
    rule = functools.partial(_lower_for, launch, peers)
    results = platforms.lower_for_each(f"The loopax kernel {launch.program.name}", rule, ctx, operands)
    return partitioner.constrain(ctx, results)


def _lower_for(launch: Launch, peers: Peers | None, platform: str, ctx: Any, *operands: Any) -> Any:
    launch = on_platform(launch, platform)
    given, wanted = len(launch.operands), len(launch.results)
    words = [_zeros(ctx, type_) for type_ in ctx.avals_out[wanted:]]  # which are always a right residual
    ctx = ctx.replace(avals_in=ctx.avals_in[:given], avals_out=ctx.avals_out[:wanted])
    with host.for_kernel(platform, ctx):
        return [*(_lower_here(launch, peers, platform, ctx, *operands[:given]) if wanted else ()), *words]


def _zeros(ctx: Any, type_: Any) -> Any:
    rule = mlir.lower_fun(lambda: [jnp.zeros(type_.shape, type_.dtype)])
    return rule(ctx.replace(avals_in=[], avals_out=[placement.anywhere(type_)]))[0]


def _lower_here(launch: Launch, peers: Peers | None, platform: str, ctx: Any, *operands: Any) -> Any:
    # XLA has found its CPU sections before it asks for the code of a shard, so that can hold none.
    if partitioner.will_partition(ctx, platform) and not is_empty(launch) and not uses_host(launch, platform):
        axes = [placement.axes_of(launch, port) for port in (*launch.operands, *launch.results)]
        chosen = (
            settings.current() if platform == "cpu" else dataclasses.replace(settings.current(), host=False)
        )
        # JAX's persistent cache sees only this key, so it stands for the code.
        key = hashlib.sha256(fingerprint(launch, platform)).hexdigest()
        on_device = functools.partial(_on_device, platform, launch, chosen)
        return partitioner.call(ctx, operands, platform, key, launch.sizes, axes, on_device)
    # XLA gathers what is sharded, as it does for any custom call.
    whole = ctx.replace(avals_in=list(map(placement.anywhere, ctx.avals_in)))
    return mlir.lower_fun(functools.partial(run, platform, launch, peers))(whole, *operands)


def _on_device(
    platform: str, launch: Launch, chosen: settings.Settings, shards: Shards, *operands: Any
) -> list[jax.Array]:
    sizes = tuple(size // shards.count(axis) for axis, size in enumerate(launch.sizes))
    part, peers = dataclasses.replace(launch, sizes=sizes), Peers((partitioner.DEVICES,), shards)
    with settings.override(**vars(chosen)):
        return run(platform, part, peers, *operands)
