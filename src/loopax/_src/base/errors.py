"""Source locations, and the error for code that cannot be compiled."""

from __future__ import annotations

import contextlib
import contextvars
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass


def printable(text: str, most_bytes: int) -> str:
    """`text`, cut short and made fit for a C string: valid UTF-8 with no NUL."""
    return text.replace("\0", "?").encode(errors="replace")[:most_bytes].decode(errors="ignore")


@dataclass(frozen=True, slots=True)
class Location:
    """A span on one line of the user's source. Columns count UTF-8 bytes, as `ast` does."""

    file: str
    line: int
    function: str
    text: str = ""
    start: int = 0
    end: int | None = None
    caller: Location | None = None
    is_backward: bool = False  # the code is part of a backward sweep, which only a profile marks

    def __str__(self) -> str:
        return f'File "{printable(self.file, 4096)}", line {self.line}, in {self.function}'

    def excerpt(self) -> str:
        """This line with carets under the span, after the lines of the calls that led to it."""
        raw = self.text.rstrip().encode()
        before = raw[: self.start].decode(errors="ignore").lstrip()
        span = raw[self.start : self.end].decode(errors="ignore")
        indent = _width(before)
        carets = " " * indent + "^" * max(1, _width(before + span) - indent)
        here = f"  {self}\n    {self.text.strip().expandtabs(4)}\n    {carets}" if raw else f"  {self}"
        return f"{self.caller.excerpt()}\n{here}" if self.caller else here


def _width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    visible = (char for char in text.expandtabs(4) if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


class KernelError(Exception):
    """Raised when a kernel is traced, for code that loopax cannot compile.

    The message shows the file, the line, and what to write instead.
    """

    __module__ = "loopax"

    def __init__(self, problem: str, fix: str = "", location: Location | None = None) -> None:
        super().__init__(problem, fix, location)
        self._problem, self._fix, self._location = problem, fix, location
        self._other_fix = ""

    def __str__(self) -> str:
        where = self._location.excerpt() if self._location else ""
        fix = self._fix and f"Fix: {self._fix} {self._other_fix}".rstrip()
        return "\n".join(part for part in (self._problem, where, fix) if part)


Warning_ = tuple[str, str, int]
_listeners = contextvars.ContextVar[tuple[list[Warning_], ...]]("listeners", default=())


def warn(message: str, file: str, line: int) -> None:
    """How a pass warns, so that the warning is kept with its result."""
    for heard in _listeners.get():
        heard.append((message, file, line))
    warnings.warn_explicit(message, UserWarning, file, line)


@contextlib.contextmanager
def listening() -> Iterator[list[Warning_]]:
    """Collects the arguments of `warn`."""
    heard: list[Warning_] = []
    token = _listeners.set((*_listeners.get(), heard))
    try:
        yield heard
    finally:
        _listeners.reset(token)


def locate(error: KernelError, location: Location | None) -> KernelError:
    """Gives `error` a location, unless code nearer to its cause already has."""
    error._location = error._location or location
    return error


def advise(error: KernelError, other_fix: str) -> KernelError:
    """Adds a second way to mend `error`, unless code nearer to its cause already has."""
    error._other_fix = error._other_fix or other_fix
    return error
