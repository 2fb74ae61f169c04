"""Markdown tables and the chart."""

import importlib.metadata
import math
import platform
import re
import statistics
from pathlib import Path

import jax
import measure

import loopax


def number(x, unit=""):
    """Three significant digits, or every digit before the point."""
    if x is None:
        return "-"
    return (f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}") + unit


def ms(seconds):
    return number(seconds and seconds * 1e3)


def ratio(x):
    return number(x, "x")


def megabytes(size):
    return "-" if size is None else f"{size / 1e6:,.1f}"


def mean(ratios):
    ratios = [x for x in ratios if x]
    return f"**{ratio(statistics.geometric_mean(ratios))}**" if ratios else "-"


def table(title, note, header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    print(f"\n## {title}\n\n{note}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def heading(peers):
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    hardware = f"{model[1] if model else platform.processor()} ({platform.machine()}), {measure.CORES} cores"
    if not measure.on_cpu():
        hardware = f"{jax.devices()[0].device_kind}, beside {hardware}"
    packages = {"Numba": "numba", measure.BLOCKED: "numba", "CUDA": "cuda-bindings", "Warp": "warp-lang"}
    names = ["jax", "llvmlite", "numpy", *sorted({packages[peer] for peer in peers if peer in packages})]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    print(
        f"{hardware}, {platform.system()}.\n"
        f"Python {platform.python_version()}, loopax {loopax.__version__}, {versions}.\n\n"
        "Contenders run in one process, once their values are checked against each other. They take\n"
        f"{measure.ROUNDS} turns of {measure.TURN_SECONDS} s each, and the least time of a call is given.\n"
        "Plain JAX is the fastest of up to three formulations. On batches, Numba and Warp run loopax's loop\n"
        f"over one item; {measure.BLOCKED} is Numba rearranged by hand so that it vectorises across items.\n"
        "They use IEEE arithmetic with fused multiply-adds, as loopax does, and fill results that are\n"
        "already allocated. On a CPU, Warp uses one core. On a GPU, CUDA is C++ that is tuned by hand.",
        flush=True,
    )


def chart(times, path):
    """Bars of each contender's speed over the best peer's, from `{title: {contender: seconds}}`."""
    import matplotlib
    from matplotlib.figure import Figure

    names = list(max(times.values(), key=len))
    figure = Figure((7.5, 1 + 0.55 * len(times)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    for k, (name, colour) in enumerate(
        zip(names, ["#0072b2", "#e69f00", "#d55e00", "#009e73", "#999999"], strict=False)
    ):
        speeds = [
            min(t.get(peer, math.inf) for peer in names[1:]) / t.get(name, math.inf) for t in times.values()
        ]
        places = [row - 0.4 + (k + 0.5) * height for row in range(len(times))]
        bars = axes.barh(places, speeds, height, color=colour, label=name)
        if name == "loopax":
            axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(times)), times)
    axes.set_xlabel("Speed over the best peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loopax"}):
        figure.savefig(path, metadata={"Date": None})
