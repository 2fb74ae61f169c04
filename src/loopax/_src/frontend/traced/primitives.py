"""The primitives that kernels can compile. docs/jax-functions.md lists them."""

from loopax._src.base import limits
from loopax._src.frontend import pairs
from loopax._src.frontend.traced import (
    complex_math,
    control,
    custom,
    decompositions,
    definitions,
    eigenvalues,
    elementwise,
    equinox,
    fourier,
    indexed,
    interpreter,
    kernels,
    linalg,
    printing,
    random,
    shapes,
    symbolic,
    totals,
    windows,
)
from loopax._src.frontend.traced.equation import Equation, Rule

# Differentiating the steps that compute these would be wrong, less accurate, or break ties in another way.
_OWN_DERIVATIVE = {
    *("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "call_hi_primitive", "cholesky"),
    *("cummax", "cummin", "scatter-max", "scatter-min", "clamp"),
    *("erf_inv", "igamma", "igammac", "regularized_incomplete_beta", "random_gamma", "sinpi", "cospi"),
    *("bessel_i0e", "bessel_i1e", "reduce_window_max", "reduce_window_min", "eigh", "svd", "qr"),
    *("tanpi", "log2p1", "exp2m1", "reduce_precision"),
    *("eig", "geqrf", "householder_product"),
}


def _has_own_derivative(e: Equation) -> bool:
    if e.name in ("lu", "triangular_solve"):
        return linalg.has_blocks(e)
    if e.name in ("reduce_max", "reduce_min"):  # one map shares a tie as JAX does, and nested ones do not
        (x,) = (atom.aval for atom in e.eqn.invars)
        return x.size > limits.SMALL and sum(x.shape[axis] > 1 for axis in e["axes"]) > 1
    if e.name in _OWN_DERIVATIVE or e.name not in RULES:
        return not equinox.needs_no_rule(e)
    return e.name in complex_math.FUNCTIONS and pairs.is_complex(e.dtype)


_MODULES = (
    *(elementwise, shapes, indexed, totals, windows, linalg, decompositions, eigenvalues, fourier),
    *(control, random, custom, kernels, printing),
)

RULES: dict[str, Rule] = interpreter.RULES
RULES.update(
    (name, custom.keeping_derivative(rule, _has_own_derivative))
    for module in _MODULES
    for name, rule in module.RULES.items()
)
RULES[interpreter.UNKNOWN] = custom.keeping_derivative(definitions.rule, _has_own_derivative)

_OF_ANY_LENGTH = """broadcast_in_dim reshape squeeze transpose slice rev concatenate stack iota copy sort
    argmin argmax reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor cumsum cumprod
    dot_general"""
symbolic.ELEMENTWISE.update(elementwise.RULES)
symbolic.RULES.update(
    (name, rule)
    for module in _MODULES
    for name, rule in module.RULES.items()
    if name in (*symbolic.ELEMENTWISE, *_OF_ANY_LENGTH.split()) and name not in _OWN_DERIVATIVE
)
