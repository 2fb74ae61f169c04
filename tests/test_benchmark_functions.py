"""The programs of benchmarks/functions.py compute what plain Python does. Nothing here looks at a time."""

import sys
from pathlib import Path

import numpy as np
import pytest
from support.oracles import same

import loopax

pytest.importorskip("numba")
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import functions


@pytest.mark.slow
@pytest.mark.parametrize("name", functions.inputs(0))
def test_a_workload_agrees_with_python(name, x64):
    assert functions.contenders(name, functions.inputs(1e-3)[name], peer=lambda f: f)


@pytest.mark.parametrize("name", functions.GROWING)
def test_a_generated_source_agrees_with_python(name, x64):
    f, x = functions.load(functions.GROWING[name][0](2)).f, np.linspace(0, 1, 100)
    same(loopax.kernel(f)(x), f(x), 1e-10)
