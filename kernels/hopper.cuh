// Hopper's own instructions: barriers in shared memory, the copy engine (TMA) and warpgroup products (wgmma).
// Shared memory is named by its 32-bit address.

// A CUtensorMap, which the host encodes.
struct alignas(64) TensorMap { u64 words[16]; };

[[maybe_unused]] constexpr int WARPGROUP = 128;
// Tiles are rows of this many bytes. The 16-byte pieces of a row are swizzled by the row's number.
constexpr int ROW_BYTES = 128;
INLINE u32 swizzled(u32 row, u32 byte) { return row * ROW_BYTES + (byte ^ row % 8 * 16); }

// A value that the compiler knows to be the same across the warp.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

template <int REGISTERS> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// Makes this thread's stores to shared memory visible to the copy engine and the tensor cores.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void meet(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
INLINE void pass(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

struct Barrier {
    u32 address;

    INLINE void start(int arrivals) const { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }
    INLINE void arrive_in_block(u32 rank) const {
        asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
                     ::"r"(address), "r"(rank) : "memory");
    }
    INLINE void expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    INLINE void wait(u32 phase) const {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                     ::"r"(address), "r"(phase) : "memory");
    }
};

// One side's place in a ring of stages that a producer fills and consumers empty.
template <int COUNT> struct Ring {
    static constexpr int BYTES = 16 * COUNT;
    u32 barriers, stage = 0, phase = 0;

    INLINE Barrier full() const { return {barriers + 16 * stage}; }
    INLINE Barrier empty() const { return {barriers + 16 * stage + 8}; }
    INLINE void advance() {
        if (++stage == COUNT) stage = 0, phase ^= 1;
    }
    INLINE void start(int consumers) const {
        EACH(i, COUNT) Barrier{barriers + 16 * i}.start(1), Barrier{barriers + 16 * i + 8}.start(consumers);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    INLINE Barrier claim(u32 bytes) const {
        empty().wait(phase ^ 1);
        full().expect(bytes);
        return full();
    }
    INLINE void await() const { full().wait(phase); }
};

INLINE void load_bytes(u32 to, const void* from, u32 bytes, Barrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(done.address) : "memory");
}

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Coordinates go from the innermost axis out. What lies outside the tensor reads as zeros, and is not written.
INLINE void load_box(u32 to, const TensorMap& map, int a, int b, int c, Barrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(&map), "r"(a), "r"(b), "r"(c), "r"(done.address) : "memory");
}
INLINE void load_box_for_pair(u32 to, const TensorMap& map, int a, int b, int c, Barrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&map), "r"(a), "r"(b), "r"(c), "r"(done.address), "h"((u16)3) : "memory");
}

template <bool ADD> INLINE void store_box(u32 from, const TensorMap& map, int a, int b, int c, int d) {
#define BOX " [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;" ::"l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(from) : "memory"
    if (ADD) asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group" BOX);
    else asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group" BOX);
#undef BOX
}
// Until all but the latest stores of this thread have left shared memory.
template <int LATEST> INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LATEST) : "memory"); }

// A swizzled tile as wgmma takes it. `across` is the step to the next 64 columns of a transposed one.
INLINE u64 operand(u32 address, u32 across = 16) { return 0x40000040ull << 32 | across / 16 << 16 | address / 16 % 0x4000; }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LATEST> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory"); }

// Keeps the compiler from moving the use of sums across the waits around them.
template <int COUNT> INLINE void pin(f32 (&sums)[COUNT]) { EACH(i, COUNT) asm volatile("" : "+f"(sums[i])::"memory"); }
template <int COUNT> INLINE void pin(i32 (&sums)[COUNT]) { EACH(i, COUNT) asm volatile("" : "+r"(sums[i])::"memory"); }

// A product of 64 rows takes 32 bytes of depth. Sum 4 j + 2 h + e of a lane is at column 8 j + 2 (lane % 4) + e, and at
// row lane / 4 + 8 h of its warp's 16. Inline assembly must name each one.
#define SLOTS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLOTS_16 SLOTS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SLOTS_32 SLOTS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_48 SLOTS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_64 SLOTS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SLOTS_68 SLOTS_64 ", %64, %65, %66, %67"
#define SLOTS_96 SLOTS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SLOTS_128 SLOTS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(kind, i) kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3])
#define SUMS_8(kind, i) SUMS_4(kind, i), SUMS_4(kind, i + 4)
#define SUMS_16(kind, i) SUMS_8(kind, i), SUMS_8(kind, i + 8)
#define SUMS_32(kind, i) SUMS_16(kind, i), SUMS_16(kind, i + 16)
#define SUMS_48(kind, i) SUMS_32(kind, i), SUMS_8(kind, i + 32), SUMS_8(kind, i + 40)
#define SUMS_64(kind, i) SUMS_32(kind, i), SUMS_32(kind, i + 32)
#define SUMS_68(kind, i) SUMS_64(kind, i), SUMS_4(kind, i + 64)
#define SUMS_96(kind, i) SUMS_64(kind, i), SUMS_32(kind, i + 64)
#define SUMS_128(kind, i) SUMS_64(kind, i), SUMS_64(kind, i + 64)
// The input after the sums is `add`: false overwrites them. `rest` names the other inputs.
#define WGMMA(form, count, kind, rest, ...)                                                                    \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %" #count ", 0; wgmma.mma_async.sync.aligned.m64" form      \
                 " {" SLOTS_##count "}, " rest ";}" : SUMS_##count(kind, 0) : "r"((int)add), __VA_ARGS__)

// sums += a · bᵀ, both from shared memory.
#define PRODUCTS(columns, count, operands)                                                           \
    INLINE void multiply(bf16, f32 (&sums)[count], u64 a, u64 b, bool add) {                         \
        WGMMA("n" #columns "k16.f32.bf16.bf16", count, "+f", operands ", add, 1, 1, 0, 0", "l"(a), "l"(b)); \
    }                                                                                                \
    INLINE void multiply(fp8, f32 (&sums)[count], u64 a, u64 b, bool add) {                          \
        WGMMA("n" #columns "k32.f32.e4m3.e4m3", count, "+f", operands ", add, 1, 1", "l"(a), "l"(b)); \
    }
PRODUCTS(16, 8, "%9, %10")
PRODUCTS(32, 16, "%17, %18")
PRODUCTS(64, 32, "%33, %34")
PRODUCTS(96, 48, "%49, %50")
PRODUCTS(128, 64, "%65, %66")
PRODUCTS(192, 96, "%97, %98")
PRODUCTS(256, 128, "%129, %130")
