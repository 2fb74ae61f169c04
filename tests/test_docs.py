"""Runs the Python blocks of the README and of each page. The blocks of one page share a namespace."""

import re
import runpy
from pathlib import Path

import pytest
from support import pages
from support.gpu_free import run_python

import loopax

ROOT = Path(__file__).parents[1]
# A page that configures JAX, such as its number of devices, needs a process of its own.
CONFIGURES = re.compile(r"jax\.config\.update|os\.environ")


@pytest.mark.parametrize("page", pages.ALL, ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    script = pages.script(page, tmp_path, monkeypatch)
    if CONFIGURES.search(script.read_text()):
        run_python(script)
    else:
        runpy.run_path(str(script), run_name="__main__")


def test_blocks_keep_their_lines_and_lose_their_indent():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  if a:\n      b = 2\n  ```"
    assert pages.program(page).split("\n") == ["", "", "a = 1", *[""] * 6, "if a:", "    b = 2", ""]


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: loopax\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(loopax.__all__)
