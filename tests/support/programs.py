"""A Hypothesis strategy for random kernels, which plain Python can run too.

An `exact` program rounds in compiled code just as it does in Python, so results must be equal. It never
adds a product, which might fuse, and it mixes dtypes only where NumPy and JAX agree. The other kind is
in float64 and piecewise smooth, for derivatives.
"""

import contextlib
import itertools
import linecache
import math
import os
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import loopax
from loopax._src.base import settings
from support import backends

SMALL, LARGE, ROWS = 3, 20, 4
_INTS = ["int8", "uint8", "int16", "int32", "int64"]
_numbers = itertools.count()


class Program(NamedTuple):
    source: str
    seed: int

    def __repr__(self):
        return f"Program(seed={self.seed}, source='''\n{self.source}''')"

    def load(self, **options):
        """The kernel `main`."""
        name = f"<random kernel {next(_numbers)}>"
        linecache.cache[name] = (0, None, self.source.splitlines(keepends=True), name)
        scope = {"__name__": "program", "np": np, "math": math, "itertools": itertools, "loopax": loopax}
        exec(compile(self.source, name, "exec"), scope)
        return loopax.kernel(scope["main"], **options)

    def arguments(self, items, exact):
        """Of `main(x, y, n, m, row, table)`. Only `table` is meant to be shared."""
        rng = np.random.default_rng(self.seed)
        x, y = rng.uniform(-2, 2, (2, items))
        n, m = rng.integers(-3, 7, (2, items))
        row, table = rng.uniform(-2, 2, (items, LARGE)), rng.uniform(-2, 2, (ROWS, SMALL))
        return x.astype(np.float32 if exact else np.float64), y, n.astype(np.int32), m, row, table


def drawing(count, strategy):
    """LOOPAX_PROGRAMS sets how many programs the test draws, and LOOPAX_SEED which ones."""

    def decorate(test):
        limits = hypothesis_settings(
            max_examples=int(os.environ.get("LOOPAX_PROGRAMS", count)),
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        return seed(int(os.environ.get("LOOPAX_SEED", 0)))(limits(given(program=strategy)(test)))

    return decorate


def running_on(name, **changes):
    """A long run leaves out the IR verifier, which takes a third of the time."""
    stack = contextlib.ExitStack()
    stack.enter_context(backends.use(name))
    stack.enter_context(settings.override(verify="LOOPAX_PROGRAMS" not in os.environ, **changes))
    return stack


class Choices:
    """What a writer of random programs starts from."""

    def __init__(self, random):
        self.random, self.lines = random, []

    def pick(self, *options):
        return options[self.random.randrange(len(options))]

    def chance(self, percent):
        return self.random.randrange(100) >= 100 - percent

    def write(self, level, text):
        self.lines.append("    " * level + text)


class _Writer(Choices):
    def __init__(self, random, exact):
        super().__init__(random)
        self.exact, self.names, self.budget = exact, itertools.count(), 0
        self.floats = {"f": self.pick("float32", "float64") if exact else "float64", "g": "float64"}
        self.ints = (
            {"p": self.pick(*_INTS), "q": self.pick(*_INTS)} if exact else {"p": "int32", "q": "int64"}
        )
        self.arrays = {SMALL: ["a", "b"], LARGE: ["u", "v"]}
        self.counters = []  # Python integers, in [-3, 20]
        self.in_helper = True

    # Expressions

    def index(self, size, depth):
        kinds = [lambda: str(self.random.randrange(-size, size)), lambda: f"{self.int(depth)} % {size}"]
        if self.counters:
            kinds += [lambda: f"({self.pick(*self.counters)} + {self.pick(0, 1, 2)}) % {size}"] * 2
            if self.exact and self.chance(20):  # which may be out of range
                return f"{self.pick(*self.counters)} - {self.pick(0, 1, 2)}"
        return self.pick(*kinds)()

    def element(self, depth, arrays=()):
        size = self.pick(SMALL, LARGE)
        return f"{self.pick(*self.arrays[size], *dict(arrays).get(size, []))}[{self.index(size, depth)}]"

    def int(self, depth):
        if depth <= 0:
            return self.pick(*self.ints, "n", "m")
        x, y = (lambda: self.int(depth - 1)), (lambda: self.int(self.pick(0, depth - 1)))
        return self.pick(
            x,
            lambda: f"({x()} {self.pick(*'+-*&|^')} {y()})",
            lambda: f"({x()} {self.pick('+', '-', '*', '//', '%')} {self.pick(1, 2, 3, 7)})",
            lambda: f"({x()} {self.pick('//', '%')} ({y()} | {int(not (self.exact and self.chance(30)))}))",
            lambda: f"({x()} {self.pick('<<', '>>')} {self.pick(0, 1, 3)})",
            lambda: f"{self.pick('abs', '-', '~')}({x()})",
            lambda: f"{self.pick('min', 'max')}(np.int32({x()}), np.int32({y()}))",
            lambda: f"np.{self.pick(*_INTS)}({x()})",
            lambda: f"np.int32(math.floor(max(min(50.0, {self.float(depth - 1)} + 0.37), -50.0)))",
            lambda: f"(np.int32({x()}) + {self.pick(*self.counters, 'count')})",
        )()

    def float(self, depth):
        if depth <= 0:
            return self.pick(*self.floats, *self.floats, "x", "y")
        x, y = (lambda: self.float(depth - 1)), (lambda: self.float(self.pick(0, depth - 1)))
        shared = [
            x,
            lambda: self.element(depth - 1, {LARGE: ["row"]}),
            lambda: f"table[{self.index(ROWS, depth - 1)}, {self.index(SMALL, 0)}]",
            lambda: f"({x()} {self.pick('+', '-')} {y()})",
            lambda: f"({x()} * {self.pick(0.5, -0.25)} + {self.pick(0.75, -1.5, y())})",
            lambda: f"({x()} / (1.5 + abs({y()} + 0.125)))",
            lambda: f"{self.pick('min', 'max')}(np.float64({x()}), np.float64({y()}) + 0.125)",
            lambda: f"(np.float64({x()}) if {self.bool(depth - 1)} else np.float64({y()}))",
            lambda: f"np.{self.floats['f']}({self.int(depth - 1)} % 5)",
        ]
        exact = [
            lambda: f"np.clip({x()} * {y()}, -8.0, 8.0)",
            lambda: f"np.sqrt(abs({x()}))",
            lambda: f"np.float32({x()})",
            lambda: f"np.{self.pick('floor', 'rint', 'sign')}({x()})",
        ]
        smooth = [
            lambda: f"({x()} * {y()} * 0.25)",
            lambda: f"({x()} * {y()} * 0.25)",
            lambda: f"math.{self.pick('tanh', 'tanh', 'atan')}({x()})",
            lambda: f"math.sqrt(1.0 + {x()} ** 2)",
        ]
        return self.pick(*shared, *(exact if self.exact else smooth))()

    def bool(self, depth):
        order = self.pick("<", "<=", ">", ">=")
        simple = [
            lambda: f"{self.float(depth)} {order} {self.float(0)} + {self.pick(0.3125, -0.6875)}",
            lambda: f"{self.int(depth)} {self.pick(order, '==', '!=')} {self.pick(self.int(0), 0, 2, 300)}",
            lambda: f"{self.pick(*self.counters, 'count')} {self.pick(order, '==')} {self.pick('n', 1, 2)}",
            lambda: f"0 <= {self.pick('n', 'm')} < {self.pick(3, 'p')}",
        ]
        if depth > 0 and self.chance(30):
            x, y = self.bool(depth - 1), self.bool(depth - 1)
            return f"{self.pick('', 'not ')}({x} {self.pick('and', 'or')} {y})"
        return self.pick(*simple)()

    def result(self):
        if self.in_helper:
            return f"np.float64({self.float(1)})"
        return f"f, g, p, count, {self.pick('a', 'b')}, {self.pick('u', 'v')}{', before' * self.keeps_copy}"

    # Statements

    def block(self, level, in_loop, most=3):
        for _ in range(1 + self.random.randrange(most)):
            self.budget -= 1
            if self.budget > 0 and level < 5 and self.chance(50):
                self.pick(self.branch, self.branch, self.loop, self.loop, self.loop)(level, in_loop)
            else:
                self.write(level, self.simple())

    def simple(self):
        size = self.pick(SMALL, LARGE)
        one, two = self.random.sample(self.arrays[size], 2)
        f, p = self.pick(*self.floats), self.pick(*self.ints)
        kinds = [
            lambda: f"{f} = np.{self.floats[f]}({self.float(2)})",
            lambda: f"{f} += np.{self.floats[f]}({self.float(2)}) * 0.25",
            lambda: f"{p} = np.{self.ints[p]}({self.int(2)})",
            lambda: "count += 1",
            lambda: f"{self.element(1)} = {self.float(2)}",
            lambda: f"{self.element(1)} {self.pick('+=', '-=')} {self.float(1)} * 0.5",
            lambda: self.pick(
                f"{one}, {two} = {two}, {one}",
                f"{one} = {two}",
                f"{one} = {two}.copy()",
                f"{one} = {one} * 0.5 + {two} * 0.25",
                f"{one} -= {two} * 0.5",
                f"{one} = {two}[::-1]",
                f"{one}[1:] = {two}[:-1]",
                f"{one} = np.zeros({size})",
                f"{one} = {one} if {self.bool(0)} else {two}",
                f"{self.pick('a', 'b')} = {self.pick('u', 'v')}[2:5]",
            ),
        ]
        if self.calls_helper and not self.in_helper:
            kinds += [
                lambda: f"g = helper(x, y, n, m, row, table, f, g, p, q, {self.pick('a, b', 'b, b')}, v, u)"
            ]
        if self.exact and self.chance(10):  # a variable that may be unset
            return self.pick(f"late = np.float64({self.float(1)})", f"g = late if {self.bool(0)} else g")
        if self.chance(5):
            return f"count += 1 if {self.bool(0)} and (g := np.float64({self.float(1)})) > 0.3125 else 2"
        if self.exact and self.chance(10):
            return f"assert {self.bool(0)} or {self.bool(0)} or n != 3"
        return self.pick(*kinds, kinds[-1])()

    def branch(self, level, in_loop):
        if self.chance(10):
            self.write(level, f"match {self.int(0)} % 4:")
            for pattern in (self.pick("0", "0 | 3"), self.pick("1", "_", f"2 if {self.bool(0)}")):
                self.write(level + 1, f"case {pattern}:")
                self.block(level + 2, in_loop, 1)
            return
        self.write(level, f"if {self.bool(1)}:")
        if self.chance(55):
            if self.chance(40):
                self.block(level + 1, in_loop, 1)
            exits = ["break", "break", "continue"] if in_loop else []
            self.write(level + 1, self.pick(*exits, f"return {self.result()}"))
            return
        self.block(level + 1, in_loop)
        if self.chance(50):
            self.write(level, self.pick("else:", f"elif {self.bool(0)}:"))
            self.block(level + 1, in_loop, 2)

    def loop(self, level, in_loop):
        i, bound = f"i{next(self.names)}", self.pick("n", "m", "p % 5", *self.counters[-1:])
        longest = LARGE if level < 2 else 5
        if self.chance(30):
            self.write(level, f"{i} = 0")
            self.write(level, f"while {i} < {self.pick(bound, 5)} and {self.pick('True', self.bool(0))}:")
            self.write(level + 1, f"{i} += 1")
        else:
            ranges = [f"{self.pick(2, 3, longest)}", bound, "n, m", f"{bound}, -1, -1", "-2, int(m), 2"]
            header = self.pick(
                *(f"{i} in range({arguments})" for arguments in ranges),
                f"{i} in reversed(range({bound}))",
                f"{i} in (2, 0)",
                f"{i} in (range({bound}) if {self.bool(0)} else range(3, n, -1))",
                f"{i}, g in itertools.product(range({bound}), {self.pick('a', 'table[1]')})",
                f"{i}, g in enumerate({self.pick('a', 'table[1]')})",
            )
            self.write(level, f"for {header}:")
        self.counters.append(i)
        self.block(level + 1, True)
        self.counters.pop()
        if self.chance(15):
            self.write(level, "else:")
            self.block(level + 1, in_loop, 1)

    def program(self):
        self.calls_helper, self.keeps_copy = self.chance(15), self.chance(20)
        if self.calls_helper:
            self.write(0, "@loopax.kernel")
            self.write(0, "def helper(x, y, n, m, row, table, f, g, p, q, a, b, u, v):")
            self.write(1, "count = 0")
            self.write(1, "if n > 0: late = y")
            self.budget = 4
            self.block(1, False, 2)
            self.write(1, f"return {self.result()}")
        self.in_helper, self.budget = False, self.pick(3, 5, 8, 12)
        self.write(0, "def main(x, y, n, m, row, table):")
        self.write(1, f"f, g, count = np.{self.floats['f']}(x), y, 0")
        self.write(1, f"p, q = np.{self.ints['p']}(n), np.{self.ints['q']}(m)")
        self.write(1, f"a, b, u, v = table[0].copy(), row[:{SMALL}].copy(), row.copy(), np.zeros({LARGE})")
        self.write(1, "if n > 0: late = y")
        if self.keeps_copy:
            self.write(1, "before = u.copy()")
        self.loop(1, False)
        self.block(1, False)
        self.write(1, f"return {self.result()}")
        return "\n".join(self.lines) + "\n"


@st.composite
def programs(draw, exact):
    random = draw(st.randoms(use_true_random=True))
    return Program(_Writer(random, exact).program(), random.randrange(2**32))
