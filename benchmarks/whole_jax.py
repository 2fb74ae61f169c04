"""The array programs under `jax.jit`: their own text with `jnp` for `np`, unless they loop or assign."""

import types

import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from peer_jax import bind

__all__ = ["bind", "formulations"]


def _around(u):
    return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def _smooth_by_update(u):
    return lax.fori_loop(0, 20, lambda _, u: u.at[1:-1, 1:-1].set(_around(u)), u)


def _smooth_by_padding(u):
    edge = u.at[1:-1, 1:-1].set(0)
    return lax.fori_loop(0, 20, lambda _, u: edge + jnp.pad(_around(u), 1), u, unroll=2)


def _cholesky_solve(a, b):
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b)


def _kalman(transition, observe, process_noise, sensor_noise, readings):
    def step(state, reading):
        x, p = state
        x = transition @ x
        p = transition @ p @ transition.T + process_noise
        seen = observe @ p
        gain = jnp.linalg.solve(seen @ observe.T + sensor_noise, seen).T
        x = x + gain @ (reading - observe @ x)
        return (x, p - gain @ seen), x

    n = len(transition)
    return lax.scan(step, (jnp.zeros(n), jnp.eye(n)), readings)[1]


_REWRITTEN = {
    "smooth": [_smooth_by_update, _smooth_by_padding],
    "cholesky_solve": [_cholesky_solve],
    "kalman": [_kalman],
}


def formulations(text):
    return _REWRITTEN.get(text.__name__) or [types.FunctionType(text.__code__, {"np": jnp})]
