"""The fields of Python's objects, reached without running any of their code."""

import inspect
import sys
import types
from typing import Any

_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "loopax", "numba", "numpy", "scipy"} - {"__main__"}


def is_data(x: Any) -> bool:
    """Whether `x` is an object of a user's class that is no more than its fields, and may change."""
    cls: Any = type(x)
    if cls.__new__ is not object.__new__ or cls.__hash__ not in (None, object.__hash__):
        return cls is types.SimpleNamespace
    is_array = hasattr(cls, "__jax_array__") or hasattr(cls, "__array__")
    return not (callable(x) or is_array or cls.__module__.partition(".")[0] in _LIBRARIES)


def class_data(cls: type) -> str:
    """It changes when a value of the class is assigned."""
    own = (item for base in cls.__mro__[:-1] for item in vars(base).items() if not item[0].startswith("__"))
    return repr([(name, x if isinstance(x, int | float | str) else id(x)) for name, x in own])


def fields_of(x: Any) -> dict[str, Any]:
    slots = (
        (name, slot)
        for base in type(x).__mro__[:-1]
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType) and name != "__dict__"
    )
    return {name: slot.__get__(x) for name, slot in slots if hasattr(x, name)} | getattr(x, "__dict__", {})


def assemble(cls: Any, fields: dict[str, Any]) -> Any:
    made = cls.__new__(cls)
    for name, value in fields.items():
        slot = inspect.getattr_static(cls, name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(made, value)
        else:
            vars(made)[name] = value
    return made
