"""Equinox's run-time errors and loops, which Diffrax, Optimistix and Lineax are built on.

Nothing here imports Equinox. What is not recognised is compiled as any other library's code is.
"""

import inspect
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from jax.extend.core import Literal

from loopax._src import ir
from loopax._src.base import jaxprs
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation
from loopax._src.frontend.values import Array

_LINEAR = ("select_if_vmap", "maybe_set", "nonbatchable")
_TRANSPARENT = ("checkpointed_while_loop", "branched_error_if_impl")


def needs_no_rule(e: Equation) -> bool:
    """Whether the equation's derivative rule gives just what differentiating its steps does.

    Equinox's loop has a rule only because JAX cannot reverse a `while`. A kernel can, and its tape is
    faster than checkpoints. The other rules here pass tangents on, and would only copy arrays.
    """
    if e.name not in ("custom_jvp_call", "custom_vjp_call"):
        return e.name in _LINEAR
    for frame in getattr(e.eqn.source_info.traceback, "frames", ()):
        path = PurePath(frame.file_name).parts
        if "_src" not in path and path[-2:] != ("equinox", "_ad.py"):  # those only wrap the function
            return "equinox" in path[-4:] and frame.function_name in _TRANSPARENT
    return False


def messages(branch: Any) -> Sequence[str]:
    """What this branch of a `cond` can raise, if it is the one in `error_if` that does."""
    for eqn in jaxprs.opened(branch)[0].eqns[:1]:
        function: Any = getattr(eqn.params.get("callback"), "callback_func", None)
        if inspect.isfunction(function) and function.__module__ == "equinox._errors":
            return inspect.getclosurevars(function).nonlocals["msgs"] if function.__name__ == "raises" else ()
    return ()


def error_if(cx: Context, e: Equation, which: Array, *xs: Array) -> list[Array]:
    """A check for each message, in place of the branch that calls back to Python."""
    passing, raising = e["branches"]
    jaxpr, b, texts = jaxprs.opened(raising)[0], cx.b, messages(raising)
    (atom,) = jaxpr.eqns[0].invars
    given = (lazy.read(cx, x, ()) for var, x in zip(jaxpr.invars, xs, strict=True) if var is atom)
    chosen = ir.Const(cx.int, int(atom.val)) if isinstance(atom, Literal) else next(given)

    def fail() -> None:
        for k, text in enumerate(texts):
            b.check(b.op("ne", chosen, k), ir.Failure("RuntimeError", (text,)))
        b.check(b.op("below", chosen, len(texts)), ir.Failure("RuntimeError", (texts[-1],)))

    b.if_(b.op("ne", lazy.read(cx, which, ()), 0), fail, list)
    return interpreter.run(cx, passing, xs)
