// Weights that go from memory straight into the tensor cores.

INLINE u64 read_once_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

// Each weight is read once, so it should push nothing else out of the caches.
INLINE void stream(const void* from, u64 policy, bool real, u32 (&to)[4]) {
    EACH(i, 4) to[i] = 0;
    asm volatile("{.reg .pred real; setp.ne.b32 real, %6, 0;"
                 " @real ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;}"
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                 : "l"(from), "l"(policy), "r"((int)real));
}

// The first or the second two of four FP8 codes, in bf16. Placed in its fields, a code reads as its value times 2^-120.
INLINE u32 widen_pair(u32 codes, int second) {
    u32 bits;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(codes), "r"(second ? 0xb3a2 : 0x9180));
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(bits << 4 & 0x87f087f0), "r"(0x7b807b80), "r"(0x80008000));
    return bits;
}
