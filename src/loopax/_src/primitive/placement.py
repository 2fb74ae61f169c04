"""The parts of a launch's types that say where arrays lie: explicit shardings, varying axes, memory."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import ManualAxisType

from loopax._src.base.shards import Axes
from loopax._src.primitive.launch import Launch, Port


def align(operands: Sequence[Any]) -> list[Any]:
    """Makes operands vary over the same axes of `shard_map`. The transpose of that is a sum over devices."""
    types = [jax.typeof(x) for x in operands]
    refuse_partial_sums("A kernel", types)
    varying = varying_axes(types)

    def aligned(x: Any, type_: Any) -> Any:
        if type_.sharding.spec.reduced:
            x = jax.sharding.reshard(x, type_.sharding.update(spec=jax.P(*type_.sharding.spec.partitions)))
        own = type_.manual_axis_type
        # In the mesh's order, as that of a set changes between processes. Reduced axes take their own cast.
        for axes in (own.reduced, varying - own.varying - own.reduced):
            if axes:
                x = jax.lax.pcast(x, tuple(a for a in mesh_of(types).axis_names if a in axes), to="varying")
        return x

    return list(map(aligned, operands, types))


def refuse_partial_sums(what: str, types: Sequence[Any]) -> None:
    for type_ in types:
        if type_.sharding.spec.unreduced or type_.manual_axis_type.unreduced:
            raise ValueError(f"{what} cannot take the partial sums {type_}. Reduce them first.")


def result_types(launch: Launch, operands: Sequence[Any]) -> list[jax.core.ShapedArray]:
    """An axis of `vmap` is sharded as in the operands. Items, grids and sums are whole on every device."""
    names: dict[int | None, Any] = {}
    for port, operand in zip(launch.operands, operands, strict=True):
        for axis, name in zip(axes_of(launch, port), operand.sharding.spec.partitions, strict=True):
            if axis is not None and name is not None:
                names.setdefault(axis, name)
    return [
        array_type(launch.type_of(port), [names.get(axis) for axis in axes_of(launch, port)], operands)
        for port in launch.results
    ]


def zeros(launch: Launch, port: Port, operands: Sequence[Any]) -> jax.Array:
    """Stands in for a result. It varies over the axes of `shard_map` that the operands do."""
    type_ = launch.type_of(port)
    return align([*operands, jax.numpy.zeros(type_.shape, type_.dtype)])[-1]


def array_type(like: Any, partitions: Sequence[Any], operands: Sequence[Any]) -> jax.core.ShapedArray:
    """For a result with the shape and dtype of `like`, which lies where the operands do."""
    return jax.core.ShapedArray(
        like.shape,
        like.dtype,
        sharding=jax.NamedSharding(mesh_of(operands), jax.P(*partitions)),
        manual_axis_type=ManualAxisType(varying=varying_axes(operands)),
        memory_space=next((x.memory_space for x in operands if x.ndim), jax.memory.Space.Device),
    )


def axes_of(launch: Launch, port: Port) -> Axes:
    """For each dimension of a port's array, which of `vmap`'s axes it is, if any."""
    mapped = len(launch.sizes) - len(launch.program.extents)
    axes = {dim: axis for axis, dim in enumerate(port.layout.dims[:mapped])}
    return tuple(axes.get(dim) for dim in range(port.layout.rank))


def like(x: jax.Array, type_: Any) -> jax.Array:
    """`x` with the explicit sharding of `type_`: a cotangent must lie as its primal does."""
    same = jax.typeof(x).sharding.spec == type_.sharding.spec
    return x if same else jax.sharding.reshard(x, type_.sharding)


def gathered(x: jax.Array) -> jax.Array:
    """`x` with no explicit sharding."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec.partitions) else x


def anywhere(type_: Any) -> jax.core.ShapedArray:
    """The type without its placement, for lowering: the primitive has dealt with that."""
    return jax.core.ShapedArray(type_.shape, type_.dtype)


def varying_axes(types: Sequence[Any]) -> frozenset[Any]:
    return frozenset().union(*(type_.manual_axis_type.varying for type_ in types))


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = [jax.sharding.get_abstract_mesh(), *(type_.sharding.mesh for type_ in types)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])
