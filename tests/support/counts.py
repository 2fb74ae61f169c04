"""Counts what the launches of a JAX function do as they run. No count depends on the machine."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from loopax._src import ir
from loopax._src.base import jaxprs
from loopax._src.base.dtypes import INT64
from loopax._src.primitive import hoisting
from loopax._src.primitive.launch import Launch, Port
from loopax._src.primitive.rules import bind, launch_p


class Counts(NamedTuple):
    work: int  # ops, where a copy, a product or a zeroing counts its elements or terms
    written: int  # bytes, to the tape and to arrays
    sines: int


class _Counting(ir.Rewriter):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def block(self, block, *params):
        for k, total in enumerate(map(sum, zip(*map(_fixed, block.ops), strict=True))):
            if total:
                self.b.accumulate(self.counts, k, ir.Const(INT64, total))
        return super().block(block, *params)

    def rewrite(self, op):
        if isinstance(op, ir.Product):
            lengths = (self.b.convert(self[n], INT64) for n in (*op.target.shape, op.left.shape[1]))
            self.b.accumulate(self.counts, 0, functools.reduce(functools.partial(self.b.op, "mul"), lengths))
        return super().rewrite(op)


def _fixed(op):
    match op:
        case ir.Push():
            return len(op.values), sum(x.dtype.itemsize for x in op.values), 0
        case ir.Store():
            return 1, op.value.dtype.itemsize, 0
        case ir.Copy(target=x) | ir.Alloc(buffer=x, zeroed=True):
            return x.buffer.size, x.buffer.nbytes, 0
    return 1, 0, int(isinstance(op, ir.Apply) and op.kind == "sin")


def _launch(launch, operands, totals):
    if halves := hoisting.split(launch):
        given = {port.param: x for port, x in zip(launch.operands, operands, strict=True)}
        kept = _launch(halves[0], [given[port.param] for port in halves[0].operands], totals)
        operands = [*(given[port.param] for port in launch.without_residual().operands), *kept]
        launch = halves[1]
    counts, program = ir.Value(ir.Buffer(INT64, 3, "out")), launch.runnable("cpu")
    ports = [Port(x, port.layout) for x, port in zip(program.params, launch.ports, strict=True)]
    ports.append(Port(counts, ir.Layout((3,), (None,) * len(launch.sizes))))
    program = _Counting(counts).run(dataclasses.replace(program, params=(*program.params, counts)))
    *results, found = bind(Launch(program, tuple(ports), launch.sizes, "raise", None), operands)
    totals += np.asarray(found)
    return results


def _run(jaxpr, consts, args, totals):
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(atoms):
        return [x.val if isinstance(x, Literal) else env[x] for x in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive is launch_p:
            results = _launch(eqn.params["launch"], read(eqn.invars), totals)
        elif eqn.primitive.name == "jit":
            results = _run(*jaxprs.opened(eqn.params["jaxpr"]), read(eqn.invars), totals)
        else:
            assert "loopax" not in str(eqn.params), f"a launch inside {eqn.primitive} would go uncounted"
            results = jaxprs.as_function(eqn)(*read(eqn.invars))
        env.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def counted(f, *args):
    """The leaves of `f(*args)`, and its `Counts`. It needs x64."""
    jaxpr, consts = jaxprs.opened(jax.make_jaxpr(f)(*args))
    jaxpr, used, _ = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    totals, consts = np.zeros(3, np.int64), [x for x, is_used in zip(consts, used, strict=True) if is_used]
    return _run(jaxpr, consts, jax.tree.leaves(args), totals), Counts(*totals.tolist())


def check_cost(f, *args, times=12, spare=0):
    """A pullback by the floats does at most so many `times` the ops, and writes 4 bytes for each."""
    moving = [k for k, x in enumerate(args) if np.asarray(x).dtype.kind == "f"]

    def floats(*values):
        results = f(*(dict(enumerate(args)) | dict(zip(moving, values, strict=True))).values())
        return [y for y in jax.tree.leaves(results) if y.dtype.kind == "f"]

    point = [args[k] for k in moving]
    results, value = counted(floats, *point)
    found, gradient = counted(lambda *xs: jax.vjp(floats, *xs)[1](list(map(np.ones_like, results))), *point)
    work = value.work + sum(map(np.size, point)) + spare
    assert gradient.work <= times * work and gradient.written <= 4 * times * work, (value, gradient)
    return found, gradient.work / work, gradient.written / work
