"""The threads of XLA's pool that help one call, as native code.

Note [A team]
Waking a thread takes longer than a short fork. So a helper stays after a job and spins, until the call ends
or it has been idle for a while. It yields its core after a moment, in case another thread wants it.

A busy pool may start a helper long after the call has returned. So the team lies on the heap and is
reference-counted, and a helper touches the job and the caller only from inside the gate. The gate is one
word, which counts the helpers inside in its low half, and the openings and closings in its high half. The
caller closes it once every chunk is claimed, and waits only for those inside, so it cannot deadlock.

Waking costs the waker too. So the caller wakes a few, and each that enters the gate wakes a few more.

Each thread keeps a seat, which says where it starts in every job. It tries first the one that its core picks,
so that a core starts at the same place in the next call too.
"""

import ctypes
import sys
import time
from ctypes import c_int64

from loopax._src.runtime import worker, xla
from loopax._src.runtime.words import Code, Module, Record, Word, layout
from loopax._src.runtime.worker import Caller, Site

CLOCK = time.CLOCK_MONOTONIC
COARSE_CLOCK = 6 if sys.platform == "linux" else CLOCK  # ticks every few ms, and is far cheaper to read
YIELD_NS = 20_000  # how long a thread spins before it offers its core to others
IDLE_NS = 200_000  # how long a helper waits for a job before it leaves
SPIN_NS = 2_000_000  # how long the caller waits for helpers before it starts to sleep
NAP_US = 50
FAN_OUT = 4  # the most helpers that a thread wakes for one job
LINE_BYTES = 64
_OPEN = 1 << 32  # the gate's bit

_FloatEnvironment = c_int64 * 8  # room for any system's fenv_t

# It starts a cache line, and is followed by a seat for each thread, a spare one, and the `marks`.
Team = layout(
    "Team",
    gate=c_int64,
    job=c_int64,
    threads=c_int64,  # that the job can use
    busy_ns=c_int64,  # of the helpers, in this job
    is_dismissed=c_int64,
    helpers=c_int64,  # those that wait or work, and those that the pool has yet to start
    callers_seat=c_int64,
    references=c_int64,
    float_environment=_FloatEnvironment,
    block=c_int64,  # what `free` takes
    caller=c_int64,
    grows_tape=c_int64,
    spare_seat=c_int64,
    stop=c_int64,
    marks=c_int64,  # points to a byte for each seat, which says that its stretch has been claimed
    padding=c_int64 * 2,
)
Seat = layout("Seat", claimed=c_int64, is_taken=c_int64, padding=c_int64 * 6)


def define(module: Module) -> None:
    """Defines `now` and `form_team`. Helpers call `drain(Team*, job, seat, Worker*)`."""
    for function in (_now, _spin, _take_seat, _form_team, _release, _help, _wake):
        function(module)


def seat_at(team: Word, index: Word) -> Record:
    return (team + ctypes.sizeof(Team)).view(Seat, index)


def _now(module: Module) -> None:
    c = Code(module, "now", 1)
    timespec = c.stack(16)
    c.call_int("clock_gettime", c.args[0], timespec)
    c.ret(timespec.load() * 1_000_000_000 + (timespec + 8).load())


def _spin(module: Module) -> None:
    """spin(since): one turn of a wait. Gives how long the wait has lasted."""
    c = Code(module, "spin", 1)
    waited = c.call("now", CLOCK) - c.args[0]
    with c.when(waited > YIELD_NS):
        c.call_int("sched_yield")
    c.ret(waited)


def _take_seat(module: Module) -> None:
    c = Code(module, "take_seat", 1)
    team = c.args[0].view(Team)
    seats = team.at("threads").atomic_load()
    core = c.max(c.call_int("sched_getcpu"), 0) if sys.platform == "linux" else c.word(0)
    with c.range(core, core + seats) as turn:
        seat = turn % seats
        with c.when(seat_at(team.address, seat).at("is_taken").atomic("xchg", 1) == 0):
            c.ret(seat)
    c.ret(team["spare_seat"])


def _form_team(module: Module) -> None:
    """form_team(Caller*, threads): gives the caller a team with no helpers yet, or else gives null."""
    c = Code(module, "form_team", 2)
    caller = c.args[0].view(Caller)
    marks = (caller["threads"] + 1) * ctypes.sizeof(Seat) + ctypes.sizeof(Team)
    size = marks + caller["threads"]
    block = c.call("malloc", size + LINE_BYTES)
    with c.when(block == 0):
        c.ret(0)
    team = c.call("memset", block.round_up(LINE_BYTES), 0, size).view(Team)
    team.set(block=block, references=1, threads=c.args[1], spare_seat=caller["threads"])
    team.set(caller=caller.address, grows_tape=caller["site"].view(Site)["grows_tape"])
    team.set(stop=caller["stop"], marks=team.address + marks)
    team["callers_seat"] = c.call("take_seat", team.address)
    c.call_int("fegetenv", team.at("float_environment"))
    caller["team"] = team.address
    c.ret(team.address)


def _release(module: Module) -> None:
    c = Code(module, "release", 1)
    team = c.args[0].view(Team)
    with c.when(team.at("references").atomic("sub", 1) == 1):
        c.call("free", team["block"])
    c.ret()


def _serve(c: Code, team: Record, seat: Word, own: Record) -> None:
    """Joins each job that opens, until the helper is dismissed or idle."""
    gate, helpers = team.at("gate"), team.at("helpers")
    seen, since = c.variable(0), c.variable(c.call("now", CLOCK))
    with c.loop(lambda: team.at("is_dismissed").atomic_load() == 0) as gone:
        state = gate.atomic_load()
        phase = state & -_OPEN
        with c.when(((phase & _OPEN) != 0) & (phase != seen.load())):
            seen.store(phase)
            with c.when(state - phase + 1 < team.at("threads").atomic_load()):
                entered = gate.atomic("add", 1)
                with c.when((entered & _OPEN) != 0):
                    seen.store(entered & -_OPEN)
                    c.call("wake", team.address)
                    busy_ns = c.call("drain", team.address, team["job"], seat, own.address)
                    with c.when(busy_ns > 0):
                        team.at("busy_ns").atomic("add", busy_ns)
                gate.atomic("sub", 1)
                since.store(c.call("now", CLOCK))
        with c.when(c.call("spin", since.load()) > IDLE_NS):
            # A job that has opened meanwhile may be counting on this helper.
            helpers.atomic("sub", 1)
            c.leave_if((gate.atomic_load() & -_OPEN) == phase, gone)
            helpers.atomic("add", 1)


def _help(module: Module) -> None:
    """help(Team*): what a thread of the pool runs. It rounds and flushes as the caller does."""
    c = Code(module, "help", 1)
    team = c.args[0].view(Team)
    with c.when(team.at("is_dismissed").atomic_load() == 0):
        own = worker.start(c, team["caller"], team["grows_tape"], team["stop"])
        seat = c.call("take_seat", team.address)
        own_environment = c.stack(ctypes.sizeof(_FloatEnvironment))
        c.call_int("fegetenv", own_environment)
        c.call_int("fesetenv", team.at("float_environment"))
        _serve(c, team, seat, own)
        seat_at(team.address, seat).at("is_taken").atomic("xchg", 0)
        c.call_int("fesetenv", own_environment)
        worker.stop(own)
    c.ret(c.call("release", team.address))


def _wake(module: Module) -> None:
    """wake(Team*): asks the pool for a few of the helpers that the job lacks. Only from inside the gate."""
    c = Code(module, "wake", 1)
    team = c.args[0].view(Team)
    helpers, wanted = team.at("helpers"), team["threads"] - 1
    with c.range(0, c.word(FAN_OUT)):
        with c.when(helpers.atomic_load() >= wanted):
            c.ret()
        with c.when(helpers.atomic("add", 1) >= wanted):  # another thread has just asked for it
            helpers.atomic("sub", 1)
            c.ret()
        team.at("references").atomic("add", 1)
        frame = team["caller"].view(Caller)["frame"].view(xla.CallFrame)
        task = c.address_of("help")
        error, _ = xla.emit_call(frame, "ThreadPool_Schedule", ctx=frame["ctx"], task=task, data=team.address)
        with c.when(error != 0):  # it still counts as a helper, so that the pool is not asked again
            xla.emit_call(frame, "Error_Destroy", error=error)
            c.call("release", team.address)
    c.ret()


def helpers(caller: Record) -> Word:
    """How many helpers the caller has without waking any."""
    c = caller.address.code
    count = c.variable(0)
    with c.when(caller["team"] != 0):
        count.store(caller["team"].view(Team).at("helpers").atomic_load())
    return count.load()


def open_job(caller: Record, job: Word, threads: Word) -> None:
    """Lets helpers drain a job, and starts to wake enough of them to make `threads` with the caller."""
    c, team = job.code, caller["team"].view(Team)
    team.set(job=job, threads=threads, busy_ns=0)
    team.at("gate").atomic("add", _OPEN)
    with c.when(team.at("helpers").atomic_load() < threads - 1):
        caller["unshared_ns"] = 0
        c.call("wake", team.address)


def close_job(team: Record) -> Word:
    """Waits for the helpers that are in the job, and gives how long that took."""
    c, gate = team.address.code, team.at("gate")
    waited = c.variable(0)
    with c.when((gate.atomic("add", _OPEN) & (_OPEN - 1)) != 0):
        since = c.call("now", CLOCK)
        with c.loop(lambda: (gate.atomic_load() & (_OPEN - 1)) != 0), c.when(c.call("spin", since) > SPIN_NS):
            c.call_int("usleep", NAP_US)
        waited.store(c.call("now", CLOCK) - since)
    return waited.load()


def dismiss(caller: Record) -> None:
    """Ends the call's team, if it has one."""
    c, team = caller.address.code, caller["team"].view(Team)
    with c.when(team.address != 0):
        team.at("is_dismissed").atomic("xchg", 1)
        c.call("release", team.address)
