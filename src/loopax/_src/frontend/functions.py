"""Calls that are not inlined: each function of the IR is traced once, for the types that its calls pass.

Note [Recursion]. A function that calls itself is inlined for as long as static values may end that. Once it
is clear that they do not, or only after many copies, the kernel is traced again, and each call from outside
defines an `ir.Function`. Its parameters are found as a loop's carries are. What every call passes alike stays
what it is, static or not, and the body just refers to it. The rest merges into a `Template`. The first trace
does not know the result, so an inner call ends its path, and the other paths give the first guess.

Shared variables are passed in and returned, beside the arguments and the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, classes, heap, merge
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import VALUE, Cell, Env, Frame, Key
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.merge import Template
from loopax._src.frontend.promotion import Kind
from loopax._src.frontend.values import DEAD, Array, Storage, Unreachable, Unset, clock

_MOST_PASSES = 50
_MOST_NESTED = 8  # functions of one definition inside one another, each for other types
_MOST_STEPS = 10_000  # of a recursion that static values alone steer

Templates = dict[Key, Template]
Run = Callable[[Frame], Any]


def is_recursive(f: Frame) -> bool:
    """Whether this call goes to a function of the IR. It traces again if that is news."""
    cx = f.cx
    if f.is_called or f.definition in cx.hints.recursive:
        return not f.is_called
    f.entry = cx.b.scope, cx.steps
    first, *others = (frame for frame in cx.frames if frame.identity is f.identity)
    if others and first.entry:
        first.copies += 1
        is_deep = cx.b.scope.depth + len(cx.frames) > limits.MAX_DEPTH - 8  # before the general limit speaks
        is_long = first.copies > limits.MAX_COPIES and (
            cx.b.scope is not first.entry[0] or cx.steps - first.entry[1] > _MOST_STEPS
        )
        if len(others) >= limits.MAX_COPIES or is_long or (is_deep and len(others) > 1):
            cx.hints.recursive.add(f.definition)
            raise Retrace
    return False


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
        raise _refusal(f, f"`{getattr(key, 'name', key)}`", unset)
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
        self.birth = next(clock)
        self.takes: Templates = {key: merge.constant(x) for key, x in self.given.items()}
        self.gives: Templates | None = None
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
        b.emit(ir.Function(self.name, self.scope.finish(yields), location=location))
        return self._finish(self.frame, args, self.given)

    @contextmanager
    def _active(self) -> Iterator[None]:
        f, outer = self.frame, (self.frame.env, self.frame.scope)
        self.cx.functions.append(self)
        try:
            yield
        finally:
            self.cx.functions.pop()
            f.env, f.scope = outer

    def _trace(self) -> list[ir.Value] | None:
        """What the body yields, unless it must be traced again."""
        cx, f, known = self.cx, self.frame, len(self.passed)
        self._note_passed(self.takes, self.given)
        self.start = self._build(self.takes, self.scope.param, self.given)
        cells: Env = {key: x for key, x in self.start.items() if isinstance(key, Cell)}
        f.enter(f.env | cells)
        arguments: Env = {key: x for key, x in self.start.items() if key not in cells}
        body = dataclasses.replace(f, env=arguments, active=[], closures=[], is_called=True)
        try:
            with cx.calling(body, cx.numba):
                end: Env = {VALUE: self.run(body), **{key: f.env.get(key, DEAD) for key in cells}}
        except Unreachable:
            raise KernelError(
                f"`{f.name}` never returns: every path raises, or calls it again.",
                "Give it a case that returns without calling it.",
            ) from None
        if isinstance(end[VALUE], Unset):
            raise KernelError(
                f"The result of `{f.name}` {end[VALUE].problem}", end[VALUE].fix, end[VALUE].location
            )
        old, inner = self.gives, {self.scope, *self.scope.defined}
        end = {key: x for key, x in end.items() if key == VALUE or key in (old or ()) or x is not cells[key]}

        def model(type_: ir.Type) -> ir.Value:
            inner.add(x := ir.Value(type_))
            return x

        before = cells | {key: template.build(cx, model) for key, template in old.items()} if old else end
        try:
            self.gives = self._merged(old or {}, before, end, inner)
        except _Conflict as conflict:
            key, unset = conflict.args
            raise _refusal(f, "its result" if key == VALUE else f"`{key.name}`", unset) from None
        self._note_passed(self.gives, end)
        self._find_older()
        return self._fill(self.gives, end) if self.gives == old and len(self.passed) == known else None

    def call_again(self, f: Frame, arguments: Env) -> Any:
        """A call from inside the function."""
        shared = f.shared_variables()
        given: Env = {
            key: (shared if isinstance(key, Cell) else arguments).get(key, DEAD) for key in self.takes
        }
        takes = self._merged(self.takes, self.start, given, {self.scope, *self.scope.defined})
        if takes != self.takes:
            self.takes = takes
            raise _Unsettled(self)
        self._note_passed(takes, given)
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
            x, earlier = one[key], old.get(key)
            if earlier and x is y and _is_fixed(earlier):
                found[key] = earlier
                continue
            self._require_no_new_object(key, x, y)
            found[key] = template = merge.template(cx, x, y, inner)
            if not (isinstance(x, Unset) or isinstance(y, Unset)):
                _require_one_type(cx, key, template)
            if (_has_numbers(template) or key == VALUE) and not (earlier and _has_numbers(earlier)):
                variable = merge.guess(cx, template.build(cx, ir.Value) if x is y else x, None)
                if _has_numbers(variable):
                    found[key] = merge.template(cx, variable.build(cx, ir.Value), y, inner)
        return found

    def _require_no_new_object(self, key: Key, *values: Any) -> None:
        for x in classes.within(list(values)):
            if isinstance(x, heap.Instance) and x.birth > self.birth:
                raise KernelError(
                    f"`{self.frame.name}` calls itself, and passes on or returns an object that it has made, "
                    "whose fields change.",
                    "Pass the values of its fields, or a named tuple.",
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
        for a in _arrays(list(built.values())):
            if a.storage.birth > start:
                type_, more = a.storage.type, [z.storage for z in own if templates is self.gives]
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
