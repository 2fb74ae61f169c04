"""Calls that tracing would quietly give another meaning."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend.context import Context
from loopax._src.frontend.library import twins
from loopax._src.frontend.values import KEEP_IN_NUMBA, is_static

_RANDOM = ("random", "secrets", "uuid", "numpy.random")
_OUTSIDE = ("time", "datetime", "os", "posix", "io", "sys", "logging", "warnings")


def check(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Raises if `callee`, which the library does not know, must not be traced either."""
    name, owner = getattr(callee, "__name__", type(callee).__name__), getattr(callee, "__self__", None)
    home = getattr(callee, "__module__", None) or getattr(owner, "__module__", type(owner).__module__)
    module = twins.home_of_ufunc(callee) if isinstance(callee, np.ufunc) else home.lstrip("_")

    def is_in(*packages: str) -> bool:
        return any(module == package or module.startswith(f"{package}.") for package in packages)

    if is_in(*_RANDOM):
        raise KernelError(
            f"`{name}` draws from a hidden state, so it would give one number, at trace time.",
            "Pass a key to the kernel and use jax.random.",
        )
    if is_in(*_OUTSIDE):
        raise KernelError(
            f"`{name}` would run once, at trace time.", "Call it outside the kernel and pass the result in."
        )
    is_intrinsic = type(callee).__name__ == "_Intrinsic"
    if callee is set or is_intrinsic or is_in("numba.typed.typeddict"):
        what = "intrinsics" if is_intrinsic else "sets or dicts that change"
        raise KernelError(
            f"`{name}` cannot be compiled: kernels have no {what}.", f"Use arrays and loops. {KEEP_IN_NUMBA}"
        )
    if isinstance(owner, list | dict | set):
        raise KernelError(
            "In a kernel, dicts and sets cannot change, and a list only if it holds numbers or tuples.",
            "Make the list in the function that changes it, as in `found = []`, or fill a local array. "
            + KEEP_IN_NUMBA,
        )
    if getattr(callee, "__module__", None) == "builtins":
        raise KernelError(f"Kernels cannot call `{name}`.", "Write it as a loop.")
    if is_in("numpy", "scipy", "math", "cmath") and not is_static((args, keywords)):
        raise KernelError(
            f"Kernels cannot call `{name}` from {module.partition('.')[0]} on run-time values.",
            twins.advice(cx, module, name, args, keywords),
        )
