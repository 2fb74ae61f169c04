"""A part of a JAX program that is lowered for the CPU, whatever the rest is lowered for.

A section is JAX's `compute_on` primitive with a compute type of our own. So JAX's rules transform it, and
its derivative is a section too, but the lowering is ours. Unlike JAX's, it nests, leaves no trace in a CPU
program, and lets the caller vet what XLA would otherwise abort on.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import core, xla_bridge
from jax._src.compute_on import compute_on_p
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import func, hlo

from loopax._src.base import platforms

_COMPUTE_TYPE = "loopax_cpu"

# Calling an export with symbolic sizes or several platforms inlines its functions. Only newer versions
# honour `no_inline`, and older ones would leave the section on the GPU.
REFINEMENT_KEEPS_SECTIONS = jax.__version_info__ >= (0, 11, 2)

CustomCall = tuple[str, Any]  # its target, and its attributes or None
Vet = Callable[[Sequence[CustomCall], bool], None]  # also takes whether the program is being exported


def call(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)` as a section. As in `jax.jit`, the trace is cached by the identity of `f`."""
    traced = jax.jit(f).trace(*args, **kwargs)
    jaxpr = traced.jaxpr
    results = compute_on_p.bind(
        *traced._consts,
        *jax.tree.leaves((args, kwargs)),
        jaxpr=jaxpr,
        compute_type=_COMPUTE_TYPE,
        out_memory_spaces=tuple(aval.memory_space for aval in jaxpr.out_avals),
        compiler_options_json=None,
    )
    return jax.tree.unflatten(traced.out_tree, results)


def is_section(equation: Any) -> bool:
    return equation.primitive is compute_on_p and equation.params["compute_type"] == _COMPUTE_TYPE


def register_lowerings(vet: Vet) -> None:
    """`vet` sees the custom calls of each section of a GPU program, and may raise."""
    default = mlir._lowerings[compute_on_p]

    def lower(rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
        if params["compute_type"] != _COMPUTE_TYPE:
            return default.rule(ctx, *operands, **params)
        return rule(ctx, operands, params["jaxpr"])

    rules: dict[str, Any] = {
        "cpu": _inline,
        "cuda": functools.partial(_offload, vet),
        "rocm": _refuse,
        "tpu": _refuse,
    }
    for platform, rule in rules.items():
        entry = dataclasses.replace(default, rule=functools.partial(lower, rule))
        mlir._platform_specific_lowerings[platform][compute_on_p] = entry


def _inline(ctx: Any, operands: Sequence[Any], jaxpr: Any) -> Any:
    return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(ctx, *operands)


def _refuse(ctx: Any, operands: Sequence[Any], jaxpr: Any) -> None:
    platforms.refuse("A program with on_cpu or numba_call", ctx)


def _offload(vet: Vet, ctx: Any, operands: Sequence[Any], jaxpr: Any) -> Any:
    """Emits the section as a function, and a call of it that XLA runs on the host."""
    if ctx.tokens_in.effects():
        raise NotImplementedError(
            "In a GPU program, on_cpu cannot run an ordered callback. Move it out of the section."
        )
    if ctx.dim_var_values and not REFINEMENT_KEEPS_SECTIONS:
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
        results = list(_inline(inner, values[sizes:], jaxpr))
        # With JAX 0.10, XLA aborts on a section that returns its argument.
        func.ReturnOp(list(hlo.OptimizationBarrierOp(results).results) if results else [])
    vet(list(_custom_calls(function, module.symbol_table, set())), module.lowering_parameters.for_export)
    offloaded = func.CallOp(result_types, ir.FlatSymbolRefAttr.get(function.name.value), arguments)  # type: ignore[attr-defined, unused-ignore]
    offloaded.attributes["no_inline"] = ir.UnitAttr.get()
    _annotate(offloaded, "_xla_compute_type", "host")
    return [_place(ctx, result, aval) for result, aval in zip(offloaded.results, ctx.avals_out, strict=True)]


def _place(ctx: Any, value: Any, aval: Any) -> Any:
    """Moves a result from the host to the memory that its type names."""
    shape = core.physical_aval(aval).shape
    sizes = None if core.is_constant_shape(shape) else [mlir.eval_dynamic_shape_as_tensor(ctx, shape)]
    op = mlir.custom_call(
        "annotate_device_placement",
        result_types=[value.type],
        operands=[value],
        result_shapes=sizes,
        has_side_effect=True,
        api_version=1,
    )
    _annotate(op, "_xla_buffer_placement", core.mem_space_to_kind(aval.memory_space))
    return op.result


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


def cpu_handlers() -> dict[str, dict[str, Any]]:
    """The capsules of the FFI handlers that are registered for the CPU, by target and by stage."""
    waiting = {
        name: fn for name, fn, version, _ in xla_client._custom_callback.get("cpu", []) if version == 1
    }
    bundles = {name: fn if isinstance(fn, dict) else {"execute": fn} for name, fn in waiting.items()}
    return bundles | {
        name: fn for name, fn in xla_client.custom_call_targets("cpu").items() if isinstance(fn, dict)
    }


def when_cuda_plugin_loads(callback: Callable[[Any], None]) -> None:
    """Calls back with the capsule of the plugin's `PJRT_Api`, now or once JAX finds it."""

    def if_cuda(c_api: Any) -> None:
        if c_api is getattr(xla_bridge._backend_factories.get("cuda"), "c_api", None):
            callback(c_api)

    xla_bridge.register_plugin_callbacks(if_cuda)
