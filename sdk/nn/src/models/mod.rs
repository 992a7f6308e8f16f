//! Whole networks that several families load.

pub mod autoencoder;
pub mod mot;
pub(crate) mod siglip;
pub mod umt5;

pub use siglip::{Siglip, SiglipConfig};
