"""Values that a loop only combines with others: totals in variables, and updates of elements.

Note [Chains]. From a carry, or from a load, follow every use. If all that meets the value is one kind of
operation, and it ends only in the next carry, or in a store to the same element, then no iteration needs it.
The iteration can start from the identity instead, and what comes out at the end is its term.
"""

import dataclasses
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.lower.analysis.nest import Nest, Use


@dataclasses.dataclass
class Chain:
    members: set[ir.Value]
    kind: str | None = None  # None if nothing is combined with it
    is_reset: bool = False  # on some path, another value takes its place
    stray: ir.Op | None = None  # a use that is none of these
    steps: list[ir.Op] = dataclasses.field(default_factory=list)  # the ops that combine


def neutral(kind: str, dtype: DType) -> ir.Const:
    """Adding 0.0 would change -0.0."""
    is_float_sum = kind == "add" and dtypes.is_float(dtype)
    return ir.Const(dtype, -0.0) if is_float_sum else ir.reductions.identity(kind, dtype)


def keeps_sums(old: DType, new: DType) -> bool:
    """Whether converting a sum gives the sum of the converted terms, but for rounding."""
    if dtypes.is_float(old) or dtypes.is_float(new):
        return dtypes.is_float(old) and dtypes.is_float(new)
    return new.itemsize <= old.itemsize


def follow(nest: Nest, start: ir.Value, end: Use, within: ir.Op | None = None) -> Chain:
    """The chain from `start` to the use `end`. It passes through branches and loops only `within` an op."""
    chain, pending = Chain({start}), [start]
    users: dict[Use, None] = {}
    while pending:
        for use in nest.uses[pending.pop()]:
            op = use.op
            if use == end:
                continue
            if not (isinstance(op, ir.Apply) or (use.into and within and nest.is_inside(op, within))):
                chain.stray = op
                return chain
            users[use] = None
            pending += (new := set(use.into or op.results) - chain.members)
            chain.members |= new
    for op, into in users:
        kind = None
        if isinstance(op, ir.Map):
            kind = op.kinds[op.outputs.index(into[0])]
        elif not isinstance(op, ir.Apply):
            chain.is_reset |= not chain.members.issuperset(nest.sources[into[0]])
        elif op.kind == "select" and op.args[0] not in chain.members:
            chain.is_reset |= not chain.members.issuperset(op.args[1:])
        elif op.kind == "convert":
            kind = None if _widens(start.dtype, op.result.dtype) else op.kind
        else:
            places = [k for k, arg in enumerate(op.args) if arg in chain.members]
            kind = "add" if (op.kind, places) == ("sub", [0]) else op.kind if len(places) == 1 else "both"
        if kind and (kind not in ir.reductions.FOLDS or chain.kind not in (None, kind)):
            chain.stray = op
            return chain
        if kind:
            chain.kind = kind
            chain.steps.append(op)
    if chain.kind not in ("add", "mul"):
        chain.stray = next((op for op, _ in users if isinstance(op, ir.Apply) and op.kind == "convert"), None)
    return chain


def _widens(own: DType, other: DType) -> bool:
    return other.itemsize >= own.itemsize and keeps_sums(other, own) and dtypes.BOOL not in (own, other)


class Update(NamedTuple):
    """A store that combines a term with what `load` found in the same element."""

    load: ir.Load | None
    kind: str


def update_of(nest: Nest, load: ir.Load, store: ir.Store) -> Update | None:
    """The caller knows that nothing writes to the element between the two."""
    if store.combine or not nest.are_equal(load.index, store.index):
        return None
    if kind := _extreme(nest, load, store):
        return Update(load, kind)
    if nest.paths[load] != nest.paths[store]:
        return None
    chain = follow(nest, load.result, Use(store))
    is_update = not (chain.stray or chain.is_reset) and store.value in chain.members
    return Update(load, chain.kind) if is_update and chain.kind and store.index not in chain.members else None


def _extreme(nest: Nest, load: ir.Load, store: ir.Store) -> str | None:
    """`z[k] = min(z[k], d)`, or `if d < z[k]: z[k] = d`."""
    old, uses = load.result, nest.uses[load.result]
    test = uses[0].op if uses else None
    if not (
        isinstance(test, ir.Apply) and test.kind == "lt" and len(deciders := nest.uses[test.result]) == 1
    ):
        return None
    kind, new = ("min", test.args[0]) if test.args[1] is old else ("max", test.args[1])
    choice, here = deciders[0].op, nest.paths[load]
    if isinstance(choice, ir.If):
        effects = [
            op for op in choice.inner() if not isinstance(op, ir.Apply | ir.Load) and op not in nest.repeated
        ]
        is_alone = (
            effects == [store] and not choice.outputs and nest.paths[store] == (*here, (choice, choice.then))
        )
        return kind if len(uses) == 1 and is_alone and nest.are_equal(store.value, new) else None
    is_choice = store.value.made_by("select") is choice and choice.operands == (test.result, new, old)
    return (
        kind
        if is_choice and len(uses) == 2 and len(nest.uses[store.value]) == 1 and nest.paths[store] == here
        else None
    )
