"""What to advise for a function of NumPy or SciPy that kernels do not know."""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import traced
from loopax._src.frontend.context import Context


def home_of_ufunc(ufunc: np.ufunc) -> str:
    """A ufunc need not say which module made it."""
    homes = (home for home in ("numpy", "scipy.special") if ufunc in _exported(home))
    return next(homes, "numpy")


def _exported(module: str) -> list[np.ufunc]:
    return [x for x in getattr(sys.modules.get(module), "__dict__", {}).values() if isinstance(x, np.ufunc)]


def advice(cx: Context, module: str, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> str:
    """Names JAX's function of that name, but only if it compiles with these arguments."""
    package, *inner = module.replace("cmath", "numpy").replace("math", "numpy").split(".")
    for path in (".".join(["jax", package, *inner[:depth], name]) for depth in (1, 0)):
        try:
            with cx.b.inside():  # thrown away
                traced.call(cx, pkgutil.resolve_name(path), args, keywords)
        except (ImportError, AttributeError, ValueError, KernelError):
            continue
        return f"Use {path}, or write it as a loop."
    return "Call it outside the kernel and pass the result in, or write it as a loop."
