"""The sections on whole functions, which use no `vmap` or `grid`."""

import measure
import report
from programs import ARRAYS, BATCHED, IRREGULAR, KALMAN, NESTS, SORTS, with_its_loop
from report import ms, ratio, table


def _table(title, note, timed, rivals):
    """From `{workload: {contender: seconds}}`. The ratio is to the best of the rivals."""
    if not timed:
        return
    present = list(dict.fromkeys(name for t in timed.values() for name in t))
    gains = {
        w: min((t[name] / t["loopax"] for name in rivals if name in t and "loopax" in t), default=None)
        for w, t in timed.items()
    }
    rows = [[w.title, w.dtype, *(ms(t.get(x)) for x in present), ratio(gains[w])] for w, t in timed.items()]
    rows.append(["**Geometric mean**", "", *[""] * len(present), report.mean(gains.values())])
    rival = rivals[0] if len(rivals) == 1 else "Best peer"
    table(title, f"{note}\nTimes are in ms.", ["Workload", "Type", *present, f"{rival} / loopax"], rows)


def _against(peers, workloads):
    timed = {}
    for w in workloads:
        timed[w] = {}
        with w.precision(), measure.reported(w.name):
            timed[w] = measure.best_times(measure.contenders(w, w.arguments(), peers))
    return timed


def arrays(choose, peers):
    def among(*names):
        return [name for name in names if name in peers]

    everyone = ("NumPy", "Numba", "JAX")
    _table(
        "Array programs",
        "One NumPy text for all, rewritten for a peer that cannot run it or has a faster way. Each\n"
        "allocates its results. Numba has `fastmath=True`, and `parallel=True` where that is faster.",
        _against(among(*everyone), choose(ARRAYS)),
        everyone,
    )
    _table("A Kalman filter", "JAX runs it as a `lax.scan`.", _against(among("JAX"), choose(KALMAN)), ["JAX"])
    _table("Sorting", "Each runs `np.sort`.", _against(among("NumPy", "Numba"), choose(SORTS)), ["Numba"])


def kept_and_batched(workload, args):
    """The calls of a workload with its outer loop, and under `vmap` or `grid`. Their values agree."""
    bind = measure.peer_module("JAX").bind
    (kept, found), (batched, expected) = (
        bind(w.function, args, None) for w in (with_its_loop(workload), workload)
    )
    measure.check(f"{workload.name} with its loop", found(), expected(), workload.outliers)
    return {"loopax": kept, "Batched": batched}


def kept_loops(choose, peers):
    timed = {}
    for w in choose(BATCHED):
        timed[w] = {}
        with w.precision(), measure.reported(w.name):
            timed[w] = measure.best_times(kept_and_batched(w, w.arguments()))
    note = "Each workload as one kernel that loops over its items, against its `vmap` or `grid` form."
    _table("Outer loops kept", note, timed, ["Batched"])


def loops(choose, peers):
    kept_loops(choose, peers)
    _table(
        "Loop nests",
        "One text with `numba.prange`, which Numba compiles with `parallel=True, fastmath=True`.",
        _against({"Numba"} & set(peers), choose(NESTS)),
        ["Numba"],
    )


def irregular(choose, peers):
    _table(
        "Irregular code",
        "One text, which Numba compiles with `fastmath=True`, and `parallel=True` where that is faster.",
        _against({"Numba"} & set(peers), choose(IRREGULAR)),
        ["Numba"],
    )
