"""Why a loop stays serial, in the words of the user's source."""

import re

from loopax._src import ir
from loopax._src.base.errors import Location
from loopax._src.lower.analysis.nest import Access, Nest

WHILE = "a `while` loop tests its condition after each iteration"
EXIT = "`break` or `return` may end it early"
PRINTS = "it prints"
TOO_LARGE = "it is too large to analyse"


def _text(location: Location | None) -> str:
    if location is None:
        return ""
    return location.text.encode()[location.start : location.end].decode(errors="ignore").strip()


def _quote(op: ir.Op) -> str:
    text = _text(op.location)
    return f"`{text}` (line {op.location.line})" if op.location and text else "a statement"


def grows(op: ir.Grow) -> str:
    return f"{_quote(op)} may need more memory for what the iterations share"


def conflict(write: Access, other: Access) -> str:
    if write.op is other.op and write.index is other.index:
        return f"{_quote(write.op)} may write one element in two iterations"
    verb = "writes" if other.writes else "reads"
    return f"{_quote(write.op)} may write an element that {_quote(other.op)} {verb} in another iteration"


def ordered_updates(write: Access) -> str:
    return f"{_quote(write.op)} updates floats in Python's order, which only `prange` may change"


def _variable(nest: Nest, loop: ir.Loop, carry: ir.Carry) -> str:
    """The one variable that the loop assigns and that all the code around the carry names, if it has one."""
    names = set(loop.origin.variables if loop.origin else ())
    for op in (carry.next.op, *(use.op for use in nest.uses[carry.param])):
        if op and op.location and op is not loop:
            for text in (op.location.text, _text(op.location)):
                names = names.intersection(re.findall(r"\w+", text)) or names
    return f"`{names.pop()}`" if len(names) == 1 else "a value"


def _is_slot(nest: Nest, carry: ir.Carry) -> bool:
    """Whether it says where an array lies in a pool, and is swapped or chosen anew."""
    scaled = (op for op, _ in nest.uses[carry.param] if isinstance(op, ir.Apply) and op.kind == "mul")
    accesses = (
        use.op
        for op in scaled
        for total, _ in nest.uses[op.result]
        for x in total.results
        for use in nest.uses[x]
    )
    is_chosen = carry.next in nest.owners or carry.next.made_by("select")
    return bool(is_chosen) and any(isinstance(op, ir.Load | ir.Store) for op in accesses)


def carried(nest: Nest, loop: ir.Loop, carry: ir.Carry, user: ir.Op | None) -> str:
    if _is_slot(nest, carry):
        return "each iteration changes which arrays its variables name"
    user = user or carry.next.op
    where = f", through {_quote(user)}" if user and user is not loop else ""
    return f"{_variable(nest, loop, carry)} passes from one iteration to the next{where}"


def ordered_total(step: ir.Op) -> str:
    return f"{_quote(step)} combines floats in Python's order, which only `prange` may change"
