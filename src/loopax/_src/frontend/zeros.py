"""Sums of arrays that start as the number 0.

Note [Totals]. After `force = 0`, a loop that does `force += pull` gives the name a number on some paths and
an array on others. Once a trace has seen that, the 0 becomes a `Total`: an array of zeros, and a flag that
says whether it is an array in Python too. Arithmetic and assignment to elements treat the two alike. Any
other use checks the flag.
"""

from collections.abc import Callable
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import heap
from loopax._src.frontend.arrays import lazy, overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Frame
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.values import Array, Num, Total, is_number, is_ragged


def assigned(f: Frame, name: str, value: Any) -> Any:
    """What the variable takes in place of `value`."""
    cx, key = f.cx, (f.definition, f.caller, name)
    if type(value) in (int, float) and repr(value) in ("0", "0.0") and key in cx.hints.totals:
        return Total(Num(ir.FALSE, weak=True), lazy.new(cx, *cx.hints.totals[key], zeroed=True))
    if (
        isinstance(value, Array)
        and not is_ragged(value)
        and key not in cx.hints.totals
        and _is_carried(f.peek(name))
    ):
        cx.hints.totals[key] = value.dtype, value.shape
        raise Retrace
    return value


def _is_carried(x: Any) -> bool:
    """Whether it is a number of Python's that an earlier turn of a loop has left."""
    return isinstance(x, Num) and x.weak and x.value.op is None and not isinstance(x.value, ir.Const)


def operate(cx: Context, operator: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    """An elementwise operator, of which at least one operand is a total."""
    shape = next(z.value.shape for z in (x, y) if isinstance(z, Total))
    parts = [z.value if isinstance(z, Total) else z for z in (x, y)]
    if not all(is_number(z) or (isinstance(z, Array) and z.shape == shape) for z in parts):
        return operator(*(z.given(cx.b) if isinstance(z, Total) else z for z in (x, y)))
    if any(isinstance(z, Array) for z in (x, y)):
        return operator(*parts)
    first, *others = (z.flag.value for z in (x, y) if isinstance(z, Total))
    return Total(Num(cx.b.op("or", first, *others) if others else first, weak=True), operator(*parts))


def check_update(f: Frame, name: str, total: Total) -> None:
    """`+=` changes an array for all its names, but not a number."""
    others = [x for frame in f.cx.frames for x in frame.needed(but=name if frame is f else "")]
    for x in heap.reached(f.cx, others):
        if isinstance(x, Array) and overlap.may_be_same(x.storage, total.value.storage):
            raise KernelError(
                f"`{name}` starts as a number and becomes an array, which another name shares.",
                "Start it as an array, with np.zeros.",
            )
