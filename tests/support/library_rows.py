"""A call of every function and method that kernels know, as source text.

The names in a row stand for its arguments: `a`, `b` and `c` are scalars, `v` and `w` vectors of 4, `m` a 3 by
4 matrix, and `s` a symmetric, positive definite matrix of 3 by 3. `b` and `w` have the second dtype of a
pair, and the others the first. `n` is an int32 of any size.
"""


def _each(form, module, names):
    return [form.format(module + name) for name in names.split()]


def lines(text):
    return [row.strip() for line in text.strip().splitlines() for row in line.split(";")]


# These give Python's own numbers.
PYTHON = [
    *_each("{}(a)", "math.", "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan"),
    *_each("{}(a)", "math.", "sinh cosh tanh asinh acosh atanh erf erfc gamma lgamma fabs degrees radians"),
    *_each("{}(a)", "math.", "floor ceil trunc isnan isinf isfinite isqrt modf frexp hypot gcd lcm"),
    *_each("{}(a, b)", "math.", "atan2 copysign fmod pow log hypot gcd lcm isclose remainder nextafter"),
    *_each("{}(a)", "", "int float bool round complex"),
    *_each("round(float(a), {})", "", "0 1 2 10 -1 -2 400 -400"),
    *lines("""
        math.hypot(a, b, c); math.gcd(a, b, c); math.ldexp(a, int(n)); math.dist(v, w)
        math.dist((a, c), (b, 1))
        math.isclose(a, b, rel_tol=0.5, abs_tol=2); math.log(a, 3); math.pow(a, 2); math.atan2(-1, a)
        a.item(); v[:1].item(); a.item() - b.item(); complex(a, b); len(v); any(v); all(v)
        -math.fabs(a) * 0.5 + 1; max(math.fabs(a), 1.0); math.fabs(a) ** 1; math.fabs(a) if c else 2.0
    """),
]

COMPLEX = [
    *_each("{}(complex(a, c))", "cmath.", "exp log log10 sqrt sin cos tan sinh cosh tanh"),
    *_each("{}(complex(a, c))", "cmath.", "phase polar isnan isinf isfinite"),
    *lines("cmath.sqrt(a); cmath.log(a, 2); cmath.phase(a); cmath.rect(a, c); abs(complex(a, c))"),
]

SCALARS = [
    *_each("{}(a)", "np.", "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan"),
    *_each("{}(a)", "np.", "sinh cosh tanh arcsinh arccosh arctanh fabs rint floor ceil trunc round around"),
    *_each("{}(a)", "np.", "isnan isinf isfinite signbit abs degrees rad2deg radians deg2rad logical_not"),
    *_each("{}(a)", "np.", "negative positive invert square sign reciprocal angle conj frexp modf sinc"),
    *_each("{}(a)", "np.", "iscomplex isreal real imag nan_to_num"),
    *_each("{}(a)", "jnp.", "abs sqrt exp expm1 log log1p sin cos tan tanh floor ceil"),
    *(
        row
        for form in ("{}(a, b)", "{}(a, 3)")
        for names in (
            "add subtract multiply divide floor_divide remainder divmod power float_power fmod gcd lcm",
            "left_shift right_shift bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor",
            "equal not_equal less less_equal greater greater_equal minimum maximum fmin fmax isclose",
            "copysign arctan2 hypot heaviside logaddexp logaddexp2 nextafter",
        )
        for row in _each(form, "np.", names)
    ),
    *_each("{}(a, b)", "", "min max divmod pow"),
    *_each("a ** {}", "", "2 3 -1 -2 -3 -12 16 17 -17"),
    *lines("""
        abs(a); round(a, 1); min(a, b, 3); np.round(a, 2); np.round(a, -1); a.round(1); np.ldexp(a, n)
        np.clip(a, b, c); a.clip(1, 100); np.where(c, a, b); np.isclose(a, 300); np.less(a, 300)
        a.conj(); a.conjugate(); a.astype(np.float32); a.view(a.dtype)
        np.less(float(a), 1) + np.less(float(b), 1)
    """),
]

_REDUCTIONS = "sum prod mean min max any all argmin argmax std var cumsum cumprod"

# Of one array, or of none.
ARRAYS = [
    *_each("{}(v)", "np.", _REDUCTIONS),
    *_each("m.{}(1)", "", _REDUCTIONS),
    *_each("{}(v)", "np.", "amin amax average count_nonzero diff median nanmax nanmean nanmin nansum ptp"),
    *_each("{}(v)", "np.", "sort diag linalg.norm zeros_like ones_like atleast_1d atleast_2d flip"),
    *_each("{}(m)", "np.", "trace tril triu diag diagonal fliplr flipud matrix_transpose transpose ravel"),
    *_each("{}(m)", "np.", "squeeze copy array asarray ascontiguousarray shape ndim size linalg.norm"),
    *_each("m.{}()", "", "copy ravel flatten transpose diagonal squeeze trace"),
    *_each("{}(s)", "np.linalg.", "det inv slogdet cholesky"),
    *_each("{}(v)", "", "sum min max tuple list math.prod"),
    *lines("""
        np.modf(v); np.linalg.matrix_power(s, 3); np.linalg.norm(v, 1); np.linalg.norm(v, np.inf)
        v[np.argsort(v)]; v[v.argsort()]; np.pad(v, 1); np.pad(v, 2, 'edge'); np.repeat(v, 2); v.repeat(2)
        np.roll(v, n); np.tile(v, 2); np.broadcast_to(v, (2, 4)); np.expand_dims(v, 0); np.moveaxis(m, 0, 1)
        np.swapaxes(m, 0, 1); m.swapaxes(0, 1); np.reshape(m, (2, 6)); m.reshape(-1); np.full_like(v, c)
        np.full(2, a); np.zeros(2, a.dtype); np.ones(2, a.dtype); np.eye(2, 3, 1, a.dtype)
        np.identity(2, a.dtype); np.empty(2, a.dtype)[:0]; np.empty_like(v)[:0]; np.arange(1, 9, 3, a.dtype)
        (lambda x: (x.sort(), x)[1])(v.copy()); (lambda x: (x.fill(a), x)[1])(v.copy())
        [x for _, x in enumerate(v)]; list(reversed(v)); [v[i] for i in range(2)]; v.tolist()
        np.ones((2, 3), a.dtype, order='F'); v.astype(v.dtype, copy=False); v.itemsize
        (v > 1).sum(dtype=np.float32); isinstance(v, np.ndarray); isinstance(a, np.ndarray)
    """),
]

# Of several arrays or numbers, whose dtypes meet.
COMBINING = [
    *_each(
        "{}(v, w)", "np.", "allclose append array_equal convolve correlate dot inner kron matmul outer vdot"
    ),
    *_each("{}(v, 300)", "np.", "append convolve dot inner kron outer"),
    *_each("{}((v, w))", "np.", "column_stack concatenate hstack stack vstack"),
    *(
        f"np.{name}({args}, '{mode}')"
        for name in ("convolve", "correlate")
        for args in ("v, w[:2]", "v[:2], w")
        for mode in ("full", "same", "valid")
    ),
    *lines("""
        np.convolve(v, w[:3], 'same'); np.correlate(v[:3], w, 'same'); np.cross(v[:3], w[:3]); m.dot(w)
        np.tensordot(m, w, 1); np.einsum('ij,j', m, w); np.linalg.solve(s, w[:3]); np.average(v, 0, w > 0)
        np.polyval(v, b); np.polyval(v, 3); np.polyval(v, w); np.polyval([1, 2, 300], a); sum(m); sum(v, b)
        np.searchsorted(np.sort(v), b); np.sort(v).searchsorted(300); np.interp(b, np.arange(4) + 0.25, v)
        np.array_equal(v[0], 256); np.allclose(v, 256); np.hstack((v, 300)); np.diff(v, prepend=300)
        np.array([a, b]); np.array([a, 300]); np.linspace(a, b, 3); list(zip(v, w))
        np.arange(0.5, 9, 1.75, a.dtype); np.arange(-3, 3, 0.5, dtype=int) + n
    """),
]

# The functions that are written in the kernel language. A run-time length is given as a summary.
_SUMMARY = "(lambda r: (r.size, (r.flatten() * np.arange(1, r.size + 1)).sum()))({})"
_NANS = "nanprod nancumsum nancumprod nanvar nanstd nanargmin nanargmax nanmedian"
_SPLITS = "np.split(v, 2); np.array_split(v, 3); np.hsplit(m, [1]); np.vsplit(m, 3); np.dsplit(m[None], 2)"

SELECTIONS = lines("""
    np.nonzero(m)[1]; v.nonzero()[0]; np.flatnonzero(m); np.argwhere(m); np.where(v > 0)[0]
    np.unique(s); np.unique(v, return_counts=True)[1]; np.unique(m, True, True)[2]
    np.trim_zeros(s[0])
    np.extract(s > 9, s); np.compress(s[0] > 9, s, 1); np.delete(s, [0, 2])
    np.bincount(v > 0, s[0, [0] * 4])
    np.union1d(s[0], s[1]); np.intersect1d(s[0], s[1]); np.setdiff1d(s, s[1]); np.setxor1d(s[0], s[1])
""")

PRELUDE = [
    *_each("abs({}(m))", "np.fft.", "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2"),
    *_each("{}(v)", "np.", f"{_NANS} isposinf isneginf atleast_3d diagflat ediff1d trapezoid"),
    *_each("{}(m, 0)", "np.", _NANS),
    *_each("{}(v, 0.25)", "np.", "quantile nanquantile percentile nanpercentile"),
    *_each("np.quantile(m, (0.1, 0.75), 1, method='{}')", "", "linear lower higher nearest midpoint"),
    *_each("{}(s)", "np.", "cov corrcoef rot90 isscalar iscomplexobj"),
    *lines(_SPLITS),
    *lines("""
        np.bitwise_count(a); np.argsort(v, kind='stable'); np.sort(v, kind='mergesort'); np.isin(m, v)
        np.partition(v, 2)[2]; v[np.argpartition(v, 1)[1]]; v[v.argpartition(3)[3]]; np.dstack((v, v))
        np.digitize(v, [0, 1, 3]); np.digitize(v, [3, 1, 0], True); np.cov(s[0], s[1], ddof=0)
        np.histogram(s, 3); np.histogram(v, [-1, 0, 2]); np.histogram(s, 2, (0, 8), weights=s / 2)
        np.take(m, [2, 0], 1); v.take(1); np.take_along_axis(m, np.argsort(m, 0, 'stable'), 0)
        np.delete(v, 1)
        np.resize(v, (2, 3)); np.select([v > 1, v > 0], [v, v[::-1]], a); np.tri(2, 3, 0, a.dtype)
        np.vander(s[0], 3); np.logspace(0, s[0, 1] > 4, 3); np.ndarray(2, a.dtype)[:0]; np.add.outer(v, v)
        np.maximum.accumulate(m); np.minimum.reduce(m); np.fmax.reduce(m, 1); np.add(v, v, out=v.copy())
        (lambda x: (np.fill_diagonal(x, a), x)[1])(m.copy())
        (lambda x: (np.put(x, [5, 0], a), x)[1])(m.copy())
        np.insert(v, 1, a); np.insert(v, [3, -4, 3], v[1:]); np.asfortranarray(m); np.broadcast_arrays(m, v)
        [m[i] for i in np.ndindex(2, 3)]; sum(i * j * (x > 0) for (i, j), x in np.ndenumerate(m))
        (lambda x: (np.add.at(x, [1, 1, 0], a), x)[1])(v.copy())
    """),
    *map(_SUMMARY.format, SELECTIONS),
]

# NumPy's keywords, and the other forms of a call. Only test_lengths.py runs these.
OPTIONS = lines("""
    m.sum(1, where=m > 1, initial=3); np.prod(v, where=v < 3); m.max(0, initial=1, where=w > 0)
    np.min(m, (0, 1), keepdims=True); m.any(1, where=w > 1); np.all(v, where=w > 0); m.mean(1, where=m > 0)
    np.mean(m, 0, np.float32); m.argmax(keepdims=True); np.nanargmin(m, 1, keepdims=True)
    np.amax(v, initial=2); m.var(0, ddof=1, keepdims=True); np.std(m, where=w > 0, correction=1)
    np.var(v, mean=0.5); np.nanvar(m, 1, ddof=1); np.nanstd(m, where=m != 1)
    np.nanmean(m, (0, 1), keepdims=True); np.var(a); np.nansum(m, 1, initial=1, where=w > 0)
    np.nanmax(m, 0, initial=0); np.nanmin(m, 1, keepdims=True); np.ptp(m, 1, keepdims=True)
    np.count_nonzero(m, (0,)); np.cumsum(m, 0, np.float32); np.cumprod(m[:2]); np.average(m, 1, w, True)
    np.average(m[None], (2, 1), m.T > 0); np.average(m, 0, returned=True, keepdims=True)
    np.median(m, (0, 1), keepdims=True); np.nanmedian(m, 1, keepdims=True)
    np.quantile(m[None], [0.3], (0, 2)); np.nanquantile(m, [0, 0.6], 1)
    np.percentile(v, [20, 60], method='higher'); np.nanpercentile(m, 50, 0); np.linalg.norm(m, -1)
    np.linalg.norm(m, np.inf, keepdims=True); np.linalg.norm(m, 0, 1); np.linalg.norm(s, 2)
    np.linalg.norm(m, 'fro', (1, 0)); np.linalg.norm(v, -np.inf); np.linalg.norm(s, 'nuc')
    np.linalg.solve(s, m[:, :2]); np.linalg.inv(s[::-1]); np.linalg.slogdet(-s[::-1])
    np.linalg.norm(v, 3); np.cov(m, rowvar=False, bias=True); np.cov(v, w); np.corrcoef(v, w)
    np.trapezoid(v, w); np.trapezoid(m, dx=2); np.diff(m, 2, 0); np.diff(m, 0); np.diff(m, 1, 1, a, m[:, :1])
    np.ediff1d(v, v[:1], v[:2]); np.sort(m, None); np.sort(m, 0); np.argsort(m, 0, stable=True)
    np.searchsorted(np.sort(v), w, 'right'); np.searchsorted(v, w, sorter=np.argsort(v))
    np.searchsorted(np.sort(m, None), w); np.isin(v, w, invert=True); np.digitize(w, np.sort(v[v == v]))
    np.union1d(v, w); np.intersect1d(v, w); np.setdiff1d(v, w); np.setxor1d(v, w)
    np.unique(m > 0, True, True, True, 0); np.unique(m, axis=1); np.unique(v, equal_nan=False)
    np.interp(w, np.unique(s), np.unique(s)[::-1], -1, 7); np.interp(s[0], np.arange(len(v)), v)
    np.interp(s[0] / 2, [1, 7, 3], [2, 0, 1], period=5); np.array_equal(v, v, True)
    np.isclose(v, w, 0.5, 0, True); np.histogram(v, 4); np.histogram(m, 10, (0, 5), True)
    np.histogram(v, np.sort(w[w == w])); np.bincount(m[0] > 0); np.concatenate((m, w), None)
    np.concatenate(m[None].T, 1); np.concatenate((v, w), dtype=complex); np.vstack(m); np.stack(m, 1)
    np.stack((a, b)); np.append(m, [w], 0); np.block([[m, m], [v, w]]); np.block([a, v])
    np.roll(m, (1, n), (0, 1)); np.roll(m, -7); np.roll(v, True); np.tile(m, (2, 1, 2)); np.tile(v, n)
    np.tile(a, 2); np.repeat(m, n, 0); np.repeat(v[:3], [2, 0, 1]); np.repeat(a, True); m.repeat(w > 0, 1)
    np.repeat([1, 2], 2); np.take(v, [-9, 9, 1], mode='wrap'); np.take(m, [-9, 9], 1, mode='clip')
    np.take(v, w > 0); np.insert(m, 1, v, 0); np.insert(m, [0, 2], a, 1); np.insert(m, 1, m[:, 0], 1)
    np.insert(v, w > 0, a); np.insert(m, [1], m[:, :2], 1); np.insert(v, slice(1, 3), v[:2])
    np.delete(m, w > 0, 1); np.delete(m, n, 0); np.diag(v, -1); np.diag(v, n); np.diag(m, 1)
    np.diagflat(m[:2, :2], 1); np.trace(m, n); np.tril(m, n); np.triu(v, True); np.eye(len(v), k=True)
    np.linspace(0, 1, True); np.arange(True, 3); np.diagonal(m, n, 1, 0); np.rot90(m, 3, (1, 0))
    np.moveaxis(m[None], (0, 1), (-1, 0)); np.expand_dims(m, (0, 2)); np.atleast_2d(a, v, m)
    np.squeeze(m[None, :, :1], (0, 2)); np.broadcast_to(v, (2, len(v))); np.flip(m, (0, -1)); m.mT
    np.lib.stride_tricks.sliding_window_view(v, 3)
    np.lib.stride_tricks.sliding_window_view(m, (2, n), (1, 0)); np.array(v, copy=None, ndmin=2)
    np.asarray(v, copy=True); np.array(m, order='F'); m.flatten('F'); np.reshape(m.copy(), (-1, len(m)), 'F')
    v.conj(); np.conj(v); np.real(v); v.imag; np.round(v); np.clip(v, 0, None)
    np.pad(m, ((1, 0), (2, 1)), constant_values=(a, 3)); np.pad(v, (n, 7), 'wrap'); np.pad(m, 5, 'reflect')
    np.pad(v, [9, 1], 'symmetric'); np.pad(m, 1, 'edge'); np.pad(s, 1, 'mean'); np.pad(v, 2, 'maximum')
    np.pad(s, 2, 'linear_ramp', end_values=1); np.kron(m[:2], w); np.inner(m, m[None]); np.tensordot(m, m)
    np.dot(v, [1] * 6); np.convolve(v, [1, 2, 1]); np.cross(m[:, :3], w[:3])
    np.cross(m[:3], m[:3, ::-1], axis=0); np.polyval(m, w); np.float_power(s, 2); np.positive(v)
    np.array([v, w]); v.clip(min=1); np.clip(v, max=2); np.add(v, 1, dtype=complex)
    np.floor_divide(m, w, out=m + m * w, where=w != 0); np.multiply(v, a, v.copy(), where=w > 0)
    np.nan_to_num(v); np.frexp(s); np.where(v > w, v, w); np.maximum(v, w); np.clip(v, w, 3)
    np.add.reduce(m, 1, keepdims=True); np.add.accumulate(m); np.multiply.outer(v, w); np.hypot.reduce(s)
    (lambda x: (np.copyto(x, v, where=w > 0), x)[1])(m.copy()); (lambda x: (np.copyto(x, 1), x)[1])(v.copy())
    (lambda x: (np.add.at(x, (1, w > 0), a), x)[1])(m.copy())
    (lambda x: (np.add.at(x, m > 0, a), x)[1])(m.copy())
    (lambda x: (np.maximum.at(x, (slice(None), [0, 0]), m[:, -2:]), x)[1])(m.copy())
    (lambda x: (np.negative.at(x, (..., [1, 1, 0])), x)[1])(m.copy())
    (lambda x: (np.add.at(x, [0, 0], v), x)[1])(m.copy()); (lambda x: (np.put(x, w > 0, v), x)[1])(m.copy())
    (lambda x: (np.add.at(x, ([[0], [0]], np.flatnonzero(w)), a), x)[1])(m.copy())
""")

# For `x` and `y`, vectors of one run-time length, `z`, a matrix with two such axes, and `n`, a small integer.
RUN_TIME_LENGTHS = lines("""
    np.sort(x); np.argsort(x); np.sort(z, 0); z.argsort(); np.searchsorted(np.sort(x), y, 'right')
    np.median(x); np.median(z, 1); np.quantile(x, [0.2, 1]); np.nanpercentile(z, 30, 0, keepdims=True)
    np.flip(x); np.flip(z, 1); np.flipud(z); np.fliplr(z); z.swapaxes(0, 1); np.expand_dims(x, 1); np.rot90(z)
    x.reshape(-1, 1); z.flatten(); z.flatten().reshape(-1, len(z)); np.append(x, y).reshape(2, -1); z.argmax()
    np.concatenate((x, [1.0], y)); np.concatenate((z, z), 1); np.hstack((x, 2)); np.vstack((x, y))
    np.stack((x, y), 1); np.column_stack((x, y)); np.repeat(x, n); np.repeat(x, (y > 0) + 1)
    np.tile(x, (2, n))
    np.roll(x, n); np.roll(z, -1, 1); np.tril(z); np.triu(z, 1); np.trace(z); np.outer(z, x); np.diff(z, 1, 0)
    np.linalg.norm(x, 1); np.linalg.norm(x, np.inf); np.linalg.norm(x, 3); np.linalg.norm(z, 1)
    np.linalg.norm(z, 2, 0); np.cumsum(x); z.cumprod(1); np.ptp(x); np.average(z, 1, z[0] ** 2 + 1)
    np.nansum(x); np.nanmean(z, 0); np.nanmin(x); np.nanmax(z, 1); np.cov(x, y, ddof=0); np.isclose(x, y[0])
    np.interp(y, np.sort(x), y); np.array_equal(x, y[1:]); np.allclose(x, x); np.histogram(x, n + 1)[0]
    np.arange(n); np.arange(5, n, -2); np.arange(0.5, n, 0.75); np.linspace(x[0], 2, n); np.eye(n, len(x))
    np.full((n, 2), x[0]); np.ones((len(x), n)) @ np.ones((n, 2)); np.unique(np.round(x))
    np.bincount(x > 0, y)
""")
