"""Two galaxies meet: Barnes and Hut's tree code, as plain Python with classes, lists and recursion.

Only the decorator on `simulate` is loopax's. The gradient then tells how fast to launch the second galaxy.
"""

import math
import time
from dataclasses import dataclass

import common
import jax
import numpy as np

import loopax

OPENING, SOFTENING, DT = 0.6, 0.1, 0.02


@dataclass(frozen=True)
class Vec:
    x: float
    y: float

    def __add__(self, other):
        return Vec(self.x + other.x, self.y + other.y)

    def __sub__(self, other):
        return Vec(self.x - other.x, self.y - other.y)

    def __rmul__(self, k):
        return Vec(k * self.x, k * self.y)

    def __abs__(self):
        return math.sqrt(self.x**2 + self.y**2 + SOFTENING**2)


@dataclass
class Star:
    mass: float
    position: Vec
    velocity: Vec


class Cell:
    def __init__(self, centre, width):
        self.centre, self.width = centre, width
        self.mass, self.moment = 0.0, Vec(0.0, 0.0)
        self.star, self.children = None, []

    def insert(self, star):
        if self.star is not None:
            quarter = self.width / 4
            corners = [Vec(dx, dy) for dy in (-quarter, quarter) for dx in (-quarter, quarter)]
            self.children = [Cell(self.centre + corner, self.width / 2) for corner in corners]
            self.child_for(self.star).insert(self.star)
            self.star = None
        if self.children:
            self.child_for(star).insert(star)
        else:
            self.star = star
        self.mass += star.mass
        self.moment += star.mass * star.position

    def child_for(self, star):
        return self.children[(star.position.x > self.centre.x) + 2 * (star.position.y > self.centre.y)]

    def pull_on(self, star):
        if self.mass == 0 or self.star is star:
            return Vec(0.0, 0.0)
        offset = 1 / self.mass * self.moment - star.position
        if self.children and self.width > OPENING * abs(offset):
            return sum((child.pull_on(star) for child in self.children), Vec(0.0, 0.0))
        return self.mass / abs(offset) ** 3 * offset


@loopax.kernel
def simulate(positions, velocities, steps):
    stars = [Star(2 / len(positions), Vec(*p), Vec(*v)) for p, v in zip(positions, velocities, strict=True)]
    for _ in range(steps):
        root = Cell(Vec(0.0, 0.0), 2 * max(abs(star.position) for star in stars))
        for star in stars:
            root.insert(star)
        pulls = [root.pull_on(star) for star in stars]
        for star, pull in zip(stars, pulls, strict=True):
            star.velocity += DT * pull
            star.position += DT * star.velocity
    return np.array([(star.position.x, star.position.y) for star in stars])


def galaxies(count):
    rng = np.random.default_rng(0)
    radius, angle = np.sqrt(rng.uniform(0.01, 1, (count, 1))), rng.uniform(0, 2 * np.pi, (count, 1))
    outward = np.hstack([np.cos(angle), np.sin(angle)])
    side = np.where(np.arange(count) < count // 2, -1.0, 1.0)[:, None]
    return (
        radius * outward + side * [1.6, 0.7],
        radius**0.7 * outward[:, ::-1] * [-1, 1] - side * [0.45, 0],
        side,
    )


def main():
    quick, picture = common.options(__doc__, "barnes_hut.png")
    jax.config.update("jax_enable_x64", True)
    positions, velocities, side = galaxies(60 if quick else 4000)
    steps = 5 if quick else 200

    simulate(positions, velocities, 1).block_until_ready()
    start = time.perf_counter()
    expected = simulate.py_func(positions, velocities, 2)
    python = (time.perf_counter() - start) / 2
    np.testing.assert_allclose(simulate(positions, velocities, 2), expected, rtol=1e-9)
    start = time.perf_counter()
    end = simulate(positions, velocities, steps).block_until_ready()
    compiled = (time.perf_counter() - start) / steps
    print(
        f"The positions match plain Python. A step takes {1e3 * compiled:.2f} ms, and {1e3 * python:.0f} ms "
        "there."
    )

    def gap(launch):
        ends = simulate(positions, velocities + launch * (side > 0) * np.array([-1.0, 0.0]), 5)
        return (side * ends)[:, 0].mean()

    slope, difference = jax.grad(gap)(0.0), (gap(1e-7) - gap(-1e-7)) / 2e-7
    np.testing.assert_allclose(slope, difference, rtol=1e-4)
    print(f"A faster launch changes the gap by {slope:.4f} for each unit, as finite differences say.")

    if picture:
        figure, axes = common.panels(2, 4.5)
        for axis, stars, title in zip(
            axes, (positions, end), ("At the start", f"After {steps} steps"), strict=True
        ):
            axis.scatter(*stars.T, s=2, c=np.where(side[:, 0] > 0, "tab:orange", "tab:blue"), linewidths=0)
            axis.set(title=title, xlim=(-3.5, 3.5), ylim=(-2.5, 2.5), aspect="equal")
        common.save(figure, picture)


if __name__ == "__main__":
    main()
