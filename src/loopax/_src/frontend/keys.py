"""The keys of dicts and sets."""

import dataclasses
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import FLOAT64, INT64, UINT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, heap
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.promotion import cast, kind_of
from loopax._src.frontend.values import Member, Num, Pointer, describe, is_number

_SPREAD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


def known(key: Any) -> Any:
    """`key`, with constants as Python's numbers."""
    if type(key) is tuple:
        return tuple(map(known, key))
    return key.value.value if isinstance(key, Num) and key.weak and isinstance(key.value, ir.Const) else key


def hash_of(cx: Context, key: Any) -> tuple[Num, Num]:
    """Where a search starts, and its odd step. Equal numbers have the same, whatever their types.

    A number starts at its own low bits, so that neighbouring integers are neighbours in memory too.
    """
    b, key = cx.b, cx.lift(key)
    mixed = _mixed(cx, key, ir.Const(UINT64, 0))
    start = _bits(cx, key) if is_number(key) else b.op("shr", mixed, 20)
    both = b.op("and", start, 2**30 - 1), b.op("or", b.op("shr", mixed, 34), 1)
    return Num(b.convert(both[0], cx.int), weak=True), Num(b.convert(both[1], cx.int), weak=True)


def _mixed(cx: Context, key: Any, total: ir.Value) -> ir.Value:
    b, key, cls = cx.b, cx.lift(key), heap.class_of(key)
    has_code = any(classes.own_method(cls, name) for name in ("__eq__", "__hash__"))
    is_frozen = dataclasses.is_dataclass(cls) and classes.is_generated(classes.lookup(cls, "__hash__"))
    if not has_code and (
        isinstance(key, tuple) or (is_frozen and not isinstance(key, heap.Instance | Pointer))
    ):
        for part in (
            key
            if isinstance(key, tuple)
            else (getattr(key, x.name) for x in dataclasses.fields(cls) if x.compare)
        ):
            total = _mixed(cx, part, total)
        return total
    if classes.is_plain(cls) and cls.__hash__ is object.__hash__ and not has_code:
        heap.give_identity(cx, cls)
        cx.hints.require(Holding.STORED, heap.sites_of(cx, key))
        key = key.index if isinstance(key, Pointer) else key
    key = (
        key.position
        if isinstance(key, Member)
        else classes.position_of(key)
        if classes.is_member(key)
        else key
    )
    if not is_number(key):
        raise KernelError(
            f"The keys here depend on the path taken, so {describe(key)} cannot be one of them.",
            "Use numbers, or tuples of them.",
        )
    return b.op("mul", b.op("xor", b.op("xor", total, b.op("shr", total, 32)), _bits(cx, key)), _SPREAD)


def _bits(cx: Context, x: Any) -> ir.Value:
    """Those of the integer that it equals, if there is one."""
    b = cx.b
    if not dtypes.is_float(kind_of(cx, x).dtype):
        return cast(cx, x, UINT64, wrap=True)
    wide = cast(cx, x, FLOAT64)
    whole = b.convert(wide, INT64)
    bits = b.bitcast(wide, UINT64)
    spread = b.op("xor", bits, b.op("shr", bits, 32))
    return b.op("select", b.op("eq", b.convert(whole, FLOAT64), wide), b.convert(whole, UINT64), spread)
