"""Fits a program to one kernel of a GPU. `stages` splits a launch into several."""

from loopax._src.lower.gpu.pipeline import before_stages, for_gpu, schedule, schedule_stage

__all__ = ["before_stages", "for_gpu", "schedule", "schedule_stage"]
