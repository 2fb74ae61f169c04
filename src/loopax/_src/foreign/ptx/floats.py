"""Floating-point behaviour that LLVM does not give directly: rounding modes, flushing and 16-bit formats."""

import math

from loopax._src.foreign.ptx.literals import TYPES, Type
from loopax._src.foreign.ptx.values import F32, F64, U16, U32, U64, Value, spell

F16, BF16, TF32 = TYPES["f16"], TYPES["bf16"], Type("tf", 32)
PAIRS = {"f16x2": F16, "bf16x2": BF16}
TO_INTEGRAL = {"rn": "roundeven", "rz": "trunc", "rm": "floor", "rp": "ceil", "rna": "round"}
_ENVIRONMENT = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}  # the operand of llvm.set.rounding
# The bits of the fraction, and the largest exponent.
_FORMATS = {F16: (10, 15), BF16: (7, 127), TF32: (10, 127), F32: (23, 127), F64: (52, 1023)}


def is_nan(x: Value) -> Value:
    return x.ne(x)


def smallest(type_: Type) -> float:
    """The smallest normal number."""
    return 2.0 ** (1 - _FORMATS[type_][1])


def flush(x: Value, type_: Type = F32) -> Value:
    """Makes zero of what is subnormal in `type_`."""
    return (x.intrinsic("fabs") < smallest(type_)).select(x.like(0.0).intrinsic("copysign", x), x)


def saturate(x: Value) -> Value:
    """Clamps to [0, 1]. NaN gives 0."""
    return (x > 0.0).select((x > 1.0).select(x.like(1.0), x), 0.0)


def directed(operation: str, mode: str, result: Type, *args: Value) -> Value:
    """One of LLVM's constrained operations, with the processor set to round in `mode` meanwhile."""
    suffix = f"{result}"
    if operation in ("fptrunc", "sitofp", "uitofp"):
        suffix += f".{args[0].type if operation == 'fptrunc' else spell(args[0].type)}"

    def build(*args: Value) -> Value:
        code, name = args[0].code, f"llvm.experimental.constrained.{operation}.{suffix}"
        types = ", ".join(spell(arg.type) for arg in args)
        code.unit.definitions[name] = f"declare {spell(result)} @{name}({types}, metadata, metadata)"
        code.unit.definitions["llvm.set.rounding"] = "declare void @llvm.set.rounding(i32)"
        code.do(f"call void @llvm.set.rounding(i32 {_ENVIRONMENT[mode]}) strictfp")
        operands = ", ".join([*map(str, args), 'metadata !"round.dynamic"', 'metadata !"fpexcept.strict"'])
        value = code.emit(result, f"call {spell(result)} @{name}({operands}) strictfp")
        code.do(f"call void @llvm.set.rounding(i32 {_ENVIRONMENT['rn']}) strictfp")
        return value

    name = f"{operation}.{mode}.{suffix}"
    return args[0].code.call_helper(name, build, *args, result=result, attributes="noinline strictfp")


def widen(x: Value) -> Value:
    """A 16-bit float as f64, in which its arithmetic is done. Other values are left alone."""

    def build(x: Value) -> Value:
        bits = x.view(U32)
        if x.type == BF16:
            return (bits << 16).view(F32).to(F64)
        magnitude = (bits & 0x7FFF) << 13
        finite = magnitude.view(F32) * 2.0**112
        value = (magnitude >= 0x7C00 << 13).select((magnitude | 0x7F800000).view(F32), finite)
        return (value.view(U32) | (bits >> 15) << 31).view(F32).to(F64)

    return x.code.call_helper(f"widen.{x.type}", build, x, result=F64) if x.type in (F16, BF16) else x


def largest(type_: Type) -> float:
    fraction, exponent = _FORMATS[type_]
    return (2 - 2.0**-fraction) * 2.0**exponent


def narrow(x: Value, type_: Type, mode: str = "rn") -> Value:
    """Rounds an f64 once, to f16, bf16 or tf32. Not every CPU has instructions for this."""
    fraction, exponent = _FORMATS[type_]

    def build(x: Value) -> Value:
        biased = (x.view(U64) >> 52 & 0x7FF).max(1024 - exponent).min(1024 + exponent)
        step = ((biased - fraction) << 52).view(F64)
        rounded = (x / step).intrinsic(TO_INTEGRAL[mode]) * step
        too_large = rounded.intrinsic("fabs") > largest(type_)
        limit = x.like(math.inf)
        if mode in ("rz", "rm", "rp"):
            inwards = {"rz": x.ne(0.0), "rm": x > 0.0, "rp": x < 0.0}[mode] & (x.intrinsic("fabs") < math.inf)
            limit = inwards.select(x.like(largest(type_)), limit)
        rounded = too_large.select(limit.intrinsic("copysign", x), rounded)
        if type_ == TF32:
            return is_nan(x).select(x.code.constant(U32, 0x7FFFE000), rounded.to(F32).view(U32))
        if type_ == BF16:
            bits = rounded.to(F32).view(U32) >> 16
        else:
            scaled = (rounded * 2.0**-112).to(F32).view(U32)
            bits = (scaled >> 13 & 0x3FFFF).min(0x7C00) | (scaled >> 31) << 15
        return is_nan(x).select(bits.like(0x7FFF), bits).to(U16)

    result = x.code.call_helper(f"narrow.{type_}.{mode}", build, x.to(F64), result=Type("u", type_.bits))
    return result.view(type_)


def halves(x: Value, type_: Type) -> tuple[Value, Value]:
    return x.view(type_), (x.view(U32) >> 16).view(type_)


def pair(low: Value, high: Value) -> Value:
    return low.view(U16).to(U32) | high.view(U16).to(U32) << 16
