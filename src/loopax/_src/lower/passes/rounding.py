"""The choices that change how floats round. They are made once, before differentiation, so reruns agree."""

import dataclasses
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base.errors import Location


def fix_widths(program: ir.Program) -> ir.Program:
    """See Note [Order of sums] in ir/reductions.py."""
    return _Widths().run(program) if any(map(_lacks_width, program.body.find(ir.Map))) else program


def _lacks_width(op: ir.Map) -> bool:
    return op.width is None and ir.reductions.has_order(op)


class _Widths(ir.Rewriter):
    def map(self, op: ir.Map) -> list[ir.Value]:
        width = ir.reductions.width_for(op.most) if _lacks_width(op) else op.width
        return super().map(dataclasses.replace(op, width=width))


def fuse(program: ir.Program) -> ir.Program:
    """Fuses each `fusable_mul` with its sum, or rounds it. See Note [One rounding] in frontend/fusing.py."""
    return _Fuse(_late_in_second_place(program)).run(program)


def _products(op: ir.Op) -> list[ir.Apply | None]:
    """For each term of a sum, the product that it is."""
    is_sum = isinstance(op, ir.Apply) and op.kind in ("add", "sub")
    return [x.made_by("fusable_mul") for x in op.operands] if is_sum else []


def _site(op: ir.Op) -> Location | None:
    """The same for all the copies that inlining makes of an op."""
    return op.location and dataclasses.replace(op.location, caller=None)


def _carried(body: ir.Block) -> list[ir.Value]:
    """What an iteration may take from the one before: its carries, and loads from arrays that it writes."""
    written = {buffer for op in body.ops for buffer in op.writes}
    loads = (op for op in body.ops if isinstance(op, ir.Load))
    return [*body.params[1:], *(op.result for op in loads if op.buffer in written)]


def _late_in_second_place(program: ir.Program) -> set[Location | None]:
    """The sums of two products where fusing the second shortens the chain between a loop's iterations."""
    lateness: dict[ir.Value, int] = {}  # the ops between the last iteration and a value that depends on it
    sites = set()
    for op in program.body.walk():
        if isinstance(op, ir.Loop):
            lateness.update(dict.fromkeys(_carried(op.body), 1))
        elif latest := max((lateness.get(arg, 0) for arg in op.operands), default=0):
            lateness.update(dict.fromkeys(op.results, latest + 1))
            match _products(op):
                # A library function's ops all have the site of its call, so they keep to the first.
                case [ir.Apply() as first, ir.Apply() as second] if _site(first) != _site(second):
                    if lateness.get(first.result, 0) < latest:
                        sites.add(_site(op))
    return sites


def _is_same_product(product: ir.Apply, x: ir.Value) -> bool:
    other = x.made_by("mul")
    return other is not None and set(other.args) == set(product.args)


class _Fuse(ir.Rewriter):
    def __init__(self, late_in_second_place: set[Location | None]) -> None:
        super().__init__()
        self.late_in_second_place = late_in_second_place

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Apply) and op.kind == "fusable_mul":
            return [self.b.op("mul", *self.values(op.args))]
        if not any(products := _products(op)):
            return super().rewrite(op)
        assert isinstance(op, ir.Apply)
        side = int(products[0] is None or (all(products) and _site(op) in self.late_in_second_place))
        product, other = products[side], op.args[1 - side]
        assert product is not None
        # Equal products must cancel, as in the cross product of a vector with itself.
        if op.kind == "sub" and (all(products) or _is_same_product(product, other)):
            return super().rewrite(op)
        x, y, rest = self.values([*product.args, other])
        if op.kind == "sub":
            y, rest = (self.b.op("neg", y), rest) if side else (y, self.b.op("neg", rest))
        return [self.b.op("fma", x, y, rest)]
