"""Comprehensions, and expressions that are long or deep."""

import jax
import numpy as np
import pytest
from support.oracles import fails, load, same

import loopax


@loopax.kernel
def total(values):
    s = 0
    for v in values:
        s += v
    return s


def test_each_copy_of_a_loop_has_its_own_types():
    @loopax.kernel
    def k(x, n):
        nested = 0
        for _ in range(2):
            nested += [total(v) for v in (x, n)][1]
        return (
            [total(v) for v in (x, n)][1],
            [sum(v) for v in (x, n)][1],
            tuple(max(v) for v in (x, n))[1],
            [total(v) for pair in ((x, x), (x, n)) for v in pair][3],
            sum(np.int32(total(v)) for v in (x, n)),
            nested,
        )

    args = np.float32([1, 2]), np.int32([2**24 + 1, 1, 1])
    same(k(*args), k.py_func(*args))
    assert {x.dtype for x in k(*args)} == {np.dtype(np.int32)}


@pytest.mark.parametrize("start", [np.uint8(250), np.int8(120), np.int16(32760)])
def test_enumerate_counts_in_python_integers(start):
    @loopax.kernel
    def last(start):
        for i, _ in enumerate(np.zeros(20), start):  # noqa: B007
            pass
        return i

    assert last(start) == int(start) + 19
    with pytest.raises(loopax.KernelError, match="starts from an integer"):
        last(1.5)


def test_a_product_in_place_keeps_its_shape():
    @loopax.kernel
    def k(m, w):
        a = m.copy()
        a @= w
        return a

    @loopax.kernel
    def sliced(m, w, n):
        a = m.copy()
        a @= w[:, :n]
        return a

    m, w = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3) - 4
    same((k(m, w), k(m[0], w), sliced(m, w, 3)), (m @ w, m[0] @ w, m @ w))
    for args in ((m, w[:, :1]), (m, w[0]), (m[0], w[0]), (m, w[None])):
        with pytest.raises(loopax.KernelError, match="`@=` cannot store"):
            k(*args)
    with fails("from 3 to 1"):
        jax.block_until_ready(sliced(m, w, 1))


CHAINS = {
    "sum": " + ".join(["x[0]"] * 2000),
    "mixed": "x[0]" + " * x[0] - x[1] / 2" * 300,
    "bits": "n" + " ^ n + 1 | n & 3" * 200,
    "powers": "x[1] ** " + " ** ".join(["1"] * 300),
    "signs": "-" * 301 + "x[1]",
    "horner": "1 + x[0] * (" * 150 + "x[1]" + ")" * 150,
    "comparisons": " <= ".join(f"x[0] + {k}" for k in range(150)) + " < x[1]",
    "connectives": " and ".join(f"x[0] < {k}" for k in range(2, 300)),
    "choices": "".join(f"{k} if len(x) == {k} else " for k in range(300, 0, -1)) + "0",
    "arrays": " + ".join(["x"] * 300),
    "slices": "(" + " + ".join(["x[:n]"] * 300) + ").sum()",
    "index": "x[n" + " + n - 2" * 200 + "]",
}


@pytest.mark.parametrize("chain", CHAINS)
def test_long_chains_of_operators(tmp_path, chain):
    k = load(tmp_path / "user.py", f"@loopax.kernel\ndef k(x, n):\n    return {CHAINS[chain]}\n").k
    args = np.float32([1, 4, 9]), np.int32(2)
    same(k(*args), k.py_func(*args))


def test_a_chain_of_comparisons_stops_at_the_first_false_link():
    k = loopax.kernel(lambda x, i: 0 <= i < len(x) > x[i] > 0)
    assert jax.vmap(k, (None, 0))(np.int32([1, 5, 0]), np.arange(-1, 5)).tolist() == [0, 1, 0, 0, 0, 0]
