"""`python -m loopax`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from support.gpu_free import run_python

import loopax
from loopax._src import doctor


@pytest.fixture
def bare(monkeypatch):
    """An installation with no optional part and no GPU."""
    devices = doctor._devices
    monkeypatch.setattr(doctor, "_has", lambda module: False)
    monkeypatch.setattr(doctor, "_devices", lambda backend: devices("cpu") if backend == "cpu" else [])


def test_it_describes_the_installation_and_tests_each_device():
    output = run_python("-m", "loopax", JAX_PLATFORMS=jax.config.jax_platforms or "")
    assert f"{loopax.__version__} on Python" in output
    assert f"jax {jax.__version__}" in output
    assert re.search(r"(4|8|16) float32 lanes", output)
    assert re.search(r"threads +up to \d", output)
    for device in (jax.devices("cpu")[0], jax.devices()[0]):
        assert re.search(rf"{device} +kernel and gradient: ok", output)


def test_missing_parts_get_a_fix_and_are_no_failure(bare, capsys):
    assert doctor.main("1", []) == 0
    output = capsys.readouterr().out
    assert "pip install 'loopax[numba]'" in output
    assert "pip install 'loopax[cuda]'" in output


def test_a_wrong_answer_fails(bare, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_series", lambda x: x)
    assert doctor.main("1", []) == 1
    assert re.search(r"FAILED\n +AssertionError.*Fix: ", capsys.readouterr().out, re.DOTALL)


def broken(*args, **kwargs):
    raise TypeError("broken")


@pytest.mark.parametrize(
    ("name", "culprit", "advice"),
    [
        ("numba_call", "loopax._src.doctor.numba_call", f"does not suit jax {jax.__version__}"),
        ("numba_call", "numba.njit", "--upgrade numba"),
        ("CUDA C++", "loopax._src.doctor.kernel_call", f"does not suit jax {jax.__version__}"),
        ("CUDA C++", "loopax._src.foreign.cuda.nvrtc.compile_ptx", "--upgrade 'loopax[cuda]'"),
    ],
)
def test_the_advice_names_the_package_that_is_at_fault(name, culprit, advice, monkeypatch, capsys):
    test = dict(doctor._self_tests()).get(name) or pytest.skip(f"needs {name}")
    monkeypatch.setattr(culprit, broken)
    assert not doctor._passes(jax.devices("cpu")[0], name, test)
    output = capsys.readouterr().out
    assert advice in output
    assert output.count("pip install") == advice.startswith("--upgrade")


def test_a_gpu_that_jax_cannot_see_gets_a_fix(bare, monkeypatch, capsys):
    monkeypatch.setattr(doctor.shutil, "which", lambda program: f"/usr/bin/{program}")
    doctor.main("1", [])
    fix = "unset JAX_PLATFORMS" if jax.config.jax_platforms == "cpu" else "jax[cuda13]"
    assert fix in capsys.readouterr().out


def test_no_back_end_is_a_failure_with_a_fix():
    source = str(Path(loopax.__file__).parents[1])
    environment = {**os.environ, "JAX_PLATFORMS": "absent", "PYTHONPATH": source}
    done = subprocess.run([sys.executable, "-m", "loopax"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Fix: unset JAX_PLATFORMS" in done.stdout
