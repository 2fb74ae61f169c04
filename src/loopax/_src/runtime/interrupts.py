"""Lets Ctrl-C stop compiled code.

Note [Interrupts]. Python handles a signal only between its own instructions, so a native handler goes before
Python's and counts the signals. Each call takes the flag for the count at its start, and its long loops poll
that. A thread sets the flag a little after the signal. So a later call never sees it, and a short call that
is under way still gives its result: a training loop that is interrupted keeps its parameters.

`signal.signal` replaces the native handler, and a notebook calls it for each cell. The thread therefore puts
the handler back, but only where Ctrl-C would raise `KeyboardInterrupt`.
"""

import atexit
import collections
import contextlib
import ctypes
import functools
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator

from loopax._src.runtime import machine
from loopax._src.runtime.words import Code, Module, Word, layout, words_layout

_TICK_SECONDS, _TICKS_OF_GRACE = 0.1, 4
_TICKS_TO_STOP = 20
_FLAGS = 256
_ACTION_BYTES = 256  # room for a `struct sigaction`, which starts with the handler

_State = layout("State", count=ctypes.c_int64, pythons=ctypes.c_int64, flags=ctypes.c_int8 * _FLAGS)
_Symbol = words_layout("Symbol", "file base name address")  # Dl_info


def flag_for_call(state: Word) -> Word:
    """Emits what `Interrupts.flag` does."""
    fields = state.view(_State)
    return fields.at("flags") + (fields.at("count").atomic_load() & (_FLAGS - 1))


def raise_interrupt(error: Exception) -> None:
    """If Ctrl-C caused this error of JAX's, raises `KeyboardInterrupt` in its place.

    One that came during compiled code is still pending, and Python raises it as this function starts.
    One that came while XLA was calling Python has become text.
    """
    __tracebackhide__ = True
    if re.search(r"(^|: )KeyboardInterrupt(: )?$", str(error), re.MULTILINE):
        raise KeyboardInterrupt from None


def _ctrl_c_stopped_a_kernel(*event: object) -> None:
    """Python raises a pending `KeyboardInterrupt` as this starts, so its name ends the traceback."""


@contextlib.contextmanager
def _signals_before_exceptions() -> Iterator[None]:
    """JAX runs a small program on its caller's thread, and its error would get there before the signal does.

    Python 3.12 can call a function at each raise. That lets it notice the signal, whose exception then wins.
    """
    monitoring = getattr(sys, "monitoring", None)
    tool = monitoring and next((k for k in (3, 4) if monitoring.get_tool(k) is None), None)  # the unassigned
    if not (monitoring and tool):
        yield
        return
    monitoring.use_tool_id(tool, "loopax")
    monitoring.register_callback(tool, monitoring.events.RAISE, _ctrl_c_stopped_a_kernel)
    monitoring.set_events(tool, monitoring.events.RAISE)
    yield
    monitoring.set_events(tool, 0)
    monitoring.register_callback(tool, monitoring.events.RAISE, None)
    monitoring.free_tool_id(tool)


def _module(state_address: int) -> Module:
    module = Module()
    c = Code(module, "on_signal", 3)
    state = c.word(state_address).view(_State)
    (state.at("flags") + ((state["count"] + 1) & (_FLAGS - 1))).store(0, bits=8)
    state.at("count").atomic("add", 1)
    c.call(state["pythons"], *c.args)
    c.ret()

    # hook(an address in the interpreter): goes before the handler, if that is the interpreter's own.
    c = Code(module, "hook", 1)
    state, action = c.word(state_address).view(_State), c.stack(_ACTION_BYTES)
    c.call_int("sigaction", signal.SIGINT.value, 0, action)
    with c.when(state["pythons"] == 0):
        found, interpreter = c.local(_Symbol, base=0), c.local(_Symbol, base=1)
        c.call_int("dladdr", action.load(), found.address)
        c.call_int("dladdr", c.args[0], interpreter.address)
        state["pythons"] = c.select(found["base"] == interpreter["base"], action.load(), 0)
    with c.when((state["pythons"] != 0) & (state["pythons"] == action.load())):
        action.store(c.address_of("on_signal"))
        c.call_int("sigaction", signal.SIGINT.value, action, 0)
    c.ret()
    return module


class Interrupts:
    """A process has one, which is never freed."""

    def __init__(self) -> None:
        self._state = _State()
        self.address = ctypes.addressof(self._state)
        self._stopped = 0  # the count up to which the flags are set

    def flag(self) -> int:
        """The address of the flag for a call that starts now."""
        return self.address + _State.flags.offset + self._state.count % _FLAGS

    @functools.cache  # noqa: B019
    def start(self) -> None:
        """The first call starts to listen."""
        (hook,) = machine.load_support(str(_module(self.address)), ["hook"])
        # It keeps the GIL, so that `signal.signal` cannot come between its read and its write.
        self._native_hook = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(hook)
        self._hook()
        threading.Thread(target=self._watch, name="loopax interrupts", daemon=True).start()
        # At exit JAX waits for its calls, once that thread is gone.
        atexit.register(lambda: self._stop(self._state.count))

    def _hook(self) -> None:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._native_hook(ctypes.pythonapi.Py_IsInitialized)

    def _watch(self) -> None:
        counts = collections.deque([0] * _TICKS_OF_GRACE)

        def tick() -> None:
            time.sleep(_TICK_SECONDS)
            self._hook()
            counts.append(self._state.count)
            self._stop(counts.popleft())

        while True:
            tick()
            if self._state.count != self._stopped:
                with _signals_before_exceptions():
                    while self._state.count != self._stopped:
                        for _ in range(_TICKS_TO_STOP):
                            tick()

    def _stop(self, count: int) -> None:
        """Stops the calls that started before the signal of this number."""
        for earlier in range(max(self._stopped, self._state.count - _FLAGS + 2), count):
            self._state.flags[earlier % _FLAGS] = 1
        self._stopped = count
