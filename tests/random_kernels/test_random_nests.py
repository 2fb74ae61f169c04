"""Loop nests that are nearly independent, against plain Python in value and derivative.

LOOPAX_PROGRAMS and LOOPAX_SEED give a longer run.
"""

import collections
import os

import jax
import numpy as np
import pytest
from support import backends, interpreter, nests
from support.oracles import load, same

import loopax
from loopax._src import autodiff, frontend, ir, lower
from loopax._src.lower import pipeline

COUNT, SEED = int(os.environ.get("LOOPAX_PROGRAMS", 100)), int(os.environ.get("LOOPAX_SEED", 0))
BATCH = 50

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore:This prange loop")]


def functions(tmp_path, first, count):
    sources = {k: nests.source(f"nest{k}", f"{SEED} {k}") for k in range(first, first + count)}
    module = load(tmp_path / f"nests{first}.py", "\n".join([nests.HEADER, *sources.values()]).encode())
    return [
        (getattr(module, f"nest{k}"), text, np.random.default_rng([SEED, k])) for k, text in sources.items()
    ]


def in_python(f, args, rng):
    """The results, a direction for the two float arguments, and the slopes along it. None if it fails."""
    directions = [rng.normal(size=x.shape) for x in args[:2]]

    def at(step):
        return [
            np.asarray(y, float)
            for y in f(*(x + step * v for x, v in zip(args, directions, strict=False)), *args[2:])
        ]

    try:
        return at(0), directions, [(high - low) / 2e-7 for high, low in zip(at(1e-7), at(-1e-7), strict=True)]
    except IndexError:
        return None


def is_chaotic(slopes):
    """Then even the small step of a finite difference changes the results beyond their linear range."""
    return max(np.abs(x).max() for x in slopes) > 1e6


def close(got, want, tolerance):
    scale = max(1, *(np.abs(x).max() for x in want))
    same([np.ravel(x).astype(float) for x in got], list(map(np.ravel, want)), tolerance, tolerance * scale)


def check_in_any_order(f, rng, tally):
    first = nests.arguments(rng)
    try:
        traced = frontend.trace(loopax.kernel(f), f.__name__, None, first, {}, (), False)
    except loopax.KernelError as error:
        assert "always raises IndexError" in str(error)
        return
    program = lower.prepare(traced.program, ())
    ir.verify(program, ir.Stage.PREPARED)
    inputs, outputs = program.params[: len(traced.operands)], program.params[len(traced.operands) :]
    shapes = [(x.shape, x.dtype) for x in first]
    places = {x: shapes.index((y.shape, y.dtype)) for x, y in zip(inputs, traced.operands, strict=True)}
    derived, twins = autodiff.jvp(program, [x for x in inputs if places[x] < 2], None)
    loops = {op.origin for op in program.body.find(ir.Repeat) if op.origin}
    maps = {op.origin for op in program.body.find(ir.Map) if op.origin}
    tally.update(nests=1, loops=len(loops), maps=len(maps), with_a_map=bool(maps))
    with backends.use("simd"):
        reshaped = pipeline.simplified(program)
        for step in pipeline.RESHAPE_FOR_THREADS:
            before, reshaped = reshaped, pipeline.run_passes(reshaped, ir.Stage.PREPARED, step)
            tally[step.__name__] += reshaped is not before
    orders = [range, lambda n: range(n)[::-1], lambda n: rng.permutation(n).tolist()]
    for args in (first, nests.arguments(rng)):
        given = {x: args[k] for x, k in places.items()}
        if (expected := in_python(f, args, rng)) is None:
            with pytest.raises(IndexError) as python:
                f(*args)
            for version in (program, reshaped):
                with pytest.raises(interpreter.Failed) as failure:
                    interpreter.run(version, given, orders[1])
                assert failure.value.args[1] == python.traceback[-1].lineno + 1
                assert f"index {failure.value.args[2]} is" in str(python.value)
            tally.update(failing_runs=1)
            continue
        values, directions, slopes = expected
        for order in orders[:2]:
            close(interpreter.run(program, given, order).values(), values, 1e-11)
        for order in orders[1:]:
            close(interpreter.run(reshaped, given, order).values(), values, 1e-11)
        given |= {twins[x]: directions[k] for x, k in places.items() if k < 2}
        found = interpreter.run(derived, given, orders[2])
        close([found[x] for x in outputs], values, 1e-11)
        if not is_chaotic(slopes):
            close([found[twins[x]] if x in twins else 0 * found[x] for x in outputs], slopes, 1e-4)
        tally.update(runs=1)


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
@pytest.mark.lengthy
def test_maps_give_pythons_results_in_any_order(tmp_path, first):
    tally = collections.Counter()
    for f, text, rng in functions(tmp_path, first, BATCH):
        try:
            check_in_any_order(f, rng, tally)
        except BaseException as error:
            error.add_note(text)
            raise
    print(dict(tally))
    assert tally["maps"] > tally["loops"] / 5


@pytest.mark.parametrize("first", range(0, max(COUNT // 25, 1), 4))
def test_compiled_on_lanes_and_threads(tmp_path, first):
    for f, text, rng in functions(tmp_path, first, 4):
        args = nests.arguments(rng)
        if (expected := in_python(f, args, rng)) is None:
            continue
        values, directions, slopes = expected
        weights = [rng.normal(size=x.shape) for x in values]

        def loss(x, g, k=loopax.kernel(f), args=args, weights=weights):  # noqa: B008
            results = k(x, g, *args[2:])
            return sum((y * w).sum() for y, w in zip(results, weights, strict=True)), results

        try:
            with backends.use("simd"):
                gradients, results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*args[:2])
            close(results, values, 1e-11)
            got, want = (sum(map(np.vdot, *pair)) for pair in ((gradients, directions), (slopes, weights)))
            if not is_chaotic(slopes):
                close([got], [want], 1e-4)
        except BaseException as error:
            error.add_note(text)
            raise


@pytest.mark.parametrize("first", range(0, max(COUNT // 10, 1), 10))
def test_values_and_failures_on_lanes_and_threads(tmp_path, first):
    """With no tape in the way, more loops are skewed, cut into blocks or skipped through."""
    for f, text, rng in functions(tmp_path, first, 10):
        k = loopax.kernel(f)
        for args in (nests.arguments(rng) for _ in range(4)):
            try:
                with backends.use("simd"):
                    if expected := in_python(f, args, rng):
                        close(k(*args), expected[0], 1e-11)
                    else:
                        with pytest.raises(Exception, match="IndexError"):
                            jax.block_until_ready(k(*args))
            except BaseException as error:
                error.add_note(text)
                raise
