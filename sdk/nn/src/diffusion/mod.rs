//! Sampling from flow-matching diffusion models: schedules, solvers, guidance, noise and the denoising loop.
//!
//! A noisy latent is `x = (1 − σ) · clean + σ · noise`, and a model predicts the velocity `noise − clean`
//! (rectified flow, arXiv:2209.03003). Start with [`DenoisingLoop`].

mod denoising;
mod image;
pub mod image_io;
mod noise;
mod schedule;
mod solver;
pub mod step_cache;
mod timestep;

pub use denoising::{DenoisingLoop, Guidance, Phase, Prediction, StateKeys};
pub use image::{Filter, RgbImage};
pub use noise::{given_or_normal, normal_frames, normal_values};
pub use schedule::{Schedule, shift_sigma};
pub use solver::{EulerWeights, Solver};
pub use timestep::timestep_features;
