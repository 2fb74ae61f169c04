"""The interval of each integer op holds every value that the op can give."""

import itertools

import pytest

from loopax._src import ir
from loopax._src.base.dtypes import INT32
from loopax._src.ir import intervals

RANGES = list(itertools.combinations_with_replacement([-5, -3, -1, 0, 1, 3, 5], 2))
KINDS = "add sub mul min max floordiv mod and or xor shl shr lt le eq ne below wrap distance"


@pytest.mark.parametrize("kind", KINDS.split())
def test_it_holds_every_result(kind):
    op = ir.Builder().op(kind, ir.Value(INT32), ir.Value(INT32)).op
    seconds = [y for y in RANGES if y[0] >= 0 or kind not in ("below", "wrap")]  # their second is a length
    known = {(x, y): found for x in RANGES for y in seconds if (found := intervals.of_result(op, [x, y]))}
    assert known
    for (x, y), (low, high) in known.items():
        pairs = itertools.product(range(x[0], x[1] + 1), range(y[0], y[1] + 1))
        assert all(low <= ir.ELEMENTWISE[kind].fold(*pair) <= high for pair in pairs), (x, y)
