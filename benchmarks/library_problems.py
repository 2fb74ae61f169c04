"""Problems from JAX's libraries, written as their manuals write them. None knows of loopax.

Each builder takes a size that makes one problem larger, and gives the function that solves one problem, and
a function from a count to that many inputs. Imports are local, as every library is optional.
"""

import dataclasses
import importlib.resources
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Problem:
    name: str
    title: str  # with a place for the size
    modules: tuple[str, ...]
    build: Callable
    size: int
    count: int
    has_gradient: bool
    tolerance: float  # of the error in most results, over their mean size


PROBLEMS = {}


def problem(title, modules, size=0, count=1024, has_gradient=True, tolerance=0.01):
    def register(build):
        PROBLEMS[build.__name__] = Problem(
            build.__name__, title, tuple(modules.split()), build, size, count, has_gradient, tolerance
        )
        return build

    return register


def uniform(low, high, *shape):
    return lambda count: np.random.default_rng(0).uniform(low, high, (count, *shape)).astype(np.float32)


def keys(count):
    return jax.random.split(jax.random.key(0), count)


# Solvers


def _van_der_pol(solver):
    import diffrax

    def field(t, y, mu):
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def final_position(mu):
        controller = diffrax.PIDController(rtol=1e-5, atol=1e-5)
        term, start = diffrax.ODETerm(field), jnp.array([2.0, 0.0])
        method = getattr(diffrax, solver)()
        return diffrax.diffeqsolve(
            term, method, 0.0, 10.0, 0.01, start, mu, stepsize_controller=controller
        ).ys[0, 0]

    return final_position


@problem("Diffrax: Van der Pol, Tsit5", "diffrax", count=4096)
def explicit_ode(_):
    return _van_der_pol("Tsit5"), uniform(0.5, 5)


@problem("Diffrax: stiff Van der Pol, Kvaerno5", "diffrax", count=4096, has_gradient=False)
def stiff_ode(_):
    return _van_der_pol("Kvaerno5"), uniform(20, 200)


@problem("Optimistix: Levenberg-Marquardt, {} points", "optimistix", 16, 4096)
def curve_fit(points):
    import optimistix

    times = np.linspace(0, 4, points, dtype=np.float32)

    def fit(ys):
        solver = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
        start = jnp.array([1.0, 1.0, 0.0])
        return optimistix.least_squares(
            lambda p, ys: p[0] * jnp.exp(-p[1] * times) + p[2] - ys, solver, start, ys
        ).value

    def curves(count):
        size, rate = uniform(0.5, 2, 2, 1)(count).swapaxes(0, 1)
        return size * np.exp(-rate * times) + uniform(-0.02, 0.02, points)(count)

    return fit, curves


# Time series


@problem("dynamax: Kalman filter, {} states, 200 steps", "dynamax", 4)
def kalman(states):
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter

    params, _ = LinearGaussianSSM(states, max(states // 2, 1)).initialize(jax.random.key(0))
    return lambda ys: lgssm_filter(params, ys).marginal_loglik, uniform(-1, 1, 200, max(states // 2, 1))


@problem("dynamax: HMM smoother, {} states, 200 steps", "dynamax", 4)
def hidden_markov(states):
    from dynamax.hidden_markov_model import hmm_smoother

    start, moves = np.full(states, 1 / states), 0.8 * np.eye(states) + 0.2 / states

    def first_state(log_likelihoods):
        return (
            hmm_smoother(jnp.asarray(start), jnp.asarray(moves), log_likelihoods).smoothed_probs[:, 0].mean()
        )

    return first_state, uniform(-3, 0, 200, states)


@problem("tinygp: quasiseparable likelihood, {} points", "tinygp", 500)
def gaussian_process(points):
    import tinygp

    times = np.sort(uniform(0, 100)(points))

    def log_likelihood(p):
        kernel = tinygp.kernels.quasisep.Matern32(scale=p[0], sigma=p[1])
        return tinygp.GaussianProcess(kernel, times, diag=0.1, assume_sorted=True).log_probability(
            np.sin(times)
        )

    return log_likelihood, uniform(0.5, 2, 2)


# Samplers. A chain's path depends on rounding, so these give means that do not.


def _banana(x):
    return -0.5 * jnp.sum(x[:1] ** 2) - 0.5 * jnp.sum((x[1:] - 0.2 * x[:1] ** 2) ** 2)


@problem("NumPyro: NUTS, {} dimensions, 100 draws", "numpyro", 4, 256, False, 0.5)
def numpyro_nuts(dimensions):
    from numpyro.infer import hmc

    def chain(key):
        init, sample = hmc.hmc(lambda x: -_banana(x), algo="NUTS")
        start = init(jnp.zeros(dimensions), 50, rng_key=key)
        return jax.lax.scan(lambda state, _: (sample(state), state.potential_energy), start, length=150)[1][
            50:
        ].mean()

    return jax.jit(chain), keys


def _blackjax_chain(algorithm, dimensions):
    def chain(key):
        def step(state, key):
            return algorithm.step(key, state)[0], state.logdensity

        return jax.lax.scan(step, algorithm.init(jnp.zeros(dimensions)), jax.random.split(key, 100))[1].mean()

    return chain, keys


@problem("BlackJAX: NUTS, {} dimensions, 100 draws", "blackjax", 4, 256, False, 0.1)
def blackjax_nuts(dimensions):
    import blackjax

    return _blackjax_chain(blackjax.nuts(_banana, 0.3, jnp.ones(dimensions)), dimensions)


@problem("BlackJAX: HMC, {} dimensions, 100 draws", "blackjax", 4, 1024, False, 0.1)
def blackjax_hmc(dimensions):
    import blackjax

    return _blackjax_chain(blackjax.hmc(_banana, 0.2, jnp.ones(dimensions), 10), dimensions)


# Reinforcement learning


def _rollout(name, policy):
    import gymnax

    env, params = gymnax.make(name)

    def total_reward(key, *args):
        def step(carry, key):
            (seen, state), (own, envs) = carry, jax.random.split(key)
            seen, state, reward, done, *_ = env.step(
                envs, state, policy(env, params, own, seen, *args), params
            )
            return (seen, state), reward - done

        return jax.lax.scan(step, env.reset(key, params), jax.random.split(key, 200))[1].sum()

    return total_reward


@problem("gymnax: CartPole, 200 random steps", "gymnax", has_gradient=False)
def cart_pole(_):
    return _rollout("CartPole-v1", lambda env, params, key, seen: env.action_space(params).sample(key)), keys


@problem("gymnax and Flax: Pendulum, 200 steps of a policy of width {}", "gymnax flax", 16)
def policy_rollout(width):
    """Each problem has weights of its own, as in evolution strategies."""
    from flax import linen
    from jax.flatten_util import ravel_pytree

    network = linen.Sequential([linen.Dense(width), jnp.tanh, linen.Dense(width), jnp.tanh, linen.Dense(1)])
    flat, unravel = ravel_pytree(network.init(jax.random.key(0), jnp.zeros(3)))
    rollout = _rollout("Pendulum-v1", lambda env, params, key, seen, weights: network.apply(weights, seen))
    return lambda w: rollout(jax.random.key(1), unravel(w)), uniform(
        -0.4 / width**0.5, 0.4 / width**0.5, flat.size
    )


# Physics


def _mjx(model, steps):
    from mujoco import mjx

    model = mjx.put_model(model)
    start = mjx.make_data(model)

    def final_pose(velocity):
        return jax.lax.scan(
            lambda d, _: (mjx.step(model, d), None), start.replace(qvel=velocity), length=steps
        )[0].qpos

    return final_pose, uniform(-0.5, 0.5, model.nv)


@problem("MJX: pendulum of {} links, 50 steps", "mujoco.mjx", 2)
def mjx_pendulum(links):
    import mujoco

    link = (
        '<body pos="0.3 0 0"><joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02"/>'
    )
    bodies = link * links + "</body>" * links
    xml = f'<mujoco><option><flag contact="disable"/></option><worldbody>{bodies}</worldbody></mujoco>'
    return _mjx(mujoco.MjModel.from_xml_string(xml), 50)


@problem("MJX: a ball on a plane, 50 steps", "mujoco.mjx", has_gradient=False)
def mjx_ball(_):
    import mujoco

    bodies = '<geom type="plane" size="5 5 1"/><body pos="0 0 0.1"><freejoint/><geom size="0.1"/></body>'
    return _mjx(mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>"), 50)


@problem("MJX: humanoid with contacts, 20 steps", "mujoco.mjx", count=256, has_gradient=False)
def mjx_humanoid(_):
    import mujoco

    path = importlib.resources.files("mujoco.mjx") / "test_data/humanoid/humanoid.xml"
    return _mjx(mujoco.MjModel.from_xml_path(str(path)), 20)


@problem("Brax: ant with contacts, 10 steps", "brax", count=256, has_gradient=False)
def brax_ant(_):
    from brax import envs

    env = envs.get_environment("ant", backend="positional")
    start = jax.jit(env.reset)(jax.random.key(0))

    def final_view(action):
        return jax.lax.scan(lambda state, _: (env.step(state, action), None), start, length=10)[0].obs

    return final_view, uniform(-0.3, 0.3, env.action_size)


@problem("JAX MD: {} soft spheres, 100 steps", "jax_md", 16, 256)
def molecules(count):
    from jax_md import energy, simulate, space

    side = float(count) ** (1 / 3)
    displacement, shift = space.periodic(side)
    potential = energy.soft_sphere_pair(displacement)
    init, step = simulate.nve(potential, shift, 0.005)

    def final_energy(positions):
        start = init(jax.random.key(0), positions, kT=0.1)
        return potential(jax.lax.scan(lambda state, _: (step(state), None), start, length=100)[0].position)

    return final_energy, uniform(0, side, count, 3)


# JAX's own


@problem("jnp.fft: split-step Schrödinger, {} points, 50 steps", "jax", 64)
def split_step(points):
    drift = np.exp(-0.01j * (np.fft.fftfreq(points) * 16) ** 2).astype(np.complex64)

    def peak(wave):
        def step(u, _):
            return jnp.fft.ifft(drift * jnp.fft.fft(u * jnp.exp(0.01j * (u * u.conj()).real))), None

        return jnp.sum(abs(jax.lax.scan(step, wave + 0j, length=50)[0]) ** 4)

    return peak, uniform(0.5, 1, points)


@problem("jnp.linalg.eigvals: spectral radius, {0} x {0}", "jax", 4, 4096)
def spectral_radius(n):
    return lambda a: abs(jnp.linalg.eigvals(a)).max(), uniform(-1, 1, n, n)


@problem("Flax: depthwise convolutions, {} channels", "flax", 8)
def depthwise(channels):
    from flax import linen

    layers = [
        x for _ in range(2) for x in (linen.Conv(channels, (3, 3), feature_group_count=channels), jnp.tanh)
    ]
    network = linen.Sequential(layers)
    weights = network.init(jax.random.key(0), jnp.zeros((8, 8, channels)))
    return lambda image: jnp.square(network.apply(weights, image)).mean(), uniform(-1, 1, 8, 8, channels)
