"""`jax.random`. JAX's own code derives keys and bits from Threefry-2x32, so the streams are JAX's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.random import threefry_prng_impl as threefry

from loopax._src import ir
from loopax._src.base import jaxprs
from loopax._src.base.dtypes import UINT32
from loopax._src.frontend import pairs
from loopax._src.frontend.arrays import indices, lazy, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, Rule, unsupported
from loopax._src.frontend.values import Array, Element, Expression, Index

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _threefry(b: ir.Builder, k0: ir.Value, k1: ir.Value, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ...]:
    """Twenty rounds, with a subkey added before the first and after every fourth."""
    subkeys = (k0, k1, b.op("xor", b.op("xor", k0, k1), _PARITY))
    x, y = b.op("add", x, k0), b.op("add", y, k1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = b.op("add", x, y)
            y = b.op("xor", x, b.op("or", b.op("shl", y, bits), b.op("shr", y, 32 - bits)))
        x = b.op("add", x, subkeys[group % 3])
        y = b.op("add", y, b.op("add", subkeys[(group + 1) % 3], group))
    return x, y


def _hash(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    words = maps.elementwise(
        cx, functools.partial(_threefry, cx.b), *xs
    )  # as one array, they share the rounds
    return [views.part(cx, words, k) for k in (0, 1)]


def _counters(cx: Context, e: Equation) -> list[Array]:
    def at(shift: int, index: Index) -> Element:
        flat = indices.value(cx, indices.ravel(cx, index, e.shape))
        return cx.b.convert(cx.b.op("shr", flat, shift), UINT32)

    return [lazy.define(cx, e.shape, UINT32, Expression(functools.partial(at, shift))) for shift in (32, 0)]


def _wrap(cx: Context, e: Equation, words: Array) -> Array:
    return maps.elementwise(
        cx, lambda *key: key, *(views.fixed(cx, words, {words.ndim - 1: k}) for k in (0, 1))
    )


def _unwrap(cx: Context, e: Equation, keys: Array) -> Array:
    def at(index: Index) -> Element:
        return cx.b.op("select", indices.test(cx, "eq", index[-1], 0), *lazy.read(cx, keys, index[:-1]))

    return lazy.define(cx, e.shape, UINT32, Expression(at, [keys]))


def _for_each(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return functools.reduce(lambda f, _: jax.vmap(f), range(rank), function)


def _as_keys(words: Any) -> Any:
    return pairs.join(words, pairs.key_dtype())


def _seed(seeds: Any) -> Any:
    return _as_keys(_for_each(threefry.seed, seeds.ndim)(seeds))


def _split(keys: Any, shape: tuple[int, ...]) -> Any:
    return _as_keys(_for_each(lambda key: threefry.split(key, shape), keys.ndim)(pairs.split(keys)))


def _fold_in(keys: Any, data: Any) -> Any:
    keys, data = jax.numpy.broadcast_arrays(keys, data)
    return _as_keys(_for_each(threefry.fold_in, keys.ndim)(pairs.split(keys), data))


def _bits(keys: Any, bit_width: int, shape: tuple[int, ...]) -> Any:
    return _for_each(lambda key: threefry.random_bits(key, bit_width, shape), keys.ndim)(pairs.split(keys))


def _composed(function: Callable[..., Any] | None, *parameters: str) -> Rule:
    """A rule from a JAX function, by default the one that JAX lowers the primitive to."""

    def rule(cx: Context, e: Equation, *xs: Array) -> list[Array]:
        if e.eqn.params.get("num_streams", 1) != 1:
            raise unsupported(cx, "several streams of random bits at once")
        statics = {name: e[name] for name in parameters}
        return interpreter.inline(cx, function or jaxprs.expansion(e.name), *xs, **statics)

    return rule


RULES: dict[str, Rule] = {
    "threefry2x32": _hash,
    "iota_2x32_shape": _counters,
    "random_wrap": _wrap,
    "random_unwrap": _unwrap,
    "random_seed": _composed(_seed),
    "random_split": _composed(_split, "shape"),
    "random_fold_in": _composed(_fold_in),
    "random_bits": _composed(_bits, "bit_width", "shape"),
    "random_gamma": _composed(None, "log_space"),
    "random_poisson": _composed(None, "dtype"),
}
