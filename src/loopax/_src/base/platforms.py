"""The platforms that loopax lowers for, and the refusal of all others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jax._src import core
from jax._src.interpreters import mlir

SUPPORTED = ("cpu", "cuda")


def refuse(what: str, ctx: Any) -> NoReturn:
    """Raises for `what`, such as "The kernel f", in a lowering rule for any other platform."""
    platforms = " or ".join(ctx.platforms or ctx.module_context.platforms)
    raise NotImplementedError(
        f"{what} runs on the CPU and on NVIDIA GPUs, not on {platforms}. "
        "Run it on the CPU, with jax.default_device."
    )


def lower_for_each(what: str, rule: Callable[..., Any], ctx: Any, operands: Sequence[Any]) -> Any:
    """Lowers with `rule(platform, ctx, *operands)` for each platform that the program is for.

    JAX's own dispatch to the rules of platforms fails for several of them if the primitive is not cached.
    """
    rules: dict[str, Any] = {platform: functools.partial(rule, platform) for platform in SUPPORTED}
    inner = ctx.replace(avals_out=list(ctx.avals_out))
    return mlir.lower_per_platform(
        inner, "loopax", rules, lambda ctx, *_: refuse(what, ctx), core.no_effects, *operands
    )
