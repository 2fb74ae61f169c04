"""Programs that a test writes with the IR's builder, as JAX functions."""

import math

import numpy as np

from loopax._src import ir, lower
from loopax._src.primitive.launch import Launch, Port
from loopax._src.primitive.rules import bind


def function(build, *results):
    """`build(b, *inputs, *outputs)` gets flat buffers. `results` are the outputs' shapes and dtypes."""

    def run(*operands):
        types = [*((x.shape, x.dtype, "in") for x in operands), *((*result, "out") for result in results)]
        params = [
            ir.Value(ir.Buffer(np.dtype(dtype), math.prod(shape), kind)) for shape, dtype, kind in types
        ]
        b = ir.Builder()
        build(b, *params)
        program = lower.prepare(ir.Program("built", tuple(params), (), (), b.scope.finish()), ())
        ports = tuple(
            Port(param, ir.Layout(shape, ())) for param, (shape, _, _) in zip(params, types, strict=True)
        )
        return bind(Launch(program, ports, (), "raise", None), operands)

    return run


def matrix(buffer, shape, transposed=False):
    strides = (1, shape[0]) if transposed else (shape[1], 1)
    offset, *numbers = (ir.Const(np.dtype(np.int32), n) for n in (0, *strides, *shape))
    return ir.Matrix(buffer, offset, tuple(numbers[:2]), tuple(numbers[2:]))
