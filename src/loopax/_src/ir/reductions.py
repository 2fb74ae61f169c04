"""What the reductions of a map mean, and in which order they add.

| Kind | The result |
| --- | --- |
| add, mul, min, max, and, or, xor | That op, over the init and the terms |
| argmin, argmax | The counter at the first extreme term, or at the first NaN |
| bits | A word with bit i set where term i is true. Only the scheduler makes it, on lanes. |
| pick | The term at the counter that the last argmin or argmax before it chose |

With no iterations, each gives its init.

Note [Order of sums]. A gradient reruns the program, and must take the branches that the value took. So the
order of a float sum depends on its map alone. Lanes, threads and the device only choose who adds what.

- With a width of 1, or at most SHORT terms, they are added to the init in order.
- Up to BLOCK terms, term i goes to partial sum i % width. The upper half of those is added to the lower
  until one is left, which is added to the init.
- More terms are cut into blocks, and at most BLOCK runs of blocks. A run adds the totals of its blocks in
  order, and the totals of the runs are summed as one more block.

No number passes through more than about a hundred additions, which is as accurate as NumPy's pairwise sum.
A `Product` adds each run of DEPTH terms in order, with fused multiply-adds, and then the runs in order.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.ir.core import Const, Value
from loopax._src.ir.ops import Map

T = TypeVar("T")

FOLDS = ("add", "mul", "min", "max", "and", "or", "xor")
SEARCHES = ("argmin", "argmax")
KINDS = (*FOLDS, *SEARCHES, "pick")

SHORT, BLOCK, DEPTH = 16, 1024, 256


def width_for(most: int | None) -> int:
    """Enough partial sums to fill a CPU's adders, unless the terms are too few to pay for adding them up."""
    return 32 if most is None or most >= 256 else 16 if most >= 64 else 8


def rounds(kind: str, dtype: DType) -> bool:
    """Whether the order of the terms can change the result."""
    return kind in ("add", "mul") and dtypes.is_float(dtype)


def has_ties(kind: str, dtype: DType) -> bool:
    """Whether equal terms share the derivative."""
    return kind in ("min", "max") and dtypes.is_float(dtype)


def has_order(op: Map) -> bool:
    return any(rounds(kind, init.dtype) for kind, init in zip(op.kinds, op.inits, strict=True))


def identity(kind: str, dtype: DType) -> Const:
    if kind in ("min", "max", *SEARCHES):
        low, high = dtypes.extremes(dtype)
        return Const(dtype, high if kind.endswith("min") else low)
    return Const(dtype, {"mul": 1, "and": -1}.get(kind, 0))


# A state has one value for each reduction, but two for a search: the extreme so far, and its counter.


def state_of(kinds: Sequence[str], terms: Sequence[T], counter: T) -> list[T]:
    """The state of one iteration."""
    pairs = zip(kinds, terms, strict=True)
    return [x for kind, term in pairs for x in ((term, counter) if kind in SEARCHES else (term,))]


def empty_state(op: Map) -> list[Value]:
    terms: list[Value] = [identity(r.kind, r.term.dtype) for r in op.reductions]
    return state_of(op.kinds, terms, identity("min", op.counter.dtype))


def totals_of(kinds: Sequence[str], state: Sequence[T]) -> list[T]:
    """One value for each reduction, which has not met its init yet."""
    values = iter(state)
    return [[next(values), next(values)][1] if kind in SEARCHES else next(values) for kind in kinds]


def combine(
    apply: Callable[..., T],
    kinds: Sequence[str],
    left: Sequence[T],
    right: Sequence[T],
    is_first: T | None = None,
) -> list[T]:
    """The state of two sets of iterations together. `apply(kind, *args)` emits an elementwise op.

    Iterations that run in order need fewer ops. They give `is_first`, which says that `left` is empty.
    """
    pairs, state = iter(zip(left, right, strict=True)), []
    takes_right: Any = None
    for kind in kinds:
        x, y = next(pairs)
        if kind in SEARCHES:
            i, j = next(pairs)
            is_better = apply("not", _is_as_good(apply, kind, x, y))
            if is_first is None:
                takes_right = apply("select", apply("lt", j, i), _is_as_good(apply, kind, y, x), is_better)
            else:
                takes_right = apply("or", is_first, is_better)
            state += [apply("select", takes_right, y, x), apply("select", takes_right, j, i)]
        else:
            state.append(apply("select", takes_right, y, x) if kind == "pick" else apply(kind, x, y))
    return state


def _is_as_good(apply: Callable[..., T], kind: str, x: T, y: T) -> T:
    """Whether a search that has met the term x keeps it when it meets y."""
    ordered = apply("le", x, y) if kind == "argmin" else apply("le", y, x)
    return apply("or", ordered, apply("ne", x, x))
