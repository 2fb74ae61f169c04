"""Fork and join: the parallel loops inside one unit of a payload, as native code.

Note [Correcting a fork's cost]
A fork's `cost_ns` follows the size of its loop, but may be far off. So a site remembers, for each task, the
ratio of its time to that estimate. Two tasks rarely share a place in the table, and then only lose speed.
The ratio fades by halves and tiny forks read the coarse clock, as in Note [Measured time]. A ratio of zero is
unknown, and a negative one is due to be measured again.

Note [Stalled helpers]
On an oversubscribed machine, a helper may lose its core in the middle of a chunk. The caller then waits for
milliseconds, the time of hundreds of short forks. After such a stall it works alone for a few times as long,
which bounds the loss.
"""

from loopax._src.base import abi
from loopax._src.runtime import team, worker
from loopax._src.runtime.memory import ALIGNMENT
from loopax._src.runtime.parallel import SHARE_NS, Job
from loopax._src.runtime.words import Code, Module, Record, Word
from loopax._src.runtime.worker import Caller, Site, Worker

CHUNK_NS = 1_000  # the shortest chunk worth claiming
CHUNKS_PER_THREAD = 32
PROBING_CHUNKS = 8  # an untimed fork has this many at least, so that the clock can still bring helpers
STALL_NS, SOLO_PER_STALL = 500_000, 4
RATIO_BITS = 10  # after the point
MAX_COST_NS, MAX_RATIO = 1 << 32, 1 << 30  # so that their product does not overflow


def define(module: Module) -> None:
    """Defines `fork_join`, of abi.FORK_TYPE. It needs `parallel_for` and `count_threads`."""
    c = Code(module, "fork_join", 6)
    parent, (task, context, count, cost_ns, scratch_bytes) = c.args[0].view(Worker), c.args[1:]
    caller = parent["caller"].view(Caller)
    site = caller["site"].view(Site)

    def run_alone() -> Word:
        own = worker.start(c, caller.address, site["grows_tape"])
        status = worker.run(own, scratch_bytes, task, context, 0, count)
        worker.stop(own)
        with c.when(status != 0):
            c.call("memcpy", parent.at("message"), own.at("message"), abi.MESSAGE_BYTES)
        return status

    with c.when(count <= 0):
        c.ret()
    with c.when((caller["leader"] == parent.address) & (count > 1)):
        cost_ns = c.min(c.max(cost_ns, 1), MAX_COST_NS)
        correction = site.at("corrections") + ((task >> 1) & (Site.corrections.size - 8))
        stored = correction.atomic_load()
        ratio = c.select(stored == 0, 1 << RATIO_BITS, c.max(stored, stored * -1))
        expected_ns = (cost_ns * ratio) >> RATIO_BITS
        with c.when((stored > 0) & (expected_ns < 2 * SHARE_NS)):
            before = c.call("now", team.COARSE_CLOCK)
            status = run_alone()
            with c.when(c.call("now", team.COARSE_CLOCK) - before >= 2 * SHARE_NS):
                correction.atomic("xchg", stored * -1)
            c.ret(status)
        is_solo = (stored > 0) & (expected_ns < caller["solo_ns"])
        caller["solo_ns"] -= c.min(expected_ns, caller["solo_ns"])
        with c.when(c.select(is_solo, 1, c.call("count_threads", caller.address)) > 1):
            job = c.local(Job, ALIGNMENT, task=task, context=context, count=count, expected_ns=expected_ns)
            job.set(scratch_bytes=scratch_bytes, message=parent.at("message"), in_order=0, clock=team.CLOCK)
            job["chunks"] = c.min(count, _chunks(caller, expected_ns, is_timed=stored > 0))
            status = c.call("parallel_for", caller.address, job.address)
            with c.when(status == 0):
                measured = c.min((job["busy_ns"] * (1 << RATIO_BITS)) // cost_ns, MAX_RATIO)
                correction.atomic("xchg", c.max(measured, stored >> 1) | 1)
            with c.when(job["stalled_ns"] > STALL_NS):
                caller["solo_ns"] = job["stalled_ns"] * SOLO_PER_STALL
            c.ret(status)
    c.ret(run_alone())


def _chunks(caller: Record, expected_ns: Word, is_timed: Word) -> Word:
    """The same number for each thread where there are enough, so that stretches keep their bounds."""
    c, threads = expected_ns.code, caller["threads"]
    wanted = c.max(expected_ns // CHUNK_NS, c.select(is_timed, 2, PROBING_CHUNKS))
    return c.select(wanted < threads, wanted, c.min(wanted // threads, CHUNKS_PER_THREAD) * threads)
