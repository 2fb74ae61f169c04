"""IR to IR: derivatives. Every order is `transpose(jvp(...jvp(program)))`, so no tape is differentiated."""

from loopax._src.autodiff.custom import check_runnable, drop_rules
from loopax._src.autodiff.hoisting import hoist
from loopax._src.autodiff.inline import as_traced
from loopax._src.autodiff.jvp import jvp
from loopax._src.autodiff.residuals import Halves, may_pay, split
from loopax._src.autodiff.reverse import Transposed, transpose
from loopax._src.autodiff.solves import use_transposes
from loopax._src.autodiff.tape import Budget, lay_out_tape

__all__ = [
    "Budget",
    "Halves",
    "Transposed",
    "as_traced",
    "check_runnable",
    "drop_rules",
    "hoist",
    "jvp",
    "lay_out_tape",
    "may_pay",
    "split",
    "transpose",
    "use_transposes",
]
