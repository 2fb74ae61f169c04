"""The kinds of function that `numba_call` takes, and how a call's arguments reach their parameters."""

import ctypes
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
from numba.core import types
from numba.core.ccallback import CFunc
from numba.core.registry import CPUDispatcher
from numba.core.typing import ctypes_utils
from numba.np.numpy_support import as_dtype

from loopax._src.base import narrowing
from loopax._src.foreign.call import Results

_DTYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"])
)
_KINDS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}  # what converts to each


class Slot(NamedTuple):
    """Where one parameter comes from."""

    buffer: int  # among the operands and then the results
    by_value: bool = False  # a scalar of a C signature
    raw: bool = False  # The buffer holds the parameter's bytes, since JAX might narrow its dtype.


@dataclasses.dataclass(frozen=True)
class Function:
    """Equal when they run the same code. A cached one keeps `fn`, and so its identity, alive."""

    identity: int
    signature: Any  # Numba's form of a C signature, or None for an @njit function
    fn: Any = dataclasses.field(compare=False)

    @property
    def name(self) -> str:
        return f"numba_call of {getattr(self.fn, '__name__', 'a C function')!r}"

    def bind(
        self, args: Sequence[Any], results: Results, outputs: tuple[int, ...] | None
    ) -> tuple[list[Any], tuple[Slot, ...]]:
        """The operands of a call, and a slot for each parameter."""
        for result in results:
            self._check_dtype(result.dtype, "a result")
        buffers = list(_parameter_order(len(args), outputs or ()))
        if self.signature is None:
            return [self._operand(arg) for arg in args], tuple(map(Slot, buffers))
        if len(buffers) != len(self.signature.args):
            raise TypeError(
                f"{self.name}: the C signature has {len(self.signature.args)} parameters, but the call has "
                f"{len(args)} arguments and {len(outputs or ())} output_indices."
            )
        operands, slots = [], []
        for position, (buffer, type_) in enumerate(zip(buffers, self.signature.args, strict=True)):
            where = f"{self.name}: parameter {position} is {type_}"
            if buffer >= len(args):
                _check_pointer(where, type_, results[buffer - len(args)].dtype)
                slots.append(Slot(buffer))
            elif _is_pointer(type_):
                operands.append(self._operand(args[buffer]))
                _check_pointer(where, type_, operands[-1].dtype)
                slots.append(Slot(buffer))
            else:
                raw = _check_scalar(where, type_, args[buffer])
                operands.append(args[buffer] if raw is None else raw)
                slots.append(Slot(buffer, by_value=True, raw=raw is not None))
        return operands, tuple(slots)

    def _operand(self, arg: Any) -> Any:
        if not isinstance(arg, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"{self.name}: arguments must be arrays or scalars, not {type(arg).__name__}. "
                "Pass the leaves of a pytree one by one, and close over other values."
            )
        narrowing.check([arg], self.name)
        operand = jnp.asarray(arg)
        self._check_dtype(operand.dtype, "an argument")
        return operand

    def _check_dtype(self, dtype: Any, what: str) -> None:
        if dtype not in _DTYPES:
            raise TypeError(f"{self.name}: {what} has dtype {dtype}, which Numba lacks. Convert it first.")


def describe(fn: Any) -> Function:
    if isinstance(fn, CPUDispatcher):
        if not fn.targetoptions.get("nopython", True) or fn.targetoptions.get("forceobj"):
            raise TypeError(f"numba_call cannot call {fn.__name__!r} in object mode. Use jax.pure_callback.")
        return Function(id(fn), None, fn)
    if isinstance(fn, CFunc):
        return Function(id(fn), fn._sig, fn)
    if isinstance(fn, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        address = ctypes.cast(fn, ctypes.c_void_p).value
        if not address or fn.argtypes is None or fn._flags_ & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
            raise TypeError(
                "numba_call needs a ctypes function that is not null, has its argtypes set and does not "
                "need the GIL."
            )
        returned, *parameters = map(ctypes_utils.from_ctypes, (fn.restype, *fn.argtypes))
        return Function(address, numba.core.typing.signature(returned, *parameters), fn)
    raise TypeError(
        f"numba_call takes a @numba.njit, @numba.cfunc or ctypes function, not {type(fn).__name__}. "
        "Decorate a Python function with @numba.njit."
    )


def _parameter_order(args: int, outputs: tuple[int, ...]) -> Iterator[int]:
    inputs = iter(range(args))
    for position in range(args + len(outputs)):
        yield args + outputs.index(position) if position in outputs else next(inputs)


def _is_pointer(type_: types.Type) -> bool:
    return isinstance(type_, types.CPointer | types.RawPointer)


def _check_pointer(where: str, type_: types.Type, dtype: Any) -> None:
    if not _is_pointer(type_):
        raise TypeError(f"{where}, but output_indices puts a result there, which needs a pointer.")
    if isinstance(type_, types.CPointer) and type_.dtype != numba.from_dtype(dtype):
        raise TypeError(f"{where}, but its array has dtype {dtype}.")


def _check_scalar(where: str, type_: types.Type, arg: Any) -> np.ndarray | None:
    """Gives the bytes of the parameter, if `arg` is a number that JAX has not seen."""
    if not isinstance(type_, types.Number | types.Boolean):
        raise TypeError(f"{where}, but only pointers and numbers can be passed.")
    wanted = as_dtype(type_)
    value = arg if isinstance(arg, jax.Array) else np.asarray(arg)
    if value.ndim or value.dtype not in _DTYPES or value.dtype.kind not in _KINDS[wanted.kind]:
        raise TypeError(f"{where}, but its argument has shape {value.shape} and dtype {value.dtype}.")
    if isinstance(value, jax.Array):
        return None
    if wanted.kind in "iu" and not np.iinfo(wanted).min <= int(value) <= np.iinfo(wanted).max:
        raise OverflowError(f"{where}, which cannot hold {value}.")
    return np.frombuffer(value.astype(wanted).tobytes(), np.uint8)
