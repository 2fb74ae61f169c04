"""Ends a test that passes pytest-timeout's limit, even one that spins in native code or holds the GIL.

Native code cannot be interrupted, so the process prints its stacks and exits. pytest-xdist then reports the
test, and starts another worker.
"""

import faulthandler
import os

import pytest

_STDERR = pytest.StashKey[int]()
_SLOW_S = 3600


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # Output is captured while a test runs.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(_SLOW_S))


def pytest_timeout_set_timer(item, settings):
    faulthandler.dump_traceback_later(settings.timeout, exit=True, file=item.config.stash[_STDERR])
    return True


def pytest_timeout_cancel_timer(item):
    faulthandler.cancel_dump_traceback_later()
    return True
