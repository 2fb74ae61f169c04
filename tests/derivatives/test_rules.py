"""The derivative of each operator and function, and what happens at ties and singular points."""

import math

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")

UNARY = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh "
    "arctanh fabs square negative degrees floor rint sign"
)
BINARY = "arctan2 hypot fmod copysign minimum maximum fmin fmax"
SPECIAL = {name: getattr(jax.scipy.special, name) for name in ("erf", "erfc", "gamma")}
SPECIAL["lgamma"] = jax.scipy.special.gammaln


def everything(library, special):
    unary, binary = ([getattr(library, name) for name in names.split()] for names in (UNARY, BINARY))

    def apply(x, y):
        functions = [f(x) for f in unary] + [f(y) for f in special] + [f(x, y) for f in binary]
        operators = [x + y, x - y, x * y, x / y, y % x, y // x, x**y, y**3, y**-2, x**0.5, 2**y, abs(y)]
        return library.array([*functions, *operators, library.arccosh(1 + x), library.clip(y, 0, x)])

    return apply


def test_first_and_second_derivatives_are_jaxs():
    def derivatives(f, mode):
        def along(v):
            return f(v[0], v[1])

        def second(v):
            return jax.jvp(mode(along), (v,), (np.array([0.7, -1.3]),))

        return jax.jit(jax.vmap(second))(np.array([[0.3, 1.7], [0.85, -2.4], [0.6, 0.2]]))

    k = loopax.kernel(everything(np, [getattr(math, name) for name in SPECIAL]))
    want = derivatives(everything(jnp, list(SPECIAL.values())), jax.jacfwd)
    same(derivatives(k, jax.jacrev), want, 1e-10, 1e-12)


def slopes(f, *args):
    """The derivatives by each argument, which both modes must agree on."""
    k, positions = loopax.kernel(f), tuple(range(len(args)))
    both = jax.vmap(lambda *xs: [d(k, positions)(*xs) for d in (jax.jacfwd, jax.jacrev)])
    forward, reverse = jax.jit(both)(*(np.array(x, float) for x in args))
    same(forward, reverse, 1e-14)
    return np.array(forward)


def test_ties():
    def tied(x, y):
        return np.array([abs(x), min(x, y), max(x, y), np.minimum(x, y), np.maximum(x, y), np.hypot(x, y)])

    assert slopes(tied, [0], [0]).tolist() == [[[1, 1, 1, 0.5, 0.5, 0]], [[0, 0, 0, 0.5, 0.5, 0]]]


def test_powers_at_zero_and_of_negative_numbers():
    by_x, by_y = slopes(lambda x, y: x**y, [0, 0, 0], [1, 2, 3])
    assert (by_x.tolist(), by_y.tolist()) == ([1, 0, 0], [0, 0, 0])
    assert slopes(lambda x: x**0 + x**1 + x**2 + x**20, [0, -1]).tolist() == [[1, -21]]
    power = jax.vmap(jax.grad(jax.grad(loopax.kernel(lambda x, n: x**n))), (None, 0))
    assert power(0.0, np.arange(4)).tolist() == [0, 0, 2, 0]


def test_higher_derivatives_of_a_power_whose_exponent_passes_through_zero():
    def third(f):
        return jax.jit(jax.vmap(jax.jacfwd(jax.hessian(f))))(np.array([[4.0, 0], [4, 1]]))

    def power(v):
        return v[0] ** v[1]

    same(third(loopax.kernel(power)), third(power), 1e-13)
    assert slopes(lambda x, y: x**y, [0], [0])[0] == 0
    whole = jax.grad(jax.grad(jax.grad(loopax.kernel(lambda x, n: x**n))))
    assert jax.vmap(whole, (None, 0))(1e-200, np.arange(4)).tolist() == [0, 0, 0, 6]


def computed_before_its_guard(x):
    root, total = math.sqrt(x), x
    if root > 0:
        total += 1 / root
    return total


def chosen_by_where(x):
    return np.where(x > 0, x + x**-0.5, x)


def stored_but_not_read(x):
    terms = np.zeros(40)
    terms[int(x) + 1] = 1 / math.sqrt(x)
    return x + terms[2]


def used_by_a_loop_of_no_trips(x):
    inverse, total = x**-0.5, x
    for _ in range(int(x)):
        total += inverse
    return total


def dropped_by_an_exit(x):
    total = x
    for _ in range(2):
        candidate = x + x**-0.5
        if not math.isfinite(candidate):
            break
        total = candidate
    return total


def overwritten_in_a_branch(x):
    terms = np.zeros(100)
    terms[0] = x**-0.5
    if x == 0:
        terms[0] = 0.0
    for term in terms:
        x += term
    return x


def left_for_a_trip_that_never_comes(x):
    total, term, trip = x, 0.0, 0
    while trip <= x:
        total += term
        term, trip = x**-0.5, trip + 1
    return total


def replaced_by_a_loop(x):
    term, trip = x**-0.5, x
    while trip < 0.5:
        term, trip = 0.0, trip + 1
    return x + term


def lost_to_min(x):
    return min(x + 2 * x * x, x + x**-0.5)


@pytest.mark.parametrize(
    "f",
    [
        computed_before_its_guard,
        chosen_by_where,
        stored_but_not_read,
        used_by_a_loop_of_no_trips,
        dropped_by_an_exit,
        overwritten_in_a_branch,
        left_for_a_trip_that_never_comes,
        replaced_by_a_loop,
        lost_to_min,
    ],
)
def test_an_unused_value_gives_no_nan(f):
    assert slopes(f, [0, 1, 1]).tolist() == [[1, 0.5, 0.5]]
    curvature = jax.vmap(jax.grad(jax.grad(loopax.kernel(f))))(np.array([0.0, 1, 1]))
    assert curvature.tolist() == [4 * (f is lost_to_min), 0.75, 0.75]


def test_an_infinite_slope_that_is_used_stays():
    assert slopes(lambda x: math.sqrt(x), [0]).tolist() == [[np.inf]]


def test_dtypes_of_derivatives(backend):
    @loopax.kernel
    def mixed(narrow, wide, n):
        return np.float32(narrow * wide) * n, int(narrow) + n, float(int(wide)), wide > 0

    args = np.float32(1.5), 2.5, np.int32(3)
    tangents = jax.jvp(mixed, args, (np.float32(1), 1.0, np.zeros((), jax.dtypes.float0)))[1]
    assert [t.dtype for t in tangents] == [np.float32, jax.dtypes.float0, np.float64, jax.dtypes.float0]
    assert (tangents[0], tangents[2]) == (12, 0)
    by = jax.grad(lambda *args: mixed(*args)[0], (0, 1, 2), allow_int=True)(*args)
    assert [x.dtype for x in by] == [np.float32, np.float64, jax.dtypes.float0]
    assert by[:2] == (7.5, 4.5)
