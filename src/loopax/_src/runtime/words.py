"""A thin layer over LLVM IR for the runtime's native code, so that it reads as C does.

Every value is a signed 64-bit word, addresses included: the calling conventions of 64-bit machines pass
integers and pointers alike. Layouts are `ctypes` structures, which Python code can share.

It writes text, because every process waits for this code, and `llvmlite.ir` takes several times as long.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any

Layout = type[ctypes.Structure]


def layout(name: str, /, **fields: Any) -> Layout:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def words_layout(name: str, fields: str) -> Layout:
    """A structure of words, from their names."""
    return layout(name, **dict.fromkeys(fields.split(), ctypes.c_int64))


def _arithmetic(opcode: str) -> Callable[[Word, Word | int], Word]:
    return lambda x, y: x.code.emit(f"{opcode} {x.type} {x}, {y}", x.type)


def _comparison(predicate: str) -> Callable[[Word, Word | int], Word]:
    return lambda x, y: x.code.emit(f"icmp {predicate} i64 {x}, {y}", "i1")


class Word:
    """A word, or the truth value that a comparison gives. It formats as its name in the IR."""

    def __init__(self, code: Code, name: str, type_: str = "i64") -> None:
        self.code, self.name, self.type = code, name, type_
        # For an address, the same as a `ptr`, if it is at hand. LLVM folds that into the access.
        self.pointer: Word | None = None

    def __str__(self) -> str:
        return self.name

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__, __rshift__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt"), _comparison("sle")
    __gt__, __ge__ = _comparison("sgt"), _comparison("sge")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")  # type: ignore[assignment]

    def round_up(self, power_of_two: int) -> Word:
        return (self + (power_of_two - 1)) & -power_of_two

    def _pointer(self) -> str:
        return f"ptr {self.pointer or self.code.emit(f'inttoptr i64 {self} to ptr', 'ptr')}"

    def load(self, bits: int = 64) -> Word:
        return self.code.load(self._pointer(), bits)

    def store(self, x: Word | int, bits: int = 64) -> None:
        self.code.store(self._pointer(), x, bits)

    def add_from(self, source: Word, type_: str) -> None:
        """Adds the number or vector of LLVM's `type_` at `source` to the one at this address."""
        x, y = (self.code.emit(f"load {type_}, {address._pointer()}, align 1") for address in (self, source))
        opcode = "fadd" if "float" in type_ or "double" in type_ else "add"
        total = self.code.emit(f"{opcode} {type_} {x}, {y}")
        self.code.lines.append(f"store {type_} {total}, {self._pointer()}, align 1")

    def atomic(self, operation: str, x: Word | int) -> Word:
        """Updates the word at this address, and gives what it held."""
        return self.code.emit(f"atomicrmw {operation} {self._pointer()}, i64 {x} seq_cst")

    def atomic_load(self) -> Word:
        return self.code.emit(f"load atomic i64, {self._pointer()} seq_cst, align 8")

    def view(self, layout: Layout, index: Word | None = None) -> Record:
        """The structure at this address, or at `index` in an array of them."""
        return Record(layout, self if index is None else self + index * ctypes.sizeof(layout))


class Record:
    """A structure in memory, whose fields are read and written by name."""

    def __init__(self, layout: Layout, address: Word) -> None:
        self.layout, self.address, self._base = layout, address, address._pointer()

    def at(self, field: str) -> Word:
        return self.address + getattr(self.layout, field).offset

    def _pointer(self, field: str) -> str:
        offset = getattr(self.layout, field).offset
        if not offset:
            return self._base
        return f"ptr {self.address.code.emit(f'getelementptr i8, {self._base}, i64 {offset}', 'ptr')}"

    def _bits(self, field: str) -> int:
        return 8 * getattr(self.layout, field).size

    def __getitem__(self, field: str) -> Word:
        return self.address.code.load(self._pointer(field), self._bits(field))

    def __setitem__(self, field: str, x: Word | int) -> None:
        self.address.code.store(self._pointer(field), x, self._bits(field))

    def set(self, **fields: Word | int) -> Record:
        for field, x in fields.items():
            self[field] = x
        return self


class Module:
    """It formats as LLVM IR."""

    def __init__(self) -> None:
        self.functions: dict[str, Code] = {}
        self.called: dict[str, str] = {}  # the declaration of each function that is called by name
        self.globals: list[str] = []

    def reserve(self, name: str, size: int) -> None:
        """Adds a variable of `size` bytes, which start as zeros."""
        self.globals.append(f"@{name} = private global [{size} x i8] zeroinitializer, align 64")

    def __str__(self) -> str:
        declarations = (text for name, text in self.called.items() if name not in self.functions)
        return "\n".join([*self.globals, *declarations, *map(str, self.functions.values())])


class Code:
    """The body of one function, which takes words and returns one."""

    def __init__(self, module: Module, name: str, arity: int) -> None:
        self.module, self.name, self._numbers = module, name, itertools.count()
        self.args = [Word(self, f"%arg{k}") for k in range(arity)]
        self._slots: list[str] = []
        self.lines: list[str] = []
        module.functions[name] = self

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(f'i64 {arg}' for arg in self.args)}) {{"
        return "\n".join([head, *self._slots, *self.lines, "}"])

    def emit(self, instruction: str, type_: str = "i64") -> Word:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Word(self, name, type_)

    def load(self, pointer: str, bits: int) -> Word:
        x = self.emit(f"load i{bits}, {pointer}")
        return x if bits == 64 else self.emit(f"sext i{bits} {x} to i64")

    def store(self, pointer: str, x: Word | int, bits: int) -> None:
        x = x if bits == 64 else self.emit(f"trunc i64 {x} to i{bits}")
        self.lines.append(f"store i{bits} {x}, {pointer}")

    def word(self, x: int) -> Word:
        return Word(self, str(x))

    def address_of(self, name: str) -> Word:
        return self.emit(f"ptrtoint ptr @{name} to i64")

    def constant(self, data: bytes) -> Word:
        """The address of read-only bytes."""
        name, escaped = f"constant{len(self.module.globals)}", "\\" + data.hex("\\")
        self.module.globals.append(f'@{name} = private constant [{len(data)} x i8] c"{escaped}"')
        return self.address_of(name)

    def stack(self, size: Word | int, align: int = 8) -> Word:
        """The address of `size` uninitialised bytes, which last until the function returns."""
        slot = self.emit(f"alloca i8, i64 {size}, align {align}")
        if isinstance(size, int):  # at the entry, it is part of the frame
            self._slots.append(self.lines.pop())
        address = self.emit(f"ptrtoint ptr {slot} to i64")
        address.pointer = slot
        return address

    def local(self, layout: Layout, align: int = 8, /, **fields: Word | int) -> Record:
        return self.stack(ctypes.sizeof(layout), align).view(layout).set(**fields)

    def variable(self, initial: Word | int) -> Word:
        """The address of a mutable word."""
        address = self.stack(8)
        address.store(initial)
        return address

    def call(self, callee: Word | str, *args: Word | int, returns: str = "i64") -> Word:
        """Calls an address, a function of this module or one of the C library."""
        if isinstance(callee, Word):
            function = self.emit(f"inttoptr i64 {callee} to ptr").name
        else:
            function = f"@{callee}"
            self.module.called[callee] = f"declare {returns} {function}({', '.join(['i64'] * len(args))})"
        return self.emit(f"call {returns} {function}({', '.join(f'i64 {arg}' for arg in args)})")

    def call_int(self, callee: Word | str, *args: Word | int) -> Word:
        return self.emit(f"sext i32 {self.call(callee, *args, returns='i32')} to i64")

    def ret(self, x: Word | int = 0) -> None:
        self.lines.append(f"ret i64 {x}")

    def select(self, condition: Word, x: Word | int, y: Word | int) -> Word:
        return self.emit(f"select i1 {condition}, i64 {x}, i64 {y}")

    def min(self, x: Word, y: Word | int) -> Word:
        return self.select(x < y, x, y)

    def max(self, x: Word, y: Word | int) -> Word:
        return self.select(x > y, x, y)

    def _label(self) -> str:
        return f"block{next(self._numbers)}"

    @contextlib.contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        body, end = self._label(), self._label()
        self.lines += [f"br i1 {condition}, label %{body}, label %{end}", f"{body}:"]
        yield
        if not self.lines[-1].startswith("ret "):
            self.lines.append(f"br label %{end}")
        self.lines.append(f"{end}:")

    @contextlib.contextmanager
    def loop(self, condition: Callable[[], Word] | None = None) -> Iterator[str]:
        """A `while`. It gives the label that `leave_if` takes."""
        head, body, end = self._label(), self._label(), self._label()
        self.lines += [f"br label %{head}", f"{head}:"]
        if condition:
            self.lines += [f"br i1 {condition()}, label %{body}, label %{end}", f"{body}:"]
        yield end
        self.lines += [f"br label %{head}", f"{end}:"]

    def leave_if(self, condition: Word, end: str) -> None:
        """A `break`."""
        rest = self._label()
        self.lines += [f"br i1 {condition}, label %{end}, label %{rest}", f"{rest}:"]

    @contextlib.contextmanager
    def locked(self, lock: Word) -> Iterator[None]:
        """Holds the spin lock at an address."""
        with self.loop(lambda: lock.atomic("xchg", 1) != 0):
            self.call_int("sched_yield")
        yield
        lock.atomic("xchg", 0)

    @contextlib.contextmanager
    def range(self, start: Word | int, stop: Word, step: int = 1) -> Iterator[Word]:
        counter = self.variable(start)
        with self.loop(lambda: counter.load() < stop):
            index = counter.load()
            yield index
            counter.store(index + step)
