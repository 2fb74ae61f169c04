"""Reading jaxprs in every supported version of JAX, and JAX's own expansions of some primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from loopax._src.base import private

# primitive: (module under jax._src, the names that its expansion has had)
_EXPANSIONS = {
    "erf_inv": ("pallas.utils", "erf_inv_lowering_helper"),
    "igamma": ("lax.special", "igamma_impl"),
    "igammac": ("lax.special", "igammac_impl"),
    "igamma_grad_a": ("lax.special", "igamma_grad_a_impl"),
    "random_gamma_grad": ("lax.special", "random_gamma_grad_impl"),
    "regularized_incomplete_beta": ("lax.special", "regularized_incomplete_beta_impl"),
    "random_gamma": ("random.core", "_gamma_impl_local _gamma_impl"),
    "random_poisson": ("random.core", "_poisson_impl_local"),
}


def expansion(primitive: str) -> Callable[..., Any]:
    """The function of simpler primitives that JAX itself lowers `primitive` to."""
    module, names = _EXPANSIONS[primitive]
    return private.load(f"In a kernel, {primitive}", *(f"{module}:{name}" for name in names.split()))


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants. Newer versions have one class for open and closed jaxprs."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_split(params: dict[str, Any], args: Sequence[Any]) -> tuple[list[Any], ...]:
    """The constants, the carries and the scanned arrays among the arguments of a `scan`."""
    if "ft_in" in params:
        consts, carries, _ = map(len, params["ft_in"].unpack())
    else:
        consts, carries = params["num_consts"], params["num_carry"]
    return list(args[:consts]), list(args[consts : consts + carries]), list(args[consts + carries :])


def is_wide(avals: Sequence[Any]) -> bool:
    """Whether only x64 mode can trace these."""
    return any(str(aval.dtype) in ("int64", "uint64", "float64", "complex128") for aval in avals)


def as_function(equation: Any) -> Callable[..., list[Any]]:
    """The equation's primitive with its parameters."""
    primitive = equation.primitive

    def bind(*args: Any) -> list[Any]:
        return jax.tree.leaves(primitive.bind(*args, **primitive.get_bind_params(equation.params)))

    return bind


def expand_high_level(equation: Any) -> Callable[..., list[Any]]:
    """What a `call_hi_primitive`, such as `jnp.einsum` in newer versions, stands for."""
    return lambda *args: equation.primitive.to_lojax(*args, **equation.params)
