"""Whole functions get lanes and threads where they should, and are still right. Each case names its pass."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiled import compiled
from support.oracles import fails, same

import loopax
from loopax import prange
from loopax._src import ir
from loopax._src.lower.scheduler import cpu
from loopax._src.lower.transform import sharing

RNG = np.random.default_rng(0)
X, M = RNG.normal(size=100_003).astype(np.float32), RNG.normal(size=(301, 517)).astype(np.float32)
INDEX = RNG.integers(0, 50, len(X)).astype(np.int32)


def scheduled(f, *args, rtol=1e-4):
    """The program that `f` compiles to, once its results are checked against plain Python's."""
    k = loopax.kernel(f)
    same(k(*args), f(*args), rtol, rtol)
    return compiled(k, *args, lanes=None).schedule.program.body


def shape(block):
    """The maps, outermost first, each as T if it has threads and L if it has lanes."""
    return " ".join("T" * op.spreading.threads + "L" * (op.spreading.lanes > 1) for op in block.find(ir.Map))


def scratch(f, *args):
    return loopax.inspect(loopax.kernel(f), *args)[0].scratch_bytes


def test_only_large_maps_wake_threads():
    assert shape(scheduled(lambda x: 2 * x + 1, np.tile(X, 9))) == "TL"
    assert shape(scheduled(lambda x: 2 * x + 1, X[:1000])) == "L"


def test_dense_rows_are_one_run():
    (only,) = scheduled(lambda m: m * m, M[:, :7].copy()).find(ir.Map)
    assert only.static_count == 7 * len(M)


def test_a_reduction_takes_its_lanes_along_memory():
    assert shape(scheduled(lambda m: m.sum(axis=1), M)) == "T L"
    assert shape(scheduled(lambda m: m.sum(axis=0), M)) == "TL"
    assert shape(scheduled(lambda x: (x.argmax(), x.max()), np.tile(X, 9))).startswith("T L")


@pytest.mark.parametrize("is_cut", [False, True])
def test_the_columns_of_a_large_matrix_are_reduced_in_bands(is_cut):
    def columns(whole, x, k):
        m = whole[k:, k:] if is_cut else whole
        return np.abs(x[: len(m)] @ m).sum(), (m - m.mean(axis=0)).max(axis=0).sum()

    m = RNG.normal(size=(1000, 700)).astype(np.float32)
    body = scheduled(columns, m, X[:1000], np.int32(101), rtol=1e-3)
    assert (
        max(loop.most for op in body.find(ir.Map) if op.spreading.lanes > 1 for loop in op.body.find(ir.Loop))
        < 200
    )
    assert any(loop.static_count == 8 for loop in body.find(ir.Loop))


def test_many_right_hand_sides_are_solved_side_by_side():
    lower, right = np.tril(M[:60, :60]) + 20 * np.eye(60, dtype=np.float32), M[:60].copy()
    body = scheduled(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True), lower, right)
    assert any(op.spreading.lanes > 1 and len(list(op.body.find(ir.Loop))) > 1 for op in body.find(ir.Map))


def test_stages_of_a_row_are_joined_and_keep_only_that_row():
    def spread(m):
        e = np.exp(m - m.max(axis=1, keepdims=True))
        return (e / e.sum(axis=1, keepdims=True)).std(axis=1)

    assert shape(scheduled(spread, M)).count("T") == 1
    assert scratch(spread, M) < M.nbytes / 10


def test_temporaries_share_memory():
    def chain(m):
        return m @ m @ m @ m @ m @ m

    square = M[:200, :200] / 10
    scheduled(chain, square, rtol=1e-3)
    assert scratch(chain, square) < 3 * square.nbytes


@pytest.mark.parametrize(("rows", "columns"), [(1, 70), (5, 3), (40, 70), (301, 3), (301, 70)])
def test_products_of_any_shape_and_order(rows, columns):
    def products(a, b):
        return a @ b, a @ b.T.copy().T, a.T.copy().T @ b, b.T @ a.T, a[:, ::-2] @ b[::2]

    scheduled(products, M[:rows], RNG.normal(size=(517, columns)).astype(np.float32), rtol=1e-3)


def test_a_product_keeps_a_tile_of_totals():
    body = scheduled(lambda m: m @ m.T, M, rtol=1e-3)
    assert max(len(loop.inits) for loop in body.find(ir.Loop)) >= 4 and body.has(ir.Transfer)
    assert "T" in shape(body)


@pytest.mark.parametrize("n", [96, 133, 300])
def test_half_of_a_symmetric_product_is_mirrored(n):
    a = RNG.normal(size=(n, 300)).astype(np.float32)
    for f, x, y in ((lambda x, y: x @ y.T, a, a), (lambda x, y: x.T @ y, a.T, a.T)):
        k = loopax.kernel(f)
        once = loopax.kernel(lambda x, k=k: k(x, x))
        assert np.array_equal(once(x), k(x, y))
    stores = len(list(scheduled(lambda x, y: x @ y.T, a, a, rtol=1e-3).find(ir.Store)))
    assert len(list(scheduled(lambda x: x @ x.T, a, rtol=1e-3).find(ir.Store))) == stores + 1


def test_a_product_of_run_time_size():
    def corner(m, i, j, k):
        out = np.zeros((60, 60), np.float32)
        out[:i, :j] = m[:i, :k] @ m[:j, :k].T
        return out

    for sizes in [(60, 60, 517), (7, 33, 256), (1, 0, 5), (13, 2, 0)]:
        scheduled(corner, M, *map(np.int32, sizes), rtol=1e-3)


def test_a_stack_of_run_time_size_is_one_tall_factor():
    def stacked(m, i, j):
        return (m[:60, :200].reshape(i, j, 1, 100)[::-1] @ m[:100, :50]).sum(axis=(0, 1))

    body = scheduled(stacked, M, np.int32(4), np.int32(30), rtol=1e-3)
    assert max(len(loop.inits) for loop in body.find(ir.Loop)) >= 4


def test_a_small_map_gets_threads_only_if_a_loop_repeats_it():
    def relax(x, steps):
        u = x.copy()
        for _ in range(len(steps)):
            u[:] = np.sqrt(u * u + 1)
        return u

    x = np.ones(8000, np.float32)
    assert ["T" in shape(scheduled(relax, x, np.ones(n))) for n in (1, 50)] == [False, True]


def test_rows_that_an_outer_loop_rereads_are_transposed_once():
    def drift(x, y):
        y, out = y.copy(), np.zeros((len(x), 100), np.float32)
        for step in range(3):
            for i in range(len(x)):
                for j in range(100):
                    for k in range(1, 15):
                        out[i, j] += (x[i, k] - y[2 * j + 1, k]) ** 2
            y += out[step, 7] / 100
        return out

    body = scheduled(drift, M[:9, :16].copy(), M[:200, :16].copy())
    staging = [op for op in body.find(ir.Map) if op.body.has(ir.Transfer)]
    assert staging and not any(x.kind == "fma" for op in staging for x in op.body.find(ir.Apply))


def test_a_branch_on_data_counts_against_one_lane(x64):
    def descend(points, feature, level, left, right):
        out = np.zeros(len(points))
        for i in range(len(points)):
            for node in left[15:18]:
                while left[node] >= 0:
                    node = left[node] if points[i, feature[node]] <= level[node] else right[node]
                out[i] += level[node]
        return out

    nodes = np.arange(63, dtype=np.int32)
    tree = nodes % 16, RNG.normal(size=63), np.where(nodes < 31, 2 * nodes + 1, -1), 2 * nodes + 2
    assert shape(scheduled(descend, RNG.normal(size=(9000, 16)), *tree)).endswith("TL")


def running_sums(m):
    out = np.empty_like(m)
    for i in range(len(m)):
        total = np.float32(0)
        for j in range(m.shape[1]):
            total += m[i, j]
            out[i, j] = total
    return out


def test_lanes_cross_an_outer_loop_and_stage_its_rows():
    body = scheduled(running_sums, M)
    assert shape(body) == "TL"
    assert [op.inward for op in body.find(ir.Transfer)] == [True, False]


def test_short_strides_need_no_gather():
    def mix(x, z):
        out = np.zeros(3 * 1001, np.float32)
        out[1::3] = x[:2002:2] * x[1000::-1] + x[2000::-2]
        out[::-3] += x[3:4007:4]
        return out, z[1:] * z[:-1].conj()

    z = (X[:999] + 1j * X[1:1000]).astype(np.complex64)
    same(loopax.kernel(mix)(X, z)[0], mix(X, z)[0], 1e-5, 1e-5)
    np.testing.assert_allclose(loopax.kernel(mix)(X, z)[1], mix(X, z)[1], atol=1e-5)
    code = compiled(loopax.kernel(mix), X, z, lanes=None)
    assert code.ops("loop") == code.calls("masked.gather") == 0


def test_loops_that_walk_down_columns_are_interchanged():
    def by_columns(m):
        out = np.empty((len(m), 500), np.float32)
        for j in range(500):
            for i in range(len(m)):
                out[i, j] = m[i, j + 1]
        return out

    assert [op.static_count for op in scheduled(by_columns, M).find(ir.Map)] == [len(M), 500]


def test_the_ends_of_a_periodic_stencil_are_peeled():
    def ring(x):
        out = np.empty_like(x)
        for i in range(len(x)):
            out[i] = x[i - 2] + x[(i + 1) % len(x)]
        return out

    (interior,) = scheduled(ring, X[:5000]).find(ir.Map)
    assert interior.static_count == 4996
    assert {op.kind for op in interior.body.find(ir.Apply)} == {"add"}


def test_colliding_updates_get_a_copy_for_each_part():
    def histogram(at, x):
        h, least = np.zeros(50, np.float32), np.full(50, 9, np.float32)
        for i in prange(len(x)):
            h[at[i]] += x[i]
            least[at[i]] = min(least[at[i]], x[i])
        return h, least

    assert "T" in shape(scheduled(histogram, INDEX, X, rtol=1e-3))


def test_costly_terms_are_computed_in_parallel_and_added_in_order():
    def total(x):
        s = np.float32(0)
        for i in range(len(x)):
            s += np.float32(math.floor(1e4 * math.exp(math.sin(x[i]))))
        return s

    x = np.round(X[:20_000], 1)
    terms = loopax.kernel(lambda x: np.floor(1e4 * np.exp(np.sin(x))))(x)
    assert loopax.kernel(total)(x) == np.cumsum(np.asarray(terms), dtype=np.float32)[-1]
    assert shape(compiled(loopax.kernel(total), x, lanes=None).schedule.program.body) == "TL"


def test_few_items_leave_lanes_and_threads_to_their_maps():
    def plan(count):
        return compiled(
            jax.vmap(loopax.kernel(lambda x: jnp.exp(x).sum())), np.ones((count, 10**5)), lanes=None
        ).schedule

    assert [(p.lanes, p.forks, bool(p.spreadings)) for p in map(plan, (3, 100))] == [
        (1, True, True),
        (1, False, True),
    ]


def test_lanes_take_a_long_axis_over_a_short_one():
    def iterate(x, w):
        for _ in range(50):
            x = math.sin(x * w)
        return x

    f = jax.vmap(jax.vmap(loopax.kernel(iterate), (None, 0)), (0, None))
    code = compiled(f, X[:10_000], X[:17], lanes=None)
    assert code.report.shape[code.schedule.axis] == 10_000


def two_look_ups(x, first, second):
    out = np.empty(len(first), np.float32)
    for i in range(len(first)):
        out[i] = x[first[i]] + x[second[i]]
    return out


@pytest.mark.parametrize("at", [5, 70_001])
def test_the_failure_is_the_one_that_python_meets_first(backend, at):
    first, second = INDEX.copy(), INDEX.copy()
    first[at + 1], second[at], first[-1] = 111, 222, 333
    with fails("222" if backend in ("scalar", "simd") else "IndexError"):
        loopax.kernel(two_look_ups)(X[:50], first, second).block_until_ready()
    assert np.isnan(loopax.kernel(two_look_ups, on_error="nan")(X[:50], first, second)).all()
    same(loopax.kernel(two_look_ups, on_error="nan")(X[:50], INDEX, INDEX), 2 * X[INDEX])


def test_a_short_loop_inside_lanes_is_unrolled():
    def smooth(x, weights):
        out = np.zeros(len(x) - 4, np.float32)
        for i in range(len(out)):
            for k in range(5):
                out[i] += weights[k] * x[i + k]
        return out

    scheduled(smooth, X, X[:5])
    assert "llvm.loop.unroll.full" in compiled(loopax.kernel(smooth), X, X[:5], lanes=None).report.llvm


def test_only_an_array_that_no_cache_holds_is_prefetched():
    def prefetches(n):
        return compiled(loopax.kernel(lambda x: x.sum()), jax.ShapeDtypeStruct((n,), np.float32)).calls(
            "prefetch"
        )

    assert prefetches(10**8) > prefetches(10**6) == 0


def test_threads_write_back_no_row_that_holds_elements_of_another():
    def sweep(x, owns_rows):
        a = x.copy()
        for c in range(16):
            plane = a[c] if owns_rows else a[:, :, c]
            for i in range(32):
                for _ in range(60):
                    for k in range(1, 8):
                        plane[i, k] = 0.5 * (plane[i, k] + plane[i, k - 1])
        return a

    apart = scheduled(lambda x: sweep(x, True), X[:4224].reshape(16, 33, 8))
    interleaved = scheduled(lambda x: sweep(x, False), X[:4096].reshape(32, 8, 16))
    assert shape(apart).endswith("T L") and apart.has(ir.Transfer)
    assert shape(interleaved).endswith("T L") and not interleaved.has(ir.Transfer)


def test_a_failure_on_threads_spoils_only_its_item():
    def look_up(x, index):
        return np.sin(x[index])

    k, indices = loopax.kernel(look_up, on_error="nan"), np.stack([INDEX] * 3)
    indices[1, 77_777] = 50
    assert shape(compiled(k, X[:50], INDEX, lanes=None).schedule.program.body) == "TL"
    found = jax.vmap(k, (None, 0))(X[:50], indices)
    assert np.isnan(found[1]).all()
    same(found[::2], look_up(X[:50], indices[::2]), 1e-5, 1e-5)


def test_a_band_of_rows_keeps_one_row_of_totals():
    m = np.tile(M, (7, 1))
    assert scratch(lambda m: m.sum(axis=0), m) < m.nbytes / 50
    scheduled(lambda m: (m.sum(axis=0), m.max(axis=0)), m, rtol=1e-3)


def test_a_short_reduction_in_a_serial_loop_leaves_no_local():
    def walk(m):
        at = np.zeros(3, np.float32)
        for row in m:
            at += np.minimum(at, row[:3]).max() / 9 + row[3:6]
        return at

    assert not scheduled(walk, M).has(ir.Alloc)


def scatter_rows(x, index, starts):
    y = np.zeros(50, np.float32)
    for i in range(len(starts) - 1):
        for k in prange(starts[i], starts[i + 1]):
            y[index[k]] += x[k] * math.sqrt(abs(x[k - 1]))
    return y


def test_a_ragged_row_that_scatters_gets_no_lanes():
    body = scheduled(scatter_rows, X[:900], INDEX[:900], np.arange(0, 900, 9, np.int32))
    assert not any(op.spreading.lanes > 1 and op.body.has(ir.Load) for op in body.find(ir.Map))


def test_copies_that_outgrow_the_cache_need_more_work_to_pay():
    small, large = ({ir.Value(ir.Buffer(X.dtype, size, "local")): "add"} for size in (2**17, 2**19))
    assert sharing.copies_for(small, 2**21, 64) > sharing.copies_for(large, 2**23, 64)


def test_a_large_serial_program_is_optimised_despite_one_small_map(monkeypatch):
    def mostly_serial(x):
        y = 2 * x[:64]
        for i in range(1, len(x)):
            y[i % 64] = y[(i - 1) % 64] / 2 + x[i]
        return y

    monkeypatch.setattr(cpu, "_MOST_OPTIMISED_OPS", 0)
    plan = compiled(loopax.kernel(mostly_serial), X, lanes=None).schedule
    assert plan.optimise and "L" in shape(plan.program.body)


def test_a_long_loop_is_not_copied_for_each_element_of_a_small_result():
    def table(x, n):
        out = np.zeros((9, 7), np.float32)
        for i in range(9):
            for j in range(7):
                total = np.float32(0)
                for k in range(n):
                    total = total / 2 + x[i + j * k]
                out[i, j] += total
        return out

    assert sum(op.most is None for op in scheduled(table, X, np.int32(5)).find(ir.Repeat)) < 40


def test_a_minimum_into_an_iterations_own_array_leaves_its_gradient_on_threads():
    def lowest(m, index):
        total = 0.0
        for i in prange(len(m)):
            best = np.full(50, 9, np.float32)
            for j in range(m.shape[1]):
                best[index[j]] = min(best[index[j]], m[i, j])
            total += best.sum()
        return total

    index, slope = INDEX[: M.shape[1]], jax.grad(loopax.kernel(lowest))
    same(slope(M, index), jax.grad(lambda m: jnp.full((len(m), 50), 9.0).at[:, index].min(m).sum())(M))
    assert loopax.inspect(slope, M, index)[-1].loops[0].threads
