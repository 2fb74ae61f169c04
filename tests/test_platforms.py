"""Other systems, and what keeps a run of the suite finite and quiet."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu_free import run_python

TESTS = Path(__file__).parent


def python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS.parent / "src"), str(TESTS)])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, **options)


def test_on_windows_the_import_says_that_it_is_not_supported():
    done = python("-c", "import sys; sys.platform = 'win32'; import loopax")
    assert "ImportError: loopax does not support Windows" in done.stderr


def test_the_time_limit_ends_a_native_loop_that_holds_the_gil(tmp_path):
    (tmp_path / "test_spin.py").write_text("def test_spin():\n    sum(range(2**62))\n")
    done = python("-m", "pytest", "-p", "support.time_limit", "--timeout=0.5", cwd=tmp_path)
    assert done.returncode == 1
    assert "Timeout" in done.stderr and "in test_spin" in done.stderr


def test_every_test_has_a_time_limit(pytestconfig):
    assert float(pytestconfig.getini("timeout")) > 0


def test_starting_the_suite_prints_no_traceback():
    assert "Traceback" not in python("-c", "import conftest").stderr


@pytest.mark.slow
def test_the_suite_is_collected_without_linuxs_affinity_calls():
    script = (
        "import os, sys, pytest\n"
        "for name in ('sched_getaffinity', 'sched_setaffinity'): vars(os).pop(name, None)\n"
        "sys.exit(pytest.main(['--collect-only', '-q', sys.argv[1]]))"
    )
    assert "tests collected" in run_python("-c", script, TESTS)
