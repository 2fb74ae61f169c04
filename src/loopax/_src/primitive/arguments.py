"""Takes a call's arguments apart, into operands and a hashable description of the rest."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from loopax._src.base import trees
from loopax._src.primitive import statics
from loopax._src.primitive.statics import Static

Slot = int | str  # an argument's position or keyword
Leaf = tuple[Slot, int]

_Part = None | Static | tuple[trees.Tree, tuple[tuple[int, Static], ...]]
"""One argument: an operand, a static value, or a pytree with its static leaves."""
Shape = tuple[tuple[_Part, ...], tuple[str, ...]]
"""The arguments, and the keywords of the last ones."""

# Classes of arrays and numbers, which are quicker to look up than to flatten. JAX's join when they are met.
_OPERANDS: set[type] = {bool, int, float, np.ndarray, *(np.dtype(code).type for code in "?bBhHiIlLefdFD")}


def is_concrete(x: Any, kinds: str = "biuf") -> bool:
    """Whether `x` is a number whose value is known, and whose dtype is of one of NumPy's `kinds`."""
    if isinstance(x, np.generic | np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer):
        return not x.shape and isinstance(x.dtype, np.dtype) and x.dtype.kind in kinds
    return isinstance(x, int) or (isinstance(x, float) and "f" in kinds)


def _is_fixed(x: Any, is_needed: bool) -> bool:
    if type(x) not in _OPERANDS:
        if not isinstance(x, jax.Array | jax.Ref):
            return (is_needed and is_concrete(x)) or statics.is_constant(x)
        _OPERANDS.add(type(x))
    return is_needed and is_concrete(x)


def _static(x: Any) -> Static:
    if isinstance(x, np.ndarray | jax.Array):
        x = x.item() if jax.typeof(x).weak_type else np.asarray(x)[()]
    return statics.snapshot(x)


def leaves(
    args: Sequence[Any], kwargs: dict[str, Any], declared: Collection[Slot]
) -> Iterator[tuple[Leaf, Any]]:
    for slot, argument in (*enumerate(args), *kwargs.items()):
        if slot not in declared:
            yield from (((slot, k), x) for k, x in enumerate(trees.flatten(argument)[0]))


def replaced(args: Sequence[Any], kwargs: dict[str, Any], leaf: Leaf, x: Any) -> tuple[Any, Any]:
    """The arguments and the keywords, with `x` for one leaf."""
    (slot, position), given = leaf, {**dict(enumerate(args)), **kwargs}
    found, tree = trees.flatten(given[slot])
    given[slot] = tree.unflatten(x if k == position else old for k, old in enumerate(found))
    return [given[k] for k in range(len(args))], {name: given[name] for name in kwargs}


def has_objects(args: Sequence[Any], kwargs: dict[str, Any], declared: Collection[Slot]) -> bool:
    """Whether some argument has a leaf that `jax.jit` does not take, though a kernel does."""
    given = [x for slot, x in (*enumerate(args), *kwargs.items()) if slot not in declared]
    found, tree = trees.flatten(given)
    return tree.has_objects or any(map(statics.is_constant, found))


def split(
    args: Sequence[Any], kwargs: dict[str, Any], declared: Collection[Slot], needed: Collection[Leaf]
) -> tuple[Shape, list[Any]]:
    """`declared` arguments are static, and so are the `needed` numbers."""
    if not (kwargs or declared or needed) and _OPERANDS.issuperset(map(type, args)):
        return ((None,) * len(args), ()), list(args)
    parts: list[_Part] = []
    operands: list[Any] = []
    for slot, argument in (*enumerate(args), *kwargs.items()):
        if slot in declared:
            parts.append(statics.declared(argument))
        elif type(argument) in _OPERANDS and (slot, 0) not in needed:
            parts.append(None)
            operands.append(argument)
        elif type(argument) is str:
            parts.append(statics.snapshot(argument))
        else:
            found, tree = trees.flatten(argument)
            if not needed and _OPERANDS.issuperset(map(type, found)):
                parts.append((tree, ()))
                operands += found
                continue
            fixed = []
            for k, x in enumerate(found):
                if _is_fixed(x, (slot, k) in needed):
                    fixed.append((k, _static(x)))
                else:
                    operands.append(x)
            parts.append((tree, tuple(fixed)))
    return (tuple(parts), tuple(kwargs)), operands


def join(shape: Shape, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `split`."""
    (parts, keywords), remaining = shape, iter(operands)

    def argument(part: _Part) -> Any:
        if part is None:
            return next(remaining)
        if isinstance(part, Static):
            return part.value
        tree, fixed = part[0], dict(part[1])
        return tree.unflatten(fixed[k].value if k in fixed else next(remaining) for k in itertools.count())

    values, count = list(map(argument, parts)), len(parts) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def hides_something(args: Sequence[Any], kwargs: dict[str, Any], declared: Collection[Slot]) -> bool:
    """Whether `jax.jit`, which has passed on these arguments, would pass on the same for different ones."""
    for slot, argument in (*enumerate(args), *kwargs.items()):
        if slot in declared:
            if not statics.equality_suffices(argument):
                return True
        else:
            found, tree = trees.flatten(argument)
            if tree.has_choices or any(map(statics.is_constant, found)):
                return True
    return False
