"""Generators.

Note [Generators]. A `for` over a generator inlines the generator, with the body of the `for` at each `yield`.
So it costs what the same loops would, written in one function. The variables that the body assigns are shared
for that time, which carries them through the generator's loops and branches. A `break` or a `return` in the
body is one more exit of the generator, under a name of its own.
"""

import ast

from loopax._src.frontend import calls, expressions, flow, statements
from loopax._src.frontend.flow import BREAK, CONTINUE, NEXT, RETURN, State
from loopax._src.frontend.frame import MISSING, Cell, Env, Frame, Generator, Key, flag_of
from loopax._src.frontend.source import assigned_names


def run(f: Frame, node: ast.For, generator: Generator) -> State:
    """The loop, apart from its `else`."""
    cx, inner, env, shared = f.cx, generator.frame, f.env, f.shared
    assert inner is not None
    generator.use(cx)
    number = cx.guesses.next_site(cx.hints, cx.b.location)
    f.number, tag = f.number if shared else number, f"{number} "
    names = [x for x in assigned_names(node.target, *node.body) if x in f.local_names and x not in shared]
    cells: dict[Key, Key] = {name: Cell(f.number, name) for name in names}
    cells |= {flag_of(name): flag_of(cell) for name, cell in cells.items() if flag_of(name) in env}
    kept: Env = {key: x for key, x in env.items() if not (key in cells or isinstance(key, Cell))}

    def consume(item: object) -> State:
        theirs: Env = {key: x for key, x in inner.env.items() if not isinstance(key, Cell)}
        with cx.calling(f, numba=f.numba is not None):
            f.enter(kept | inner.shared_variables())
            statements.assign(f, node.target, item)
            state = flow.resume(cx, statements.block(f, node.body, f.env), CONTINUE)
        f.env = kept  # which the generator may read
        if BREAK in state:
            state[BREAK] = {key: x for key, x in state[BREAK].items() if key not in kept}
        going = {NEXT: theirs | _shared(state.pop(NEXT))} if NEXT in state else {}
        return going | {tag + exit_: variables for exit_, variables in state.items()}

    inner.consume, f.env, f.shared = consume, kept, {*shared, *names}
    try:
        state = calls.run_generator(
            inner, _shared(env) | {x: env.get(key, MISSING) for key, x in cells.items()}
        )
    finally:
        f.shared = shared
    back = {cell: key for key, cell in cells.items()}

    def restored(variables: Env) -> Env:
        return {back.get(key, key): x for key, x in variables.items() if not inner.owns(key)}

    ended = {NEXT: kept | restored(_shared(state.pop(RETURN)))} if RETURN in state else {}
    left = {exit_.removeprefix(tag): restored(variables) for exit_, variables in state.items()}
    return ended | left | ({BREAK: kept | left[BREAK]} if BREAK in left else {})


def _shared(env: Env) -> Env:
    return {key: x for key, x in env.items() if isinstance(key, Cell)}


def yield_(f: Frame, node: ast.Yield) -> State:
    assert f.consume is not None
    return f.consume(statements.keepable(expressions.evaluate(f, node.value)) if node.value else None)
