"""The primitive's one parameter: a program, and how its buffers lie in JAX's arrays."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax

from loopax._src import autodiff, ir, lower
from loopax._src.base import limits, phases
from loopax._src.lower import gpu
from loopax._src.primitive import stored


class Port(NamedTuple):
    """One parameter of the program, as JAX sees it.

    Transposing a launch only flips ports: a flipped output takes a cotangent, and a flipped input gives one.
    """

    param: ir.Value
    layout: ir.Layout
    flipped: bool = False
    is_tangent: bool = False

    @property
    def is_result(self) -> bool:
        return (self.param.buffer.kind == "out") != self.flipped


@dataclasses.dataclass(frozen=True, eq=False)
class Residual:
    """What the launch of a value hands to that of its pullback, through the last port of each."""

    halves: autodiff.Halves
    pullback: tuple[tuple[ir.Value, bool], ...]  # the other ports that it is for, and which are flipped
    result_bytes: int  # of one item's value


@dataclasses.dataclass(frozen=True)
class Launch:
    """Runs `program` at every index of `sizes`, where the axes of `vmap` come before those of `grid`.

    An operand that lacks an axis is shared along it, and a result that lacks one is summed over it.
    """

    program: ir.Program
    ports: tuple[Port, ...]
    sizes: tuple[Any, ...]
    on_error: str
    tape_bytes: int | None
    updates: tuple[tuple[ir.Value, ir.Value], ...] = ()  # outputs that replace an input, each with that input
    is_differentiated: bool = False  # see Note [Merged launches] in merging.py
    residual: Residual | None = None

    def __repr__(self) -> str:
        return f"{self.name}{list(self.sizes)}"

    @property
    def name(self) -> str:
        return f"{self.program.name}_transposed" if self.is_transposed else self.program.name

    @property
    def is_transposed(self) -> bool:
        return any(port.flipped for port in self.ports)

    @property
    def operands(self) -> list[Port]:
        return [port for port in self.ports if not port.is_result]

    @property
    def results(self) -> list[Port]:
        return [port for port in self.ports if port.is_result]

    @property
    def updated(self) -> dict[int, int]:
        """From the position of each result that replaces an operand, to that of the operand."""
        olds, inputs = dict(self.updates), [port.param for port in self.operands]
        return {
            k: inputs.index(olds[port.param]) for k, port in enumerate(self.results) if port.param in olds
        }

    def type_of(self, port: Port) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(port.layout.full_shape(self.sizes), port.param.dtype)

    def with_ports(self, ports: Iterable[Port]) -> Launch:
        return dataclasses.replace(self, ports=tuple(ports))

    @property
    def gives_residual(self) -> bool:
        return self.residual is not None and self.ports[-1].is_result

    def without_residual(self) -> Launch:
        return dataclasses.replace(self, ports=self.ports[:-1], residual=None) if self.residual else self

    def swept(self, budget: autodiff.Budget | None = None) -> ir.Program:
        """The program without the outputs that have no port, and with its backward sweep if it has one."""
        if self.residual and self.is_transposed:
            return self.residual.halves.second
        if self.residual and self.gives_residual:
            return _forward(
                _unswept(self.residual.halves.first, tuple(port.param for port in self.ports), ())
            )
        if not self.is_transposed:
            return _forward(self.unswept())
        found = _swept(self.unswept(), self._flipped(), limits.CPU_TAPES[0] // 2)
        if budget and found.optional > budget.item // 2:
            found = _swept(self.unswept(), self._flipped(), budget.item // 2)
        return found.program

    def rule_programs(self) -> list[ir.Program]:
        """What the backward sweep takes from custom rules. With those, `program` decides all that it does."""
        rules = (op.rule for op in self.program.body.find(ir.Custom))
        if self.residual or not (self.is_transposed and any(rule.flip or rule.transpose for rule in rules)):
            return []
        return [op.rule.transpose() for op in self.unswept().body.find(ir.Custom) if op.rule.transpose]

    def _flipped(self) -> tuple[ir.Value, ...]:
        return tuple(port.param for port in self.ports if port.flipped)

    def unswept(self) -> ir.Program:
        """The program without the outputs that have no port, and without the rules that it has no use for."""
        return _unswept(self.program, tuple(port.param for port in self.ports), self._flipped())

    def budget(self, platform: str) -> autodiff.Budget | None:
        """What reverse mode may keep for each item that is under way."""
        if not self.is_transposed:
            return None
        is_gpu, items = platform == "cuda", math.prod(self.sizes)
        shared, most = limits.GPU_TAPES if is_gpu else limits.CPU_TAPES
        sharers = min(1 << (items - 1).bit_length(), most) if isinstance(items, int) else most
        if not is_gpu and ir.growth.is_used_in(self.program.body):  # which never lie across lanes
            sharers = 1
        if self.tape_bytes is None:
            lanes = 1 if is_gpu else sharers
            return autodiff.Budget(
                shared // sharers, shared // most, not is_gpu, lanes=lanes, is_alone=items == 1
            )
        given = min(self.tape_bytes, limits.MAX_TAPE_BYTES // (1 if is_gpu else sharers))
        iteration = given if is_gpu else min(given, limits.MAX_TAPE_BYTES // most)
        return autodiff.Budget(given, iteration, not is_gpu, is_alone=items == 1)

    def kept_bytes(self, items: int) -> int:
        """What one launch may hand to the next, for so many items together."""
        return min(limits.CPU_TAPES[0], (self.tape_bytes or limits.MAX_TAPE_BYTES) * items)

    def runnable(self, platform: str) -> ir.Program:
        budget = self.budget(platform)
        program = _laid_out(self.swept(budget), budget) if budget else self.swept()
        return _for_gpu(program) if platform == "cuda" else program

    def inlined(self) -> ir.Program:
        """A transposed launch's program for use inside another kernel, with a parameter for each port."""
        size = min(self.tape_bytes or limits.INNER_TAPE_BYTES, limits.INNER_TAPE_BYTES)
        budget = autodiff.Budget(size, min(size, limits.INNER_TAPE_BYTES // 256), False, is_frugal=True)
        return autodiff.as_traced(_laid_out(self.swept(budget), budget))


def prepare(program: ir.Program, summed: Collection[ir.Value]) -> ir.Program:
    make = phases.of("passes")(lambda: lower.prepare(program, summed))
    return stored.result(lambda: ("prepare", program, [x in summed for x in program.params]), make)


@functools.lru_cache(maxsize=128)
def _prepare_rule(program: ir.Program) -> ir.Program:
    return prepare(lower.without_prints(program), ())


_deriving = phases.of("derivatives")
jvp_program = functools.lru_cache(maxsize=128)(
    _deriving(functools.partial(autodiff.jvp, prepare=_prepare_rule))
)
_laid_out = functools.lru_cache(maxsize=128)(_deriving(autodiff.lay_out_tape))
_for_gpu = functools.lru_cache(maxsize=128)(gpu.for_gpu)


@functools.lru_cache(maxsize=128)
@phases.of("passes")
def _unswept(program: ir.Program, params: tuple[ir.Value, ...], flipped: tuple[ir.Value, ...]) -> ir.Program:
    program = ir.prune(dataclasses.replace(program, params=params))
    if (plain := autodiff.drop_rules(autodiff.use_transposes(program, flipped))) is not program:
        program = ir.prune(lower.promote(plain))  # the buffers of those calls become registers
    return program


@functools.lru_cache(maxsize=128)
def _forward(program: ir.Program) -> ir.Program:
    program = ir.expand.serialize(program, ir.is_checkpoint)
    autodiff.check_runnable(program)
    return program


@functools.lru_cache(maxsize=128)
@_deriving
def _swept(program: ir.Program, flipped: tuple[ir.Value, ...], budget: int) -> autodiff.Transposed:
    found = autodiff.transpose(program, flipped, _prepare_rule, budget)
    autodiff.check_runnable(found.program)
    # Once an array has its place on the tape, it is hard to see that it need not be zeroed.
    return found._replace(program=lower.skip_zeroing_locals(found.program))
