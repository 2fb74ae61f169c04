"""The effect that keeps a call alive. JAX has no public way to allow an effect in its transformations."""

import functools

from jax.extend.core import Effect
from jax.interpreters import mlir

from loopax._src.base import private

_ALLOWED_IN = ("control_flow_allowed", "remat_allowed", "custom_derivatives_allowed", "partial_eval_kept")


class SideEffect(Effect):
    def __str__(self) -> str:
        return "SideEffect"


@functools.cache
def side_effect() -> SideEffect:
    mlir.lowerable_effects.add_type(SideEffect)
    for place in _ALLOWED_IN:
        private.load("has_side_effect=True", f"effects:{place}_effects").add_type(SideEffect)
    return SideEffect()
