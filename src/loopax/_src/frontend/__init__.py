"""Python functions to IR, by walking their syntax with abstract values."""

from loopax._src.frontend.calls import numba_declarations, python_function
from loopax._src.frontend.open_results import RunTimeLength, is_open
from loopax._src.frontend.refs import View, Writable, Write
from loopax._src.frontend.source import Inlined, source_of
from loopax._src.frontend.trace import Traced, trace

__all__ = [
    "Inlined",
    "RunTimeLength",
    "Traced",
    "View",
    "Writable",
    "Write",
    "is_open",
    "numba_declarations",
    "python_function",
    "source_of",
    "trace",
]
