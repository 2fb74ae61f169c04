"""Each supported function, called in a kernel, against JAX outside one: for value and for gradient."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special
from support import backends, gpu_free

import loopax
from loopax._src.base import settings
from loopax._src.frontend import traced


def named(module, names, call):
    """The functions of `module` that it has in this version of JAX."""
    found = [(name, getattr(module, name)) for name in names.split() if hasattr(module, name)]
    return {name: lambda *args, f=f: call(f, *args) for name, f in found}


def positive_definite(a):
    return a @ a.conj().T + 2 * jnp.eye(len(a))


def fixed_point(x):
    return lax.scan(lambda c, y: (0.5 * c + jnp.sin(y), c * y), x[0], x, reverse=True)


# Each takes vectors x and y in (0.1, 0.9), a square matrix a, and integers i, some of them out of range.
GROUPS = {
    "unary": named(
        jnp,
        """sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp exp2 expm1 log log2 log10 log1p
        sqrt cbrt square reciprocal negative sinc deg2rad""",
        lambda f, x, y, a, i: f(x),
    ),
    "steps": named(
        jnp,
        "abs sign floor ceil round trunc isfinite isnan signbit nan_to_num modf",
        lambda f, x, y, a, i: f(9 * x - 4),
    )
    | named(lax, "round logistic", lambda f, x, y, a, i: (f(9 * x - 4), f(i + 0.5), f(x * 999 - 500))),
    "binary": named(
        jnp,
        """add subtract multiply divide power arctan2 hypot maximum minimum fmod remainder logaddexp copysign
        less greater_equal not_equal heaviside floor_divide""",
        lambda f, x, y, a, i: f(x, y),
    )
    | {
        "arccosh": lambda x, y, a, i: jnp.arccosh(x + 1),
        "powers": lambda x, y, a, i: (x**3, x**-2, lax.rsqrt(x), x**i, i**2),
        "clamp": lambda x, y, a, i: (jnp.clip(x, 0.3, y), lax.clamp(0.3, x, 0.6)),
        "nextafter": lambda x, y, a, i: jnp.nextafter(i + 0.5, 1.0) > i + 0.5,
        "frexp": lambda x, y, a, i: jnp.frexp(lax.stop_gradient(x)),
        "polyval": lambda x, y, a, i: jnp.polyval(y[:3], x),
    },
    "integers": named(
        lax,
        """div rem shift_left shift_right_logical shift_right_arithmetic bitwise_and bitwise_or bitwise_xor
        max min""",
        lambda f, x, y, a, i: (f(i, i[::-1]), f(i, i * 0)),
    )
    | named(lax, "clz population_count bitwise_not sign abs", lambda f, x, y, a, i: f(i))
    | named(jnp, "floor_divide mod gcd", lambda f, x, y, a, i: f(i, 3)),
    "reductions": named(
        jnp,
        "sum prod mean max min var std argmax argmin any all cumsum cumprod",
        lambda f, x, y, a, i: (f(x), f(a, axis=0)),
    )
    | named(lax, "cummax cummin cumlogsumexp", lambda f, x, y, a, i: f(x, reverse=True))
    | {
        "ties": lambda x, y, a, i: jnp.max(
            jnp.stack([x[0], 0.5 + (y[0] - lax.stop_gradient(y[0])), 0.5, 0.5])
        ),
        "reduce": lambda x, y, a, i: lax.reduce(i, 0, lambda p, q: p + q + p * q, (0,)),
    },
    "products": named(jnp, "dot vdot outer inner convolve correlate", lambda f, x, y, a, i: f(x, y))
    | {
        "matmul": lambda x, y, a, i: (a @ a, a @ x[: len(a)], jnp.trace(a)),
        "cross": lambda x, y, a, i: jnp.cross(x[:3], y[:3]),
        "einsum": lambda x, y, a, i: jnp.einsum("ij,kj,k->ik", a, a, x[: len(a)]),
        "vmap": lambda x, y, a, i: jax.vmap(jnp.dot)(a, a.T),
    },
    "shapes": named(jnp, "stack concatenate vstack column_stack", lambda f, x, y, a, i: f([x, y * 2, x]))
    | named(jnp, "transpose ravel flip tril triu diag diagonal unstack", lambda f, x, y, a, i: f(a))
    | {
        "reshape": lambda x, y, a, i: jnp.concatenate([a.T, a]).reshape(2, -1),
        "pad": lambda x, y, a, i: (jnp.pad(x, (1, 2)), lax.pad(x, y[0], [(-1, 1, 1)])),
        "tile": lambda x, y, a, i: (jnp.tile(x, 2), jnp.repeat(y, 2), jnp.diff(x), x[::-2]),
        "split": lambda x, y, a, i: jnp.split(x, [1, 3]),
        "where": lambda x, y, a, i: (jnp.where(x > y, x, y * y), lax.select_n(i % 3, x, y, x * y)),
        "creation": lambda x, y, a, i: jnp.eye(len(a)) * a + jnp.linspace(x[0], 1, len(a)),
    },
    "indexing": {
        "gather": lambda x, y, a, i: (x[i % 4 - 4], a[i[0] % 3], a[i % 3, i[::-1] % 3], a[:, i[:2] % 3]),
        "clamp": lambda x, y, a, i: (x.at[i].get(mode="clip"), lax.stop_gradient(x[i])),
        "fill": lambda x, y, a, i: x.at[i].get(mode="fill", fill_value=7.0),
        "along": lambda x, y, a, i: jnp.take_along_axis(a, jnp.abs(i[: len(a), None]) % len(a), 1),
        "window": lambda x, y, a, i: (lax.dynamic_slice(x, i[:1], (2,)), jnp.roll(x, i[1])),
        "update": lambda x, y, a, i: (lax.dynamic_update_slice(x, y[:2], i[:1]), a.at[i[1]].set(y[0])),
        "scatter": lambda x, y, a, i: (x.at[i].add(y), x.at[i].subtract(y, mode="clip"), x.at[i].max(y)),
        "scale": lambda x, y, a, i: (x.at[i[0]].multiply(y[0]), x.at[i].min(y)),
    },
    "sorting": {
        "sort": lambda x, y, a, i: (jnp.sort(x), jnp.argsort(i), jnp.sort(a, axis=0)),
        "top_k": lambda x, y, a, i: (lax.top_k(x, 2), lax.top_k(i, 3)),
        "search": lambda x, y, a, i: (jnp.searchsorted(jnp.cumsum(x), y), jnp.interp(y, jnp.cumsum(x), x)),
    },
    "nn": named(
        jax.nn,
        """relu relu6 sigmoid softplus silu gelu elu selu leaky_relu log_sigmoid hard_tanh mish softmax
        log_softmax logsumexp standardize""",
        lambda f, x, y, a, i: f(6 * x - 3),
    )
    | {"one_hot": lambda x, y, a, i: jax.nn.one_hot(i, 3)},
    "special": named(
        special,
        "erf erfc erfinv gammaln gamma digamma expit logit entr ndtr ndtri",
        lambda f, x, y, a, i: f(x[:2]),
    )
    | named(special, "xlogy xlog1py", lambda f, x, y, a, i: f(x[0], y[0]))
    | named(lax, "sinpi cospi", lambda f, x, y, a, i: f(9 * x))
    | {
        "polygamma": lambda x, y, a, i: special.polygamma(jnp.arange(3), x[:3]),
        "zeta": lambda x, y, a, i: special.zeta(3.0, x[0]),
    },
    "incomplete": named(special, "gammainc gammaincc betaln", lambda f, x, y, a, i: f(4 * x[0], 5 * y[0]))
    | named(special, "log_ndtr", lambda f, x, y, a, i: f(x[0]))
    | {"betainc": lambda x, y, a, i: special.betainc(2.0, 3.5, x[0])},
    "linalg": named(
        jnp.linalg, "norm det slogdet inv cholesky", lambda f, x, y, a, i: f(positive_definite(a))
    ),
    "solves": {
        "solve": lambda x, y, a, i: jnp.linalg.solve(jnp.roll(a + 3 * jnp.eye(len(a)), 1, 0), x[: len(a)]),
        "lu": lambda x, y, a, i: linalg.lu_solve(linalg.lu_factor(a + 3 * jnp.eye(3)[::-1]), x[:3]),
        "upper": lambda x, y, a, i: linalg.solve_triangular(positive_definite(a), x[: len(a)], trans=1),
        "right": lambda x, y, a, i: lax.linalg.triangular_solve(positive_definite(a), a[:2], lower=True),
    },
    "control": {
        "cond": lambda x, y, a, i: lax.cond(x[0] > y[0], lambda: (x * y, 1), lambda: (jnp.sin(x), 2)),
        "switch": lambda x, y, a, i: lax.switch(i[0], [jnp.sin, jnp.cos, jnp.exp], x),
        "fori": lambda x, y, a, i: lax.fori_loop(1, len(x), lambda k, z: z.at[k].add(z[k - 1] * y[k]), x),
        "swap": lambda x, y, a, i: lax.fori_loop(0, 3, lambda k, p: (p[1][::-1], p[0] * p[1]), (x, y)),
        "scan": lambda x, y, a, i: (fixed_point(x), lax.map(jnp.sin, a)),
        "grad": lambda x, y, a, i: jax.grad(lambda z: jnp.linalg.norm(z * y) ** 3)(x),
        "jacobian": lambda x, y, a, i: jax.jacfwd(lambda z: jnp.sin(z) * z[0])(x[:3]),
        "remat": lambda x, y, a, i: jax.checkpoint(jnp.sin)(x) * lax.stop_gradient(y),
    },
    "complex": named(
        jnp,
        "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh abs angle conj square reciprocal",
        lambda f, x, y, a, i: f(lax.complex(x[0] - 0.5, y[0])),
    ),
    "complex_arrays": {
        "arithmetic": lambda x, y, a, i: ((x + 1j * y) / (y - 2j) * x, (x[0] + 1j) ** (y[0] - 1j)),
        "folds": lambda x, y, a, i: (jnp.vdot(x + 1j, y * 1j), jnp.cumprod(x + 1j * y), (x * 1j)[i % 4]),
        "solve": lambda x, y, a, i: jnp.linalg.solve(a[:2, :2] + 2j * jnp.eye(2), x[:2] + 0j),
        "cholesky": lambda x, y, a, i: jnp.linalg.cholesky(positive_definite(a[:2, :2] + 1j * x[:2])),
    },
}

# Arrays of over 16 elements become loops.
SLOW_WHEN_LARGE = ("reductions", "shapes", "indexing", "sorting", "linalg")
LARGE = [
    *("products", "control"),
    *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_WHEN_LARGE),
]


def inputs(n, order):
    rng = np.random.default_rng(n)
    x, y = rng.uniform(0.1, 0.9, (2, 5, n)).astype(np.float32)
    a = rng.uniform(-1, 1, (5, order, order)).astype(np.float32)
    return x, y, a, rng.integers(-n - 2, n + 2, (5, n), dtype=np.int32)


def with_gradient(f):
    def weighed(*args):
        results = jax.vmap(f)(*args)
        leaves = [z.ravel() for z in jax.tree.leaves(results) if jnp.issubdtype(z.dtype, jnp.inexact)]
        z = jnp.concatenate([jnp.zeros(1), *leaves])
        return (z * jnp.exp(1j * jnp.arange(len(z)))).real.sum(), results

    return jax.grad(weighed, (0, 1, 2), has_aux=True)


@functools.cache
def versions(group):
    """All of a group at once, in a kernel and in plain JAX."""

    def everything(*args):
        return {name: f(*args) for name, f in GROUPS[group].items()}

    return with_gradient(loopax.kernel(jax.jit(everything))), with_gradient(everything)


def compare(group, args):
    quick = {"xla_backend_optimization_level": 0}
    found, expected = (jax.jit(f, compiler_options=quick)(*args) for f in versions(group))
    for (path, x), y in zip(
        jax.tree.leaves_with_path(found[::-1]), jax.tree.leaves(expected[::-1]), strict=True
    ):
        assert x.dtype == y.dtype, path
        tolerance = 2e-5 * np.abs(y).max() if jnp.issubdtype(y.dtype, jnp.inexact) else 0
        np.testing.assert_allclose(x, y, rtol=1e-4 if tolerance else 0, atol=tolerance, err_msg=str(path))


@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=[pytest.mark.slow] * (name == "incomplete")) for name in GROUPS]
)
def test_small_arrays(group):
    with backends.use("gpu" if "gpu" in backends.NAMES else "scalar"):
        compare(group, inputs(4, 3))


@pytest.mark.slow
@gpu_free.needs_ptxas
@pytest.mark.parametrize("group", GROUPS)
def test_the_cuda_code_assembles_and_runs(group):
    with settings.override(host=False):  # so few items might move to the host, and leave no PTX
        for launch in loopax.inspect(versions(group)[0], *inputs(4, 3), platform="cuda"):
            assert not launch.checks
            gpu_free.assemble(launch.assembly)
        with backends.use("ptx"):
            compare(group, inputs(4, 3))


@pytest.mark.parametrize("group", LARGE)
def test_large_arrays(group):
    with backends.use("simd"):
        compare(group, inputs(19, 5))


def test_large_arrays_without_gradients():
    def f(x, y, a, i):
        order = jnp.argsort(i)
        moved = jnp.pad(jnp.concatenate([x[order], y]), 1).at[i].add(y).reshape(4, 10).T
        return order, jnp.cumsum(moved, 1), moved.max(0), moved.argmin(), jnp.linalg.solve(a, x[:5])

    args = inputs(19, 5)
    expected = jax.jit(jax.vmap(f))(*args)
    for x, y in zip(jax.vmap(loopax.kernel(jax.jit(f)))(*args), expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3)


def documented(heading):
    """The names in the last column of the table under a heading."""
    text = (pathlib.Path(__file__).parents[2] / "docs" / "jax-functions.md").read_text()
    section = text.partition(f"## {heading}")[2].partition("\n## ")[0]
    return set(" ".join(re.findall(r"`([^`]+)` \|$", section, re.MULTILINE)).split())


def test_the_docs_list_exactly_what_is_supported():
    assert documented("Primitives") == set(filter(None, traced.RULES))
