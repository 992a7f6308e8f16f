// Loads for memory-bound GEMMs, whose weights go from global memory straight to the tensor cores' registers.

INLINE u64 evict_first_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

// Loads 16 bytes, or zeros unless `valid`. Each weight is read once, so the load bypasses L1 and is evicted first from
// L2.
INLINE void load_streaming(const void* from, u64 policy, bool valid, u32 (&to)[4]) {
    FOR_UNROLL(i, 4) to[i] = 0;
    asm volatile("{.reg .pred real; setp.ne.b32 real, %6, 0;"
                 " @real ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;}"
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                 : "l"(from), "l"(policy), "r"((int)valid));
}

// The first or the second pair of four FP8 numbers, as bf16. Copied into a bf16's fields, an FP8 number reads as its
// value times 2^-120, which one FMA corrects.
INLINE u32 fp8_pair_to_bf16(u32 codes, int second) {
    u32 bits;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(codes), "r"(second ? 0xb3a2 : 0x9180));
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(bits << 4 & 0x87f087f0), "r"(0x7b807b80), "r"(0x80008000));
    return bits;
}
