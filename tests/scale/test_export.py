"""`jax.export` of functions that call kernels."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from llvmlite import binding
from numpy.testing import assert_allclose, assert_array_equal
from support import gpu_free

import loopax
from loopax._src.runtime import payload

pytest.importorskip("flatbuffers")

ARTIFACT = Path(__file__).parent / "data" / "squares_v1.jaxexport"
X = np.float32([[1, 2, 3], [4, 5, 6]])
HERE = "cuda" if jax.default_backend() == "gpu" else "cpu"


@loopax.kernel
def power_sum(x, w):
    total = 0.0
    for value in x:
        assert value >= 0
        total += w * value * value
    return total


rows = jax.vmap(power_sum, (0, None))


def export(f, *args, platforms=("cpu", "cuda"), vjp_order=0):
    exported = jax.export.export(jax.jit(f), platforms=platforms, disabled_checks=loopax.export_checks())
    return jax.export.deserialize(exported(*args).serialize(vjp_order))


def shape(text, scope=None):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(text, scope=scope), np.float32)


def attributes(exported, name):
    """The bytes of each string attribute of that name."""
    texts = re.findall(rf'{name} = "([^"]*)"', exported.mlir_module())
    return [re.sub(rb"\\(\\|..)", unescape, text.encode()) for text in texts]


def unescape(match):
    return match[1] if match[1] == b"\\" else bytes.fromhex(match[1].decode())


def test_a_symbolic_batch_with_two_orders_of_gradient():
    f = export(rows, shape("batch, 3"), np.float32(2), vjp_order=2).call
    for batch in (1, 1000):
        x = np.linspace(0, 1, 3 * batch, dtype=np.float32).reshape(batch, 3)
        assert_allclose(f(x, np.float32(2)), 2 * (x * x).sum(axis=1), rtol=1e-5)
    gradient = jax.grad(lambda x, w: f(x, w).sum(), (0, 1))
    dx, dw = gradient(X, np.float32(2))
    assert (dx.tolist(), dw) == ((4 * X).tolist(), 91)
    assert_array_equal(jax.grad(lambda x: gradient(x, np.float32(2))[1])(X), 2 * X)


def test_symbolic_batches_around_a_grid_with_nan_for_failures():
    @loopax.kernel(on_error="nan")
    def pick(i, x, index):
        return x[index + i]

    table = jax.vmap(jax.vmap(loopax.grid(pick, 2), (None, 0)), (0, None))
    scope = jax.export.SymbolicScope()
    f = export(table, shape("a, 3", scope), shape("b", scope).update(dtype=np.int32)).call
    assert_array_equal(f(X, np.int32([0, 2])), [[[1, 2], [3, np.nan]], [[4, 5], [6, np.nan]]])


def test_a_transformed_grid_does_not_take_the_methods_of_the_grid():
    table = loopax.grid(loopax.kernel(lambda i, x: x[i]), 2)
    assert table.eval_shape(X[0]).shape == (2,)
    assert jax.jit(jax.vmap(table)).eval_shape(X).shape == (2, 2)


def test_a_symbolic_size_in_an_item_or_a_grid_is_refused():
    with pytest.raises(loopax.KernelError, match="symbolic"):
        export(power_sum, shape("n"), 2.0)
    with pytest.raises(TypeError, match="must be static"):
        export(lambda x: loopax.grid(power_sum, x.shape)(x), shape("n"))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_one_platform_has_only_its_own_code(platform):
    text = export(rows, X, 2.0, platforms=[platform]).mlir_module()
    assert ("loopax_cpu_v1" in text, ".entry" in text) == (platform == "cpu", platform == "cuda")


def test_without_the_checks_jax_refuses():
    with pytest.raises(ValueError, match="compatibility guarantees"):
        jax.export.export(jax.jit(rows))(X, 2.0)


@pytest.mark.parametrize("platforms", [["tpu"], ["rocm"], ["cpu", "tpu"]])
def test_other_platforms_are_refused(platforms):
    with pytest.raises(NotImplementedError, match=f"NVIDIA GPUs, not on {platforms[-1]}"):
        export(rows, X, 2.0, platforms=platforms)


def test_on_cpu_exports_the_cpu_code_of_a_kernel():
    section = loopax.on_cpu(rows)
    for_gpu = export(section, X, 2.0, platforms=["cuda"], vjp_order=1)
    for text in (for_gpu.mlir_module(), for_gpu.vjp().mlir_module()):
        assert "loopax_cpu_v1" in text and '_xla_compute_type = "host"' in text
        assert text.count(".entry") == text.count(".entry loopax_fence")
    f = export(section, X, 2.0, platforms=[HERE], vjp_order=1).call
    assert_array_equal(jax.grad(lambda x: f(x, 2.0).sum())(X), 4 * X)


def test_numba_call_is_refused():
    double = pytest.importorskip("numba").njit(lambda x: 2 * x)
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        export(lambda x: loopax.numba_call(double, x, x), X)


@pytest.mark.parametrize(
    ("offset", "message"), [(len(payload.MAGIC), "upgrade loopax"), (60, "checksum does not match")]
)
def test_a_later_or_damaged_payload_raises(offset, message):
    stored = bytearray(ARTIFACT.read_bytes())
    for found in re.finditer(re.escape(payload.MAGIC + b"\1\0"), bytes(stored)):
        stored[found.start() + offset] ^= 8
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match=message):
        jax.export.deserialize(stored).call(X)


def test_the_committed_artifact_still_runs():
    f = jax.export.deserialize(bytearray(ARTIFACT.read_bytes())).call
    assert_array_equal(f(X), [14, 77])
    assert_array_equal(jax.grad(lambda x: f(x).sum())(jnp.ones((100, 3))), np.full((100, 3), 2))
    with pytest.raises(Exception, match=r'(?s)is negative.*File "squares.py", line 4'):
        f(-X).block_until_ready()


def test_so_does_the_one_that_forks():
    def relax(u):
        for _ in range(3):
            u = 0.5 * (u + u[::-1] ** 2)
        return u.sum()

    stored = ARTIFACT.with_name("relax_v2.jaxexport").read_bytes()
    assert payload.MAGIC + b"\2\0" in stored
    f, u = jax.export.deserialize(bytearray(stored)).call, jnp.linspace(0, 1, 200_000, dtype="float32")
    for found, wanted in zip(jax.value_and_grad(f)(u), jax.value_and_grad(relax)(u), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_committed_artifact_that_uses_the_arena():
    stored = ARTIFACT.with_name("peaks_v3.jaxexport").read_bytes()
    assert payload.MAGIC + b"\3\0" in stored
    x = np.random.default_rng(0).normal(1, 2, (3, 5000)).cumsum(axis=1).astype(np.float32)
    is_peak = np.diff(np.maximum.accumulate(x, axis=1), prepend=-np.inf) > 0
    total, pull_back = jax.vjp(jax.export.deserialize(bytearray(stored)).call, x)
    np.testing.assert_allclose(total, (x * x * is_peak).sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(pull_back(np.ones(3, np.float32))[0], 2 * x * is_peak, rtol=1e-5)


@gpu_free.needs_ptxas
def test_the_committed_ptx_assembles():
    exported = jax.export.deserialize(bytearray(ARTIFACT.read_bytes()))
    texts = {text.decode() for part in (exported, exported.vjp()) for text in attributes(part, "kernel_data")}
    assert sum("loopax_squares" in gpu_free.assemble(text, "sm_90") for text in texts) == 2


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"])
def test_a_payload_compiles_for_the_plainest_cpu_of_each_kind(triple):
    exported = export(jax.grad(lambda x: rows(x, 2.0).sum()), shape("batch, 3"))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    (stored,) = attributes(exported, "payload")
    module = binding.parse_bitcode(payload.unpack(stored).bitcode)
    assert not module.triple and not re.search(r"llvm\.(x86|aarch64)|target-(cpu|features)", str(module))
    module.triple = triple
    assert "loopax_run" in binding.Target.from_triple(triple).create_target_machine().emit_assembly(module)


def test_a_fresh_process_needs_only_the_import(tmp_path):
    (tmp_path / "artifact").write_bytes(export(lambda x: power_sum(x, 1.0), X[0], vjp_order=1).serialize(1))
    (script := tmp_path / "load.py").write_text(
        """
import sys, jax, numpy as np, loopax

x = np.float32([1, 2, 3])
for other in (lambda x: x[0] + 5, lambda x: x[1] * 7):
    loopax.kernel(other)(x)
f = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read())).call
print(f(x), jax.grad(f)(x))
"""
    )
    assert gpu_free.run_python(script, tmp_path / "artifact") == "14.0 [2. 4. 6.]\n"
