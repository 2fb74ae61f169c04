"""Reverse mode keeps to its budget, which changes no bit of a gradient."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import same

import loopax
from loopax._src.autodiff.tape.budget import FEWEST_SLOTS

pytestmark = pytest.mark.usefixtures("x64")


def pendulum(x, n):
    angle, speed, steps = x[0], x[1], 0
    while steps < 40 * n:
        speed -= 0.1 * x[2] * math.sin(angle)
        angle += 0.1 * speed
        steps += 1
    return angle * speed


def nested(x, n):
    total = x[0]
    for i in range(3 * n):
        root, scale = 1.0, 2 + math.sin(total)
        while abs(root * root - scale) > 1e-12:
            for _ in range(i % 3 + 1):
                root = (root + scale / root) / 2
        total += root * x[i % len(x)]
    return total


def sorting(x, n):
    """Its inner loop changes a large array, so the outer one has ragged segments."""
    a = x.copy()
    for i in range(1, 10 * n):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j] * (1 + a[j - 1] / 50), a[j - 1]
            j -= 1
    return (a * x).sum()


def diffusion(x, n):
    old, new = x.copy(), x.copy()
    for _ in range(7 * n):
        flux = np.tanh(old[1:] - old[:-1])
        new[1:-1] = old[1:-1] + 0.2 * (flux[1:] - flux[:-1]) * flux.max()
        old, new = new, old
    return (old * x).sum()


@pytest.mark.parametrize(
    ("name", "f", "tape_bytes"),
    backends.in_turn((nested, 300), (pendulum, 1), (diffusion, 4000), (sorting, 600)),
)
def test_a_small_budget_gives_the_same_bits(name, f, tape_bytes):
    x, n = np.random.default_rng(0).uniform(-1, 1, (19, 70)), np.arange(19) % 7
    small, large = (jax.vmap(jax.grad(loopax.kernel(f, tape_bytes=size))) for size in (tape_bytes, 2**20))
    with backends.use(name):
        same(gradient := small(x, n), large(x, n))
    ahead, behind = (f(x[6] * (1 + h), 6) for h in (1e-7, -1e-7))
    same(gradient[6] @ x[6], (ahead - behind) / 2e-7, 1e-5)


def scratch(f, *args, platform, **options):
    gradient = jax.grad(loopax.kernel(f, **options))
    return loopax.inspect(gradient, *args, platform=platform)[0].scratch_bytes


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_memory_keeps_to_the_budget(platform):
    small, large = np.ones(70), np.ones(100_000)
    for f in (pendulum, nested):
        assert 2**14 < scratch(f, small, 1, platform=platform, tape_bytes=2**20) <= 2**20
        assert 2**20 < scratch(f, small, 1, platform=platform) <= (2**26 if platform == "cpu" else 2**27)
    assert scratch(pendulum, small, 1, platform=platform, tape_bytes=2**100) <= 2**30
    for f, states in ((diffusion, 2), (sorting, 3)):
        assert scratch(f, large, 1, platform=platform) <= 2**27 + (FEWEST_SLOTS + 4) * states * large.nbytes


def test_a_cheap_loop_is_run_again_rather_than_kept():
    def stages(y):
        for _ in range(200):
            slope = y
            for shift in (1, 2, 3, 4, 5):
                stage = np.empty_like(y)
                stage[:] = np.roll(slope, shift) * slope
                slope = stage
            y = y + np.roll(slope, 1) * slope / 100
        return y.sum()

    assert scratch(stages, np.ones(5000), platform="cpu") < 2 * 200 * 5000 * 8  # of six arrays a step


def test_a_million_segments():
    """With eight slots this takes a moment, where running from the start each time would take an hour."""

    @loopax.kernel(tape_bytes=1)
    def power(a, n):
        p = 1.0
        for _ in range(n):
            p *= a
        return p

    assert jax.grad(power)(1.0, 10**6) == 10**6


def test_jax_checkpoint_is_honoured():
    def stages(h):
        return jax.lax.fori_loop(0, 20, lambda _, h: h + jnp.sin(h[::-1]) / 10, h)

    def network(wrap):
        block = wrap(stages)

        def run(h):
            for _ in range(30):
                h = block(h)
            return h.sum()

        return run

    plain, saving, x = network(lambda f: f), network(jax.checkpoint), np.linspace(0, 1, 500)
    assert scratch(saving, x, platform="cpu") < scratch(plain, x, platform="cpu") / 8
    want = jax.value_and_grad(lambda h: jax.lax.fori_loop(0, 30, lambda _, h: stages(h), h).sum())(x)
    same(jax.value_and_grad(loopax.kernel(saving))(x), want, 1e-9, 1e-9)
