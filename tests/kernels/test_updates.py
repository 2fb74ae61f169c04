"""An update reaches every name that it reaches in Python, or the user is told."""

import functools
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import load, same

import loopax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HELPERS = """
import jax.numpy as jnp

TABLE = np.ones(3, np.float32)

@loopax.kernel
def center(a):
    a -= a.mean()

@loopax.kernel
def centered(a):
    a -= a.mean()
    return a

def plain_center(a):
    a -= a.mean()

def first(m):
    return m[0]

def doubled(a):
    return a * 2

def plain_centered(a):
    a -= a.mean()
    return jnp.abs(a)
"""
ARGS = np.float32([1, 2, 6]), np.float32([[1, 3], [2, 6]]), np.int32(2)


def define(tmp_path, body):
    source = f"{HELPERS}\n@loopax.kernel\ndef f(x, m, n):\n{textwrap.indent(body, '  ')}\n"
    return load(tmp_path / "user.py", source).f


@pytest.mark.parametrize(
    "body",
    [
        "for row in m:\n  row /= row.sum()\nreturn m",
        "center(x)\nreturn x[0]",
        "plain_center(x)\nreturn x[0]",
        "y = x\ny *= 2\nreturn x",
        "y = x[1:n + 1]\ny *= 2\nreturn x",
        "y = m.T[0]\ny *= 2\nreturn m[1]",
        "x += 1\ny = x\ny *= 2\nreturn x",
        "for _ in range(n):\n  x += 1\ny = x\ny *= 2\nreturn x",
        "y = x if n else TABLE\ny *= 2\nreturn x",
        "y = (TABLE, x)[n - 1]\ny *= 2\nreturn x",
        "y = TABLE\ny *= 2\nreturn TABLE[n]",
        "both = {'x': x}\nx *= 2\nreturn both",
        "y = TABLE\ny *= 2\nreturn TABLE + y",
        "y = x\nfor _ in range(n):\n  y += 1\nreturn x",
        "def first():\n  return x[0]\ny = x\ny *= 2\nreturn first()",
        "row = first(m[::-1])\nrow += 1\nreturn m",
        "[center(row) for row in m]\nreturn m",
    ],
)
def test_a_lost_update_is_refused(tmp_path, body):
    with pytest.raises(loopax.KernelError, match=r"would also reach `\w+`.*it is lost"):
        define(tmp_path, body)(*map(jnp.array, ARGS))


@pytest.mark.parametrize(
    "body",
    [
        "y = x\ny *= 2\nreturn x + y",
        "return centered(x) + x",
        "return x, plain_centered(x)",
        "s = 0.0\nfor _ in range(n):\n  s += x[0]\n  y = x\n  y += 1\n  s += y[0]\nreturn s",
        "while centered(x)[0] > 0:\n  n += 1\nreturn n",
    ],
)
def test_an_update_that_another_name_misses_is_warned_of(tmp_path, body):
    with pytest.warns(UserWarning, match="would also reach `x`") as caught:
        jax.eval_shape(define(tmp_path, body), *ARGS)
    assert [warning.filename for warning in caught] == [str(tmp_path / "user.py")]


@pytest.mark.parametrize(
    "body",
    [
        "x += 1\nreturn x",
        "y = x\ny *= 2\nreturn y / len(x) + x.shape[0]",
        "x = centered(x)\nreturn x",
        "x = plain_centered(x)\nreturn x",
        "y = x\nif n:\n  y += 1\n  return y\nreturn x",
        "y = x\ny += 1\nx = m[0]\nreturn x, y",
        "p, v = m\nfor _ in range(n):\n  v -= p\n  p += v\nreturn p, v",
        "even, odd = x[::2], x[1::2]\neven += odd\nreturn even, odd",
        "s = 0.0\nfor row in m:\n  row /= row.sum()\n  s += row[0]\nreturn s",
        "old = new = jnp.abs(x)\nfor _ in range(n):\n  new += 1\nreturn new - old",
        "y = jnp.abs(x)\nplain_center(y)\nreturn y",
        "m = m.copy()\nrow = first(m)\nrow += 1\nm *= 2\nreturn m, row",
        "row = first(m[:, None] * 1)\nsame = doubled(row)\nrow = same\nrow += 1\nreturn same",
        "y = doubled(x)\nplain_center(y)\nreturn y",
        "y = doubled(x)\ny += 1\nreturn x, y",
        "m = m.copy()\nfor row in m:\n  row /= row.sum()\nreturn m",
    ],
)
def test_an_update_that_nothing_misses_is_silent(tmp_path, body):
    f = define(tmp_path, body)
    given, pythons = ([np.copy(x) for x in ARGS] for _ in range(2))
    want = f.py_func(*pythons)
    same((f(*map(jnp.array, ARGS)), f(*given), given), (want, want, pythons))


def add_into(a, b):
    a += b


def through_views(state, b):
    for row in state["m"]:
        add_into(row[1:], b[0])
    return jnp.sin(b)


class Scaler:
    def __call__(self, a):
        a *= 3

    def halve(self, a):
        a /= 2


def test_an_undecorated_helper_updates_a_local():
    scale, add_one = Scaler(), functools.partial(add_into, b=1)

    @loopax.kernel
    def k(x, n):
        a, m = np.zeros(3, np.float32), np.ones((2, 3), np.float32)
        for _ in range(n):
            add_into(a, x)
        through_views({"m": m}, x)
        scale(a)
        scale.halve(m[1])
        add_one(a[::2])
        return a, m

    x = np.float32([1, 2, 6])
    same(k(x, 2), k.py_func(x, 2))
    assert jax.grad(lambda x: k(x, 2)[0].sum())(x).tolist() == [6, 6, 6]


def test_a_helper_that_only_jax_can_trace_cannot_update():
    def helper(a):
        a += 1
        with jax.named_scope("helper"):
            return a * 2

    with pytest.raises(loopax.KernelError, match="`helper` changes an array that it is given"):
        loopax.kernel(lambda x: helper(x.copy()))(np.ones(1))


@pytest.mark.parametrize(
    ("start", "step", "x", "want"),
    [
        ("0", "s += v", np.uint8([200, 100, 50]), 94),
        ("0", "s = s + v", np.int16([30000, 30000]), -5536),
        ("1", "s *= v", np.uint8([16, 17]), 16),
        ("0.0", "s += v * v", np.int8([100, 90]), -76),
        ("0.0", "s += abs(v - x[0])", np.uint8([2, 1]), 255),
    ],
)
def test_a_total_of_narrow_integers_warns(tmp_path, start, step, x, want):
    f = define(tmp_path, f"s = {start}\nfor v in x:\n  {step}\nreturn s")
    with pytest.warns(UserWarning, match=rf"{x.dtype}.*can wrap.*Fix"):
        assert f(x, 0, 0) == want


def test_the_built_in_sum_of_narrow_integers_warns():
    with pytest.warns(UserWarning, match="can wrap"):
        assert loopax.kernel(lambda x: sum(x))(np.uint8([200, 100])) == 44


@pytest.mark.parametrize(
    ("start", "step", "want"),
    [("0", "s += int(v)", 350), ("0.0", "s += v", 350), ("np.uint8(0)", "s += v", 94), ("0", "s ^= v", 158)],
)
def test_other_totals_are_silent(tmp_path, start, step, want):
    f = define(tmp_path, f"s = {start}\nfor v in x:\n  {step}\nreturn s")
    assert f(np.uint8([200, 100, 50]), 0, 0) == want
