"""Who reads a function: the frontend or JAX.

Note [Who reads a function]. The code decides, and nothing is tried. JAX traces its own functions and those of
its libraries. A function of the user's is *JAX code* if it names JAX, beyond `jax.random` and `jax.debug`,
and does no NumPy work: it gives no run-time value to NumPy or `math`, and stores to no element. Any other is
plain, and the frontend reads it as it does a kernel.

JAX code has JAX's meaning, and so has what it calls. JAX traces it in one piece, unless it takes a step that
no trace can show: a branch on a run-time value, a `print`, or a change that its caller would see. Then the
frontend follows its statements, and leaves the indexing of its arrays to JAX.
"""

from __future__ import annotations

import ast
import enum
import inspect
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, bytecode, classes, containers, heap, homes
from loopax._src.frontend.classes import ABSENT
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Generator, enclosing
from loopax._src.frontend.homes import Home
from loopax._src.frontend.source import Definition, Inlined, source_of
from loopax._src.frontend.values import Array, Dynamic, Maybe, Pointer, Stack, is_static


class Reader(enum.Enum):
    FRONTEND = enum.auto()
    JAX = enum.auto()
    STEPWISE = enum.auto()  # the frontend, with JAX's meaning


def choose(
    cx: Context, function: types.FunctionType, args: Sequence[Any], keywords: dict[str, Any]
) -> Reader:
    """The reader of an undecorated Python function, for a call with these arguments."""
    if homes.of(function) == Home.JAX:
        return Reader.JAX
    if (inner := with_source(function)) is not function:
        return choose(cx, inner, args, keywords) if isinstance(inner, types.FunctionType) else Reader.JAX
    is_called_by_jax = cx.reading is not None and cx.reading.is_jax
    if not (is_called_by_jax or _names_jax(function) or (args and _is_method_of_module(function, args[0]))):
        return Reader.FRONTEND
    if not (definition := _definition(function)):
        return Reader.JAX
    survey = _Survey(cx)
    survey.call(function, [survey.fact(x) for x in args], {k: survey.fact(x) for k, x in keywords.items()})
    if any(isinstance(node, _ONLY_PYTHON) for node in ast.walk(definition)):
        if survey.changes_a_local:
            raise KernelError(
                f"`{function.__name__}` changes an array that it is given, or returns a view of it. "
                "But it has "
                "`with`, `try` or `global`, so only JAX can trace it, and JAX works on a copy.",
                "Write `a = a + b` and return the new array, or move that statement out of the function.",
            )
        return Reader.JAX
    return (
        Reader.FRONTEND if survey.does_numpy_work else Reader.STEPWISE if survey.takes_steps else Reader.JAX
    )


_ONLY_PYTHON = ast.With | ast.Try | ast.Global | ast.ClassDef


def with_source(function: Any) -> Any:
    """`function`, without the wrappers that type checkers put around it."""
    is_checker = homes.is_in(homes.module_name(function), "jaxtyping", "typeguard")
    is_wrapper = hasattr(function, "__wrapped__") and (is_checker or not _definition(function))
    return inspect.unwrap(function) if is_wrapper else function


def _definition(function: types.FunctionType) -> Definition | None:
    try:
        return source_of(function).definition
    except KernelError:  # JAX needs no source
        return None


def _names_jax(function: types.FunctionType) -> bool:
    named = bytecode.named_by(function)
    return (
        "at" in named.attributes
        or any(map(_is_jaxs, named.values))
        or any(map(_is_jax_module, named.imports))
    )


def _is_jax_module(name: str) -> bool:
    """Every kernel draws and prints through JAX, so those modules say nothing of the code around them."""
    public = ".".join(part for part in name.split(".") if not part.startswith("_"))
    neutral = ("loopax", "jax.random", "jax.prng", "jax.debug", "jax.debugging")
    return homes.of_module(name) == Home.JAX and not homes.is_in(public, *neutral)


def _is_jaxs(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    # What `jax.jit` makes of a function has that function's module.
    return _is_jax_module(x.__name__ if inspect.ismodule(x) else str(getattr(x, "__module__", "")))


def _is_method_of_module(function: types.FunctionType, owner: Any) -> bool:
    cls = type(owner)
    found = inspect.unwrap(classes.lookup(cls, function.__name__))
    return found is function and not isinstance(owner, Dynamic) and homes.derives_from_jax(cls)


@dataclass(frozen=True)
class _Fact:
    """What an expression may be."""

    is_run_time: bool = False
    is_numpys: bool = False  # an array that `+=` would change for other names too
    is_local: bool = False  # and one that the kernel can write to
    is_container: bool = False
    value: Any = ABSENT

    def __or__(self, other: _Fact) -> _Fact:
        return _Fact(
            self.is_run_time or other.is_run_time,
            self.is_numpys or other.is_numpys,
            self.is_local or other.is_local,
            self.is_container and other.is_container,
            self.value if self.value is other.value else ABSENT,
        )

    def part(self) -> _Fact:
        return replace(self, is_container=False, value=ABSENT)


def _any_of(facts: Sequence[_Fact]) -> _Fact:
    total = _Fact()
    for fact in facts:
        total |= fact
    return total


def _new_from(facts: Sequence[_Fact]) -> _Fact:
    return _Fact(any(fact.is_run_time for fact in facts))


_FACTS = ("shape", "ndim", "size", "dtype", "itemsize")
_ASKS_FOR_FACTS = (
    *(len, isinstance, hasattr, type, callable, jax.typeof, jax.eval_shape, jax.tree.structure),
    *(
        getattr(xp, name)
        for xp in (np, jnp)
        for name in ["shape", "ndim", "size", "finfo", "iinfo", "result_type"]
    ),
    *(jnp.iscomplexobj, jnp.isrealobj, jnp.isscalar),
)
_NEEDS_VALUES = (range, int, float, bool, complex, min, max, any, all, sorted)
_GATHERS = (tuple, list, dict, zip, enumerate, reversed)
_VIEWS = ("reshape", "ravel", "transpose", "swapaxes", "squeeze", "items", "values", "get")
_CHANGES = ("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update", "setdefault")
_DEEPEST = 16  # calls inside one another


def _among(x: Any, functions: Sequence[Any]) -> bool:
    return any(x is function for function in functions)


class _Survey:
    """Follows run-time values through the syntax of a function, and of those that it calls by name."""

    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.does_numpy_work = self.takes_steps = self.changes_a_local = False
        self.depth = 0
        self.results: dict[Any, _Fact] = {}

    def fact(self, x: Any) -> _Fact:
        if containers.is_fixed(x):
            return self.fact(containers.plain(self.cx, x))
        if isinstance(x, heap.Instance | Pointer | Stack | Maybe | Generator):
            self.step(not isinstance(x, heap.Instance) or hasattr(x.cls, "stands_for"))
            return _Fact(True, True, True, value=x)
        arrays = [z for z in classes.within(x) if isinstance(z, Array)]
        is_local = any(a.access.may_change for a in arrays)
        is_numpys = is_local or aliases.is_numpys(self.cx, arrays)
        return _Fact(not is_static(x), is_numpys, is_local, isinstance(x, tuple | list | dict), x)

    def call(
        self, function: types.FunctionType, args: Sequence[_Fact], keywords: Mapping[str, _Fact]
    ) -> _Fact:
        key = (function, *((fact.part(), id(fact.value)) for fact in (*args, *keywords.values())), *keywords)
        if key not in self.results:
            self.results[key] = _new_from([*args, *keywords.values()])  # for a recursion
            self.results[key] = _Body(self, function, {}).run(source_of(function).definition, args, keywords)
        return self.results[key]

    def step(self, is_needed: bool = True) -> None:
        self.takes_steps |= is_needed

    def numpy_work(self) -> None:
        """What a callee does is its own meaning, but the frontend must get to it."""
        self.does_numpy_work |= self.depth == 1
        self.step()


class _Body(ast.NodeVisitor):
    """One call. A visit to an expression gives its `_Fact`."""

    def __init__(self, survey: _Survey, function: types.FunctionType, env: dict[str, _Fact]) -> None:
        self.survey, self.function, self.env = survey, function, env
        self.result = _Fact()

    def run(self, definition: Definition, args: Sequence[_Fact], keywords: Mapping[str, _Fact]) -> _Fact:
        spec, survey = definition.args, self.survey
        names = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        self.env |= {arg.arg: _Fact() for arg in ast.walk(spec) if isinstance(arg, ast.arg)}
        self.env |= dict(zip(names, args, strict=False)) | {
            k: x for k, x in keywords.items() if k in self.env
        }
        for rest, given in ((spec.vararg, args[len(names) :]), (spec.kwarg, list(keywords.values()))):
            if rest:
                self.env[rest.arg] = replace(_any_of(given), is_container=True)
        if survey.depth >= _DEEPEST:
            return _new_from(args)
        survey.depth += 1
        if isinstance(definition, ast.Lambda):
            self.returns(definition.body)
        else:
            self.visit_all(definition.body)
        survey.depth -= 1
        return self.result

    def visit_all(self, nodes: Sequence[ast.AST]) -> list[_Fact]:
        return [self.visit(node) for node in nodes]

    def generic_visit(self, node: ast.AST) -> _Fact:
        return _new_from(self.visit_all(list(ast.iter_child_nodes(node))))

    def maybe(self, *nodes: ast.AST) -> list[_Fact]:
        """Visits what may not run."""
        before, facts = dict(self.env), self.visit_all(nodes)
        self.env |= {name: fact | self.env.get(name, fact) for name, fact in before.items()}
        return facts

    def test(self, node: ast.expr) -> _Fact:
        fact = self.visit(node)
        self.survey.step(fact.is_run_time and not fact.is_container)
        return fact

    def returns(self, node: ast.expr) -> None:
        fact = self.visit(node)
        self.result |= fact
        if fact.is_local and self.survey.depth == 1:
            self.survey.takes_steps = self.survey.changes_a_local = True

    def bind(self, target: ast.expr, fact: _Fact) -> None:
        match target:
            case ast.Name(id=name):
                self.env[name] = fact
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                given = fact.value if isinstance(fact.value, tuple | list) else ()
                for k, part in enumerate(parts):
                    self.bind(part, self.survey.fact(given[k]) if len(given) == len(parts) else fact.part())
            case ast.Starred(value=inner):
                self.bind(inner, replace(fact.part(), is_container=True))
            case ast.Attribute(value=owner):
                held = self.visit(owner)
                self.survey.step(held.value is not ABSENT and classes.is_plain(heap.class_of(held.value)))
            case ast.Subscript(value=owner, slice=key):
                held = self.visit(owner)
                is_array = not held.is_container and not isinstance(getattr(key, "value", None), str)
                if is_array and (held | fact | self.visit(key)).is_run_time:
                    self.survey.numpy_work()
                    self.survey.changes_a_local |= held.is_local
                self.survey.step(held.is_container and held.value is not ABSENT)
                self.put(owner, fact)

    def put(self, container: ast.expr, fact: _Fact) -> None:
        if isinstance(container, ast.Name) and (held := self.env.get(container.id)):
            self.env[container.id] = replace(held | fact, is_container=held.is_container, value=ABSENT)

    def iterate(self, target: ast.expr, iterable: ast.expr) -> None:
        item, callee = self.visit(iterable).part(), getattr(iterable, "func", None)
        is_numbered = getattr(callee, "id", None) == "enumerate" or getattr(callee, "attr", None) == "items"
        if is_numbered and isinstance(target, ast.Tuple) and len(target.elts) == 2:
            self.bind(target.elts[0], _Fact())
            target = target.elts[1]
        self.bind(target, item)

    # Statements

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> _Fact:
        fact = self.visit(node.value) if node.value else _Fact()
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self.bind(target, fact)
        return fact

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> _Fact:
        old, value = self.visit(node.target), self.visit(node.value)
        if old.is_numpys and not old.is_container and (old | value).is_run_time:
            self.survey.step()
            self.survey.changes_a_local |= old.is_local
        self.bind(node.target, replace(old, is_run_time=(old | value).is_run_time, value=ABSENT))
        return old

    def visit_Return(self, node: ast.Return) -> _Fact:
        if node.value:
            self.returns(node.value)
        return self.result

    def visit_If(self, node: ast.If | ast.While) -> _Fact:
        for _ in range(1 + isinstance(node, ast.While)):
            self.test(node.test)
            self.maybe(*node.body)
            self.maybe(*node.orelse)
        return _Fact()

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> _Fact:
        self.iterate(node.target, node.iter)
        self.maybe(*node.body, *node.body, *node.orelse)  # twice, for what one turn hands to the next
        return _Fact()

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> _Fact:
        self.survey.step(self.survey.depth == 1)
        self.result |= replace(self.visit(node.value), is_container=True) if node.value else _Fact()
        return _Fact()

    visit_YieldFrom = visit_Yield

    def visit_Assert(self, node: ast.Assert) -> _Fact:
        return self.test(node.test)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> _Fact:
        self.env[node.name] = _Fact(value=ABSENT if node.decorator_list else node)
        return _Fact()

    # Expressions

    def visit_Lambda(self, node: ast.Lambda) -> _Fact:
        return _Fact(value=node)

    def visit_Name(self, node: ast.Name) -> _Fact:
        if node.id in self.env:
            return self.env[node.id]
        try:
            value = enclosing(self.function, node.id)
        except KernelError:
            return _Fact()
        return _Fact(
            isinstance(value, jax.core.Tracer), is_container=isinstance(value, list | dict), value=value
        )

    def visit_Attribute(self, node: ast.Attribute) -> _Fact:
        owner = self.visit(node.value)
        found = self.peek(owner.value, node.attr)
        if found is not ABSENT:
            return self.survey.fact(found) if owner.is_run_time else _Fact(value=found)
        return _Fact() if node.attr in _FACTS else _new_from([owner]) if node.attr == "at" else owner.part()

    def peek(self, owner: Any, name: str) -> Any:
        """An attribute that takes no code to find."""
        if inspect.ismodule(owner):
            return getattr(owner, name, ABSENT)
        if owner is ABSENT or (isinstance(owner, Dynamic) and not isinstance(owner, heap.Instance)):
            return ABSENT
        if name in getattr(type(owner), "_fields", ()) and isinstance(owner, tuple):
            return getattr(owner, name)
        method = classes.lookup(heap.class_of(owner), name)
        found = types.MethodType(method, owner) if inspect.isfunction(method) else ABSENT
        return found if isinstance(owner, type) else heap.fields(self.survey.cx, owner).get(name, found)

    def visit_Subscript(self, node: ast.Subscript) -> _Fact:
        held, key = self.visit(node.value), self.visit(node.slice)
        if (
            isinstance(held.value, dict)
            and isinstance(node.slice, ast.Constant)
            and node.slice.value in held.value
        ):
            return self.survey.fact(held.value[node.slice.value])
        self.survey.step(key.is_run_time and (held.is_container or isinstance(node.slice, ast.Slice)))
        self.survey.step(key.is_run_time and isinstance(held.value, np.ndarray))
        part = replace(held.part(), is_container=held.is_container and isinstance(node.slice, ast.Slice))
        return replace(part, is_run_time=held.is_run_time or key.is_run_time)

    def visit_Tuple(self, node: ast.Tuple | ast.List | ast.Dict) -> _Fact:
        parts = node.values if isinstance(node, ast.Dict) else node.elts
        return replace(_any_of(self.visit_all(parts)), is_container=True)

    visit_List = visit_Dict = visit_Tuple

    def visit_Starred(self, node: ast.Starred) -> _Fact:
        return self.visit(node.value).part()

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> _Fact:
        outer = dict(self.env)
        for clause in node.generators:
            self.iterate(clause.target, clause.iter)
            for test in clause.ifs:
                self.test(test)
        fact = self.visit(node.value if isinstance(node, ast.DictComp) else node.elt)
        self.env = outer
        return replace(fact, is_container=True, value=ABSENT)

    visit_GeneratorExp = visit_DictComp = visit_ListComp

    def visit_IfExp(self, node: ast.IfExp) -> _Fact:
        self.test(node.test)
        return _any_of(self.maybe(node.body, node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> _Fact:
        return _any_of([*map(self.test, node.values[:-1]), self.visit(node.values[-1])])

    def visit_BinOp(self, node: ast.expr) -> _Fact:
        rights = []
        while isinstance(node, ast.BinOp):  # a printed formula can be deeper than Python's stack
            rights.append(node.right)
            node = node.left
        facts = self.visit_all([node, *reversed(rights)])
        is_joined = any(fact.is_container for fact in facts)
        return replace(_any_of(facts), is_container=True) if is_joined else _new_from(facts)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> _Fact:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        self.test(node.operand)
        return _Fact()

    def visit_Compare(self, node: ast.Compare) -> _Fact:
        sides = [node.left, *node.comparators]
        fact = _new_from(self.visit_all(sides))
        has_text = any(isinstance(side, ast.Constant) and isinstance(side.value, str) for side in sides)
        if has_text or isinstance(node.ops[0], ast.Is | ast.IsNot):
            return _Fact()
        self.survey.step(fact.is_run_time and len(node.ops) > 1)
        return fact

    def visit_Call(self, node: ast.Call) -> _Fact:
        survey, target = self.survey, self.visit(node.func)
        args, words = (
            self.visit_all(node.args),
            {word.arg or "": self.visit(word.value) for word in node.keywords},
        )
        callee, given = target.value, _any_of([*args, *words.values()])
        if isinstance(callee, types.MethodType):
            args, callee = [survey.fact(callee.__self__), *args], callee.__func__
        if _among(callee, _ASKS_FOR_FACTS):
            return _Fact()
        if _among(callee, _GATHERS):
            return replace(given, is_container=True)
        survey.step(callee is print or (given.is_run_time and _among(callee, _NEEDS_VALUES)))
        survey.step(given.is_local and isinstance(callee, Inlined))
        if isinstance(callee, ast.Lambda | ast.FunctionDef):
            return _Body(survey, self.function, dict(self.env)).run(callee, args, words)
        if _is_followed(callee):
            return survey.call(callee, args, words)
        if callable(callee) and homes.is_in(
            homes.module_name(callee), "numpy", "scipy", "numba", "math", "cmath"
        ):
            if given.is_run_time:
                survey.numpy_work()
            return _Fact(given.is_run_time, is_numpys=True)
        if isinstance(node.func, ast.Attribute) and callee is ABSENT:
            return self.method(node.func, given)
        return _new_from([target, given])

    def method(self, node: ast.Attribute, given: _Fact) -> _Fact:
        owner = self.visit(node.value)
        if owner.is_container:
            self.survey.step(owner.value is not ABSENT and node.attr in _CHANGES)
            self.put(node.value, given)
        elif owner.is_run_time and node.attr in ("fill", "item", "tolist"):
            self.survey.step()
        if node.attr in ("keys", *_VIEWS):
            return _Fact() if node.attr == "keys" else owner.part()
        return _new_from([owner, given])


def _is_followed(callee: Any) -> bool:
    return (
        isinstance(callee, types.FunctionType) and homes.of(callee) == Home.USER and bool(_definition(callee))
    )
