"""The ways in which the suite runs a kernel."""

import contextlib
import functools

import jax
import pytest

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.foreign.ptx import emulate
from support import gpu_free

_assemble = functools.cache(gpu_free.assemble)


class GpuStandIn:
    """Runs the exact CUDA plan (PTX, grid, scratch, status word) on the CPU, after ptxas."""

    @staticmethod
    def launch(ptx, *args, **options):
        if gpu_free.find_ptxas():
            _assemble(ptx)
        if ".maxntid" in ptx:  # it has teams
            options = {"finds_races": True, **options}
        return emulate.launch(ptx, *args, **options)

    @staticmethod
    def require(ok, message, results):
        def check(ok):
            if not ok:
                raise RuntimeError(message)
            return ok

        # The results stay out of the callback, whose thread may not know that x64 is on.
        passed = jax.pure_callback(check, ok, ok)
        return [jax.lax.select(passed, x, jax.lax.full_like(x, 0)) for x in results]


_SETTINGS = {
    "scalar": {"lanes": 1, "spread": ir.Spreading()},
    "simd": {"lanes": 16, "spread": ir.Spreading(lanes=16, threads=True)},
    "ptx": {"gpu_stand_in": GpuStandIn, "stages": 1, "host": False},
    "gpu": {},
}
NAMES = [name for name in _SETTINGS if name != "gpu" or jax.default_backend() == "gpu"]


@contextlib.contextmanager
def use(name):
    device = jax.devices("gpu" if name == "gpu" else "cpu")[0]
    with jax.default_device(device), settings.override(verify=True, **_SETTINGS[name]):
        yield


def _marks(name, quick):
    """A GPU is rarely at hand, so it runs every case."""
    return () if name in (quick, "gpu") else pytest.mark.slow


def mostly(name):
    """Parameters for the `backend` fixture, of a costly test: on the CPU's other back ends it is slow."""
    cases = [pytest.param(other, marks=_marks(other, name)) for other in NAMES]
    return pytest.mark.parametrize("backend", cases, indirect=True)


def in_turn(*cases):
    """Parameters `(name, *case)` for tests that compile much. Each case is quick on one back end."""
    return [
        pytest.param(name, *case, marks=_marks(name, NAMES[(k + 1) % len(NAMES)]))
        for k, case in enumerate(cases)
        for name in NAMES
    ]
