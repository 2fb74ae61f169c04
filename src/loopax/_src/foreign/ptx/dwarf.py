"""Reads the tree of DWARF entries that a compiler's `-G` leaves in PTX."""

import dataclasses
import enum
import io
import re
from typing import Any

from loopax._src.foreign.ptx.literals import PtxError


class Tag(enum.IntEnum):
    ARRAY = 0x01
    CLASS = 0x02
    ENUMERATION = 0x04
    PARAMETER = 0x05
    MEMBER = 0x0D
    POINTER = 0x0F
    REFERENCE = 0x10
    STRUCTURE = 0x13
    TYPEDEF = 0x16
    UNION = 0x17
    INHERITANCE = 0x1C
    SUBRANGE = 0x21
    BASE = 0x24
    CONST = 0x26
    SUBPROGRAM = 0x2E
    VARIABLE = 0x34
    VOLATILE = 0x35
    RESTRICT = 0x37
    UNSPECIFIED = 0x3B


class Attribute(enum.IntEnum):
    LOCATION = 0x02
    NAME = 0x03
    BYTE_SIZE = 0x0B
    BIT_SIZE = 0x0D
    UPPER_BOUND = 0x2F
    ABSTRACT_ORIGIN = 0x31
    COUNT = 0x37
    MEMBER_LOCATION = 0x38
    FILE = 0x3A
    LINE = 0x3B
    ENCODING = 0x3E
    SPECIFICATION = 0x47
    TYPE = 0x49
    LINKAGE_NAME = 0x2007


# The forms in which an attribute is stored.
_STRING, _SIGNED, _UNSIGNED, _BLOCK, _PRESENT = 0x08, 0x0D, 0x0F, 0x09, 0x19
_NUMBER_BYTES = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x10: 4, 0x13: 4, 0x17: 4}
_BLOCK_LENGTH_BYTES = {0x03: 2, 0x04: 4, 0x0A: 1}
_REFERENCES = (Attribute.ABSTRACT_ORIGIN, Attribute.SPECIFICATION, Attribute.TYPE)


@dataclasses.dataclass(eq=False, repr=False)
class Entry:
    tag: int
    attributes: dict[int, Any]
    children: list["Entry"] = dataclasses.field(default_factory=list)

    def get(self, attribute: Attribute, default: Any = None) -> Any:
        """An entry inherits the attributes of the declaration that it completes."""
        origin = self.attributes.get(Attribute.ABSTRACT_ORIGIN, self.attributes.get(Attribute.SPECIFICATION))
        return self.attributes.get(attribute, origin.get(attribute, default) if origin else default)

    def tagged(self, *tags: Tag) -> list["Entry"]:
        return [child for child in self.children if child.tag in tags]


def _section(ptx: str, name: str) -> io.BytesIO:
    """Labels, which only the assembler can resolve, become zeros."""
    match = re.search(rf"\.section\s+\.{name}\s*\{{([^}}]*)\}}", ptx)
    data = bytearray()
    for bits, items in re.findall(r"\.b(\d+) ([^\n/]+)", match[1] if match else ""):
        for item in items.split(","):
            data += (int(item) if item.strip().isdigit() else 0).to_bytes(int(bits) // 8, "little")
    return io.BytesIO(data)


def _number(stream: io.BytesIO, size: int) -> int:
    return int.from_bytes(stream.read(size), "little")


def leb128(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := _number(stream, 1)) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _value(stream: io.BytesIO, form: int) -> Any:
    if form in _NUMBER_BYTES:
        return _number(stream, _NUMBER_BYTES[form])
    if form in _BLOCK_LENGTH_BYTES:
        return stream.read(_number(stream, _BLOCK_LENGTH_BYTES[form]))
    if form == _BLOCK:
        return stream.read(leb128(stream))
    if form == _STRING:
        return bytes(iter(lambda: _number(stream, 1), 0)).decode(errors="replace")
    if form in (_SIGNED, _UNSIGNED):  # no attribute that is used here is negative
        return leb128(stream)
    if form == _PRESENT:
        return True
    raise PtxError(f"The debug information has the unknown form {form:#x}.")


def read(ptx: str) -> list[Entry]:
    """Every entry of the one unit in `ptx`. An attribute that refers to another entry holds that entry."""
    stream, abbreviations = _section(ptx, "debug_abbrev"), {}
    while code := leb128(stream):
        tag, has_children = leb128(stream), _number(stream, 1)
        forms = list(iter(lambda: (leb128(stream), leb128(stream)), (0, 0)))
        abbreviations[code] = tag, has_children, forms

    stream = _section(ptx, "debug_info")
    end = 4 + _number(stream, 4)
    if (version := _number(stream, 2)) > 4:
        raise PtxError(f"The debug information is in DWARF {version}.")
    stream.seek(11)
    entries: dict[int, Entry] = {}
    parents = [Entry(0, {})]
    while parents and (offset := stream.tell()) < end:
        if not (code := leb128(stream)):
            parents.pop()
            continue
        tag, has_children, forms = abbreviations[code]
        entries[offset] = Entry(tag, {attribute: _value(stream, form) for attribute, form in forms})
        parents[-1].children.append(entries[offset])
        if has_children:
            parents.append(entries[offset])
    for entry in entries.values():
        entry.attributes |= {a: entries[entry.attributes[a]] for a in _REFERENCES if a in entry.attributes}
    return list(entries.values())
