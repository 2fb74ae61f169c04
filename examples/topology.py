"""Finds the stiffest cantilever that 40% of a plate can make, by finite elements and a gradient.

Assembly and conjugate gradients are plain loops. `lax.custom_linear_solve` tells that they solve a linear
system, so the gradient takes one more solve, and keeps nothing of the iterations.
"""

import time
from typing import NamedTuple

import common
import jax
import numpy as np
import scipy.ndimage
import scipy.sparse.linalg

import loopax

TOLERANCE, VOLUME, VOID = 1e-8, 0.4, 1e-3


class Mesh(NamedTuple):
    starts: np.ndarray  # of the rows of the stiffness matrix
    columns: np.ndarray
    diagonal: np.ndarray  # the place of each row's own entry
    places: np.ndarray  # of each element's 64 entries, or -1 at a support
    element: np.ndarray  # those entries, for solid material
    load: np.ndarray


@loopax.kernel
def multiply(entries, mesh, x):
    y = np.zeros_like(x)
    for i in range(len(x)):
        for k in range(mesh.starts[i], mesh.starts[i + 1]):
            y[i] += entries[k] * x[mesh.columns[k]]
    return y


@loopax.kernel
def conjugate_gradients(entries, mesh, b):
    scale = 1 / entries[mesh.diagonal]
    x, r, p = np.zeros_like(b), b.copy(), b * scale
    rz, enough = r @ p, TOLERANCE**2 * (b @ b)
    while r @ r > enough:
        q = multiply(entries, mesh, p)
        step = rz / (p @ q)
        x += step * p
        r -= step * q
        rz, previous = r @ (r * scale), rz
        p[:] = r * scale + rz / previous * p
    return x


@loopax.kernel
def assemble(density, mesh):
    """Cubing makes grey material a poor bargain."""
    entries = np.zeros(len(mesh.columns))
    for rho, places in zip(density.ravel(), mesh.places, strict=True):
        for place, solid in zip(places, mesh.element, strict=True):
            if place >= 0:
                entries[place] += (VOID + rho**3) * solid
    return entries


@loopax.kernel
def compliance(density, mesh):
    """The work of the load."""
    entries = assemble(density, mesh)
    displacement = jax.lax.custom_linear_solve(
        lambda x: multiply(entries, mesh, x),
        mesh.load,
        solve=lambda _, b: conjugate_gradients(entries, mesh, b),
        symmetric=True,
    )
    return mesh.load @ displacement


def square(poisson=0.3):
    """The stiffness of a bilinear element in plane stress, by Gauss's rule."""
    material = np.array([[1, poisson, 0], [poisson, 1, 0], [0, 0, (1 - poisson) / 2]]) / (1 - poisson**2)
    corners, total = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]), np.zeros((8, 8))
    for point in corners / np.sqrt(3):
        slopes, strain = (corners * (1 + corners * point)[:, ::-1]).T / 2, np.zeros((3, 8))
        strain[0, 0::2] = strain[2, 1::2] = slopes[0]
        strain[1, 1::2] = strain[2, 0::2] = slopes[1]
        total += strain.T @ material @ strain / 4
    return total


def cantilever(height):
    """Its left edge is fixed, and a load pulls down at the middle of its right edge."""
    nodes = np.arange(-height - 1, 2 * height * (height + 1)).reshape(-1, height + 1)
    corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], -1).reshape(-1, 4)
    unknowns, n = (2 * corners[:, :, None] + np.arange(2)).reshape(-1, 8), 2 * nodes.max() + 2
    i, j = np.repeat(unknowns, 8, 1), np.tile(unknowns, 8)
    is_free = (i >= 0) & (j >= 0)
    pairs = np.unique((i * n + j)[is_free])
    rows, load = np.arange(n + 1) * n, np.zeros(n)
    load[2 * nodes[-1, height // 2] + 1] = -1
    places = np.where(is_free, np.searchsorted(pairs, i * n + j), -1)
    tables = np.searchsorted(pairs, rows), pairs % n, np.searchsorted(pairs, rows[:-1] + np.arange(n)), places
    return Mesh(*map(np.int32, tables), square().ravel(), load)


def gradient_by_scipy(density, mesh):
    """The adjoint method, by hand."""
    is_free = mesh.places >= 0
    terms = np.outer(VOID + density**3, mesh.element)[is_free]
    entries = np.bincount(mesh.places[is_free], terms, len(mesh.columns))
    matrix = scipy.sparse.csr_array((entries, mesh.columns, mesh.starts))
    jacobi = scipy.sparse.diags_array(1 / entries[mesh.diagonal])
    displacement, adjoint = (
        scipy.sparse.linalg.cg(matrix, mesh.load, rtol=TOLERANCE, M=jacobi)[0] for _ in range(2)
    )
    by_entry = -np.repeat(adjoint, np.diff(mesh.starts)) * displacement[mesh.columns]
    return 3 * density**2 * ((by_entry[mesh.places] * is_free) @ mesh.element).reshape(density.shape)


def improved(design, slope):
    """A step by the optimality criterion, with the multiplier that keeps the volume."""
    low, high = 1e-9, 1e9
    while high > 1.0001 * low:
        price = np.sqrt(low * high)
        new = np.clip(design * np.sqrt(np.maximum(-slope, 0) / price), design - 0.2, design + 0.2).clip(0, 1)
        low, high = (price, high) if new.mean() > VOLUME else (low, price)
    return new


def main():
    quick, picture = common.options(__doc__, "topology.png")
    jax.config.update("jax_enable_x64", True)
    height = 8 if quick else 50
    mesh, design = cantilever(height), np.full((2 * height, height), VOLUME)
    both = jax.jit(jax.value_and_grad(compliance))

    first, slope = both(design, mesh)
    wanted = gradient_by_scipy(design, mesh)
    np.testing.assert_allclose(slope, wanted, atol=1e-6 * np.abs(wanted).max())
    print(f"With {len(mesh.load):,} unknowns, the gradient matches SciPy's adjoint solve.")

    def blurred(x):  # against checkerboards; it is its own transpose
        return scipy.ndimage.gaussian_filter(np.asarray(x), 0.9)

    steps, start = 10 if quick else 60, time.perf_counter()
    for _ in range(steps):
        last, slope = both(blurred(design), mesh)
        design = improved(design, blurred(slope))
    assert last < first / 2
    seconds = time.perf_counter() - start
    print(f"{steps} steps take {seconds:.1f} s, and make it {first / last:.1f} times as stiff.")

    if picture:
        figure, (axis,) = common.panels(1)
        axis.imshow(blurred(design).T, cmap="gray_r", origin="lower", vmin=0, vmax=1)
        axis.annotate(
            "", (2 * height - 1, 0.2 * height), (2 * height - 1, height / 2), arrowprops={"color": "C3"}
        )
        axis.set(title="Fixed on the left, and loaded on the right", xticks=[], yticks=[])
        common.save(figure, picture)


if __name__ == "__main__":
    main()
