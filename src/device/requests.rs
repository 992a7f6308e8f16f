//! Device operations as both devices receive them. `rillet_plugin.h` documents the fields.

use rillet_abi as abi;
use rillet_base::{Error, Result, Tensor, bail, ensure, error};

pub struct Matmul {
    pub a: Tensor,
    pub b: Tensor,
    pub bias: Option<Tensor>,
    pub out: Tensor,
    pub gelu: bool,
    pub accumulate: bool,
}

impl Matmul {
    pub fn validate(&self) -> Result<()> {
        let Self { a, b, bias, out, .. } = self;
        let matrix =
            |x: &Tensor| x.rank() == 2 && x.dtype().is_float() && x.strides().iter().all(|stride| *stride >= 0);
        let fits = [a, b, out].into_iter().all(matrix) && {
            let ([m, k], [n, depth]) = (a.dims(), b.dims());
            k == depth && k > 0 && out.shape() == [m, n]
        };
        ensure!(fits, InvalidArgument, "matmul cannot take {a:?} and {b:?} to {out:?}");
        let laid_out = a.is_dense_from(1) && out.is_dense_from(1) && (b.is_dense_from(1) || b.strides()[0] == 1);
        ensure!(laid_out, InvalidArgument, "matmul needs dense rows");
        let suits = |bias: &Tensor| bias.shape() == &out.shape()[1..] && bias.dtype() == out.dtype() && bias.is_dense();
        ensure!(bias.as_ref().is_none_or(suits), InvalidArgument, "the bias {bias:?} does not suit {out:?}");
        ensure!(!(self.gelu && self.accumulate), InvalidArgument, "matmul cannot both activate and accumulate");
        Ok(())
    }
}

pub struct Convolution {
    pub input: Tensor,
    pub weight: Tensor,
    pub out: Tensor,
    pub stride: [usize; 3],
    pub pad_before: [usize; 3],
    pub pad_after: [usize; 3],
}

impl Convolution {
    pub fn validate(&self) -> Result<()> {
        let Self { input, weight, out, .. } = self;
        let usable = |x: &Tensor, rank| x.rank() == rank && x.is_dense() && x.dtype().is_float() && x.elements() > 0;
        let side_fits = |axis: usize| {
            let padded = input.shape()[axis] + self.pad_before[axis] + self.pad_after[axis];
            let steps =
                padded.checked_sub(weight.shape()[axis + 1]).and_then(|room| room.checked_div(self.stride[axis]));
            steps == Some(out.shape()[axis] - 1)
        };
        let fits = usable(input, 4) && usable(weight, 5) && usable(out, 4) && (0..3).all(side_fits);
        let channels = fits && input.shape()[3] == weight.shape()[4] && out.shape()[3] == weight.shape()[0];
        ensure!(channels, InvalidArgument, "convolution cannot take {input:?} and {weight:?} to {out:?}");
        Ok(())
    }
}

/// The rule that makes one tensor of a recipe; `tests/golden/README.md` defines it.
#[derive(Clone, Copy)]
pub struct Recipe {
    pub seed: u64,
    pub center: f32,
    pub spread: f32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum PixelFormat {
    Rgb8 = abi::FORMAT_RGB8,
    Rgba8 = abi::FORMAT_RGBA8,
    Bgra8 = abi::FORMAT_BGRA8,
    Rgb32f = abi::FORMAT_RGB32F,
}

impl PixelFormat {
    pub fn from_abi(code: u32) -> Result<Self> {
        match [Self::Rgb8, Self::Rgba8, Self::Bgra8, Self::Rgb32f].into_iter().find(|format| *format as u32 == code) {
            Some(format) => Ok(format),
            None => bail!(InvalidArgument, "unknown pixel format {code}"),
        }
    }

    pub fn pixel_bytes(self) -> usize {
        match self {
            Self::Rgb8 => 3,
            Self::Rgba8 | Self::Bgra8 => 4,
            Self::Rgb32f => 12,
        }
    }
}

pub fn not_finite(stage: &str) -> Error {
    error!(NotFinite, "NaN or infinity in {stage}; look for damaged weights, or an input or guidance that is too large")
}

/// A copy's axes as `(length, source stride, destination stride)`, with those that continue one another joined.
pub fn joined_axes(from: &Tensor, to: &Tensor) -> Vec<(usize, isize, isize)> {
    let mut axes: Vec<(usize, isize, isize)> = Vec::new();
    for axis in (0..from.rank()).filter(|axis| from.shape()[*axis] != 1) {
        let (length, source, target) = (from.shape()[axis], from.strides()[axis], to.strides()[axis]);
        match axes.last_mut() {
            Some(outer) if outer.1 == source * length as isize && outer.2 == target * length as isize => {
                *outer = (outer.0 * length, source, target);
            }
            _ => axes.push((length, source, target)),
        }
    }
    if axes.is_empty() { vec![(1, 1, 1)] } else { axes }
}
