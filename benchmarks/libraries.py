"""Diffrax and Optimistix inside a kernel, against `jit(vmap(...))` of the same call."""

import importlib.util
import time

import jax
import jax.numpy as jnp
import measure
import numpy as np
from report import ms, number, ratio, table

import loopax

PROBLEMS = 4096
TIMES = np.linspace(0, 4, 16, dtype=np.float32)


def van_der_pol(t, y, mu):
    return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])


def misses(p, ys):
    return p[0] * jnp.exp(-p[1] * TIMES) + p[2] - ys


def cases():
    """For each title: a function of one problem, what transforms it, its inputs, and the gain aimed at."""
    import diffrax
    import optimistix

    def solve(solver, tolerance):
        def final_position(mu):
            controller = diffrax.PIDController(rtol=tolerance, atol=tolerance)
            term, start = diffrax.ODETerm(van_der_pol), jnp.array([2.0, 0.0])
            return diffrax.diffeqsolve(
                term, solver, 0.0, 10.0, 0.01, start, mu, stepsize_controller=controller
            ).ys[0, 0]

        return final_position

    def fit(ys):
        solver = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
        return optimistix.least_squares(misses, solver, jnp.array([1.0, 1.0, 0.0]), ys).value

    rng = np.random.default_rng(0)
    mild, stiff = rng.uniform(0.5, 5, PROBLEMS), rng.uniform(20, 200, PROBLEMS)
    size, rate = rng.uniform(0.5, 2, (2, PROBLEMS, 1))
    curves = size * np.exp(-rate * TIMES) + 0.01 * rng.normal(size=(PROBLEMS, len(TIMES)))
    return {
        "Van der Pol, Tsit5": (solve(diffrax.Tsit5(), 1e-5), unchanged, mild, 5),
        "Its gradient": (solve(diffrax.Tsit5(), 1e-5), jax.grad, mild, 8),
        "Stiff Van der Pol, Kvaerno5": (solve(diffrax.Kvaerno5(), 1e-5), unchanged, stiff, 30),
        "Levenberg-Marquardt, 3 parameters and 16 points": (fit, unchanged, curves, 3),
    }


def unchanged(f):
    return f


def contender(title, name):
    f, transform, inputs, _ = cases()[title]
    mapped = jax.jit(jax.vmap(transform(loopax.kernel(f) if name == "loopax" else f)))
    inputs = jax.device_put(inputs.astype(np.float32))
    return lambda: mapped(inputs).block_until_ready()


def first_call(call):
    """Seconds and the result. JAX forgets its traces first, as a library's own `jit` would share them."""
    jax.clear_caches()
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def row(title):
    calls = {name: contender(title, name) for name in ("loopax", "library")}
    (our_first, found), (their_first, expected) = map(first_call, calls.values())
    # Rounding changes which steps an adaptive method takes, so the two agree only to its tolerance.
    np.testing.assert_array_less(np.quantile(abs(found - expected), 0.99), 0.01 * abs(expected).mean())
    calls["loopax"]()  # its trace has been forgotten
    ours, theirs = measure.best_times(calls).values()
    speed = [ms(ours), ms(theirs), ratio(theirs / ours), f"{cases()[title][-1]}x"]
    return [title, *speed, number(our_first), number(their_first), ratio(our_first / their_first)]


def section(choose, peers):
    if not all(map(importlib.util.find_spec, ("diffrax", "optimistix"))):
        return
    rows = []
    for title in cases():
        with measure.reported(title):
            rows.append(row(title))
    table(
        "Diffrax and Optimistix",
        f"{PROBLEMS:,} problems in float32, with the library's default adjoint and checks. Calls are in ms.\n"
        "First calls, which trace, compile and run, are in seconds.",
        ["Problem", "loopax", "Library", "Gain", "Target", "First call", "The library's", "Ratio"],
        rows,
    )
