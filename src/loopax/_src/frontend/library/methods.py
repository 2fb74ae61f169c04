"""The methods of lists, and of the dicts and sets that are not in memory. See Note [Containers]."""

from collections.abc import Sequence
from typing import Any

from loopax._src.frontend import (
    classes,
    containers,
    heap,
    keys,
    lists,
    merge,
    operators,
    protocols,
)
from loopax._src.frontend.containers import call
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Method
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.library import standard, tables
from loopax._src.frontend.stdlib import mappings, sequences
from loopax._src.frontend.values import Num, Stack, is_number, is_static

_LONGEST_NETWORK = 6  # items, of a list that is sorted in registers
_OF_STACKS: dict[str, Any] = {"append": lists.append, "pop": lists.pop, "clear": lists.clear}
_CHANGES_A_SET = ("add", "clear", "discard", "pop", "remove", "update")


def invoke(cx: Context, method: Method, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    owner, name = method.owner, method.name
    if name in ("__getitem__", "__contains__", "__len__"):
        return call(cx, getattr(sequences, name.strip("_") + "_"), owner, *args)
    if name == "copy":
        return call(cx, heap.class_of(owner), owner)
    if name == "sort":
        return tables.invoke(cx, method, _sort, [owner, *args], keywords)
    rule = _of_list if containers.is_list(owner) else _of_set if type(owner) is set else _of_dict
    return tables.invoke(cx, method, rule, [owner, name, *args], keywords)


def _is_python(x: Any) -> bool:
    """Whether Python can compare it without running any of the user's code."""
    return is_static(x) and not any(map(protocols.is_object, classes.within(x)))


def _changed(cx: Context, box: Any, name: str, *args: Any) -> Any:
    contents = containers.plain(cx, box)
    result = containers.attempt(cx, getattr(contents, name), *args)
    containers.update(cx, box, contents)
    return result


def _of_list(cx: Context, owner: Any, name: str, /, *args: Any) -> Any:
    if name in ("index", "count", "remove"):
        items = containers.plain(cx, owner)
        if name == "remove":
            _of_list(cx, owner, "pop", _of_list(cx, owner, "index", *args))
            return None
        if _is_python((items, args)):
            return containers.attempt(cx, getattr(items, name), *args)
        return call(cx, getattr(sequences, name), owner, *args)
    if name == "extend":
        return _extend(cx, owner, *args)
    position = keys.known(args[0]) if args and name in ("pop", "insert") else None
    owner = containers.in_memory(cx, owner) if isinstance(position, Num) else owner
    owner = containers.changeable(cx, owner, name != "reverse")
    if not isinstance(owner, Stack):
        return _changed(cx, owner, name, *(args if position is None else (position, *args[1:])))
    if name in _OF_STACKS and position in (None, -1):
        return tables.invoke(cx, Method(name, owner), _OF_STACKS[name], [owner, *args[name == "pop" :]], {})
    return call(cx, getattr(sequences, name), owner, *args)


def _extend(cx: Context, owner: Any, iterable: Any) -> None:
    source = containers.plain(cx, iterable)
    if isinstance(source, Stack):
        call(cx, sequences.extend_by_list, owner, source)
    elif (few := standard.few(cx, source := protocols.iterable(cx, source))) is None:
        call(cx, sequences.extend, owner, source)
    else:
        for x in few:
            _of_list(cx, owner, "append", x)


def _sort(cx: Context, owner: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    items, reverse = containers.plain(cx, owner), keys.known(reverse)
    if not isinstance(items, Stack) and is_static(reverse):
        pairs = [(x if key is None else cx.lift(call(cx, key, x)), x) for x in map(cx.lift, items)]
        is_short = len(pairs) <= _LONGEST_NETWORK and all(map(is_number, _leaves(pairs)))
        if _is_python([k for k, _ in pairs]):
            pairs = run_static(sorted, pairs, key=lambda pair: pair[0], reverse=reverse)
        else:
            if not is_short:
                containers.to_memory(cx, owner, Holding.STORED)
            pairs = _network(cx, pairs, reverse)
        if not isinstance(owner := containers.changeable(cx, owner, False), Stack):
            containers.update(cx, owner, [x for _, x in pairs])
            return
    call(cx, sequences.sort, containers.in_memory(cx, owner, Holding.STORED), key, reverse)


def _leaves(x: Any) -> Any:
    return (z for z in classes.within(x) if not isinstance(z, tuple | list))


def _network(cx: Context, pairs: list[Any], reverse: bool) -> list[Any]:
    """An insertion sort, which keeps the order of equal keys."""
    for last in range(1, len(pairs)):
        for k in range(last, 0, -1):
            x, y = pairs[k - 1], pairs[k]
            swaps = operators.truth(
                cx, operators.binary(cx, "lt", *((x[0], y[0]) if reverse else (y[0], x[0])))
            )
            pairs[k - 1 : k + 1] = merge.chosen(cx, swaps, (y, x), (x, y))
    return pairs


def _of_dict(cx: Context, owner: Any, name: str, /, *args: Any, **named: Any) -> Any:
    if name in ("keys", "values", "items") and not args:
        return _view(cx, owner, name)
    if name == "update":
        return call(cx, mappings.update, owner, *args, **named)
    args = (keys.known(args[0]), *args[1:]) if args else args
    table = containers.plain(cx, owner)
    if not is_static(args[:1]):
        if name != "get":
            containers.in_memory(cx, owner)
        return containers.look_up(cx, owner, args[0], *(args[1:] or [None]))
    if name == "get" or (name == "setdefault" and args and run_static(table.__contains__, args[0])):
        return run_static(getattr(table, name), *args)
    return _changed(cx, containers.changeable(cx, containers.in_order(cx, owner), True), name, *args)


def _view(cx: Context, owner: Any, name: str) -> Any:
    """Of one that changes, it gives each value as it is when its turn comes."""
    if not containers.is_fixed(owner):
        return getattr(containers.in_order(cx, owner), name)()
    return call(cx, {"keys": mappings.Keys, "values": mappings.Values, "items": mappings.Items}[name], owner)


def _of_set(cx: Context, owner: Any, name: str, /, *args: Any) -> Any:
    if name in _CHANGES_A_SET or name.endswith("_update"):
        containers.in_memory(cx, owner)
    if not _is_python(given := [containers.plain(cx, x) for x in args]):
        return call(cx, call(cx, getattr, call(cx, mappings.Set, tuple(owner)), name), *args)
    result = run_static(getattr(owner, name), *given)
    return containers.made(cx, result) if type(result) is set else result
