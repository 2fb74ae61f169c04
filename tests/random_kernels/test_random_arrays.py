"""Random kernels of whole arrays against plain Python."""

import jax
import numpy as np
import pytest
from support import backends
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
