"""Finds C++ names in mangled symbols."""

import re
from collections.abc import Collection, Iterable


def plain_name(symbol: str) -> str:
    """The qualified name in a mangled symbol, without template arguments or unnamed namespaces."""
    parts, position = [], 3 if symbol.startswith("_ZN") else 2
    while symbol.startswith("_Z") and (length := re.match(r"L?(\d{1,4})", symbol[position:])):
        position += length.end() + int(length[1])
        parts.append(symbol[position - int(length[1]) : position])
        if not symbol.startswith("_ZN"):
            break
    return "::".join(part for part in parts if not part.startswith(("_GLOBAL__N_", "_INTERNAL"))) or symbol


def matching(name: str, symbols: Collection[str]) -> list[str]:
    return [name] if name in symbols else [symbol for symbol in symbols if plain_name(symbol) == name]


def unknown_kernel(name: str, symbols: Iterable[str]) -> str:
    names = [s if plain_name(s) == s else f"{plain_name(s)} ({s})" for s in symbols]
    return f"The source has no single kernel named {name!r}. Its kernels are: {', '.join(names) or 'none'}."
