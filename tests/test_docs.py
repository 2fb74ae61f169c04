"""Runs the Python blocks of the README and of each page. The blocks of one page share a namespace."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest
from support.gpu_free import run_python

import loopax

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# A page that configures JAX, such as its number of devices, needs a process of its own.
CONFIGURES = re.compile(r"jax\.config\.update|os\.environ")
# The optional package that a page needs, by words in it.
OPTIONAL = {
    r"import.*\bnumba\b": "numba",
    r'kernel_type="cuda"': "cuda.bindings",
    r"import.*\bdiffrax\b": "diffrax",
    r"import.*\bnumpyro\b": "numpyro",
    r"import.*\btqdm\b": "tqdm",
    r"\.serialize\(": "flatbuffers",
}


def program(text):
    """The page with all but its code blanked, so that a traceback has the page's line numbers."""
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        indent, code = block.groups()
        if "import warp" in code and not importlib.util.find_spec(
            "warp"
        ):  # a peer, which no later block uses
            continue
        for number, line in enumerate(code.splitlines(), text.count("\n", 0, block.start(2))):
            lines[number] = line.removeprefix(indent)
    return "\n".join(lines)


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    code = program(page.read_text())
    for words, module in OPTIONAL.items():
        if re.search(words, code):
            pytest.importorskip(module)
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARP_CACHE_PATH", str(tmp_path))
    if CONFIGURES.search(code):
        run_python(script)
    else:
        runpy.run_path(str(script), run_name="__main__")


def test_blocks_keep_their_lines_and_lose_their_indent():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  if a:\n      b = 2\n  ```"
    assert program(page).split("\n") == ["", "", "a = 1", *[""] * 6, "if a:", "    b = 2", ""]


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: loopax\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(loopax.__all__)
