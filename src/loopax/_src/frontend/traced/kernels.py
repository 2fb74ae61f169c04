"""A kernel that a JAX function calls. Its program is inlined, in a loop if it was mapped."""

import functools

from loopax._src import ir
from loopax._src.frontend import layouts
from loopax._src.frontend.arrays import elements, indices, lazy, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import custom
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import Access, Array, Index


def _item(cx: Context, a: Array, layout: ir.Layout, place: Index) -> Array:
    return views.fixed(cx, a, {dim: i for dim, i in zip(layout.dims, place, strict=True) if dim is not None})


def _launch(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    launch = e["launch"].without_residual()
    program = launch.inlined() if launch.is_transposed else launch.program
    params = program.params if launch.is_transposed else [port.param for port in launch.ports]
    own_params = dict(zip(launch.ports, params, strict=True))
    by_port = {
        port: lazy.new(cx, own_params[port].dtype, aval.shape, zeroed=True)
        for port, aval in zip(launch.results, e.avals, strict=False)
    }
    # Items only add to the gradient of an input, so they can share one that belongs to all of them.
    direct = {port: x for port, x in by_port.items() if port.flipped and x.shape == port.layout.shape}
    add = functools.partial(elements.combine, cx.b, "add")

    def run(place: Index) -> None:
        operands = zip(launch.operands, xs, strict=False)
        buffers = {
            own_params[port]: custom.buffer_of(cx, _item(cx, x, port.layout, place)) for port, x in operands
        }
        for port, result in direct.items():
            buffers[own_params[port]] = lazy.buffer_of(cx, result)
        for param in program.params:
            if param not in buffers:
                buffers[param] = cx.b.alloc(param.dtype, param.buffer.size, zeroed=True)
        own = zip(place[len(place) - len(program.indices) :], program.indices, strict=True)
        position = (cx.b.convert(indices.value(cx, i), index.dtype) for i, index in own)
        ir.splice(cx.b, program, [*(buffers[param] for param in program.params), *position])
        for port, result in by_port.items():
            if port in direct:
                continue
            buffer, target = buffers[own_params[port]], _item(cx, result, port.layout, place)
            item = layouts.whole(buffer, cx.b.scope, port.layout.shape, buffer.dtype, Access.FROZEN)
            lazy.fill(cx, target, item, add if port.layout.is_shared else None)

    is_summed = any(port.layout.is_shared for port in launch.results)
    (loops.in_order if is_summed else loops.each)(cx, launch.sizes, run)
    found = [maps.convert(cx, x, aval.dtype) for x, aval in zip(by_port.values(), e.avals, strict=False)]
    if e["launch"].gives_residual:  # see Note [Residuals] in autodiff/residuals.py
        found.append(lazy.full(cx, e.avals[-1].shape, e.avals[-1].dtype, ir.Const(e.avals[-1].dtype, 0)))
    return found


def _prints(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    """A kernel that prints, or the part of one. Its last result only makes others wait."""
    return [*_launch(cx, e, *xs), lazy.scalar(cx, ir.Const(e.avals[-1].dtype, 0))]


def _loses_rules(e: Equation) -> bool:
    """Transposing a program inlines the calls that have a derivative rule of their own."""
    return e["launch"].is_transposed and e["launch"].program.body.has(ir.Custom)


RULES: dict[str, Rule] = {"loopax": custom.keeping_derivative(_launch, _loses_rules), "loopax_print": _prints}
