"""Evaluates expressions. The walker only walks: types and loops are made elsewhere."""

import ast
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base.dtypes import BOOL
from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    attributes,
    calls,
    comprehensions,
    containers,
    flow,
    fusing,
    indexing,
    iteration,
    listed,
    numba_types,
    operators,
    protocols,
    statements,
    traced,
    updates,
)
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.flow import NEXT, VALUE
from loopax._src.frontend.frame import Closure, Frame, Generator
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.library import standard
from loopax._src.frontend.source import Definition
from loopax._src.frontend.stdlib import sequences
from loopax._src.frontend.values import (
    DEAD,
    Access,
    Array,
    Dynamic,
    Maybe,
    Member,
    Message,
    Num,
    Opaque,
    Pair,
    Storage,
    Unreachable,
    Unset,
    Word,
    describe,
    is_static,
)

BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_ORDER = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_INSTEAD = dict.fromkeys((ast.Yield, ast.YieldFrom), "Write `yield` as a statement, without using its value.")


def evaluate(f: Frame, node: ast.expr, used: bool = True) -> Any:
    """The value of `node`. Only one that is `used` needs to be the same kind of thing on every path."""
    cx = f.cx
    with f.at(node):
        cx.step()
        if type(node) not in _RULES:
            raise statements.unsupported(node, _INSTEAD)
        mark = len(cx.pending)
        value = _RULES[type(node)](f, node)
        if isinstance(value, iteration.Iteration) and value.once:
            cx.generators.append(value := Generator(None, value, cx.guesses, cx.pending[mark:]))
        value = _finished(f, node, _usable(cx, value) if used else value)
        cx.pending[mark:] = [value]
        return value


def _finished(f: Frame, node: ast.expr, value: Any) -> Any:
    cx = f.cx
    if isinstance(value, Opaque) and value.scope is None:
        value.scope = cx.b.scope
    value = cx.lift(value)
    if isinstance(value, Array) and value.access != Access.MUTABLE:
        _note_origin(f, node, value.storage)
    return value


def _usable(cx: Context, value: Any) -> Any:
    if isinstance(value, Unset):
        cx.hints.require(Holding.STORED, value.sites)
        raise KernelError(f"The result {value.problem}", value.fix, value.location)
    return value


def _note_origin(f: Frame, node: ast.expr, storage: Storage) -> None:
    """The first words that name a read-only array are where the user must copy it, to write to it."""
    if storage.copy_statement is None and isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        text = ast.unparse(node)
        storage.copy_statement = f"{text if text in f.local_names else 'mine'} = {text}.copy()"


def condition(f: Frame, node: ast.expr) -> ir.Value:
    """The truth of `node`. Only that matters here, so the operands of `and` and `or` may differ in type."""
    if isinstance(node, ast.BoolOp):
        steps = [functools.partial(condition, f, value) for value in node.values]
        return connect(f, steps, isinstance(node.op, ast.And))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return f.cx.b.op("not", condition(f, node.operand))
    with f.at(node):
        mark, truth = len(f.cx.pending), operators.truth(f.cx, evaluate(f, node))
    del f.cx.pending[mark:]
    return truth


def _choose(f: Frame, c: ir.Value, then: Callable[[], Any], other: Callable[[], Any]) -> Any:
    """`flow.choose`, where the arms may assign variables, by `:=` or by calling an inner function."""
    f = f.cx.frames[-1]  # that of a comprehension has nothing that they could assign
    env, scope = f.env, f.scope
    if isinstance(c, ir.Const) or scope is not f.cx.b.scope:
        return flow.choose(f.cx, c, then, other)

    def arm(run: Callable[[], Any], env: flow.Env) -> flow.State:
        f.enter(env)
        return {NEXT: {VALUE: run()} | env}

    try:
        state = flow.branch(f.cx, c, env, functools.partial(arm, then), functools.partial(arm, other))
    finally:
        f.enter(env)
    if not state:
        raise Unreachable
    env.update(state[NEXT])
    return env.pop(VALUE)


def _named(f: Frame, node: ast.NamedExpr) -> Any:
    value = evaluate(f, node.value)
    if node.target.id in f.local_names:
        f.check_assignable([node.target.id])
    statements.assign(f, node.target, value)
    return f.lookup(node.target.id)


def _attribute(f: Frame, node: ast.Attribute) -> Any:
    owner = evaluate(f, node.value)
    if node.attr == "value" and isinstance(owner, Num) and owner.weak:  # a member of an IntEnum
        return owner
    return attributes.get(f.cx, owner, node.attr)


def connect(f: Frame, steps: Sequence[Callable[[], ir.Value]], conjunction: bool) -> ir.Value:
    result = steps[0]()
    for step in steps[1:]:
        arms = [lambda step=step: Num(step()), lambda: Num(ir.Const(BOOL, not conjunction))]
        result = _choose(f, result, *(arms if conjunction else arms[::-1])).value
    return result


def _bool(value: ir.Value) -> Num | bool:
    return value.value if isinstance(value, ir.Const) else Num(value, weak=True)


def _deciding(x: Any, conjunction: bool) -> Any:
    """`x`, where it ends a chain. A bool then has a known value, which range analysis can use."""
    x = x.value if isinstance(x, Maybe) and not conjunction else x
    is_bool = isinstance(x, Num) and x.dtype == BOOL
    return Num(ir.Const(BOOL, not conjunction), x.weak) if is_bool else x


def _short_circuit(f: Frame, first: Any, rest: Callable[[], Any], conjunction: bool) -> Any:
    if isinstance(first, Unset):
        return first
    arms = [rest, lambda: _deciding(first, conjunction)]
    return _choose(f, operators.truth(f.cx, first), *(arms if conjunction else arms[::-1]))


def _bool_op(f: Frame, node: ast.BoolOp) -> Any:
    result = evaluate(f, node.values[0])
    for value in node.values[1:]:
        result = _short_circuit(
            f, result, functools.partial(evaluate, f, value), isinstance(node.op, ast.And)
        )
    return result


def _compare(f: Frame, node: ast.Compare) -> Any:
    if len(node.ops) == 1 and type(node.ops[0]) in _ORDER:
        return _relation(f, node.ops[0], evaluate(f, node.left), evaluate(f, node.comparators[0]))

    def link(op: ast.cmpop, operand: ast.expr, env: flow.Env) -> flow.State:
        right = evaluate(f, operand)
        left = DEAD if operand is node.comparators[-1] else right
        return {NEXT: {VALUE: _relation(f, op, env["left"], right), "left": left}}

    # The links of a chain follow one another and do not nest, so it may have any length.
    first, *rest = (functools.partial(link, *pair) for pair in zip(node.ops, node.comparators, strict=True))
    env = first({"left": evaluate(f, node.left)})[NEXT]
    for step in rest:
        if isinstance(env[VALUE], Unset):
            break
        ended = {NEXT: {VALUE: _deciding(env[VALUE], True), "left": DEAD}}
        state = flow.branch(f.cx, operators.truth(f.cx, env[VALUE]), env, step, lambda _, s=ended: s)
        if not state:
            raise Unreachable
        env = state[NEXT]
    return env[VALUE]


def _relation(f: Frame, op: ast.cmpop, x: Any, y: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        same = _is(f.cx, x, y)
        return _bool(same if isinstance(op, ast.Is) else f.cx.b.op("not", same))
    if isinstance(op, ast.In | ast.NotIn):
        found = operators.contains(f.cx, y, x)
        return _bool(found if isinstance(op, ast.In) else f.cx.b.op("not", found))
    return operators.binary(f.cx, _ORDER[type(op)], x, y)


def _is(cx: Context, x: Any, y: Any) -> ir.Value:
    if Maybe in (type(x), type(y)):
        x, y = (x, y) if isinstance(x, Maybe) else (y, x)
        if y is None:
            return cx.b.op("not", x.flag.value)
        return flow.choose(
            cx, x.flag.value, lambda: Num(_is(cx, x.value, y)), lambda: Num(_is(cx, None, y))
        ).value
    members = [isinstance(z, Member | enum.Enum) for z in (x, y)]
    is_int_enum = any(members) and all(isinstance(z, Num | int) for z in (x, y))  # which merges as a number
    are_bools = all(isinstance(z, bool) or (isinstance(z, Num) and z.dtype == BOOL) for z in (x, y))
    are_pythons = cx.numba or all(not isinstance(z, Num) or z.weak for z in (x, y))
    if not is_static((x, y)) and (all(members) or is_int_enum or (are_bools and are_pythons)):
        return operators.truth(cx, operators.binary(cx, "eq", x, y))
    could_be_one = all(isinstance(z, Num | Array | Pair | int | float) for z in (x, y))
    if could_be_one and not is_static((x, y)):
        raise KernelError("`is` can compare a run-time value only with None.", "Use `==`.")
    return operators.truth(cx, protocols.is_same(cx, x, y))


def _arithmetic_operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    return [node.operand] if isinstance(node, ast.UnaryOp) and type(node.op) in _UNARY else []


def term(f: Frame, node: ast.expr) -> Any:
    """`evaluate`, for what `+=` or `-=` takes. A product may come as a `Term`."""
    if not isinstance(node, ast.BinOp):
        return evaluate(f, node)
    with f.at(node):
        return _finished(f, node, _arithmetic(f, node, is_term=True))


def _arithmetic(f: Frame, root: ast.BinOp | ast.UnaryOp, is_term: bool = False) -> Any:
    """A tree of operators, on a stack of its own: a printed formula can be deeper than Python's stack."""
    order: list[Any] = []  # the nodes, last first
    pending: list[ast.expr] = [root]
    while pending:
        order.append(pending.pop())
        pending += _arithmetic_operands(order[-1])
    cx = f.cx
    sums = [node for node in order if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)]
    terms = {part for node in sums for part in (node.left, node.right)} | ({root} if is_term else set())
    values: dict[ast.expr, Any] = {}
    fused: set[ast.expr] = set()  # the operators that give arrays
    inputs: list[Any] = []  # of those, apart from one another's results
    for node in reversed(order):
        if not (parts := _arithmetic_operands(node)):
            if not isinstance(node, ast.Name | ast.Constant):  # it may write to an array
                waiting = {key: x for key, x in values.items() if isinstance(x, fusing.Term)}
                values |= {key: fusing.with_present_factors(cx, x) for key, x in waiting.items()}
            values[node] = evaluate(f, node)
            continue
        xs = [values.pop(part) for part in parts]
        with f.at(node):
            can_wait = node in terms and isinstance(node, ast.BinOp)
            value = fusing.term(cx, BINARY[type(node.op)], *xs) if can_wait else None
            if value is None:
                xs = [fusing.resolve(cx, x, partner) for x, partner in zip(xs, xs[::-1], strict=True)]
                value = cx.lift(_operate(f, node, xs))
            if isinstance(value, Array):
                inputs += [x for x, part in zip(xs, parts, strict=True) if part not in fused]
                fused.add(node)
            if node is not root:
                cx.step()
        values[node] = value
    is_compared = len(f.active) > 1 and isinstance(f.active[-2], ast.Compare)  # which Numba fuses with it
    return numba_types.narrow(cx, value, inputs) if cx.numba and not is_compared else value


def _operate(f: Frame, node: ast.BinOp | ast.UnaryOp, xs: Sequence[Any]) -> Any:
    cx, name = f.cx, (BINARY | _UNARY)[type(node.op)]
    xs = [x.given(cx.b) if isinstance(x, Maybe) else x for x in xs]
    if cx.numba and numba_types.takes(cx, name, *xs):
        return numba_types.operate(cx, name, *xs)
    if isinstance(node, ast.UnaryOp):
        return operators.unary(cx, name, *xs)
    return operators.binary(cx, name, *updates.operands(f, node, name, *xs))


def _unary(f: Frame, node: ast.UnaryOp) -> Any:
    return _bool(condition(f, node)) if isinstance(node.op, ast.Not) else _arithmetic(f, node)


def iterable(f: Frame, node: ast.expr) -> Any:
    return protocols.iterable(f.cx, evaluate(f, node))


def _items(f: Frame, nodes: Sequence[ast.expr], value_of: Callable[..., Any] = evaluate) -> Iterator[Any]:
    for node in nodes:
        if isinstance(node, ast.Starred):
            yield from iteration.unroll(f.cx, protocols.items(f.cx, evaluate(f, node.value)))
        else:
            yield value_of(f, node)


def _entries(f: Frame, keys: Iterable[Any], nodes: Sequence[ast.expr]) -> Iterator[tuple[Any, Any]]:
    """A key of `...` stands for `**node`."""
    for key, node in zip(keys, nodes, strict=True):
        value = evaluate(f, node)
        if key is not ...:
            yield key, value
        elif isinstance(table := containers.plain(f.cx, value), Dynamic):
            raise KernelError(f"`**` cannot take {describe(table)} with run-time keys.", "Use its `update`.")
        else:
            yield from run_static(dict, table).items()


def _dict(f: Frame, node: ast.Dict) -> Any:
    keys = (evaluate(f, key) if key else ... for key in node.keys)
    return standard.new_dict(f.cx, _entries(f, keys, node.values), node)


def _list(f: Frame, node: ast.List) -> Any:
    if any(isinstance(part, ast.Starred) for part in node.elts):
        parts = [
            evaluate(f, part.value) if isinstance(part, ast.Starred) else (evaluate(f, part),)
            for part in node.elts
        ]
        return calls.call(f.cx, sequences.joined, parts, {})
    return containers.made(f.cx, list(_items(f, node.elts)), node)


def _call(f: Frame, node: ast.Call, is_printed: bool = False) -> Any:
    callee = evaluate(f, node.func)
    makes_text = is_printed and _makes_text(callee)
    args = list(_items(f, node.args, _text if makes_text or callee is print else evaluate))
    keywords = dict(
        _entries(f, [word.arg or ... for word in node.keywords], [word.value for word in node.keywords])
    )
    if callee is super and not args:
        args = [
            f.lookup("__class__"),
            f.lookup((*f.definition.args.posonlyargs, *f.definition.args.args)[0].arg),
        ]
    if makes_text:
        return traced.Text(lambda args, keywords: callee(*args, **keywords), (args, keywords))
    writes, result = len(f.cx.writes), calls.call(f.cx, callee, args, keywords)
    listed.check_writes(f.cx, f.cx.writes[writes:], [result])
    return result


def closure(f: Frame, node: Definition) -> Closure:
    words = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    defaults = tuple(evaluate(f, default) for default in node.args.defaults)
    made = Closure(node, f, defaults, {word.arg: evaluate(f, default) for word, default in words if default})
    made.scope = f.cx.root if is_static((defaults, made.keyword_defaults)) else f.cx.b.scope
    f.adopt(made)
    return made


def _comprehension(f: Frame, node: comprehensions.Comprehension) -> Any:
    return comprehensions.evaluate(f, node)


def text_parts(f: Frame, node: ast.expr) -> list[Any]:
    """The pieces of a message: strings, and numbers that are known only at run time."""
    if isinstance(node, ast.JoinedStr):
        return [part for value in node.values for part in text_parts(f, value)]
    if not isinstance(node, ast.FormattedValue):
        value = evaluate(f, node)
        if isinstance(value, Message):
            return list(value.parts)
        return [value if isinstance(value, Num) else str(value) if is_static(value) else describe(value)]
    value = evaluate(f, node.value)
    if not is_static(value):
        return [value if isinstance(value, Num) else describe(value)]
    return [
        run_static(_field, value, node.conversion, evaluate(f, node.format_spec) if node.format_spec else "")
    ]


def _field(value: Any, conversion: int, spec: str) -> str:
    """One field of an f-string."""
    converters: dict[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
    return format(converters[conversion](value) if conversion in converters else value, spec)


def _makes_text(callee: Any) -> bool:
    is_method = isinstance(getattr(callee, "__self__", None), str) and callee.__name__ == "format"
    return is_method or any(callee is function for function in (str, repr, format))


def _text(f: Frame, node: ast.expr) -> Any:
    """An argument of `print`. The ways to make a string wait until it is printed, and so take any value."""
    with f.at(node):
        match node:
            case ast.JoinedStr():
                return traced.Text(lambda *parts: "".join(parts), [_text(f, part) for part in node.values])
            case ast.FormattedValue():
                value, spec = _text(f, node.value), _text(f, node.format_spec) if node.format_spec else ""
                return traced.Text(_field, (value, node.conversion, spec))
            case ast.BinOp():
                sides = [_text(f, node.left), _text(f, node.right)]
                if any(isinstance(x, str | Word | traced.Text) for x in sides):
                    return traced.Text(getattr(operator, BINARY[type(node.op)]), sides)
                return f.cx.lift(_operate(f, node, sides))
            case ast.Call():
                return f.cx.lift(_usable(f.cx, _call(f, node, is_printed=True)))
    return evaluate(f, node)


def _string(f: Frame, node: ast.JoinedStr) -> str | Message:
    parts = text_parts(f, node)
    return "".join(parts) if is_static(parts) else Message(parts)


def _slice(f: Frame, node: ast.Slice) -> slice:
    parts = [evaluate(f, part) if part else None for part in (node.lower, node.upper, node.step)]
    return slice(*(numba_types.index(f.cx, x) if f.cx.numba else x for x in parts))


def _subscript(f: Frame, node: ast.Subscript) -> Any:
    container, key = evaluate(f, node.value), evaluate(f, node.slice)
    if f.is_jax and indexing.is_left_to_jax(container, key):
        return traced.call(f.cx, operator.getitem, [container, key], {})
    return indexing.read(f.cx, container, key)


def _if_exp(f: Frame, node: ast.IfExp) -> Any:
    while (c := condition(f, node.test)) == ir.FALSE and isinstance(node.orelse, ast.IfExp):
        node = node.orelse
    return _choose(f, c, lambda: evaluate(f, node.body), lambda: evaluate(f, node.orelse))


_RULES: dict[type, Callable[[Frame, Any], Any]] = {
    ast.Constant: lambda f, node: node.value,
    ast.Name: lambda f, node: f.lookup(node.id),
    ast.Attribute: _attribute,
    ast.NamedExpr: _named,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.Tuple: lambda f, node: tuple(_items(f, node.elts)),
    ast.List: _list,
    ast.Set: lambda f, node: standard.new_set(f.cx, tuple(_items(f, node.elts)), tag=node),
    ast.Dict: _dict,
    **dict.fromkeys((ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp), _comprehension),
    ast.JoinedStr: _string,
    ast.BinOp: _arithmetic,
    ast.UnaryOp: _unary,
    ast.BoolOp: _bool_op,
    ast.Compare: _compare,
    ast.IfExp: _if_exp,
    ast.Call: _call,
    ast.Lambda: closure,
}
