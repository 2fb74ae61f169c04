"""The platforms that loopax lowers for, and the refusal of all others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jax.extend.core import Primitive
from jax.interpreters import mlir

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

    JAX's dispatch to the rules of platforms fails for several of them if a primitive is not cached. So
    this goes through one that is, and `rule` cannot see where the equation stands.
    """
    bind = functools.partial(_dispatch_p.bind, what=what, rule=rule, results=tuple(ctx.avals_out))
    return mlir.lower_fun(bind)(ctx, *operands)


def _lower_for(platform: str, ctx: Any, *operands: Any, rule: Callable[..., Any], **_: Any) -> Any:
    return rule(platform, ctx, *operands)


_dispatch_p = Primitive("loopax_for_platform")
_dispatch_p.multiple_results = True
_dispatch_p.def_abstract_eval(lambda *_, results, **params: list(results))
mlir.register_lowering(_dispatch_p, lambda ctx, *_, what, **params: refuse(what, ctx))
for _platform in SUPPORTED:
    mlir.register_lowering(_dispatch_p, functools.partial(_lower_for, _platform), _platform)
