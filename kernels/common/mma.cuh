// Wrappers for the instructions of sm_80 and later that feed the tensor cores: `cp.async`, `ldmatrix` and `mma.sync`.
// Shared memory is passed as 32-bit addresses.

// Starts a copy of 16 bytes, or unless `valid`, of zeros. With CACHED it passes through L1, for data that is read again
// soon.
template <bool CACHED = false> INLINE void cp_async(u32 to, const void* from, bool valid = true) {
    if (CACHED)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(valid ? 16 : 0));
    else
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(to), "l"(from), "r"(valid ? 16 : 0));
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }
// Waits until all but this thread's PENDING latest groups of copies have arrived.
template <int PENDING> INLINE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Waits until the copies of the whole block have arrived.
INLINE void cp_async_wait_and_sync() {
    asm volatile("cp.async.wait_all;" : : : "memory");
    __syncthreads();
}

// Loads four matrices of 8 rows by 16 bytes. Each lane gives the address of one row, and gets 4 bytes of each matrix.
INLINE void ldmatrix(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
}

// acc += a · bᵀ for 16 rows, 8 columns and 32 bytes of K. The first parameter selects the element type of `a`.
INLINE void mma(bf16, f32 (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_m16n8k16(acc, a, b0, b1); }
#define DEFINE_MMA(Element, name)                                                                        \
    INLINE void mma(Element, i32(&acc)[4], const u32(&a)[4], u32 b0, u32 b1) {                           \
        asm("mma.sync.aligned.m16n8k32.row.col.s32." name ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " \
            "{%8, %9}, {%0, %1, %2, %3};"                                                                \
            : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])                                     \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                             \
    }
DEFINE_MMA(i8, "s8")
DEFINE_MMA(u8, "u8")
