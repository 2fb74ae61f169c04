"""Changes to the text of a module, before its entry is bridged. Lines keep their numbers."""

import functools
import re

from loopax._src.foreign.ptx.literals import PtxError
from loopax._src.foreign.ptx.parser import Function, Instruction, Module, Variable, parse
from loopax._src.foreign.ptx.program import NAMES, Program

Edits = dict[tuple[int, int], str]
"""New text, by the span that it replaces."""

_ASSERT_SIZES = 64, 64, 32, 64, 64  # message, file, line, function, and the size of a character


@functools.lru_cache(maxsize=256)
def program_of(ptx: str, name: str) -> Program:
    module = parse(ptx)
    return Program(module, module.entries[name])


def _apply(module: Module, edits: Edits) -> str:
    pieces, position = [], 0
    for (start, end), replacement in sorted(edits.items()):
        pieces += [module.text[position:start], replacement, "\n" * module.text.count("\n", start, end)]
        position = end
    return "".join([*pieces, module.text[position:]])


def _prepend(function: Function, steps: list[str]) -> Edits:
    assert function.body_start is not None
    return {(function.body_start, function.body_start): "".join(f" {step};" for step in steps)}


def _extend(module: Module, entry: Function, parameters: list[str], declarations: list[str]) -> Edits:
    """Adds parameters after the entry's own, and declarations before all others."""
    start, end = entry.header
    added = ", ".join(parameters)
    first = min(start for _, start, _ in module.spans)
    header = {(end - 1, end): f", {added})"} if entry.parameters else {(start, end): f"({added})"}
    return header | {(first, first): "".join(f"{declaration}; " for declaration in declarations)}


def keep_only(ptx: str, name: str) -> str:
    """Removes all that the entry does not use. A GPU would refuse a host function's calls to other files."""
    program = program_of(ptx, name)
    if ".debug_info" in ptx:  # which refers to everything
        return ptx
    used = ({f.name for f in program.uses} | {v.name for v in program.variables}) - {name}
    unused = [
        span
        for symbol, *span in program.module.spans
        if symbol.name not in used and symbol is not program.entry
    ]
    return _apply(program.module, {(start, end): "" for start, end in unused})


def _with_registers(instruction: Instruction, registers: dict[Variable, str]) -> Instruction:
    """The instruction, with a register in place of each variable in `registers`."""

    def replace(match: re.Match[str]) -> str:
        symbol = instruction.scope.find(match[0])
        return registers.get(symbol, match[0]) if isinstance(symbol, Variable) else match[0]

    operands = tuple(NAMES.sub(replace, operand) for operand in instruction.operands)
    if operands == instruction.operands or instruction.opcode in ("ld", "ldu", "prefetch", "prefetchu"):
        return instruction._replace(operands=operands)
    register, plus, offset = operands[-1].partition("+")
    is_address = instruction.opcode in ("mov", "cvta") and instruction.modifiers[-1].endswith("64")
    if not is_address or register.strip() not in registers.values():
        raise PtxError(
            f"PTX line {instruction.line}, `{instruction}`: a variable that is used so cannot be set."
        )
    if plus:  # a global address is also a generic one
        return instruction._replace(
            opcode="add", modifiers=("u64",), operands=(operands[0], register, offset)
        )
    return instruction._replace(operands=operands)


def _in_global_space(instruction: Instruction) -> Instruction:
    is_plain_load = instruction.opcode == "ld" and instruction.modifiers[:1] == ("const",)
    space = "global.nc" if is_plain_load else "global"
    return instruction._replace(modifiers=tuple(space if m == "const" else m for m in instruction.modifiers))


@functools.lru_cache(maxsize=256)
def pass_variables(ptx: str, name: str, symbols: tuple[str, ...]) -> str:
    """Gives the entry a pointer parameter for each of these variables, which it then reads in their place.

    XLA cannot write to a module's variables. A load through a register does not show which variable it reads,
    so the whole constant space becomes global. Device functions get the pointers through shared memory, where
    each thread writes the same value before it reads.
    """
    program = program_of(ptx, name)
    module, entry = program.module, program.entry
    variables = [next(v for v in program.variables if v.name == symbol) for symbol in symbols]
    registers = {variable: f"%loopax_variable_{i}_" for i, variable in enumerate(variables)}
    slots = {
        variable: f"loopax_slot_{i}"
        for i, variable in enumerate(variables)
        if any(variable in uses.variables for function, uses in program.uses.items() if function is not entry)
    }
    parameters = [f".param .u64 loopax_variable_{i}" for i in range(len(variables))]
    edits = _extend(module, entry, parameters, [f".shared .align 8 .b64 {slot}" for slot in slots.values()])
    steps = []
    for i, (variable, register) in enumerate(registers.items()):
        steps += [f".reg .b64 {register}", f"ld.param.u64 {register}, [loopax_variable_{i}]"]
        steps.append(f"cvta.to.global.u64 {register}, {register}")
        if variable in slots:
            steps.append(f"st.shared.u64 [{slots[variable]}], {register}")
    edits |= _prepend(entry, steps)
    for function, uses in program.uses.items():
        if function is not entry and (needed := [v for v in slots if v in uses.variables]):
            loads = [f".reg .b64 {registers[v]}; ld.shared.u64 {registers[v]}, [{slots[v]}]" for v in needed]
            edits |= _prepend(function, loads)

    moves_constants = any(variable.space == "const" for variable in variables)
    for symbol, start, end in module.spans:
        for old in symbol.instructions if isinstance(symbol, Function) else ():
            new = _with_registers(old, registers) if symbol in program.uses else old
            if (new := _in_global_space(new) if moves_constants else new) != old:
                edits[old.start, module.text.index(";", old.start)] = str(new)
        if moves_constants:  # A declaration may also lie within a function.
            for match in re.finditer(r"(?<![\w.])\.const\b", module.text[start:end]):
                edits[start + match.start(), start + match.end()] = ".global"
    return _apply(module, edits)


@functools.lru_cache(maxsize=256)
def assert_flags(ptx: str, name: str, messages: tuple[str, ...]) -> str:
    """Gives the entry a parameter of one byte for each message, and asserts at its start that it is not 0."""
    module = parse(ptx)
    entry = module.entries[name]
    declarations, steps = [], [".reg .pred %loopax_holds", ".reg .b64 %loopax_word"]
    if not module.scope.find("__assertfail"):
        signature = ", ".join(f".param .b{bits} p{i}" for i, bits in enumerate(_ASSERT_SIZES))
        declarations.append(f".extern .func __assertfail({signature})")
    for i, text in enumerate((*messages, "kernel_call")):
        data = [*text.encode("ascii", "replace"), 0]
        declarations.append(f".global .b8 loopax_text_{i}[{len(data)}] = {{{', '.join(map(str, data))}}}")
    for i in range(len(messages)):
        steps += [
            f"ld.param.u8 %loopax_word, [loopax_flag_{i}]",
            "setp.ne.u64 %loopax_holds, %loopax_word, 0",
        ]
        steps.append(f"@%loopax_holds bra loopax_holds_{i}")
        call = [f".param .b{bits} p{j}" for j, bits in enumerate(_ASSERT_SIZES)]
        for j, text_index in ((0, i), (1, len(messages)), (3, len(messages))):
            call += [
                f"cvta.global.u64 %loopax_word, loopax_text_{text_index}",
                f"st.param.b64 [p{j}], %loopax_word",
            ]
        call += ["st.param.b32 [p2], 0", "st.param.b64 [p4], 1", "call __assertfail, (p0, p1, p2, p3, p4)"]
        steps.append(f"{{ {'; '.join(call)}; }} loopax_holds_{i}: mov.u64 %loopax_word, 0")
    flags = [f".param .u8 loopax_flag_{i}" for i in range(len(messages))]
    return _apply(module, _extend(module, entry, flags, declarations) | _prepend(entry, steps))
