"""Code that was written for Numba either agrees with Python, or is refused with what to write instead."""

import copy
import inspect

import jax
import numpy as np
import pytest
from support.oracles import load, same

import loopax

pytest.importorskip("numba")
from support import thirty

rng = np.random.default_rng(0)


def r(*shape):
    return rng.random(shape)


ARGUMENTS = {
    "sum2d": (r(4, 5),),
    "go_fast": (r(4, 4),),
    "pairwise": (r(6, 3),),
    "mandel": (-0.7, 0.4, 50),
    "bubblesort": (r(9),),
    "ewma": (r(12), 0.3),
    "rolling_mean": (r(12), 4),
    "find_first": (7, np.array([3, 9, 7, 7, 1])),
    "local_maxima": (r(15),),
    "smooth_into": (r(10), np.zeros(10)),
    "jacobi": (r(6, 7), 5),
    "accelerations": (r(5, 3), r(5)),
    "levenshtein": (rng.integers(0, 4, 8), rng.integers(0, 4, 6)),
    "group_means": (r(12), np.arange(12) % 3),
    "histogram": (r(5, 6), 4, 0.0, 1.0),
    "primes_up_to": (30,),
    "monte_carlo_pi": (100,),
    "rk4": (np.array([1.0, 1.0, 1.0]), np.linspace(0, 0.2, 9)),
    "thomas": (r(5), 3 + r(6), r(5), r(6)),
    "assign_clusters": (r(10, 2), r(3, 2)),
    "max_drawdown": (np.array([1.0, 1.2, np.nan, 0.9, 1.4, 1.1]),),
    "haversine": (90 * r(5), 90 * r(5), 90 * r(5), 90 * r(5)),
    "life_step": (rng.integers(0, 2, (6, 6)),),
    "logistic_regression": (np.sign(r(8) - 0.5), r(8, 3), r(3), 4),
    "csr_matvec": (r(6), np.array([0, 2, 1, 0, 1, 3]), np.array([0, 2, 3, 3, 6]), r(4)),
    "newton_sqrt": (2.0,),
    "median_filter": (r(5, 6),),
    "viterbi": (np.log(r(3)), np.log(r(3, 3)), np.log(r(3, 4)), rng.integers(0, 4, 7)),
    "keep_above": (r(10), 0.5),
    "lennard_jones": (5 * r(8, 3), 5.0),
}

# Those that do not compile, and words from the fix.
REFUSED = {
    "primes_up_to": "count",
    "keep_above": "count",
    "local_maxima": "count",
    "monte_carlo_pi": r"jax\.random",
}


def agrees_with_python(k, args):
    given, pythons = copy.deepcopy(args), copy.deepcopy(args)
    same((k(*given), given), (k.py_func(*pythons), pythons), rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name not in REFUSED])
def test_it_agrees_with_python(name, x64):
    agrees_with_python(getattr(thirty, name), ARGUMENTS[name])


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_its_line_and_a_fix(name, x64):
    message = rf"""(?s)thirty\.py", line \d+, in {name}\n.*Fix: .*({REFUSED[name]})"""
    with pytest.raises(loopax.KernelError, match=message):
        jax.eval_shape(lambda: getattr(thirty, name)(*ARGUMENTS[name]))


@pytest.mark.parametrize(("name", "written"), [("bubblesort", "X"), ("smooth_into", "out")])
def test_under_jit_a_write_is_refused_with_a_fix(name, written, x64):
    with pytest.raises(loopax.KernelError, match=rf"`{written} = {written}\.copy\(\)`, and return it"):
        jax.jit(getattr(thirty, name))(*ARGUMENTS[name])


def mended(tmp_path, name, *edits):
    """The function, with each pair of texts swapped in its source."""
    source = inspect.getsource(getattr(thirty, name).py_func)
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    header = "import jax\nimport jax.numpy as jnp\nfrom support.thirty import WEIGHTS\n"
    return getattr(load(tmp_path / "mended.py", header + source), name)


def in_python(name):
    return getattr(thirty, name).py_func(*copy.deepcopy(ARGUMENTS[name]))


def test_a_ref_is_the_whole_fix(x64):
    x = jax.new_ref(jax.numpy.array(*ARGUMENTS["bubblesort"]))
    thirty.bubblesort(x)
    same(x[...], np.sort(*ARGUMENTS["bubblesort"]))


def test_a_copy_is_the_whole_fix(tmp_path, x64):
    k = mended(tmp_path, "bubblesort", ("    N =", "    X = X.copy()\n    N ="))
    same(jax.jit(k)(*ARGUMENTS["bubblesort"]), in_python("bubblesort"))


def test_an_out_parameter_is_copied_and_returned(tmp_path, x64):
    edits = ("out):\n", "out):\n    out = out.copy()\n"), ("= acc\n", "= acc\n    return out\n")
    k = mended(tmp_path, "smooth_into", *edits)
    x, out = copy.deepcopy(ARGUMENTS["smooth_into"])
    got = jax.jit(k)(x, out).block_until_ready()
    thirty.smooth_into.py_func(x, out)
    same(got, out, rtol=1e-12)


WITH_A_COUNT = {
    "keep_above": [("out[:count]", "out, count")],
    "local_maxima": [
        ("peaks = []", "peaks, count = np.zeros(len(x), int), 0"),
        ("peaks.append(i)", "peaks[count] = i; count += 1"),
        ("np.array(peaks)", "peaks, count"),
    ],
}


@pytest.mark.parametrize("name", WITH_A_COUNT)
def test_a_count_is_returned_beside_the_array(tmp_path, name, x64):
    found, count = mended(tmp_path, name, *WITH_A_COUNT[name])(*ARGUMENTS[name])
    same(found[:count], in_python(name))


def test_nonzero_takes_a_size(tmp_path, x64):
    with pytest.raises(loopax.KernelError, match=r"Fix: .*jnp\.nonzero and its kin pad to `size=n`"):
        jax.eval_shape(lambda: loopax.kernel(thirty.primes_up_to, static_argnames="n")(30))
    edit = "np.nonzero(sieve)[0]", "jnp.nonzero(sieve, size=n)[0], sieve.sum()"
    found, count = loopax.kernel(mended(tmp_path, "primes_up_to", edit), static_argnames="n")(30)
    same(found[:count], in_python("primes_up_to"))


def test_random_numbers_come_from_a_key(tmp_path, x64):
    draw = "key, new = jax.random.split(key); x, y = jax.random.uniform(new, (2,))"
    edits = (
        ("(n):\n    hits", "(n, key):\n    hits"),
        ("x = random.random()", draw),
        ("y = np.random.rand()", ""),
    )
    assert abs(mended(tmp_path, "monte_carlo_pi", *edits)(10_000, jax.random.key(0)) - np.pi) < 0.1
