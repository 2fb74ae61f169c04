"""An `@njit` function gives in a kernel what it gives in Numba."""

import itertools

import jax
import numpy as np
import pytest
from support.oracles import load, same

import loopax

numba = pytest.importorskip("numba")


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def width(request):
    with jax.enable_x64(request.param):
        yield request.param


@numba.njit
def midpoint(a, b):
    return (a + b) // 2


@numba.njit
def energy(x):
    s = 0
    for v in x:
        s += v * v
    return s


@numba.njit
def rolling_hash(x):
    h = 0
    for v in x:
        h = (h * 31 + v) % 1000000007
    return h


@numba.njit
def counted(n):
    h = 0
    for i in range(n):
        h = (h * 100003 + i * 2_000_000_000 // len(np.zeros(3))) % 1000000007
    return h


@numba.njit
def below_the_best(x):
    best = 0
    for v in x:
        best = max(best, v)
    return x[1] - best


@numba.njit
def built_ins(x):
    return sum(x), x.sum(), divmod(x[0] * x[0], 7)[0], pow(x[0], 2), np.array([v + v for v in x])[0]


@numba.njit
def whole_arrays(x):
    scaled = x * 100_000_000
    return (x + x) // 2, x + x, (x + x) // x, x + x[0], x + x > 255, scaled % 7, -x, (x + x) * 0.5


@numba.njit
def library(x, large):
    return np.add(x, 100), np.maximum(x, 7) * x, large.cumsum() % 1001, large.sum() % 1001


@numba.njit
def windows(x, at):
    y = x.copy()
    for j in at:
        y[j] += x[j : j + 2].reshape(2, 1)[1, 0] * x[j] // 256
    return y


@numba.njit("float32(float32, float32)")
def difference(a, b):
    return a - b


@numba.njit(["int64(int64)", "float64(float64)"])
def halved(a):
    return a / 2


@numba.njit("UniTuple(uint8, 2)(int32, uint8[:])", locals={"t": numba.int8})
def declared(a, x):
    t = a + x[0]
    return t // 2, a * 100


U8 = np.uint8([200, 100, 50])
CASES = [
    (midpoint, U8[0], U8[0]),
    (midpoint, np.int32(2**31 - 1), np.int32(2**31 - 3)),
    (energy, np.int16([300, 400])),
    (rolling_hash, np.arange(1, 20, dtype=np.int32)),
    (counted, np.int32(9)),
    (below_the_best, U8),
    (built_ins, U8),
    (whole_arrays, U8),
    (library, U8, np.int32([2**30, 2**30, 5])),
    (windows, U8, np.uint8([1, 0])),
    (difference, np.uint8(10), np.uint8(30)),
    (halved, np.int16(7)),
    (halved, np.float32(7)),
    (declared, np.float32(3.7), U8),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_as_a_kernel_and_as_a_helper(width, case):
    f, *args = case
    want = f(*args)
    got = jax.jit(lambda *args: (loopax.kernel(f)(*args), loopax.kernel(lambda *xs: f(*xs))(*args)))(*args)
    same(got, (want, want))


def test_every_operator_on_every_pair_of_dtypes(tmp_path, x64):
    results = "a + b, a - b, a * b, a // b, a % b, a & b, a | b, a ^ b, a / b, a << c, a >> c, a**c, -a, ~a"
    text = f"def f(a, b, c):\n    return {results}, a * 3 - 7\n"
    f = numba.njit(load(tmp_path / "user.py", text).f)
    numbers = np.True_, np.uint8(201), np.int16(-30001), np.uint64(2**64 - 3)
    cases = [(a, b, np.uint8(5)) for a, b in itertools.product(numbers, repeat=2)]
    results = jax.jit(lambda cases: [loopax.kernel(f)(*case) for case in cases])(cases)
    for case, got in zip(cases, results, strict=True):
        assert tuple(x.item() for x in got) == f(*case), case


def test_the_caller_gets_python_integers_and_keeps_numpys_rules(width):
    add, first = numba.njit(lambda a, b: a + b), numba.njit(lambda x: x[0])
    k = loopax.kernel(lambda x: (first(x) + first(x), (add(x[0], x[1]) - 500) // 2, x[0] + x[0]))
    with np.errstate(over="ignore"):
        assert tuple(map(int, k(U8))) == k.py_func(U8) == (400, -100, 144)


def test_earlier_calls_declare_nothing():
    double = numba.njit(lambda a: a * 2)
    assert double(1) == 2
    assert loopax.kernel(double)(1.25) == 2.5


def test_an_array_that_jax_narrowed_keeps_its_dtype_in_a_loop():
    @numba.njit
    def f(x, n):
        a = x.copy()
        for _ in range(n):
            a = a * 2 + 1
        return a

    same(loopax.kernel(f)(np.arange(3), 2), f(np.arange(3), 2))


def test_widening_leaves_no_needless_check():
    @loopax.kernel
    @numba.njit
    def smooth(i, x):
        s = x[i + 1] - x[i]
        for k in range(1, len(x) - 1):
            s += x[k - 1] + x[k + 1]
        return s

    assert loopax.inspect(loopax.grid(smooth, 8), np.ones(9, np.float32))[0].checks == ()


def test_pickling_keeps_the_declarations():
    cloudpickle = pytest.importorskip("cloudpickle")
    k = loopax.kernel(numba.njit("int8(int8)")(lambda a: a // 2))
    assert cloudpickle.loads(cloudpickle.dumps(k))(np.uint8(200)) == -28
