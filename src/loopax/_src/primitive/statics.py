"""Arguments that become static by themselves.

Note [Static by need]. A string, a function or an enum is always static. An integer is static only if the
kernel cannot be compiled otherwise, as when it sets the shape of a result. A refused call is therefore traced
with all its concrete integers static, and then each in turn is made an operand again if that still compiles.
A number is also static in a call where it asks for more room than a local array has: see Note [Room].
A kernel that has needed none of this goes straight to `jax.jit`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.primitive import rooms
from loopax._src.runtime.interrupts import raise_interrupt

_Slot = int | str  # an argument's position or keyword
_Leaf = tuple[_Slot, int]
_MOST_TRIALS = 32  # integers past these stay static together


@functools.partial(jax.tree_util.register_dataclass, data_fields=["operands"], meta_fields=["tree", "fixed"])
@dataclasses.dataclass(frozen=True)
class _Split:
    """An argument whose static leaves are part of its structure, by which `jax.jit` keeps its traces."""

    operands: list[Any]
    tree: Any
    fixed: tuple[tuple[int, type, Any], ...]  # the type tells 1 from True


def restore(x: Any) -> Any:
    """An argument as the caller gave it."""
    if not isinstance(x, _Split):
        return x
    leaves = list(x.operands)
    for position, _, value in x.fixed:
        leaves.insert(position, value)
    return x.tree.unflatten(leaves)


def _is_constant(x: Any) -> bool:
    """Other objects could change unseen between two calls, so they need `static_argnames`."""
    if isinstance(x, int | float | complex) or (hasattr(x, "dtype") and not isinstance(x, type)):
        return False
    return isinstance(x, Hashable) and (callable(x) or type(x).__hash__ is not object.__hash__)


def _is_concrete(x: Any, kinds: str = "biuf") -> bool:
    """Whether `x` is a number whose value is known, and whose dtype is of one of NumPy's `kinds`."""
    if isinstance(x, np.generic | np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer):
        return not x.shape and isinstance(x.dtype, np.dtype) and x.dtype.kind in kinds
    return isinstance(x, int) or (isinstance(x, float) and "f" in kinds)


def _is_fixed(x: Any, is_needed: bool) -> bool:
    return (is_needed and _is_concrete(x)) or _is_constant(x)


def _hashable(x: Any) -> Any:
    if isinstance(x, np.ndarray | jax.Array):
        return x.item() if jax.typeof(x).weak_type else np.asarray(x)[()]
    return x


class SizedByArguments(TypeError):
    """Ends a trace whose scalar arguments set the length of a local, whose values must be checked."""


class Dispatcher:
    """Calls a jitted function, which must `restore` its arguments. It leaves the `declared` ones alone.

    `direct` is the same function, but raises `SizedByArguments` where that applies.
    """

    # Not attributes of the instance: JAX copies those onto a function that wraps this one, over its own.
    lower = property(lambda self: self._jitted.lower)
    trace = property(lambda self: self._jitted.trace)
    eval_shape = property(lambda self: self._jitted.eval_shape)

    def __init__(self, jitted: Any, direct: Any, declared: Collection[_Slot]) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self._jitted, self._direct, self._declared = jitted, direct, declared
        self._needed: frozenset[_Leaf] = frozenset()
        self.attempt: Callable[..., Any] = direct  # with what is known to be static so far

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return self.attempt(*args, **kwargs)
        except (KernelError, TypeError) as error:
            if not self.learn(error, args, kwargs):
                raise
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            raise_interrupt(error)
            raise
        return self(*args, **kwargs)

    def learn(self, error: Exception, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Makes more arguments static, if that may mend `error`."""
        __tracebackhide__ = True
        leaves = dict(self._leaves(args, kwargs))
        if any(isinstance(x, np.random.Generator | np.random.RandomState) for x in leaves.values()):
            raise KernelError(
                "A kernel cannot take a NumPy generator, whose state is hidden from JAX.",
                "Pass a key to the kernel and use jax.random.",
            ) from None
        is_first = self.attempt is self._direct and any(map(_is_constant, leaves.values()))
        if not (is_first or isinstance(error, SizedByArguments)):
            integers = [
                leaf for leaf, x in leaves.items() if _is_concrete(x, "biu") and leaf not in self._needed
            ]
            if not (integers and isinstance(error, KernelError)):
                return False
            self._needed |= self._fewest(integers, args, kwargs)
        self.attempt = self._call_split
        return True

    def _call_split(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        needed = self._needed
        while more := self._too_large(needed, args, kwargs):
            needed |= more
        return self._apply(self._jitted, needed, args, kwargs)

    def _too_large(self, needed: Collection[_Leaf], args: Any, kwargs: Any) -> set[_Leaf]:
        __tracebackhide__ = True
        leaves = self._leaves(args, dict(sorted(kwargs.items())))  # in the order of the jaxpr's inputs
        operands = [(leaf, x) for leaf, x in leaves if not _is_fixed(x, leaf in needed)]
        scalars = {k: x for k, (_, x) in enumerate(operands) if _is_concrete(x)}
        if not scalars:
            return set()
        jaxpr = self._apply(self.trace, needed, args, kwargs).jaxpr.jaxpr
        return {operands[k][0] for k in rooms.too_large(jaxpr, scalars)}

    def _fewest(self, integers: Sequence[_Leaf], args: Any, kwargs: Any) -> frozenset[_Leaf]:
        __tracebackhide__ = True
        needed = self._needed.union(integers)
        self._apply(self.trace, needed, args, kwargs)  # what this raises, no integer can mend
        for leaf in integers[:_MOST_TRIALS]:
            if needed - {leaf} != self._needed and self._compiles(needed - {leaf}, args, kwargs):
                needed -= {leaf}
        return needed

    def _compiles(self, needed: Collection[_Leaf], args: Any, kwargs: Any) -> bool:
        try:
            self._apply(self.trace, needed, args, kwargs)
        except KernelError:
            return False
        return True

    def _leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[_Leaf, Any]]:
        for slot, argument in (*enumerate(args), *kwargs.items()):
            if slot not in self._declared:
                yield from (((slot, k), x) for k, x in enumerate(jax.tree.leaves(argument)))

    def _apply(self, function: Callable[..., Any], needed: Collection[_Leaf], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True

        def split(slot: _Slot, argument: Any) -> Any:
            if slot in self._declared:
                return argument
            leaves, tree = jax.tree.flatten(argument)
            fixed = {k: _hashable(x) for k, x in enumerate(leaves) if _is_fixed(x, (slot, k) in needed)}
            if not fixed:
                return argument
            operands = [x for k, x in enumerate(leaves) if k not in fixed]
            return _Split(operands, tree, tuple((k, type(x), x) for k, x in fixed.items()))

        return function(*map(split, range(len(args)), args), **{k: split(k, x) for k, x in kwargs.items()})
