"""Compiles the native entry of a `numba_call`, and the payload that calls it.

The entry is `int entry(Buffer* buffers, char* message)`. Numba generates it, since only Numba knows its own
arrays and calling convention. The payload knows it by a name, which this process resolves when it loads the
payload. So a program from JAX's persistent cache calls the function that this process passed, and no other.
"""

import functools
import hashlib
import itertools
from typing import Any, NamedTuple

import numba
from llvmlite import ir as ll
from numba.core import cgutils, types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from loopax._src.base import abi
from loopax._src.base.llvm import I32, I64
from loopax._src.base.llvm import call as call_external
from loopax._src.foreign.numba import guards
from loopax._src.foreign.numba.functions import Function, Slot
from loopax._src.foreign.numba.values import Buffer, Frame, array_type, check_returned
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.loaded import FOREIGN_PREFIX
from loopax._src.runtime.machine import keep_forever
from loopax._src.runtime.payload import pack

__all__ = ["Buffer", "Call", "payload"]


class Call(NamedTuple):
    function: Function
    slots: tuple[Slot, ...]
    buffers: tuple[Buffer, ...]  # operands, then results
    results: int
    returns: bool  # whether the function returns its results, or else fills them

    @property
    def result_buffers(self) -> range:
        return range(len(self.buffers) - self.results, len(self.buffers))


class _Target(NamedTuple):
    """Compiled code."""

    address: int
    parameters: tuple[types.Type, ...]
    returned: types.Type
    is_c: bool = False  # It has C's calling convention, and not Numba's.
    packed: bool = False  # It takes one tuple of the parameters.


@functools.cache
def payload(call: Call) -> bytes:
    with global_compiler_lock:
        target = _target(call)
        if call.returns:
            check_returned(
                call.function.name, target.returned, [call.buffers[k] for k in call.result_buffers]
            )
        entry = _compile_entry(call, target)
    # Numba never frees code, but the function owns the arrays that its code points to.
    keep_forever((call, target, entry))
    mode = abi.WRITTEN if call.returns else abi.ZEROED
    return pack(str(_payload_module(_publish(call, entry.address), [mode] * call.results)), optimise=False)


def _target(call: Call) -> _Target:
    fn, signature = call.function.fn, call.function.signature
    if isinstance(fn, CFunc):
        # The C wrapper would swallow exceptions, so call what it wraps.
        address = fn._library.get_pointer_to_function(fn.native_name.removeprefix("cfunc."))
        return _Target(address, signature.args, signature.return_type)
    if signature is not None:
        return _Target(call.function.identity, signature.args, signature.return_type, is_c=True)

    # A caller in Numba brings Numba's own rules for overloads, conversions and default arguments.
    caller = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)(lambda args: fn(*args))
    # Declared signatures seldom say read-only, and Numba would then refuse read-only arrays.
    for readonly in (True,) if fn._can_compile else (True, False):
        parameters = tuple(_parameter_type(call, slot, readonly) for slot in call.slots)
        key = (types.Tuple(parameters),)
        try:
            caller.compile(key)
        except NumbaError as error:
            failure = error
            continue
        compiled = keep_forever(caller).overloads[key]
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return _Target(address, parameters, compiled.signature.return_type, packed=True)
    raise TypeError(
        f"{call.function.name}: Numba cannot compile it for ({', '.join(map(str, parameters))}). "
        f"Arguments are read-only: to change one, take a .copy() first.\n\n{failure}"
    ) from None


def _parameter_type(call: Call, slot: Slot, readonly: bool) -> types.Type:
    buffer, is_result = call.buffers[slot.buffer], slot.buffer in call.result_buffers
    if buffer.ndim == 0 and not is_result:
        return numba.from_dtype(buffer.dtype)
    return array_type(buffer, readonly=readonly and not is_result)


def _compile_entry(call: Call, target: _Target) -> CFunc:
    @intrinsic
    def run(typing_context: Any, buffers: types.Type, message: types.Type) -> Any:
        def emit(context: Any, builder: ll.IRBuilder, signature: Any, args: Any) -> ll.Value:
            return _emit_entry(Frame(context, builder, call.function.name, call.buffers, *args), call, target)

        return types.int32(buffers, message), emit

    return numba.cfunc(types.int32(types.voidptr, types.voidptr))(
        lambda buffers, message: run(buffers, message)
    )


def _emit_entry(frame: Frame, call: Call, target: _Target) -> ll.Value:
    context, b = frame.context, frame.b
    args = [frame.argument(slot, type_) for slot, type_ in zip(call.slots, target.parameters, strict=True)]
    with frame.unless_failed():
        with guards.as_from_python(b):
            returned, status = _emit_call(frame, target, args)
        if status is not None:
            with b.if_then(status.is_error, likely=False):
                guards.report_exception(context, b, status, frame.name, frame.message)
                frame.mark_failed()
        with frame.unless_failed():
            if call.returns:
                frame.store_results(target.returned, returned, iter(call.result_buffers))
            context.nrt.decref(b, target.returned, returned)
    return b.zext(frame.failed(), I32)


def _emit_call(frame: Frame, target: _Target, args: list[ll.Value]) -> tuple[ll.Value, Any]:
    context, b, parameters = frame.context, frame.b, target.parameters
    if target.packed:
        parameters = (types.Tuple(parameters),)
        args = [context.make_tuple(b, parameters[0], args)]
    if not target.is_c:
        type_ = context.call_conv.get_function_type(target.returned, parameters)
        callee = b.inttoptr(I64(target.address), type_.as_pointer())
        status, returned = context.call_conv.call_function(b, callee, target.returned, parameters, args)
        return returned, status
    for k, (arg, parameter) in enumerate(zip(args, parameters, strict=True)):
        if isinstance(arg.type, ll.IntType) and arg.type.width < 32:  # C's callers widen small integers.
            args[k] = (b.sext if getattr(parameter, "signed", False) else b.zext)(arg, I32)
    if target.returned == types.none:
        guards.call_address(b, target.address, ll.VoidType(), *args)
        return context.get_dummy_value(), None
    returned = guards.call_address(b, target.address, context.get_argument_type(target.returned), *args)
    return (cgutils.as_bool_bit(b, returned) if target.returned == types.boolean else returned), None


def _publish(call: Call, address: int) -> str:
    """A name for the entry. It is the same in each run of a script, so that JAX's persistent cache hits."""
    fn = call.function.fn
    code = getattr(getattr(fn, "__wrapped__", None), "__code__", None)
    facts = (
        getattr(fn, "__qualname__", call.function.name),
        code and code.co_code,
        str(call.function.signature),
        *call[1:],
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    names = (f"{FOREIGN_PREFIX}{digest}_{count}" for count in itertools.count())
    return next(name for name in names if HANDLER.foreign.setdefault(name, address) == address)


def _payload_module(entry_name: str, modes: list[int]) -> ll.Module:
    module = ll.Module()
    abi.define_results(module, modes)
    abi.define_plan_of_one_unit(module)
    run = ll.Function(module, abi.RUN_TYPE, abi.RUN_NAME)
    b = ll.IRBuilder(run.append_basic_block())
    buffers, _, _, worker = run.args
    b.ret(call_external(b, entry_name, I32, buffers, abi.message_of(b, worker)))
    return module
