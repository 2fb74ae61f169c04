"""The sections on the time and memory of gradients."""

import ctypes
import platform
import re
from pathlib import Path

import measure
import report
from report import megabytes, ms, ratio, table
from workloads import FIRST, SCALING, find

from loopax._src.runtime.handler import HANDLER

_M_MMAP_THRESHOLD = -3


def _gradient(workload):
    return measure.contenders(workload, workload.arguments(), [], wrt=workload.wrt)["loopax"]


def can_watch_memory():
    return not measure.on_cpu() or platform.libc_ver()[0] == "glibc"


def peak_bytes(call):
    """XLA does not know of a CPU's scratch and tape, so this watches pages. It needs a process of its own."""
    if not measure.on_cpu():
        return xla_bytes(call)

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**14)  # or malloc would hide a buffer in pages that it had kept
    HANDLER.free_kept_memory()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    _results = call()
    results = call.compiled.memory_analysis().output_size_in_bytes
    return max(xla_bytes(call), resident("VmHWM") - before - results)


def xla_bytes(call):
    return call.compiled.memory_analysis().temp_size_in_bytes


def _watch_memory(names):
    return {name: peak_bytes(_gradient(find(name))) for name in names}


def _memory(workloads):
    """The peak bytes of each of loopax's gradients, beyond its inputs and results."""
    if not measure.on_cpu():  # a GPU's scratch and tape are XLA's buffers
        return {w.name: xla_bytes(_gradient(w)) for w in workloads}
    names = [w.name for w in workloads]
    return measure.in_fresh_process(_watch_memory, names) if can_watch_memory() else {}


def cost(choose, peers):
    if not (chosen := choose([w for w in FIRST if w.wrt])):
        return
    rows, costs, memory = [], [], _memory(chosen)
    for w in chosen:
        args = w.arguments()
        calls = measure.contenders(w, args, {"JAX"} & set(peers), wrt=w.wrt)
        t = measure.best_times({"value": measure.contenders(w, args, [])["loopax"], **calls})
        ours, theirs = t["loopax"], t.get("JAX")
        costs.append(ours / t["value"])
        cells = [ms(t["value"]), ms(ours), ratio(costs[-1]), ms(theirs), ratio(theirs and theirs / ours)]
        sizes = memory.get(w.name), theirs and xla_bytes(calls["JAX"])
        rows.append([w.title, *cells, *map(megabytes, sizes)])
    header = ["Workload", "Value", "Gradient", "Gradient / value", "JAX's gradient", "JAX / loopax"]
    table(
        "Gradients",
        "The gradient of the sum of the results by every floating input. Times are in ms. Memory is the\n"
        "peak of a call, beyond the inputs and results, in MB: XLA's buffers, and loopax's tapes too.",
        [*header, "Memory", "JAX's memory"],
        [*rows, ["**Geometric mean**", "", "", report.mean(costs), *[""] * 4]],
    )


def scaling(choose, peers):
    rows, memory = [], _memory([w for series in SCALING for w in series])
    for series in SCALING:
        t = measure.best_times({w: _gradient(w) for w in series})
        rows += [
            [w.title, ms(t[w]), ratio(t[w] / t[series[0]]), megabytes(memory.get(w.name))] for w in series
        ]
    table(
        "How gradients scale",
        "Ten times the steps, then ten times the items. Time warping takes a known number of steps, and the\n"
        "oscillator is a `while` loop. Times are in ms. Memory is as above, in MB: tapes and checkpoints.",
        ["Workload", "Time", "Over the first", "Memory"],
        rows,
    )
