//! Schedules, solvers, noise, and the images that go in and out.

pub(crate) mod flow;
pub(crate) mod image;
pub mod image_io;
pub(crate) mod noise;

pub use flow::{Method, Schedule, Solver, timestep_features, warp};
pub use image::{Filter, Picture};
pub use noise::{given_or_normal, normal_frames, normal_values};
