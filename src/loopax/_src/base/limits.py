"""What one kernel may ask for. docs/language.md states these numbers."""

MAX_STEPS = 50_000
"""Expressions and statements, once calls are inlined and tuples unrolled."""

MAX_DEPTH = 64
"""Loops, branches and calls inside one another."""

MAX_COPIES = 24
"""Of one function, inlined inside one another. A deeper recursion is a function of the IR."""

MAX_CALLS, GPU_CALLS = 2**23, 2**10
"""Calls that are under way at once, on the CPU and on a GPU."""

MAX_LOCAL_BYTES = 2**46
"""Of one local array. No machine has as much."""

MOST_ELEMENTS = 2**31 - 2**20
"""Of a list or an array of run-time length, unless some static size needs 64-bit indices."""

GPU_CAPACITY = 2**20
"""The fewest elements that a GPU holds for one of those."""

LARGEST_BOUND = 2**26
"""A bound on a run-time size that is larger than this counts as none."""

SMALL = 16
"""Arrays of up to this many elements are unrolled, so that they can live in registers."""

MOST_UNROLLED = 1000
"""Items of a list that cannot lie in memory, or that JAX takes one by one."""

CPU_TAPES, GPU_TAPES = (2**26, 16), (2**27, 2**17)
"""Reverse mode's default budget in bytes, and the most lanes or GPU threads that it is divided among."""

RESIDUALS = 2**18, 4
"""What JAX may keep of a launch for its pullback: so many bytes, or so many times the results if more."""

MAX_TAPE_BYTES = 2**30
"""A larger `tape_bytes` counts as this, for a thread's lanes together."""

INNER_TAPE_BYTES = 2**24
"""The budget of a gradient that is taken inside a kernel."""

GPU_SHARED_BYTES = 48 * 2**10
"""Of a block's shared memory. Every GPU gives so much."""

GPU_SCRATCH_BYTES, MOST_GPU_SCRATCH_BYTES = 240 * 2**20, 2**30
"""Of a launch. It may take the second if fewer than 8,192 threads would fit the first."""

MOST_GPU_ARRAYS = 500
"""In one launch, where a result counts twice. A kernel's parameters may take 4 KiB."""


def gpu_workers(nbytes: int, threads: int = 1) -> int:
    """How many workers a launch may have, if each has so much scratch and so many threads."""
    wanted = max(GPU_SCRATCH_BYTES // nbytes, 2**13 // threads)
    return max(min(wanted, MOST_GPU_SCRATCH_BYTES // nbytes), 1)
