//! Split-KV for the last wave: when it has too few query tiles to fill the GPU, each is split along its keys.

/// A split's overhead, in key tiles: loading its queries, and storing and merging its partial result.
const SPLIT_COST: usize = 3;
const MAX_SPLITS: usize = 32;
/// One split's partial result in the workspace: 68 floats for each of 384 threads.
const PARTIAL_BYTES: usize = 68 * 384 * size_of::<f32>();

#[derive(Debug, PartialEq)]
pub struct Split {
    /// The tiles that one block computes whole, the other tiles, and how many splits each of those has.
    pub whole_tiles: usize,
    pub split_tiles: usize,
    pub splits: usize,
}

impl Split {
    pub fn choose(tiles: usize, key_tiles: usize, blocks: usize) -> Self {
        let split_tiles = tiles % blocks;
        let time = |splits: &usize| {
            (split_tiles * splits).div_ceil(blocks)
                * (key_tiles.div_ceil(*splits) + if *splits > 1 { SPLIT_COST } else { 0 })
        };
        // The merge reads the splits one after another, so each adds a little.
        match (1..=MAX_SPLITS).min_by_key(|splits| 8 * time(splits) + splits) {
            Some(splits @ 2..) => Self { whole_tiles: tiles - split_tiles, split_tiles, splits },
            _ => Self { whole_tiles: tiles, split_tiles: 0, splits: 1 },
        }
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

    #[test]
    fn only_a_long_last_wave_with_idle_blocks_is_split() {
        assert_eq!(Split::choose(888, 220, 132), Split { whole_tiles: 792, split_tiles: 96, splits: 4 });
        assert_eq!(Split::choose(28, 32, 132), Split { whole_tiles: 0, split_tiles: 28, splits: 4 });
        assert_eq!([Split::choose(792, 220, 132).split_tiles, Split::choose(888, 2, 132).split_tiles], [0, 0]);
    }
}
