"""Overrides of the compiler's choices, for tests and benchmarks. They are part of JAX's cache keys."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Settings:
    lanes: int | None = None
    # An `ir.Spreading` for every map that can take it, however small, in a launch that has one lane.
    spread: Any = None
    stages: int = 0  # so many maps of a GPU launch with few items get threads, however small; -1 splits none
    team: int = 0  # so many GPU threads share each item that has a map, however small or large
    host: bool = True  # serial work in a GPU program may move to the host
    verify: bool = False  # the IR is checked after every pass
    show_passes: bool = False  # and printed
    # Has `launch` and `require`, as `runtime.gpu` does, and runs the CUDA plan on the CPU.
    gpu_stand_in: Any = None
    probe: Any = None  # see Note [Profiles] in primitive/profile.py


_current = jax.make_user_context(Settings())


def current() -> Settings:
    return _current.value


def override(**changes: Any) -> AbstractContextManager[None]:
    return _current(dataclasses.replace(current(), **changes))
