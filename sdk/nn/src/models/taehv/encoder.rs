//! The encoder, from video frames to latents.

use super::layers::{Conv, MemBlock, relu};
use super::{BLOCKS, CHANNEL_RUN, STAGES, StreamState, TaehvFile, colours_of, patches_of};
use crate::wan_vae::{LatentFormat, TIME_STRIDE};
use crate::{Loader, Norm};
use rillet_sdk::{Context, Dtype, Result, Tensor};

const WIDTH: usize = 64;
/// The frames that each stage joins into one.
const POOLING: [usize; STAGES] = [2, 2, 1];

/// The encoder's weights. Each video that it encodes has a [`StreamState`] of its own.
pub struct Encoder {
    /// The form of the latents that it gives.
    pub shape: LatentFormat,
    /// The first convolution, with the map from [−1, 1] to [0, 1] folded in.
    conv_in: Conv,
    stages: Vec<Stage>,
    conv_out: Conv,
    /// LightTAE's normalisation, as a scale and a shift.
    normalize: Option<[Tensor; 2]>,
}

struct Stage {
    /// The publisher's `TPool`.
    pool: Conv,
    /// A 3×3 convolution with a stride of 2, as a 2×2 one over cells of 2×2 pixels.
    downsample: Conv,
    blocks: Vec<MemBlock>,
}

impl Stage {
    fn load(loader: &Loader, index: usize) -> Result<Self> {
        let first = 2 + 5 * index;
        // Output row `y` reads the rows `2y − 1` to `2y + 1`: the second row of cell `y − 1`, and both rows of cell `y`.
        let place = |stored: &Tensor, kernel: &Tensor| {
            let by_cell = kernel.reshape(&[WIDTH, 2, 2, 2, 2, WIDTH]);
            (0..9).try_for_each(|tap| {
                let [y, x] = [tap / 3 + 1, tap % 3 + 1];
                let to = by_cell.at(1, y / 2).at(1, x / 2).at(1, y % 2).at(1, x % 2);
                loader.context.copy(&stored.at(1, y - 1).at(1, x - 1), &to)
            })
        };
        let stored = ([WIDTH, WIDTH, 3, 3], 1.0);
        Ok(Self {
            pool: Conv::load_over_frames(&loader.at(first).at("conv"), [WIDTH; 2], 1, &[0, 1][..POOLING[index]])?,
            downsample: Conv::load_placing(&loader.at(first + 1), stored, [WIDTH, 1, 2, 2, 4 * WIDTH], place)?,
            blocks: MemBlock::load_stage(loader, first + 2, WIDTH)?,
        })
    }

    fn apply(&self, context: &Context, past: &[Tensor], x: Tensor) -> Result<Tensor> {
        let ([frames, height, width, _], joined) = (x.dims(), self.pool.weight.shape()[1]);
        let cells = context.activations(&[frames / joined, height / 2, width / 2, 4 * WIDTH])?;
        for frame in 0..frames / joined {
            let pooled = self.pool.apply(context, &[x.slice(0, frame * joined..(frame + 1) * joined)], None)?;
            let by_cell = pooled.at(0, 0).split(1, 2).split(0, 2).permute(&[0, 2, 1, 3, 4]);
            context.copy(&by_cell, &cells.at(0, frame).reshape(by_cell.shape()))?;
        }
        drop(x);
        let x = self.downsample.apply(context, &[cells], None)?;
        MemBlock::all(&self.blocks, context, past, x)
    }
}

/// Reads the first layer as `conv((x + 1) / 2)`. A bias cannot stand for the 1, since the padding is zero after that map. So the
/// input has a channel of ones for each colour, and both get half of the colour's weights.
fn load_conv_in(loader: &Loader, colours: usize) -> Result<Conv> {
    let shape = [WIDTH, 1, 3, 3, (2 * colours).next_multiple_of(CHANNEL_RUN)];
    let place = |stored: &Tensor, kernel: &Tensor| {
        let copy_to = |first| loader.context.copy(stored, &kernel.at(1, 0).slice(3, first..first + colours));
        [0, colours].into_iter().try_for_each(copy_to)
    };
    Conv::load_placing(loader, ([WIDTH, colours, 3, 3], 0.5), shape, place)?.with_bias(loader, WIDTH)
}

impl Encoder {
    /// Reads the weights through a loader of `file.checkpoint`.
    pub fn load(loader: &Loader, file: &TaehvFile) -> Result<Self> {
        let (shape, encoder) = (file.shape, loader.at("encoder"));
        let normalize = file.statistics.as_ref().map(|statistics| statistics.normalization(loader));
        Ok(Self {
            shape,
            conv_in: load_conv_in(&encoder.at(0), 3 * shape.patch().pow(2))?,
            stages: (0..STAGES).map(|index| Stage::load(&encoder, index)).collect::<Result<_>>()?,
            conv_out: Conv::load(&encoder.at(17), [WIDTH, shape.channels])?,
            normalize: normalize.transpose()?,
        })
    }

    /// Encodes the next four frames, floats `[4, 3, height, width]` from −1 to 1, into `latent`, `[Z, H, W]`. No scratch memory may be
    /// held. After an error, `stream` is no longer usable.
    pub fn encode_chunk(
        &self,
        context: &Context,
        stream: &mut StreamState,
        pixels: &Tensor,
        latent: &Tensor,
    ) -> Result<()> {
        let ([channels, height, width], inputs) = (latent.dims(), self.conv_in.weight.shape()[4]);
        let ends = [[TIME_STRIDE, height << STAGES, width << STAGES, inputs], [1, height, width, channels]];
        let stages =
            std::array::from_fn(|index| [1, height << (STAGES - 1 - index), width << (STAGES - 1 - index), WIDTH]);
        let fill_with_ones = |input: &Tensor| {
            let one = context.stage(&Tensor::from_f32(vec![1.0], &[1]), context.dtype())?;
            context.copy(&one.strided(0, input.shape(), &[0; 4]), input)
        };
        let [input, output] = stream.buffers(context, ends, stages, fill_with_ones)?;
        context.copy(&patches_of(self.shape, &pixels.permute(&[0, 2, 3, 1])), &colours_of(self.shape, &input))?;

        let network = |context: &Context| {
            let mut x = relu(context, self.conv_in.apply(context, std::slice::from_ref(&input), None)?)?;
            for (stage, past) in self.stages.iter().zip(stream.past.chunks(BLOCKS)) {
                x = stage.apply(context, past, x)?;
            }
            self.conv_out.apply_into(context, &[x], None, &output)
        };
        // SAFETY: the state owns every buffer, and never replaces one. The key is an address of these weights, which are borrowed.
        unsafe { stream.graphs.run(context, self.conv_in.weight.data().addr(), &network) }?;

        let z = context.stage(&output.at(0, 0), Dtype::F32)?;
        if let Some([scale, shift]) = &self.normalize {
            Norm { scale: Some(scale), shift: Some(shift), ..Norm::default() }.apply(context, &z, &z)?;
        }
        context.copy(&z.permute(&[2, 0, 1]), latent)
    }

    /// About how much device memory a stream's state and activations take, for each pixel of a latent frame.
    pub fn bytes_per_latent_pixel(context: &Context) -> usize {
        let past: usize = (0..STAGES).map(|index| (BLOCKS * WIDTH) << (2 * index)).sum();
        // The frames, the first layer's result, and what the first stage pools of it.
        let passing = (TIME_STRIDE * (3 * CHANNEL_RUN + WIDTH * 7 / 4)) << (2 * STAGES);
        (past + passing) * context.dtype().size()
    }
}
