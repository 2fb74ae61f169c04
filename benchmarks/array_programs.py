"""Whole-array programs in plain NumPy. loopax compiles this text, and so does each peer that can."""

import numpy as np


def formula(x, y):
    r = np.sqrt(x * x + y * y + 1.0)
    return np.exp(-0.5 * r) * np.sin(x) + np.log(r) * y / (1.0 + r)


def polynomial(x, y):
    u = x * y + 1.0
    v = (x - y) * (x + y)
    return np.where(u > v, ((0.25 * u - 0.5) * u + 2.0) * u - v, 3.0 * v + np.abs(u))


def squared_error(x, y):
    return np.sum((x * y + 1.0) ** 2)


def softmax_rows(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def softmax_columns(x):
    e = np.exp(x - x.max(axis=0))
    return e / e.sum(axis=0)


def normalise_rows(x):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)


def normalise_columns(x):
    return (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-5)


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4.0 * u[1:-1, 1:-1]


def smooth(u):
    u = u.copy()
    for _ in range(20):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def gram(a):
    return a.T @ a


def matrix_vector(a, x):
    return a @ x


def vector_matrix(a, x):
    return x @ a


def chain(a, b, c):
    return a @ b @ c.T @ a


def cholesky_solve(a, b):
    lower, x = np.linalg.cholesky(a), b.copy()
    for i in range(len(x)):
        x[i] = (x[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    for i in range(len(x) - 1, -1, -1):
        x[i] /= lower[i, i]
        x[:i] -= x[i] * lower[i, :i]
    return x


def kalman(transition, observe, process_noise, sensor_noise, readings):
    """The filtered state after each reading."""
    n = len(transition)
    x, p, states = np.zeros(n), np.eye(n), np.empty((len(readings), n))
    for t in range(len(readings)):
        x = transition @ x
        p = transition @ p @ transition.T + process_noise
        seen = observe @ p
        gain = np.linalg.solve(seen @ observe.T + sensor_noise, seen).T
        x = x + gain @ (readings[t] - observe @ x)
        p = p - gain @ seen
        states[t] = x
    return states


def sort(x):
    return np.sort(x)
