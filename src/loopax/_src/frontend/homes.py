"""Whose code a function, a class or an object is: the user's, JAX's, or that of Python and NumPy."""

import enum
import functools
import pathlib
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

_NUMERIC = ("numpy", "scipy", "numba", "ml_dtypes")
_RANDOM = ("random", "secrets", "uuid", "numpy.random")
_METHODS = types.MethodType | types.BuiltinMethodType
_STANDARD = sysconfig.get_path("stdlib")

STDLIB = f"{__package__}.stdlib"
"""The package of loopax whose classes are read as the user's are."""


class Home(enum.Enum):
    USER = enum.auto()  # and any package that has nothing to do with JAX
    JAX = enum.auto()  # with loopax, and the installed libraries that build on JAX
    PYTHON = enum.auto()  # the standard library, NumPy, SciPy and Numba


def module_name(x: Any) -> str:
    """The module that defines `x`, or its class."""
    if isinstance(x, types.ModuleType):
        return x.__name__
    if isinstance(x, types.MethodType):
        return module_name(x.__func__)
    if isinstance(x, types.FunctionType):  # a decorator may have given it another's `__module__`
        return str(x.__globals__.get("__name__"))
    if isinstance(x, types.BuiltinFunctionType) and x.__module__ is None:
        return module_name(x.__self__)
    return str(x.__module__ if isinstance(x, type | types.BuiltinFunctionType) else type(x).__module__)


def is_in(module: str, *packages: str) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def of(x: Any) -> Home:
    return of_module(module_name(x))


@functools.lru_cache(maxsize=4096)
def of_module(name: str) -> Home:
    package, names = name.partition(".")[0], _names(name)
    if is_in(name, STDLIB):
        return Home.USER
    if package in ("jax", "jaxlib", "loopax"):
        return Home.JAX
    if package in _NUMERIC:
        return Home.PYTHON
    if not _is_installed(names):
        # A user's file may have the name of a standard module.
        is_standard = (
            package in sys.stdlib_module_names
            and package in sys.modules
            and str(names.get("__file__") or _STANDARD).startswith(_STANDARD)
        )
        return Home.PYTHON if is_standard else Home.USER
    imported = _imported(names)
    builds_on_jax = "jax" in imported or any(map(_builds_on_jax, imported - {package}))
    return Home.JAX if builds_on_jax and "loopax" not in imported else Home.USER


def is_internal(cls: type) -> bool:
    return is_in(module_name(cls), "loopax") and not is_in(module_name(cls), STDLIB)


def is_own(x: Any) -> bool:
    """Whether the user wrote it, and did not just install it."""
    return of(x) == Home.USER and not _is_installed(_names(module_name(x)))


def _names(module: str) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _is_installed(names: Mapping[str, Any]) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(
        pathlib.PurePath(names.get("__file__") or "").parts
    )


def _imported(names: Mapping[str, Any]) -> set[str]:
    """The packages that a module has taken names from."""
    found = {module_name(x).partition(".")[0] for x in list(names.values())}
    return found | ({"jax"} if "jaxlib" in found else set())


@functools.lru_cache(maxsize=1024)
def _builds_on_jax(package: str) -> bool:
    if package in _NUMERIC or package in sys.stdlib_module_names:
        return False
    return any("jax" in _imported(_names(name)) for name in list(sys.modules) if is_in(name, package))


def derives_from_jax(cls: type) -> bool:
    """Whether JAX or one of its libraries defines this class or a base of it, as with a module of Flax."""
    return any(of(base) == Home.JAX for base in cls.__mro__)


def maker(x: Any) -> str:
    """The module of `x`, or for a method that of its object."""
    owner = getattr(x, "__self__", None) if isinstance(x, _METHODS) else None
    if owner is None and not isinstance(x, types.FunctionType) and hasattr(x, "__qualname__"):
        return str(getattr(x, "__module__", module_name(x))).lstrip("_")  # compiled, as NumPy's functions are
    return module_name(x if owner is None else owner).lstrip("_")


def is_random(x: Any) -> bool:
    """Whether calling `x` draws from a hidden state."""
    is_sampler = getattr(x, "__name__", None) == "rvs" and is_in(maker(x), "scipy")
    return is_sampler or (of_module(maker(x)) == Home.PYTHON and is_in(maker(x), *_RANDOM))


def is_clock(x: Any) -> bool:
    return of_module(maker(x)) == Home.PYTHON and is_in(maker(x), "time", "datetime")
