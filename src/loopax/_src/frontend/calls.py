"""Calls: kernels are inlined, known functions come from the library, and the rest is traced by JAX."""

import ast
import dataclasses
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from loopax._src.base.errors import KernelError
from loopax._src.frontend import expressions, flow, library, statements
from loopax._src.frontend.context import Context
from loopax._src.frontend.flow import RETURN, VALUE
from loopax._src.frontend.frame import Closure, Deferred, Frame
from loopax._src.frontend.source import Definition, Inlined, assigned_names, source_of
from loopax._src.frontend.values import Unreachable, Unset


def python_function(x: Any) -> Any:
    """The function behind a kernel or an `@njit` function, and otherwise `x`."""
    is_numba = type(x).__module__.startswith("numba.") and hasattr(x, "py_func")
    return x.py_func if is_numba or isinstance(x, Inlined) else x


def call(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if type(callee) is functools.partial:
        return call(cx, callee.func, [*callee.args, *args], {**callee.keywords, **keywords})
    if isinstance(callee, Deferred) and callee.function is functools.partial:
        return call(cx, callee.args[0], [*callee.args[1:], *args], {**callee.keywords, **keywords})
    if isinstance(callee, types.MethodType) and isinstance(callee.__func__, Inlined):
        return call(cx, callee.__func__, [callee.__self__, *args], keywords)
    if (function := python_function(callee)) is not callee:
        if isinstance(function, types.MethodType):
            args, function = [function.__self__, *args], function.__func__
        if not isinstance(function, types.FunctionType):
            return call(cx, function, args, keywords)
        source = source_of(function)
        frame = Frame(cx, source, function.__name__, function, (), cx.b.location)
        defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        return _inline(frame, source.definition, function, defaults, args, keywords)
    if isinstance(callee, Closure):
        name = getattr(callee.definition, "name", "<lambda>")
        frame = Frame(cx, callee.frame.source, name, callee.frame, (), cx.b.location)
        return _inline(
            frame, callee.definition, callee, (callee.defaults, callee.keyword_defaults), args, keywords
        )
    return library.call(cx, callee, args, keywords)


def _inline(
    f: Frame,
    definition: Definition,
    identity: Any,
    defaults: tuple[Sequence[Any], dict[str, Any]],
    args: Sequence[Any],
    keywords: dict[str, Any],
) -> Any:
    cx = f.cx
    if identity in cx.calls:
        raise KernelError(
            f"`{f.name}` calls itself, and kernels cannot recurse.",
            "Write a loop, with a local array as the stack if it needs one.",
        )
    try:
        bound = _signature(definition.args, *defaults).bind(*args, **keywords)
    except TypeError as error:
        raise KernelError(f"{f.name}() {error}.", "Match the arguments to its signature.") from None
    bound.apply_defaults()
    f.env = {name: statements.keepable(value) for name, value in bound.arguments.items()}
    cx.calls.append(identity)
    try:
        if isinstance(definition, ast.Lambda):
            f.local_names = set(f.env)
            value, cx.last_return = expressions.evaluate(f, definition.body), None
            return value
        f.local_names = {*f.env, *assigned_names(*definition.body)}
        state = statements.block(f, definition.body, f.env)
        state = flow.sequence(cx, state, [lambda _: flow.leave(RETURN, {VALUE: None})])
    finally:
        cx.calls.pop()
    if not state:
        raise Unreachable
    value, cx.last_return = state[RETURN][VALUE], f.last_return
    return dataclasses.replace(value, location=f.last_return) if isinstance(value, Unset) else value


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
