"""Lowers a section: in place in a CPU program, and through XLA's host offload in a GPU program."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from loopax._src.base import platforms
from loopax._src.base.sections import section_p
from loopax._src.runtime import gpu
from loopax._src.runtime.handler import TARGET

# Calling an export with symbolic sizes or several platforms inlines its functions. Only newer versions
# honour `no_inline`, and older ones would leave the section on the GPU.
REFINEMENT_KEEPS_SECTIONS = jax.__version_info__ >= (0, 11, 2)

CustomCall = tuple[str, Any]  # its target, and its attributes or None
Vet = Callable[[Sequence[CustomCall], bool], None]  # also takes whether the program is being exported


def register_lowerings(vet: Vet) -> None:
    """`vet` sees the custom calls of each section of a GPU program, and may raise."""
    mlir.register_lowering(section_p, _refuse)
    mlir.register_lowering(section_p, _inline, "cpu")
    mlir.register_lowering(section_p, functools.partial(_offload, vet), "cuda")


def would_be_inlined(ctx: Any) -> bool:
    return bool(ctx.dim_var_values) and not REFINEMENT_KEEPS_SECTIONS


def _inline(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *operands)


def _refuse(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    platforms.refuse("A program with on_cpu or numba_call", ctx)


def _offload(vet: Vet, ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    """Emits the section as a function, and a call of it that XLA runs on the host."""
    if ctx.tokens_in.effects():
        raise NotImplementedError(
            "In a GPU program, on_cpu cannot run an ordered callback. Move it out of the section."
        )
    if would_be_inlined(ctx):
        raise NotImplementedError(
            "To export on_cpu for a GPU with symbolic sizes, or for several platforms, upgrade JAX to 0.11.2."
        )
    module = ctx.module_context
    # With the GPU's caches, a function that both devices call would be lowered only for one.
    for_cpu = module.replace(
        platforms=("cpu",), backend=None, lowering_cache={}, cached_primitive_lowerings={}
    )
    arguments, sizes = [*ctx.dim_var_values, *operands], len(ctx.dim_var_values)
    result_types = [mlir.aval_to_ir_type(module, aval) for aval in ctx.avals_out]
    function = func.FuncOp(
        "on_cpu", ir.FunctionType.get([x.type for x in arguments], result_types), ip=module.ip
    )
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    function.attributes["no_inline"] = ir.UnitAttr.get()
    module.symbol_table.insert(function)
    block = function.add_entry_block()  # type: ignore[attr-defined, unused-ignore]
    values = list(block.arguments)
    with ir.InsertionPoint(block):
        inner = ctx.replace(
            module_context=for_cpu, platforms=None, dim_var_values=values[:sizes], const_lowering={}
        )
        results = list(_inline(inner, *values[sizes:], jaxpr=jaxpr))
        # With JAX 0.10, XLA aborts on a section that returns its argument.
        func.ReturnOp(list(stablehlo.OptimizationBarrierOp(results).results) if results else [])
    calls = list(_custom_calls(function, module.symbol_table, set()))
    vet(calls, module.lowering_parameters.for_export)
    # XLA gathers the operands of a kernel, and would do so inside the section, where it has no collectives.
    is_fenced = _may_be_sharded(module) and any(target == TARGET for target, _ in calls)
    if is_fenced:
        arguments[sizes:] = _fenced(ctx, operands, ctx.avals_in)
    offloaded = func.CallOp(result_types, ir.FlatSymbolRefAttr.get(function.name.value), arguments)  # type: ignore[attr-defined, unused-ignore]
    offloaded.attributes["no_inline"] = ir.UnitAttr.get()
    _annotate(offloaded, "_xla_compute_type", "host")
    placed = [_place(result, aval) for result, aval in zip(offloaded.results, ctx.avals_out, strict=True)]
    return _fenced(ctx, placed, ctx.avals_out) if is_fenced else placed


def _may_be_sharded(module: Any) -> bool:
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return module.lowering_parameters.for_export or getattr(context, "num_devices", 1) > 1


def _fenced(ctx: Any, values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    """Those that lie on the GPU are then whole on every device."""
    chosen = [k for k, aval in enumerate(avals) if aval.memory_space != jax.memory.Space.Host]
    types = [jax.core.ShapedArray(avals[k].shape, avals[k].dtype) for k in chosen]
    rule = mlir.lower_fun(lambda *xs: gpu.fence(xs) if xs else [])
    found = rule(ctx.replace(avals_in=types, avals_out=types), *(values[k] for k in chosen))
    return list((dict(enumerate(values)) | dict(zip(chosen, found, strict=True))).values())


def _place(value: Any, aval: Any) -> Any:
    """Moves a result from the host to the memory that its type names."""
    # Symbolic sizes are resolved through a custom call only if it has its result's shape as an operand.
    shapes = [] if value.type.has_static_shape else [_shape_of(value)]
    op = stablehlo.CustomCallOp(
        [value.type], [value, *shapes], "annotate_device_placement", has_side_effect=ir.BoolAttr.get(True)
    )
    if shapes:
        op.attributes["indices_of_shape_operands"] = mlir.dense_int_elements([1])
    on_host = aval.memory_space == jax.memory.Space.Host
    _annotate(op, "_xla_buffer_placement", "pinned_host" if on_host else "device")
    return op.result


def _shape_of(value: Any) -> Any:
    vector = ir.RankedTensorType.get([1], ir.IntegerType.get_signless(32))
    sizes = (stablehlo.get_dimension_size(value, axis) for axis in range(value.type.rank))
    return stablehlo.concatenate([stablehlo.reshape(vector, size) for size in sizes], 0)


def _annotate(op: Any, name: str, value: str) -> None:
    op.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({name: ir.StringAttr.get(value)})


def _custom_calls(op: Any, symbols: Any, seen: set[str]) -> Iterator[CustomCall]:
    name, attributes = op.operation.name, op.attributes
    if name == "stablehlo.custom_call":
        config = attributes["mhlo.backend_config"] if "mhlo.backend_config" in attributes else None  # noqa: SIM401
        yield attributes["call_target_name"].value, config
    callee = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(name)
    if callee and (symbol := attributes[callee].value) not in seen:
        seen.add(symbol)
        yield from _custom_calls(symbols[symbol], symbols, seen)
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from _custom_calls(inner, symbols, seen)
