"""One PTX function while it is translated: its registers, its variables and its points of suspension.

It becomes `i32 f(context, saved, stack, depth, pointers to returns..., pointers to arguments...)`.
`stack` is the offset of its frame in the thread's local memory. A resumable function keeps its state at
`saved`, and continues from where it was suspended when it is called again.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping

from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx.literals import TYPES, PtxError, Type, integer, literal_bits
from loopax._src.foreign.ptx.parser import NAME, Function, Instruction, Label, Variable, split
from loopax._src.foreign.ptx.program import Program, lay_out, round_up
from loopax._src.foreign.ptx.values import POINTER, PRED, U32, U64, Code, Operand, Unit, Value

_SUM = re.compile(rf"({NAME})\s*+(?:\[([^\]]*+)\])?\s*+(?:\+(.++)|(-.++))?", re.DOTALL)
_COMPONENTS = {name: i % 4 for i, name in enumerate("xyzwrgba")}
_LANE_MASKS = {
    "eq": lambda bit: bit,
    "lt": lambda bit: bit - 1,
    "le": lambda bit: bit + bit - 1,
    "ge": lambda bit: -bit,
    "gt": lambda bit: -bit - bit,
}


class UnsupportedError(PtxError):
    """An instruction or operand that may be valid on a GPU."""


def require(condition: object) -> None:
    """Refuses the instruction unless it has a form that is known."""
    if not condition:
        raise UnsupportedError


class Frame:
    def __init__(
        self,
        unit: Unit,
        launch: m.Launch,
        program: Program,
        function: Function,
        addresses: Mapping[Variable | Function, int],
    ) -> None:
        self.program, self.function, self.addresses = program, function, addresses
        passed = len(function.returns) + len(function.parameters)
        self.code = Code(unit, [POINTER, POINTER, U64, U32, *[POINTER] * passed])
        context, self.saved, self.stack, self.depth, *self.passed = self.code.arguments
        self.machine = m.Machine(launch, context)
        self.is_resumable = function in program.resumable
        self.offsets, self.stack_bytes = lay_out(program.on_stack(function))
        self.saved_bytes = 8 * self.is_resumable  # the first word says where to resume
        self.carry = Variable("carry", "reg", PRED)
        self.start, self.failed, self.returning = (self.code.fresh() for _ in range(3))
        self.instruction: Instruction
        self._resume_points: list[str] = []
        self._labels: dict[Label, str] = {}
        self._components: dict[tuple[Variable, int], Variable] = {}
        self._homes: dict[Variable, Value] = {}
        # Most registers are used only just after they are set. They need no home, and their stores are
        # dropped at the end, which spares LLVM most of its work and a suspended thread most of its state.
        self._known: dict[Variable, Value] = {}
        self._touched: list[Variable] = []
        self._stores: list[tuple[int, Variable, Value]] = []

    def operands(self, count: int, most: int | None = None) -> tuple[str, ...]:
        operands = self.instruction.operands
        if not count <= len(operands) <= (most or count):
            raise PtxError(f"it should have {count} operands")
        return operands

    def elements(self, text: str) -> tuple[str, ...]:
        """The parts of a vector operand, or the operand itself."""
        if text.startswith("{") and text.endswith("}") and (parts := split(text[1:-1])):
            return parts
        symbol = self.instruction.scope.find(text)
        if isinstance(symbol, Variable) and symbol.space == "reg" and symbol.count in (2, 4):
            return tuple(f"{text}.{axis}" for axis in "xyzw"[: symbol.count])
        return (text,)

    def register(self, text: str) -> Variable | None:
        name, _, component = text.partition(".")
        symbol = self.instruction.scope.find(name)
        if not isinstance(symbol, Variable) or symbol.space != "reg":
            return None
        if not component:
            return symbol if symbol.count == 1 else None
        if _COMPONENTS.get(component, symbol.count) >= symbol.count:
            return None
        return self._components.setdefault(
            (symbol, _COMPONENTS[component]), Variable(text, "reg", symbol.type)
        )

    def get(self, register: Variable) -> Value:
        if register not in self._known:
            self._known[register] = self.home(register).load(register.type)
            self._touched.append(register)
        return self._known[register]

    def set(self, register: Variable, value: Value) -> None:
        value = self._known[register] = value.view(register.type)
        self._touched.append(register)
        self._stores.append((len(self.code.lines), register, value))
        self.code.do("")

    def read(self, text: str, type_: Type) -> Value:
        if register := self.register(text):
            return self.get(register).view(type_)
        if text.startswith("!") and (register := self.register(text[1:].strip())):
            return (~self.get(register).view(PRED)).view(type_)
        if (bits := literal_bits(text, type_)) is not None:
            return self.code.bits(type_, bits)
        symbol, offset = self.symbol(text)
        return (self.address_of(symbol) + offset if symbol else self._special(text)).view(type_)

    def write(self, text: str, value: Value) -> None:
        if register := self.register(text):
            self.set(register, value)
        elif text != "_":
            raise PtxError(f"{text} is not a register")

    def _special(self, name: str) -> Value:
        launch, code = self.machine.launch, self.code
        stem, _, component = name.partition(".")
        if component in ("x", "y", "z") and stem in ("%tid", "%ntid", "%ctaid", "%nctaid"):
            axis = _COMPONENTS[component]
            if stem == "%tid":
                return self.machine.thread_index(axis)
            if stem == "%ntid":
                return code.constant(U32, launch.block[axis])
            return self.machine.word((m.BLOCK if stem == "%ctaid" else m.GRID) + axis).load(U32)
        if name in ("%laneid", "%warpid"):
            return self.machine.thread() & 31 if name == "%laneid" else self.machine.thread() >> 5
        if mask := _LANE_MASKS.get(name.removeprefix("%lanemask_")):
            return mask(code.constant(U32, 1) << (self.machine.thread() & 31))
        total = self.program.shared[1] + launch.shared_bytes
        constants = {"%dynamic_smem_size": launch.shared_bytes, "%total_smem_size": total, "%nwarpid": 32}
        if name in constants:
            return code.constant(U32, constants[name])
        raise UnsupportedError(name)

    def symbol(self, text: str) -> tuple[Variable | Function | None, int]:
        """Reads `name`, `name+offset` or `name[index]`."""
        match = _SUM.fullmatch(text)
        symbol = self.instruction.scope.find(match[1]) if match else None
        if not match or not isinstance(symbol, Variable | Function):
            return None, 0
        offset = integer(match[3] or match[4] or "0")
        if match[2] and isinstance(symbol, Variable):
            offset += integer(match[2]) * symbol.type.bits // 8
        return symbol, offset

    def address_of(self, symbol: Variable | Function) -> Value:
        """Its address in its own space, or the address that it holds if it is a register."""
        if isinstance(symbol, Variable) and symbol.space == "reg":
            return self.get(symbol).view(U64)
        if symbol in self.offsets:
            return self.stack + self.offsets[symbol]
        if symbol not in self.addresses:
            raise UnsupportedError(symbol.name)
        return self.code.constant(U64, self.addresses[symbol])

    def home(self, variable: Variable) -> Value:
        """The host address of a register, or of a variable of this function."""
        if variable in self.offsets:
            return self.machine.region(m.LOCAL, m.BASE).load(POINTER).at(self.address_of(variable))
        if variable not in self._homes:
            size = max(variable.type.bits // 8, 1) if variable.space == "reg" else variable.size
            if self.is_resumable:
                offset = round_up(self.saved_bytes, min(max(size, 1), 8))
                self.saved_bytes = offset + size
                home = self.code.emit_first(POINTER, f"getelementptr i8, {self.saved}, i64 {offset}")
            else:
                home = self.code.allocate(size)
            self._homes[variable] = home
        return self._homes[variable]

    def site(self) -> Value:
        """Says where the instruction is, for a message."""
        instruction, source = self.instruction, ""
        if instruction.origin and instruction.origin[0] in self.program.module.files:
            source = f" ({self.program.module.files[instruction.origin[0]]}:{instruction.origin[1]})"
        return self.code.string(f"PTX line {instruction.line}{source}, `{str(instruction)[:120]}`")

    def fail(self, problem: str, *details: Operand) -> None:
        self.machine.report(self.site(), self.code.string(problem), *details)
        self.code.jump(self.failed)

    def checked(self, pointer: Value) -> Value:
        """Fails if a helper gave null, having reported why."""
        self.code.jump_if(pointer.eq(0), self.failed)
        return pointer

    def label(self, name: str) -> str:
        label = self.instruction.scope.find(name)
        if not isinstance(label, Label):
            raise PtxError(f"{name} is not a label")
        return self._label(label)

    def _label(self, label: Label) -> str:
        return self._labels.get(label) or self._labels.setdefault(label, self.code.fresh())

    def place(self, label: Label) -> None:
        if label in self.program.uses[self.function].labels:
            self.enter(self._label(label))

    def enter(self, label: str) -> None:
        """Starts a block that is reached from elsewhere too."""
        self.code.fall_into(label)
        self._known.clear()

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        first = len(self._touched)
        with self.code.when(condition):
            yield
        for register in self._touched[first:]:
            self._known.pop(register, None)

    def resume_point(self) -> str:
        """A label from which the next call of this function continues."""
        self._resume_points.append(self.code.fresh())
        self.saved.store(len(self._resume_points))
        return self._resume_points[-1]

    def suspend(self) -> None:
        """Lets other threads run. No value from before may be used afterwards: read operands again."""
        label = self.resume_point()
        self.code.leave(f"ret i32 {m.SUSPENDED}")
        self.enter(label)

    def finish(self) -> None:
        for index, register, value in self._stores:
            if register in self._homes:
                self.code.lines[index] = f"store {value}, {self._homes[register]}, align 1"
        self.saved_bytes = round_up(self.saved_bytes, 8)
        state = self.code.emit_first(U64, f"load i64, {self.saved}") if self.is_resumable else "i64 0"
        cases = " ".join(f"i64 {i}, label {label}" for i, label in enumerate(self._resume_points, 1))
        self.code.prologue.append(f"%saved.end = getelementptr i8, {self.saved}, i64 {self.saved_bytes}")
        self.code.prologue.append(f"switch {state}, label {self.start} [{cases}]")


def split_types(instruction: Instruction) -> tuple[list[Type], list[str]]:
    """The modifiers that are types, and the others."""
    modifiers = instruction.modifiers
    return [TYPES[name] for name in modifiers if name in TYPES], [n for n in modifiers if n not in TYPES]
