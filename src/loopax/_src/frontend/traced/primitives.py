"""The primitives that kernels can compile. docs/jax-functions.md lists them."""

from loopax._src.base import limits
from loopax._src.frontend import pairs
from loopax._src.frontend.traced import (
    complex_math,
    control,
    custom,
    elementwise,
    indexed,
    interpreter,
    kernels,
    linalg,
    random,
    shapes,
    totals,
)
from loopax._src.frontend.traced.equation import Equation, Rule

# Differentiating the steps that compute these would be wrong, less accurate, or break ties in another way.
_OWN_DERIVATIVE = {
    *("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "call_hi_primitive", "cholesky"),
    *("cummax", "cummin", "scatter-max", "scatter-min", "clamp"),
    *("erf_inv", "igamma", "igammac", "regularized_incomplete_beta", "random_gamma", "sinpi", "cospi"),
}


def _has_own_derivative(e: Equation) -> bool:
    if e.name in ("reduce_max", "reduce_min"):  # one map shares a tie as JAX does, and nested ones do not
        (x,) = (atom.aval for atom in e.eqn.invars)
        return x.size > limits.SMALL and sum(x.shape[axis] > 1 for axis in e["axes"]) > 1
    return e.name in _OWN_DERIVATIVE or (e.name in complex_math.FUNCTIONS and pairs.is_complex(e.dtype))


RULES: dict[str, Rule] = interpreter.RULES
RULES.update(
    (name, custom.keeping_derivative(rule, _has_own_derivative))
    for module in (elementwise, shapes, indexed, totals, control, linalg, random, custom, kernels)
    for name, rule in module.RULES.items()
)
