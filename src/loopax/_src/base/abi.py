"""The entry points of CPU code. Stored artifacts depend on them: see docs/formats.md."""

from collections.abc import Iterable

from llvmlite import ir as ll

from loopax._src.base.llvm import I8, I32, I64, PTR, VOID

MESSAGE_BYTES = 1024
INTERRUPTED = "KeyboardInterrupt: Ctrl-C stopped a loopax kernel"

BUFFER = ll.LiteralStructType([PTR, PTR])
DATA, DIMS = range(2)
BUFFER_BYTES = 16

PLAN = ll.LiteralStructType([I64, I64, I64])
UNITS, COST, SCRATCH_BYTES = range(3)

# The fields after RESERVE are the runtime's own. No stored code uses PRINT.
WORKER = ll.LiteralStructType([PTR, PTR, I64, ll.ArrayType(I8, MESSAGE_BYTES), *[PTR] * 6, I64])
SCRATCH, TAPE, TAPE_BYTES, MESSAGE, FORK, STOP, RESERVE, PRINT = range(8)
MESSAGE_OFFSET = 24

TASK_TYPE = ll.FunctionType(I32, [PTR, I64, I64, PTR])  # context, begin, end, worker
# worker, task, context, count, cost_ns, scratch_bytes
FORK_TYPE = ll.FunctionType(I32, [PTR, PTR, PTR, I64, I64, I64])
RESERVE_TYPE = ll.FunctionType(PTR, [PTR, I64, PTR, I64])  # worker, number, bytes, keeps
# It takes four words: the number of the op, its data, their size, and where the message of a failure goes.
PRINT_TYPE = ll.FunctionType(I32, [PTR])
PRINTED, PRINT_FAILED, PRINT_INTERRUPTED = range(3)

PLAN_NAME = "loopax_plan"
PLAN_TYPE = ll.FunctionType(VOID, [PTR, PTR])  # buffers, plan

RUN_NAME = "loopax_run"
RUN_TYPE = ll.FunctionType(I32, [PTR, I64, I64, PTR])  # buffers, begin, end, worker

RESULTS_NAME = "loopax_results"
WRITTEN, ZEROED, SUMMED = range(3)


def define_results(module: ll.Module, modes: Iterable[int]) -> None:
    """Adds the table with the mode of each result, and of the message that a call which catches adds."""
    data = bytearray([*modes, ZEROED])
    table = ll.GlobalVariable(module, ll.ArrayType(I8, len(data)), RESULTS_NAME)
    table.initializer, table.global_constant = table.value_type(data), True


def define_plan_of_one_unit(module: ll.Module) -> None:
    """Adds the plan of code that runs once, on the caller's thread, with no scratch."""
    plan = ll.Function(module, PLAN_TYPE, PLAN_NAME)
    b = ll.IRBuilder(plan.append_basic_block())
    b.store(PLAN([1, 1, 0]), plan.args[1])
    b.ret_void()


def field_of(b: ll.IRBuilder, worker: ll.Value, field: int) -> ll.Value:
    return b.gep(worker, [I32(0), I32(field)], source_etype=WORKER)


def message_of(b: ll.IRBuilder, worker: ll.Value) -> ll.Value:
    """Where a failure's message goes."""
    return field_of(b, worker, MESSAGE)
