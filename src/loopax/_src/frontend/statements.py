"""Runs statements. See Note [Exits as flags] in flow.py."""

import ast
import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.errors import KernelError, printable
from loopax._src.frontend import (
    aliases,
    attributes,
    calls,
    containers,
    expressions,
    flow,
    fusing,
    generators,
    heap,
    indexing,
    iteration,
    listed,
    liveness,
    ndarrays,
    numba_types,
    open_results,
    operators,
    origins,
    protocols,
    ufuncs,
    updates,
    versions,
    zeros,
)
from loopax._src.frontend.arrays import indices
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.flow import BREAK, CONTINUE, NEXT, RETURN, Env, State, Step
from loopax._src.frontend.frame import MISSING, Frame, Generator, Method
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.source import assigned_names
from loopax._src.frontend.stdlib import mappings, sequences
from loopax._src.frontend.values import (
    KEEP_IN_NUMBA,
    Array,
    Num,
    Stack,
    Total,
    Unreachable,
    Unset,
    describe,
    extents_of,
    is_ragged,
    is_static,
)

_LONGEST_MESSAGE = 400  # in bytes, so that its location still fits in the runtime's report
_LONGEST_UNROLLED = 1500  # steps, of a `for` over a tuple that could be a loop
_IN_PLACE: dict[tuple[type, str], Callable[..., None]] = {
    (list, "add"): sequences.iadd,
    (list, "mul"): sequences.imul,
    (dict, "or_"): mappings.update,
}
_INSTEAD = {
    ast.Try: "Test the condition first with `if`. A failure in a kernel cannot be caught there.",
    ast.With: f"Move it outside the kernel. {KEEP_IN_NUMBA}",
    ast.Global: "Pass the value in as an argument and return the new one.",
    ast.Match: "Match on constants, or write `if` and `elif`.",
    ast.ClassDef: "Define the class outside the kernel.",
}


def unsupported(node: ast.AST, instead: Mapping[Any, str]) -> KernelError:
    fix = instead.get(type(node), "Use loops, branches, numbers, tuples and arrays.")
    return KernelError(f"Kernels do not support this syntax ({type(node).__name__}).", fix)


def _absorb_rest(nodes: Sequence[ast.stmt]) -> Sequence[ast.stmt]:
    """Moves what follows `if c: ...; return` into the `else`, where it needs no flag."""
    for position, node in enumerate(nodes[:-1]):
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Break | ast.Continue):
            merged = ast.If(node.test, node.body, [*node.orelse, *nodes[position + 1 :]])
            return [*nodes[:position], ast.copy_location(merged, node)]
    return nodes


def block(f: Frame, nodes: Sequence[ast.stmt], env: Env) -> State:
    if f.cx.b.scope.depth < 6 and len(nodes) < 50:  # beyond that, flags keep the nesting flat
        nodes = _absorb_rest(nodes)
    steps: list[Step] = []
    for position, node in enumerate(nodes):
        if not versions.slices_in(f, node):
            steps.append(functools.partial(execute, f, node))
        elif not (isinstance(node, ast.Assign) and assigned_names(node)):
            steps.append(functools.partial(versions.run, f, [node]))
        else:
            steps.append(functools.partial(versions.run, f, nodes[position:]))
            break
    return flow.sequence(f.cx, {NEXT: env}, steps)


def execute(f: Frame, node: ast.stmt, env: Env) -> State:
    f.enter(env)
    cx, pending, writes = f.cx, len(f.cx.pending), len(f.cx.writes)
    with f.at(node):
        cx.step()
        if type(node) not in _RULES:
            raise unsupported(node, _INSTEAD)
        try:
            state = _RULES[type(node)](f, node)
        finally:
            del cx.pending[pending:]
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            listed.check_writes(cx, cx.writes[writes:])
    if state is not None:
        return state
    if any(map(_is_lazy, map(env.get, liveness.names_in(node)))):
        # The end of a branch or a loop would store a lazy array that a name still holds.
        for name in liveness.last_uses(f.definition, node):
            if _is_lazy(env.get(name)):
                env[name] = Unset("is no longer needed.", "Assign it again first.")
    return {NEXT: env}


def _is_lazy(x: Any) -> bool:
    return isinstance(x, Array) and x.storage.expression is not None and x.storage.expression.cost > 0


def assign(f: Frame, target: ast.expr, value: Any) -> None:
    cx = f.cx
    if isinstance(target, ast.Name):
        if f.numba:
            value = numba_types.convert(cx, value, f.numba.variables.get(target.id))
            if any(isinstance(node, ast.For | ast.While | ast.If) for node in f.active):
                value = numba_types.rebound(cx, f.peek(target.id), value)
        f.bind(target.id, keepable(zeros.assigned(f, target.id, value)))
    elif isinstance(target, ast.Subscript):
        with f.at(target):
            container, key = expressions.evaluate(f, target.value), expressions.evaluate(f, target.slice)
            indexing.write(cx, container, key, value)
    elif isinstance(target, ast.Tuple | ast.List):
        items, parts = _unpacked(f, protocols.items(cx, value), target.elts), target.elts
        for position, part in enumerate(parts):
            if isinstance(part, ast.Starred) and len(items) >= len(parts) - 1:
                rest = slice(position, len(items) - len(parts) + position + 1)
                items[rest] = [containers.made(cx, items[rest], part)]
        if len(items) != len(parts):
            raise KernelError(
                f"Cannot unpack {len(items)} values into {len(parts)}.", "Make the counts agree."
            )
        for part, item in zip(parts, items, strict=True):
            assign(f, part.value if isinstance(part, ast.Starred) else part, item)
    else:
        assert isinstance(target, ast.Attribute)
        with f.at(target):
            attributes.assign(cx, expressions.evaluate(f, target.value), target.attr, keepable(value))


def _unpacked(f: Frame, value: Any, parts: Sequence[ast.expr]) -> list[Any]:
    """If only the running kernel knows how many items there are, it checks that."""
    cx = f.cx
    count = iteration.iterate(cx, value).count if isinstance(value, Array | Stack) else 0
    if isinstance(count, int) or ast.Starred in map(type, parts):
        return list(iteration.unroll(cx, value))
    failure = ir.Failure("ValueError", ("cannot unpack ", f" values into {len(parts)}"))
    cx.b.check(cx.b.op("eq", count, len(parts)), failure, count)
    return [indexing.read(cx, value, k) for k in range(len(parts))]


def keepable(value: Any) -> Any:
    # Its checks stay where they are, so that they come before those of later statements.
    return dataclasses.replace(value, guards=()) if isinstance(value, Array) and value.guards else value


def _assign(f: Frame, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is not None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        value = expressions.evaluate(f, node.value)
        for target in targets:
            assign(f, target, value)


def _augment(f: Frame, node: ast.AugAssign) -> None:
    cx, target, name = f.cx, node.target, expressions.BINARY[type(node.op)]
    with f.at(target):
        old, store = _place(f, target)
    value = (expressions.term if name in ("add", "sub") else expressions.evaluate)(f, node.value)
    if isinstance(old, Total) and isinstance(target, ast.Name):
        zeros.check_update(f, target.id, old)
        store(operators.binary(cx, name, old, fusing.resolve(cx, value, old.value)))
        return
    old = containers.given(cx, old)
    value = value.value if isinstance(value, Total) and isinstance(old, Array) else value
    value = fusing.resolve(cx, indexing.for_arrays(cx, value) if isinstance(old, Array) else value, old)
    combine = functools.partial(operators.binary, cx, name)
    if (result := protocols.invoke(cx, old, f"i{name}", value)) is not NotImplemented:
        store(result)
    elif (heap.class_of(old), name) in _IN_PLACE:
        calls.call(cx, _IN_PLACE[heap.class_of(old), name], [old, value], {})
    elif containers.is_container(old):
        if type(old) is set:
            containers.in_memory(cx, old)
        raise KernelError(f"A kernel cannot update {describe(old)} in this way.", "Write `a = a + b`.")
    elif isinstance(old, Array) and old.access.may_change:
        if name == "matmul":
            value, combine = combine(old, value), functools.partial(lambda _, product: product)
            _check_product(f, old, value)
        ufuncs.update(cx, old, combine, ndarrays.from_sequence(cx, value))
        store(old)
    elif isinstance(old, Array):
        result = ndarrays.freeze(combine(old, value))
        if isinstance(result, Array) and isinstance(target, ast.Name):
            updates.check_rebinding(f, target.id, old, result)
        elif aliases.is_numpys(cx, old):  # other names for it cannot be followed
            ufuncs.check_writable(old)
        store(result)
    else:
        old, value = updates.operands(f, node, name, old, value)
        result = combine(*numba_types.widen(cx, name, old, value)) if cx.numba else combine(old, value)
        if isinstance(target, ast.Name):
            updates.check_axisless(f, target.id, result)
        store(result)


def _place(f: Frame, target: ast.expr) -> tuple[Any, Callable[[Any], None]]:
    """What the target of an augmented assignment holds, and the way to store its new value."""
    cx = f.cx
    if isinstance(target, ast.Name):
        old = expressions.evaluate(f, target)
        return old, lambda new: None if new is old else assign(f, target, new)
    assert isinstance(target, ast.Attribute | ast.Subscript)
    owner = containers.given(cx, expressions.evaluate(f, target.value))
    if isinstance(target, ast.Attribute):
        old = cx.lift(attributes.get(cx, owner, target.attr))
        is_kept = isinstance(old, Array) and attributes.is_simple(owner, target.attr)
        return (
            old,
            lambda new: None if is_kept and new is old else attributes.assign(cx, owner, target.attr, new),
        )
    key = expressions.evaluate(f, target.slice)
    if containers.is_container(owner) or hasattr(heap.class_of(owner), "stands_for"):
        old = cx.lift(indexing.read(cx, owner, key))  # an array in it is updated in place
        return old, lambda new: None if new is old else indexing.write(cx, owner, key, new)
    if protocols.method(owner, "getitem") or indexing.has_arrays(key := indexing.for_arrays(cx, key)):
        return cx.lift(indexing.read(cx, owner, key)), functools.partial(indexing.write, cx, owner, key)
    view = indexing.target(cx, owner, key)
    return ndarrays.settle(cx, view), lambda new: None if new is view else ufuncs.assign(cx, view, new)


def _check_product(f: Frame, target: Array, product: Any) -> None:
    """Unlike the other updates, `@=` does not broadcast what it stores."""
    if indices.differ(target.shape, extents_of(product)):
        raise KernelError(
            f"The product is {describe(product)}, which `@=` cannot store in {describe(target)}.",
            "Write `a = a @ b`.",
        )
    failure = ir.Failure("ValueError", ("`@=` cannot change the length of an axis from ", " to ", ""))
    for old, new in zip(target.shape, product.shape, strict=True):
        indices.require_equal(f.cx, old, new, failure)


def _if(f: Frame, node: ast.If) -> State:
    c = expressions.condition(f, node.test)
    then, other = (functools.partial(block, f, arm) for arm in (node.body, node.orelse))
    return flow.branch(f.cx, c, f.env, then, other)


def _while(f: Frame, node: ast.While) -> State:
    def test(env: Env) -> ir.Value:
        f.enter(env)
        return tested.pop() if tested else expressions.condition(f, node.test)

    def loop(env: Env) -> State:
        return flow.loop(cx, env, keys, ir.FOREVER, test, lambda env, _: block(f, node.body, env), origin)

    cx, names = f.cx, assigned_names(node.test, *node.body)
    keys, origin = (
        f.carried(names),
        ir.Origin(cx.b.location, variables=liveness.handed_on(f.definition, node)),
    )
    state, unrolls = {NEXT: f.env}, _is_unrolled(f, node)
    tested: list[ir.Value] = []  # a test that has been run, for the loop that takes over
    while unrolls and state.keys() == {NEXT} and not tested:
        if (go := test(state[NEXT])) == ir.TRUE:
            state = flow.resume(cx, block(f, node.body, state[NEXT]), CONTINUE)
        else:
            tested.append(go)
    return _after_loop(f, node, flow.sequence(cx, state, [loop]))


def _is_unrolled(f: Frame, node: ast.For | ast.While) -> bool:
    """A loop that reads only static values runs at trace time, if the kernel is refused otherwise."""
    values = [f.peek(name) for name in liveness.read_by(node)]
    if not is_static(values) or any(isinstance(x, np.ndarray | jax.Array) for x in jax.tree.leaves(values)):
        return False
    f.cx.hints.has_static_loops = True
    return f.cx.hints.unrolls_them


def _for(f: Frame, node: ast.For) -> State:
    cx, env = f.cx, f.env
    with f.at(node.iter):
        iterable = expressions.iterable(f, node.iter)
        site = ("rolled", cx.b.location)
        items = None if isinstance(iterable, Generator) else iteration.iterate(cx, iterable)
    if items is None:
        return _after_loop(f, node, generators.run(f, node, iterable))

    def body(env: Env, k: iteration.Position) -> State:
        f.enter(env)
        assign(f, node.target, items.item(k))
        return block(f, node.body, env)

    def turn(k: int, env: Env) -> State:
        start, state = cx.steps, flow.resume(cx, body(env, k), CONTINUE)
        count = items.count if isinstance(items.count, int) else 0
        is_many = count > (1 if f.source.is_library else 4)
        if is_many and (cx.steps - start) * count > _LONGEST_UNROLLED and site not in cx.hints.loops:
            cx.hints.loops.add(site)
            raise Retrace
        return state

    if isinstance(items.count, int) and (
        items.unrolled
        or (items.count <= limits.MOST_UNROLLED and cx.b.location in cx.hints.unrolled)
        or (items.count <= limits.MAX_STEPS and _is_unrolled(f, node))
    ):
        state = flow.sequence(cx, {NEXT: env}, [functools.partial(turn, k) for k in range(items.count)])
    else:
        names = assigned_names(node.target, *node.body)
        origin = origins.of_for(
            node,
            cx.b.location,
            liveness.handed_on(f.definition, node),
            functools.partial(expressions.evaluate, f),
        )
        state = flow.loop(cx, env, f.carried(names), iteration.count_of(cx, items), None, body, origin)
    return _after_loop(f, node, state)


def _after_loop(f: Frame, node: ast.For | ast.While, state: State) -> State:
    """Runs the `else` clause, whose own `break` belongs to an outer loop."""
    broke = f"break at {node.lineno}"
    state = {(broke if exit_ == BREAK else exit_): env for exit_, env in state.items()}
    steps: list[Step] = [functools.partial(block, f, node.orelse)] if node.orelse else []
    return flow.resume(f.cx, flow.sequence(f.cx, state, steps), broke)


def _return(f: Frame, node: ast.Return) -> State:
    value = expressions.evaluate(f, node.value) if node.value else None
    if len(f.cx.frames) == 1 and not f.cx.hints.may_be_open and any(map(is_ragged, jax.tree.leaves(value))):
        raise open_results.refusal()
    f.last_return = f.cx.b.location
    return flow.leave(RETURN, f.outgoing(value))


def _fail(f: Frame, error: str, message: Sequence[ast.expr]) -> None:
    text, values = [""], []
    for position, node in enumerate(message):
        for part in [" "] * bool(position) + expressions.text_parts(f, node):
            if isinstance(part, Num):
                values.append(part.value)
                text.append("")
            else:
                text[-1] += part
    if not message and error == "AssertionError" and f.cx.b.location:
        text = [f.cx.b.location.text.strip()]
    text = [printable(piece, _LONGEST_MESSAGE // len(text)) for piece in text]
    f.cx.b.check(ir.FALSE, ir.Failure(error, tuple(text)), *values)
    raise Unreachable


def _assert(f: Frame, node: ast.Assert) -> None:
    ok = expressions.condition(f, node.test)
    flow.choose(f.cx, ok, lambda: None, lambda: _fail(f, "AssertionError", [node.msg] if node.msg else []))


def _raise(f: Frame, node: ast.Raise) -> None:
    made = node.exc if isinstance(node.exc, ast.Call) else None
    error = expressions.evaluate(f, made.func if made else node.exc) if node.exc else None
    if not (isinstance(error, type) and issubclass(error, BaseException)):
        raise KernelError("`raise` must name the class of the exception.", 'Write raise ValueError("...").')
    _fail(f, error.__name__, made.args if made else [])


def _expression(f: Frame, node: ast.Expr) -> State | None:
    if isinstance(node.value, ast.Yield):
        return generators.yield_(f, node.value)
    expressions.evaluate(f, node.value, used=False)
    return None


def _def(f: Frame, node: ast.FunctionDef) -> None:
    value = expressions.closure(f, node)
    for decorator in reversed(node.decorator_list):
        value = calls.call(f.cx, expressions.evaluate(f, decorator), [value], {})
    f.bind(node.name, value)


def _nonlocal(f: Frame, node: ast.Nonlocal) -> None:
    for name in node.names:
        if not f.is_inside(name):
            raise KernelError(
                f"`{name}` lives outside the kernel, which cannot assign it.",
                "Pass the value in as an argument and return the new one.",
            )


def _delete(f: Frame, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            f.bind(target.id, MISSING)
        elif isinstance(target, ast.Subscript):
            _delete_item(f.cx, expressions.evaluate(f, target.value), expressions.evaluate(f, target.slice))
        else:
            raise KernelError("`del` takes only names, and items of containers.", "Set it to None instead.")


def _delete_item(cx: Context, owner: Any, key: Any) -> None:
    if protocols.invoke(cx, owner := containers.given(cx, owner), "delitem", key) is not NotImplemented:
        return
    if not containers.is_container(owner):
        raise KernelError(
            f"`del` cannot take an item from {describe(owner)}.", "Make it a list, or use np.delete."
        )
    if isinstance(key, slice):
        calls.call(
            cx, sequences.delete, [owner, *indexing.list_slice(cx, containers.plain(cx, owner), key)], {}
        )
    else:
        calls.call(cx, Method("pop", owner), [key], {})


def _import(f: Frame, node: ast.Import | ast.ImportFrom) -> None:
    for alias in node.names:
        if isinstance(node, ast.Import):
            module = run_static(importlib.import_module, alias.name)
            name = alias.asname or alias.name.partition(".")[0]
            f.bind(name, module if alias.asname else importlib.import_module(name))
        elif node.level:
            raise KernelError("A kernel cannot hold a relative import.", "Import it outside the kernel.")
        else:
            module = run_static(__import__, node.module or "", fromlist=[alias.name])
            f.bind(alias.asname or alias.name, run_static(getattr, module, alias.name))


_RULES: dict[type, Callable[[Frame, Any], State | None]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _assign,
    ast.AugAssign: _augment,
    ast.If: _if,
    ast.While: _while,
    ast.For: _for,
    ast.Break: lambda f, node: flow.leave(BREAK, f.env),
    ast.Continue: lambda f, node: flow.leave(CONTINUE, f.env),
    ast.Return: _return,
    ast.Assert: _assert,
    ast.Raise: _raise,
    ast.Nonlocal: _nonlocal,
    ast.Pass: lambda f, node: None,
    ast.Expr: _expression,
    ast.FunctionDef: _def,
    ast.Delete: _delete,
    ast.Import: _import,
    ast.ImportFrom: _import,
}
