"""Random loop nests whose iterations are independent, or would be but for one index or one statement."""

import random

import numpy as np

N, ROWS, COLUMNS = 40, 7, 9
HEADER = "import math\nimport numpy as np\nfrom loopax import prange\n"

_START = [
    "n, d, w = p[0], p[1], p[2]",
    "y, z, m, t = x.copy(), x * 0.5, g.copy(), x * 0.25",
    f"h = np.zeros({N}, np.int32)",
    "s, best, held, where, count, flag = 0.5, 0.75, 0.25, -1, 0, False",
]
_RESULTS = ["y", "z", "m", "h", "s", "best", "held", "where", "count", "flag"]


def arguments(rng):
    """Two float arrays, small indices with repeats, the starts of some rows, and three run-time integers."""
    starts = np.sort(rng.integers(0, N, 12))
    if rng.random() < 0.3:
        starts[rng.integers(12)] = rng.integers(N)
    p = [rng.integers(0, ROWS), rng.integers(-2, 8), rng.integers(0, 6)]
    integers = (np.array(x, np.int32) for x in (rng.integers(-2, 6, N), starts, p))
    return rng.normal(size=N), rng.normal(size=(ROWS, COLUMNS)), *integers


def source(name, seed):
    return _Writer(random.Random(seed)).function(name)


class _Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, lambda *options: rng.choice(options)
        self.counters = []
        self.usual = {}  # the subscript that most accesses to an array share

    def rarely(self, chance=0.15):
        return self.rng.random() < chance

    def function(self, name):
        idioms = self.sweep, self.packing, self.ragged, self.first_hit, self.stencils
        body = self.pick(*idioms)() if self.rarely(0.4) else self.loop()
        body += self.loop() if self.rarely() else []
        if self.rarely():
            swap = self.pick(
                "y, z = z, y", "y, z, t = z, t, y", "z = y", "z = y.copy()", "y, z = z, y.copy()"
            )
            body = [f"for _ in range({self.pick(2, 3, 'w')}):", *_indented([*body, swap])]
        results = ", ".join([*_RESULTS, *["t"] * self.rarely()])
        lines = [f"def {name}(x, g, at, starts, p):", *_indented([*_START, *body, f"return {results}"])]
        return "\n".join(lines) + "\n"

    def bounds(self):
        options = [
            "5",
            "6",
            "1, 6",
            "n",
            "1, n",
            "d, n",
            "w, 6",
            "5, -1, -1",
            "0, 7, 2",
            "n, 0, -1",
            "-3, 4",
            "d, n, 2",
        ]
        options += ["0, n, w + 1"]
        for i in self.counters[-1:]:
            options += [i, f"{i} + 1, 6", f"{i}, n", f"{i} + 1", f"starts[{i}], starts[{i} + 1]"]
        return self.pick(*options)

    def loop(self):
        i = "ijk"[len(self.counters)]
        head = f"for {i} in {self.pick('range', 'prange')}({self.bounds()}):"
        if not self.counters:
            self.usual = {}
        self.counters.append(i)
        body = [line for _ in range(self.pick(1, 1, 2, 2, 3)) for line in self.statement()]
        self.counters.pop()
        self.usual = {array: key for array, key in self.usual.items() if i not in key}
        return [head, *_indented(body)]

    def axis(self):
        i = self.pick(*self.counters)
        if not self.rarely(0.3):
            return i
        return self.pick(
            f"{i} + 1", f"{i} - 1", f"{i} - d", f"-{i}", "w", "0", f"at[{i}]", f"{i} // 2", f"{i} % 3"
        )

    def flat(self):
        i, j = self.counters[0], self.counters[-1]
        if not self.rarely(0.6):
            return i if i == j else self.pick(f"{i} * 6 + {j}", f"{i} * n + {j}", f"{j} * n + {i}", j)
        return self.pick(
            self.axis(),
            f"{i} + 20",
            f"2 * {j}",
            f"2 * {j} + 1",
            f"{i} + {j}",
            f"{i} * w",
            f"{i} + d",
            f"{i} * w + {j}",
            f"{i} * 5 + {j}",
            f"n - {j}",
            f"({i} + d) % 5",
            f"min({j}, 3)",
            f"{i} * (n + 1) + {j} + 1",
            f"{j} - {N}",
        )

    def element(self, array=None):
        array = array or self.pick("y", "y", "z", "m")
        if array not in self.usual or self.rarely(0.25):
            key = f"{self.axis()}, {self.axis()}" if array in "mg" else self.flat()
            self.usual.setdefault(array, key)
        else:
            key = self.usual[array]
        if array == "m" and self.rarely(0.1):
            return f"m.T[{key}]"
        return f"{self.pick(f'{array}[1:]', f'{array}[::-1]') if self.rarely(0.05) else array}[{key}]"

    def value(self):
        if self.rarely(0.04):
            return self.pick("s", "held", "best", "count", f"h[{self.axis()}]", f"t[{self.axis()}]")
        first = self.element(self.pick("x", "x", "g", None, None))
        costly = f"math.sin({first}) * math.cos({self.element('x')})"
        return self.pick(first, first, f"{first} * 0.5 + {self.element()}", costly)

    def condition(self):
        i, j = self.pick(*self.counters), self.pick(*self.counters, "w", "2", "d")
        return self.pick(
            f"{self.element('x')} > 0.1",
            f"at[{i}] > 1",
            f"{i} > {j}",
            f"{i} != {j}",
            f"{i} == {j}",
            f"{i} % 2 == 0",
        )

    def statement(self):
        kinds = [self.store] * 5 + [
            self.total,
            self.total,
            self.search,
            self.scatter,
            self.scratch,
            self.branch,
            self.rows,
        ]
        return self.pick(*kinds, *[self.loop] * (5 - 2 * len(self.counters)))()

    def store(self):
        return [f"{self.element()} {self.pick('=', '=', '+=', '-=')} {self.value()}"]

    def rows(self):
        i, j = self.axis(), self.axis()
        return [
            self.pick(
                f"m[{i}] = m[{j}] * 0.5",
                f"m[{i}, :w] += x[:w]",
                f"m[:, {i}] -= g[:, {j}]",
                f"{self.element()} = m[{i}].sum()",
            )
        ]

    def branch(self):
        head = f"if {self.condition()}:"
        if self.rarely():
            return [head, f"    {self.pick('continue', 'continue', 'break')}", *self.store()]
        return [head, *_indented(self.statement()), *(["else:", *_indented(self.store())] * self.rarely(0.3))]

    def total(self):
        v, i = self.value(), self.counters[-1]
        return self.pick(
            [f"s += {v}"],
            [f"s -= {v}"],
            [f"s *= 1.0 + 0.1 * math.sin({v})"],
            [f"s = {v} - s"],
            [f"held = {v}"],
            [f"count += at[{i}]"],
            [f"count = max(count, at[{i}])"],
            [f"where = {i}"],
            ["where = 3"],
            [f"flag = flag or {self.condition()}"],
            [f"flag = flag and {self.condition()}"],
            ["flag = True"],
            [f"z[count] = {v}", "count += 1"],
            ["count += 2", f"y[count] += {v}"],
            [f"count ^= at[{i}]"],
        )

    def search(self):
        v, i, beats = self.value(), self.counters[-1], self.pick("<", ">", "<", ">", "<=")
        also = self.pick("", "", f" and {self.condition()}")
        return self.pick(
            [f"best = {self.pick('min', 'max')}({self.pick(f'best, {v}', f'best, {v}', f'{v}, best')})"],
            [f"if {v} {beats} best{also}:", f"    best, where = {self.value() if self.rarely() else v}, {i}"],
            [f"if at[{i}] {beats} count{also}:", f"    count, held, flag = at[{i}], {v}, True"],
        )

    def scatter(self):
        v, k = self.value(), self.pick(f"at[{self.counters[-1]}]", self.axis())
        return self.pick(
            [f"h[{k}] += 1"],
            [f"z[{k}] += {v}"],
            [f"z[{k}] = min(z[{k}], {v})"],
            [f"h[{k}] = max(h[{k}], {self.counters[0]})"],
            [f"if {v} > z[{k}]:", f"    z[{k}] = {v}"],
            [f"m[{k}, {self.axis()}] -= {v}"],
        )

    def sweep(self):
        """Each cell reads some of its neighbours."""
        rows = self.pick("1, 18", "2, 19", "17, 0, -1", "1, n")
        columns = self.pick("2, 19", "2, 9", "18, 1, -1", "2, 3 * n", "2, 20", "0, 19", "2, 19, 2")
        cell = self.pick(*["u[i{}, j{}]"] * 4, "u[j{1}, i{0}]", "y[j{1}]", "u.ravel()[i * 17{} + j{}]")

        def near():
            return cell.format(self.pick("", "", "-1", "-1", "+1"), self.pick("", "-1", "-1", "+1", "-2"))

        own = cell.format("", "")
        value = self.pick(f"0.4 * ({near()} + {near()})", f"x[i + j] + min({near()}, {near()}, {near()})")
        before, also = self.pick(
            *[([], [])] * 3,
            (["u[i, 1] = x[i]"], []),
            (["left = x[i]"], [f"{own}, left = {own} + 0.3 * left, {own}"]),
            (["left = y[0]", "y[0] = i"], [f"left = 0.5 * left + {near()}", f"{own} += left"]),
            ([], [f"best = max(best, {own})"]),
            ([], [f"if {own} > best:", f"    best, where = {own}, 10 * i + j"]),
            ([], [f"count += {own} > 0"]),
            ([], [f"s += {own}"]),
            ([], [f"held = {own}"]),
            ([], [f"z[i] = 0.5 * z[i] + {own}", "t[j] -= 0.5 * z[i]"]),
        )
        inner = [f"for j in range({columns}):", *_indented([f"{own} = {value}", *also])]
        nest = [f"for i in range({rows}):", *_indented([*before, *inner])]
        return ["u = np.outer(x[:20], x[20:])", *nest, "z[:20] += u.sum(axis=0)"]

    def stencils(self):
        """Sweeps over whole grids, each of which may read the others' rows."""

        def window(rows):
            first, left = self.pick(0, 1, 1, 2, 3), self.pick(0, 1, 2)
            return f"{self.pick(*'uuvq')}[{first}:{first + rows}, {left}:{left + 6}]"

        def sweep():
            rows, (target, source, other) = self.pick(19, 19, 18, 17), self.rng.sample("uvq", 3)
            cell = f"{source}[i + {self.pick(0, 1, 3)}, j + {self.pick(0, 1)}]"
            term = self.pick(f"{other}[k, j] * {source}[i, k]", f"{source}[i + k, j]", f"{other}[j, k] * i")
            nest = self.pick(
                [f"{target}[i + 1, j] = 0.5 * ({cell} + {self.pick(other, target)}[i + 1, j])"],
                [f"for k in range({self.pick(3, 'w', 'n - 3')}):", f"    {target}[i, j] += 0.1 * {term}"],
            )
            columns = [f"for j in range({self.pick(7, 6, 'n')}):", *_indented(nest)]
            return self.pick(
                *[[f"{window(rows)} = 0.5 * ({window(rows)} + {window(rows)})"]] * 3,
                [f"{window(rows)} -= 0.5 * {window(rows)}"],
                [f"for i in range({rows}):", *_indented(columns)],
            )

        sweeps = [line for _ in range(self.pick(1, 2, 3, 4)) for line in sweep()]
        grids = ["u = np.outer(x[:22], x[22:30])", "v, q = np.sin(u), np.cos(u)", "for _ in range(w):"]
        return [*grids, *_indented(sweeps), "z[:22] += (u + 2 * v + 3 * q) @ x[:8]"]

    def packing(self):
        self.counters.append("i")
        v, test = self.element("x"), self.pick(self.condition(), "x[i] > 0", "x[i] > 0 and at[i] > 0")
        self.counters.pop()
        step = self.pick(*["count += 1"] * 4, "count += 2", "count -= 1", "count += at[i]", "count = i")
        store = self.pick(
            *[f"z[count] = {v}"] * 4, f"z[count + 1] = {v}", f"z[2 * count] = z[2 * count + 1] = {v}"
        )
        body = self.pick(
            *[[f"if {test}:", *_indented([store, step])]] * 3,
            [f"if {test}:", *_indented([step, store])],
            [store, f"if {test}:", f"    {step}"],
            [f"if {test}:", *_indented([store, step]), "else:", "    where += 1", "    h[where] = i"],
            [f"if {test}:", f"    {step}", "h[i] = count"],
            ["count += at[i]", "h[i] = count"],
            ["for j in range(2):", *_indented([f"if x[i + j] > 0 and {test}:", *_indented([store, step])])],
            [f"if {test} and count < w:", *_indented([store, step])],
        )
        return [f"for i in range({self.pick(16, 19, '1, 14', 'n', '18, 0, -1')}):", *_indented(body)]

    def ragged(self):
        ends = self.pick(
            *["starts[i], starts[i + 1]"] * 3,
            "starts[i], starts[i + 1] + 1",
            "starts[i] - d, starts[i + 1] - d",
            "starts[i], starts[i] + at[i]",
        )
        k = self.pick("k", "k", "k", "k - 1", "k + w")
        row = f"z[{ends.replace(', ', ':')}]"
        body = self.pick(
            [f"for k in range({ends}):", f"    z[k] = 0.5 * z[{k}] + x[i]"],
            ["u = 0.0", f"for k in range({ends}):", "    u = 0.5 * u + z[k]", f"    z[{k}] = u"],
            [f"for k in range({ends}):", "    z[k] *= 0.5", f"for k in range({ends}):", f"    z[{k}] += i"],
            [f"{row} = {row} * 0.5 + {row}.sum()"],
        )
        return [
            f"for i in {self.pick('range', 'prange')}({self.pick(11, 'n', '10, 0, -1')}):",
            *_indented(body),
        ]

    def first_hit(self):
        test = self.pick(
            "x[i] > 1", "x[i] > 0.5 and x[i + d] > 0", "at[i] == w", "z[at[i] * 8] > 0.5", "x[i] > s"
        )
        action = self.pick("where = i", "flag = True", "z[w] = x[i]", "s += x[i]", "count += 1")
        body = [f"if {test}:", *_indented([action, *["break"] * self.rarely(0.7)])]
        extra = self.pick([], [], ["held = x[i]"], ["if x[i] < -1:", "    best = 0.5 * best + x[i]"])
        body = self.pick([*extra, *body], [*body, *extra])
        return [f"for i in range({self.pick(N, N, 32, 'w, 37', 'n', '39, 2, -1')}):", *_indented(body)]

    def scratch(self):
        v, span = self.value(), self.pick("5", "n", "1, 5", "w", "4, -1, -1", "0, 6, 2")
        fill = self.pick(
            [f"for q in range({span}):", f"    t[q] = {v} + q"],
            [
                f"t[{self.pick(0, 0, 0, 1)}] = {v}",
                f"for q in range(1, {self.pick(5, 'n')}):",
                "    t[q] = 0.5 * t[q - 1] + x[q]",
            ],
            [f"t[:{self.pick('', 5, 'n')}] = {v}"],
            [
                f"for q in range({span}):",
                "    for r in range(3):",
                f"        t[{self.pick(3, 3, 4)} * q + r] = {v} + r",
            ],
            [f"for q in range({span}):", f"    if {self.condition()}:", f"        t[q] = {v}"],
        )
        key = self.pick("q", "q", "q", "q + 1", "3 * q + 2")
        return [
            *fill,
            f"for q in range({self.pick(span, span, '5', 'n')}):",
            f"    {self.element()} += t[{key}]",
        ]


def _indented(lines):
    return [f"    {line}" for line in lines]
