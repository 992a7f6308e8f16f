//! The files that commands write.

mod appender;
mod destination;
mod fragments;
mod h264;
mod inputs;
pub mod metadata;
mod mp4;
mod still;
mod tensors;
mod video;
mod y4m;
pub mod yuv;

use appender::Appender;
pub use destination::{Destination, ending, labelled};
pub use inputs::Inputs;
pub use still::{Image, Still};
use video::Encoder;
pub use video::Format;
pub use video::{Container, Writer};
pub use yuv::MOST_SD_ROWS;
