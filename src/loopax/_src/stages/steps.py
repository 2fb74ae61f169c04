"""What a split program is made of. See Note [Stages]."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loopax._src import ir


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
    ops: list[ir.Op] = field(default_factory=list)
    assigns: dict[ir.Value, ir.Value] = field(default_factory=dict)


class Fresh(NamedTuple):
    """An array begins its life."""

    array: ir.Value
    zeroed: bool


class Dot(NamedTuple):
    """A product of whole arrays, for XLA."""

    op: ir.Product


@dataclass(eq=False)
class While:
    """It runs `count` times, or while `go` is true in any thread. XLA keeps the `counter`."""

    counter: ir.Value
    count: int | None
    go: ir.Value | None
    body: list["Step"]


@dataclass(eq=False)
class When:
    """It is skipped unless `go` is true in some thread."""

    go: ir.Value
    body: list["Step"]


Step = Stage | Fresh | Dot | While | When


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, While | When):
            yield from walk(step.body)
