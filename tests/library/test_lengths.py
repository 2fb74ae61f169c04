"""Every function of arrays, on fixed and on run-time lengths, with x64 on and off, against NumPy.

A row gives NumPy's values, fails where NumPy does, or is refused. Its arguments are overwritten before its
result is read, so it must also be a view exactly where NumPy's is.
"""

import re
import warnings

import jax
import numpy as np
import pytest
from support import library_rows
from support.oracles import load

import loopax
from loopax._src.base import settings

ROWS = [
    *(row for table in ("ARRAYS", "COMBINING", "PRELUDE") for row in getattr(library_rows, table)),
    *library_rows.SELECTIONS,
    *library_rows.OPTIONS,
]
ROWS = [row for row in ROWS if "lambda r" not in row and re.search(r"\b[vwms]\b", row)]
SIZES = {"fixed": [6] * 6, "run-time": [4, 4, 6, 6, 1, 0]}  # of `v`, for each kind of values
CUTS = {"v": "[:k].copy()", "w": "[:k].copy()", "m": "[: k - 1, :k].copy()", "s": "[: k - 1, : k - 1].copy()"}
# Of nothing, Python's sum is the integer 0, and NumPy has slips of its own.
ODD_WHEN_EMPTY = ("sum(", "np.average(m, 0", "np.nanquantile(m", "np.polyval(")
# By the lengths, and by the kind of dtype.
REFUSED = {
    "run-time": r"matrix_power|norm\(s|einsum|squeeze\(m?\)|ravel|reshape|cov\([ms][,)]|corrcoef\(s|"
    r"tuple\(|list\(|enumerate|math\.prod",
    "c": r"min|max|ptp|clip|histogram|bincount|float32|interp|modf|frexp|hypot|sum\(m\)",
}
ROOM = 300  # elements of a result

SOURCE = """
    @loopax.kernel
    def packed(r):
        r = np.asarray(r)
        flat = np.zeros({room}, r.dtype)
        flat[: r.size] = r.flatten()
        is_long = r.dtype.kind in "iu" and r.itemsize == 8
        return r.dtype.num, r.shape, [(flat >> s).astype(np.uint32) for s in (0, 32)] if is_long else [flat]

    def results(k, {names}):
        {cuts}
        r = {row}
        {writes}
        return r if isinstance(r, (tuple, list)) else (r,)

    compiled = loopax.kernel(results)

    @loopax.kernel(on_error="nan")
    def item(k, {names}):
        return 1.0, [packed(r) for r in compiled({size}, {names})]
"""


def names_in(row):
    return sorted(set(re.findall(r"(?<![.'\w])[abcnvwms]\b(?!=)", row)))


def values(rng, dtype, kind, shape):
    """Small numbers with ties, large ones that are close together, or awkward ones."""
    small = rng.integers(-3 * (dtype.kind != "u"), 6, shape)
    if dtype.kind == "b":
        return small > 1
    if dtype.kind == "c":
        return (values(rng, np.dtype(np.float32), kind, shape) + 1j * small).astype(dtype)
    if dtype.kind == "f":
        odd = rng.choice([np.nan, np.nan, np.inf, -np.inf, -0.0], shape)
        return [small / 2, small / 2 + 100, np.where(rng.random(shape) < 0.25, odd, small)][kind].astype(
            dtype
        )
    info = np.iinfo(dtype)
    extremes = rng.choice(np.array([info.min, info.max, info.max // 2 + 1, 0, 1], dtype), shape)
    return [small, small + min(info.max // 5 * 4, 2**40), extremes][kind].astype(dtype)


def arguments(first, second):
    rng, items = np.random.default_rng(0), []
    for kind, n in zip([0, 1, 0, 2, 0, 0], [2, 1, -1, 3, 0, 1], strict=True):
        shapes = {"a": (), "b": (), "c": (), "v": (6,), "w": (6,), "m": (5, 6)}
        item = {x: values(rng, second if x in "bw" else first, kind, shape) for x, shape in shapes.items()}
        half = rng.integers(0, 4, (5, 5))
        square = (half + half.T) * (first.kind != "b") + 40 * np.eye(5)
        items.append({**item, "s": square.astype(first), "n": np.int32(n)})
    return {name: np.stack([item[name] for item in items]) for name in items[0]}


def in_numpy(function, args):
    """The results, or the exception."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return [np.array(r) for r in function(*args)]
    except Exception as error:
        return error


def unpacked(number, shape, parts):
    dtype = next(np.dtype(code) for code in "?bhilqBHILQefdFD" if np.dtype(code).num == number)
    flat = (parts[0] + (parts[1].astype(np.uint64) << 32)).astype(dtype) if parts[1:] else parts[0]
    return flat[: np.prod(shape, dtype=int)].reshape(shape)


def is_close(got, want, args):
    """Floats err by a few roundings of the result, or of the floats that they were made from."""
    if got.shape != want.shape or (got.dtype.kind in "fc") != (want.dtype.kind in "fc"):
        return False
    if got.dtype.kind not in "fc":
        return got.tolist() == want.tolist()
    floats = [np.asarray(x) for x in (want, *args) if x.dtype.kind in "fc"]
    eps = max(np.finfo(x.dtype).eps for x in (got, *floats))
    size = max(np.max(abs(x), where=np.isfinite(x), initial=0) for x in floats)
    with np.errstate(all="ignore"):
        want = want.astype(np.result_type(got, np.float16 if want.dtype.kind == "f" else np.complex64))
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        if got.dtype.kind == "c":  # where one part is not finite, the other is left open
            is_same |= ~np.isfinite(got) & ~np.isfinite(want)
        return np.all(is_same | (abs(got - want) <= 16 * float(eps) * float(size)))


def overflows(results):
    """With x64 off, a kernel may raise OverflowError for these."""
    too_wide = (x.dtype.kind in "iu" and np.any(x != x.astype(f"{x.dtype.kind}4")) for x in results)
    return not jax.config.jax_enable_x64 and any(too_wide)


def may_refuse(row, lengths, dtype):
    return re.search(REFUSED.get(lengths, "^$"), row) or re.search(REFUSED.get(dtype.kind, "^$"), row)


def fault(folder, row, lengths, given):
    """What is wrong with a row, if anything."""
    names = names_in(row)
    source = SOURCE.format(
        room=ROOM,
        row=row,
        names=", ".join(names),
        size=SIZES["fixed"][0] if lengths == "fixed" else "k",
        cuts="; ".join(f"{x} = {x}{CUTS[x]}" for x in names if x in CUTS) or "pass",
        writes="; ".join(f"{x}[:1] = 1" for x in names if x in CUTS) or "pass",
    )
    module = load(folder / f"row{len(list(folder.iterdir()))}.py", source)
    columns = [np.int32(SIZES[lengths]), *(given[name] for name in names)]
    try:
        succeeded, leaves = jax.tree.map(np.asarray, jax.vmap(module.item)(*columns))
    except loopax.KernelError as error:
        answers = (in_numpy(module.results, args) for args in zip(*columns, strict=True))
        is_expected = may_refuse(row, lengths, given["v"].dtype) or all(
            isinstance(x, Exception) for x in answers
        )
        return None if is_expected else f"refused: {str(error).splitlines()[0]}"
    for k, args in enumerate(zip(*columns, strict=True)):
        want, has_empty = in_numpy(module.results, args), args[0] < 2
        if has_empty and row.startswith(ODD_WHEN_EMPTY):
            continue
        if isinstance(want, Exception):
            if succeeded[k] == 1 and isinstance(want, ValueError | IndexError | ZeroDivisionError):
                return f"no {want!r} for {args}"
            continue
        if succeeded[k] != 1:
            if has_empty or overflows(want):  # NumPy skips some of its checks on an empty array
                continue
            return f"a failure for {args}"
        got = [unpacked(*jax.tree.map(lambda x, k=k: x[k], leaf)) for leaf in leaves]
        # NumPy's own floats may overflow or round more, and its integers may wrap on the way to a float.
        is_data = [False, *(name != "n" and given[name].dtype != bool for name in names)]
        wide = [x.astype(np.result_type(x, float)) if ok else x for x, ok in zip(args, is_data, strict=True)]
        better = in_numpy(module.results, wide)
        better = want if isinstance(better, Exception) else better
        for x, y, z in zip(got, want, better, strict=True):
            if not (is_close(x, y, args) or (y.dtype.kind in "fc" and is_close(x, z, args))):
                return f"{x!r}, not {y!r}, for {args}"
    return None


def check(folder, rows, dtypes, lengths, mode):
    first, second = (np.dtype(dtypes.split(",")[k]) for k in (0, -1))
    given = arguments(first, second)
    rows = [row for row in rows if first == second or {"b", "w"} & set(names_in(row))]
    with jax.enable_x64(mode == "x64"), settings.override(lanes=1):
        faults = [f"{row}: {found}" for row in rows if (found := fault(folder, row, lengths, given))]
    assert rows and not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("row", "case"),
    [
        ("np.nanvar(m, 1, ddof=1)", "complex64 run-time x32"),
        ("np.vdot(v, w)", "complex64 run-time x32"),
        ("np.linalg.solve(s, m[:, :2])", "float32 run-time x32"),
        ("np.std(m, where=w > 0, correction=1)", "int32 run-time x64"),
        ("np.nanquantile(m, [0, 0.6], 1)", "float16 fixed x32"),
        ("np.digitize(w, np.sort(v[v == v]))", "uint32,int32 fixed x32"),
        ("np.roll(m, (1, n), (0, 1))", "int8 run-time x32"),
        ("np.pad(m, 5, 'reflect')", "bool run-time x32"),
        ("np.diagonal(m, n, 1, 0)", "float32 run-time x32"),
        ("np.convolve(v[:2], w, 'same')", "float32 run-time x32"),
        ("(lambda x: (np.add.at(x, (1, w > 0), a), x)[1])(m.copy())", "float32 fixed x32"),
    ],
)
def test_some_functions(tmp_path, row, case):
    check(tmp_path, [row], *case.split())


SWEEP = library_rows.lines("""
    int32 fixed x32; uint32,int32 run-time x32; bool run-time x64; int8 fixed x64; uint64,int64 fixed x64
    int32,float32 run-time x64; uint32 run-time x32; float16 run-time x32; complex64 fixed x64
    int64 run-time x64; uint8,float16 fixed x32; float64 run-time x64; bool fixed x32; uint64 fixed x64
    int8,uint8 run-time x32; float32 fixed x32; complex64 run-time x32
""")


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("case", SWEEP)
def test_every_function(tmp_path, case, part):
    check(tmp_path, ROWS[part::3], *case.split())


def test_a_singular_matrix_of_run_time_size_has_its_determinants_slope():
    a = np.float32([[0, 1, 2, 9], [0, 3, 5, 9], [0, 4, 1, 9], [9, 9, 9, 9]])
    k = loopax.kernel(lambda a, n: np.linalg.det(a[:n, :n]))
    value, slope = jax.value_and_grad(k)(a, np.int32(3))
    cofactors = [(-1) ** i * np.linalg.det(np.delete(a[:3, 1:3], i, 0)) for i in range(3)]
    assert value == 0
    np.testing.assert_allclose(slope, np.pad(np.c_[cofactors], ((0, 1), (0, 3))), atol=1e-5)
