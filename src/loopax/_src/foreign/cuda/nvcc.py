"""Compiles CUDA C++ to PTX with nvcc, which reads any file but is slow and needs a host compiler.

nvcc starts its own tools through a shell, and its quoting lets `$(...)` through. So nothing of the user's
reaches its command line unless it is plain: folders go as links, and macros as `#define` lines.
"""

import functools
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from loopax._src.foreign.cuda.inputs import CompileError, Source, ToolchainError

NAME_FILE = "loopax_kernel_name"
"""Where the log puts an error in the kernel's name."""
_PLAIN = re.compile(r"[\w=+.,:/-]+", re.ASCII)
_PLAIN_MACRO = re.compile(r"-[DU]\w+(=[\w.+-]*)?", re.ASCII)
# What NVRTC allows unasked.
_DEFAULTS = ("--expt-relaxed-constexpr", "--extended-lambda")
# Many older files call this in their host code, and CUDA 13 has dropped it.
_PRELUDE = 'extern "C" cudaError_t cudaThreadSynchronize(void);\n'


@functools.cache
def _wheels() -> tuple[str | None, list[str]]:
    """The nvcc that NVIDIA's own search finds, and the folders of the libraries' headers."""
    try:
        from cuda import pathfinder
    except ImportError:
        return None, []
    libraries = "cublas", "cufft", "curand", "cusolver", "cusparse"
    folders = dict.fromkeys(map(pathfinder.find_nvidia_header_directory, libraries))
    return pathfinder.find_nvidia_binary_utility("nvcc"), [folder for folder in folders if folder]


def find() -> str | None:
    return shutil.which("nvcc") or _wheels()[0]


def _run(arguments: Sequence[str], folder: pathlib.Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [os.path.abspath(find() or "nvcc"), *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise ToolchainError(f"{find()} does not start: {error}") from None


@functools.cache
def architectures() -> list[int]:
    done = _run(["--list-gpu-arch"])
    if not (found := re.findall(r"compute_(\d+)", done.stdout)):
        raise ToolchainError(f"{find()} does not work:\n{done.stderr}")
    return sorted(map(int, found))


def stable(text: str) -> str:
    """Takes the hash of the temporary folder out of the symbols of unnamed namespaces."""
    return re.sub(r"_[0-9a-f]{8}(?=_16_loopax_source_cu_)", "_00000000", text)


def _directive(macro: str) -> str:
    name, has_value, value = macro[2:].partition("=")
    return f"#undef {name}\n" + (f"#define {name} {value if has_value else 1}\n" if macro[1] == "D" else "")


def _check_toolchain(folder: pathlib.Path, flags: Sequence[str]) -> None:
    """Raises if even an empty file fails to pass the preprocessor."""
    (folder / "empty.cu").touch()
    host_compiler = [flag for flag in flags if flag.startswith(("-ccbin=", "--compiler-bindir="))]
    if (done := _run(["-E", "empty.cu", *host_compiler], folder)).returncode:
        raise ToolchainError(
            f"{find()} cannot compile even an empty file. It needs CUDA's headers, and a version of g++ that "
            f"it supports; compiler_options=['-ccbin=g++-13'] chooses one.\n{done.stderr}"
        )


def compile_ptx(source: Source, name: str | None, flags: Sequence[str]) -> tuple[str, str]:
    """The PTX, and the symbol of the kernel `name`, which is a C++ expression such as `scale<float>`."""
    for flag in flags:
        if not _PLAIN.fullmatch(flag):
            raise ValueError(
                f"The source needs nvcc, which would hand the option {flag!r} to a shell. Give each "
                "option as its own item, of letters, digits and = + . , : / - _. -I and -D take any text."
            )
    macros = source.options.macros
    plain = [macro for macro in macros if _PLAIN_MACRO.fullmatch(macro)]
    directives = "".join(_directive(macro) for macro in macros if macro not in plain)
    text = _PRELUDE + directives + source.marked_text
    if name is not None:
        text += f'#line 1 "{NAME_FILE}"\n__device__ auto loopax_kernel = &{name.lstrip("& ")};\n'
    searches = [("-Xcompiler=-iquote,", source.path.parent), *(("-I", f) for f in source.options.folders)]
    searches += [("-Xcompiler=-idirafter,", pathlib.Path(folder)) for folder in _wheels()[1]]

    with tempfile.TemporaryDirectory(prefix="loopax") as temporary:
        root = pathlib.Path(temporary).resolve()
        # The copy lies as deep as the original, so that `#include "../x.h"` finds nothing near it.
        copy = pathlib.Path(*["_"] * len(source.path.parts), "loopax_source.cu")
        (root / copy).parent.mkdir(parents=True)
        (root / copy).write_text(text, "utf-8", errors="replace")
        for i, (_, folder) in enumerate(searches):
            (root / f"loopax_folder_{i}").symlink_to(folder)
        paths = [f"{option}loopax_folder_{i}" for i, (option, _) in enumerate(searches)]

        def with_real_paths(output: str) -> str:
            link = rf"(?:{re.escape(str(root))}/)?loopax_folder_(\d+)"
            output = output.replace(f'"{copy}"', f'"{source.name}"')
            return re.sub(link, lambda match: str(searches[int(match[1])][1]), output)

        done = _run(["-ptx", str(copy), "-o", "out.ptx", *_DEFAULTS, *flags, *plain, *paths], root)
        if done.returncode or not (root / "out.ptx").exists():
            _check_toolchain(root, flags)
            raise CompileError(with_real_paths(done.stderr + done.stdout))
        ptx = stable(with_real_paths((root / "out.ptx").read_text("utf-8", errors="replace")))
    symbol = re.search(r"\bloopax_kernel = ([\w$]+);", ptx)
    return ptx, symbol[1] if symbol else ""
