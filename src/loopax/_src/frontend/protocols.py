"""The special methods of objects: their operators, and what the built-in functions ask of them."""

import dataclasses
import enum
import operator
from collections.abc import Sequence
from typing import Any

from loopax._src.base import limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, containers, heap, homes, lookups, pools
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Generator
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.iteration import Iteration
from loopax._src.frontend.stdlib import sequences
from loopax._src.frontend.values import Array, Dynamic, Num, Pointer, Stack, Walk, describe, is_static

_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_MOST_UNROLLED = 4 * limits.SMALL  # items of a table
_SIMPLE = (int, float, str, tuple, list, dict, type(None), Num, Array)


def method(x: Any, name: str) -> Any:
    """The code that the class of `x` has for the special method `__name__`, if any."""
    if type(x) in _SIMPLE:
        return None
    cls = getattr(x, "cls", None) if isinstance(x, Dynamic) else type(x)
    return cls and classes.own_method(cls, f"__{name.rstrip('_')}__")


def invoke(cx: Context, x: Any, name: str, *args: Any) -> Any:
    """NotImplemented, if there is no such method."""
    found = method(x, name)
    return cx.frames[-1].call(cx, found, [x, *args], {}) if found else NotImplemented


def binary(cx: Context, name: str, x: Any, y: Any) -> Any:
    """NotImplemented, unless the code of `x` or `y` takes the operator."""
    reflected = _REFLECTED.get(name, f"r{name}")
    tries = [(x, name, y), (y, reflected, x)]
    if not (method(x, name) or method(y, reflected)):
        return NotImplemented
    first, second = heap.class_of(x), heap.class_of(y)
    if first is second and name not in _REFLECTED:
        del tries[1]
    elif issubclass(second, first) and first is not second:
        is_overridden = name in _REFLECTED or method(y, reflected) is not method(x, reflected)
        tries = tries[::-1] if is_overridden else tries
    elif _numpy_goes_first(x, y):
        raise KernelError(
            f"NumPy would take {describe(y)} for an array here, and pass over its own operator.",
            f"Put the object on the left, or set `__array_ufunc__ = None` in `{second.__name__}`.",
        )
    results = (invoke(cx, *attempt) for attempt in tries)
    return next((result for result in results if result is not NotImplemented), NotImplemented)


def _numpy_goes_first(x: Any, y: Any) -> bool:
    cls = heap.class_of(y)
    if classes.lookup(cls, "__array_ufunc__") is None or homes.derives_from_jax(cls):
        return False
    is_sequence = hasattr(cls, "__array__") or (hasattr(cls, "__len__") and hasattr(cls, "__getitem__"))
    return isinstance(x, Array) or (isinstance(x, Num) and not (x.weak or x.python) and is_sequence)


def compared_fields(cx: Context, name: str, x: Any, y: Any) -> Sequence[tuple[Any, ...]] | None:
    """The tuples that stand for two dataclasses, if `dataclasses` wrote this comparison of theirs."""
    cls = heap.class_of(x)
    written = classes.lookup(cls, "__eq__" if name == "ne" else f"__{name}__")
    if cls is not heap.class_of(y) or not (dataclasses.is_dataclass(cls) and classes.is_generated(written)):
        return None
    names = [field.name for field in dataclasses.fields(cls) if field.compare]
    return [tuple(containers.call(cx, getattr, z, name) for name in names) for z in (x, y)]


def is_object(x: Any) -> bool:
    return classes.is_plain(heap.class_of(x))


def is_same(cx: Context, x: Any, y: Any) -> Any:
    """`x is y`. An object that never changes is copied where paths meet, so it may have lost its identity."""
    if x is y or heap.python_class(x) is not heap.python_class(y):
        return x is y
    if all(isinstance(z, Stack | Pointer) for z in (x, y)):
        return pools.are_same(cx, x, y)
    if isinstance(x, heap.Instance) and isinstance(y, heap.Instance):
        is_unknown = y in x.others or (x.is_foreign and y.is_foreign)
    elif isinstance(x, enum.Enum) or not (classes.parts_of(x) or isinstance(x, Dynamic)):
        is_unknown = False
    elif any(isinstance(z, Stack | Pointer | heap.Instance) for z in (x, y)):
        is_unknown = any(
            getattr(z, "is_foreign", False) or (containers.is_container(z) and not isinstance(z, Dynamic))
            for z in (x, y)
        )
    else:
        is_unknown = not is_static((x, y)) or _are_alike(x, y)
    if is_unknown:
        heap.give_identity(cx, heap.class_of(x))
        cx.hints.require(Holding.STORED, heap.sites_of(cx, x) | heap.sites_of(cx, y))
        raise KernelError(
            f"A kernel cannot tell whether {describe(x)} is the same one as the other.",
            "Compare their values, or give each a number to know it by.",
        )
    return False


def _are_alike(x: Any, y: Any) -> bool:
    one, two = classes.parts_of(x), classes.parts_of(y)
    if not (one and two):
        return x is y or (isinstance(x, int | float | str) and repr(x) == repr(y))
    return one[0] == two[0] and all(map(_are_alike, one[1], two[1]))


def iterable(cx: Context, x: Any) -> Any:
    """What a `for` over `x` runs over. That may be a generator."""
    x = containers.given(cx, x)
    if (found := invoke(cx, x, "iter")) is x:
        raise KernelError(
            f"A kernel cannot call the `__next__` of {describe(x)}.", "Write `__iter__` with `yield`."
        )
    if found is not NotImplemented:
        return iterable(cx, found)
    if isinstance(x, Generator) and x.frame is None:
        return x.use(cx)
    found = containers.plain(cx, x)
    if type(found) in (tuple, list) and _is_rolled(cx, found):
        cx.hints.has_static_loops = True
        cx.pending.append(Walk(x, ("walk", cx.b.location)))
        if ("walk", cx.b.location) not in cx.hints.loops:
            return Iteration(
                len(found),
                lambda k: cx.lift(
                    containers.call(cx, operator.getitem, x, k if isinstance(k, int) else Num(k, weak=True))
                ),
            )
    if not (isinstance(found, Stack) or containers.is_fixed(x)):
        return containers.in_order(cx, x)
    if (site := ("walk", cx.b.location)) in cx.hints.loops and containers.is_list(x):
        return containers.call(cx, sequences.forwards, x)
    cx.pending.append(Walk(found if isinstance(found, Stack) else x, site))
    if isinstance(found, list):  # an item may change before its turn
        return Iteration(
            len(found), lambda k: cx.lift(containers.call(cx, operator.getitem, x, k)), unrolled=True
        )
    return found


def _is_rolled(cx: Context, given: Sequence[Any]) -> bool:
    """Whether a loop had better take these items, as they are many or each takes much code."""
    is_costly = ("rolled", cx.b.location) in cx.hints.loops and lookups.are_alike(cx, given)
    return (
        not cx.hints.unrolls_them
        and bool(given)
        and (is_costly or (len(given) > _MOST_UNROLLED and lookups.is_table(cx, given)))
    )


def items(cx: Context, x: Any) -> Any:
    """`iterable`, with a generator run to its end."""
    found = x if containers.is_container(x) else iterable(cx, x)
    found = containers.call(cx, list, found) if isinstance(found, Generator) else found
    return containers.in_order(cx, containers.plain(cx, found))
