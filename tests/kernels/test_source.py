"""Where source may come from, and that it is the source of the code that Python runs."""

import linecache
import os
import sys
import time
import zipfile

import numpy as np
import pytest
from support.oracles import load

import loopax

X = np.float32([1, 4, 9])
LOOP = "def f(x):\n    s = 0\n    for v in x:\n        s += v\n    return s\n"


def test_lambdas_on_one_line():
    double, make = loopax.kernel(lambda x: 2 * x), lambda n: loopax.kernel(lambda x: n + x)
    first, second = map(loopax.kernel, (lambda x: x - 1, lambda x: x - 2))
    assert (double(5), make(1)(5), first(5), second(5)) == (10, 6, 4, 3)


PLAIN = """import loopax
if True:
    @loopax.kernel
    def f(é):
        if é:
            é *= 3
        return é
"""


@pytest.mark.parametrize(
    "source",
    [
        PLAIN.replace("    ", "\t").encode(),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.rstrip().encode("utf-8-sig"),
        ("# coding: latin-1\n" + PLAIN).encode("latin-1"),
        PLAIN.replace("é", "ﬁ").replace("if True", "\x0c\n# \u2028\nif True").encode(),
    ],
    ids=["tabs", "crlf", "bom", "latin-1", "normalised"],
)
def test_source_files(tmp_path, source):
    assert load(tmp_path / "user.py", source).f(2) == 6


def test_a_notebook_cell(monkeypatch):
    name, namespace = "<ipython-input-3-abcdef>", {}
    monkeypatch.setitem(linecache.cache, name, (len(PLAIN), None, PLAIN.splitlines(keepends=True), name))
    exec(compile(PLAIN, name, "exec"), namespace)
    assert namespace["f"](2) == 6


def test_no_source():
    namespace = {}
    exec(compile(PLAIN, "<stdin>", "exec"), namespace)
    with pytest.raises(loopax.KernelError, match=r"source of `f` is not available"):
        namespace["f"](2)


def test_a_file_edited_after_import(tmp_path):
    path = tmp_path / "user.py"
    source = "@loopax.kernel\ndef early(x):\n    return x * 3\ndef late(x, y):\n    return x * 3 - y\n"
    module = load(path, source)
    text = path.read_text()
    for later, (old, new) in enumerate([("3", "5"), ("x * 3 - y", "y * 3 - x")], 2):
        path.write_text(text.replace(old, new))
        os.utime(path, (time.time() + later,) * 2)
        assert module.early(1) == 3
        fresh = type(module.late)(module.late.__code__, vars(module))
        with pytest.raises(loopax.KernelError, match="changed"):
            loopax.kernel(fresh)(1, 2)


EDITS = {
    "sign": ("def f(x):\n    return x[0]\n", "x[0]", "-x[0]"),
    "connective": ("def f(x):\n    return x[0] > 0 and x[1] < 0\n", "and", "or"),
    "tuple": ("def f(x):\n    a, b = 1, 2\n    return x[a]\n", "1, 2", "2, 1"),
    "indent": (LOOP, "    return", "        return"),
    "zero": ("def f(x):\n    return x[0] / 0.0\n", "0.0", "-0.0"),
    "type": ("def f(x):\n    return 1\n", "1", "1.0"),
    "keyword": ("def f(x):\n    return np.clip(x, a_min=2)\n", "a_min", "a_max"),
    "parameters": ("def f(x, a=1, b=2):\n    return a\n", "a=1, b=2", "b=1, a=2"),
    "inner": ("def f(x):\n    return (lambda: x + 1)()\n", "+", "-"),
    "private": ("def f(x):\n    a__b = 1\n    return x + a__b\n", "+", "-"),
    "lambdas": ("f, g = lambda x: x + 1, lambda x: x - 1\n", "+ 1, lambda x: x -", "- 1, lambda x: x +"),
    "broken": (LOOP, "in x:", "in (x:"),
    "gone": (LOOP, LOOP, ""),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("saved", [1e9, None], ids=["long ago", "now"])
def test_an_edit_before_decoration_is_refused(tmp_path, edit, saved):
    path, (text, old, new) = tmp_path / "user.py", EDITS[edit]
    f = load(path, text).f
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, saved and (saved, saved))
    with pytest.raises(loopax.KernelError, match="has changed since Python loaded it"):
        loopax.kernel(f)(X)


def test_an_edit_that_leaves_the_code_alone(tmp_path):
    path = tmp_path / "user.py"
    f = load(path, LOOP).f
    path.write_text(path.read_text().replace("s = 0\n", "s = 0  # the sum\n\n") + "more = 1\n")
    assert loopax.kernel(f)(X) == 14


@pytest.mark.parametrize(
    "text",
    [
        "k = loopax.kernel(lambda x: -1.0)",
        "j, k, l = map(loopax.kernel, (lambda x: -2.0, lambda x: 1 - 2, lambda: -1))",
        "k = loopax.kernel((lambda: lambda x: -1)())",
        "@(\n    loopax.kernel\n)\ndef k(x):\n    return -x[0]",
        "@loopax.kernel\n# def k(x):\ndef \\\n  k(x): return -math.sqrt(x[0])",
        "\fdef k(x):\n    return -1 if x[0] in (1, 2.5, 7) else 0\nk = loopax.kernel(k)",
    ],
)
def test_unchanged_source_is_not_called_changed(tmp_path, text):
    assert load(tmp_path / "user.py", text + "\n").k(X) == -1


def test_private_names_in_a_class(tmp_path):
    source = """
    __gain, _A__gain, _B__gain = 0.0, 1.0, 100.0

    class _A:
        def __init__(self):
            self.__scale = 2.0
            self.k = loopax.kernel(lambda x: x.sum() * self.__scale)

        @staticmethod
        def f(x, *, __shift=3):
            def __twice(__y):
                return 2 * __y

            return __twice(x.sum() * __gain) + __shift + len(x.dtype.__class__.__name__[:1])

        class B:
            fs = [lambda x: x[0] * __gain for _ in range(1)]
    """
    cls = load(tmp_path / "user.py", source)._A
    assert (cls().k(X), loopax.kernel(cls.f)(X), loopax.kernel(cls.B.fs[0])(X)) == (28, 32, 100)


@pytest.mark.parametrize(
    "source",
    [
        LOOP.replace("    for", "    # \f \u2028 a\n    for").encode(),
        LOOP.encode("utf-8-sig"),
        ("# coding: latin-1\n# é\n" + LOOP).encode("latin-1"),
        LOOP.replace("\n", "\r\n").encode(),
    ],
    ids=["form feed", "bom", "latin-1", "crlf"],
)
def test_a_module_in_a_zip_file(tmp_path, monkeypatch, source):
    with zipfile.ZipFile(tmp_path / "user.zip", "w") as archive:
        archive.writestr("zipped.py", source)
    monkeypatch.syspath_prepend(tmp_path / "user.zip")
    f = __import__("zipped").f
    del sys.modules["zipped"]
    assert loopax.kernel(f)(X) == 14
