"""Calls that a kernel can neither compile nor run at trace time."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import homes
from loopax._src.frontend.context import Context
from loopax._src.frontend.homes import Home
from loopax._src.frontend.library import twins
from loopax._src.frontend.values import KEEP_IN_NUMBA, describe

_OUTSIDE = ("os", "posix", "io", "sys", "logging", "warnings", "threading", "queue", "subprocess", "socket")
_NUMERIC = ("numpy", "scipy", "math", "cmath")
_COMPILED = (*_NUMERIC, *_OUTSIDE, "numba", "builtins", "collections", "dataclasses", "copy", "functools")


def is_worth_reading(callee: Any) -> bool:
    """Reading these would end in their insides, so the refusal is clearer at the call."""
    module = homes.maker(callee)
    is_known = homes.is_in(module, *_COMPILED) or homes.is_random(callee) or homes.is_clock(callee)
    return not (is_known and homes.of_module(module) == Home.PYTHON)


def error(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> KernelError:
    name, owner = getattr(callee, "__name__", type(callee).__name__), getattr(callee, "__self__", None)
    module = twins.home_of_ufunc(callee) if isinstance(callee, np.ufunc) else homes.maker(callee)
    if not callable(callee):
        return KernelError(f"{describe(callee).capitalize()} cannot be called.", "Mend this line.")
    if homes.is_random(callee):
        return KernelError(
            f"`{name}` draws from a hidden state, so it would give one number, at trace time.",
            "Pass a key to the kernel and use jax.random.",
        )
    if homes.is_in(module, *_OUTSIDE) or homes.is_clock(callee):
        return KernelError(
            f"`{name}` would run once, at trace time.", "Call it outside the kernel and pass the result in."
        )
    if type(callee).__name__ == "_Intrinsic":
        return KernelError(
            f"`{name}` cannot be compiled: kernels have no intrinsics.",
            f"Write it as a loop. {KEEP_IN_NUMBA}",
        )
    if isinstance(owner, list | dict | set | collections.deque):
        return KernelError(
            f"A kernel can change only the containers that it makes, and this {type(owner).__name__} comes "
            "from elsewhere.",
            "Make it in the kernel, and return what it holds.",
        )
    if module == "operator":
        return KernelError(
            f"Kernels cannot call `operator.{name}`.", "Write the operator itself, as in a += b."
        )
    if homes.is_in(module, *_NUMERIC):
        return KernelError(
            f"Kernels cannot call `{name}` from {module.partition('.')[0]} on these arguments.",
            twins.advice(cx, module, name, args, keywords),
        )
    return KernelError(
        f"Kernels cannot call `{name}`: it has no Python source, and running it once might not be enough.",
        "Call it outside the kernel and pass the result in, or write it as a loop.",
    )
