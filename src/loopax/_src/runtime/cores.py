"""How many threads this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def cores(root: Path = Path("/")) -> int:
    """A container may see every core, and yet be paused whenever it has used its quota of time."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """In cores, of the process's control group and of those above it."""
    groups, own = root / "sys/fs/cgroup", Path()
    with contextlib.suppress(OSError):
        own = Path(os.fsdecode((root / "proc/self/cgroup").read_bytes()).rpartition("0::/")[2].strip())
    second = [[groups / folder / "cpu.max"] for folder in (own, *own.parents)]
    for files in (*second, [groups / "cpu/cpu.cfs_quota_us", groups / "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit reads "max" or -1
            quota, period = (int(word) for file in files for word in file.read_bytes().split())
            if quota > 0:
                yield math.ceil(quota / period)
