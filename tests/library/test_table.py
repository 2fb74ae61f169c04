"""Every function that kernels know, against Python and NumPy, in value and in dtype."""

import ast
import builtins
import cmath
import contextlib
import functools
import itertools
import math
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import library_rows
from support.oracles import kernel_of_rows

from loopax._src.base import settings
from loopax._src.frontend.library import prelude, tables

TABLES = {
    name: getattr(library_rows, name)
    for name in ("PYTHON", "COMPLEX", "SCALARS", "ARRAYS", "COMBINING", "PRELUDE")
}
MODULES = {"math": math, "cmath": cmath, "np": np, "jnp": jnp}
ITEMS = 64  # of each kind of array
# Two of Python's bools add up to 2, and two of NumPy's to True. So this tells whose number a row gives.
WHOSE = "(lambda r: (r != 7) + (r != 7))({})"
EITHER_ZERO = ("min", "max", "clip", "sinc", "rect")  # the sign of their zeros is left open
NEAR_ONE = ("lgamma", "sinc", "logaddexp")  # next to their zeros, only the absolute error is small


# Arguments


@functools.cache
def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = (
            0,
            0.15,
            0.5,
            1,
            2.5,
            12,
            250,
            np.inf,
            info.max,
            info.max**0.6,
            2 * info.tiny,
            info.tiny**0.6,
        )
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)], dtype)
    info = np.iinfo(dtype)
    values = (info.min, info.min + 1, -100, -7, -1, 0, 1, 2, 3, 12, 100, info.max // 2 + 1, info.max)
    return np.array([value for value in values if value >= info.min], dtype)


def arrays(rng, dtype, shape):
    """Floats of one array share a scale, so that the order of a sum matters little. Some are not finite."""
    if dtype.kind != "f":
        return rng.choice(edges(dtype), (ITEMS, *shape))
    most = float(np.finfo(dtype).max)
    scales = rng.choice([1, 1, most**0.2, most**-0.2], (ITEMS,) + (1,) * len(shape))
    x = rng.integers(-8, 9, (ITEMS, *shape)) / 4 * 2 ** np.round(np.log2(scales))
    return np.where(rng.random(x.shape) < 0.02, rng.choice([np.nan, np.inf], x.shape), x).astype(dtype)


def arguments(first, second):
    rng = np.random.default_rng(0)
    pairs = rng.permutation(list(itertools.product(range(len(edges(first))), range(len(edges(second))))))
    a, b = np.resize(pairs, (max(ITEMS, len(pairs)), 2)).T
    halves = rng.integers(0, 12, (ITEMS, 3, 3))
    found = {
        "a": edges(first)[a],
        "b": edges(second)[b],
        "c": rng.choice(edges(first), len(a)),
        "n": rng.choice([-(2**31), -5000, -1100, -200, -20, -1, 0, 3, 20, 200, 1100, 5000], len(a)),
        "v": arrays(rng, first, (4,)),
        "w": arrays(rng, second, (4,)),
        "m": arrays(rng, first, (3, 4)),
        "s": ((halves + halves.mT) * (first.kind != "b") + 100 * np.eye(3)).astype(first),
    }
    found["n"] = found["n"].astype(np.int32)
    return {name: np.resize(x, (len(a), *x.shape[1:])) for name, x in found.items()}


# The oracle


@functools.cache
def parameters(row):
    return sorted(
        {node.id for node in ast.walk(ast.parse(row)) if isinstance(node, ast.Name)} & set("abcnvwms")
    )


@functools.cache
def as_function(row, numpy=np):
    return eval(f"lambda {', '.join(parameters(row))}: {row}", {**MODULES, "np": numpy, "jnp": numpy})


def has_no_oracle(row, args):
    """Where Python or NumPy has a slip of its own, or a kernel differs as the manual says."""
    a = args[0] if args else None
    if row == "np.power(a, b)":  # on scalars alone, NumPy takes a square root, which differs at -0 and -inf
        return a <= 0 and args[1] == 0.5
    if row.startswith("cmath.") and not row.startswith("cmath.is"):  # NaN spreads to both parts
        return np.isnan(args).any()
    if row == "np.polyval(v, b)":  # a product that overflows does not, once it is fused with the sum
        return abs(float(a)) > 1e38
    if row in library_rows.COMBINING and re.search(r"\b(3|300)\]?\)", row):  # JAX keeps uint64
        return a.dtype == np.uint64
    if row == "sum(v, b)" and (a.dtype, args[1].dtype) == (np.int64, np.uint64):
        return abs(int(a)) > 2**53  # floats that cancel, and add in no set order
    if row == "np.sinc(a)":
        return not np.isfinite(np.pi * a)
    if re.search(r"\b(int|round|math.floor|math.ceil|math.trunc)\(a\)", row) and a.dtype.kind == "f":
        return abs(float(a)) >= 2**63  # an OverflowError
    if row in ("math.floor(a)", "math.ceil(a)"):  # Python passes NumPy's integers through a float
        return a.dtype.kind in "iu" and abs(int(a)) > 2**53
    if row == "np.frexp(a)":  # JAX converts to float32, which rounds
        return a.dtype in (np.int32, np.uint32) and abs(int(a)) > 2**24
    if row == "math.nextafter(a, b)":  # the next float32 is not the next float64
        return not jax.config.jax_enable_x64 or (a.dtype == np.float32 and not abs(a) < 1e38)
    return False


def in_python(row, args):
    """None where Python raises or NumPy divides an integer by zero. A kernel then fails, or follows IEEE."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            leaves = jax.tree.leaves(as_function(row)(*args))
        except (ArithmeticError, TypeError, ValueError):
            return None
    by_zero = any("divide by zero" in str(warning.message) for warning in caught)
    return (
        None if has_no_oracle(row, args) or (by_zero and np.asarray(leaves[0]).dtype.kind in "iu") else leaves
    )


def allowed_dtypes(row, args, position, want):
    """NumPy's dtype, or JAX's where that differs. A float of `math` keeps the precision of its arguments."""
    yield jax.dtypes.canonicalize_dtype(np.asarray(want).dtype)
    if type(want) is int and any(x.dtype == np.uint64 for x in args):
        yield np.dtype(np.uint64)
    if type(want) in (float, complex) and {x.dtype.name for x in args} & {"float32", "float64"} == {
        "float32"
    }:
        yield np.dtype(np.float32 if type(want) is float else np.complex64)
    if isinstance(want, np.generic | np.ndarray) and args:
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            yield jax.tree.leaves(jax.eval_shape(as_function(row, jnp), *args))[position].dtype
        promoted = jnp.result_type(*args)
        if want.dtype.kind == "f":
            yield jax.eval_shape(jnp.sqrt, jnp.zeros((), promoted)).dtype
        elif len({x.dtype for x in args}) > 1:
            yield promoted
    if row.startswith(("min(a", "max(a")):  # it has one dtype, which holds every choice
        yield from map(
            jax.dtypes.canonicalize_dtype, (jnp.result_type(*args, 3), np.result_type(*args), np.uint64)
        )


def is_close(got, want, row, args):
    """Integers wrap, and subnormal numbers may be flushed. The error of a sum is that of its largest term."""
    if got.dtype.kind == "b":
        return np.array_equal(got, want)
    if got.dtype.kind in "iu":
        info = np.iinfo(got.dtype)
        if type(want) is int and args[0].dtype.kind == "f":
            return got == min(max(want, info.min), info.max)
        return np.array_equal(got, np.asarray(want % 2**64 if type(want) is int else want).astype(got.dtype))
    info, want = np.finfo(got.dtype), np.asarray(want).astype(got.dtype)
    if got.ndim == 0 and got == want == 0 and not any(name in row for name in EITHER_ZERO):
        return np.signbit(got.real) == np.signbit(want.real)
    got, want = (np.array([x.real, x.imag], np.longdouble) for x in (got, want))
    size = np.max(abs(want), where=np.isfinite(want), initial=any(name in row for name in NEAR_ONE))
    slack = (64 if any(x.ndim for x in args) else 8) * info.eps * size + info.tiny
    return np.all((got == want) | (np.isnan(got) & np.isnan(want)) | (abs(got - want) <= slack))


def is_close_in_jaxs_dtype(got, row, args, position):
    """JAX may work in another float than NumPy does, as in float32 for the root of an int8."""
    dtype = got.real.dtype if got.dtype.kind in "fc" else jnp.result_type(*args)
    if dtype.kind != "f":
        return False
    given = [x if name == "n" else x.astype(dtype) for name, x in zip(parameters(row), args, strict=True)]
    leaves = in_python(row, given)
    return leaves is None or is_close(got, leaves[position], row, given)


def fault(row, cases, results):
    """What is wrong with the results of one row, if anything. A case is arguments and Python's results."""
    if len(results) != len(cases[0][1]):
        return f"{len(results)} results"
    for position, column in enumerate(map(np.asarray, results)):
        args, leaves = cases[0]
        if column.dtype not in allowed_dtypes(row, args, position, leaves[position]):
            return f"{column.dtype}, not {np.asarray(leaves[position]).dtype}"
        for (args, leaves), got in zip(cases, column, strict=False):
            want = leaves[position]
            if got.shape != np.shape(want):
                return f"shape {got.shape}, not {np.shape(want)}"
            if not is_close(got, want, row, args) and not is_close_in_jaxs_dtype(got, row, args, position):
                return f"{got!r}, not {want!r}, for {args}"
    return None


# Running a table


def is_refused(row, first, second):
    """What kernels refuse, although NumPy has an answer."""
    if row in ("np.reciprocal(a)", "np.round(a, -1)"):
        return first.kind != "f"
    if row == "np.array([a, 300])":
        return first in (np.int8, np.uint8)
    of_integers = ("floor_divide", "remainder", "mod", "pow", "power", "shift")
    on_bools = row == "a.view(a.dtype)" or row.endswith(tuple(f"{name}(a, b)" for name in of_integers))
    return first.kind == second.kind == "b" and on_bools and not row.startswith(("math.", "np.float_"))


def cases_of(row, given):
    """Each distinct choice of arguments that has an answer, with that answer."""
    items = zip(*map(given.get, parameters(row)), strict=True)
    distinct = {b"".join(x.tobytes() for x in args): args for args in items}
    return [(args, leaves) for args in distinct.values() if (leaves := in_python(row, args)) is not None]


def faults(tmp_path, rows, first, second):
    given = arguments(first, second)
    cases = {
        row: found for row in rows if not is_refused(row, first, second) and (found := cases_of(row, given))
    }
    for batch in np.array_split(list(cases), -(-len(cases) // 24)):  # LLVM is slow on much larger kernels
        batch = batch.tolist()
        kernel = kernel_of_rows(tmp_path, {row: parameters(row) for row in batch})
        columns = [zip(*(args for args, _ in cases[row]), strict=True) for row in batch]
        inputs = [[np.resize(xs, (len(given["a"]), *xs[0].shape)) for xs in row] for row in columns]
        for row, results in zip(batch, jax.vmap(kernel)(inputs), strict=True):
            if found := fault(row, cases[row], jax.tree.leaves(results)):
                yield f"{row}: {found}"


SINGLE = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
MIXED = "bool,int8 int8,uint8 uint32,int32 uint64,int64 uint8,float16 float32,int8 float32,float64"
SWEEP = [
    *itertools.product(TABLES, SINGLE.split(), ["x64"]),
    *itertools.product(["PYTHON", "SCALARS", "COMBINING"], MIXED.split(), ["x64"]),
    *itertools.product(TABLES, ["uint8", "int16", "float32"], ["x32"]),
]
QUICK = [
    ("PYTHON", "uint8", "x64"),
    ("PYTHON", "float64", "x64"),
    ("COMPLEX", "float32", "x64"),
    ("SCALARS", "float32", "x32"),
    ("COMBINING", "uint8", "x64"),
]


@pytest.mark.parametrize(
    ("table", "dtypes", "mode"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in SWEEP],
)
def test_against_python(tmp_path, table, dtypes, mode):
    first, second = (np.dtype(dtypes.split(",")[k]) for k in (0, -1))
    rows = [row for row in TABLES[table] if first == second or {"b", "w"} & set(parameters(row))]
    if table == "PYTHON":
        rows += [
            WHOSE.format(row) for row in rows if not any(name in row for name in ("complex", "modf", "frexp"))
        ]
    # The rows of arrays compile much faster for one lane, and the frontend is the same for any number.
    lanes = (
        settings.override(lanes=1)
        if table in ("ARRAYS", "COMBINING", "PRELUDE")
        else contextlib.nullcontext()
    )
    with (
        jax.enable_x64(mode == "x64"),
        lanes,
        np.errstate(all="warn"),
        warnings.catch_warnings(action="ignore"),
    ):
        found = list(faults(tmp_path, rows, first, second))
    assert not found, "\n".join(found)


# They run only at trace time, give no number or one of either sign, or are refused. Other tests have them.
NO_ROW = {
    *(callable, chr, getattr, hasattr, issubclass, ord, repr, str),
    *(np.dtype, np.finfo, np.iinfo, np.issubdtype),
    *(np.can_cast, np.promote_types),
    *(jnp.finfo, jnp.iinfo, jnp.issubdtype, print, breakpoint),
    *(getattr(np.linalg, name) for name in ("svd", "svdvals", "qr", "eigh", "eigvalsh", "pinv", "lstsq")),
    *(np.i0, tables.is_static),
}


def test_every_function_has_a_row():
    called = set()
    for row in itertools.chain(*TABLES.values(), library_rows.OPTIONS):
        for callee in (node.func for node in ast.walk(ast.parse(row)) if isinstance(node, ast.Call)):
            path = ast.unparse(callee).split(".")
            if all(map(str.isidentifier, path)) and path[0] in {**MODULES, **vars(builtins)}:
                called.add(eval(ast.unparse(callee), dict(MODULES)))
            elif isinstance(callee, ast.Attribute):
                called.add(callee.attr)
    known = {*tables.FUNCTIONS, *tables.METHODS, *prelude.FUNCTIONS, *prelude.METHODS}
    assert known - called == NO_ROW
