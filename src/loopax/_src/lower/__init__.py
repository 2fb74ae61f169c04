"""IR to IR: what makes a traced program simple, and what fits it to a launch."""

from loopax._src.lower.passes.prints import without_prints
from loopax._src.lower.passes.registers import promote
from loopax._src.lower.passes.stores import skip_zeroing_locals
from loopax._src.lower.pipeline import (
    Target,
    before_stages,
    for_gpu,
    prepare,
    schedule,
    schedule_in_order,
    schedule_stage,
)
from loopax._src.lower.scheduler.failures import flag_layout

__all__ = [
    "Target",
    "before_stages",
    "flag_layout",
    "for_gpu",
    "prepare",
    "promote",
    "schedule",
    "schedule_in_order",
    "schedule_stage",
    "skip_zeroing_locals",
    "without_prints",
]
