"""Calls that run at trace time, because they are known to be pure and their arguments are constants."""

import enum
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.frontend import classes, homes, layouts
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.homes import Home
from loopax._src.frontend.values import Access, Array, Complex, Num, has_pairs, is_ragged, is_static

_SCIPY = ("constants", "fft", "interpolate", "linalg", "ndimage", "signal", "spatial", "special")
_MODULES = ("math", "cmath", "fractions", "numpy", *(f"scipy.{name}" for name in _SCIPY))
_NUMPY_WITH_EFFECTS = ("load", "save", "set", "from", "genfromtxt", "memmap", "errstate", "printoptions")
_OF_DISTRIBUTIONS = "pdf logpdf cdf logcdf ppf sf logsf isf pmf logpmf mean median std var interval"
_BUILT_IN = (bin, bytes, format, frozenset, hex, oct, str)


def is_pure(callee: Any) -> bool:
    module, name = homes.maker(callee), str(getattr(callee, "__name__", ""))
    if any(callee is function for function in _BUILT_IN) or isinstance(callee, enum.EnumType):
        return True
    if homes.of_module(module) != Home.PYTHON or homes.is_random(callee):
        return False
    if homes.is_in(module, "scipy.stats"):
        return name in _OF_DISTRIBUTIONS.split()
    if homes.is_in(module, "scipy") and inspect.ismethod(callee):  # it may change its object
        return False
    has_effect = homes.is_in(module, "numpy") and name.startswith(_NUMPY_WITH_EFFECTS) and "1d" not in name
    return homes.is_in(module, *_MODULES) and not has_effect


def constants(cx: Context, value: Any) -> Any:
    """`value` as Python would have it, if all of it is known and none of it is the user's code. Or ABSENT."""
    known = jax.tree.map(lambda x: _constant(cx, x), value, is_leaf=lambda x: isinstance(x, Complex))
    is_code = (
        homes.of(x) == Home.USER and not isinstance(x, tuple | enum.Enum) for x in classes.within(known)
    )
    return known if is_static(known) and not any(is_code) else classes.ABSENT


def _constant(cx: Context, x: Any) -> Any:
    if isinstance(x, Num) and isinstance(x.value, ir.Const):
        return x.value.value if x.weak else x.dtype.type(x.value.value)
    if isinstance(x, Complex) and is_static(x):
        return complex(x.first, x.second)
    found = _contents(cx, x) if isinstance(x, Array) and not (is_ragged(x) or has_pairs(x)) else x
    if isinstance(found, np.ndarray):
        found = found.view()
        found.flags.writeable = False  # so a function that works in place raises
    return found


def _contents(cx: Context, a: Array) -> Any:
    """A NumPy array, if `a` is a closed-over one or a table of constants. Otherwise `a`."""
    if a.access == Access.INPUT and a.storage.buffer in cx.inputs and layouts.is_whole(a):
        operand = cx.operands[cx.inputs.index(a.storage.buffer)]
        return operand.reshape(a.shape) if isinstance(operand, np.ndarray) else a
    e = a.storage.expression
    if e and e.is_copy and a.at is None and e.place.trips == cx.trips:
        found = _contents(cx, e.operands[0]) if e.operands[0].access == Access.INPUT else a
        return found.astype(a.dtype) if isinstance(found, np.ndarray) else a
    items: list[Any] = lazy.read_all(cx, a) if lazy.is_small(a.shape) else [None]
    are_known = all(isinstance(x, ir.Const) for x in items)
    return np.array([x.value for x in items], a.dtype).reshape(a.shape) if are_known else a


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Its arrays are new, so the kernel may write to them."""

    def own(x: Any) -> Any:
        is_array = isinstance(x, np.ndarray) and x.ndim and x.flags.writeable
        return lazy.copy(cx, a := cx.lift(x), order=layouts.order_of(a)) if is_array else x

    result = run_static(callee, *args, **keywords)
    return jax.tree.map(own, result) if isinstance(result, np.ndarray | tuple | list) else result
