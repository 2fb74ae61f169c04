"""Makes Python's integers exact at the least cost. See Note [Python's integers] in frontend/integers.py.

| File | Its job |
| --- | --- |
| `demand.py` | Finds the marked results of which more than the low bits are read |
| `survey.py` | Bounds every integer, through loops and local arrays |
| `narrow.py` | Drops the marks that ranges prove needless, and holds in 32 bits what fits them |
| `checks.py` | Turns the other marks into checks, with one for a total, after its loop |

It runs before loops become maps, as a check of a carry would keep its loop serial.
"""

from loopax._src import ir
from loopax._src.base.dtypes import INT64
from loopax._src.lower.passes.exact.checks import check_marks
from loopax._src.lower.passes.exact.demand import read_whole
from loopax._src.lower.passes.exact.narrow import narrow
from loopax._src.lower.passes.exact.survey import Survey


def make_exact(program: ir.Program) -> ir.Program:
    """The result has no `checked` op."""
    if not any(map(_has_work, program.body.walk())):
        return program
    return check_marks(narrow(program, Survey(program, read_whole(program))))


def _has_work(op: ir.Op) -> bool:
    if isinstance(op, ir.Loop):
        return any(init.type == INT64 for init in op.inits)
    if isinstance(op, ir.Check):
        return op.failure.error == "OverflowError"
    return isinstance(op, ir.Apply) and op.kind == "checked"
