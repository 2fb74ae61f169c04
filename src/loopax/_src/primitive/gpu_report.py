"""What `inspect` says of a launch in a GPU program."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from loopax._src import ir, stages
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.primitive import compile, loop_report
from loopax._src.primitive.launch import Launch
from loopax._src.stages import steps


def fields(launch: Launch) -> dict[str, Any]:
    """Those of a `LaunchReport` that depend on the device. The texts of stages follow one another."""
    staged, hosted = compile.staged(launch), []
    if isinstance(staged, stages.Staged):
        parts = [staged.kernels[x].plan for x in steps.walk(staged.steps) if isinstance(x, steps.Stage)]
        plans = [plan for plan in parts if isinstance(plan, ir.Schedule)]
        codes, program = list(map(compile.stage_code, plans)), staged.program
        launches = (compile.host_launch(x, launch.sizes) for x in parts if isinstance(x, stages.Offloaded))
        hosted = [compile.schedule(x, "cpu") for x in launches]
        notes = list(_outline(staged, staged.steps, "  "))
    elif staged:
        plans, codes, hosted = [], [], [compile.schedule(launch, "cpu")]
        program, notes = hosted[0].program, [f"  {_on_host(staged.work, hosted[0].program)}"]
    else:
        plan = compile.schedule(launch, "cuda")
        plans, codes, program = [plan], [compile.gpu_code(launch, plan)], plan.program
        notes = [f"  {_on_gpu(plan, launch.sizes)}"]
    if plans and launch.on_error != "nan" and program.body.has(ir.Check):
        notes.append("  wait: once, to learn whether a check has failed")
    return {
        "scratch_bytes": max((code.scratch_bytes for code in codes), default=0),
        "checks": tuple(compile.describe_checks(program)),
        "loops": tuple(loop_report.describe(launch, [*plans, *hosted], isinstance(staged, stages.Staged))),
        "ir": "\n\n".join(ir.show(plan.program) for plan in (*plans, *hosted)),
        "llvm": "\n".join([*(x.llvm_ir for x in codes), *(cpu_codegen.emit(x).llvm_ir for x in hosted)]),
        "_assemble": lambda: "\n".join(code.ptx for code in codes),
        "_notes": tuple(notes),
    }


def _outline(staged: stages.Staged, body: Sequence[steps.Step], indent: str) -> Iterator[str]:
    for step in body:
        match step:
            case steps.Stage():
                plan = staged.kernels[step].plan
                if isinstance(plan, ir.Schedule):
                    yield indent + _on_gpu(plan, plan.sizes)
                else:
                    yield indent + _on_host(plan.work, plan.program)
            case steps.Library(op):
                name = "matrix product" if isinstance(op, ir.Product) else "sort"
                yield f"{indent}stage: XLA's {name}{_where([op])}"
            case steps.While(until=None):
                yield f"{indent}a loop of {step.steps:,} steps, with no wait of its own:"
            case steps.While():
                often = "at each step" if step.steps == 1 else f"every {step.steps:,} steps"
                yield f"{indent}wait: {often}, to learn whether this loop goes on:"
            case steps.When():
                yield f"{indent}wait: to learn whether this branch is taken:"
        if isinstance(step, steps.While | steps.When):
            yield from _outline(staged, step.body, indent + "  ")


def _where(ops: Sequence[ir.Op]) -> str:
    return next((f" ({op.location})" for op in ops if op.location), "")


def _about(work: float) -> str:
    return f"about {float(f'{max(work, 1):.2g}'):,.0f} operations"


def _on_gpu(plan: ir.Schedule, sizes: Sequence[Any]) -> str:
    threads = plan.team * math.prod(sizes)
    count = f"{threads:,} threads" if isinstance(threads, int) else f"{threads} threads"
    teams = f" in teams of {plan.team}" * (plan.team > 1)
    who = "a single GPU thread" if threads == 1 else f"{count} on the GPU{teams}"
    each = " each" * (threads != 1)
    return f"stage: {who}, {_about(plan.cycles)}{each}{_where(list(plan.program.body.find(ir.Store)))}"


def _on_host(work: float, program: ir.Program) -> str:
    where = _where(list(program.body.find(ir.Repeat)))
    return f"stage: the host, {_about(work)}, for which the GPU waits{where}"
