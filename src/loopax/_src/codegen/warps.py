"""Sums across the threads of a warp or a block. See Note [Sums on a GPU] in lower/gpu/arrays.py."""

from collections.abc import Callable

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.base.llvm import I1, I32, I64

WARP = 32
_SHARED = 3  # the address space


def register(b: ll.IRBuilder, name: str) -> ll.Value:
    return llvm.call(b, f"llvm.nvvm.read.ptx.sreg.{name}", I32)


def _add(b: ll.IRBuilder, x: ll.Value, y: ll.Value) -> ll.Value:
    return (b.add if isinstance(x.type, ll.IntType) else b.fadd)(x, y)


def _shuffle(b: ll.IRBuilder, mode: str, lanes: ll.Value, x: ll.Value, which: ll.Value) -> ll.Value:
    words = b.bitcast(x, ll.VectorType(I32, 2 if x.type in (I64, llvm.F64) else 1))
    for k in map(I32, range(words.type.count)):
        word = b.extract_element(words, k)
        moved = llvm.call(b, f"llvm.nvvm.shfl.sync.{mode}.i32", I32, lanes, word, which, I32(WARP - 1))
        words = b.insert_element(words, moved, k)
    return b.bitcast(words, x.type)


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
    totals = ll.GlobalVariable(
        b.module, ll.ArrayType(element, teams * size), b.module.get_unique_name("totals"), _SHARED
    )
    totals.linkage, totals.initializer = "internal", totals.value_type(ll.Undefined)

    def slot(which: ll.Value, i: ll.Value) -> ll.Value:
        return b.gep(totals, [I32(0), b.add(b.mul(which, I32(size)), i)])

    with llvm.counting(b, I32(0), I32(size)) as i:
        x = own(i)
        for distance in (16, 8, 4, 2, 1) if team > 1 else ():
            x = _add(b, x, _shuffle(b, "down", I32(-1), x, I32(distance)))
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
    next_ = _shuffle(b, "idx", active, total, llvm.call(b, "llvm.cttz.i32", I32, left, I1(0)))
    stays = llvm.call(b, "llvm.nvvm.vote.ballot.sync", I32, active, b.not_(b.trunc(rank, I1)))
    total.add_incoming(b.select(is_set(left), _add(b, total, next_), total), step)
    rank.add_incoming(b.lshr(rank, I32(1)), step)
    left.add_incoming(b.and_(left, stays), step)
    b.branch(head)
    b.position_at_end(done)
    return b.not_(is_set(place)), total
