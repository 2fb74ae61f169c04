"""What compiled code calls at each print. See Note [Printing] in primitive/printing.py."""

import ctypes
from collections.abc import Callable, Generator, Sequence

import numpy as np

from loopax._src.base import abi
from loopax._src.base.errors import printable

Show = Callable[[bytes], None]

_Record = ctypes.c_int64 * 4  # as `abi.PRINT_TYPE` says
_Function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


class Receiver:
    """Serves one run."""

    def __init__(self, shows: Sequence[Show | None]) -> None:
        """`shows` has an entry for each op that prints. With None, its bytes wait for the next one."""
        self.errors: list[BaseException] = []  # the run fails at its next print if there is one
        self.pending = bytearray()
        next(receiving := _receive(shows, self.pending, self.errors))
        self._function = _Function(receiving.send)
        self.address = np.frombuffer(bytes(self._function), np.uint32)


def _receive(
    shows: Sequence[Show | None], pending: bytearray, errors: list[BaseException]
) -> Generator[int, int, None]:
    """Python raises `KeyboardInterrupt` as a function starts, where ctypes would swallow it. This resumes
    inside its `try` instead."""
    status = abi.PRINTED
    while True:
        message = None
        try:
            number, data, size, message = _Record.from_address((yield status))
            pending += ctypes.string_at(data, size)
            if (show := shows[number]) and not errors:
                show(bytes(pending))
                pending.clear()
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
        if errors and message and isinstance(errors[0], Exception):
            text = printable(f"{type(errors[0]).__name__}: {errors[0]}", abi.MESSAGE_BYTES - 1).encode()
            ctypes.memmove(message, text + b"\0", len(text) + 1)
            status = abi.PRINT_FAILED
        elif errors:
            status = abi.PRINT_INTERRUPTED
