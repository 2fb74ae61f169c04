"""Follows an address through the registers of a function."""

from collections.abc import Iterable

from loopax._src.foreign.ptx.parser import Function, Instruction, Variable
from loopax._src.foreign.ptx.program import NAMES, Program

_CARRIERS = {"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or"}
_READERS = {"ld", "ldu", "setp", "isspacep", "prefetch", "prefetchu"}


def mentioned(instruction: Instruction, operands: Iterable[str]) -> set[Variable]:
    found = map(instruction.scope.find, NAMES.findall(" ".join(operands)))
    return {symbol for symbol in found if isinstance(symbol, Variable)}


def derived(function: Function, origins: Iterable[Variable]) -> set[Variable]:
    """`origins`, and the registers that may hold one of them plus an offset."""
    steps = [
        (mentioned(i, i.operands[:1]), mentioned(i, i.operands[3 if i.opcode == "mad" else 1 :]))
        for i in function.instructions
        if i.opcode in _CARRIERS
    ]
    found, size = set(origins), 0
    while len(found) > size:
        size = len(found)
        for targets, sources in steps:
            if sources & found:
                found |= targets
    return found


def is_dereferenced(function: Function, registers: Iterable[Variable], pointers: Iterable[Variable]) -> bool:
    """Whether one of `registers` is the base of an access to global memory, not an offset from `pointers`."""
    variables = {v for i in function.instructions for v in mentioned(i, i.operands) if v.space != "reg"}
    bases = derived(function, registers) - derived(function, {*pointers, *variables})
    return any(
        mentioned(instruction, (o for o in instruction.operands if o.startswith("["))) & bases
        for instruction in function.instructions
    )


def is_only_read(program: Program, variable: Variable) -> bool:
    """Whether it is certain that the program never writes to a variable of the module."""
    if any(variable.name in NAMES.findall(" ".join(other.initial)) for other in program.variables):
        return False
    for function, uses in program.uses.items():
        if variable in uses.variables:
            addresses = derived(function, [variable])
            others = (i for i in function.instructions if i.opcode not in _CARRIERS | _READERS)
            if any(mentioned(instruction, instruction.operands) & addresses for instruction in others):
                return False
    return True
