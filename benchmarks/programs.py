"""One record for each whole function: array programs, loop nests, and workloads with their loops kept."""

import dataclasses

import array_programs
import irregular
import kept_loops
import loop_nests
import numpy as np
from workloads import ALL, Workload

import loopax


def _program(text, title, size, inputs, dtype="float64", name=None, **options):
    name, kernel = name or text.__name__, loopax.kernel(text)
    return Workload(name, title, size, kernel, inputs, dtype=dtype, text=text, **options)


def _vectors(r, n):
    return r.uniform(-2, 2, (2, n))


def _square(r, n):
    return [r.normal(size=(n, n))]


def _square_and_vector(r, n):
    return r.normal(size=(n, n)), r.normal(size=n)


def _positive_definite(r, n):
    a = r.normal(size=(n, n))
    return a @ a.T / n + np.eye(n), r.normal(size=n)


def _state_space(r, n):
    transition, sensors = 0.95 * np.linalg.qr(r.normal(size=(n, n)))[0], max(n // 2, 1)
    noises = 0.1 * np.eye(n), np.eye(sensors)
    return transition, r.normal(size=(sensors, n)), *noises, r.normal(size=(500, sensors))


ARRAYS = [
    _program(array_programs.formula, "Formula with exp, log and sin, 1,000,000", 10**6, _vectors, "float32"),
    _program(array_programs.polynomial, "Piecewise polynomial, 1,000,000", 10**6, _vectors, "float32"),
    _program(array_programs.squared_error, "Sum of a formula, 1,000,000", 10**6, _vectors, "float32"),
    _program(array_programs.softmax_rows, "Softmax of rows, 1,000 x 1,000", 1000, _square, "float32"),
    _program(array_programs.softmax_columns, "Softmax of columns, 1,000 x 1,000", 1000, _square, "float32"),
    _program(array_programs.normalise_rows, "Normalised rows, 1,000 x 1,000", 1000, _square, "float32"),
    _program(array_programs.normalise_columns, "Normalised columns, 1,000 x 1,000", 1000, _square, "float32"),
    _program(array_programs.laplacian, "Laplacian by slices, 1,000 x 1,000", 1000, _square),
    _program(array_programs.smooth, "Smoothing by slices, 400 x 400 x 20 steps", 400, _square),
    _program(array_programs.gram, "`a.T @ a`, 2,000 x 200", 200, lambda r, n: [r.normal(size=(10 * n, n))]),
    _program(array_programs.matrix_vector, "`a @ x`, 1,000 x 1,000", 1000, _square_and_vector),
    _program(array_programs.vector_matrix, "`x @ a`, 1,000 x 1,000", 1000, _square_and_vector),
    *(
        _program(
            array_programs.chain,
            f"Three products, n = {size:,}",
            size,
            lambda r, n: r.normal(size=(3, n, n)),
            name=f"chain_{size}",
        )
        for size in (8, 32, 128, 1000)
    ),
    _program(array_programs.cholesky_solve, "Cholesky solve, n = 256", 256, _positive_definite),
]

KALMAN = [
    _program(array_programs.kalman, f"{n} states, 500 steps", n, _state_space, name=f"kalman_{n}")
    for n in (4, 16, 40)
]

SORTS = [
    _program(array_programs.sort, "Sort, 1,000,000", 10**6, lambda r, n: [r.normal(size=n)], dtype)
    for dtype in ("float32", "float64")
]

# In float64, since Numba widens float32 wherever it meets a literal.
NESTS = [
    _program(
        loop_nests.distances,
        "Pairwise distances, 1,000 x 1,000 x 16",
        1000,
        lambda r, n: r.normal(size=(2, n, 16)),
    ),
    _program(
        loop_nests.cluster,
        "A step of k-means, 100,000 x 32 x 8",
        100_000,
        lambda r, n: (r.normal(size=(n, 8)), r.normal(size=(32, 8))),
    ),
    _program(loop_nests.heat, "Heat in 2-D, 256 x 256 x 200 steps", 256, _square),
    _program(
        loop_nests.wave,
        "Waves in 3-D, 64 x 64 x 64 x 40 steps",
        64,
        lambda r, n: (r.normal(size=(n, n, n)), r.uniform(0.1, 0.3, (n, n, n))),
    ),
    _program(
        loop_nests.eliminate, "Elimination, n = 400", 400, lambda r, n: [r.random((n, n)) + n * np.eye(n)]
    ),
    _program(
        loop_nests.convolve,
        "Image filter, 1,000 x 1,000 by 5 x 5",
        1000,
        lambda r, n: (r.random((n, n)), r.random((5, 5))),
    ),
    _program(
        loop_nests.pair_energy,
        "Triangular pair sum, 4,000",
        4000,
        lambda r, n: (r.normal(size=(n, 3)), r.uniform(0.5, 1, n)),
    ),
    _program(
        loop_nests.deposit, "Particles to a grid, 1,000,000 on 64 x 64", 10**6, lambda r, n: r.random((3, n))
    ),
    _program(loop_nests.density, "Kernel density, 2,000 x 2,000", 2000, _vectors),
    _program(
        loop_nests.julia,
        "Julia set, 512 x 512",
        512,
        lambda r, n: (np.linspace(-1.6, 1.6, n), np.linspace(-1, 1, n)),
        outliers=0.01,
    ),
]

IRREGULAR = [
    _program(irregular.breadth_first, "Breadth-first search, 100,000 nodes", 10**5, irregular.graph),
    _program(
        irregular.components, "Union-find, 200,000 edges", 200_000, lambda r, n: [r.integers(0, n, (n, 2))]
    ),
    _program(irregular.shortest_paths, "Dijkstra, 50,000 nodes", 50_000, irregular.weighted_graph),
    _program(
        irregular.row_softmax,
        "Softmax of ragged rows, 100,000",
        10**5,
        lambda r, n: irregular.weighted_graph(r, n)[::2],
    ),
    _program(irregular.overlaps, "Overlapping rows, 300 x 300 x 500", 300, lambda r, n: [r.random((n, 500))]),
    _program(
        irregular.first_match,
        "First matches, 200 in 100,000",
        10**5,
        lambda r, n: (r.integers(0, 26, n), r.integers(0, 26, (200, 3))),
    ),
    _program(irregular.peaks, "Packing of peaks, 1,000,000", 10**6, lambda r, n: [r.random(n)]),
    _program(irregular.time_warping, "One time warping, 2,000 x 2,000", 2000, _vectors),
    _program(
        irregular.alignment, "One alignment, 2,000 x 2,000", 2000, lambda r, n: r.integers(0, 4, (2, n))
    ),
    _program(irregular.gauss_seidel, "Gauss-Seidel, 1,000 x 1,000 x 5 sweeps", 1000, _square),
    _program(irregular.nearest, "Nearest points in a k-d tree, 30,000", 30_000, irregular.tree),
    _program(
        irregular.pair_forces,
        "Forces over neighbour lists, 100,000",
        10**5,
        lambda r, n: (r.normal(size=(n, 3)), *irregular.graph(r, n)),
    ),
]

# Every workload but the single recurrence, which has no outer loop.
BATCHED = [w for w in ALL if w.name != "recurrence"]

WHOLE = ARRAYS + KALMAN + SORTS + NESTS + IRREGULAR


def with_its_loop(workload):
    return dataclasses.replace(workload, function=loopax.kernel(getattr(kept_loops, workload.name)))
