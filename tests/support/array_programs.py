"""A Hypothesis strategy for random kernels of whole arrays: views, aliases, updates in place and helpers.

They are written to catch an array that is read too early or too late. An expression gets a name, its inputs
change, and then it is used; slices overlap; a call writes to an operand of the expression around it.

Every value is a small whole number, whatever its dtype. So no order of summing and no fused multiply can
change a result, and results must equal Python's exactly. Dtypes mix only where NumPy and JAX agree.
"""

import itertools
import sys
from typing import NamedTuple

import numba
import numpy as np
from hypothesis import strategies as st

import loopax
from support.programs import Choices, Program

ROWS = 3
GREATEST = 2000  # while every variable is below this, every expression is exact in float32

# Each dtype, and those that it absorbs both in NumPy and in JAX.
_ABSORBS = {
    "uint8": (),
    "int16": ("uint8",),
    "int32": ("uint8", "int16"),
    "int64": ("uint8", "int16", "int32"),
    "float32": ("uint8", "int16"),
    "float64": ("uint8", "int16", "int32", "int64", "float32"),
}
_VARIABLES = "a, b, c, p, q, m, w, d, s"


def add_into(a, b):
    a += b


def blend(a, b):
    return a * 2 + b


def backwards(a):
    return a[::-1]


def bump(a):
    a += 1
    return a * 2


@loopax.kernel
def rotate(a):
    first = a[0]
    a[:-1] = a[1:]
    a[-1] = first
    return first


@loopax.kernel
def total(values):
    s = 0.0
    for v in values:
        s += float(v)
    return s


@loopax.kernel
def stacked(values):
    rising = []
    for v in values:
        while rising and rising[-1] >= v:
            rising.pop()
        rising.append(v)
    return len(rising) + int(rising[0])


@numba.njit
def scramble(a):
    h = 0
    for j in range(len(a)):
        h = (h * 31 + a[j] * a[j]) % 1009
        a[j] = h % 7
    return h


class ArrayProgram(NamedTuple):
    text: Program
    dtypes: tuple[str, str]
    size: int

    def arguments(self, items):
        """Of `main(x, y, t, n, i)`, where `0 <= n <= 3` and `0 <= i < size`."""
        rng, (first, second) = np.random.default_rng(self.text.seed), self.dtypes
        x, y = rng.integers(0, 10, (2, items, self.size))
        t = rng.integers(0, 10, (items, ROWS, self.size))
        n, i = rng.integers(0, 4, items), rng.integers(0, self.size, items)
        return x.astype(first), y.astype(second), t.astype(first), n, i


def in_python(function, *args):
    """What plain Python gives, or None if a float grows too large to be sure of."""

    def watch(frame, event, _):
        if not frame.f_code.co_filename.startswith("<random kernel"):
            return None
        for x in frame.f_locals.values():
            if isinstance(x, np.ndarray | np.number) and x.dtype.kind == "f" and (abs(x) > GREATEST).any():
                raise FloatingPointError
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        with np.errstate(over="ignore"):
            return function(*args)
    except FloatingPointError:
        return None
    finally:
        sys.settrace(previous)


class _Writer(Choices):
    """`a`, `b`, `c` and the rows of `m` and `w` have the first dtype, and `p` and `q` the second.

    `d` has the first dtype and a run-time length, and `s` is a float64.
    """

    def __init__(self, random):
        super().__init__(random)
        self.size = self.pick(3, 4, 7, 20, 37)
        self.first, self.second = self.random.sample(list(_ABSORBS), 2)
        self.vectors = {self.first: ["a", "b", "c"], self.second: ["p", "q"]}
        self.names, self.counters = itertools.count(), []
        self.in_helper, self.has_helper, self.budget = False, False, 0

    # Expressions, each of exactly the dtype that it is asked for

    def dtype(self):
        return self.pick(self.first, self.first, self.second)

    def index(self, size):
        moving = [f"({counter} + {self.pick(0, 1)}) % {size}" for counter in (*self.counters, "n", "i")]
        return self.pick(str(self.random.randrange(-size, size)), self.pick(*moving))

    def view(self, dtype):
        """A vector that can be written to."""
        name = self.pick(*self.vectors[dtype])
        if dtype == self.first and self.chance(25):
            matrix, row = self.pick("m", "w"), self.index(ROWS)
            name = self.pick(f"{matrix}[{row}]", f"{matrix}.T[:, {row}]")
        return self.pick(name, name, name, name, f"{name}[::-1]", f"{name}[:]", f"backwards({name})[:]")

    def leaf(self, dtype):
        given = ["x", f"t[{self.index(ROWS)}]"] if dtype == self.first else ["y"]
        return self.pick(*given) if self.chance(15) else self.view(dtype)

    def cast(self, text, dtype):
        return f"({text} % 23).astype(np.{dtype})"

    def vector(self, dtype, depth):
        if depth <= 0:
            return self.leaf(dtype)
        other, size = self.second if dtype == self.first else self.first, self.size
        x, y = (lambda: self.vector(dtype, depth - 1)), (lambda: self.vector(dtype, self.pick(0, depth - 1)))
        plain = [
            lambda: f"({x()} {self.pick('+', '-')} {y()})",
            lambda: f"({x()} {self.pick('+', '-', '*', '//', '%')} {self.pick(1, 2, 3)})",
            lambda: f"({x()} * ({y()} % 3))",
            lambda: f"({x()} + {self.scalar(dtype, depth - 1)})",
            lambda: f"({x()} + {self.leaf(other)})" if other in _ABSORBS[dtype] else f"(-{x()})",
        ]
        rare = [
            lambda: self.cast(self.vector(other, depth - 1), dtype),
            lambda: f"np.{self.pick('minimum', 'maximum')}({x()}, {y()})",
            lambda: f"np.where({self.mask()}, {x()}, {y()})",
            lambda: f"{x()}[::-1]",
            lambda: f"{x()}.copy()",
            lambda: f"{x()}[{self.leaf(other)}.astype(np.int64) % {size}]",
            lambda: f"{self.matrix(0)}[{self.places(ROWS)}, {self.places(size)}].astype(np.{dtype})",
            lambda: f"np.concatenate((np.sort({x()}[:n]), np.flip({y()}[n:])))[np.arange({size})]",
            lambda: f"np.roll({x()}, {self.pick(1, -2)})",
            lambda: f"np.concatenate(({x()}[1:], {y()}[:1]))",
            lambda: self.cast(f"np.cumsum({x()})", dtype),
            lambda: f"np.full({size}, {self.scalar(dtype, depth - 1)})",
            lambda: f"np.array([v + 1 for v in {self.leaf(dtype)}])",
            lambda: f"[z * 2 for z in ({self.leaf(other)}, {x()})][1]",
            lambda: f"({x()} if {self.condition()} else {y()})" if self.chance(50) else f"abs({x()})",
            lambda: f"(blend({self.leaf(dtype)}, {self.leaf(dtype)}) + 1)",
            lambda: f"({x()} + bump({self.view(dtype)}))",
            lambda: f"({x()} + rotate({self.view(dtype)}))",
            lambda: self.cast(f"{self.matrix(depth - 1)}.{self.pick('sum', 'max')}(axis=0)", dtype),
            lambda: self.cast(f"(({self.leaf(self.first)}[:{ROWS}] % 3) @ {self.matrix(0)})", dtype),
        ]
        return self.pick(*(plain if self.chance(60) else rare))()

    def matrix(self, depth):
        if depth <= 0:
            return self.pick("m", "w", "m", "w", "t", "m[::-1]", "w[:, ::-1]")
        x = self.matrix(depth - 1)
        return self.pick(
            lambda: f"({x} {self.pick('+', '-')} {self.matrix(0)})",
            lambda: f"({x} + {self.vector(self.first, depth - 1)})",
            lambda: f"({x} - {self.matrix(0)}[:, {self.index(self.size)}][:, None])",
            lambda: f"({x}.T * 2).T",
            lambda: f"(({self.matrix(0)}[:, :{ROWS}] % 2) @ {x})",
            lambda: f"np.outer({self.leaf(self.first)}[:{ROWS}] % 3, {self.leaf(self.first)})",
        )()

    def cuts(self):
        """Slices of one length, which mostly overlap."""
        size = self.size
        return self.pick(
            ["[1:]", "[:-1]", "[:0:-1]"],
            ["[2:]", "[:-2]", "[1:-1]"],
            [f"[:{size // 2}]", "[1::2]", f"[-{size // 2}:]"],
            ["[i:]", f"[:{size} - i]", "[i:][::-1]"],
            ["[:n]", f"[{size} - n:]", "[::-1][:n]"],
        )

    def part(self, dtype, cuts):
        """An expression of slices."""
        x, y = (self.leaf(dtype) + self.pick(*cuts) for _ in range(2))
        cut = self.vector(dtype, 1) + self.pick(*cuts)
        written = f"({x} * 2 + rotate({self.view(dtype)}))"
        return self.pick(
            x, cut, f"({x} + {y})", f"({x} * 2 - {y})", f"({x} + {self.scalar(dtype, 0)})", written
        )

    def mask(self):
        dtype = self.dtype()
        return f"({self.leaf(dtype)} {self.pick('<', '>=')} {self.pick(self.leaf(dtype), 4)})"

    def places(self, size):
        """An index array, with repeats and negative numbers."""
        return f"({self.leaf(self.dtype())}.astype(np.int64) % {2 * size} - {size})"

    def scalar(self, dtype, depth):
        if depth <= 0:
            return f"{self.leaf(dtype)}[{self.index(self.size)}]"
        own = self.dtype()
        x = self.vector(own, depth - 1)
        number = self.pick(
            lambda: f"{x}[{self.index(self.size)}]",
            lambda: f"{x}.{self.pick('sum', 'max', 'min', 'argmax')}()",
            lambda: f"np.dot({x}, {self.leaf(own)} % 3)",
            lambda: f"{x}[{self.mask()}].sum()",
            lambda: f"np.{self.pick('unique', 'flatnonzero')}({x}).sum()",
            lambda: f"stacked({x})",
            lambda: f"{self.part(own, self.cuts())}.sum()",
            lambda: f"sum(int(v) % 5 for v in {x})",
            lambda: f"[max(z) for z in ({x}, {self.leaf(self.dtype())})][{self.pick(0, 1)}]",
            lambda: f"sum([total(z) for z in ({x}, d)])",
            lambda: f"scramble({self.pick(*self.vectors[own])}[::-1])",
            lambda: self.pick("d.sum()", "s"),
        )()
        return f"np.{dtype}({number} % 11)"

    def condition(self):
        return self.pick(
            lambda: f"{self.pick('n', 'i', *self.counters)} % {self.pick(2, 3)} == {self.pick(0, 1)}",
            lambda: f"{self.scalar(self.dtype(), self.pick(0, 1))} > 4",
            lambda: f"{self.mask()}[:2].{self.pick('any', 'all')}()",
        )()

    def bounded(self, text):
        return f"{text} % 23" if self.chance(50) else text

    def fresh(self, dtype):
        """A new array, which a name can take and then write to."""
        x = self.vector(dtype, self.pick(1, 1, 2))
        return self.pick(f"{x} % 23", f"{x} + {self.leaf(dtype)}", f"{self.leaf(dtype)} * 2")

    # Statements

    def binding(self, dtype):
        one, two = self.random.sample(self.vectors[dtype], 2)
        return self.pick(
            lambda: f"{one} = {self.fresh(dtype)}",
            lambda: f"{one} = {self.fresh(dtype)}",
            lambda: f"{one} = {self.view(dtype)}",
            lambda: f"{one} = {two} = {self.fresh(dtype)}",
            lambda: f"{one}, {two} = {two}, {self.pick(one, f'{one} + {two}')}",
            lambda: f"{one} = {self.view(dtype)} if {self.condition()} else {self.fresh(dtype)}",
            lambda: f"{self.pick('m', 'w')} = {self.bounded(self.matrix(self.pick(1, 2)))}",
            lambda: self.pick("m, w = w, m", "m = w[::-1]", "w = m.copy()"),
            lambda: (
                f"d = {self.pick(*self.vectors[self.first])}{self.pick('[i:]', '[:n]', f'[{self.mask()}]')}"
            ),
            lambda: f"d = np.full({self.pick('n', 'i', 'len(d)', 2)}, {self.scalar(self.first, 0)})",
            lambda: f"d = np.append(d[:{self.size - 1}], {self.scalar(self.first, 0)})",
            lambda: f"d = {self.part(self.first, ['[i:]', f'[:{self.size} - i]'])} + 1",
            lambda: (
                f"s += {self.scalar('float64', 2)}"
                if "float64" in self.vectors
                else "s += float(d.sum() % 5)"
            ),
        )()

    def update(self, dtype, target=None):
        target, op, cuts = target or self.view(dtype), self.pick("=", "+=", "-="), self.cuts()
        index, other = self.index(self.size), self.view(dtype)
        return self.pick(
            lambda: f"{target}[:] {op} {self.bounded(self.vector(dtype, self.pick(0, 1, 2)))}",
            lambda: f"{target} {self.pick('+=', '-=')} {self.bounded(self.vector(dtype, self.pick(0, 1)))}",
            lambda: f"{target}{self.pick(*cuts)} {op} {self.part(dtype, cuts)}",
            lambda: f"{target}{cuts[0]} {op} {target}{self.pick(*cuts[1:])}{self.pick('', ' + 1')}",
            lambda: f"{target}[{index}] {op} {self.scalar(dtype, self.pick(0, 1, 2))}",
            lambda: f"{target} -= {self.pick(f'{target}[{index}]', f'{target}.max()', f'{target}[:1]')}",
            lambda: f"{target}[{self.mask()}] = {self.scalar(dtype, 0)}",
            lambda: f"{target}[{self.places(self.size)}] {op} {self.vector(dtype, self.pick(0, 1))}",
            lambda: f"{target}[{(mask := self.mask())}] {op} {other}[{mask}]",
            lambda: (
                f"{target}[:], {other}[:] = {other}{self.pick('', ' + 1')}, {target}{self.pick('', ' * 2')}"
            ),
            lambda: self.pick(
                f"add_into({target}, {self.vector(dtype, self.pick(0, 1))})", f"rotate({target})"
            ),
            lambda: self.pick(f"{target} %= 5", f"{target}.fill({self.scalar(dtype, 0)})"),
        )()

    def other_update(self):
        matrix, op, corner = self.pick("m", "w"), self.pick("=", "+=", "-="), f"[:, :{ROWS}]"
        return self.pick(
            lambda: f"{matrix}[...] {op} {self.bounded(self.matrix(self.pick(0, 1, 2)))}",
            lambda: f"{matrix} -= {self.vector(self.first, self.pick(0, 1))}",
            lambda: f"{matrix}{corner} {op} {self.matrix(self.pick(0, 1))}{corner}.T",
            lambda: f"{matrix}[1:, 1:] {op} {self.matrix(self.pick(0, 1))}[:-1, :-1]",
            lambda: f"{self.view(self.first)}[:len(d)] {op} d",
            lambda: f"d {self.pick('+=', '-=')} {self.pick('d[::-1]', f'{self.leaf(self.first)}[:len(d)]')}",
        )()

    def simple(self):
        dtype = self.dtype()
        if self.has_helper and not self.in_helper and self.chance(20):
            views = [self.view(dtype) for dtype in [self.first] * 3 + [self.second] * 2]
            return f"c = helper(x, y, t, n, i, {', '.join(views)}, {self.pick('m, w', 'w, w')}, d, s)"
        kinds = [self.binding, self.update] * 2 + [lambda _: self.other_update(), self.interrupted]
        return self.pick(*kinds)(dtype)

    def interrupted(self, dtype):
        """A call writes to an array between the making of an expression of it and its use."""
        source, cut = self.pick(*self.vectors[dtype]), self.pick("", "[i:]", "[:n]")
        early = self.pick(f"({source}{cut} + 1)", f"({source}{cut} + 1)", f"{source}{cut}")
        call = self.pick(f"rotate({source})", f"bump({source}){cut}")
        both = self.pick(f"{early} - {call}", f"np.maximum({early}, {call})", f"({early}, {call})[0]")
        return f"{self.view(dtype)}{cut or '[:]'} = {both}"

    def hazard(self, level, in_loop):
        """Names an expression, changes what it was made of, and only then uses it."""
        dtype, name = self.dtype(), f"e{next(self.names)}"
        source, cut = self.pick(*self.vectors[dtype]), self.pick("", "", "[::-1]", "[i:]", "[1:]")
        made = self.pick(f"{source}{cut} * 2", f"{source}{cut} + {self.vector(dtype, 1)}{cut}", source + cut)
        self.write(level, f"{name} = {made}")
        if self.chance(30):  # an expression of an expression, or a view of one
            self.write(level, f"{name} = {self.pick(f'{name} + 1', f'{name}[::-1]')}")
        if self.chance(30):
            self.block(level, in_loop, 1)
        inner = level
        if self.chance(50):
            self.write(level, self.pick(f"if {self.condition()}:", "for _ in range(n):"))
            inner += 1
        self.write(inner, self.update(dtype, self.pick(source, source, f"{source}[::-1]")))
        if self.chance(20):
            self.write(inner, f"{name} += 1")
        self.write(self.pick(level, inner), f"{self.view(dtype)}[:len({name})] {self.pick('=', '+=')} {name}")

    def block(self, level, in_loop, most=3):
        for _ in range(1 + self.random.randrange(most)):
            self.budget -= 1
            if self.budget > 0 and level < 4 and self.chance(50):
                self.pick(self.branch, self.loop, self.hazard, self.hazard)(level, in_loop)
            else:
                self.write(level, self.simple())

    def branch(self, level, in_loop):
        self.write(level, f"if {self.condition()}:")
        self.block(level + 1, in_loop, 2)
        if self.chance(30):
            self.write(level + 1, self.pick(*["break", "continue"] * in_loop, f"return {self.result()}"))
        elif self.chance(50):
            self.write(level, "else:")
            self.block(level + 1, in_loop, 2)

    def loop(self, level, in_loop):
        k, dtype = f"k{next(self.names)}", self.dtype()
        header, first_line = self.pick(
            (f"{k} in range(n)", None),
            (f"{k} in {self.pick('range(2)', '(1, 0)')}", None),
            (f"{k}, c in enumerate({self.pick('m', 'w', 'm + w')})", None),
            (f"{k}, v in enumerate({self.vector(dtype, self.pick(0, 1))}[:3])", "s += float(v % 5)"),
        )
        self.write(level, f"for {header}:")
        self.counters.append(k)
        if first_line:
            self.write(level + 1, first_line)
        self.block(level + 1, True)
        self.counters.pop()

    def result(self):
        return self.pick("a", "b[::-1]", "a + b") if self.in_helper else "a, b, c, p, q, m, w, d.sum(), s"

    def program(self):
        helpers = "add_into, backwards, blend, bump, rotate, scramble, stacked, total"
        self.write(0, f"from support.array_programs import {helpers}")
        if self.chance(25):
            self.in_helper, self.has_helper, self.budget = True, True, 3
            self.write(0, "@loopax.kernel")
            self.write(0, f"def helper(x, y, t, n, i, {_VARIABLES}):")
            self.block(1, False, 2)
            self.write(1, f"return {self.result()}")
        self.in_helper, self.budget = False, self.pick(3, 5, 8)
        self.write(0, "def main(x, y, t, n, i):")
        self.write(1, "a, b, c, p, q = x.copy(), x[::-1] + 1, t[0] * 2, y.copy(), y + y[::-1]")
        self.write(1, "m, w, d, s = t.copy(), t + x, x[i:] + 1, np.float64(0)")
        self.pick(self.hazard, self.loop)(1, False)
        self.block(1, False, 4)
        self.write(1, f"return {self.result()}")
        return "\n".join(self.lines) + "\n"


@st.composite
def array_programs(draw):
    random = draw(st.randoms(use_true_random=True))
    writer = _Writer(random)
    text = Program(writer.program(), random.randrange(2**32))
    return ArrayProgram(text, (writer.first, writer.second), writer.size)
