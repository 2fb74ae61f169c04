"""The Python blocks of the README and of each page, as scripts."""

import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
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


ALL = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]


def script(page, folder, monkeypatch):
    """Writes the page's program to `folder`, and goes there. Skips the test if it lacks a package."""
    code = program(page.read_text())
    for words, module in OPTIONAL.items():
        if re.search(words, code):
            pytest.importorskip(module)
    path = folder / f"{page.stem}_md.py"
    path.write_text(code)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("WARP_CACHE_PATH", str(folder))
    return path
