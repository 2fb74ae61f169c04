"""What `loopax.profile` adds to code for the CPU: a line table, and counts of bytes.

The line table changes no instruction. Its "line numbers" are positions in `Probe.sites`. A count is kept in
a register, and added to its cell when the function returns.
"""

import ctypes
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import llvm
from loopax._src.base.errors import Location
from loopax._src.base.llvm import I32, I64, PTR


class Site(NamedTuple):
    """Code that is counted as one."""

    location: Location | None
    is_backward: bool = False
    lanes: int = 1
    threads: bool = False  # it may be shared among threads


@dataclasses.dataclass
class _Function:
    b: ll.IRBuilder
    scope: ll.DIValue
    site: Site  # of the op that is being emitted
    is_reversing: bool = False
    counts: dict[tuple[str, Site, ir.Value | None], ll.Value] = dataclasses.field(default_factory=dict)


class Probe:
    def __init__(self) -> None:
        self.sites: dict[Site | None, int] = {None: 0}  # LLVM gives line 0 to code that has none
        self.taped: dict[tuple[Site, Any], ctypes.c_int64] = {}  # in all
        self.allocated: dict[tuple[Site, Any], ctypes.c_int64] = {}  # the most, for each buffer
        self._functions: dict[ll.IRBuilder, _Function] = {}
        self._site = Site(None)  # the latest
        self._name = uuid.uuid4().hex  # so that no code of an earlier profile is taken for this one's

    def start(self, b: ll.IRBuilder, schedule: ir.Schedule) -> None:
        """Begins a function."""
        module, debug = b.module, b.module.add_debug_info
        file = debug("DIFile", {"filename": self._name, "directory": ""})
        if "llvm.dbg.cu" not in module.namedmetadata:
            fields = {"language": ll.DIToken("DW_LANG_C"), "emissionKind": ll.DIToken("LineTablesOnly")}
            unit = debug("DICompileUnit", {"file": file, **fields}, is_distinct=True)
            module.add_named_metadata("llvm.dbg.cu", unit)
            module.add_named_metadata("llvm.module.flags", [I32(2), "Debug Info Version", I32(3)])
        (unit,) = module.namedmetadata["llvm.dbg.cu"].operands
        type_ = debug("DISubroutineType", {"types": module.add_metadata([])})
        fields = {"name": b.function.name, "file": file, "type": type_, "unit": unit, "isDefinition": True}
        b.function.set_metadata("dbg", scope := debug("DISubprogram", fields, is_distinct=True))
        threads = schedule.rank > 0 and not schedule.forks
        site = Site(schedule.program.location, False, schedule.lanes, threads)
        site = self._site if self._functions else site  # a task goes on with the op that forks
        self._functions[b] = function = _Function(b, scope, site)
        self._move(function, site)

    def _move(self, function: _Function, site: Site) -> None:
        line = self.sites.setdefault(site, len(self.sites))
        function.site = self._site = site
        function.b.debug_metadata = function.b.module.add_debug_info(
            "DILocation", {"line": line, "scope": function.scope}
        )

    def around(self, body: Any, op: ir.Op, emit: Callable[[ir.Op], Any]) -> Any:
        """`emit` makes the code of `op` in a `Body`."""
        function = self._functions[body.b]
        outer, was_reversing, where = function.site, function.is_reversing, op.location
        spreading = (isinstance(op, ir.Map) and op.spreading) or ir.Spreading()
        # A reversed loop may run parts of the value again, from a checkpoint.
        is_backward = was_reversing or (where.is_backward if where else outer.is_backward)
        function.is_reversing |= is_backward and isinstance(op, ir.Loop)
        site = Site(
            where or outer.location,
            is_backward,
            body.lanes * spreading.lanes,
            outer.threads or spreading.threads,
        )
        self._move(function, site)
        self._count_bytes(function, body, op)
        results = emit(op)
        function.is_reversing = was_reversing
        self._move(function, outer)
        return results

    def _count_bytes(self, function: _Function, body: Any, op: ir.Op) -> None:
        site = function.site
        if isinstance(op, ir.Alloc | ir.Grow) and op.buffer.buffer.is_unbounded:
            # A list's memory counts for the line that makes it, wherever it grows.
            made = site._replace(location=(op.buffer.op or op).location or site.location, lanes=1)
            count = llvm.resize(function.b, body._get(op.used), I64)
            self._count(
                function, "umax", made, function.b.mul(count, I64(op.buffer.dtype.itemsize)), op.buffer
            )
        elif isinstance(op, ir.Alloc):
            self._count(function, "umax", site, I64(op.buffer.buffer.nbytes * body.lanes), op.buffer)
        for x in op.values if isinstance(op, ir.Push) else ():
            size = ir.record_layout([x], body.schedule.spreads, body.lanes)[1]
            self._count(
                function, "add", site._replace(location=(x.op or op).location or site.location), I64(size)
            )

    def _count(
        self, function: _Function, how: str, site: Site, nbytes: ll.Value, buffer: ir.Value | None = None
    ) -> None:
        b = function.b
        if (slot := function.counts.get((how, site, buffer))) is None:
            slot = function.counts[how, site, buffer] = llvm.stack(b, I64)
            with b.goto_block(entry := b.function.entry_basic_block):
                b.position_after(entry.instructions[0])
                b.store(I64(0), slot)
            b.position_at_end(b.block)
        old = b.load(slot, typ=I64)
        b.store(b.add(old, nbytes) if how == "add" else llvm.intrinsic(b, how, old, nbytes), slot)

    def finish(self) -> None:
        """Ends the functions of a module."""
        while self._functions:
            b, function = self._functions.popitem()
            for block in b.function.blocks:
                if not _succeeds(block.terminator):
                    continue
                b.position_before(block.terminator)
                for (how, site, buffer), slot in function.counts.items():
                    cell = (self.taped if how == "add" else self.allocated).setdefault(
                        (site, buffer), ctypes.c_int64()
                    )
                    address = b.inttoptr(I64(ctypes.addressof(cell)), PTR)
                    b.atomic_rmw(how, address, b.load(slot, typ=I64), "monotonic")


def _succeeds(op: ll.Instruction) -> bool:
    return isinstance(op, ll.Ret) and getattr(op.return_value, "constant", 0) == 0
