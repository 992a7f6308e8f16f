//! Crossing into and out of C: errors, the guard around each call, and the caller's callbacks.

pub mod calls;
pub mod error;
mod reporter;

pub use reporter::{Report, Reporter};
