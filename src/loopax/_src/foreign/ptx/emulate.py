"""Runs PTX on the CPU from a JAX program, as a payload whose units are the blocks of the grid."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base import abi
from loopax._src.foreign.ptx import control, races, scheduler
from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx.literals import PtxError
from loopax._src.foreign.ptx.parser import Label, parse
from loopax._src.foreign.ptx.program import Program, round_up
from loopax._src.foreign.ptx.translate import Segment, Translation, translate
from loopax._src.foreign.ptx.values import POINTER, PRED, S32, S64, U8, U32, U64, Code, Operand, Unit, Value
from loopax._src.runtime import cpu, payload

MAX_LOCAL_BYTES = 2**26
_ROUNDS_BEFORE_YIELD = 1024
_ENVIRONMENT_BYTES = 128  # more than any system's fenv_t
_DEFAULT_ENVIRONMENT = "inttoptr (i64 -1 to ptr)"  # FE_DFL_ENV


class Buffer(NamedTuple):
    """What the code knows of an operand or a result. It reads the sizes at run time."""

    label: str
    rank: int
    itemsize: int
    writable: bool
    alias: int | None
    """The buffer that is the same memory."""


class _Entry:
    """Builds the entry points.

    Before the kernel's operands come three more: an empty array that has the grid in its shape, so that
    one compilation serves every grid, and the module's constants and its globals.
    """

    GRID, CONSTANTS, FIRST = 0, 1, 3

    def __init__(self, launch: m.Launch, program: Program, buffers: tuple[Buffer, ...]) -> None:
        self.unit, self.launch, self.program, self.buffers = Unit(), launch, program, buffers
        self.translation = translate(self.unit, launch, program)
        if self.translation.stack_bytes > MAX_LOCAL_BYTES:
            raise PtxError(f"A thread needs {self.translation.stack_bytes} bytes of local memory.")
        self.takes_turns = program.entry in program.resumable
        self.shared_bytes = program.shared[1] + launch.shared_bytes
        self.stack_stride = round_up(self.translation.stack_bytes, 16)
        held = launch.threads if self.takes_turns else 1
        self.team_at = round_up(self.shared_bytes, 64)
        self.saved_at = self.team_at + self.takes_turns * m.TEAM_ROWS * 8 * 32 * launch.warps
        self.stacks_at = round_up(self.saved_at + held * self.translation.saved_bytes, 64)
        self.accesses_at = self.stacks_at + held * self.stack_stride
        self.scratch_bytes = self.accesses_at + races.table_bytes(launch) + 64

    def _dimension(self, buffers: Value, index: int, axis: int) -> Value:
        return buffers.at(index, abi.BUFFER_BYTES).at(abi.DIMS, 8).load(POINTER).at(axis, 8).load(S64)

    def _grid(self, buffers: Value) -> list[Value]:
        return [self._dimension(buffers, self.GRID, axis) for axis in (1, 2, 3)]

    def _earliest_failure(self, buffers: Value) -> Value:
        """A word after the globals: the complement of the first block of the earliest run that has failed."""
        globals_ = buffers.at(self.FIRST + len(self.buffers), abi.BUFFER_BYTES).load(POINTER)
        return globals_.at(round_up(self.translation.globals.size, 8))

    def plan(self) -> None:
        code = Code(self.unit, [POINTER, POINTER])
        buffers, plan = code.arguments
        x, y, z = self._grid(buffers)
        statements = [statement for function in self.program.uses for statement in function.body]
        may_loop = any(isinstance(statement, Label) for statement in statements)
        plan.at(abi.UNITS, 8).store(x * y * z)
        plan.at(abi.COST, 8).store(self.launch.threads * (1 + len(statements)) * (4 if may_loop else 1) // 2)
        plan.at(abi.SCRATCH_BYTES, 8).store(self.scratch_bytes)
        code.leave("ret void")
        code.define(abi.PLAN_NAME, None, "noinline optnone")

    def run(self) -> None:
        """XLA flushes subnormal numbers on its threads, and PTX keeps them unless it says `.ftz`."""
        code = Code(self.unit, [POINTER, S64, S64, POINTER])
        environment = code.emit_first(POINTER, f"alloca [{_ENVIRONMENT_BYTES} x i8], align 16")
        code.call("fegetenv", S32, environment)
        # On x86, LLVM's reset marks the x87 stack full, and that outlasts the call.
        if sys.platform == "linux":
            code.call("fesetenv", S32, Value(code, POINTER, _DEFAULT_ENVIRONMENT))
        else:
            code.call("llvm.reset.fpenv", None)
        status = code.call("blocks", U32, *code.arguments)
        buffers, begin, *_ = code.arguments
        with code.when(status.ne(0)):
            code.emit(U64, f"atomicrmw umax {self._earliest_failure(buffers)}, {~begin} monotonic")
        code.call("fesetenv", S32, environment)
        code.leave(f"ret {status}")
        code.define(abi.RUN_NAME, U32, "noinline optnone")

    def _describe_memory(self, machine: m.Machine, buffers: Value, scratch: Value) -> None:
        def describe(number: int, label: str, base: Value, size: Operand, writable: bool) -> None:
            row = machine.region(number, m.BASE)
            fields = base, size, size if writable else 0, machine.code.string(label)
            for field, value in enumerate(fields):
                row.at(field, 8).store(value)

        def data(index: int) -> Value:
            return buffers.at(index, abi.BUFFER_BYTES).load(POINTER)

        describe(m.NOWHERE, "no buffer", scratch, 0, False)
        describe(m.SHARED, "shared memory", scratch, self.shared_bytes, True)
        describe(m.LOCAL, "local memory", scratch.at(self.stacks_at), self.translation.stack_bytes, True)
        describe(m.CONSTANT, "constant memory", data(self.CONSTANTS), self.translation.constants.size, False)
        globals_ = data(self.FIRST + len(self.buffers))  # the last result
        describe(m.GLOBAL, "the module's variables", globals_, self.translation.globals.size, True)
        for i, buffer in enumerate(self.buffers):
            size = machine.code.constant(S64, buffer.itemsize)
            for axis in range(buffer.rank):
                size *= self._dimension(buffers, self.FIRST + i, axis)
            describe(m.FIRST_BUFFER + i, buffer.label, data(self.FIRST + i), size, buffer.writable)
        machine.word(m.REGION_COUNT).store(m.FIRST_BUFFER + len(self.buffers))

    def _parameters(self, code: Code) -> list[Value]:
        """Pointers to the values of the kernel's parameters."""
        regions = [m.FIRST_BUFFER + (i if b.alias is None else b.alias) for i, b in enumerate(self.buffers)]
        words = ", ".join(f"i64 {region << m.REGION_BITS}" for region in regions)
        self.unit.definitions["parameters"] = (
            f"@parameters = private constant [{len(regions)} x i64] [{words}]"
        )
        return [
            Value(code, POINTER, f"getelementptr (i64, ptr @parameters, i64 {i})")
            for i in range(len(regions))
        ]

    def blocks(self) -> None:
        code = Code(self.unit, [POINTER, S64, S64, POINTER])
        buffers, begin, end, worker = code.arguments
        words = m.REGIONS + 4 * (m.FIRST_BUFFER + len(self.buffers))
        machine = m.Machine(self.launch, code.emit_first(POINTER, f"alloca [{words} x i64]"))
        scratch = worker.at(abi.SCRATCH, 8).load(POINTER)
        machine.word(m.WORKER).store(worker)
        machine.word(m.TEAM).store(scratch.at(self.team_at))
        machine.word(m.ACCESSES).store(scratch.at(self.accesses_at))
        self._describe_memory(machine, buffers, scratch)
        grid = self._grid(buffers)
        for axis, size in enumerate(grid):
            machine.word(m.GRID + axis).store(size)

        def saved(thread: Value) -> Value:
            return scratch.at(self.saved_at).at(thread, self.translation.saved_bytes)

        def step(thread: Value) -> Value:
            machine.word(m.THREAD).store(thread)
            if self.takes_turns:
                machine.region(m.LOCAL, m.BASE).store(
                    scratch.at(self.stacks_at).at(thread, self.stack_stride)
                )
            frame = saved(thread), code.constant(U64, 0), code.constant(U32, 0)
            kernel = control.symbol_name(self.program, self.program.entry)
            status = code.call(kernel, U32, machine.context, *frame, *self._parameters(code))
            with code.when(status.eq(m.FAILED)):
                code.leave("ret i32 1")
            return status

        rounds = code.allocate(8)

        def each_round() -> None:
            # This block may be waiting for one that will never finish. The call raises that one's error.
            failure = code.emit(U64, f"load atomic i64, {self._earliest_failure(buffers)} monotonic, align 8")
            with code.when(failure > ~begin.to(U64)):
                code.leave("ret i32 0")
            if any(map(self.program.may_spin, self.program.uses)):  # or for one that needs this core
                rounds.store(count := rounds.load(U64) + 1)
                with code.when((count % _ROUNDS_BEFORE_YIELD).eq(0)):
                    code.call("sched_yield", S32)

        with code.count(begin, end) as block:
            for axis, index in enumerate(
                (block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1])
            ):
                machine.word(m.BLOCK + axis).store(index)
            # All ones are NaN or -1, so a read of shared memory that was never written shows, repeatably.
            fill = code.constant(U8, 0xFF), code.constant(U64, self.shared_bytes), code.constant(PRED, 0)
            code.call("llvm.memset.p0.i64", None, scratch, *fill)
            if self.launch.finds_races:
                races.start_block(machine)
            if self.takes_turns:
                with code.count(0, self.launch.threads) as thread:
                    saved(thread).store(0)
                rounds.store(0)
                scheduler.Turns(machine, step).run(each_round)
            else:
                scheduler.run_in_order(machine, step)
        code.leave("ret i32 0")
        code.define("blocks", U32, "noinline" if self.launch.inline else "noinline optnone")


@functools.lru_cache(maxsize=256)
def build(
    ptx: str, name: str, launch: m.Launch, buffers: tuple[Buffer, ...], results: int
) -> tuple[bytes, Translation]:
    module = parse(ptx)
    if name not in module.entries:
        raise PtxError(f"The PTX has no entry {name!r}.")
    function = module.entries[name]
    if [parameter.size for parameter in function.parameters] != [8] * len(buffers) or function.returns:
        raise PtxError(f"The entry {name!r} must take {len(buffers)} pointers.")
    entry = _Entry(launch, Program(module, function), buffers)
    entry.plan()
    entry.run()
    entry.blocks()
    modes = ", ".join([f"i8 {abi.WRITTEN}"] * (results + 1))
    text = f"{entry.unit}\n@{abi.RESULTS_NAME} = constant [{results + 1} x i8] [{modes}]"
    return payload.pack(text, optimise=launch.inline, in_order=True), entry.translation


def _initial(segment: Segment, size: int) -> Any:
    data = np.frombuffer(segment.initial, np.uint8)
    return data if len(data) == size else jnp.pad(data, (0, size - len(data)))


def run(
    ptx: str,
    name: str,
    launch: m.Launch,
    grid: tuple[int, int, int],
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Any],
    labels: Sequence[str],
    aliases: dict[int, int],
    has_side_effect: bool,
) -> list[jax.Array]:
    """As `launch`, with a label for each operand and result, to be used in messages."""
    count = len(operands)
    buffers = tuple(
        Buffer(
            label, len(x.shape), x.dtype.itemsize, i >= count, count + aliases[i] if i in aliases else None
        )
        for i, (label, x) in enumerate(zip(labels, [*map(jax.typeof, operands), *results], strict=True))
    )
    code, translation = build(ptx, name, launch, buffers, len(results))
    constants = _initial(translation.constants, translation.constants.size)
    globals_ = _initial(translation.globals, round_up(translation.globals.size, 8) + 8)
    extra = jnp.zeros((0, *grid), np.uint8), constants, globals_
    shifted = {_Entry.FIRST + operand: result for operand, result in aliases.items()}
    *outputs, _ = cpu.launch(
        code,
        [*results, jax.ShapeDtypeStruct(globals_.shape, np.uint8)],
        *extra,
        *operands,
        aliases=shifted | {_Entry.FIRST - 1: len(results)},
        has_side_effect=has_side_effect,
    )
    return outputs


def launch(
    ptx: str,
    name: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int = 0,
    aliases: dict[int, int] | None = None,
    has_side_effect: bool = False,
    **checks: Any,
) -> list[jax.Array]:
    """Stands in for `runtime.gpu.launch`. It compiles quickly, at some cost in the kernel's speed.

    The `checks` are the `order` and `finds_races` of a `Launch`.
    """
    labels = [f"operand {i}" for i in range(len(operands))] + [f"result {i}" for i in range(len(results))]
    fixed = m.Launch(f"The kernel {name}", block, shared_bytes, inline=False, **checks)
    return run(ptx, name, fixed, grid, results, operands, labels, aliases or {}, has_side_effect)
