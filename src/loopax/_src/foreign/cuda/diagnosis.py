"""Reads a compiler's log: whether nvcc could do better than NVRTC, and what the user can do."""

import re
from collections.abc import Collection

from loopax._src.foreign.cuda import headers, nvcc, nvrtc, symbols
from loopax._src.foreign.cuda.inputs import CompileError, Source, without_comments

NO_NVCC = (
    "NVRTC compiles only device code, with the common standard headers. For a file that has more, install "
    "nvcc and g++ (pip install nvidia-cuda-nvcc). Or cut the host code and its headers, or put them in "
    "`#ifndef __CUDACC_RTC__`."
)
_ERROR = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error[^:\n]*: (.*)", re.MULTILINE)
_MISSING = re.compile(r'open source file "([^"\n]+)"|fatal error: ([^:\n]+): No such file')
_LIBRARY = re.compile(r"cublas|cufft|curand|cusolver|cusparse")
# What a message mentions if a host's library may have what is missing.
_LIBRARY_WORDS = re.compile(r'\bstd\b|"::"|"(?:__|cuda|[A-Z_]+\b|u_)|_t"|overloaded|host|NVRTC|source file')
_KERNEL = re.compile(r"__global__[^;{]*?\b(?!__)(\w+)\s*\(")


def _is_device_code(text: str, line: int) -> bool:
    """Whether the line lies in a function or declaration that is marked for the device."""
    *before, current = without_comments(text).split("\n")[:line] or [""]
    if re.search(r"__global__|__device__", current):
        return True
    pieces, depth = re.split(r"__global__|__device__", "\n".join(before)), 0
    for mark in re.findall(r"[{};]", pieces[-1]):
        depth += {"{": 1, "}": -1, ";": 0}[mark]
        if depth <= 0:
            return False
    return len(pieces) > 1


def _is_in_name(log: str) -> bool:
    first = _ERROR.search(log)
    return first is not None and first[1] in (nvrtc.NAME_FILE, nvcc.NAME_FILE)


def missing_header(log: str) -> str | None:
    missing = _MISSING.search(log)
    return (missing[1] or missing[2]) if missing else None


def nvcc_may_help(log: str, source: Source) -> bool:
    """False for a plain mistake in device code, which then costs no second compilation."""
    if not (first := _ERROR.search(log)):
        return True
    file, line, message = first.groups()
    if _is_in_name(log):
        return False
    is_library = _LIBRARY_WORDS.search(message) or headers.NAMES.intersection(re.findall(r"\w+", message))
    return bool(is_library) or not _is_device_code(source.text_of(file), int(line))


def unknown_kernel(name: str, source: Source, entries: Collection[str]) -> str:
    compiled = {symbols.plain_name(entry).rpartition("::")[2] for entry in entries}
    declared = dict.fromkeys(
        found for text in source.texts for found in _KERNEL.findall(without_comments(text))
    )
    kernels = [*entries, *(kernel for kernel in declared if kernel not in compiled)]
    return f"{symbols.unknown_kernel(name, kernels)} A template needs its arguments, as in 'scale<float>'."


def explain(log: str, source: Source, name: str | None, advice: str = "") -> CompileError:
    if name and _is_in_name(log):
        return CompileError(f"{unknown_kernel(name, source, ())}\nWith this name: {log}")
    if header := missing_header(log):
        if library := _LIBRARY.match(header):
            advice += f" {header} comes with `pip install nvidia-{library[0]}`."
        else:
            advice += f" If {header} lies in another folder, pass compiler_options=['-I', folder]."
    return CompileError(f"The CUDA source does not compile:\n{log.rstrip()}\n{advice.strip()}".rstrip())
