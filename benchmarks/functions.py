"""Recursion and lists against serial Numba, and how a first call's time follows the size of the source."""

import argparse
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import jax
import measure
import numba
import numpy as np

import loopax

# Numba needs each helper decorated, so the same text is loaded once with each decorator.
RECURSIVE = '''
@compiled
def _sort(a, low, high):
    if low < high:
        pivot, i = a[high], low
        for j in range(low, high):
            if a[j] < pivot:
                a[i], a[j] = a[j], a[i]
                i += 1
        a[i], a[high] = a[high], a[i]
        _sort(a, low, i - 1)
        _sort(a, i + 1, high)

@compiled
def quicksort(x):
    a = x.copy()
    _sort(a, 0, len(a) - 1)
    return a

@compiled
def _split(points, order, nodes, low, high, free):
    """Adds the tree of these points from node `free` on, and gives the next free node."""
    nodes[free, 0], nodes[free, 1] = low, high
    if high - low <= 4:
        return free + 1
    axis, total = free % 3, 0.0
    for k in range(low, high):
        total += points[order[k], axis]
    middle = low
    for k in range(low, high):
        if points[order[k], axis] * (high - low) < total:
            order[k], order[middle] = order[middle], order[k]
            middle += 1
    right = _split(points, order, nodes, low, middle, free + 1)
    nodes[free, 2] = right
    return _split(points, order, nodes, middle, high, right)

@compiled
def tree_building(points):
    nodes = np.zeros((2 * len(points), 3), np.int64)
    _split(points, np.arange(len(points)), nodes, 0, len(points), 0)
    return nodes

@compiled
def _curve(t, c):
    return math.sin(c * t * t) / (1 + t)

@compiled
def _simpson(c, a, b, fa, fm, fb, whole, tolerance):
    m = (a + b) / 2
    fl, fr = _curve((a + m) / 2, c), _curve((m + b) / 2, c)
    left, right = (m - a) / 6 * (fa + 4 * fl + fm), (b - m) / 6 * (fm + 4 * fr + fb)
    if abs(left + right - whole) < 15 * tolerance:
        return left + right
    first = _simpson(c, a, m, fa, fl, fm, left, tolerance / 2)
    return first + _simpson(c, m, b, fm, fr, fb, right, tolerance / 2)

@compiled
def quadrature(c):
    return _simpson(c[0], 0.0, 10.0, 0.0, _curve(5.0, c[0]), _curve(10.0, c[0]), 1.0, 1e-10)

@compiled
def _fibonacci(n):
    return n if n < 2 else _fibonacci(n - 1) + _fibonacci(n - 2)

@compiled
def fibonacci(n):
    return _fibonacci(n[0])

@compiled
def appending(n):
    items = [0.0]
    for i in range(n[0]):
        items.append(i * 0.5)
    return items[len(items) // 3]
'''

HELPER = """
def smooth{name}(u, rate):
    v = np.empty_like(u)
    for i in range(len(u)):
        v[i] = u[i] + rate * np.sin(u[i - 1] - u[i])
    total = 0.0
    for i in range(len(v)):
        total = 0.5 * total + v[i]
    return v + 1e-3 * total
"""

_FOLDER = tempfile.TemporaryDirectory()  # a kernel needs its source in a file


def load(source, **names):
    path = Path(_FOLDER.name, f"generated{time.perf_counter_ns()}.py")
    path.write_text(f"import math\nimport numpy as np\n{source}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module


def _function(lines, before=""):
    return before + "\ndef f(x):\n" + "".join(f"    {line}\n" for line in lines)


def _calls(n):
    return _function(
        [*(f"x = smooth(x, {k + 1} / 100)" for k in range(n)), "return x.sum()"], HELPER.format(name="")
    )


def _lines(n):
    return _function(["s = x[0]", *(f"s = np.sin(s) * x[{k % 100}] + {k}" for k in range(n)), "return s"])


def _helpers(n):
    helpers = "".join(HELPER.format(name=k) for k in range(n))
    return _function([*(f"x = smooth{k}(x, 0.1)" for k in range(n)), "return x.sum()"], helpers)


def _lists(n):
    def one(k):
        return [
            f"a{k} = [s]",
            "for v in x:",
            f"    if v > a{k}[-1]:",
            f"        a{k}.append(v)",
            f"s = a{k}[-1] / 2",
        ]

    return _function(["s = x[0]", *(line for k in range(n) for line in one(k)), "return s"])


def _depth(n):
    chain = "".join(f"def g{k + 1}(s, x):\n    return g{k}(s * x[{k}], x) + s\n" for k in range(n))
    return _function([f"return g{n}(x[0], x)"], f"def g0(s, x):\n    return np.sin(s)\n{chain}")


# The source for a size, the smaller size, and what is compiled.
GROWING = {
    "calls of one helper, with gradient": (_calls, 6, jax.value_and_grad),
    "lines": (_lines, 100, lambda f: f),
    "helpers": (_helpers, 4, lambda f: f),
    "lists": (_lists, 4, lambda f: f),
    "depth of calls": (_depth, 5, lambda f: f),
}


def first_call(source, transform):
    f, x = load(source).f, np.linspace(0, 1, 1000)
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(transform(loopax.kernel(f)))(x))
    return time.perf_counter() - start


def inputs(scale):
    rng = np.random.default_rng(0)
    return {
        "quicksort": rng.random(int(1e6 * scale)),
        "tree_building": rng.random((int(2e5 * scale), 3)),
        "quadrature": np.array([20.0 * scale]),
        "fibonacci": np.array([int(30 * scale**0.2)]),
        "appending": np.array([int(1e7 * scale)]),
    }


def contenders(name, x, peer=numba.njit):
    """Calls of loopax and of its peer, whose results agree."""
    ours = jax.jit(loopax.kernel(getattr(load(RECURSIVE, compiled=lambda f: f), name)))
    theirs, on_device = getattr(load(RECURSIVE, compiled=peer), name), jax.device_put(x)
    measure.check(f"{name} in Numba", [theirs(x)], [ours(on_device)])
    return {"loopax": lambda: ours(on_device).block_until_ready(), "Numba": lambda: theirs(x)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["running", "compiling"])
    parts = parser.parse_args().parts
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    if "running" in parts:
        print(f"{'':36}{'loopax':>10}{'Numba':>10}{'speed':>8}")
        for name, x in inputs(1).items():
            ours, theirs = measure.best_times(contenders(name, x)).values()
            print(f"{name:36}{ours * 1e3:8.2f}ms{theirs * 1e3:8.2f}ms{theirs / ours:7.2f}x", flush=True)
    if "compiling" in parts:
        first_call(_calls(1), jax.value_and_grad)  # the first of a process also compiles the runtime
        print(f"{'first call, by the number of':36}{'n':>10}{'10 n':>10}{'ratio':>8}")
        for name, (source, size, transform) in GROWING.items():
            small, large = (first_call(source(n), transform) for n in (size, 10 * size))
            print(f"{f'{name} ({size})':36}{small:9.2f}s{large:9.2f}s{large / small:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
