"""Copies between one row of a parameter for each lane, and a local whose lanes are interleaved."""

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.base.llvm import I32, I64
from loopax._src.codegen.vectors import load, prefetch, size_of, store


def _transpose_tiles(b: ll.IRBuilder, vectors: list[ll.Value]) -> list[ll.Value]:
    """Takes each run of n lanes in n vectors as a square, and transposes it."""
    n, lanes = len(vectors), vectors[0].type.count
    zips = [
        [i // n * n + half * n // 2 + i % n // 2 + i % 2 * lanes for i in range(lanes)] for half in (0, 1)
    ]
    for _ in range(n.bit_length() - 1):
        vectors = [
            llvm.shuffle(b, vectors[k], vectors[k + n // 2], picks) for k in range(n // 2) for picks in zips
        ]
    return vectors


def _concatenate(b: ll.IRBuilder, parts: list[ll.Value]) -> ll.Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [llvm.shuffle(b, x, y, range(2 * x.type.count)) for x, y in pairs]
    return parts[0]


def _prefetch(
    b: ll.IRBuilder, last: ll.Value, element: ll.Type, size: int, column: ll.Value, lanes: int, n: int
) -> None:
    """Fetches a tile's worth of the next group's rows. Hardware does not foresee so many short streams."""
    done = b.mul(b.zext(column, I64), I64(lanes))
    prefetch(b, llvm.offset(b, last, element, done), size * size_of(element), lanes * n * size_of(element))


def copy_tiles(
    b: ll.IRBuilder, rows: list[ll.Value], local: ll.Value, element: ll.Type, size: int, inward: bool
) -> None:
    """Copies rows of `size` elements, a square tile at a time.

    Lanes past the end may repeat the last row. They are stored first, so its own lane has the last word.
    """
    lanes = len(rows)
    n = min(2 if size < 4 or size_of(element) == 8 else 4, lanes)
    tile, vector = ll.VectorType(element, n), ll.VectorType(element, lanes)
    with llvm.counting(b, I32(0), I32(size), I32(n)) as column:
        # The last tile overlaps the one before.
        start = llvm.intrinsic(b, "umin", column, I32(size - n)) if size % n else column
        pieces = [llvm.offset(b, row, element, start) for row in rows]
        slots = [llvm.offset(b, local, vector, b.add(start, I32(k), flags=["nsw"])) for k in range(n)]
        if inward:
            _prefetch(b, rows[-1], element, size, column, lanes, n)
            mixed = [_concatenate(b, [load(b, piece, tile) for piece in pieces[k::n]]) for k in range(n)]
            for slot, x in zip(slots, _transpose_tiles(b, mixed), strict=True):
                store(b, slot, x)
        else:
            mixed = _transpose_tiles(b, [load(b, slot, vector) for slot in slots])
            for lane in reversed(range(lanes)):
                x, first = mixed[lane % n], lane // n * n
                store(b, pieces[lane], llvm.shuffle(b, x, x, range(first, first + n)))


def copy_adjacent(
    b: ll.IRBuilder, first: ll.Value, local: ll.Value, vector: ll.VectorType, size: int, inward: bool
) -> None:
    """Copies a few elements for each lane, where the rows lie end to end: one access and its shuffles."""
    lanes, whole = vector.count, ll.VectorType(vector.element, vector.count * size)
    if inward:
        x = load(b, first, whole)
        for k in range(size):
            store(
                b, llvm.offset(b, local, vector, I32(k)), llvm.shuffle(b, x, x, range(k, lanes * size, size))
            )
    else:
        x = load(b, local, whole)
        store(
            b, first, llvm.shuffle(b, x, x, [k * lanes + lane for lane in range(lanes) for k in range(size)])
        )
