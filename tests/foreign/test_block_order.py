"""On the CPU, a block may wait for an earlier one. A fault here hangs, so each test has its own process."""

import os
import random

import jax
import numpy as np
import pytest
from support.cuda_kernels import RUN_TIME_ERRORS, array, entry
from support.gpu_free import run_python

import loopax

BLOCKS = 3000

# Each block waits for the count of the one before, and stores its own. The block `bad` traps.
CHAIN = entry(
    """
    mov.u32 %r1, %ctaid.x; mad.wide.u32 %d1, %r1, 4, %out; mov.u32 %r0, 0;
    setp.eq.u32 %p0, %r1, 0; @%p0 bra store;
wait:
    ld.volatile.global.u32 %r0, [%d1+-4]; setp.eq.u32 %p1, %r0, 0; @%p1 bra wait;
store:
    ld.param.u32 %r2, [bad]; setp.eq.u32 %p2, %r1, %r2; @%p2 trap;
    add.u32 %r0, %r0, 1; st.volatile.global.u32 [%d1], %r0;
    """,
    ".param .u32 bad, .param .u64 out",
)


@jax.jit
def chain(bad):
    return loopax.kernel_call(CHAIN, "k", array(BLOCKS, "i4"), bad, grid_dims=BLOCKS, block_dims=1)


def call_with_threads_on_random_cores():
    cores, generator = sorted(os.sched_getaffinity(0)), random.Random(0)
    for _ in range(200):
        assert np.asarray(chain(BLOCKS))[-1] == BLOCKS
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [generator.choice(cores)])


def call_with_a_block_that_fails():
    for bad in range(0, BLOCKS, 97):
        with pytest.raises(RUN_TIME_ERRORS, match=rf"block \({bad}, 0, 0\)"):
            chain(bad).block_until_ready()


def run_alone(function):
    run_python("-c", f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()", timeout=60)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="pins threads")
def test_the_order_holds_whichever_cores_the_threads_are_on():
    run_alone(call_with_threads_on_random_cores)


def test_no_block_waits_for_ever_for_one_that_failed():
    run_alone(call_with_a_block_that_fails)
