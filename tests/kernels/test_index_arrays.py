"""Reading and writing through index arrays and masks, against NumPy."""

import jax
import numpy as np
import pytest
from support import backends
from support.oracles import agrees, check_derivatives, fails, load

import loopax
from loopax._src.base import settings

rng = np.random.default_rng(0)

KEYS = [
    "i, 0",
    ":, i",
    "i, j",
    "i, :, j",
    ":, i[:, None], j",
    "0, :, j",
    "i, ..., 1",
    "None, 1:, [0, -1], None",
    ":, 1, j",
]
MASKS = ["t > 0", "t[:, :, 0] > 0", ":, t[0] > 0", "t[:, 0, 0] > 0, :, 1", "..., t[0, 0] > 0"]


@pytest.mark.parametrize(
    "keys",
    [KEYS[3:6] + MASKS[3:4], *(pytest.param([key], id=key, marks=pytest.mark.slow) for key in KEYS + MASKS)],
)
def test_every_form_of_key(tmp_path, x64, keys):
    lines = ["@loopax.kernel", "def k(t, i, j):", "    a, found = t.copy(), ()"]
    for key in keys:
        read = f"a[{key}].flatten()[::2].sum()" if key in MASKS else f"a[{key}]"
        lines += [f"    a[{key}] = a[{key}][::-1] * 2", f"    a[{key}] += 1", f"    found += ({read},)"]
    k = load(tmp_path / "keys.py", "\n".join([*lines, "    return a, found"])).k
    with settings.override(lanes=1, verify=True):
        agrees(k, rng.normal(size=(6, 3, 3, 4)), *rng.integers(-3, 3, (2, 6, 5)), rtol=1e-12)


@loopax.kernel
def scatters(x, places):
    last, once, shifted = np.zeros(len(x)), x.copy(), x * x
    last[places] = x
    once[places] *= x[::-1]
    shifted[places] = shifted  # every element is read before any is written
    once[x > 0] = 1 / x[x > 0]
    own = places % len(x)
    own[own] = own[::-1]
    return last, once, shifted[own]


@backends.mostly("simd")
def test_repeats_and_overlaps_with_derivatives(backend, x64):
    check_derivatives(scatters, rng.normal(size=(5, 20)), rng.integers(-20, 20, (5, 20)))


def test_what_does_not_fit_fails():
    @loopax.kernel
    def k(x, places):
        a = x.copy()
        a[places] = 1
        a[x > 0] = x[:2]
        return a

    for x, places, message in [
        ([1, 1, 0], [3], "index 3 is out of"),
        ([1, 1, 1], [0], "could not broadcast"),
    ]:
        with fails(message):
            jax.block_until_ready(k(np.array(x), np.array(places)))
