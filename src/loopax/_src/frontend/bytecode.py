"""What compiled code tells: whether a text is its source, and what it names."""

import __future__

import ast
import bisect
import contextlib
import dis
import functools
import inspect
import marshal
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

# These vary with the layout of the text, or with whether a module's imports were compiled along with it.
_PADDING = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}


def comes_from(code: types.CodeType, text: str) -> bool:
    """Whether Python makes the same instructions of the module `text`, at the same line."""
    wanted = _fingerprint(code)
    return any(
        _place(other) == _place(code) and _fingerprint(other) == wanted
        for other in _functions(text, code.co_flags & __future__.annotations.compiler_flag)
    )


def is_lambda(code: types.CodeType, node: ast.Lambda) -> bool:
    """Whether `node`, compiled on its own, gives `code`."""
    *_, made = _children(compile(ast.Expression(node), "", "eval", dont_inherit=True))
    return _fingerprint(made) == _fingerprint(code)


@functools.lru_cache(maxsize=16)
def _functions(text: str, flags: int) -> list[types.CodeType]:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it loaded the text
        found = [compile(text, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    for code in found:
        found.extend(_children(code))
    return found


def _children(code: types.CodeType) -> Iterator[types.CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, types.CodeType))


def _place(code: types.CodeType) -> tuple[Any, ...]:
    """Lambdas can share a line and a name, so their columns count too."""
    columns = set(code.co_positions()) if code.co_name == "<lambda>" else None
    return code.co_name, code.co_firstlineno, columns


def _fingerprint(code: types.CodeType) -> list[Any]:
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    offsets = [i.offset for i in instructions]

    def argument(instruction: Any) -> Any:
        if instruction.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, instruction.argval)
        if instruction.opcode not in dis.hasconst:
            return instruction.argval
        constant = code.co_consts[instruction.arg]
        # Equality would take 1 for 1.0, and 0.0 for -0.0. Version 2 does not record which objects are shared.
        return _fingerprint(constant) if isinstance(constant, types.CodeType) else marshal.dumps(constant, 2)

    parameters = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return [parameters, stars, *((_SYNONYMS.get(i.opname, i.opname), argument(i)) for i in instructions)]


class Named(NamedTuple):
    values: list[Any]  # of its globals and closure variables; of `a.b.c`, as far as modules lead
    called_bare: list[Any]  # those of them that it calls with no arguments
    attributes: set[str]
    imports: set[str]


def named_by(function: types.FunctionType) -> Named:
    """What the function and its inner functions name."""
    outside = dict(function.__globals__) if function.__closure__ else function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            outside[name] = cell.cell_contents
    paths, attributes, imports = _names_in(function.__code__)
    named = Named([], [], attributes, imports)
    for (root, *rest), is_bare in paths:
        value = outside.get(root)
        while rest and inspect.ismodule(value):
            value = getattr(value, rest.pop(0), None)
        named.values.append(value)
        named.called_bare.extend([value] * (is_bare and not rest))
    return named


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[tuple[tuple[str, ...], bool]], set[str], set[str]]:
    """The dotted names that start outside it, each with whether `()` follows; all attributes; and imports."""
    paths, attributes, imports = set(), set(), set()
    codes = [code]
    for inner in codes:
        codes += _children(inner)
        path: tuple[str, ...] = ()
        for op in (op for op in dis.get_instructions(inner) if op.opname not in _PADDING):
            if _SYNONYMS.get(op.opname, op.opname) == "LOAD_ATTR":
                attributes.add(op.argval)
                path += (op.argval,) * bool(path)
                continue
            if path:
                paths.add((path, op.opname in ("CALL", "PRECALL") and op.arg == 0))
            is_outside = op.opname == "LOAD_GLOBAL" or (
                op.opname == "LOAD_DEREF" and op.argval in code.co_freevars
            )
            path = (op.argval,) if is_outside else ()
            imports.update([op.argval] * (op.opname == "IMPORT_NAME"))
    return paths, attributes, imports
