"""Lets a profile tell the backward sweep from the value, by the locations of its ops."""

import dataclasses

from loopax._src import ir


def as_backward(op: ir.Op) -> ir.Op:
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    regions = {
        name: dataclasses.replace(block, ops=tuple(map(as_backward, block.ops)))
        for name, block in fields.items()
        if isinstance(block, ir.Block)
    }
    location = op.location and dataclasses.replace(op.location, is_backward=True)
    return dataclasses.replace(op, location=location, **regions)
