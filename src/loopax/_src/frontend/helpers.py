"""Helpers that are called so often that their code is shared, and not inlined.

Note [Shared helpers]. Inlining gives the fastest code, so it comes first, and a `Tally` counts what it costs.
A helper that has been inlined many times in one block, with like arguments, is shared from the next trace on:
it is traced once, as an `ir.Function` of that block. Only its numbers that were seen to differ stop being
static. Each loop has functions of its own, so a loop that calls one can still be proved parallel.

A shared helper takes and returns numbers, arrays and immutable records. It changes nothing that it has not
made, and returns no view of an argument. So its calls need not know how their arrays alias.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, classes, merge
from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Env, Frame
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.merge import Template
from loopax._src.frontend.promotion import Kind, as_variable, kind_of
from loopax._src.frontend.values import (
    Access,
    Array,
    Dynamic,
    Flat,
    Length,
    Num,
    Storage,
    Unreachable,
    clock,
    is_number,
    is_ragged,
    is_static,
    most,
)

_LEAF = jax.tree.structure(0)
_MANY_CALLS = 12
_MOST_PARTS = 200  # of its arguments, which may lead back to themselves
# In steps of the trace. A call costs a few cycles and puts small arrays in memory, which only a long loop
# hides. Other helpers are shared just before they would take seconds to compile.
_LEAST_WITH_LOOPS, _LEAST_WITHOUT, _LEAST_IN_ALL = 25, 200, 8000
_IN_REGISTERS = 4 * limits.SMALL  # elements


class _Unfit(Exception):
    """This call cannot be shared."""


@dataclass
class Tally:
    """The calls of one helper with like arguments, in one block."""

    details: Sequence[Any]  # of the first
    varying: set[int] = field(default_factory=set)  # the places of those that differ
    calls: int = 0
    steps: int = 0


@dataclass(frozen=True)
class _Shared:
    name: ir.Value
    takes: Sequence[Template]
    gives: Template


def _known(cx: Context, x: Any) -> Any:
    """An array from outside that nothing has read yet stays out of the operands."""
    return cx.lift(x) if isinstance(x, np.generic) else cx.lifted(x)


def _leaves(cx: Context, x: Any, structure: list[Any]) -> Iterator[Any]:
    if isinstance(x := _known(cx, x), list | dict | set | Flat) or len(structure) > _MOST_PARTS:
        raise _Unfit
    if found := None if isinstance(x, Dynamic) else classes.parts_of(x):
        structure.append(found[0])
        for part in found[1]:
            yield from _leaves(cx, part, structure)
    elif isinstance(x, Array | Num) or is_static(x):
        structure.append(_type_of(cx, x))
        yield x
    else:
        raise _Unfit


def _with_leaves(x: Any, leaves: Iterator[Any]) -> Any:
    found = None if isinstance(x, Dynamic) else classes.parts_of(x)
    return classes.rebuilt(x, found, [_with_leaves(z, leaves) for z in found[1]]) if found else next(leaves)


def _kind(cx: Context, x: Any) -> Kind:
    return as_variable(cx, kind_of(cx, x)).without_span()


def _type_of(cx: Context, x: Any) -> Any:
    if isinstance(x, Array):
        shape = tuple((isinstance(n, int), most(n)) for n in x.shape)
        strides = tuple(n if isinstance(n, int) else None for n in x.strides)
        return shape, strides, x.dtype, x.access, x.storage.type
    return x if isinstance(x, bool) else (type(x), _kind(cx, x)) if is_number(x) else type(x)


def _detail(x: Any) -> Hashable:
    """The part of a leaf that may be static. It is None where it is not."""
    if isinstance(x, Array):
        return x.offset if isinstance(x.offset, int) else None
    if isinstance(x, Num):
        return x.value if isinstance(x.value, ir.Const) else None
    return repr(x) if is_number(x) or isinstance(x, str) else id(x)


def _home(cx: Context) -> ir.Scope:
    """The body of the innermost loop, or of the kernel."""
    scope = cx.b.scope
    while scope.parent and (not scope.params or scope in cx.helpers.bodies):
        scope = scope.parent
    return scope


class Call:
    """One call of a function, which is made before it is traced."""

    def __init__(self, f: Frame, arguments: Env) -> None:
        self.f, self.cx, self.arguments = f, f.cx, arguments
        self.home, self.scope = _home(f.cx), f.cx.b.scope
        self.leaves: list[Any] = []
        self._start()

    @functools.cached_property
    def key(self) -> Hashable:
        """What is alike in the calls that can share a function, if this one can. It also finds the leaves."""
        f, cx, structure = self.f, self.cx, list[Any]()
        if not isinstance(f.outer, types.FunctionType) or len(cx.frames) == 1 or cx.functions or f.is_called:
            return None
        try:
            self.leaves = list(_leaves(cx, tuple(self.arguments.values()), structure))
            hash(key := (f.definition, cx.numba, *structure))
        except (_Unfit, TypeError):
            return None
        arrays = [x for x in self.leaves if isinstance(x, Array)]
        return key if len(set(arrays)) == len(arrays) and all(map(self._may_pass, arrays)) else None

    def _start(self) -> None:
        cx = self.cx
        self.birth, self.steps, self.writes, self.ops = (
            next(clock),
            cx.steps,
            len(cx.writes),
            len(self.scope.ops),
        )

    def _may_pass(self, a: Array) -> bool:
        """A local from outside a loop would tie its iterations together."""
        is_own = a.storage.scope.depth >= self.home.depth and not aliases.is_numpys(self.cx, a)
        return is_own if a.access != Access.INPUT else a.storage.buffer in self.cx.inputs

    @property
    def is_shared(self) -> bool:
        known = self.cx.hints.helpers
        return any(key[0] is self.f.definition for key in known) and known.get(self.key) is not None

    def _plain_result(self, value: Any) -> list[Any]:
        leaves = list(_leaves(self.cx, value, []))
        storages = {*self.cx.writes[self.writes :], *(x.storage for x in leaves if isinstance(x, Array))}
        is_dynamic = all(
            x is None or (isinstance(x, Array | Num) and not isinstance(_detail(x), ir.Const)) for x in leaves
        )
        if not (is_dynamic and all(overlap.is_new(x, self.birth) and not x.origins for x in storages)):
            raise _Unfit
        return leaves

    def count(self, value: Any) -> None:
        """It has been inlined, and has given `value`."""
        cx, steps = self.cx, self.cx.steps - self.steps
        if steps < _LEAST_WITH_LOOPS or self.key is None or self.key in cx.hints.helpers:
            return
        details = list(map(_detail, self.leaves))
        tally = cx.helpers.tallies.setdefault((self.home, self.key), Tally(details))
        tally.calls, tally.steps = tally.calls + 1, tally.steps + steps
        tally.varying.update(k for k, x in enumerate(details) if x != tally.details[k])
        if tally.calls < _MANY_CALLS:
            return
        try:
            arrays = [x for x in (*self.leaves, *self._plain_result(value)) if isinstance(x, Array)]
        except _Unfit:
            cx.hints.helpers[self.key] = None
            return
        is_large = steps >= _LEAST_WITHOUT and tally.steps >= _LEAST_IN_ALL
        if is_large or (
            self._has_long_loop() and all(x.size > _IN_REGISTERS for x in arrays if x.access != Access.INPUT)
        ):
            cx.hints.helpers[self.key] = tally.varying
            raise Retrace

    def _has_long_loop(self) -> bool:
        loops = ir.Block((), tuple(self.scope.ops[self.ops :]), ()).find(ir.Repeat)
        return any((op.most or limits.LARGEST_BOUND) > limits.SMALL for op in loops)

    def emit(self, run: Callable[[Frame], Any]) -> Any:
        """Calls the shared function, which `run` traces if this is its first call here."""
        cx, varying = self.cx, self.cx.hints.helpers[self.key] or set()
        varying = {k for k in varying if isinstance(self.leaves[k], Array) or is_number(self.leaves[k])}
        fixed = (None if k in varying else _detail(x) for k, x in enumerate(self.leaves))
        inputs = (x.storage for x in self.leaves if isinstance(x, Array) and x.access == Access.INPUT)
        key = self.home, self.key, self.f.identity, *fixed, *inputs
        if key not in (known := cx.helpers.functions):
            try:
                known[key] = self._define(varying, run), self.leaves  # holding these keeps their ids taken
            except (_Unfit, KernelError, Unreachable):  # inlining tells the user what is wrong, if anything
                if not cx.hints.is_stale:
                    cx.hints.helpers[self.key] = None
                raise Retrace from None
        shared, outputs = known[key][0], list[ir.Value]()
        both = zip(shared.takes, self.leaves, strict=True)
        args = [arg for template, x in both for arg in template.fill(cx, x, lambda: ir.TRUE)]

        def output(type_: ir.Type) -> ir.Value:
            outputs.append(ir.Value(type_))
            return outputs[-1]

        value, made = shared.gives.build(cx, output), dict[Any, Storage]()
        cx.b.emit(ir.Call(shared.name, tuple(args), tuple(outputs), location=cx.b.location))
        for a in (x for x in _leaves(cx, value, []) if isinstance(x, Array)):  # two may be one
            stand_in = Storage(a.storage.type, self.scope, None, birth=self.birth)
            a.storage.sources = [made.setdefault(a.storage.type.dtype, stand_in)]
        return value

    def _template(self, x: Any, varies: bool) -> Template:
        cx = self.cx
        varies = varies or _detail(x) is None
        if not isinstance(x, Array):
            return Template(_LEAF, (_kind(cx, x),)) if varies else merge.constant(x)
        other = dataclasses.replace(
            x,
            shape=tuple(n if isinstance(n, int) else Length(ir.Value(cx.index), n.most) for n in x.shape),
            storage=x.storage if x.access == Access.INPUT else Storage(x.storage.type, self.scope, None),
            offset=ir.Value(cx.index) if varies else x.offset,
            strides=tuple(n if isinstance(n, int) else ir.Value(cx.index) for n in x.strides),
        )
        return merge.template(cx, x, other, ())

    def _define(self, varying: set[int], run: Callable[[Frame], Any]) -> _Shared:
        cx, f, b = self.cx, self.f, self.cx.b
        takes = [self._template(x, k in varying) for k, x in enumerate(self.leaves)]
        outer = f.env, f.scope
        with b.inside(ir.Scope(self.home)) as scope:
            cx.helpers.bodies.add(scope)
            leaves = [template.build(cx, scope.param) for template in takes]
            for a in (x for x in leaves if isinstance(x, Array) and x.access != Access.INPUT):
                a.storage.sources = ()
            values = _with_leaves(tuple(self.arguments.values()), iter(leaves))
            arguments = dict(zip(self.arguments, values, strict=True))
            body = dataclasses.replace(f, env=arguments, caller=None, active=[], closures=[], is_called=True)
            birth = self.birth
            self._start()
            f.enter(dict(f.env))
            with cx.calling(body, cx.numba):
                value = run(body)
            (f.env, f.scope), results = outer, self._plain_result(value)
            has_integers = any(isinstance(self.leaves[k], int | Num) for k in varying)
            if has_integers and any(map(is_ragged, results)):  # its shape may have been static
                raise _Unfit
            gives = merge.template(cx, value, value, {scope, *scope.defined})
            yields, self.birth = gives.fill(cx, value, lambda: ir.TRUE), birth
        with b.inside(self.home):
            (name,) = b.emit(
                ir.Function(ir.Value(dtypes.BOOL), scope.finish(yields), False, location=b.location)
            )
        return _Shared(name, takes, gives)
