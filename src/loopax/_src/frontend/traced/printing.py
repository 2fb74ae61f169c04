"""`print` and `jax.debug.print`: the kernel sends its values as bytes, and Python rebuilds and formats them.

See Note [Printing] in primitive/printing.py.
"""

import io
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import (
    classes,
    containers,
    heap,
    iteration,
    lists,
    ndarrays,
    pairs,
    records,
    snapshots,
)
from loopax._src.frontend.arrays import elements, indices, lazy, loops
from loopax._src.frontend.context import Context
from loopax._src.frontend.items import ITEM
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import (
    Array,
    Complex,
    Dynamic,
    Length,
    Maybe,
    Member,
    Message,
    Num,
    Pair,
    Pointer,
    Stack,
    Word,
    describe,
    is_static,
)

_Reader = Callable[[io.BytesIO], Any]
"""Rebuilds a value from the bytes that were sent for it."""


@dataclass(frozen=True)
class Text:
    """The string `function(*args)`, which Python makes when it is printed."""

    function: Callable[..., str]
    args: Sequence[Any]


def print_(
    cx: Context, *args: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = 0
) -> None:
    def write(args: Sequence[Any], sep: Any, end: Any) -> None:
        print(*args, sep=sep, end=end, file=(line := io.StringIO()))
        # One write keeps a line whole. It is flushed, since the kernel may never end.
        print(line.getvalue(), end="", file=sys.stdout if file is None else file, flush=True)

    _emit(cx, write, (args, sep, end))


def _debug(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    run, params = e.eqn.primitive.impl, e.eqn.params
    is_wide = any(pairs.part_dtype(x.dtype).itemsize == 8 for x in xs)

    def write(*arrays: Any) -> None:
        with jax.enable_x64(is_wide):
            run(*arrays, **params)

    _emit(cx, write, xs)
    return []


def _emit(cx: Context, write: Callable[..., None], args: Sequence[Any]) -> None:
    read, where = _send(cx, args), cx.b.location

    def show(data: bytes) -> None:
        try:
            write(*read(io.BytesIO(data)))
        except Exception as error:
            raise RuntimeError(f"A print in a kernel ({where}) raised {error!r}") from error

    cx.b.emit(ir.Print((), show, location=where))


def _send_values(cx: Context, *values: ir.Value) -> None:
    cx.b.emit(ir.Print(values, location=cx.b.location))


def _take(stream: io.BytesIO, dtype: Any, shape: Sequence[int] = ()) -> Any:
    if pairs.is_key(dtype):
        dtype, shape = dtypes.UINT32, (*shape, 2)
    return np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)[()]


def _send(cx: Context, x: Any) -> _Reader:
    x = (
        cx.lift(x)
        if isinstance(x, jax.Array)
        else containers.plain(cx, x)
        if containers.is_container(x)
        else x
    )
    match x:
        case Num() | Pair():
            return _send_scalar(cx, x)
        case Array():
            return _send_array(cx, x)
        case Stack():
            return _send_list(cx, x)
        case Text():
            function, args = x.function, _send(cx, x.args)
            return lambda stream: function(*args(stream))
        case Member() | iteration.Iteration() | iteration.Range() if records.opened(x) is not x:
            parts = _send(cx, records.opened(x))
            return lambda stream: records.closed(parts(stream))
        case Message():
            raise x.refusal()
        case Word():
            position, words = _send(cx, x.position), cx.words
            return lambda stream: words[position(stream)]
        case Maybe():
            _send_values(cx, x.flag.value)
            readers = []
            cx.b.if_(x.flag.value, lambda: readers.append(_send(cx, x.value)), list)
            return lambda stream: readers[0](stream) if _take(stream, dtypes.BOOL) else None
        case heap.Instance() | Pointer():
            return _send(cx, snapshots.present(cx, x, for_printing=True))
        case Dynamic():
            return _send(cx, f"<{describe(x)}>")
    found = classes.parts_of(x)
    if not found or (classes.opaque_parts(x) and is_static(x)):
        return lambda stream: x
    readers = [_send(cx, part) for part in found[1]]
    return lambda stream: found[0].build([read(stream) for read in readers])


def _send_scalar(cx: Context, x: Num | Pair) -> _Reader:
    dtype = ndarrays.dtype_of(cx, x)
    _send_values(cx, *elements.parts(ndarrays.element_of(cx, x)))
    if not all(not isinstance(z, Num) or z.weak or z.python for z in jax.tree.leaves(x)):
        return lambda stream: _take(stream, dtype)
    # Through its text, so that the float32 that stands for 0.1 shows as 0.1.
    kind = complex if isinstance(x, Complex) else float if dtypes.KINDS.get(dtype) == "f" else None
    return lambda stream: kind(str(_take(stream, dtype))) if kind else _take(stream, dtype).tolist()


def _send_array(cx: Context, a: Array) -> _Reader:
    dtype, index = a.dtype, cx.index
    _send_values(cx, *(indices.value(cx, n) for n in a.shape if isinstance(n, Length)))
    loops.in_order(cx, a.shape, lambda at: _send_values(cx, *elements.parts(lazy.read(cx, a, at))))
    known = [None if isinstance(n, Length) else n for n in a.shape]
    return lambda stream: _take(stream, dtype, [int(_take(stream, index)) if n is None else n for n in known])


def _send_list(cx: Context, stack: Stack) -> _Reader:
    if stack.family.root.fields[ITEM].type is None:
        return lambda stream: []
    length, index, items = lists.extent(cx, stack), cx.index, []
    _send_values(cx, indices.value(cx, length))
    loops.serial(cx, length, lambda k: items.append(_send(cx, lists.read(cx, stack, k))))
    return lambda stream: [items[0](stream) for _ in range(_take(stream, index))]


RULES: dict[str, Rule] = {"debug_print": _debug, "debug_callback": _debug}
