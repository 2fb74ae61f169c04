"""Arrays from outside a loop that each iteration writes before it reads, and so could own."""

from collections.abc import Iterator
from typing import NamedTuple

from loopax._src import ir
from loopax._src.lower.analysis.dependence import path_facts
from loopax._src.lower.analysis.integers import Atom, Integers
from loopax._src.lower.analysis.nest import Access, Path
from loopax._src.lower.analysis.polynomials import Poly, may_hold

_MOST_COVERS = 12


class _Cover(NamedTuple):
    """A write has come before a read of its element if `needs` hold. `given` defines the atoms in those."""

    given: list[Poly]
    needs: list[Poly]


def is_private(ints: Integers, loop: ir.Loop, buffer: ir.Value) -> bool:
    """Whether no read in `loop` sees a write from before its iteration, and no read outside one from it."""
    nest, accesses = ints.nest, ints.nest.by_buffer[buffer]
    if not isinstance(buffer.op, ir.Alloc) or any(isinstance(use.op, ir.Grow) for use in nest.uses[buffer]):
        return False
    start, end = nest.times[loop], nest.ends[loop]
    around = nest.paths[loop][len(nest.paths[buffer.op]) :]
    for read in sorted((x for x in accesses if x.reads), key=lambda x: -x.time):
        # Only writes after `since` count: the loop cannot have run between one of those and the read.
        if read.time > start:
            since = start if read.time < end else end
        else:
            shared = [op for op, _ in around if isinstance(op, ir.Repeat) and nest.times[op] < read.time]
            if not shared:
                continue
            since = nest.times[shared[-1]]
        writes = [x for x in accesses if x.writes and not x.reads and x.time > since]
        if not ints.budget.spend(len(writes)) or not _is_covered(ints, read, writes, since):
            return False
    return True


def _is_covered(ints: Integers, read: Access, writes: list[Access], since: int) -> bool:
    covers = []
    for write in writes:
        for cover in _covers(ints, read, write, since):
            if not cover.needs:
                return True
            covers.append(cover)

    def is_missed(facts: list[Poly], covers: list[_Cover]) -> bool:
        if not may_hold([*facts, *ints.facts(facts)], ints.budget):
            return False
        return not covers or any(
            is_missed([*facts, *covers[0].given, -need - 1], covers[1:]) for need in covers[0].needs
        )

    return bool(covers) and not is_missed(path_facts(ints, read.path)[0], covers[:_MOST_COVERS])


def _covers(ints: Integers, read: Access, write: Access, since: int) -> Iterator[_Cover]:
    """The write comes earlier in the same iteration of the loops around both, or in an earlier one."""
    shared = next(
        (k for k, (x, y) in enumerate(zip(read.path, write.path, strict=False)) if x != y),
        min(len(read.path), len(write.path)),
    )
    for fork in range(shared, -1, -1):
        steps = write.path[fork:]
        if not all(isinstance(op, ir.Repeat) and op.is_counted for op, _ in steps):
            return
        if fork < shared and ints.nest.times[steps[0].op] <= since:
            return
        comes_first = fork < shared or write.time < read.time
        if comes_first and (cover := _solve(ints, read, write, steps, is_earlier=fork < shared)):
            yield cover


def _solve(ints: Integers, read: Access, write: Access, steps: Path, is_earlier: bool) -> _Cover | None:
    """Finds the counters of `steps` at which the write reaches the read's element, as digits of its index."""
    loops = [op for op, _ in steps if isinstance(op, ir.Repeat)]
    depth = ints.nest.depths[loops[0]] if loops else None
    numbers = [max(ints.exact(op.counter).atoms) for op in loops]
    rest, strides = ints.exact(write.index), {}
    for number in numbers:
        factor, rest = rest.split(number)
        if not factor.is_constant:
            return None
        strides[number] = factor.constant
    counts = [_least_count(ints, op) for op in loops]
    atoms = {a for poly in (rest, *counts) for a in poly.atoms} - set(numbers)
    if depth and any(ints.atoms[a].level >= depth for a in atoms):
        return None
    left, digits = ints.exact(read.index) - rest, {}
    given: list[Poly] = []
    for number in sorted(numbers, key=lambda number: -abs(strides[number])):
        if not (stride := strides[number]):
            digits[number] = Poly.of(0)
        elif (whole := left.divided(stride)) is not None:
            digits[number], left = whole, Poly.of(0)
        else:
            # The smaller digits add up to less than this stride. Their sum is negative if their strides are.
            smaller = [k for n, k in strides.items() if k and n not in digits and n != number]
            sign = -1 if smaller and max(smaller) < 0 else 1
            digits[number] = ints.new(Atom(None, 0, (-(2**64), 2**64)))
            left -= digits[number] * stride
            given += (left * sign, -left * sign + abs(stride) - 1)
    needs = [left, -left]
    for number, count in zip(numbers, counts, strict=True):
        for outer in count.atoms.intersection(digits):
            factor, others = count.split(outer)
            if not factor.is_constant or count.atoms.intersection(digits) != {outer}:
                return None
            count = factor * digits[outer] + others
        needs += (digits[number], count - 1 - digits[number])
    if is_earlier:
        needs.append(ints.exact(loops[0].counter) - 1 - digits[numbers[0]])
    if any(ints.maximum(need) < 0 for need in needs):
        return None
    return _Cover(given, [need for need in needs if not ints.proves(need)])


def _least_count(ints: Integers, op: ir.Repeat) -> Poly:
    if distance := op.count.made_by("distance"):
        return ints.exact(distance.args[1]) - ints.exact(distance.args[0])
    return ints.exact(op.count)
