"""The user's own line behind an equation. Only a profile needs it: an error names the kernel's call."""

import linecache
from typing import Any

from loopax._src.base import tracebacks
from loopax._src.base.errors import Location


def location_of(equation: Any, call: Location | None) -> Location | None:
    """The innermost line of the traced function that is in no installed package, or else `call`."""
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        # What lies beyond began the trace, and JAX may reuse that for other callers.
        if tracebacks.is_private(frame.file_name) or frame.function_name.startswith("trace_to_jaxpr"):
            break
        if not tracebacks.is_installed(frame.file_name):
            text = linecache.getline(frame.file_name, frame.line_num)
            return Location(frame.file_name, frame.line_num, frame.function_name, text, caller=call)
    return call
