"""The primitive, and how it transforms. No rule touches an array: each only edits the launch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from loopax._src import ir
from loopax._src.base import compat, dtypes
from loopax._src.primitive import compile, merging, placement, sharding
from loopax._src.primitive.launch import Launch, Port, jvp_program

launch_p = Primitive("loopax")
launch_p.multiple_results = True


@launch_p.def_impl
def _run_now(*operands: Any, launch: Launch) -> Any:
    try:
        return xla.apply_primitive(launch_p, *operands, launch=launch)
    except FloatingPointError as error:  # under jax_debug_nans, which would name only the primitive
        problem = str(error).partition(" encountered")[0]
        where = f"the loopax kernel {launch.name} ({launch.program.location})"
        raise FloatingPointError(f"{problem} encountered in {where}") from None


def bind(launch: Launch, operands: Sequence[Any]) -> list[jax.Array]:
    return launch_p.bind(*placement.align(operands), launch=launch)


def _run(launch: Launch, arrays: dict[ir.Value, Any]) -> dict[ir.Value, jax.Array]:
    """Binds `launch`, with operands and results named by the parameters that they belong to."""
    results = bind(launch, [arrays[port.param] for port in launch.operands]) if launch.results else []
    return _by_param(launch.results, results)


def _by_param(ports: Sequence[Port], arrays: Sequence[Any]) -> dict[ir.Value, Any]:
    return {port.param: array for port, array in zip(ports, arrays, strict=True)}


@launch_p.def_abstract_eval
def _result_types(*operands: Any, launch: Launch) -> list[jax.core.ShapedArray]:
    return placement.result_types(launch, operands)


def _batch(
    operands: Sequence[Any], dims: Sequence[int | None], *, launch: Launch
) -> tuple[list[Any], list[int]]:
    return bind(batched(launch, operands, dims), operands), [0] * len(launch.results)


def batched(launch: Launch, operands: Sequence[Any], dims: Sequence[int | None]) -> Launch:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    new_dims = _by_param(launch.operands, dims)

    def mapped(port: Port) -> Port:
        new = new_dims.get(port.param, 0)
        old = (dim if dim is None or new is None else dim + (dim >= new) for dim in port.layout.dims)
        return port._replace(layout=ir.Layout(port.layout.shape, (new, *old)))

    return dataclasses.replace(launch, ports=tuple(map(mapped, launch.ports)), sizes=(size, *launch.sizes))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, launch: Launch) -> tuple[list[Any], list[Any]]:
    results = bind(dataclasses.replace(launch, is_differentiated=True), operands)
    return results, tangents_of(launch, operands, tangents, results)


def tangents_of(
    launch: Launch, operands: Sequence[Any], tangents: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """A second launch gives the tangents, so the only residuals of reverse mode are the operands.

    A transposed launch computes the gradient of <c, y> by its flipped inputs, where y are its flipped
    outputs. Its tangent is the gradient of <dc, y> + <c, dy>, which is again a transposed launch.
    """
    arrays = _by_param(launch.operands, operands)
    moving = {
        param: tangent
        for param, tangent in _by_param(launch.operands, tangents).items()
        if not isinstance(tangent, ad.Zero) and dtypes.is_float(param.dtype)
    }
    active = [param for param in moving if param.buffer.kind == "in"]
    if active and launch.on_error == "nan":  # a failed item's derivatives are NaN even where they would be 0
        outputs = (port.param for port in launch.ports if port.param.buffer.kind == "out")
        active += (param for param in outputs if dtypes.is_float(param.dtype))
    program, twins = jvp_program(launch.program, tuple(active))
    ports, given = [], {}
    for port in launch.ports:
        param, is_input = port.param, port.param.buffer.kind == "in"
        if is_input or param in moving:
            ports.append(port)
            given[param] = arrays.get(param) if is_input else moving[param]
        if param in twins:
            ports.append(port._replace(param=twins[param]))
            given[twins[param]] = moving[param] if is_input else arrays.get(param)
    found = _run(dataclasses.replace(launch, program=program, ports=tuple(ports)), given) if moving else {}
    keys = (port.param if port.flipped else twins.get(port.param) for port in launch.results)
    return [
        found[key] if key in found else ad.Zero(jax.typeof(result).to_tangent_aval())
        for key, result in zip(keys, results, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, launch: Launch) -> list[Any]:
    arrays = {**_by_param(launch.operands, operands), **_by_param(launch.results, cotangents)}
    ports = []
    for port in launch.ports:
        array = arrays[port.param]
        if (
            port.is_result
            and not port.flipped
            and (isinstance(array, ad.Zero) or not dtypes.is_float(port.param.dtype))
        ):
            continue
        if port.is_result:
            arrays[port.param] = ad.instantiate_zeros(array)
        flips = port.is_result or ad.is_undefined_primal(array)
        ports.append(port._replace(flipped=port.flipped != flips))
    transposed = launch.with_ports(ports)
    compile.check_transposable(transposed)  # now, while the user's call is on the stack
    found = _run(transposed, arrays)
    return [
        placement.like(found[port.param], x.aval) if port.param in found else None
        for port, x in zip(launch.operands, operands, strict=True)
    ]


def _drop_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(equation.invars), None
    launch = equation.params["launch"]
    # A flipped input needs its port to stay a parameter of the program.
    kept = [is_used or port.flipped for port, is_used in zip(launch.results, used, strict=True)]
    dropped = {port for port, keep in zip(launch.results, kept, strict=True) if not keep}
    outvars = [var for var, keep in zip(equation.outvars, kept, strict=True) if keep]
    launch = launch.with_ports(port for port in launch.ports if port not in dropped)
    return [True] * len(equation.invars), equation.replace(outvars=outvars, params={"launch": launch})


batching.primitive_batchers[launch_p] = _batch
ad.primitive_jvps[launch_p] = _jvp
ad.primitive_transposes[launch_p] = _transpose
compat.register_dce(launch_p, _drop_unused)
# JAX's cache would hide where a launch stands, which the rule looks at. `compile` has caches of its own.
mlir.register_lowering(launch_p, functools.partial(merging.lower, sharding.lower), cacheable=False)
