"""Random kernels of whole arrays: values against plain Python, and gradients against tangents."""

import functools

import jax
import numpy as np
import pytest
from support import backends
from support.oracles import same
from support.programs import drawing, running_on

pytest.importorskip("numba")
from support.array_programs import array_programs, in_python

ITEMS = 11


def check(program):
    kernel, arguments = program.text.load(), program.arguments(ITEMS)
    items = list(zip(*arguments, strict=True))
    expected = [in_python(kernel.py_func, *item) for item in items]
    # One item alone is scheduled differently from a batch, so the programs take turns.
    name = ("simd", "simd", "alone", backends.NAMES[-1])[program.text.seed % 4]
    if name == "alone":
        with running_on("simd"):
            results = [kernel(*item) for item in items]
    else:
        with running_on(name):
            results = zip(*jax.device_get(jax.vmap(kernel)(*arguments)), strict=True)
    for item, (got, want) in enumerate(zip(results, expected, strict=True)):
        for position, pair in enumerate(zip(got, want, strict=True) if want else ()):
            where = f"{name}, item {item}, result {position}"
            np.testing.assert_array_equal(*pair, strict=True, err_msg=where)


@drawing(8, array_programs())
def test_values_equal_python(program):
    with jax.enable_x64():
        check(program)


def check_gradients(program):
    arguments, rng = program.arguments(ITEMS), np.random.default_rng(program.text.seed)
    point = {k: x for k, x in enumerate(arguments) if x.dtype.kind == "f"}
    kernel, is_alone = program.text.load(), program.text.seed % 2
    if not point or not all(in_python(kernel.py_func, *item) for item in zip(*arguments, strict=True)):
        return

    def floats(kernel, point):
        given = [point.get(k, x) for k, x in enumerate(arguments)]
        results = kernel(*(x[0] for x in given)) if is_alone else jax.vmap(kernel)(*given)
        return [y for y in results if y.dtype.kind == "f"]

    def like(tree):
        return jax.tree.map(lambda x: rng.integers(-2, 3, x.shape).astype(x.dtype), tree)

    def gradient(kernel):
        def both(point):
            values, pull = jax.vjp(functools.partial(floats, kernel), point)
            return values, pull(w)[0]

        values, found = jax.jit(both)(point)
        same(values, expected)
        return found

    def terms(xs, ys):
        return np.concatenate([[0], *(np.ravel(np.float64(x) * y) for x, y in zip(xs, ys, strict=True))])

    with running_on(backends.NAMES[-1] if program.text.seed % 8 == 1 else "simd"):
        v = like(point)
        expected, tangents = jax.jit(lambda x: jax.jvp(functools.partial(floats, kernel), [x], [v]))(point)
        w = like(tangents)
        found = gradient(kernel)
        forwards, backwards = terms(tangents, w), terms(found.values(), v.values())
        np.testing.assert_allclose(backwards.sum(), forwards.sum(), atol=1e-5 * abs(backwards).sum())
        same(gradient(program.text.load(tape_bytes=1)), found)


@drawing(3, array_programs())
def test_gradients_are_the_transpose_of_tangents_whatever_the_budget(program):
    with jax.enable_x64():
        check_gradients(program)
