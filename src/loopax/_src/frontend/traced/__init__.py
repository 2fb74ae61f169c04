"""Calls to JAX code: JAX traces it, and its jaxprs are compiled into the kernel."""

from loopax._src.frontend.traced.boundary import call, call_as_numpy
from loopax._src.frontend.traced.closures import Made
from loopax._src.frontend.traced.primitives import RULES
from loopax._src.frontend.traced.printing import Text, print_

__all__ = ["RULES", "Made", "Text", "call", "call_as_numpy", "print_"]
