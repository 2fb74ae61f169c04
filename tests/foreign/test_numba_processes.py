"""What `numba_call` promises of a whole process: threading layers, JAX's persistent cache, and imports."""

import importlib
import textwrap

import pytest
from support.gpu_free import run_python

pytest.importorskip("numba")

THREADS = """
    from concurrent.futures import ThreadPoolExecutor
    import jax, numba, numpy as np, loopax

    jax.config.update("jax_num_cpu_devices", 4)

    @numba.njit(parallel=True)
    def twice(x, out):
        for i in numba.prange(len(x)):
            out[i] = x[i] + x[i]

    tiny = np.full(100_000, 1e-40, np.float32)
    expected = (tiny + tiny).tobytes()
    steps = jax.jit(lambda x: jax.lax.map(lambda x: loopax.numba_call(twice, x, x, output_indices=1), x)[-1])

    def call(k):
        return np.asarray(steps(jax.device_put(np.stack([tiny] * 4), jax.devices()[k % 4]))).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(call, range(40))) == {expected}

    # Numba's workers were started from XLA's threads, and must not flush subnormals as those do.
    out = np.zeros_like(tiny)
    twice(tiny, out)
    assert out.tobytes() == expected
    print(numba.threading_layer())
"""

pytestmark = pytest.mark.lengthy


@pytest.mark.parametrize(
    ("layer", "module"),
    [("workqueue", "workqueue"), pytest.param("omp", "omppool", marks=pytest.mark.slow), ("tbb", "tbbpool")],
)
def test_concurrent_parallel_calls(layer, module):
    try:
        importlib.import_module(f"numba.np.ufunc.{module}")
    except ImportError:
        pytest.skip(f"needs the {layer} threading layer")
    output = run_python(
        "-c", textwrap.dedent(THREADS), XLA_FLAGS="", NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="2"
    )
    assert output.strip() == layer


CACHED = """
    import sys
    import jax, numpy as np, loopax

    assert "numba" not in sys.modules
    import numba

    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    def times(factor):
        helper = numba.njit(lambda x: x * factor)
        return numba.njit(lambda x: helper(x))

    for factor in map(int, sys.argv[2:]):
        fn, four = times(factor), np.int32(4)
        print(jax.jit(lambda x: loopax.numba_call(fn, x, x))(four))
    print(sum(event.endswith("cache_hits") for event in events))
"""


def test_a_persistent_cache_hit_runs_the_function_of_this_process(tmp_path):
    assert run_python("-c", textwrap.dedent(CACHED), tmp_path, 3, 5).split() == ["12", "20", "0"]
    assert run_python("-c", textwrap.dedent(CACHED), tmp_path, 5, 7).split() == ["20", "28", "2"]


SHARDED = """
    import jax, jax.numpy as jnp, numba, numpy as np, loopax

    jax.config.update("jax_num_cpu_devices", 2)
    times = numba.njit(lambda w, x: w * x)
    x = np.float32([1, 2, 3, 4])

    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("i",), axis_types=(kind,))
        sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))

        def doubled(x):
            return jax.lax.scan(lambda x, _: (loopax.numba_call(times, x, 2.0, x), None), x, length=3)[0]

        f = jax.jit(jax.shard_map(doubled, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))
        assert f(sharded).tolist() == [8, 16, 24, 32]
        assert loopax.numba_call(times, x, 2.0, sharded).tolist() == [2, 4, 6, 8]

        def total(w, x):
            return jax.lax.psum(loopax.on_cpu(lambda w, x: (w * x).sum())(w, x), "i")

        g = jax.shard_map(total, mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P())
        with jax.set_mesh(mesh):
            value, (by_w, by_x) = jax.jit(jax.value_and_grad(g, (0, 1)))(2.0, sharded)
            assert (value, by_w, by_x.tolist()) == (20, 10, [2] * 4)
            assert jax.jit(loopax.on_cpu(jnp.square))(sharded).sharding == sharded.sharding
    print("done")
"""


def test_sharded_calls_and_sections():
    assert run_python("-c", textwrap.dedent(SHARDED), XLA_FLAGS="").strip() == "done"
