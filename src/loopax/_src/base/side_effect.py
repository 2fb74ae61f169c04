"""Effects that keep a call alive. JAX has no public way to allow an effect in its transformations."""

import functools

from jax.extend.core import Effect
from jax.interpreters import mlir

from loopax._src.base import private

_ALLOWED_IN = ("control_flow_allowed", "remat_allowed", "custom_derivatives_allowed", "partial_eval_kept")


class SideEffect(Effect):
    def __str__(self) -> str:
        return type(self).__name__


class Printing(SideEffect):
    pass


def _allowed(feature: str, effect: SideEffect) -> SideEffect:
    mlir.lowerable_effects.add_type(type(effect))
    for place in _ALLOWED_IN:
        private.load(feature, f"effects:{place}_effects").add_type(type(effect))
    return effect


@functools.cache
def side_effect() -> SideEffect:
    return _allowed("has_side_effect=True", SideEffect())


@functools.cache
def printing() -> SideEffect:
    return _allowed("Printing in a kernel", Printing())


def is_printing(effect: Effect) -> bool:
    """Whether it is that of a kernel that prints, or of `jax.debug`."""
    return isinstance(effect, Printing) or type(effect).__name__ in ("DebugEffect", "OrderedDebugEffect")
