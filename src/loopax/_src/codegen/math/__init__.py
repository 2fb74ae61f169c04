"""Math routines as target-independent LLVM IR, for float32 and float64 at any lane count.

They call no library, and the float32 ones use no float64. A lane's result depends only on that lane's
arguments, bit for bit (but for which NaN it is), and no argument traps. docs/accuracy.md lists their errors.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from loopax._src.codegen.math import algebraic, error_function, exponential, gamma, logarithm, trigonometric
from loopax._src.codegen.math.number import Number

ROUTINES: dict[str, Callable[..., Number]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "pow": logarithm.pow_,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    # Both call one pure function, so LLVM shares the work between them and drops an unused half.
    "sin": lambda x: trigonometric.sincos(x)[0],
    "cos": lambda x: trigonometric.sincos(x)[1],
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "fmod": algebraic.fmod,
    "cbrt": algebraic.cbrt,
    "hypot": algebraic.hypot,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "gamma": gamma.gamma,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
    "zeta": gamma.zeta,
}


def call(b: ll.IRBuilder, name: str, args: Sequence[ll.Value]) -> ll.Value:
    """Calls the routine `name` on arguments of one type. It adds no block to the caller."""
    return ROUTINES[name](*(Number(b, arg) for arg in args)).value
