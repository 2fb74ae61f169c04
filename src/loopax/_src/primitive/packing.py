"""Python's numbers travel to a direct call in one array. JAX spends microseconds on each operand."""

import itertools
import struct
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from loopax._src.primitive.direct import is_direct

_FEWEST = 3  # numbers that repay the packing
_CODES = {False: {float: "f", int: "i"}, True: {float: "d", int: "q"}}  # by whether x64 is on


class Packing:
    """Calls a jitted function, of which so many leading arguments are static."""

    def __init__(self, jitted: Callable[..., Any], statics: int = 0) -> None:
        self._jitted, self._statics = jitted, statics
        self._ways: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        types = tuple(map(type, args))
        if types.count(float) + types.count(int) < _FEWEST or not is_direct():
            return self._jitted(*args)
        if (way := self._ways.get(key := (types, jax.enable_x64.value))) is None:
            way = self._ways[key] = self._way(*key)
        return way(args)

    def _way(self, types: tuple[type, ...], x64: bool) -> Callable[..., Any]:
        jitted, codes = self._jitted, _CODES[x64]
        is_number = [kind in codes for kind in types]
        is_other, word = [not flag for flag in is_number], np.uint64 if x64 else np.uint32
        pack = struct.Struct("=" + "".join(codes[kind] for kind in types if kind in codes)).pack

        def unpack(*given: Any) -> Any:
            __tracebackhide__ = True
            others, words = iter(given), iter(given[-1])

            def number(kind: type) -> Any:  # it is weakly typed, as the Python number would be
                return lax.full_like(kind(), lax.bitcast_convert_type(next(words), np.dtype(codes[kind])))

            return jitted(*(number(kind) if kind in codes else next(others) for kind in types))

        unpack.__name__ = unpack.__qualname__ = jitted.__name__
        packed = jax.jit(unpack, static_argnums=range(self._statics))

        def call(args: tuple[Any, ...]) -> Any:
            __tracebackhide__ = True
            try:
                words = np.frombuffer(pack(*itertools.compress(args, is_number)), word)
            except (struct.error, OverflowError):  # JAX has its own answer to a number that does not fit
                words = None
            return jitted(*args) if words is None else packed(*itertools.compress(args, is_other), words)

        return call
