//! Whole networks that several families load.

pub mod autoencoder;
pub(crate) mod clip;
pub mod mot;
pub(crate) mod siglip;
pub mod taehv;
pub mod umt5;
pub mod wan_vae;

pub use clip::{ClipConfig, ClipVision};
pub use siglip::{Siglip, SiglipConfig};
