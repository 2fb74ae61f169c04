"""Lists that grow and shrink, of numbers or of tuples of them.

Note [Lists]. Such a list is a `Stack`: an array for each number in an item, and one that holds the count. So
its changes are stores, which every name for it sees, and names for it meet as those of arrays do.

Other lists stay Python's, so the syntax of a function tells which of its lists may change: see `sites`. What
their items are is learnt from what is put into them and from the lists that they meet, and the kernel is
traced again when that is news. Each copy that inlining or unrolling makes of a site learns for itself.
"""

import ast
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import jax

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, ndarrays
from loopax._src.frontend.arrays import indices, lazy, overlap
from loopax._src.frontend.context import UNBOUNDED, Context
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.promotion import held, kind_of, unify
from loopax._src.frontend.source import Definition
from loopax._src.frontend.values import Items, Num, Stack, Unreachable, describe, is_number

_CHANGES = ("append", "pop", "extend", "clear", "insert", "remove", "reverse", "sort")
HEAP_FUNCTIONS = ("heapify", "heappush", "heappop", "heapreplace", "heappushpop")
_MAKERS = ("list", "List", "empty_list", "sorted")


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _bindings(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name) and value is not None:
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _bindings(*pair)


def _is_new(node: ast.expr) -> bool:
    is_maker = isinstance(node, ast.Call) and _called(node) in _MAKERS
    is_slice = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)
    return is_maker or is_slice or isinstance(node, ast.List | ast.ListComp | ast.BinOp)


@functools.lru_cache(maxsize=256)
def sites(definition: Definition) -> set[ast.AST]:
    """The expressions whose new lists may change."""
    bound: list[tuple[str, ast.expr]] = []
    changed: list[ast.expr] = []
    lent: list[ast.expr] = []  # to a call that is made for its effect
    for node in ast.walk(definition):
        match node:
            case ast.Assign():
                bound += (pair for target in node.targets for pair in _bindings(target, node.value))
            case ast.AnnAssign():
                bound += _bindings(node.target, node.value)
            case ast.Call() if _called(node) in HEAP_FUNCTIONS:
                changed += node.args[:1]
            case ast.Call(func=ast.Attribute(value=owner)) if _called(node) in _CHANGES:
                changed.append(owner)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                changed.append(node.value)
            case ast.AugAssign(op=ast.Add()):
                changed.append(node.target)
            case ast.Expr(value=ast.Call(args=args)):
                lent += args
    groups = {name: {name} for name, _ in bound}
    for name, value in bound:
        if isinstance(value, ast.Name) and value.id in groups:
            joined = groups[name] | groups[value.id]
            groups.update(dict.fromkeys(joined, joined))
    empty = {name for name, x in bound if getattr(x, "elts", getattr(x, "args", None)) == [] and _is_new(x)}
    names = {x.id for x in changed if isinstance(x, ast.Name)}
    names |= {x.id for x in lent if isinstance(x, ast.Name)} & empty
    return {value for name, value in bound if _is_new(value) and groups[name] & names}


def new(cx: Context, place: Hashable, given: list[Any], dtype: Any = None) -> Any:
    """A stack with these items, or the list itself if a stack cannot hold them."""
    if not all(_is_item(cx, x) for x in given):
        return given
    site = cx.guesses.next_site(cx.hints, place)
    items = functools.reduce(functools.partial(_holding, cx), given, cx.hints.lists.get(site, Items(site)))
    items = items if dtype is None else _holding(cx, items, Num(ir.Const(dtype, 0)))
    columns = tuple(lazy.growing(cx, kind.dtype) for kind in items.kinds)
    stack = Stack(lazy.new(cx, cx.index, (1,)), columns, _learnt(cx, items))
    lazy.write(cx, stack.count, [0], indices.value(cx, len(given)))
    for column in columns:
        lazy.reserve(cx, column, len(given))
    for k, x in enumerate(given):
        cx.step()
        _put(cx, stack, indices.value(cx, k), x)
    return stack


def meet(cx: Context, one: Stack, two: Stack) -> None:
    """Two lists meet in one name, so each must hold the items of both."""
    known = [stack.items for stack in (one, two) if stack.items.tree is not None]
    if one.items == two.items or known[0].tree != known[-1].tree:
        return
    kinds = tuple(
        unify(cx, *both).without_span() for both in zip(known[0].kinds, known[-1].kinds, strict=True)
    )
    joined = {x.items.site: Items(x.items.site, kinds, known[0].tree) for x in (one, two)}
    if any(cx.hints.lists.get(site) != items for site, items in joined.items()):
        cx.hints.lists.update(joined)
        raise Retrace


def require_stack(cx: Context, site: Hashable) -> NoReturn:
    """The list that is being made has a run-time length."""
    cx.hints.lists[site] = Items(site)
    raise Retrace


def repeated(cx: Context, given: list[Any], times: Num) -> Stack:
    """`given * times`"""
    stack = new(cx, cx.b.location, [])

    def add(_: ir.Value) -> None:
        for x in given:
            append(cx, stack, x)

    with cx.repeating(UNBOUNDED):
        cx.b.repeat(times.value, add)
    return stack


def _is_item(cx: Context, x: Any) -> bool:
    leaves = jax.tree.leaves(_lifted(cx, x), lambda z: z is None or isinstance(z, list | dict))
    return bool(leaves) and all(map(is_number, leaves))


def _lifted(cx: Context, x: Any) -> Any:
    return jax.tree.map(cx.lift, x)


def _holding(cx: Context, items: Items, x: Any) -> Items:
    """`items`, widened to hold `x` too."""
    leaves, tree = jax.tree.flatten(_lifted(cx, x))
    if not _is_item(cx, x) or (items.kinds and items.tree != tree):
        raise KernelError(
            f"This list cannot hold {describe(x)}: one that changes holds numbers, or like tuples of them.",
            "Keep rows in a local array, as from np.zeros((n, m)), and a count beside it.",
        )
    for part in classes.within(x):
        if any(classes.own_method(type(part), f"__{name}__") for name in ("eq", "lt", "gt")):
            raise KernelError(
                f"A list that changes cannot hold a `{type(part).__name__}`, "
                "which has comparisons of its own.",
                "Put plain tuples in it, with the key to order them by in front.",
            )
    kinds = [kind_of(cx, leaf) for leaf in leaves]
    kinds = [unify(cx, *both) for both in zip(items.kinds or kinds, kinds, strict=True)]
    return Items(items.site, tuple(kind.without_span() for kind in kinds), tree)


def _learnt(cx: Context, items: Items) -> Items:
    """Other lists of the site may exist already, so what is new about its items takes another trace."""
    if items != cx.hints.lists.get(items.site, Items(items.site)):
        cx.hints.lists[items.site] = items
        raise Retrace
    return items


def _count(cx: Context, stack: Stack) -> ir.Value:
    return lazy.read(cx, stack.count, [0])


def length(cx: Context, stack: Stack) -> Num:
    return ndarrays.size(cx, [ndarrays.stack_length(cx, stack)])


def _resize(cx: Context, stack: Stack, count: ir.Value) -> None:
    scope: ir.Scope | None = cx.b.scope
    while scope is not None:
        if any(overlap.may_alias(cx, stack.count.storage, other) for other in cx.iterated.get(scope, ())):
            raise KernelError(
                "This list changes its length while a `for` runs over it.", "Write `while i < len(...)`."
            )
        scope = scope.parent
    lazy.write(cx, stack.count, [0], count)


def _put(cx: Context, stack: Stack, position: ir.Value, x: Any) -> None:
    if (items := _holding(cx, stack.items, x)) != stack.items:
        if items.kinds == cx.hints.lists.get(items.site, stack.items).kinds:
            raise KernelError(f"This list cannot hold {describe(x)}.", "Give its items one dtype.")
        _learnt(cx, items)
    for column, leaf in zip(stack.columns, jax.tree.leaves(_lifted(cx, x)), strict=True):
        lazy.write(cx, column, [position], held(cx, leaf, column.dtype))


def _get(cx: Context, stack: Stack, position: ir.Value) -> Any:
    if stack.items.tree is None:  # nothing is ever put into it, so the check before this fails
        cx.b.check(ir.FALSE, ir.Failure("IndexError", ("this list is empty",)))
        raise Unreachable
    both = zip(stack.items.kinds, stack.columns, strict=True)
    return stack.items.tree.unflatten([kind.number(lazy.read(cx, a, [position])) for kind, a in both])


def read(cx: Context, stack: Stack, position: ir.Value) -> Any:
    """The item at a position that is in range."""
    return _get(cx, stack, cx.b.convert(position, cx.index))


def write(cx: Context, stack: Stack, position: ir.Value, x: Any) -> None:
    _put(cx, stack, cx.b.convert(position, cx.index), x)


def visit(cx: Context, stack: Stack, k: ir.Value | int) -> Any:
    """The item for one turn of a loop, whose count is fixed."""
    if not isinstance(k, int):
        cx.iterated.setdefault(cx.b.scope, []).append(stack.count.storage)
    return read(cx, stack, indices.value(cx, k))


def append(cx: Context, stack: Stack, x: Any, /) -> None:
    count = _count(cx, stack)
    for column in stack.columns:
        lazy.reserve(cx, column, cx.b.op("add", count, 1))
    _put(cx, stack, count, x)
    _resize(cx, stack, cx.b.op("add", count, 1))


def pop(cx: Context, stack: Stack, /) -> Any:
    count = _count(cx, stack)
    cx.b.check(cx.b.op("lt", 0, count), ir.Failure("IndexError", ("pop from empty list",)))
    _resize(cx, stack, last := cx.b.op("sub", count, 1))
    return _get(cx, stack, last)


def clear(cx: Context, stack: Stack, /) -> None:
    _resize(cx, stack, indices.value(cx, 0))
