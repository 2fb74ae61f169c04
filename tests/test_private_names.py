"""Each private name of JAX is deleted in turn, and only the feature that needs it may notice.

JAX uses these names itself, so one is deleted only as loopax sees it: as if JAX had renamed it.
"""

import contextlib
import itertools
import json
import pkgutil
import re
import sys
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.gpu_free import run_python

SOURCE = Path(__file__).parents[1] / "src" / "loopax"
X = np.float32([0.1, 0.2, 0.3, 0.4])

# Each name under jax._src, and the features that need it.
NEEDED_BY = {
    "traceback_util:register_exclusion": [],
    "effects:control_flow_allowed_effects": ["side_effect"],
    "effects:remat_allowed_effects": ["side_effect"],
    "effects:custom_derivatives_allowed_effects": ["side_effect"],
    "effects:partial_eval_kept_effects": ["side_effect"],
    "lib:xla_client._custom_callback": ["lapack_in_gpu_program"],
    "lib:xla_client.custom_call_targets": ["lapack_in_gpu_program"],
    "xla_bridge:_backend_factories": ["kernel_in_gpu_section", "lapack_in_gpu_program"],
    "xla_bridge:register_plugin_callbacks": ["kernel_in_gpu_section", "lapack_in_gpu_program", "splitting"],
    "lib:xla_client.HloSharding": ["splitting"],
    "lib:xla_client.OpSharding": ["splitting"],
    "lib:xla_client.register_custom_call_partitioner": ["splitting"],
    "custom_partitioning_sharding_rule:sdy_sharding_rule_to_mlir": ["splitting"],
    "interpreters.mlir:build_mlir_module_helper": ["splitting"],
    "pallas.utils:erf_inv_lowering_helper": ["erf_inv"],
    "state.discharge:discharge_state": ["ref_in_section"],
}
EMPTY_PTX = ".version 8.0\n.target sm_75\n.address_size 64\n.entry k() { ret; }"


@contextlib.contextmanager
def deleted(names):
    """The names raise `AttributeError` for loopax, and for what it asks to look them up."""

    class Renamed(types.ModuleType):
        def __getattribute__(self, attribute):
            if attribute in hidden[id(self)]:
                frame = sys._getframe(1)
                while frame.f_globals["__name__"] == "pkgutil":
                    frame = frame.f_back
                if frame.f_globals["__name__"].startswith("loopax"):
                    raise AttributeError(attribute)
            return super().__getattribute__(attribute)

    hidden, modules = {}, []
    for name in names:
        owner, attribute = re.split(r"[:.](?=\w+$)", name)
        modules.append(pkgutil.resolve_name(f"jax._src.{owner}"))
        hidden.setdefault(id(modules[-1]), set()).add(attribute)
    for module in modules:
        module.__class__ = Renamed
    try:
        yield
    finally:
        for module in modules:
            module.__class__ = types.ModuleType


def features():
    """Each lowers a new function, so that no cache hides a missing name."""
    import loopax
    from loopax._src.base.side_effect import side_effect

    square = loopax.kernel(lambda x: x * x)

    counter = itertools.count()

    def lower(f, platform, x=X):
        return jax.jit(lambda x: f(x)).trace(x).lower(lowering_platforms=(platform,))

    def with_side_effect():
        side_effect.cache_clear()
        options = {"shared_mem_bytes": next(counter), "has_side_effect": True}
        jax.make_jaxpr(lambda: loopax.kernel_call(EMPTY_PTX, "k", (), **options))()

    def splitting():
        mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        with warnings.catch_warnings(action="error"):
            jax.jit(jax.vmap(square)).lower(jax.device_put(X, jax.NamedSharding(mesh, jax.P("x"))))

    return {
        "kernel": lambda: [lower(jax.vmap(jax.grad(square)), platform) for platform in ("cpu", "cuda")],
        "cpu_section": lambda: lower(loopax.on_cpu(jax.vmap(square)), "cpu"),
        "kernel_in_gpu_section": lambda: lower(loopax.on_cpu(jax.vmap(square)), "cuda"),
        "lapack_in_gpu_program": lambda: lower(loopax.on_cpu(jnp.linalg.inv), "cuda", np.eye(2)),
        "ref_in_section": lambda: lower(loopax.on_cpu(lambda x: jax.new_ref(x)[0]), "cuda"),
        "side_effect": with_side_effect,
        "splitting": splitting,
        "erf_inv": lambda: jax.eval_shape(loopax.kernel(lambda x: jax.lax.erf_inv(x)), 0.5),
    }


def use_what_needs_nothing_private():
    import numba

    import loopax

    square = loopax.kernel(lambda x: x * x)
    np.testing.assert_allclose(jax.vmap(jax.grad(loopax.on_cpu(square)))(X), 2 * X)
    np.testing.assert_allclose(loopax.numba_call(numba.njit(lambda x: x + x), X, X), 2 * X)
    sharded = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")))
    with pytest.warns(UserWarning, match="each device runs all of it"):
        np.testing.assert_allclose(jax.jit(jax.vmap(square))(sharded), X * X)


def failures_by_name():
    with deleted(NEEDED_BY):
        use_what_needs_nothing_private()
    found, uses = {name: {} for name in NEEDED_BY}, features()
    for name in NEEDED_BY:
        with deleted([name]):
            for feature, use in uses.items():
                try:
                    use()
                except Exception as error:
                    found[name][feature] = str(error)
    return found


@pytest.fixture(scope="module")
def failures():
    pytest.importorskip("numba")
    return json.loads(run_python(__file__, JAX_NUM_CPU_DEVICES="2"))


def test_a_missing_name_breaks_only_its_feature_and_names_the_version(failures):
    assert {name: sorted(broken) for name, broken in failures.items()} == NEEDED_BY
    for name, broken in failures.items():
        for message in broken.values():
            assert f"jax {jax.__version__}" in message and name.partition(":")[2] in message


def test_private_names_have_one_door():
    direct = re.compile(r"^\s*(from|import) (jax\._src|jaxlib)|[\"']jax\._src", re.MULTILINE)
    assert [path.name for path in SOURCE.rglob("*.py") if direct.search(path.read_text())] == ["private.py"]


if __name__ == "__main__":
    print(json.dumps(failures_by_name()))
