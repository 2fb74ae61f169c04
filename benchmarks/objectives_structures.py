"""Functions to differentiate whose work is in heaps, lists, sorts, dicts and recursion."""

import heapq
import math

import numpy as np


def shortest_paths(lengths, targets):
    """Dijkstra's algorithm, from node 0 of a graph whose nodes have equally many edges."""
    distances, done = np.full(len(lengths), math.inf), np.zeros(len(lengths), np.bool_)
    distances[0], front = 0.0, [(0.0, 0)]
    while front:
        distance, node = heapq.heappop(front)
        if done[node]:
            continue
        done[node] = True
        for length, other in zip(lengths[node], targets[node], strict=True):
            if distance + length < distances[other]:
                distances[other] = distance + length
                heapq.heappush(front, (distance + length, int(other)))
    return distances[done].mean()


def queue(gaps, services):
    """The mean wait of customers at 64 servers."""
    free, now, waited = [0.0] * 64, 0.0, 0.0
    for gap, service in zip(gaps, services, strict=True):
        now += gap
        start = max(now, heapq.heappop(free))
        waited += start - now
        heapq.heappush(free, start + service)
    return waited / len(gaps)


def envelope(x):
    s = 0.0
    for value in x:
        low, high = sorted([s, value])
        s = 0.9 * high + 0.05 * low
    return s


def hull(points):
    """The length of the lower convex hull, by Andrew's chain."""
    chain = []
    for x, y in sorted([(p[0], p[1]) for p in points]):
        while len(chain) > 1:
            (ax, ay), (bx, by) = chain[-2], chain[-1]
            if (bx - ax) * (y - ay) > (by - ay) * (x - ax):
                break
            chain.pop()
        chain.append((x, y))
    length = 0.0
    for k in range(1, len(chain)):
        length += math.hypot(chain[k][0] - chain[k - 1][0], chain[k][1] - chain[k - 1][1])
    return length


def transport(x, y, directions):
    """The sliced Wasserstein distance of two clouds."""
    total = 0.0
    for direction in directions:
        total += ((np.sort(x @ direction) - np.sort(y @ direction)) ** 2).mean()
    return total


def cell_energy(points, masses):
    """Masses are binned in a sparse grid, and neighbouring cells attract."""
    cells = {}
    for point, mass in zip(points, masses, strict=True):
        cell = (int(point[0] * 300), int(point[1] * 300))
        cells[cell] = cells.get(cell, 0.0) + mass
    energy = 0.0
    for (i, j), mass in cells.items():
        energy -= mass * (cells.get((i + 1, j), 0.0) + cells.get((i, j + 1), 0.0))
    return energy


def quadrature(shape):
    """Adaptive Simpson's rule."""

    def f(x):
        return math.sin(shape[0] / (x + shape[1])) * shape[2]

    def refine(a, b, fa, fm, fb, whole, tolerance):
        m = (a + b) / 2
        fl, fr = f((a + m) / 2), f((m + b) / 2)
        left, right = (m - a) / 6 * (fa + 4 * fl + fm), (b - m) / 6 * (fm + 4 * fr + fb)
        if abs(left + right - whole) < tolerance:
            return left + right
        return refine(a, m, fa, fl, fm, left, tolerance / 2) + refine(m, b, fm, fr, fb, right, tolerance / 2)

    return refine(0.0, 1.0, f(0.0), f(0.5), f(1.0), math.inf, 1e-9)


def merge_sort(x, weights):
    """A weighted sum of order statistics, by a recursion on lists."""

    def ordered(items):
        if len(items) < 2:
            return items
        left, right = ordered(items[: len(items) // 2]), ordered(items[len(items) // 2 :])
        merged, i, j = [], 0, 0
        while i < len(left) and j < len(right):
            if right[j] < left[i]:
                merged.append(right[j])
                j += 1
            else:
                merged.append(left[i])
                i += 1
        return merged + left[i:] + right[j:]

    total = 0.0
    for value, weight in zip(ordered(list(x)), weights, strict=True):
        total += value * weight
    return total
