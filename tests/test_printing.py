"""`print` and `jax.debug.print` in kernels. The oracle is what Python prints."""

import dataclasses
import enum
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest
from support import backends
from support.gpu_free import run_python

import loopax
from loopax._src.runtime import direct

FAILURE = (jax.errors.JaxRuntimeError, ValueError)
X = np.float32([0.5, 3, 1.25, 9])


@pytest.fixture(autouse=True)
def no_failed_effect():
    """`effects_barrier` raises the failure of the last call with an effect, in whichever test that was."""
    succeed()
    yield
    succeed()


@jax.jit
def succeed():
    jax.debug.callback(list)


@pytest.fixture
def printed(capsys):
    def run(f, *args):
        jax.block_until_ready(f(*args))
        jax.effects_barrier()
        return capsys.readouterr().out

    return run


@loopax.kernel
def halve(x):
    steps = 0
    while x > 1:
        print("step", steps, "has", x)
        x, steps = x / 2, steps + 1
    return x * x


def halve_in_python(xs):
    return [halve.py_func(x) for x in xs]


def total(xs):
    return jax.vmap(halve)(xs).sum()


def scanned(xs):
    return jax.lax.scan(lambda sum_, x: (sum_ + halve(x), None), 0.0, xs)[0]


@backends.mostly("ptx")
def test_items_print_in_order_on_each_device(backend, printed):
    assert printed(jax.vmap(halve), X) == printed(halve_in_python, X) != ""
    np.testing.assert_array_equal(jax.vmap(halve)(X), halve_in_python(X))
    printed(list)


TRANSFORMS = {
    "hessian": jax.hessian(total),
    "unused result": jax.jit(lambda xs: (total(xs), 0)[1]),
    "checkpoint": jax.grad(jax.checkpoint(total)),
    "scan": jax.grad(scanned),
    "nested vmap": lambda xs: jax.vmap(jax.vmap(halve), 1)(xs.reshape(2, 2).T),
    "grid": loopax.grid(loopax.kernel(lambda i, xs: halve(xs[i])), 4),
    "in a JAX function in a kernel": jax.grad(loopax.kernel(jax.jit(total))),
    "a gradient in a kernel": loopax.kernel(lambda xs: jax.grad(total)(xs)),
}


@pytest.mark.parametrize(
    "f", [jax.grad(total), *(pytest.param(f, marks=pytest.mark.slow, id=k) for k, f in TRANSFORMS.items())]
)
def test_each_line_comes_once_under_a_transformation(f, printed):
    assert printed(f, X) == printed(halve_in_python, X)


def test_the_gradient_is_as_without_prints(printed):
    np.testing.assert_allclose(jax.grad(total)(X), 2 * X / np.float32([1, 16, 4, 256]))
    printed(list)


def look_up(table, i):
    print("before", i)
    x = table[i]
    print("after", x)
    return x


def test_lines_come_before_a_failure(capsys):
    with pytest.raises(FAILURE, match="IndexError"):
        jax.vmap(loopax.kernel(look_up), (None, 0))(X, np.int32([1, 7, 0])).block_until_ready()
    assert capsys.readouterr().out == "before 1\nafter 3.0\nbefore 7\n"


def test_other_items_go_on_if_failures_give_nan(printed):
    lenient = jax.vmap(loopax.kernel(look_up, on_error="nan"), (None, 0))
    assert printed(lenient, X, np.int32([1, 7, 0])) == "before 1\nafter 3.0\nbefore 7\nbefore 0\nafter 0.5\n"


class Mode(enum.Enum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass
class Point:
    x: float
    mode: Mode


def test_values_look_as_in_python(printed):
    @loopax.kernel
    def show(a, n):
        mode, found, tenth = Mode.HIGH if n > 1 else Mode.LOW, [], 0.1 if n else 0.2
        for k in range(n):
            found.append((k, a[k]))
        print(a, a[:n], a.reshape(2, 2).T, a > 1, a.astype(np.float16), a[1] * 1j, n > 0, tenth)
        print({"z": n + 1, "a": (a[0], None)}, found, mode, Point(a[1], mode), range(n), sep=" | ", end="!\n")
        print(f"{a[2]:8.3f} {n:>{n}} {a!r} {n=}", "%d of %s" % (n, a), "{:e}".format(a[0]))  # noqa: UP031, UP032
        print("-" * n + str(a[0]), *a[:2], a[1] * 2 + 1, "100%s {} %n \0 \N{SNOWMAN}")
        print()

    assert printed(show, X, 3) == printed(show.py_func, X, 3)


def test_an_array_is_printed_as_it_is_at_the_time(printed):
    @loopax.kernel
    def f(x):
        y = x * 2
        for i in range(len(x)):
            y[i] = i
            print(y[:40], y.sum())
        return y

    x = np.arange(40, dtype=np.float32)
    assert printed(f, x) == printed(f.py_func, x)
    assert [loop.reason for loop in loopax.inspect(f, x)[0].loops] == ["it prints"]


def report(x):
    print("got", x)


def doubled(x):
    report(x)
    return 2 * x


def test_a_plain_helper_prints_its_values(printed):
    k = loopax.kernel(lambda x: print(doubled(x).sum()))
    assert printed(k, X) == printed(k.py_func, X)


def test_jax_debug_print(printed):
    def step(total, x):
        jax.debug.print("{total} + {:.2f}", x, total=total, ordered=True)
        return total + x, None

    def f(xs):
        return jax.lax.scan(step, 0.0, xs)[0]

    @loopax.kernel
    def k(xs):
        jax.debug.print("{}", xs)
        return f(xs)

    assert printed(jax.grad(k), X) == f"{X}\n" + printed(f, X)


def test_wide_values_and_another_file(capsys):
    with jax.enable_x64():
        k = loopax.kernel(lambda x, n: print(x, n, file=sys.stderr) or jax.debug.print("{}", x))
        k(np.float64(1 + 2**-40), np.int64(2**40))
    jax.effects_barrier()
    assert capsys.readouterr() == (f"{1 + 2**-40}\n", f"{1 + 2**-40} {2**40}\n")


def test_a_format_that_fails_names_its_line():
    k = loopax.kernel(lambda x: print(f"{x:d}") or x)
    with pytest.raises(FAILURE, match=f"line {k.py_func.__code__.co_firstlineno},.*Unknown format code"):
        k(1.5).block_until_ready()


@pytest.mark.slow
def test_several_devices_print_each_line_once():
    script = """
import jax, numpy as np, loopax
jax.config.update("jax_num_cpu_devices", 2)
from test_printing import X, halve
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        for f in jax.vmap(halve), jax.shard_map(jax.vmap(halve), in_specs=jax.P("x"), out_specs=jax.P("x")):
            jax.jit(jax.grad(lambda x: f(x).sum()))(jax.device_put(X, jax.P("x"))).block_until_ready()
"""
    single = """
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))):
        each = jax.shard_map(lambda x: halve(x[1])[None], in_specs=jax.P("x"), out_specs=jax.P("x"))
        for f in each, lambda x: halve(x.min() + 2.5) + halve(x.max()):
            jax.jit(jax.grad(lambda x: f(x).sum()))(jax.device_put(X, jax.P("x"))).block_until_ready()
"""
    lines = run_python("-c", script + single).splitlines()
    assert (len(lines), len(set(lines))) == (4 * 7 + 4 * 6, 7)


def settle(x, steps, report):
    for step in range(steps):
        for _ in range(2000):
            x = np.sin(x) + 0.1
        jax.debug.callback(report, step)
    return x.sum()


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.grad, lambda f: jax.jit(jax.value_and_grad(f)), lambda f: jax.grad(jax.checkpoint(f))],
)
def test_one_item_prints_from_the_run_that_gives_its_value(transform):
    seen, k = [], loopax.kernel(settle)

    def report(step):
        seen.append(int(step))

    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(direct, "Printer", side_effect=AssertionError),
    ):
        found = jax.block_until_ready(transform(lambda x: k(x, 3, report))(X))
    assert seen == [0, 1, 2]
    np.testing.assert_allclose(
        jax.tree.leaves(found)[0], jax.tree.leaves(transform(loopax.kernel(quietly))(X))[0], rtol=1e-5
    )


def quietly(x):
    for _ in range(6000):
        x = np.sin(x) + 0.1
    return x.sum()


def test_the_maps_between_prints_keep_their_lanes_and_a_failure_repeats_no_line(capsys):
    @loopax.kernel
    def gather(table, picks):
        total = 0.0
        for row in picks:
            print("row", row[0])
            for i in range(len(row)):
                total += np.sin(table[row[i]])
        return total

    picks = np.zeros((3, 1000), np.int32)
    picks[:, 0], picks[1, [500, 501]] = range(3), (7, 8)
    assert loopax.inspect(gather, X, picks)[0].loops[1].lanes > 1
    with pytest.raises(FAILURE, match="index 7 is out"):
        gather(X, picks)
    assert capsys.readouterr().out == "row 0\nrow 1\n"


@pytest.mark.parametrize("error", [ZeroDivisionError("in the callback"), KeyboardInterrupt()])
def test_a_callback_that_raises_ends_the_run_and_leaves_the_array(error):
    def stop(step):
        if step == 2:
            raise error

    @loopax.kernel
    def count(cells):
        for step in range(2**30):
            cells[0] += 1
            jax.debug.callback(stop, step)

    cells, is_interrupt = jax.new_ref(np.zeros(1, np.float32)), isinstance(error, KeyboardInterrupt)
    with pytest.raises(
        KeyboardInterrupt if is_interrupt else FAILURE, match=None if is_interrupt else "in the callback"
    ):
        count(cells)
    assert cells[0] in (0, 1, 2, 3)


def test_a_callback_may_read_a_clock_and_fill_the_users_containers():
    stamps, values, last = [], [], {}

    @loopax.kernel
    def f(x):
        for k in range(len(x)):
            jax.debug.callback(lambda: stamps.append(time.monotonic()))
            jax.debug.callback(values.append, x[k])
            jax.debug.callback(lambda k: last.update(k=int(k)), k)
        return x.sum()

    f(X).block_until_ready()
    assert (len(stamps), values, last) == (4, list(X), {"k": 3})


def test_one_item_is_split_where_it_cannot_print_live(printed):
    with backends.use("ptx"):
        assert printed(jax.value_and_grad(halve), X[3]) == printed(halve.py_func, X[3])


def test_a_recursion_prints_live_and_a_numpy_argument_is_written(printed):
    def descend(cells, n):
        if n > 0:
            cells[n] += n
            descend(cells, n - 1)
            print(n, cells[n])

    found, expected = np.zeros(4), np.zeros(4)
    assert printed(loopax.kernel(descend), found, np.int32(3)) == printed(descend, expected, 3)
    assert found.tolist() == expected.tolist()
