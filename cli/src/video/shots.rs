//! Shots: the prompts of a repeated `-p`, which steer the stream as it reaches them.

use crate::console::{CONSOLE, items};
use crate::task::Task;
use anyhow::{Context, Result};
use rillet_rs::{Options, Sampler};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::VecDeque;

#[derive(Deserialize, Serialize)]
struct Shot {
    /// Its place among the prompts, from 1. The first only changes the prompt, with no cut.
    number: usize,
    prompt: String,
    /// The stream's frame at which it is to start.
    start: u64,
}

/// The shots that have yet to start.
#[derive(Default, Deserialize, Serialize)]
pub struct Shots {
    waiting: VecDeque<Shot>,
    /// The stream's frame at which the first shot starts.
    origin: u64,
}

impl Shots {
    /// `lengths` has each shot's frames, or one number for all of them together.
    pub fn new(prompts: &[String], lengths: &[u64]) -> Self {
        let start = |index: usize| match lengths {
            [total] => (u128::from(*total) * index as u128 / prompts.len() as u128) as u64,
            _ => lengths.iter().take(index).fold(0, |sum: u64, length| sum.saturating_add(*length)),
        };
        let shot =
            |(index, prompt): (usize, &String)| Shot { number: index + 1, prompt: prompt.clone(), start: start(index) };
        Self { waiting: prompts.iter().enumerate().map(shot).collect(), origin: 0 }
    }

    /// For a new stream, which is created with the first prompt.
    pub fn without_first(mut self) -> Self {
        self.waiting.pop_front();
        self
    }

    /// Puts the shots after this many frames that the stream has already.
    pub fn delay(&mut self, frames: u64) {
        self.waiting.iter_mut().for_each(|shot| shot.start = shot.start.saturating_add(frames));
        self.origin = frames;
    }

    /// Starts the next shot, if the edge between blocks that is nearest to its start has come. Each gets a block at least.
    pub fn steer(&mut self, task: Task, sampler: &mut Sampler) -> Result<()> {
        let Some(Shot { number, prompt, start }) = self.waiting.front() else { return Ok(()) };
        let stream = sampler.describe()?;
        let counts = stream["finished_frames"].as_u64().zip(stream["block_frames"].as_u64());
        let (finished, block) =
            counts.with_context(|| format!("{} does not describe its blocks, so it takes one -p", task.title()))?;
        if *number > 1 && (finished <= self.origin || finished + block / 2 < *start) {
            return Ok(());
        }
        let can_cut = task.has_update("cut")
            && (stream["controls"].is_null() || items(&stream["controls"]).any(|name| name == "cut"));
        let update =
            if can_cut && *number > 1 { json!({"prompt": prompt, "cut": true}) } else { json!({"prompt": prompt}) };
        sampler.update(&Options::new(&update)?)?;
        if finished != *start {
            let side = if finished < *start { "early" } else { "late" };
            CONSOLE.say(&format!(
                "shot {number} starts {} frames {side}, at the edge of a block",
                finished.abs_diff(*start)
            ));
        }
        self.waiting.pop_front();
        Ok(())
    }

    pub fn warn_of_unused(&self) {
        if let Some(Shot { number, .. }) = self.waiting.front() {
            CONSOLE.say(&format!(
                "warning: the video ended before shot {number}, since each takes a block at least; raise --frames"
            ));
        }
    }
}
