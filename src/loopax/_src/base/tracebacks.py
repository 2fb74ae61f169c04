"""Tracebacks that end at the user's line. Importing this has JAX hide loopax's frames as it hides its own."""

import ast
import contextlib
import os
import sysconfig
from typing import NoReturn

from jax.extend import source_info_util

from loopax._src.base import compat, private
from loopax._src.base.errors import KernelError, Location

_PRIVATE_CODE = os.path.dirname(os.path.dirname(__file__))
with contextlib.suppress(private.MissingName):  # Tracebacks are then only longer.
    private.load("Hiding frames", "traceback_util:register_exclusion")(_PRIVATE_CODE)
source_info_util.register_exclusion(_PRIVATE_CODE)


def is_private(file: str) -> bool:
    return file.startswith(_PRIVATE_CODE)


def is_installed(file: str) -> bool:
    """Whether it belongs to Python or to a package."""
    return "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def users_part(location: Location | None) -> Location | None:
    """The innermost call on the way to `location` that is not in loopax's own library."""
    while location and is_private(location.file):
        location = location.caller
    return location


def hide_outer_frames(error: Exception) -> None:
    """JAX hides only the frames within its own call. This hides those between it and the one that catches."""
    if (head := error.__traceback__) and compat.option("jax_traceback_filtering") != "off":
        while head.tb_next and is_private(head.tb_next.tb_frame.f_code.co_filename):
            head.tb_next = head.tb_next.tb_next


def raise_in_source(error: KernelError) -> NoReturn:
    """A kernel's code never runs, so it has no frame. This raises `error` from one that stands for it."""
    where = error._location
    if where is not None:
        if compat.option("jax_traceback_filtering") != "off":
            error.__traceback__ = None  # IPython shows the last frame even if it is hidden
        end = max(len(where.text.rstrip().encode()), where.start) if where.end is None else where.end
        span = {
            "lineno": where.line,
            "end_lineno": where.line,
            "col_offset": where.start,
            "end_col_offset": end,
        }
        tree = ast.parse("raise error")
        for node in ast.walk(tree.body[0]):
            if not isinstance(node, ast.Load):
                vars(node).update(span)
        exec(compile(tree, where.file, "exec").replace(co_name=where.function), {"error": error})
    raise error
