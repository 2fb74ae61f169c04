"""Calls that are not inlined: each function of the IR is traced once, for the types that its calls pass.

Note [Recursion]. A function that calls itself is inlined for as long as static values may end that. Once it
is clear that they do not, or only after many copies, the kernel is traced again, and each call from outside
defines an `ir.Function`. Its parameters are found as a loop's carries are. What every call passes alike stays
what it is, static or not, and the body just refers to it. The rest merges into a `Template`. The first trace
does not know the result, so an inner call ends its path, and the other paths give the first guess.

Shared variables are passed in and returned, beside the arguments and the result. To containers the body is a
loop. An object that changes cannot be copied into a call or out of one, so if it differs, it lies in a pool.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, classes, heap, listed, meetings, merge, pools
from loopax._src.frontend.arrays import lazy, overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import MISSING, VALUE, Cell, Entry, Env, Frame, Generator, Key
from loopax._src.frontend.guesses import Holding, Retrace
from loopax._src.frontend.merge import Template
from loopax._src.frontend.promotion import Kind
from loopax._src.frontend.values import (
    DEAD,
    Array,
    Length,
    Num,
    Pointer,
    Stack,
    Storage,
    Unreachable,
    Unset,
    Walk,
    clock,
    is_number,
)

_MOST_PASSES = 50
_MOST_NESTED = 8  # functions of one definition inside one another, each for other types
_MOST_GROWTHS = 5  # of the structure of one value
_MOST_STEPS = 10_000  # of a recursion that static values alone steer
_MOST_STEPS_BY_DATA = 2000  # of one with branches at run time, that only a static count can end

Templates = dict[Key, Template]
Run = Callable[[Frame], Any]


def is_recursive(f: Frame, arguments: Env) -> bool:
    """Whether this call goes to a function of the IR. It traces again if that is news."""
    cx = f.cx
    if f.is_called or f.definition in cx.hints.recursive:
        return not f.is_called
    f.entry = Entry(cx.b.scope, cx.steps, list(arguments.values()))
    *copies, _ = (frame.entry for frame in cx.frames if frame.identity is f.identity and frame.entry)
    # An iterator cannot be passed, so if this is `sum`, say, the function that it calls is taken instead.
    if copies and not any(isinstance(x, Generator) for x in arguments.values()):
        copies[0].calls += 1
        if _is_endless(cx, copies, f.entry):
            cx.hints.recursive.add(f.definition)
            raise Retrace
    return False


def _is_endless(cx: Context, copies: Sequence[Entry], this: Entry) -> bool:
    """Whether static values will not end this recursion, or too late."""
    steps, is_deep = cx.steps - copies[0].steps, cx.b.scope.depth + len(cx.frames) > limits.MAX_DEPTH - 8
    if len(copies) >= limits.MAX_COPIES or (len(copies) > 1 and is_deep):
        return True  # before the general limits speak
    if cx.b.scope is copies[0].scope:
        return copies[0].calls > limits.MAX_COPIES and steps > _MOST_STEPS
    (xs, ys), trees = zip(*(jax.tree.flatten(z.arguments, _is_dict) for z in (copies[-1], this)), strict=True)
    differing = [z for pair in zip(xs, ys, strict=False) if not _is_alike(*pair) for z in pair]
    is_alike = trees[0] == trees[1] and all(map(is_number, differing))
    return copies[0].calls > limits.MAX_COPIES or (
        is_alike and (not differing or steps > _MOST_STEPS_BY_DATA)
    )


def _is_dict(x: Any) -> bool:
    return isinstance(x, dict)  # whose keys JAX would sort


def _is_alike(x: Any, y: Any) -> bool:
    """Whether a trace can tell them apart only by their dtypes."""
    if isinstance(x, Array) and isinstance(y, Array):
        pairs = itertools.zip_longest(x.shape, y.shape)
        return all(n == m or (isinstance(n, Length) and isinstance(m, Length)) for n, m in pairs)
    if isinstance(x, Num) and isinstance(y, Num):
        return x.value is y.value or not any(isinstance(z.value, ir.Const) for z in (x, y))
    return x is y or (isinstance(x, int | float) and type(x) is type(y) and x == y)


def call(f: Frame, arguments: Env, run: Run) -> Any:
    """`f` stands for the call, and holds the shared variables. `run` traces the body in a frame."""
    active = [function for function in f.cx.functions if function.frame.identity is f.identity]
    conflict = None
    for function in reversed(active):
        try:
            return function.call_again(f, arguments)
        except _Conflict as error:
            conflict = conflict or error
    if conflict and len(active) >= _MOST_NESTED:
        key, unset = conflict.args
        raise _refusal(f, f"`{key}`", unset)
    return _Function(f, arguments, run).define()


def _refusal(f: Frame, what: str, unset: Unset) -> KernelError:
    problem = unset.problem.replace("on one path", "in one call").replace("on another", "in another")
    return KernelError(
        f"`{f.name}` calls itself, and {what} {problem}", unset.fix.replace("on every path", "in every call")
    )


class _Conflict(Exception):
    """A variable, and why no one type holds what two calls have in it."""


class _Unsettled(Exception):
    """A function must be traced again, as a call has passed it more than it took."""


def _arrays(value: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(value) if isinstance(x, Array)]


class _Function:
    def __init__(self, f: Frame, arguments: Env, run: Run) -> None:
        self.cx, self.frame, self.run = f.cx, f, run
        self.given: Env = {**arguments, **f.shared_variables()}
        self.birth, self.path, self.pending = next(clock), f.cx.guesses.path, len(f.cx.pending)
        self.walks: dict[Any, Walk] = {}  # over lists, that are under way at some inner call
        self.takes: Templates = {key: merge.constant(x) for key, x in self.given.items()}
        self.gives: Templates | None = None
        self.growths, self.calls_itself = Counter[Key](), False
        # For Note [Aliases]: the older storages that may be passed, and one that stands for all the newer.
        self.passed: dict[Storage | None, None] = {}  # with None if that is not known
        self.newer: dict[Any, Storage] = {}
        # These belong to one trace of the body.
        self.name = ir.Value(dtypes.BOOL)
        self.scope = f.cx.b.scope
        self.start: Env = {}
        self.crossing: list[Storage] = []

    def define(self) -> Any:
        cx, b = self.cx, self.cx.b
        guesses, steps, location = cx.guesses.next_loop(b.location), cx.steps, b.location
        for _ in range(_MOST_PASSES):
            cx.steps, self.name, self.crossing = steps, ir.Value(dtypes.BOOL), []
            try:
                with cx.loop_pass(guesses) as self.scope, self._active():
                    if (yields := self._trace()) is not None:
                        break
            except _Unsettled as unsettled:
                if unsettled.args[0] is not self:
                    raise
        else:
            raise KernelError(
                f"The types that `{self.frame.name}` passes to itself do not settle.",
                "Give its arguments and its result the same dtypes in every call.",
            )
        args = self._fill(self.takes, self.given)
        b.emit(ir.Function(self.name, self.scope.finish(yields), self.calls_itself, location=location))
        return self._finish(self.frame, args, self.given)

    @contextmanager
    def _active(self) -> Iterator[None]:
        f, outer = self.frame, (self.frame.env, self.frame.scope)
        self.cx.functions.append(self)
        try:
            yield
        finally:
            self.cx.functions.pop()
            del self.cx.pending[self.pending :]
            f.env, f.scope = outer

    def _trace(self) -> list[ir.Value] | None:
        """What the body yields, unless it must be traced again."""
        cx, f, known = self.cx, self.frame, (len(self.passed), len(self.walks))
        writes, listings = len(cx.writes), len(cx.listings.sources)
        cx.pending += self.walks.values()
        pools.start(cx)
        self._note_passed(self.takes, self.given)
        self.start = self._build(self.takes, self.scope.param, self.given)
        cells: Env = {key: x for key, x in self.start.items() if isinstance(key, Cell)}
        f.enter(f.env | cells)
        arguments: Env = {key: x for key, x in self.start.items() if key not in cells}
        body = dataclasses.replace(f, env=arguments, active=[], closures=[], is_called=True)
        try:
            with cx.calling(body, cx.numba):
                end: Env = {VALUE: self.run(body), **{key: f.env.get(key, DEAD) for key in cells}}
                fields = [key for key in f.shared_variables() if not f.owns(key)]
        except Unreachable:
            raise KernelError(
                f"`{f.name}` never returns: every path raises, or calls it again.",
                "Give it a case that returns without calling it.",
            ) from None
        if isinstance(end[VALUE], Unset):
            cx.hints.require(Holding.STORED, end[VALUE].sites)
            raise KernelError(
                f"The result of `{f.name}` {end[VALUE].problem}", end[VALUE].fix, end[VALUE].location
            )
        old, inner = self.gives, {self.scope, *self.scope.defined}
        end = {key: x for key, x in end.items() if key == VALUE or key in (old or ()) or x is not cells[key]}
        end |= {key: MISSING for key in fields if key not in cells and key.birth < self.birth}

        def model(type_: ir.Type) -> ir.Value:
            inner.add(x := ir.Value(type_))
            return x

        before = cells | {key: template.build(cx, model) for key, template in old.items()} if old else end
        try:
            self.gives = self._merged(old or {}, before, end, inner)
        except _Conflict as conflict:
            raise _refusal(f, "its result", conflict.args[1]) from None
        self._note_passed(self.gives, end)
        self._find_older()
        if cx.listings.sources[listings:]:  # what an inner call writes comes later too
            older = [x for x in set(cx.writes[writes:]) if not overlap.is_new(x, self.birth + 1)]
            listed.check_writes(cx, older, [*self.start.values(), end[VALUE]], listings)
        return (
            self._fill(self.gives, end)
            if self.gives == old and known == (len(self.passed), len(self.walks))
            else None
        )

    def call_again(self, f: Frame, arguments: Env) -> Any:
        """A call from inside the function."""
        self.calls_itself = True
        shared = f.shared_variables()
        given: Env = {
            key: (shared if isinstance(key, Cell) else arguments).get(key, DEAD) for key in self.takes
        }
        takes = self._merged(self.takes, self.start, given, {self.scope, *self.scope.defined})
        if takes != self.takes:
            self.takes = takes
            raise _Unsettled(self)
        self._note_passed(takes, given)
        self.walks = {x.site: x for x in self.cx.pending[self.pending :] if isinstance(x, Walk)} | self.walks
        if self.gives is None:
            raise Unreachable
        args = self._fill(takes, given)
        self.cx.writes.append(lazy.ANYTHING)  # not all of its writes have been seen yet
        return self._finish(f, args, given)

    def _finish(self, f: Frame, args: Sequence[ir.Value], given: Env) -> Any:
        assert self.gives is not None
        outputs: list[ir.Value] = []

        def output(type_: ir.Type) -> ir.Value:
            outputs.append(ir.Value(type_))
            return outputs[-1]

        end = self._build(self.gives, output, given)
        self.cx.b.emit(ir.Call(self.name, tuple(args), tuple(outputs), location=self.cx.b.location))
        value = end.pop(VALUE)
        f.env.update(end)
        return value

    # Types

    def _merged(self, old: Templates, one: Env, two: Env, inner: Container[object]) -> Templates:
        """What holds both. A number that may differ starts as any variable does, so that its type settles."""
        cx, found = self.cx, {}
        for key, y in two.items():
            x, earlier = one.get(key, y), old.get(key)
            if earlier and x is y and _is_fixed(earlier):
                found[key] = earlier
                continue
            self._meet(x, y)
            found[key] = template = merge.template(cx, x, y, inner)
            if not (isinstance(key, Cell) or isinstance(x, Unset) or isinstance(y, Unset)):
                _require_one_type(cx, key, template)
            self.growths[key] += bool(earlier and template.tree.num_nodes > earlier.tree.num_nodes)
            if self.growths[key] > _MOST_GROWTHS:
                raise KernelError(
                    f"`{self.frame.name}` calls itself, and nests tuples as deep as its calls go.",
                    "Make the nodes objects of a class, or of a dataclass.",
                )
            if (_has_numbers(template) or key == VALUE) and not (earlier and _has_numbers(earlier)):
                variable = merge.guess(cx, template.build(cx, ir.Value) if x is y else x, None)
                if _has_numbers(variable):
                    found[key] = merge.template(cx, variable.build(cx, ir.Value), y, inner)
        return found

    def _meet(self, x: Any, y: Any) -> None:
        """Sees to it that the objects and the lists in `y` can cross to where `x` is."""
        cx = self.cx
        meetings.choose(cx, x, y)
        for z in classes.within(y):
            if isinstance(z, Stack | Pointer) and z.index is not None:
                pools.outlive(cx, z.family.root, self.path)
            elif isinstance(z, heap.Instance) and z.birth > self.birth:
                cx.hints.require(Holding.STORED, heap.sites_of(cx, z))
                raise KernelError(
                    f"`{self.frame.name}` calls itself, and passes on or returns {z.describe()} that it has "
                    "made, which cannot lie in memory.",
                    "Let it hold only numbers, arrays, lists and other such objects.",
                )

    def _fill(self, templates: Templates, values: Env) -> list[ir.Value]:
        return [
            x
            for key, template in templates.items()
            for x in template.fill(self.cx, values[key], lambda: ir.TRUE)
        ]

    # Aliases

    def _build(self, templates: Templates, fresh: Callable[[ir.Type], ir.Value], given: Env) -> Env:
        """An array with a slot may be any that is ever passed, or one that this call is `given`."""
        cx, start = self.cx, next(clock)
        built = {key: template.build(cx, fresh) for key, template in templates.items()}
        own = [a for x in given.values() for a in _arrays(jax.tree.map(cx.lifted, x))]
        walked = [a.storage for walk in self.walks.values() for a in _arrays(walk.container)]
        for a in _arrays(list(built.values())):
            if a.storage.birth > start:
                type_, more = a.storage.type, [*walked, *(z.storage for z in own if templates is self.gives)]
                newer = Storage(type_, self.scope, None, birth=self.birth)
                newer = self.newer.setdefault((type_.dtype, type_.kind), newer)
                a.storage.sources = None if None in self.passed else [*self.passed, newer, *more]
                if not a.access.may_change:
                    a.storage.origins = set(aliases.origins(cx, [z for z in own if z.dtype == a.dtype]))
        return built

    def _note_passed(self, templates: Templates, values: Env) -> None:
        for key, template in templates.items():
            if template.has_views:
                self.crossing += (a.storage for a in _arrays(jax.tree.map(self.cx.lift, values[key])))

    def _find_older(self) -> None:
        """By now the loops of the body know what they hand on."""
        pending, seen = list(self.crossing), set(self.crossing)
        while pending:
            if (storage := pending.pop()).birth < self.birth:
                self.passed[storage] = None
            elif storage.sources is None:
                self.passed[None] = None
            else:
                pending += (news := [x for x in storage.sources or () if x and x not in seen])
                seen.update(news)


def _has_numbers(template: Template) -> bool:
    return any(isinstance(leaf, Kind) for leaf in template.leaves)


def _is_fixed(template: Template) -> bool:
    return not (template.has_views or _has_numbers(template))


def _require_one_type(cx: Context, key: Key, template: Template) -> None:
    if _is_fixed(template) and isinstance(value := template.build(cx, ir.Value), Unset):
        raise _Conflict(key, value)
