"""Launches that give or take a residual. See Note [Residuals] in autodiff/residuals.py.

There are two ways to one. Within one block of a program for one device, merging.py has seen all, and may use
the whole budget. Elsewhere the words go through JAX, as any residual does. A `scan` then stacks them for
all its steps, and no rule can see that. So those are kept small beside the results.
"""

import dataclasses
import functools
import math

from loopax._src import autodiff, ir
from loopax._src.base import limits, phases
from loopax._src.base.errors import KernelError
from loopax._src.primitive import stored
from loopax._src.primitive.launch import Launch, Port, Residual


def _items(launch: Launch) -> int | None:
    return math.prod(launch.sizes) if all(isinstance(size, int) for size in launch.sizes) else None


def _small(launch: Launch, result_bytes: int, items: int) -> int:
    least, times = limits.RESIDUALS
    return min(max(least, times * result_bytes * items), launch.kept_bytes(items))


@functools.lru_cache(maxsize=128)
def find(value: Launch, pullback: Launch, is_sure: bool) -> Residual | None:
    """If it `is_sure`, the words go straight from the one launch to the other."""
    if not (items := _items(value)) or value.is_transposed or value.updates:
        return None
    result_bytes = sum(port.param.buffer.nbytes for port in value.results)
    most = value.kept_bytes(items) if is_sure else _small(value, result_bytes, items)
    both = pullback.with_ports([*pullback.ports, *value.results])

    @phases.of("derivatives")
    def make() -> autodiff.Halves | None:
        budget = both.budget("cpu")
        assert budget is not None
        whole = both.swept(budget)
        swept = {x for x, port in zip(whole.params, both.ports, strict=True) if port.flipped}
        return autodiff.split(whole, swept, budget, items, most, is_sure)

    if not autodiff.may_pay(value.program, items):
        return None
    try:
        halves = stored.result(lambda: ("halves", both, both.rule_programs(), most, is_sure), make)
    except KernelError:  # a pullback raises it in its turn, and `jax.linearize` needs none
        return None
    return halves and Residual(halves, tuple((x.param, x.flipped) for x in pullback.ports), result_bytes)


def attached(launch: Launch, residual: Residual, is_result: bool) -> Launch:
    half = residual.halves.first if is_result else residual.halves.second
    port = Port(half.params[-1], ir.Layout((residual.halves.words,), tuple(range(len(launch.sizes)))))
    return dataclasses.replace(launch, ports=(*launch.ports, port), residual=residual)


def still_pays(launch: Launch) -> bool:
    """Whether the residual does, once `vmap` has given it another axis."""
    assert launch.residual is not None
    sizes = [n for n, dim in zip(launch.sizes, launch.ports[-1].layout.dims, strict=True) if dim is not None]
    if not all(isinstance(size, int) for size in sizes):
        return False
    items = math.prod(sizes)
    return launch.residual.halves.pays(items, _small(launch, launch.residual.result_bytes, items))
