"""Checks that contenders agree, and measures their time and memory."""

import contextlib
import functools
import importlib
import importlib.util
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
ROUNDS = 3
TURN_SECONDS = 0.1
PAUSE_SECONDS = 0.01
LONGEST_PAUSES = 50

BLOCKED = "Numba-SIMD"
# Each module has functions named after workloads, and `bind(f, args, results)`, which gives `(call, fetch)`.
# `call()` runs `f` on inputs that are already on the device, and waits. `fetch()` also gives the results.
PEERS = {
    "Numba": "peer_numba",
    BLOCKED: "peer_blocks",
    "CUDA": "peer_cuda",
    "JAX": "peer_jax",
    "Warp": "peer_warp",
}
# For a whole function, a module has `formulations(text)` in place of the named functions.
WHOLE_PEERS = {"NumPy": "whole_numpy", "Numba": "whole_numba", "JAX": "whole_jax"}

failures = []


def on_cpu():
    return jax.default_backend() == "cpu"


def installed_peers():
    by_hand = dict.fromkeys(["Numba", BLOCKED], "numba") if on_cpu() else {"CUDA": "cuda"}
    packages = by_hand | {"JAX": "jax", "Warp": "warp", "NumPy": "numpy"}
    return [peer for peer, package in packages.items() if importlib.util.find_spec(package)]


def peer_module(peer, whole=False):
    return importlib.import_module((WHOLE_PEERS if whole else PEERS)[peer])


def formulations(peer, workload):
    if peer not in (WHOLE_PEERS if workload.text else PEERS):
        return []
    if workload.text:
        return peer_module(peer, whole=True).formulations(workload.text)
    found = getattr(peer_module(peer), workload.peer_name or workload.name, [])
    return found if isinstance(found, list) else [found]


def check(label, results, expected, outliers=0):
    for x, y in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise AssertionError(f"{label} gives {x.dtype}{x.shape}, and loopax {y.dtype}{y.shape}.")
        tolerance = {"float32": 1e-3, "float64": 1e-9}.get(y.dtype.name, 0)
        scale = np.abs(np.where(np.isfinite(y), y, 0)).mean()
        wrong = 1 - np.isclose(x, y, tolerance, tolerance * scale).mean()
        if wrong > outliers:
            raise AssertionError(f"{label} differs from loopax in {wrong:.3%} of its results.")


@contextlib.contextmanager
def reported(label, must_fit=True):
    """A failure inside is printed and counted, and the run goes on."""
    try:
        yield
    except Exception as error:
        if not must_fit and "RESOURCE_EXHAUSTED" in str(error):
            return print(f"\nLeft out: {label}, in a formulation that does not fit in memory.", flush=True)
        failures.append(label)
        print(f"\nFailed: {label}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)


def checked_calls(workload, args, peers, guard=contextlib.nullcontext, **options):
    """For loopax and each peer that has this workload, a call for each formulation. Their values agree."""
    call, fetch = peer_module("JAX").bind(workload.function, args, None, **options)
    calls, expected = {"loopax": [call]}, fetch()
    for peer in peers:
        for f in formulations(peer, workload):
            with guard(label := f"{workload.name} in {peer}"):
                results = [np.full(x.shape, -1, x.dtype) for x in expected]
                call, fetch = peer_module(peer, bool(workload.text)).bind(f, args, results, **options)
                check(label, fetch(), expected, workload.outliers)
                calls.setdefault(peer, []).append(call)
    return calls


def fastest(calls):
    return min(calls, key=_turn) if len(calls) > 1 else calls[0]


def contenders(workload, args, peers, **options):
    """The fastest call of each. A peer that fails is reported and left out."""
    checked = checked_calls(workload, args, peers, functools.partial(reported, must_fit=False), **options)
    return {name: fastest(calls) for name, calls in checked.items()}


def _wait_for_idle_threads():
    """OpenBLAS's and Numba's workers spin after a call, and would take a core from the next contender."""
    for _ in range(LONGEST_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 20:
            return


def _turn(call):
    _wait_for_idle_threads()
    best, deadline = math.inf, time.perf_counter() + TURN_SECONDS
    while best == math.inf or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return best


def best_times(calls):
    """The least time of each call in seconds, over rounds in which they take turns."""
    rounds = [{name: _turn(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in calls}


def in_fresh_process(f, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(f, *args).result()
