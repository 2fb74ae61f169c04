"""`vmap(kernel(f))` of a library's function `f`, against the better of `vmap(f)` and `lax.map(f)`."""

import dataclasses
import functools
import importlib
import tempfile
import time

import jax
import measure
import numpy as np
from library_problems import PROBLEMS
from report import mean, ms, number, ratio, table

import loopax

GROWING = {
    "kalman": (2, 8, 16, 32, 64),
    "hidden_markov": (2, 16, 64, 256),
    "blackjax_hmc": (2, 16, 128, 1024),
    "policy_rollout": (4, 32, 64, 128),
    "split_step": (8, 256, 2048),
    "spectral_radius": (2, 8, 16, 32),
}
_GROWING_COUNT = 128


@dataclasses.dataclass(frozen=True)
class Race:
    seconds: dict[str, float]
    first_seconds: dict[str, float]

    @property
    def gain(self):
        return min(self.seconds["vmap"], self.seconds["lax.map"]) / self.seconds["loopax"]


def available(problems):
    """Some libraries lag behind JAX, and fail as they are imported."""
    for problem in problems:
        try:
            for module in problem.modules:
                importlib.import_module(module)
        except ImportError as error:
            print(f"\nLeft out: {problem.name}: {error}", flush=True)
        else:
            yield problem


def contenders(f, is_gradient):
    def each(f):
        return jax.grad(lambda x: f(x).sum()) if is_gradient else f

    return {
        "loopax": jax.vmap(each(loopax.kernel(f))),
        "vmap": jax.vmap(each(f)),
        "lax.map": functools.partial(jax.lax.map, each(f)),
    }


def check(problem, found, expected):
    """Rounding changes the steps of an adaptive method, so the two agree only to its tolerance."""
    found, expected = np.asarray(found), np.asarray(expected)
    np.testing.assert_array_less(
        np.quantile(abs(found - expected), 0.99), problem.tolerance * abs(expected).mean()
    )


def race(problem, is_gradient):
    f, inputs = problem.build(problem.size)
    x, calls, firsts, results = jax.device_put(inputs(problem.count)), {}, {}, {}
    for name, mapped in contenders(f, is_gradient).items():
        jax.clear_caches()  # a library's own `jit` would share its traces
        start = time.perf_counter()
        compiled = jax.jit(mapped).lower(x).compile()
        results[name] = compiled(x).block_until_ready()
        firsts[name] = time.perf_counter() - start
        calls[name] = lambda compiled=compiled: compiled(x).block_until_ready()
    check(problem, results["loopax"], results["vmap"])
    return Race(measure.best_times(calls), firsts)


def section(choose, peers):
    rows, gains = [], []
    for problem in available(choose(PROBLEMS.values())):
        for is_gradient in (False, True)[: 1 + problem.has_gradient]:
            with measure.reported(problem.name + " gradient" * is_gradient):
                found = race(problem, is_gradient)
                ours, theirs = found.first_seconds["loopax"], found.first_seconds["vmap"]
                title = "Its gradient" if is_gradient else problem.title.format(problem.size)
                speed = [*map(ms, found.seconds.values()), ratio(found.gain)]
                rows.append([title, f"{problem.count:,}", *speed, number(ours), number(theirs)])
                gains.append(found.gain)
    table(
        "JAX's libraries",
        "In float32, with each library's defaults. Calls are in ms, and the gain is over the faster peer.\n"
        "First calls, which trace, compile and run, are in seconds.",
        ["Problem", "Count", "loopax", "`vmap`", "`lax.map`", "Gain", "First call", "That of `vmap`"],
        [*rows, ["**Geometric mean**", *[""] * 4, mean(gains), "", ""]],
    )


def growth(choose, peers):
    rows = []
    for problem in available(choose(PROBLEMS[name] for name in GROWING)):
        cells = []
        for size in GROWING[problem.name]:
            with measure.reported(f"{problem.name} of size {size}"):
                grown = dataclasses.replace(problem, size=size, count=_GROWING_COUNT)
                cells.append(f"{size:,}: {ratio(race(grown, False).gain)}")
        rows.append([problem.title.format("n"), ", ".join(cells)])
    note = f"The gain in the value of {_GROWING_COUNT} problems, as each grows."
    table("Where the gain over a library ends", note, ["Problem", "n: gain"], rows)


def _compile_seconds(name, folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    problem = PROBLEMS[name]
    f, inputs = problem.build(problem.size)
    x, start = jax.device_put(inputs(problem.count)), time.perf_counter()
    jax.block_until_ready(jax.jit(jax.vmap(jax.value_and_grad(loopax.kernel(lambda x: f(x).sum()))))(x))
    return time.perf_counter() - start


def second_run(choose, peers):
    rows = []
    for problem in available(
        choose(PROBLEMS[name] for name in ("explicit_ode", "curve_fit", "mjx_pendulum"))
    ):
        with tempfile.TemporaryDirectory() as folder:
            first, second = (
                measure.in_fresh_process(_compile_seconds, problem.name, folder) for _ in range(2)
            )
        rows.append(
            [problem.title.format(problem.size), number(first), number(second), ratio(second / first)]
        )
    note = "The first call of a value with its gradient, in two processes that share a cache, in seconds."
    table("A second run", note, ["Problem", "First process", "Second", "Second / first"], rows)
