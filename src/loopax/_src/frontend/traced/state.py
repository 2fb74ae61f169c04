"""The Python state that JAX code can reach. JAX runs that code once, so the state must not matter."""

import collections
import dis
import enum
import functools
import gc
import inspect
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from loopax._src.base import objects
from loopax._src.base.errors import KernelError
from loopax._src.frontend import bytecode, classes, homes
from loopax._src.frontend.homes import Home
from loopax._src.frontend.source import Inlined
from loopax._src.frontend.values import Dynamic

FROM_KERNEL = "<kernel>"
"""A key among the globals of each function that is made from a definition in a kernel."""

_CONTAINERS = list | set | collections.deque
_INERT = (
    *(int, float, complex, str, bytes, types.NoneType, type, enum.Enum, types.ModuleType),
    *(np.ndarray, np.generic, np.dtype, jax.Array),
)
_GENERATORS = np.random.Generator | np.random.RandomState | random.Random
_SEEDED = (np.random.default_rng, np.random.RandomState, random.Random)


def captures(x: Any) -> bool:
    """Whether a run-time value, or a function that the kernel defines, can be reached from `x`."""
    pending = [x]
    seen: dict[int, Any] = {}
    while pending:
        x = pending.pop()
        if isinstance(x, jax.core.Tracer | Dynamic):
            return True
        if id(x) in seen or isinstance(x, type | types.ModuleType | types.FrameType | Jaxpr | jax.Array):
            continue
        seen[id(x)] = x  # holding it keeps its id taken
        if isinstance(x, jax.tree_util.PyTreeDef):
            pending += (x.node_data(), *x.children())
        elif not isinstance(x, types.FunctionType):
            pending += gc.get_referents(x)
        elif FROM_KERNEL in x.__globals__:
            return True
        else:
            pending += (x.__closure__, x.__defaults__, x.__kwdefaults__)
    return False


def is_inert(x: Any) -> bool:
    return isinstance(x, _INERT) or (isinstance(x, types.FunctionType) and not x.__closure__)


def remembers(x: Any) -> bool:
    """Whether `x` leads to a closure that can keep something from one call to the next."""
    functions = (z for z in Snapshot(x, is_own=True).objects() if isinstance(z, types.FunctionType))
    return any(
        _assigns_outside(function.__code__)
        or any(isinstance(held, _CONTAINERS | dict) for held in _cells(function))
        for function in functions
        if not is_jaxs_own(function)
    )


@functools.lru_cache(maxsize=1024)
def _assigns_outside(code: types.CodeType) -> bool:
    return any(
        op.opname == "STORE_DEREF" and op.argval in code.co_freevars for op in dis.get_instructions(code)
    )


def _cells(function: types.FunctionType) -> list[Any]:
    return [
        held for cell in function.__closure__ or () for held in gc.get_referents(cell) or [classes.ABSENT]
    ]


def is_jaxs_own(x: Any) -> bool:
    return homes.is_in(homes.module_name(x), "jax", "jaxlib", "loopax")


class Snapshot:
    """What `root` holds, however deep. Of JAX's libraries it sees only pytrees, unless `is_own`.

    That is for what a call in the kernel has made. Other objects of theirs change once, as under `jax.jit`.
    """

    def __init__(self, root: Any, is_own: bool = False) -> None:
        self.is_own = is_own
        self.held: dict[int, tuple[Any, Any, list[Any]]] = {}
        self.attributes: set[str] = set()  # that the user's functions name
        self._add([root])
        while not is_own and (methods := [x for x in self._methods() if id(x) not in self.held]):
            self._add(methods)

    def _add(self, pending: list[Any]) -> None:
        while pending:
            x = pending.pop()
            if id(x) not in self.held and not isinstance(x, _INERT):
                self.held[id(x)] = x, *self._contents(x)
                pending += self.held[id(x)][2]

    def _methods(self) -> Iterator[Any]:
        for cls in {type(x) for x in self.objects() if homes.is_own(x)}:
            for name in (*self.attributes, "__call__"):
                found = classes.lookup(cls, name)
                if inspect.isfunction(found := getattr(found, "fget", found)):
                    yield found

    def _contents(self, x: Any) -> tuple[Any, list[Any]]:
        """Something to compare by value, and the objects to compare by identity."""
        if isinstance(x, _CONTAINERS | tuple):
            return None, list(x)
        if isinstance(x, dict):
            return None, [*x, *x.values()]
        if isinstance(x, _GENERATORS):
            return repr(
                x.bit_generator.state if isinstance(x, np.random.Generator) else x.__reduce__()[2]
            ), []
        if isinstance(x, types.BuiltinFunctionType):
            return None, [x.__self__]
        if isinstance(x, types.MethodType | functools.partial):
            return None, [x.__func__, x.__self__] if inspect.ismethod(x) else [x.func, x.args, x.keywords]
        is_seen = homes.is_own(x) or (self.is_own and homes.of(x) == Home.JAX)
        if isinstance(x, Iterator):
            return (repr(x), operator.length_hint(x)), gc.get_referents(x) * inspect.isgenerator(x)
        if isinstance(x, types.FunctionType) and is_seen and not is_jaxs_own(x):
            return None, self._reached_by(x)
        if jax.tree_util.is_tree_node(type(x)):
            leaves, tree = jax.tree.flatten(x)
            return tree, leaves
        if is_jaxs_own(x):  # such as what `jax.vmap` makes of a function
            is_followed = self.is_own or not (isinstance(x, Inlined) or hasattr(type(x), "lower"))
            return None, [getattr(x, "__wrapped__", None)] * is_followed
        is_seen = is_seen and (self.is_own or not homes.derives_from_jax(type(x)))
        fields = objects.fields_of(x) if is_seen or classes.is_plain(type(x)) else {}
        # A field that hides a descriptor is its cache.
        kept = {name: z for name, z in fields.items() if not _is_cache(classes.lookup(type(x), name))}
        return list(kept), list(kept.values())

    def _reached_by(self, function: types.FunctionType) -> list[Any]:
        if self.is_own:
            return _cells(function)
        named = bytecode.named_by(function)
        self.attributes |= named.attributes
        return [*named.values, function.__defaults__, function.__kwdefaults__]

    def objects(self) -> list[Any]:
        return [x for x, _, _ in self.held.values()]

    def changed(self) -> list[Any]:
        def differs(x: Any, value: Any, parts: list[Any]) -> bool:
            now, present = self._contents(x)
            return now != value or len(parts) != len(present) or not all(map(_is_same, parts, present))

        return [entry[0] for entry in self.held.values() if differs(*entry)]

    def refuse_hidden_sources(self, caller: str) -> None:
        """Raises if a function of the user's names a source of random numbers, or a clock."""
        for function in self.objects():
            if isinstance(function, types.FunctionType) and homes.is_own(function):
                named = bytecode.named_by(function)
                draws = [x for x in named.values if inspect.isroutine(x) and not any(x is z for z in _SEEDED)]
                found = [x for x in (*draws, *named.called_bare) if homes.is_random(x) or homes.is_clock(x)]
                if found or "rvs" in named.attributes:
                    raise hidden_source(caller, f"calls `{found[0].__name__ if found else 'rvs'}`")


def _is_cache(found: Any) -> bool:
    return hasattr(found, "__get__") and not hasattr(found, "__set__") and not callable(found)


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is type(y) and isinstance(x, int | float | str | types.MethodType) and x == y)


def hidden_source(caller: str, act: str) -> KernelError:
    return KernelError(
        f"`{caller}` {act}, which gives other numbers each time. But JAX would trace it only once.",
        "For random numbers, pass a key and use jax.random. Pass other values as arguments.",
    )


def changed_once(caller: str, x: Any) -> KernelError:
    if isinstance(x, _GENERATORS):
        return hidden_source(caller, "draws from a generator")
    what = f"a variable outside `{x.__name__}`" if inspect.isfunction(x) else f"a `{type(x).__name__}`"
    return KernelError(
        f"`{caller}` changes {what}, but it is JAX code, which runs only once, when it is traced.",
        "Return the new value instead. If once is enough, as for a cache, "
        "decorate the function with jax.jit.",
    )
