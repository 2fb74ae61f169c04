"""Arguments against the C++ signature: each arrives as the number that it is, or raises."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cuda_kernels import RUN_TIME_ERRORS, array, check_on_gpu_assembler, cuda, needs_nvrtc, on_the_cpu

pytestmark = [needs_nvrtc, pytest.mark.filterwarnings("error")]

# Each kernel stores what it sees of its parameter `x`.
KERNELS = {
    "floats": ("const float* x", "2 * x[2]"),
    "doubles": ("double* x", "x[0]"),
    "halves": ("const __half* x", "x[1]"),
    "ints": ("const int* x", "x[1]"),
    "words": ("const unsigned* x", "x[0]"),
    "longs": ("const long long* x", "x[1]"),
    "bools": ("const bool* x", "x[1]"),
    "bytes": ("const unsigned char* x", "x[4]"),
    "anything": ("const void* x", "((const int*)x)[1]"),
    "vectors": ("const float2* x", "x[1].x"),
    "rows": ("const float (*x)[2]", "x[1][0]"),
    "records": ("const Record* x", "x[0].id"),
    "mixed": ("const Mixed* x", "x[0].weight"),
    "table": ("float** x", "x[0][0]"),
    "optional": ("const float* x", "x ? *x : -1"),
    "unused": ("const double* x", "7"),
    "address": ("unsigned long long x", "((const float*)x)[1]"),
    "size": ("size_t x", "x"),
    "offset": ("size_t x", "((const char*)out)[x] + x"),
    "count": ("int x", "x"),
    "small": ("short x", "x"),
    "bits": ("unsigned short x", "x"),
    "mask": ("unsigned x", "x >> 31"),
    "flag": ("bool x", "x"),
    "mode": ("Mode x", "x == Mode::b"),
    "real": ("float x", "x"),
    "brain": ("__nv_bfloat16 x", "x"),
    "pair": ("int2 x", "x.x + 10 * x.y"),
    "wide_pair": ("double2 x", "x.x + 10 * x.y"),
    "colour": ("uchar4 x", "x.y"),
    "span": ("Span x", "x.data[x.size - 1]"),
    "derived": ("Derived x", "x.size + x.weights[1]"),
    "either": ("Either x", "x.size + x.real"),
    "packed": ("Packed x", "x.a + x.b"),
    "functor": ("Empty x", "7"),
}
SOURCE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
enum class Mode : char { a, b };
struct Record { float weight; short id, kind; };
struct Mixed { double weight; int id; };
struct Span { const float* data; int size; };
struct Derived : Span { float weights[2]; };
struct Either { long size; union { int whole; float real; }; };
struct __attribute__((packed)) Packed { char skipped[5], a; int b; };
struct Empty {};
__global__ void store(Span s, size_t n, int* out) {}
""" + "".join(
    f"__global__ void {name}({parameter}, float* out) {{ *out = (float)({value}); }}\n"
    for name, (parameter, value) in KERNELS.items()
)
FLOATS, INTS = np.array([1, 2, 3, 4], "f4"), np.array([1, 2, 3, 4], "i4")


def seen(name, x):
    return cuda(SOURCE, name, array(()), x)


RIGHT = [
    ("floats", FLOATS.astype("f8"), 6),  # JAX narrows it
    ("floats", FLOATS.view("c8"), 6),
    ("halves", FLOATS.astype("f2"), 2),
    ("ints", INTS.astype("u4"), 2),
    ("words", FLOATS, 0x3F800000),
    ("words", 5.0, 5),
    ("bools", np.array([0, 1], "u1"), 1),
    ("bytes", INTS, 2),
    ("anything", INTS, 2),
    ("vectors", FLOATS, 3),
    ("rows", FLOATS, 3),
    ("records", np.array([(0.5, 9, 1)], "f4,i2,i2").view("u1"), 9),
    ("optional", 0, -1),
    ("optional", 2.5, 2.5),
    ("unused", INTS, 7),
    ("address", FLOATS, 2),
    ("size", 8 / 2, 4),
    ("offset", 2.0, 2),
    ("small", -300, -300),
    ("mask", np.int32(-1), 1),
    ("flag", 256, 1),
    ("mode", 1, 1),
    ("real", np.float16(1.5), 1.5),
    ("brain", np.float16(1.5), 1.5),
    ("brain", 0.1, 0.10009765625),
    ("pair", (1.0, 2.0), 21),
    ("pair", INTS[:2], 21),
    ("wide_pair", INTS[:2], 21),
    ("wide_pair", 1 + 2j, 21),
    ("colour", np.uint32(0x0700), 7),
    ("span", (FLOATS, 3.0), 3),
    ("span", (FLOATS, 3, np.int32(0)), 3),  # with its padding
    ("derived", (FLOATS, 3, (1, 2)), 5),
    ("derived", (FLOATS, 3, FLOATS[:2]), 5),
    ("either", (3, np.float32(0.5)), 3.5),
    ("packed", (0, 0, 0, 0, 0, 1, 70000), 70001),
    ("functor", (), 7),
]


@pytest.mark.parametrize("is_traced", [False, True])
def test_arguments_arrive_as_they_are(is_traced):
    def program(values):
        return [seen(name, x) for (name, _, _), x in zip(RIGHT, values, strict=True)]

    values = [x for _, x, _ in RIGHT]
    outputs = jax.jit(program)(values) if is_traced else jax.jit(lambda: program(values))()
    assert [(name, y) for (name, _, _), y in zip(RIGHT, outputs, strict=True)] == [
        (n, y) for n, _, y in RIGHT
    ]


def test_a_python_float_for_a_pointer_takes_its_type():
    assert seen("doubles", 2.5) == 2.5
    with jax.enable_x64():
        assert seen("optional", 2.5) == jax.jit(lambda x: seen("optional", x))(2.5) == 2.5


WRONG = [
    ("floats", INTS[:3], r"argument 0 has dtype int32.*`const float\* x` points to float32"),
    ("floats", FLOATS.astype("f2"), "float16.*float32"),
    ("floats", INTS.astype("u1"), "uint8.*float32"),
    ("floats", np.float16(1), "float16.*float32"),
    ("doubles", FLOATS, r"float32.*`double\* x` points to float64.*jax_enable_x64"),
    ("doubles", FLOATS.astype("f8"), "jax_enable_x64"),
    ("halves", FLOATS.astype(jnp.bfloat16), "bfloat16.*__half.*float16"),
    ("longs", INTS, "int32.*long long.*int64"),
    ("ints", INTS.astype("i2"), "int16.*int32"),
    ("ints", INTS > 0, "bool.*int32"),
    ("ints", np.int32(3), r"shape \(1,\)"),
    ("bools", INTS, "int32.*bool"),
    ("vectors", INTS, "int32.*float2"),
    ("rows", INTS, r"int32.*`const float \(\*x\)\[2\]`"),
    ("records", FLOATS.astype(jnp.float8_e5m2), "float8_e5m2.*Record"),
    ("size", FLOATS, r"float32\[4\].*`size_t x` by value"),
    ("size", 2.5, "2.5.*does not fit.*`size_t x`"),
    ("size", -1.0, "does not fit"),
    ("size", 2**64, "does not fit"),
    ("count", 2**32, "does not fit.*`int x`"),
    ("count", float("nan"), "does not fit"),
    ("count", jnp.float32(2.5), "does not fit"),
    ("count", (1, 2), "by value"),
    ("real", 1j, "complex"),
    ("brain", np.float16(1.001), r"float16.*does not fit.*`__nv_bfloat16 x`"),
    ("brain", np.uint16(1), "value or the bits"),
    ("brain", 1e39, "does not fit"),
    ("pair", (1.5, 2.0), r"float.*`int x\.x`"),
    ("pair", 1, r"is int, .*`int2 x` by value, which holds \(int, int\)"),
    ("pair", 1.0, "int2"),
    ("pair", 1j, "complex"),
    ("pair", INTS, r"int32\[4\].*int2"),
    ("wide_pair", (1.0, 2.0, 3.0, 4.0), "double2"),
    ("span", (INTS, 3), r"int32.*`const float\* x\.data`"),
    ("span", (3, FLOATS), "by value"),
    ("span", (FLOATS, 1, 2), "by value"),
    ("span", FLOATS, "by value"),
    ("pair", collections.namedtuple("Pair", "y x")(1, 2), r"in the order \['x', 'y'\]"),
    ("mixed", FLOATS, "float32.*Mixed.*float64 and int32"),
    ("table", FLOATS, r"`float\*\* x` points to addresses"),
    ("either", (1.5, np.float32(0.5)), "does not fit"),
]


@pytest.mark.parametrize(("name", "x", "message"), WRONG)
def test_what_would_be_misread_raises(name, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        seen(name, x)


def test_results_are_checked_too():
    with pytest.raises(TypeError, match=r"result 0 has dtype int32.*`float\* out`"):
        cuda(SOURCE, "count", INTS, 1)
    with pytest.raises(TypeError, match=r"result 0.*`size_t n` by value.*output_indices"):
        cuda(SOURCE, "store", INTS, (FLOATS, 1), INTS, output_indices=[1])
    with pytest.raises(ValueError, match=r"3 parameters \(`Span s`, `size_t n`, `int\* out`\)"):
        cuda(SOURCE, "store", INTS)


@pytest.mark.parametrize(
    ("name", "x", "message", "mended", "expected"),
    [
        ("words", np.uint8([1, 1, 0, 0]), "Each word holds 4", np.uint8([1, 1, 0, 0]).view("u4"), 257),
        ("small", np.int32(40000), "reads as -25536", -25536, -25536),
        ("either", (3, 0.5), "union or bit-field", (3, np.float32(0.5)), 3.5),
        ("mask", -1, "reads as 4294967295", 4294967295, 1),
        ("count", 2**31, "reads as -2147483648", -(2**31), -(2**31)),
        ("bits", np.float16(1), r"pass a \.view", np.float16(1).view("u2"), 0x3C00),
    ],
)
def test_what_may_be_meant_as_bits_must_be_given_as_bits(name, x, message, mended, expected):
    with pytest.raises((TypeError, ValueError), match=message):
        seen(name, x)
    assert seen(name, mended) == expected


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("size", 4.0, [2.5, -1.0, np.nan]), ("small", 300, [40000])]
)
def test_a_traced_number_is_checked_when_the_kernel_runs(name, good, bad):
    call = jax.jit(lambda x: seen(name, x))
    check_on_gpu_assembler(call, good)
    with on_the_cpu():
        for x in bad:
            with pytest.raises(RUN_TIME_ERRORS, match=rf"argument 0 \(\w+32\) fits '{KERNELS[name][0]}'"):
                call(x).block_until_ready()
        assert call(good) == good
