"""What transposition must know of a program beforehand."""

import functools
from collections.abc import Collection, Hashable

from loopax._src import ir
from loopax._src.autodiff import flow
from loopax._src.autodiff.nesting import Nesting
from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.ir.prune import contents, dependences


class Parts:
    """A program, and which of its values and buffers depend on the `flipped` inputs."""

    def __init__(self, program: ir.Program, flipped: Collection[ir.Value]) -> None:
        self.program, self.flipped = program, flipped
        inputs = [param for param in flipped if param.buffer.kind == "in"]
        self.linear = flow.dependents(program, inputs, lambda op: op.args) | set(flipped)
        # See Note [Custom rules] in ir/ops.py.
        self.residuals = {x for op in program.body.find(ir.Custom) for x in op.inputs[: op.rule.residuals]}

    @functools.cached_property
    def nesting(self) -> Nesting:
        return Nesting(self.program.body)

    @functools.cached_property
    def _needed(self) -> set[Hashable]:
        """What the outputs need, without the checks."""
        outputs = (contents(x) for x in self.program.params if x.buffer.kind == "out")
        return dependences(self.program.body).reach(outputs)

    def gives_primals(self, op: ir.Op) -> bool:
        """Whether something needs a nonlinear result of `op`, so that it must run forwards."""
        written = (contents(x) for x in self.nesting.written_outside(op) if x not in self.linear)
        return not self._needed.isdisjoint([*written, *(x for x in op.results if x not in self.linear)])

    def of(self, program: ir.Program) -> "Parts":
        return Parts(program, self.flipped)

    def is_linear(self, op: ir.Op) -> bool:
        return any(x in self.linear for x in (*op.operands, *op.results))

    def is_swept(self, buffer: ir.Value) -> bool:
        """Whether the backward sweep has work to do where `buffer` is written."""
        return buffer in self.linear or buffer in self.residuals

    def check(self) -> None:
        for op in self.program.body.walk():
            if kind := _bend(op, self.linear):
                raise KernelError(
                    f"This kernel is not linear, so it has no transpose: it applies `{kind}` to its input.",
                    "Use jax.vjp, which linearises it first.",
                    op.location,
                )


def _bend(op: ir.Op, linear: set[Hashable]) -> str | None:
    """The name of what `op` does to a linear value, unless that is linear too."""
    match op:
        case ir.Apply() if op.result in linear and not _is_linear(op, linear):
            return op.kind
        case ir.Store() if op.buffer in linear and op.combine != "add":
            return op.combine
        case ir.Product() if op.left.buffer in linear and op.right.buffer in linear:
            return "matmul"
        case ir.Copy() if op.source in linear and not dtypes.is_float(op.target.dtype):
            return "convert"
        case ir.Map():
            moving = (r.kind for r in op.reductions if r.term in linear or r.init in linear)
            return next((kind for kind in moving if kind not in ("add", "pick")), None)
    return None


def _is_linear(op: ir.Apply, linear: set[Hashable]) -> bool:
    flags = [arg in linear for arg in op.args]
    if op.kind in ("mul", "fma"):
        return not (flags[0] and flags[1])
    if op.kind == "div":
        return not flags[1]
    return op.kind in ("add", "sub", "neg", "select", "convert") and dtypes.is_float(op.result.dtype)


def sometimes_unused(program: ir.Program, linear: set[Hashable]) -> set[Hashable]:
    """The linear values whose cotangent may be zero because of the path that an item takes.

    Note [Unused values]. In `r = sqrt(d); if r > 0: total += 1 / r`, the branch is skipped at d = 0, so r's
    cotangent is 0, and the infinite slope of sqrt would turn that into NaN. For these values a zero
    cotangent stays zero whatever it multiplies. The others are spared the test.
    """
    backward, counts = ir.Graph(), ir.use_counts(program.body)
    roots: list[ir.Value] = []
    depths: dict[ir.Value, int] = {}

    def visit(block: ir.Block, depth: int) -> None:
        """`depth` counts the regions around `block` that an item may skip."""
        depths.update(dict.fromkeys(block.params, depth))
        for op in block.ops:
            is_select = isinstance(op, ir.Apply) and op.kind == "select"
            may_be_lost = is_select or any(buffer.buffer.kind == "local" for buffer in op.writes)
            roots.extend(x for x in op.operands if may_be_lost or depths.get(x, 0) < depth)
            depths.update(dict.fromkeys(op.results, depth))
            backward.link(op.results, op.args if isinstance(op, ir.Apply) else ())
            certain = isinstance(op, ir.Repeat) and op.is_counted and op.static_count is not None
            for region in op.regions:
                visit(region, depth + (not certain))
                for result, x in zip(reversed(op.results), reversed(region.yields), strict=False):
                    backward.link([result], [x])
            for reduction in op.reductions if isinstance(op, ir.Map) else ():
                backward.link([reduction.result], [reduction.init])
                roots.extend([reduction.init, reduction.term] if reduction.kind == "pick" else [])
            for carry in op.carries if isinstance(op, ir.Loop) else ():
                backward.link([carry.param], [carry.init, carry.next])
                if not (certain and counts[carry.result] and counts[carry.param]):
                    roots.append(carry.init)
                    roots.extend([carry.next] if counts[carry.next] == 1 else [])  # other uses decide for it
        roots.extend(x for x in block.yields if depths.get(x, 0) < depth)

    visit(program.body, 0)
    return backward.reach(root for root in roots if root in linear)
