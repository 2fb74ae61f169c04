"""Lists that change, against plain Python."""

import heapq

import jax
import numba
import numpy as np
import pytest
from support import backends
from support.oracles import agrees, check_derivatives, fails

import loopax
from loopax._src.base import settings

rng = np.random.default_rng(0)


@loopax.kernel
def largest_rectangle(heights):
    stack, best = [], 0.0
    for i in range(len(heights) + 1):
        height, start = heights[i] ** 2 if i < len(heights) else 0.0, i
        while stack and stack[-1][1] > height:
            start, top = stack.pop()
            best = max(best, top * (i - start))
        stack.append((start, height))
    return best


@backends.mostly("scalar")
def test_a_stack_of_tuples_and_its_derivatives(backend, x64):
    check_derivatives(largest_rectangle, rng.normal(size=(5, 9)))


@loopax.kernel
def depths(edges):
    depth, frontier, level = np.full(len(edges), -1), [0], 0
    while frontier:
        found = []
        for node in frontier:
            if depth[node] < 0:
                depth[node] = level
                found.extend(np.flatnonzero(edges[node] > 0.7))
        frontier, level = found, level + 1
    return depth


@loopax.kernel
def distances(edges):
    best, heap = np.full(len(edges), np.inf), [(0, 0)]  # the first number turns out to be a float
    while heap:
        distance, node = heapq.heappop(heap)
        if distance < best[node]:
            best[node] = distance
            for other, length in enumerate(edges[node]):
                heapq.heappush(heap, (distance + length, other))
    return best


@loopax.kernel
def keep_large(kept, x):
    if x > 0.3:
        kept.append(x)


@loopax.kernel
def methods(edges):
    kept = []
    same = kept
    for x in edges[0]:
        keep_large(kept, x)
    same.extend((0.5, 2))
    kept.insert(-1, 7)
    kept[0] += kept.pop(1)
    kept.sort()
    kept.remove(7 if 7 in kept else kept[0])
    kept.reverse()
    total = np.dot(kept, np.arange(len(same))) + max(kept) + sum(kept) + kept.count(0.5)
    kept.clear()
    return total + len(same)


@loopax.kernel
def typed(edges):
    doubled, whole = numba.typed.List(), numba.typed.List.empty_list(numba.int64)
    for x in edges[0]:
        doubled.append(2 * x)
        whole.append(int(9 * x))
    return doubled[-1] + whole[1] + np.array(doubled).mean()


@loopax.kernel
def comprehensions(edges):
    n = int(edges[0, 0] * 5) + 1
    pairs = [(i, x) for i in range(n) for x in edges[i] if x > 0.5]
    totals = [0] * n
    for i, x in pairs:
        totals[i] += x
    return sum(x * x for x in totals if x > 1) + np.array(pairs).sum()


@loopax.kernel
def operators(edges):
    kept = [x for x in edges[0] if x > 0.2]
    before = kept.copy()
    kept += [2.0, 3.0]
    del kept[0]
    first, second = sorted(kept[1:] + before, reverse=True)[:2]
    return first, second, len(before), list(kept)[-1], (kept[0], 1) < (kept[0], len(range(len(kept))))


SLOW = (comprehensions, methods, typed)


@pytest.mark.parametrize(
    "k", [depths, distances, operators, *(pytest.param(k, marks=pytest.mark.slow) for k in SLOW)]
)
def test_against_python(x64, k):
    with settings.override(lanes=1, verify=True):
        agrees(k, rng.random((4, 6, 6)), rtol=1e-12)


def test_failures():
    @loopax.kernel
    def k(n, i):
        items = []
        for j in range(n):
            items.append(j)
        return items.pop() + items[i]

    for n, i, message in [(0, 0, "pop from empty"), (3, 2, "index 2 is out of")]:
        with fails(message):
            jax.block_until_ready(k(n, i))
    assert k(2**22, 7) == 2**22 + 6


def test_unpacking_checks_a_run_time_length():
    @loopax.kernel
    def k(x):
        first, second = x[x > 0]
        return first - second

    assert k(np.array([5, -1, 3])) == 2
    with fails("cannot unpack 3 values into 2"):
        jax.block_until_ready(k(np.array([5, 1, 3])))
