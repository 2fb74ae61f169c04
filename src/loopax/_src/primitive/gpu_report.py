"""What `inspect` says of a launch on a GPU."""

import math
from typing import Any

from loopax._src import ir
from loopax._src.primitive import compile, loop_report
from loopax._src.primitive.launch import Launch

_ADVICE = (
    "  One GPU thread is far slower than a CPU core. If it has much to do, wrap the call in loopax.on_cpu."
)


def fields(launch: Launch) -> dict[str, Any]:
    """Those of a `LaunchReport` that depend on the device. The texts of stages follow one another."""
    if staged := compile.staged(launch):
        program, plans, outline = staged.program, staged.plans, staged.outline()
        codes = [compile.stage_code(plan) for plan in plans]
    else:
        plan = compile.schedule(launch, "cuda")
        program, plans, outline, codes = plan.program, [plan], [], [compile.gpu_code(launch, plan)]
    notes = [f"  {line if isinstance(line, str) else _stage(line)}" for line in outline]
    if not staged and math.prod(launch.sizes) == 1:
        notes.append("  The launch is a single GPU thread.")
    if any("single GPU thread" in note for note in notes):
        notes.append(_ADVICE)
    return {
        "scratch_bytes": max(code.scratch_bytes for code in codes),
        "checks": tuple(compile.describe_checks(program)),
        "loops": tuple(loop_report.describe(launch, plans, is_staged=bool(staged))),
        "ir": "\n\n".join(ir.show(plan.program) for plan in plans),
        "llvm": "\n".join(code.llvm_ir for code in codes),
        "_assemble": lambda: "\n".join(code.ptx for code in codes),
        "_notes": tuple(notes),
    }


def _stage(plan: ir.Schedule) -> str:
    threads = math.prod(size or 0 for size in plan.sizes)
    lines = (op.location for op in plan.program.body.find(ir.Store) if op.location)
    where = "".join(f" ({location})" for location in list(lines)[:1])
    return f"stage: {'a single GPU thread' if threads == 1 else f'{threads:,} threads'}{where}"
