//! The files that commands write.

mod appender;
mod destination;
mod fragments;
mod h264;
mod inputs;
mod mp4;
mod still;
mod tensors;
mod video;
mod y4m;
mod yuv;

use appender::Appender;
pub use destination::{Destination, ending, labelled};
pub use inputs::Inputs;
pub use still::{Image, Still};
pub use video::{Container, Writer};
use video::{Encoder, Format};
pub use yuv::MOST_SD_ROWS;
