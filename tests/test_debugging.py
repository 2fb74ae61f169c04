"""Tracebacks, names in jaxprs and profiles, and how `inspect` reads."""

import inspect
import re
import traceback
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import loopax

PRIVATE = str(Path(loopax.__file__).parent)


@loopax.kernel
def clear(x):
    x[0] = 0
    return x


@loopax.kernel
def calls_clear(x):
    return clear(x).sum()


@loopax.kernel
def lookup(table, i):
    assert i < 100, "<b>&"
    return table[i] ** 2


def lookups(table):
    return jax.vmap(lookup, (None, 0))(table, np.arange(64) % 3).sum()


def frames(f, filtering):
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", filtering)
    try:
        with pytest.raises(loopax.KernelError) as caught:
            f(jax.numpy.ones((2, 3)))
    finally:
        jax.config.update("jax_traceback_filtering", before)
    return traceback.extract_tb(caught.tb)


CALLS = {
    "eager": calls_clear,
    "jit of vmap": jax.jit(jax.vmap(calls_clear)),
    "grad": jax.grad(calls_clear),
    "grid": lambda x: loopax.grid(loopax.kernel(lambda i, x: clear(x[i])), 2)(x),
    "inspect": lambda x: loopax.inspect(calls_clear, x),
}


@pytest.mark.parametrize("f", CALLS.values(), ids=CALLS)
def test_a_traceback_ends_at_the_users_line_with_no_frame_of_loopax(f):
    *outer, last = frames(f, "remove_frames")
    assert (last.filename, last.name, last.line) == (__file__, "clear", "x[0] = 0")
    # As with JAX's own functions, the frame that the user called may stay.
    assert sum(frame.filename.startswith(PRIVATE) for frame in outer) <= 1


def test_the_last_frame_is_the_users_in_ipython_which_shows_it_even_if_hidden():
    assert frames(calls_clear, "tracebackhide")[-1].line == "x[0] = 0"


def test_filtering_can_be_turned_off():
    assert sum(frame.filename.startswith(PRIVATE) for frame in frames(calls_clear, "off")) > 1


def test_launches_carry_the_name_in_jaxprs():
    text = str(jax.make_jaxpr(jax.value_and_grad(lookups))(np.ones(3)))
    assert re.findall(r"launch=(\w+)", text) == ["lookup", "lookup_transposed"]


def test_launches_carry_the_name_in_hlo_and_profiles(tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(jax.grad(lookups)).lower(np.ones(3)).compile()
        with jax.profiler.trace(tmp_path):
            compiled(np.ones(3)).block_until_ready()
    assert re.search(r'custom-call\(.*op_name="[^"]*lookup_transposed', compiled.as_text())
    (path,) = tmp_path.rglob("*.xplane.pb")
    lines = (line for plane in jax.profiler.ProfileData.from_file(str(path)).planes for line in plane.lines)
    assert any("lookup_transposed" in event.name for line in lines for event in line.events)


def test_inspect_shows_a_summary_and_source_lines_in_a_terminal():
    report = loopax.inspect(lookups, np.ones(3))
    line = inspect.getsourcelines(lookup.py_func)[1] + 3
    assert str(report) == repr(report)
    assert re.match(r"lookup over \(64,\) on cpu: \d+ lanes?, ", str(report))
    assert re.search(rf"check: IndexError: .*line {line}, in lookup", str(report))
    assert f"# {line}: return table[i] ** 2" in str(report)


def test_inspect_takes_static_floats_and_dtypes():
    scaled = loopax.kernel(lambda x, by, dtype: np.full(2, x * by, dtype), static_argnames=("by", "dtype"))
    for by, dtype in (0.25, np.float16), (np.float32(0.25), np.dtype("float16")):
        (launch,) = loopax.inspect(scaled, 1.0, by, dtype)
        assert "0.25" in launch.ir and "out float16[2]" in launch.ir


def test_inspect_keeps_a_section_on_the_cpu():
    report = loopax.inspect(lambda x: lookups(x) + loopax.on_cpu(lookups)(x), np.ones(3), platform="cuda")
    assert [launch.platform for launch in report] == ["cuda", "cpu"]


@pytest.mark.parametrize(("platform", "last"), [("cpu", "Assembly"), ("cuda", "PTX")])
def test_inspect_is_escaped_html_with_folds_in_a_notebook(platform, last):
    report = loopax.inspect(lookups, np.ones(3), platform=platform)
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    folds = {fold.findtext("summary"): fold.findtext("pre") for fold in page.iter("details")}
    assert folds == {"IR": report[0].ir, "LLVM IR": report[0].llvm, last: report[0].assembly}
    assert "<b>&" in page.findtext("pre")
