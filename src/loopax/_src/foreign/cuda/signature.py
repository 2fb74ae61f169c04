"""The C++ types of a kernel's parameters and of the module's variables, from debug information."""

import dataclasses
import functools
import io
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from loopax._src.foreign.cuda import nvcc, symbols
from loopax._src.foreign.cuda.inputs import Source, without_comments
from loopax._src.foreign.ptx import dwarf
from loopax._src.foreign.ptx.dwarf import Attribute, Entry, Tag
from loopax._src.foreign.ptx.rewrite import program_of

ADDRESS = np.dtype("u8")
_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # by DWARF's encodings
# CUDA's narrow floats are structs that hold an integer.
_NARROW_FLOATS = {"__half": jnp.float16, "__nv_bfloat16": jnp.bfloat16}
_NARROW_FLOATS |= {f"__nv_fp8{n}_e4m3": jnp.float8_e4m3fn for n in ("", "x2", "x4")}
_NARROW_FLOATS |= {f"__nv_fp8{n}_e5m2": jnp.float8_e5m2 for n in ("", "x2", "x4")}
_QUALIFIERS = {Tag.CONST: "const", Tag.VOLATILE: "volatile"}
_POINTERS = {Tag.POINTER: "*", Tag.REFERENCE: "&"}
_VECTOR = re.compile(r"(u?(char|short|int|long|longlong)|float|double)[1-4](_\d+a)?|__half2|__nv_bfloat162")


class Member(NamedTuple):
    """Something of a C++ type that has a name: a parameter, a variable, or a part of a struct or array."""

    name: str
    type: "CType"
    offset: int = 0
    repeats: int = 1

    def __str__(self) -> str:
        before, after = re.fullmatch(r"(.*?)(\)?\[.*\]|)", self.type.name).groups()  # type: ignore[union-attr]
        return f"`{before}{'' if after.startswith(')') else ' '}{self.name}".rstrip() + f"{after}`"


@dataclasses.dataclass(frozen=True, eq=False)
class CType:
    name: str
    size: int
    dtype: np.dtype | None = None
    """Of a number or a pointer."""
    pointee: "CType | None" = None
    members: tuple[Member, ...] = ()
    is_opaque: bool = False
    """Whether it has bytes that `members` do not describe, as in a union or a bit-field."""
    is_vector: bool = False
    """Whether it is one of CUDA's, such as `float4`."""
    is_const: bool = False
    is_enum: bool = False
    """Debug information does not say whether one is signed."""

    @functools.cached_property
    def dtypes(self) -> frozenset[np.dtype]:
        own = [] if self.dtype is None else [self.dtype]
        return frozenset(own).union(*(member.type.dtypes for member in self.members))

    @functools.cached_property
    def count(self) -> int:
        """Of the numbers and pointers in it."""
        return 1 if self.dtype is not None else sum(m.repeats * m.type.count for m in self.members)

    @functools.cached_property
    def has_pointers(self) -> bool:
        return self.pointee is not None or any(member.type.has_pointers for member in self.members)


VOID = CType("void", 0, is_opaque=True)


def scalars(member: Member) -> Iterator[Member]:
    """The numbers and pointers in a member, in order."""
    for i in range(member.repeats):
        name = member.name + (f"[{i}]" if member.repeats > 1 else "")
        start = member.offset + i * member.type.size
        if member.type.dtype is not None:
            yield Member(name, member.type, start)
        for part in member.type.members:
            path = f"{name}.{part.name}" if name and part.name else name or part.name
            yield from scalars(Member(path, part.type, start + part.offset, part.repeats))


def array_of(element: CType, shape: list[int]) -> CType:
    count, name = math.prod(shape), element.name + "".join(f"[{length}]" for length in shape)
    members = (Member("", element, 0, count),)
    return dataclasses.replace(
        element, name=name, size=count * element.size, dtype=None, pointee=None, members=members
    )


def _offset(member: Entry) -> int:
    location = member.get(Attribute.MEMBER_LOCATION, 0)  # a number, or the expression "add this number"
    return location if isinstance(location, int) else dwarf.leb128(io.BytesIO(location[1:]))


def _struct(entry: Entry, name: str, size: int, follows: bool) -> CType:
    if name in _NARROW_FLOATS:
        dtype = np.dtype(_NARROW_FLOATS[name])
        number = CType(name, dtype.itemsize, dtype)
        return number if size == number.size else CType(name, size, members=(Member("", number, 0, size),))
    parts = [
        p for p in entry.tagged(Tag.MEMBER, Tag.INHERITANCE) if Attribute.MEMBER_LOCATION in p.attributes
    ]
    members = tuple(
        Member(part.get(Attribute.NAME, ""), _type(part.get(Attribute.TYPE), follows), _offset(part))
        for part in parts
        if not part.get(Attribute.BIT_SIZE)
    )
    is_opaque = not size or len(members) < len(parts) or any(member.type.is_opaque for member in members)
    return CType(name, size, members=members, is_opaque=is_opaque, is_vector=bool(_VECTOR.fullmatch(name)))


def _type(entry: Entry | None, follows: bool = True) -> CType:
    """Only the outermost pointers are followed, since a type may point to itself."""
    if entry is None:
        return VOID
    name, size = symbols.plain_name(entry.get(Attribute.NAME, "")), entry.get(Attribute.BYTE_SIZE, 0)
    if entry.tag in _POINTERS:
        target = entry.get(Attribute.TYPE)
        pointee = _type(target, follows=bool(target and target.tag in _POINTERS)) if follows else VOID
        element, bracket, shape = pointee.name.partition("[")
        mark = _POINTERS[Tag(entry.tag)]
        return CType(f"{element} ({mark})[{shape}" if bracket else element + mark, 8, ADDRESS, pointee)
    if entry.tag in (Tag.STRUCTURE, Tag.CLASS):
        return _struct(entry, name, size, follows)
    if entry.tag in (Tag.BASE, Tag.ENUMERATION) and size in (1, 2, 4, 8):
        if kind := "i" if entry.tag == Tag.ENUMERATION else _KINDS.get(entry.get(Attribute.ENCODING)):
            return CType(name, size, np.dtype(f"{kind}{size}"), is_enum=entry.tag == Tag.ENUMERATION)
    elif entry.tag in (Tag.TYPEDEF, Tag.RESTRICT, Tag.ARRAY, *_QUALIFIERS):
        inner = _type(entry.get(Attribute.TYPE), follows)
        if entry.tag == Tag.ARRAY:
            bounds = entry.tagged(Tag.SUBRANGE)
            return array_of(
                inner, [b.get(Attribute.COUNT, b.get(Attribute.UPPER_BOUND, -1) + 1) for b in bounds]
            )
        if entry.tag in _QUALIFIERS and not inner.pointee:
            name = f"{_QUALIFIERS[Tag(entry.tag)]} {inner.name}"
        is_const = inner.is_const or entry.tag == Tag.CONST
        return dataclasses.replace(inner, name=name or inner.name, is_const=is_const)
    return CType(name or "void", size, is_opaque=True)


class Global(NamedTuple):
    """A `__constant__` or `__device__` variable."""

    member: Member
    has_initialiser: bool
    is_set_by_host: bool = False


def _has_initialiser(word: str, rest: str) -> bool:
    """PTX leaves out an initialiser that is all zeros, so only the declaration shows it."""
    rest = rest[max(rest.partition("\n")[0].find("__constant__"), 0) :]
    attribute = r"__\w+__\s*\((?:[^()]|\([^()]*\))*\)"
    pattern = rf"[^\n]*?\b{word}\b(?:[\s)]|\[[^\]]*\]|{attribute})*([;,={{])"
    return (match := re.match(pattern, rest)) is not None and match[1] in "={"


class DebugInfo:
    def __init__(self, ptx: str, source: Source) -> None:
        self._ptx, self._source = ptx, source
        self._files = {int(i): file for i, file in re.findall(r'\.file\s+(\d+)\s+"([^\n]*)"', ptx)}
        self._entries = {
            nvcc.stable(entry.get(Attribute.LINKAGE_NAME, "")): entry
            for entry in dwarf.read(ptx)
            if entry.tag in (Tag.SUBPROGRAM, Tag.VARIABLE)
        }

    def parameters(self, symbol: str) -> tuple[Member, ...] | None:
        if symbol not in self._entries:
            return None
        parameters = self._entries[symbol].tagged(Tag.PARAMETER)
        return tuple(Member(p.get(Attribute.NAME, ""), _type(p.get(Attribute.TYPE))) for p in parameters)

    def _declaration(self, entry: Entry) -> str:
        """The user's text from the line that declares it."""
        text = self._source.text_of(self._files.get(entry.get(Attribute.FILE), ""))
        return without_comments(text).split("\n", max(entry.get(Attribute.LINE, 0) - 1, 0))[-1]

    def undefined_members(self, kernel: str) -> list[str]:
        """The `static const` members of classes that the kernel takes references to.

        nvcc refuses these. NVRTC reads them as zero, of which optimised PTX has no trace.
        """
        static = re.compile(r"(?:[^\n]*[;{:])?\s*static\s+const\b(?![^;]*__(?:device|constant)__)")
        suspects = {
            symbol
            for symbol in re.findall(r"\.global [^;=\n]* (_ZN\w+);", self._ptx)
            if symbol in self._entries and "_INTERNAL" not in symbol
            if static.match(self._declaration(self._entries[symbol]))
        }
        used = program_of(self._ptx, kernel).variables if suspects else ()
        return [symbols.plain_name(variable.name) for variable in used if variable.name in suspects]

    def variable(self, symbol: str) -> Global | None:
        if (entry := self._entries.get(symbol)) is None:
            return None
        name = symbols.plain_name(entry.get(Attribute.NAME, ""))
        type_ = _type(entry.get(Attribute.TYPE))
        word = re.escape(name.rpartition("::")[2])
        copy = re.compile(rf"\bcudaMemcpyToSymbol\w*\s*\(\s*&?(\w+::)*{word}\b")
        is_set_by_host = any(copy.search(without_comments(text)) for text in self._source.texts)
        has_initialiser = type_.is_const or _has_initialiser(word, self._declaration(entry))
        return Global(Member(name, type_), has_initialiser, is_set_by_host)
