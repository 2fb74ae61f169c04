"""What one device does together with the others that run the same launch."""

import dataclasses
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base.shards import Shards


@dataclasses.dataclass(frozen=True)
class Peers:
    """All of a program's devices, each of which reaches the launch once."""

    names: tuple[Any, ...]
    """The axes that collectives name."""
    shards: Shards | None = None
    """How they split one launch. Inside `shard_map` each has a launch of its own."""

    @property
    def run_alike(self) -> bool:
        """Whether all of them run the same items, and so fail together."""
        return self.shards is not None and not self.shards.split

    def total(self, x: jax.Array, layout: ir.Layout) -> jax.Array:
        """Completes an output that is summed over axes which are split."""
        if self.shards and (across := [axis for axis in self.shards.split if layout.dims[axis] is None]):
            return jax.lax.psum(x, self.names, axis_index_groups=self.shards.groups(across))
        return x

    def all(self, ok: jax.Array) -> jax.Array:
        """Whether it is true on every device."""
        return ok if self.run_alike else jax.lax.psum((~ok).astype("int32"), self.names) == 0
