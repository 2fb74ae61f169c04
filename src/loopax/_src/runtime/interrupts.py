"""Lets Ctrl-C stop compiled code.

Note [Interrupts]. Python handles a signal only between its own instructions, so a native handler goes before
Python's and counts the signals. Each call takes one of the flags for the count at its start, and its long
loops poll that, so a later call never sees it. A thread sets each flag some time after the signal.

Stopping a call destroys its results, which may be all that a training loop has. So the flag depends on the
call's *patience*, the bit length of the most ticks that its site has taken to end: it is set after a few
times that long, or at the next signal. It also depends on the thread, as Python interrupts only the main one.
XLA runs a call on its caller's thread or on one of its own, and then does not say whose it is. Such a call is
spared while another thread may be waiting for it.

`signal.signal` replaces the native handler, and a notebook calls it for each cell. The thread therefore puts
the handler back, but only where Ctrl-C would raise `KeyboardInterrupt`.
"""

import _thread
import atexit
import contextlib
import ctypes
import dis
import functools
import itertools
import re
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Iterable, Iterator, MutableMapping

from loopax._src.runtime import machine
from loopax._src.runtime.words import Code, Module, Record, Word, layout, words_layout

_TICK_SECONDS, _LEAST_GRACE = 0.1, 4
_TICKS_TO_STOP = 20
_MAIN, _XLA, _OTHER = _THREADS = range(3)
_COUNTS, _PATIENCES = 256, 16
_ROW = len(_THREADS) * _PATIENCES  # the flags of one count
_ACTION_BYTES = 256  # room for a `struct sigaction`, which starts with the handler

_WORDS = (
    "count",
    "ticks",
    "most_patience",  # of any site
    "pythons",  # the interpreter's handler, once it has been seen
    "next",  # the handler that ours goes before
    "is_held",
    "is_waiting",  # a signal came while Ctrl-C was held
    "main_thread",
    "python_thread",  # a function, which gives null on a thread that is not Python's
)
_State = layout("State", **dict.fromkeys(_WORDS, ctypes.c_int64), flags=ctypes.c_int8 * (_COUNTS * _ROW))
_Symbol = words_layout("Symbol", "file base name address")  # Dl_info


def python_api(name: str) -> int:
    """The address of a function of the interpreter."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@contextlib.contextmanager
def stoppable(site: Record) -> Iterator[Word]:
    """Emits what `Interrupts.stoppable` does."""
    c, state = site.address.code, site["interrupts"].view(_State)
    thread = c.variable(_MAIN)
    with c.when(c.call("pthread_self") != state["main_thread"]):
        thread.store(c.select(c.call(state["python_thread"]) == 0, _XLA, _OTHER))
    row = state.at("flags") + (state.at("count").atomic_load() & (_COUNTS - 1)) * _ROW
    flag, start = row + thread.load() * _PATIENCES + site["patience"], state.at("ticks").atomic_load()
    yield flag
    ticks = c.variable(state.at("ticks").atomic_load() - start)
    with c.when(ticks.load() > 0), c.when(flag.load(bits=8) == 0):
        patience = c.variable(0)
        with c.loop(lambda: (ticks.load() > 0) & (patience.load() < _PATIENCES - 1)):
            ticks.store(ticks.load() >> 1)
            patience.store(patience.load() + 1)
        state.at("most_patience").atomic("max", patience.load())
        site.at("patience").atomic("max", patience.load())


def _grace(patience: int) -> int:
    """The ticks from a signal to the stop: two to four times the longest call so far."""
    return max(_LEAST_GRACE, 2 << patience)


def raise_interrupt(error: Exception) -> None:
    """If Ctrl-C caused this error of JAX's, raises `KeyboardInterrupt` in its place.

    One that came during compiled code is still pending, and Python raises it as this function starts.
    One that came while XLA was calling Python on the main thread has become text.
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


def _may_wait_for_jax(frame: types.FrameType) -> bool:
    """Whether the thread that is at `frame` runs code that uses JAX, and is not known to be idle."""
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("threading", "queue", "selectors"):
        return False
    line = (x for x in dis.get_instructions(frame.f_code) if x.positions and x.positions[0] == frame.f_lineno)
    if any(x.argval == "sleep" for x in line):
        return False
    return any(
        issubclass(type(x), types.ModuleType) and vars(x).get("__name__") in ("jax", "jax.numpy", "loopax")
        for outer, _ in traceback.walk_stack(frame)
        for x in list(outer.f_globals.values())
    )


def _has_busy_thread() -> bool:
    frames = sys._current_frames()
    return any(
        _may_wait_for_jax(frames[thread.ident])
        for thread in _users_threads()
        if thread is not threading.main_thread() and thread.ident in frames
    )


def _users_threads() -> list[threading.Thread]:
    """Without loopax's own, and those of XLA's that have run a callback."""
    return [thread for thread in threading.enumerate() if not thread.name.startswith(("loopax ", "Dummy-"))]


def _module(state_address: int) -> Module:
    module = Module()
    c = Code(module, "on_signal", 3)
    state = c.word(state_address).view(_State)
    c.call("memset", state.at("flags") + ((state["count"] + 1) & (_COUNTS - 1)) * _ROW, 0, _ROW)
    state.at("count").atomic("add", 1)
    with c.when(state["is_held"] != 0):
        state["is_waiting"] = 1
        c.ret()
    c.call(state["next"], *c.args)
    c.ret()

    # hook(an address in the interpreter): goes before the handler. A library's own, such as that of polars,
    # calls the one that it found. Once that may be ours, to go before it again would close a circle.
    c = Code(module, "hook", 1)
    state, action = c.word(state_address).view(_State), c.stack(_ACTION_BYTES)
    c.call_int("sigaction", signal.SIGINT.value, 0, action)
    handler = action.load()
    with c.when((handler == c.address_of("on_signal")) | (handler <= signal.SIG_IGN.value)):
        c.ret()
    with c.when(state["pythons"] == 0):
        found, interpreter = c.local(_Symbol, base=0), c.local(_Symbol, base=1)
        c.call_int("dladdr", handler, found.address)
        c.call_int("dladdr", c.args[0], interpreter.address)
        state["pythons"] = c.select(found["base"] == interpreter["base"], handler, 0)
    with c.when((state["next"] == 0) | (state["pythons"] == handler)):
        state["next"] = handler
        action.store(c.address_of("on_signal"))
        c.call_int("sigaction", signal.SIGINT.value, action, 0)
    c.ret()
    return module


class Interrupts:
    """A process has one, which is never freed."""

    def __init__(self) -> None:
        self._state = _State(
            main_thread=threading.main_thread().ident,
            python_thread=python_api("PyGILState_GetThisThreadState"),
        )
        self.address = ctypes.addressof(self._state)
        self._seen = 0  # the count, when the thread last looked
        self._patience: MutableMapping[object, int] = weakref.WeakKeyDictionary()  # of sites in Python

    @contextlib.contextmanager
    def stoppable(self, site: object) -> Iterator[int]:
        """Gives the address of the flag for a call that starts now, and learns how long the site takes."""
        state, ident = self._state, threading.get_ident()
        is_users = any(thread.ident == ident for thread in _users_threads())
        thread = _MAIN if ident == state.main_thread else _OTHER if is_users else _XLA
        patience, start = self._patience.get(site, 0), state.ticks
        position = _position(state.count, thread, patience)
        yield self.address + _State.flags.offset + position
        if state.ticks > start and not state.flags[position]:
            self._patience[site] = min(max(patience, (state.ticks - start).bit_length()), _PATIENCES - 1)
            state.most_patience = max(state.most_patience, self._patience[site])

    @contextlib.contextmanager
    def held(self, is_held: bool = True) -> Iterator[None]:
        """While it is held, Ctrl-C still stops compiled code, but raises only at the end."""
        outer = bool(self._state.is_held)
        if threading.get_ident() != self._state.main_thread or is_held == outer:
            yield
            return
        self.start()
        self._hook()
        try:
            self._hold(is_held)
            yield
        finally:
            self._hold(outer)

    def _hold(self, is_held: bool) -> None:
        self._state.is_held = is_held
        if self._state.is_waiting and not is_held:
            self._state.is_waiting = 0
            _thread.interrupt_main()

    @functools.cache  # noqa: B019
    def start(self) -> None:
        """The first call starts to listen."""
        (hook,) = machine.load_support(str(_module(self.address)), ["hook"])
        # It keeps the GIL, so that `signal.signal` cannot come between its read and its write.
        self._native_hook = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(hook)
        self._hook()
        threading.Thread(target=self._watch, name="loopax interrupts", daemon=True).start()
        # At exit JAX waits for its calls, once that thread is gone.
        atexit.register(lambda: self._stop(range(self._state.count), _THREADS))

    def _hook(self) -> None:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._native_hook(ctypes.pythonapi.Py_IsInitialized)

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._state.ticks += 1
        self._hook()

    def _watch(self) -> None:
        while True:
            self._tick()
            if self._state.count != self._seen:
                with _signals_before_exceptions():
                    self._follow_signals()

    def _follow_signals(self) -> None:
        age = 0
        while age <= _grace(self._state.most_patience) + _TICKS_TO_STOP:
            if (count := self._state.count) != self._seen:
                self._stop(range(max(self._seen - 1, 0), count - 1), (_MAIN, _XLA))
                self._seen, age = count, 0
            if due := [patience for patience in range(_PATIENCES) if age >= _grace(patience)]:
                self._stop(range(count - 1, count), (_MAIN,) if _has_busy_thread() else (_MAIN, _XLA), due)
            self._tick()
            age += 1

    def _stop(
        self, counts: range, threads: Iterable[int], patiences: Iterable[int] = range(_PATIENCES)
    ) -> None:
        """Stops the calls that started at these counts."""
        for count, thread, patience in itertools.product(counts[2 - _COUNTS :], threads, patiences):
            self._state.flags[_position(count, thread, patience)] = 1


def _position(count: int, thread: int, patience: int) -> int:
    return count % _COUNTS * _ROW + thread * _PATIENCES + patience
