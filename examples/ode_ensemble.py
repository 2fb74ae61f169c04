"""An ensemble of Diffrax solves in one launch, and a fit through their gradients.

Each pendulum starts at its own angle, and an event stops it at the bottom, after a quarter of its period.
The periods are checked against the elliptic integral. Gauss-Newton steps then recover gravity from them.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from common import options, panels, save
from scipy import special

import loopax

GRAVITY = 9.81  # with a length of one metre


def swing(t, y, gravity):
    angle, speed = y
    return speed, -gravity * jnp.sin(angle)


@loopax.kernel  # the only line that is not plain Diffrax
def period(gravity, angle):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(swing),
        diffrax.Tsit5(),
        t0=0.0,
        t1=10.0,
        dt0=0.01,
        y0=(angle, jnp.zeros_like(angle)),
        args=gravity,
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        event=diffrax.Event(lambda t, y, args, **_: y[0], optimistix.Newton(rtol=1e-5, atol=1e-5)),
    )
    return 4 * solution.ts[0]


def main():
    quick, picture = options(__doc__, "ode_ensemble.png")
    angles = np.linspace(0.1, 3, 64 if quick else 100_000, dtype=np.float32)
    exact = 4 * special.ellipk(np.sin(angles / 2) ** 2) / np.sqrt(GRAVITY)
    periods_and_slopes = jax.jit(jax.vmap(jax.value_and_grad(period), (None, 0)))

    gravity = np.float32(5)
    for _ in range(6):
        periods, slopes = map(np.asarray, periods_and_slopes(gravity, angles))
        gravity -= np.float32(slopes @ (periods - exact) / (slopes @ slopes))
    np.testing.assert_allclose(periods, exact, rtol=1e-3)
    np.testing.assert_allclose(slopes, -exact / (2 * GRAVITY), rtol=1e-2)
    print(f"{len(angles):,} periods match the elliptic integral, and give a gravity of {gravity:.2f}.")

    if picture:
        figure, (axes,) = panels(1)
        axes.plot(angles, periods)
        axes.set(xlabel="Starting angle", ylabel="Period in seconds")
        save(figure, picture)


if __name__ == "__main__":
    main()
