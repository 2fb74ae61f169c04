"""The runtime's own code on a mocked pool of 64 threads. The tests count, and time nothing."""

import collections
import ctypes
import threading
from unittest import mock

import pytest

from loopax._src.runtime import machine, parallel, team, words, xla
from loopax._src.runtime.cores import cores
from loopax._src.runtime.worker import Caller, Site

THREADS, WORD = 64, ctypes.c_int64


def function(arity, result=WORD):
    return ctypes.CFUNCTYPE(result, *[WORD] * arity)


def address(f):
    return ctypes.cast(f, ctypes.c_void_p).value


class Pool:
    """Starts a thread for each request, unless it `holds` them."""

    def __init__(self):
        self.asked, self.threads, self.holds = collections.Counter(), [], False
        self._schedule = function(2)(self._on_request)

        def emit_call(frame, name, **fields):
            code = frame.address.code
            args = fields.get("task", 0), fields.get("data", 0)
            return code.call(code.emit(f"add i64 {address(self._schedule)}, 0"), *args), None

        module = words.Module()
        with mock.patch.object(xla, "emit_call", emit_call):
            parallel.define(module)
        words.Code(module, "fork_join", 6).ret()
        found = machine.load_support(str(module), ["parallel_for", "drain"])
        self.parallel_for, self.drain = function(2)(found[0]), function(4)(found[1])

    def _on_request(self, task, data):
        self.asked[threading.get_ident()] += 1
        thread = threading.Thread(target=function(1)(task), args=(data,), daemon=True)
        self.threads.append(thread)
        if not self.holds:
            thread.start()
        return 0

    def run(self, task, holds=False):
        """One job of a chunk for each thread. Gives its team, which is never dismissed."""
        self.asked, self.threads, self.holds, site = collections.Counter(), [], holds, Site()
        self.caller = Caller(site=ctypes.addressof(site), threads=THREADS)
        call = function(4, ctypes.c_int32)(lambda *_: task() or 0)
        self.job = parallel.Job(
            task=address(call), count=THREADS, chunks=THREADS, expected_ns=10**10, clock=team.CLOCK
        )
        assert self.parallel_for(ctypes.addressof(self.caller), ctypes.addressof(self.job)) == 0
        return team.Team.from_address(self.caller.team)


@pytest.fixture(scope="module")
def pool():
    return Pool()


def test_helpers_wake_each_other_and_claim_with_few_atomics(pool):
    everyone = threading.Barrier(THREADS, timeout=60)
    members = pool.run(lambda: everyone.wait() * 0)
    assert not everyone.broken
    assert max(pool.asked.values()) <= team.FAN_OUT and pool.asked.total() == THREADS - 1
    seats = (team.Seat * THREADS).from_address(ctypes.addressof(members) + ctypes.sizeof(team.Team))
    assert sum(sum(divmod(seat.claimed, 2**32)) for seat in seats) <= 2 * THREADS


def test_looking_for_work_does_not_count_as_work(pool):
    members = pool.run(lambda: 0, holds=True)
    pool.job.next = 0
    assert pool.drain(ctypes.addressof(members), ctypes.addressof(pool.job), 5, 0) == 0


def test_a_late_helper_leaves_the_callers_stack_alone(pool):
    members = pool.run(lambda: 0, holds=True)
    members.caller = 8  # any read of it ends the process
    for thread in pool.threads:
        thread.start()
        thread.join()
    assert len(pool.threads) == team.FAN_OUT and members.helpers == 0


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {
        "proc/self/cgroup": "0::/a/b\n"
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with mock.patch("os.sched_getaffinity", lambda pid: range(64), create=True):
        assert cores(tmp_path) == expected
