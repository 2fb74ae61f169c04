"""An XLA custom call, for lowering rules that trace JAX functions.

Unlike `jax.ffi.ffi_call`, it leaves 64-bit dtypes and varying axes as they are, and its side effect is
XLA's alone: the primitive that is being lowered has dealt with all three.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

TOKEN: Any = object()  # in place of a result's type


def custom_call(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
    aliases: Mapping[int, int] | None,
    has_side_effect: bool,
    name: str = "custom_call",
) -> list[jax.Array]:
    """`aliases` maps the index of an operand to that of the result which shares its buffer."""
    return _primitive(re.sub(r"\W", "_", name, flags=re.ASCII)).bind(
        *operands,
        target=target,
        results=tuple(map(_abstract, results)),
        attributes=tuple(attributes.items()),
        aliases=tuple(sorted((aliases or {}).items())),
        has_side_effect=has_side_effect,
    )


def _abstract(result: Any) -> Any:
    if result is TOKEN:
        return jax.make_jaxpr(jax.lax.create_token)().out_avals[0]
    return jax.core.ShapedArray(result.shape, result.dtype)


@functools.cache
def _primitive(name: str) -> Primitive:
    """There is one for each name, as XLA names an instruction, and its event in a profile, after it."""
    primitive = Primitive(f"loopax_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(primitive, _lower)
    return primitive


def _result_types(*_: Any, results: Any, **params: Any) -> list[Any]:
    return list(results)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, target: str, attributes: Any, aliases: Any, **params: Any
) -> Any:
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(aliases), has_side_effect=params["has_side_effect"]
    )
    return rule(ctx, *operands, **dict(attributes))
