"""Fits the memory of a transposed program to a budget. See Note [The tape] in reverse/primals.py.

`budget.py` chooses the loops to checkpoint, `checkpoints.py` rewrites them with the schedule in `slots.py`,
and `layout.py` gives records and kept arrays their places.
"""

from loopax._src import ir
from loopax._src.autodiff.tape.budget import Budget, Plan
from loopax._src.autodiff.tape.checkpoints import Checkpoints

__all__ = ["Budget", "lay_out_tape"]


def lay_out_tape(program: ir.Program, budget: Budget) -> ir.Program:
    """No budget changes a bit of the results."""
    plan = Plan(program, budget)
    laid_out = ir.growth.count_sizes(Checkpoints(plan).run(program))
    return ir.prune(laid_out) if plan.segments else laid_out
