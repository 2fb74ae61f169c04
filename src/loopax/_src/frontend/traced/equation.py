"""What the rule of a primitive is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import pairs
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Shape, Storage

Rule = Callable[..., Any]
"""Takes the context, the `Equation` and its arrays. It returns an array, or a list of them."""


def unsupported(cx: Context, what: str) -> KernelError:
    return KernelError(
        f"`{cx.callee.name}` uses {what}, which kernels do not support.",
        "Call it outside the kernel and pass the result in, or write that step as a loop.",
    )


def dtype_of(aval: Any) -> Any:
    """The dtype of a jaxpr's variable. The tangent of an integer has no bits, and counts as a bool."""
    dtype = dtypes.BOOL if aval.dtype == jax.dtypes.float0 else aval.dtype
    pairs.part_dtype(dtype)
    return dtype


@dataclass(frozen=True)
class Equation:
    eqn: Any
    spare: frozenset[Storage] = frozenset()  # of its arguments, those that nothing else will ask for
    is_term: bool = False  # only a sum reads its result: see Note [One rounding] in fusing.py

    def __getitem__(self, parameter: str) -> Any:
        return self.eqn.params[parameter]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def avals(self) -> list[Any]:
        return [var.aval for var in self.eqn.outvars]

    @property
    def shape(self) -> Shape:
        return self.avals[0].shape

    @property
    def dtype(self) -> Any:
        return dtype_of(self.avals[0])
