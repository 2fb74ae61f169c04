"""A device that fails where the devices cannot agree to raise together."""

import os
import subprocess
import sys

import jax
import numpy as np

import loopax


@loopax.kernel
def pick(table, i):
    return table[i]


def fail_before_a_sum():
    def local(indices):
        _, found = jax.lax.scan(lambda _, i: (None, pick(np.ones(3, np.float32), i)), None, indices)
        return jax.lax.psum(found, "x")

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    f = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()))
    f(np.int32([0, 1, 2, 77])).block_until_ready()


def test_its_message_comes_before_xla_gives_up():
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as child:
        first = next((line for line in child.stderr if "IndexError" in line or "rendezvous" in line), "")
        child.kill()
    assert first.startswith("IndexError: index 77 is out of bounds")


if __name__ == "__main__":
    fail_before_a_sum()
