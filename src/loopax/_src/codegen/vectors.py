"""Moving lanes to and from memory. A mask of None stands for every lane."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.base.llvm import I1, I32, I64, VOID, constant, like

Mask: TypeAlias = ll.Value | None

_MOST_EXTRACTED = 8  # more lanes are faster to read back from memory


def size_of(element: ll.Type) -> int:
    return element.width // 8 if isinstance(element, ll.IntType) else 8 if element == llvm.F64 else 4


def load(b: ll.IRBuilder, pointer: ll.Value, type_: ll.Type) -> ll.Value:
    return b.load(pointer, typ=type_, align=size_of(llvm.element_of(type_)))


def store(b: ll.IRBuilder, pointer: ll.Value, x: ll.Value) -> None:
    b.store(x, pointer, align=size_of(llvm.element_of(x.type)))


def prefetch(b: ll.IRBuilder, pointer: ll.Value, start: int, nbytes: int) -> None:
    """Asks for the bytes from `start` on to be brought into the second cache. They need not exist."""
    for line in range(start, start + nbytes, 64):
        llvm.call(
            b, "llvm.prefetch.p0", VOID, llvm.offset(b, pointer, llvm.I8, I64(line)), I32(0), I32(2), I32(1)
        )


def iota(element: ll.Type, lanes: int) -> ll.Value:
    return llvm.constants(element, range(lanes))


def consecutive(b: ll.IRBuilder, first: ll.Value, lanes: int) -> ll.Value:
    return b.add(llvm.splat(b, first, lanes), iota(first.type, lanes))


def where(b: ll.IRBuilder, mask: Mask, x: ll.Value, other: float) -> ll.Value:
    return x if mask is None else b.select(mask, x, constant(x.type, other))


def fence(b: ll.IRBuilder, x: ll.Value) -> ll.Value:
    """`x`, whose lanes have 32 or 64 bits, where LLVM cannot see how it was made. It costs nothing."""
    floats = b.bitcast(x, like(x.type, llvm.F32 if size_of(x.type.element) == 4 else llvm.F64))
    return b.bitcast(llvm.intrinsic(b, "arithmetic.fence", floats), x.type)


def all_lanes(b: ll.IRBuilder, mask: ll.Value) -> ll.Value:
    bits = b.bitcast(mask, ll.IntType(mask.type.count))
    return b.icmp_signed("==", bits, bits.type(-1))


def _bits(b: ll.IRBuilder, mask: ll.Value) -> ll.Value:
    return llvm.resize(b, b.bitcast(mask, ll.IntType(mask.type.count)), I32)


def most_lanes(b: ll.IRBuilder, mask: ll.Value) -> ll.Value:
    return b.icmp_unsigned(">=", llvm.intrinsic(b, "ctpop", _bits(b, mask)), I32(mask.type.count * 3 // 4))


def first_lane(b: ll.IRBuilder, mask: Mask) -> ll.Value:
    return I32(0) if mask is None else _lowest_bit(b, _bits(b, mask))


def _lowest_bit(b: ll.IRBuilder, bits: ll.Value) -> ll.Value:
    return llvm.call(b, "llvm.cttz.i32", I32, bits, I1(1))


def masked_load(
    b: ll.IRBuilder, pointer: ll.Value, type_: ll.VectorType, mask: Mask, is_readable: ll.Value
) -> ll.Value:
    """Inactive lanes read too if all of the vector `is_readable`.

    A masked load is slow on AMD when it misses the cache, and AVX2 has none for elements under 32 bits.
    """
    if mask is None:
        return load(b, pointer, type_)
    name = f"llvm.masked.load.{llvm.suffix(type_)}.p0"

    def partial() -> list[ll.Value]:
        return [llvm.call(b, name, type_, pointer, I32(size_of(type_.element)), mask, constant(type_, 0))]

    return llvm.choose(b, is_readable, lambda: [load(b, pointer, type_)], partial, True)[0]


def masked_store(b: ll.IRBuilder, pointer: ll.Value, x: ll.Value, mask: Mask) -> None:
    def partial() -> None:
        name = f"llvm.masked.store.{llvm.suffix(x.type)}.p0"
        llvm.call(b, name, VOID, x, pointer, I32(size_of(x.type.element)), mask)

    if mask is None:
        store(b, pointer, x)
    else:  # the masked store is slow on AMD
        llvm.choose(b, all_lanes(b, mask), lambda: store(b, pointer, x), partial)


def _span(
    b: ll.IRBuilder, pointer: ll.Value, type_: ll.VectorType, step: int, mask: Mask
) -> tuple[ll.Value, list[int], ll.Value]:
    """The run of memory that lanes `step` apart lie in: its start, each element's lane, and its mask.

    An element between two lanes has the number of lanes in place of one.
    """
    lanes, size = type_.count, abs(step) * type_.count
    start = 0 if step > 0 else 1 - size
    owners = [k // step if k % step == 0 else lanes for k in range(start, start + size)]
    active, idle = (constant(like(type_, I1), bit) for bit in (1, 0))
    return (
        llvm.offset(b, pointer, type_.element, I64(start)),
        owners,
        llvm.shuffle(b, mask or active, idle, owners),
    )


def strided_load(b: ll.IRBuilder, pointer: ll.Value, type_: ll.VectorType, step: int, mask: Mask) -> ll.Value:
    start, owners, wanted = _span(b, pointer, type_, step, mask)
    x = masked_load(b, start, ll.VectorType(type_.element, len(owners)), wanted, I1(0))
    return llvm.shuffle(b, x, x, [owners.index(lane) for lane in range(type_.count)])


def strided_store(b: ll.IRBuilder, pointer: ll.Value, x: ll.Value, step: int, mask: Mask) -> None:
    start, owners, wanted = _span(b, pointer, x.type, step, mask)
    masked_store(b, start, llvm.shuffle(b, x, x, owners), wanted)


def gather(b: ll.IRBuilder, pointer: ll.Value, element: ll.Type, offsets: ll.Value) -> ll.Value:
    """Every offset must be valid: where a CPU has no gather, a masked one would branch for each lane."""
    type_, pointers = like(offsets.type, element), llvm.offset(b, pointer, element, offsets)
    name = f"llvm.masked.gather.{llvm.suffix(type_)}.{llvm.suffix(pointers.type)}"
    return llvm.call(
        b, name, type_, pointers, I32(size_of(element)), constant(like(type_, I1), 1), constant(type_, 0)
    )


def scatter(b: ll.IRBuilder, pointer: ll.Value, offsets: ll.Value, x: ll.Value) -> None:
    pointers = llvm.offset(b, pointer, x.type.element, offsets)
    name = f"llvm.masked.scatter.{llvm.suffix(x.type)}.{llvm.suffix(pointers.type)}"
    llvm.call(b, name, VOID, x, pointers, I32(size_of(x.type.element)), constant(like(x.type, I1), 1))


def each_lane(b: ll.IRBuilder, mask: Mask, vectors: Sequence[ll.Value], body: Callable[..., None]) -> None:
    """Calls `body` on the scalars of each active lane, in order. Some lane must be active."""
    lanes = vectors[0].type.count
    if mask is None and lanes <= _MOST_EXTRACTED:
        for lane in range(lanes):
            body(*(b.extract_element(vector, I32(lane)) for vector in vectors))
        return
    spills = [(llvm.stack(b, vector.type), vector.type.element) for vector in vectors]
    for (spill, _), vector in zip(spills, vectors, strict=True):
        b.store(vector, spill)

    def visit(lane: ll.Value) -> None:
        body(*(load(b, llvm.offset(b, spill, element, lane), element) for spill, element in spills))

    if mask is None:
        with llvm.counting(b, I64(0), I64(lanes), I64(4)) as first:
            for k in range(4):
                visit(b.add(first, I64(k)))
        return
    start = _bits(b, mask)
    before, loop, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    bits = llvm.phi(b, (start, before))
    visit(_lowest_bit(b, bits))
    rest = b.and_(bits, b.sub(bits, I32(1)))
    bits.add_incoming(rest, b.block)
    b.cbranch(b.icmp_unsigned("!=", rest, I32(0)), loop, after)
    b.position_at_end(after)


def halves(b: ll.IRBuilder, x: ll.Value) -> list[ll.Value]:
    """Those of two lanes are scalars."""
    half = x.type.count // 2
    if half == 1:
        return [b.extract_element(x, I32(k)) for k in (0, 1)]
    return [llvm.shuffle(b, x, x, range(start, start + half)) for start in (0, half)]


def total(b: ll.IRBuilder, x: ll.Value, add: Callable[[ll.Value, ll.Value], ll.Value]) -> ll.Value:
    """The sum of the lanes, in a fixed order."""
    while llvm.lanes_of(x.type) > 1:
        x = add(*halves(b, x))
    return x
