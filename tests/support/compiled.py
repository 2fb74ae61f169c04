"""What a launch compiles to, for tests which assert that an optimisation has fired."""

import dataclasses
import re
from typing import NamedTuple
from unittest import mock

import loopax
from loopax._src import ir
from loopax._src.base import settings
from loopax._src.primitive import compile
from loopax._src.runtime import cpu


class Compiled(NamedTuple):
    report: object  # of `loopax.inspect`
    schedule: ir.Schedule

    def ops(self, name):
        """How many ops of the IR have this name."""
        return len(re.findall(rf"(?:= |^ +){name}\(", self.report.ir, re.MULTILINE))

    def calls(self, intrinsic):
        """How many times the LLVM IR calls `llvm.<intrinsic>`, for any type."""
        return len(re.findall(rf'\bcall .*@"llvm\.{intrinsic}', self.report.llvm))

    @property
    def interior(self):
        """The IR of the body for full groups, away from the ends of a row."""
        assert self.schedule.interior is not None, "there is no interior"
        return ir.show(dataclasses.replace(self.schedule.program, body=self.schedule.interior.body))


def compiled(f, *args, lanes=16, platform="cpu"):
    """The last launch of `f(*args)`, for a CPU with AVX2. With `lanes=None`, the compiler chooses."""
    schedules, make = [], compile.schedule

    def keep(*arguments):
        schedules.append(make(*arguments))
        return schedules[-1]

    with (
        settings.override(lanes=lanes),
        mock.patch.object(compile, "schedule", keep),
        mock.patch.object(cpu, "vector_bits", lambda: 256),
    ):
        return Compiled(loopax.inspect(f, *args, platform=platform)[-1], schedules[-1])
