"""The sections on threads, compile time and the cost of a call."""

import os
import time

import jax
import jax.numpy as jnp
import measure
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from report import ms, number, ratio, table
from workloads import FIRST, find

import loopax

COMPUTE_BOUND = ("mandelbrot", "kepler", "time_warp", "ode", "pair_potential")


def _times_on(cores, names):
    # JAX's back end has not started yet, so its threads will be limited too.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    calls = {name: measure.contenders(find(name), find(name).arguments(), [])["loopax"] for name in names}
    return measure.best_times(calls)


def threads(choose, peers):
    names = [w.name for w in choose(FIRST) if w.name in COMPUTE_BOUND]
    if not (names and measure.on_cpu() and measure.CORES > 1 and hasattr(os, "sched_setaffinity")):
        return
    one, two = (measure.in_fresh_process(_times_on, cores, names) for cores in (1, 2))
    table(
        "Two threads over one",
        "The compute-bound workloads, in processes limited to one core and to two. Times are in ms.",
        ["Workload", "One", "Two", "Speed-up"],
        [[find(name).title, ms(one[name]), ms(two[name]), ratio(one[name] / two[name])] for name in names],
    )


def _first_call(name, peer, with_gradient, results):
    workload = find(name)
    args, module = workload.arguments(), measure.peer_module(peer or "JAX")
    start = time.perf_counter()
    f = measure.formulations(peer, workload)[0] if peer else workload.function
    if with_gradient:
        f = jax.value_and_grad(module.total(f), workload.wrt)
    call, _ = module.bind(f, args, results)
    call()
    return time.perf_counter() - start


def _first_jit():
    start = time.perf_counter()
    jax.jit(lambda x: x + 1)(np.float32(0)).block_until_ready()
    return time.perf_counter() - start


def _processes():
    return measure.ROUNDS if measure.on_cpu() else 1  # one takes seconds to start on a GPU


def _least(f, *args):
    return min(measure.in_fresh_process(f, *args) for _ in range(_processes()))


def first_call(choose, peers):
    numba = "Numba" if "Numba" in peers else None
    rows = []
    for w in choose(FIRST):
        shapes = jax.tree.leaves(jax.eval_shape(w.function, *w.arguments()))
        results = [np.zeros(x.shape, x.dtype) for x in shapes]
        value = _least(_first_call, w.name, None, False, results)
        both = _least(_first_call, w.name, None, True, results) if w.wrt else None
        peer = numba and _least(_first_call, w.name, numba, False, results)
        shares = [ratio(x and peer and x / peer) for x in (value, both)]
        rows.append([w.title, ms(value), ms(both), ms(peer), *shares])
    table(
        "First call",
        f"One call in a fresh process, after the imports: the least of {_processes()}, in ms. "
        f"loopax's includes\nJAX's own start. A first `jit` of `x + 1` takes {ms(_least(_first_jit))} ms.",
        ["Workload", "Value", "With gradient", "Numba's value", "Value / Numba", "With gradient / Numba"],
        rows,
    )


@loopax.kernel
def successor(x):
    return x + 1.0


def call_cost(choose, peers, steps=5000, calls=200):
    def scan(step):
        f = jax.jit(lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=steps)[0])
        return lambda: f(zero).block_until_ready()

    def repeat(f):
        def run():
            x = zero
            for _ in range(calls):
                x = f(x).block_until_ready()
            return x

        return run

    def callback(context, out, x):
        np.add(np.asarray(x), 1, out=np.asarray(out))

    # A callback that uses NumPy needs the CPU's memory.
    with jax.default_device(jax.devices("cpu")[0]):
        zero = jnp.zeros((), jnp.float32)
        in_python = buffer_callback(callback, jax.ShapeDtypeStruct((), jnp.float32))
        plain = repeat(jax.jit(lambda x: x + 1.0))
        cases = [
            ("A step of `lax.scan`", steps, scan(successor), "`buffer_callback`", scan(in_python)),
            ("A call under `jit`", calls, repeat(jax.jit(successor)), "`jit` of `x + 1`", plain),
            ("An eager call", calls, repeat(successor), "`jit` of `x + 1`", plain),
        ]
        rows = []
        for title, count, ours, name, theirs in cases:
            measure.check(name, [theirs()], [ours()])
            a, b = measure.best_times({"loopax": ours, name: theirs}).values()
            rows.append([title, number(a / count * 1e6), name, number(b / count * 1e6), ratio(a / b)])
    table(
        "The cost of a call",
        "A kernel that adds 1 to a scalar, on the CPU. Times are in microseconds.",
        ["Use", "loopax", "Peer", "Peer's time", "loopax / peer"],
        rows,
    )
