"""Instructions in which threads meet: barriers, shuffles, votes and reductions.

A thread posts a value, says what it waits for, and suspends. When the scheduler releases a group, it copies
the members' values to where they stay until all have looked. Each thread then works out its own result.
"""

from collections.abc import Callable, Collection

from loopax._src.foreign.ptx import machine as m
from loopax._src.foreign.ptx import races
from loopax._src.foreign.ptx.frame import Frame, require, split_types
from loopax._src.foreign.ptx.memory import ATOMICS
from loopax._src.foreign.ptx.values import PRED, S32, U32, U64, Operand, Value

BARRIERS = 16
_WARP_TAGS = ("bar", "shfl", "vote", "match", "redux")

# From the lane, the operand and the bits that pick the segment: the lane to read.
SHUFFLES: dict[str, Callable[[Value, Value, Value], Value]] = {
    "up": lambda lane, b, segment: lane - b,
    "down": lambda lane, b, segment: lane + b,
    "bfly": lambda lane, b, segment: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
}
VOTES: dict[str, Callable[[Value, Value], Value]] = {
    "all": lambda yes, members: yes.eq(members),
    "any": lambda yes, members: yes.ne(0),
    "uni": lambda yes, members: yes.eq(0) | yes.eq(members),
    "ballot": lambda yes, members: yes,
}


def _wait(frame: Frame, state: int, tag: Operand, parameter: Value, posted: Value | None) -> None:
    machine, thread = frame.machine, frame.machine.thread()
    word = parameter.to(U64) << 32 | parameter.like(tag) << 8 | state
    machine.team(m.WAIT, thread).store(word)
    machine.team(m.POSTED, thread).store(posted.to(U64) if posted else 0)
    machine.team(m.SITE, thread).store(frame.site())
    frame.suspend()


def _meet_warp(frame: Frame, mask: str | None, posted: Value | None = None) -> tuple[Value, Value]:
    """Gives the lanes that took part, and their values. With no mask, those are the lanes that got here."""
    if mask is None:
        _wait(frame, m.AT_CONVERGENCE, 0, frame.code.constant(U32, frame.instruction.start), posted)
    else:
        _wait(frame, m.AT_WARP, _WARP_TAGS.index(frame.instruction.opcode), frame.read(mask, U32), posted)
    machine, thread = frame.machine, frame.machine.thread()
    return machine.team(m.MEMBERS, thread).load(U32), machine.team(m.SEEN, thread & -32)


def _mode(frame: Frame, modes: Collection[str], count: int) -> tuple[str, tuple[str, ...], str | None]:
    """The mode, the `count` operands, and the mask that follows them in the `.sync` forms."""
    _, options = split_types(frame.instruction)
    rest = [option for option in options if option != "sync"]
    require(len(rest) == 1 and rest[0] in modes)
    operands = frame.operands(count + ("sync" in options))
    return rest[0], operands[:count], operands[count] if "sync" in options else None


def _write_both(frame: Frame, targets: str, value: Value, predicate: Value) -> None:
    for target, result in zip(targets.split("|"), (value, predicate), strict=False):
        frame.write(target.strip(), result)


def _shuffle(frame: Frame) -> None:
    mode, (targets, value, b, c), mask = _mode(frame, SHUFFLES, 4)
    members, seen = _meet_warp(frame, mask, frame.read(value, U32))
    lane, bounds = (frame.machine.thread() & 31).view(S32), frame.read(c, S32)
    segment = bounds >> 8 & 31
    limit = lane & segment | bounds & 31 & ~segment
    source = SHUFFLES[mode](lane, frame.read(b, S32) & 31, segment)
    in_range = source >= limit if mode == "up" else source <= limit
    source = in_range.select(source, lane)
    # What a lane that took no part holds is undefined on a GPU.
    result = (members >> source).to(PRED).select(seen.at(source, 8).load(U32), 0)
    _write_both(frame, targets, result, in_range)


def _vote(frame: Frame) -> None:
    mode, (target, predicate), mask = _mode(frame, VOTES, 2)
    members, seen = _meet_warp(frame, mask, frame.read(predicate, PRED))
    frame.write(target, VOTES[mode](m.lanes_where(seen, members.like(1)) & members, members))


def _match(frame: Frame) -> None:
    mode, (targets, value), mask = _mode(frame, ("any", "all"), 2)
    type_ = U64 if "b64" in frame.instruction.modifiers else U32
    members, seen = _meet_warp(frame, mask, frame.read(value, type_))
    same = m.lanes_where(seen, frame.read(value, type_)) & members
    _write_both(frame, targets, same if mode == "any" else same.eq(members).select(same, 0), same.eq(members))


def _reduce(frame: Frame) -> None:
    mode, (target, value), mask = _mode(frame, ("add", "min", "max", "and", "or", "xor"), 2)
    require("f32" not in frame.instruction.modifiers)
    type_ = S32 if "s32" in frame.instruction.modifiers else U32
    members, seen = _meet_warp(frame, mask, frame.read(value, U32))
    others, total = members & ~(members.like(1) << (frame.machine.thread() & 31)), frame.code.allocate(4)
    total.store(frame.read(value, type_))
    with frame.code.count(0, 32) as lane, frame.code.when((others >> lane).to(PRED)):
        total.store(ATOMICS[mode](total.load(type_), seen.at(lane, 8).load(type_)))
    frame.write(target, total.load(type_))


def _active_mask(frame: Frame) -> None:
    frame.write(frame.operands(1)[0], _meet_warp(frame, None)[0])


def _barrier(frame: Frame) -> None:
    _, options = split_types(frame.instruction)
    form = ".".join(option for option in options if option not in ("cta", "aligned"))
    if form == "warp.sync" and frame.instruction.opcode == "bar":
        _meet_warp(frame, frame.operands(1)[0])
        races.passed_barrier(frame.machine, of_block=False)
        return
    require(form in ("sync", "arrive", "red.popc", "red.and", "red.or"))
    posted, target = None, "_"
    if form.startswith("red"):
        target, *operands, predicate = frame.operands(3, 4)
        posted = ~frame.read(predicate, PRED) if form == "red.and" else frame.read(predicate, PRED)
    else:
        operands = list(frame.operands(1, 2))
    number, count = (frame.read(text, U32) for text in [*operands, "0"][:2])
    with frame.when((number >= BARRIERS) | (count & 31).ne(0)):
        problem = (
            f"barrier %lld of %lld threads: a block has {BARRIERS} barriers, for multiples of 32 threads."
        )
        frame.fail(problem, number, count)
    _wait(frame, m.ARRIVING if form == "arrive" else m.AT_BARRIER, number, count, posted)
    races.passed_barrier(frame.machine, of_block=True)
    if posted:
        total = frame.machine.team(m.SEEN, frame.machine.thread()).load(U32)
        frame.write(target, {"red.popc": total, "red.and": total.eq(0), "red.or": total.ne(0)}[form])


INSTRUCTIONS: dict[str, Callable[[Frame], None]] = {
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "activemask": _active_mask,
    "nanosleep": Frame.suspend,
}
