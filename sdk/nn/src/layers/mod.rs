//! Layers that hold weights.

pub(crate) mod conv_cache;
pub(crate) mod convolution;
pub(crate) mod linear;
pub(crate) mod spatial_attention;
pub(crate) mod upsample;

pub use conv_cache::{ConvCache, with_frames};
pub use convolution::Conv;
pub use linear::{Joined, Linear, Share};
pub use spatial_attention::SpatialAttention;
pub use upsample::{Duplicate, Upsample};
