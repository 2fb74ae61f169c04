"""Reads the source of a `kernel_call`, and finds the kernel in it."""

import codecs
import os
import pathlib
import re
from typing import Any

from loopax._src.foreign.cuda import inputs, symbols
from loopax._src.foreign.cuda.compiler import Kernel, compile_kernel
from loopax._src.foreign.ptx.parser import parse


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


def find_kernel(source: Any, name: str, kernel_type: str, compiler_options: Any) -> Kernel:
    text, path = _read(source)
    options = inputs.parse_options(compiler_options)
    if kernel_type == "cuda":
        return compile_kernel(inputs.gather(text, path, options), name)
    if ".entry" not in text or not (entries := parse(text).entries):
        hint = " For CUDA C++, pass kernel_type='cuda'." if "__global__" in text else ""
        raise ValueError(f"The PTX has no .entry.{hint}")
    if compiler_options:
        raise ValueError("compiler_options are for kernel_type='cuda'. PTX is already compiled.")
    if len(matches := symbols.matching(name, entries)) != 1:
        raise ValueError(symbols.unknown_kernel(name, entries))
    return Kernel(text, entries[matches[0]])
