"""Finds where kernels spend their time, by sampling the program counter on each tick of `SIGPROF`."""

import bisect
import contextlib
import ctypes
import functools
import io
import platform
import signal
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from loopax._src.base import abi
from loopax._src.runtime import machine

MOST_SAMPLES = 2**14
_STACK_WORDS = 61  # enough to pass the frame of a math routine
_WORDS = 3 + _STACK_WORDS

# Where a ucontext_t has the program counter, the stack pointer, and on ARM the return address.
_REGISTERS = {"x86_64": (168, 160, None), "aarch64": (440, 432, 424)}
_SA_SIGINFO, _SA_RESTART = 4, 0x10000000

# A sample is the thread, the program counter, where a leaf function returns to, and the top of the stack.
_HANDLER = """
@count = global i64 0
@samples = global [{most} x [{words} x i64]] zeroinitializer
declare i64 @pthread_self()
declare ptr @memcpy(ptr, ptr, i64)

define void @handle(i32 %signal, ptr %info, ptr %context) {{
  %number = atomicrmw add ptr @count, i64 1 monotonic
  %place = urem i64 %number, {most}
  %sample = getelementptr [{words} x i64], ptr @samples, i64 %place
  %thread = call i64 @pthread_self()
  store i64 %thread, ptr %sample
  %at_counter = getelementptr i8, ptr %context, i64 {counter}
  %at_stack = getelementptr i8, ptr %context, i64 {stack}
  %stack = load ptr, ptr %at_stack
  %at_link = getelementptr i8, {link}
  %second = getelementptr i64, ptr %sample, i64 1
  %third = getelementptr i64, ptr %sample, i64 2
  %rest = getelementptr i64, ptr %sample, i64 3
  call ptr @memcpy(ptr %second, ptr %at_counter, i64 8)
  call ptr @memcpy(ptr %third, ptr %at_link, i64 8)
  call ptr @memcpy(ptr %rest, ptr %stack, i64 {stack_bytes})
  ret void
}}
"""


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class Sample(NamedTuple):
    thread: int
    line: int  # 0 outside all kernels


@functools.cache
def _native() -> list[int]:
    if sys.platform != "linux" or platform.machine() not in _REGISTERS:
        raise NotImplementedError("loopax.profile runs only on Linux, on x86-64 and on 64-bit ARM.")
    counter, stack, link = _REGISTERS[platform.machine()]
    fields = {
        "most": MOST_SAMPLES,
        "words": _WORDS,
        "counter": counter,
        "stack": stack,
        "stack_bytes": 8 * _STACK_WORDS,
    }
    text = _HANDLER.format(link=f"ptr %context, i64 {link}" if link else "ptr %stack, i64 0", **fields)
    return machine.load_support(text, ("handle", "count", "samples"))


class _Code:
    """A library that has a line table."""

    def __init__(self, object_file: bytes, run_address: int) -> None:
        from elftools.elf.elffile import ELFFile  # it takes longer to import than it is worth to most runs

        elf: Any = ELFFile(io.BytesIO(object_file))
        (run,) = elf.get_section_by_name(".symtab").get_symbol_by_name(abi.RUN_NAME)
        self.start = run_address - run["st_value"]
        self.end = self.start + elf.get_section(run["st_shndx"])["sh_size"]
        dwarf, self._offsets, self._lines = elf.get_dwarf_info(), [0], [0]
        for entry in dwarf.line_program_for_CU(next(dwarf.iter_CUs())).get_entries():
            # Code with no line, such as a spill, counts with what comes before it.
            if (row := entry.state) and (row.line or row.end_sequence):
                self._offsets.append(row.address)
                self._lines.append(0 if row.end_sequence else row.line)

    def line(self, address: int) -> int:
        return self._lines[bisect.bisect(self._offsets, address - self.start) - 1]


class Sampler:
    def __init__(self) -> None:
        self._handler, count, samples = _native()
        self._count = ctypes.c_int64.from_address(count)
        self._samples = np.ctypeslib.as_array((ctypes.c_uint64 * _WORDS * MOST_SAMPLES).from_address(samples))
        self._loaded: list[tuple[bytes, int]] = []

    def notice(self, object_file: bytes, run_address: int) -> None:
        """Takes each library that is loaded."""
        if b".debug_line" in object_file:
            self._loaded.append((object_file, run_address))

    @contextlib.contextmanager
    def running(self, interval: float) -> Iterator[None]:
        """The interval is in seconds of CPU time, which Linux rounds up to its own tick."""
        install, old = ctypes.CDLL(None).sigaction, _Action()
        self._count.value = 0
        install(
            signal.SIGPROF,
            ctypes.byref(_Action(self._handler, b"", _SA_SIGINFO | _SA_RESTART)),
            ctypes.byref(old),
        )
        timer = signal.setitimer(signal.ITIMER_PROF, interval, interval)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            # This drops a signal that is still pending, which by default would end the process.
            install(signal.SIGPROF, ctypes.byref(_Action(int(signal.SIG_IGN))), None)
            install(signal.SIGPROF, ctypes.byref(old), None)
            signal.setitimer(signal.ITIMER_PROF, *timer)

    def samples(self) -> Iterator[Sample]:
        """Time in a math routine or in `memcpy` counts for the line that called it."""
        codes = [_Code(*loaded) for loaded in reversed(self._loaded)]  # a later one may take another's place
        for thread, counter, link, *stack in self._samples[: self._count.value].tolist():
            if code := next((x for x in codes if x.start <= counter < x.end), None):
                addresses = [counter, link - 1, *(address - 1 for address in stack)]
            else:
                code, addresses = next((x for x in codes if x.start < link <= x.end), None), [link - 1]
            lines = (code.line(x) for x in addresses if code.start <= x < code.end) if code else ()
            yield Sample(thread, next(filter(None, lines), 0))
