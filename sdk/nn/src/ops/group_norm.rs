//! GroupNorm of one image, with its channels last.

use super::check::Op;
use crate::{Loader, Norm, TASK_ELEMENTS};
use rillet_kernels::norm::{group_norm_affine, group_norm_sums};
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor, ensure};

const GROUPS: usize = 32;
const MAX_BLOCKS: usize = 1024;

/// `torch.nn.GroupNorm` with 32 groups. The weight and the bias are f32 `[channels]`.
pub struct GroupNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    pub epsilon: f32,
}

impl GroupNorm {
    /// Reads `weight` and `bias` under the loader's prefix.
    pub fn load(loader: &Loader, channels: usize, epsilon: f32) -> Result<Self> {
        ensure!(
            channels.is_multiple_of(GROUPS),
            BadFile,
            "{}: {channels} channels do not make {GROUPS} groups",
            loader.checkpoint.file.path
        );
        Ok(Self { weight: loader.floats("weight", &[channels])?, bias: loader.floats("bias", &[channels])?, epsilon })
    }

    /// Normalises a dense image `[.., channels]`, and applies SiLU if asked. The result is in scratch memory.
    pub fn apply(&self, context: &Context, x: &Tensor, silu: bool) -> Result<Tensor> {
        let op = Op("GroupNorm");
        let pixels = op.arg("x", x).floats()?.dense()?.aligned(context, 16)?.rows()?;
        let channels = pixels.shape()[1];
        let has_groups = x.elements() > 0 && channels.is_multiple_of(GROUPS);
        op.arg("x", x).must(has_groups, format_args!("have pixels, and a multiple of {GROUPS} channels"))?;
        op.arg("weight", &self.weight).exactly(Dtype::F32, &[channels])?;
        op.arg("bias", &self.bias).exactly(Dtype::F32, &[channels])?;
        // The statistics are folded with the weight and the bias into a scale and a shift for each channel.
        let tables = context.scratch(Dtype::F32, &[2, channels])?;
        let measure = if context.is_cuda() { Self::measure_on_cuda } else { Self::measure_on_cpu };
        context.access().reads([x, &self.weight, &self.bias]).run(|| measure(self, context, &pixels, &tables))?;
        let (out, [scale, shift]) = (context.activations(x.shape())?, [0, 1].map(|which| tables.at(0, which)));
        Norm { scale: Some(&scale), shift: Some(&shift), silu, ..Norm::default() }.apply(context, x, &out).map(|()| out)
    }

    fn measure_on_cuda(&self, context: &Context, x: &Tensor, tables: &Tensor) -> Result<()> {
        let [pixels, channels] = x.dims();
        let blocks = pixels.div_ceil(64).min(MAX_BLOCKS);
        let (partials, kernel) =
            (context.scratch(Dtype::F32, &[blocks, channels, 2])?, |entry: Kernel| entry.define("T", x.dtype()));
        let sums = kernel(group_norm_sums()).shape([blocks, channels.div_ceil(128), 1], [16, 16, 1]);
        let affine = kernel(group_norm_affine())
            .threads(256 * GROUPS)
            .arg(&partials)
            .arg(blocks as u32)
            .arg(pixels)
            .arg(channels as u32);
        // SAFETY: `x` is dense and aligned, and the other tensors have an entry for each channel.
        unsafe {
            context.launch(sums.arg(x).arg(pixels).arg(channels as u32).arg(&partials))?;
            context.launch(affine.arg(self.epsilon).arg(&self.weight).arg(&self.bias).arg(tables))
        }
    }

    fn measure_on_cpu(&self, context: &Context, x: &Tensor, tables: &Tensor) -> Result<()> {
        let [pixels, channels] = x.dims();
        let run = (TASK_ELEMENTS / channels).clamp(1, 64);
        let partials = Tensor::host_zeros(Dtype::F32, &[pixels.div_ceil(run), 2, channels])?;
        context.parallel_runs(pixels, run, |pixels| {
            let [mut values, mut sums, mut squares] = [(); 3].map(|()| vec![0.0; channels]);
            for pixel in pixels.clone() {
                x.read(&[pixel], &mut values);
                for ((sum, square), value) in sums.iter_mut().zip(&mut squares).zip(&values) {
                    (*sum, *square) = (*sum + value, *square + value * value);
                }
            }
            // SAFETY: `partials` is new, and each run has its own place in it.
            [sums, squares]
                .iter()
                .enumerate()
                .for_each(|(which, totals)| unsafe { partials.write(&[pixels.start / run, which], totals) });
        })?;
        let (size, mut means) = (channels / GROUPS, [0.0; 2 * GROUPS]);
        for (index, group) in partials.to_vec::<f32>().chunks(size).enumerate() {
            means[index % (2 * GROUPS)] += group.iter().copied().map(f64::from).sum::<f64>() / (pixels * size) as f64;
        }
        let (mut scales, mut shifts) = (self.weight.to_vec::<f32>(), self.bias.to_vec::<f32>());
        for (channel, (scale, shift)) in scales.iter_mut().zip(&mut shifts).enumerate() {
            let (mean, square) = (means[channel / size], means[GROUPS + channel / size]);
            let gain = f64::from(*scale) / ((square - mean * mean).max(0.0) + f64::from(self.epsilon)).sqrt();
            (*scale, *shift) = (gain as f32, (f64::from(*shift) - mean * gain) as f32);
        }
        context.copy(&Tensor::from_f32([scales, shifts].concat(), tables.shape()), tables)
    }
}
