"""A launch with a run-time check, inside `lax.scan` on JAX's default device: its result and its cost."""

import jax
import measure
import numpy as np

import loopax


def follow(place, successors):
    return successors[place]


def main(steps=1000, items=4096):
    places = np.arange(items, dtype=np.int32)
    successors, calls = np.roll(places, -1), {}

    def walk(on_error):
        step = jax.vmap(loopax.kernel(follow, on_error=on_error), (0, None))
        return jax.jit(lambda x, table: jax.lax.scan(lambda x, _: (step(x, table), None), x, length=steps)[0])

    try:
        walk("raise")(places, successors + 1).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "IndexError" in str(error), error
    else:
        raise AssertionError("An index out of range did not raise.")
    args = jax.device_put((places, successors))
    for on_error in ("raise", "nan"):
        f = walk(on_error)
        np.testing.assert_array_equal(f(*args), (places + steps) % items)
        calls[on_error] = lambda f=f: f(*args).block_until_ready()
    for on_error, seconds in measure.best_times(calls).items():
        print(f"on_error={on_error!r}: {seconds / steps * 1e6:.1f} microseconds a step")


if __name__ == "__main__":
    main()
