"""Loops that carry nothing but integer totals, as in a running count or in packing by `out[count] = x`.

Note [Scans]. If no total decides what is added to a total, the loop is cut into blocks. One map adds up each
block. A short loop turns those sums into the totals that the blocks start from. A second map then runs the
blocks as they are. Integers add exactly, so the results are the loop's own.
"""

from collections.abc import Container, Mapping, Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir.expand import ceiling
from loopax._src.ir.footprint import Counts, Footprint


def has_only_totals(loop: ir.Loop) -> bool:
    others = (ir.Push, ir.Pop, ir.Print, ir.Grow, ir.Product, ir.Copy, ir.Export)
    is_plain = loop.is_counted and not (loop.reverse or loop.body.has(*others))
    return is_plain and bool(loop.inits) and all(dtypes.is_int(x.dtype) for x in loop.inits)


def is_scan(loop: ir.Loop, counts: Counts) -> bool:
    """It must have no checks: a later block would run on from totals that a failure should have prevented."""
    if not has_only_totals(loop) or loop.is_open or loop.body.has(ir.Check):
        return False
    footprint, needs = Footprint(loop, counts), ir.dependences(loop.body)
    chains = [_chain(loop, carry) for carry in loop.carries]
    for carry, chain in zip(loop.carries, chains, strict=True):
        others_needed = (x for x in chain for x in _steering(x) if x not in chain)
        if carry.next not in chain or not needs.reach(others_needed).isdisjoint(loop.body.params[1:]):
            return False
    return bool(footprint.written) and all(
        footprint.is_only_stored(buffer)
        and (
            footprint.is_private(buffer)
            or any(_packs(loop, *pair, buffer, footprint) for pair in zip(loop.carries, chains, strict=True))
        )
        for buffer in footprint.written
    )


def _chain(loop: ir.Loop, carry: ir.Carry) -> set[ir.Value]:
    """The values that are the carry plus something on every path, and that lead to its next value."""
    chain, sources = {carry.param}, dict[ir.Value, Sequence[ir.Value]]()

    def visit(block: ir.Block) -> None:
        for op in block.ops:
            if isinstance(op, ir.Apply) and op.kind in ("add", "sub", "select"):
                inside = [arg in chain for arg in op.args]
                wanted = {"add": ([True, False], [False, True]), "sub": ([True, False],)}
                if inside in wanted.get(op.kind, ([False, True, True],)):
                    chain.add(op.result)
                    sources[op.result] = [arg for arg in op.args if arg in chain]
            elif isinstance(op, ir.If):
                visit(op.then)
                visit(op.other)
                sources.update((result, sides) for result, *sides in op.merges if chain.issuperset(sides))
                chain.update(filter(sources.__contains__, op.results))
            elif isinstance(op, ir.Loop):
                inner = [x for x in op.carries if x.init in chain]
                chain.update(x.param for x in inner)
                visit(op.body)
                for x in (x for x in inner if x.next in chain):
                    sources[x.param] = sources[x.result] = [x.init, x.next]
                    chain.add(x.result)

    visit(loop.body)
    found, pending = set(), [carry.next]
    while pending:
        if (x := pending.pop()) is not carry.param and x not in sources:
            return set()
        pending += () if x in found else sources.get(x, ())
        found.add(x)
    return found


def _steering(x: ir.Value) -> Sequence[ir.Value]:
    """What goes into a value of a chain, apart from what merges in it."""
    if isinstance(x.op, ir.Loop):
        return x.op.count, x.op.go, x.op.again
    return x.op.operands if x.op else ()


def _rooted(x: ir.Value) -> tuple[ir.Value, int]:
    """`x` as a value plus a constant."""
    op = x.made_by("add")
    return (op.args[0], op.args[1].value) if op and isinstance(op.args[1], ir.Const) else (x, 0)


def _packs(
    loop: ir.Loop,
    carry: ir.Carry,
    chain: Container[ir.Value],
    buffer: ir.Value,
    footprint: Footprint[ir.Loop],
) -> bool:
    """Whether the total only grows, and one block stores a row of `buffer` at it and then adds to it."""
    stores = set(footprint.users[buffer])
    owners = []

    def grows(block: ir.Block, total: ir.Value, end: ir.Value) -> bool:
        """Whether `end` comes from `total` through each step of the block in turn, and none takes away."""
        start = total
        for op in block.ops:
            if isinstance(op, ir.If):
                for result, *sides in (merge for merge in op.merges if merge[0] in chain):
                    if not all(map(grows, op.regions, [total] * 2, sides)):
                        return False
                    total = result
            elif isinstance(op, ir.Loop):
                for inner in (inner for inner in op.carries if inner.result in chain):
                    if inner.init is not total or not grows(op.body, inner.param, inner.next):
                        return False
                    total = inner.result
        root, step = _rooted(end)
        if root is start and step > 0 and stores.issubset(block.walk()):
            owners.append(start)
        return root is total and step >= 0

    if not grows(loop.body, carry.param, carry.next) or len(owners) != 1:
        return False
    row = footprint.row(buffer, along=owners[0])
    return row is not None and row.is_private


def in_two_passes(program: ir.Program, blocks: Mapping[ir.Op, int]) -> ir.Program:
    """`blocks` has the iterations in a block, for each loop that is chosen."""
    return ir.prune(_Scan(blocks).run(program)) if blocks else program


class _Scan(ir.Rewriter):
    def __init__(self, blocks: Mapping[ir.Op, int]) -> None:
        super().__init__()
        self.blocks = blocks

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if (size := self.blocks.get(op)) is None:
            return super().loop(op)
        assert op.most is not None
        b, count, most = self.b, self[op.count], -(-op.most // size)
        blocks, adding = ceiling(b, count, size), ir.needed(op.body)
        sums, starts = ([b.alloc(x.dtype, most) for x in op.inits] for _ in range(2))
        zeros = [ir.Const(x.dtype, 0) for x in op.inits]

        def span(k: ir.Value) -> tuple[ir.Value, ir.Value]:
            first, is_even = b.op("mul", k, size), (op.static_count or 1) % size == 0
            return first, ir.Const(k.dtype, size) if is_even else b.op("min", b.op("sub", count, first), size)

        def add_up(k: ir.Value) -> None:
            first, length = span(k)

            def terms(i: ir.Value) -> list[ir.Value]:
                return self.block(adding, b.op("add", i, first), *zeros)[1:]

            found = b.map(length, terms, [("add", zero) for zero in zeros], bound=size)
            for buffer, x in zip(sums, found, strict=True):
                b.store(buffer, k, x)

        def advance(k: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            for buffer, x in zip(starts, totals, strict=True):
                b.store(buffer, k, x)
            return [ir.TRUE, *(b.op("add", x, b.load(own, k)) for x, own in zip(totals, sums, strict=True))]

        def run(k: ir.Value) -> None:
            first, length = span(k)

            def step(i: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
                return self.block(op.body, b.op("add", i, first), *totals)

            b.loop(length, ir.TRUE, [b.load(x, k) for x in starts], step, bound=size, origin=op.origin)

        b.map(blocks, add_up, bound=most)
        totals = b.loop(blocks, ir.TRUE, self.values(op.inits), advance, bound=most)
        b.map(blocks, run, bound=most, origin=op.origin)
        return totals
