"""Runs code that prints, from Python and on one thread. It has no results, forks or tape."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopax._src.base import abi
from loopax._src.runtime import machine, payload
from loopax._src.runtime.execute import Buffer, Plan
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.memory import ALIGNMENT
from loopax._src.runtime.worker import Worker

_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_Plan = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS)
_Run = ctypes.CFUNCTYPE(ctypes.c_int32, _ADDRESS, _WORD, _WORD, _ADDRESS)
_Print = ctypes.CFUNCTYPE(ctypes.c_int32, _WORD, _ADDRESS, _WORD)

Show = Callable[[bytes], None]


class Printer:
    def __init__(self, stored: bytes, shows: Sequence[Show | None]) -> None:
        """`shows` has an entry for each op that prints. With None, its bytes wait for the next one."""
        contents = payload.unpack(stored)
        object_file, _ = machine.compile_kernel(contents.bitcode, contents.optimise)
        self._code = machine.link(object_file, (abi.PLAN_NAME, abi.RUN_NAME), {})
        self._shows = shows
        HANDLER.interrupts.start()

    def run(self, operands: Sequence[Any], past_failures: bool) -> None:
        """The launch itself reports a failure. Here one only ends the run, or else its own unit."""
        errors: list[BaseException] = []
        with HANDLER.interrupts.stoppable(self) as flag:
            args = [np.array(x, order="C") for x in operands], flag, past_failures, errors
            # On the main thread, ctypes would swallow a KeyboardInterrupt that came as a callback began.
            thread = threading.Thread(target=self._run, args=args, name="loopax prints", daemon=True)
            try:
                thread.start()
                thread.join()
            except BaseException as error:  # which ends the run at its next print
                errors.append(error)
        if errors:
            raise errors[0]

    def _run(
        self, arrays: list[np.ndarray], flag: int, past_failures: bool, errors: list[BaseException]
    ) -> None:
        buffers = (Buffer * len(arrays))(*(Buffer(data=x.ctypes.data) for x in arrays))
        plan, pending = Plan(), bytearray()

        @_Print
        def receive(number: int, data: int, size: int) -> int:
            try:
                pending.extend(ctypes.string_at(data, size))
                if (show := self._shows[number]) and not errors:
                    show(bytes(pending))
                    pending.clear()
            except BaseException as error:
                errors.append(error)
            return len(errors)

        _Plan(self._code[abi.PLAN_NAME])(buffers, ctypes.byref(plan))
        try:
            scratch = np.empty(plan.scratch_bytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            return errors.append(error)
        worker = Worker(scratch=-(-scratch.ctypes.data // ALIGNMENT) * ALIGNMENT, stop=flag)
        worker.print = ctypes.cast(receive, _ADDRESS).value
        run, step = _Run(self._code[abi.RUN_NAME]), 1 if past_failures else max(plan.units, 1)
        for begin in range(0, plan.units, step):
            run(buffers, begin, begin + step, ctypes.byref(worker))
            pending.clear()
            if ctypes.c_int8.from_address(flag).value:
                errors.append(KeyboardInterrupt())
            if errors:
                break
