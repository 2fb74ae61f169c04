"""Differences between the supported versions of JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import partial_eval

INLINE_WHEN_TRACED: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
"""For `jax.jit`'s `inline`, to leave no function in the program. In newer versions True inlines later."""


def register_dce(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. Newer versions pass more between the two."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def option(name: str) -> Any:
    """The current value of one of JAX's options, which older versions hide from type checkers."""
    return getattr(jax.config, name)
