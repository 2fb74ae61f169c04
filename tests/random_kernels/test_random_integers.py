"""Programs on large integers give Python's answer. They fail only where a number passes 64 bits unmasked."""

import os
import random
from collections import Counter

import jax
import numpy as np
import pytest
from support import backends, integer_programs
from support.oracles import load

import loopax

PROGRAMS = int(os.environ.get("LOOPAX_PROGRAMS", 24))
SEED = int(os.environ.get("LOOPAX_SEED", 0))
ITEMS = 48


def outcomes(folder, number):
    rng = random.Random(f"{SEED} {number}")
    x64, unsigned = number % 2 == 0, rng.random() < 0.35
    source = integer_programs.Writer(rng, unsigned).source()
    high, low, words, octets = integer_programs.inputs(rng, ITEMS, natural=unsigned and rng.random() < 0.7)
    k = loopax.kernel(load(folder / f"program{number}.py", source).program, on_error="nan")
    with jax.enable_x64(x64), backends.use(backends.NAMES[number // 2 % len(backends.NAMES)]):
        flags, parts = jax.vmap(k)(high, low, words, octets)
    python, parts, found = integer_programs.Reference(source), np.array(parts), Counter()
    for i, failed in enumerate(np.isnan(flags)):
        # With x64 off, an int32 stands for NumPy's default integer.
        args = high[i], low[i], words[i].astype(np.int32 if x64 else np.int64), octets[i]
        want, context = python(*args), f"x64={x64} {args}\n{source}"
        if not failed:
            assert want is not None or python.has_passed, context
            assert want is None or np.array_equal(parts[..., i], want[1]), context
            found["right"] += 1
        elif want is None or python.has_passed:
            found["Python raises" if want is None else "past 64 bits"] += 1
        else:
            assert unsigned and python.has_negatives, context
            found["negative and unsigned"] += 1
    return found


@pytest.mark.parametrize("first", range(0, PROGRAMS, 12))
def test_programs_equal_python_or_overflow(tmp_path, first):
    found = sum((outcomes(tmp_path, number) for number in range(first, first + 12)), Counter())
    assert found["right"] > found.total() / 3
