"""`on_cpu`: CPU sections in GPU programs, through XLA's host offload."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from loopax._src.base import narrowing, private, registries, sections, settings
from loopax._src.runtime import offload
from loopax._src.runtime.handler import HANDLER, TARGET
from loopax._src.runtime.plugin import capsule_address

P = ParamSpec("P")
T = TypeVar("T")

# Custom calls that XLA's compiler rewrites, and so need no handler.
_REWRITTEN_PREFIXES = ("mhlo.", "stablehlo.", "xla.sdy.")
_REWRITTEN = {
    "ApproxTopK",
    "CustomSPMDPartitioning",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "Sharding",
    "shape_assertion",
}


def on_cpu(f: Callable[P, T]) -> Callable[P, T]:
    """A JAX function that runs `f` on the CPU, inside a program that runs on a GPU.

    `f` is any JAX function of pytrees, and is traced as `jax.jit` traces it. It may use Refs, kernels and
    `numba_call`, but not Python callbacks. Its derivatives run on the CPU too, and its results come back to
    the caller's device. Each call copies the arguments and results, and the GPU waits. In a CPU program,
    `on_cpu(f)` compiles to the same code as `f`.
    """
    if not callable(f):
        raise TypeError(f"on_cpu takes a function, not {type(f).__name__}.")

    @functools.wraps(f, updated=())
    def section(*args: P.args, **kwargs: P.kwargs) -> T:
        narrowing.check((args, kwargs), "on_cpu")
        return sections.call(f, *args, **kwargs)

    return section


def for_kernel(platform: str, ctx: Any) -> AbstractContextManager[None]:
    """While a kernel is lowered at `ctx`, its serial work stays on the GPU if no section could be made."""
    return (
        contextlib.nullcontext() if platform == "cpu" or _can_offload(ctx) else settings.override(host=False)
    )


def _can_offload(ctx: Any) -> bool:
    if offload.would_be_inlined(ctx):
        return False
    if ctx.module_context.lowering_parameters.for_export:
        return True
    if HANDLER.plugin is None:  # the program is only lowered, unless loopax could not find the plugin
        with contextlib.suppress(private.MissingName):
            return bool(registries.plugin_registry())
        return False
    return HANDLER.plugin.lend(TARGET, HANDLER.section_entry)


def _prepare(calls: Sequence[offload.CustomCall], exporting: bool) -> None:
    """Gives the CUDA plugin a handler for each custom call, or raises: XLA would abort the process."""
    plugin = HANDLER.plugin
    for target, attributes in calls:
        if target in _REWRITTEN or target.startswith(_REWRITTEN_PREFIXES):
            continue
        stages = None if target == TARGET else registries.cpu_handlers().get(target)
        if reason := _obstacle(target, stages, exporting):
            raise NotImplementedError(
                f"on_cpu cannot run the custom call {target!r} in a GPU program: {reason}."
            )
        if exporting:
            continue
        if plugin is None:
            registries.plugin_registry()  # It raises if there may be a plugin that loopax could not find.
            continue
        address = capsule_address(stages["execute"]) if stages else HANDLER.section_entry
        if not plugin.lend(target, address):
            raise NotImplementedError(f"on_cpu cannot run {target!r}: JAX's CUDA plugin refuses its handler.")
        if target == TARGET:
            HANDLER.preload(attributes["payload"].value_bytes)


def _obstacle(target: str, stages: dict[str, Any] | None, exporting: bool) -> str | None:
    if target == TARGET:
        return None
    if "python" in target and target.endswith("callback"):
        return "it calls Python. Move the callback or jax.debug.print out of the section"
    if exporting:
        return "a process that loads the export would lack its handler. Move the call out of the section"
    if stages is None:
        return "no FFI handler of that name is registered for the CPU"
    if set(stages) != {"execute"}:
        return "XLA's host offload takes only handlers that have no state"
    return None


offload.register_lowerings(_prepare)
