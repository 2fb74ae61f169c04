"""Control flow with exits, built from the IR's `if` and `loop`.

Note [Exits as flags]. Running some statements gives a `State`: for each way in which they can end, the
variables at that end. Each exit also holds a flag that says whether the item took it, and later statements
run under `if not any flag`. As each exit keeps variables of its own, a path that has left never
spoils the types of one that goes on.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, listed, meetings, merge, pools, widening
from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import MISSING, VALUE, Cell, Env, Key, flag_of
from loopax._src.frontend.merge import Template
from loopax._src.frontend.promotion import Kind
from loopax._src.frontend.values import DEAD, Maybe, Num, Unreachable, Unset, clock, is_number

NEXT, BREAK, CONTINUE, RETURN = "next", "break", "continue", "return"
_TAKEN, _GO = "<taken>", "<go>"

State = dict[str, Env]
Step = Callable[[Env], State]  # it owns the variables that it is given

_MOST_PASSES = 50


def leave(exit_: str, env: Env) -> State:
    return {exit_: {**env, _TAKEN: Num(ir.TRUE)}}


def _attempt(run: Callable[[], State]) -> State:
    try:
        return run()
    except Unreachable:
        return {}


def _taken(cx: Context, state: State, exit_: str) -> ir.Value:
    if exit_ not in state:
        return ir.FALSE
    if len(state) == 1:
        return ir.TRUE
    if exit_ != NEXT:
        return state[exit_][_TAKEN].value
    left: ir.Value = ir.FALSE
    for other in state:
        if other != NEXT:
            left = cx.b.op("or", left, _taken(cx, state, other))
    return cx.b.op("not", left)


def _holds(cx: Context, state: State, exit_: str, name: Key) -> ir.Value:
    """Whether the variable has a value, and not garbage."""
    is_set = state.get(exit_, {}).get(flag_of(name), Num(ir.TRUE))
    return cx.b.op("and", _taken(cx, state, exit_), is_set.value)


def _lookup(state: State, exit_: str, name: Key) -> Any:
    if exit_ in state:
        return state[exit_].get(name, MISSING)
    return Num(ir.FALSE) if name == _TAKEN and state else DEAD


class _Meeting:
    """Templates for variables of a state, by exit and name."""

    def __init__(self, templates: dict[tuple[str, Key], Template]) -> None:
        self.templates = templates

    @classmethod
    def of(cls, cx: Context, one: State, two: State, inner: Container[object]) -> "_Meeting":
        keys = dict.fromkeys(
            (exit_, name) for state in (one, two) for exit_ in state for name in state[exit_]
        )
        return cls({key: merge.template(cx, _lookup(one, *key), _lookup(two, *key), inner) for key in keys})

    def fill(self, cx: Context, state: State) -> list[ir.Value]:
        values = []
        for (exit_, name), template in self.templates.items():
            values += template.fill(
                cx, _lookup(state, exit_, name), functools.partial(_holds, cx, state, exit_, name)
            )
        return values

    def build(self, cx: Context, state: State, fresh: Callable[[ir.Type], ir.Value]) -> State:
        """`state`, updated with the merged variables."""
        state = {exit_: dict(env) for exit_, env in state.items()}
        for (exit_, name), template in self.templates.items():
            state.setdefault(exit_, {})[name] = template.build(cx, fresh)
        return state

    def link(self, cx: Context, merged: State, *sides: State) -> None:
        meeting = object()
        for key, template in self.templates.items():
            if template.has_views:
                template.link(cx, meeting, *(_lookup(state, *key) for state in (merged, *sides)))

    def note_aliases(self, cx: Context, merged: State, *sides: State) -> State:
        for key, template in self.templates.items():
            if template.has_views:
                aliases.note_meeting(cx, *(_lookup(state, *key) for state in (merged, *sides)))
        return merged


def _refined(c: ir.Value, env: Env) -> tuple[Env, Env]:
    """What each arm knows of the variables that `c` tests for None."""
    if negation := c.made_by("not"):
        return _refined(negation.args[0], env)[::-1]
    tested = {key: x.value for key, x in env.items() if type(x) is Maybe and x.flag.value is c}
    return tested, dict.fromkeys(tested)


def branch(cx: Context, c: ir.Value, env: Env, then: Step, other: Step, has_fields: bool = True) -> State:
    """Runs `then` or `other`, each on a copy of `env`, which may lack the fields of objects."""
    if isinstance(c, ir.Const):
        return (then if c.value else other)(env)
    start, known, listings = next(clock), _refined(c, env), len(cx.listings.sources)
    with cx.b.inside() as first:
        one = _attempt(lambda: then(env | known[0]))
    with cx.b.inside() as second, listed.without(cx, listings):
        two = _attempt(lambda: other(env | known[1]))
    for exit_ in (exit_ for exit_ in one if exit_ in two):
        for key in known[0]:
            if all(
                state[exit_].get(key, DEAD) is own[key] for state, own in zip((one, two), known, strict=True)
            ):
                one[exit_][key] = two[exit_][key] = env[key]
        if has_fields:
            meetings.meet(cx, one[exit_], two[exit_])
        else:
            meetings.choose(cx, one[exit_][VALUE], two[exit_][VALUE])
    if len(one) == 1 and one.keys() == two.keys():
        [only] = one
        widening.widen(cx, (first, one[only]), (second, two[only]), start)
    # Most variables are untouched, and need no template.
    kept = {
        exit_: {
            name: value
            for name, value in env.items()
            if all(state[exit_].get(name, DEAD) is value for state in (one, two) if exit_ in state)
        }
        for exit_ in (*one, *two)
    }
    changed = [
        {e: {k: v for k, v in state[e].items() if k not in kept[e]} for e in state} for state in (one, two)
    ]
    meeting = _Meeting.of(cx, changed[0], changed[1], {first, second, *first.defined, *second.defined})
    with cx.b.inside(first):
        xs = meeting.fill(cx, one)
    with cx.b.inside(second):
        ys = meeting.fill(cx, two)
    results = iter(cx.b.join(c, first, xs, second, ys))
    merged = meeting.build(cx, kept, lambda _: next(results))
    meeting.link(cx, merged, one, two)
    return meeting.note_aliases(cx, merged, one, two)


def choose(cx: Context, c: ir.Value, then: Callable[[], Any], other: Callable[[], Any]) -> Any:
    """`then() if c else other()`."""
    state = branch(cx, c, {}, lambda _: {NEXT: {VALUE: then()}}, lambda _: {NEXT: {VALUE: other()}}, False)
    if not state:
        raise Unreachable
    return state[NEXT][VALUE]


def sequence(cx: Context, state: State, steps: Iterable[Step]) -> State:
    """Runs each step on the items that have not left. The guards follow one another and do not nest."""
    pending = deque(steps)

    def until_an_exit(env: Env) -> State:
        state = {NEXT: env}
        while pending and state.keys() == {NEXT}:
            state = _attempt(lambda: pending.popleft()(state[NEXT]))  # noqa: B023 (called at once)
        return state

    while pending and NEXT in state:
        exits = {exit_: env for exit_, env in state.items() if exit_ != NEXT}
        if len(exits) == 1:
            exits = leave(*exits.popitem())
        state = branch(cx, _taken(cx, state, NEXT), state[NEXT], until_an_exit, lambda _, e=exits: e)
    return state


def resume(cx: Context, state: State, exit_: str) -> State:
    """Lets the items that took `exit_` go on with the rest."""
    if exit_ not in state:
        return state
    others = {key: env for key, env in state.items() if key not in (exit_, NEXT)}
    resumed = {name: value for name, value in state[exit_].items() if name != _TAKEN}
    if NEXT not in state:
        return {**others, NEXT: resumed}
    without = {**others, NEXT: state[NEXT]}
    return branch(cx, _taken(cx, state, exit_), state[NEXT], lambda _: {NEXT: resumed}, lambda _: without)


def _is_kept(key: Key, template: Template | None) -> bool:
    """A loop carries every shared variable, but most never change, and those stay static if they are."""
    return isinstance(key, Cell) and not (template and any(isinstance(x, Kind) for x in template.leaves))


def _guess(cx: Context, key: Key, value: Any, earlier: Template | None) -> Template:
    return merge.constant(value) if _is_kept(key, earlier) else merge.guess(cx, value, earlier)


def loop(
    cx: Context,
    env: Env,
    assigned: Collection[Key],
    count: ir.Value,
    test: Callable[[Env], ir.Value] | None,
    body: Callable[[Env, ir.Value], State],
    origin: ir.Origin | None = None,
) -> State:
    """Runs `body` at most `count` times, while `test` holds. Items that end by `break` are not resumed.

    The body is traced until the types of the variables that it assigns stop changing.
    """
    b = cx.b
    go = test(env) if test else ir.TRUE
    if go == ir.FALSE or (isinstance(count, ir.Const) and count.value <= 0):
        return {NEXT: env}
    guesses = cx.guesses.next_loop(b.location)
    guesses.turns = (*cx.guesses.turns, max(cx.bounds(count)[1], 0))
    env = dict(env)
    turnover = meetings.Turnover(cx, env)

    def first_guess() -> _Meeting:
        keys = (key for key in env if key in assigned or getattr(key, "owner", None) in turnover.stand_ins)
        return _Meeting(
            {(NEXT, key): _guess(cx, key, env[key], guesses.templates.get((NEXT, key))) for key in keys}
        )

    def is_untouched(exit_: str, key: Key) -> bool:
        return key in env and _lookup(end, exit_, key) is env[key] is start[NEXT][key]

    header = first_guess()
    unset = {name: MISSING for name in assigned if name not in env}
    retest: list[Step] = [lambda env: {NEXT: {_GO: Num(test(env))} | env}] if test else []  # it may assign
    steps, assumed = cx.steps, len(cx.assumed_apart)
    start: State
    end: State = {}
    for _ in range(_MOST_PASSES):
        cx.steps = steps
        del cx.assumed_apart[assumed:]
        with cx.loop_pass(guesses) as scope:
            counter, writes, listings = scope.param(count.dtype), len(cx.writes), len(cx.listings.sources)
            pools.start(cx)
            start = header.build(cx, {NEXT: {**env, **unset}}, scope.param)
            if not guesses.has_aliases:
                header.link(cx, start, {NEXT: env}, {})
            header.note_aliases(cx, start, {NEXT: env}, end)
            end = resume(cx, _attempt(lambda: body(dict(start[NEXT]), counter)), CONTINUE)  # noqa: B023
            end = sequence(cx, end, retest)
        if NEXT in end and turnover.close(end[NEXT], [key for _, key in header.templates]):
            header = first_guess()
            continue
        inner = {scope, *scope.defined}
        settled = {
            slot: old
            if is_untouched(NEXT, slot[1]) and _is_kept(slot[1], old)
            else merge.template(cx, _lookup(start, *slot), _lookup(end, *slot), inner)
            for slot, old in header.templates.items()
        }
        if settled != header.templates:
            for slot, old in header.templates.items():
                if (
                    _is_kept(slot[1], old)
                    and not _is_kept(slot[1], settled[slot])
                    and is_number(env[slot[1]])
                ):
                    settled[slot] = merge.guess(cx, env[slot[1]], settled[slot])  # as any variable starts
            header = _Meeting(settled)
            continue
        if guesses.has_aliases:
            break
        header.link(cx, start, {NEXT: env}, end)
        guesses.has_aliases = any(overlap.may_be_same(*pair) for pair in cx.assumed_apart[assumed:])
        if not guesses.has_aliases:
            break
    else:
        raise KernelError(
            "The types in this loop do not settle.", "Give its variables their dtypes before it."
        )
    guesses.templates = settled
    if NEXT in end and cx.listings.sources[listings:]:  # what the next turn writes comes later too
        older = [x for x in set(cx.writes[writes:]) if not overlap.is_new(x, guesses.start)]
        listed.check_writes(cx, older, [end[NEXT].get(key) for _, key in settled], listings)

    again = end[NEXT].pop(_GO).value if test and NEXT in end else ir.TRUE
    entered = go == ir.TRUE and isinstance(count, ir.Const)
    finishes = not entered or (NEXT in end and (again != ir.TRUE or count != ir.FOREVER))
    # What the body only hands on: its exits, and, if it surely ran, the variables that it was first to set.
    kept = {e: {key: x for key, x in end[e].items() if is_untouched(e, key)} for e in end if e != NEXT}
    outgoing = {e: {key: x for key, x in end[e].items() if key not in kept[e]} for e in kept}
    if entered and NEXT in end:
        outgoing[NEXT] = {name: end[NEXT][name] for name in assigned if isinstance(start[NEXT][name], Unset)}
    before: State = {"no exit yet": {}}
    trailer = _Meeting.of(cx, outgoing, before, inner)
    inits = header.fill(cx, {NEXT: env}) + trailer.fill(cx, before)
    trailer.build(cx, {}, scope.param)
    with b.inside(scope):
        yields = [b.op("and", _taken(cx, end, NEXT), again), *header.fill(cx, end), *trailer.fill(cx, end)]
    results = iter(b.close_loop(count, go, inits, scope.finish(yields), origin=origin))
    state = header.build(cx, {NEXT: {**env, **unset}}, lambda _: next(results))
    header.link(cx, state, {NEXT: env}, end)
    state = trailer.build(cx, state | kept, lambda _: next(results))
    trailer.link(cx, state, end)
    header.note_aliases(cx, state, {NEXT: env}, end)
    trailer.note_aliases(cx, state, end)
    if not finishes:
        del state[NEXT]
    return state
