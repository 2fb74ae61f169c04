"""`numba_call` of @njit functions."""

import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopax import numba_call

numba = pytest.importorskip("numba")

Shape = jax.ShapeDtypeStruct
RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
X = np.float32([1, 2, 3])


@numba.njit
def scale(x, factor):
    return x * factor


@numba.njit
def add_into(x, out, y):
    for i in range(len(x)):
        out[i] += x[i] + y[i]


class Refusal(Exception):
    pass


@numba.njit
def picky(x, mode):
    if mode == 1:
        raise Refusal("not\0today: 100% é")
    if mode == 2:
        raise KeyError(mode + 40)
    return x[: 6 // (mode - 3) ** 2 + 3]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_returned_and_filled_results(transform):
    assert transform(lambda x: numba_call(scale, x, x, 2.0))(X).tolist() == [2, 4, 6]
    add = transform(lambda x, y: numba_call(add_into, x, x, y, output_indices=[1]))
    for _ in range(3):
        assert add(X, 10 * X).tolist() == [11, 22, 33]


def test_a_pytree_of_results_of_any_layout():
    @numba.njit
    def parts(m, flag, start=1):
        return m.T, (m[::-1, start], m.size, None), np.zeros(2), not flag, m[:0]

    m = np.arange(6, dtype=np.float32).reshape(2, 3)
    expected = (m.T, {"a": m[::-1, 1], "b": np.int32(6)}, np.zeros(2, np.float32), np.True_, m[:0])
    jax.tree.map(np.testing.assert_array_equal, numba_call(parts, expected, m, False), expected)


def test_every_dtype_passes_as_an_array_and_as_a_scalar():
    dtypes = ["?", "i1", "u2", "i8", "u8", "f8", "c8", "c16"]
    values = [np.array(value).astype(dtype) for dtype in dtypes for value in (-3, [0, 7])]
    with jax.enable_x64():
        got = numba_call(numba.njit(lambda *args: args), values, *values)
    for result, value in zip(got, values, strict=True):
        np.testing.assert_array_equal(result, value, strict=True)


def test_several_outputs_and_one_of_no_dimensions():
    @numba.njit
    def split(count, x, negative):
        count[()] = len(x)
        for i in range(len(x)):
            negative[i] = -x[i]

    negative, count = numba_call(split, (X, np.int32(0)), X, output_indices=[2, 0])
    assert (negative.tolist(), count) == ([-1, -2, -3], 3)


def test_lists_dicts_and_linear_algebra():
    pytest.importorskip("scipy")

    @numba.njit
    def work(a, b):
        seen, distinct = {}, []
        for x in b:
            if x not in seen:
                seen[x] = True
                distinct.append(x)
        return np.linalg.cholesky(a), len(distinct)

    a = np.float32([[4, 2], [2, 10]])
    factor, count = numba_call(work, (a, np.int32(0)), a, np.int32([5, 5, 7]))
    assert (factor.tolist(), count) == ([[2, 0], [1, 3]], 2)


def test_a_declared_signature():
    @numba.njit("float64(float32[:], int64)")
    def pick(x, i):
        return x[i]

    assert numba_call(pick, np.float32(0), X, 1) == 2


def test_a_closure_outlives_its_name():
    def make(table):
        return numba.njit(lambda step: table[step % 3])

    look_up = make(np.int32([5, 7, 9]))

    def total(fn):
        return jax.lax.scan(
            lambda t, step: (t + numba_call(fn, t, step), None), jnp.int32(0), jnp.arange(30_000)
        )[0]

    compiled = jax.jit(total, static_argnums=0).lower(look_up).compile()
    assert compiled() == 210_000
    del look_up
    jax.clear_caches()
    gc.collect()
    assert compiled() == 210_000
    assert total(make(np.int32([1, 1, 1]))) == 30_000


@pytest.mark.parametrize("method", ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all"])
def test_vmap(method):
    xs = np.stack([X, 2 * X], axis=1)
    got = jax.vmap(lambda x: numba_call(scale, x, x, X, vmap_method=method), in_axes=1)(xs)
    np.testing.assert_array_equal(got, xs.T * X)


def test_derivatives_need_a_rule_and_follow_it():
    def square(x):
        return numba_call(scale, x, x, x)

    with pytest.raises(ValueError, match=r"'scale' cannot be differentiated.*custom_vjp"):
        jax.grad(lambda x: square(x).sum())(X)

    reverse, forward = jax.custom_vjp(square), jax.custom_jvp(square)
    reverse.defvjp(lambda x: (square(x), x), lambda x, g: (numba_call(scale, x, 2 * x, g),))
    forward.defjvps(lambda t, _, x: numba_call(scale, x, x, 2.0) * t)
    for f in (reverse, forward):
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(X), 2 * X)


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (1, "Refusal: not[?]today: 100% é\nRaised in numba_call of 'picky'"),
        (2, "KeyError: 42"),
        (3, "ZeroDivisionError: .*division by zero"),
        (5, r"ValueError: .*returned shape \(4,\), but result_shape_dtypes says \(3,\)"),
    ],
)
def test_an_exception_reaches_the_caller_and_the_next_call_works(mode, message):
    def call(mode):
        return numba_call(picky, X, np.float32([1, 2, 3, 4]), mode).tolist()

    for _ in range(2):
        with pytest.raises(RUNTIME_ERRORS, match=message):
            call(mode)
        assert call(0) == [1, 2, 3]


def test_concurrent_calls_keep_their_own_errors():
    def call(mode):
        try:
            return str(numba_call(picky, X, np.float32([1, 2, 3, 4]), mode).tolist())
        except RUNTIME_ERRORS as error:
            return str(error)

    modes = [0, 1, 2] * 100
    with ThreadPoolExecutor(8) as pool:
        for mode, outcome in zip(modes, pool.map(call, modes), strict=True):
            assert ["[1.0, 2.0, 3.0]", "Refusal", "KeyError"][mode] in outcome


def test_subnormals_are_kept_as_in_a_direct_call():
    tiny = np.float32([1e-40])
    assert np.asarray(numba_call(scale, tiny, tiny, 2.0)).tobytes() == (tiny * 2).tobytes()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: numba_call(lambda x: x, X, X), TypeError, "Decorate a Python function"),
        (lambda: numba_call(numba.jit(forceobj=True)(lambda x: x), X, X), TypeError, "object mode"),
        (lambda: numba_call(scale, X.astype(np.int32), X, 2.0), TypeError, "result 0.*dtype int32"),
        (lambda: numba_call(scale, X[None], X, 2.0), TypeError, "result 0.*2 dimensions"),
        (lambda: numba_call(scale, (X, X), X, 2.0), TypeError, "describes 2 results"),
        (lambda: numba_call(scale, X, X), TypeError, "cannot compile"),
        (lambda: numba_call(scale, X, {"x": X}, 2.0), TypeError, "not dict"),
        (lambda: numba_call(scale, X, X.astype(jnp.bfloat16), 2.0), TypeError, "bfloat16"),
        (lambda: numba_call(scale, X, jax.random.key(0), 2.0), TypeError, "dtype key"),
        (lambda: numba_call(add_into, X, X, X, output_indices=0), TypeError, "read-only"),
        (lambda: numba_call(add_into, X, X, X, output_indices=[3]), ValueError, "output_indices"),
        (lambda: numba_call(add_into, (X, X), X, output_indices=[1, 1]), ValueError, "output_indices"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_export_is_refused(platform):
    with pytest.raises(NotImplementedError, match="'scale' cannot be exported"):
        jax.export.export(jax.jit(lambda x: numba_call(scale, x, x, 2.0)), platforms=[platform])(X)
