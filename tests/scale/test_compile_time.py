"""What keeps compilation quick. Nothing here looks at a time."""

import gc
from unittest import mock

import jax
import numpy as np
import pytest
from llvmlite import ir as ll

import loopax
from loopax._src import lower
from loopax._src.base import instructions, llvm


def test_the_collector_rests_only_while_loopax_compiles():
    seen, before, prepare = [], gc.get_threshold(), lower.prepare
    with mock.patch.object(lower, "prepare", lambda *args: seen.append(gc.get_threshold()) or prepare(*args)):
        loopax.kernel(lambda x: x + 1)(1.0)
    with pytest.raises(loopax.KernelError):
        loopax.kernel(lambda x: open(x))(1.0)  # noqa: SIM115
    assert seen[0][0] > before[0]
    assert gc.get_threshold() == before


def test_llvm_cannot_follow_a_counter_through_a_hash():
    def f(key):
        total = 0.0
        for i in range(100):
            total = np.sin(total) + jax.random.uniform(jax.random.fold_in(key, i))
        return total

    assert 'asm  "", "=r,0"' in loopax.inspect(loopax.kernel(f), jax.random.key(0))[0].llvm


def test_an_instruction_is_shared_only_within_its_block():
    function = ll.Function(ll.Module(), ll.FunctionType(llvm.VOID, [llvm.I32]), "f")
    b, (x,) = instructions.Builder(function.append_basic_block()), function.args
    first = b.add(x, x)
    assert b.add(x, x) is first
    b.position_at_end(function.append_basic_block())
    assert b.add(x, x) is not first
