"""What a split program is made of. See Note [Stages]."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loopax._src import ir
from loopax._src.stages.sorts import Sort

PERIOD = 8
"""The steps of a loop between two waits for the host. A step that no thread takes costs only its launches."""


class Guard(NamedTuple):
    """Only threads in which `condition` has this value go on."""

    condition: ir.Value
    wanted: bool = True


Path = tuple[ir.Map | Guard, ...]
"""What encloses a stage, from the outside in."""


def maps_of(path: Path) -> list[ir.Map]:
    return [entry for entry in path if isinstance(entry, ir.Map)]


@dataclass(eq=False)
class Stage:
    """One launch. After its `ops`, it sets the variables in `assigns`, all at once."""

    path: Path
    on_host: bool = False
    ops: list[ir.Op] = field(default_factory=list)
    assigns: dict[ir.Value, ir.Value] = field(default_factory=dict)


class Fresh(NamedTuple):
    """An array begins its life."""

    array: ir.Value
    zeroed: bool


class Library(NamedTuple):
    """An op on whole arrays, for XLA's own code."""

    op: ir.Product | Sort


@dataclass(eq=False)
class While:
    """It takes so many `steps` with no wait. XLA keeps the `counter`.

    With `until`, it does so again and again, as long as the counter is below that in some thread.
    """

    counter: ir.Value
    steps: int
    until: ir.Value | None
    body: list["Step"]


@dataclass(eq=False)
class When:
    """It is skipped unless `go` is true in some thread."""

    go: ir.Value
    body: list["Step"]


Step = Stage | Fresh | Library | While | When


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, While | When):
            yield from walk(step.body)


def is_costly_when_idle(steps: Sequence[Step]) -> bool:
    """Whether they do more than start a few kernels, when no thread takes them."""
    return any(isinstance(x, Library | While | When) or (isinstance(x, Stage) and x.on_host) for x in steps)
