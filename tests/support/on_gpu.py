"""What the tests of the GPU's plans share."""

import contextlib
import random
import re

import numpy as np

import loopax
from loopax._src.base import settings
from support import backends

ORDERS = {
    "forward": tuple(range(32)),
    "reverse": tuple(reversed(range(32))),
    "shuffled": tuple(random.Random(0).sample(range(32), 32)),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def summary(f, *args):
    """What `inspect` says of the last launch, without its IR."""
    return str(loopax.inspect(f, *args, platform="cuda")[-1]).partition("\n\n")[0]


def points(f, *args):
    """For each kernel, its threads or its teams."""
    found = re.findall(
        r"stage: (?:a single GPU|([\d,]+) threads on the GPU(?: in teams of (\d+))?)", summary(f, *args)
    )
    return [int(count.replace(",", "") or 1) // int(team or 1) for count, team in found]


def on_the_cpu(f, *args):
    with backends.use("scalar"), settings.override(gpu_stand_in=None, team=0):
        return f(*args)


class InOrder:
    """Runs the threads of a block in one of the `ORDERS`. A race in a kernel with teams fails its launch."""

    require = staticmethod(backends.GpuStandIn.require)

    def __init__(self, order):
        self.order = ORDERS[order]

    def launch(self, *args, **options):
        return backends.GpuStandIn.launch(*args, order=self.order, **options)


@contextlib.contextmanager
def teams(size, order):
    """Each launch is one kernel, with teams of this size. The order "gpu" stands for a real one."""
    stand_in = None if order == "gpu" else InOrder(order)
    chosen = {"team": size, "stages": -1, "host": False, "gpu_stand_in": stand_in}
    with backends.use("ptx" if stand_in else "gpu"), settings.override(**chosen):
        yield
