"""Splits a launch in a GPU program, where one kernel would leave most of the device idle.

Note [Stages]. XLA's launcher has no barrier across a grid, so one kernel cannot run a map on many threads and
then go on. The program is split into several launches, the stages, after its backward sweep is made. JAX
never differentiates them.

A map that is spread over threads becomes one more axis of the launch. Its body is split like the
program, so a stage has a thread for each item and each iteration of the maps around it. What crosses from one
stage to another lies in an XLA array with those axes, unless it is cheap to compute again.

Loops around stages become XLA's. They run until the last thread has left them, and each stage begins by
testing whether its thread is in every loop, branch and map around it, and whether its item has failed.

Long serial work is a stage on the host, in a CPU section. The CPU's own scheduler compiles it, so it gives
the same bits. If that is best for all of a launch, it is not split, and has the CPU's unbounded memory.

`times.py` places each op, `choose.py` marks them, `split.py` cuts the program into `steps.py`, `kernels.py`
and `host.py` write each stage's program, and `execute.py` runs the steps.
"""

from loopax._src.stages.execute import execute
from loopax._src.stages.host import Offloaded
from loopax._src.stages.plan import OnHost, Staged, plan

__all__ = ["Offloaded", "OnHost", "Staged", "execute", "plan"]
