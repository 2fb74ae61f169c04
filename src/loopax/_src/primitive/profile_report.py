"""What `profile` gives, as a table and as a page."""

import dataclasses
import html
import itertools
import linecache
import os
from collections.abc import Iterator

_MOST_ROWS = 20
_LONGEST_TEXT = 70
_MOST_SKIPPED = 3  # a gap of so many lines is shown, to keep the source readable
_COLUMNS = ("share", "value", "backward", "allocated", "taped", "lanes", "threads")
_VALUE_COLOUR, _BACKWARD_COLOUR = "#3b82c4", "#e08a2e"  # they show on light and dark pages


@dataclasses.dataclass(frozen=True)
class Line:
    """One line of the user's, without the helpers that it calls."""

    file: str
    line: int
    text: str
    value_seconds: float
    backward_seconds: float
    allocated_bytes: int
    """Its local arrays and checkpoints, on one thread and for all lanes."""
    taped_bytes: int
    """What it writes to the tape in one call, over all items."""
    lanes: int
    threads: bool

    @property
    def seconds(self) -> float:
        return self.value_seconds + self.backward_seconds


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    lines: tuple[Line, ...]
    seconds: float
    """Of one call, by the clock."""
    cpu_seconds: float
    """Of one call, summed over threads."""
    first_call: dict[str, float]
    calls: int
    samples: int

    def _summary(self) -> list[str]:
        phases, total = sorted(self.first_call.items(), key=lambda x: -x[1]), sum(self.first_call.values())
        parts = ", ".join(f"{name} {_time(seconds)}" for name, seconds in phases if seconds >= total / 200)
        outside = self._share(max(self.cpu_seconds - sum(x.seconds for x in self.lines), 0))
        return [
            f"First call: {_time(total)} ({parts})",
            f"Each call: {_time(self.seconds)}, and {_time(self.cpu_seconds)} of CPU time, "
            f"{outside} of it outside kernels ({self.samples:,} samples in {self.calls:,} calls)",
            *([] if self.lines else ["No kernel is launched."]),
        ]

    def _share(self, seconds: float) -> str:
        return f"{seconds / (self.cpu_seconds or 1):.0%}"

    def _cells(self, x: Line) -> list[str]:
        times = (_time(t) if t else "" for t in (x.value_seconds, x.backward_seconds))
        sizes = (_size(n) if n else "" for n in (x.allocated_bytes, x.taped_bytes))
        return [
            self._share(x.seconds) if x.seconds else "",
            *times,
            *sizes,
            str(x.lanes),
            "yes" if x.threads else "no",
        ]

    def __repr__(self) -> str:
        costly = [x for x in self.lines if x.seconds or x.allocated_bytes or x.taped_bytes]
        largest = [
            max(costly, key=size) for size in (lambda x: x.allocated_bytes, lambda x: x.taped_bytes) if costly
        ]
        shown = [x for k, x in enumerate(costly) if k < _MOST_ROWS or x in largest]
        rows = [[*_COLUMNS, "line"]] * bool(shown)
        for x in shown:
            text = x.text.strip()
            text = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
            rows.append([*self._cells(x), _visible(f"{os.path.basename(x.file)}:{x.line}  {text}")])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
        rest = [f"and {len(costly) - len(shown)} more in .lines"] * (len(costly) > len(shown))
        return "\n".join([*self._summary(), *[""] * bool(table), *table, *rest])

    def _repr_html_(self) -> str:
        summary = "".join(f"<div>{html.escape(line)}</div>" for line in self._summary())
        files = dict.fromkeys(x.file for x in self.lines)
        rows = "".join(row for file in files for row in self._rows(file))
        style = "border-collapse:collapse;table-layout:auto;margin:0.5em 0 0 0;font:inherit;color:inherit"
        table = f'<table style="{style}">{rows}</table>'
        return f'<div style="font:12px monospace;overflow-x:auto">{summary}{table}</div>'

    def _rows(self, file: str) -> Iterator[str]:
        keys = {"value": _VALUE_COLOUR, "backward": _BACKWARD_COLOUR}
        heads = (_bar(0.6, keys[name]) + f" {name}" if name in keys else name for name in _COLUMNS)
        yield _row(
            ["", *heads, ""], html.escape(_visible(file)), "font-weight:bold;border-bottom:1px solid #8888"
        )
        lines, longest = {x.line: x for x in self.lines if x.file == file}, self.lines[0].seconds or 1
        for before, number in itertools.pairwise([min(lines), *sorted(lines)]):
            if number - before > _MOST_SKIPPED + 1:
                yield _row([""] * (len(_COLUMNS) + 2), "&#8942;", "opacity:0.6")
            else:
                for skipped in range(before + 1, number):
                    text = html.escape(_visible(linecache.getline(file, skipped).rstrip()))
                    yield _row([*[""] * (len(_COLUMNS) + 1), str(skipped)], text, "opacity:0.6")
            x = lines[number]
            bars = _bar(10 * x.value_seconds / longest, _VALUE_COLOUR) + _bar(
                10 * x.backward_seconds / longest, _BACKWARD_COLOUR
            )
            yield _row([bars, *self._cells(x), str(number)], html.escape(_visible(x.text)))


def _bar(ems: float, colour: str) -> str:
    return f'<span style="display:inline-block;height:0.8em;width:{ems:.2f}em;background:{colour}"></span>'


def _row(cells: list[str], source: str, style: str = "") -> str:
    """Its arguments are HTML. In `code`, a notebook does not take dollar signs for mathematics."""
    plain = "padding:0 0.5em;white-space:pre;text-align"
    numbers = "".join(f'<td style="{plain}:right">{cell}</td>' for cell in cells)
    code = (
        f'<code style="font:inherit;background:none;color:inherit;white-space:pre;padding:0">{source}</code>'
    )
    return f'<tr style="{style}">{numbers}<td style="{plain}:left">{code}</td></tr>'


def _visible(text: str) -> str:
    """Without the characters that a terminal would obey."""
    return "".join(char if char.isprintable() else "?" for char in text.expandtabs(4))


def _time(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}" if seconds < 100 else f"{seconds:,.0f} s"


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    scaled, unit = count / 1000**power, ("B", "kB", "MB", "GB", "TB")[power]
    return f"{scaled:.1f} {unit}" if power and scaled < 100 else f"{scaled:.0f} {unit}"
