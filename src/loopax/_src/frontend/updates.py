"""Augmented assignments that may not do what their author expects."""

import ast
from typing import Any

import numpy as np

from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, classes, liveness
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Frame
from loopax._src.frontend.promotion import Kind, as_variable, cast, kind_of, promote
from loopax._src.frontend.values import Array, Num, is_number


def check_rebinding(f: Frame, name: str, old: Array, new: Array) -> None:
    """`name += ...` on a read-only array changes one name, where Python changes all that share its memory."""
    cx = f.cx
    if not aliases.is_numpys(cx, old):
        return
    cx.rebinds_argument = new.storage.is_update = True
    other = next(
        (
            f"`{seen}`" if frame is f else f"`{seen}` in `{frame.name}`"
            for frame in reversed(cx.frames)
            for seen in sorted(_read_later(frame))
            if (frame, seen) != (f, name) and aliases.may_share(cx, old, frame.peek(seen))
        ),
        None,
    )
    if other is None:
        return
    problem = (
        f"`{name}` is read-only, so this rebinds the name. In Python the update would also reach {other}"
    )
    fix = f"Update a copy of the whole array, made first with `.copy()`, or assign to `{name}` with `=`."
    fix += " To change the caller's array, pass `jax.new_ref(array)`."
    operands = dict(zip(cx.inputs, cx.operands, strict=False))
    is_numpys = any(isinstance(operands.get(a.storage.buffer), np.ndarray) for a in aliases.origins(cx, old))  # type: ignore[arg-type]
    if is_numpys or name not in _read_later(f):  # only a JAX array is expected to rebind
        raise KernelError(f"{problem}, but here it is lost.", fix)
    cx.warn(f"{problem}, which keeps its old values here.", fix)


def check_axisless(f: Frame, name: str, new: Any) -> None:
    """`name += ...` changes an array with no axes for all its names. Here that is a number."""
    if name not in f.axisless:
        return
    others = [x for frame in f.cx.frames for x in frame.needed(but=name if frame is f else "")]
    if any(x is f.axisless[name] for x in classes.within([*others, *f.shared_variables().values()])):
        raise KernelError(
            f"`{name}` is an array with no axes, which is a number here: its other names would not change.",
            "Give it the shape (1,), as in np.array([0.0]).",
        )
    f.cx.axisless.add(new)


def _read_later(f: Frame) -> frozenset[str]:
    return liveness.read_later(f.definition, f.active)


def operands(f: Frame, node: ast.BinOp | ast.AugAssign, name: str, x: Any, y: Any) -> tuple[Any, Any]:
    """The operands of an operator, which may be part of an update such as `s += v` or `h = h * 31 + c`."""
    cx = f.cx
    if not (is_number(x) and is_number(y)) or not any(_is_numpys_int(z) for z in (x, y)):
        return x, y
    target: ast.expr
    left: ast.expr
    if isinstance(node, ast.AugAssign):
        target, left, right = node.target, node.target, node.value
    else:
        statement = next((outer for outer in reversed(f.active) if isinstance(outer, ast.stmt)), None)
        if not isinstance(statement, ast.Assign):
            return x, y
        target, left, right = statement.targets[0], node.left, node.right
    if _is_same(left, target):
        check_accumulator(cx, name, x, y)
        if isinstance(target, ast.Subscript) and name in ("add", "sub"):
            y = _term(cx, x, y)
    sides = ((x, y, left), (y, x, right))
    x, y = (variable(cx, own, other) if _mentions(side, target) else own for own, other, side in sides)
    return x, y


def _is_numpys_int(x: Any) -> bool:
    return isinstance(x, Num) and not x.weak and dtypes.is_int(x.dtype)


def _is_same(node: ast.AST, target: ast.expr) -> bool:
    return type(node) is type(target) and ast.unparse(node) == ast.unparse(target)


def _mentions(node: ast.expr, target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple):
        return any(_mentions(node, part) for part in target.elts)
    return any(_is_same(part, target) for part in ast.walk(node))


def variable(cx: Context, total: Any, term: Any) -> Any:
    """A total that is still a literal, as it meets `term`. See Note [Default integers] in promotion.py."""
    if not (is_number(total) and isinstance(term, Num) and kind_of(cx, term) == Kind(dtypes.INT32)):
        return total
    kind = as_variable(cx, kind_of(cx, total))
    return kind.of(cast(cx, total, kind.dtype)) if kind.default and kind.weak else total


def _term(cx: Context, element: Any, term: Any) -> Any:
    """An element is updated in its own dtype, as a whole array is. Such updates can run in any order."""
    kind = promote(cx, kind_of(cx, element), kind_of(cx, term))
    return (
        Num(cast(cx, term, dtypes.INT32))
        if kind.default and kind_of(cx, element).dtype == dtypes.INT32
        else term
    )


def check_accumulator(cx: Context, name: str, total: Any, term: Any, of_array: bool = False) -> None:
    """Warns where a Python number gathers 8- or 16-bit integers, which wrap as they do in NumPy."""
    if cx.numba or name not in ("add", "sub", "mul"):
        return
    if not (is_number(total) and kind_of(cx, total).weak and isinstance(term, Num)):
        return
    if term.weak or not dtypes.is_int(term.dtype) or term.dtype.itemsize > 2:
        return
    fix = "Convert each element before any arithmetic on it, as in `int(a) * int(b)`."
    if not dtypes.is_float(kind_of(cx, total).dtype):
        problem = f"This total starts as a Python integer, but takes the dtype {term.dtype} of its terms"
        fix = "Use `np.sum`, which adds in 64 bits." if of_array else fix
        fix += f" If it should wrap, start it as `np.{term.dtype}({int(name == 'mul')})`."
    elif _may_have_wrapped(term):
        problem = f"The terms of this total are computed in {term.dtype}"
    else:
        return
    cx.warn(f"{problem}, and can wrap around, as in NumPy.", fix)


def _may_have_wrapped(x: Num) -> bool:
    magnitude = x.value.made_by("abs")
    return (magnitude.args[0] if magnitude else x.value).made_by("add", "sub", "mul", "shl") is not None
