"""Results of passes that outlive the process, in `base.disk`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from loopax._src.base import disk, errors, phases, settings
from loopax._src.ir.encoding import Table

T = TypeVar("T")


def result(key: Callable[[], Any], make: Callable[[], T]) -> T:
    """What `make` gives. It may depend only on the settings, and on what `key` gives, less its functions."""
    if disk.folder() is None or settings.current().probe:
        return make()
    table, made = Table(), []

    def make_and_encode() -> bytes:
        with errors.listening() as heard:
            made.append(make())
        return table.encode((made[0], heard))

    with phases.phase("cache"):
        chosen = dataclasses.replace(settings.current(), gpu_stand_in=None)
        data = disk.kept(table.encode((chosen, key())), make_and_encode)
        found, heard = (made[0], []) if made else table.decode(data)
    for warning in heard:
        errors.warn(*warning)
    return found
