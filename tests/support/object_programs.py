"""Random programs as Python programmers write them, with no thought for what a kernel can compile.

Every number is a small whole float, so any order of operations gives the same result. Only the comparisons of
a value with itself take numbers that round.
"""

import random

from support.programs import Program

HEADER = """
import collections, dataclasses, functools, heapq
from typing import NamedTuple

class Tally:
    bonus = 1.0

    def __init__(self, level):
        self.level, self.hits, self.bins = level, 0, np.zeros(3)

    def hit(self, v):
        if v > 1:
            self.hits += 1
            self.bins[self.hits % 3] += v
        self.level = (self.level + v) % 7
        return self.level

    @property
    def half(self):
        return self.level // 2 + self.bonus

    @half.setter
    def half(self, v):
        self.level = v % 5

    def __iadd__(self, v):
        self.bonus = v % 3
        return self

class Twice(Tally):
    def hit(self, v):
        return super().hit(v) + super().hit(1.0)

@dataclasses.dataclass
class Box:
    inner: Tally
    weight: float = 2.0

@dataclasses.dataclass(order=True)
class Vec:
    x: float
    y: float

    def __add__(self, other):
        return Vec((self.x + other.y) % 5, other.x)

class Span(NamedTuple):
    low: float
    high: float

    def __add__(self, other):
        return Span(other.low, (self.high - other.high) % 4)

def counter(start):
    def step(v):
        nonlocal start
        start = (start + v) % 6
        return start
    return step, lambda: start

def larger(p, q):
    if p.level > q.level:
        return p
    return q

def made(v):
    if v > 2:
        return Tally(v)
    t = Tally(1.0)
    t.hit(v)
    return t

def push(items, v):
    items.append(v)

def around(v):
    for step in (-1.0, 1.0):
        if v + step > 0:
            yield v + step

def first_above(row, level):
    for v in row:
        if v > level:
            return v
    return None

class Link:
    def __init__(self, value, rest=None):
        self.value, self.rest = value, rest

def chain(link):
    for _ in range(4):
        if link is None:
            return
        yield link.value
        link = link.rest

def score(a, b):
    return a * b + 0.3 * a
"""

# What a program may declare, with its share of the result, its numbers and its statements. `$` is any number.
FEATURES = [
    (
        "p, q = Tally($), Tally($)",
        "p.level, q.hits, q.bins.sum()",
        ["p.level", "q.half", "p.hit($)", "q.hit($)", "p.hits", "p.bins[1]"],
        [
            "p.hit($)",
            "q.level = $",
            "p.half = $",
            "q += $",
            "p.bins = p.bins + $",
            "q.bins *= 2",
            "p = Tally($)",
        ],
    ),
    (
        "r, s = Tally($), made($)",
        "r.level, r.bins[0]",
        ["r.level", "s.level", "(r is s) * 1.0", "larger(r, s).half"],
        [
            "r, s = s, r",
            "r = s",
            "s = made($)",
            "r = larger(r, s)",
            "r.hit($)",
            "s.level = $",
            "r = Tally(s.level)",
        ],
    ),
    (
        "t = Twice($); box = Box(t); pour = t.hit; later = functools.partial(Tally.hit, t)",
        "t.level, box.inner.level, box.weight",
        ["box.inner.half", "pour($)", "later($)", "t.hits"],
        [
            "box.weight = $",
            "box.inner.hit($)",
            "t.level = $",
            "box.inner = Twice($)",
            "box = Box(t, $)",
            "t = box.inner",
        ],
    ),
    (
        "u, w, span = Vec($, $), Vec(1.0, 2.0), Span($, $)",
        "u.x, w.y, span.high",
        [
            "u.x",
            "(u + w).x",
            "(u < w) * 1.0",
            "(u == w) * 1.0",
            "(span + span).high",
            "(span < (2.0, 1.0)) * 1.0",
        ],
        ["u = u + w", "w += u", "u, w = w, u", "span += Span($, $)", "u = dataclasses.replace(w, y=$)"],
    ),
    ("step, peek = counter($)", "peek()", ["step($)", "peek()"], ["step($)", "step, peek = counter($)"]),
    (
        "items = [$]; other = items",
        "len(items), sum(other)",
        ["items[-1]", "len(other)", "max(items)", "sorted(other)[0]"],
        ["items.append($)", "push(other, $)", "items[0] = $", "other = [$, $]", "heapq.heappush(items, $)"],
    ),
    (
        "table = {'a': $, 'b': $}; view = table",
        "*table.values(), view['a']",
        ["table['a']", "view.get('b', 0.0)", "len(table)"],
        ["table['a'] = $", "view['b'] += $", "table = {'a': $, 'b': 0.0}"],
    ),
    (
        "counts, seen = {}, set()",
        "len(seen), sum(k * v for k, v in enumerate(counts.values()))",
        ["counts.get(int($) % 4, 0.0)", "(int($) in seen) * 1.0", "len(counts)"],
        ["counts[int($) % 4] = $", "seen.add(int($))", "seen.discard(int($))", "counts.pop(int($) % 4, 0.0)"],
    ),
    (
        "window = collections.deque([0.0], maxlen=3)",
        "len(window), sum(window)",
        ["window[0]", "max(window)"],
        ["window.append($)", "window.appendleft($)"],
    ),
    (
        "best = None",
        "-1.0 if best is None else best",
        ["(best or 0.0)", "sum(around($))", "(first_above(row, $) is None) * 1.0"],
        ["best = first_above(row, $)", "best = $", "best = None"],
    ),
    (
        "rows = [[$], [$, $]]; one = rows[0]",
        "len(rows), sum(len(r) * sum(r) for r in rows), one[-1]",
        ["rows[n % 2][-1]", "len(one)", "sum(rows[-1])", "(one == rows[1]) * 1.0", "one[:n + 1][-1]"],
        [
            "rows[n % 2].append($)",
            "one[0] = $",
            "one = rows[int($) % 2]",
            "rows.append([$])",
            "rows[1] = one",
            "rows.reverse()",
            "one = one[::-1] + [$]",
            "one.sort()",
            "rows[0] = [v % 3 for v in one]",
        ],
    ),
    (
        "h = np.full(2, $); frames = [np.ones(2), np.full(2, $)]; g = np.zeros(2)",
        "len(frames), sum(frames)[0], h[0], g[1]",
        ["frames[n % 2][1]", "h[1]", "g[0]"],
        [
            "frames.append(h)",
            "frames.append(h + $)",
            "frames[n % 2] += $",
            "frames[n % 2][0] = $",
            "frames[n % 2] = g + 1",
            "g = frames[-1]",
            "g = frames[n % 2].copy()",
            "g[1] = $",
            "h += 1",
            "h = h + 1",
            "frames[0], frames[n % 2] = frames[n % 2], frames[0]",
        ],
    ),
    (
        "crowd = [Tally($) for _ in range(2)]; me = Tally($)",
        "len(crowd), sum(c.level + c.bins[1] for c in crowd), me.level, me.hits",
        ["crowd[n % 2].hit($)", "me.half", "(me in crowd) * 1.0", "max(crowd, key=lambda c: c.level).hits"],
        [
            "crowd.append(me)",
            "crowd.append(made($))",
            "me = crowd[int($) % 2]",
            "me = Tally($)",
            "me.hit($)",
            "crowd[-1].half = $",
            "crowd.sort(key=lambda c: -c.level)",
            "[c.hit(2.0) for c in crowd]",
        ],
    ),
    (
        "head = Link($); tail = head",
        "sum(chain(head)), tail.value",
        ["head.value", "sum(chain(tail.rest))", "(head.rest is tail) * 1.0"],
        [
            "head = Link($, head)",
            "tail.rest = Link($)",
            "tail = tail.rest or head",
            "tail.value = $",
            "head.rest = None",
        ],
    ),
    (
        "z = noise * 0.7; y = z + noise[::-1] * noise",
        "(y == y.max()).sum(), (z - z[3] == 0).sum()",
        ["(y[n] == y).sum()", "(score(y[n], z[n]) == score(y, z)).sum()", "(y[2:] - y[2:].min() == 0).sum()"],
        ["y = y * 0.9 + z", "z = z * z", "y += z * 0.1"],
    ),
]


class _Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.features = self.rng.sample(FEATURES, self.rng.choice([1, 2, 2, 3]))
        self.result = f"return ({', '.join(feature[1] for feature in self.features)}, a, b)"

    def filled(self, text, depth=0):
        while "$" in text:
            text = text.replace("$", self.number(depth + 1), 1)
        return text

    def number(self, depth):
        rng = self.rng
        if depth > 2 or rng.random() < 0.45:
            return rng.choice(["a", "b", "row[n]", "row[0]", "2.0", "3.0", "(n + 0.0)"])
        if rng.random() < 0.3:
            return self.filled(rng.choice(["(($ + $) % 5)", "($ if $ > 1 else $)", "min($, $)"]), depth)
        return self.filled(f"({rng.choice(rng.choice(self.features)[2])} % 9.0)", depth)

    def block(self, depth, in_loop):
        rng, lines = self.rng, []
        for _ in range(rng.randint(1, 3) + 2 * (depth == 0)):
            kind = rng.random() if depth < 3 else 1
            if kind < 0.18:
                header = rng.choice(["for _ in range(n):", "for a in row[:3]:", "for b in (1.0, 2.0):"])
                lines += [header, *indented(self.block(depth + 1, True))]
            elif kind < 0.36:
                lines += [self.filled("if $ > $:"), *indented(self.block(depth + 1, in_loop))]
                lines += ["else:", *indented(self.block(depth + 1, in_loop))] * (rng.random() < 0.4)
            elif kind < 0.44:
                exit_ = rng.choice(["break", "continue", self.result]) if in_loop else self.result
                lines += [self.filled("if $ > 3:"), f"    {exit_}"]
            else:
                choices = rng.choice(self.features)[3] if rng.random() < 0.75 else ["a = $", "b = $"]
                lines.append(self.filled(rng.choice(choices)))
        return lines


def indented(lines):
    return [f"    {line}" for line in lines]


def object_program(seed):
    """Its `main(row, noise, n)` takes six whole floats, forty others, and an index."""
    writer = _Writer(seed)
    start = ["a, b = row[1], row[2]", *(writer.filled(feature[0], 9) for feature in writer.features)]
    body = indented([*start, *writer.block(0, False), writer.result])
    return Program("\n".join([HEADER, "def main(row, noise, n):", *body, ""]), seed)
