"""Loads and stores for one group of lanes.

A local array interleaves its lanes, so a uniform index is one vector access. A parameter keeps JAX's
layout: nothing is broadcast or transposed, and the sizes of the launch's axes are read at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.dtypes import DType
from loopax._src.base.llvm import I1, I8, I32, I64, constant
from loopax._src.codegen import atomics, rows, scalar, vectors
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.scratch import local_bytes
from loopax._src.codegen.tape import Variable
from loopax._src.codegen.vectors import Mask, where
from loopax._src.ir import Spread

_CACHED_BYTES = 2**18
_STREAMED_BYTES, _AHEAD_BYTES = 2**25, 2048  # an array that fits the last cache is only slowed


class Local(NamedTuple):
    address: ll.Value | Variable  # one that grows may move
    sharers: int
    buffer: ir.Buffer
    owners: Mask  # the lanes that were active when it was made

    @property
    def pointer(self) -> ll.Value:
        return self.address.get() if isinstance(self.address, Variable) else self.address


class _Item(NamedTuple):
    """Where the first lane's item lies in a parameter, or in any array from outside a map."""

    pointer: ll.Value
    runs: list[tuple[int, ll.Value]]  # the size and stride of each run of the item's own dimensions
    lane_stride: ll.Value | None
    is_dense: bool = True
    lanes_are_adjacent: bool = False


class Group(NamedTuple):
    """Lanes that run neighbouring items, or neighbouring iterations of a map."""

    lanes: int
    mask_bits: int
    counter: ir.Value | None  # the value that counts along the lanes, if the program has one
    most: int  # a bound on that
    position: ll.Value  # of the first lane
    left: ll.Value | None  # how many have work, if that may be fewer than all

    def entry_mask(self, b: ll.IRBuilder) -> Mask:
        if self.left is None:
            return None
        left = b.trunc(llvm.intrinsic(b, "umin", self.left, I64(self.lanes)), I32)
        return b.icmp_signed("<", vectors.iota(I32, self.lanes), llvm.splat(b, left, self.lanes))


def combiner(b: ll.IRBuilder, kind: str, dtype: DType) -> Callable[[ll.Value, ll.Value], ll.Value]:
    return lambda x, y: scalar.emit(b, kind, dtype, dtype, [x, y])


def neutral_of(kind: str, dtype: DType) -> float:
    """What changes nothing when it is combined with any number, even with -0."""
    return -0.0 if kind == "add" and dtypes.is_float(dtype) else ir.reductions.identity(kind, dtype).value


def new_local(frame: Frame, lanes: int, buffer: ir.Value, owners: Mask, zeroed: bool) -> Local:
    b, element = frame.b, scalar.memory_type(buffer.dtype)
    if buffer in frame.placed:
        pointer, sharers = frame.pointers[buffer], frame.machine.sharers if frame.machine.gpu else lanes
        if frame.machine.gpu:
            pointer = llvm.offset(b, pointer, element, thread_index(b))
    else:
        alignment = 8 if frame.machine.gpu else 64
        pointer, sharers = llvm.stack(b, ll.ArrayType(I8, local_bytes(buffer, lanes)), alignment), lanes
    if zeroed and frame.machine.gpu:
        with llvm.counting(b, I64(0), I64(buffer.buffer.size * sharers), I64(sharers)) as i:
            vectors.store(b, llvm.offset(b, pointer, element, i), element(0))
    elif zeroed:
        llvm.call(
            b, "llvm.memset.p0.i64", llvm.VOID, pointer, I8(0), I64(buffer.buffer.nbytes * lanes), I1(0)
        )
    return Local(pointer, sharers, buffer.buffer, owners)


def _listed(x: ll.Value | None) -> list[ll.Value]:
    return [] if x is None else [x]


def thread_index(b: ll.IRBuilder) -> ll.Value:
    return llvm.call(b, "llvm.nvvm.read.ptx.sreg.tid.x", I32)


def _locate(frame: Frame, coordinates: Sequence[ll.Value], param: ir.Value) -> _Item:
    b, schedule, layout = frame.b, frame.schedule, frame.schedule.layouts[param]
    type_ = I32 if frame.machine.gpu and not schedule.wide else I64
    stride, start, lane_stride = type_(1), type_(0), None
    runs: list[tuple[int, ll.Value]] = []
    own, joins = list(layout.shape), False
    for dim in reversed(range(layout.rank)):
        if dim in layout.dims:
            axis = layout.dims.index(dim)
            size, joins = llvm.resize(b, frame.sizes[axis], type_), False
            start = b.add(start, b.mul(llvm.resize(b, coordinates[axis], type_), stride))
            if axis == schedule.axis and schedule.lanes > 1:
                lane_stride = stride
        else:
            size = type_(extent := own.pop())
            if joins:
                runs[-1] = (runs[-1][0] * extent, runs[-1][1])
            elif extent > 1:
                runs.append((extent, stride))
                joins = True
        stride = b.mul(stride, size)
    pointer = llvm.offset(b, frame.pointers[param], scalar.memory_type(param.dtype), start)
    are_adjacent = schedule.axis is not None and layout.is_innermost(schedule.axis)
    return _Item(pointer, runs, lane_stride, layout.is_dense, are_adjacent)


@dataclass
class Memory:
    frame: Frame
    coordinates: Sequence[ll.Value]  # of the first lane's item
    group: Group
    items: dict[ir.Value, _Item]
    locals: dict[ir.Value, Local]

    def __post_init__(self) -> None:
        self.b, self.schedule, self.lanes = self.frame.b, self.frame.schedule, self.group.lanes
        self.offset_type = I64 if self.schedule.wide else I32

    @classmethod
    def of_item(
        cls,
        frame: Frame,
        coordinates: Sequence[ll.Value],
        locals_: dict[ir.Value, Local],
        is_full: bool = False,
    ) -> Memory:
        """For a group of the launch's lanes. `locals_` outlive it, and may stand in for outputs."""
        schedule, position, left = frame.schedule, I64(0), None
        if schedule.axis is not None and schedule.lanes > 1:
            position = coordinates[schedule.axis]
            left = None if is_full else frame.b.sub(frame.sizes[schedule.axis], position)
        group = Group(
            schedule.lanes,
            schedule.mask_bits,
            schedule.lane_index,
            max(schedule.program.extents, default=0),
            position,
            left,
        )
        items = {param: _locate(frame, coordinates, param) for param in schedule.layouts}
        return cls(frame, coordinates, group, items, dict(locals_))

    def across(self, group: Group) -> Memory:
        """For the lanes of a map, which share every array of the item."""
        shared = {buffer: _Item(local.pointer, [], None) for buffer, local in self.locals.items()}
        return Memory(self.frame, self.coordinates, group, self.items | shared, {})

    def _item_offset(self, item: _Item, index: ll.Value) -> ll.Value:
        b = self.b
        type_ = self.offset_type if self.frame.machine.gpu or llvm.lanes_of(index.type) > 1 else I64
        rest = llvm.resize(b, index, type_)
        if item.is_dense:
            return rest
        offset = constant(rest.type, 0)
        for position, (size, stride) in enumerate(item.runs):
            digit = rest
            if position + 1 < len(item.runs):
                digit, rest = (op(rest, constant(rest.type, size)) for op in (b.urem, b.udiv))
            offset = b.add(
                offset, b.mul(digit, llvm.splat(b, llvm.resize(b, stride, type_), llvm.lanes_of(rest.type)))
            )
        return offset

    def address(self, buffer: ir.Value, index: ll.Value) -> ll.Value:
        """Of an element, for a group of one lane."""
        element = scalar.memory_type(buffer.dtype)
        if local := self.locals.get(buffer):
            return llvm.offset(self.b, local.pointer, element, self._local_offset(local, index, None))
        item = self.items[buffer]
        return llvm.offset(self.b, item.pointer, element, self._item_offset(item, index))

    def _reach(
        self,
        param: ir.Value,
        index: ll.Value,
        spread: Spread,
        mask: Mask,
        single: Callable[[ll.Value], ll.Value | None],
        contiguous: Callable[[ll.Value, ll.Value], ll.Value | None],
        scattered: Callable[[ll.Value, ll.Value], ll.Value | None],
    ) -> ll.Value:
        """Runs the one of three accesses that suits where the lanes' elements lie.

        `contiguous` is also told whether the whole vector is inside the array.
        """
        b, item, element = self.b, self.items[param], scalar.memory_type(param.dtype)

        def scatter() -> ll.Value:
            offsets = self._item_offset(item, llvm.splat(b, index, self.lanes))
            if item.lane_stride is not None:
                stride = llvm.splat(b, llvm.resize(b, item.lane_stride, self.offset_type), self.lanes)
                offsets = b.add(offsets, b.mul(stride, vectors.iota(self.offset_type, self.lanes)))
            return scattered(item.pointer, offsets)

        if spread == Spread.UNIFORM:
            pointer = llvm.offset(b, item.pointer, element, self._item_offset(item, index))
            if item.lane_stride is None:
                return single(pointer)
            if not item.lanes_are_adjacent:
                return scatter()
            left = self.group.left
            return contiguous(
                pointer, I1(1) if left is None else b.icmp_unsigned(">=", left, I64(self.lanes))
            )
        if spread == Spread.VARYING or item.lane_stride is not None or not item.is_dense:
            return scatter()
        first = b.extract_element(index, I32(0))
        pointer = llvm.offset(b, item.pointer, element, first)
        is_inside = b.icmp_unsigned("<", first, first.type(max(param.buffer.size - self.lanes + 1, 0)))
        if spread == Spread.CONSECUTIVE:
            if param.buffer.nbytes >= _STREAMED_BYTES:  # the hardware stops at the end of each page
                vectors.prefetch(b, pointer, _AHEAD_BYTES, self.lanes * param.dtype.itemsize)
            return contiguous(pointer, is_inside)
        strays = b.icmp_signed("!=", index, vectors.consecutive(b, first, self.lanes))
        strays = llvm.any_lane(b, where(b, mask, strays, 0))
        found = llvm.choose(
            b, strays, lambda: _listed(scatter()), lambda: _listed(contiguous(pointer, is_inside)), False
        )
        return found[0] if found else None

    def _local_offset(self, local: Local, index: ll.Value, mask: Mask) -> ll.Value:
        """For a varying index, inactive lanes get the spare element."""
        b, varying = self.b, llvm.lanes_of(index.type) > 1
        is_small = (local.buffer.size + 1) * local.sharers < 2**31
        type_ = I32 if is_small and (varying or self.frame.machine.gpu) else I64
        index = llvm.resize(b, index, type_)
        if not varying:
            return b.mul(index, type_(local.sharers), flags=["nsw"])
        index = where(b, mask, index, local.buffer.size)
        return b.add(b.mul(index, constant(index.type, local.sharers)), vectors.iota(type_, self.lanes))

    def load_local(self, local: Local, index: ll.Value, mask: Mask) -> ll.Value:
        b, element = self.b, scalar.memory_type(local.buffer.dtype)
        offset = self._local_offset(local, index, mask)
        if llvm.lanes_of(offset.type) > 1:
            raw = vectors.gather(b, local.pointer, element, offset)
        else:
            raw = vectors.load(
                b, llvm.offset(b, local.pointer, element, offset), llvm.vector_of(element, self.lanes)
            )
        return scalar.from_memory(b, raw, local.buffer.dtype)

    def _write_local(
        self, local: Local, index: ll.Value, x: ll.Value, mask: Mask, combine: str | None
    ) -> None:
        b, dtype, x = self.b, local.buffer.dtype, llvm.splat(self.b, x, self.lanes)
        offset, scattered = self._local_offset(local, index, mask), llvm.lanes_of(index.type) > 1
        blends = mask is not local.owners and not scattered
        if combine or blends:
            old = self.load_local(local, index, mask)
            x = combiner(b, combine, dtype)(old, x) if combine else x
            x = b.select(mask, x, old) if blends else x
        raw = scalar.to_memory(b, x, dtype)
        if blends and self.group.mask_bits > 1 and dtype.itemsize >= 4:
            raw = vectors.fence(b, raw)  # or LLVM makes it AVX's masked store, which is slow on AMD
        if scattered:
            vectors.scatter(b, local.pointer, offset, raw)
        else:
            vectors.store(b, llvm.offset(b, local.pointer, scalar.memory_type(dtype), offset), raw)

    def _readable(self, param: ir.Value, offsets: ll.Value, mask: Mask) -> ll.Value:
        """Brings the offsets of inactive lanes inside the array."""
        b, item = self.b, self.items[param]
        is_table = item.lane_stride is None and item.is_dense and param.buffer.nbytes <= _CACHED_BYTES
        if mask is None or not is_table:
            return where(b, mask, offsets, 0)
        # A clamp does not wait for the mask. In a larger array, its stray reads would miss the cache.
        defined = llvm.instruction(b, offsets.type, "freeze", offsets)
        return llvm.intrinsic(b, "umin", defined, constant(offsets.type, param.buffer.size - 1))

    def load(self, buffer: ir.Value, index: ll.Value, spread: Spread, mask: Mask) -> ll.Value:
        if buffer in self.locals:
            return self.load_local(self.locals[buffer], index, mask)
        b, element = self.b, scalar.memory_type(buffer.dtype)
        raw = self._reach(
            buffer,
            index,
            spread,
            mask,
            lambda pointer: vectors.load(b, pointer, element),
            lambda pointer, is_inside: vectors.masked_load(
                b, pointer, ll.VectorType(element, self.lanes), mask, is_inside
            ),
            lambda base, offsets: vectors.gather(b, base, element, self._readable(buffer, offsets, mask)),
        )
        return scalar.from_memory(b, raw, buffer.dtype)

    def write(
        self, buffer: ir.Value, index: ll.Value, spread: Spread, x: ll.Value, mask: Mask, combine: str | None
    ) -> None:
        """Stores `x`, or combines it with what is there."""
        if buffer in self.locals:
            self._write_local(self.locals[buffer], index, x, mask, combine)
            return
        b, dtype, x = self.b, buffer.dtype, llvm.splat(self.b, x, self.lanes)
        element, add, raw = (
            scalar.memory_type(dtype),
            combiner(b, combine or "add", dtype),
            scalar.to_memory(b, x, dtype),
        )

        neutral = neutral_of(combine or "add", dtype)

        def updated(read: Callable[[], ll.Value], raw: ll.Value) -> ll.Value:
            if not combine:
                return raw
            return scalar.to_memory(b, add(*(scalar.from_memory(b, z, dtype) for z in (read(), raw))), dtype)

        def one(pointer: ll.Value, raw: ll.Value) -> None:
            if combine and self.frame.machine.gpu and self.schedule.modes[buffer] == abi.SUMMED:
                atomics.update(b, pointer, raw, combine, dtype, by_warp=buffer in self.schedule.warp_sums)
            else:
                vectors.store(b, pointer, updated(functools.partial(vectors.load, b, pointer, element), raw))

        def single(pointer: ll.Value) -> None:
            if self.lanes == 1:
                one(pointer, raw)
            elif combine:
                one(pointer, scalar.to_memory(b, vectors.total(b, where(b, mask, x, neutral), add), dtype))
            else:  # only one iteration of a map may store there
                one(pointer, b.extract_element(raw, vectors.first_lane(b, mask)))

        def contiguous(pointer: ll.Value, is_inside: ll.Value) -> None:
            read = functools.partial(vectors.masked_load, b, pointer, raw.type, mask, is_inside)
            vectors.masked_store(b, pointer, updated(read, raw), mask)

        def scattered(base: ll.Value, offsets: ll.Value) -> None:  # in turn, as lanes may collide
            def each(lanes: Mask, *pair: ll.Value) -> None:
                vectors.each_lane(b, lanes, pair, lambda i, z: one(llvm.offset(b, base, element, i), z))

            def every() -> None:
                # Idle lanes add nothing, which beats a missed branch. They do it to an active lane's element,
                # as any other may be another thread's, unless this thread has a copy of the whole sum.
                if self.schedule.lanes > 1 and self.schedule.modes.get(buffer) == abi.SUMMED:
                    own = llvm.constant(offsets.type, 0)
                else:
                    own = llvm.splat(b, b.extract_element(offsets, vectors.first_lane(b, mask)), self.lanes)
                nothing = scalar.to_memory(b, where(b, mask, x, neutral), dtype)
                each(None, b.select(mask, offsets, own), nothing)

            if mask is None:
                each(None, offsets, raw)
            else:
                is_worth_it = (vectors.most_lanes if combine else vectors.all_lanes)(b, mask)
                llvm.choose(b, is_worth_it, every, lambda: each(mask, offsets, raw))

        self._reach(buffer, index, spread, mask, single, contiguous, scattered)

    def _first(self, buffer: ir.Value, index: ll.Value) -> ll.Value:
        return llvm.offset(self.b, self.items[buffer].pointer, scalar.memory_type(buffer.dtype), index)

    def load_strided(self, buffer: ir.Value, index: ll.Value, step: int, mask: Mask) -> ll.Value:
        """`index` is the first lane's, and each next lane's is `step` more."""
        type_ = ll.VectorType(scalar.memory_type(buffer.dtype), self.lanes)
        return vectors.strided_load(self.b, self._first(buffer, index), type_, step, mask)

    def write_strided(
        self, buffer: ir.Value, index: ll.Value, step: int, x: ll.Value, mask: Mask, combine: str | None
    ) -> None:
        if combine:
            x = combiner(self.b, combine, buffer.dtype)(self.load_strided(buffer, index, step, mask), x)
        vectors.strided_store(self.b, self._first(buffer, index), x, step, mask)

    def transfer(self, op: ir.Transfer, start: ll.Value) -> None:
        b, local, item, left = self.b, self.locals[op.local], self.items[op.buffer], self.group.left
        element, size = scalar.memory_type(op.local.dtype), local.buffer.size
        offset = b.add(llvm.resize(b, start, I64, signed=True), b.mul(self.group.position, I64(op.stride)))
        first, stride = llvm.offset(b, item.pointer, element, offset), item.lane_stride or I64(op.stride)
        are_short = (
            op.stride == size <= ir.SHORT_ROW if op.stride else self.schedule.has_short_rows(op.buffer)
        )
        if left is None and are_short:
            rows.copy_adjacent(b, first, local.pointer, ll.VectorType(element, self.lanes), size, op.inward)
            return
        lanes = [I64(k) for k in range(self.lanes)]
        if left is not None:
            lanes = [llvm.intrinsic(b, "umin", lane, b.sub(left, I64(1))) for lane in lanes]
        starts = [llvm.offset(b, first, element, b.mul(lane, stride)) for lane in lanes]
        rows.copy_tiles(b, starts, local.pointer, element, size, op.inward)
