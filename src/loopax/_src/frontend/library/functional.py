"""`operator`, and `functools.partial`."""

import functools
import operator
import typing
from collections.abc import Hashable
from typing import Any

from loopax._src.frontend import indexing, operators
from loopax._src.frontend.context import Context
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import Num

_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor matmul eq ne lt le gt ge"


def _partial(cx: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Python itself cannot call a function that the kernel defines."""
    return functools.partial(*(() if callable(function) else (operator.call,)), function, *args, **keywords)


def _binary(name: str) -> Rule:
    return lambda cx, x, y, /: operators.binary(cx, name, x, y)


def _unary(name: str) -> Rule:
    return lambda cx, x, /: operators.unary(cx, name, x)


FUNCTIONS: dict[Hashable, Rule] = {
    functools.partial: _partial,
    operator.call: lambda cx, function, /, *args, **keywords: cx.frames[-1].call(
        cx, function, args, keywords
    ),
    operator.getitem: indexing.read,
    operator.not_: lambda cx, x, /: Num(cx.b.op("not", operators.truth(cx, x)), weak=True),
    typing.cast: lambda cx, _, x, /: x,
    **{getattr(operator, name): _binary(name) for name in _BINARY.split()},
    **{getattr(operator, name): _unary(name) for name in ("neg", "pos", "abs", "invert")},
}
