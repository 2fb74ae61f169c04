"""Runs the CUDA plan on the CPU, and records the global addresses that each kernel's first warp touches."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base import settings
from loopax._src.foreign.ptx import emulate

_MOST = 2**12  # accesses that are recorded for each thread
_ACCESS = re.compile(r"^\s*((?:ld|st|atom|red)\S*\.global\S*)\s[^[]*\[(%\w+)(?:\+(-?\d+))?\]", re.M)
_START = """
.reg .b64 %log, %at; .reg .b32 %me, %block; .reg .pred %on;
ld.param.u64 %log, [trace]; mov.u32 %me, %tid.x; mov.u32 %block, %ctaid.x;
mad.lo.u32 %me, %block, 32, %me; setp.lt.u32 %on, %me, 32; mad.wide.u32 %log, %me, {bytes}, %log;
"""
_RECORD = """
add.s64 %at, {address}, {offset};
@%on st.global.u64 [%log], {site}; @%on st.global.u64 [%log+8], %at; add.s64 %log, %log, 16;
"""


@dataclass
class Trace:
    sectors: list = field(default_factory=list)  # the runs of 32 bytes that each load or store touches
    atomics: list = field(default_factory=list)  # the address of each
    loads: int = 0


def _instrumented(ptx, sites):
    """The kernel takes one more result, the log. A thread that overruns it fails the launch or the test."""

    def record(access):
        sites.append(access[1])
        return _RECORD.format(address=access[2], offset=access[3] or 0, site=len(sites)) + access[0]

    head, body = re.split(r"\s*\)\s*(?:\.maxntid.*\s*)?\{", _ACCESS.sub(record, ptx), maxsplit=1)
    head = head.replace("(\n", "(.param .u64 zeros,\n", 1)
    return f"{head}, .param .u64 trace) {{{_START.format(bytes=16 * _MOST)}{body}"


def run(f, *args):
    """Gives `f(*args)` and its `Trace`. The kernels must have no checks."""
    trace = Trace()

    def read(sites, log):
        together = defaultdict(set)  # by the instruction, and how often the thread has run it
        for own in np.asarray(log).view(np.int64).reshape(32, _MOST, 2):
            assert not own[-1, 0]
            turns = defaultdict(int)
            for site, address in own[own[:, 0] > 0].tolist():
                turns[site] += 1
                if sites[site - 1].startswith(("atom", "red")):
                    trace.atomics.append(address)
                else:
                    together[site, turns[site]].add(address // 32)
        trace.sectors.extend(map(len, together.values()))
        trace.loads += sum(sites[site - 1].startswith("ld") for site, _ in together)

    class Tracing:
        @staticmethod
        def launch(ptx, name, results, *operands, aliases, **options):
            sites, zeros = [], jnp.zeros(32 * _MOST * 4, np.uint32)
            aliases = {0: len(results), **{operand + 1: result for operand, result in aliases.items()}}
            *found, log = emulate.launch(
                _instrumented(ptx, sites),
                name,
                [*results, zeros],
                zeros,
                *operands,
                aliases=aliases,
                **options,
            )
            # The first result waits for the callback, which would otherwise be dropped.
            done = jax.pure_callback(
                lambda log: read(sites, log) or np.True_, jax.ShapeDtypeStruct((), bool), log
            )
            return [jax.lax.select(done, found[0], jnp.zeros_like(found[0])), *found[1:]]

    with jax.default_device(jax.devices("cpu")[0]), settings.override(gpu_stand_in=Tracing):
        return jax.block_until_ready(jax.jit(f)(*args)), trace
