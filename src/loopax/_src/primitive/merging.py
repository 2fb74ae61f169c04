"""Lets the launch of a derivative give the value too, so that the function runs once.

Note [Merged launches]. The jvp rule binds the value and its derivative apart, since JAX must be free to put
them in different programs. They meet again when they are lowered. The value comes first. Its results pass
through ops that do nothing, and an unused tuple of its operands and those results marks it. The derivative
finds that mark among the users of its own operands. Unless it needs the value, it computes that too, and
takes over as the source of those ops. XLA then drops the first launch, as nothing uses it.

If a pullback does need the value, another launch takes the first one's place, and gives it a residual too.
Either way, a residual that JAX has carried between the two goes unused. See Note [Residuals].
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir as mlir_ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.primitive import hoisting, placement, residuals
from loopax._src.primitive.launch import Launch, Port, jvp_program

_MARK = "loopax.value"


class _Site(NamedTuple):
    """A launch, with JAX's type of each port."""

    launch: Launch
    types: dict[Port, Any]


_marked: weakref.WeakKeyDictionary[Any, list[_Site]] = weakref.WeakKeyDictionary()
"""For each module that is being lowered. A mark holds its position here."""


def lower(rule: Callable[..., Sequence[Any]], ctx: Any, *operands: Any, launch: Launch) -> Sequence[Any]:
    """`rule` lowers one launch."""
    context, plain = ctx.module_context.axis_context, dataclasses.replace(launch, is_differentiated=False)
    if not (isinstance(context, mlir.ShardingContext) and context.num_devices == 1):
        return rule(ctx, *operands, launch=plain)
    sites, bare = _marked.setdefault(ctx.module_context.module, []), launch.without_residual()
    given = dict(zip(bare.operands, operands, strict=False))
    types = _by_port([*launch.operands, *launch.results], [*ctx.avals_in, *ctx.avals_out])
    for mark in () if launch.gives_residual else _marks(operands):
        value = sites[mlir_ir.IntegerAttr(mark.attributes[_MARK]).value]
        marked = _by_port([*value.launch.operands, *value.launch.results], list(mark.operands))
        outlets = [marked[port] for port in value.launch.results]
        if not _can_merge(value.launch, marked, bare, given):
            continue
        both, ports = _merged(value.launch, bare)
        types = {ports[port]: type_ for port, type_ in value.types.items() if port in ports} | types
        if (users := _dependents(outlets, set(given.values()))) is not None:
            given = {ports[port]: marked[port] for port in value.launch.operands} | given
            users = [op for op in users if op != mark]
            mark.erase()
            found = _lower_with(functools.partial(lower, rule), ctx, both, given, types)
            _move_here(users)
        elif bare.is_transposed and (residual := residuals.find(value.launch, bare, is_sure=True)):
            first = residuals.attached(
                dataclasses.replace(value.launch, is_differentiated=False), residual, True
            )
            second = residuals.attached(dataclasses.replace(bare, is_differentiated=False), residual, False)
            words = placement.anywhere(first.type_of(first.ports[-1]))
            types |= {first.ports[-1]: words, second.ports[-1]: words}
            with mlir_ir.InsertionPoint(outlets[0].owner):
                found = _lower_with(rule, ctx, first, marked, types)
            mark.erase()
            found |= _lower_with(rule, ctx, second, given | {second.ports[-1]: found[first.ports[-1]]}, types)
        else:
            continue
        for port, outlet in zip(value.launch.results, outlets, strict=True):
            outlet.owner.operands[0] = found[ports[port]]
        return [found[port] for port in launch.results]
    on_cpu = tuple(ctx.module_context.platforms) == ("cpu",) and settings.current().gpu_stand_in is None
    if on_cpu and (halves := hoisting.split(plain)):
        results = _lower_halves(rule, ctx, *halves, given, types)
    else:
        results = list(rule(ctx, *operands, launch=plain))
    if launch.is_differentiated:
        count = len(bare.results)
        results[:count] = [stablehlo.convert(x.type, x) for x in results[:count]]
        position = mlir_ir.IntegerAttr.get(mlir_ir.IntegerType.get_signless(32), len(sites))
        stablehlo.TupleOp([*given.values(), *results[:count]]).attributes[_MARK] = position
        sites.append(_Site(bare, types))
    return results


def _lower_halves(
    rule: Callable[..., Sequence[Any]],
    ctx: Any,
    first: Launch,
    second: Launch,
    given: dict[Port, Any],
    types: dict[Port, Any],
) -> list[Any]:
    """The last operands of the second are the results of the first. See Note [One pass]."""
    kept, named = second.operands[-len(first.results) :], {port.param: port for port in given}
    types = types | {port: types[named[port.param]] for port in first.operands}
    for ours, theirs in zip(first.results, kept, strict=True):
        types[ours] = types[theirs] = placement.anywhere(first.type_of(ours))
    with jax.enable_x64():  # for Python's integers
        found = _lower_with(rule, ctx, first, {x: given[named[x.param]] for x in first.operands}, types)
        return list(_lower_with(rule, ctx, second, given | _by_port(kept, [*found.values()]), types).values())


def _lower_with(
    rule: Callable[..., Sequence[Any]],
    ctx: Any,
    launch: Launch,
    given: dict[Port, Any],
    types: dict[Port, Any],
) -> dict[Port, Any]:
    ctx = ctx.replace(
        avals_in=[types[port] for port in launch.operands], avals_out=[types[port] for port in launch.results]
    )
    return _by_port(launch.results, rule(ctx, *map(given.get, launch.operands), launch=launch))


def _by_port(ports: Sequence[Port], values: Sequence[Any]) -> dict[Port, Any]:
    return dict(zip(ports, values, strict=True))


def _can_merge(value: Launch, marked: dict[Port, Any], derivative: Launch, given: dict[Port, Any]) -> bool:
    """A parameter means the same in every program that is derived from its own."""
    params, has_port = set(derivative.program.params), {port.param for port in derivative.ports}
    inputs = [port for port in value.operands if not port.flipped]
    return (
        value.sizes == derivative.sizes
        and all(port.param in params for port in value.ports)
        and all(port in given and _is_same(marked[port], given[port]) for port in inputs)
        and all(any(_is_same(marked[port], x) for x in given.values()) for port in value.operands)
        and not any(port.param in has_port for port in value.results if not port.flipped)
        # A gradient takes one more tangent, which a custom rule may refuse.
        and not (value.is_transposed and derivative.program.body.has(ir.Custom))
    )


def _merged(value: Launch, derivative: Launch) -> tuple[Launch, dict[Port, Port]]:
    """One launch for both, and the port that it has for each of the value's."""
    program, twins = derivative.program, dict[ir.Value, ir.Value]()
    if flipped := tuple(port.param for port in value.ports if port.flipped):
        # The program is linear in these, so their tangents are a second copy of that part of it.
        program, twins = jvp_program(program, flipped)
    ports = {port: port._replace(param=twins[port.param]) if port.flipped else port for port in value.ports}
    order = {param: position for position, param in enumerate(program.params)}
    both = sorted({*derivative.ports, *ports.values()}, key=lambda port: order[port.param])
    return dataclasses.replace(derivative, program=program, ports=tuple(both)), ports


def _is_same(x: Any, y: Any) -> bool:
    """JAX makes a new constant for each use of a literal."""
    if all(isinstance(z.owner, stablehlo.ConstantOp) for z in (x, y)):
        return x.owner.value == y.owner.value
    return x == y


def _marks(operands: Sequence[Any]) -> list[Any]:
    block = mlir_ir.InsertionPoint.current.block
    users = dict.fromkeys(use.owner.operation for x in operands for use in x.uses)
    return [op for op in users if _MARK in op.attributes and op.block == block]


def _users(x: Any, block: Any) -> Iterator[Any]:
    """The ops of `block` that use `x`, perhaps in a region."""
    for use in x.uses:
        op = use.owner.operation
        while op.block != block:
            op = op.parent
        yield op


def _dependents(outlets: Sequence[Any], needed: set[Any]) -> list[Any] | None:
    """In order, the ops that make `outlets` or depend on them, unless one makes a `needed` value."""
    block = mlir_ir.InsertionPoint.current.block
    found = {x.owner.operation for x in outlets}
    pending = list(outlets)
    while pending:
        if (x := pending.pop()) in needed:
            return None
        for op in set(_users(x, block)) - found:
            pending += op.results
            found.add(op)
    return [op.operation for op in block.operations if op.operation in found]


def _move_here(ops: Sequence[Any]) -> None:
    here = stablehlo.TupleOp([]).operation
    for op in ops:
        op.move_before(here)
    here.erase()
