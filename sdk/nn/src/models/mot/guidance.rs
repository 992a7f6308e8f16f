//! Classifier-free guidance: mixes the velocities with all conditions, without the text and without the image, and
//! renormalises the result. `kernels/sampling/guidance.cu` is the CUDA version.

use crate::llm::pair;
use rillet_kernels::sampling::classifier_free_guidance;
use rillet_sdk::{Context, Dtype, Kernel, Map, Result, Tensor, ensure};

const WARPS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Renorm {
    Global,
    Channel,
    TextChannel,
}

/// A request's guidance scales, the times at which they apply, and its renormalisation.
pub struct Guidance {
    text_scale: f32,
    image_scale: f32,
    interval: [f32; 2],
    renorm: Renorm,
    renorm_min: f32,
}

impl Guidance {
    /// Refuses a `cfg_interval` that no step could lie in.
    pub fn check_interval(options: &Map) -> Result<()> {
        let [low, high] = pair(options, "cfg_interval")?;
        ensure!(
            low.max(0.0) < high.min(1.0),
            InvalidArgument,
            "`cfg_interval` is [{low}, {high}], which holds no time; times lie from 0 to 1, and the lower bound comes first, as in [0.4, 1]"
        );
        Ok(())
    }

    /// From the options `cfg_text_scale`, `cfg_interval`, `renorm`, `renorm_min`, and `cfg_img_scale` if there is one.
    pub fn read(options: &Map) -> Result<Self> {
        let number = |name| options.need(name, Map::float).map(|value| value as f32);
        Ok(Self {
            text_scale: number("cfg_text_scale")?,
            image_scale: options.float("cfg_img_scale").unwrap_or(1.0) as f32,
            interval: pair(options, "cfg_interval")?.map(|bound| bound as f32),
            renorm: match options.need("renorm", Map::text)? {
                "global" => Renorm::Global,
                "channel" => Renorm::Channel,
                _ => Renorm::TextChannel,
            },
            renorm_min: number("renorm_min")?,
        })
    }

    /// How many velocities a guided step mixes.
    pub fn branches(&self) -> usize {
        if self.text_scale > 1.0 { 2 + usize::from(self.image_scale > 1.0) } else { 1 }
    }

    /// Whether the step at this time is guided.
    pub fn guides(&self, time: f32) -> bool {
        self.text_scale > 1.0 && self.interval[0] < time && time <= self.interval[1]
    }

    /// `velocities` is f32 `[branches, tokens, width]`. It has two branches when the one without the image would equal
    /// the conditional one.
    pub fn apply(&self, context: &Context, velocities: &Tensor, out: &Tensor) -> Result<()> {
        let [branches, _, width] = velocities.dims();
        if branches == 1 {
            return context.copy(&velocities.at(0, 0), out);
        }
        let inputs = [0, 1, 2].map(|branch| velocities.at(0, branch % branches));
        assert!(
            [velocities, out].iter().all(|x| x.is_dense() && x.dtype() == Dtype::F32)
                && inputs[0].shape() == out.shape()
        );
        if context.is_cuda() {
            let kernel =
                inputs.iter().chain([out]).fold(classifier_free_guidance().define("WARPS", WARPS), Kernel::arg);
            let kernel = kernel.shape([1; 3], [32 * WARPS, 1, 1]).arg(out.elements()).arg(width);
            // SAFETY: four dense f32 tensors of one shape.
            return context.access().reads([velocities]).writes([out]).run(|| unsafe {
                context.launch(
                    kernel.arg(self.text_scale).arg(self.image_scale).arg(self.renorm_min).arg(self.renorm as u32),
                )
            });
        }
        let [conditional, no_text, no_image] = inputs.map(|velocity| velocity.to_vec::<f32>());
        let guide_by_image = |y: &mut [f32]| {
            y.iter_mut()
                .zip(&no_image)
                .filter(|_| self.image_scale > 1.0)
                .for_each(|(y, other)| *y = other + self.image_scale * (*y - other));
        };
        let renormalise = |y: &mut [f32], run: usize| {
            let length = |values: &[f32]| values.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt();
            for (y, conditional) in y.chunks_mut(run).zip(conditional.chunks(run)) {
                let factor = ((length(conditional) / (length(y) + 1e-8)) as f32).clamp(self.renorm_min, 1.0);
                y.iter_mut().for_each(|value| *value *= factor);
            }
        };
        let mut y: Vec<f32> = conditional
            .iter()
            .zip(no_text)
            .map(|(conditional, other)| other + self.text_scale * (conditional - other))
            .collect();
        if self.renorm == Renorm::TextChannel {
            renormalise(&mut y, width);
            guide_by_image(&mut y);
        } else {
            guide_by_image(&mut y);
            renormalise(&mut y, if self.renorm == Renorm::Global { conditional.len() } else { width });
        }
        context.copy(&Tensor::from_f32(y, out.shape()), out)
    }
}
