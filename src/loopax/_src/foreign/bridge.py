"""Rewrites a PTX entry so that it takes nothing but pointers, which is all that XLA can pass.

A prologue gathers each old parameter in 64-bit registers, and each `ld.param` of it becomes a move from
them. A parameter whose address is taken becomes a local variable of the same name. Lines keep their numbers.
"""

import functools
import re
from typing import NamedTuple

from loopax._src.foreign.ptx.literals import TYPES, Type, number
from loopax._src.foreign.ptx.parser import Function, Instruction, Variable, parse, split
from loopax._src.foreign.ptx.program import NAMES

_PARAM = re.compile(r"\.param(?:::entry)?")
_TEMPORARIES = ".reg .b16 %loopax_16; .reg .b32 %loopax_32; .reg .b64 %loopax_64;"


class Field(NamedTuple):
    """Where some bytes of an old parameter come from."""

    offset: int
    buffer: int
    stored: Type = TYPES["u64"]
    loaded: Type | None = None
    """The type of the value in the buffer, or None to pass the buffer's address."""
    position: int = 0
    """The offset of the value in the buffer."""


class Load(NamedTuple):
    """One element of an `ld.param`."""

    offset: int
    type: Type
    register: Variable


def _plain_loads(instruction: Instruction, parameter: Variable) -> list[Load] | None:
    """None unless the instruction loads registers from a fixed place in `parameter`."""
    types = [TYPES[modifier] for modifier in instruction.modifiers if modifier in TYPES]
    if instruction.opcode != "ld" or len(instruction.operands) != 2 or len(types) != 1:
        return None
    targets, address = instruction.operands
    name, _, rest = address.strip("[]").partition("+")
    offset, size = number(rest or "0"), types[0].bits // 8
    if name.strip() != parameter.name or not isinstance(offset, int) or not 1 <= size <= 8 or offset % size:
        return None
    loads = []
    for i, register in enumerate(map(instruction.scope.find, split(targets.strip("{}")))):
        if not isinstance(register, Variable) or register.count > 1 or not 8 <= register.type.bits <= 64:
            return None
        loads.append(Load(offset + i * size, types[0], register))
    return loads if loads and 0 <= offset <= parameter.size - size * len(loads) else None


@functools.lru_cache(maxsize=256)
def parameter_uses(entry: Function) -> dict[Variable, list[tuple[Instruction, list[Load] | None]]]:
    uses: dict[Variable, list] = {parameter: [] for parameter in entry.parameters}
    for instruction in entry.instructions:
        for symbol in map(instruction.scope.find, NAMES.findall(" ".join(instruction.operands))):
            if isinstance(symbol, Variable) and symbol in uses:
                uses[symbol].append((instruction, _plain_loads(instruction, symbol)))
    return uses


def _fetch(field: Field) -> list[str]:
    """Puts a field in %loopax_64, with zeros above it."""
    steps = [f"ld.param.u64 %loopax_64, [loopax_buffer_{field.buffer}]"]
    if field.loaded:
        register = "%loopax_32" if field.loaded.is_float else "%loopax_64"  # a load extends an integer
        steps.append("cvta.to.global.u64 %loopax_64, %loopax_64")
        steps.append(f"ld.global.{field.loaded} {register}, [%loopax_64+{field.position}]")
        if field.stored.is_float:
            source = "f64.f32" if field.loaded.is_float else f"rn.f64.{field.loaded.kind}64"
            steps.append(f"cvt.{source} %loopax_64, {register}")
    return steps


def _gather(parameter: Variable, words: str, fields: tuple[Field, ...], in_memory: bool) -> list[str]:
    count = -(-parameter.size // 8)
    if in_memory:
        steps = [f".local .align {parameter.align} .b8 {parameter.name}[{parameter.size}]"]
    else:
        steps = [f".reg .b64 {words}<{count}>", *(f"mov.b64 {words}{i}, 0" for i in range(count))]
    for field in fields:
        steps += _fetch(field)
        word = f"{words}{field.offset // 8}"
        if in_memory:
            steps.append(f"st.local.b{field.stored.bits} [{parameter.name}+{field.offset}], %loopax_64")
        else:
            steps.append(f"shl.b64 %loopax_64, %loopax_64, {field.offset % 8 * 8}")
            steps.append(f"or.b64 {word}, {word}, %loopax_64")
    return steps


def _extract(load: Load, words: str) -> list[str]:
    bits, kind = load.register.type.bits, "s" if load.type.kind == "s" else "u"
    steps = [f"shl.b64 %loopax_64, {words}{load.offset // 8}, {64 - load.type.bits - load.offset % 8 * 8}"]
    steps.append(f"shr.{kind}64 %loopax_64, %loopax_64, {64 - load.type.bits}")
    if bits == 8:  # there is no mov.b8
        return [*steps, f"cvt.u8.u64 {load.register.name}, %loopax_64"]
    return [
        *steps,
        f"cvt.u{bits}.u64 %loopax_{bits}, %loopax_64",
        f"mov.b{bits} {load.register.name}, %loopax_{bits}",
    ]


def _is_indirect(instruction: Instruction) -> bool:
    """Whether it reaches into the entry's parameters through a register."""
    symbols = map(instruction.scope.find, NAMES.findall(" ".join(instruction.operands)))
    return not any(isinstance(symbol, Variable) and symbol.space == "param" for symbol in symbols)


@functools.lru_cache(maxsize=256)
def bridge(ptx: str, name: str, fields: tuple[tuple[Field, ...], ...], buffers: int) -> str:
    """`fields` has an item for each parameter of the entry. The new entry takes `buffers` pointers."""
    module = parse(ptx)
    text, entry = module.text, module.entries[name]
    pointers = ", ".join(f".param .u64 loopax_buffer_{i}" for i in range(buffers))
    edits = {entry.header: f"({pointers})"}  # by the span that each replaces
    to_local = [i for i in entry.instructions if "param" in "".join(i.modifiers) and _is_indirect(i)]
    prologue = []
    for i, (parameter, uses) in enumerate(parameter_uses(entry).items()):
        words, in_memory = f"%loopax_parameter{i}_", any(loads is None for _, loads in uses)
        prologue += _gather(parameter, words, fields[i], in_memory)
        for instruction, loads in uses:
            if in_memory or loads is None:
                to_local.append(instruction)
            else:
                separator = f"; @{instruction.guard} " if instruction.guard else "; "
                steps = [step for load in loads for step in _extract(load, words)]
                edits[instruction.start, text.index(";", instruction.start)] = separator.join(steps)
    for instruction in to_local:
        if match := _PARAM.search(text, instruction.start, text.index(";", instruction.start)):
            edits[match.span()] = ".local"
    assert entry.body_start is not None
    edits[entry.body_start, entry.body_start] = _TEMPORARIES + "".join(f" {step};" for step in prologue)
    pieces, position = [], 0
    for (start, end), replacement in sorted(edits.items()):
        pieces += [text[position:start], replacement, "\n" * text.count("\n", start, end)]
        position = end
    return "".join([*pieces, text[position:]])
