"""Ctrl-C. Each scenario runs in a process of its own, which signals itself."""

import ctypes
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
from support.oracles import fails

import loopax
from loopax._src.runtime import machine, words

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


def interrupt_soon(seconds=0.3):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


def stops_and_works_again(f, resets=True):
    if resets:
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


@loopax.kernel
def churn(x, turns):
    for _ in range(turns):
        x = 3.7 * x * (1 - x)
    return x


@jax.jit
def train(parameters, turns):
    """The products make XLA run it on a thread of its own."""
    return parameters.at[0, 0].set(churn(RUNAWAY + 0 * (parameters @ parameters)[0, 0], turns))


def turns_for(seconds):
    churn(RUNAWAY, 1)
    start = time.perf_counter()
    churn(RUNAWAY, 30_000_000).block_until_ready()
    return int(30_000_000 * seconds / (time.perf_counter() - start))


def compilation():
    """The signal comes as XLA's compiler starts, and waits for the first line of Python to run."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def f(x):
        for k in range(40):
            x = jax.lax.sort(jax.numpy.sin(x * k))
        return spin(x[0] * 0 - 1)

    jitted, x = jax.jit(f), np.ones(10, np.float32)
    lowered, main = jitted.lower(x), threading.get_ident()

    def interrupt_the_compiler():
        while sys._current_frames()[main].f_code.co_name != "backend_compile_and_load":
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_the_compiler, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        lowered.compile()
    assert jitted(x) == -1


def long_step():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    turns = turns_for(1.2)
    parameters = train(np.zeros((99, 99), np.float32), turns).block_until_ready()
    want = float(parameters[0, 0])
    interrupt_soon(0.1)
    with pytest.raises(KeyboardInterrupt):
        parameters = train(parameters, turns)
        time.sleep(10)
    assert parameters[0, 0] == want

    # The same step is stopped by a second Ctrl-C, though it would end within its grace.
    result = train(parameters, turns)
    for _ in range(2):
        interrupt_soon(0.05)
        with pytest.raises(KeyboardInterrupt):
            time.sleep(10)
    with fails("Ctrl-C"):
        result.block_until_ready()


def workers():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    turns, parameters, results = turns_for(1), np.zeros((99, 99), np.float32), []
    train(parameters, 1)
    again = loopax.kernel(lambda turns: churn(RUNAWAY, turns))
    again(1)
    for work in (lambda: np.asarray(train(parameters, turns))[0, 0], lambda: again(turns)):
        thread = threading.Thread(target=lambda work=work: results.append(float(work())))
        thread.start()
        interrupt_soon(0.1)
        with pytest.raises(KeyboardInterrupt):
            time.sleep(10)
        thread.join()
    assert len(results) == 2 and results[0] == results[1]

    # A thread that is idle does not save the main thread's call.
    threading.Thread(target=lambda: time.sleep(100), daemon=True).start()
    endless = jax.jit(lambda x, m: spin(x + (m @ m)[0, 0]))
    stops_and_works_again(lambda x: endless(x, parameters))


def refs():
    @loopax.kernel
    def count(calls, x):
        calls[0] += 1
        return spin(x)

    for size in (2, 10_000):
        calls = jax.new_ref(jax.numpy.ones(size))
        stops_and_works_again(lambda x, calls=calls: count(calls, x))
        assert calls[0] in (3, 4) and calls[1] == 1


def test_a_ref_outlives_the_call_that_is_stopped():
    run_python(__file__, "refs", timeout=100)


def chain_a_native_handler():
    """As `import polars` does."""
    module = words.Module()
    module.reserve("found", 256)
    c = words.Code(module, "handler", 3)
    c.ret(c.call(c.address_of("found").load(), *c.args))
    c = words.Code(module, "install", 0)
    c.call_int("sigaction", signal.SIGINT.value, 0, c.address_of("found"))
    c.ret(c.call("signal", signal.SIGINT.value, c.address_of("handler")))
    ctypes.PYFUNCTYPE(None)(*machine.load_support(str(module), ["install"]))()


def chained_handler(order):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if order == "after":
        spin(HARMLESS)
    chain_a_native_handler()
    stops_and_works_again(spin, resets=False)


def test_a_compilation_is_interrupted_and_the_next_call_works():
    run_python(__file__, "compilation", timeout=100)


def test_a_long_step_survives_one_ctrl_c_but_not_two():
    run_python(__file__, "long_step", timeout=100)


@pytest.mark.slow
def test_the_kernels_of_other_threads_go_on():
    run_python(__file__, "workers", timeout=100)


@pytest.mark.parametrize("order", ["before", pytest.param("after", marks=pytest.mark.slow)])
def test_a_library_may_chain_a_handler(order):
    run_python(__file__, "chained_handler", order, timeout=100)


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
    globals()[sys.argv[1]](*sys.argv[2:])
