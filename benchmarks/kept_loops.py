"""The workloads of `kernels.py` with their outer loops kept, where `workloads.py` uses `vmap` or `grid`."""

import kernels
import numpy as np
from loop_nests import prange


def mandelbrot(xs, ys):
    out = np.empty((len(ys), len(xs)), int)
    for i in range(len(ys)):
        for j in range(len(xs)):
            out[i, j] = kernels.mandelbrot(xs[j], ys[i])
    return out


def kepler(means, es):
    out = np.empty_like(means)
    for i in range(len(means)):
        out[i] = kernels.kepler(means[i], es[i])
    return out


def tridiagonal(a, b, c, d):
    out = np.empty_like(d)
    for i in range(len(d)):
        out[i] = kernels.tridiagonal(a[i], b[i], c[i], d[i])
    return out


def time_warp(x, y):
    out = np.empty(len(x), x.dtype)
    for i in range(len(x)):
        out[i] = kernels.time_warp(x[i], y[i])
    return out


def ode(xs, vs, mus):
    out_x, out_v = np.empty_like(xs), np.empty_like(vs)
    for i in range(len(xs)):
        out_x[i], out_v[i] = kernels.ode(xs[i], vs[i], mus[i])
    return out_x, out_v


def csr_matvec(starts, columns, values, x):
    out = np.empty(len(starts) - 1, x.dtype)
    for row in range(len(out)):
        out[row] = kernels.csr_matvec(row, starts, columns, values, x)
    return out


def pair_potential(p, points):
    out = np.empty(len(p), p.dtype)
    for i in range(len(p)):
        out[i] = kernels.pair_potential(p[i], points)
    return out


def barrier_option(keys, volatilities):
    out = np.empty_like(volatilities)
    for i in range(len(keys)):
        out[i] = kernels.barrier_option(keys[i], volatilities[i])
    return out


def orbit(ps, vs):
    out_p, out_v = np.empty_like(ps), np.empty_like(vs)
    for i in range(len(ps)):
        out_p[i], out_v[i] = kernels.orbit(ps[i], vs[i])
    return out_p, out_v


def pair_potential_vectors(p, points):
    out = np.empty(len(p), p.dtype)
    for i in range(len(p)):
        out[i] = kernels.pair_potential_vectors(p[i], points)
    return out


def interpolate(xs, knots, values):
    out = np.empty_like(xs)
    for i in range(len(xs)):
        out[i] = kernels.interpolate(xs[i], knots, values)
    return out


def pulses(signals):
    counts, areas = np.empty(len(signals), int), np.empty(len(signals), signals.dtype)
    for i in range(len(signals)):
        counts[i], areas[i] = kernels.pulses(signals[i])
    return counts, areas


def garch(omegas, alphas, betas, returns):
    out = np.empty_like(omegas)
    for i in range(len(out)):
        out[i] = kernels.garch(omegas[i], alphas[i], betas[i], returns)
    return out


def diffuse(u):
    out = np.empty_like(u)
    for i in range(u.shape[0]):
        for j in range(u.shape[1]):
            out[i, j] = kernels.diffuse(i, j, u)
    return out


def histogram(x, weights):
    bins = np.zeros(256, weights.dtype)
    for i in prange(len(x)):  # like `grid`'s sum, it may add in any order
        if 0 <= x[i] < 1:
            bins[int(x[i] * 256)] += weights[i]
    return bins


def forest(x, roots, feature, threshold, left, right, value):
    out = np.empty(len(x), x.dtype)
    for i in range(len(x)):
        out[i] = kernels.forest(x[i], roots, feature, threshold, left, right, value)
    return out
