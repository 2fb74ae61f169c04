"""Reverse mode: runs the nonlinear part of a program forwards, then its linear part backwards.

`sweep.py` walks backwards, with a rule from each of the other files. `primals.py` supplies the nonlinear
values that the rules need. `normalise.py` and `saving.py` prepare the program for both.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff import custom
from loopax._src.autodiff.reverse import arithmetic, control, maps, marks, memory, products
from loopax._src.autodiff.reverse.normalise import normalise
from loopax._src.autodiff.reverse.saving import save_for_maps
from loopax._src.autodiff.reverse.sweep import Rule, Sweep
from loopax._src.base import settings

_RULES: dict[type[ir.Op], Rule] = {
    ir.Apply: arithmetic.reverse_apply,
    ir.Load: memory.reverse_load,
    ir.Store: memory.reverse_store,
    ir.Grow: lambda *_: None,  # an adjoint starts with the final size
    ir.Copy: memory.reverse_copy,
    ir.Custom: memory.reverse_custom,
    ir.Product: products.reverse_product,
    ir.If: control.reverse_if,
    ir.Loop: control.reverse_loop,
    ir.Map: maps.reverse_map,
}


class Transposed(NamedTuple):
    program: ir.Program
    optional: int  # the bytes that it keeps only to save time. Any budget that holds them gives the same.


def transpose(
    program: ir.Program, flipped: Collection[ir.Value], prepare: custom.Prepare, budget: int
) -> Transposed:
    """A `flipped` output becomes an input for its cotangent, and a `flipped` input an output for its own.

    The result cannot run until `lay_out_tape` has been through it: see Note [The tape] in primals.py.
    """
    parts, saves = save_for_maps(normalise(program, flipped), budget)
    sweep = Sweep(parts, saves, prepare, _RULES)
    program = parts.program
    sweep.reverse(program.body, {})
    backward = map(marks.as_backward, sweep.b.scope.ops) if settings.current().probe else sweep.b.scope.ops
    body = ir.Block((), (*sweep.primals.forward(program.body), *backward), ())
    params = tuple(sweep.adjoints.get(param, param) for param in program.params)
    return Transposed(ir.prune(dataclasses.replace(program, params=params, body=body)), saves.optional)
