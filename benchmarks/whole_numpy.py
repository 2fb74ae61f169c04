"""The array programs in NumPy: their own text, and a library's routine where there is one."""

import jax
import scipy.linalg


def bind(f, args, results):
    return lambda: f(*args), lambda: jax.tree.leaves(f(*args))


def _cholesky_solve(a, b):
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(a, check_finite=False), b, check_finite=False)


def formulations(text):
    return [_cholesky_solve if text.__name__ == "cholesky_solve" else text]
