"""Plain Python loops as native JAX operations."""

from loopax._src.base.errors import KernelError
from loopax._src.foreign.kernel_call import kernel_call
from loopax._src.foreign.numba.api import numba_call
from loopax._src.frontend.origins import prange
from loopax._src.primitive.api import grid, kernel
from loopax._src.primitive.export import export_checks
from loopax._src.primitive.inspect import inspect
from loopax._src.primitive.profile import profile
from loopax._src.runtime.host import on_cpu

__all__ = [
    "KernelError",
    "export_checks",
    "grid",
    "inspect",
    "kernel",
    "kernel_call",
    "numba_call",
    "on_cpu",
    "prange",
    "profile",
]
__version__ = "0.1.0"
