"""Structured SSA for the work of one item. docs/architecture.md gives an overview."""

from loopax._src.ir.builder import Builder, Scope
from loopax._src.ir.core import (
    FALSE,
    FOREVER,
    TRUE,
    Block,
    Buffer,
    Const,
    Failure,
    Op,
    Program,
    Type,
    Undef,
    Value,
)
from loopax._src.ir.ops import ELEMENTWISE, WRITES
from loopax._src.ir.printer import show
from loopax._src.ir.prune import prune
from loopax._src.ir.rewrite import Rewriter
from loopax._src.ir.schedule import Interior, Layout, Schedule, Spread, Tape, record_layout
from loopax._src.ir.uses import Graph, carries, homes, is_counted, is_pure, linear_form, use_counts
from loopax._src.ir.verify import verify

__all__ = [
    "ELEMENTWISE",
    "FALSE",
    "FOREVER",
    "TRUE",
    "WRITES",
    "Block",
    "Buffer",
    "Builder",
    "Const",
    "Failure",
    "Graph",
    "Interior",
    "Layout",
    "Op",
    "Program",
    "Rewriter",
    "Schedule",
    "Scope",
    "Spread",
    "Tape",
    "Type",
    "Undef",
    "Value",
    "carries",
    "homes",
    "is_counted",
    "is_pure",
    "linear_form",
    "prune",
    "record_layout",
    "show",
    "use_counts",
    "verify",
]
