"""Python's integers are exact or raise, and cost nothing where they are small."""

import math
import re
import warnings

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from support import backends
from support.oracles import agrees, fails, load, same

import loopax

MASK = 2**64 - 1
both_widths = pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])


def cases(table):
    return pytest.mark.parametrize(("f", "args"), table.items(), ids=[f.__name__ for f in table])


def overflows(f, *args, match="OverflowError"):
    with fails(match):
        jax.block_until_ready(loopax.kernel(f)(*args))


def series(n):
    total = 0.0
    for k in range(1, n + 1):
        total += 1 / (k * k + 1)
    return total


def lehmer(seed, n):
    for _ in range(n):
        seed = seed * 48271 % 2147483647
    return seed


def masked_generator(seed):
    for _ in range(5):
        seed = (seed * 6364136223846793005 + 1442695040888963407) & MASK
    return seed >> 40


def splitmix(seed, n):
    z = seed + 0x9E3779B97F4A7C15
    z &= MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    z ^= z >> 31
    signed = z - 2**64 if z >= 2**63 else z >> 1
    return z % n, (z + n) % 1000, z // 2**40, z / 2**64, z > 2**63, signed >> 40, (z & -8) % 1009


def masked_once_at_the_end(text):
    h = 5381
    for c in text:
        h = h * 33 + int(c)
    return h % 2**31, (h * 1103515245 + 12345) >> 16 & 0x7FFF


def text_hash(text):
    h = 0
    for c in text:
        h = (h * 31 + c) % 1_000_000_007
    return h


def averages(x):
    total = 0
    for v in x:
        total += v
    return total / len(x), sum(x) // len(x), sum(v for v in x) % 1000


def wide_on_the_way(n):
    digits = [
        n * n // 10**10,
        -n * 4 // 8,
        abs(-n - 1) >> 1,
        (1 << n % 60) % 1009,
        n**2 % 7,
        3 ** (n % 39) % 11,
    ]
    return digits, math.isqrt(n * n), math.gcd(n * n, 6 * n), math.lcm(n, n - 1) % 1000, (-n - 1) // -1 - n


def floats_of_large_integers(n, x):
    return (
        int(x) // 2**20,
        round(x) % 1000,
        math.floor(-x) % 1000,
        n < 2147483647.5,
        n == 2.0**31,
        n < float(n),
    )


def arrays_of_wide_integers(n):
    return np.array([n * 2654435761 % 2**32]) >> 8, np.full(2, n * n // n), np.arange(n - 3, n) - n


@both_widths
@cases({
    series: (100_000,),
    lehmer: (12345, 5),
    masked_generator: (-7,),
    splitmix: (0, 1000),
    masked_once_at_the_end: (np.frombuffer(b"hello world, and hello again", np.uint8),),
    text_hash: (np.array(list(b"hello world, hello")),),
    averages: (np.full(40, 2**31 - 1),),
    wide_on_the_way: (2**31 - 1,),
    arrays_of_wide_integers: (2**31 - 1,),
})  # fmt: skip
def test_it_gives_pythons_answer(f, args, wide):
    with jax.enable_x64(wide):
        same(loopax.kernel(f)(*args), f(*args), rtol=1e-3)


def test_integers_and_floats_compare_and_convert_exactly(backend):
    n, x = 2**31 - 1, 2.0**40
    same(loopax.kernel(floats_of_large_integers)(n, x), (*floats_of_large_integers(n, x)[:-1], True))


def factorial_digits(n):
    product = 1
    for k in range(1, n + 1):
        product *= k
    return product % 1009


@both_widths
def test_past_64_bits_it_raises(backend, wide):
    with jax.enable_x64(wide):
        assert loopax.kernel(factorial_digits)(20) == factorial_digits(20)
        overflows(factorial_digits, 21)


@pytest.mark.parametrize(
    ("expression", "n", "error"),
    [
        ("-(n << 62) > 0", -2, "OverflowError"),
        ("abs(n << 62) > 0", -2, "OverflowError"),
        ("(n << 62) // -1 > 0", -2, "OverflowError"),
        ("2**n > 0", 63, "OverflowError"),
        ("n + 2**70 > 0", 0, "OverflowError"),
        ("(n & (2**64 - 1)) * 2 > 0", -1, "OverflowError"),
        ("math.lcm(n * n, n + 1) > 0", 2**30, "OverflowError"),
        ("1 << n", -1, "ValueError: negative shift"),
        ("n >> n", -1, "ValueError: negative shift"),
        ("int(n * 1e30) > 0", 1, "OverflowError"),
        ("round(n / 0.0) > 0", 0, "OverflowError: the float -?nan"),
        ("math.floor(n / 0.0) > 0", 1, "OverflowError: the float inf"),
        ("np.uint8(1) + n", 256, "256 does not fit in uint8"),
        ("np.ones(20, np.uint32) * n", -1, "-1 does not fit in uint32"),
        ("np.full(2, n, np.int8)", 128, "128 does not fit in int8"),
        ("np.array([n * n]) > 0", 2**16, "does not fit in int32"),
        ("jax.numpy.abs(n * n) > 0", 2**16, "does not fit in int32"),
        ("n * n", 2**16, "4294967296 does not fit in int32; turn on jax_enable_x64"),
        ("np.full(20, n, np.int64) * n", 2**16, "4294967296 does not fit in int32"),
        ("np.uint64(n) << np.uint64(32)", 1, "4294967296 does not fit in uint32"),
    ],
)
def test_what_python_or_jax_cannot_hold_raises(tmp_path, expression, n, error):
    overflows(load(tmp_path / "k.py", f"import jax\ndef f(n):\n    return {expression}").f, n, match=error)


def test_a_store_must_fit_and_an_explicit_dtype_wraps(backend):
    def store(n):
        a = np.zeros(2, np.int16)
        a[0] = n * 2
        return a

    assert loopax.kernel(store)(-(2**14)).tolist() == [-(2**15), 0]
    overflows(store, 2**14)
    wraps = loopax.kernel(lambda n: (np.uint32(n**5), np.uint32(n) * np.uint32(n)))
    assert tuple(map(int, wraps(2**30 + 3))) == ((2**30 + 3) ** 5 % 2**32, (2**30 + 3) ** 2 % 2**32)


def test_numba_keeps_its_wrapping():
    f = numba.njit(factorial_digits)
    assert loopax.kernel(f)(30) == f(30)


def sum_of_terms(x, start):
    total = start
    for row in x:
        for v in row:
            if v % 3:
                total += int(v)
            else:
                total -= int(v) // 2
    return total


@pytest.mark.parametrize("backend", ["simd", "ptx"], indirect=True)
def test_a_total_with_no_bound_is_parallel_and_exact(backend, x64):
    k, x = loopax.kernel(sum_of_terms), np.random.default_rng(0).integers(-(2**58), 2**58, (5, 40))
    total = sum_of_terms(x, 0)
    edge, beyond = (2**63 - 1 - total, 1) if total > 0 else (-(2**63) - total, -1)
    assert k(x, edge) == edge + total
    overflows(sum_of_terms, x, edge + beyond)
    overflows(sum_of_terms, np.full((5, 40), 2**62 + 1), 0)  # it wraps to a small number
    with backends.use("simd"):
        assert any(loop.lanes > 1 for loop in loopax.inspect(k, x, 0)[0].loops)


def test_a_counter_may_be_the_term_of_a_nest(backend):
    @loopax.kernel
    def k(n):
        total = 0
        for _ in range(n % 4):
            for j in range(20):
                total += j
        return total

    agrees(k, np.arange(4))


def escape_time(x, n):
    steps = 0
    while steps < 256 and x[0] * steps < 4:
        steps += 1
    return steps


def counts(x, n):
    above = pairs = 0
    for i in range(len(x)):
        above += x[i] > 0
        for j in range(i):
            if x[i] < x[j]:
                pairs += 1
    return above, pairs


def runs(x, n):
    run = longest = 0
    for _ in range(n):
        run = run + 1 if x[0] > run else 0
        longest = max(longest, run)
    return longest


def bins(x, n):
    found = np.zeros(8, np.int64)
    for i, v in enumerate(x):
        if 0 <= v < 1:
            found[int(v * 8)] = i * 3 + 1
    return found


def clamped(x, n):
    return x[int(min(max(x[0], 0.0), 39.0))] if x[0] > -1 else x[n % 40]


@pytest.mark.parametrize("f", [escape_time, counts, runs, bins, clamped])
def test_counters_and_indices_take_32_bits_and_no_check(f):
    k, x = loopax.kernel(f), np.linspace(2, -2, 40, dtype=np.float32)
    same(k(x, 7), f(x, 7))
    (report,) = loopax.inspect(k, x, 7)
    assert not report.checks
    assert f is bins or not re.search(r"int64 =|, %\d+: int64", report.ir)


def test_an_index_needs_no_check_of_its_own_for_overflow(x64):
    k = loopax.kernel(lambda x, n: sum(x[i + n] for i in range(30)))
    assert not any("OverflowError" in check for check in loopax.inspect(k, jnp.ones(40), 1)[0].checks)
    overflows(k.py_func, jnp.ones(40), 2**63 - 1, match="IndexError")


def test_a_float_that_is_an_index_converts_in_32_bits(backend):
    @loopax.kernel
    def interpolate(x, table):
        i, j = int(x), min(max(int(x * 1e9), 0), 7)
        return table[i] + (x - i) * table[j]

    table = np.arange(8, dtype=np.float32)
    agrees(interpolate, np.float32([0.0, -1.5, 7.5]), table, in_axes=(0, None))
    assert "int64" not in loopax.inspect(interpolate, 1.0, table)[0].ir
    overflows(interpolate.py_func, 2.0**32, table, match="IndexError|out of bounds")
    overflows(interpolate.py_func, np.nan, table)


@both_widths
@pytest.mark.parametrize(
    ("body", "advice", "old", "new", "exact"),
    [
        ("s = 0\nfor v in x: s += v", "int(a)", "+= v", "+= int(v)", 200 * 40_000),
        ("s = 0\nfor v in x: s += v * v", "int(a) * int(b)", "v * v", "int(v) * int(v)", 16 * 10**8),
        ("s = 0.0\nfor v in x[:9]: s += v * v", "int(a) * int(b)", "v * v", "int(v) * int(v)", 360_000),
        ("s = 1\nfor v in x[:8]: s *= v", "int(a)", "*= v", "*= int(v)", 200**8),
        ("s = sum(v for v in x)", "int(a)", "(v ", "(int(v) ", 200 * 40_000),
        ("s = sum(x)", "np.sum", "sum", "np.sum", 200 * 40_000),
        ("s = 0\nfor v in x[:9]: s += v", "np.uint8(0)", "= 0", "= np.uint8(0)", 1800 % 256),
    ],
)
def test_the_advice_on_a_narrow_total_works(tmp_path, body, advice, old, new, exact, wide):
    def run(name, body):
        lines = ["def f(x):", *body.splitlines(), "return int(s) // 2**31, int(s) % 2**31"]
        high, low = loopax.kernel(load(tmp_path / name, "\n    ".join(lines)).f)(
            np.full(40_000, 200, np.uint8)
        )
        return int(high) * 2**31 + int(low)

    with jax.enable_x64(wide):
        with pytest.warns(UserWarning, match=re.escape(advice)):
            run("before.py", body)
        with warnings.catch_warnings(action="error"):
            assert run("after.py", body.replace(old, new)) == exact
