"""Arguments that become static by themselves."""

import collections
import dataclasses
import enum
import functools
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import same

import loopax
from loopax._src import frontend


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


def test_only_the_integers_that_set_a_shape(monkeypatch):
    traces, trace = [], frontend.trace
    monkeypatch.setattr(frontend, "trace", lambda *args: traces.append(1) or trace(*args))

    @loopax.kernel
    def ramp(start, sizes, *, step):
        return start + step * np.arange(sizes["n"]) + sizes["offset"]

    def check(start, n, step):
        args = start, {"n": n, "offset": step}
        same(ramp(*args, step=step), ramp.py_func(*args, step=step))
        count = len(traces)
        traces.clear()
        return count

    assert check(1, 3, 2) > 0
    assert check(5, 3, 7) == 0
    assert check(5, 4, 7) == 1
    check(5, jnp.int32(2), 7)
    with pytest.raises(loopax.KernelError, match="static"):
        jax.jit(lambda n: ramp(1, {"n": n, "offset": 0}, step=1))(3)


def test_the_size_of_a_local_makes_nothing_static():
    @loopax.kernel
    def table(x, rows, *, columns):
        a = np.zeros((rows + 1, columns), np.float32)
        a[rows, 2] = x[0]
        return a.sum()

    for rows, columns in [(3000, 1000), (5, 7), (np.int32(2**20), 3)]:
        assert table(np.ones(1), rows, columns=columns) == 1
        (launch,) = jax.make_jaxpr(lambda x: table(x, rows, columns=columns))(np.ones(1)).eqns  # noqa: B023
        assert len(launch.invars) == 3


def test_an_integer_that_sets_no_shape_is_not_compiled_for_each_value():
    def noise(key, n):
        return jax.random.normal(key, (n,)).sum()

    key = jax.random.key(0)
    with pytest.raises(loopax.KernelError, match="static_argnames='n'"):
        loopax.kernel(noise)(key, 5)
    same(loopax.kernel(noise, static_argnames="n")(key, 5), noise(key, 5), 1e-5)
    assert loopax.kernel(lambda key, n: jax.random.normal(key, (n // 2,)))(key, 4).shape == (2,)
    assert loopax.kernel(lambda x, axis: np.cumsum(x, axis))(np.ones((2, 2)), 1)[0, 1] == 2


def test_strings_functions_and_enums():
    @loopax.kernel(static_argnames="options")
    def k(i, x, options, f, side, dtype=float):
        y = f(x[i]) if options == ("plain", 1) else x[i]
        return np.full(1, -y if side[0] is Side.LEFT and side[1] == "flip" else y, dtype)

    x = np.float32([4, 9])
    for rest in [(math.sqrt, (Side.LEFT, "flip")), (lambda v: v + 1, (Side.RIGHT, "flip"), np.int32)]:
        want = np.stack([k.py_func(i, x, ("plain", 1), *rest) for i in range(2)])
        same(loopax.grid(k, 2)(x, ("plain", 1), *rest), want)
    same(jax.grad(lambda x: k(0, x, ("plain", 1), math.sqrt, (Side.LEFT, ""))[0])(x), np.array([0.25, 0]))


def test_an_object_that_can_change_is_not_static():
    class Settings:
        scale = 2

    k, settings = loopax.kernel(lambda x, settings: x * settings.scale), Settings()
    assert k(1.0, settings) == 2
    Settings.scale = 3
    assert k(1.0, settings) == 3
    settings.scale = 4
    assert k(1.0, settings) == 4


def test_a_numpy_generator_is_refused():
    with pytest.raises(loopax.KernelError, match=r"jax\.random"):
        loopax.kernel(lambda x, rng: x * rng.normal())(1.0, np.random.default_rng(0))


def test_parameters_may_have_the_names_of_a_wrappers():
    assert loopax.kernel(lambda self, args, kwargs: self + args * kwargs)(self=1, args=2, kwargs=3) == 7


def test_a_module():
    k = loopax.kernel(lambda x, xp: xp.sqrt(x))
    assert [k(4.0, xp) for xp in (np, math, jnp)] == [2, 2, 2]


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


def describe(x):
    """A number for each of 0.0, -0.0, 1, 1.0 and True."""
    return math.copysign(1, x) + 10 * isinstance(x, int) + 100 * isinstance(x, bool)


@pytest.mark.parametrize(
    ("wrap", "unwrap", "names"),
    [
        (lambda x: x, lambda x: x, "s"),
        (lambda x: ("a", (x,)), lambda x: x[1][0], "s"),
        (Frozen, lambda x: x.value, "s"),
        (Frozen, lambda x: x.value, ()),
    ],
)
def test_numbers_that_are_only_equal_are_told_apart(wrap, unwrap, names):
    k = loopax.kernel(lambda s: describe(unwrap(s)), static_argnames=names)
    for x in (1, True, 1.0, 0, 0.0, -0.0, 0.0, True):
        assert k(wrap(x)) == describe(x)


class Model:
    offset = 0.0

    def __init__(self):
        self.rate, self.table, self.inner = 2.0, np.ones(2), Slotted()
        self.itself, self.lock, self.recent = self, threading.Lock(), collections.deque([0.0])

    def __call__(self, x):
        return self.rate * x + self.table[1] + self.inner.items[0] + self.offset

    def apply(self, x):
        return self(x)


class Slotted:
    __slots__ = ("items",)

    def __init__(self):
        self.items = [0.0]


@dataclasses.dataclass(unsafe_hash=True)
class Holder:
    model: Model

    def __call__(self, x):
        return self.model(x)


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.apply, lambda m: functools.partial(Model.apply, m), Holder]
)
def test_a_change_inside_a_static_argument_is_seen(wrap, monkeypatch, caplog):
    model, k = Model(), loopax.kernel(lambda g, x: g(x))
    given = wrap(model)
    for change in (
        lambda: None,
        lambda: setattr(model, "rate", 3.0),
        lambda: model.table.fill(5),
        lambda: model.inner.items.insert(0, 7.0),
        lambda: monkeypatch.setattr(Model, "offset", 11.0),
    ):
        change()
        assert k(given, 1.0) == model(1.0)
    with jax.log_compiles():
        k(given, 2.0), k(wrap(model), 2.0)
    assert "Compiling" not in caplog.text


def test_state_that_cannot_be_seen_is_refused():
    model = Model()
    model.stream = memoryview(b"")
    with pytest.raises(loopax.KernelError, match=r"(?s)`Model.apply` holds a memoryview.*static_argnames"):
        loopax.kernel(lambda g, x: g(x))(model.apply, 1.0)
    assert loopax.kernel(lambda g, x: g(x), static_argnames="g")(model.apply, 1.0) == 3
