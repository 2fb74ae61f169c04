"""Native code around the call, so that a function behaves on XLA's threads as it does from Python."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numba
from llvmlite import ir as ll
from numba.core import cgutils

from loopax._src.base import abi
from loopax._src.base.errors import printable
from loopax._src.base.llvm import I32, I64, VOID
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.machine import keep_forever

_libc = ctypes.CDLL(None)
_Opaque = ctypes.c_int64 * 8  # room for any system's fenv_t or pthread_mutex_t

# The mode functions are much faster, but only glibc has them.
_GET_MODE, _SET_MODE = ("fegetmode", "fesetmode") if hasattr(_libc, "fegetmode") else ("fegetenv", "fesetenv")
_python_mode = keep_forever(_Opaque())
getattr(_libc, _GET_MODE)(_python_mode)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def call_address(b: ll.IRBuilder, address: int, result: ll.Type, *args: ll.Value) -> ll.Value:
    type_ = ll.FunctionType(result, [arg.type for arg in args])
    return b.call(b.inttoptr(I64(address), type_.as_pointer()), args)


def _call_libc(b: ll.IRBuilder, name: str, argument: ll.Value) -> None:
    call_address(b, _address(getattr(_libc, name)), I32, argument)


def _workqueue_mutex() -> int:
    """One for the process, however often this module is imported."""
    mutex = _Opaque()
    _libc.pthread_mutex_init(mutex, None)
    return HANDLER.foreign.setdefault("workqueue mutex", ctypes.addressof(keep_forever(mutex)))


_WORKQUEUE_MUTEX = _workqueue_mutex()


def _uses_workqueue() -> bool:
    try:
        return numba.threading_layer() == "workqueue"
    except ValueError:  # No parallel code has been loaded, so the function has none.
        return False


@contextlib.contextmanager
def as_from_python(b: ll.IRBuilder) -> Iterator[None]:
    """Keeps subnormals, and has callers take turns where Numba's threads would abort.

    XLA's threads flush subnormals, and OpenMP's workers would inherit that for the life of the process.
    """
    saved = cgutils.alloca_once(b, I64, size=len(_python_mode))
    locks = _uses_workqueue()
    _call_libc(b, _GET_MODE, saved)
    _call_libc(b, _SET_MODE, I64(ctypes.addressof(_python_mode)))
    if locks:
        _call_libc(b, "pthread_mutex_lock", I64(_WORKQUEUE_MUTEX))
    yield
    if locks:
        _call_libc(b, "pthread_mutex_unlock", I64(_WORKQUEUE_MUTEX))
    _call_libc(b, _SET_MODE, saved)


def report_exception(context: Any, b: ll.IRBuilder, status: Any, name: str, message: ll.Value) -> None:
    """Writes a failed call's exception to `message`. Numba pickles exceptions, so this takes the GIL."""

    def describe(error: BaseException, address: int) -> None:
        text = f"{type(error).__name__}: (no message)"
        with contextlib.suppress(Exception):
            text = f"{type(error).__name__}: {error}"
        data = printable(f"{text}\nRaised in {name}.", abi.MESSAGE_BYTES - 1).encode() + b"\0"
        ctypes.memmove(address, data, len(data))

    callback = keep_forever(ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)(describe))
    api = context.get_python_api(b)
    gil = api.gil_ensure()
    context.call_conv.raise_error(b, api, status)
    parts = [cgutils.alloca_once(b, api.pyobj) for _ in ("type", "value", "traceback")]
    for function in (ctypes.pythonapi.PyErr_Fetch, ctypes.pythonapi.PyErr_NormalizeException):
        call_address(b, _address(function), VOID, *parts)
    call_address(b, _address(callback), VOID, b.load(parts[1]), message)
    for part in parts:
        api.decref(b.load(part))
    api.gil_release(gil)
