"""Takes Python's objects apart and puts them together again, without running any of their code."""

import dataclasses
import enum
import functools
import types
from collections.abc import (
    Callable,
    Hashable,
    ItemsView,
    Iterator,
    KeysView,
    MappingView,
    Sequence,
    ValuesView,
)
from typing import Any

import jax

from loopax._src.base import objects
from loopax._src.frontend import homes

ABSENT: Any = object()

_ATOMS = (
    *(int, float, complex, str, bytes, type, types.NoneType, types.FunctionType, types.ModuleType),
    *(enum.Enum, Iterator, MappingView),  # JAX warns about the last two
)


def lookup(cls: type, name: str, after: type | None = None) -> Any:
    """What the class defines by this name, or ABSENT. With `after`, it is what `super()` finds there."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    return next((vars(base)[name] for base in bases if name in vars(base)), ABSENT)


def own_method(cls: type, name: str) -> Any:
    """The special method of this name, if it is Python code that neither Python nor NumPy gives the class."""
    found = lookup(cls, name)
    is_code = isinstance(found, types.FunctionType) or hasattr(found, "py_func")
    if not is_code or homes.is_internal(cls):
        return None
    function = getattr(found, "py_func", found)
    return None if is_generated(function) or homes.of(function) == homes.Home.PYTHON else found


def is_member(x: Any) -> bool:
    """Whether `x` is a member of an enum, and no number."""
    return isinstance(x, enum.Enum) and not isinstance(x, int | float | enum.Flag)


def position_of(member: Any) -> int:
    return list(member.__class__).index(member)


def is_generated(function: Any) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote this method."""
    return isinstance(function, types.FunctionType) and function.__code__.co_filename == "<string>"


def is_plain(cls: type) -> bool:
    """Whether the fields of an instance describe it in full."""
    return _is_plain(cls)


@functools.lru_cache(maxsize=1024)
def _is_plain(cls: Any) -> bool:
    if homes.is_internal(cls):
        return False
    if dataclasses.is_dataclass(cls) or cls is types.SimpleNamespace:
        return True
    return (
        cls.__new__ is object.__new__ and homes.of(cls) == homes.Home.USER and not homes.derives_from_jax(cls)
    )


def is_record(x: Any) -> bool:
    """Whether `x` is such an instance, and JAX does not know how to take it apart."""
    return is_plain(type(x)) and not jax.tree_util.is_tree_node(type(x))


@dataclasses.dataclass(frozen=True)
class Form:
    """How an object is made of its parts."""

    kind: Any  # its class, or JAX's description of a pytree node
    names: tuple[Hashable, ...] = ()

    def build(self, parts: Sequence[Any]) -> Any:
        if isinstance(self.kind, jax.tree_util.PyTreeDef):
            return self.kind.unflatten(parts)
        if self.kind is functools.partial:
            return functools.partial(parts[0], *parts[1], **parts[2])
        if self.kind in (types.MethodType, slice):
            return self.kind(*parts)
        named: Any = dict(zip(self.names, parts, strict=True))
        return named if self.kind is dict else objects.assemble(self.kind, named)


def opaque_parts(x: Any) -> tuple[Form, Sequence[Any]] | None:
    """The form and the parts of an object that holds others, though JAX takes it for a leaf."""
    if type(x) is functools.partial:
        return Form(functools.partial), (x.func, x.args, x.keywords)
    if isinstance(x, types.MethodType):
        return Form(types.MethodType), (x.__func__, x.__self__)
    if isinstance(x, slice):
        return Form(slice), (x.start, x.stop, x.step)
    if not is_record(x):
        return None
    fields = dict(sorted(objects.fields_of(x).items()))
    return Form(type(x), tuple(fields)), list(fields.values())


def parts_of(x: Any) -> tuple[Form, Sequence[Any]] | None:
    """The same for any object that holds others. A dict keeps its order."""
    if isinstance(x, _ATOMS):
        return None
    if type(x) is dict:
        return Form(dict, tuple(x)), list(x.values())
    if not jax.tree_util.is_tree_node(type(x)):
        return opaque_parts(x)
    children, tree = jax.tree.flatten(x, is_leaf=lambda node: node is not x)
    return Form(tree), children


def within(x: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """`x` and all that it holds."""
    pending, seen = [x], {}
    while pending:
        x = pending.pop()
        if id(x) not in seen:
            seen[id(x)] = x  # holding it keeps its id taken
            yield x
            if isinstance(x, KeysView | ValuesView | ItemsView):
                pending += x
            elif not is_leaf(x) and (found := parts_of(x)):
                pending += found[1]


def rebuilt(x: Any, found: tuple[Form, Sequence[Any]], parts: Sequence[Any]) -> Any:
    """`x`, which `found` describes, with these parts. If they are its own, it stays the same object."""
    return x if all(old is new for old, new in zip(found[1], parts, strict=True)) else found[0].build(parts)
