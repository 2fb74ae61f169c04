"""`prange`, and what a loop remembers of the statement that it comes from."""

import ast
from collections.abc import Callable
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import Location


def prange(*args: int) -> range:
    """`range`, for a `for` loop whose float sums and products may be taken in any order.

    Any loop whose iterations are proved independent may run on lanes and threads, with `range` too.
    Nothing is trusted: a `prange` loop that must stay serial does so, and warns with the reason.
    `numba.prange` means the same in a kernel. In plain Python it is `range`.

    Args:
        *args: Those of `range`.
    """
    return range(*args)


def is_prange(callee: Any) -> bool:
    is_named = getattr(callee, "__name__", None) == "prange"
    return callee is prange or (is_named and callee.__module__.startswith("numba."))


def of_for(
    node: ast.For, location: Location | None, variables: tuple[str, ...], evaluate: Callable[[ast.expr], Any]
) -> ir.Origin:
    callee = root = node.iter.func if isinstance(node.iter, ast.Call) else None
    while isinstance(root, ast.Attribute):
        root = root.value
    # Only a dotted name is safe to evaluate a second time.
    reorders = callee is not None and isinstance(root, ast.Name) and is_prange(evaluate(callee))
    return ir.Origin(location, reorders, variables)
