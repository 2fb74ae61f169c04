"""Dicts, sets and lists against Numba's own. Both compile one text, and run it on one thread."""

import heapq

import jax
import measure
import numba
import numpy as np
import report

import loopax


def count_keys(keys):
    counts = {}
    for key in keys:
        if key in counts:
            counts[key] += 1
        else:
            counts[key] = 1
    return max(list(counts.values())) + len(counts)


def longest_run(keys):
    members, longest = set(keys), 0
    for key in members:
        if key - 1 not in members:
            end = key
            while end in members:
                end += 1
            longest = max(longest, end - key)
    return longest


def sparse_grid(keys):
    cells = {(0, 0): 0.0}
    for k in range(len(keys) - 1):
        cell = (keys[k] % 300, keys[k + 1] % 300)
        cells[cell] = cells.get(cell, 0.0) + k
    total = 0.0
    for (i, j), value in cells.items():
        total += value * cells.get((j, i), 0.0)
    return total


def sliding_distinct(keys):
    window, total = {keys[0]: 1}, 0
    for k in range(1, len(keys)):
        window[keys[k]] = window.get(keys[k], 0) + 1
        if k >= 1000:
            old = keys[k - 1000]
            window[old] -= 1
            if window[old] == 0:
                del window[old]
        total += len(window)
    return total


def breadth_first(keys):
    n = len(keys) // 8
    edges = [[(i + 1) % n] for i in range(n)]
    for k in range(0, len(keys), 2):
        edges[keys[k] % n].append(keys[k + 1] % n)
    depth, queue, head = [-1] * n, [0], 0
    depth[0] = 0
    while head < len(queue):
        node = queue[head]
        head += 1
        for other in edges[node]:
            if depth[other] < 0:
                depth[other] = depth[node] + 1
                queue.append(other)
    return sum(depth)


def merge_by_heap(keys):
    heap, total = [(keys[0], 0)], 0
    for k in range(1, len(keys)):
        heapq.heappush(heap, (keys[k], k))
        if len(heap) > 10_000:
            total += heapq.heappop(heap)[1] % 7
    return total


def sort_pairs(keys):
    pairs = [(key % 1000, key) for key in keys]
    pairs.sort()
    return pairs[len(pairs) // 2][1]


WORKLOADS = [count_keys, longest_run, sparse_grid, sliding_distinct, breadth_first, merge_by_heap, sort_pairs]


def main():
    jax.config.update("jax_enable_x64", True)
    keys = np.random.default_rng(0).integers(0, 200_000, 400_000)
    rows, gains = [], []
    for f in WORKLOADS:
        ours, theirs, given = loopax.kernel(f), numba.njit(f), jax.device_put(keys)
        np.testing.assert_allclose(ours(given), theirs(keys), rtol=1e-12)
        calls = {
            "loopax": lambda k=ours, x=given: k(x).block_until_ready(),
            "Numba": lambda k=theirs: k(keys),
        }
        times = measure.best_times(calls)
        gains.append(times["Numba"] / times["loopax"])
        rows.append([f"`{f.__name__}`", *map(report.ms, times.values()), report.ratio(gains[-1])])
    rows.append(["**Geometric mean**", "", "", report.mean(gains)])
    columns = ["Workload", "loopax", "Numba", "Numba / loopax"]
    report.table("Containers", "Each takes 400,000 random keys. Times are in ms.", columns, rows)


if __name__ == "__main__":
    main()
