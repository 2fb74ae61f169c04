"""What `grid` returns."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from loopax._src.primitive.dispatch import Dispatcher, Target


class Grid(Dispatcher):
    """What `loopax.grid` returns: a JAX function, whose `py_func` visits the indices in plain Python."""

    def __init__(
        self, target: Target, item: Callable[..., Any], extents: tuple[int, ...], summed: Any
    ) -> None:
        super().__init__(target)
        self._item, self._extents, self._summed = item, extents, summed

    def py_func(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the kernel's own `py_func` at each index in turn, and stacks or sums what it returns."""
        items = [self._item(*index, *args, **kwargs) for index in np.ndindex(self._extents)]
        if not items:  # only the compiler can tell the shapes
            return self(*args, **kwargs)

        def joined(is_summed: bool, *leaves: Any) -> Any:
            stacked = np.stack(leaves)
            return stacked.sum(0) if is_summed else stacked.reshape(self._extents + stacked.shape[1:])

        return jax.tree.map(joined, jax.tree.broadcast(self._summed, items[0]), *items)

    def __repr__(self) -> str:
        return f"<loopax grid of {self._target.name} over {self._extents}>"
