"""Which rule, or which function of the prelude, stands for each function and method of the library."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src.base import limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import homes, ndarrays, pairs, traced, ufuncs
from loopax._src.frontend.arrays import views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Method
from loopax._src.frontend.homes import Home
from loopax._src.frontend.library import (
    builtins,
    creation,
    matrices,
    numeric,
    prelude,
    routed,
    selection,
    sharing,
    totals,
)
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import (
    Array,
    Complex,
    Num,
    Pair,
    describe,
    extents_of,
    has_pairs,
    is_known,
    is_static,
)


def _real_only(name: str, rule: Rule) -> Rule:
    """`rule`, with complex numbers left to the function of that name in `jax.numpy`."""

    @functools.wraps(rule)
    def either(cx: Context, *args: Any, **keywords: Any) -> Any:
        leaves = [cx.lift(x) for x in jax.tree.leaves((args, keywords), is_leaf=has_pairs)]
        chosen = routed.elementwise(name, getattr(jnp, name)) if any(map(has_pairs, leaves)) else rule
        return chosen(cx, *args, **keywords)

    return either


def _shortcut(name: str) -> Rule:
    """On float scalars, these mean the same in JAX and in NumPy, and need no trace."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 1 or not (isinstance(args[0], Num) and args[0].dtype == cx.float):
            return traced.call(cx, getattr(jnp, name), args, keywords)
        return numeric.FUNCTIONS[getattr(np, name)](cx, *args)

    return rule


def _part(k: int, cx: Context, x: Any) -> Any:
    """The real or the imaginary part. That of a complex array is a view."""
    if isinstance(x, Complex):
        return (x.first, x.second)[k]
    if isinstance(x, Array) and pairs.is_complex(x.dtype):
        return views.part(cx, x, int(k))
    if has_pairs(x):
        raise KernelError("Keys are not numbers.", "Use jax.random.key_data.")
    return ndarrays.freeze(creation.FUNCTIONS[np.zeros_like](cx, x)) if k else x


def _where(choose: Rule, cx: Context, condition: Any, *choices: Any, **keywords: Any) -> Any:
    return (
        choose(cx, condition, *choices, **keywords)
        if choices or keywords
        else selection.nonzero(cx, condition)
    )


def _conjugate(cx: Context, x: Any) -> Any:
    return routed.FUNCTIONS[np.conj](cx, x) if has_pairs(x) else x


_ON_NUMBERS = (
    abs,
    complex,
    divmod,
    float,
    int,
    pow,
    range,
    round,
    jnp.array,
    jnp.asarray,
    jnp.stack,
    jnp.concatenate,
)
_SHORTCUTS = "abs sqrt exp expm1 log log1p sin cos tan tanh floor ceil"

FACTS: dict[str, Rule] = {
    "shape": lambda cx, x: tuple(ndarrays.size(cx, [n]) for n in extents_of(x)),
    "ndim": lambda cx, x: len(extents_of(x)),
    "size": lambda cx, x: ndarrays.size(cx, extents_of(x)),
    "dtype": ndarrays.dtype_of,
    "itemsize": lambda cx, x: ndarrays.dtype_of(cx, x).itemsize,
}


def _fact(name: str) -> Rule:
    return lambda cx, a: FACTS[name](cx, ndarrays.as_array(cx, a))


FUNCTIONS: dict[Hashable, Rule] = {
    **{getattr(np, name): _fact(name) for name in ("shape", "ndim", "size")},
    **builtins.FUNCTIONS,
    **numeric.FUNCTIONS,
    **creation.FUNCTIONS,
    **sharing.FUNCTIONS,
    **totals.FUNCTIONS,
    **routed.FUNCTIONS,
    **matrices.FUNCTIONS,
    **{getattr(jnp, name): _shortcut(name) for name in _SHORTCUTS.split()},
    **{function: builtins.static_call(function) for function in (np.can_cast, np.promote_types)},
    np.concatenate: selection.concatenate,
    np.roll: selection.roll,
    is_static: lambda cx, x: is_static(x),  # for the prelude
    np.nonzero: selection.nonzero,
    np.ndindex: selection.ndindex,
    np.ndenumerate: selection.ndenumerate,
    np.isscalar: lambda cx, x: isinstance(x, Num | Pair) or (is_static(x) and np.isscalar(x)),
    np.iscomplexobj: lambda cx, x: pairs.is_complex(ndarrays.as_array(cx, x).dtype),
    np.real: functools.partial(_part, 0),
    np.imag: functools.partial(_part, 1),
}
FUNCTIONS |= {getattr(np, name): _real_only(name, FUNCTIONS[getattr(np, name)]) for name in numeric.UFUNCS}
FUNCTIONS[np.where] = functools.partial(_where, FUNCTIONS[np.where])

METHODS: dict[str, Rule] = {
    **creation.METHODS,
    **sharing.METHODS,
    **totals.METHODS,
    **{name: FUNCTIONS[getattr(np, name)] for name in ("clip", "round")},
    "item": builtins.item,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "nonzero": selection.nonzero,
}


def _is_key(callee: Any) -> bool:
    return isinstance(callee, Hashable) and not dataclasses.is_dataclass(type(callee))


def _is_listed(callee: Any) -> bool:
    return _is_key(callee) and callee in FUNCTIONS


def as_source(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Sequence[Any]] | None:
    """The function of the prelude that stands for this call, if one does, and its arguments."""
    if prelude.owns(callee):
        return callee, args
    if isinstance(callee, Method):
        function, args = prelude.METHODS.get(callee.name), [callee.owner, *args]
    elif is_static((args, keywords)):  # NumPy itself can run
        return None
    elif _is_key(callee) and callee in prelude.FUNCTIONS:
        function = prelude.FUNCTIONS[callee]
    elif _is_key(callee) and callee in prelude.OF_RUN_TIME_SIZES:
        shapes = [x.shape for x in args if isinstance(x, Array)]
        is_one = bool(args) and isinstance(args[0], Array) and len(shapes[0]) == max(map(len, shapes)) == 2
        function = prelude.OF_RUN_TIME_SIZES[callee] if is_one and not all(map(is_known, shapes)) else None
    else:
        function, args = prelude.of_ufunc(callee, args, keywords)
    if function is not None:
        _check_call(callee, function, args, keywords)
    return function and (function, args)


def _check_call(callee: Any, ours: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Refuses arguments that `ours`, which stands for `callee`, does not take."""
    signature = inspect.signature(ours)
    try:
        signature.bind(*args, **keywords)
    except TypeError as mismatch:
        name = callee.name if isinstance(callee, Method) else getattr(callee, "__name__", callee)
        named = [p.name for p in signature.parameters.values() if p.default is not p.empty]
        lacking = [word for word in keywords if word not in signature.parameters]
        if lacking and lacking[0] in _numpys_keywords(
            getattr(np.ndarray, name, None) if isinstance(callee, Method) else callee
        ):
            problem = f"NumPy's `{name}` takes `{lacking[0]}=`, but a kernel's does not."
        else:
            problem = f"In a kernel, `{name}` does not take these arguments: {mismatch}."
        fix = (
            f"Its options here are {', '.join(named)}, best given by name."
            if named
            else "Give it no options."
        )
        raise KernelError(problem, fix) from None


def _numpys_keywords(function: Any) -> Collection[str]:
    if isinstance(function, np.ufunc):
        return ("casting", "order", "subok", "signature")
    try:
        return inspect.signature(function).parameters if _is_numpys(function) else ()
    except ValueError:  # older versions of NumPy give none for what is written in C
        return ()


def _is_numpys(callee: Any) -> bool:
    owner = getattr(callee, "__self__", callee)
    home = getattr(getattr(callee, "__objclass__", callee), "__module__", "")
    return isinstance(owner, np.ufunc) or str(home).startswith("numpy")


def _by_numpy(function: Any, cx: Context, /, *args: Any, **keywords: Any) -> Any:
    """On literals NumPy itself runs, so that the shape of a result never waits for the kernel to run."""

    def as_local(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or not x.ndim:
            return x
        dtype = cx.int if x.dtype == np.int64 else jax.dtypes.canonicalize_dtype(x.dtype)
        return ndarrays.from_nested(cx, x.tolist() if 0 < x.size <= limits.SMALL else cx.lift(x), dtype)

    return jax.tree.map(as_local, run_static(function, *args, **keywords))


def takes_arrays(callee: Any) -> bool:
    """Whether a list is no more than its items to this function, and None is no answer."""
    if isinstance(callee, Method):
        return True
    is_numeric = (
        homes.is_in(homes.maker(callee), "numpy", "scipy", "math", "cmath")
        and homes.of_module(homes.maker(callee)) == Home.PYTHON
    )
    return is_numeric or _is_numpys(callee) or any(callee is function for function in _ON_NUMBERS)


def output_of(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """The `out` of a call to NumPy, if it has one, and the other arguments and keywords."""
    if prelude.has_options(callee, keywords):
        return None
    if isinstance(callee, np.ufunc) and len(args) == callee.nin + 1 and callee.nout == 1:
        return args[-1], args[:-1], keywords
    if "out" in keywords and (isinstance(callee, Method) or _is_listed(callee) or _is_numpys(callee)):
        return keywords["out"], args, {word: x for word, x in keywords.items() if word != "out"}
    return None


def store_result(cx: Context, out: Any, result: Any) -> Any:
    if out is None:
        return result
    if not isinstance(out, Array):
        raise KernelError(f"`out` must be an array, not {describe(out)}.", "Assign the result instead.")
    ufuncs.update(cx, out, lambda _, new: new, cx.lift(result))
    return out


def invoke(cx: Context, callee: Any, rule: Rule, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    try:
        return rule(cx, *map(cx.lift, args), **{word: cx.lift(value) for word, value in keywords.items()})
    except TypeError:
        _check_call(callee, rule, [cx, *args], keywords)
        raise


def call_method(cx: Context, method: Method, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return invoke(cx, method, METHODS[method.name], [method.owner, *args], keywords)


def rule_for(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Rule | None:
    if _is_key(callee) and callee in prelude.FUNCTIONS:
        return functools.partial(_by_numpy, callee)
    if _is_listed(callee):
        return FUNCTIONS[callee]
    return None if is_static((args, keywords)) else routed.of_scipy(callee)


def attribute(cx: Context, owner: Array | Num | Pair, name: str) -> Any:
    """None if there is no such attribute."""
    if name in FACTS:
        return FACTS[name](cx, owner)
    if name in ("real", "imag"):
        return _part(name == "imag", cx, owner)
    if name == "T":
        return sharing.transpose(cx, owner) if isinstance(owner, Array) else owner
    if name == "flat":
        return sharing.flat(cx, ndarrays.as_array(cx, owner))
    if name == "mT":
        return sharing.transpose(cx, owner, [*range(len(extents_of(owner)) - 2), -1, -2])
    return Method(name, owner) if name in METHODS or name in prelude.METHODS or name == "at" else None
