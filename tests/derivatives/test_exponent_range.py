"""Each derivative rule, and the functions made of them, against mpmath over the whole range of floats."""

import cmath
import itertools
import math

import jax
import mpmath
import numpy as np
import pytest
from mpmath import mp
from support.oracles import kernel_of_rows

import loopax
from loopax._src.autodiff import rules

pytestmark = pytest.mark.usefixtures("x64")

_SAME = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf fabs"


def _remainder(whole):
    """With a larger quotient, a difference would straddle a jump. A tiny remainder may be flushed."""
    return lambda x, y: x - y * whole(x / y) if abs(x / y) < 2**60 and abs(y) > 1e-30 else mp.nan


_fmod = _remainder(lambda q: mp.sign(q) * mp.floor(abs(q)))


def _gamma(x):
    return mp.gamma(x) if -30 < x < 200 else mp.nan


def _power(x, y):
    return x**y if abs(y * mp.log(abs(x))) < 2000 else mp.nan


def _exp(x):
    return mp.exp(max(min(x, 5000), -5000))


def _logaddexp(x, y):
    return max(x, y) + mp.log1p(_exp(-abs(x - y)))


# A kernel's expression, and the same in mpmath.
UNARY = {
    **{f"math.{name}(x)": getattr(mp, name) for name in _SAME.split()},
    **{f"x ** {n}": lambda x, n=n: x**n for n in (2, 3, 16, 17, 0.5, 1.5, -0.5, -1, -2, -3, -12, -16, -17)},
    **{f"jnp.power(x, {n})": lambda x, n=n: x**n for n in (3, -1, -2, -12, -40)},
    "math.cbrt(x)": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "math.exp2(x)": lambda x: _power(mp.mpf(2), x),
    "math.log2(x)": lambda x: mp.log(x, 2),
    "math.log(x, 3)": lambda x: mp.log(x, 3),
    "math.erfc(x)": lambda x: mp.erfc(max(min(x, 40), -40)),
    "math.gamma(x)": _gamma,
    "math.lgamma(x)": lambda x: mp.loggamma(x).real if x > -1000 else mp.nan,
    "math.degrees(x)": mp.degrees,
    "math.ldexp(x, -70)": lambda x: mp.ldexp(x, -70),
    "math.modf(x)[0]": lambda x: _fmod(x, 1) if abs(x) < 1000 else mp.nan,
    "-x": lambda x: -x,
    "1 / x": lambda x: 1 / x,
    "3 / x": lambda x: 3 / x,
    "3 ** x": lambda x: _power(mp.mpf(3), x),
    "np.reciprocal(x)": lambda x: 1 / x,
    "np.square(x)": lambda x: x * x,
    "np.sinc(x)": lambda x: mp.sincpi(x) if abs(x) < 100 else mp.nan,
    "jax.lax.rsqrt(x)": lambda x: 1 / mp.sqrt(x),
    "jax.lax.logistic(x)": lambda x: 1 / (1 + _exp(-x)),
    "jax.lax.digamma(x)": lambda x: mp.digamma(x) if x > 0 else mp.nan,
    "jax.lax.zeta(x.dtype.type(3), x)": lambda x: mp.zeta(3, x) if 1e-3 < x < 1e3 else mp.nan,
    "(complex(x, x) ** -4).real": lambda x: -(x**-4) / 4,
}
BINARY = {
    "x + y": lambda x, y: x + y,
    "x - y": lambda x, y: x - y,
    "x * y": lambda x, y: x * y,
    "x * y + 1": lambda x, y: x * y + 1,
    "x / y": lambda x, y: x / y,
    "x ** y": _power,
    "x % y": _remainder(mp.floor),
    "math.fmod(x, y)": _fmod,
    "math.remainder(x, y)": _remainder(mp.nint),
    "math.atan2(x, y)": mp.atan2,
    "math.hypot(x, y)": mp.hypot,
    "math.dist((x, 0), (0, y))": mp.hypot,
    "math.copysign(x, y)": lambda x, y: abs(x) * mp.sign(y),
    "math.log(x, y)": lambda x, y: mp.log(x, y) if min(x, y) > 0 else mp.nan,
    "np.minimum(x, y)": min,
    "np.maximum(x, y)": max,
    "np.fmax(x, y)": max,
    "np.logaddexp(x, y)": _logaddexp,
    "np.logaddexp2(x, y)": lambda x, y: _logaddexp(x * mp.ln2, y * mp.ln2) / mp.ln2,
    "np.float_power(x, y)": _power,
    "abs(complex(x, y))": mp.hypot,
    "cmath.phase(complex(x, y))": lambda x, y: mp.atan2(y, x),
    "cmath.log(complex(x, y)).real": lambda x, y: mp.log(mp.hypot(x, y)),
    "cmath.sqrt(complex(x, y)).real": lambda x, y: mp.sqrt(mp.mpc(x, y)).real,
}


def points(dtype, arity, count):
    """`count` binades from end to end, and the sizes at which functions saturate, with both signs."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    moderate = (0.02, 0.3, 0.97, 1.1, 2.6, 7.3, 20.2, 50.1, 300.7) if arity == 1 else (0.3, 2.6, 20.2)

    def axis():
        exponents = np.linspace(info.minexp, info.maxexp - 1, count).round()
        sizes = np.array(
            [*rng.uniform(1, 2, count) * 2.0**exponents, *moderate * rng.uniform(1, 1.01, len(moderate))]
        )
        return np.concatenate([sizes, -sizes]).astype(dtype)

    return np.array(list(itertools.product(*(axis() for _ in range(arity)))))


def exact_slope(f, point, position, info):
    """A central difference, or NaN where the value is not a real number that the dtype holds."""
    xs = [mp.mpf(float(x)) for x in point]
    step = mp.ldexp(min(1, abs(xs[position])), -100)
    # The second precision shows the least slope on the greatest value.
    for bits in (300 + max(0, *map(mp.mag, xs)), 300 + 3 * info.maxexp):
        with mpmath.workprec(bits):
            high, low = (f(*xs[:position], xs[position] + h, *xs[position + 1 :]) for h in (step, -step))
            if not isinstance(high, mp.mpf) or not abs(high) <= float(info.max):
                return math.nan
            if abs(high - low) > mp.ldexp(abs(high), 100 - bits):
                break
    return float((high - low) / (2 * step))


def slopes(tmp_path, rows, given):
    """The derivatives, indexed by argument, mode, row and point."""
    together = kernel_of_rows(tmp_path, dict.fromkeys(rows, "xy"[: given.shape[1]]))

    def along(position, columns):
        """Only one argument moves, since a zero tangent times an infinite slope is NaN."""

        def moved(xs):
            return together([[*columns[:position], x, *columns[position + 1 :]] for x in xs])

        xs = [columns[position]] * len(rows)
        forward = jax.jvp(moved, (xs,), ([np.ones((), given.dtype)] * len(rows),))[1]
        return forward, jax.grad(lambda xs: sum(moved(xs)))(xs)

    return np.array(jax.jit(jax.vmap(lambda *xs: [along(k, xs) for k in range(len(xs))]))(*given.T))


def faults(tmp_path, table, given):
    """A rounded argument of exp or pow costs as many ulps as the exponent is large, hence the tolerance."""
    info, found = np.finfo(given.dtype), slopes(tmp_path, table, given)
    least, most, tolerance = float(info.tiny), float(info.max), float(info.eps) * info.maxexp
    for k, (row, f) in enumerate(table.items()):
        for position in range(given.shape[1]):
            want = np.array([exact_slope(f, point, position, info) for point in given])
            held = abs(want) < most
            assert held.sum() > 4, row
            for mode, got in zip(("forward", "reverse"), found[position, :, k], strict=True):
                with np.errstate(all="ignore"):
                    wrong = np.flatnonzero(held & ~(abs(got - want) <= tolerance * abs(want) + 16 * least))
                for j in wrong[[0, -1]] if wrong.size else ():
                    yield f"{row} by {'xy'[position]}, {mode}: {got[j]}, not {want[j]}, at {given[j]}"


@pytest.mark.parametrize(
    ("dtype", "arity", "count"),
    [
        (np.float32, 1, 12),
        (np.float32, 2, 3),
        *(
            pytest.param(dtype, arity, count, marks=pytest.mark.slow)
            for dtype in (np.float32, np.float64)
            for arity, count in ((1, 100), (2, 10))
        ),
    ],
)
def test_against_mpmath(tmp_path, dtype, arity, count):
    found = list(faults(tmp_path, UNARY if arity == 1 else BINARY, points(dtype, arity, count)))
    assert not found, "\n".join(found)


def test_every_rule_has_a_row(tmp_path, monkeypatch):
    seen, tangent = set(), rules.tangent
    monkeypatch.setattr(rules, "tangent", lambda b, op, *rest: seen.add(op.kind) or tangent(b, op, *rest))
    rows = [*UNARY, *BINARY]
    inputs = [[np.float32(1)] * 2] * len(rows)
    jax.eval_shape(lambda x: jax.jvp(kernel_of_rows(tmp_path, dict.fromkeys(rows, "xy")), (x,), (x,)), inputs)
    assert seen >= set(rules.PARTIALS)


def test_slopes_at_minus_zero():
    def f(x):
        return math.remainder(x, 2.0), cmath.sqrt(complex(4, x)).imag, cmath.sqrt(complex(-4, x)).real

    for mode in (jax.jacfwd, jax.jacrev):
        assert mode(loopax.kernel(f))(-0.0) == (1, 0.25, -0.25)


def test_higher_derivatives_of_a_negative_power():
    r = np.float32([0.02, 50])
    third = jax.vmap(jax.grad(jax.jacfwd(jax.grad(loopax.kernel(lambda r: r**-12)))))(r)
    np.testing.assert_allclose(third, -12 * 13 * 14 * r.astype(float) ** -15, rtol=1e-5)
