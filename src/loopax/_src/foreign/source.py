"""Reads the source of a `kernel_call`, and finds the kernel in it."""

import codecs
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from loopax._src.foreign import nvrtc
from loopax._src.foreign.ptx.parser import Function, parse


def _read(source: Any) -> tuple[str, pathlib.Path | None]:
    path = pathlib.Path(source) if isinstance(source, os.PathLike) else None
    text = path.read_bytes() if path else source
    if isinstance(text, bytes):
        wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = text.decode("utf-16" if wide else "utf-8", errors="replace")
    if not isinstance(text, str):
        raise TypeError(f"source must be text or an os.PathLike, not {type(source).__name__}.")
    if not path and re.fullmatch(r"[^\n;{]{1,1000}\.(ptx|cu|cuh)", text):
        raise ValueError(f"A str is source text. To read a file, pass pathlib.Path({text!r}).")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), path


def _plain_name(symbol: str) -> str:
    """The qualified name in a mangled C++ symbol, without its template arguments."""
    parts, position = [], 3 if symbol.startswith("_ZN") else 2
    while symbol.startswith("_Z") and (length := re.match(r"L?(\d{1,4})", symbol[position:])):
        position += length.end() + int(length[1])
        parts.append(symbol[position - int(length[1]) : position])
        if not symbol.startswith("_ZN"):
            break
    return "::".join(parts) or symbol


def _unknown(name: str, symbols: Sequence[str]) -> str:
    names = [s if _plain_name(s) == s else f"{_plain_name(s)} ({s})" for s in symbols]
    return f"The source has no single kernel named {name!r}. Its kernels are: {', '.join(names) or 'none'}."


def _compile(text: str, name: str, path: pathlib.Path | None) -> tuple[str, str]:
    try:
        return nvrtc.compile_cuda(text, name, path)
    except nvrtc.CompileError as error:
        log = str(error)
    # If the source compiles alone, the fault is in the name, or in the template that it instantiates.
    symbols = list(parse(nvrtc.compile_cuda(text, None, path)[0]).entries)
    hint = "A template needs its arguments, as in 'scale<float>'."
    raise ValueError(f"{_unknown(name, symbols)} {hint}\nWith this name: {log}")


def find_entry(source: Any, name: str, kernel_type: str) -> tuple[str, Function]:
    """The PTX of `source`, and the entry in it that `name` means."""
    text, path = _read(source)
    symbol = name
    if kernel_type == "cuda":
        text, symbol = _compile(text, name, path)
    elif ".entry" not in text:
        hint = " For CUDA C++, pass kernel_type='cuda'." if "__global__" in text else ""
        raise ValueError(f"The PTX has no .entry.{hint}")
    entries = parse(text).entries
    if not entries:
        raise ValueError("The PTX has no .entry." if kernel_type == "ptx" else _unknown(name, []))
    matches = [symbol] if symbol in entries else [s for s in entries if _plain_name(s) == name]
    if len(matches) != 1:
        raise ValueError(_unknown(name, list(entries)))
    return text, entries[matches[0]]
