// Number types, conversions, vector loads and warp reductions. Every kernel is compiled with this file in front. NVRTC
// has no toolkit headers on a user's machine, so no source has an #include: `src/` lists the headers of each.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
struct bf16 {
    u16 bits;
};
struct f16 {
    u16 bits;
};
struct fp8 {
    u8 bits;
};

template <class Element> constexpr bool IS_INTEGER = false;
template <> [[maybe_unused]] constexpr bool IS_INTEGER<i8> = true;

#define INLINE __device__ __forceinline__
#define MINUS_INFINITY __uint_as_float(0xff800000u)

INLINE f32 to_f32(f32 x) { return x; }
INLINE f32 to_f32(f64 x) { return (f32)x; }
INLINE f32 to_f32(i8 x) { return x; }
INLINE f32 to_f32(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE f32 to_f32(f16 x) {
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}
// Copied into an f32's fields, the bits of an E4M3 number read as its value times 2^-120. Unlike `cvt`, this works
// before sm_89.
INLINE f32 to_f32(fp8 x) {
    const u32 magnitude = x.bits & 0x7fu;
    return __uint_as_float((x.bits & 0x80u) << 24 | (magnitude == 0x7f ? 0x7fc00000u : magnitude << 20)) * 0x1p120f;
}

template <class Element> INLINE Element from_f32(f32 x) { return (Element)x; }
template <> INLINE bf16 from_f32<bf16>(f32 x) {
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}
template <> INLINE f16 from_f32<f16>(f32 x) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

constexpr f32 FP8_MAX = 448.0f;

// The scale that maps this largest magnitude to FP8_MAX.
INLINE f32 fp8_scale(f32 amax) { return fmaxf(amax / FP8_MAX, 1e-30f); }

// Two values as E4M3, rounded to nearest. Larger magnitudes saturate at FP8_MAX.
INLINE u16 pack_fp8(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto code = [](f32 x) {
        const f32 magnitude = fminf(fabsf(x), FP8_MAX);
        const u32 bits = __float_as_uint(magnitude) - (120 << 23);
        const u32 rounded =
            magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
        return (x != x ? 0x7f : rounded) | (__float_as_uint(x) >> 24 & 0x80);
    };
    return code(low) | code(high) << 8;
#endif
}
template <> INLINE fp8 from_f32<fp8>(f32 x) { return {(u8)pack_fp8(x, 0.0f)}; }

INLINE u32 pack_bf16(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// N consecutive elements, aligned for the widest memory accesses. N is a power of two.
template <class Element, int N> struct alignas(sizeof(Element) * N < 16 ? sizeof(Element) * N : 16) Vector {
    Element at[N];
};

template <class Element, int N> INLINE void load(const Element* from, f32 (&to)[N]) {
    Vector<Element, N> vector = *(const Vector<Element, N>*)from;
#pragma unroll
    for (int i = 0; i < N; i++) to[i] = to_f32(vector.at[i]);
}

template <class Element, int N> INLINE void store(const f32 (&from)[N], Element* to) {
    Vector<Element, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++) vector.at[i] = from_f32<Element>(from[i]);
    *(Vector<Element, N>*)to = vector;
}

// Eight bf16 values are the common case, and pairs convert in one instruction.
INLINE void load(const bf16* from, f32 (&to)[8]) {
    uint4 vector = *(const uint4*)from;
    u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        to[2 * i] = __uint_as_float(pairs[i] << 16);
        to[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000u);
    }
}

INLINE void store(const f32 (&x)[8], bf16* to) {
    *(uint4*)to =
        make_uint4(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
}

INLINE void store(const f32 (&x)[8], fp8* to) {
    *(uint2*)to = make_uint2(pack_fp8(x[0], x[1]) | pack_fp8(x[2], x[3]) << 16,
                             pack_fp8(x[4], x[5]) | pack_fp8(x[6], x[7]) << 16);
}

// One signed byte of a word. With its sign flipped, as the low byte of 2^23, it reads as 2^23 + 128 + its value. That is
// quicker than `cvt`.
INLINE f32 int8_to_f32(u32 word, int byte) {
    return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7650 + byte)) - (0x1p23f + 128.0f);
}

// Rounds to the nearest integers, which must be from -127 to 127. Adding 1.5 * 2^23 leaves the integer in an f32's low
// byte, at four times the rate of `cvt`.
INLINE u32 pack_int8(f32 a, f32 b, f32 c, f32 d) {
    auto byte = [](f32 x) { return __float_as_uint(x + 0x1.8p23f); };
    return __byte_perm(__byte_perm(byte(a), byte(b), 0x40), __byte_perm(byte(c), byte(d), 0x40), 0x5410);
}

INLINE void store(const f32 (&x)[8], i8* to) {
    *(uint2*)to = make_uint2(pack_int8(x[0], x[1], x[2], x[3]), pack_int8(x[4], x[5], x[6], x[7]));
}

// Output number `index` of SplitMix64.
INLINE u64 split_mix(u64 seed, u64 index) {
    u64 z = seed + (index + 1) * 0x9E3779B97F4A7C15ull;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    return z ^ z >> 31;
}

INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// `threadIdx.x`, read anew. A loop over tiles has no registers to spare for addresses that the compiler would hoist.
INLINE u32 fresh_thread() {
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// ptxas moves no instruction across this, which only signals a profiler. Left alone it starts loads as early as the
// registers allow, and sometimes earlier, which spills.
INLINE void scheduling_fence() { asm volatile("pmevent 0;"); }

// Butterfly reductions over aligned groups of GROUP lanes. The whole warp must call them.
template <int GROUP> INLINE f32 warp_sum(f32 x) {
#pragma unroll
    for (int distance = GROUP / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

template <int GROUP> INLINE f32 warp_max(f32 x) {
#pragma unroll
    for (int distance = GROUP / 2; distance > 0; distance /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

INLINE f32 silu(f32 x) { return __fdividef(x, 1.0f + __expf(-x)); }

#define FOR_UNROLL(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

[[maybe_unused]] constexpr f32 LOG2_E = 1.4426950408889634f;

INLINE f32 fast_exp2(f32 x) {
    f32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// GELU in its tanh form.
INLINE f32 gelu(f32 x) {
    f32 y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x * (0.7978845608f + 0.0356774081f * x * x)));
    return 0.5f * x * y + 0.5f * x;
}

// Programmatic dependent launch (PDL). In a graph, a kernel with `starts_early` in its `rillet_launch` begins once the
// previous kernel has called the first of these. It must call the second before it touches what that kernel writes.
INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// A bf16 tensor-core MMA. A lane holds columns 2 (lane % 4) and the next, of rows lane / 4 and lane / 4 + 8. Kernels
// call lane / 4 `lane_row`, and lane % 4 `quad_lane`: the four lanes that share a row are a quad.
INLINE void mma_m16n8k16(f32 (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
