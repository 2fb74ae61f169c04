"""Random programs on integers near 2**31 and 2**63, and what plain Python makes of them."""

import ast
import operator

import numpy as np

NAMES = ("a", "b", "c")
_SMALL = (0, 1, 2, 3, 7, 31, 255, 1000, 48271)
_NEAR_31 = (46341, 2**16, 2**31 - 2, 2**31 - 1, 2**31, 2**32 - 1, 2**32)
_NEAR_63 = (3037000500, 2**53 + 1, 2**62, 6364136223846793005, 2**63 - 2, 2**63 - 1)
_UNSIGNED = (2**63, 14695981039346656037, 2**64 - 1)
_RING = ("+", "-", "*", "&", "|", "^")


def inputs(rng, count, natural=False):
    """Rows of three integers, each as its upper and lower half, then three int32 and three uint8."""

    def number():
        x = rng.choice(rng.choice([_SMALL, _SMALL, _SMALL, _NEAR_31, _NEAR_31, _NEAR_63]))
        return x if natural or rng.random() < 0.7 else -x - rng.randrange(2)

    def rows(item, dtype):
        return np.array([[item() for _ in range(3)] for _ in range(count)], dtype)

    whole = rows(number, np.int64)
    words = rows(lambda: min(max(number(), -(2**31)), 2**31 - 1), np.int32)
    return (
        (whole >> 32).astype(np.int32),
        whole.astype(np.uint32),
        words,
        rows(lambda: number() % 256, np.uint8),
    )


class Writer:
    """With `unsigned`, a program has masks and literals of 64 bits."""

    def __init__(self, rng, unsigned):
        self.rng, self.unsigned = rng, unsigned
        self.names = list(NAMES)

    def literal(self):
        pools = [_SMALL] * 5 + [_NEAR_31] * 2 + [_NEAR_63] + [_UNSIGNED] * self.unsigned
        x = self.rng.choice(self.rng.choice(pools))
        return f"({-x})" if x < 2**63 and self.rng.random() < 0.15 else str(x)

    def operand(self, depth):
        return self.literal() if self.rng.random() < 0.4 else self.value(depth)

    def value(self, depth):
        """An expression that is known only at run time."""
        rng = self.rng
        if depth <= 0 or rng.random() < 0.15:
            return rng.choice(self.names * 4 + [f"int({name}[{rng.randrange(3)}])" for name in ("w", "u")])
        x, y, k = self.value(depth - 1), self.operand(depth - 1), rng.randrange(3)
        one, two = rng.sample([x, y], 2)
        masks = ["& 255", "& 0xFFFFFFFF", "% 2**32", "% 2**63", "& (2**31 - 1)"]
        masks += ["& (2**64 - 1)", "% 2**64"] * 3 * self.unsigned
        forms = [
            *[f"({one} {rng.choice(_RING)} {two})"] * 6,
            *[f"(({one} {rng.choice('+-**')} {two}) {rng.choice(masks)})"] * 4,
            *[f"({one} {rng.choice(['//', '%'])} {two})"] * 2,
            f"({x} % {rng.choice([10, 1009, 2**31 - 1, 2**61 - 1])})",
            f"({x} {rng.choice(['<<', '>>', '>>'])} {rng.choice([1, 5, 31, 32, 33, 63, 64])})",
            f"({one} {rng.choice(['<<', '>>'])} ({two} % 70 - {rng.choice([0, 0, 0, 1])}))",
            f"({x} ** {rng.choice([2, 3, f'({y} & 3)'])})",
            f"{rng.choice(['-', '~', 'abs'])}({x})",
            f"{rng.choice(['min', 'max'])}({one}, {two})",
            f"({one} if {self.condition(depth - 1)} else {two})",
            f"({x} + ({self.condition(depth - 1)}))",
            f"int({x} {rng.choice('+-*^')} w[{k}])",
            f"int({x} % (w[{k}] | 1))",
            f"int(({x} % {rng.choice([200, 256, 300])}) {rng.choice('+-*^')} u[{k}])",
            f"int({x} {rng.choice('+-*')} np.int64(w[{k}]))",
        ]
        return rng.choice(forms)

    def condition(self, depth):
        floats = ["0.5", "2147483647.0", "16777217.0", "9007199254740992.0", "9223372036854775808.0"]
        other = self.rng.choice(floats) if self.rng.random() < 0.15 else self.operand(depth)
        return f"{self.value(depth)} {self.rng.choice(['<', '<=', '>', '>=', '==', '!='])} {other}"

    def block(self, depth, in_loop=False):
        lines = [line for _ in range(self.rng.randint(1, 2)) for line in self.statement(depth, in_loop)]
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        rng, name = self.rng, self.rng.choice(NAMES)
        kind = rng.choice(
            ["set", "step", "total"] + ["if", "for", "for", "while"] * (depth > 0) + ["exit"] * in_loop
        )
        if kind == "set":
            return [f"{name} = {self.value(2)}"]
        if kind == "step":
            return [f"{name} {rng.choice('++--*^')}= {self.operand(1)}"]
        if kind == "total":
            return [f"total {rng.choice('++-')}= {self.operand(1)}"]
        if kind == "exit":
            return [f"if {self.condition(1)}:", f"    {rng.choice(['break', 'continue'])}"]
        if kind == "if":
            lines = [f"if {self.condition(1)}:", *self.block(depth - 1, in_loop)]
            return lines + (["else:", *self.block(depth - 1, in_loop)] if rng.random() < 0.4 else [])
        counter, start = f"i{depth}", self.literal() if rng.random() < 0.5 else self.value(0)
        if kind == "for":
            start = start if start[0].isalpha() and not self.unsigned else f"{start} % 2**31"
            bounds = [3, 20, f"{name} % 4", f"{start}, {start} + 3", f"{start}, {start} - 5, -2"]
            head = [f"for {counter} in range({rng.choice(bounds)}):"]
        else:
            head = [f"{counter} = 0", f"while {counter} < 3 and {self.condition(0)}:", f"    {counter} += 1"]
        self.names.append(counter)
        lines = head + self.block(depth - 1, True)
        self.names.pop()
        return lines

    def source(self):
        lines = [f"{name} = int(high[{k}]) * 2**32 + int(low[{k}])" for k, name in enumerate(NAMES)]
        lines += ["total = 0", *(line for _ in range(2) for line in self.statement(2, False))]
        lines += ["return 1.0, [(x >> 48, x >> 24 & 0xFFFFFF, x & 0xFFFFFF) for x in (a, b, c, total)]"]
        return "\n    ".join(["def program(high, low, w, u):", *lines]) + "\n"


def _is_literal(node):
    return not any(isinstance(x, ast.Name) for x in ast.walk(node))


class _Past(int):
    """A number whose making has passed 64 bits, with no mask since."""


class Reference(ast.NodeTransformer):
    """Runs a program in Python. It notes whether a number that has passed 64 bits was kept or read."""

    def __init__(self, source):
        tree = ast.fix_missing_locations(self.visit(ast.parse(source)))
        scope = {"np": np, "apply": self._apply, "read": self._read}
        exec(compile(tree, "<program>", "exec"), scope)
        self._program = scope["program"]

    def __call__(self, *args):
        """The result, or None if Python raises."""
        self.has_passed = self.has_negatives = False
        try:
            with np.errstate(all="ignore"):
                return self._program(*args)
        except (ArithmeticError, ValueError):
            return None

    def _read(self, x):
        self.has_passed |= isinstance(x, _Past)
        self.has_negatives |= x < 0
        return int(x) if isinstance(x, _Past) else x

    def _apply(self, name, is_literal, *xs):
        if max(abs(int(x)) for x in xs) >> 4000:
            raise OverflowError
        is_pythons = all(isinstance(x, int) for x in xs)
        is_ring = name in ("add", "sub", "mul", "and_", "or_", "xor", "neg", "invert", "lshift", "pow")
        is_mask = is_literal and name in ("and_", "mod") and xs[1] > 0
        is_mask = is_mask and (xs[1] + (name == "and_")).bit_count() == 1
        wraps = [
            is_pythons and (is_ring or is_mask) and not (k and name in ("lshift", "pow")) for k in (0, 1)
        ]
        plain = [int(x) if ok else self._read(x) for x, ok in zip(xs, wraps, strict=False)]
        result = getattr(operator, name)(*(int(x) if isinstance(x, int) else x for x in plain))
        self.has_negatives |= min(result, *plain) < 0
        if not is_pythons or is_mask:
            return result
        is_past = not -(2**63) <= result < 2**63 and name not in ("and_", "or_", "xor", "rshift", "mod")
        return _Past(result) if is_past or (is_ring and _Past in map(type, xs)) else result

    def _call(self, function, *args):
        return ast.Call(ast.Name(function, ast.Load()), list(args), [])

    def _operator(self, op, *nodes):
        names = {"Mult": "mul", "BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "USub": "neg"}
        name = names.get(type(op).__name__, type(op).__name__.lower())
        return self._call(
            "apply", ast.Constant(name), ast.Constant(_is_literal(nodes[-1])), *map(self.visit, nodes)
        )

    def visit_BinOp(self, node):
        if _is_literal(node):
            return node  # it is computed at trace time, with any number of bits
        return self._operator(node.op, node.left, node.right)

    def visit_UnaryOp(self, node):
        return self._operator(node.op, node.operand)

    def visit_AugAssign(self, node):
        value = self._operator(node.op, ast.Name(node.target.id, ast.Load()), node.value)
        return ast.Assign([node.target], self._call("read", value))

    def visit_Assign(self, node):
        return ast.Assign(node.targets, self._call("read", self.visit(node.value)))

    def visit_Compare(self, node):
        left, right = (self._call("read", self.visit(x)) for x in (node.left, *node.comparators))
        return ast.Compare(left, node.ops, [right])

    def visit_Call(self, node):
        if getattr(node.func, "id", None) == "abs":
            return self._call("apply", ast.Constant("abs"), ast.Constant(False), self.visit(node.args[0]))
        return ast.Call(node.func, [self._call("read", self.visit(x)) for x in node.args], [])
