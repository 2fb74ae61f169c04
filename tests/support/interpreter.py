"""Runs a prepared program in Python, with the iterations of every map in an order of the caller's choice."""

import functools
import math

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes

_OTHERS = {
    "select": lambda c, x, y: x if c else y,
    "fma": lambda x, y, z: x * y + z,
    "div": lambda x, y: x / y if isinstance(x, float) else _truncated(x, y),
    "rem": lambda x, y: x - y * _truncated(x, y),
    "copysign": math.copysign,
    "signed_like": math.copysign,
    **{name: getattr(math, name) for name in ("sin", "cos", "tanh", "exp", "sqrt")},
}


class Failed(Exception):
    """A check failed. Its arguments are the name of the error, the line and the values."""


def _truncated(x, y):
    return abs(x) // (abs(y) or 1) * (1 if (x < 0) == (y < 0) else -1)


@functools.cache
def function(kind, dtype):
    plain = (lambda x: x) if kind == "convert" else _OTHERS.get(kind) or ir.ELEMENTWISE[kind].fold
    if not dtypes.is_int(dtype):
        cast = bool if dtype == dtypes.BOOL else float
        return lambda *args: cast(plain(*args))
    low, high = dtypes.bounds(dtype)
    return lambda *args: (int(plain(*args)) - low) % (high - low + 1) + low


class _Values(dict):
    def __missing__(self, x):
        return x.value if isinstance(x, ir.Const) else _unset(x.dtype)


def _unset(dtype):
    return math.nan if dtypes.is_float(dtype) else True if dtype == dtypes.BOOL else 77


def run(program, inputs, order):
    """`inputs` has an array for each input parameter. `order(n)` gives the iterations of a map, in turn."""
    env = _Values({x: [0] * x.buffer.size for x in program.params})
    env.update({x: np.ravel(array).tolist() for x, array in inputs.items()})
    _block(program.body, env, order)
    return {x: np.array(env[x]) for x in program.params if x.buffer.kind == "out"}


def _block(block, env, order, *params):
    env.update(zip(block.params, params, strict=True))
    for op in block.ops:
        if isinstance(op, ir.Apply):
            env[op.result] = function(op.kind, op.result.dtype)(*[env[x] for x in op.args])
        else:
            env.update(zip(op.results, _run(op, env, order) or (), strict=True))
    return [env[x] for x in block.yields]


def _run(op, env, order):
    match op:
        case ir.Load():
            assert env[op.index] >= 0
            return [env[op.buffer][env[op.index]]]
        case ir.Store():
            buffer, index, x = env[op.buffer], env[op.index], env[op.value]
            assert index >= 0
            buffer[index] = function(op.combine, op.buffer.dtype)(buffer[index], x) if op.combine else x
        case ir.Check():
            if not env[op.ok]:
                raise Failed(op.failure.error, op.location.line, *(env[x] for x in op.values))
        case ir.If():
            return _block(op.then if env[op.condition] else op.other, env, order)
        case ir.Alloc():
            return [[0 if op.zeroed else _unset(op.buffer.dtype)] * op.buffer.buffer.size]
        case ir.Copy():
            env[op.target][:] = env[op.source][op.start : op.start + op.target.buffer.size]
        case ir.Loop():
            go, carries, i = env[op.go], [env[x] for x in op.inits], 0
            while go and i < env[op.count]:
                (go, *carries), i = _block(op.body, env, order, i, *carries), i + 1
            return carries
        case ir.Map():
            return _map(op, env, order)
        case _:
            raise NotImplementedError(type(op).__name__)


def _map(op, env, order):
    count, terms, failures = max(env[op.count], 0), {}, {}
    assert op.most is None or count <= op.most
    for i in order(count):
        try:
            terms[i] = _block(op.body, env, order, i)
        except Failed as failure:
            failures[i] = failure
    if failures:
        raise failures[min(failures)]
    results, chosen = [], None
    for k, (kind, init, _, result) in enumerate(op.reductions):
        column = [terms[i][k] for i in range(count)]
        if kind in ir.reductions.FOLDS:
            results.append(functools.reduce(function(kind, result.dtype), column, env[init]))
        elif not column:
            results.append(env[init])
        elif kind == "pick":
            results.append(column[chosen])
        else:
            results.append(chosen := int(getattr(np, kind)(column)))
    return results
