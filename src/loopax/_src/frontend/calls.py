"""Calls. The frontend reads plain functions, the library knows NumPy's, and JAX traces its own code.

See Note [Who reads a function] in readers.py.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from loopax._src.base import limits
from loopax._src.base.errors import KernelError, advise, locate
from loopax._src.frontend import (
    bytecode,
    classes,
    construction,
    containers,
    expressions,
    flow,
    functions,
    heap,
    helpers,
    homes,
    introspection,
    library,
    numba_types,
    protocols,
    readers,
    snapshots,
    statements,
    traced,
    ufuncs,
)
from loopax._src.frontend.context import Context
from loopax._src.frontend.flow import RETURN, VALUE
from loopax._src.frontend.frame import Closure, Deferred, Frame, Generator, Method, holds_code
from loopax._src.frontend.homes import Home
from loopax._src.frontend.library import refused, static, tables
from loopax._src.frontend.readers import Reader
from loopax._src.frontend.source import Inlined, assigned_names, is_generator, nonlocal_names, source_of
from loopax._src.frontend.stdlib import numbers
from loopax._src.frontend.values import Dynamic, Unreachable, Unset, clock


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
    callee = containers.given(cx, callee)
    if type(callee) is functools.partial:
        return call(cx, callee.func, [*callee.args, *args], {**callee.keywords, **keywords})
    if isinstance(callee, types.MethodType) and _is_unbound_first(callee):
        return call(cx, callee.__func__, [callee.__self__, *args], keywords)
    if (function := python_function(callee)) is not callee:
        return _call_from_source(cx, function, numba_declarations(callee), args, keywords)
    if isinstance(callee, Closure):
        return _call_closure(cx, callee, args, keywords)
    if type(callee).__name__ == "DUFunc" and len(args) == callee.nin and not keywords:
        return _call_vectorized(cx, callee._dispatcher, callee._frozen, args)
    if not protocols.is_object(callee) and (known := _call_known(cx, callee, args, keywords)):
        return known[0]
    return _call_unlisted(cx, callee, args, keywords)


def _call_unlisted(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if isinstance(callee, type) and construction.can_construct(callee):
        return construction.construct(cx, callee, args, keywords)
    if isinstance(callee, types.FunctionType) and homes.of(callee) != Home.PYTHON:
        return _call_undecorated(cx, callee, args, keywords)
    if homes.of(method := protocols.method(callee, "call")) == Home.USER and not isinstance(callee, type):
        return call(cx, method, [callee, *args], keywords)
    if _is_jaxs(callee):
        return traced.call(cx, callee, args, keywords)
    if static.is_pure(callee) and (given := static.constants(cx, (args, keywords))) is not classes.ABSENT:
        return static.call(cx, callee, *given)
    if hasattr(callee, "cache_info") and hasattr(callee, "__wrapped__"):  # `functools.cache`
        return library.read_only(_call_cached(cx, callee, args, keywords))
    if isinstance(callee, types.FunctionType) and refused.is_worth_reading(callee):
        return _call_from_source(cx, callee, None, args, keywords)
    raise refused.error(cx, callee, args, keywords)


def _call_cached(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """One that calls itself needs its cache, which lasts as long as the outermost call."""
    function = callee.__wrapped__
    is_recursive = inspect.isfunction(function) and any(
        x is callee for x in bytecode.named_by(function).values
    )
    if keywords or not (is_recursive and cx.frames):
        return call(cx, function, args, keywords)
    if callee in cx.memos:
        return call(cx, cx.memos[callee], args, {})
    cx.memos[callee] = call(cx, numbers.cache, [function], {})
    try:
        return call(cx, cx.memos[callee], args, {})
    finally:
        del cx.memos[callee]


def _is_unbound_first(method: types.MethodType) -> bool:
    function = method.__func__
    is_read = isinstance(function, Inlined) or homes.of(function) == Home.USER
    return is_read or isinstance(method.__self__, Dynamic) or classes.is_generated(function)


def _is_jaxs(callee: Any) -> bool:
    if isinstance(callee, Dynamic):
        return isinstance(callee, Method | Deferred | traced.Made)
    owner = getattr(callee, "__self__", None) if inspect.isroutine(callee) else callee
    return callable(callee) and (homes.of(callee) == Home.JAX or homes.derives_from_jax(type(owner)))


def _call_known(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """The result in a list, if the library has this function."""
    if (special := introspection.call(cx, callee, args, keywords)) is not NotImplemented:
        return [special]
    if (special := library.call_on_containers(cx, callee, args, keywords)) is not NotImplemented:
        return [special]
    if tables.takes_arrays(callee):
        args, keywords = snapshots.for_numpy(cx, (tuple(args), keywords))
    if (out := tables.output_of(callee, args, keywords)) is not None:
        return [tables.store_result(cx, out[0], call(cx, callee, *out[1:]))]
    if cx.numba and not keywords:
        args = numba_types.arguments(cx, callee, args)
    written, rule = tables.as_source(callee, args, keywords), library.rule_for(callee, args, keywords)
    if not (written or rule):
        return [_call_unlisted(cx, callee, args, keywords)] if tables.takes_arrays(callee) else []
    introspection.refuse_unseen_code(callee, args, keywords)
    return [rule(cx, *args, **keywords) if rule and not written else _call_prelude(cx, written, keywords)]


def _call_prelude(cx: Context, written: Any, keywords: dict[str, Any]) -> Any:
    return _call_from_source(cx, written[0], None, written[1], keywords)


def _call_undecorated(cx: Context, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    reader = readers.choose(cx, function, args, keywords)
    if reader == Reader.JAX:
        return traced.call(cx, function, args, keywords)
    try:
        return _call_from_source(
            cx, readers.with_source(function), None, args, keywords, reader == Reader.STEPWISE
        )
    except KernelError as error:
        raise advise(
            error, f"Or, if JAX can trace `{function.__name__}`, call `jax.jit` of it."
        ) from error.__cause__


def _call_closure(cx: Context, closure: Closure, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name, outer = getattr(closure.definition, "name", "<lambda>"), closure.frame
    numba = numba_types.Declarations((), {}) if cx.numba else None
    f = Frame(cx, outer.source, closure.definition, name, outer, (), cx.b.location, call, numba, closure)
    f.is_jax = outer.is_jax
    return _inline(f, (closure.defaults, closure.keyword_defaults), args, keywords)


def _call_vectorized(cx: Context, dispatcher: Any, frozen: bool, args: Sequence[Any]) -> Any:
    """A function under `@numba.vectorize`. It is `frozen` if it was given signatures."""
    signatures = [compiled.signature for compiled in dispatcher.overloads.values()] if frozen else ()
    numba = numba_types.of_signatures(signatures, dispatcher)
    return ufuncs.apply(
        cx, lambda *xs: _call_from_source(cx, dispatcher.py_func, numba, xs, {}), *map(cx.lift, args)
    )


def _call_from_source(
    cx: Context,
    function: Any,
    numba: numba_types.Declarations | None,
    args: Sequence[Any],
    keywords: dict[str, Any],
    is_jax: bool = False,
) -> Any:
    if isinstance(function, types.MethodType):
        args, function = [function.__self__, *args], function.__func__
    if not isinstance(function, types.FunctionType):
        return call(cx, function, args, keywords)
    source = source_of(function)
    frame = Frame(
        cx,
        source,
        source.definition,
        function.__name__,
        function,
        (),
        cx.b.location,
        call,
        numba,
        function,
        is_jax,
    )
    return _inline(frame, (function.__defaults__ or (), function.__kwdefaults__ or {}), args, keywords)


def _inline(
    f: Frame, defaults: tuple[Sequence[Any], dict[str, Any]], args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    cx = f.cx
    try:
        bound = _signature(f.definition.args, *defaults).bind(*args, **keywords)
    except TypeError as error:
        raise KernelError(
            f"{f.name.strip('_') if f.source.is_library else f.name}() {error}.",
            "Match the arguments to its signature.",
        ) from None
    bound.apply_defaults()
    f.env = {name: statements.keepable(value) for name, value in bound.arguments.items()}
    if is_generator(f.definition):
        generator = Generator(f, None, cx.guesses)
        generator.scope = cx.b.scope
        return generator
    with (
        contextlib.nullcontext() if cx.frames else containers.learning(cx),
        cx.calling(f, f.numba is not None),
    ):
        if f.numba is None:
            return _run(f)
        values, result_type = numba_types.bind(cx, f.numba, list(f.env.values()))
        f.env = dict(zip(f.env, values, strict=True))
        result = numba_types.convert(cx, _run(f), result_type)
    return numba_types.boxed(cx, result) if cx.frames and not cx.numba else result


def _start(f: Frame, borrowed: flow.Env) -> None:
    """See Note [Shared variables] in frame.py."""
    definition = f.definition
    body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    f.local_names = names = {*map(str, f.env), *assigned_names(*body)} - nonlocal_names(definition, False)
    f.shared = nonlocal_names(definition, True) & names
    f.env |= borrowed
    f.start()


def _run(f: Frame) -> Any:
    cx, caller = f.cx, f.cx.frames[-2] if f.cx.frames[1:] else None
    arguments = dict(f.env)
    _start(f, borrowed := caller.shared_variables() if caller else {})
    start = next(clock)
    end = _run_or_call(f, arguments)
    value, f.env = end[VALUE], end  # an inner function that it returns will read those
    for closure in f.closures:
        closure.scope = cx.b.scope
    if caller:
        shared = _outliving(f, borrowed, start)
        caller.check_assignable(key for key, x in borrowed.items() if shared[key] is not x)
        caller.env.update(shared)
    elif not isinstance(value, Unset):
        cx.b.location = f.last_return or cx.b.location
        try:
            value = snapshots.present(cx, value, is_result=True)
        except KernelError as error:
            raise locate(error, f.last_return) from None
    return dataclasses.replace(value, location=f.last_return) if isinstance(value, Unset) else value


def _outliving(f: Frame, borrowed: flow.Env, start: int) -> flow.Env:
    """The shared variables, without the call's own, and without the objects that it has made and dropped."""
    shared = f.shared_variables()
    if len(shared) == len(borrowed) or holds_code(f.env):
        return shared
    older = {key: x for key, x in shared.items() if key.birth < start and not f.owns(key)}
    kept = {
        x.number for x in heap.reached(f.cx, [f.env[VALUE], *older.values()]) if isinstance(x, heap.Instance)
    }
    return {key: x for key, x in shared.items() if key in older or key.owner in kept}


def run_generator(f: Frame, borrowed: flow.Env) -> flow.State:
    """See Note [Generators] in generators.py."""
    is_deep = f.cx.b.scope.depth + len(f.cx.frames) > limits.MAX_DEPTH - 8  # before the general limit speaks
    if is_deep and any(frame.identity is f.identity for frame in f.cx.frames):
        raise KernelError(
            f"The generator `{f.name}` calls itself too deeply: only static values may decide that.",
            "Have a plain function append the items to a list, or keep a stack in a `while` loop.",
        )
    with f.cx.calling(f, f.numba is not None):
        _start(f, borrowed)
        return _run_statements(f)


def _run_or_call(f: Frame, arguments: flow.Env) -> flow.Env:
    if functions.is_recursive(f, arguments):
        return f.outgoing(functions.call(f, arguments, _run))
    if (call := helpers.Call(f, arguments)).is_shared:
        return f.outgoing(call.emit(_run))
    end = _run_body(f)
    call.count(end[VALUE])
    return end


def _run_body(f: Frame) -> flow.Env:
    """The result, and the variables that outlive the call."""
    if isinstance(f.definition, ast.Lambda):
        return f.outgoing(expressions.evaluate(f, f.definition.body))
    state = _run_statements(f)
    if not state:
        raise Unreachable
    return state[RETURN]


def _run_statements(f: Frame) -> flow.State:
    def fall_off(env: flow.Env) -> flow.State:
        f.enter(env)
        return flow.leave(RETURN, f.outgoing(None))

    assert isinstance(f.definition, ast.FunctionDef)
    return flow.sequence(f.cx, statements.block(f, f.definition.body, f.env), [fall_off])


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
