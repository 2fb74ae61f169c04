"""Each optimisation fires on the code that it is for. Other files check that the results are right."""

import math
import re

import jax
import numpy as np
from support.compiled import compiled

import loopax
from loopax._src.base import abi

X, INDEX, ROWS = np.ones(4096, np.float32), np.zeros(4096, np.int32), np.ones((4096, 100), np.float32)


def mapped(f, in_axes=0):
    return jax.vmap(loopax.kernel(f), in_axes)


def over_x(f, **options):
    return loopax.grid(loopax.kernel(f), len(X), **options)


def row_sum(row):
    total = 0.0
    for v in row:
        total += v
    return total


def running_sum(row):
    out = row.copy()
    for k in range(1, len(out)):
        out[k] += out[k - 1]
    return out


def doubled(row):
    out = np.zeros(len(row))
    for k in range(len(row)):
        out[k] = 2 * row[k]
    return out


def span_sum(start, stop, x):
    total = 0.0
    for k in range(start, stop):
        total += x[k]
    return total


def test_a_small_array_lives_in_registers():
    def powers(x):
        p = np.ones(4)
        for k in range(1, 4):
            p[k] = p[k - 1] * x
        return p[1] + p[3]

    code = compiled(mapped(powers), X)
    assert code.ops("alloc") == code.ops("loop") == 0


def test_ranges_remove_the_checks_of_a_loop_over_an_array():
    assert not compiled(mapped(running_sum), ROWS).report.checks


def test_a_cheap_branch_becomes_a_select():
    def halve(x):
        if x > 1:
            x = x * 0.5
        return x

    def long_side(x):
        if x > 1:
            x = math.exp(x) * x
        return x

    assert compiled(mapped(halve), X, lanes=1).ops("if") == 0
    # Lanes take both sides anyway, so for them a longer branch is cheap too.
    assert [compiled(mapped(long_side), X, lanes=lanes).ops("if") for lanes in (1, 16)] == [1, 0]


def test_the_product_that_a_loop_waits_for_is_the_one_fused():
    def smooth(row):
        level = 0.0
        for v in row:
            level = 0.25 * v + 0.75 * level
        return level

    (fused,) = re.findall(r"= fma\(.*", compiled(mapped(smooth), ROWS).report.ir)
    assert "0.75" in fused


def test_a_result_that_a_loop_fills_is_written_in_place():
    assert compiled(mapped(doubled), ROWS, platform="cuda").ops("alloc") == 0


def test_one_lane_works_in_its_result():
    assert compiled(mapped(running_sum), ROWS, lanes=1).ops("alloc") == 0


def test_a_gradient_that_covers_its_array_is_not_zeroed():
    code = compiled(jax.vmap(jax.grad(loopax.kernel(row_sum))), ROWS, lanes=1)
    assert list(code.schedule.modes.values()) == [abi.WRITTEN]


def test_a_small_gradient_is_summed_in_registers():
    code = compiled(jax.vmap(jax.grad(loopax.kernel(lambda p: p[0] * p[1] + p[0]))), ROWS[:, :3], lanes=1)
    assert list(code.schedule.modes.values()) == [abi.WRITTEN]
    assert code.ops("alloc") == 0


def test_rows_are_moved_in_tiles_and_fetched_ahead():
    for f in (row_sum, doubled, running_sum):
        code = compiled(mapped(f), ROWS)
        assert code.calls("masked.gather") == code.calls("ctpop") == code.calls("cttz") == 0
        assert code.calls("prefetch")


def test_a_copy_of_a_row_is_its_own_staging_array():
    code = compiled(mapped(running_sum), ROWS)
    assert code.ops("alloc") == code.ops("loop") == 1


def test_a_long_item_gathers_its_few_inputs():
    def long(p):
        x = p[0] + p[1]
        for _ in range(200):
            x = x * x + 0.5 / x
        return x

    assert compiled(mapped(long), ROWS[:, :2]).ops("alloc") == 0


def test_lanes_run_along_the_axis_that_is_contiguous():
    add = mapped(lambda x, y, z: x + y + z)
    for outer in (0, 1):
        code = compiled(jax.vmap(add, outer), ROWS, ROWS, ROWS, lanes=None)
        assert code.report.shape[code.schedule.axis] == ROWS.shape[1]


def test_the_number_of_lanes_suits_the_work():
    def lanes(f, *args):
        return compiled(f, *args, lanes=None).report.lanes

    assert lanes(mapped(lambda x: x + 1), X) == 16
    assert lanes(mapped(lambda x: x + 1), X[:4]) == 4
    assert lanes(mapped(lambda x: math.exp(math.sin(x)) + math.log(math.cos(x))), X) == 32
    ragged = mapped(lambda a, b, at, x: sum(x[at[k]] * x[k] for k in range(a, b)), (0, 0, None, None))
    assert lanes(ragged, INDEX, INDEX, INDEX, X) == 1


def test_one_lane_gets_an_aligned_loop_without_checks():
    code = compiled(mapped(span_sum, (0, 0, None)), INDEX, INDEX, X, lanes=1)
    assert (code.ops("loop"), code.ops("check")) == (2, 1)
    assert "llvm.loop.align" in code.report.llvm


def test_one_lane_branches_around_the_wrap_of_a_negative_index():
    code = compiled(mapped(lambda k, x: x[k], (0, None)), INDEX, X, lanes=1)
    assert re.search(r"icmp ult i64 .*, .*\n +br i1 .*!prof", code.report.llvm)


def test_neighbours_along_a_grid_are_one_vector():
    code = compiled(over_x(lambda i, x: x[i + 1]), np.ones(len(X) + 1))
    assert code.calls("masked.gather") == 0


def test_neighbours_that_may_wrap_are_one_vector_unless_they_do():
    code = compiled(over_x(lambda i, x, shift: x[i - shift]), X, np.int32(1))
    assert code.calls("masked.gather") and code.calls("masked.load")


def test_a_whole_vector_is_moved_without_a_mask():
    llvm = compiled(mapped(lambda x: x + 1), X[:20]).report.llvm
    assert "load <16 x float>" in llvm
    assert "store <16 x float>" in llvm


def test_a_gather_from_a_small_table_does_not_wait_for_the_mask():
    lookup = mapped(lambda k, table: table[k], (0, None))
    assert "freeze" in compiled(lookup, INDEX, X).report.llvm
    assert "freeze" not in compiled(lookup, INDEX, np.ones(2**20)).report.llvm


def test_masks_and_blends_are_hidden_from_llvm():
    def clip(row, n):
        out = row.copy()
        for k in range(len(row)):
            if k < n:
                out[k] = 0
        return out

    llvm = compiled(mapped(clip), ROWS, INDEX).report.llvm
    assert re.search(r"sext <16 x i1> .*\n.*bitcast.*\n.*arithmetic.fence", llvm)
    assert re.search(r"select +<16 x i1> .*<16 x float>.*\n.*arithmetic.fence", llvm)


def escape(x, limit):
    n, y = 0, x
    while n < limit and y < 4:
        n, y = n + 1, y * y + x
    return n


def test_a_loop_blends_only_the_results_that_are_used():
    llvm = compiled(mapped(escape, (0, None)), X, np.int32(9)).report.llvm
    assert re.search(r"select +<16 x i1> .*<16 x i32>", llvm)
    assert not re.search(r"select +<16 x i1> .*<16 x float>", llvm)


def test_the_uniform_part_of_a_loops_test_needs_no_mask():
    llvm = compiled(mapped(escape, (0, None)), X, np.int32(9)).report.llvm
    assert re.search(r'(%"[^"]*") = icmp slt i32 (?s:.*)and i1 \S+, \1', llvm)


def test_idle_lanes_do_not_send_a_sine_down_its_slow_path():
    def orbit(x):
        while x < 100:
            x += 2 + math.sin(x)
        return x

    llvm = compiled(mapped(orbit), X).report.llvm
    assert re.search(r'(%"[^"]*") = select +<16 x i1> .*\n.*call .*sin.*\1', llvm)


def test_a_loop_of_bounded_length_has_a_tape_of_fixed_size():
    def power(x):
        p = x
        for _ in range(40):
            p *= p + x
        return p

    assert not compiled(jax.vmap(jax.grad(loopax.kernel(power))), X).schedule.tape.grows
