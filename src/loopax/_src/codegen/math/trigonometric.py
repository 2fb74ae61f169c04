"""Sine, cosine, tangent and their inverses."""

import math
from fractions import Fraction

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.codegen.math import pair, tables
from loopax._src.codegen.math.number import (
    Number,
    at_least,
    copysign,
    flip_sign,
    fma,
    has_sign_bit,
    polynomial,
    sqrt,
    where,
)
from loopax._src.codegen.math.routine import HOT, RARE, lane_by_lane, patch, routine


def _high_product(x: Number, y: Number) -> Number:
    """The upper word of the product of two words."""
    half = x.format.width // 2
    mask = (1 << half) - 1
    x0, x1, y0, y1 = x & mask, x >> half, y & mask, y >> half
    middle = x1 * y0 + (x0 * y0 >> half)
    return x1 * y1 + (middle >> half) + (x0 * y1 + (middle & mask) >> half)


def _two_over_pi(exponent: Number) -> list[Number]:
    """Three words of `2 / pi * 2**(exponent - bias - fraction) % 4`, of which two bits are the whole part."""
    b, format_ = exponent.b, exponent.format
    width = format_.width
    # The table starts with a word of zeros, so that every exponent from `bias` up has a place in it.
    count = (format_.bias + width - format_.fraction) // width + 4
    digits = math.floor(tables.TWO_OVER_PI * 2 ** (width * (count - 1)))
    words = [digits >> width * i & (1 << width) - 1 for i in reversed(range(count))]
    table = ll.GlobalVariable(
        b.module, ll.ArrayType(exponent.value.type, count), b.module.get_unique_name("loopax_two_over_pi")
    )
    table.linkage, table.global_constant, table.initializer = "internal", True, table.value_type(words)

    position = at_least(exponent, format_.bias) - (format_.bias + format_.fraction + 2 - width)
    first = position >> width.bit_length() - 1
    loaded = [Number(b, b.load(b.gep(table, [llvm.I32(0), (first + i).value]))) for i in range(4)]
    return [loaded[i].intrinsic("fshl", loaded[i + 1], position) for i in range(3)]


def _reduce_one_huge(a: Number) -> tuple[Number, Number]:
    """Payne and Hanek's reduction of a scalar: only a window of the bits of 2 / pi matters modulo 4."""
    format_ = a.format
    width, half, one = format_.width, format_.width // 2, 1 << format_.fraction
    bits = a.bits()
    significand = bits & one - 1 | one
    first, second, third = _two_over_pi(bits >> format_.fraction & 2 * format_.bias + 1)
    carried = _high_product(significand, third)
    low = significand * second + carried
    high = significand * first + _high_product(significand, second)
    high = where(low < carried, high + 1, high)
    quadrant = high + (1 << width - 3) >> width - 2
    high -= quadrant << width - 2

    # What is left is a signed fraction of two words. Half a word converts to a float exactly.
    mask = (1 << half) - 1
    pieces = [(high & mask, 1), (low >> half, 2.0**-half), (low & mask, 2.0**-width)]
    turns: pair.Pair | Number = (high & mask << half).to_float()
    for piece, weight in pieces:
        turns = pair.add(turns, piece.to_float() * weight, ordered=True)
    r = pair.multiply(pair.constant(tables.PI / 2 ** (width - 1), a), turns).rounded()
    return r, quadrant.to_float() + format_.shifter


@routine(RARE, results=2)
def _reduce_huge(a: Number) -> tuple[Number, ...]:
    return tuple(lane_by_lane(_reduce_one_huge, a))


def _reduce(a: Number) -> tuple[Number, Number]:
    """`r` and, in its low bits, `k`, such that `a = k pi / 2 + r` and `|r|` is at most about `pi / 4`."""
    format_ = a.format
    shifted = fma(a, float(2 / tables.PI), format_.shifter)
    k, r = shifted - format_.shifter, a
    for part in pair.split(tables.PI / 2, format_, 3):
        r = fma(k, -part, r)
    huge = (a > format_.pick(2.0**19, 2.0**45)) & (a < math.inf)
    r, shifted = patch(huge, [r, shifted], lambda: _reduce_huge(a))
    return r, shifted.bits()


@routine(HOT, results=2)
def sincos(x: Number) -> tuple[Number, Number]:
    r, k = _reduce(abs(x))
    z = r * r
    sine, cosine = fma(r * z, polynomial(z, tables.SIN), r), fma(z, polynomial(z, tables.COS), 1)
    ones, twos = k << x.format.width - 1, k << x.format.width - 2
    odd = has_sign_bit(ones.as_float())
    sine, cosine = where(odd, cosine, sine), where(odd, sine, cosine)
    return flip_sign(sine, twos ^ x.bits()), flip_sign(cosine, twos ^ ones)


@routine()
def tan(x: Number) -> Number:
    r, k = _reduce(abs(x))
    z = r * r
    tangent = fma(r * z, polynomial(z, tables.TAN), r)
    return flip_sign(where((k & 1) == 1, -1 / tangent, tangent), x.bits())


def _subtract_from(angle: Fraction, x: Number) -> Number:
    high, low = pair.constant(angle, x)
    return high - (x - low)


def _asin_or_acos(a: Number) -> Number:
    """`asin(a)` up to 1/2. Above, to keep off the singularity, `acos(a) = 2 asin(sqrt((1 - a) / 2))`."""
    large = a > 0.5
    z = where(large, fma(a, -0.5, 0.5), a * a)
    s = where(large, 2 * sqrt(z), a)
    return fma(s, z * polynomial(z, tables.ASIN), s)


@routine()
def asin(x: Number) -> Number:
    angle = _asin_or_acos(abs(x))
    return copysign(where(abs(x) > 0.5, _subtract_from(tables.PI / 2, angle), angle), x)


@routine()
def acos(x: Number) -> Number:
    angle = _asin_or_acos(abs(x))
    near_one = where(x < 0, _subtract_from(tables.PI, angle), angle)
    return where(abs(x) > 0.5, near_one, _subtract_from(tables.PI / 2, copysign(angle, x)))


def _first_quadrant(t: Number, steep: Number) -> Number:
    """`atan(t)` for `t` in [0, 1], or `atan(1 / t)` where `steep`."""
    z = t * t
    angle = where(t == 1, math.pi / 4, fma(t, z * polynomial(z, tables.ATAN), t))
    return where(steep, _subtract_from(tables.PI / 2, angle), angle)


@routine()
def atan(x: Number) -> Number:
    a = abs(x)
    return copysign(_first_quadrant(where(a > 1, 1 / a, a), a > 1), x)


@routine()
def atan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    steep = rise > run
    t = where(steep, run, rise) / where(steep, rise, run)
    # The quotient of two zeros or two infinities is no guide.
    angle = _first_quadrant(where(rise == run, where(run == 0, run, 1), t), steep)
    return copysign(where(has_sign_bit(x), _subtract_from(tables.PI, angle), angle), y)
