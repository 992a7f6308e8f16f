//! Sharing out the last wave. When its tiles of queries are too few for the blocks, each is split along its keys.

/// What a part costs beyond its keys, in tiles of keys: its queries, and writing and merging its sums.
const PART_COST: usize = 3;
const MOST_PARTS: usize = 32;
/// What one part leaves in the workspace: 68 floats for each of 384 threads.
const PART_BYTES: usize = 68 * 384 * size_of::<f32>();

#[derive(Debug, PartialEq)]
pub struct Split {
    /// The tiles that one block takes whole, and the others.
    pub whole: usize,
    pub rest: usize,
    pub parts: usize,
}

impl Split {
    pub fn choose(tiles: usize, key_tiles: usize, blocks: usize) -> Self {
        let rest = tiles % blocks;
        let time = |parts: &usize| {
            (rest * parts).div_ceil(blocks) * (key_tiles.div_ceil(*parts) + if *parts > 1 { PART_COST } else { 0 })
        };
        // The merge reads the parts one after another.
        match (1..=MOST_PARTS).min_by_key(|parts| 8 * time(parts) + parts) {
            Some(parts @ 2..) => Self { whole: tiles - rest, rest, parts },
            _ => Self { whole: tiles, rest: 0, parts: 1 },
        }
    }

    pub fn items(&self) -> usize {
        self.whole + self.rest * self.parts
    }

    pub fn bytes(&self) -> usize {
        self.rest * self.parts * PART_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::Split;

    #[test]
    fn only_a_long_last_wave_with_idle_blocks_is_split() {
        assert_eq!(Split::choose(888, 220, 132), Split { whole: 792, rest: 96, parts: 4 });
        assert_eq!(Split::choose(28, 32, 132), Split { whole: 0, rest: 28, parts: 4 });
        assert_eq!([Split::choose(792, 220, 132).rest, Split::choose(888, 2, 132).rest], [0, 0]);
    }
}
