//! The files that commands write.

mod destination;
mod mp4;
mod still;
mod tensors;
mod video;
mod y4m;

pub use destination::{Destination, ending, labelled};
pub use still::Still;
use video::Encoder;
pub use video::{Container, Format, Writer};
