"""The primitive, and how it transforms. No rule touches an array: each only edits the launch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from loopax._src import ir
from loopax._src.base import compat, dtypes
from loopax._src.primitive import compile, merging, placement, residuals, sharding
from loopax._src.primitive.launch import Launch, Port, Residual, jvp_program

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
) -> tuple[list[Any], list[int | None]]:
    mapped, new_dims = batched(launch, operands, dims), list[int | None]([0] * len(launch.results))
    if launch.gives_residual and not residuals.still_pays(mapped):
        nothing = placement.zeros(launch, launch.ports[-1], operands)
        found = bind(mapped.without_residual(), operands) if launch.results[:-1] else []
        return [*found, nothing], [*new_dims[:-1], None]
    if launch.residual and not launch.gives_residual:
        inputs = launch.residual.halves.first.params
        is_mapped = any(
            dim is not None for port, dim in zip(launch.operands, dims, strict=True) if port.param in inputs
        )
        if is_mapped and (dims[-1] is None or not residuals.still_pays(mapped)):
            return bind(mapped.without_residual(), operands[:-1]), new_dims
    return bind(mapped, operands), new_dims


def batched(launch: Launch, operands: Sequence[Any], dims: Sequence[int | None]) -> Launch:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    new_dims = _by_param(launch.operands, dims)

    def mapped(port: Port) -> Port:
        new = new_dims.get(port.param, 0)
        old = (dim if dim is None or new is None else dim + (dim >= new) for dim in port.layout.dims)
        return port._replace(layout=ir.Layout(port.layout.shape, (new, *old)))

    return dataclasses.replace(launch, ports=tuple(map(mapped, launch.ports)), sizes=(size, *launch.sizes))


class _Tangents(NamedTuple):
    """The launch that gives them, unless all are zero."""

    launch: Launch | None
    arrays: dict[ir.Value, Any]  # for each of its operands
    twins: dict[ir.Value, ir.Value]

    def of(self, launch: Launch, results: Sequence[Any]) -> list[Any]:
        found = _run(self.launch, self.arrays) if self.launch else {}
        keys = (port.param if port.flipped else self.twins.get(port.param) for port in launch.results)
        return [
            found[key] if key in found else ad.Zero(jax.typeof(result).to_tangent_aval())
            for key, result in zip(keys, results, strict=True)
        ]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, launch: Launch) -> tuple[list[Any], list[Any]]:
    value, plain = dataclasses.replace(launch, is_differentiated=True), launch.without_residual()
    count = len(plain.operands)
    derivative = _differentiate(plain, operands[:count], tangents[:count])
    if derivative.launch and not launch.residual and (residual := _residual_for(launch, derivative)):
        *results, words = bind(residuals.attached(value, residual, is_result=True), operands)
        taking = residuals.attached(derivative.launch, residual, is_result=False)
        derivative = _Tangents(taking, derivative.arrays | {taking.ports[-1].param: words}, derivative.twins)
    else:
        results = bind(value, operands)
    return results, derivative.of(launch, results)


def _residual_for(launch: Launch, derivative: _Tangents) -> Residual | None:
    """Only tangents that partial evaluation traces can be transposed later."""
    linear = [x for x in derivative.twins.values() if x.buffer.kind == "in"]
    if launch.is_transposed or not (derivative.launch and derivative.launch.results):
        return None
    if not all(isinstance(derivative.arrays[x], partial_eval.JaxprTracer) for x in linear):
        return None
    ports = (
        port._replace(flipped=port.is_result or port.param in linear) for port in derivative.launch.ports
    )
    return residuals.find(launch, derivative.launch.with_ports(ports), is_sure=False)


def tangents_of(
    launch: Launch, operands: Sequence[Any], tangents: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    return _differentiate(launch, operands, tangents).of(launch, results)


def _differentiate(launch: Launch, operands: Sequence[Any], tangents: Sequence[Any]) -> _Tangents:
    """A second launch gives the tangents, from the operands alone.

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
            ports.append(port._replace(param=twins[param], is_tangent=True))
            given[twins[param]] = moving[param] if is_input else arrays.get(param)
    derived = dataclasses.replace(launch, program=program, ports=tuple(ports))
    return _Tangents(derived if moving else None, given, twins)


def _transpose(cotangents: Sequence[Any], *operands: Any, launch: Launch) -> list[Any]:
    if launch.gives_residual:  # a launch that is itself linear
        return _transpose(cotangents[:-1], *operands, launch=launch.without_residual())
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
    # Traced operands and constant cotangents are `jax.grad` under `jit`, where one launch does all.
    if launch.residual and (
        not _is_foreseen(transposed) or _is_traced(operands[-1:]) > _is_traced(cotangents)
    ):
        transposed = transposed.without_residual()
    compile.check_transposable(transposed)  # now, while the user's call is on the stack
    found = _run(transposed, arrays)
    return [
        placement.like(found[port.param], x.aval) if port.param in found else None
        for port, x in zip(launch.operands, operands, strict=True)
    ]


def _is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _is_foreseen(launch: Launch) -> bool:
    """Whether it is the pullback that its residual was made for."""
    assert launch.residual is not None
    return launch.residual.pullback == tuple((port.param, port.flipped) for port in launch.ports[:-1])


def _drop_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(equation.invars), None
    launch = equation.params["launch"]
    # A flipped input needs its port to stay a parameter of the program.
    kept = [is_used or port.flipped for port, is_used in zip(launch.results, used, strict=True)]
    dropped = {port for port, keep in zip(launch.results, kept, strict=True) if not keep}
    outvars = [var for var, keep in zip(equation.outvars, kept, strict=True) if keep]
    launch = launch.without_residual() if launch.gives_residual and not kept[-1] else launch
    launch = launch.with_ports(port for port in launch.ports if port not in dropped)
    return [True] * len(equation.invars), equation.replace(outvars=outvars, params={"launch": launch})


batching.primitive_batchers[launch_p] = _batch
ad.primitive_jvps[launch_p] = _jvp
ad.primitive_transposes[launch_p] = _transpose
compat.register_dce(launch_p, _drop_unused)
# JAX's cache would hide where a launch stands, which the rule looks at. `compile` has caches of its own.
mlir.register_lowering(launch_p, functools.partial(merging.lower, sharding.lower), cacheable=False)
