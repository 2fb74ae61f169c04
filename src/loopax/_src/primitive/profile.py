"""`profile`: where the kernels in a JAX function spend time and memory.

Note [Profiles]. The function is compiled anew, with a `Probe` in the settings, which are part of each
cache's key. That gives the code a line table, and a timer's signal samples the program counter. So lines cost
what they cost in an ordinary run, and ordinary code has no trace of any of this.
"""

import collections
import linecache
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from loopax._src.base import phases, settings, tracebacks
from loopax._src.codegen.probes import Probe, Site
from loopax._src.primitive import direct
from loopax._src.primitive.profile_report import Line, Profile
from loopax._src.runtime.cores import cores
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.sampler import MOST_SAMPLES, Sample, Sampler

SECONDS = 1.0  # of sampling
_LEAST_INTERVAL = 1e-3

_one_at_a_time = threading.Lock()  # a process has one timer


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `fn(*args, **kwargs)` on the CPU, and finds what each line of its kernels costs.

    It compiles `fn` anew, and then calls it for a second, and at least once more. So a function that
    writes to its arguments does that several times. It needs Linux.

    Args:
        fn: Any JAX function, such as `jax.vmap` or `jax.grad` of a kernel.
        *args: Its arguments. Arrays on a GPU are copied to the CPU first.
        **kwargs: Its keyword arguments.

    Returns:
        A report that prints as a table, and shows in a notebook as the source with bars. It has `seconds`
        for one call, `first_call`, a dict of seconds by phase, and `lines`, the slowest first. A line has
        `file`, `line`, `text`, `value_seconds`, `backward_seconds`, `allocated_bytes`, `taped_bytes`,
        `lanes` and `threads`. Its seconds are CPU time in one call, summed over threads.
    """
    if not direct.is_direct():
        raise TypeError(
            "loopax.profile runs its function, so call it outside jax.jit, jax.grad and jax.vmap."
        )
    probe, sampler, device = Probe(), Sampler(), jax.devices("cpu")[0]
    args, kwargs = _on_cpu((args, kwargs), device)

    def call() -> float:
        start = time.perf_counter()
        jax.block_until_ready(fn(*args, **kwargs))
        return time.perf_counter() - start

    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError("Another loopax.profile is under way in this process. Wait for its end.")
    try:
        with settings.override(probe=probe), jax.default_device(device), HANDLER.watching(sampler.notice):
            with phases.timed() as first_call:
                unexplained = call() - sum(first_call.values())
            for cell in probe.taped.values():
                cell.value = 0
            interval = max(_LEAST_INTERVAL, (SECONDS + unexplained) * cores() / MOST_SAMPLES)
            with sampler.running(interval):
                cpu_start, times = time.process_time(), [call()]
                deadline = time.perf_counter() + SECONDS - times[0]
                while time.perf_counter() < deadline:
                    times.append(call())
                cpu_seconds = (time.process_time() - cpu_start) / len(times)
    finally:
        _one_at_a_time.release()
    seconds, samples = sum(times) / len(times), list(sampler.samples())
    run = min(seconds, max(unexplained, 0))
    first_call |= {"JAX and XLA": max(unexplained - run, 0), "run": run}
    lines = _lines(probe, samples, cpu_seconds / max(len(samples), 1), len(times))
    ordered = sorted(lines, key=lambda x: (-x.seconds, -x.allocated_bytes - x.taped_bytes, x.file, x.line))
    return Profile(tuple(ordered), seconds, cpu_seconds, dict(first_call), len(times), len(samples))


def _on_cpu(tree: Any, device: Any) -> Any:
    def is_elsewhere(x: Any) -> bool:
        return isinstance(x, jax.Array) and any(other.platform != "cpu" for other in x.devices())

    # To rebuild a tree would sort its dicts and copy its objects.
    if not any(map(is_elsewhere, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: jax.device_put(x, device) if is_elsewhere(x) else x, tree)


def _totals(cells: dict[tuple[Site, Any], Any]) -> collections.Counter[Site]:
    totals = collections.Counter[Site]()
    for (site, _), cell in cells.items():
        totals[site] += cell.value
    return totals


def _lines(probe: Probe, samples: Sequence[Sample], seconds_each: float, calls: int) -> Iterator[Line]:
    sites = list(probe.sites)
    seen = [(site, sample.thread) for sample in samples if (site := sites[sample.line])]
    hits = collections.Counter(site for site, _ in seen)
    # The runtime shares only work that is long enough.
    has_shared = len({thread for site, thread in seen if site.threads}) > 1
    by_line = collections.defaultdict[tuple[str, int], list[Site]](list)
    places, taped, allocated = {}, _totals(probe.taped), _totals(probe.allocated)
    for site in dict.fromkeys([*filter(None, sites), *taped, *allocated]):
        if where := tracebacks.users_part(site.location):
            by_line[where.file, where.line].append(site)
            places[where.file, where.line] = where
    for key, own in by_line.items():
        usual = max(own, key=lambda site: (hits[site], site.lanes, site.threads))
        yield Line(
            *key,
            text=(places[key].text or linecache.getline(*key)).rstrip(),
            value_seconds=seconds_each * sum(hits[site] for site in own if not site.is_backward),
            backward_seconds=seconds_each * sum(hits[site] for site in own if site.is_backward),
            allocated_bytes=sum(allocated[site] for site in own),
            taped_bytes=sum(taped[site] for site in own) // calls,
            lanes=usual.lanes,
            threads=usual.threads and has_shared,
        )
