"""Stored code: its format, damage to it, and its life in other processes."""

import textwrap

import jax
import numpy as np
import pytest
from llvmlite import binding as llvm
from support.gpu_free import run_python
from support.payloads import DOUBLE, double, module, payload

from loopax._src.runtime import cpu
from loopax._src.runtime.payload import PayloadError, pack, unpack

X = np.float32([1, 2, 3])


def run(code):
    with jax.default_device(jax.devices("cpu")[0]):
        return cpu.launch(code, [X], X)[0].tolist()


def test_a_payload_is_deterministic_and_names_no_target():
    text = 'target triple = "x86_64-pc-linux-gnu"\n' + module(DOUBLE, "x out", [0])
    assert pack(text, optimise=True) == double(optimise=True) != double(optimise=False)
    bitcode, optimise, *_ = unpack(pack(text, optimise=True))
    assert optimise
    assert "target " not in str(llvm.parse_bitcode(bitcode))


def test_every_changed_byte_and_every_cut_is_noticed():
    code = double()
    for at in range(len(code)):
        for damaged in (code[:at], code[:at] + bytes([code[at] ^ 8]) + code[at + 1 :]):
            with pytest.raises(PayloadError):
                unpack(damaged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda code: b"", "damaged"),
        (lambda code: code[:-1], "damaged"),
        (lambda code: code[:6] + b"\4" + code[7:], "version 4.*upgrade loopax"),
        (lambda code: pack("", optimise=False), "could not load"),
        (
            lambda code: payload(
                "call void @absent()\nret i32 0", "x", [0], declarations="declare void @absent()"
            ),
            "could not load",
        ),
    ],
)
def test_a_bad_payload_raises_and_the_next_one_runs(change, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run(change(double()))
    assert run(double()) == [2, 4, 6]


def test_an_export_runs_after_a_bare_import_and_any_reload(tmp_path):
    pytest.importorskip("flatbuffers")
    checks = [jax.export.DisabledSafetyCheck.custom_call(cpu.TARGET)]
    f = jax.jit(lambda x: cpu.launch(double(cost=10**6), [x], x)[0])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(f, platforms=["cpu"], disabled_checks=checks)(shape)
    (tmp_path / "artifact").write_bytes(exported.serialize())
    script = """
        import gc, importlib, sys
        import jax, numpy as np
        import loopax

        jax.config.update("jax_num_cpu_devices", 3)  # fails once a back end has started
        assert "numba" not in sys.modules
        exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
        first = jax.jit(exported.call)

        def check(size):
            assert first(np.ones(2, "f4")).tolist() == [2, 2]
            assert exported.call(np.ones(size, "f4")).tolist() == [2] * size

        check(3)
        names = [name for name in sys.modules if name.startswith("loopax._src.runtime.")]
        for name in names:
            importlib.reload(sys.modules[name])
        check(4)
        for name in [name for name in sys.modules if name.partition(".")[0] == "loopax"]:
            del sys.modules[name]
        del loopax
        gc.collect()
        import loopax
        check(5)

        # The interpreter exits while this runs.
        step = lambda _, x: exported.call(x)
        jax.jit(lambda x: jax.lax.fori_loop(0, 2000, step, x))(np.ones(100_000, "f4"))
        print(jax.device_count())
    """
    assert run_python("-c", textwrap.dedent(script), tmp_path / "artifact", XLA_FLAGS="").strip() == "3"
