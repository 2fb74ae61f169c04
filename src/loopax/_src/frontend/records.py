"""Python objects that hold run-time numbers where paths meet: plain objects, members of enums, and ranges.

For the meeting, each is opened into a pytree of its parts. It is closed again afterwards.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, iteration, scalars
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Member, Num, describe, is_static


@functools.partial(jax.tree_util.register_dataclass, data_fields=["parts"], meta_fields=["cls"])
@dataclass
class _Open:
    cls: Any
    parts: tuple[Any, ...]


def _open(x: Any, around: tuple[int, ...] = ()) -> Any:
    if classes.is_member(x):
        return _Open(type(x), (classes.position_of(x),))
    if isinstance(x, Member):
        return _Open(x.cls, (x.position,))
    if isinstance(x, range):
        return _Open(range, (x.start, x.stop, x.step))
    if isinstance(x, iteration.Iteration | iteration.Range) and x.bounds:
        return _Open(range, x.bounds)
    if id(x) in around:
        raise KernelError(
            f"Paths meet here with {describe(x)} that refers to itself.", "Keep its fields in variables."
        )
    if found := classes.opaque_parts(x):
        return _Open(found[0], opened(tuple(found[1]), (*around, id(x))))
    return x


def opened(value: Any, around: tuple[int, ...] = ()) -> Any:
    leaves, tree = jax.tree.flatten(value)
    new = [_open(leaf, around) for leaf in leaves]
    return value if all(x is y for x, y in zip(leaves, new, strict=True)) else jax.tree.unflatten(tree, new)


def _close(x: Any) -> Any:
    if not isinstance(x, _Open):
        return x
    if x.cls is range:
        return range(*x.parts) if is_static(x.parts) else iteration.Range(x.parts)
    if isinstance(x.cls, classes.Form):
        return x.cls.build(closed(x.parts))
    return list(x.cls)[x.parts[0]] if is_static(x.parts) else Member(x.cls, *x.parts)


def closed(value: Any) -> Any:
    leaves, tree = jax.tree.flatten(value, is_leaf=lambda x: isinstance(x, _Open))
    return jax.tree.unflatten(tree, map(_close, leaves)) if _Open in map(type, leaves) else value


def same_member(cx: Context, x: Any, y: Any) -> ir.Value:
    """`x == y`, where at least one is a `Member`."""
    plain = all(z.cls.__eq__ is object.__eq__ for z in (x, y) if isinstance(z, Member))
    if not plain and not all(isinstance(z, Member) or classes.is_member(z) for z in (x, y)):
        raise KernelError("A run-time member of this enum compares only with members.", "Name the member.")
    x, y = _open(x), _open(y)
    if not (isinstance(x, _Open) and isinstance(y, _Open) and x.cls is y.cls):
        return ir.FALSE
    return scalars.truth(cx, scalars.binary(cx, "eq", *x.parts, *y.parts))


def equal(cx: Context, x: Any, y: Any, negated: bool) -> Num:
    same = same_member(cx, x, y)
    return Num(cx.b.op("not", same) if negated else same, weak=True)
