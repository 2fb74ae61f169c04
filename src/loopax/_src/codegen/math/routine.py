"""Turns Python functions of `Number`s into LLVM functions, and gives them control flow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.codegen.math.number import Number, where

_MOST_INLINED = (
    128  # copies of a routine. LLVM's time grows faster than the code, which misses the cache too.
)


class _Attributes(ll.FunctionAttributes):
    # Without `willreturn`, which llvmlite does not know, LLVM keeps an unused call that holds a loop.
    _known = ll.FunctionAttributes._known | {"willreturn"}


@dataclass(frozen=True)
class Routine:
    """A pure function whose arguments and results share one float type; defined once per module and type."""

    body: Callable[..., Any]
    attributes: tuple[str, ...] = ()
    results: int = 1

    @property
    def arity(self) -> int:
        return self.body.__code__.co_argcount

    def __call__(self, *args: Number) -> Any:
        b, type_ = args[0].b, args[0].value.type
        name = f"loopax_{self.body.__name__.strip('_')}_{llvm.suffix(type_)}"
        function = b.module.globals.get(name) or self._define(b.module, name, type_, self.attributes)
        function.uses += 1
        if function.uses > _MOST_INLINED and self.attributes == HOT:
            name += "_shared"
            function = b.module.globals.get(name) or self._define(b.module, name, type_, SHARED)
        result = b.call(function, [arg.value for arg in args])
        if self.results == 1:
            return Number(b, result)
        return tuple(Number(b, b.extract_value(result, i)) for i in range(self.results))

    def _define(self, module: ll.Module, name: str, type_: ll.Type, attributes: Sequence[str]) -> ll.Function:
        result_type = type_ if self.results == 1 else ll.LiteralStructType([type_] * self.results)
        function = ll.Function(module, ll.FunctionType(result_type, [type_] * self.arity), name)
        function.linkage, function.uses = "internal", 0
        function.attributes = _Attributes(("nounwind", "readnone", "willreturn", *attributes))
        b = ll.IRBuilder(function.append_basic_block())
        result = self.body(*(Number(b, arg) for arg in function.args))
        if self.results == 1:
            b.ret(result.value)
        else:
            packed = result_type(ll.Undefined)
            for i, part in enumerate(result):
                packed = b.insert_value(packed, part.value, i)
            b.ret(packed)
        return function


def routine(attributes: tuple[str, ...] = (), results: int = 1) -> Callable[[Callable[..., Any]], Routine]:
    return lambda body: Routine(body, attributes, results)


# A rare path is compiled with every use of its routine, so its compile time matters more than its speed.
HOT, SHARED, RARE = ("alwaysinline",), ("noinline",), ("noinline", "optnone")


def patch(needed: Number, values: Sequence[Number], compute: Callable[[], Sequence[Number]]) -> list[Number]:
    """`values`, but `compute()` in the lanes of `needed`. It runs only if there is such a lane."""
    b = needed.b
    before = b.block
    with b.if_then(llvm.any_lane(b, needed.value), likely=False):
        patched = [where(needed, new, old) for new, old in zip(compute(), values, strict=True)]
        inside = b.block
    pairs = zip(values, patched, strict=True)
    return [Number(b, llvm.phi(b, (old.value, before), (new.value, inside))) for old, new in pairs]


def repeat(
    condition: Callable[..., Number], step: Callable[..., Sequence[Number]], *state: Number
) -> list[Number]:
    """Replaces `state` by `step(*state)` in each lane, for as long as `condition(*state)` holds there."""
    b = state[0].b
    before = b.block
    head, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    current = [_phi(value, before) for value in state]
    active = condition(*current)
    b.cbranch(llvm.any_lane(b, active.value), body, after)
    b.position_at_end(body)
    for phi, value in zip(current, step(*current), strict=True):
        phi.value.add_incoming(where(active, value, phi).value, b.block)
    b.branch(head)
    b.position_at_end(after)
    return current


def lane_by_lane(scalar: Callable[[Number], Sequence[Number]], x: Number) -> Sequence[Number]:
    """The results of `scalar` for each lane of `x`, from a loop: slow to run, but quick to compile."""
    b, type_ = x.b, x.value.type
    if llvm.lanes_of(type_) == 1:
        return scalar(x)
    before, loop, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    lane = _phi(Number(b, llvm.I32(0)), before)
    slots = []
    for result in scalar(Number(b, b.extract_element(x.value, lane.value))):
        with b.goto_entry_block():
            slots.append(b.alloca(type_))
        b.store(result.value, b.gep(b.bitcast(slots[-1], type_.element.as_pointer()), [lane.value]))
    following = lane + 1
    lane.value.add_incoming(following.value, b.block)
    b.cbranch((following < type_.count).value, loop, after)
    b.position_at_end(after)
    return [Number(b, b.load(slot)) for slot in slots]


def _phi(value: Number, block: ll.Block) -> Number:
    return Number(value.b, llvm.phi(value.b, (value.value, block)))
