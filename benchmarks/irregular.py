"""Graphs, searches and sweeps as Numba's users write them. loopax and Numba compile the same text."""

import heapq
import math

import numpy as np
from loop_nests import prange


def breadth_first(starts, targets):
    depth, queue = np.full(len(starts) - 1, -1), np.empty(len(starts) - 1, np.int64)
    depth[0], queue[0], head, tail = 0, 0, 0, 1
    while head < tail:
        node = queue[head]
        head += 1
        for k in range(starts[node], starts[node + 1]):
            other = targets[k]
            if depth[other] < 0:
                depth[other] = depth[node] + 1
                queue[tail] = other
                tail += 1
    return depth


def components(edges):
    """Union-find, with path halving."""
    parent = np.arange(len(edges))
    for k in range(len(edges)):
        a, b = edges[k, 0], edges[k, 1]
        while parent[a] != a:
            parent[a] = parent[parent[a]]
            a = parent[a]
        while parent[b] != b:
            parent[b] = parent[parent[b]]
            b = parent[b]
        if a != b:
            parent[max(a, b)] = min(a, b)
    return parent


def shortest_paths(starts, targets, lengths):
    distance = np.full(len(starts) - 1, 1e30)
    distance[0] = 0.0
    heap = [(0.0, 0)]
    while heap:
        d, node = heapq.heappop(heap)
        if d > distance[node]:
            continue
        for k in range(starts[node], starts[node + 1]):
            if d + lengths[k] < distance[targets[k]]:
                distance[targets[k]] = d + lengths[k]
                heapq.heappush(heap, (d + lengths[k], np.int64(targets[k])))
    return distance


def row_softmax(starts, scores):
    """Over the edges of each node, as in graph attention."""
    out = np.zeros(len(scores))
    for i in prange(len(starts) - 1):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            out[k] = math.exp(scores[k])
            total += out[k]
        for k in range(starts[i], starts[i + 1]):
            out[k] /= total
    return out


def overlaps(m):
    """Which pairs of rows are both large in some column."""
    out = np.zeros((len(m), len(m)), np.bool_)
    for i in prange(len(m)):
        for j in range(len(m)):
            found = False
            for k in range(m.shape[1]):
                if m[i, k] > 0.93 and m[j, k] > 0.93:
                    found = True
                    break
            out[i, j] = found
    return out


def first_match(text, patterns):
    out = np.full(len(patterns), -1)
    for p in prange(len(patterns)):
        for i in range(len(text) - 2):
            if text[i] == patterns[p, 0] and text[i + 1] == patterns[p, 1] and text[i + 2] == patterns[p, 2]:
                out[p] = i
                break
    return out


def peaks(x):
    """Packs the positions of the local maxima."""
    out, count = np.zeros(len(x), np.int64), 0
    for i in range(1, len(x) - 1):
        if x[i] > x[i - 1] and x[i] > x[i + 1]:
            out[count] = i
            count += 1
    return out


def time_warping(x, y):
    cost = np.full((len(x) + 1, len(y) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, len(x) + 1):
        for j in range(1, len(y) + 1):
            cost[i, j] = abs(x[i - 1] - y[j - 1]) + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[-1].copy()


def alignment(a, b):
    """Smith and Waterman's score."""
    score, best = np.zeros((len(a) + 1, len(b) + 1), np.int32), 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            match = score[i - 1, j - 1] + (2 if a[i - 1] == b[j - 1] else -1)
            score[i, j] = max(0, match, score[i - 1, j] - 1, score[i, j - 1] - 1)
            best = max(best, score[i, j])
    return np.full(1, best, np.int64)


def gauss_seidel(u):
    u = u.copy()
    for _ in range(5):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


def nearest(points, queries, splits):
    """A walk through a k-d tree in heap order, whose leaves hold four points each."""
    out = np.empty(len(queries))
    for q in prange(len(queries)):
        nodes, axes, gaps = np.empty(64, np.int64), np.empty(64, np.int64), np.empty(64)
        nodes[0], axes[0], gaps[0], top, best = 1, 0, 0.0, 1, np.inf
        while top > 0:
            top -= 1
            node, axis = nodes[top], axes[top]
            if gaps[top] >= best:
                continue
            while node < len(splits):
                gap = queries[q, axis] - splits[node]
                node, axis = 2 * node + (1 if gap > 0 else 0), (axis + 1) % 3
                nodes[top], axes[top], gaps[top] = node ^ 1, axis, gap * gap
                top += 1
            first = 4 * (node - len(splits))
            for p in range(first, first + 4):
                distance = 0.0
                for k in range(3):
                    distance += (points[p, k] - queries[q, k]) ** 2
                best = min(best, distance)
        out[q] = best
    return out


def pair_forces(x, starts, others):
    """Over a list of neighbours, with an innermost loop of three turns."""
    force = np.zeros_like(x)
    for i in prange(len(x)):
        for n in range(starts[i], starts[i + 1]):
            j, square = others[n], 0.01
            for k in range(x.shape[1]):
                square += (x[i, k] - x[j, k]) ** 2
            if square < 4.0:
                for k in range(x.shape[1]):
                    force[i, k] += (x[i, k] - x[j, k]) / (square * square)
    return force


# Inputs


def graph(r, n):
    """Eight edges from a node on average."""
    starts = np.concatenate([[0], np.cumsum(r.integers(1, 16, n))])
    return starts, r.integers(0, n, starts[-1])


def weighted_graph(r, n):
    starts, targets = graph(r, n)
    return starts, targets, r.random(len(targets))


def tree(r, n):
    leaves = 1 << (n // 4).bit_length()
    points, splits = r.random((4 * leaves, 3)), np.zeros(leaves)
    for depth in range(leaves.bit_length() - 1):
        groups = points.reshape(1 << depth, -1, 3)
        groups = np.take_along_axis(groups, np.argsort(groups[..., depth % 3])[..., None], 1)
        splits[1 << depth : 2 << depth] = groups[:, groups.shape[1] // 2, depth % 3]
        points = groups.reshape(-1, 3)
    return points, r.random((n, 3)), splits
