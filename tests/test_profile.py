"""`loopax.profile`. The lines of a kernel here differ in cost by far more than sampling can blur."""

import html.parser
import math
import platform
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopax
from loopax._src.primitive import profile
from loopax._src.primitive.profile_report import Line, Profile

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"),
    reason="it reads Linux's signals",
)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(profile, "SECONDS", 0.4)


def line_with(report, text):
    (found,) = (x for x in report.lines if text in x.text)
    return found


def rough(x):
    return math.lgamma(math.lgamma(x + 3) + 3)


@loopax.kernel
def chain(x, steps):
    table = np.zeros(50_000)
    for i in range(steps):
        x = x * 0.5 + 0.25
        x = rough(x)
        table[i % 50_000] += 1.0
    return x + table[steps % 7]


def test_the_slow_line_comes_first_with_its_sweeps_and_its_memory():
    before = signal.getsignal(signal.SIGPROF), signal.getitimer(signal.ITIMER_PROF)
    report = loopax.profile(jax.jit(jax.value_and_grad(chain)), 1.0, steps=20_000)
    slowest = report.lines[0]
    assert (slowest.file, slowest.line) == (__file__, rough.__code__.co_firstlineno + 1)
    assert min(slowest.value_seconds, slowest.backward_seconds) > line_with(report, "x * 0.5").seconds
    assert (slowest.lanes, slowest.threads) == (1, False)
    assert line_with(report, "np.zeros").allocated_bytes == 4 * 50_000
    assert sum(x.taped_bytes for x in report.lines) == 8 * 20_000  # the carry, and the inner lgamma
    assert {"tracing", "passes", "derivatives", "code generation", "LLVM", "run"} <= set(report.first_call)
    assert repr(report).splitlines()[4].endswith(slowest.text.strip())
    assert (signal.getsignal(signal.SIGPROF), signal.getitimer(signal.ITIMER_PROF)) == before


def test_a_jax_function_has_its_own_lines_on_lanes():
    def f(x):
        def step(x, _):
            x = x + 1.0
            return jax.scipy.special.gammaln(x), None

        return jax.lax.scan(step, x, length=50)[0]

    report = loopax.profile(jax.vmap(loopax.kernel(f)), jnp.ones(10_000))
    assert "gammaln" in report.lines[0].text
    assert report.lines[0].lanes > 1
    assert not any(x.backward_seconds or x.taped_bytes for x in report.lines)


def test_fused_array_expressions_keep_their_lines():
    @loopax.kernel
    def f(x):
        y = np.tan(np.tan(np.tan(x)))
        z = y + 1
        return z.sum()

    report = loopax.profile(f, np.ones(1_000_000, np.float32))
    assert "np.tan" in report.lines[0].text
    assert report.lines[0].lanes > 1
    assert report.lines[0].threads == (profile.cores() > 1)


def test_ordinary_code_has_no_line_table_and_a_failure_ends_the_profile(monkeypatch):
    monkeypatch.setattr(profile, "SECONDS", 0)
    k, table = loopax.kernel(lambda x, i: x[i]), np.ones(3, np.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="IndexError"):
        loopax.profile(k, table, 5)
    assert loopax.profile(k, table, 1).lines
    assert "!dbg" not in loopax.inspect(k, table, 1)[0].llvm
    assert "No kernel is launched" in repr(loopax.profile(jnp.sin, 1.0))
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda x: loopax.profile(k, x, 1))(table)


def test_user_text_stays_text(tmp_path):
    markup = "<script>alert('&lt;')</script>"
    (file := tmp_path / "<img src=x>.py").write_text(f"a\n# {markup}\nb\n")
    lines = (Line(str(file), n, f"x = 1  # {markup}\x1b[2J", 0.1, 0.2, 1000, 0, 8, True) for n in (1, 3))
    report, tags, texts = Profile(tuple(lines), 0.3, 0.6, {"run": 1.0}, 1, 100), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "table", "tr", "td", "span", "code"}
    assert "".join(texts).count(markup) == 3
    assert "\x1b" not in repr(report)


def test_arrays_of_run_time_size_and_a_recursion():
    def descend(depth, x):
        return x if depth == 0 else math.lgamma(descend(depth - 1, x) + 3)

    @loopax.kernel
    def f(n):
        first, second = np.ones(n[0]), np.ones(2 * n[0])
        found = []
        for i in range(n[0]):
            first[i * 7 % n[0]] += second[i]
            second[i * 5 % n[0]] += first[i]
            found.append(descend(n[1], first[i]))
        return found[n[1]]

    report = loopax.profile(f, jnp.array([10_000, 20]))
    assert "lgamma" in report.lines[0].text
    assert line_with(report, "np.ones").allocated_bytes == 4 * 30_000
    assert 4 * 10_000 <= sum(x.allocated_bytes for x in report.lines if "found" in x.text) <= 4 * 40_000
