"""Ctrl-C. Each scenario runs in a process of its own, which signals itself."""

import os
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest
from support import backends
from support.gpu_free import run_python

import loopax

RUNAWAY, HARMLESS = np.float32(0.3), np.float32(-1)


@loopax.kernel
def spin(x):
    while x > 0:
        x = 3.7 * x * (1 - x)
    return x


@loopax.kernel
def nested(x):
    """Neither loop is long by itself."""
    for _ in range(2**22 if x > 0 else 0):
        for _ in range(2**22):
            x = 3.7 * x * (1 - x)
    return x


@loopax.kernel
def in_a_map(x):
    y = np.empty(100)
    for i in range(100):
        y[i] = spin(x + i / 1000)
    return y[np.argmin(y)]


def lenient(x):
    assert x < 1
    return spin(x)


def many(k):
    return lambda x: jax.vmap(k)(np.full(300, x))[0]


def interrupt_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def stops_and_works_again(f):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook does before each cell
    assert f(HARMLESS) == -1
    time.sleep(0.3)
    interrupt_soon()
    try:
        f(RUNAWAY).block_until_ready()
    except KeyboardInterrupt:
        assert f(HARMLESS) == -1
    else:
        raise AssertionError("it was not stopped")


def one_loop():
    stops_and_works_again(spin)
    stops_and_works_again(spin)


def other_loops():
    for f in (nested, many(spin), many(loopax.kernel(lenient, on_error="nan"))):
        stops_and_works_again(f)
    with backends.use("simd"):
        stops_and_works_again(in_a_map)
    stops_and_works_again(lambda x: -jax.grad(spin)(x))
    stops_and_works_again(loopax.kernel(lambda x: print(x) or spin(x)))
    stops_and_works_again(loopax.kernel(lambda x: (y := spin(x), print(y))[0]))
    if sys.version_info >= (3, 12):
        stops_and_works_again(jax.jit(spin))


def own_handler():
    """The loop goes on until the process ends."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    spin(HARMLESS)
    signal.signal(signal.SIGINT, lambda *_: print("handled", flush=True))
    thread = threading.Thread(target=lambda: spin(RUNAWAY).block_until_ready(), daemon=True)
    thread.start()
    interrupt_soon()
    time.sleep(2)
    print(thread.is_alive(), flush=True)
    os._exit(0)


def test_a_runaway_loop_stops_and_the_next_call_works():
    run_python(__file__, "one_loop", timeout=100)


@pytest.mark.slow
def test_nests_lanes_threads_gradients_and_prints_stop():
    run_python(__file__, "other_loops")


@pytest.mark.slow
def test_a_program_with_its_own_handler_is_left_alone():
    assert run_python(__file__, "own_handler").split() == ["handled", "True"]


def test_only_a_loop_that_may_be_long_polls():
    @loopax.kernel
    def walk(x, start, stop):
        total = 0.0
        for i in range(start, stop):
            total = total / 2 + x[i]
        return total

    assert "load volatile" not in loopax.inspect(walk, np.ones(1000), 0, 1)[0].llvm
    assert loopax.inspect(spin, RUNAWAY)[0].llvm.count("load volatile") == 1


if __name__ == "__main__":
    globals()[sys.argv[1]]()
