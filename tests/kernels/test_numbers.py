"""Operators, functions and dtypes, at edge values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import agrees, same

import loopax

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float32, np.float64]
SPECIAL = [0.0, -0.0, 0.1, 0.5, -0.5, 1, -1, 1.5, -2.5, 3, 7.25, 1e10, -1e20, np.inf, -np.inf, np.nan]


def edges(dtype):
    if dtype in FLOATS:
        return np.array(SPECIAL, dtype)
    if dtype is np.bool_:
        return np.array([False, True])
    info = np.iinfo(dtype)
    values = (info.min, info.min + 1, -7, -1, 0, 1, 2, 7, info.bits - 1, info.bits, info.max - 1, info.max)
    return np.array([value for value in values if value >= info.min], dtype)


def pairs(first, second):
    return tuple(grid.ravel() for grid in np.meshgrid(edges(first), edges(second)))


def dtypes_of(tree):
    return jax.tree.map(lambda x: x.dtype, tree)


@loopax.kernel
def integer_operators(a, b):
    nonzero = b if b else b + 1
    return {
        "ring": (a + b, a - b, a * b, -a, +a, abs(a), a**3),
        "division": (a // nonzero, a % nonzero, a // 4, a % 4, a // 7, a % 7),
        "bits": (a & b, a | b, a ^ b, ~a, a << b, a >> b, a << 3, a >> 3),
        "order": (a < b, a <= b, a == b, a != b, a > b, a >= b, min(a, b), max(a, b)),
    }


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(backend, x64, dtype):
    got = agrees(integer_operators, *pairs(dtype, dtype))
    assert {x.dtype for x in got["ring"] + got["division"] + got["bits"]} == {np.dtype(dtype)}


@loopax.kernel
def float_operators(a, b):
    return {
        "arithmetic": (a + b, a - b, a * b, a / b, -a, abs(a), a + 0.0, a * 0.0, 0.0 - a),
        "division": (a // b, a % b, np.fmod(a, b)),
        "order": (a < b, a <= b, a == b, a != b, a > b, a >= b, not a < b, bool(a), min(a, b), max(a, b)),
        "whole": (np.floor(a), np.ceil(a), np.trunc(a), np.rint(a), np.sign(a)),
        "other": (np.sqrt(a), np.copysign(1, a), np.isnan(a), np.isinf(a), np.isfinite(a)),
    }


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(backend, x64, dtype):
    a, b = pairs(dtype, dtype)
    got = agrees(float_operators, a, b, rtol=np.finfo(dtype).eps)
    with np.errstate(all="ignore"):
        wanted = (
            a + b,
            a - b,
            a * b,
            a / b,
            -a,
            abs(a),
            a + 0.0,
            a * 0.0,
            0.0 - a,
            a // b,
            a % b,
            np.fmod(a, b),
        )
    for x, want in zip(got["arithmetic"] + got["division"], wanted, strict=True):
        assert x.dtype == dtype
        same(np.signbit(x)[want == 0], np.signbit(want)[want == 0])


UFUNCS = (
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.cbrt, np.square, np.fabs),
    *(np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.degrees, np.radians),
    *(np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh, np.signbit, np.reciprocal),
)
BINARY_UFUNCS = (np.arctan2, np.hypot, np.minimum, np.maximum, np.fmin, np.fmax, np.logical_xor)
BINARY_UFUNCS += (np.logaddexp, np.heaviside)


def test_ufuncs(backend):
    @loopax.kernel
    def apply(a, b):
        # Not np.power(a, b): on scalars, NumPy takes (-inf) ** 0.5 for a square root, unlike on arrays.
        powers = [a**b, np.power(a, 1.5), a**2, a**-1, a**3, a**0, 2**a]
        return [f(a) for f in UFUNCS], [f(a, b) for f in BINARY_UFUNCS], powers

    agrees(apply, *pairs(np.float32, np.float32), rtol=1e-6, atol=2e-38)


def test_math_and_builtins(backend, x64):
    @loopax.kernel
    def apply(x, n):
        return {
            "float": (math.erf(x), math.erfc(x), math.gamma(x), math.lgamma(x), math.log(abs(x), 3)),
            "two": (math.pow(abs(x), x), math.fmod(x, 0.7), math.hypot(x, n, 2), math.atan2(x, n), pow(x, n)),
            "whole": (math.floor(x), math.ceil(x), math.trunc(x), int(x), round(x), round(x, 1)),
            "integer": (
                math.gcd(n, 12),
                math.lcm(n, 6),
                math.isqrt(n * n + n),
                pow(n, 3),
                n**n,
                float(n) / 2,
            ),
            "pairs": (divmod(x, -0.75), divmod(-n, 4), math.modf(x), math.ldexp(x, int(n))),
            "choice": (min(x, n, 2), max((x, 0)), math.isclose(x, 2.5), math.copysign(n, x), math.pi * x),
        }

    agrees(apply, np.array([-3.5, -2.5, -0.3, 0.5, 1.5, 2.5, 7.9]), np.arange(7), rtol=1e-13)


@pytest.mark.parametrize("wide", [False, True])
def test_promotion_is_jaxs(wide):
    def combine(xs):
        numbers = [*xs, 2, 2.5]
        return [[(a + b, a * b, a / b) for b in numbers] for a in xs]

    kinds = [np.bool_, *INTEGERS, *FLOATS]
    with jax.enable_x64(wide):
        xs = [np.ones((), dtype) for dtype in kinds if wide or np.dtype(dtype).itemsize < 8]
        got, want = (dtypes_of(jax.eval_shape(f, xs)) for f in (loopax.kernel(combine), combine))
    assert got == want


MIXED = [(np.int8, np.uint8), (np.int32, np.uint32), (np.uint64, np.int64), (np.uint16, np.int64)]


def test_mixed_integers_keep_their_values(backend, x64):
    @loopax.kernel
    def compare(a, b):
        return a < b, a == b, a >= b, a < -1, a > 300, b == 2**40, a + b

    cases = [pairs(*dtypes) for dtypes in MIXED]
    size = min(len(a) for a, _ in cases)
    cases = [tuple(x[np.linspace(0, len(x) - 1, size, dtype=int)] for x in case) for case in cases]
    got = jax.vmap(loopax.kernel(lambda cases: [compare(a, b) for a, b in cases]))(cases)
    same(got, [compare.py_func(a, b) for a, b in cases])


def test_casts_are_xlas(backend, x64):
    targets = [np.bool_, *INTEGERS, *FLOATS]
    floats = [*SPECIAL, 127.9, 128, 255.5, -129, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**64, -0.9]
    xs = [np.array(floats, dtype) for dtype in FLOATS]
    xs += [
        np.resize(edges(dtype), len(floats)) for dtype in (np.bool_, np.int8, np.uint32, np.int64, np.uint64)
    ]
    got = jax.vmap(loopax.kernel(lambda xs: [np.array([cast(x) for x in xs]) for cast in targets]))(xs)
    want = jax.jit(lambda xs: [jnp.stack([x.astype(dtype) for x in xs], 1) for dtype in targets])(xs)
    same(got, want)
    assert dtypes_of(got) == dtypes_of(want)


def test_bools(backend):
    @loopax.kernel
    def logic(a, b):
        flags = np.zeros(20, np.bool_)
        flags[int(a) + 2 * int(b)] = a or b
        return a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, (not a) + (not b), 3 * a, 0.5 * b, flags

    agrees(logic, *pairs(np.bool_, np.bool_))


@pytest.mark.parametrize("wide", [False, True])
def test_literals_are_weak(wide):
    @loopax.kernel
    def totals(x):
        whole, real, counted = 0, 0.0, 0
        for i in range(len(x)):
            whole += x[i]
            real += 2 * x[i]
            counted += 1
        return (
            whole,
            real,
            x[0] * i,
            x[0] * len(x),
            x[0] + int(x[0]),
            x[0] * float(x[0]),
            counted,
            np.zeros(1),
        )

    def result(dtype):
        return [y.dtype for y in jax.eval_shape(totals, np.ones(3, dtype))]

    integer, real = (np.int64, np.float64) if wide else (np.int32, np.float32)
    with jax.enable_x64(wide):
        assert result(np.float32) == [np.float32] * 6 + [integer, real]
        assert result(np.int8) == [np.int8, real, np.int8, np.int8, np.int8, real, integer, real]


def test_a_literal_keeps_its_digits_until_it_meets_a_dtype(backend, x64):
    @loopax.kernel
    def tenth(x, flag):
        rate, count = 0.1 if flag else 0.2, 1
        for _ in range(2):
            count = count / 2 + x
        return x * rate, count, np.float32(x) * 0.1 == np.float32(x) * np.float32(0.1)

    agrees(tenth, np.array([1.0, 3.0, 7.0]), np.array([True, False, True]))


def test_explicit_64_bit_dtypes_hold_with_x64_off(backend):
    @loopax.kernel
    def wide(x, n):
        sums = np.zeros(2, np.float64)
        sums[0] = x
        sums[0] += 1e-9
        state = np.uint64(n) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        return (sums[0] - x) * 1e9, (np.int64(n) * n) >> 32, np.uint32(state >> np.uint64(33))

    got = agrees(wide, np.array([1, 2, 3], np.float32), np.array([7, 2**20, 2**31 - 1], np.int32), rtol=1e-6)
    assert dtypes_of(got) == (np.float32, np.int32, np.uint32)


def test_no_fast_math(backend):
    @loopax.kernel
    def kahan(x):
        total = lost = 0.0
        for value in x:
            corrected = value - lost
            grown = total + corrected
            lost = (grown - total) - corrected
            total = grown
        return total, lost, x[0] / 3, x[0] / x[1]

    agrees(kahan, np.random.default_rng(0).normal(size=(20, 300)).astype(np.float32))


def test_range_analysis_allows_for_wrapping(backend):
    @loopax.kernel
    def tests(a, u):
        found = [a + 1 > a, abs(a) >= 0, -a <= 0, u - 1 < u, (u + 200) % 7, (a * a) // 3]
        if a + 100 > 0:
            found = [a > -100, a < 28, a >= 0, u + 1 > 0, a // 2, a % 5]
        if u > 3 and np.int8(u) < 10:
            found = [u < 10, u > 127, a << 1 >= a, u >> 1 < 64, u & 3, (a & 0x7F) + 1]
        return found

    agrees(tests, *pairs(np.int8, np.uint8))
