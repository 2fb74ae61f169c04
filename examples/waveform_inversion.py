"""Full-waveform inversion: finds a buried body from the waves that pass through it.

Each shot is a wave equation in plain loops, and its gradient runs back through every time step, within a
fixed budget of memory. The gradient is checked against finite differences, and the result against the truth.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from common import options, panels, save
from scipy import optimize

import loopax

PERIOD = 22  # of the source's pulse, in time steps
RIM = 8  # cells that absorb what leaves the model


@loopax.kernel(static_argnames="steps")
def shot(speed, damping, source, receivers, steps):
    """What the receivers record. Speeds are in cells for each step."""
    old, new = np.zeros_like(speed), np.zeros_like(speed)
    traces = np.empty((steps, len(receivers)))
    for t in range(steps):
        for i in range(1, len(speed) - 1):
            for j in range(1, len(speed) - 1):
                bend = new[i - 1, j] + new[i + 1, j] + new[i, j - 1] + new[i, j + 1] - 4 * new[i, j]
                change = new[i, j] - old[i, j] + speed[i, j] ** 2 * bend
                old[i, j] = new[i, j] + damping[i, j] * change
        old, new = new, old
        phase = (math.pi * (t / PERIOD - 1)) ** 2
        new[source[0], source[1]] += (1 - 2 * phase) * math.exp(-phase)
        for k in range(len(receivers)):
            traces[t, k] = new[receivers[k, 0], receivers[k, 1]]
    return traces


def circle(n, count):
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    return np.rint(n / 2 + (n / 2 - RIM - 1) * np.stack([np.cos(angles), np.sin(angles)], 1)).astype(int)


def main():
    quick, path = options(__doc__, "waveform_inversion.png")
    jax.config.update("jax_enable_x64", True)
    n, shots, rounds = (48, 4, 12) if quick else (112, 8, 30)
    y, x = np.mgrid[:n, :n] / n - 0.5
    depth = np.maximum(np.maximum(abs(x), abs(y)) * n - (n / 2 - RIM), 0) / RIM
    damping, sources, receivers = 1 - 0.35 * depth**2, circle(n, shots), circle(n, 48)
    is_unknown = np.hypot(x, y) < 0.5 - (RIM + 3) / n
    fast, slow = np.hypot(x + 0.08, y + 0.06) < 0.11, np.maximum(abs(x - 0.12), abs(y - 0.1)) < 0.06
    truth, guess = 0.5 + 0.04 * fast - 0.04 * slow, np.full((n, n), 0.5)

    def survey(speed):
        return jax.vmap(lambda source: shot(speed, damping, source, receivers, steps=3 * n))(sources)

    observed = survey(truth)

    @jax.jit
    @jax.value_and_grad
    def misfit(change):
        return jnp.square(survey(guess + is_unknown * change.reshape(n, n) / 100) - observed).sum()

    start, direction = np.zeros(n * n), np.random.default_rng(0).normal(size=n * n)
    slope = (misfit(1e-4 * direction)[0] - misfit(-1e-4 * direction)[0]) / 2e-4
    np.testing.assert_allclose(misfit(start)[1] @ direction, slope, rtol=1e-5)
    print("The gradient matches finite differences.")

    fit = optimize.minimize(
        misfit,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(-15, 15),
        options={"maxiter": rounds},
    )
    found = guess + is_unknown * fit.x.reshape(n, n) / 100
    error = np.linalg.norm(found - truth) / np.linalg.norm(guess - truth)
    print(f"The misfit fell to {fit.fun / misfit(start)[0]:.2%}, and the model's error to {error:.0%}.")
    assert error < 0.6

    if path:
        figure, axes = panels(3, width=4.0)
        for ax, speed, title in zip(axes, (truth, found), ("true speed", "recovered"), strict=False):
            ax.imshow(speed, vmin=0.45, vmax=0.55, cmap="RdBu_r")
            ax.plot(*receivers.T[::-1], "k.", *sources.T[::-1], "r*")
            ax.set(title=title, xticks=[], yticks=[])
        axes[2].imshow(observed[0] - survey(guess)[0], aspect="auto", cmap="gray")
        axes[2].set(title="what the bodies add to one shot", xlabel="receiver", ylabel="step")
        save(figure, path)


if __name__ == "__main__":
    main()
