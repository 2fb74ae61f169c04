"""The IR's rules, as a checker. The tests run it after every pass."""

import enum
from collections import Counter
from collections.abc import Sequence

from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL
from loopax._src.ir import ops, reductions
from loopax._src.ir.core import TRUE, Apply, Block, Const, Op, Program, Undef, Value
from loopax._src.ir.elementwise import CASTS, ELEMENTWISE, TESTING
from loopax._src.ir.printer import name_of, show


class Stage(enum.IntEnum):
    TRACED = enum.auto()  # buffers may pass through branches and loops
    PREPARED = enum.auto()  # every access names one buffer
    RUNNABLE = enum.auto()  # the backward sweep is made, if there is one
    SCHEDULED = enum.auto()  # every map that is left has lanes or threads


# The first and the last stage of the ops that not every stage has.
_STAGES: dict[type[Op], tuple[Stage, Stage]] = {
    ops.Custom: (Stage.TRACED, Stage.PREPARED),
    ops.Function: (Stage.TRACED, Stage.TRACED),
    ops.Size: (Stage.PREPARED, Stage.PREPARED),
    ops.Copy: (Stage.TRACED, Stage.RUNNABLE),
    ops.Product: (Stage.TRACED, Stage.RUNNABLE),
    ops.Push: (Stage.RUNNABLE, Stage.SCHEDULED),
    ops.Pop: (Stage.RUNNABLE, Stage.SCHEDULED),
    ops.Transfer: (Stage.SCHEDULED, Stage.SCHEDULED),
}


def verify(program: Program, stage: Stage) -> None:
    """Raises AssertionError if `program` breaks a rule of its stage."""
    try:
        _block(program.body, {*program.params, *program.indices}, stage)
        assert _is_balanced(program.body), "the tape's pops do not match its pushes"
    except AssertionError as error:
        raise AssertionError(f"{error}\n{show(program)}") from None


def _block(block: Block, visible: set[Value], stage: Stage) -> None:
    defined = list(block.params)
    visible.update(defined)
    for op in block.ops:
        assert _in_scope(op.operands, visible), f"{name_of(op)} uses a value out of scope"
        assert _is_well_typed(op), f"{name_of(op)} is ill typed: {[x.type for x in op.operands]}"
        assert _suits(op, stage), f"this {name_of(op)} has no place in a {stage.name.lower()} program"
        assert all(buffer.buffer.kind != "in" for buffer in op.writes), f"{name_of(op)} writes to an input"
        visible.update(op.results if isinstance(op, ops.Function) else ())
        for region in op.regions:
            _block(region, visible, stage)
        visible.update(op.results)
        defined += op.results
    assert _in_scope(block.yields, visible), "a block yields a value out of scope"
    visible.difference_update(defined)


def _in_scope(values: Sequence[Value], visible: set[Value]) -> bool:
    return all(isinstance(value, Const | Undef) or value in visible for value in values)


def _is_balanced(block: Block) -> bool:
    def records(kind: type[ops.Push | ops.Pop]) -> set[object]:
        return {(op.label, *(x.dtype for x in op.values)) for op in block.find(kind)}

    return records(ops.Push) == records(ops.Pop)


def _suits(op: Op, stage: Stage) -> bool:
    first, last = _STAGES.get(type(op), (min(Stage), max(Stage)))
    if stage > Stage.TRACED and op.regions and any(result.is_buffer for result in op.results):
        return False
    if isinstance(op, ops.Map) and stage > Stage.TRACED and op.body.has(ops.Print):
        return False
    if isinstance(op, ops.Map):  # its iterations cannot share a tape
        return _is_balanced(op.body) and (stage < Stage.SCHEDULED or _is_spread(op))
    return first <= stage <= last


def _is_spread(op: ops.Map) -> bool:
    """Threads never combine results, and lanes are a sum's partial sums."""
    if op.spreading is None or (op.kinds and op.spreading.threads):
        return False
    return not reductions.has_order(op) or op.width == op.spreading.lanes


def _alike(*groups: Sequence[Value]) -> bool:
    return len({tuple((value.dtype, value.is_buffer) for value in group) for group in groups}) == 1


def _is_index(buffer: Value, index: Value) -> bool:
    return not index.is_buffer and index.dtype == buffer.buffer.index_type


def _is_well_typed(op: Op) -> bool:
    match op:
        case Apply():
            return _is_application(op)
        case ops.Alloc():
            return not op.buffer.buffer.is_unbounded or (op.used is not None and not op.zeroed)
        case ops.Grow():
            return op.buffer.buffer.is_unbounded and dtypes.is_int(op.used.dtype)
        case ops.Load():
            return _is_index(op.buffer, op.index) and op.result.type == op.buffer.dtype
        case ops.Store():
            is_known = op.combine in (None, *reductions.FOLDS)
            return _is_index(op.buffer, op.index) and op.value.type == op.buffer.dtype and is_known
        case ops.Copy():
            return 0 <= op.start <= op.source.buffer.size - op.target.buffer.size
        case ops.Product():
            views = (op.target, op.left, op.right)
            are_integers = all(dtypes.is_int(x.dtype) for view in views for x in view.values[1:])
            return are_integers and _alike(*([view.buffer] for view in views))
        case ops.Transfer():
            return _alike([op.local], [op.buffer]) and _is_index(op.buffer, op.start)
        case ops.Check():
            return op.ok.type == BOOL and len(op.values) + 1 == len(op.failure.text)
        case ops.Call():
            return _alike(op.args, op.function.body.params) and _alike(op.outputs, op.function.body.yields)
        case ops.Custom():
            return all(x.is_buffer for x in op.operands) and not op.body.yields
        case ops.If():
            return op.condition.type == BOOL and _alike(op.outputs, op.then.yields, op.other.yields)
        case ops.Loop():
            carries = _alike(op.inits, op.body.params[1:], op.body.yields[1:], op.outputs)
            tests = _alike([TRUE], [op.go], [op.again]) and (op.is_counted or not op.reverse)
            return _counts(op) and tests and carries
        case ops.Map():
            lengths = Counter(map(len, (op.kinds, op.inits, op.body.yields, op.outputs)))
            return _counts(op) and len(op.body.params) == len(lengths) == 1 and _are_reductions(op)
    return True


def _is_application(op: Apply) -> bool:
    spec = ELEMENTWISE[op.kind]
    tests, alike = (op.args[:1], op.args[1:]) if op.kind in TESTING else ((), op.args)
    shared = alike[0].dtype
    if op.kind == "distance":
        wanted = dtypes.int_type(shared.itemsize, signed=False)
    else:
        wanted = op.result.dtype if op.kind in CASTS else shared if spec.result is None else spec.result
    return (
        len(op.args) == spec.arity
        and all(arg.type == shared for arg in alike)
        and all(test.type == BOOL for test in tests)
        and dtypes.KINDS[shared] in spec.kinds
        and op.result.type == wanted
    )


def _counts(op: ops.Repeat) -> bool:
    return dtypes.is_int(op.count.dtype) and op.count.type == op.counter.type


def _are_reductions(op: ops.Map) -> bool:
    has_searched = False
    for kind, init, term, result in op.reductions:
        has_searched |= kind in reductions.SEARCHES
        if kind in reductions.SEARCHES:
            fits = dtypes.is_int(init.dtype)
        elif kind == "bits":
            fits = len(op.kinds) == 1 and term.type == BOOL and (op.most or 65) <= 8 * init.dtype.itemsize
        elif kind == "pick":
            fits = has_searched and term.type == init.type
        else:
            fits = kind in reductions.FOLDS and dtypes.KINDS[init.dtype] in ELEMENTWISE[kind].kinds
            fits = fits and term.type == init.type
        if not fits or init.is_buffer or result.type != init.type:
            return False
    return True
