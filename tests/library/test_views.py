"""A function gives a view where NumPy's does, however its argument lies in memory."""

import jax
import numpy as np
import pytest
from support.library_rows import lines
from support.oracles import load

import loopax
from loopax._src.base import settings

# `n` is a literal, has a bound, or has none. Each kind of local is laid out in its own way.
LENGTHS = {"fixed": "3", "bounded": "min(n, 4)", "unbounded": "n"}
LAYOUTS = lines("""
    a; a.T; a[:, :2]; a[:2]; a[::2]; a[:, 0]; a[0, ::-1]; a[:1].T; a[:, :1]; b[:, :k]; b[:k].T; b[:k, 0]
    a.T * 2; b[:k].T + 1; a if n > 2 else a.T.copy().T; (a + 1j).real; (a + 1j)[:, 1:]
""")
CALLS = [
    *(f"np.{name}(x)" for name in ("ascontiguousarray", "asfortranarray", "ravel", "atleast_3d")),
    *(
        "np.asarray(x, order='C')",
        "x.reshape(-1)",
        "x.reshape(1, -1)",
        "x.ravel('F')",
        "np.squeeze(x[None], 0)",
    ),
]
# The order of a new array in memory shows in whether it can be made flat without a copy.
NEW = lines("""
    np.roll(x, 1, 0); np.sort(x); np.argsort(x); np.cumsum(x, 0); np.diff(x); np.tril(x); np.repeat(x, 2, 0)
    np.tile(x, 2); np.concatenate((x, x)); np.stack((x, x)); np.pad(x, 1); np.copy(x); x.copy(); np.conj(x)
    np.take(x, [1, 0], 1); np.isclose(x, 1); np.delete(x, 0, 1); np.insert(x, 0, 1, 1); np.kron(x, x)
    np.cov(x); np.take_along_axis(x, np.argsort(x), 1); np.searchsorted(x[0], x); np.interp(x, x[0], x[0])
    np.nancumsum(x, 1); np.partition(x, 1); np.isin(x, x); np.append(x, x, 1); np.block([x, x]); np.roll(x, 1)
    np.cross(x, x, axis=0); np.unique(x, axis=1)[:, :2].copy('K'); np.polyval(x[0], x); np.nan_to_num(x)
    np.array(x, ndmin=3)
""")

SOURCE = """
    @loopax.kernel
    def shares(n):
        k = {length}
        a, b = np.zeros((3, k)), np.zeros((4, 4))
        x = {layout}
        r = {call}
        x[...] = 1
        return np.all(r == 1)
"""


def differences(folder, length, pairs):
    """Yields the pairs of a layout and a call that share otherwise than in NumPy, and None for a refusal."""
    sizes = np.int32([1, 2, 3, 4])
    for k, (layout, call) in enumerate(pairs):
        shares = load(folder / f"views{k}.py", SOURCE.format(length=length, layout=layout, call=call)).shares
        try:
            with settings.override(lanes=1):
                got = jax.vmap(shares)(sizes).tolist()
        except loopax.KernelError:
            yield None
            continue
        if got != (want := [bool(shares.py_func(n)) for n in sizes]):
            yield f"{call} of {layout}: {got}, not {want}"


@pytest.mark.parametrize("length", LENGTHS)
def test_contiguous_arrays_are_not_copied(tmp_path, length):
    pairs = [(layout, CALLS[0]) for layout in ("a", "a.T", "a[:, 0]", "b[:, :k]")]
    assert not list(differences(tmp_path, LENGTHS[length], pairs))


@pytest.mark.slow
@pytest.mark.parametrize("length", LENGTHS)
def test_every_layout(tmp_path, length):
    found = list(differences(tmp_path, LENGTHS[length], [(x, call) for x in LAYOUTS for call in CALLS]))
    assert not any(found), "\n".join(filter(None, found))
    assert len(found) <= (0 if length == "fixed" else len(LAYOUTS) * len(CALLS) // 3)


@pytest.mark.slow
def test_new_arrays_have_numpys_order(tmp_path):
    pairs = [(f"(lambda x: {row})({x})", "x.ravel()") for row in NEW for x in ("a", "a.T")]
    found = list(differences(tmp_path, "3", pairs))
    assert not any(found), "\n".join(filter(None, found))
