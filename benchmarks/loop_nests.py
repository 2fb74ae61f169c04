"""Loop nests as Numba's users write them. loopax and Numba compile the same text."""

import math

import numpy as np

try:
    from numba import prange
except ImportError:  # loopax then runs with the other peers
    from loopax import prange


def distances(x, y):
    out = np.empty((x.shape[0], y.shape[0]))
    for i in prange(x.shape[0]):
        for j in range(y.shape[0]):
            total = 0.0
            for k in range(x.shape[1]):
                d = x[i, k] - y[j, k]
                total += d * d
            out[i, j] = math.sqrt(total)
    return out


def cluster(points, centres):
    """One step of k-means."""
    n, dimensions = points.shape
    labels = np.empty(n, np.int64)
    for i in prange(n):
        best, least = 0, np.inf
        for c in range(len(centres)):
            distance = 0.0
            for k in range(dimensions):
                distance += (points[i, k] - centres[c, k]) ** 2
            if distance < least:
                best, least = c, distance
        labels[i] = best
    sums, counts = np.zeros(centres.shape), np.zeros(len(centres))
    for i in range(n):  # under `prange`, Numba would race
        counts[labels[i]] += 1.0
        for k in range(dimensions):
            sums[labels[i], k] += points[i, k]
    for c in range(len(centres)):
        for k in range(dimensions):
            sums[c, k] /= max(counts[c], 1.0)
    return sums


def heat(start):
    u, new = start.copy(), start.copy()
    rows, columns = u.shape
    for _ in range(200):
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                new[i, j] = u[i, j] + 0.2 * (around - 4.0 * u[i, j])
        u, new = new, u
    return u


def wave(start, speed):
    u, old = start.copy(), start.copy()
    nx, ny, nz = u.shape
    for _ in range(40):
        for i in prange(1, nx - 1):
            for j in range(1, ny - 1):
                for k in range(1, nz - 1):
                    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    around += u[i, j, k - 1] + u[i, j, k + 1] - 6.0 * u[i, j, k]
                    old[i, j, k] = 2.0 * u[i, j, k] - old[i, j, k] + speed[i, j, k] * around
        u, old = old, u
    return u


def eliminate(matrix):
    """LU factors, without pivoting."""
    a = matrix.copy()
    n = len(a)
    for k in range(n - 1):
        for i in prange(k + 1, n):
            factor = a[i, k] / a[k, k]
            a[i, k] = factor
            for j in range(k + 1, n):
                a[i, j] -= factor * a[k, j]
    return a


def convolve(image, weights):
    height, width = weights.shape
    out = np.empty((image.shape[0] - height + 1, image.shape[1] - width + 1))
    for i in prange(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for di in range(height):
                for dj in range(width):
                    total += weights[di, dj] * image[i + di, j + dj]
            out[i, j] = total
    return out


def pair_energy(points, charges):
    energy = 0.0
    for i in prange(len(points)):
        for j in range(i + 1, len(points)):
            dx = points[i, 0] - points[j, 0]
            dy = points[i, 1] - points[j, 1]
            dz = points[i, 2] - points[j, 2]
            energy += charges[i] * charges[j] / math.sqrt(dx * dx + dy * dy + dz * dz)
    return energy


def deposit(x, y, mass):
    """Cloud in cell. Each part of the particles has a grid of its own, or Numba would race."""
    parts, cells, n = 8, 64, len(x)
    grids = np.zeros((parts, cells + 1, cells + 1))
    for part in prange(parts):
        for p in range(part * n // parts, (part + 1) * n // parts):
            i, j = int(x[p] * cells), int(y[p] * cells)
            s, t = x[p] * cells - i, y[p] * cells - j
            grids[part, i, j] += mass[p] * (1.0 - s) * (1.0 - t)
            grids[part, i, j + 1] += mass[p] * (1.0 - s) * t
            grids[part, i + 1, j] += mass[p] * s * (1.0 - t)
            grids[part, i + 1, j + 1] += mass[p] * s * t
    return grids.sum(axis=0)


def density(samples, places):
    """A Gaussian kernel density estimate."""
    out = np.empty(len(places))
    for i in prange(len(places)):
        total = 0.0
        for j in range(len(samples)):
            z = (places[i] - samples[j]) / 0.3
            total += math.exp(-0.5 * z * z)
        out[i] = total / (len(samples) * 0.3 * math.sqrt(2.0 * math.pi))
    return out


def julia(xs, ys):
    out = np.empty((len(ys), len(xs)), np.int64)
    for i in prange(len(ys)):
        for j in range(len(xs)):
            x, y, steps = xs[j], ys[i], 0
            while steps < 200 and x * x + y * y <= 4.0:
                x, y = x * x - y * y - 0.8, 2.0 * x * y + 0.156
                steps += 1
            out[i, j] = steps
    return out
