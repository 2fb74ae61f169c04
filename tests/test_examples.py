"""Runs each example on a small problem. An example asserts its result against an independent one."""

import importlib.util
import runpy
import sys
from pathlib import Path

import jax
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# For each example, the optional packages that it needs, and words from its report.
CASES = {
    "kepler": (["optax", "scipy"], "SciPy 0.6"),
    "kalman": (["scipy"], "match the dense"),
    "waveform_inversion": (["scipy"], "matches finite differences"),
    "sphere_tracing": (["optax"], "largest error"),
    "barrier_option": ([], "closed form   9.11"),
    "lennard_jones": ([], "match NumPy"),
    "barnes_hut": ([], "match plain Python"),
    "topology": (["scipy"], "matches SciPy's adjoint solve"),
    "ode_ensemble": (["diffrax", "scipy"], "gravity of 9.81"),
    "cuda_source": (["cuda.bindings"], "match jax.nn.softmax"),
    "numba_in_gpu_program": (["numba", "scipy"], "SciPy finds"),
}

pytestmark = pytest.mark.lengthy


@pytest.fixture
def restore_x64():
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.slow] if name in ("barnes_hut", "ode_ensemble", "topology") else []
        )
        for name in CASES
    ],
)
def test_example(name, tmp_path, monkeypatch, capsys, restore_x64):
    packages, words = CASES[name]
    for package in packages:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    assert words in capsys.readouterr().out
    draws = name != "cuda_source" and importlib.util.find_spec("matplotlib") is not None
    assert (tmp_path / f"{name}.png").exists() == draws
