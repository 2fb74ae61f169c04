"""IR to IR: what makes a traced program simple, and what fits it to a launch."""

from loopax._src.lower.passes.prints import without_prints
from loopax._src.lower.passes.registers import promote
from loopax._src.lower.passes.stores import skip_zeroing_locals
from loopax._src.lower.pipeline import prepare
from loopax._src.lower.scheduler.cpu import schedule, schedule_in_order
from loopax._src.lower.scheduler.failures import flag_layout

__all__ = [
    "flag_layout",
    "prepare",
    "promote",
    "schedule",
    "schedule_in_order",
    "skip_zeroing_locals",
    "without_prints",
]
