//! The decoder, from latents to video frames.

use super::layers::{Conv, MemBlock, relu};
use super::{BLOCKS, CHANNEL_RUN, STAGES, StreamState, TaehvFile, colours_of, patches_of};
use crate::wan_vae::{LatentFormat, TIME_STRIDE};
use crate::{Activation, Loader, Norm, Upsample, combine};
use rillet_sdk::{Context, Dtype, Result, Tensor};

/// The widths before each stage, and after the last.
const WIDTHS: [usize; STAGES + 1] = [256, 128, 64, 64];
/// The frames that each stage makes of one.
const GROWTH: [usize; STAGES] = [1, 2, 2];
const LATENT_LIMIT: f32 = 3.0;

/// The decoder's weights. Each video that it decodes has a [`StreamState`] of its own.
pub struct Decoder {
    /// The form of the latents that it takes.
    pub shape: LatentFormat,
    /// LightTAE's standard deviation and mean.
    unscale: Option<[Tensor; 2]>,
    conv_in: Conv,
    stages: Vec<Stage>,
    /// The last convolution, with the map from [0, 1] to [−1, 1] folded in.
    conv_out: Conv,
}

struct Stage {
    blocks: Vec<MemBlock>,
    /// The publisher's `TGrow`.
    grow: Conv,
    upsample: Upsample,
}

impl Stage {
    fn load(loader: &Loader, index: usize) -> Result<Self> {
        let (first, width) = (3 + 6 * index, WIDTHS[index]);
        Ok(Self {
            blocks: MemBlock::load_stage(loader, first, width)?,
            grow: Conv::load_over_frames(&loader.at(first + 4).at("conv"), [width, GROWTH[index] * width], 1, &[0])?,
            upsample: Upsample::load_unbiased(&loader.at(first + 5), WIDTHS[index + 1], width)?,
        })
    }

    /// The publisher repeats each pixel before `TGrow`. A 1×1 convolution commutes with that, so here it has a quarter of the work.
    fn apply(&self, context: &Context, past: &[Tensor], x: Tensor) -> Result<Tensor> {
        let x = [MemBlock::all(&self.blocks, context, past, x)?];
        let ([frames, height, width, channels], outputs) = (x[0].dims(), self.grow.weight.shape()[0]);
        let grown = context.activations(&[frames * outputs / channels, height, width, channels])?;
        for part in 0..outputs / channels {
            let conv = Conv { weight: self.grow.weight.slice(0, part * channels..(part + 1) * channels), bias: None };
            conv.apply_into(context, &x, None, &grown.split(0, outputs / channels).at(1, part))?;
        }
        drop(x);
        self.upsample.apply(context, &grown, None)
    }
}

/// Reads the last layer as `2 · conv(x) − 1`, with outputs of zero to fill its last run of channels.
fn load_conv_out(loader: &Loader, colours: usize) -> Result<Conv> {
    let (context, width, outputs) = (loader.context, WIDTHS[STAGES], colours.next_multiple_of(CHANNEL_RUN));
    let place = |stored: &Tensor, kernel: &Tensor| context.copy(stored, &kernel.at(1, 0).slice(0, 0..colours));
    let conv = Conv::load_placing(loader, ([colours, width, 3, 3], 2.0), [outputs, 1, 3, 3, width], place)?;
    let bias = loader.prepare(loader.floats("bias", &[colours])?, |stored| {
        let bias = context.zeros(Dtype::F32, &[outputs])?;
        let one = context.keep(&Tensor::from_f32(vec![1.0], &[1]), Dtype::F32)?;
        combine(context, &[(2.0, &stored), (-1.0, &one)], &bias.slice(0, 0..colours)).map(|()| bias)
    })?;
    Ok(Conv { bias: Some(bias), ..conv })
}

impl Decoder {
    /// Reads the weights through a loader of `file.checkpoint`.
    pub fn load(loader: &Loader, file: &TaehvFile) -> Result<Self> {
        let (shape, decoder) = (file.shape, loader.at("decoder"));
        let unscale = file.statistics.as_ref().map(|statistics| statistics.denormalization(loader));
        Ok(Self {
            shape,
            unscale: unscale.transpose()?,
            conv_in: Conv::load(&decoder.at(1), [shape.channels, WIDTHS[0]])?,
            stages: (0..STAGES).map(|index| Stage::load(&decoder, index)).collect::<Result<_>>()?,
            conv_out: load_conv_out(&decoder.at(22), 3 * shape.patch().pow(2))?,
        })
    }

    /// Decodes the next `latent`, `[Z, H, W]`, to four frames from about −1 to 1. `pixels`, `[T, height, width, 3]`, gets the last `T`
    /// of them: the first latent frame of a video stands for only one. No scratch memory may be held. After an error, `stream` is no
    /// longer usable.
    pub fn decode_frame(
        &self,
        context: &Context,
        stream: &mut StreamState,
        latent: &Tensor,
        pixels: &Tensor,
    ) -> Result<()> {
        let ([channels, height, width], colours) = (latent.dims(), self.conv_out.weight.shape()[0]);
        let ends = [[1, height, width, channels], [TIME_STRIDE, height << STAGES, width << STAGES, colours]];
        let stages = std::array::from_fn(|index| [1, height << index, width << index, WIDTHS[index]]);
        let [input, output] = stream.buffers(context, ends, stages, |_| Ok(()))?;

        let z = context.stage(&latent.permute(&[1, 2, 0]), Dtype::F32)?;
        if let Some([std, mean]) = &self.unscale {
            Norm { scale: Some(std), shift: Some(mean), ..Norm::default() }.apply(context, &z, &z)?;
        }
        Activation::SoftClamp(LATENT_LIMIT).apply(context, &z)?;
        context.copy(&z, &input.at(0, 0))?;
        drop(z);

        let network = |context: &Context| {
            let mut x = relu(context, self.conv_in.apply(context, std::slice::from_ref(&input), None)?)?;
            for (stage, past) in self.stages.iter().zip(stream.past.chunks(BLOCKS)) {
                x = stage.apply(context, past, x)?;
            }
            self.conv_out.apply_into(context, &[relu(context, x)?], None, &output)
        };
        // SAFETY: the state owns every buffer, and never replaces one. The key is an address of these weights, which are borrowed.
        unsafe { stream.graphs.run(context, self.conv_in.weight.data().addr(), &network) }?;
        let frames = output.slice(0, TIME_STRIDE - pixels.shape()[0]..TIME_STRIDE);
        context.copy(&colours_of(self.shape, &frames), &patches_of(self.shape, pixels))
    }

    /// About how much device memory a stream's state and activations take, for each pixel of a latent frame.
    pub fn bytes_per_latent_pixel(context: &Context) -> usize {
        let past: usize = (0..STAGES).map(|index| (BLOCKS * WIDTHS[index]) << (2 * index)).sum();
        // The last upsampling's result, its input, and the frames.
        let passing = (TIME_STRIDE * (WIDTHS[STAGES] * 3 / 2 + 2 * CHANNEL_RUN)) << (2 * STAGES);
        (past + passing) * context.dtype().size()
    }
}
