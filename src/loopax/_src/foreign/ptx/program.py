"""What one entry of a module uses: its functions and variables, and where the variables lie."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable

from loopax._src.foreign.ptx.parser import NAME, Function, Instruction, Label, Module, Variable

NAMES = re.compile(rf"(?<![\w$.]){NAME}")
PRIVATE_BYTES = 256
_COLLECTIVES = {"bar", "barrier", "shfl", "vote", "match", "redux", "activemask", "nanosleep"}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def lay_out(variables: Iterable[Variable]) -> tuple[dict[Variable, int], int]:
    """The offset of each variable, and the total size."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable] = round_up(end, variable.align)
        end = offsets[variable] + variable.size
    return offsets, end


def is_polling(instruction: Instruction) -> bool:
    """Whether a load or store may be how threads talk without a barrier."""
    kinds = {"volatile", "relaxed", "acquire"} if instruction.opcode == "ld" else {"volatile"}
    return instruction.opcode in ("ld", "st") and not kinds.isdisjoint(instruction.modifiers)


@dataclasses.dataclass
class Uses:
    """What one function refers to. Dictionaries stand for sets, to keep the order repeatable."""

    variables: dict[Variable, None] = dataclasses.field(default_factory=dict)
    callees: dict[Function, None] = dataclasses.field(default_factory=dict)
    labels: set[Label] = dataclasses.field(default_factory=set)
    mentions: collections.Counter[Variable] = dataclasses.field(default_factory=collections.Counter)
    calls_pointer: bool = False

    def reads_result(self, atom: Instruction) -> bool:
        result = atom.scope.find(atom.operands[0]) if atom.operands else None
        return isinstance(result, Variable) and self.mentions[result] > 1


class Program:
    def __init__(self, module: Module, entry: Function) -> None:
        self.module, self.entry = module, entry
        self.uses: dict[Function, Uses] = {}
        self.variables: dict[Variable, None] = {}
        self.addressed: dict[Variable | Function, None] = {}
        """Whatever has its address taken, rather than only being loaded, stored or called by name."""
        self._pending: list[Function | Variable] = [entry]
        while self._pending:
            symbol = self._pending.pop()
            if isinstance(symbol, Variable):
                self._scan_variable(symbol)
            elif symbol not in self.uses:
                self._scan_function(symbol)
        self.pointed_to = [symbol for symbol in self.addressed if isinstance(symbol, Function)]
        for uses in self.uses.values():
            if uses.calls_pointer:
                uses.callees |= dict.fromkeys(self.pointed_to)

    def _scan_variable(self, variable: Variable) -> None:
        if variable not in self.variables:
            self.variables[variable] = None
            for name in NAMES.findall(" ".join(variable.initial)):
                if isinstance(symbol := self.module.scope.find(name), Variable | Function):
                    self.addressed[symbol] = None
                    self._pending.append(symbol)

    def _scan_function(self, function: Function) -> None:
        uses = self.uses[function] = Uses(dict.fromkeys(function.parameters + function.returns))
        for instruction in function.instructions:
            is_call, known = instruction.opcode == "call", False
            for operand in instruction.operands:
                for name in NAMES.findall(operand):
                    symbol = instruction.scope.find(name)
                    if isinstance(symbol, Variable) and symbol.space == "reg":
                        uses.mentions[symbol] += 1
                    elif isinstance(symbol, Label):
                        targets = map(instruction.scope.find, symbol.targets)
                        uses.labels.update([symbol], (t for t in targets if isinstance(t, Label)))
                    elif symbol is not None:
                        self._pending.append(symbol)
                        if isinstance(symbol, Variable):
                            uses.variables[symbol] = None
                        elif is_call:
                            uses.callees[symbol], known = None, True
                        if not (is_call or operand.startswith("[")):
                            self.addressed[symbol] = None
            uses.calls_pointer |= is_call and not known

    def in_space(self, space: str) -> list[Variable]:
        return [variable for variable in self.variables if variable.space == space]

    @functools.cached_property
    def shared(self) -> tuple[dict[Variable, int], int]:
        """The offsets in shared memory, and the offset at which its dynamic part starts."""
        variables = self.in_space("shared")
        dynamic = [variable for variable in variables if variable.count == 0]
        offsets, end = lay_out(variable for variable in variables if variable.count)
        end = round_up(end, max((variable.align for variable in dynamic), default=1))
        return offsets | dict.fromkeys(dynamic, end), end

    def on_stack(self, function: Function) -> list[Variable]:
        """The variables that need a place in local memory. Small ones with no address are private."""
        return [
            variable
            for variable in self.uses[function].variables
            if variable.space in ("local", "param")
            and (variable in self.addressed or variable.size > PRIVATE_BYTES)
        ]

    def _reachable(self, function: Function) -> set[Function]:
        found: set[Function] = set()
        pending = [function]
        while pending:
            new = self.uses[pending.pop()].callees.keys() - found
            found |= new
            pending += new
        return found

    @functools.cached_property
    def recursive(self) -> set[Function]:
        return {function for function in self.uses if function in self._reachable(function)}

    def may_spin(self, function: Function) -> bool:
        uses = self.uses[function]
        return any(
            is_polling(i) or (i.opcode == "atom" and uses.reads_result(i)) for i in function.instructions
        )

    @functools.cached_property
    def resumable(self) -> set[Function]:
        """The functions in which a thread may have to let others run."""
        direct = {
            function
            for function in self.uses
            if self.may_spin(function) or any(i.opcode in _COLLECTIVES for i in function.instructions)
        }
        return direct | {function for function in self.uses if self._reachable(function) & direct}
