"""Times loopax beside NumPy, Numba, JAX and Warp on JAX's default device, and prints Markdown tables.

python benchmarks/run.py                      # everything, in about half an hour
python benchmarks/run.py speed --chart speed.svg
python benchmarks/run.py styles floors -w diffuse histogram --peers Numba
python benchmarks/run.py arrays loops -w gram heat --peers NumPy Numba
"""

import argparse
import functools
import os
import sys

import derivatives
import gradients
import jax
import libraries
import measure
import numpy as np
import overheads
import peaks
import report
import whole
from programs import WHOLE
from report import ms, number, ratio, table
from workloads import ALL, FIRST, JAX_CALLS, STYLES, filling_a_gpu, find


@functools.cache
def times(workload, peers):
    with workload.precision():
        return measure.best_times(measure.contenders(workload, workload.arguments(), peers))


def comparison(title, group, choose, peers):
    timed = {}
    for w in choose(group):
        with measure.reported(f"{w.name} in loopax"):
            timed[w] = times(w, peers)
    if not timed:
        return
    present = [name for name in ("loopax", *peers) if any(name in t for t in timed.values())]
    rivals = {"Best peer / loopax": set(peers)}
    if measure.BLOCKED in present:
        rivals[f"Without {measure.BLOCKED}"] = set(peers) - {measure.BLOCKED}

    def gain(t, among):
        return min((t[peer] / t["loopax"] for peer in among & t.keys()), default=None)

    rows = [
        [w.title, w.dtype, *(ms(t.get(x)) for x in present), *(ratio(gain(t, x)) for x in rivals.values())]
        for w, t in timed.items()
    ]
    means = [report.mean(gain(t, among) for t in timed.values()) for among in rivals.values()]
    rows.append(["**Geometric mean**", "", *[""] * len(present), *means])
    table(title, "Times are in ms.", ["Workload", "Type", *present, *rivals], rows)


def jax_calls(choose, peers):
    comparison("JAX functions inside kernels", JAX_CALLS, choose, peers)
    for w in choose([find("pair_potential_vectors")]):
        spellings = {x: measure.contenders(x, x.arguments(), [])["loopax"] for x in (w, find(w.peer_name))}
        vectors, scalars = measure.best_times(spellings).values()
        print(f"\nThe pair potential on 3-vectors takes {ratio(vectors / scalars)} its time on scalars.")


def floors(choose, peers):
    if not measure.on_cpu():
        return
    rows = []
    for w in choose(ALL):
        args = w.arguments()
        with w.precision():
            results = [np.asarray(x) for x in jax.tree.leaves(jax.jit(w.function)(*args))]
        work, peak = w.work(results[0], *args), peaks.arithmetic(w.dtype)
        size = sum(x.nbytes for x in [*args, *results])
        limits = {kind: amount / getattr(peak, kind) for kind, amount in vars(work).items()}
        limits["memory"] = size / peaks.bandwidth(size)
        kind, taken = max(limits, key=limits.get), times(w, peers)["loopax"]
        counts = [f"{x / 1e6:,.1f}" for x in (work.operations, work.divisions, size)]
        rows.append(
            [w.title, w.dtype, *counts, kind, ms(limits[kind]), ms(taken), ratio(taken / limits[kind])]
        )
    single, double = peaks.arithmetic("float32"), peaks.arithmetic("float64")
    table(
        "Distance to the machine's limits",
        f"All cores together do {number(single.operations / 1e9)} billion operations a second in float32 "
        f"({number(double.operations / 1e9)} in float64), or {number(single.divisions / 1e9)} billion\n"
        f"divisions ({number(double.divisions / 1e9)}); a square root counts as one. A chained multiply-add "
        f"takes {number(1e9 / single.chain)} ns. The memory floor is the\n"
        "time to read as many bytes as the inputs and results hold, from the cache that they fit. The floor\n"
        "is the largest of these. It ignores gathers and idle lanes. Counts are in millions, times in ms.",
        [
            "Workload",
            "Type",
            "Operations",
            "Divisions",
            "Bytes",
            "Limit",
            "Floor",
            "loopax",
            "loopax / floor",
        ],
        rows,
    )


SECTIONS = {
    "speed": functools.partial(comparison, "Eight workloads", FIRST),
    "gradients": gradients.cost,
    "scaling": gradients.scaling,
    "long-gradients": derivatives.long_programs,
    "objectives": derivatives.objective_derivatives,
    "whole-gradients": derivatives.over_value,
    "finite-elements": derivatives.finite_elements,
    "jax-calls": jax_calls,
    "libraries": libraries.section,
    "library-growth": libraries.growth,
    "styles": functools.partial(comparison, "Six more styles", STYLES),
    "arrays": whole.arrays,
    "loops": whole.loops,
    "irregular": whole.irregular,
    "threads": overheads.threads,
    "first-call": overheads.first_call,
    "second-run": libraries.second_run,
    "call-cost": overheads.call_cost,
    "floors": floors,
}


def main(argv=None):
    # Numba and Warp need some of a GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    names = list(dict.fromkeys(w.name for w in ALL + WHOLE + derivatives.LONG + derivatives.OBJECTIVES))
    names += [*(w.name for w in derivatives.STRUCTURES), *libraries.PROBLEMS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of: {' '.join(SECTIONS)}")
    parser.add_argument(
        "-w",
        "--workloads",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=f"any of: {' '.join(names)}",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=measure.PEERS | measure.WHOLE_PEERS,
        help="by default, all that are installed",
    )
    parser.add_argument("--fill-gpu", action="store_true", help="use sizes that fill a large GPU")
    parser.add_argument("--chart", metavar="FILE.svg", help="draw the section `speed`; needs matplotlib")
    options = parser.parse_args(argv)
    peers = tuple(measure.installed_peers() if options.peers is None else options.peers)

    def choose(group):
        chosen = (w for w in group if w.name in options.workloads)
        return [
            filling_a_gpu(w) if options.fill_gpu and w.name not in libraries.PROBLEMS else w for w in chosen
        ]

    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if options.chart and not (peers and choose(FIRST)):
        parser.error("--chart needs a peer and one of the first eight workloads")
    report.heading(peers)
    for section in options.sections or SECTIONS:
        SECTIONS[section](choose, peers)
    if options.chart:
        report.chart({w.title: times(w, peers) for w in choose(FIRST)}, options.chart)
    if measure.failures:
        sys.exit(f"\nThese failed: {', '.join(measure.failures)}.")


if __name__ == "__main__":
    main()
