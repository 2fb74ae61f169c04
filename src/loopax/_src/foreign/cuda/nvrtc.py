"""Compiles CUDA C++ to PTX with NVRTC, which is quick, needs no GPU, and knows only device code."""

import ctypes
import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from loopax._src.foreign.cuda.headers import stand_ins
from loopax._src.foreign.cuda.inputs import CompileError, Source, ToolchainError

NAME_FILE = "__nv_name_map"
"""Where the log puts an error in the kernel's name."""


@functools.cache
def _bindings() -> tuple[Any, list[str]]:
    """NVRTC, and the options that find CUDA's headers."""
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        raise ImportError("kernel_type='cuda' needs NVRTC: pip install 'loopax[cuda]'.") from error
    # NVRTC opens this library by its bare name, and 13.0 does not look in its own folder.
    # The pathfinder makes up for that only if nothing, such as JAX's plugin, has loaded NVRTC before it.
    library = pathlib.Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or "")
    if (builtins := library.parent / f"libnvrtc-builtins.so.{major}.{minor}").is_file():
        try:
            ctypes.CDLL(str(builtins))
        except OSError as error:
            raise _broken(str(error)) from None
    folders = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return nvrtc, [f"--include-path={folder}" for folder in folders if folder]


def _broken(details: str) -> ToolchainError:
    return ToolchainError(
        "The installation of NVRTC is broken; the source is not at fault. "
        f"Fix: pip install --force-reinstall nvidia-cuda-nvrtc\n{details}"
    )


def _value(reply: tuple) -> Any:
    if reply[0] != 0:
        raise _broken(f"It failed with {reply[0]!r}.")
    return reply[-1]


def _text(program: Any, get_size: Any, get: Any) -> str:
    buffer = bytearray(_value(get_size(program)))
    _value(get(program, buffer))
    return buffer.rstrip(b"\0").decode(errors="replace")


def architectures() -> list[int]:
    return _value(_bindings()[0].nvrtcGetSupportedArchs())


def compile_ptx(source: Source, name: str | None, flags: Sequence[str]) -> tuple[str, str]:
    """The PTX, and the symbol of the kernel `name`, which is a C++ expression such as `scale<float>`."""
    nvrtc, cuda_paths = _bindings()
    headers = stand_ins(source)
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    text = source.marked_text.encode(errors="replace")
    program = _value(nvrtc.nvrtcCreateProgram(text, os.fsencode(source.path), len(names), texts, names))
    try:
        if name is not None:
            _value(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        folders = [*([source.path.parent] if source.headers else []), *source.options.folders]
        # A function with no `__device__` is taken as one, so that plain host helpers compile.
        flags = ["--device-as-default-execution-space", *flags, *source.options.macros]
        flags += [*(f"--include-path={folder}" for folder in folders), *cuda_paths]
        status = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))[0]
        if status != 0:
            log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            results = nvrtc.nvrtcResult
            is_users = status in (results.NVRTC_ERROR_COMPILATION, results.NVRTC_ERROR_INVALID_OPTION)
            raise CompileError(log) if is_users else _broken(f"{status!r}\n{log}")
        symbol = "" if name is None else _value(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode()
        return _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), symbol
    finally:
        nvrtc.nvrtcDestroyProgram(program)
