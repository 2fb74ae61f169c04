"""Runs code that only prints, from Python and on one thread. It has no results, forks or tape."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src.base import abi
from loopax._src.runtime import arena, machine, payload
from loopax._src.runtime.execute import Buffer, Plan
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.memory import ALIGNMENT
from loopax._src.runtime.receiver import Receiver, Show
from loopax._src.runtime.worker import Worker

_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_Plan = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS)
_Run = ctypes.CFUNCTYPE(ctypes.c_int32, _ADDRESS, _WORD, _WORD, _ADDRESS)


class Printer:
    def __init__(self, stored: bytes, shows: Sequence[Show | None]) -> None:
        contents = payload.unpack(stored)
        object_file, _ = machine.compile_kernel(contents.bitcode, contents.optimise)
        self._code = machine.link(object_file, (abi.PLAN_NAME, abi.RUN_NAME), {})
        self._shows = shows
        HANDLER.interrupts.start()

    def run(self, operands: Sequence[Any], past_failures: bool) -> None:
        """The launch itself reports a failure. Here one only ends the run, or else its own unit."""
        errors = (receiver := Receiver(self._shows)).errors
        with HANDLER.interrupts.stoppable(self) as flag:
            args = (
                [np.array(x, order="C") for x in (receiver.address, *operands)],
                flag,
                past_failures,
                receiver,
            )
            # This thread stays free to take a KeyboardInterrupt.
            thread = threading.Thread(target=self._run, args=args, name="loopax prints", daemon=True)
            try:
                thread.start()
                thread.join()
            except BaseException as error:  # which ends the run at its next print
                errors.append(error)
        if errors:
            raise errors[0]

    def _run(self, arrays: list[np.ndarray], flag: int, past_failures: bool, receiver: Receiver) -> None:
        buffers = (Buffer * len(arrays))(*(Buffer(data=x.ctypes.data) for x in arrays))
        plan, errors = Plan(), receiver.errors
        _Plan(self._code[abi.PLAN_NAME])(buffers, ctypes.byref(plan))
        try:
            scratch = np.empty(plan.scratch_bytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            return errors.append(error)
        worker = Worker(scratch=-(-scratch.ctypes.data // ALIGNMENT) * ALIGNMENT, stop=flag)
        reserve = arena.in_python()
        worker.reserve = ctypes.cast(reserve, _ADDRESS).value
        run, step = _Run(self._code[abi.RUN_NAME]), 1 if past_failures else max(plan.units, 1)
        for begin in range(0, plan.units, step):
            run(buffers, begin, begin + step, ctypes.byref(worker))
            receiver.pending.clear()
            if ctypes.c_int8.from_address(flag).value:
                errors.append(KeyboardInterrupt())
            if errors:
                break
