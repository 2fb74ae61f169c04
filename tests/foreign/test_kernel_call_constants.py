"""`__constant__` variables: setting them, and refusing to read one that has no value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cuda_kernels import array, check_on_gpu_assembler, cuda, entry, needs_nvrtc, to_ptx

import loopax

pytestmark = [needs_nvrtc, pytest.mark.filterwarnings("error")]

SOURCE = """
__constant__ float gain[2];  // not = {1, 1}
__constant__ float table[2] = {10, 20}, zeros[2] = {0, 0},
                   unset[2];
const __constant__ float fixed[2] = {1, 2};
__device__ float bias;
__device__ int counter;
namespace physics {
struct Settings { char steps; double rate; float shift[2]; };
static __constant__ Settings settings;
}
__constant__ float* pointer;

__device__ __noinline__ float pick(const float* from, int i) { return from[i] * gain[0]; }

__global__ void scale(float* out) { out[threadIdx.x] = gain[threadIdx.x] * table[threadIdx.x] + gain[1]; }
__global__ void nested(int i, float* out) { *out = pick(i ? gain : table, 1); }
__global__ void zero(int i, float* out) { *out = zeros[i] + fixed[i]; }
__global__ void forgotten(float* out) { *out = unset[1]; }
__global__ void optional(int use, float* out) { *out = use ? unset[1] : 5; }
__global__ void guarded(int n, float* out) { *out = 5; for (int i = 0; i < n; i++) *out += unset[i]; }
__global__ void shift(float* out) { *out = bias + atomicAdd(&counter, 1); }
__global__ void step(float* out) {
    using physics::settings;
    *out = settings.steps * (settings.rate == 0.1) + settings.shift[1];
}
struct Tile { static const int size = 4; };
__device__ int twice(const int& x) { return 2 * x; }
__global__ void member(float* out) { *out = twice(Tile::size); }
__global__ void member_copy(float* out) { *out = twice(+Tile::size); }
__constant__ float factor = 0;
#ifndef __CUDACC_RTC__
void set_factor(float x) { cudaMemcpyToSymbol(factor, &x, sizeof x); }
#endif
__global__ void copied(float* out) { *out = factor; }
__global__ void follow(float* out) { *out = *pointer; }
"""
GAIN = np.array([2, 3], "f4")


def scale(gain, **options):
    return cuda(SOURCE, "scale", GAIN, block_dims=2, constants={"gain": gain, "bias": 1}, **options)


@pytest.mark.parametrize("gain", [GAIN, jnp.array(GAIN), (2, 3), np.array([[2], [3]])])
def test_a_constant_is_set(gain):
    assert scale(gain).tolist() == [23, 63]


def test_traced_values():
    gains = np.array([[2, 3], [1, 0]], "f4")
    assert jax.jit(jax.vmap(scale))(gains).tolist() == [[23, 63], [10, 0]]
    check_on_gpu_assembler(scale, GAIN)


def test_device_functions_and_pointers_to_either_kind_of_constant():
    def nested(gain):
        return [cuda(SOURCE, "nested", array(()), i, block_dims=2, constants={"gain": gain}) for i in (0, 1)]

    assert jax.jit(nested)(GAIN) == [40, 6]
    check_on_gpu_assembler(nested, GAIN)


def test_an_initialiser_can_be_replaced():
    assert cuda(SOURCE, "nested", array(()), 0, constants={"gain": GAIN, "table": (1, 5)}) == 10


def test_a_struct_with_traced_and_64_bit_members():
    def step(shift):
        return cuda(SOURCE, "step", array(()), constants={"physics::settings": (4, 0.1, shift)})

    assert step((2, 3)) == jax.jit(step)(GAIN) == 7


@pytest.mark.parametrize(("name", "variable"), [("scale", "gain"), ("forgotten", "unset")])
def test_reading_an_unset_constant_raises(name, variable):
    with pytest.raises(ValueError, match=f"'{variable}', which nothing has set"):
        cuda(SOURCE, name, GAIN)


@pytest.mark.parametrize("name", ["optional", "guarded"])
def test_so_does_one_that_a_launch_may_skip(name):
    with pytest.raises(ValueError, match="'unset', which nothing has set"):
        cuda(SOURCE, name, array(()), 0)
    assert cuda(SOURCE, name, array(()), 0, constants={"unset": (0, 0)}) == 5


def test_a_static_member_that_nvrtc_would_read_as_zero():
    assert cuda(SOURCE, "member_copy", array(())) == 8
    with pytest.raises(ValueError, match=r"Tile::size.*static constexpr"):
        cuda(SOURCE, "member", array(()))


def test_an_initialiser_of_zeros_counts():
    assert cuda(SOURCE, "zero", array(()), 1) == 2


def test_an_initialiser_that_host_code_would_replace_raises():
    with pytest.raises(ValueError, match="host code that sets 'factor' never runs"):
        cuda(SOURCE, "copied", array(()))
    assert cuda(SOURCE, "copied", array(()), constants={"factor": 2}) == 2


def test_a_device_variable_that_is_only_read():
    assert cuda(SOURCE, "shift", array(()), constants={"bias": 2.5}) == 2.5
    with pytest.raises(ValueError, match="'bias', which nothing has set"):
        cuda(SOURCE, "shift", array(()))


@pytest.mark.parametrize(
    ("name", "constants", "message"),
    [
        ("scale", {"gian": GAIN}, "no single variable named 'gian'.*gain"),
        ("scale", {"gain": GAIN[:1]}, r"float32\[1\].*`float gain\[2\]` holds 2 numbers"),
        ("scale", {"gain": 1.0}, "holds 2 numbers"),
        ("scale", {"fixed": GAIN}, "is const"),
        ("scale", [GAIN], "must map names"),
        ("shift", {"counter": 1}, "may write"),
        ("step", {"physics::settings": (0.5, 0.1, GAIN)}, r"settings\.steps"),
        ("follow", {"pointer": GAIN}, "holds a pointer"),
    ],
)
def test_wrong_constants(name, constants, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cuda(SOURCE, name, GAIN, constants=constants)


def test_constants_of_ptx():
    def call(**constants):
        return loopax.kernel_call(to_ptx(SOURCE), "scale", GAIN, block_dims=2, constants=constants)

    assert call(gain=GAIN).tolist() == call(gain=GAIN.astype("f8")).tolist() == [23, 63]
    with pytest.raises(ValueError, match="'gain' has no value in the PTX"):
        call()
    with pytest.raises(TypeError, match="8 bytes"):
        call(gain=GAIN[:1])


def test_an_address_with_an_offset():
    ptx = entry("mov.u64 %d0, c+4; ld.const.u32 %r0, [%d0]; st.u32 [%out], %r0;", before=".const .s32 c[2];")
    assert loopax.kernel_call(ptx, "k", array((), "i4"), constants={"c": (1, -2)}) == -2
