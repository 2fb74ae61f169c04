"""Stand-ins for the standard headers, since NVRTC has no C or C++ library."""

import math
import re

from loopax._src.foreign.cuda.inputs import Source

_CONSTANTS = {
    "M_E": math.e,
    "M_LOG2E": math.log2(math.e),
    "M_LOG10E": math.log10(math.e),
    "M_LN2": math.log(2),
    "M_LN10": math.log(10),
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 1 / math.pi,
    "M_2_PI": 2 / math.pi,
    "M_2_SQRTPI": 2 / math.sqrt(math.pi),
    "M_SQRT2": math.sqrt(2),
    "M_SQRT1_2": math.sqrt(0.5),
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VALF": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VAL": "__builtin_bit_cast(double, 0x7ff0000000000000)",
    "NAN": "__builtin_bit_cast(float, 0x7fffffff)",
}
_TYPES = {"uint": "unsigned", "ushort": "unsigned short", "ulong": "unsigned long", "ssize_t": "long"}
NAMES = frozenset(_CONSTANTS | _TYPES)
"""What nvcc knows without any `#include`."""

_UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor ilogb
lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint rint round sin sinh sqrt tan tanh
tgamma trunc"""
_BINARY = "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder"
_OTHERS = "fma frexp ldexp modf remquo scalbn"
_SIZES = (8, 16, 32, 64)
_INTEGERS = [f"{sign}int{size}_t" for sign in ("", "u") for size in (*_SIZES, "ptr", "max")]
_INTEGERS += [f"{s}int_{kind}{size}_t" for s in ("", "u") for kind in ("fast", "least") for size in _SIZES]

# In C++, a math function takes doubles unless all its arguments are floats.
_PROMOTION = """namespace loopax {
template <class T> struct real {};
#define LOOPAX_INTEGER(T) template <> struct real<T> { typedef double type; typedef double integer; };
LOOPAX_INTEGER(bool) LOOPAX_INTEGER(char) LOOPAX_INTEGER(signed char) LOOPAX_INTEGER(unsigned char)
LOOPAX_INTEGER(short) LOOPAX_INTEGER(unsigned short) LOOPAX_INTEGER(int) LOOPAX_INTEGER(unsigned)
LOOPAX_INTEGER(long) LOOPAX_INTEGER(unsigned long)
LOOPAX_INTEGER(long long) LOOPAX_INTEGER(unsigned long long)
template <> struct real<float> { typedef float type; };
template <> struct real<double> { typedef double type; };
}
"""
_UNARY_OVERLOAD = """template <class T, class R = typename loopax::real<T>::integer>
auto {0}(T x) {{ return ::{0}(R(x)); }}
"""
_BINARY_OVERLOAD = """template <class T, class U,
class R = decltype(typename loopax::real<T>::type() + typename loopax::real<U>::type())>
R {0}(T x, U y) {{ return ::{0}(R(x), R(y)); }}
"""
_ALGORITHM = """template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) {
    return x < low ? low : high < x ? high : x;
}
"""
_LIBRARY = "array bit complex functional initializer_list limits numeric tuple type_traits utility"


def _using(namespace: str, names: list[str]) -> str:
    return "".join(f"using {namespace}::{name};\n" for name in names)


def _std(text: str) -> str:
    return f"namespace std {{\n{text}}}\n"


def _cmath() -> str:
    functions = f"{_UNARY} {_BINARY} {_OTHERS}".split()
    names = [*functions, *(f"{name}f" for name in functions), "abs", "isfinite", "isinf", "isnan", "signbit"]
    overloads = [*map(_UNARY_OVERLOAD.format, _UNARY.split()), *map(_BINARY_OVERLOAD.format, _BINARY.split())]
    return _PROMOTION + _std(_using("", names) + "".join(overloads))


def stand_ins(source: Source) -> dict[str, str]:
    """The text of each header. It leaves out what the source, written for NVRTC, declares for itself."""
    declaration = r"\b(?:typedef[^;{]*?|using|float|double|auto|const|constexpr)\s+(\w+)\s*[;={]"
    own = {name for text in source.texts for name in re.findall(declaration, text)}
    constants = {name: value for name, value in _CONSTANTS.items() if name not in own}
    types = "".join(f"typedef {type_} {name};\n" for name, type_ in _TYPES.items() if name not in own)
    integers = [name for name in _INTEGERS if name not in own]
    c = {  # The text of `name.h`, and what `cname` adds to it.
        "assert": ("", ""),
        "float": ("#include <cuda/std/cfloat>\n", ""),
        "inttypes": ("#include <stdint.h>\n", "#include <cstdint>\n"),
        "limits": ("#include <cuda/std/climits>\n", ""),
        "math": ("".join(f"#ifndef {k}\n#define {k} {v}\n#endif\n" for k, v in constants.items()), _cmath()),
        "stdbool": ("", ""),
        "stddef": ("", _std(_using("", ["ptrdiff_t", "size_t"]))),
        "stdint": (
            "#include <cuda/std/cstdint>\n" + _using("cuda::std", integers),
            _std(_using("", integers)),
        ),
        "stdio": ("", _std(_using("", ["printf", "size_t"]))),
        "stdlib": (types, _std(_using("", ["abs", "labs", "llabs", "size_t"]))),
        "string": ("", _std(_using("", ["memcpy", "memset", "size_t"]))),
    }
    headers = {f"{name}.h": text for name, (text, _) in c.items()}
    headers |= {f"c{name}": f"#include <{name}.h>\n{more}" for name, (_, more) in c.items()}
    alias = _std("using namespace ::cuda::std;\n")
    headers |= {name: f"#include <cuda/std/{name}>\n{alias}" for name in _LIBRARY.split()}
    headers |= {
        "algorithm": _std(_ALGORITHM),
        "cuda.h": "#include <stdlib.h>\n",
        "cuda_runtime.h": "#include <math.h>\n#include <stdlib.h>\n",
        "device_launch_parameters.h": "",
        "sys/types.h": "#include <stdlib.h>\n",
    }
    for name in list(headers):  # The user's own "limits.h" is another file.
        if (source.path.parent / name).is_file() and any(f'"{name}"' in text for text in source.texts):
            del headers[name]
    guards = {name: "LOOPAX_" + re.sub(r"\W", "_", name) for name in headers}
    return {n: f"#ifndef {guards[n]}\n#define {guards[n]}\n{text}#endif\n" for n, text in headers.items()}
