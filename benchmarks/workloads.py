"""One record for each workload. A peer runs a workload if its module has a function of that name."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial

import jax
import kernels
import numpy as np
from jax import vmap

from loopax import grid

# Operations in a polynomial routine of float32 accuracy, with its range reduction.
SIN = LOG = EXP = 16
SIN_AND_COS = 26
# Threefry's 20 rounds of add, rotate and xor and its key schedule, then the inverse error function.
NORMAL_DRAW = 72 + LOG + 18


@dataclasses.dataclass(frozen=True)
class Work:
    """The least that the algorithm must do, besides moving each input and result once."""

    operations: float = 0  # adds, multiplies and comparisons; a multiply-add is two
    divisions: float = 0  # and square roots
    chain: float = 0  # multiply-adds that each wait for the one before


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    title: str
    size: int
    function: Callable
    inputs: Callable  # (generator, size) -> arrays; floats are then cast to `dtype`
    work: Callable | None = None  # (result, *inputs) -> Work
    wrt: tuple[int, ...] = ()  # the inputs of the gradient
    dtype: str = "float32"
    outliers: float = 0  # the share of results that rounding may send down another branch
    peer_name: str = ""  # the peers' function, if it has another name
    text: Callable | None = None  # of a whole function: what loopax and its peers all start from

    def arguments(self, size=None):
        arrays = self.inputs(np.random.default_rng(0), size or self.size)
        narrow = {"f": self.dtype, "i": np.int32, "u": np.uint32}
        return [np.asarray(x, narrow[x.dtype.kind], order="C") for x in arrays]

    def precision(self):
        return jax.enable_x64(self.dtype == "float64")


def _sparse_matrix(r, n):
    starts = np.concatenate([[0], np.cumsum(r.integers(1, 40, n))])
    return starts, r.integers(0, n, starts[-1]), r.uniform(-1, 1, starts[-1]), r.uniform(-1, 1, n)


def _newton_work(result, mean, e):
    anomaly, active, steps = mean + e * np.sin(mean), np.ones(len(mean), bool), 0
    while active.any():
        step = (anomaly - e * np.sin(anomaly) - mean) / (1 - e * np.cos(anomaly))
        anomaly, steps, active = anomaly - step, steps + active.sum(), active & (abs(step) >= 1e-5)
    return Work((SIN + 2) * len(mean) + (SIN_AND_COS + 7) * steps, steps)


TREE_DEPTH = 10


def _forest(r, n, trees=32, features=16):
    """Trees whose leaves lie 4 to `TREE_DEPTH` levels down. A leaf's children are -1."""
    children = []

    def grow(depth):
        node = len(children)
        children.append((-1, -1))
        if depth < 4 or (depth < TREE_DEPTH and r.random() < 0.75):
            children[node] = grow(depth + 1), grow(depth + 1)
        return node

    roots = np.array([grow(0) for _ in range(trees)])
    nodes = len(children)
    splits = r.integers(0, features, nodes), r.uniform(0.2, 0.8, nodes)
    return r.random((n, features)), roots, *splits, *np.array(children).T, r.uniform(-1, 1, nodes)


FIRST = [
    Workload(
        "mandelbrot",
        "Mandelbrot, 768 x 768",
        768,
        vmap(vmap(kernels.mandelbrot, (0, None)), (None, 0)),
        lambda r, n: (np.linspace(-2, 0.6, n), np.linspace(-1.3, 1.3, n)),
        lambda steps, xs, ys: Work(9 * steps.sum()),
        outliers=0.01,
    ),
    Workload(
        "kepler",
        "Kepler by Newton, 500,000",
        500_000,
        vmap(kernels.kepler),
        lambda r, n: (r.uniform(0, 6.28, n), r.uniform(0, 0.9, n)),
        _newton_work,
        wrt=(0, 1),
    ),
    Workload(
        "tridiagonal",
        "Tridiagonal solves, 8,192 x 128",
        8192,
        vmap(kernels.tridiagonal),
        lambda r, n: [r.uniform(*span, (n, 128)) for span in [(-1, 1), (3, 4), (-1, 1), (-1, 1)]],
        lambda x, *_: Work(6 * x.size, 2 * x.size),
        wrt=(0, 1, 2, 3),
    ),
    Workload(
        "time_warp",
        "Dynamic time warping, 1,024 x 96 x 96",
        1024,
        vmap(kernels.time_warp),
        lambda r, n: r.uniform(-1, 1, (2, n, 96)),
        lambda _, x, y: Work(5 * x.size * y.shape[1]),
        wrt=(0, 1),
        outliers=0.001,
    ),
    Workload(
        "ode",
        "ODE ensemble, 8,192 x 1,000 steps",
        8192,
        vmap(kernels.ode),
        lambda r, n: (r.uniform(-1, 1, n), r.uniform(-1, 1, n), r.uniform(0.5, 2, n)),
        lambda _, x, v, mu: Work((4 * 5 + 3 * 4 + 2 * 6) * 1000 * len(x)),  # slopes, stages, updates
        wrt=(0, 1, 2),
    ),
    Workload(
        "csr_matvec",
        "CSR matvec, 100,000 ragged rows",
        100_000,
        lambda starts, *rest: grid(kernels.csr_matvec, len(starts) - 1)(starts, *rest),
        _sparse_matrix,
        lambda _, starts, columns, values, x: Work(2 * len(values)),
        wrt=(2, 3),
    ),
    Workload(
        "pair_potential",
        "Pair potential, 4,096 x 4,096",
        4096,
        vmap(kernels.pair_potential, (0, None)),
        lambda r, n: r.uniform(-1, 1, (2, n, 3)),
        lambda _, p, q: Work(10 * len(p) * len(q), 2 * len(p) * len(q)),
        wrt=(0, 1),
    ),
    Workload(
        "recurrence",
        "One recurrence, 1,000,000 steps",
        1_000_000,
        kernels.recurrence,
        lambda r, n: (r.uniform(0.5, 1, n), r.uniform(-1, 1, n)),
        lambda y, a, x: Work(chain=len(y)),
        wrt=(0, 1),
    ),
]
_PAIRS = next(w for w in FIRST if w.name == "pair_potential")

JAX_CALLS = [
    Workload(
        "barrier_option",
        "Monte Carlo with an early exit, 32,768 x 252 steps",
        32_768,
        vmap(kernels.barrier_option),
        lambda r, n: (r.integers(0, 2**32, (n, 2), np.uint32), r.uniform(0.2, 0.4, n)),
        # Only the paths that pay are known to have run to the end.
        lambda payoff, *_: Work((NORMAL_DRAW + EXP + 4) * 252 * np.count_nonzero(payoff)),
        outliers=0.001,
    ),
    Workload(
        "orbit",
        "Particles with `jax.grad` forces, 8,192 x 500 steps",
        8192,
        vmap(kernels.orbit),
        lambda r, n: (r.uniform(-1, 1, (n, 3)), r.uniform(-0.3, 0.3, (n, 3))),
        lambda _, p, v: Work(24 * 500 * len(p), 3 * 500 * len(p)),
    ),
    dataclasses.replace(
        _PAIRS,
        name="pair_potential_vectors",
        title="Pair potential on 3-vectors, 4,096 x 4,096",
        function=vmap(kernels.pair_potential_vectors, (0, None)),
        wrt=(),
        peer_name=_PAIRS.name,
    ),
]

_STYLES = [
    Workload(
        "interpolate",
        "Table look-ups, 1,000,000 in 1,000 knots",
        1_000_000,
        vmap(kernels.interpolate, (0, None, None)),
        lambda r, n: (r.uniform(2, 900, n), np.cumsum(r.uniform(0.5, 1.5, 1000)), r.uniform(-1, 1, 1000)),
        lambda y, *_: Work((10 * 3 + 5) * len(y), len(y)),  # ten halvings, then the line
    ),
    Workload(
        "pulses",
        "State machine, 4,096 x 1,000 samples",
        4096,
        vmap(kernels.pulses),
        lambda r, n: [r.normal(size=(n, 1000))],
        lambda _, signals: Work(3 * signals.size),
    ),
    Workload(
        "garch",
        "GARCH likelihood, 2,048 x 2,000 returns",
        2048,
        vmap(kernels.garch, (0, 0, 0, None)),
        lambda r, n: (*r.uniform([0.05, 0.02, 0.6], [0.2, 0.15, 0.8], (n, 3)).T, r.normal(size=2000)),
        lambda y, *inputs: Work((LOG + 6) * 2000 * len(y), 2000 * len(y)),
    ),
    Workload(
        "diffuse",
        "Five-point stencil, 1,500 x 1,500",
        1500,
        lambda u: grid(kernels.diffuse, u.shape)(u),
        lambda r, n: [r.random((n, n))],
        lambda _, u: Work(7 * u.size),
    ),
    Workload(
        "histogram",
        "Weighted histogram, 4,000,000 in 256 bins",
        4_000_000,
        lambda x, weights: grid(kernels.histogram, len(x), sum=True)(x, weights),
        lambda r, n: (r.normal(0.5, 0.2, n), r.random(n)),
        lambda _, x, weights: Work(4 * len(x)),
    ),
    Workload(
        "forest",
        "Tree traversal, 50,000 x 32 trees",
        50_000,
        vmap(kernels.forest, (0, *[None] * 6)),
        _forest,
        # Two comparisons at each of about 6.5 levels.
        lambda y, x, roots, *_: Work(2 * 6.5 * len(y) * len(roots)),
    ),
]
STYLES = [dataclasses.replace(w, dtype=dtype) for w in _STYLES for dtype in ("float32", "float64")]

ALL = FIRST + JAX_CALLS + STYLES


def _series(title, function, inputs):
    """A base case, one with ten times the steps, and one with ten times the items."""
    return [
        Workload(name, name, items, function, partial(inputs, steps=steps), wrt=(0,))
        for items, steps in [(256, 10_000), (256, 100_000), (2560, 10_000)]
        for name in [f"{title}, {items:,} x {steps:,} steps"]
    ]


SCALING = [
    _series(
        "Time warping",
        vmap(kernels.time_warp),
        lambda r, n, steps: (r.uniform(-1, 1, (n, steps // 100)), r.uniform(-1, 1, (n, 100))),
    ),
    _series(
        "Oscillator",
        vmap(kernels.oscillator, (0, None)),
        lambda r, n, steps: (r.uniform(-1, 1, n), np.array(0.01 * steps)),
    ),
]

# Enough items for each of an H100's processors, in about a gigabyte at most.
GPU_SIZES = {
    **{"mandelbrot": 2**12, "kepler": 2**24, "tridiagonal": 2**18, "time_warp": 2**18, "ode": 2**19},
    **{"csr_matvec": 2**21, "pair_potential": 2**17, "interpolate": 2**25, "pulses": 2**17, "garch": 2**18},
    **{"diffuse": 2**13, "histogram": 2**26, "forest": 2**21},
}


def filling_a_gpu(workload):
    if (size := GPU_SIZES.get(workload.name)) is None:
        return workload
    return dataclasses.replace(workload, size=size, title=f"{workload.title.split(',')[0]}, size {size:,}")


def find(name):
    return next(w for w in itertools.chain(ALL, *SCALING) if w.name == name)
