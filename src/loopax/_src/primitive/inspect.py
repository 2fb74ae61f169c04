"""`inspect`: what the kernels in a JAX function compile to."""

import dataclasses
import functools
import html
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from loopax._src import ir
from loopax._src.base import platforms, sections
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.codegen.scratch import thread_bytes
from loopax._src.primitive import compile, gpu_report, loop_report, printing, run
from loopax._src.primitive.api import Kernel
from loopax._src.primitive.direct import direct_p
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.rules import launch_p
from loopax._src.runtime import cpu


@dataclasses.dataclass(frozen=True)
class LaunchReport:
    """One launch. The texts are for reading: their form may change in any release."""

    name: str
    platform: str
    shape: tuple[int, ...]
    """The axes of `vmap`, then those of `grid`."""
    lanes: int
    """The items that one CPU thread runs at once. It is 1 on a GPU."""
    scratch_bytes: int
    """The most that locals, tapes and checkpoints take: for each thread on the CPU, or in all on a GPU."""
    checks: tuple[str, ...]
    """The run-time checks that could not be proved needless."""
    loops: tuple[loop_report.LoopReport, ...]
    """Each of the user's loops, with `file`, `line`, `text`, `threads`, `lanes` and `reason`."""
    ir: str = dataclasses.field(repr=False)
    llvm: str = dataclasses.field(repr=False)
    _assemble: Callable[[], str] = dataclasses.field(repr=False)
    _notes: tuple[str, ...] = dataclasses.field(repr=False, default=())

    @functools.cached_property
    def assembly(self) -> str:
        """This machine's assembly, or PTX."""
        return self._assemble()

    def _summary(self) -> str:
        lanes = f"{self.lanes} lane{'s' * (self.lanes > 1)}"
        scratch = f"{self.scratch_bytes:,} bytes of scratch"
        head = f"{self.name} over {self.shape} on {self.platform}: {lanes}, {scratch}"
        loops = (f"  loop: {loop}" for loop in self.loops)
        checks = (f"  check: {check}" for check in self.checks or ["none remain"])
        return "\n".join([head, *self._notes, *loops, *checks])

    def __str__(self) -> str:
        return f"{self._summary()}\n\n{self.ir}"

    def _repr_html_(self) -> str:
        texts = {
            "IR": self.ir,
            "LLVM IR": self.llvm,
            "PTX" if self.platform == "cuda" else "Assembly": self.assembly,
        }
        folds = (
            f"<details><summary>{k}</summary><pre>{html.escape(text)}</pre></details>"
            for k, text in texts.items()
        )
        return f"<pre>{html.escape(self._summary())}</pre>{''.join(folds)}"


class Report(tuple[LaunchReport, ...]):
    """The launches, in program order."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No kernel is launched."

    def _repr_html_(self) -> str:
        return "".join(launch._repr_html_() for launch in self) or repr(self)


def inspect(fn: Callable[..., Any], *args: Any, platform: str = "cpu") -> Report:
    """Compiles the kernels that `fn(*args)` launches, without running them.

    Args:
        fn: Any JAX function, such as `jax.vmap` or `jax.grad` of a kernel.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        platform: `"cpu"` or `"cuda"`, which needs no GPU. Kernels under `on_cpu` stay on the CPU.

    Returns:
        A tuple with an entry for each launch, which prints as a summary and the IR. An entry has the
        attributes `name`, `platform`, `shape`, `lanes`, `scratch_bytes`, `checks`, `loops`, `ir`,
        `llvm` and `assembly`, which is PTX for `"cuda"`.
    """
    if platform not in platforms.SUPPORTED:
        raise ValueError(f"platform must be 'cpu' or 'cuda', not {platform!r}.")
    leaves, tree = jax.tree.flatten(args)
    # Only arrays are traced, so that a number or a dtype can still be a static argument.
    arrays = {k: x for k, x in enumerate(leaves) if _is_array(x)}

    def call(traced: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(tree, [traced.get(k, x) for k, x in enumerate(leaves)]))

    if isinstance(fn, Kernel) and any(isinstance(x, np.ndarray) for x in leaves):
        jaxpr = fn._single.jaxpr(*args)  # which may write to them
    else:
        jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    jaxpr = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[0]
    return Report(_reports(jaxpr, platform))


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type | np.generic)


def _reports(jaxpr: Any, platform: str) -> Iterator[LaunchReport]:
    for equation in jaxpr.eqns:
        if equation.primitive in (launch_p, direct_p):
            launch = run.on_platform(equation.params["launch"], platform)
            if launch.results or not equation.params["launch"].residual:
                yield _report(launch, platform)
        elif equation.primitive is printing.print_p and equation.params["rest"]:
            yield _report(
                (printing.live if platform == "cpu" else printing.silent)(equation.params["launch"]), platform
            )
        for inner in jaxprs_in_params(equation.params):
            yield from _reports(inner, "cpu" if sections.is_section(equation) else platform)


def _report(launch: Launch, platform: str) -> LaunchReport:
    if platform == "cuda":
        return LaunchReport(launch.name, platform, launch.sizes, 1, **gpu_report.fields(launch))
    plan = compile.schedule(launch, platform)
    code = cpu_codegen.emit(plan)
    llvm_ir, scratch_bytes = code.llvm_ir, thread_bytes(plan)
    checks = tuple(compile.describe_checks(plan.program))
    return LaunchReport(
        launch.name,
        platform,
        launch.sizes,
        plan.lanes,
        scratch_bytes,
        checks,
        tuple(loop_report.describe(launch, [plan])),
        ir.show(plan.program),
        llvm_ir,
        lambda: cpu.assembly(compile.cpu_payload(plan, code)),
    )
