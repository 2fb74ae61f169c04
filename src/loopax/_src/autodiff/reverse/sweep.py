"""The backward sweep: what its rules share."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from loopax._src import ir
from loopax._src.autodiff import custom, rules
from loopax._src.autodiff.reverse import linearity
from loopax._src.autodiff.reverse.primals import Primals
from loopax._src.autodiff.reverse.saving import Saves
from loopax._src.base.dtypes import sum_type

_MOST_COMPARED = 4

Cotangents = dict[ir.Value, ir.Value]
"""Those of 16-bit values have 32 bits, as do the adjoints of 16-bit arrays."""

Rule = Callable[["Sweep", Any, Cotangents], None]
"""Takes the cotangents of an op's results, and gives its operands theirs."""


def take(cts: Cotangents, x: ir.Value) -> ir.Value:
    return cts.pop(x, ir.Const(sum_type(x.dtype), 0))


class Sweep:
    def __init__(
        self, parts: linearity.Parts, saves: Saves, prepare: custom.Prepare, table: Mapping[type[ir.Op], Rule]
    ) -> None:
        self.b, self.parts, self.prepare, self.table = ir.Builder(), parts, prepare, table
        self.linear, self.nesting = parts.linear, parts.nesting
        self.guarded = linearity.sometimes_unused(parts.program, parts.linear)
        self.primals = Primals(self.b, parts, saves)
        self.adjoints = {
            param: ir.Value(
                ir.Buffer(sum_type(param.dtype), param.buffer.size, "out")
                if param.buffer.kind == "in"
                else dataclasses.replace(param.buffer, kind="in")
            )
            for param in parts.flipped
        }

    def reverse(self, block: ir.Block, cts: Cotangents) -> Cotangents:
        """Takes the cotangents of what `block` yields, and returns those of what it uses from outside."""
        for op in reversed(block.ops):
            if self._is_involved(op, cts):
                self.b.location = op.location
                self.table[type(op)](self, op, cts)
        return cts

    def _is_involved(self, op: ir.Op, cts: Cotangents) -> bool:
        written = (buffer for inner in (op, *op.inner()) for buffer in inner.writes)
        return (
            isinstance(op, ir.Custom)
            or any(result in cts for result in op.results)
            or any(map(self.parts.is_swept, written))
        )

    def give(self, cts: Cotangents, x: ir.Value, ct: ir.Value) -> None:
        if x in self.linear:
            cts[x] = rules.add(self.b, cts.get(x), self.b.convert(ct, sum_type(x.dtype)))

    def adjoint(self, buffer: ir.Value) -> ir.Value:
        if buffer not in self.adjoints:
            dtype = sum_type(buffer.dtype) if buffer in self.linear else buffer.dtype
            with self.b.inside(self.primals.scope_of(self.nesting.home(buffer))):
                type_ = dataclasses.replace(buffer.buffer, dtype=dtype, kind="local")
                used = self._final_size(buffer)
                self.adjoints[buffer] = self.b.zeros(type_, used and self.primals[used])
        return self.adjoints[buffer]

    def _final_size(self, buffer: ir.Value) -> ir.Value | None:
        """`normalise` has seen to it that a local which grows ends with a `Grow` that tells."""
        last = self.nesting.writers.get(buffer, [None])[-1]
        op = last if isinstance(last, ir.Grow) else buffer.op
        return op.used if isinstance(op, ir.Alloc | ir.Grow) else None

    def must_clear(self, op: ir.Op) -> bool:
        """Whether `op` overwrites elements that an earlier write may have filled, and gets no share of."""
        (buffer,) = op.writes
        if buffer.buffer.kind != "local":
            return False
        repeats = self.nesting.repeats(op, self.nesting.home(buffer))
        earlier = itertools.takewhile(lambda other: other is not op, self.nesting.writers[buffer])
        return any(isinstance(x, ir.Loop) for x in repeats) or not all(
            k < _MOST_COMPARED and self.nesting.are_apart(op, other, self.nesting.home(buffer))
            for k, other in enumerate(earlier)
        )
