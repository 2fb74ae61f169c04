"""A kernel that a JAX function calls. Its program is inlined, in a loop if it was mapped."""

from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import arrays, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import custom, elementwise, tensors
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.traced.tensors import Index, Tensor
from loopax._src.frontend.values import Access, Array


def _item(layout: ir.Layout, place: Index) -> Any:
    """Turns an index into one item into an index into the whole array."""
    mapped = {dim: i for dim, i in zip(layout.dims, place, strict=True) if dim is not None}
    own = tensors.other_axes(layout.rank, mapped)
    return lambda index: tensors.gathered((mapped, mapped.values()), (own, index))


def _launch(cx: Context, e: Equation, *xs: Tensor) -> list[Tensor]:
    launch = e["launch"]
    program = launch.program
    if any(port.flipped for port in launch.ports):
        raise KernelError(
            f"The kernel `{program.name}` is differentiated in reverse mode inside another kernel.",
            "Use jax.jvp or jax.jacfwd here, or differentiate an undecorated JAX function.",
        )
    results = [arrays.new(cx, aval.dtype, aval.shape, zeroed=True) for aval in e.avals]

    def operand(layout: ir.Layout, x: Tensor, place: Index) -> ir.Value:
        where = _item(layout, place)
        item = x if x.shape == layout.shape else Tensor(layout.shape, x.dtype, lambda at: x.at(where(at)))
        return custom.buffer_of(cx, item)

    def collect(layout: ir.Layout, buffer: ir.Value, result: Array, place: Index) -> None:
        where, item = _item(layout, place), views.whole(buffer, layout.shape, Access.FROZEN)

        def move(index: Index) -> None:
            x = tensors.get(cx, item, index)
            if layout.is_shared:
                x = elementwise.apply(cx, "add", tensors.get(cx, result, where(index)), x)
            tensors.put(cx, result, where(index), x)

        tensors.each(cx, layout.shape, move)

    def run(place: Index) -> None:
        buffers = {
            port.param: operand(port.layout, x, place) for port, x in zip(launch.operands, xs, strict=True)
        }
        for param in program.params:
            if param not in buffers:
                buffers[param] = cx.b.alloc(param.dtype, param.buffer.size, zeroed=True)
        own = place[len(place) - len(program.indices) :]
        indices = (cx.b.convert(i, index.dtype) for i, index in zip(own, program.indices, strict=True))
        ir.splice(cx.b, program, [*(buffers[param] for param in program.params), *indices])
        for port, result in zip(launch.results, results, strict=True):
            collect(port.layout, buffers[port.param], result, place)

    tensors.each(cx, launch.sizes, run)
    return [tensors.stored(cx, result) for result in results]


RULES: dict[str, Rule] = {"loopax": _launch}
