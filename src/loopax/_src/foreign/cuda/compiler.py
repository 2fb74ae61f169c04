"""Chooses a compiler and an architecture, and turns a source into one kernel's PTX and C++ types.

Each source is compiled twice. The first compilation, with `-G`, finds any error and gives the types. The
second is optimised and gives the code.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import NamedTuple

import jax

from loopax._src.foreign.cuda import diagnosis, nvcc, nvrtc, symbols
from loopax._src.foreign.cuda.inputs import CompileError, Source, ToolchainError
from loopax._src.foreign.cuda.signature import DebugInfo, Global, Member
from loopax._src.foreign.ptx import rewrite
from loopax._src.foreign.ptx.parser import Function, Variable, parse

# With no GPU to say, the oldest of these that takes the source is used, so that the PTX runs most widely.
ARCHITECTURES = (75, 80, 90)
_PLAIN_NAME = re.compile(r"\w+(::\w+)*")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)")


class Kernel(NamedTuple):
    ptx: str
    entry: Function
    signature: tuple[Member, ...] | None = None
    variables: Mapping[str, Global] = {}
    """By symbol."""


class _Survey(NamedTuple):
    """What the first compilation finds."""

    compiler: ModuleType
    architectures: tuple[str, ...]
    """Those to try for the second, oldest first."""
    symbol: str
    entries: tuple[str, ...]
    debug_info: DebugInfo


def _architectures(compiler: ModuleType, source: Source) -> tuple[str, ...]:
    supported = compiler.architectures()
    if source.options.architecture not in (None, "native"):
        return (str(source.options.architecture),)
    device = jax.local_devices()[0]
    if re.fullmatch(r"\d+\.\d", capability := str(getattr(device, "compute_capability", ""))):
        newest = int(capability.replace(".", ""))
        return (f"compute_{max((a for a in supported if a <= newest), default=min(supported))}",)
    return tuple(f"compute_{a}" for a in ARCHITECTURES if a in supported)


def _compile_for_first(
    compiler: ModuleType, source: Source, name: str | None, architectures: Iterable[str], *, debug: bool
) -> tuple[str, str, str]:
    """The PTX, the symbol of `name`, and the first of `architectures` for which the source compiles."""
    # With `-dopt`, `-G` would record lines but no types.
    others = [flag for flag in source.options.others if not (debug and "dopt" in flag)]
    flags = [f"--std={source.options.standard}", "-G" if debug else "-lineinfo", *others]
    for architecture in architectures:
        try:
            ptx, symbol = compiler.compile_ptx(source, name, [f"--gpu-architecture={architecture}", *flags])
        except CompileError as error:
            failure = error
            if diagnosis.missing_header(str(error)):
                break
        else:
            return ptx, symbol, architecture
    raise failure


def _survey_with(compiler: ModuleType, source: Source, name: str | None) -> _Survey:
    architectures = _architectures(compiler, source)
    # What fails for the newest architecture fails for all, and has the same types, unless the source asks.
    asks = any("__CUDA_ARCH__" in text for text in source.texts)
    tried = architectures if asks else architectures[-1:]
    ptx, symbol, architecture = _compile_for_first(compiler, source, name, tried, debug=True)
    entries = tuple(dict.fromkeys(_ENTRY.findall(ptx)))
    debug_info = DebugInfo(ptx, source)
    return _Survey(compiler, (architecture,) if asks else architectures, symbol, entries, debug_info)


@functools.lru_cache(maxsize=64)
def _survey(source: Source, name: str | None) -> _Survey:
    log = None
    try:
        return _survey_with(nvrtc, source, name)
    except ImportError:
        if not nvcc.find():
            raise
    except CompileError as error:
        log = str(error)
        if not diagnosis.nvcc_may_help(log, source):
            raise diagnosis.explain(log, source, name) from None
        if not nvcc.find():
            raise diagnosis.explain(log, source, name, diagnosis.NO_NVCC) from None
    try:
        return _survey_with(nvcc, source, name)
    except CompileError as error:
        raise diagnosis.explain(str(error), source, name) from None
    except ToolchainError as error:
        if log is None:
            raise
        raise ToolchainError(
            f"{error}\nnvcc was tried because NVRTC, which has no host code, says:\n{log}"
        ) from None


@functools.cache
def _driver_isa() -> tuple[int, int] | None:
    """The newest PTX version that the GPU's driver reads, if there is a driver."""
    try:
        from cuda.bindings import driver

        status, version = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    major, minor = version // 1000, version % 1000 // 10
    return None if status != 0 else (major - 4, minor - (major == 12 and minor >= 6))


def limit_version(ptx: str, newest: tuple[int, int] | None) -> str:
    """A driver refuses PTX that is labelled as newer than itself, even if it uses nothing new."""

    def relabel(match: re.Match[str]) -> str:
        major, minor = min((int(match[1]), int(match[2])), newest or (99, 0))
        return f".version {major}.{minor}"

    return re.sub(r"^\.version (\d+)\.(\d+)", relabel, ptx, count=1, flags=re.MULTILINE)


@functools.lru_cache(maxsize=64)
def compile_module(source: Source, name: str | None = None) -> str:
    """The PTX of every kernel in the source, and of the one that the C++ expression `name` instantiates."""
    survey = _survey(source, name)
    try:
        ptx, _, _ = _compile_for_first(survey.compiler, source, name, survey.architectures, debug=False)
    except CompileError as error:
        raise diagnosis.explain(str(error), source, name) from None
    # Without its folders, the PTX is the same wherever it is compiled, so JAX's cache hits.
    ptx = re.sub(r'(\.file\s+\d+\s+")[^\n]*[/\\]', r"\1", ptx)
    return limit_version(ptx, _driver_isa())


def _find(source: Source, name: str) -> tuple[str | None, str]:
    """The expression that the compiler must be given, if any, and the kernel's symbol."""
    if _PLAIN_NAME.fullmatch(name):  # All such kernels of a source share one compilation.
        entries = _survey(source, None).entries
        if len(matches := symbols.matching(name, entries)) == 1:
            return None, matches[0]
        # It may still be a macro, an alias, or a template with default arguments.
        word = re.compile(rf"\b{name.rpartition('::')[2]}\b")
        if matches or not any(map(word.search, [*source.texts, *source.options.macros])):
            raise ValueError(diagnosis.unknown_kernel(name, source, entries))
    survey = _survey(source, name)
    if survey.symbol not in survey.entries:
        raise ValueError(diagnosis.unknown_kernel(name, source, survey.entries))
    return name, survey.symbol


@functools.lru_cache(maxsize=256)
def compile_kernel(source: Source, name: str) -> Kernel:
    expression, symbol = _find(source, name)
    ptx, debug_info = compile_module(source, expression), _survey(source, expression).debug_info
    if symbol not in parse(ptx).entries:
        raise ValueError(diagnosis.unknown_kernel(name, source, parse(ptx).entries))
    if members := debug_info.undefined_members(symbol):
        raise CompileError(
            f"The kernel takes a reference to a static const member ({members[0]}), which has no value on "
            "the device. Declare it `static constexpr`, or pass a copy of it."
        )
    names = [s for s, found in parse(ptx).scope.names.items() if isinstance(found, Variable)]
    variables = {s: variable for s in names if (variable := debug_info.variable(s))}
    ptx = rewrite.keep_only(ptx, symbol)
    entry, signature = parse(ptx).entries[symbol], debug_info.parameters(symbol)
    if signature is None or [m.type.size for m in signature] != [p.size for p in entry.parameters]:
        raise CompileError(
            f"The compiler gave no types for the parameters of {name!r}, so its arguments cannot be checked. "
            "Compile it with `nvcc -ptx`, and pass that with kernel_type='ptx'."
        )
    return Kernel(ptx, entry, signature, variables)
