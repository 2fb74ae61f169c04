"""`kernel` and `grid`."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, ParamSpec, overload

import jax

from loopax._src import frontend
from loopax._src.base.errors import Location
from loopax._src.primitive.direct import Outcome
from loopax._src.primitive.dispatch import Dispatcher, Target
from loopax._src.primitive.grids import Grid

P = ParamSpec("P")
OnError = Literal["raise", "nan"]

_kernel_code: weakref.WeakValueDictionary[int, types.CodeType] = weakref.WeakValueDictionary()


class Kernel(frontend.Inlined, Generic[P]):
    """What `loopax.kernel` returns: a JAX function, whose `py_func` is the function as it was written."""

    __name__: str
    py_func: Callable[P, Any]

    def __init__(
        self,
        function: Callable[P, Any],
        static_argnames: tuple[str, ...],
        on_error: OnError,
        tape_bytes: int | None,
        numba: Any = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.py_func, self._numba = function, numba
        self._options = (static_argnames, on_error, tape_bytes, numba)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._location = None
        if isinstance(code := getattr(function, "__code__", None), types.CodeType):
            self._location = Location(code.co_filename, code.co_firstlineno, self._name)
            _kernel_code[id(code)] = code
        if isinstance(function, types.FunctionType):
            frontend.source_of(function)  # read now: the file may change before the first call
        self._single = Dispatcher(self._target((), False))
        self._grids: Callable[..., Grid] = functools.lru_cache(maxsize=64)(self._grid)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        __tracebackhide__ = True
        if _called_by_py_func() and not any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))
        ):
            return self.py_func(*args, **kwargs)
        while True:  # as the dispatcher would, but with no frame of its own
            try:
                result = self._single.attempt(*args, **kwargs)
                return result.value() if type(result) is Outcome else result
            except Exception as error:
                if not self._single.recover(error, args, kwargs):
                    raise

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where a function would be. Otherwise with its source, which the other side may lack."""
        function = self.py_func
        if not isinstance(function, types.FunctionType):
            return Kernel, (function, *self._options)
        path = function.__qualname__.split(".")
        if (
            functools.reduce(lambda x, name: getattr(x, name, None), path, sys.modules.get(self.__module__))
            is self
        ):
            if self.__module__ != "__main__":
                return function.__qualname__
            function.__qualname__ += ".py_func"  # where pickle finds it; cloudpickle sends it by value
        return _restore, (
            function,
            function.__code__.co_filename,
            frontend.source_of(function).lines,
            self._options,
        )

    def __repr__(self) -> str:
        return f"<loopax kernel {self._name}>"

    def _grid(self, extents: tuple[int, ...], tree: Any, flags: tuple[bool, ...]) -> Grid:
        summed = jax.tree.unflatten(tree, flags)
        return Grid(self._target(extents, summed), self.py_func, extents, summed)

    def _target(self, extents: tuple[int, ...], summed: Any) -> Target:
        static_argnames, on_error, tape_bytes, _ = self._options
        try:
            signature = inspect.signature(self.py_func)
        except ValueError:  # some functions that are written in C have none
            signature = None
        if signature:
            takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
            if unknown := [
                name for name in static_argnames if name not in signature.parameters and not takes_any
            ]:
                raise ValueError(f"static_argnames has {unknown}, which {self._name} does not take.")
            signature = _without_indices(signature, len(extents))

        def trace(args: Sequence[Any], kwargs: dict[str, Any], *options: bool) -> frontend.Traced:
            where = self._name, self._location
            return frontend.trace(self, *where, args, kwargs, extents, summed, *options)

        return Target(self._name, self._location, trace, on_error, tape_bytes, static_argnames, signature)


def _restore(
    function: types.FunctionType, file: str, lines: list[str], options: tuple[Any, ...]
) -> Kernel[...]:
    if function.__code__.co_filename != file:
        function.__code__ = function.__code__.replace(co_filename=file)
    frontend.source_of(function).lines = lines
    return Kernel(function, *options)


def _without_indices(signature: inspect.Signature, count: int) -> inspect.Signature:
    numbered = enumerate(signature.parameters.values())
    return signature.replace(parameters=[p for k, p in numbered if k >= count or p.kind >= p.VAR_POSITIONAL])


def _called_by_py_func() -> bool:
    """Python runs a kernel's own code only through `py_func`, so a frame of such code gives it away."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and id(frame.f_code) not in _kernel_code.data:  # type: ignore[attr-defined]
        frame = frame.f_back
    return frame is not None


@overload
def kernel(
    f: Callable[P, Any],
    *,
    static_argnames: str | Sequence[str] = ...,
    on_error: OnError = ...,
    tape_bytes: int | None = ...,
) -> Kernel[P]: ...


@overload
def kernel(
    *, static_argnames: str | Sequence[str] = ..., on_error: OnError = ..., tape_bytes: int | None = ...
) -> Callable[[Callable[P, Any]], Kernel[P]]: ...


def kernel(
    f: Callable[..., Any] | None = None,
    *,
    static_argnames: str | Sequence[str] = (),
    on_error: OnError = "raise",
    tape_bytes: int | None = None,
) -> Any:
    """Compiles a Python function with loops, branches and local arrays into a JAX function.

    Its array expressions, and the loops that are proved independent, run on SIMD lanes and threads on
    the CPU, or as GPU threads. So do the items of `jax.vmap` or `grid`, all in one launch. It has
    derivatives of any order, in both modes.

    Args:
        f: The function. It takes and returns pytrees of arrays and numbers, and may write to an argument
            that is a `jax.Ref`, or in a direct call a NumPy array. Globals and closure values are read when
            it is traced, as under `jax.jit`.
        static_argnames: Arguments that are known at trace time. They must be hashable. Strings, functions,
            modules, enums, and integers that set the shape of a result, are static without being named.
        on_error: What a failure at run time does, such as an index out of range. With `"raise"` the call
            raises. With `"nan"` the item's floating results are NaN, and its other results are zero.
            An argument that it writes to keeps values that it had or was given.
        tape_bytes: The memory that reverse mode may keep for each item that is under way, on either device.
            Past it, loops are checkpointed, which costs time and never accuracy. By default a CPU thread's
            items share 64 MiB, and a GPU's share 128 MiB, with at least 1 KiB each.

    Returns:
        A function with the signature of `f`, whose `py_func` is `f` itself. With no `f`, a decorator.
    """
    if on_error not in ("raise", "nan"):
        raise ValueError(f"on_error must be 'raise' or 'nan', not {on_error!r}.")
    if tape_bytes is not None and operator.index(tape_bytes) <= 0:
        raise ValueError(f"tape_bytes must be positive, not {tape_bytes}.")
    if f is None:
        return functools.partial(
            kernel, static_argnames=static_argnames, on_error=on_error, tape_bytes=tape_bytes
        )
    if not callable(f):
        raise TypeError(f"loopax.kernel takes a function, not {f!r}. Give its options by keyword.")
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    tape_bytes = tape_bytes and operator.index(tape_bytes)
    return Kernel(frontend.python_function(f), names, on_error, tape_bytes, frontend.numba_declarations(f))


def grid(k: Callable[..., Any], shape: int | Sequence[int], *, sum: Any = False) -> Grid:
    """Runs a kernel at every index of `shape`, in one launch.

    Args:
        k: A kernel whose first parameters take the index, one for each axis of `shape`.
        shape: An int or a tuple of ints.
        sum: Which results to sum over the indices in place of stacking them: a bool, or a pytree prefix
            of the results. A summed array that starts as zeros and only receives `+=` or `-=` is one
            accumulator, with no copy for each item.

    Returns:
        A function of `*args` that gives `k(*index, *args)` for every index, with `shape` as the leading axes.
            Its `py_func` does the same in plain Python.
    """
    if isinstance(k, types.MethodType) or not isinstance(k, Kernel):
        raise TypeError(f"loopax.grid takes a kernel, not {k!r}. Decorate the function with loopax.kernel.")
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(f"The shape of a grid must be static integers, not {shape!r}.") from None
    flags, tree = jax.tree.flatten(sum)
    if any(extent < 0 for extent in extents):
        raise ValueError(f"The shape of a grid cannot be negative: {shape!r}.")
    if not all(isinstance(flag, bool) for flag in flags):
        raise TypeError(f"sum must be a bool or a pytree of bools, not {sum!r}.")
    return k._grids(extents, tree, tuple(flags))
