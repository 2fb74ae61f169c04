"""Compiles LLVM modules for this machine and loads them into the process.

llvmlite takes one lock around each call into LLVM. Each compilation here also has its own context and
target machine, so it shares nothing with another thread, or with Numba.
"""

import contextlib
import ctypes
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from llvmlite import binding as llvm

from loopax._src.base import disk, phases
from loopax._src.base.llvm import run_pipeline

T = TypeVar("T")

_library_numbers = itertools.count()


def keep_forever(value: T) -> T:
    """Leaks a reference: XLA's threads may still run our code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def host_features() -> llvm.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them.
        return llvm.FeatureMap()


def vector_bits() -> int:
    """The width of this machine's SIMD registers."""
    features = host_features()
    return 512 if features.get("avx512f") else 256 if features.get("avx") else 128


def _target_machine(level: int) -> llvm.TargetMachine:
    features = host_features().flatten()
    if host_features().get("avx2"):  # LLVM avoids AMD's gathers, but its own sequence is up to 1.8x slower
        features += ",+fast-gather"
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        llvm.get_host_cpu_name(), features, opt=level, reloc="pic", codemodel="small"
    )


def _run_passes(module: llvm.ModuleRef, target: llvm.TargetMachine, optimise: bool) -> None:
    """The one place that chooses LLVM's pipeline."""
    options = llvm.create_pipeline_tuning_options(speed_level=3 if optimise else 1)
    options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = optimise
    options.slp_vectorization = optimise
    run_pipeline(module, target, options)


@contextlib.contextmanager
def _parsed(code: str | bytes, target: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    parse = llvm.parse_assembly if isinstance(code, str) else llvm.parse_bitcode
    with llvm.create_context() as context, parse(code, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        yield module


@phases.of("LLVM")
def compile_kernel(bitcode: bytes, optimise: bool) -> tuple[bytes, list[str]]:
    """An object file, and the names of the functions that it leaves undefined."""
    host = host_features().flatten(), llvm.get_host_cpu_name(), llvm.get_process_triple()
    key = ascii(("object", host, optimise)).encode() + bitcode
    undefined, _, object_file = disk.kept(key, lambda: _compile(bitcode, optimise)).partition(b"\n")
    return object_file, json.loads(undefined)


def _compile(bitcode: bytes, optimise: bool) -> bytes:
    with _target_machine(3) as target, _parsed(bitcode, target) as module:
        _run_passes(module, target, optimise)
        undefined = [function.name for function in module.functions if function.is_declaration]
        return json.dumps(undefined).encode() + b"\n" + target.emit_object(module)


def kernel_assembly(bitcode: bytes, optimise: bool) -> str:
    with _target_machine(3) as target, _parsed(bitcode, target) as module:
        _run_passes(module, target, optimise)
        return target.emit_assembly(module)


@functools.cache
def _linker() -> llvm.LLJIT:
    # LLVM calls libgcc for what the CPU lacks, such as some conversions. jaxlib loads it, but privately.
    with contextlib.suppress(OSError):
        keep_forever(ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL))
    # ORC reports a missing symbol, where MCJIT would abort.
    return keep_forever(llvm.create_lljit_compiler(_target_machine(0), use_jit_link=True))


def link(object_file: bytes, names: Sequence[str], imports: Mapping[str, int]) -> llvm.ResourceTracker:
    """Loads an object file until the result is closed or collected. It maps `names` to addresses."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    return builder.link(_linker(), f"loopax{next(_library_numbers)}")


@phases.of("LLVM")
def load_support(llvm_ir: str, names: Sequence[str]) -> list[int]:
    """Loads the runtime's own code for the life of the process, and gives the addresses of `names`.

    Every process waits for this code, so it is not optimised.
    """
    with _target_machine(0) as target, _parsed(llvm_ir, target) as module:
        library = keep_forever(link(target.emit_object(module), names, {}))
    return [library[name] for name in names]
