"""How the hand-written kernels of peer_cuda.cu are launched. Each function takes the inputs."""

import math
from pathlib import Path
from typing import NamedTuple

import jax

import loopax

SOURCE = Path(__file__).with_suffix(".cu")
BLOCK = 128
_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}


class Launch(NamedTuple):
    sizes: tuple  # the kernel's first arguments
    threads: tuple
    block: tuple = (BLOCK,)
    templated: bool = False  # on the types of its results, last first
    sums: bool = False  # so its results must start as zeros


def bind(f, args, results):
    launch, name = f(*args), f.__name__
    if launch.templated:
        name += f"<{', '.join(_TYPES[x.dtype.name] for x in reversed(results))}>"
    grid = [math.ceil(n / each) for n, each in zip(launch.threads, launch.block, strict=True)]
    first = len(launch.sizes) + len(args)

    def run(args, old):
        # The results of the call before are overwritten, so that no time goes into zeroing new ones.
        kept = [] if launch.sums else old
        aliases = {first + k: k for k in range(len(kept))}
        dims = {"grid_dims": grid, "block_dims": launch.block, "input_output_aliases": aliases}
        return loopax.kernel_call(SOURCE, name, old, *launch.sizes, *args, *kept, kernel_type="cuda", **dims)

    args, results = jax.device_put((args, results))
    compiled = jax.jit(run, donate_argnums=() if launch.sums else 1).lower(args, results).compile()

    def call():
        results[:] = jax.block_until_ready(compiled(args, results))
        return results

    return call, call


def _each(x, *sizes, **fields):
    return Launch((len(x), *sizes), (len(x),), **fields)


def mandelbrot(xs, ys):
    return Launch((len(ys), len(xs)), (len(xs), len(ys)), (32, 4))


def kepler(means, es):
    return _each(means)


def tridiagonal(a, b, c, d):
    return _each(d)


def time_warp(x, y):
    return _each(x)


def ode(xs, vs, mus):
    return _each(xs)


def csr_matvec(starts, columns, values, x):
    return Launch((len(starts) - 1,), (8 * (len(starts) - 1),))


def pair_potential(p, points):
    return _each(p, len(points))


def recurrence(a, x):
    return Launch((len(x),), (1,), (1,))


def interpolate(xs, knots, values):
    return _each(xs, len(knots), templated=True)


def pulses(signals):
    return _each(signals, signals.shape[1], templated=True)


def garch(omegas, alphas, betas, returns):
    return _each(omegas, len(returns), templated=True)


def diffuse(u):
    return Launch(u.shape, u.shape[::-1], (32, 4), templated=True)


def histogram(x, weights):
    return Launch((len(x),), (min(len(x), 2048 * BLOCK),), templated=True, sums=True)


def forest(x, roots, *trees):
    return _each(x, x.shape[1], len(roots), templated=True)
