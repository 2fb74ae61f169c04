"""Which values depend on which, as far as derivatives care."""

from collections.abc import Callable, Collection, Hashable, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom
from loopax._src.base import dtypes


def dependents(
    program: ir.Program, inputs: Collection[ir.Value], sources: Callable[[ir.Apply], Sequence[ir.Value]]
) -> set[Hashable]:
    """The values and buffers that `inputs` reach. An elementwise result depends on `sources(op)`."""
    graph = ir.Graph()
    for op in program.body.walk():
        match op:
            case ir.Apply():
                graph.link(sources(op), op.results)
            case ir.Store():
                graph.link([op.value], op.writes)
            case ir.Custom():
                graph.link(op.inputs, custom.float_outputs(op))
            case ir.Map():
                floats = (r for r in op.reductions if dtypes.is_float(r.result.dtype))
                for reduction in floats:
                    graph.link([reduction.init, reduction.term], [reduction.result])
            case ir.If() | ir.Loop():
                graph.link_merges(op)
            case _:
                graph.link(op.reads, (x for x in (*op.results, *op.writes) if dtypes.is_float(x.dtype)))
    return graph.reach(inputs)
