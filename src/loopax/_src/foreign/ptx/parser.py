"""Splits PTX into functions, declarations and instructions.

It knows no instruction and leaves operands as text, so PTX that only a GPU can run passes through.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from typing import NamedTuple

from loopax._src.foreign.ptx.literals import TYPES, PtxError, Type, integer

NAME = r"[A-Za-z_$%][\w$]*+"
MAX_NESTING = 100


_DECLARED_TYPES = TYPES | {"f16x2": TYPES["b32"], "bf16x2": TYPES["b32"]}
_DECLARED_TYPES |= dict.fromkeys(("texref", "surfref", "samplerref"), TYPES["b64"])


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: Type
    count: int = 1
    """Of elements. It is 0 for an array of unknown length."""
    align: int = 1
    qualifiers: frozenset[str] = frozenset()
    """Such as extern, ptr, v4, and array."""
    initial: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.count * self.type.bits // 8


@dataclasses.dataclass(eq=False)
class Label:
    targets: tuple[str, ...] = ()
    """The labels of a `.branchtargets` list."""


@dataclasses.dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    names: dict[str, Variable | Label | Function] = dataclasses.field(default_factory=dict)
    ranges: dict[str, tuple[Variable, int]] = dataclasses.field(default_factory=dict)
    """Declarations such as `%r<20>`, whose members enter `names` when they are first used."""

    def find(self, name: str) -> Variable | Label | Function | None:
        if name in self.names:
            return self.names[name]
        stem = name.rstrip("0123456789")
        if stem in self.ranges and 0 < len(name) - len(stem) < 10:
            first, count = self.ranges[stem]
            if int(name[len(stem) :]) < count:
                self.names[name] = dataclasses.replace(first, name=name)
                return self.names[name]
        return self.parent.find(name) if self.parent else None


class Instruction(NamedTuple):
    guard: str
    """Such as `%p1` or `!%p1`, or empty."""
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    scope: Scope
    line: int
    origin: tuple[int, int] | None
    """The file index and line of the source that it was compiled from."""
    start: int
    """The offset of the opcode in the module's text."""

    def __str__(self) -> str:
        return " ".join(f"{'.'.join((self.opcode, *self.modifiers))} {', '.join(self.operands)}".split())


@dataclasses.dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    parameters: list[Variable]
    returns: list[Variable]
    directives: dict[str, tuple[int, ...]]
    """Such as maxntid."""
    header: tuple[int, int]
    """The offsets of the parameter list, with its parentheses."""
    body_start: int | None = None
    """The offset after the opening brace. A mere declaration has none."""
    body: list[Instruction | Label] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        return [statement for statement in self.body if isinstance(statement, Instruction)]


class Module(NamedTuple):
    text: str
    """The source as ASCII with no comments. Every line keeps its number."""
    scope: Scope
    files: dict[int, str]
    spans: list[tuple[Variable | Function, int, int]]
    """The offsets in `text` of each declaration and definition outside a function."""

    @property
    def entries(self) -> dict[str, Function]:
        functions = [f for f in self.scope.names.values() if isinstance(f, Function)]
        return {f.name: f for f in functions if f.is_entry and f.body_start is not None}


_STRING = r'"[^"\n]*+"'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s*+)*+"
_ATTRIBUTE = r"\.attribute\s*+\((?:[^()]|\([^()]*+\))*+\)"
_STATEMENTS = {
    "label": rf"(?P<label_name>{NAME})\s*+:"
    r"(?:\s*+\.(?:branchtargets(?P<targets>[^;]*+)|(?:calltargets|callprototype)[^;]*+);)?",
    "instruction": rf"(?:@\s*+(?P<guard>!?\s*+{NAME})\s*+)?(?P<opcode>[a-z]\w*+(?:\s*+\.[\w:]++)*+)"
    r"(?P<operands>[^;]*+);",
    "open": r"\{",
    "close": r"\}",
    "loc": r"\.loc\s++(?P<loc_file>\d{1,9})\s++(?P<loc_line>\d{1,9})\s++\d++"
    r"(?:\s*+,\s*+function_name[^,;]*+,\s*+inlined_at(?:\s++\d++){3})?",
    "file": rf"\.file\s++(?P<file_index>\d{{1,9}})\s*+(?P<path>{_STRING})(?:\s*+,\s*+\w++)*+",
    "address_size": r"\.address_size\s++(?P<address_bits>\d++)",
    "ignored": rf"\.version\s++\d++\.\d++|\.target\s++\w++(?:\s*+,\s*+\w++)*+|\.section[^{{;]*+\{{[^}}]*+\}}"
    rf"|\.pragma(?:[\s,]|{_STRING})*+;|;",
    "alias": rf"\.alias\s++(?P<alias_name>{NAME})\s*+,\s*+(?P<aliased>{NAME})\s*+;",
    "function": rf"{_LINKAGE}\.(?P<kind>entry|func)\b\s*+(?:{_ATTRIBUTE}\s*+)?(?:\((?P<returns>[^()]*+)\))?"
    rf"\s*+(?P<name>{NAME})\s*+(?P<parameters>\([^()]*+\)|)"
    rf"(?P<directives>(?:\s*+\.pragma(?:[\s,]|{_STRING})*+;|\s*+\.\w++[\s\w,]*+)*+)\s*+(?P<end>[{{;])",
    "declaration": rf"{_LINKAGE}\.(?:reg|param|local|shared|global|const|tex)\b[^;]*+;",
}
_STATEMENT = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _STATEMENTS.items()))
_SPACE = re.compile(r"\s*+")
_QUALIFIER = re.compile(rf"\s*+(?:{_ATTRIBUTE}|\.align\s++(\w++)|\.([\w:]++))")
_DECLARATOR = re.compile(
    rf"({NAME})\s*+(?:<\s*+(\d{{1,9}})\s*+>)?((?:\s*+\[[^\[\]]*+\])*+)\s*+(?:=(.*+))?", re.DOTALL
)
_BRACKET_OR_COMMA = re.compile(r"[][(){},]")


def split(text: str) -> tuple[str, ...]:
    """Splits at the commas that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for mark in _BRACKET_OR_COMMA.finditer(text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[({" else -1
        elif depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    last = text[start:].strip()
    return (*parts, last) if parts or last else ()


def _flatten(text: str, shape: list[int]) -> list[str]:
    """The elements of an initialiser. Inner arrays that stop short are filled with zeros."""
    if not text.startswith("{"):
        return [text]
    if not shape or not text.endswith("}"):
        raise PtxError("the braces of an initialiser do not match its shape")
    flat: list[str] = []
    for item in split(text[1:-1]):
        elements = _flatten(item, shape[1:])
        flat += elements + ["0"] * (math.prod(shape[1:]) - len(elements) if item.startswith("{") else 0)
        if len(flat) > 2**24:
            raise PtxError("an initialiser is too long")
    return flat


def _declare(text: str, scope: Scope) -> list[Variable]:
    words, align, position = [], 0, 0
    while match := _QUALIFIER.match(text, position):
        position = match.end()
        if match[1] and "ptr" not in words:  # after .ptr, it is the alignment of what is pointed to
            align = integer(match[1])
        elif match[2]:
            words.append(match[2])
    space = next((w for w in words if w in ("reg", "param", "local", "shared", "global", "const", "tex")), "")
    type_ = next((_DECLARED_TYPES[word] for word in words if word in _DECLARED_TYPES), None)
    declarators = [_DECLARATOR.fullmatch(part) for part in split(text[position:])]
    if not (space and type_ and declarators and all(declarators)) or align & align - 1 or align > 2**16:
        raise PtxError(f"cannot read the declaration {' '.join(text.split())[:80]!r}")
    vector = [int(word[1]) for word in words if word in ("v2", "v4", "v8")][:1]
    variables = []
    for name, repeats, brackets, initialiser in (match.groups() for match in declarators if match):
        shape = [integer(size) if size.strip() else 0 for size in re.findall(r"\[(.*?)\]", brackets, re.S)]
        if len(shape) > 8 or any(not 0 <= size < 2**36 for size in shape) or math.prod(shape) >= 2**36:
            raise PtxError(f"{name} has an impossible size")
        initial = _flatten(initialiser.strip(), shape + vector) if initialiser else []
        count = math.prod(shape + vector) or len(initial)
        if len(initial) > count or (type_.bits == 1 and space != "reg"):
            raise PtxError(f"the declaration of {name} contradicts itself")
        natural = max(type_.bits // 8, 1) * math.prod(vector)
        qualifiers = frozenset(words + ["array"] * bool(shape))
        variable = Variable(name, space, type_, count, max(align, natural), qualifiers, tuple(initial))
        if repeats:
            scope.ranges[name] = variable, int(repeats)
        else:
            scope.names[name] = variable
        variables.append(variable)
    return variables


def _function(match: re.Match[str], scope: Scope) -> Function:
    def variables(text: str) -> list[Variable]:
        return [variable for part in split(text) for variable in _declare(part, scope)]

    directives = re.findall(r"\.(\w++)([\s\w,]*+)", re.sub(_STRING, "", match["directives"]))
    return Function(
        match["name"],
        match["kind"] == "entry",
        variables(match["parameters"][1:-1]),
        variables(match["returns"] or ""),
        {name: tuple(map(integer, split(values))) for name, values in directives if name != "pragma"},
        match.span("parameters"),
        match.end() if match["end"] == "{" else None,
    )


def _clean(source: str) -> str:
    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")

    text = re.sub(r"\r\n?", "\n", source.lstrip("\ufeff").rstrip("\0"))
    # ptxas refuses what is not ASCII even in a comment or a file's name.
    return re.sub(r"[^\t\n -~]", lambda m: " " if m[0].isspace() else "?", _COMMENT.sub(blank, text))


@functools.lru_cache(maxsize=64)
def parse(source: str) -> Module:
    module = Module(_clean(source), Scope(), {}, [])
    # Cooperative groups ask where the shared memory that a GPU keeps for them is.
    _declare(".shared .align 16 .b8 %reserved_smem_offset_1[1024]", module.scope)
    text, scopes = module.text, [module.scope]
    function, origin = None, None
    line, counted, position, function_start = 1, 0, 0, 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            line += text.count("\n", counted, position)
            counted = position
            match = _STATEMENT.match(text, position)
            kind = match.lastgroup if match else None
            outside = kind in ("function", "alias", "address_size")
            inside = kind in ("instruction", "label", "open", "close", "loc")
            if match is None or (outside if function else inside):
                raise PtxError(f"cannot read {text[position : position + 80].splitlines()[0]!r}")
            position, scope = match.end(), scopes[-1]
            if function and kind == "instruction":
                opcode, *modifiers = "".join(match["opcode"].split()).split(".")
                guard = "".join((match["guard"] or "").split())
                parts = guard, opcode, tuple(modifiers), split(match["operands"])
                function.body.append(Instruction(*parts, scope, line, origin, match.start("opcode")))
            elif function and kind == "label":
                if match["label_name"] in scope.names:
                    raise PtxError(f"{match['label_name']} is defined twice")
                label = scope.names[match["label_name"]] = Label(split(match["targets"] or ""))
                function.body.append(label)
            elif kind == "loc":
                # Lines of other files are those of inlined headers, which say less than their caller's.
                if origin is None or origin[0] == int(match["loc_file"]):
                    origin = int(match["loc_file"]), int(match["loc_line"])
            elif kind == "declaration":
                first, *_ = _declare(match[0][:-1], scope)
                if not function:
                    module.spans.append((first, *match.span()))
            elif kind == "open":
                if len(scopes) > MAX_NESTING:
                    raise PtxError("braces are nested too deeply")
                scopes.append(Scope(scope))
            elif kind == "close":
                scopes.pop()
                if function and len(scopes) == 1:
                    module.spans.append((function, function_start, position))
                    function = None
            elif kind == "function":
                inner = Scope(scope)
                declared = _function(match, inner)
                if declared.body_start is None:
                    scope.names.setdefault(declared.name, declared)
                    module.spans.append((declared, *match.span()))
                else:
                    function = scope.names[declared.name] = declared
                    scopes.append(inner)
                    function_start, origin = match.start(), None
            elif kind == "alias" and match["aliased"] in scope.names:
                scope.names[match["alias_name"]] = scope.names[match["aliased"]]
            elif kind == "file":
                module.files[int(match["file_index"])] = re.split(r"[/\\]", match["path"][1:-1])[-1]
            elif kind == "address_size" and match["address_bits"] != "64":
                raise PtxError("addresses must have 64 bits")
        if function:
            raise PtxError(f"the text ends inside {function.name}")
    except PtxError as error:
        raise PtxError(f"PTX line {line}: {error}.") from None
    return module
