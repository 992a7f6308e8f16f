//! The flag `--seed`.

use crate::console::CONSOLE;
use anyhow::{Context, Result};
use rillet_rs::Rank;
use std::str::FromStr;
use std::sync::OnceLock;

/// The program's one random seed, which the ranks that are its threads share.
static RANDOM: OnceLock<u32> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Seed {
    Given(i64),
    Random,
}

impl FromStr for Seed {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            text if text.eq_ignore_ascii_case("random") => Ok(Self::Random),
            text => text.parse().map(Self::Given).ok().context("give a whole number, or random"),
        }
    }
}

impl Seed {
    /// A random seed is printed, so that the result can be made again.
    pub fn value(self) -> Result<i64> {
        let Self::Given(seed) = self else {
            let fresh = getrandom::u32()?;
            let seed = *RANDOM.get_or_init(|| fresh);
            CONSOLE.say(&format!("seed: {seed}"));
            return Ok(seed.into());
        };
        Ok(seed)
    }
}

/// Makes the ranks that are processes take one random seed.
pub fn share_among(rank: &Rank) {
    if let Some(number) = rank.shared_random() {
        RANDOM.get_or_init(|| number as u32);
    }
}
