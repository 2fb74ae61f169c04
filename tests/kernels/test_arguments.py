"""What `jax.jit` would hide of an argument: a dict's order, and the width of an integer."""

import collections
import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import same

import loopax

WIDE = np.array([5_000_000_000, 705_032_704])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    inside: dict


@loopax.kernel
def difference(parameters):
    first, second = parameters.values()
    return first - second


def test_a_dict_keeps_its_order():
    @loopax.kernel
    def nested(boxes):
        return difference(boxes["z"][0].inside) * 10 + len(boxes)

    for pairs in ([("a", 1.0), ("b", 4.0)], [("b", 4.0), ("a", 1.0)], [(2, 1.0), (1, 4.0)]):
        for given in (dict(pairs), collections.defaultdict(float, pairs)):
            assert difference(given) == difference.py_func(given)
            assert jax.jit(lambda given=given: difference(given))() == difference.py_func(given)
        boxes = {"z": [Box(dict(pairs))]}
        assert nested(boxes) == nested.py_func(boxes)
    assert jax.grad(lambda x: difference({"rate": 2.0, "decay": x}))(1.0) == -1
    scaled = loopax.kernel(lambda i, parameters: i * difference(parameters))
    assert loopax.grid(scaled, 2)({"rate": 1.0, "decay": 3.0}).tolist() == [0, -2]


def test_so_do_keywords_and_results():
    k = loopax.kernel(lambda **parameters: difference(parameters))
    assert (k(rate=1.0, decay=3.0), k(decay=3.0, rate=1.0)) == (-2, 2)
    both = loopax.kernel(lambda x: {"z": x, "a": {"y": x + 1, "b": x + 2}})
    for _ in range(2):  # the second call is dispatched by C++
        assert [*both(1.0), *both(1.0)["a"]] == ["z", "a", "y", "b"]
    same(jax.vmap(both)(np.ones(1))["a"], {"y": np.array([2]), "b": np.array([3])})
    summed = loopax.grid(both, 3, sum={"a": {"b": True, "y": False}, "z": False})()
    same(summed, {"z": np.arange(3), "a": {"y": np.arange(1, 4), "b": 9}})


@pytest.mark.parametrize(
    "wide",
    [WIDE, -WIDE, np.array([-1, 2**31]), np.array([2**32, 1], np.uint64), WIDE[0], np.array(2**31), 2**31],
)
def test_an_integer_that_would_be_cut_raises(wide):
    k = loopax.kernel(lambda x: np.sum(x[0] == 0))
    item = loopax.grid(loopax.kernel(lambda i, *, x: np.sum(x == i)), 2)
    calls = [lambda x: k((x,)), lambda x: k({0: x, 1: "static"}), lambda x: item(x=x), loopax.on_cpu(jnp.sum)]
    with jax.enable_x64(False):
        for call in calls:
            call(wide * 0)  # so that JAX has the trace at hand
            with pytest.raises(OverflowError):
                call(wide)
        with pytest.raises(OverflowError):
            jax.jit(lambda: k((wide,)))()


def test_integers_that_fit_pass():
    k = loopax.kernel(lambda x: (x[0], x[1]))
    with jax.enable_x64(False):
        same(k(np.array([-(2**31), 2**31 - 1])), (-(2**31), 2**31 - 1))
        same(k(np.array([0, 2**32 - 1], np.uint64)), (0, 2**32 - 1))
        assert loopax.kernel(lambda x: len(x))(np.zeros(0, int)) == 0
    with jax.enable_x64():
        same(k(WIDE), tuple(WIDE))


def test_foreign_calls_check_too():
    numba = pytest.importorskip("numba")
    ptx = ".version 6.3\n.target sm_75\n.address_size 64\n.entry k(.param .u64 x, .param .u64 y) { ret; }"
    with jax.enable_x64(False):
        with pytest.raises(OverflowError, match="5000000000"):
            loopax.numba_call(numba.njit(lambda x: x[0]), np.int32(0), WIDE)
        with pytest.raises(OverflowError, match="5000000000"):
            loopax.kernel_call(ptx, "k", np.int32(0), WIDE)


@pytest.mark.parametrize("extra", [2, np.arange(3), {"b": 1.0, "a": 2.0}, "text"])
def test_a_second_call_is_dispatched_by_cpp(extra):
    k, x, seen = loopax.kernel(lambda x, _: x + 1), np.ones(3), set()
    k(x, extra)
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
    try:
        k(x, extra)
    finally:
        sys.setprofile(None)
    assert "__call__" in seen and "cache_miss" not in seen
    assert ("_call_with_care" in seen) == isinstance(extra, dict | str)


@pytest.mark.parametrize("is_wide", [False, True])
def test_python_numbers_travel_together(is_wide, monkeypatch):
    def f(a, x, n, b, m):
        return a * x + b, n * m, np.copysign(1.0, b)

    k, x, made, frombuffer = loopax.kernel(f), np.float16([1, 2]), [], np.frombuffer
    with jax.enable_x64(is_wide):
        k(0.5, x, 1, 1.0, 1)
        monkeypatch.setattr(np, "frombuffer", lambda *args: made.append(args) or frombuffer(*args))
        for args in ((0.5, x, -3, -0.0, 7), (0.25, x, 2**31 - 1, 1.5, 1)):
            assert k(*args)[0].dtype == np.float16
            same(k(*args)[1:], f(*args)[1:])
            same(k(*args), jax.jit(k)(*args))
        assert len(made) >= 6
        with pytest.raises(OverflowError):
            k(0.5, x, 2**63, 1.0, 1)
