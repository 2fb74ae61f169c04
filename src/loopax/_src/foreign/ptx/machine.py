"""The state that translated code shares with the scheduler, and the checks on its addresses.

PTX never sees a host address. Each buffer and each address space is a region, and a generic address is the
region's number times 2**40 plus an offset. One look-up in a table therefore checks any access exactly.
"""

from typing import NamedTuple

from loopax._src.base import abi
from loopax._src.foreign.ptx.values import POINTER, S32, S64, U32, U64, Code, Operand, Value

REGION_BITS = 40
NOWHERE, SHARED, LOCAL, CONSTANT, GLOBAL, FIRST_BUFFER = range(6)
WINDOWS = {"shared": SHARED, "local": LOCAL, "param": LOCAL, "const": CONSTANT}
"""The spaces whose own addresses are offsets in one region."""
FUNCTIONS = 2**20
"""The region of function pointers, which holds no memory."""

# The context is an array of 64-bit words, with a row of four for each region at its end.
THREAD, BLOCK, GRID, WORKER, TEAM, ACCESSES, REGION_COUNT, REGIONS = 0, 1, 4, 7, 8, 9, 10, 11
BASE, READABLE, WRITABLE, LABEL = range(4)

# What a translated function returns.
RETURNED, SUSPENDED, EXITED, FAILED = range(4)

# The team is a table of 64-bit words, with a column for each thread and these rows.
WAIT, POSTED, SEEN, MEMBERS, SITE = range(5)
TEAM_ROWS = 5

# A WAIT word has one of these in its low byte, a tag in the next three, and a mask or count in the rest.
READY, GONE, AT_WARP, AT_CONVERGENCE, AT_BARRIER, ARRIVING, PARKED = range(7)

_DETAILS = 5


class Launch(NamedTuple):
    """What is fixed when PTX is translated. The grid and the sizes of buffers are not."""

    name: str
    block: tuple[int, int, int]
    shared_bytes: int
    inline: bool
    """Whether to make the code quick, rather than quick to compile."""
    order: tuple[int, ...] = ()
    """The numbers below 32, in the order in which warps that meet take their turns, and the lanes of each."""
    finds_races: bool = False

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def warps(self) -> int:
        return -(-self.threads // 32)


class Machine:
    """A context, as seen from one LLVM function."""

    def __init__(self, launch: Launch, context: Value) -> None:
        self.launch, self.context, self.code = launch, context, context.code

    def word(self, index: int) -> Value:
        return self.context.at(index, 8)

    def region(self, number: Operand, field: int) -> Value:
        return self.word(REGIONS + field).at(number, 32)

    def team(self, row: int, thread: Operand) -> Value:
        return self.word(TEAM).load(POINTER).at(row, 8 * 32 * self.launch.warps).at(thread, 8)

    def thread(self) -> Value:
        return self.word(THREAD).load(U32)

    def thread_index(self, axis: int) -> Value:
        x, y, z = self.launch.block
        if (x, y, z)[axis] == 1:
            return self.code.constant(U32, 0)
        index = self.thread() / (1, x, x * y)[axis] if axis else self.thread()
        return index if (y * z, z, 1)[axis] == 1 else index % (x, y, z)[axis]

    def report(self, site: Value, problem: Value, *details: Operand) -> None:
        """Writes the failure's message. `problem` is a format for 64-bit `details`."""

        def build(context: Value, site: Value, problem: Value, *details: Value) -> Value:
            machine, code = Machine(self.launch, context), context.code
            message = machine.word(WORKER).load(POINTER).at(abi.MESSAGE_OFFSET)
            room = code.constant(S64, abi.MESSAGE_BYTES)
            where = [machine.thread_index(axis) for axis in range(3)]
            where += [machine.word(BLOCK + axis).load(U32) for axis in range(3)]
            header = code.string("%.200s failed in thread (%u, %u, %u) of block (%u, %u, %u) at %.300s: ")
            name = code.string(self.launch.name)
            used = code.call("snprintf", S32, message, room, header, name, *where, site, fixed=3)
            return code.call("snprintf", S32, message.at(used), room - used, problem, *details, fixed=3)

        padded = [*details, *[0] * (_DETAILS - len(details))]
        words = [x.view(S64) if isinstance(x, Value) else self.code.constant(S64, x) for x in padded]
        args = self.context, site, problem, *words
        self.code.call_helper("report", build, *args, result=S32, attributes="cold noinline")

    def locate(self, space: str, address: Value, size: int, writes: bool, site: Value) -> Value:
        """The host address of an access in `space` ("" is generic), or null after a report."""
        field = WRITABLE if writes else READABLE

        def build(context: Value, address: Value, site: Value) -> Value:
            machine, code = Machine(self.launch, context), context.code
            if space in WINDOWS:
                number, offset = code.constant(U64, WINDOWS[space]), address.to(S32).to(U64)
            else:
                # Rounding to the nearest region lets a message name the buffer after a negative index.
                number = (address + 2 ** (REGION_BITS - 1)) >> REGION_BITS
                offset = address - (number << REGION_BITS)
                first = CONSTANT if space == "global" else SHARED
                known = number - first < machine.word(REGION_COUNT).load(U64) - first
                number = known.select(number, NOWHERE)
            limit = machine.region(number, field).load(U64) & -size
            with code.when((offset >= limit) | (offset & size - 1).ne(0)):
                machine._explain(number, offset, address, size, writes, site)
                code.leave("ret ptr null")
            return code.emit(POINTER, f"load ptr, {machine.region(number, BASE)}, !nonnull !{{}}").at(offset)

        name = f"locate.{space}.{size}.{field}"
        attributes = "alwaysinline" if self.launch.inline else "noinline"
        args = self.context, address.to(U64), site
        return self.code.call_helper(name, build, *args, result=POINTER, attributes=attributes)

    def _explain(
        self, number: Value, offset: Value, address: Value, size: int, writes: bool, site: Value
    ) -> None:
        def build(context: Value, site: Value, verb: Value, *words: Value) -> Value:
            machine, code = Machine(self.launch, context), context.code
            number, offset, address, size = words
            readable = machine.region(number, READABLE).load(U64)
            access = "it %s %lld bytes at offset %lld of %s, "
            problem = code.string(access + "which has %lld bytes.")
            inside = (
                (offset & (size - 1))
                .ne(0)
                .select(
                    code.string(access + "which is misaligned."),
                    code.string(
                        access + "which is read-only. To update an argument, use input_output_aliases."
                    ),
                )
            )
            problem = ((offset < readable) & (offset + size <= readable)).select(inside, problem)
            nowhere = number.eq(NOWHERE)
            problem = nowhere.select(code.string("it %s %lld bytes at %#llx, which is in %s."), problem)
            label = machine.region(number, LABEL).load(POINTER)
            machine.report(site, problem, verb, size, nowhere.select(address, offset), label, readable)
            return size

        verb = self.code.string("writes" if writes else "reads")
        args = self.context, site, verb, number, offset, address, self.code.constant(U64, size)
        self.code.call_helper("explain", build, *args, result=U64, attributes="cold noinline")


def lanes_where(row: Value, value: Value, mask: int = -1) -> Value:
    """A bit for each of the 32 words at `row` that equals `value` under `mask`."""
    code: Code = row.code
    vector = "<32 x i64>"
    words = code.emit(U64, f"load {vector}, {row}, align 8").name
    words = code.emit(U64, f"and {vector} {words}, splat (i64 {mask})").name
    first = code.emit(U64, f"insertelement {vector} poison, {value.to(U64)}, i32 0").name
    every = code.emit(U64, f"shufflevector {vector} {first}, {vector} poison, <32 x i32> zeroinitializer")
    equal = code.emit(U64, f"icmp eq {vector} {words}, {every.name}").name
    return code.emit(U32, f"bitcast <32 x i1> {equal} to i32")
