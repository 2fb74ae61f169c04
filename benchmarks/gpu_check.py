"""Tries loopax on this machine's GPU, and writes gpu-report.md. It installs nothing and needs no network.

python benchmarks/gpu_check.py                  # every part, the most telling first
python benchmarks/gpu_check.py self-test scan   # a part that is run again replaces its own section
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PART_SECONDS = 450
_SECONDS_TO_END = 20
_LINES_KEPT = 150  # from each end of a part's output

PYTHON = [sys.executable, "-u"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
WORKERS = ["-n", "auto", "--maxprocesses", "8"] if importlib.util.find_spec("xdist") else []
BENCHMARK = [*PYTHON, "benchmarks/run.py", "--fill-gpu", "--peers", "CUDA", "JAX", "--"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
# Only teams and sums have barriers and shuffles.
BARRIERS = ["tests/gpu/test_teams.py", "tests/gpu/test_kernels.py", "-m", "", "-k"]
BARRIERS += ["(test_teams or sum) and not (ptx or forward or reverse or shuffled)"]

PARTS = {
    "self-test": [*PYTHON, "-m", "loopax"],
    "suite": [*PYTEST, *WORKERS, "-m", "not slow", "-k", "gpu"],
    "benchmark": [*BENCHMARK, "speed"],
    "natural": [*PYTHON, "benchmarks/natural.py"],
    "scan": [*PYTHON, "benchmarks/checked_scan.py"],
    "memcheck": [*SANITIZER, "memcheck", *PYTEST, "tests/gpu", "-k", "not ptx"],
    "racecheck": [*SANITIZER, "racecheck", *PYTEST, *BARRIERS],
    "synccheck": [*SANITIZER, "synccheck", *PYTEST, *BARRIERS],
    "styles": [*BENCHMARK, "styles"],
    "gradients": [*BENCHMARK, "gradients"],
    "rest-of-suite": [*PYTEST, *WORKERS, "-m", "not slow", "-k", "not (gpu or ptx or scalar or simd)"],
}


def _stop(process):
    """Ends it and its workers. It is interrupted first, so that pytest still prints the failures so far."""
    for request in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(_SECONDS_TO_END)


def run(command, seconds=PART_SECONDS):
    """Gives the outcome and the output."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (program := shutil.which(command[0]) or shutil.which(command[0], path=toolkit)):
        return "not run", f"{command[0]} was not found."
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if command[0] == SANITIZER[0]:  # inside XLA's pool, it would not see where one array ends
        environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the parts of a background job ignore it
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [program, *command[1:]], cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"stopped after {seconds} s"
        finally:
            _stop(process)
        log.seek(0)
        lines = log.read().splitlines()
    if len(lines) > 2 * _LINES_KEPT:
        lines[_LINES_KEPT:-_LINES_KEPT] = ["..."]
    return outcome, "\n".join(lines)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    options = parser.parse_args(argv)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    old = options.report.read_text() if options.parts and options.report.exists() else ""
    sections = {name: text for text, name in re.findall(r"^(# ([\w-]+): .*?^~~~~$)", old, re.M | re.S)}

    def record(name, command):
        print(f"{name}: ", end="", flush=True)
        start = time.monotonic()
        outcome, output = run(command)
        print(outcome)
        sections[name] = f"# {name}: {outcome}, {time.monotonic() - start:.0f} s\n\n~~~~text\n{output}\n~~~~"
        options.report.write_text("\n\n".join(sections.values()) + "\n")
        return outcome == "passed"

    record("driver", ["nvidia-smi"])
    if record("device", [*PYTHON, "-c", "import jax; print(jax.devices('cuda'), jax.__version__)"]):
        passed = all([record(name, PARTS[name]) for name in options.parts or PARTS])
    else:
        passed = False
        record("self-test", PARTS["self-test"])  # which says why JAX sees no GPU
    print(f"The report is in {options.report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
