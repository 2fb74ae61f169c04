"""Runs the maps of a launch with few items on a GPU's threads.

Note [Stages]. XLA's launcher has no barrier across a grid, so one kernel cannot run a map on many threads and
then go on. The program is split into several launches, the stages, after its backward sweep is made. JAX
never differentiates them.

A map that is spread over threads becomes one more axis of the launch. Its body is split like the
program, so a stage has a thread for each item and each iteration of the maps around it. What crosses from one
stage to another lies in an XLA array with those axes, unless it is cheap to compute again.

Loops around stages become XLA's. They run until the last thread has left them, and each stage begins by
testing whether its thread is in every loop, branch and map around it, and whether its item has failed.

`choose.py` picks the maps, `split.py` cuts the program into `steps.py`, `kernels.py` writes each stage's
program, and `execute.py` runs the steps.
"""

from loopax._src.stages.execute import execute
from loopax._src.stages.plan import Staged, plan

__all__ = ["Staged", "execute", "plan"]
