"""A program together with every decision that code generation needs."""

import enum
import math
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass, field

from loopax._src.base import abi
from loopax._src.base.dtypes import BOOL
from loopax._src.ir.core import Block, Program, Value
from loopax._src.ir.ops import Map, Spreading

SHORT_ROW = 3
"""Rows of up to this many elements, if they lie end to end, move in one access."""

CYCLES_PER_NANOSECOND = 4
"""As the cost model counts them: it ignores that ops overlap."""


@dataclass(frozen=True)
class Layout:
    """Where one item lies in a row-major array."""

    shape: tuple[int, ...]  # of one item
    dims: tuple[int | None, ...]  # for each axis of the launch, its dimension in the array, if it has one

    @property
    def rank(self) -> int:
        return len(self.shape) + sum(dim is not None for dim in self.dims)

    @property
    def is_shared(self) -> bool:
        return None in self.dims

    def full_shape(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        item = iter(self.shape)
        return tuple(sizes[self.dims.index(d)] if d in self.dims else next(item) for d in range(self.rank))

    def _after(self, dim: int) -> tuple[int, ...]:
        """The sizes of the later dimensions, with 0 for each of the launch's axes."""
        return self.full_shape((0,) * len(self.dims))[dim + 1 :]

    @property
    def is_dense(self) -> bool:
        """Whether each item is contiguous."""
        sizes = self.full_shape((0,) * len(self.dims))
        last = max((dim for dim in self.dims if dim is not None), default=0)
        return all(size <= 1 for size in sizes[:last])

    def is_innermost(self, axis: int) -> bool:
        """Whether neighbours along `axis` are neighbours in memory."""
        dim = self.dims[axis]
        return dim is not None and math.prod(self._after(dim)) == 1


class Spread(enum.Enum):
    """How a value differs between the active lanes."""

    UNIFORM = enum.auto()
    CONSECUTIVE = enum.auto()  # lane k holds k more than lane 0
    MOSTLY_CONSECUTIVE = enum.auto()  # except where it wraps or clamps, which is tested at run time
    VARYING = enum.auto()


@dataclass(frozen=True)
class Tape:
    """A stack of at most `size` bytes. It lies in scratch memory, unless it `grows` as far as it is used."""

    size: int
    grows: bool


@dataclass(frozen=True)
class Interior:
    """A simpler body, for full groups that have at least so many items `before` and `after` them."""

    body: Block
    before: int  # a multiple of the lanes
    after: int


@dataclass(frozen=True)
class Schedule:
    """The grid's axes come after those of `vmap`. Lanes, or GPU threads, are neighbours along `axis`."""

    program: Program
    _: KW_ONLY
    layouts: dict[Value, Layout]
    sizes: tuple[int | None, ...]  # None where an array has the axis, so that its size is read at run time
    axis: int | None
    lanes: int
    mask_bits: int  # the width of a comparison's lanes on this CPU
    wide: bool  # some array needs 64-bit offsets
    spreads: dict[Value, Spread] = field(default_factory=dict)  # of the values that are not uniform
    modes: dict[Value, int]  # of each output: abi.WRITTEN, ZEROED or SUMMED
    partials: tuple[Value, ...]  # small summed outputs, which each lane first sums for itself
    warp_sums: tuple[Value, ...] = ()  # outputs where a warp's threads may add to one address
    moved: dict[Value, int] = field(default_factory=dict)  # arrays in which XLA makes this dimension the last
    aliases: dict[Value, Value] = field(default_factory=dict)  # outputs that start as an input, in its memory
    flags: tuple[Value, ...] = ()  # outputs that count failed items; without any, a failure ends the launch
    tape: Tape | None = None
    cycles: float = 0  # a rough cost of one group of lanes
    interior: Interior | None = None
    optimise: bool = False  # much of it runs on one lane, and repays the time of LLVM's full pipeline
    team: int = 1  # the GPU threads that share an item: see Note [Teams] in lower/gpu/teams.py

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def spreadings(self) -> list[Spreading]:
        return [op.spreading for op in self.program.body.find(Map) if op.spreading]

    @property
    def forks(self) -> bool:
        """Whether its maps have the threads, so that its items run one after another."""
        return any(spreading.threads for spreading in self.spreadings)

    @property
    def lane_index(self) -> Value | None:
        """The grid's index along `axis`, unless that is an axis of `vmap`."""
        indices = self.program.indices
        return (
            None
            if self.axis is None or self.axis < self.rank - len(indices)
            else indices[self.axis - self.rank]
        )

    def has_short_rows(self, param: Value) -> bool:
        """Whether the lanes' items are a few elements each, and lie end to end."""
        layout = self.layouts[param]
        last = max((dim for dim in layout.dims if dim is not None), default=None)
        is_last = self.axis is not None and last is not None and layout.dims[self.axis] == last
        return is_last and layout.is_dense and 1 < param.buffer.size <= SHORT_ROW

    def spread(self, value: Value) -> Spread:
        return self.spreads.get(value, Spread.UNIFORM)

    @property
    def buffer_order(self) -> list[Value]:
        """The parameters as XLA passes them: inputs, then outputs."""
        return sorted(self.program.params, key=self.modes.__contains__)

    @property
    def aliased(self) -> dict[int, int]:
        """`aliases` as XLA takes them: from the position of an operand to that of a result."""
        order, outputs = self.buffer_order, list(self.modes)
        return {order.index(source): outputs.index(output) for output, source in self.aliases.items()}

    @property
    def kept_axes(self) -> list[int]:
        """Those that some of the `partials` have."""
        layouts = [self.layouts[x] for x in self.partials]
        return [axis for axis in range(self.rank) if any(x.dims[axis] is not None for x in layouts)]

    @property
    def zeroed(self) -> list[Value]:
        return [output for output, mode in self.modes.items() if mode != abi.WRITTEN]


def record_layout(values: Sequence[Value], varying: Container[Value], lanes: int) -> tuple[list[int], int]:
    """The offsets of a record's values on a stack tape, and its size. Vectors come first and stay aligned."""
    bits = [(1 if x.dtype == BOOL else 8 * x.dtype.itemsize) * (lanes if x in varying else 1) for x in values]
    sizes = [-(-count // 8) for count in bits]
    offsets, total = [0] * len(values), 0
    for position in sorted(range(len(values)), key=lambda position: -sizes[position]):
        offsets[position], total = total, total + sizes[position]
    unit = min(32, max(sizes, default=1))
    return offsets, -(-total // unit) * unit
