"""The phases of compilation: how long each takes, and a rest for the garbage collector meanwhile."""

import contextlib
import functools
import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A pass makes millions of objects that all stay alive until it ends. With Python's threshold of a few
# hundred, searching them for garbage takes a fifth of the time.
_YOUNG_OBJECTS = 500_000

_lock = threading.RLock()  # a finalizer may compile
_open: dict[int, list[float]] = {}  # by thread: for each phase under way, the seconds of those inside it
_thresholds = gc.get_threshold()
_clocks: list[defaultdict[str, float]] = []


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    global _thresholds
    thread, start = threading.get_ident(), time.perf_counter()
    with _lock:
        if not _open:
            _thresholds = gc.get_threshold()
            gc.set_threshold(_thresholds[0] and max(_thresholds[0], _YOUNG_OBJECTS))
        (nested := _open.setdefault(thread, [])).append(0.0)
    try:
        yield
    finally:
        with _lock:
            seconds, inside = time.perf_counter() - start, nested.pop()
            for clock in _clocks:
                clock[name] += seconds - inside
            if nested:
                nested[-1] += seconds
            else:
                del _open[thread]
            if not _open:
                gc.set_threshold(*_thresholds)


def of(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a function a phase. With `contextlib`'s own decorator, its frame would show in tracebacks."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            with phase(name):
                return function(*args, **kwargs)

        return run

    return decorate


@contextlib.contextmanager
def timed() -> Iterator[dict[str, float]]:
    """Adds up the seconds of each phase. XLA loads code on threads of its own, so all threads count."""
    clock = defaultdict[str, float](float)
    with _lock:
        _clocks.append(clock)
    try:
        yield clock
    finally:
        with _lock:
            _clocks[:] = (other for other in _clocks if other is not clock)
