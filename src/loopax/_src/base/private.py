"""The one door to JAX's private names.

A feature asks for a name when it needs it. So a JAX that has moved the name breaks that feature alone.
"""

import pkgutil
from typing import Any

import jax


class MissingName(NotImplementedError):
    """This JAX lacks a private name that a feature needs."""


def load(feature: str, *names: str) -> Any:
    """The first of `names` that exists. Each is written `module:attribute`, under `jax._src`."""
    for name in names:
        try:
            return pkgutil.resolve_name(f"jax._src.{name}")
        except (ImportError, AttributeError):
            continue
    raise MissingName(
        f"{feature} does not work with jax {jax.__version__}, which lacks jax._src.{names[0]}. "
        "Upgrade loopax, or install an earlier JAX."
    )
