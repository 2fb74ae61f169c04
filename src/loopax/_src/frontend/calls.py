"""Calls: kernels are inlined, known functions come from the library, and the rest is traced by JAX."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import jax

from loopax._src.base import limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import expressions, flow, library, numba_types, statements, traced, ufuncs
from loopax._src.frontend.context import Context
from loopax._src.frontend.flow import RETURN, VALUE
from loopax._src.frontend.frame import Closure, Deferred, Frame
from loopax._src.frontend.library import tables
from loopax._src.frontend.source import Inlined, assigned_names, may_print, nonlocal_names, source_of
from loopax._src.frontend.values import Dynamic, Unreachable, Unset

_LIBRARIES = ("jax", "loopax", "numba", "numpy", "scipy", "dataclasses", "collections")


def _is_numba(x: Any) -> bool:
    return type(x).__module__.startswith("numba.") and hasattr(x, "py_func")


def python_function(x: Any) -> Any:
    """The function behind a kernel or an `@njit` function, and otherwise `x`."""
    return x.py_func if _is_numba(x) or isinstance(x, Inlined) else x


def numba_declarations(x: Any) -> numba_types.Declarations | None:
    """Those of an `@njit` function, or of a kernel that was made from one."""
    if isinstance(x, Inlined):
        return x._numba
    return numba_types.declarations(x) if _is_numba(x) else None


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if type(callee) is functools.partial:
        return call(cx, callee.func, [*callee.args, *args], {**callee.keywords, **keywords})
    if isinstance(callee, Deferred) and callee.function is functools.partial:
        return call(cx, callee.args[0], [*callee.args[1:], *args], {**callee.keywords, **keywords})
    if isinstance(callee, types.MethodType) and isinstance(callee.__func__, Inlined):
        return call(cx, callee.__func__, [callee.__self__, *args], keywords)
    if (function := python_function(callee)) is not callee:
        return _call_from_source(cx, function, numba_declarations(callee), args, keywords)
    if isinstance(callee, Closure):
        name, outer = getattr(callee.definition, "name", "<lambda>"), callee.frame
        numba = numba_types.Declarations((), {}) if cx.numba else None
        frame = Frame(cx, outer.source, callee.definition, name, outer, (), cx.b.location, numba, callee)
        return _inline(frame, (callee.defaults, callee.keyword_defaults), args, keywords)
    if type(callee).__name__ == "DUFunc" and len(args) == callee.nin and not keywords:
        return _call_vectorized(cx, callee._dispatcher, callee._frozen, args)
    args = tables.with_arrays(cx, callee, args)
    if (out := tables.output_of(callee, args, keywords)) is not None:
        return tables.store_result(cx, out[0], call(cx, callee, *out[1:]))
    if cx.numba and not keywords:
        args = numba_types.arguments(cx, callee, args)
    if written := tables.as_source(callee, args, keywords):
        return _call_from_source(cx, written[0], None, written[1], keywords)
    if (helper := _undecorated(callee)) is None:
        return library.call(cx, callee, args, keywords)
    if may_print(helper) and _can_inline(cx, helper, args, keywords):  # JAX would print its tracers, once
        return _call_from_source(cx, helper, None, args, keywords)
    try:
        result = library.call(cx, callee, args, keywords)
    except KernelError as error:
        has_source = source_of(getattr(helper, "__func__", helper)).lines
        if isinstance(error, traced.HiddenStateError) or not has_source:
            raise
    else:
        return _restore_sharing(cx, helper, args, keywords, result)
    return _call_from_source(cx, helper, None, args, keywords)  # it is plain Python, which JAX cannot trace


def _call_vectorized(cx: Context, dispatcher: Any, frozen: bool, args: Sequence[Any]) -> Any:
    """A function under `@numba.vectorize`. It is `frozen` if it was given signatures."""
    signatures = [compiled.signature for compiled in dispatcher.overloads.values()] if frozen else ()
    numba = numba_types.of_signatures(signatures, dispatcher)
    return ufuncs.apply(
        cx, lambda *xs: _call_from_source(cx, dispatcher.py_func, numba, xs, {}), *map(cx.lift, args)
    )


def _undecorated(callee: Any) -> Any:
    """The user's Python function or method that calling `callee` runs, if there is one."""
    if not isinstance(callee, types.FunctionType | types.MethodType | type | Dynamic):
        callee = callee.__call__
    function = callee.__func__ if isinstance(callee, types.MethodType) else callee
    if not isinstance(function, types.FunctionType):
        return None
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return None if package in _LIBRARIES else callee


def _can_inline(cx: Context, helper: Any, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    try:
        with cx.b.inside(), contextlib.suppress(Unreachable):  # thrown away
            _call_from_source(cx, helper, None, args, keywords)
    except KernelError:
        return False
    return True


def _restore_sharing(
    cx: Context, helper: Any, args: Sequence[Any], keywords: dict[str, Any], result: Any
) -> Any:
    """JAX's trace gave `result`. If that drops an update or a view, the helper is inlined as a kernel is."""
    sharing = traced.sharing_of(cx, helper, args, keywords, result)
    if not (sharing.updates or sharing.reaches_a_local):
        return result
    try:
        with cx.b.inside():  # thrown away
            _call_from_source(cx, helper, None, args, keywords)
    except KernelError:
        if not jax.tree.leaves(result):
            raise
        act = "updates an argument in place" if sharing.updates else "returns a view of an argument"
        cx.warn(
            f"`{helper.__name__}` {act}, but JAX traces it on a copy.",
            "Return new arrays from it, or decorate it with loopax.kernel.",
        )
        return result
    # On read-only arrays `+=` rebinds either way, and the trial has reported what that loses.
    return _call_from_source(cx, helper, None, args, keywords) if sharing.reaches_a_local else result


def _call_from_source(
    cx: Context,
    function: Any,
    numba: numba_types.Declarations | None,
    args: Sequence[Any],
    keywords: dict[str, Any],
) -> Any:
    if isinstance(function, types.MethodType):
        args, function = [function.__self__, *args], function.__func__
    if not isinstance(function, types.FunctionType):
        return call(cx, function, args, keywords)
    source = source_of(function)
    frame = Frame(
        cx, source, source.definition, function.__name__, function, (), cx.b.location, numba, function
    )
    return _inline(frame, (function.__defaults__ or (), function.__kwdefaults__ or {}), args, keywords)


def _inline(
    f: Frame, defaults: tuple[Sequence[Any], dict[str, Any]], args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    cx = f.cx
    _check_recursion(f)
    try:
        bound = _signature(f.definition.args, *defaults).bind(*args, **keywords)
    except TypeError as error:
        raise KernelError(f"{f.name}() {error}.", "Match the arguments to its signature.") from None
    bound.apply_defaults()
    f.env = {name: statements.keepable(value) for name, value in bound.arguments.items()}
    with cx.calling(f, numba=f.numba is not None):
        if f.numba is None:
            return _run(f)
        values, result_type = numba_types.bind(cx, f.numba, list(f.env.values()))
        f.env = dict(zip(f.env, values, strict=True))
        result = numba_types.convert(cx, _run(f), result_type)
    return numba_types.boxed(cx, result) if cx.frames and not cx.numba else result


def _check_recursion(f: Frame) -> None:
    """A recursion is inlined until it ends, which it does only if static values decide that."""
    cx = f.cx
    calls = [frame for frame in (*cx.frames, f) if frame.identity is f.identity]
    is_deep = cx.b.scope.depth + len(cx.frames) > limits.MAX_DEPTH - 8  # before the general limit speaks
    if len(calls) > limits.MAX_RECURSION or (len(calls) > 2 and is_deep):
        raise KernelError(
            f"`{f.name}` calls itself too deeply. Kernels can recurse only where shapes or static values "
            f"bound the depth, to at most {limits.MAX_RECURSION}.",
            "Write a loop, with a local array as the stack if it needs one.",
            calls[1].caller,
        )


def _run(f: Frame) -> Any:
    """See Note [Shared variables] in frame.py."""
    definition, caller = f.definition, f.cx.frames[-2] if f.cx.frames[1:] else None
    body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    f.local_names = {*f.env, *assigned_names(*body)} - nonlocal_names(definition, False)
    f.shared = nonlocal_names(definition, True) & f.local_names
    borrowed = caller.shared_variables() if caller else {}
    f.env |= borrowed
    f.start()
    end = _run_body(f)
    if caller and any(end[key] is not old for key, old in borrowed.items()):
        caller.check_assignable()
        caller.env.update({key: end[key] for key in borrowed})
    value = end[VALUE]
    return dataclasses.replace(value, location=f.last_return) if isinstance(value, Unset) else value


def _run_body(f: Frame) -> flow.Env:
    """The result and the shared variables."""
    if isinstance(f.definition, ast.Lambda):
        return {VALUE: expressions.evaluate(f, f.definition.body), **f.shared_variables()}

    def fall_off(env: flow.Env) -> flow.State:
        f.enter(env)
        return flow.leave(RETURN, {VALUE: None, **f.shared_variables()})

    state = flow.sequence(f.cx, statements.block(f, f.definition.body, f.env), [fall_off])
    if not state:
        raise Unreachable
    return state[RETURN]


def _signature(
    spec: ast.arguments, defaults: Sequence[Any], keyword_defaults: dict[str, Any]
) -> inspect.Signature:
    parameter = inspect.Parameter
    positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
    given = {**dict(zip(reversed(positional), reversed(defaults), strict=False)), **keyword_defaults}
    groups = {
        parameter.POSITIONAL_ONLY: spec.posonlyargs,
        parameter.POSITIONAL_OR_KEYWORD: spec.args,
        parameter.VAR_POSITIONAL: [spec.vararg] if spec.vararg else [],
        parameter.KEYWORD_ONLY: spec.kwonlyargs,
        parameter.VAR_KEYWORD: [spec.kwarg] if spec.kwarg else [],
    }
    return inspect.Signature(
        [
            parameter(arg.arg, kind, default=given.get(arg.arg, parameter.empty))
            for kind, group in groups.items()
            for arg in group
        ]
    )
