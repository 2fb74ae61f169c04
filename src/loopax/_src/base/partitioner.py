"""A call whose code is chosen once XLA has decided how its arrays are sharded.

It is what `jax.experimental.custom_partitioning` does, with two differences. The call is named by its
contents and not by an address, so the persistent cache hits. And it needs no devices while lowering, so
a program for one device is lowered as if this module did not exist.

This takes private names of JAX. Without one of them, sharded arrays are gathered, as for any custom call.
"""

import dataclasses
import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.extend.mlir import ir, lower_with_sharding_in_types, passmanager
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from loopax._src.base import compat, private
from loopax._src.base.shards import Axes, Shards

TARGET = "loopax_partitioned"
DEVICES = "loopax_devices"
"""The name of an axis over all devices, for collectives in the code of one device."""


class _Internals(NamedTuple):
    hlo_sharding: Any
    op_sharding: Any
    register_partitioner: Any
    for_each_plugin: Any
    rule_to_mlir: Any
    build_module: Any


def _internals() -> _Internals:
    names = (
        "lib:xla_client.HloSharding",
        "lib:xla_client.OpSharding",
        "lib:xla_client.register_custom_call_partitioner",
        "xla_bridge:register_plugin_callbacks",
        "custom_partitioning_sharding_rule:sdy_sharding_rule_to_mlir",
        "interpreters.mlir:build_mlir_module_helper",
    )
    return _Internals(*(private.load("Splitting a kernel between devices", name) for name in names))


def _is_available() -> bool:
    try:
        _internals()
    except private.MissingName as error:
        warnings.warn(f"{error} Until then, each device runs all of it, outside shard_map.", stacklevel=1)
        return False
    return True


def will_partition(ctx: Any, platform: str) -> bool:
    """Whether this process will compile the code at `ctx` for several devices, and no axis is manual."""
    module = ctx.module_context
    return (
        isinstance(module.axis_context, mlir.ShardingContext)
        and module.axis_context.num_devices > 1
        and compat.option("jax_use_shardy_partitioner")
        and not module.lowering_parameters.for_export
        # A CPU section of a GPU program has no collectives.
        and module.backend is not None
        and (module.backend.platform == "cpu") == (platform == "cpu")
        and _is_available()
    )


def axes_in_step(ctx: Any) -> tuple[Any, ...]:
    """The mesh's axes, if the code at `ctx` stands directly in a `shard_map` over all of several devices.

    Only then is a collective known to be safe: in a branch, a loop or a function, some may never reach it.
    """
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext) or context.mesh.size == 1:
        return ()
    if len(ctx.module_context.platforms) > 1:
        return ()  # XLA keeps another platform's branch if it has a collective, and fails to compile it.
    around = ir.InsertionPoint.current.block.owner.operation
    # A nested shard_map may stand in a branch of the outer one.
    whole = around.name == "sdy.manual_computation" and len(
        sdy.ManualAxesAttr(around.attributes["manual_axes"])
    ) == len(context.mesh.shape)
    return context.mesh.axis_names if whole else ()


def call(
    ctx: Any,
    operands: Sequence[Any],
    platform: str,
    key: str,
    sizes: Sequence[int],
    axes: Sequence[Axes],
    on_device: Callable[..., Sequence[jax.Array]],
) -> Sequence[Any]:
    """Lowers a call that may be split along axes of `sizes`. `axes` describes its operands, then its results.

    `on_device(shards, *operands)` is the JAX function that each device runs. Calls with equal keys must be
    interchangeable, in any process.
    """
    module = ctx.module_context
    site = _Site(
        tuple(sizes),
        tuple(axes),
        on_device,
        module.axis_context.num_devices,
        platform,
        module.backend,
        compat.option("jax_enable_x64"),
    )
    key = f"{key}/{site.devices}/{platform}"
    with _lock:
        module.add_keepalive(_sites().setdefault(key, site))
    types = [mlir.aval_to_ir_type(module, aval) for aval in ctx.avals_out]
    factors = [
        ArrayMapping(
            *(f"whole{k}_{dim}" if axis is None else f"axis{axis}" for dim, axis in enumerate(array))
        )
        for k, array in enumerate(axes)
    ]
    rule = SdyShardingRule(tuple(factors[: len(operands)]), tuple(factors[len(operands) :]))
    op = stablehlo.CustomCallOp(
        types, operands, TARGET, backend_config=ir.StringAttr.get(key), api_version=mlir.i32_attr(2)
    )
    op.attributes["sdy.sharding_rule"] = _internals().rule_to_mlir(rule, [x.type for x in operands], types)
    return op.results


def constrain(ctx: Any, results: Sequence[Any]) -> list[Any]:
    """Tells XLA the explicit shardings that the results' types promise."""
    pairs = zip(results, ctx.avals_out, strict=True)
    return [lower_with_sharding_in_types(ctx, result, aval) for result, aval in pairs]


@dataclasses.dataclass(frozen=True)
class _Site:
    sizes: tuple[int, ...]
    axes: tuple[Axes, ...]
    on_device: Callable[..., Sequence[jax.Array]]
    devices: int
    platform: str
    backend: Any
    x64: bool

    def partition(self, shapes: Any, shardings: Any, result_shape: Any, result_sharding: Any) -> Any:
        """The module of one device, and the shardings of its operands and result. XLA reshards to suit."""
        is_tuple = result_shape.is_tuple()
        offered = [*shardings, *(result_sharding.tuple_elements() if is_tuple else [result_sharding])]
        # XLA gives one sharding for a whole tuple if all its elements have it.
        offered += offered[-1:] * (len(self.axes) - len(offered))
        shards = Shards.following(self.sizes, self.devices, list(zip(self.axes, offered, strict=True)))
        hlo_sharding, op_sharding, *_ = _internals()
        chosen = [shards.sharding(axes, hlo_sharding, op_sharding) for axes in self.axes]
        inputs, outputs = chosen[: len(shapes)], chosen[len(shapes) :]
        local = [sharding.tile(shape) for sharding, shape in zip(inputs, shapes, strict=True)]
        module = self._lower(shards, [jax.core.ShapedArray(x.dimensions(), x.numpy_dtype()) for x in local])
        output = hlo_sharding.tuple_sharding(result_shape, outputs) if is_tuple else outputs[0]
        return mlir.module_to_bytecode(module), inputs, output

    def _lower(self, shards: Shards, avals: Sequence[Any]) -> Any:
        # XLA may call from another thread, or under a mesh that the call was not lowered with.
        mesh: Any = jax.sharding.AbstractMesh((self.devices,), (DEVICES,))
        on_device = functools.partial(self.on_device, shards)
        with (
            jax.enable_x64(self.x64),
            jax.disable_jit(False),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            module = _internals().build_module(
                jax.make_jaxpr(on_device, axis_env=list(mesh.shape.items()))(*avals),
                name="loopax_shard",
                platforms=(self.platform,),
                backend=self.backend,
                axis_context=mlir.SPMDAxisContext(mesh, frozenset(mesh.axis_names)),
            )
        # XLA would look this module's stack frames up in the program's table, and warn.
        with module.context:
            passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        return module


def _sites() -> weakref.WeakValueDictionary[str, _Site]:
    """The calls that are lowered, by key. The caller holds the lock.

    XLA keeps the first partitioner of a name, so its table lives in `sys`, which outlives a reload.
    """
    if not hasattr(sys, name := f"_{TARGET}"):
        sites: weakref.WeakValueDictionary[str, _Site] = weakref.WeakValueDictionary()
        register = functools.partial(
            _internals().register_partitioner,
            name=TARGET,
            partition=lambda *arguments: sites[arguments[-1].decode()].partition(*arguments[:-1]),
            # Shardy follows the call's rule, and never asks these two.
            prop_user_sharding=lambda sharding, *_: sharding,
            infer_sharding_from_operands=lambda *_: None,
        )
        register()
        _internals().for_each_plugin(register)
        setattr(sys, name, sites)
    return getattr(sys, name)


_lock = threading.Lock()
