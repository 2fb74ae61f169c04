"""No program of the project leaves a GPU idle while one thread works. Nothing here runs on a device.

The count of operations is this file's own, and owes nothing to the model that made the plans.
"""

import contextlib
import importlib
import importlib.util
import math
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from support import gpu_free, pages

import loopax
from loopax._src import frontend, ir, stages
from loopax._src.base import settings
from loopax._src.lower.gpu.counts import is_rare
from loopax._src.primitive import compile

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))
pytest.importorskip("numba")

import derivatives  # noqa: E402
import natural  # noqa: E402
import programs  # noqa: E402
import workloads  # noqa: E402

MOST_OPERATIONS = 100_000
BUSY = 32  # threads, below which the device counts as idle
UNBOUNDED = 30  # trips of a loop that has no bound
ELEMENTS = 2**22  # of an array that fills an H100


def is_long(op):
    return isinstance(op, ir.Loop) and (op.most or math.inf) > ir.reductions.SHORT


def alone(block, threads):
    """The operations of one thread, in the parts of `block` that fewer than BUSY threads run.

    All of a team's threads go through a loop around maps, so only the long serial loops inside it count.
    """
    total = 0
    for op in () if threads >= BUSY else (op for op in block.ops if not is_rare(op)):
        trips = 1 if not isinstance(op, ir.Repeat) else UNBOUNDED if op.is_open else op.most
        lanes = min(op.spreading.lanes, trips) if isinstance(op, ir.Map) else 1
        if any(region.has(ir.Map) for region in op.regions) and isinstance(op, ir.Repeat):
            long = [x for x in op.body.ops if any(map(is_long, (x, *x.inner())))]
            runs = 0 if isinstance(op, ir.Map) else 1 if op.is_open else trips  # such a map has warps
            total += runs * alone(ir.Block((), tuple(long), ()), threads)
        else:
            inner = max((alone(region, threads * lanes) for region in op.regions), default=0)
            total += 1 + math.ceil(trips / max(lanes, 1)) * inner
    return total


def launches(f, *args):
    found, module = [], importlib.import_module("loopax._src.primitive.inspect")
    with mock.patch.object(module, "_report", lambda launch, platform: found.append((launch, platform))):
        loopax.inspect(f, *args, platform="cuda")
    return [launch for launch, platform in found if platform == "cuda"]


def worst(f, *args):
    counts = [0]
    for launch in launches(f, *args):
        if isinstance(staged := compile.staged(launch), stages.Staged):
            plans = (plan for plan, _ in staged.kernels.values() if isinstance(plan, ir.Schedule))
            counts += (alone(plan.program.body, math.prod(plan.sizes)) for plan in plans)
        elif staged is None:
            counts.append(alone(compile.schedule(launch, "cuda").program.body, math.prod(launch.sizes)))
    return max(counts)


def with_gradient(f):
    """`f`, and its gradient by every float."""

    def floats(tree):
        return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]

    def both(*args):
        _, pull = jax.vjp(lambda *args: floats(f(*args)), *args)
        return (results := f(*args)), floats(pull(floats(results)))

    return both


def test_the_count_sees_a_cliff():
    w = natural.ALL["squares"]
    with settings.override(host=False):
        assert worst(w.ours, *w.shapes) > 10**7


@pytest.mark.parametrize("name", natural.ALL)
def test_natural_functions(name):
    w = natural.ALL[name]
    assert worst(w.ours, *w.shapes) <= MOST_OPERATIONS


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, w in natural.ALL.items() if "Gradient" not in w.title])
def test_gradients_of_natural_functions(name):
    w = natural.ALL[name]
    assert worst(with_gradient(w.ours), *w.shapes) <= MOST_OPERATIONS


@pytest.mark.parametrize(
    "name", ["softmax", "cholesky", "kalman_256", pytest.param("kalman_8192", marks=pytest.mark.slow)]
)
def test_small_maps_and_products_in_a_loop_are_one_launch(name):
    w = natural.ALL[name]
    found = launches(w.ours if name == "softmax" else with_gradient(w.ours), *w.shapes)
    for launch in found:
        staged = compile.staged(launch)
        (plan,) = [x.plan for x in staged.kernels.values()] if staged else [compile.schedule(launch, "cuda")]
        assert plan.team >= 32 and not plan.flags
        assert staged is None or len(staged.steps) == 1


def natural_programs(mesh):
    return {f"{name} {k}": (f, *w.shapes) for name, w in natural.ALL.items() for k, f in enumerate(w[1:3])}


@pytest.mark.slow
@gpu_free.needs_gpu_compiler
def test_the_counts_in_the_manual():
    """It prints the table. XLA's counts change with its version, so they are held only for one."""
    compiled, rows = gpu_free.compile_for_gpu(natural_programs), []
    for name, w in natural.ALL.items():
        ours, theirs = (compiled[f"{name} {k}"].counts for k in range(2))
        plans = [compile.staged(launch) for launch in launches(w.ours, *w.shapes)]
        parts = [
            y
            for x in plans
            for y in ([k.plan for k in x.kernels.values()] if isinstance(x, stages.Staged) else [x])
        ]
        on_host = sum(x.work for x in parts if isinstance(x, stages.OnHost | stages.Offloaded))
        serial = f"{on_host / 1e6:,.0f} million, on the host" if on_host else f"{worst(w.ours, *w.shapes):,}"
        rows.append(f"| {w.title} | {ours[0]:,} | {ours[1]:,} | {serial} | {theirs[0]:,} | {theirs[1]:,} |")
    print("", *rows, sep="\n")
    assert all(compiled[f"{name} 0"].counts == (1, 0) for name in list(natural.ALL)[:4])
    assert jax.__version__ != "0.10.2" or "\n".join(rows) in (ROOT / "docs/gpu.md").read_text()


def grown(shapes):
    """A function that lengthens the longest axes of these shapes, until an array fills the device."""
    longest = max((n for shape in shapes for n in shape), default=0)
    sizes = [(math.prod(shape), shape.count(longest)) for shape in shapes if longest in shape and all(shape)]
    factor = max(min((int((ELEMENTS / size) ** (1 / axes)) for size, axes in sizes), default=1), 1)
    return lambda shape: tuple(n * factor if n == longest else n for n in shape)


WHOLE = [*programs.WHOLE, *derivatives.LONG, *derivatives.OBJECTIVES]
WORKLOADS = {
    **{f"{w.name}-{w.dtype}": w for w in (*workloads.ALL, *WHOLE)},
    **{f"{w.name}-kept": programs.with_its_loop(w) for w in programs.BATCHED if w.dtype == "float32"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark_workloads(name):
    w = WORKLOADS[name]
    static = {"steps": w.steps} if getattr(w, "steps", 0) else {}
    f, arrays = (jax.vmap if w.name == "reprojection" else lambda f: f)(w.function), w.arguments()
    with w.precision():
        results = jax.tree.leaves(jax.eval_shape(lambda *args: f(*args, **static), *arrays))
        larger = grown([x.shape for x in (*arrays, *results)])
        for shape_of in (tuple, larger):
            args = [jax.ShapeDtypeStruct(shape_of(x.shape), x.dtype) for x in arrays]
            assert worst(with_gradient(lambda *args: f(*args, **static)), *args) <= MOST_OPERATIONS


def check_the_kernels_of(script, grows=True):
    """Runs it, and then plans each call that it traced: as it was, and on larger arrays if it takes them."""
    calls, trace, before = [], frontend.trace, jax.config.jax_enable_x64

    def record(kernel, name, location, args, kwargs, extents, summed, *options):
        traced = trace(kernel, name, location, args, kwargs, extents, summed, *options)
        leaves, tree = jax.tree.flatten((args, kwargs))
        types = {k: jax.typeof(x) for k, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        statics = [None if k in types else x for k, x in enumerate(leaves)]
        calls.append((kernel, tree, statics, types, extents, summed, jax.config.jax_enable_x64))
        return traced

    try:
        with mock.patch.object(frontend, "trace", record):
            runpy.run_path(str(script), run_name="__main__")
    finally:
        jax.config.update("jax_enable_x64", before)
    planned = 0
    for kernel, tree, statics, types, extents, summed, x64 in calls:
        for shape_of in (tuple, grown([extents, *(x.shape for x in types.values())]))[: 1 + grows]:
            grid = shape_of(extents)

            def call(arrays, kernel=kernel, tree=tree, statics=statics, grid=grid, summed=summed):
                args, kwargs = tree.unflatten(arrays.get(k, x) for k, x in enumerate(statics))
                return (loopax.grid(kernel, grid, sum=summed) if grid else kernel)(*args, **kwargs)

            arrays = {k: jax.ShapeDtypeStruct(shape_of(x.shape), x.dtype) for k, x in types.items()}
            for f in (call, with_gradient(call)):
                # It may write to its arguments, take only its own shapes, or have no derivative.
                with jax.enable_x64(x64), contextlib.suppress(loopax.KernelError, TypeError, ValueError):
                    assert worst(f, arrays) <= MOST_OPERATIONS, (kernel, arrays, f)
                    planned += 1
    assert planned >= len(calls)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages.ALL, ids=lambda page: page.stem)
def test_the_manual(page, tmp_path, monkeypatch):
    script = pages.script(page, tmp_path, monkeypatch)
    # What a page does to JAX's devices cannot be done in this process, and changes no plan.
    script.write_text(re.sub(r"jax\.config\.update\(.jax_num_cpu_devices.*", "", script.read_text()))
    if "make_mesh" in script.read_text():
        script.write_text(re.sub(r"make_mesh\(\(\d+,\)", "make_mesh((1,)", script.read_text()))
    check_the_kernels_of(script)


EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "@loopax.kernel" in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [path for path in EXAMPLES if path.stem != "distributed"], ids=lambda x: x.stem
)
def test_examples(path, tmp_path, monkeypatch):
    for package in set(re.findall(r"^(?:import|from) (optax|diffrax|scipy)", path.read_text(), re.M)):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [path.stem, "--quick"])
    check_the_kernels_of(path, grows=path.stem != "topology")


@pytest.mark.slow
def test_the_example_whose_arrays_must_grow_together(monkeypatch, x64):
    pytest.importorskip("scipy")
    monkeypatch.syspath_prepend(ROOT / "examples")
    topology = importlib.import_module("topology")
    mesh = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1024 * len(x), *x.shape[1:]), x.dtype),
        small := topology.cantilever(8),
    )
    density = jax.ShapeDtypeStruct((512, 256), float)
    assert (
        worst(with_gradient(topology.compliance), density, mesh._replace(element=small.element))
        <= MOST_OPERATIONS
    )
