"""Wrote NAME.jaxexport, with jax 0.10.2: later versions read what it exports, but not the reverse.

Those files stand for what users have stored, so they are never written again. A new format gets a new file.
Usage: python write_artifact.py NAME
"""

import linecache
import sys
from pathlib import Path

import jax
import numpy as np

import loopax

SOURCE = """\
def squares(x):
    total = 0.0
    for value in x:
        assert value >= 0, f"{value} is negative"
        total += value * value
    return total


def relax(u):
    for _ in range(3):
        u = 0.5 * (u + u[::-1] ** 2)
    return u.sum()


def peaks(x):
    found = [x[0]]
    for value in x:
        if value > found[-1]:
            found.append(value)
    return (np.array(found) ** 2).sum()
"""

# For each file: the function, whether it is mapped, and its argument's shape.
# Version 2 brought forks, and version 3 the arena.
ARTIFACTS = {
    "squares_v1": ("squares", jax.vmap, "batch, 3"),
    "relax_v2": ("relax", lambda f: f, "200000"),
    "peaks_v3": ("peaks", jax.vmap, "batch, 5000"),
}


def main(name):
    # Messages hold the name of a kernel's file, and JAX's debug information that of every caller.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    linecache.cache["squares.py"] = (len(SOURCE), None, SOURCE.splitlines(keepends=True), "squares.py")
    namespace = {"np": np}
    exec(compile(SOURCE, "squares.py", "exec"), namespace)
    function, transform, shape = ARTIFACTS[name]
    f = jax.jit(transform(loopax.kernel(namespace[function])))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    exported = jax.export.export(f, platforms=["cpu", "cuda"], disabled_checks=loopax.export_checks())(x)
    Path(__file__).with_name(f"{name}.jaxexport").write_bytes(exported.serialize(vjp_order=1))


if __name__ == "__main__":
    main(sys.argv[1])
