"""NumPy functions that are written in the kernel language, and inlined as any kernel is.

Each has NumPy's name, and takes fixed and run-time lengths alike. They build on the few functions that have
rules, such as views, reductions and `sort`. Their errors are reported at the line that calls them.
"""

import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from loopax._src.frontend import homes
from loopax._src.frontend.library.prelude import (
    distributions,
    ordering,
    padding,
    products,
    shapes,
    solving,
    statistics,
    ufuncs,
)

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(np.linalg if name == "norm" else np, name): function
    for module in (shapes, padding, products, ordering, statistics, distributions)
    for name, function in vars(module).items()
    if isinstance(function, types.FunctionType) and (hasattr(np, name) or name == "norm")
}

OF_RUN_TIME_SIZES: dict[Any, Callable[..., Any]] = {
    getattr(np.linalg, name): getattr(solving, name)
    for name in ("solve", "inv", "det", "slogdet", "cholesky")
}

_METHODS = "argpartition repeat std swapaxes take trace var"

METHODS: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[getattr(np, name)] for name in _METHODS.split()},
    "sort": ordering.sort_in_place,
    "tolist": shapes.as_lists,
}


def owns(callee: Any) -> bool:
    return isinstance(callee, types.FunctionType) and homes.is_in(
        callee.__module__ or "", __name__, homes.STDLIB
    )


def has_options(callee: Any, keywords: Collection[str]) -> bool:
    return isinstance(callee, np.ufunc) and callee.nout == 1 and ("where" in keywords or "dtype" in keywords)


def of_ufunc(callee: Any, args: Sequence[Any], keywords: Collection[str]) -> tuple[Any, Sequence[Any]]:
    """The function, if there is one, and the arguments for a call such as `np.add.outer(a, b)`."""
    if has_options(callee, keywords):
        return ufuncs.with_options, [callee, *args]
    owner = getattr(callee, "__self__", None)
    return getattr(ufuncs, callee.__name__, None) if isinstance(owner, np.ufunc) else None, [owner, *args]
