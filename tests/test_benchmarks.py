"""The benchmark's contenders compute the same thing, and the demo runs. Nothing here looks at a time."""

import dataclasses
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))

import checked_scan  # noqa: E402
import derivatives  # noqa: E402
import gpu_check  # noqa: E402
import libraries  # noqa: E402
import measure  # noqa: E402
import natural  # noqa: E402
import programs  # noqa: E402
import run  # noqa: E402
import whole  # noqa: E402
import workloads  # noqa: E402

SIZE = 19  # more than one group of lanes, and not a whole number of them

pytestmark = pytest.mark.lengthy


def each(group):
    return pytest.mark.parametrize("workload", list(group), ids=lambda w: f"{w.name}-{w.dtype}")


def agree(workload, peer, size=SIZE, **options):
    with workload.precision():
        assert peer in measure.checked_calls(workload, workload.arguments(size), [peer], **options)


@each(pytest.param(w, marks=[pytest.mark.slow] * (w.dtype == "float64")) for w in workloads.ALL)
def test_plain_jax_agrees(workload):
    agree(workload, "JAX")


@pytest.mark.slow
@each([w for w in workloads.ALL if w.wrt])
def test_gradients_agree(workload):
    agree(workload, "JAX", wrt=workload.wrt)


@each(workloads.FIRST + workloads.STYLES)
def test_numba_agrees(workload, monkeypatch):
    """As Python, since Numba takes seconds to compile each. A slow test checks the compiled code."""
    pytest.importorskip("numba")
    if not measure.on_cpu():
        pytest.skip("Numba is a peer on the CPU")
    plain = [f.py_func for f in measure.formulations("Numba", workload)]
    monkeypatch.setattr(measure.peer_module("Numba"), workload.name, plain)
    agree(workload, "Numba", size=5)


@each(
    pytest.param(w, marks=[] if w.name in ("kepler", "histogram") else [pytest.mark.slow])
    for w in workloads.FIRST + workloads.STYLES
)
def test_hand_written_cuda_agrees(workload):
    pytest.importorskip("cuda.bindings")
    agree(workload, "CUDA")


def test_a_checked_launch_inside_scan_raises_and_recovers(capsys):
    checked_scan.main(steps=3, items=40)
    assert capsys.readouterr().out.count("a step") == 2


def test_a_part_that_hangs_is_stopped_and_has_a_last_word():
    outcome, output = gpu_check.run(["sh", "-c", "trap 'echo so far; exit' INT; sleep 60"], 1)
    assert (outcome, output) == ("stopped after 1 s", "so far")


@pytest.mark.slow
@pytest.mark.parametrize("name", natural.ALL)
def test_natural_functions_agree_with_jnp(name):
    w, rng = natural.ALL[name], np.random.default_rng(0)
    args = w.inputs(
        lambda shape: rng.standard_normal([n if n == 64 else min(n, 70) for n in shape], np.float32)
    )
    assert set(natural.calls(w, args)) == {"loopax", "XLA"}


def test_the_report_keeps_other_parts(monkeypatch, tmp_path):
    assert gpu_check.run([str(tmp_path / "missing")])[0] == "not run"
    monkeypatch.setattr(
        gpu_check, "run", lambda command: ("failed" if "pytest" in command else "passed", "text")
    )
    report = tmp_path / "report.md"
    statuses = [gpu_check.main([part, "--report", str(report)]) for part in ("suite", "scan", "scan")]
    assert statuses == [1, 0, 0]
    assert [report.read_text().count(title) for title in ("# suite: failed", "# scan: passed")] == [1, 1]


@pytest.mark.slow
@each(workloads.FIRST + workloads.STYLES)
def test_compiled_numba_agrees(workload):
    pytest.importorskip("numba")
    with workload.precision():
        calls = measure.checked_calls(workload, workload.arguments(70), ["Numba", measure.BLOCKED])
    assert "Numba" in calls


@pytest.mark.slow
@each(workloads.FIRST)
def test_warp_agrees(workload):
    pytest.importorskip("warp")
    agree(workload, "Warp")


def distinct(group):
    """One workload for each text, since the tests set the size."""
    return list({w.text or w.name: w for w in group}.values())


@each(distinct(programs.ARRAYS + programs.KALMAN + programs.SORTS))
def test_array_programs_agree(workload):
    with workload.precision():
        calls = measure.checked_calls(workload, workload.arguments(6), ["NumPy", "JAX"])
    assert list(calls) == ["loopax", "NumPy", "JAX"]


@each(distinct(programs.WHOLE))
def test_whole_functions_agree_with_numba_as_python(workload, monkeypatch):
    plain = measure.formulations("Numba", workload)[0].py_func
    monkeypatch.setattr(measure.peer_module("Numba", whole=True), "formulations", lambda text: [plain])
    agree(workload, "Numba", size=6)


@pytest.mark.slow
@each(distinct(programs.WHOLE))
def test_whole_functions_agree_with_compiled_numba(workload):
    agree(workload, "Numba")


@each(distinct(programs.BATCHED))
def test_kept_loops_agree_with_batches(workload):
    with workload.precision():
        assert list(whole.kept_and_batched(workload, workload.arguments(SIZE))) == ["loopax", "Batched"]


@pytest.mark.slow
@each(derivatives.LONG[:2] + derivatives.OBJECTIVES)
def test_derivatives_of_objectives_agree(workload):
    workload = dataclasses.replace(workload, steps=min(workload.steps, 12))
    with workload.precision():
        assert list(workload.calls(workload.arguments(SIZE), ["JAX"])) == ["loopax", "JAX"]


def test_a_failing_peer_is_reported_and_left_out(monkeypatch, capsys):
    workload = programs.SORTS[0]
    monkeypatch.setattr(measure, "failures", [])
    monkeypatch.setattr(measure.peer_module("NumPy", whole=True), "formulations", lambda text: [np.negative])
    assert list(measure.contenders(workload, workload.arguments(6), ["NumPy", "JAX"])) == ["loopax", "JAX"]
    assert measure.failures == ["sort in NumPy"]
    assert "differs from loopax" in capsys.readouterr().err


def test_a_workload_that_fails_leaves_the_rest_of_its_table(monkeypatch, capsys):
    monkeypatch.setattr(measure, "failures", [])
    monkeypatch.setattr(run, "times", lambda w, peers: {"ode": {"loopax": 1, "JAX": 3}}[w.name])
    with pytest.raises(SystemExit, match="kepler in loopax"):
        run.main(["speed", "-w", "kepler", "ode", "--peers", "JAX"])
    assert "3.00x" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [np.float32([1, 2.1]), np.float32([1, np.nan]), np.float64([1, 2])])
def test_a_wrong_result_is_refused(wrong):
    with pytest.raises(AssertionError, match="peer"):
        measure.check("peer", [wrong], [np.float32([1, 2])])


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"](orbits=1000)
    assert "agree with bisection" in capsys.readouterr().out


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(
            p, id=p.name, marks=[pytest.mark.slow] * (p.name not in ("blackjax_hmc", "gaussian_process"))
        )
        for p in libraries.PROBLEMS.values()
    ],
)
@pytest.mark.filterwarnings("ignore")  # those of the libraries
def test_a_library_agrees_with_itself_in_a_kernel(problem):
    for module in problem.modules:
        pytest.importorskip(module, exc_type=ImportError)
    f, inputs = problem.build(problem.size)
    ways = libraries.contenders(f, problem.has_gradient)
    libraries.check(problem, *(jax.jit(ways[name])(inputs(SIZE)) for name in ("loopax", "vmap")))
