"""Random kernels against plain Python and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import reject
from jax.extend.core import jaxpr_as_fun
from support import backends
from support.programs import drawing, programs, running_on

ITEMS = 21  # a full group of lanes, and a part of one
IN_AXES = (0, 0, 0, 0, 0, None)


def each_item(kernel, arguments):
    """What Python gives for each item, or None where it raises."""
    *mapped, table = arguments
    for item in zip(*mapped, strict=True):
        try:
            # Compiled code may flush a subnormal, so a program that makes one has no single answer.
            with np.errstate(all="ignore", divide="raise", under="call", call=lambda *_: reject()):
                yield kernel.py_func(*item, table)
        except (IndexError, AssertionError, UnboundLocalError, FloatingPointError):
            yield None


def full_width(program):
    return {"lanes": 8 if program.seed % 5 else 16}  # 8 is two AVX2 registers of float64


def check_values(program):
    kernel, arguments = program.load(on_error="nan"), program.arguments(ITEMS, exact=True)
    expected = list(each_item(kernel, arguments))
    with running_on("scalar"):
        traced = jax.make_jaxpr(jax.vmap(kernel, IN_AXES))(*arguments)
    others = [name for name in backends.NAMES if name not in ("scalar", "simd") and program.seed % 16 == 0]
    for name in ("scalar", "simd", *others):
        with running_on(name, **(full_width(program) if name == "simd" else {})):
            results = jax.device_get(jax.jit(jaxpr_as_fun(traced))(*arguments))
        for position, result in enumerate(results):
            failed = np.full_like(result[0], np.nan if result.dtype.kind == "f" else 0)
            wanted = [failed if item is None else item[position] for item in expected]
            np.testing.assert_allclose(
                result, wanted, rtol=0, atol=1e-30, err_msg=f"{name}, result {position}"
            )


def check_derivatives(program):
    kernel = program.load()
    x, y, n, m, row, table = program.arguments(ITEMS, exact=False)
    point, rng = (x, y, row, table), np.random.default_rng(program.seed)

    def floats(results):
        return [results[position] for position in (0, 1, 4, 5)]

    def compiled(x, y, row, table, kernel=kernel):
        return floats(jax.vmap(kernel, IN_AXES)(x, y, n, m, row, table))

    def python(x, y, row, table):
        return [
            np.array(z) for z in floats(list(zip(*each_item(kernel, (x, y, n, m, row, table)), strict=True)))
        ]

    def like(arrays):
        return [rng.normal(size=z.shape) for z in arrays]

    def dot(xs, ys):
        return sum(jnp.vdot(p, q) for p, q in zip(xs, ys, strict=True))

    def agree(function, derivatives):
        """Compares with central differences, except at the kinks and jumps where two steps disagree."""

        def differences(step):
            ahead, behind = (
                function(*(p + h * d for p, d in zip(point, v, strict=True))) for h in (step, -step)
            )
            return [(np.asarray(p) - np.asarray(q)) / (2 * step) for p, q in zip(ahead, behind, strict=True)]

        for found, coarse, fine in zip(derivatives, differences(1e-5), differences(1e-6), strict=True):
            smooth = np.isclose(coarse, fine, rtol=1e-5, atol=1e-6)
            np.testing.assert_allclose(np.asarray(found)[smooth], fine[smooth], rtol=1e-4, atol=1e-5)

    values = python(*point)
    if not all((np.abs(value) < 1e3).all() for value in values):  # too large for finite differences
        return
    v, w = like(point), like(values)
    name = backends.NAMES[-1] if program.seed % 16 == 0 else "scalar" if program.seed % 4 == 1 else "simd"
    with running_on(name, **(full_width(program) if name == "simd" else {})):
        gradient = jax.jit(jax.grad(lambda *point: dot(compiled(*point), w), argnums=(0, 1, 2, 3)))
        tangents = jax.jit(lambda *point: jax.jvp(compiled, point, tuple(v))[1])(*point)
        agree(python, tangents)
        inner = [sum(map(np.vdot, *pair)) for pair in ((tangents, w), (gradient(*point), v))]
        np.testing.assert_allclose(*inner, rtol=1e-8, atol=1e-8)
        if program.seed % 2:  # every loop is checkpointed, which may reorder only the sum over the items
            frugal = program.load(tape_bytes=1)
            both = jax.value_and_grad(lambda *point: dot(compiled(*point, frugal), w), (0, 1, 2, 3))
            value, found = jax.jit(both)(*point)
            np.testing.assert_allclose(value, dot(values, w), rtol=1e-7, atol=1e-7)
            for got, want, tolerance in zip(found, gradient(*point), (0, 0, 0, 1e-12), strict=True):
                np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        if program.seed % 7 < 4:
            second = jax.jit(lambda *point: jax.jvp(gradient, point, tuple(v))[1])
        else:
            second = jax.jit(jax.grad(lambda *point: dot(gradient(*point), v), argnums=(0, 1, 2, 3)))
        agree(gradient, second(*point))


@drawing(25, programs(exact=True))
def test_values_equal_python(program):
    with jax.enable_x64():
        check_values(program)


@drawing(8, programs(exact=False))
def test_derivatives_equal_finite_differences(program):
    with jax.enable_x64():
        check_derivatives(program)
