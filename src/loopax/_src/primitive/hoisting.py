"""Launches whose items differ only in their tangents or cotangents. See Note [One pass] in autodiff."""

import dataclasses
import functools
import math

from loopax._src import autodiff, ir
from loopax._src.base import phases
from loopax._src.primitive.launch import Launch, Port


@functools.lru_cache(maxsize=128)
def split(launch: Launch) -> tuple[Launch, Launch] | None:
    """A launch for the value, and one for the rest, whose last operands are the results of the first."""
    sizes, is_plain = launch.sizes, launch.on_error == "raise" and not launch.gives_residual
    if not (is_plain and all(isinstance(size, int) and size for size in sizes)):
        return None
    launch = launch.without_residual()
    primals = [port for port in launch.operands if not (port.is_tangent or port.flipped)]
    mapped = range(len(sizes) - len(launch.program.extents))
    axes = [k for k in mapped if all(port.layout.dims[k] is None for port in primals)]
    others = [k for k in range(len(sizes)) if k not in axes]
    tangents, items = (math.prod(sizes[k] for k in group) for group in (axes, others))
    if tangents == 1:
        return None
    varying = [x.param for x in launch.ports if x.flipped or any(x.layout.dims[k] is not None for k in axes)]
    hoist = phases.of("derivatives")(autodiff.hoist)
    inputs = [x for x in varying if x.buffer.kind == "in"]
    if not (halves := hoist(launch.unswept(), inputs, tangents, items, launch.kept_bytes(items))):
        return None

    def kept(program: ir.Program) -> list[Port]:
        dims = tuple(others.index(k) if k in others else None for k in range(len(sizes)))
        return [Port(x, ir.Layout((x.buffer.size,), dims)) for x in program.params[-halves.arrays :]]

    def without_axes(port: Port) -> Port:
        return port._replace(layout=ir.Layout(port.layout.shape, tuple(port.layout.dims[k] for k in others)))

    ports = [*(port for port in launch.ports if port.param in halves.first.params), *kept(halves.first)]
    first = Launch(
        halves.first, tuple(map(without_axes, ports)), tuple(sizes[k] for k in others), "raise", None
    )
    return first, dataclasses.replace(
        launch, program=halves.second, ports=(*launch.ports, *kept(halves.second))
    )
