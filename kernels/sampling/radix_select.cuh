// Radix selection over a row of logits by one block: the cutoff of top-k or of top-p, with no sort. Weights are
// integers, so their sums do not depend on the order of the atomics, and a run always gives the same cutoff.

constexpr int SELECT_THREADS = 1024, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * SELECT_THREADS, "each thread scans two bins");

// The cutoff that every token but a banned one reaches.
constexpr u64 NO_CUTOFF = 1;

struct Row {
    const f32* logits;
    // Each token's group, and a bit for each group that must not be sampled.
    const u8* groups;
    u32 vocabulary, banned_groups;

    // A number that orders tokens by their logits, with the first of equal logits ahead. It is 0 for a banned token.
    INLINE u64 sort_key(u32 token, f32 logit) const {
        const u32 bits = __float_as_uint(logit), ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
        const bool is_banned = banned_groups != 0 && (banned_groups >> (groups[token] & 31) & 1);
        return is_banned ? 0 : (u64)ordered << 32 | ~token;
    }

    // Calls `visit(sort key, logit)` for this thread's tokens at or above a cutoff. Several loads are in flight at once.
    template <class Visit> INLINE void for_each(u64 cutoff, Visit visit) const {
        constexpr int LOADS = 8;
        for (u32 first = threadIdx.x; first < vocabulary; first += LOADS * SELECT_THREADS) {
            f32 values[LOADS];
            u64 keys[LOADS];
            FOR_UNROLL(i, LOADS) {
                const u32 token = min(first + i * SELECT_THREADS, vocabulary - 1);
                values[i] = logits[token];
                keys[i] = sort_key(token, values[i]);
            }
            FOR_UNROLL(i, LOADS) {
                if (first + i * SELECT_THREADS < vocabulary && keys[i] >= cutoff) visit(keys[i], values[i]);
            }
        }
    }
};

struct Selection {
    // For each bin, its tokens and the two words of their weight. Shared memory has no quick 64-bit atomics.
    u32 count[BINS], low[BINS], high[BINS];
    u64 warp_totals[SELECT_THREADS / 32];
    // The bin that holds the cutoff, the weight that is still to be taken from it, and whether all its tokens are kept.
    u64 remaining;
    u32 bin;
    bool is_kept_whole;

    INLINE void add_weight(u32 index, u64 weight) {
        const u32 before = atomicAdd(&low[index], (u32)weight);
        const u32 upper = (u32)(weight >> 32) + (before + (u32)weight < before);
        if (upper != 0) atomicAdd(&high[index], upper);
    }

    // The sum of `value` over the threads before this one, and over all of them.
    INLINE u64 exclusive_scan(u64 value, u64& total) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        u64 sum = value;
        for (int distance = 1; distance < 32; distance *= 2) {
            const u64 other = __shfl_up_sync(~0u, sum, distance);
            if (lane >= distance) sum += other;
        }
        if (lane == 31) warp_totals[warp] = sum;
        __syncthreads();
        total = 0;
        for (u32 other = 0; other < SELECT_THREADS / 32; other++) {
            if (other < warp) sum += warp_totals[other];
            total += warp_totals[other];
        }
        return sum - value;
    }
};

// Of the tokens at or above `floor`, finds the fewest likeliest whose weights reach `target(their total weight)`, and
// gives a cutoff that only they reach. Each token weighs `weight(logit)` if WEIGHTED, and else 1.
template <bool WEIGHTED, class Weight, class Target>
INLINE u64 radix_select(Selection& selection, const Row& row, u64 floor, Weight weight, Target target) {
    u64 prefix = 0, remaining = 0;
    for (int unknown_bits = 64; unknown_bits > 0;) {
        const int shift = max(unknown_bits - DIGIT_BITS, 0);
        const u64 unknown = ~0ull >> (64 - unknown_bits);
        for (int bin = threadIdx.x; bin < BINS; bin += SELECT_THREADS)
            selection.count[bin] = selection.low[bin] = selection.high[bin] = 0;
        __syncthreads();
        row.for_each(floor, [&](u64 key, f32 logit) {
            if ((key & ~unknown) != prefix) return;
            const u32 bin = (key & unknown) >> shift;
            atomicAdd(&selection.count[bin], 1u);
            if (WEIGHTED) selection.add_weight(bin, weight(logit));
        });
        __syncthreads();

        // The scan runs from the likeliest bin down.
        auto weight_of = [&](u32 bin) -> u64 {
            return WEIGHTED ? (u64)selection.high[bin] << 32 | selection.low[bin] : selection.count[bin];
        };
        const u32 upper_bin = BINS - 1 - 2 * threadIdx.x;
        const u64 upper = weight_of(upper_bin), lower = weight_of(upper_bin - 1);
        u64 total;
        const u64 before = selection.exclusive_scan(upper + lower, total);
        if (unknown_bits == 64) {
            remaining = max(target(total), 1ull);
            if (remaining >= total) return floor;
        }
        if (before < remaining && remaining <= before + upper + lower) {
            const bool is_upper = remaining <= before + upper;
            const u32 bin = is_upper ? upper_bin : upper_bin - 1;
            const u64 left = remaining - before - (is_upper ? 0 : upper);
            selection.bin = bin;
            selection.remaining = left;
            selection.is_kept_whole = selection.count[bin] == 1 || left == (is_upper ? upper : lower);
        }
        __syncthreads();
        prefix |= (u64)selection.bin << shift;
        remaining = selection.remaining;
        unknown_bits = selection.is_kept_whole ? 0 : shift;
    }
    return max(prefix, floor);
}
