"""Random ways to turn a float into an index. Range analysis may remove only checks that cannot fail."""

import os
import random

import jax
import numpy as np
import pytest
from support import backends
from support.programs import Program

FIRST = int(os.environ.get("LOOPAX_SEED", 0))
ENDS = [-1.0, 0.0, 0.1, 1.0, 3.0]


def guard(rng):
    low, high = sorted(rng.sample(ENDS, 2))
    first, second = (rng.choice(["<", "<="]) for _ in range(2))
    return (
        low,
        high,
        rng.choice(
            [
                f"if not ({low} {first} x {second} {high}): return 0, 0.0",
                f"if x {first} {low} or {high} {second} x: return 0, 0.0",
                f"x = min(max(x, {low}), {high})",
                f"x = np.clip(x, {low}, {high})",
            ]
        ),
    )


def source(rng):
    """The table is just as long as the index is meant to go, so that its last bit decides."""
    (low, high, test), size = guard(rng), rng.choice([7, 10, 100, 256])
    scale = size / (high - low)
    position = rng.choice(
        [
            f"(x - {low}) * {scale}",
            f"(x - {low}) / {high - low} * {size}",
            f"x * {scale} - {low * scale}",
            f"({high} - x) * {scale}",
            f"abs(x) * {size / max(-low, high)}",
            f"-x * {scale} + {high * scale}",
        ]
    )
    index = rng.choice(["int({})", "math.floor({})", "int(np.ceil({})) - 1", "round({})"]).format(position)
    return (
        size + rng.choice([0, 0, 1]),
        f"""
def main(x, table, reads):
    {test}
    k = {index}
    return k, table[k] if reads else 0.0
""",
    )


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("LOOPAX_PROGRAMS", 16))))
def test_an_index_out_of_range_is_always_caught(seed):
    size, text = source(random.Random(seed))
    kernel, dtype = Program(text, seed).load(on_error="nan"), (np.float32, np.float64)[seed % 2]
    ends, table = np.array([*ENDS, -0.0, 0.55, 2.0, 1e30, np.inf, -np.inf], dtype), np.arange(1.0, size + 1)
    x = np.concatenate([ends, np.nextafter(ends, 9), np.nextafter(ends, -9), [np.nan]], dtype=dtype)
    with backends.use(("simd", "scalar")[seed % 4 == 0]), jax.enable_x64(dtype == np.float64):
        mapped = jax.vmap(kernel, (0, None, None))
        (k, failed), (_, found) = (
            jax.device_get(mapped(x, table, np.array(reads))) for reads in (False, True)
        )
    assert not (np.abs(x[np.isnan(failed)]) < 1e9).any(), text  # these have no integer
    for item, index, value in zip(*(a[~np.isnan(failed)] for a in (x, k, found)), strict=True):
        is_skipped = index == value == 0
        assert is_skipped or (value == table[index] if -size <= index < size else np.isnan(value)), text
        if np.isfinite(item) and min(abs(item - end) for end in ENDS) > 1e-3:
            assert abs(index - kernel.py_func(item, table, False)[0]) <= 1, text
