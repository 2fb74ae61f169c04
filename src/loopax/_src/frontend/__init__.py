"""Python functions to IR, by walking their syntax with abstract values."""

from loopax._src.frontend.calls import numba_declarations, python_function
from loopax._src.frontend.source import Inlined, source_of
from loopax._src.frontend.trace import Traced, trace

__all__ = ["Inlined", "Traced", "numba_declarations", "python_function", "source_of", "trace"]
