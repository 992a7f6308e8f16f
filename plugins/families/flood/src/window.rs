//! The rolling window: the frames that a step sees, with their prompts and root motion. It holds no tensor.

use crate::config::ROOT;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;

/// The frames that are being denoised, and the updates that each gets.
pub const ACTIVE: usize = 30;
pub const SIZES: [usize; 4] = [60, 90, 120, 150];
pub const MAX_WINDOW: usize = SIZES[3];

pub type Root = [f32; ROOT];

#[derive(Clone, Deserialize, Serialize)]
pub struct Frame<Prompt> {
    pub root: Root,
    pub prompt: Prompt,
}

/// Saved state holds a window under these field names.
#[derive(Clone, Deserialize, Serialize)]
pub struct Window<Prompt> {
    pub size: usize,
    /// By age: the newest comes first.
    pub frames: VecDeque<Frame<Prompt>>,
    pub steps: usize,
    /// Frames with a lower number are hidden from attention.
    pub cutoff: usize,
    pub resets: usize,
}

/// What a step does to the pending frames before it adds its own.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Replan {
    /// Their new root rows, oldest first.
    pub roots: Vec<Root>,
    /// Whether they take the step's prompt.
    pub text: bool,
}

impl<Prompt: Clone + PartialEq> Window<Prompt> {
    pub fn new(size: usize) -> Self {
        Self { size, frames: VecDeque::new(), steps: 0, cutoff: 0, resets: 0 }
    }

    /// The same window, with each prompt in another form.
    pub fn with_prompts<Other, E>(
        &self,
        mut convert: impl FnMut(&Prompt) -> Result<Other, E>,
    ) -> Result<Window<Other>, E> {
        let frames = self.frames.iter().map(|frame| Ok(Frame { root: frame.root, prompt: convert(&frame.prompt)? }));
        let Self { size, steps, cutoff, resets, .. } = *self;
        Ok(Window { size, frames: frames.collect::<Result<_, E>>()?, steps, cutoff, resets })
    }

    /// Whether a window from saved state is one that steps could have led to.
    pub fn is_valid(&self) -> bool {
        SIZES.contains(&self.size) && self.frames.len() == self.steps.min(self.size) && self.cutoff <= self.committed()
    }

    pub fn pending(&self) -> usize {
        self.steps.min(ACTIVE - 1)
    }

    pub fn committed(&self) -> usize {
        self.steps - self.pending()
    }

    /// The frames that the latest step sees.
    pub fn visible(&self) -> usize {
        self.frames.len().min(self.steps - self.cutoff)
    }

    pub fn visible_history(&self) -> usize {
        self.visible().saturating_sub(ACTIVE)
    }

    /// The frame that the latest step commits.
    pub fn finished(&self) -> Option<&Frame<Prompt>> {
        self.frames.get(ACTIVE - 1)
    }

    pub fn step(&mut self, new: Frame<Prompt>, replan: &Replan, reset_history: bool) {
        if reset_history && self.frames.front().is_some_and(|last| last.prompt != new.prompt) {
            (self.cutoff, self.resets) = (self.committed(), self.resets + 1);
        }
        let pending = self.pending();
        for (index, frame) in self.frames.range_mut(..pending).rev().enumerate() {
            frame.root = replan.roots.get(index).copied().unwrap_or(frame.root);
            if replan.text {
                frame.prompt = new.prompt.clone();
            }
        }
        self.frames.truncate(self.size - 1);
        self.frames.push_front(new);
        self.steps += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rillet_sdk::math::split_mix;

    /// Against frames that are all kept, and numbered from the start.
    #[test]
    fn any_steps_keep_to_the_schedule() {
        for seed in 0..24 {
            let (size, reset_history) = (SIZES[seed as usize % 4], seed % 3 > 0);
            let (mut window, mut all, mut cutoff) = (Window::new(size), Vec::<(f32, u64)>::new(), 0);
            for s in 0..400usize {
                let draw = |which: u64, below: u64| split_mix(seed, 4 * s as u64 + which) % below;
                let prompt = if draw(0, 4 * seed + 1) == 0 { draw(1, 3) } else { all.last().map_or(0, |last| last.1) };
                let (a, b) = (s.saturating_sub(29), (s + 1).saturating_sub(size));
                if reset_history && s > 0 && all[s - 1].1 != prompt {
                    cutoff = a;
                }
                let roots = (a..s).map(|frame| [(s * frame) as f32; 3]).filter(|_| draw(2, 7) == 0).collect();
                let replan = Replan { roots, text: draw(3, 9) == 0 };
                all[a..].iter_mut().zip(&replan.roots).for_each(|(frame, root)| frame.0 = root[0]);
                all[a..].iter_mut().filter(|_| replan.text).for_each(|frame| frame.1 = prompt);
                all.push((s as f32, prompt));

                window.step(Frame { root: [s as f32; 3], prompt }, &replan, reset_history);
                let seen: Vec<_> = window
                    .frames
                    .iter()
                    .take(window.visible())
                    .rev()
                    .map(|frame| (frame.root[0], frame.prompt))
                    .collect();
                assert_eq!(seen, all[b.max(cutoff)..]);
                assert_eq!(window.visible_history(), a.saturating_sub(b.max(cutoff)));
                assert_eq!(window.finished().map(|frame| frame.root[0]), (s >= 29).then_some(all[a].0));
            }
        }
    }
}
