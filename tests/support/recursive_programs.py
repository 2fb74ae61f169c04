"""Random programs with recursion, shared helpers and arrays of run-time length, for `main(x, n)`.

Arrays are passed, returned, swapped and viewed, so that most names may alias. Every array has at least three
elements. Integers decide all branches, so a program is smooth in `x`.
"""

import random

from support.programs import Program

ARRAYS, NUMBERS = ("a", "b", "c"), ("s", "t")

HELPER = """
def relax(u, rate):
    v = np.empty(len(u))
    for i in range(len(u)):
        v[i] = np.sin(u[i] + rate * u[i - 1]) + 0.1 * u[(2 * i) % len(u)]
    return v, v[0] * rate
"""


class _Writer:
    def __init__(self, seed):
        self.rng, self.lines, self.depth = random.Random(seed), [], 0
        self.pick, self.calls = self.rng.choice, 0
        # Static sizes take other paths through the compiler: registers, a pool, and shelves.
        self.size = self.pick(["3", "70", "3 + k % 4", "3 + k % 4"])
        self.functions = ["f", "g"][: self.pick([1, 1, 2])]

    def add(self, line):
        self.lines.append("    " * self.depth + line)

    def element(self):
        a = self.pick(ARRAYS)
        return f"{a}[{self.pick(['0', '-1', f'k % len({a})'])}]"

    def number(self):
        x, y = (self.pick([*NUMBERS, self.element(), self.element(), "seen[-1]", "shared"]) for _ in range(2))
        return self.pick(
            [f"np.sin({x} + {y})", f"np.tanh({x} * {y})", f"0.5 * {x} - 0.3 * {y}", f"x[k % 5] * np.cos({x})"]
        )

    def array(self):
        a = self.pick(ARRAYS)
        made = [
            a,
            a,
            f"{a}[::-1]",
            f"{a}.copy()",
            f"np.sin({a} + s)",
            f"np.full({self.size}, {self.number()})",
        ]
        return self.pick(made + [f"np.append({a}[:4], t)", f"{a}[-3:]"] * ("k" in self.size))

    def test(self):
        return self.pick(["k % 2", "k % 3 == 1", "n > 1", "len(seen) % 2", "(k + n) % 4 < 2"])

    def call(self, depth):
        self.calls -= 1
        args = f"{depth}, k + {self.rng.randrange(3)}, {self.number()}, {self.array()}, {self.array()}"
        self.add(f"{self.pick(NUMBERS)}, {self.pick(ARRAYS)} = {self.pick(self.functions)}({args})")

    def block(self, count, head=None, in_function=True):
        if head:
            self.add(head)
        self.depth += bool(head)
        for _ in range(count):
            self.statement(in_function)
        self.depth -= bool(head)

    def statement(self, in_function):
        roll, is_shallow = self.rng.random(), self.depth < 3 + in_function
        if roll < 0.2 and self.calls > 0:
            self.call("n - 1" if in_function else "n")
        elif roll < 0.3 and is_shallow:
            self.block(2, f"if {self.test()}:", in_function)
            if self.rng.random() < 0.4:
                self.block(1, "else:", in_function)
        elif roll < 0.38 and is_shallow:
            self.block(2, "for _ in range(k % 3):", in_function)
        elif roll < 0.42 and in_function:
            self.add(f"if {self.test()}:")
            self.add(f"    return {self.number()}, {self.array()}")
        else:
            a, b = self.rng.sample(ARRAYS, 2)
            simple = [
                f"{self.pick(NUMBERS)} = {self.number()}",
                f"{self.element()} = {self.number()}",
                f"{self.element()} += {self.number()}",
                f"{a} = {self.array()}",
                f"{a}, {b} = {b}, {a}",
                f"{a} *= np.cos({self.pick(NUMBERS)})",
                f"t = np.sin({a}.sum())",
                f"seen.append({self.number()})",
                f"shared = {self.number()}",
                "k += 1",
            ]
            self.add(self.pick(simple))

    def function(self, name):
        self.add(f"def {name}(n, k, s, a, b):")
        self.depth, self.calls = 2, 2
        self.add("nonlocal shared")
        self.add(f"t, c = s, np.full({self.size}, s)")
        self.add("if n <= 0:")
        self.add(f"    return {self.number()}, {self.array()}")
        self.block(2)
        self.call("n - 1")
        self.block(self.rng.randrange(2, 6))
        self.add(f"return {self.number()}, {self.array()}")
        self.depth = 1

    def main(self):
        self.add("def main(x, n):")
        self.depth = 1
        self.add("k, s, t, shared, seen = n, x[0], x[1], x[2], [x[3]]")
        self.add(
            f"a, b, c = (np.full({self.size}, x[4]), np.arange({self.size}) * s, np.ones({self.size}) * t)"
        )
        if self.size != "3" and self.rng.random() < 0.5:
            for k in range(13):
                self.add(
                    f"{self.pick(ARRAYS)}, {self.pick(NUMBERS)} = relax({self.pick(ARRAYS)} * 1, {k / 10})"
                )
                self.block(self.rng.randrange(2), in_function=False)
        else:
            for name in self.functions:
                self.function(name)
            self.calls = 2
            self.call("n")
        self.block(3, in_function=False)
        self.add("return s + t + shared + seen[-1] + sum(np.sin(z * 2).sum() + z[0] for z in (a, b, c))")


def recursive_program(seed):
    writer = _Writer(seed)
    writer.main()
    return Program(HELPER + "\n".join(writer.lines) + "\n", seed)
