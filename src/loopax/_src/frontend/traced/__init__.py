"""Calls to undecorated functions: JAX traces them, and their jaxprs are compiled into the kernel."""

from loopax._src.frontend.traced.boundary import HiddenStateError, call, call_as_numpy
from loopax._src.frontend.traced.objects import has_run_time_fields
from loopax._src.frontend.traced.primitives import RULES
from loopax._src.frontend.traced.printing import Text, print_
from loopax._src.frontend.traced.sharing import sharing_of

__all__ = [
    "RULES",
    "HiddenStateError",
    "Text",
    "call",
    "call_as_numpy",
    "has_run_time_fields",
    "print_",
    "sharing_of",
]
