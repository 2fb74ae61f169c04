"""What cannot be compiled is refused, with its place and a fix."""

import contextlib
import re
import textwrap

import jax
import numpy as np
import pytest
from support.oracles import load

import loopax

# The body of `f(x, n)`, in which `#!` marks the line to blame; and words from the message.
REFUSED = {
    "try": ("try:  #!\n  return x\nexcept ValueError:\n  return x", "Try"),
    "with": ("with open('f'):  #!\n  return x", "With"),
    "global": ("global y  #!\nreturn x", "Global"),
    "match": ("match n:  #!\n  case [a]:\n    return x", "Match"),
    "never set": ("return y  #!\ny = 1", "UnboundLocalError"),
    "assignment in a generator": ("return sum((n := n + v) for v in x)  #!", "generator"),
    "field of a global": ("ORIGIN.x = 1  #!\nreturn x", "elsewhere"),
    "dtype of a shared array": (
        "y = z = np.zeros(2, np.float16)\nif n:\n  y = x.copy()\nreturn y  #!",
        "dtype",
    ),
    "class": ("class A:  #!\n  pass", "Class"),
    "breakpoint": ("breakpoint()  #!\nreturn x", "py_func"),
    "unknown name": ("return missing  #!", "missing"),
    "unknown attribute": ("return x.missing  #!", "missing"),
    "foreign call": ("return np.random.normal() * x  #!", "normal"),
    "list of unlike things": (
        "a = [x]\nfor i in range(n):\n  a.append(i)  #!\nreturn a[-1]",
        r"as well as an array.*line",
    ),
    "list as result": ("a = []\nfor i in range(n):\n  a.append(i)\nreturn a  #!", "static"),
    "text as a run-time key": ("d = {n: 1}\nd['a'] = 2  #!\nreturn x", "numbers"),
    "dict in either order": (
        "d = {'a': 1, 'b': 2} if n else {'b': 3, 'a': 4}\nreturn [*d.values()]  #!",
        "order",
    ),
    "generator run twice": ("g = (v for v in x)\nsum(g)\nreturn sum(g)  #!", "run already"),
    "listed array written": (
        "y, a = x.copy(), []\nfor i in range(n):\n  y += 1\n  a.append(y)  #!\nreturn a[0]",
        "copy",
    ),
    "listed array shared": ("a = [x.copy()] * 20  #!\na[n] += 1\nreturn a[0]", "copy"),
    "listed array replaced": (
        "a = [x * i for i in range(20)]\ny = a[n]\ny += 1\na[n] = x * 2  #!\nreturn y",
        "copy",
    ),
    "shared array with no axes": (
        "a = b = np.array(0.0)\nfor v in x:\n  a += v  #!\nreturn b",
        r"shape \(1,\)",
    ),
    "listed array written by a call": (
        "y, a = x.copy(), []\nfor i in range(n):\n  a.append(y)  #!\nif np.add(y, 1, out=y)[0]:\n  n = "
        "0\nreturn a[n]",
        "copy",
    ),
    "iterator in a list": ("both = [iter(x)] * 2\nreturn sum(both[0]) + sum(both[1])  #!", "run already"),
    "list that may be a global": (
        "a = [1.0] * n\nfor i in range(n):\n  a[0] = 2.0  #!\n  a = LIST\nreturn a[0]",
        "elsewhere",
    ),
    "message in print": ("text = f'{n}'\nprint(text)  #!\nreturn x", "`raise`"),
    "list element": ("a = [x, x]\na[n] = 1  #!\nreturn x", "array"),
    "shapes of branches": ("y = x if n else np.zeros(2)\nreturn y  #!", "shape"),
    "shape in loop": ("y = 1.0\nfor i in range(n):\n  y = x\nreturn y  #!", "shape"),
    "shapes of returns": ("if n:\n  return x\nreturn x, x  #!", "shape"),
    "run-time shape": ("return np.zeros(n)  #!", "static"),
    "run-time slice": ("return x[:n]  #!", "static"),
    "negative shape": ("return np.zeros(-1)  #!", "negative"),
    "write": ("x[0] = 1  #!\nreturn x", r"`x = x\.copy\(\)`"),
    "update": ("x[n] += 1  #!\nreturn x", r"\.copy\(\)"),
    "write to view": ("y = x[1:]\ny[0] = 1  #!\nreturn x", r"`x = x\.copy\(\)`"),
    "write to either": ("y = x if n else x.copy()\ny[0] = 1  #!\nreturn y", r"`y = y\.copy\(\)`"),
    "write to global": ("TABLE[0] = 1  #!\nreturn x", r"`mine = TABLE\.copy\(\)`"),
    "write in helper": ("def g(a):\n  a.fill(0)\ng(x[n:])  #!\nreturn x", r"`x = x\.copy\(\)`"),
    "where alone": ("return np.where(x > 0)  #!", "size=n"),
    "max of arrays": ("return max(x, x + 1)  #!", "truth"),
    "isqrt of array": ("return math.isqrt(np.arange(3))  #!", "scalar"),
    "float index": ("return x[x[0]]  #!", "integer"),
    "bool index": ("return x[n > 0]  #!", "integer"),
    "many indices": ("return x[0, 0]  #!", "indices"),
    "float range": ("for i in range(x[0]):  #!\n  pass\nreturn x", "integer"),
    "truth of array": ("return 1 if x else 0  #!", "array|Array"),
    "unpacking": ("a, b = x  #!\nreturn a", "unpack"),
    "huge literal": ("return np.int32(n) + 2**70  #!", "fit"),
    "string": ("return n + 'a'  #!", "number"),
    "huge local": ("return np.zeros((2**25, 2**25))[n, n]  #!", "larger than any"),
}

POINT = (
    "import dataclasses\nPoint = dataclasses.make_dataclass('Point', 'x')\nORIGIN = Point(0)\nLIST = [0.5]\n"
)


def define(tmp_path, body):
    source = (
        POINT + "TABLE = np.zeros(3)\n@loopax.kernel\ndef f(x, n):\n" + textwrap.indent(body, "  ") + "\n"
    )
    return load(tmp_path / "user.py", source).f


def refusal(k):
    with pytest.raises(loopax.KernelError) as caught:
        jax.eval_shape(k, np.zeros(3, np.float32), 1)
    return caught


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_file_line_caret_and_fix(tmp_path, name):
    body, words = REFUSED[name]
    caught = refusal(define(tmp_path, body))
    lines = (tmp_path / "user.py").read_text().splitlines()
    number, line = next((number, line) for number, line in enumerate(lines, 1) if "#!" in line)
    caught.match(words)
    assert not re.search(r"\b(Stack|Deferred|Iteration|Instance|Maybe|Pointer|Num)\b", str(caught.value))
    caught.match(r"#!\n +\^+\n(?s:.*)Fix: \S")
    assert f'user.py", line {number}, in f\n    {line.strip()}' in str(caught.value)


FIXES = {
    "list of unlike things": ("append(i)", "append(x * i)"),
    "list as result": ("return a ", "return np.array(a).sum() "),
    "text as a run-time key": ("'a'", "-1"),
    "dict in either order": ("*d.values()", "d[key] for key in sorted(d)"),
    "generator run twice": ("(v for v in x)", "list(v for v in x)"),
    "iterator in a list": ("iter(x)", "list(iter(x))"),
    "listed array written": ("append(y)", "append(y.copy())"),
    "listed array written by a call": ("append(y)", "append(y.copy())"),
    "listed array shared": ("[x.copy()] * 20", "[x.copy() for _ in range(20)]"),
    "listed array replaced": ("y = a[n]", "y = a[n].copy()"),
    "shared array with no axes": ("np.array(0.0)", "np.array([0.0])"),
}


@pytest.mark.parametrize("name", FIXES)
def test_the_fix_gives_pythons_answer(tmp_path, name):
    k, x = define(tmp_path, REFUSED[name][0].replace(*FIXES[name])), np.float32([1, 2, 4])
    np.testing.assert_allclose(jax.jit(k)(x, 2), k.py_func(x, 2))


def test_the_caret_is_under_the_fault(tmp_path):
    assert "\n    ñ = 1 + missing\n            ^^^^^^^\n" in str(
        refusal(define(tmp_path, "ñ = 1 + missing")).value
    )


def nested(header, depth):
    return "".join(f"{' ' * level}{header}\n" for level in range(depth)) + " " * depth + "n += 1\nreturn n"


def doubling_calls(depth):
    helpers = "".join(f"def g{k + 1}(n):\n  return g{k}(g{k}(n))\n" for k in range(depth))
    return f"def g0(n):\n  return n * n\n{helpers}return g{depth}(n)"


@pytest.mark.parametrize(
    "body",
    [
        doubling_calls(40),
        nested("if n > 0:", 80),
        "return [n + i for i in range(10**9)]",
        "return x" + ".T" * 2000,
    ],
    ids=["inlined size", "nesting", "unrolling", "expression"],
)
def test_limits(tmp_path, body):
    refusal(define(tmp_path, body)).match("limit|deep|large")


def test_deep_nesting_below_the_limit_compiles(tmp_path):
    assert define(tmp_path, nested("if n > 0:", 60))(0.0, 1) == 2
    assert define(tmp_path, nested("for _ in range(min(n, 1)):", 18))(0.0, 1) == 2


def test_other_platforms_are_refused():
    traced = jax.jit(loopax.kernel(lambda x: x + 1)).trace(1.0)
    for platform in ("tpu", "rocm"):
        with pytest.raises(NotImplementedError, match=f"NVIDIA GPUs, not on {platform}"):
            traced.lower(lowering_platforms=(platform,))


def test_unknown_dtypes_are_refused():
    for dtype in (jax.numpy.float8_e4m3fn, jax.numpy.int4):
        with pytest.raises(loopax.KernelError, match=np.dtype(dtype).name):
            jax.eval_shape(loopax.kernel(lambda x: x[0]), jax.ShapeDtypeStruct((2,), dtype))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda k: loopax.kernel(on_error="ignore"), ValueError, "on_error"),
        (lambda k: loopax.kernel(tape_bytes=0), ValueError, "tape_bytes"),
        (lambda k: loopax.kernel("nan"), TypeError, "function"),
        (lambda k: loopax.kernel(k.py_func, static_argnames="y"), ValueError, "static_argnames"),
        (lambda k: loopax.grid(k.py_func, 3), TypeError, "kernel"),
        (lambda k: loopax.grid(k, -1), ValueError, "negative"),
        (lambda k: loopax.grid(k, 2.5), TypeError, "integers"),
        (lambda k: jax.jit(lambda n: loopax.grid(k, n)())(3), TypeError, "static"),
        (lambda k: loopax.grid(k, 3, sum=(True, False))(), ValueError, "prefix"),
        (lambda k: loopax.grid(k, (3, 3))(), loopax.KernelError, "arguments"),
        (lambda k: loopax.inspect(k, 1.0, platform="tpu"), ValueError, "platform"),
    ],
)
def test_bad_options(call, error, words):
    with pytest.raises(error, match=words):
        call(loopax.kernel(lambda i: i))


def test_too_many_arrays_for_a_gpu():
    traced = jax.jit(loopax.kernel(lambda xs: sum(xs))).trace([np.float32(1)] * 600)
    with pytest.raises(loopax.KernelError, match="room for 500 arrays"):
        traced.lower(lowering_platforms=("cuda",))


def test_a_plain_helper_cannot_change_a_dict_unseen():
    def plain(d):
        d[0] = 1

    @loopax.kernel
    def k(x):
        d = {0: 0}
        plain(d)
        return d[0] + x

    with contextlib.suppress(loopax.KernelError):
        assert k(0) == 1
