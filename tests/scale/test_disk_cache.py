"""What a later process finds in the persistent cache. A new kernel of the same function stands for it."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopax
from loopax._src import autodiff, ir, lower
from loopax._src.base import disk, settings
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.codegen import ptx
from loopax._src.ir.encoding import Table
from loopax._src.primitive import compile
from loopax._src.runtime import machine, payload

X = np.linspace(0.5, 2, 40, dtype=np.float32).reshape(10, 4)
STEPS = {"prepare": lower, "transpose": autodiff, "schedule": lower, "emit": cpu_codegen}


@contextlib.contextmanager
def configured(**options):
    """Only loopax sees them, as JAX would keep its own cache for the rest of the process."""
    with mock.patch.object(disk, "jax") as seen:
        seen.config.values = jax.config.values | {f"jax_{name}": x for name, x in options.items()}
        yield seen.config.values


@pytest.fixture
def folder(tmp_path):
    with configured(compilation_cache_dir=str(tmp_path)), jax.default_device(jax.devices("cpu")[0]):
        yield tmp_path / "loopax"


def decay(x):
    total = 0.0
    for i in range(len(x)):
        while total < x[i]:
            total = total * 0.5 + np.exp(x[i])
    return total + np.linalg.solve(np.eye(4) + np.outer(x, x), x)[0]


def run(f, transform=jax.value_and_grad, **options):
    """The results of a new kernel, and the steps of compilation that it took."""
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for name, module in STEPS.items()
        }
        results = jax.jit(jax.vmap(transform(loopax.kernel(f, **options))))(X)
    return jax.tree.map(lambda x: x.tolist(), results), {name for name, spy in spies.items() if spy.called}


def test_a_second_run_only_traces(folder):
    results, steps = run(decay)
    assert steps == set(STEPS)
    np.testing.assert_allclose(results[0], list(map(decay, X)), rtol=1e-5)
    assert run(decay) == (results, set())


def test_options_settings_and_the_cpu_are_in_the_key(folder):
    def f(x):
        return x[int(x[0])] ** 2

    assert [bool(run(f)[1]), bool(run(f)[1])] == [True, False]
    assert "emit" in run(f, on_error="nan")[1]
    assert "emit" in run(f, tape_bytes=4096)[1]
    with settings.override(lanes=4):
        assert "emit" in run(f)[1]
    with mock.patch.object(compile.cpu, "vector_bits", lambda: 64):
        assert "emit" in run(f)[1]
    with mock.patch.object(disk, "_compiler", lambda: b"another loopax"):
        assert "prepare" in run(f)[1]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_changed_derivative_rule_misses(folder, kind):
    def with_slope(slope):
        if kind == "jvp":
            g = jax.custom_jvp(jnp.sin)
            g.defjvps(lambda t, y, x: slope * t)
        else:
            g = jax.custom_vjp(jnp.sin)
            g.defvjp(lambda x: (jnp.sin(x), None), lambda _, ct: (slope * jnp.clip(ct, -5, 5),))
        return run(lambda x: g(x).sum(), jax.grad)

    assert with_slope(2.0)[0] == np.full(X.shape, 2.0).tolist()
    assert with_slope(3.0)[0] == np.full(X.shape, 3.0).tolist()
    assert with_slope(2.0) == (np.full(X.shape, 2.0).tolist(), set())


def test_a_hit_warns_and_prints_as_a_miss_does(folder, capsys):
    numba = pytest.importorskip("numba")

    def chained(label):
        def f(x):
            y = x.copy()
            for i in numba.prange(1, 40):
                y[i] = np.sin(y[i - 1])
            print(label, len(y))
            return y

        return f

    for label in ("first", "second"):
        with (
            pytest.warns(UserWarning, match="stays serial"),
            mock.patch.object(lower, "prepare", wraps=lower.prepare) as spy,
        ):
            loopax.kernel(chained(label))(jnp.ones(40)).block_until_ready()
        assert (capsys.readouterr().out, spy.called) == (f"{label} 40\n", label == "first")


@pytest.mark.parametrize("shape", [(10, 4), (1, 100_000)], ids=["whole", "stages"])
def test_gpu_code_is_kept(folder, shape):
    def lowered():
        f = jax.jit(jax.vmap(jax.grad(loopax.kernel(lambda x: (np.sin(x) / x.sum()).max()))))
        with mock.patch.object(ptx, "emit", wraps=ptx.emit) as emit:
            return f.trace(np.ones(shape, "f4")).lower(lowering_platforms=("cuda",)).as_text(), emit.called

    text, has_emitted = lowered()
    assert has_emitted
    assert lowered() == (text, False)


def test_machine_code_is_kept_for_one_cpu(folder):
    bitcode = payload.unpack(payload.pack("define i32 @f() { ret i32 7 }", optimise=False)).bitcode
    with mock.patch.object(machine, "_compile", wraps=machine._compile) as spy:
        assert machine.compile_kernel(bitcode, False) == machine.compile_kernel(bitcode, False)
        assert spy.call_count == 1
        with mock.patch.object(machine.llvm, "get_host_cpu_name", lambda: "generic"):
            machine.compile_kernel(bitcode, False)
        assert spy.call_count == 2


@pytest.mark.parametrize(
    "damage",
    [lambda x, _: b"", lambda x, _: x[:-1], lambda x, _: x[:40] + b"?" + x[41:], lambda _, other: other],
    ids=["empty", "cut short", "changed", "of another key"],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    disk.kept(b"a", lambda: b"first" * 10)
    (entry,) = folder.iterdir()
    disk.kept(b"b", lambda: b"other")
    (other,) = set(folder.iterdir()) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert [disk.kept(b"a", lambda: b"second"), disk.kept(b"a", lambda: b"third")] == [b"second"] * 2


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    disk.kept(b"a", lambda: b"first")
    refuse = mock.Mock(side_effect=PermissionError)  # a folder's mode does not bind root
    with mock.patch.object(disk.Path, "write_bytes", refuse), mock.patch.object(os, "utime", refuse):
        assert [disk.kept(key, lambda: b"new") for key in (b"a", b"b")] == [b"first", b"new"]
    shutil.rmtree(folder)
    folder.write_text("a file")
    assert disk.kept(b"a", lambda: b"new") == b"new"


def test_the_entries_that_were_used_longest_ago_are_evicted(tmp_path):
    def is_kept(key):
        return disk.kept(key, lambda: b"new") != b"new"

    with configured(compilation_cache_dir=str(tmp_path), compilation_cache_max_size=350_000):
        for key in (b"a", b"b", b"c", b"a", b"d"):
            for entry in tmp_path.glob("loopax/*"):  # the clock of a file system is coarse
                os.utime(entry, (0, entry.stat().st_mtime - 10))
            disk.kept(key, lambda: os.urandom(100_000))
        disk.kept(b"too large", lambda: os.urandom(400_000))
        assert sum(entry.stat().st_size for entry in tmp_path.glob("loopax/*")) < 350_000
        assert list(map(is_kept, (b"a", b"c", b"d", b"b"))) == [True, True, True, False]


def test_writers_that_share_a_small_folder_read_only_whole_entries(tmp_path):
    def is_right(k):
        data = bytes([k % 7]) * 50_000
        return disk.kept(data[:1], lambda: data) == data

    with (
        configured(compilation_cache_dir=str(tmp_path), compilation_cache_max_size=200_000),
        ThreadPoolExecutor(4) as pool,
    ):
        assert all(pool.map(is_right, range(400)))


@pytest.mark.parametrize(
    "options",
    [
        {"enable_compilation_cache": False},
        {"compilation_cache_max_size": 0},
        {"compilation_cache_dir": "gs://a/b"},
    ],
)
def test_nothing_is_kept_where_jax_keeps_nothing_here(tmp_path, options):
    with configured(**{"compilation_cache_dir": str(tmp_path)} | options):
        assert disk.folder() is None


def test_code_that_changed_after_its_import_keeps_nothing():
    assert disk._compiler.__wrapped__() is not None
    with mock.patch.object(disk, "_IMPORTED", 0):
        assert disk._compiler.__wrapped__() is None


def test_a_program_comes_back_as_it_was():
    (launch,) = [e.params["launch"] for e in jax.make_jaxpr(loopax.kernel(decay))(X[0]).eqns]
    program, writer, reader = launch.swept(), Table(), Table()
    for table in (writer, reader):
        table.encode(program.params)
    copy = reader.decode(writer.encode(program))
    assert (copy.params, ir.show(copy)) == (program.params, ir.show(program))
    assert Table().encode(copy) == Table().encode(program)
    assert all(x.op is op for op in copy.body.walk() for x in op.results)
    with pytest.raises(ValueError, match="not a class of loopax"):
        Table().decode(b'[0,[["os:system"]]]')
