"""What the threads of a warp or a block do together. See Note [Sums on a GPU] in lower/gpu/arrays.py."""

from collections.abc import Callable

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.base.llvm import I1, I32, I64

WARP = 32
_SHARED = 3  # the address space
_ALL = I32(-1)  # the lanes of a warp


def register(b: ll.IRBuilder, name: str) -> ll.Value:
    return llvm.call(b, f"llvm.nvvm.read.ptx.sreg.{name}", I32)


def _add(b: ll.IRBuilder, x: ll.Value, y: ll.Value) -> ll.Value:
    return (b.add if isinstance(x.type, ll.IntType) else b.fadd)(x, y)


def shared(module: ll.Module, element: ll.Type, size: int) -> ll.Value:
    """A new array in the block's shared memory."""
    array = ll.GlobalVariable(module, ll.ArrayType(element, size), module.get_unique_name("shared"), _SHARED)
    array.linkage, array.initializer, array.align = "internal", array.value_type(ll.Undefined), 8
    return array


def barrier(b: ll.IRBuilder, team: int) -> None:
    """For a warp, or else for the block."""
    if team == WARP:
        llvm.call(b, "llvm.nvvm.bar.warp.sync", llvm.VOID, _ALL)
    else:
        llvm.call(b, "llvm.nvvm.barrier0", llvm.VOID)


def any_thread(b: ll.IRBuilder, team: int, x: ll.Value) -> ll.Value:
    """For a block, it is a barrier too."""
    if team == WARP:
        return llvm.call(b, "llvm.nvvm.vote.any.sync", I1, _ALL, x)
    return b.icmp_unsigned("!=", llvm.call(b, "llvm.nvvm.barrier0.or", I32, b.zext(x, I32)), I32(0))


def _integer_like(type_: ll.Type) -> ll.Type:
    return type_ if isinstance(type_, ll.IntType) else I64 if type_ == llvm.F64 else I32


def to_bits(b: ll.IRBuilder, x: ll.Value, wide: ll.Type) -> ll.Value:
    return llvm.resize(b, b.bitcast(x, _integer_like(x.type)), wide)


def from_bits(b: ll.IRBuilder, bits: ll.Value, type_: ll.Type) -> ll.Value:
    return b.bitcast(llvm.resize(b, bits, _integer_like(type_)), type_)


def shuffle(b: ll.IRBuilder, mode: str, x: ll.Value, which: ll.Value, lanes: ll.Value = _ALL) -> ll.Value:
    wide = I64 if _integer_like(x.type) == I64 else I32
    words = b.bitcast(to_bits(b, x, wide), ll.VectorType(I32, wide.width // 32))
    for k in map(I32, range(words.type.count)):
        word = b.extract_element(words, k)
        moved = llvm.call(b, f"llvm.nvvm.shfl.sync.{mode}.i32", I32, lanes, word, which, I32(WARP - 1))
        words = b.insert_element(words, moved, k)
    return from_bits(b, b.bitcast(words, wide), x.type)


def sum_block(
    b: ll.IRBuilder,
    threads: int,
    element: ll.Type,
    size: int,
    own: Callable[[ll.Value], ll.Value],
    row: ll.Value,
) -> None:
    """Stores to `row` the sums of all threads' `own` elements. Every thread of the block must get here."""
    team = WARP if threads >= WARP else 1
    thread, teams = register(b, "tid.x"), threads // team
    totals = shared(b.module, element, teams * size)

    def slot(which: ll.Value, i: ll.Value) -> ll.Value:
        return b.gep(totals, [I32(0), b.add(b.mul(which, I32(size)), i)])

    with llvm.counting(b, I32(0), I32(size)) as i:
        x = own(i)
        for distance in (16, 8, 4, 2, 1) if team > 1 else ():
            x = _add(b, x, shuffle(b, "down", x, I32(distance)))
        with b.if_then(b.icmp_unsigned("==", b.urem(thread, I32(team)), I32(0))):
            b.store(x, slot(b.udiv(thread, I32(team)), i))
    llvm.call(b, "llvm.nvvm.barrier0", llvm.VOID)
    with llvm.counting(b, thread, I32(size), I32(threads)) as i:
        x = b.load(slot(I32(0), i))
        for which in range(1, teams):
            x = _add(b, x, b.load(slot(I32(which), i)))
        b.store(x, llvm.offset(b, row, element, i))
    llvm.call(b, "llvm.nvvm.barrier0", llvm.VOID)


def sum_by_address(b: ll.IRBuilder, pointer: ll.Value, x: ll.Value) -> tuple[ll.Value, ll.Value]:
    """Whether this is the first of the warp's active threads with this pointer, and if so their sum.

    In each round a thread adds the value of the next one that is left, and every second one drops out.
    """

    def is_set(bits: ll.Value) -> ll.Value:
        return b.icmp_unsigned("!=", bits, I32(0))

    active = llvm.call(b, "llvm.nvvm.activemask", I32)
    peers = llvm.call(b, "llvm.nvvm.match.any.sync.i64", I32, active, b.ptrtoint(pointer, I64))
    below = b.sub(b.shl(I32(1), register(b, "laneid")), I32(1))
    place = llvm.intrinsic(b, "ctpop", b.and_(peers, below))
    after, before = b.and_(peers, b.shl(b.not_(below), I32(1))), b.block
    head, step, done = (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    total, rank, left = (llvm.phi(b, (first, before)) for first in (x, place, after))
    b.cbranch(llvm.call(b, "llvm.nvvm.vote.any.sync", I1, active, is_set(left)), step, done)
    b.position_at_end(step)
    next_ = shuffle(b, "idx", total, llvm.call(b, "llvm.cttz.i32", I32, left, I1(0)), active)
    stays = llvm.call(b, "llvm.nvvm.vote.ballot.sync", I32, active, b.not_(b.trunc(rank, I1)))
    total.add_incoming(b.select(is_set(left), _add(b, total, next_), total), step)
    rank.add_incoming(b.lshr(rank, I32(1)), step)
    left.add_incoming(b.and_(left, stays), step)
    b.branch(head)
    b.position_at_end(done)
    return b.not_(is_set(place)), total
