//! What each block of a stream is conditioned on: its prompt, a weighted mix of several, or a step of a transition between two.

mod mixing;
mod schedule;
mod steering;

pub use mixing::{Blend, Interpolation};
pub use schedule::{Prompt, PromptSchedule, SavedPrompts};
pub use steering::{PromptChange, Steering};
