//! Device operations as both devices receive them. `rillet_plugin.h` documents the fields.

use rillet_abi as abi;
use rillet_base::{Dtype, Error, Result, Tensor, bail, ensure, error};

/// The epilogue of a GEMM or a convolution: `out (+)= (gelu(sum · row scale · column scale + bias) + addend) / out scale`.
/// With INT8 groups, the row scales or the out scales are those of the groups.
#[derive(Clone, Default)]
pub struct Epilogue {
    pub row_scales: Option<Tensor>,
    pub column_scales: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub gelu: bool,
    /// SwiGLU in place of GELU, which halves the columns.
    pub gated: bool,
    pub addend: Option<Tensor>,
    pub out_scales: Option<Tensor>,
    pub accumulate: bool,
}

/// With more terms of up to 127², a sum could overflow 32 bits.
const MOST_INT8_DEPTH: usize = 1 << 17;

/// The gates, or the values, that follow one another under SwiGLU.
pub const GATED_RUN: usize = abi::SWIGLU_RUN as usize;

pub const INT8_BLOCK: usize = abi::INT8_BLOCK as usize;

impl Epilogue {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.row_scales, &self.column_scales, &self.bias, &self.addend, &self.out_scales].into_iter().flatten()
    }
}

/// Scales that must be there exactly when they are `needed`.
fn check_scales(what: &str, scales: &Option<Tensor>, needed: bool, shape: &[usize]) -> Result<()> {
    let fits = |scales: &Tensor| scales.dtype() == Dtype::F32 && scales.shape() == shape && scales.is_dense();
    let right = scales.as_ref().map_or(!needed, |scales| needed && fits(scales));
    ensure!(
        right,
        InvalidArgument,
        "`{what}` is {scales:?}; a quantised tensor, and no other, has dense f32 {shape:?}"
    );
    Ok(())
}

fn check_bias(bias: &Option<Tensor>, dtype: Dtype, length: usize) -> Result<()> {
    let suits = |bias: &Tensor| bias.shape() == [length] && bias.dtype() == dtype && bias.is_dense();
    ensure!(bias.as_ref().is_none_or(suits), InvalidArgument, "the bias {bias:?} is not dense {dtype} [{length}]");
    Ok(())
}

fn is_numeric(tensor: &Tensor, rank: usize) -> bool {
    tensor.rank() == rank && (tensor.dtype().is_float() || tensor.dtype().is_quantized())
}

#[derive(Clone)]
pub struct Matmul {
    pub a: Tensor,
    pub b: Tensor,
    pub out: Tensor,
    pub epilogue: Epilogue,
    pub constant_b: bool,
}

impl Matmul {
    /// The columns of a group of `a` and of `out`, for each that is INT8 groups.
    pub fn groups(&self) -> [Option<usize>; 2] {
        [(&self.a, &self.epilogue.row_scales), (&self.out, &self.epilogue.out_scales)].map(|(x, scales)| {
            let scales = scales.as_ref().filter(|scales| x.dtype() == Dtype::I8 && scales.rank() == 2)?;
            x.shape()[1].checked_div(scales.shape()[1])
        })
    }

    pub fn validate(&self) -> Result<()> {
        let Self { a, b, out, epilogue, .. } = self;
        let matrix = |x: &Tensor| is_numeric(x, 2) && x.strides().iter().all(|stride| *stride >= 0);
        let [narrow_a, narrow_b, narrow_out] = [a, b, out].map(|x| x.dtype().is_quantized());
        let typed = (!narrow_a || a.dtype() == b.dtype()) && (!narrow_out || a.dtype() == out.dtype());
        let fits = [a, b, out].into_iter().all(matrix) && typed && {
            let ([m, k], [n, depth]) = (a.dims(), b.dims());
            let whole_runs = !epilogue.gated || (n.is_multiple_of(2 * GATED_RUN) && out.dtype() != Dtype::Fp8);
            let sums_fit = a.dtype() != Dtype::I8 || k <= MOST_INT8_DEPTH;
            k == depth && k > 0 && sums_fit && whole_runs && out.shape() == [m, n >> u8::from(epilogue.gated)]
        };
        ensure!(fits, InvalidArgument, "matmul cannot take {a:?} and {b:?} to {out:?}");
        let laid_out = a.is_dense_from(1) && out.is_dense_from(1) && (b.is_dense_from(1) || b.strides()[0] == 1);
        ensure!(laid_out, InvalidArgument, "matmul needs dense rows");
        let (m, n) = (a.shape()[0], b.shape()[0]);
        check_bias(&epilogue.bias, if narrow_b { Dtype::F32 } else { out.dtype() }, n)?;
        let [a_group, out_group] = self.groups();
        let out_group = out_group.or((out.dtype() == Dtype::I8).then_some(INT8_BLOCK));
        let scales_shape = |x: &Tensor, group: Option<usize>| {
            let Some(group) = group else { return Ok(vec![m]) };
            ensure!(
                [INT8_BLOCK, 2 * INT8_BLOCK].contains(&group) && x.shape()[1].is_multiple_of(group) && x.is_aligned(4),
                InvalidArgument,
                "the rows of {x:?} and their scales are not aligned INT8 groups of 128 or 256 columns"
            );
            Ok(vec![m, x.shape()[1] / group])
        };
        check_scales("a_scales", &epilogue.row_scales, narrow_a, &scales_shape(a, a_group)?)?;
        check_scales("b_scales", &epilogue.column_scales, narrow_b, &[n])?;
        check_scales("out_scales", &epilogue.out_scales, narrow_out, &scales_shape(out, out_group)?)?;
        let plain = !epilogue.gelu && !epilogue.gated && !narrow_out;
        ensure!(
            plain || !epilogue.accumulate,
            InvalidArgument,
            "matmul cannot accumulate after an activation, or in 8 bits"
        );
        Ok(())
    }
}

pub struct Convolution {
    pub inputs: Vec<Tensor>,
    pub weight: Tensor,
    pub out: Tensor,
    pub stride: [usize; 3],
    pub pad_before: [usize; 3],
    pub pad_after: [usize; 3],
    pub winograd: bool,
    pub epilogue: Epilogue,
}

impl Convolution {
    /// Each `[H, W, C]`.
    pub fn frames(&self) -> Vec<Tensor> {
        self.inputs.iter().flat_map(|input| (0..input.shape()[0]).map(|frame| input.at(0, frame))).collect()
    }

    /// The shape of the inputs, concatenated in time.
    pub fn input_shape(&self) -> [usize; 4] {
        let [_, height, width, channels] = self.inputs[0].dims();
        [self.inputs.iter().map(|input| input.shape()[0]).sum(), height, width, channels]
    }

    pub fn validate(&self) -> Result<()> {
        let Self { inputs, weight, out, epilogue, .. } = self;
        let usable = |x: &Tensor, rank| is_numeric(x, rank) && x.is_dense() && x.elements() > 0;
        let alike =
            |x: &Tensor| usable(x, 4) && x.dtype() == inputs[0].dtype() && x.shape()[1..] == inputs[0].shape()[1..];
        let side_fits = |axis: usize| {
            let padded = self.input_shape()[axis] + self.pad_before[axis] + self.pad_after[axis];
            let steps =
                padded.checked_sub(weight.shape()[axis + 1]).and_then(|room| room.checked_div(self.stride[axis]));
            steps.map(|steps| steps + 1) == Some(out.shape()[axis])
        };
        let frames_fit = || {
            let ([outputs, taps_t, taps_y, taps_x, channels], frames) = (weight.dims(), self.input_shape()[0]);
            let is_regular = self.stride == [1; 3]
                && self.pad_before[0] + self.pad_after[0] == 0
                && taps_y.max(taps_x) <= 3
                && self.pad_before.iter().chain(&self.pad_after).all(|padding| *padding <= 1)
                && weight.dtype() != Dtype::Fp8;
            let is_transformed = taps_t == 4 && matches!((frames, out.shape()[0]), (3, 1) | (4, 2));
            match self.winograd {
                true => is_regular && is_transformed && outputs.is_multiple_of(16) && channels.is_multiple_of(16),
                false => side_fits(0),
            }
        };
        let narrow = weight.dtype().is_quantized();
        let fits = !inputs.is_empty()
            && inputs.iter().all(alike)
            && usable(weight, 5)
            && (inputs[0].dtype() == weight.dtype() || !(narrow || inputs[0].dtype().is_quantized()))
            && (weight.dtype() != Dtype::I8 || weight.elements() / weight.shape()[0] <= MOST_INT8_DEPTH)
            && out.rank() == 4
            && out.dtype().is_float()
            && out.is_dense_from(3)
            && frames_fit()
            && (1..3).all(side_fits)
            && [self.input_shape()[3], out.shape()[3]] == [weight.shape()[4], weight.shape()[0]];
        ensure!(fits, InvalidArgument, "convolution cannot take {inputs:?} and {weight:?} to {out:?}");
        let suits = |addend: &Tensor| addend.shape() == out.shape() && addend.dtype() == out.dtype();
        ensure!(epilogue.addend.as_ref().is_none_or(suits), InvalidArgument, "the addend is not {out:?}");
        check_bias(&epilogue.bias, Dtype::F32, out.shape()[3])?;
        check_scales("weight_scales", &epilogue.column_scales, narrow, &out.shape()[3..])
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
