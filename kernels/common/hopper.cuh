// Wrappers for Hopper's instructions: mbarriers, the tensor memory accelerator (TMA) and warpgroup MMA (wgmma). Shared
// memory is passed as 32-bit addresses.

// A CUtensorMap, which the host encodes.
struct alignas(64) TensorMap {
    u64 words[16];
};

[[maybe_unused]] constexpr int WARPGROUP = 128;

// Tells the compiler that `x` is the same across the warp, so that it can use uniform registers and branches.
INLINE int warp_uniform(int x) { return __shfl_sync(~0u, x, 0); }

// Moves registers from a producer warpgroup to the consumers.
template <int REGISTERS> INLINE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}
template <int REGISTERS> INLINE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

// Makes this thread's ordinary stores to shared memory visible to TMA and wgmma.
INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
// Named barriers, which only `threads` threads of the block take part in.
INLINE void bar_sync(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}
INLINE void bar_arrive(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory"); }

struct MBarrier {
    u32 address;

    INLINE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(address), "r"(arrivals));
    }
    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(address) : "memory"); }
    INLINE void arrive_remote(u32 rank) const {
        asm volatile(
            "{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
            :
            : "r"(address), "r"(rank)
            : "memory");
    }
    INLINE void arrive_expect_tx(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" : : "r"(address), "r"(bytes) : "memory");
    }
    INLINE void wait(u32 phase) const {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                     :
                     : "r"(address), "r"(phase)
                     : "memory");
    }
};

// The producer's or a consumer's position in a ring of COUNT shared-memory stages. Each stage has two mbarriers: `full`
// completes when its TMA loads have arrived, and `empty` when every consumer has released it.
template <int COUNT> struct Pipeline {
    static constexpr int BYTES = 16 * COUNT;
    u32 barriers, stage = 0, phase = 0;

    INLINE MBarrier full() const { return {barriers + 16 * stage}; }
    INLINE MBarrier empty() const { return {barriers + 16 * stage + 8}; }
    INLINE void advance() {
        if (++stage == COUNT) {
            stage = 0;
            phase ^= 1;
        }
    }
    INLINE void init(int consumers) const {
        FOR_UNROLL(i, COUNT) {
            MBarrier{barriers + 16 * i}.init(1);
            MBarrier{barriers + 16 * i + 8}.init(consumers);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
    }
    INLINE MBarrier producer_acquire(u32 bytes) const {
        empty().wait(phase ^ 1);
        full().arrive_expect_tx(bytes);
        return full();
    }
    INLINE void consumer_wait() const { full().wait(phase); }
};

INLINE void tma_load_bulk(u32 to, const void* from, u32 bytes, MBarrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(done.address)
                 : "memory");
}

INLINE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map)); }

// Loads one box of a tensor. Coordinates go from the innermost axis out. Elements outside the tensor load as zeros, and
// are not stored.
INLINE void tma_load(u32 to, const TensorMap& map, int a, int b, int c, MBarrier done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        :
        : "r"(to), "l"(&map), "r"(a), "r"(b), "r"(c), "r"(done.address)
        : "memory");
}
// As `tma_load`, into the same address in both blocks of a cluster of two.
INLINE void tma_load_multicast(u32 to, const TensorMap& map, int a, int b, int c, MBarrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(a), "r"(b), "r"(c), "r"(done.address), "h"((u16)3)
                 : "memory");
}

template <bool ADD> INLINE void tma_store(u32 from, const TensorMap& map, int a, int b, int c, int d) {
#define BOX                                                                                                   \
    " [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;" ::"l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), \
        "r"(from) : "memory"
    if (ADD) asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group" BOX);
    else asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group" BOX);
#undef BOX
}
// Waits until all but this thread's PENDING latest TMA stores have read their shared memory.
template <int PENDING> INLINE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

// wgmma's descriptor of a swizzled tile. In a transposed tile, `leading_bytes` is the step to the next 64 columns.
// Adding n to a descriptor moves it by 16 n bytes.
INLINE u64 smem_descriptor(u32 address, u32 leading_bytes = 16) {
    return 0x40000040ull << 32 | leading_bytes / 16 << 16 | address / 16 % 0x4000;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// wgmma writes its accumulators asynchronously. This keeps the compiler from moving their uses across `wgmma_wait`.
template <int COUNT> INLINE void fence_regs(f32 (&acc)[COUNT]) {
    FOR_UNROLL(i, COUNT) asm volatile("" : "+f"(acc[i]) : : "memory");
}
template <int COUNT> INLINE void fence_regs(i32 (&acc)[COUNT]) {
    FOR_UNROLL(i, COUNT) asm volatile("" : "+r"(acc[i]) : : "memory");
}

// One wgmma has M = 64 and 32 bytes of K. A lane's accumulator 4 j + 2 h + e is at column 8 j + 2 (lane % 4) + e, and
// at row lane / 4 + 8 h of its warp's 16. Kernels call h `half`. Inline assembly must list every register, hence these
// macros.
// clang-format off
#define REGS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGS_16 REGS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGS_32 REGS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGS_48 REGS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define REGS_64 REGS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGS_68 REGS_64 ", %64, %65, %66, %67"
#define REGS_96 REGS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGS_128 REGS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ACC_4(kind, i) kind(acc[i]), kind(acc[i + 1]), kind(acc[i + 2]), kind(acc[i + 3])
#define ACC_8(kind, i) ACC_4(kind, i), ACC_4(kind, i + 4)
#define ACC_16(kind, i) ACC_8(kind, i), ACC_8(kind, i + 8)
#define ACC_32(kind, i) ACC_16(kind, i), ACC_16(kind, i + 16)
#define ACC_48(kind, i) ACC_32(kind, i), ACC_8(kind, i + 32), ACC_8(kind, i + 40)
#define ACC_64(kind, i) ACC_32(kind, i), ACC_32(kind, i + 32)
#define ACC_68(kind, i) ACC_64(kind, i), ACC_4(kind, i + 64)
#define ACC_96(kind, i) ACC_64(kind, i), ACC_32(kind, i + 64)
#define ACC_128(kind, i) ACC_64(kind, i), ACC_64(kind, i + 64)
// `accumulate` is the operand after the accumulators: false overwrites them. `rest` is the text of the other operands.
#define WGMMA(form, count, kind, rest, ...)                                                                    \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %" #count ", 0; wgmma.mma_async.sync.aligned.m64" form      \
                 " {" REGS_##count "}, " rest ";}" : ACC_##count(kind, 0) : "r"((int)accumulate), __VA_ARGS__)

// acc += a · bᵀ, with both operands in shared memory (SS). The first parameter selects the element type.
#define DEFINE_WGMMA_SS(columns, count, operands)                                                           \
    INLINE void wgmma_ss(bf16, f32 (&acc)[count], u64 a, u64 b, bool accumulate) {                         \
        WGMMA("n" #columns "k16.f32.bf16.bf16", count, "+f", operands ", add, 1, 1, 0, 0", "l"(a), "l"(b)); \
    }                                                                                                \
    INLINE void wgmma_ss(fp8, f32 (&acc)[count], u64 a, u64 b, bool accumulate) {                          \
        WGMMA("n" #columns "k32.f32.e4m3.e4m3", count, "+f", operands ", add, 1, 1", "l"(a), "l"(b)); \
    }                                                                                                \
    INLINE void wgmma_ss(i8, i32 (&acc)[count], u64 a, u64 b, bool accumulate) {                     \
        WGMMA("n" #columns "k32.s32.s8.s8", count, "+r", operands ", add", "l"(a), "l"(b));          \
    }
DEFINE_WGMMA_SS(16, 8, "%9, %10")
DEFINE_WGMMA_SS(32, 16, "%17, %18")
DEFINE_WGMMA_SS(64, 32, "%33, %34")
DEFINE_WGMMA_SS(96, 48, "%49, %50")
DEFINE_WGMMA_SS(128, 64, "%65, %66")
DEFINE_WGMMA_SS(192, 96, "%97, %98")
DEFINE_WGMMA_SS(256, 128, "%129, %130")
// clang-format on
