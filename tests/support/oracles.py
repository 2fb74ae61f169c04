"""What a kernel's results are compared with: plain Python, and finite differences."""

import contextlib
import importlib.util
import textwrap

import jax
import numpy as np
import pytest

import loopax


def same(got, want, rtol=0.0, atol=0.0):
    """Compares two pytrees. With no tolerance, leaves must be equal, with NaN equal to NaN."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        x, y, where = np.asarray(x), np.asarray(y), f"at result{jax.tree_util.keystr(path)}"
        assert x.shape == y.shape, where
        if (rtol or atol) and x.dtype.kind == "f":
            np.testing.assert_allclose(x, y, rtol=rtol, atol=atol, err_msg=where)
        else:
            np.testing.assert_array_equal(x, y, err_msg=where)


def stack(items):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


def in_python(k, *args, in_axes=0):
    """What `jax.vmap(k, in_axes)(*args)` means: a Python loop over `k.py_func`."""
    axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    with np.errstate(all="ignore"):
        return stack(
            k.py_func(*(x if axis is None else np.take(x, i, axis) for x, axis in pairs)) for i in range(size)
        )


def agrees(k, *args, in_axes=0, rtol=0.0, atol=0.0):
    """Checks the mapped kernel against plain Python, and gives its results."""
    got = jax.vmap(k, in_axes)(*args)
    same(got, in_python(k, *args, in_axes=in_axes), rtol, atol)
    return got


def check_derivatives(k, *args, rtol=1e-5):
    """Checks the mapped kernel's value, jvp and vjp by its float64 arguments, against plain Python."""
    rng = np.random.default_rng(0)
    moving = [position for position, x in enumerate(args) if x.dtype == np.float64]
    xs = [args[position] for position in moving]
    directions = [rng.normal(size=x.shape) for x in xs]

    def with_floats(xs):
        given = dict(zip(moving, xs, strict=True))
        return [given.get(position, x) for position, x in enumerate(args)]

    def python(step):
        return in_python(k, *with_floats([x + step * v for x, v in zip(xs, directions, strict=True)]))

    def mapped(*xs):
        return jax.vmap(k)(*with_floats(xs))

    value = python(0.0)
    slope = jax.tree.map(lambda high, low: (high - low) / 2e-6, python(1e-6), python(-1e-6))
    weights = jax.tree.map(lambda y: rng.normal(size=y.shape), value)
    got, tangent, cotangents = jax.jit(
        lambda *xs: (*jax.jvp(mapped, xs, tuple(directions)), jax.vjp(mapped, *xs)[1](weights))
    )(*xs)
    same(got, value, 1e-10, 1e-12)
    same(tangent, slope, rtol, rtol)
    same(_dots(cotangents, directions), _dots(tangent, weights), 1e-9, 1e-9)


def _dots(xs, ys):
    """An inner product for each item."""
    products = (np.asarray(x) * y for x, y in zip(jax.tree.leaves(xs), jax.tree.leaves(ys), strict=True))
    return sum(product.reshape(len(product), -1).sum(axis=1) for product in products)


@contextlib.contextmanager
def fails(match=None):
    """Expects a failure at run time. Its class depends on whether JAX has run the program before."""
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match) as caught:
        yield caught


def load(path, source=None):
    """Imports the file `path`, after writing `source` (text, or exact bytes) to it."""
    if source is not None:
        header = "import math\nimport numpy as np\nimport loopax\n"
        path.write_bytes(source if isinstance(source, bytes) else (header + textwrap.dedent(source)).encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernel_of_rows(folder, rows):
    """One kernel for many expressions. `rows` names the parameters of each, and it takes a list for each."""
    lines = ["import cmath, jax", "import jax.numpy as jnp", "ROWS = []"]
    for row, names in rows.items():
        lines += ["@ROWS.append", "@loopax.kernel", f"def row({', '.join(names)}):", f"    return {row}"]
    kernels = load(folder / f"rows{len(list(folder.iterdir()))}.py", "\n".join(lines)).ROWS
    return loopax.kernel(lambda inputs: [k(*args) for k, args in zip(kernels, inputs, strict=True)])
