"""A part of a JAX program that is lowered for the CPU, whatever the rest is lowered for.

A section is a primitive that holds a jaxpr. Each rule transforms that jaxpr as a function, with JAX's public
transformations, and makes a section of the result. So a section's derivative runs on the CPU too.
`runtime/offload.py` lowers it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, partial_eval, xla

from loopax._src.base import compat, jaxprs, private


class _Section(Primitive):
    multiple_results = True

    def is_high(self, *_: Any, **params: Any) -> bool:
        """Lowering expands any high-level primitive in the jaxpr, so JAX need not do it before."""
        return False


section_p = _Section("loopax_on_cpu")


def call(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)` as a section. As in `jax.jit`, the trace is cached by the identity of `f`."""
    jaxpr, results = jax.make_jaxpr(f, return_shape=True)(*args, **kwargs)
    operands = jax.tree.leaves((args, kwargs))
    body, constants = jaxprs.opened(jaxpr)
    makes_refs = any(type(effect).__name__ == "InternalMutableArrayEffect" for effect in jaxpr.effects)
    if makes_refs or any(isinstance(x, jax.Ref) for x in (*constants, *operands)):
        return jax.tree.unflatten(jax.tree.structure(results), _with_refs(body, constants, operands))
    if any(isinstance(x, jax.core.Tracer) for x in constants):  # transformations must see them
        jaxpr = jax.make_jaxpr(lambda c, xs: jax.core.eval_jaxpr(body, c, *xs))(constants, operands)
        operands = [*constants, *operands]
    return jax.tree.unflatten(jax.tree.structure(results), _section(jaxpr, *operands))


def _with_refs(body: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[jax.Array]:
    """A section is pure: it takes the values of the Refs, and gives their new ones after its results."""
    operands, count = [*constants, *arguments], len(body.outvars)
    pure = _discharged(body, len(constants), tuple(map(jax.typeof, operands)))
    results = _section(pure, *(x[...] if isinstance(x, jax.Ref) else x for x in operands))
    if not any(isinstance(x, jax.core.Tracer) for x in results):
        jax.block_until_ready(results[count:])  # so that a failure leaves the Refs as they were
    for ref, value in zip((x for x in operands if isinstance(x, jax.Ref)), results[count:], strict=True):
        ref[...] = value
    return results[:count]


@functools.lru_cache(maxsize=128)
def _discharged(body: Any, constants: int, types: tuple[Any, ...]) -> ClosedJaxpr:
    jaxpr = jax.make_jaxpr(lambda *xs: jax.core.eval_jaxpr(body, xs[:constants], *xs[constants:]))(*types)
    return private.load("A Ref in on_cpu", "state.discharge:discharge_state")(jaxpr)


@functools.partial(jax.jit, static_argnums=0)
def _section(jaxpr: ClosedJaxpr, *operands: Any) -> list[jax.Array]:
    """`jit` caches what the rules make of an eager call, so that it compiles once."""
    return section_p.bind(*operands, jaxpr=jaxpr)


def is_section(equation: Any) -> bool:
    return equation.primitive is section_p


def _where(mask: Iterable[bool], items: Iterable[Any]) -> list[Any]:
    return list(itertools.compress(items, mask))


def _unless(mask: Iterable[bool], items: Iterable[Any]) -> list[Any]:
    return _where((not flag for flag in mask), items)


def _merge(mask: Iterable[bool], where: Iterable[Any], unless: Iterable[Any]) -> list[Any]:
    where, unless = iter(where), iter(unless)
    return [next(where if flag else unless) for flag in mask]


# A probe tells a function which of its values a transformation has reached. It leaves no equation.
_probe_p = Primitive("loopax_probe")
_probe_p.multiple_results = True


def _probe_jvp(_: Any, tangents: Any, *, report: Callable[..., None]) -> tuple[list, list]:
    report(type(tangent) is not ad.Zero for tangent in tangents)
    return [], []


def _probe_batch(axis: Any, _: Any, dims: Any, *, report: Callable[..., None]) -> tuple[list, list]:
    report(dim is not None for dim in dims)
    return [], []


def _reached(values: Sequence[Any], witnesses: Sequence[Any] = ()) -> list[bool]:
    """Which values have a tangent or a mapped axis. Under `jvp`, a witness must have a tangent."""
    flags: list[bool] = []
    _probe_p.bind(*values, *witnesses, report=lambda found: flags.extend(found))
    return flags[: len(values)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr) -> tuple[list, list]:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    moved: list[bool] = []

    def with_tangents(primals: list[Any], tangents: list[Any]) -> tuple[list, list]:
        def f(*xs: Any) -> tuple[list, list]:
            results = jaxpr_as_fun(jaxpr)(*_merge(moving, xs, _unless(moving, primals)))
            moved[:] = _reached(results, xs)
            return _where(moved, results), results

        _, result_tangents, results = jax.jvp(f, _where(moving, primals), tangents, has_aux=True)
        return results, result_tangents

    results, result_tangents = call(with_tangents, list(primals), _where(moving, tangents))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in _unless(moved, jaxpr.out_avals))
    return results, _merge(moved, result_tangents, zeros)


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in operands]
    flowing = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    if not any(flowing):
        return [None] * len(operands)

    def transposed(constants: list[Any], cotangents: list[Any]) -> Any:
        def f(*xs: Any) -> list[Any]:
            return _where(flowing, jaxpr_as_fun(jaxpr)(*_merge(linear, xs, constants)))

        return jax.linear_transpose(f, *_where(linear, jaxpr.in_avals))(cotangents)

    results = call(transposed, _unless(linear, operands), _where(flowing, cotangents))
    return _merge(linear, results, itertools.repeat(None))


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, jaxpr: ClosedJaxpr
) -> tuple[list, list]:
    mapped: list[bool] = []

    def f(*xs: Any) -> tuple[list, list]:
        results = jaxpr_as_fun(jaxpr)(*xs)
        mapped[:] = _reached(results)
        return _where(mapped, results), _unless(mapped, results)

    batched = jax.vmap(f, tuple(dims) or None, (0, None), axis.name, axis.size, axis.spmd_name)
    with_axis, without = call(batched, *operands)
    return _merge(mapped, with_axis, without), [0 if flag else None for flag in mapped]


class _Halves(NamedTuple):
    """A jaxpr cut in two: what its known operands give, and the rest."""

    known: ClosedJaxpr  # gives the known results, then the new residuals
    rest: ClosedJaxpr  # takes the known operands that it needs, the new residuals, then the other operands
    needed: list[bool]  # for each known operand
    unknown_results: list[bool]


def _split(jaxpr: ClosedJaxpr, unknown: Sequence[bool]) -> _Halves:
    unknown_types = _where(unknown, jaxpr.in_avals)
    found: dict[str, Any] = {}

    def known_half(*known: Any) -> list[Any]:
        value = partial_eval.PartialVal
        operands = _merge(unknown, map(value.unknown, unknown_types), map(value.known, known))
        f = linear_util.wrap_init(jaxpr_as_fun(jaxpr), debug_info=jaxprs.opened(jaxpr)[0].debug_info)
        body, results, residuals = partial_eval.trace_to_jaxpr_nounits(f, operands)
        # A residual that is an operand need not make a trip through the CPU.
        needed = [any(x is residual for residual in residuals) for x in known]
        new = [residual for residual in residuals if not any(residual is x for x in known)]
        passed = [*_where(needed, known), *new]
        places = [list(map(id, passed)).index(id(residual)) for residual in residuals]

        def rest(passed: list[Any], xs: list[Any]) -> list[Any]:
            return jax.core.eval_jaxpr(body, [passed[place] for place in places], *xs)

        found.update(rest=jax.make_jaxpr(rest)(passed, unknown_types), needed=needed)
        found.update(unknown_results=[not result.is_known() for result in results])
        return [*(result.get_known() for result in results if result.is_known()), *new]

    return _Halves(jax.make_jaxpr(known_half)(*_unless(unknown, jaxpr.in_avals)), **found)


def _partial_eval(trace: Any, *operands: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    """Reverse mode runs the primal half of a jvp now, and keeps the linear half to transpose."""
    unknown = [not x.is_known() for x in operands]
    known = [x.pval.get_known() for x in _unless(unknown, operands)]
    if not any(unknown):
        return section_p.bind(*known, jaxpr=jaxpr)
    halves = _split(jaxpr, unknown)
    values, count = section_p.bind(*known, jaxpr=halves.known), halves.unknown_results.count(False)
    later = [*_where(halves.needed, known), *values[count:], *_where(unknown, operands)]
    staged = trace.default_process_primitive(section_p, later, {"jaxpr": halves.rest})
    return _merge(halves.unknown_results, staged, values[:count])


def _checkpoint(policy: Any, unknown: Sequence[bool], staged: Sequence[bool], equation: Any) -> tuple:
    """Under `jax.checkpoint`, a section saves nothing: the backward pass runs all of it again."""
    halves = _split(equation.params["jaxpr"], unknown)
    outvars = _unless(halves.unknown_results, equation.outvars)
    used = [k < len(outvars) for k in range(len(halves.known.out_avals))]
    known, reads = _pruned(halves.known, used)
    first = _with_jaxpr(equation, known, _where(reads, _unless(unknown, equation.invars)), outvars)
    residuals = [var for var in _unless(staged, equation.invars) if isinstance(var, Var)]
    return first, equation, halves.unknown_results, [True] * len(equation.outvars), residuals


def _drop_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    jaxpr, reads = _pruned(equation.params["jaxpr"], used)
    if not any(used) and not jaxpr.effects:
        return [False] * len(reads), None
    return reads, _with_jaxpr(equation, jaxpr, _where(reads, equation.invars), _where(used, equation.outvars))


def _pruned(jaxpr: ClosedJaxpr, used: list[bool]) -> tuple[ClosedJaxpr, list[bool]]:
    """The jaxpr of the results that are used, and which operands it reads."""
    body, constants = jaxprs.opened(jaxpr)
    body, reads = partial_eval.dce_jaxpr(body, used)
    return ClosedJaxpr(body, constants), reads


def _with_jaxpr(equation: Any, jaxpr: ClosedJaxpr, invars: list[Any], outvars: list[Any]) -> Any:
    return equation.replace(invars=invars, outvars=outvars, params={"jaxpr": jaxpr}, effects=jaxpr.effects)


ad.primitive_jvps[_probe_p] = _probe_jvp
batching.fancy_primitive_batchers[_probe_p] = _probe_batch

section_p.def_impl(functools.partial(xla.apply_primitive, section_p))
section_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[section_p] = _jvp
ad.primitive_transposes[section_p] = _transpose
batching.fancy_primitive_batchers[section_p] = _batch
partial_eval.custom_partial_eval_rules[section_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[section_p] = _checkpoint
compat.register_dce(section_p, _drop_unused)
