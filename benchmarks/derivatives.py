"""The sections on gradients of whole functions: long programs, objectives, and gradient over value."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import gradients
import jax
import jax.numpy as jnp
import measure
import numpy as np
import objectives
import objectives_jax
import objectives_structures as structures
import report
from peer_jax import bind
from programs import ARRAYS, IRREGULAR, KALMAN, NESTS
from report import megabytes, ms, ratio, table
from workloads import Workload

import loopax


def _gradient(*argnums):
    return [functools.partial(jax.grad, argnums=argnums)]


@dataclasses.dataclass(frozen=True)
class Problem(Workload):
    """`derivatives` are the ways to take the same one. loopax uses the first, and JAX the fastest."""

    derivatives: tuple[Callable, ...] = ()
    steps: int = 0

    def calls(self, args, peers=()):
        """For loopax and for JAX, the calls of the derivative. Their values agree."""
        static = {"steps": self.steps} if self.steps else {}
        call, fetch = bind(self.derivatives[0](functools.partial(self.function, **static)), args, None)
        calls = {"loopax": [call]}
        for f in getattr(objectives_jax, self.text.__name__) if "JAX" in peers else ():
            for derive in self.derivatives:
                theirs, found = bind(derive(functools.partial(f, **static)), args, None)
                measure.check(f"{self.name} in JAX", found(), fetch())
                calls.setdefault("JAX", []).append(theirs)
        return calls


def _problem(text, title, size, inputs, derivatives, dtype="float64", steps=0):
    kernel = loopax.kernel(text, static_argnames="steps" if steps else ())
    options = {"dtype": dtype, "text": text, "derivatives": tuple(derivatives), "steps": steps}
    return Problem(text.__name__, title, size, kernel, inputs, **options)


def _medium(r, n):
    x = np.linspace(-8, 8, n)
    return r.uniform(0.1, 0.3, (n, n)), np.exp(-(x**2) - x[:, None] ** 2)


def _rotation_and_matrix(r, n):
    return np.linalg.qr(r.normal(size=(n, n)))[0], r.normal(size=(n, n))


LONG = [
    _problem(objectives.waves, "Waves, 256 x 256", 256, _medium, _gradient(0), "float32", 1000),
    _problem(objectives.products, "Products, 64 x 64", 64, _rotation_and_matrix, _gradient(0), steps=1000),
    _problem(
        objectives.pendulum,
        "A `while` on two floats",
        2,
        lambda r, n: [r.random(2)],
        _gradient(0),
        steps=6 * 10**7,
    ),
]


def _mixture(r, n, k=25, d=20):
    return [r.normal(size=shape) / 4 for shape in (k, (k, d), (k, d), (k, d, d), (n, d))]


def _views(r, n):
    return r.normal(size=(n, 11)), r.normal(size=(n, 3)) + 5, r.random(n), r.normal(size=(n, 2))


def _sequence(r, n, layers=2, width=14):
    shapes = (layers, 4, width), (layers, 4, width), (3, width), (layers, 2, width), (n, width)
    return [r.random(shape) for shape in shapes]


def _hand(r, n, bones=22, angles=23):
    parents = np.array([-1, *(0 if bone % 4 == 1 else bone - 1 for bone in range(1, bones))])
    joints = np.eye(3 * bones)[:, r.permutation(3 * bones)[:angles]].reshape(bones, 3, angles)
    rest, inverses = np.eye(4) + r.normal(size=(2, bones, 4, 4)) / 10
    mesh = r.dirichlet(np.ones(bones), n), r.normal(size=(n, 4)), r.normal(size=(n, 3))
    return r.normal(size=3 + angles), joints, parents, rest, inverses, *mesh


def _hessian_diagonal(f):
    """That of k-means is diagonal, so one product with ones gives it, and the gradient too."""
    return lambda centres, points: jax.jvp(
        lambda c: jax.grad(f)(c, points), [centres], [jnp.ones_like(centres)]
    )


_JACOBIANS = [lambda f, mode=mode: jax.vmap(mode(f, (0, 1, 2))) for mode in (jax.jacrev, jax.jacfwd)]

OBJECTIVES = [
    _problem(objectives.mixture, "Gaussian mixture, 1,000 x 25 x 20", 1000, _mixture, _gradient(0, 1, 2, 3)),
    _problem(objectives.reprojection, "Bundle adjustment, 30,000 Jacobians", 30_000, _views, _JACOBIANS),
    _problem(objectives.lstm, "LSTM, 2 layers x 1,024 steps", 1024, _sequence, _gradient(0, 1, 2)),
    _problem(
        objectives.runge_kutta, "ODE, 10,000 x 100 steps", 10_000, lambda r, n: [r.random(n)], _gradient(0)
    ),
    _problem(
        objectives.k_means,
        "k-means Hessian, 10,000 x 100 x 16",
        10_000,
        lambda r, n: (r.normal(size=(100, 16)), r.normal(size=(n, 16))),
        [_hessian_diagonal],
    ),
    _problem(
        objectives.log_sum_exp, "Log-sum-exp, 1,000,000", 10**6, lambda r, n: [r.normal(size=n)], _gradient(0)
    ),
    _problem(
        objectives.least_squares,
        "Least squares, 16,000 x 128",
        16_000,
        lambda r, n: (r.normal(size=128), np.linspace(-1, 1, n)),
        _gradient(0),
    ),
    _problem(objectives.hand, "Hand tracking, 10,000 vertices x 26", 10_000, _hand, [jax.jacfwd]),
]


def _structure(text, title, size, inputs):
    return _problem(text, title, size, inputs, ())


def _graph(r, n):
    return r.random((n, 4)), r.integers(0, n, (n, 4))


def _clouds(r, n):
    return *r.normal(size=(2, n, 3)), r.normal(size=(8, 3))


STRUCTURES = [
    _structure(structures.shortest_paths, "Dijkstra with a heap, 100,000 nodes", 100_000, _graph),
    _structure(
        structures.queue,
        "A queue at 64 servers, 200,000",
        200_000,
        lambda r, n: r.random((2, n)) * [[1], [62]],
    ),
    _structure(structures.envelope, "`sorted` of two, 1,000,000", 10**6, lambda r, n: [r.random(n)]),
    _structure(structures.hull, "Convex hull, 100,000", 100_000, lambda r, n: [r.normal(size=(n, 2))]),
    _structure(structures.transport, "Sliced Wasserstein, 8 x 20,000", 20_000, _clouds),
    _structure(
        structures.cell_energy,
        "Cells in a dict, 200,000",
        200_000,
        lambda r, n: (r.random((n, 2)), r.random(n)),
    ),
    _structure(structures.quadrature, "Adaptive Simpson", 1, lambda r, n: [np.array([3, 1 / (30 * n), 1])]),
    _structure(structures.merge_sort, "Recursive merge sort, 20,000", 20_000, lambda r, n: r.random((2, n))),
]


def _fastest(problem, peers):
    return {name: measure.fastest(calls) for name, calls in problem.calls(problem.arguments(), peers).items()}


def _watch_memory(name, steps):
    problem = dataclasses.replace(next(w for w in LONG if w.name == name), steps=steps)
    with problem.precision():
        return gradients.peak_bytes(problem.calls(problem.arguments())["loopax"][0])


def long_programs(choose, peers):
    rows = []
    for w in choose(LONG):
        with w.precision(), measure.reported(w.name):
            longer, args = dataclasses.replace(w, steps=10 * w.steps), w.arguments()
            calls = _fastest(w, peers) | {"longer": _fastest(longer, ())["loopax"]}
            t = measure.best_times(
                calls | {"value": bind(functools.partial(w.function, steps=w.steps), args, None)[0]}
            )
            ours, theirs = t["loopax"], t.get("JAX")
            sizes = [
                measure.in_fresh_process(_watch_memory, w.name, x.steps)
                if gradients.can_watch_memory()
                else None
                for x in (w, longer)
            ]
            cells = [ms(t["value"]), ms(ours), megabytes(sizes[0]), ms(theirs)]
            cells += [
                megabytes(theirs and gradients.xla_bytes(calls["JAX"])),
                ratio(theirs and theirs / ours),
            ]
            rows.append(
                [f"{w.title}, {w.steps:,} steps", *cells, ratio(t["longer"] / ours), megabytes(sizes[1])]
            )
    if rows:
        table(
            "Gradients of long programs",
            "loopax has its default budget. JAX is a `scan` that is checkpointed by hand in two levels, or\n"
            "for the products a plain one if that is faster. Times are in ms. Memory is the peak of a call\n"
            "beyond its inputs and results, in MB. The last two columns are for ten times the steps.",
            [
                "Program",
                "Value",
                "Gradient",
                "Memory",
                "JAX",
                "JAX's memory",
                "JAX / loopax",
                "Time",
                "Memory",
            ],
            rows,
        )


def objective_derivatives(choose, peers):
    rows, gains = [], []
    for w in choose(OBJECTIVES):
        with w.precision(), measure.reported(w.name):
            t = measure.best_times(_fastest(w, peers))
            gains.append(t.get("JAX") and t["JAX"] / t["loopax"])
            rows.append([w.title, ms(t["loopax"]), ms(t.get("JAX")), ratio(gains[-1])])
    if rows:
        table(
            "Derivatives of objectives",
            "The problems of GradBench, written from their mathematics, in float64. JAX is the fastest of\n"
            "up to two formulations. Times are in ms.",
            ["Problem", "loopax", "JAX", "JAX / loopax"],
            [*rows, ["**Geometric mean**", "", "", report.mean(gains)]],
        )


def finite_elements(choose, peers, height=70):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    topology = importlib.import_module("topology")
    mesh, density = (
        topology.cantilever(height),
        np.random.default_rng(0).uniform(0.4, 1, (2 * height, height)),
    )

    @loopax.kernel
    def through_iterations(density, mesh):
        return mesh.load @ topology.conjugate_gradients(topology.assemble(density, mesh), mesh, mesh.load)

    with jax.enable_x64():
        given = jax.device_put((density, mesh))
        ways = {
            "The value": topology.compliance,
            "The gradient, by the implicit rule": jax.grad(topology.compliance),
            "The gradient, through the iterations": jax.grad(through_iterations),
        }
        calls = {name: lambda f=jax.jit(f): np.asarray(f(*given)) for name, f in ways.items()}  # noqa: B008
        calls["SciPy's `cg`, with an adjoint solve"] = lambda: topology.gradient_by_scipy(density, mesh)
        _, *ours, theirs = (call() for call in calls.values())
        np.testing.assert_allclose(ours, [theirs] * 2, atol=1e-4 * np.abs(theirs).max())
        t = measure.best_times(calls)
    value, *_, scipy = t.values()
    table(
        "Finite elements",
        f"The compliance of `examples/topology.py`, with {len(mesh.load):,} unknowns and random densities.\n"
        "All use conjugate gradients with Jacobi's preconditioner and one tolerance. Times are in ms.",
        ["What", "Time", "Over the value", "SciPy / this"],
        [
            [name, ms(x), ratio(x / value), ratio(scipy / x if "gradient" in name else None)]
            for name, x in t.items()
        ],
    )


def _floats(results):
    return [x for x in jax.tree.leaves(results) if x.dtype.kind == "f"]


def over_value(choose, peers):
    rows, costs = [], []
    for w in choose(ARRAYS + KALMAN + NESTS + IRREGULAR + STRUCTURES):
        with w.precision(), measure.reported(w.name):
            args = w.arguments()
            if not (_floats(args) and (cotangents := _floats(w.function(*args)))):
                continue

            def pull(cotangents, *args, f=w.function):
                return jax.vjp(lambda *args: _floats(f(*args)), *args)[1](cotangents)

            calls = {
                "value": bind(w.function, args, None)[0],
                "gradient": bind(pull, [cotangents, *args], None)[0],
            }
            t = measure.best_times(calls)
            costs.append(t["gradient"] / t["value"])
            rows.append([w.title, ms(t["value"]), ms(t["gradient"]), ratio(costs[-1])])
    if rows:
        table(
            "Gradients of whole functions",
            "One `vjp` by every input, from the inputs and a dense cotangent. Times are in ms.",
            ["Workload", "Value", "Gradient", "Gradient / value"],
            [*rows, ["**Geometric mean**", "", "", report.mean(costs)]],
        )
