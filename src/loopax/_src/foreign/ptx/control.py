"""Branches, calls and returns."""

from collections.abc import Callable

from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx.frame import Frame, UnsupportedError, require
from loopax._src.foreign.ptx.literals import PtxError
from loopax._src.foreign.ptx.parser import Function, Label, Variable, split
from loopax._src.foreign.ptx.program import Program, round_up
from loopax._src.foreign.ptx.system import SYSTEM_CALLS
from loopax._src.foreign.ptx.values import POINTER, PRED, U32, U64, Value


def symbol_name(program: Program, function: Function) -> str:
    """Its name in LLVM, which owes nothing to the user's."""
    return f"function{list(program.uses).index(function)}"


def stack_bytes(frame: Frame) -> int:
    """The size of a frame in local memory, which keeps the next one aligned."""
    variables = frame.program.variables
    return round_up(frame.stack_bytes, max((v.align for v in variables if v.space in m.WINDOWS), default=1))


def copy(target: Value, source: Value, size: int) -> None:
    code = target.code
    code.call(
        "llvm.memmove.p0.p0.i64", None, target, source, code.constant(U64, size), code.constant(PRED, 0)
    )


def _branch(frame: Frame) -> None:
    frame.code.jump(frame.label(frame.operands(1)[0]))


def _branch_by_index(frame: Frame) -> None:
    index, name = frame.operands(2)
    table = frame.instruction.scope.find(name)
    if not isinstance(table, Label):
        raise PtxError(f"{name} is not a list of branch targets")
    cases = " ".join(f"i32 {i}, label {frame.label(target)}" for i, target in enumerate(table.targets))
    value, beyond = frame.read(index, U32), frame.code.fresh()
    frame.code.do(f"switch {value}, label {beyond} [{cases}]")
    frame.code.place(beyond)
    frame.fail("it has no branch target %lld.", value)


def _in_memory(frame: Frame, text: str) -> Variable | None:
    symbol = frame.instruction.scope.find(text)
    return symbol if isinstance(symbol, Variable) and symbol.space == "param" else None


def _fits(frame: Frame, callee: Function, returns: tuple[str, ...], arguments: tuple[str, ...]) -> bool:
    if (len(returns), len(arguments)) != (len(callee.returns), len(callee.parameters)) or callee.is_entry:
        return False
    return all(
        variable.size >= formal.size if (variable := _in_memory(frame, text)) else formal.count == 1
        for text, formal in zip(returns + arguments, callee.returns + callee.parameters, strict=True)
    )


def _call_function(
    frame: Frame, callee: Function, returns: tuple[str, ...], arguments: tuple[str, ...]
) -> None:
    code, program = frame.code, frame.program
    texts, formals = returns + arguments, callee.returns + callee.parameters
    spills = {i: code.allocate(16) for i, text in enumerate(texts) if not _in_memory(frame, text)}
    for i, spill in spills.items():
        if i >= len(returns):
            spill.store(frame.read(texts[i], formals[i].type))
    saved = Value(code, POINTER, "%saved.end")
    if callee in program.resumable:
        saved.store(0)
        frame.enter(frame.resume_point())
    variables = [_in_memory(frame, text) for text in texts]
    pointers = [frame.home(variable) if variable else spills[i] for i, variable in enumerate(variables)]
    if callee.body_start is not None:
        stack, depth = frame.stack + stack_bytes(frame), frame.depth + int(callee in program.recursive)
        if callee in program.recursive:
            with frame.when(depth > recursion_limit(program)):
                frame.fail("it recurses more than %lld calls deep.", recursion_limit(program))
        status = code.call(
            symbol_name(program, callee), U32, frame.machine.context, saved, stack, depth, *pointers
        )
        with code.when(status.ne(m.RETURNED)):
            code.leave(f"ret {status}")
    elif callee.name in SYSTEM_CALLS and [v.size for v in formals] == SYSTEM_CALLS[callee.name][0]:
        SYSTEM_CALLS[callee.name][1](frame, *pointers)
    else:
        raise UnsupportedError(f"the external function {callee.name}")
    for i, spill in spills.items():
        if i < len(returns):
            frame.write(texts[i], spill.load(formals[i].type))


def recursion_limit(program: Program) -> int:
    """Keeps the host's stack under 512 KiB, at a generous 32 bytes for each instruction."""
    longest = max((len(function.instructions) for function in program.recursive), default=0)
    return min(256, 2**19 // (32 * longest + 256))


def _call(frame: Frame) -> None:
    operands = list(frame.operands(1, 4))
    returns = split(operands.pop(0)[1:-1]) if operands[0].startswith("(") else ()
    require(operands)
    arguments = split(operands[1][1:-1]) if operands[1:] and operands[1].startswith("(") else ()
    callee = frame.instruction.scope.find(operands[0])
    if isinstance(callee, Function):
        if not _fits(frame, callee, returns, arguments):
            raise PtxError(f"its arguments do not fit {callee.name}")
        return _call_function(frame, callee, returns, arguments)
    require(frame.register(operands[0]) and frame.program.uses[frame.function].calls_pointer)
    done = frame.code.fresh()
    for candidate in frame.program.pointed_to:
        if candidate.body_start is not None and _fits(frame, candidate, returns, arguments):
            with frame.when(frame.read(operands[0], U64).eq(frame.addresses[candidate])):
                _call_function(frame, candidate, returns, arguments)
                frame.code.jump(done)
    frame.fail(
        "it calls %#llx, which is no function that takes these arguments.", frame.read(operands[0], U64)
    )
    frame.enter(done)


INSTRUCTIONS: dict[str, Callable[[Frame], None]] = {
    "bra": _branch,
    "brx": _branch_by_index,
    "call": _call,
    "ret": lambda frame: frame.code.jump(frame.returning),
    "exit": lambda frame: frame.code.leave(f"ret i32 {m.EXITED}"),
    "trap": lambda frame: frame.fail("it traps."),
    "brkpt": lambda frame: frame.fail("it reaches a breakpoint."),
}
