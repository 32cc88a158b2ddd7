"""What differs between OpenCL C and CUDA C++. Kernels are written in the names that each prelude defines."""

from dataclasses import dataclass

ENTRY = "KERNEL_NAME"  # This placeholder is replaced by the kernel's name, which is a hash of its text.
# `QUOTIENT(x, r)` is `x * r >> RECIPROCAL_BITS`. That equals `x // d` if `r` is `2 ** RECIPROCAL_BITS / d` rounded up,
# and both `x` and `d` are below 2 ** 31, since the rounding then adds less than `1 / d`.
RECIPROCAL_BITS = 62
_QUOTIENT = (
    "#define QUOTIENT(x, r) "
    f"(((u64)(u32)(x) * (u32)((r) >> 32) + ((u64)(u32)(x) * (u32)(r) >> 32)) >> {RECIPROCAL_BITS - 32})"
)


@dataclass(frozen=True)
class Dialect:
    prelude: str
    # The start of a kernel's declaration, with a field for the number of threads.
    head: str
    # An OpenCL argument cannot point into the middle of a buffer, so an array is passed as a buffer and a byte offset.
    passes_offsets: bool
    # Whether to unroll loops whose number of steps is known only at run time.
    unrolls_run_time_loops: bool = True


def _types(names: dict[str, str], vectors: dict[str, str]) -> str:
    """Return typedefs of scalars and vectors. A vector has at most 16 bytes, and its lanes are x, y, z and w."""
    lines = [f"typedef {theirs} {ours};" for ours, theirs in names.items()]
    for ours, theirs in (names | vectors).items():
        lines += [f"typedef {theirs}{lanes} {ours}x{lanes};" for lanes in ((2,) if ours[1:] == "64" else (2, 4))]
    return "\n".join(lines)


_OPENCL_TYPES = {
    **{"i8": "char", "i16": "short", "i32": "int", "i64": "long"},
    **{"u8": "uchar", "u16": "ushort", "u32": "uint", "u64": "ulong", "f32": "float"},
}
_CUDA_TYPES = {
    **{"i8": "signed char", "i16": "short", "i32": "int", "i64": "long long", "f32": "float", "f64": "double"},
    **{"u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long"},
}

# On a device without float64, a software implementation replaces this part of the prelude.
OPENCL_FLOAT64 = f"""#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
{_types({"f64": "double"}, {})}"""

OPENCL = Dialect(
    prelude=f"""#pragma OPENCL FP_CONTRACT OFF
{_types(_OPENCL_TYPES, {})}
{OPENCL_FLOAT64}
{_QUOTIENT}
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define TABLE __constant
#define TASK get_group_id(0)
#define THREAD get_local_id(0)
#define WAIT_FOR_LOCAL barrier(CLK_LOCAL_MEM_FENCE)
#define WAIT_FOR_ALL barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
""",
    head="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    passes_offsets=True,
)

# CUDA's conversions saturate, but most of them turn NaN into an integer with only the top bit set, not zero.
CUDA = Dialect(
    prelude=f"""{_types(_CUDA_TYPES, _OPENCL_TYPES | {"i64": "longlong", "u64": "ulonglong"})}
{_QUOTIENT}
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define TABLE static const
#define TASK blockIdx.x
#define THREAD threadIdx.x
#define WAIT_FOR_LOCAL __syncthreads()
#define WAIT_FOR_ALL __syncthreads()
#define restrict __restrict__
#define as_float __int_as_float
#define as_int __float_as_int
#define as_double __longlong_as_double
#define as_long __double_as_longlong
__device__ inline i32 convert_int_sat(f32 x) {{ return x == x ? __float2int_rz(x) : 0; }}
__device__ inline i32 convert_int_sat(f64 x) {{ return x == x ? __double2int_rz(x) : 0; }}
__device__ inline i64 convert_long_sat(f32 x) {{ return x == x ? __float2ll_rz(x) : 0; }}
__device__ inline i64 convert_long_sat(f64 x) {{ return x == x ? __double2ll_rz(x) : 0; }}
__device__ inline u64 convert_ulong_sat(f32 x) {{ return x == x ? __float2ull_rz(x) : 0; }}
__device__ inline u64 convert_ulong_sat(f64 x) {{ return x == x ? __double2ull_rz(x) : 0; }}
""",
    head='extern "C" __global__ __launch_bounds__({threads}) void',
    passes_offsets=False,
)
