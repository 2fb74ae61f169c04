"""The JAX primitive for code that JAX cannot look into, behind `kernel_call` and `numba_call`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from loopax._src.base import platforms
from loopax._src.base.side_effect import side_effect
from loopax._src.primitive import placement

SEQUENTIAL = ("sequential", "sequential_unrolled")
VMAP_METHODS = (*SEQUENTIAL, "expand_dims", "broadcast_all", "legacy_vectorized")

Results = tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Callee:
    """What a foreign call runs. Equal callees share a compilation, so `lower` should compare by value."""

    name: str
    """For messages, such as "kernel_call of 'saxpy'"."""
    lower: Callable[..., Sequence[jax.Array]]
    """`lower(platform, results, *operands)`: a JAX function, traced for "cpu" or "cuda" at lowering."""
    vmap_method: str | None = "sequential"
    has_side_effect: bool = False
    by_value: frozenset[int] = frozenset()
    """Operands that `vmap` must not give an axis."""
    updated: frozenset[int] = frozenset()
    """Operands that a result aliases, to which `vmap` must give the whole axis."""
    exportable: bool = True

    def __post_init__(self) -> None:
        if self.vmap_method is not None and self.vmap_method not in VMAP_METHODS:
            raise ValueError(f"vmap_method must be one of {VMAP_METHODS}, not {self.vmap_method!r}.")

    def __repr__(self) -> str:
        return self.name


def flatten_results(result_shape_dtypes: Any) -> tuple[Results, Any]:
    """The leaves of a user's description of results, with dtypes as JAX will have them, and its tree."""
    leaves, tree = jax.tree.flatten(result_shape_dtypes)
    for leaf in leaves:
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise TypeError(
                "result_shape_dtypes must be an array, a jax.ShapeDtypeStruct or a pytree of those, "
                f"but it holds {leaf!r}."
            )
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            raise TypeError(f"A result cannot have dtype {leaf.dtype}. For keys, return their raw data.")
        if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
            # Narrowing it silently would let the foreign code write past the end.
            raise ValueError(f"A result of dtype {leaf.dtype} needs jax_enable_x64.")
    return tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves), tree


def static_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} takes only integers that are known at trace time, not {value!r}.") from None


def result_positions(given: Any, arguments: int, results: int) -> list[int]:
    """Checks `output_indices`. By default the results follow the arguments."""
    total = arguments + results
    if given is None:
        return list(range(arguments, total))
    positions = [static_int(i, "output_indices") for i in (given if np.ndim(given) else [given])]
    if (
        len(positions) != results
        or len(set(positions)) < results
        or not all(0 <= i < total for i in positions)
    ):
        raise ValueError(
            f"output_indices must be {results} different positions in [0, {total}), one for each result "
            f"that has a parameter of its own, not {positions}."
        )
    return positions


def foreign_call(callee: Callee, results: Results, *operands: Any) -> list[jax.Array]:
    placement.refuse_partial_sums(callee.name, [jax.typeof(x) for x in operands])
    return foreign_call_p.bind(*operands, callee=callee, results=results)


def _abstract_eval(*operands: Any, callee: Callee, results: Results) -> tuple[list[Any], set[Any]]:
    mesh, varying = placement.mesh_of(operands), placement.varying_axes(operands)
    avals = [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=jax.NamedSharding(mesh, jax.P(*[None] * result.ndim)),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for result in results
    ]
    return avals, {side_effect()} if callee.has_side_effect else set()


def _jvp(primals: Any, tangents: Any, *, callee: Callee, results: Results) -> None:
    raise ValueError(
        f"{callee.name} cannot be differentiated: JAX cannot see what it computes. Give it a rule by "
        "calling it inside a jax.custom_vjp or jax.custom_jvp function, or put jax.lax.stop_gradient "
        "on its arguments."
    )


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, callee: Callee, results: Results
) -> tuple[list[jax.Array], list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    method = callee.vmap_method
    if method is None:
        raise NotImplementedError(f"To vmap {callee.name}, set vmap_method to one of {VMAP_METHODS}.")

    if method in SEQUENTIAL:

        def step(_: None, items: dict[int, jax.Array]) -> tuple[None, list[jax.Array]]:
            return None, foreign_call(callee, results, *(items.get(i, x) for i, x in enumerate(operands)))

        # A scan refuses a sharded axis, and the call would gather each item anyway.
        whole = jax.tree.map(placement.gathered, mapped)
        _, outputs = jax.lax.scan(step, None, whole, unroll=method == "sequential_unrolled")
        return outputs, [0] * len(results)

    if callee.by_value & mapped.keys():
        raise ValueError(
            f"vmap maps a scalar that {callee.name} takes by value, and one call can take only one. "
            f"Use vmap_method='sequential' in place of {method!r}, or pass the scalar as a pointer."
        )
    size = next(iter(mapped.values())).shape[0]

    def batched(i: int) -> jax.Array:
        if i in mapped:
            return mapped[i]
        if i in callee.by_value or (method == "legacy_vectorized" and i not in callee.updated):
            return operands[i]
        return jax.lax.broadcast(
            operands[i], [size if method == "broadcast_all" or i in callee.updated else 1]
        )

    results = tuple(jax.ShapeDtypeStruct((size, *result.shape), result.dtype) for result in results)
    return foreign_call(callee, results, *map(batched, range(len(operands)))), [0] * len(results)


def _lower(ctx: Any, *operands: Any, callee: Callee, results: Results) -> Any:
    if ctx.module_context.lowering_parameters.for_export and not callee.exportable:
        raise NotImplementedError(
            f"{callee.name} cannot be exported: its code exists only in this process. "
            "Write it as a loopax.kernel, which can."
        )

    def lower_for(platform: str, ctx: Any, *operands: Any) -> Any:
        whole = ctx.replace(avals_in=list(map(placement.anywhere, ctx.avals_in)))
        return mlir.lower_fun(functools.partial(callee.lower, platform, results))(whole, *operands)

    return platforms.lower_for_each(callee.name, lower_for, ctx, operands)


foreign_call_p = Primitive("loopax_foreign_call")
foreign_call_p.multiple_results = True
foreign_call_p.def_impl(functools.partial(xla.apply_primitive, foreign_call_p))
foreign_call_p.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[foreign_call_p] = _jvp
batching.primitive_batchers[foreign_call_p] = _batch
mlir.register_lowering(foreign_call_p, _lower)
