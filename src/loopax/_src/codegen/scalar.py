"""Elementwise ops in LLVM IR. Each works on scalars and vectors alike, and none can trap or give poison.

A 16-bit float is held as a float32, and rounded again after each op.
"""

import functools
from collections.abc import Callable

from llvmlite import ir as ll

from loopax._src.base import dtypes, llvm
from loopax._src.base.dtypes import BFLOAT16, BOOL, FLOAT16, INT32, INT64, DType
from loopax._src.base.llvm import F32, F64, I1, I8, I16, I32, constant, like
from loopax._src.codegen import math

Rule = Callable[..., ll.Value]


def register_type(dtype: DType) -> ll.Type:
    if dtypes.is_float(dtype):
        return F64 if dtype.itemsize == 8 else F32
    return I1 if dtype == BOOL else ll.IntType(8 * dtype.itemsize)


def memory_type(dtype: DType) -> ll.Type:
    return I8 if dtype == BOOL else I16 if dtype.itemsize == 2 else register_type(dtype)


def to_memory(b: ll.IRBuilder, x: ll.Value, dtype: DType) -> ll.Value:
    if dtype == FLOAT16:
        return b.bitcast(b.fptrunc(x, like(x.type, ll.HalfType())), like(x.type, I16))
    if dtype == BFLOAT16:  # to nearest, ties to even
        bits, sixteen = b.bitcast(x, like(x.type, I32)), constant(like(x.type, I32), 16)
        bias = b.add(b.and_(b.lshr(bits, sixteen), constant(bits.type, 1)), constant(bits.type, 0x7FFF))
        rounded = b.select(b.fcmp_unordered("uno", x, x), constant(bits.type, 0x7FC00000), b.add(bits, bias))
        return b.trunc(b.lshr(rounded, sixteen), like(x.type, I16))
    return b.zext(x, like(x.type, I8)) if dtype == BOOL else x


def from_memory(b: ll.IRBuilder, x: ll.Value, dtype: DType) -> ll.Value:
    if dtype == FLOAT16:
        return b.fpext(b.bitcast(x, like(x.type, ll.HalfType())), like(x.type, F32))
    if dtype == BFLOAT16:
        bits = b.zext(x, like(x.type, I32))
        return b.bitcast(b.shl(bits, constant(bits.type, 16)), like(x.type, F32))
    return b.icmp_unsigned("!=", x, constant(x.type, 0)) if dtype == BOOL else x


def emit(b: ll.IRBuilder, kind: str, source: DType, result: DType, args: list[ll.Value]) -> ll.Value:
    """`source` is the dtype that the arguments share."""
    if kind == "select":
        return b.select(*args)
    if kind in ("assume", "rarely", "stop_gradient", "as_power"):
        return args[0]
    if kind == "bitcast":
        bits = b.bitcast(to_memory(b, args[0], source), like(args[0].type, memory_type(result)))
        return from_memory(b, bits, result)
    if kind == "convert":
        value = _convert(b, args[0], source, result)
    elif not dtypes.is_float(source):
        value = _INTEGER[kind](b, dtypes.is_signed(source), *args)
    else:
        value = _FLOAT[kind](b, *args) if kind in _FLOAT else math.call(b, kind, args)
    return from_memory(b, to_memory(b, value, result), result) if result in (FLOAT16, BFLOAT16) else value


def _convert(b: ll.IRBuilder, x: ll.Value, source: DType, result: DType) -> ll.Value:
    type_, zero = like(x.type, register_type(result)), constant(x.type, 0)
    if not dtypes.is_float(source):
        if dtypes.is_float(result):
            signed = dtypes.is_signed(source)
            whole = functools.partial(b.sitofp if signed else b.uitofp, x, type_)
            if source != INT64 or llvm.lanes_of(x.type) == 1:
                return whole()
            return _by_width(b, signed, [x], lambda half: [b.sitofp(half, type_)], lambda: [whole()])[0]
        if result == BOOL:
            return b.icmp_unsigned("!=", x, zero)
        return llvm.resize(b, x, register_type(result), dtypes.is_signed(source))
    if dtypes.is_float(result):
        return x if type_ == x.type else (b.fpext if result.itemsize == 8 else b.fptrunc)(x, type_)
    if result == BOOL:
        return b.fcmp_unordered("!=", x, zero)
    if result in (INT32, INT64):  # one instruction does, where every lane fits 32 bits
        return llvm.choose(
            b,
            _passes_32_bits(b, x),
            lambda: [_saturate(b, x, result)],
            lambda: [b.sext(b.fptosi(x, like(x.type, I32)), type_)],
            likely=False,
        )[0]
    return _saturate(b, x, result)


def _passes_32_bits(b: ll.IRBuilder, x: ll.Value) -> ll.Value:
    return llvm.any_lane(b, b.fcmp_unordered(">=", llvm.intrinsic(b, "fabs", x), constant(x.type, 2.0**31)))


def _convert_fits(b: ll.IRBuilder, x: ll.Value) -> ll.Value:
    """It starts with the conversion's own test, so the two share one branch."""

    def exactly() -> list[ll.Value]:
        low, high = constant(x.type, -(2.0**63)), constant(x.type, 2.0**63)
        return [b.and_(b.fcmp_ordered(">=", x, low), b.fcmp_ordered("<", x, high))]

    return llvm.choose(b, _passes_32_bits(b, x), exactly, lambda: [constant(like(x.type, I1), 1)], False)[0]


def _saturate(b: ll.IRBuilder, x: ll.Value, result: DType) -> ll.Value:
    """LLVM's own saturating casts are not vectorised on x86."""
    type_, zero = like(x.type, register_type(result)), constant(x.type, 0)
    low, high = dtypes.bounds(result)
    whole = (b.fptosi if dtypes.is_signed(result) else b.fptoui)(x, type_)
    under = b.select(b.fcmp_ordered("<", x, zero), constant(type_, low), constant(type_, 0))
    value = b.select(b.fcmp_ordered(">", x, constant(x.type, float(low))), whole, under)
    return b.select(b.fcmp_ordered(">=", x, constant(x.type, float(high + 1))), constant(type_, high), value)


def _intrinsic(name: str) -> Rule:
    return lambda b, *args: llvm.intrinsic(b, name, *args)


def _float_extreme(order: str) -> Rule:
    def rule(b: ll.IRBuilder, x: ll.Value, y: ll.Value) -> ll.Value:
        if isinstance(x, ll.Constant) and x.constant == float("inf" if order == "<" else "-inf"):
            return y  # the start of a reduction
        # The second select folds away when y is a constant, which leaves one instruction.
        is_nan, plain = b.fcmp_unordered("uno", y, y), b.select(b.fcmp_ordered(order, y, x), y, x)
        if llvm.lanes_of(y.type) > 1:
            return b.select(is_nan, y, plain)
        # As a rare branch it is off the path to the result. The sum keeps LLVM from merging the two selects.
        return b.select(llvm.call(b, "llvm.expect.i1", I1, is_nan, I1(0)), b.fadd(y, y), plain)

    return rule


_FLOAT: dict[str, Rule] = {
    "add": ll.IRBuilder.fadd,
    "sub": ll.IRBuilder.fsub,
    "mul": ll.IRBuilder.fmul,
    "div": ll.IRBuilder.fdiv,
    "neg": ll.IRBuilder.fneg,
    "rem": lambda b, x, y: math.call(b, "fmod", [x, y]),
    "min": _float_extreme("<"),
    "max": _float_extreme(">"),
    "abs": _intrinsic("fabs"),
    "convert_fits": _convert_fits,
    "signed_like": _intrinsic("copysign"),
    **{name: _intrinsic(name) for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "eq": lambda b, x, y: b.fcmp_ordered("==", x, y),
    "is_zero": lambda b, x: b.fcmp_ordered("==", x, constant(x.type, 0)),
    "ne": lambda b, x, y: b.fcmp_unordered("!=", x, y),
    "lt": lambda b, x, y: b.fcmp_ordered("<", x, y),
    "le": lambda b, x, y: b.fcmp_ordered("<=", x, y),
}


def compare(b: ll.IRBuilder, signed: bool, order: str, x: ll.Value, y: ll.Value) -> ll.Value:
    return (b.icmp_signed if signed else b.icmp_unsigned)(order, x, y)


def _divide_as_floats(b: ll.IRBuilder, signed: bool, x: ll.Value, y: ll.Value) -> ll.Value:
    """No CPU divides vectors of integers, and for 32 bits a float64 quotient truncates to the right one."""
    up, down = (b.sitofp, b.fptosi) if signed else (b.uitofp, b.fptoui)
    return down(b.fdiv(up(x, like(x.type, F64)), up(y, like(x.type, F64))), x.type)


def _divmod(b: ll.IRBuilder, signed: bool, x: ll.Value, y: ll.Value) -> tuple[ll.Value, ll.Value]:
    """Truncating. The divisors that trap, 0 and -1, never reach the instruction."""
    one, by_minus_one = constant(x.type, 1), b.icmp_signed("==", y, constant(x.type, -1))
    traps = b.icmp_signed("==", y, constant(x.type, 0))
    safe = b.select(b.or_(traps, by_minus_one) if signed else traps, one, y)
    plain = functools.partial(b.sdiv if signed else b.udiv, x, safe)
    if llvm.lanes_of(x.type) == 1 or not isinstance(y, ll.Instruction):
        quotient = plain()
    elif x.type.element.width <= 32:
        quotient = _divide_as_floats(b, signed, x, safe)
    else:

        def narrow(*halves: ll.Value) -> list[ll.Value]:
            return [b.sext(_divide_as_floats(b, True, *halves), x.type)]

        (quotient,) = _by_width(b, signed, [x, safe], narrow, lambda: [plain()])
    remainder = b.sub(x, b.mul(quotient, safe))
    return b.select(by_minus_one, _negate(b, x), quotient) if signed else quotient, remainder


def _floor_divmod(b: ll.IRBuilder, signed: bool, x: ll.Value, y: ll.Value) -> tuple[ll.Value, ll.Value]:
    quotient, remainder = _divmod(b, signed, x, y)
    if not signed:
        return quotient, remainder
    zero = constant(x.type, 0)
    behind = b.and_(b.icmp_signed("!=", remainder, zero), b.icmp_signed("<", b.xor(remainder, y), zero))
    return b.sub(quotient, b.zext(behind, x.type)), b.add(remainder, b.select(behind, y, zero))


def _negate(b: ll.IRBuilder, x: ll.Value) -> ll.Value:
    return b.sub(constant(x.type, 0), x)


def _shift(b: ll.IRBuilder, opcode: str, x: ll.Value, n: ll.Value) -> ll.Value:
    most = constant(x.type, llvm.element_of(x.type).width - 1)
    fits = b.icmp_unsigned("<=", n, most)
    if opcode == "ashr":
        return b.ashr(x, b.select(fits, n, most))
    # Without the `and`, LLVM relies on PTX clamping the count, but first cuts a 64-bit count to 32 bits.
    return b.select(fits, getattr(b, opcode)(x, b.and_(n, most)), constant(x.type, 0))


def _flagged(name: str) -> Rule:
    """An intrinsic whose second argument says that no input is poison."""
    return lambda b, x: llvm.call(b, f"llvm.{name}.{llvm.suffix(x.type)}", x.type, x, I1(0))


def _fits(name: str) -> Rule:
    def rule(b: ll.IRBuilder, x: ll.Value, y: ll.Value) -> ll.Value:
        pair = ll.LiteralStructType([x.type, like(x.type, I1)])
        overflows = b.extract_value(
            llvm.call(b, f"llvm.{name}.with.overflow.{llvm.suffix(x.type)}", pair, x, y), 1
        )
        return b.xor(overflows, constant(overflows.type, 1))

    return rule


def _product_fits(b: ll.IRBuilder, signed: bool, x: ll.Value, y: ll.Value) -> ll.Value:
    exact = functools.partial(_fits("smul" if signed else "umul"), b, x, y)
    if llvm.lanes_of(x.type) == 1 or not isinstance(x, ll.Instruction) or not isinstance(y, ll.Instruction):
        return exact()
    return _by_width(b, signed, [x, y], lambda *_: [constant(like(x.type, I1), 1)], lambda: [exact()])[0]


def _by_width(
    b: ll.IRBuilder, signed: bool, xs: list[ll.Value], narrow: Callable[..., list[ll.Value]], wide: llvm.Arm
) -> list[ll.Value]:
    """AVX2 does some ops on integers of 64 bits one lane at a time, though the numbers are usually small.

    `narrow` takes the low halves of `xs`, where those say all. None of them is the least int32.
    """
    type_ = xs[0].type
    sizes = (_flagged("abs")(b, x) if signed else x for x in xs)
    large = b.icmp_unsigned(">", functools.reduce(b.or_, sizes), constant(type_, 2**31 - 1))
    halves = [llvm.resize(b, x, I32) for x in xs]
    return llvm.choose(b, llvm.any_lane(b, large), wide, lambda: narrow(*halves))


def _signless(rule: Rule) -> Rule:
    return lambda b, signed, *args: rule(b, *args)


_INTEGER: dict[str, Rule] = {
    **{kind: _signless(getattr(ll.IRBuilder, kind)) for kind in ("add", "sub", "mul", "xor")},
    "and": _signless(ll.IRBuilder.and_),
    "or": _signless(ll.IRBuilder.or_),
    "not": lambda b, signed, x: b.xor(x, constant(x.type, -1)),
    "neg": _signless(_negate),
    "abs": lambda b, signed, x: _flagged("abs")(b, x) if signed else x,
    "popcount": _signless(_intrinsic("ctpop")),
    "clz": _signless(_flagged("ctlz")),
    "min": lambda b, signed, x, y: llvm.intrinsic(b, "smin" if signed else "umin", x, y),
    "max": lambda b, signed, x, y: llvm.intrinsic(b, "smax" if signed else "umax", x, y),
    "div": lambda *args: _divmod(*args)[0],
    "rem": lambda *args: _divmod(*args)[1],
    "floordiv": lambda *args: _floor_divmod(*args)[0],
    "mod": lambda *args: _floor_divmod(*args)[1],
    "shl": lambda b, signed, x, n: _shift(b, "shl", x, n),
    "shr": lambda b, signed, x, n: _shift(b, "ashr" if signed else "lshr", x, n),
    "add_fits": _signless(_fits("sadd")),
    "sub_fits": _signless(_fits("ssub")),
    **dict.fromkeys(("mul_fits", "umul_fits"), _product_fits),
    "eq": lambda b, signed, x, y: compare(b, signed, "==", x, y),
    "ne": lambda b, signed, x, y: compare(b, signed, "!=", x, y),
    "lt": lambda b, signed, x, y: compare(b, signed, "<", x, y),
    "le": lambda b, signed, x, y: compare(b, signed, "<=", x, y),
    "below": lambda b, signed, x, n: b.icmp_unsigned("<", x, n),
    "wrap": lambda b, signed, i, n: llvm.intrinsic(b, "umin", i, b.add(i, n)),
    "distance": lambda b, signed, start, stop: b.sub(llvm.intrinsic(b, "smax", start, stop), start),
}
