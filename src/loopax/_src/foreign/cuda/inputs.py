"""What a compilation depends on: the source, the user's options, and the headers that they lead to."""

import functools
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)?', re.MULTILINE)
_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|\'(?:[^\'\\\n]|\\.)\'|//[^\n]*+|/\*.*?\*/', re.DOTALL)

# Symbols in unnamed namespaces are named after a module's first definition, or else after the process's id.
_ANCHOR = "__device__ int loopax_anchor = 0;\n"

# The options that loopax reads, by each of their spellings.
_SPELLINGS = {
    "-I": "-I --include-path -isystem --system-include",
    "-D": "-D --define-macro",
    "-U": "-U --undefine-macro",
    "-include": "-include --pre-include",
    "-arch": "-arch --gpu-architecture",
    "-std": "-std --std",
}
_FLAGS = {spelling: flag for flag, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_OPTION = re.compile(rf"({'|'.join(_FLAGS)})[= ]?(.*)", re.DOTALL)


class CompileError(ValueError):
    """CUDA C++ that does not compile. The message has the compiler's log."""


class ToolchainError(RuntimeError):
    """A compiler that is installed but cannot compile anything."""


class Options(NamedTuple):
    folders: tuple[pathlib.Path, ...] = ()
    macros: tuple[str, ...] = ()
    """Such as `-DN=4` and `-UN`."""
    pre_includes: tuple[str, ...] = ()
    architecture: str | None = None
    standard: str = "c++17"
    others: tuple[str, ...] = ()


class Source(NamedTuple):
    """Equal sources compile to the same PTX."""

    text: str
    path: pathlib.Path
    options: Options
    headers: tuple[tuple[pathlib.Path, str], ...]
    """Every file in the user's folders that an `#include` may name, with its text."""
    nonce: object
    """If a macro names a header, `headers` may lack it. Then this makes the source equal to no other."""

    @property
    def texts(self) -> list[str]:
        return [self.text, *(text for _, text in self.headers)]

    @property
    def marked_text(self) -> str:
        """The text under its file's bare name, so that the PTX does not depend on the folder."""
        pre_includes = "".join(f'#include "{name}"\n' for name in self.options.pre_includes)
        return f'{_ANCHOR}{pre_includes}#line 1 "{self.name}"\n{self.text}\n\n'

    @property
    def name(self) -> str:
        return re.sub(r'["\\\n]', "_", self.path.name)

    def text_of(self, file: str) -> str:
        """The text of a file that a compiler names. It is empty for one that is not the user's."""
        path = pathlib.Path(file)
        return dict(self.headers).get(path.resolve(), self.text if path.name == self.name else "")


@functools.lru_cache(maxsize=1024)
def without_comments(text: str) -> str:
    """Lines keep their numbers."""
    return _COMMENT.sub(lambda m: m[0] if m[0][0] != "/" else " " + "\n" * m[0].count("\n"), text)


def parse_options(given: Any) -> Options:
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise TypeError(f"compiler_options must be a list such as ['-I', folder, '-DN=4'], not {given!r}.")
    for item in given:
        if not isinstance(item, str | os.PathLike) or re.search(r"[\0\n\r]", os.fspath(item)):
            raise TypeError(f"Each of compiler_options must be a path or one line of text, not {item!r}.")
    pairs, items = [], iter(map(os.fspath, given))
    for item in items:
        if not (match := _OPTION.fullmatch(item)):
            pairs.append(("", item))
        elif value := match[2] or next(items, ""):
            pairs.append((_FLAGS[match[1]], value))
        else:
            raise ValueError(f"In compiler_options, {item} needs a value.")

    def values(wanted: str) -> tuple[str, ...]:
        return tuple(value for flag, value in pairs if flag == wanted)

    last = dict(pairs)
    return Options(
        tuple(pathlib.Path(folder).resolve() for folder in values("-I")),
        tuple(flag + value for flag, value in pairs if flag in ("-D", "-U")),
        tuple(os.path.abspath(name) if os.path.isfile(name) else name for name in values("-include")),
        last["-arch"].replace("sm_", "compute_") if "-arch" in last else None,
        last.get("-std", Options().standard),
        values(""),
    )


@functools.lru_cache(maxsize=1024)
def _included(text: str) -> list[str]:
    """The names of the headers. One that a macro gives is empty."""
    return [quoted or angled for quoted, angled in _INCLUDE.findall(without_comments(text))]


def gather(text: str, path: pathlib.Path | None, options: Options) -> Source:
    """Reads the headers. To miss none, it ignores `#if` and the order of the folders."""
    path = path.resolve() if path else pathlib.Path.cwd() / "kernel.cu"
    headers: dict[pathlib.Path, str] = {}
    pending = [(name, path.parent) for name in (*options.pre_includes, *_included(text))]
    seen = set(pending)
    while pending:
        name, beside = pending.pop()
        for folder in dict.fromkeys((beside, path.parent, *options.folders)):
            if os.path.isfile(header := folder / name):
                contents = headers[header.resolve()] = header.read_text("utf-8-sig", errors="surrogateescape")
                parent = header.parent.resolve()
                pending += sorted(new := {(inner, parent) for inner in _included(contents)} - seen)
                seen |= new
    nonce = None if all(name for name, _ in seen) else object()
    return Source(text, path, options, tuple(headers.items()), nonce)
