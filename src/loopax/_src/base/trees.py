"""Pytrees whose dicts keep their order, where JAX sorts their keys. An object is a dict of its fields."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from loopax._src.base import objects

_DICTS = (dict, collections.defaultdict)


class _Dict(NamedTuple):
    keys: tuple[Any, ...]
    spelling: str  # tells the key 1 from True
    default: tuple[Any, ...]  # the factory of a defaultdict
    values: Tree
    cls: type | None = None  # of an object


class Tree(NamedTuple):
    """JAX's structure down to the dicts, and for each of its leaves the dict that it is, if it is one."""

    outer: Any
    dicts: tuple[_Dict | None, ...]

    @property
    def is_jaxs(self) -> bool:
        """Whether JAX's own flattening would lose nothing."""
        return all(not x.cls and _is_sorted(x.keys) and x.values.is_jaxs for x in self.dicts if x)

    @property
    def has_objects(self) -> bool:
        return any(x.cls or x.values.has_objects for x in self.dicts if x)

    @property
    def has_choices(self) -> bool:
        """Whether JAX could take a different tree for this one."""
        return any(x.keys[1:] or x.spelling or x.values.has_choices for x in self.dicts if x)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return self._take(iter(leaves))

    def _take(self, leaves: Iterator[Any]) -> Any:
        def rebuilt(x: _Dict) -> Any:
            items = zip(x.keys, x.values._take(leaves), strict=True)
            if x.cls:
                return objects.assemble(x.cls, dict(items))
            return collections.defaultdict(x.default[0], items) if x.default else dict(items)

        return self.outer.unflatten([rebuilt(x) if x else next(leaves) for x in self.dicts])


def _is_sorted(keys: tuple[Any, ...]) -> bool:
    try:
        return list(keys) == sorted(keys)
    except TypeError:
        return False


def _is_dict(x: Any) -> bool:
    return type(x) in _DICTS


def flatten(
    x: Any, is_leaf: Callable[[Any], bool] | None = None, around: tuple[int, ...] = ()
) -> tuple[list[Any], Tree]:
    parts, outer = jax.tree.flatten(x, (lambda y: _is_dict(y) or is_leaf(y)) if is_leaf else _is_dict)
    leaves: list[Any] = []
    dicts: list[_Dict | None] = []
    for part in parts:
        if type(part) in _DICTS:
            found, values = flatten(tuple(part.values()), is_leaf, around)
            keys, default = tuple(part), () if type(part) is dict else (part.default_factory,)
            leaves += found
            dicts.append(_Dict(keys, "" if {*map(type, keys)} <= {str} else repr(keys), default, values))
        elif objects.is_data(part) and id(part) not in around:  # one that leads back to itself stays a leaf
            fields = objects.fields_of(part)
            found, values = flatten(tuple(fields.values()), is_leaf, (*around, id(part)))
            leaves += found
            dicts.append(_Dict(tuple(fields), objects.class_data(type(part)), (), values, type(part)))
        else:
            leaves.append(part)
            dicts.append(None)
    return leaves, Tree(outer, tuple(dicts))
