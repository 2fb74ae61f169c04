"""Which values depend on which, as far as derivatives care."""

from collections.abc import Callable, Collection, Hashable, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom


def dependents(
    program: ir.Program, inputs: Collection[ir.Value], sources: Callable[[ir.Op], Sequence[ir.Value]]
) -> set[Hashable]:
    """The values and buffers that `inputs` reach. The result of a simple op depends on `sources(op)`."""
    graph = ir.Graph()
    for op in program.body.walk():
        if op.kind in ("if", "loop"):
            graph.link_merges(op)
        elif op.kind in ir.WRITES:
            graph.link(op.args[2:], op.args[:1])
        elif op.kind == "custom":
            graph.link(custom.inputs(op), custom.outputs(op))
        else:
            graph.link(sources(op), op.results)
    return graph.reach(inputs)
