"""Splits a transposed program in two, so that the launch of the value can serve the backward one.

Note [Residuals]. The first half gives the value, and what the backward sweep needs of the top-level ops that
are costly for their size: products, solvers' results, the records of loops. They travel as one array of
words. The second half has those in place of the ops, and computes the rest again.

The words are only a shortcut, and any transformation may drop them. The first word is 1 if they are real.
Otherwise the second half runs the first itself, so zeros are always a right residual.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.costs import LEAST_CYCLES, Costs, moving
from loopax._src.autodiff.nesting import Nesting
from loopax._src.autodiff.tape import Budget, lay_out_tape
from loopax._src.base import dtypes
from loopax._src.base.dtypes import UINT32


class Halves(NamedTuple):
    """Each has the words as its last parameter."""

    first: ir.Program
    second: ir.Program
    cycles: float  # that an item saves
    cycles_on_lanes: float

    @property
    def words(self) -> int:
        return self.first.params[-1].buffer.size

    def pays(self, items: int, most_bytes: int) -> bool:
        saved, nbytes = _saved(self.cycles, self.cycles_on_lanes, items), 4 * self.words * items
        return nbytes <= most_bytes and saved >= max(moving(nbytes), LEAST_CYCLES)


def _saved(cycles: float, cycles_on_lanes: float, items: int) -> float:
    return items * (cycles_on_lanes if items >= Costs.LANES else cycles)


def may_pay(program: ir.Program, items: int) -> bool:
    """Whether the value takes long enough."""
    costs = Costs(Nesting(program.body))
    return items * costs.block(program.body, on_lanes=items >= Costs.LANES) >= LEAST_CYCLES


class _Choice(NamedTuple):
    program: ir.Program
    cut: int  # the first op of the backward sweep
    kept: dict[ir.Op, list[ir.Value]]
    cycles: float
    cycles_on_lanes: float


def split(
    program: ir.Program,
    swept: Collection[ir.Value],
    budget: Budget,
    items: int,
    most_bytes: int,
    is_sure: bool,
) -> Halves | None:
    """`swept` are the cotangents and the gradients among the parameters. If it `is_sure`, words are real."""
    choices = [_choose(program, swept, items, most_bytes)]
    loops = [op for op in program.body.find(ir.Loop) if op.label is not None and op in program.body.ops]
    if loops and not any(op.is_open for op in loops) and not ir.growth.is_used_in(program.body):
        in_arrays = lay_out_tape(program, budget._replace(has_stack=False, is_outer_only=True))
        choice = _choose(in_arrays, swept, items, most_bytes)
        if _keeps_records(choice, {op.location for op in loops}):
            choices.append(choice)
    best = max(choices, key=lambda choice: choice.cycles)
    if not best.kept:
        return None
    size = 1 + sum(_words(x) for kept in best.kept.values() for x in kept)
    first = _first(best, swept, ir.Value(ir.Buffer(UINT32, size, "out")))
    second = _second(best, swept, None if is_sure else first, ir.Value(ir.Buffer(UINT32, size, "in")))
    halves = Halves(first, second, best.cycles, best.cycles_on_lanes)
    return halves if halves.pays(items, most_bytes) else None


def _keeps_records(choice: _Choice, places: Collection[object]) -> bool:
    """Records that stay behind are better off on a stack, and under the platform's own budget."""
    loops = (op for op in choice.program.body.ops[: choice.cut] if isinstance(op, ir.Loop))
    return all(op in choice.kept for op in loops if op.location in places)


def _words(x: ir.Value) -> int:
    return (x.buffer.size if x.is_buffer else 1) * (2 if x.dtype.itemsize == 8 else 1)


def _used(ops: Sequence[ir.Op]) -> set[ir.Value]:
    return set(ir.free_values(ir.Block((), tuple(ops), ())))


def _choose(program: ir.Program, swept: Collection[ir.Value], items: int, most_bytes: int) -> _Choice:
    """Walks backwards. An op whose results are not kept runs again, and then needs those of earlier ones."""
    ops, nesting = program.body.ops, Nesting(program.body)
    costs, left = Costs(nesting), most_bytes - 4 * items

    def is_backward(op: ir.Op) -> bool:
        is_kept = any(not nesting.sees(op, x) for x in op.reads)
        return is_kept or (isinstance(op, ir.Loop) and op.reverse) or any(x in swept for x in op.operands)

    cut = next((k for k, op in enumerate(ops) if any(map(is_backward, (op, *op.inner())))), len(ops))
    needed, kept, cycles, cycles_on_lanes = _used(ops[cut:]), {}, 0.0, 0.0
    popped = {op.label for top in ops[cut:] for op in top.inner() if isinstance(op, ir.Pop)}
    for op in reversed(ops[:cut]):
        inner = [op, *op.inner()]
        written = dict.fromkeys(x for each in inner for x in each.writes if nesting.sees(op, x))
        given = [x for x in (*op.results, *written) if x in needed]
        has_tape = any(
            x.label in popped if isinstance(x, ir.Push) else isinstance(x, ir.Alloc) and x.buffer in needed
            for x in op.inner()
        )
        if not (given or has_tape):
            continue
        nbytes, alone, on_lanes = 4 * items * sum(map(_words, given)), costs.op(op), costs.op(op, True)
        can_keep = (op.regions or isinstance(op, ir.Product)) and not has_tape and nbytes <= left
        if can_keep and _saved(alone, on_lanes, items) >= moving(nbytes):
            kept[op], left = given, left - nbytes
            cycles, cycles_on_lanes = cycles + alone, cycles_on_lanes + on_lanes
            needed.difference_update(given)
        else:
            needed |= _used([op])
    return _Choice(program, cut, dict(reversed(kept.items())), cycles, cycles_on_lanes)


def _places(choice: _Choice) -> dict[tuple[ir.Op, ir.Value], int]:
    found, start = {}, 1
    for op, kept in choice.kept.items():
        for x in kept:
            found[op, x], start = start, start + _words(x)
    return found


def _pack(b: ir.Builder, words: ir.Value, start: int, x: ir.Value) -> None:
    """The high halves of 64-bit elements follow all the low ones."""
    size, unsigned = x.buffer.size if x.is_buffer else 1, dtypes.int_type(x.dtype.itemsize, signed=False)

    def move(i: ir.Value) -> None:
        element, place = b.load(x, i) if x.is_buffer else x, b.op("add", b.index(words, i), start)
        bits = b.bitcast(element, unsigned) if dtypes.is_float(x.dtype) else b.convert(element, unsigned)
        b.store(words, place, b.convert(bits, UINT32))
        if x.dtype.itemsize == 8:
            b.store(words, b.op("add", place, size), b.convert(b.op("shr", bits, 32), UINT32))

    if x.is_buffer:
        b.map(size, move)
    else:
        move(b.index(words, 0))


def _unpack(b: ir.Builder, words: ir.Value, start: int, like: ir.Value) -> ir.Value:
    size, unsigned = (
        like.buffer.size if like.is_buffer else 1,
        dtypes.int_type(like.dtype.itemsize, signed=False),
    )

    def element(i: ir.Value) -> ir.Value:
        bits = b.convert(b.load(words, place := b.op("add", b.index(words, i), start)), unsigned)
        if like.dtype.itemsize == 8:
            high = b.convert(b.load(words, b.op("add", place, size)), unsigned)
            bits = b.op("or", bits, b.op("shl", high, 32))
        return b.bitcast(bits, like.dtype) if dtypes.is_float(like.dtype) else b.convert(bits, like.dtype)

    if not like.is_buffer:
        return element(b.index(words, 0))
    buffer = b.alloc(like.dtype, size)
    b.map(size, lambda i: b.store(buffer, i, element(i)))
    return buffer


class _Untaped(ir.Rewriter):
    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        return [] if isinstance(op, ir.Push) else super().rewrite(op)

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        return super().loop(dataclasses.replace(op, label=None))


class _Unchecked(ir.Rewriter):
    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        return [] if isinstance(op, ir.Check) else super().rewrite(op)


def _first(choice: _Choice, swept: Collection[ir.Value], words: ir.Value) -> ir.Program:
    writer, places, program = _Untaped(), _places(choice), choice.program
    for op in program.body.ops[: choice.cut]:
        writer.block(ir.Block((), (op,), ()))
        for x in choice.kept.get(op, ()):
            _pack(writer.b, words, places[op, x], writer[x])
    writer.b.store(words, 0, ir.Const(UINT32, 1))
    params = (*(x for x in program.params if x not in swept), words)
    return ir.prune(dataclasses.replace(program, params=params, body=writer.b.scope.finish()))


def _second(
    choice: _Choice, swept: Collection[ir.Value], first: ir.Program | None, given: ir.Value
) -> ir.Program:
    """The first half has made the checks of the forward sweep."""
    writer, places, program, words = _Unchecked(), _places(choice), choice.program, given
    b, params = writer.b, [x for x in program.params if x in swept or x.buffer.kind == "in"]
    if first is not None:
        words = b.alloc(UINT32, given.buffer.size)
        b.if_(
            b.op("rarely", b.op("ne", b.load(given, 0), 1)),
            lambda: ir.splice(b, first, [*first.params[:-1], words]),
            lambda: b.copy(words, given),
        )
    for op in program.body.ops[: choice.cut]:
        writer.block(ir.Block((), (op,), ()))
        for x in choice.kept.get(op, ()):
            writer.env[x] = _unpack(b, words, places[op, x], x)
    ir.Rewriter(b, writer.env).block(ir.Block((), program.body.ops[choice.cut :], ()))
    return ir.prune(dataclasses.replace(program, params=(*params, given), body=b.scope.finish()))
