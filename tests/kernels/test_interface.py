"""Signatures, caching, `py_func` and `inspect`."""

import collections
import functools
import inspect
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.gpu_free import run_python
from support.oracles import agrees, same

import loopax

Point = collections.namedtuple("Point", "x y")


@loopax.kernel(static_argnames="size")
def spread(point, options, scale=2, *, size=2):
    """A docstring."""
    out = np.full(size, point.x * scale + options["shift"][1])
    return {"out": out, "point": Point(point.y, point.x), "nothing": None}


def test_pytrees_keywords_and_defaults():
    point, options = Point(1.0, 5), {"shift": [None, 10]}
    same(spread(point, options), {"out": np.full(2, 12), "point": Point(5, 1), "nothing": None})
    same(spread(size=3, options=options, point=point, scale=4)["out"], np.full(3, 14))
    assert (spread.__name__, spread.__doc__) == ("spread", "A docstring.")
    assert list(inspect.signature(spread).parameters) == ["point", "options", "scale", "size"]


def test_a_static_argument_of_a_grid():
    k = loopax.kernel(lambda i, size, x: np.full(size, i * x), static_argnames="size")
    assert loopax.grid(k, 2)(3, 5).tolist() == loopax.grid(k, 2)(x=5, size=3).tolist() == [[0] * 3, [5] * 3]


def test_eager_calls_do_not_compile_again(caplog):
    k, x = loopax.kernel(lambda i, x: x[i] * 2), jnp.arange(3.0)

    def calls():
        return k(1, x), jax.vmap(k, (0, None))(np.arange(2), x), loopax.grid(k, 3)(x), jax.grad(k, 1)(1, x)

    with jax.log_compiles():
        calls()
        assert "Compiling" in caplog.text
        caplog.clear()
        calls()
        assert "Compiling" not in caplog.text


def test_globals_are_read_when_traced():
    factor = 2
    k = loopax.kernel(lambda x: x * factor)
    factor = 3
    assert k(1) == 3
    factor = 4
    assert (k(1), k(1.0)) == (3, 4)


def test_py_func_runs_helpers_as_python():
    @loopax.kernel
    def fill(a, n):
        print("filling")
        a[0] = n**30

    @loopax.kernel
    def outer(n):
        a = np.zeros(1, object)
        fill(a, n)
        return a[0]

    assert outer.py_func(10) == 10**30


def test_inspect():
    @loopax.kernel
    def gather(x, order):
        total = 0.0
        for k in range(len(order)):
            total += x[order[k]] ** 2
        return total

    f, args = jax.vmap(gather, (None, 0)), (np.ones(5, np.float32), np.zeros((64, 3), np.int32))
    (cpu,), (cuda,) = (loopax.inspect(f, *args, platform=platform) for platform in ("cpu", "cuda"))
    assert (cpu.name, cpu.shape, cuda.lanes) == ("gather", (64,), 1)
    assert "loop" in cpu.ir and "define" in cpu.llvm and "loopax_run" in cpu.assembly
    assert ".entry loopax_gather" in cuda.assembly and "gather over (64,)" in str(cpu)
    (check,) = cpu.checks
    assert "IndexError" in check and "size 5" in check
    assert len(loopax.inspect(jax.value_and_grad(lambda x: f(x, args[1]).sum()), args[0])) == 2
    assert len(loopax.inspect(lambda x: jax.lax.map(lambda order: gather(x, order), args[1]), args[0])) == 1
    assert loopax.inspect(jnp.sin, 1.0) == ()


def test_needless_checks_are_removed():
    @loopax.kernel
    def safe(i, x, j):
        total = x[i] + x[i - 1] + x[(i + j) % len(x)] + x[min(max(j, 0), len(x) - 1)] + j // 3
        for k in range(len(x) - 2, i, -1):
            total += x[k + 1]
        if 0 <= j < len(x):
            total += x[j]
        return total

    assert loopax.inspect(loopax.grid(safe, 9), np.ones(9), np.int32(1))[0].checks == ()


def test_numba_functions(backend):
    numba = pytest.importorskip("numba")

    @numba.njit
    def square(x):
        return x * x

    @loopax.kernel
    @numba.njit(parallel=True)
    def norm(x):
        total = numba.float32(0)
        for i in numba.prange(x.shape[0]):
            total += square(x[i])
        return math.sqrt(total)

    assert jax.vmap(norm)(np.array([[3.0, 4], [5, 12]])).tolist() == [5, 13]


class Model:
    RATE = 3

    @staticmethod
    @loopax.kernel(
        on_error="nan",
    )
    def step(x: float, text: str = """
not indented""") -> float:  # fmt: skip
        # A comment.
        y: float = x * Model.RATE
        return y + len(text)

    @loopax.kernel(static_argnames="self")
    def method(self, x):
        return self.RATE * x


def test_kernels_in_a_class():
    assert (Model.step(2.0), Model().method(2)) == (19, 6)


def test_a_decorated_function_means_its_wrapper():
    def twice(f):
        @functools.wraps(f)
        def wrapper(x):
            return f(f(x))

        return wrapper

    agrees(loopax.kernel(twice(loopax.kernel(lambda x: x + 1))), np.arange(3))


def test_importing_and_decorating_start_no_back_end():
    script = "import loopax; loopax.grid(loopax.kernel(lambda i: i), 3); print('fine')"
    assert run_python("-W", "error", "-c", script, JAX_PLATFORMS="missing").strip() == "fine"


def test_pickling():
    assert pickle.loads(pickle.dumps(spread))(Point(1, 0), {"shift": [0, 1]})["out"].tolist() == [3, 3]


def test_jaxs_debugging_modes():
    k, x, i = loopax.kernel(lambda x, i: x[i] * 2 + i), np.ones((2, 2), np.float32), np.arange(2)
    with jax.checking_leaks(), jax.enable_checks(True), jax.numpy_dtype_promotion("strict"):
        same(jax.vmap(jax.grad(k))(x, i), 2 * np.eye(2))
    with jax.disable_jit():
        assert k(x[0], 1) == 3
