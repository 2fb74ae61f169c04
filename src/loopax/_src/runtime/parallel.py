"""A parallel-for, as native code.

Note [Sharing a job]
The caller starts alone, and shares a job with its team once the work that remains looks long enough, by the
estimate or by the clock. Helpers that are already waiting are worth far less work than those that must be
woken. The jobs that a call has run short of helpers count towards waking more, so a loop of short forks soon
has them.

The shared chunks lie in one stretch for each thread. A thread takes its own from the front, and then steals
from the backs of the others. So a core meets the same data in each step of a simulation, still in its cache.
Whoever takes a stretch's last chunk marks it, so that the others pass it by with no atomic and no clock.
If a chunk may wait for an earlier one, that could leave every thread waiting for a chunk that none has
started. Such a job is `in_order`, and has a single stretch.

A failure stops only the chunks after it, so the lowest failing chunk is always seen.
"""

from ctypes import c_int64

from loopax._src.base import abi
from loopax._src.runtime import team, worker
from loopax._src.runtime.team import CLOCK
from loopax._src.runtime.words import Code, Module, Word, layout
from loopax._src.runtime.worker import Caller, Site, Worker

SHARE_NS = 1_250  # the work that pays for one more thread, if it is waiting
WAKE_NS = 15_000  # and if it must be woken
_STOLEN = (
    1 << 32
)  # a stretch counts the chunks taken from its front in the low half, and its back in the high

Job = layout(
    "Job",
    task=c_int64,  # of abi.TASK_TYPE
    context=c_int64,
    count=c_int64,
    chunks=c_int64,  # from 1 to `count`
    scratch_bytes=c_int64,
    # State, which helpers read with the above
    next=c_int64,  # the first chunk that the caller has not run alone
    stretches=c_int64,
    failed_chunk=c_int64,
    # The rest of the request
    in_order=c_int64,
    expected_ns=c_int64,
    clock=c_int64,  # what the caller reads while it is alone
    message=c_int64,  # where a failure's goes
    # Results
    status=c_int64,
    lock=c_int64,
    busy_ns=c_int64,  # over all threads
    stalled_ns=c_int64,  # how much longer the caller waited for its helpers than it worked
)


def define(module: Module) -> None:
    """Defines `parallel_for(Caller*, Job*)`, which fills the job's results and gives its status."""
    worker.define(module)
    team.define(module)
    for function in (_run_chunk, _drain, _share, _parallel_for):
        function(module)


def _run_chunk(module: Module) -> None:
    """run_chunk(Job*, chunk, Worker*): keeps the failure of the lowest chunk."""
    c = Code(module, "run_chunk", 3)
    job, chunk, own = c.args[0].view(Job), c.args[1], c.args[2].view(Worker)
    count, chunks = job["count"], job["chunks"]
    share, rest = count // chunks, count % chunks
    begin, end = (k * share + k * rest // chunks for k in (chunk, chunk + 1))
    status = worker.run(own, job["scratch_bytes"], job["task"], job["context"], begin, end)
    with c.when(status != 0), c.locked(job.at("lock")), c.when(chunk < job["failed_chunk"]):
        job.at("failed_chunk").atomic("xchg", chunk)
        job["status"] = status
        c.call("memcpy", job["message"], own.at("message"), abi.MESSAGE_BYTES)
    c.ret()


def _drain(module: Module) -> None:
    """drain(Team*, Job*, seat, Worker*): runs a shared job's chunks until none is left. Gives their time."""
    c = Code(module, "drain", 4)
    members, job, seat, own = c.args[0], c.args[1].view(Job), c.args[2], c.args[3]
    marks, busy_ns = members.view(team.Team)["marks"], c.variable(0)
    stretches, done = job["stretches"], job["next"]
    shared = job["chunks"] - done
    with c.range(seat, seat + stretches) as turn, c.when((marks + turn % stretches).load(bits=8) == 0):
        stretch, is_own, start = turn % stretches, turn == seat, c.variable(0)
        first, stop = (done + shared * k // stretches for k in (stretch, stretch + 1))
        claimed = team.seat_at(members, stretch).at("claimed")
        with c.loop(lambda: (marks + stretch).load(bits=8) == 0) as empty:
            before = claimed.atomic("add", c.select(is_own, 1, _STOLEN))
            front, back = first + (before & (_STOLEN - 1)), stop - 1 - (before >> 32)
            c.leave_if(front > back, empty)
            with c.when(front == back):
                (marks + stretch).store(1, bits=8)
            with c.when(start.load() == 0):
                start.store(c.call("now", CLOCK))
            chunk = c.select(is_own, front, back)
            with c.when(chunk < job.at("failed_chunk").atomic_load()):
                c.call("run_chunk", job.address, chunk, own)
        with c.when(start.load() != 0):
            busy_ns.store(busy_ns.load() + c.call("now", CLOCK) - start.load())
    c.ret(busy_ns.load())


def _share(module: Module) -> None:
    """share(Caller*, Job*, threads, Worker*): finishes the job with the team, if there is memory for one."""
    c = Code(module, "share", 4)
    caller, job, (threads, own) = c.args[0].view(Caller), c.args[1].view(Job), c.args[2:]
    with c.when(caller["team"] == 0), c.when(c.call("form_team", caller.address, threads) == 0):
        c.ret()
    members = caller["team"].view(team.Team)
    job["stretches"] = c.select(job["in_order"] != 0, 1, threads)
    with c.range(0, threads) as stretch:
        team.seat_at(members.address, stretch)["claimed"] = 0
    c.call("memset", members["marks"], 0, threads)
    team.open_job(caller, job.address, threads)
    own_ns = c.call("drain", members.address, job.address, members["callers_seat"], own)
    job["stalled_ns"] = team.close_job(members) - own_ns
    job.set(next=job["chunks"], busy_ns=job["busy_ns"] + own_ns + members["busy_ns"])
    c.ret()


def _threads_worth_using(c: Code, caller: Word, remaining_ns: Word, chunks: Word) -> Word:
    state = caller.view(Caller)
    to_wake = c.max((remaining_ns + state["unshared_ns"]) // WAKE_NS - 1, 0)
    available = c.min(team.helpers(state) + to_wake + 1, state["threads"])
    return c.min(c.min(remaining_ns // SHARE_NS, chunks), available)


def _parallel_for(module: Module) -> None:
    c = Code(module, "parallel_for", 2)
    caller, job = c.args[0].view(Caller), c.args[1].view(Job)
    chunks = job["chunks"]
    job.set(status=0, busy_ns=0, stalled_ns=0, next=0, failed_chunk=chunks, lock=0)
    own = worker.start(c, caller.address, caller["site"].view(Site)["grows_tape"])
    shareable = (chunks > 1) & (caller["threads"] > 1)
    start = c.variable(0)
    with c.when(shareable):
        start.store(c.call("now", job["clock"]))
    with c.loop(lambda: (job["next"] < chunks) & (job["status"] == 0)) as finished:
        chunk = job["next"]
        with c.when(shareable & (c.max(job["expected_ns"], job["busy_ns"] * chunks) >= 2 * SHARE_NS)):
            left = chunks - chunk
            chunk_ns = c.max(job["expected_ns"] // chunks, job["busy_ns"] // c.max(chunk, 1))
            threads = _threads_worth_using(c, caller.address, chunk_ns * left, left)
            with c.when(threads > 1):
                c.call("share", caller.address, job.address, threads, own.address)
                c.leave_if(job["next"] == chunks, finished)
        job["next"] = chunk + 1
        c.call("run_chunk", job.address, chunk, own.address)
        with c.when(shareable):
            job["busy_ns"] = c.call("now", job["clock"]) - start.load()
    with c.when(job["busy_ns"] >= 2 * SHARE_NS):
        caller["unshared_ns"] += job["busy_ns"]
    worker.stop(own)
    c.ret(job["status"])
