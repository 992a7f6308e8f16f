//! Group norm of one picture, with its channels last.

use crate::{Loader, Norm, TASK_ELEMENTS};
use rillet_kernels::norm::{group_norm_affine, group_norm_sums};
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor, ensure};

const GROUPS: usize = 32;
const MOST_BLOCKS: usize = 1024;

pub struct GroupNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    pub epsilon: f32,
}

impl GroupNorm {
    pub fn load(loader: &Loader, channels: usize, epsilon: f32) -> Result<Self> {
        ensure!(
            channels.is_multiple_of(GROUPS),
            BadFile,
            "{}: {channels} channels do not make {GROUPS} groups",
            loader.checkpoint.file.path
        );
        Ok(Self { weight: loader.floats("weight", &[channels])?, bias: loader.floats("bias", &[channels])?, epsilon })
    }

    pub fn apply(&self, context: &Context, x: &Tensor, silu: bool) -> Result<Tensor> {
        let (points, channels) = (x.as_rows(), self.weight.elements());
        assert!(
            points.shape()[1] == channels && channels.is_multiple_of(GROUPS) && x.is_dense() && x.is_aligned(16),
            "cannot norm {x:?}"
        );
        let tables = context.scratch(Dtype::F32, &[2, channels])?;
        if context.is_cuda() {
            self.measure_on_cuda(context, &points, &tables)
        } else {
            self.measure(context, &points, &tables)
        }?;
        let (out, [scale, shift]) = (context.activations(x.shape())?, [0, 1].map(|which| tables.at(0, which)));
        Norm { scale: Some(&scale), shift: Some(&shift), silu, ..Norm::default() }.apply(context, x, &out).map(|()| out)
    }

    fn measure_on_cuda(&self, context: &Context, x: &Tensor, tables: &Tensor) -> Result<()> {
        let [points, channels] = x.dims();
        let blocks = points.div_ceil(64).min(MOST_BLOCKS);
        let (partials, kernel) =
            (context.scratch(Dtype::F32, &[blocks, channels, 2])?, |entry: Kernel| entry.define("T", x.dtype()));
        let sums = kernel(group_norm_sums()).shape([blocks, channels.div_ceil(128), 1], [16, 16, 1]);
        let join = kernel(group_norm_affine())
            .threads(256 * GROUPS)
            .arg(&partials)
            .arg(blocks as u32)
            .arg(points)
            .arg(channels as u32);
        // SAFETY: `x` is dense and aligned, and the other tensors have an entry for each channel.
        unsafe {
            context.launch(sums.arg(x).arg(points).arg(channels as u32).arg(&partials))?;
            context.launch(join.arg(self.epsilon).arg(&self.weight).arg(&self.bias).arg(tables))
        }
    }

    fn measure(&self, context: &Context, x: &Tensor, tables: &Tensor) -> Result<()> {
        let [points, channels] = x.dims();
        let run = (TASK_ELEMENTS / channels).clamp(1, 64);
        let partials = Tensor::host_zeros(Dtype::F32, &[points.div_ceil(run), 2, channels])?;
        context.parallel_runs(points, run, |points| {
            let [mut values, mut sums, mut squares] = [(); 3].map(|()| vec![0.0; channels]);
            for point in points.clone() {
                x.read(&[point], &mut values);
                for ((sum, square), value) in sums.iter_mut().zip(&mut squares).zip(&values) {
                    (*sum, *square) = (*sum + value, *square + value * value);
                }
            }
            // SAFETY: each run has its own place.
            [sums, squares]
                .iter()
                .enumerate()
                .for_each(|(which, totals)| unsafe { partials.write(&[points.start / run, which], totals) });
        })?;
        let (size, mut means) = (channels / GROUPS, [0.0; 2 * GROUPS]);
        for (index, group) in partials.to_vec::<f32>().chunks(size).enumerate() {
            means[index % (2 * GROUPS)] += group.iter().copied().map(f64::from).sum::<f64>() / (points * size) as f64;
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
