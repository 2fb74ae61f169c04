"""What became of each loop that the user wrote."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from loopax._src import ir
from loopax._src.primitive.launch import Launch


@dataclasses.dataclass(frozen=True)
class LoopReport:
    """One `for` or `while` statement. A helper's loop has one for each call."""

    file: str
    line: int
    text: str
    threads: bool
    lanes: int
    reason: str
    """Why it is serial, or on what its running in parallel depends. Its wording may change."""

    def __str__(self) -> str:
        ways = ["threads"] * self.threads + [f"{self.lanes} lanes"] * (self.lanes > 1)
        outcome = " and ".join(ways) or "serial"
        return f"line {self.line}, `{self.text}`: {outcome}{self.reason and f': {self.reason}'}"


def describe(launch: Launch, plans: Iterable[ir.Schedule], is_staged: bool = False) -> Iterator[LoopReport]:
    """A loop's reason is read before scheduling, which may take the loop apart, and its outcome after."""
    prepared, has_items, plans = launch.program, math.prod(launch.sizes) != 1, list(plans)
    by_teams = {op for plan in plans if plan.team > 1 for op in plan.program.body.find(ir.Map)}
    before, after = _by_origin([prepared.body]), _by_origin(plan.program.body for plan in plans)
    for origin in prepared.origins:
        if (where := origin.location) is None:
            continue
        spreadings = [op.spreading for op, _, _ in after[origin] if isinstance(op, ir.Map) and op.spreading]
        threads, lanes = any(x.threads for x in spreadings), max((x.lanes for x in spreadings), default=1)
        if any(op in by_teams for op, _, _ in after[origin]):  # a team's lanes are a GPU's threads
            threads, lanes = lanes > 1, 1
        is_map = any(isinstance(op, ir.Map) for op, _, _ in before[origin])
        threads |= is_staged and is_map and not after[origin]  # it has become an axis of a GPU's launch
        reason = next((own.reason for _, own, _ in before[origin] if own.reason), "")
        if threads or lanes > 1:
            is_tested = any(own.is_tested for _, own, _ in before[origin])
            reason = (
                reason and f"{'if a run-time test passes' if is_tested else 'in part'}. Otherwise {reason}"
            )
        elif not before[origin]:
            reason = "it is unrolled, or nothing needs it"
        elif is_map:
            is_inner = has_items or is_staged or any(is_inner for _, _, is_inner in after[origin])
            busy = "an outer loop or `vmap` has the lanes or the threads"
            reason = f"its iterations are independent, but {busy if is_inner else 'it is cheaper as a loop'}"
        text = where.text.encode()[where.start :].decode(errors="ignore").partition("#")[0].strip(" :\n")
        yield LoopReport(where.file, where.line, text, threads, lanes, reason)


def _by_origin(blocks: Iterable[ir.Block]) -> defaultdict[ir.Origin, list[tuple[ir.Repeat, ir.Origin, bool]]]:
    """The ops that stand for each statement, their own origins, and whether they lie in a map."""
    found = defaultdict(list)
    pending = [(block, False) for block in blocks]
    while pending:
        block, is_inner = pending.pop()
        for op in block.ops:
            if isinstance(op, ir.Repeat) and op.origin:
                for origin in (op.origin, *op.origin.joined):
                    found[origin].append((op, origin, is_inner))
            pending += ((region, is_inner or isinstance(op, ir.Map)) for region in op.regions)
    return found
