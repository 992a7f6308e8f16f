//! Split-KV for the last wave: when it has too few query tiles to fill the GPU, each is split along its keys.

const MAX_SPLITS: usize = 32;
/// An uneven split's share of the keys is counted in this many parts.
const UNEVEN_PARTS: usize = 256;
/// One split's partial result in the workspace: 68 floats for each of 384 threads.
const PARTIAL_BYTES: usize = 68 * 384 * size_of::<f32>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    /// The tiles that one block computes whole, the other tiles, and how many splits each of those has.
    pub whole_tiles: usize,
    pub split_tiles: usize,
    pub splits: usize,
    /// If the splits are uneven, the first one's share of the keys, in `UNEVEN_PARTS`.
    pub first_share: usize,
    /// If the splits are uneven, the blocks that have no tile in the last wave, and so take all the second splits.
    pub spare_blocks: usize,
}

impl Split {
    /// The schedule whose last block finishes soonest. `overhead` is the time, in key tiles, that a split takes to load its
    /// queries, and to store and merge its partial result.
    pub fn choose(tiles: usize, key_tiles: usize, blocks: usize, overhead: usize) -> Self {
        let split_tiles = tiles % blocks;
        let whole = Self { whole_tiles: tiles, split_tiles: 0, splits: 1, first_share: 0, spare_blocks: 0 };
        if split_tiles == 0 {
            return whole;
        }
        let (split, spare_blocks) =
            (Self { whole_tiles: tiles - split_tiles, split_tiles, ..whole }, blocks - split_tiles);
        let even = (2..=MAX_SPLITS).map(|splits| {
            let time = (split_tiles * splits).div_ceil(blocks) * (key_tiles.div_ceil(splits) + overhead);
            (time, Self { splits, ..split })
        });
        let uneven = (UNEVEN_PARTS / 2..UNEVEN_PARTS).filter(|_| spare_blocks < split_tiles).map(|parts| {
            let first = (key_tiles * parts).div_ceil(UNEVEN_PARTS);
            let time = (first + overhead).max(split_tiles.div_ceil(spare_blocks) * (key_tiles - first + overhead));
            (time, Self { splits: 2, first_share: parts, spare_blocks, ..split })
        });
        // The merge reads the splits one after another, so each adds a little.
        let best = [(key_tiles, whole)]
            .into_iter()
            .chain(even)
            .chain(uneven)
            .min_by_key(|(time, split)| 8 * time + split.splits);
        best.map_or(whole, |(_, split)| split)
    }

    pub fn work_items(&self) -> usize {
        self.whole_tiles + self.split_tiles * self.splits
    }

    pub fn bytes(&self) -> usize {
        self.split_tiles * self.splits * PARTIAL_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::Split;

    fn choose(tiles: usize, key_tiles: usize) -> [usize; 4] {
        let split = Split::choose(tiles, key_tiles, 132, 3);
        [split.whole_tiles, split.split_tiles, split.splits, split.spare_blocks]
    }

    #[test]
    fn only_a_long_last_wave_with_idle_blocks_is_split() {
        assert_eq!([choose(792, 220), choose(888, 2)], [[792, 0, 1, 0], [888, 0, 1, 0]]);
        assert_eq!(choose(28, 32), [0, 28, 4, 0]);
    }

    #[test]
    fn a_last_wave_that_is_nearly_full_is_split_unevenly() {
        assert_eq!([choose(888, 220), choose(108, 256)], [[792, 96, 2, 36], [0, 108, 2, 24]]);
        // Five second splits of 40 + 3 key tiles take about as long as a first one of 216 + 3.
        assert_eq!(Split::choose(108, 256, 132, 3).first_share, 216);
    }
}
