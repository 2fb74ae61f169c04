"""A kernel that a JAX function calls. Its program is inlined, in a loop if it was mapped."""

import functools

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts
from loopax._src.frontend.arrays import elements, indices, lazy, loops, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import custom
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import Access, Array, Index


def _item(cx: Context, a: Array, layout: ir.Layout, place: Index) -> Array:
    return views.fixed(cx, a, {dim: i for dim, i in zip(layout.dims, place, strict=True) if dim is not None})


def _launch(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    launch = e["launch"]
    program = launch.program
    if any(port.flipped for port in launch.ports):
        raise KernelError(
            f"The kernel `{program.name}` is differentiated in reverse mode inside another kernel.",
            "Use jax.jvp or jax.jacfwd here, or differentiate an undecorated JAX function.",
        )
    results = [lazy.new(cx, aval.dtype, aval.shape, zeroed=True) for aval in e.avals]
    add = functools.partial(elements.combine, cx.b, "add")

    def run(place: Index) -> None:
        operands = zip(launch.operands, xs, strict=True)
        buffers = {port.param: custom.buffer_of(cx, _item(cx, x, port.layout, place)) for port, x in operands}
        for param in program.params:
            if param not in buffers:
                buffers[param] = cx.b.alloc(param.dtype, param.buffer.size, zeroed=True)
        own = zip(place[len(place) - len(program.indices) :], program.indices, strict=True)
        position = (cx.b.convert(indices.value(cx, i), index.dtype) for i, index in own)
        ir.splice(cx.b, program, [*(buffers[param] for param in program.params), *position])
        for port, result in zip(launch.results, results, strict=True):
            buffer, target = buffers[port.param], _item(cx, result, port.layout, place)
            item = layouts.whole(buffer, cx.b.scope, port.layout.shape, buffer.dtype, Access.FROZEN)
            lazy.fill(cx, target, item, add if port.layout.is_shared else None)

    is_summed = any(port.layout.is_shared for port in launch.results)
    (loops.in_order if is_summed else loops.each)(cx, launch.sizes, run)
    return results


RULES: dict[str, Rule] = {"loopax": _launch}
