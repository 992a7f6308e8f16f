//! Runs the network at one latent size, with 3D RoPE and with or without a KV cache.
//!
//! Every input goes through a fixed buffer, so that a CUDA graph can replay the pass.

use crate::cached_step::CachedStep;
use crate::network::{Inputs, Network, PATCH, TextKv};
use crate::vace::{Control, Vace};
use crate::window::Pass;
use rillet_nn::layers::{KvSource, NoKvCache, TokenShard};
use rillet_nn::{Norm, Rope, rope_table, timestep_features};
use rillet_sdk::{
    Context, Dtype, Extent, Graphs, KeyTransform, Kv, KvAttention, KvSequence, Queries, Result, Span, Splitting,
    Tensor, check_host_memory,
};
use std::collections::HashMap;
use std::sync::Arc;

const ROPE_BASE: f64 = 10000.0;

/// The latents' height and width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid(pub [usize; 2]);

impl Grid {
    pub fn tokens(self) -> usize {
        self.0[0] * self.0[1] / (PATCH * PATCH)
    }

    pub fn shape(self, frames: usize, channels: usize) -> [usize; 4] {
        [frames, channels, self.0[0], self.0[1]]
    }
}

/// The channels of each q and k head that QK truncation keeps.
pub fn kept_channels(head_size: usize, ratio: Option<f64>) -> usize {
    ratio.map_or(head_size, |ratio| ((head_size as f64 * ratio).round_ties_even() as usize).max(8).next_multiple_of(8))
}

/// The keys that a pass's self-attention sees.
pub enum Keys<'a> {
    /// The pass's own tokens, with a RoPE position for each frame. With `ranges`, each token sees only its range of
    /// them.
    Own { positions: &'a [f64], ranges: Option<&'a Tensor> },
    /// The KV cache, which the pass also writes. With `relative` positions, keys are stored without RoPE, and get it as
    /// they are read.
    Cached { kv: &'a mut Kv, pass: &'a Pass, relative: bool },
}

/// Everything that can differ between two passes of one runner, other than the contents of its buffers.
#[derive(Eq, Hash, PartialEq)]
struct GraphKey {
    frames: usize,
    text_keys: usize,
    has_hints: bool,
    generation: u64,
    writes: Vec<Span>,
    reads: Vec<Span>,
}

/// A VACE module, and its inputs for the denoising passes of one block.
struct Controller {
    vace: Arc<Vace>,
    latents: Tensor,
    /// f32 `[width]`, filled with `scale`.
    scales: Tensor,
    /// None while there is no control.
    scale: Option<f64>,
}

impl Controller {
    fn gives_hints(&self) -> bool {
        self.scale.is_some_and(|scale| scale != 0.0)
    }
}

pub struct Runner {
    /// Call [`Self::forget_graphs`] when this changes.
    pub network: Arc<Network>,
    pub grid: Grid,
    /// CLIP's tokens, for a network that reads them.
    pub image_tokens: Option<Tensor>,
    latents: Tensor,
    time_features: Tensor,
    /// The RoPE of the current pass's frames.
    rope: Rope,
    /// The temporal RoPE angles of each cache slot, for relative positions.
    slot_angles: Tensor,
    /// A RoPE of zero angles, which applies only QK truncation.
    identity_rope: Rope,
    controller: Option<Controller>,
    /// By the addresses of the prompt's keys and values, which identify the branch and so its cache, and of the velocity. Each kind of
    /// pass has graphs of its own, since a frame-wise stream needs one of each kind for every slot of its cache.
    graphs: HashMap<(usize, Option<usize>), Graphs<GraphKey>>,
}

impl Runner {
    /// `most_frames` is the longest pass, and `slots` the KV cache's capacity in frames.
    pub fn new(
        context: &Context,
        network: Arc<Network>,
        grid: Grid,
        most_frames: usize,
        slots: usize,
        kept_channels: usize,
    ) -> Result<Self> {
        let (config, head_size) = (&network.config, network.config.head_size());
        let latents = context.owned(Dtype::F32, &grid.shape(most_frames, config.in_channels))?;
        let (side_pairs, columns) = (head_size / 6, grid.0[1] / PATCH);
        let time_pairs = head_size / 2 - 2 * side_pairs;
        check_host_memory(grid.tokens() * head_size * size_of::<f32>())?;
        let places = rope_table(grid.tokens(), head_size, |place, pair| {
            let Some(pair) = pair.checked_sub(time_pairs) else { return 0.0 };
            let position = if pair < side_pairs { place / columns } else { place % columns };
            position as f64 * ROPE_BASE.powf(-((pair % side_pairs) as f64) / side_pairs as f64)
        });
        let rope = Rope {
            frame_angles: context.owned(Dtype::F32, &[most_frames, head_size])?,
            spatial_angles: context.keep(&places, Dtype::F32)?,
            frame_channels: 2 * time_pairs,
            kept_channels,
        };
        let still = context.keep(&rope_table(most_frames, head_size, |_, _| 0.0), Dtype::F32)?;
        Ok(Self {
            latents,
            time_features: context.owned(context.dtype(), &[most_frames, config.freq_width])?,
            slot_angles: context.owned(Dtype::F32, &[slots, head_size])?,
            identity_rope: Rope { frame_angles: still, frame_channels: head_size, ..rope.clone() },
            rope,
            controller: None,
            image_tokens: None,
            graphs: HashMap::new(),
            network,
            grid,
        })
    }

    /// The input of the next pass, for the caller to fill: f32 `[frames, in channels, H, W]`.
    pub fn input(&self, frames: usize) -> Tensor {
        self.latents.slice(0, 0..frames)
    }

    /// Fills the input with latents and, if the network takes them, their conditioning channels.
    pub fn set_input(&self, context: &Context, latents: &Tensor, conditioning: Option<&Tensor>) -> Result<()> {
        let ([frames, channels, ..], all) = (latents.dims::<4>(), self.network.config.in_channels);
        context.copy(latents, &self.input(frames).slice(1, 0..channels))?;
        conditioning
            .map_or(Ok(()), |conditioning| context.copy(conditioning, &self.input(frames).slice(1, channels..all)))
    }

    pub fn graphs_recorded(&self) -> usize {
        self.graphs.values().map(Graphs::recorded).sum()
    }

    /// Drops the graphs. That must precede the next pass whenever the network, or a prompt's or velocity's buffer, is dropped.
    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
    }

    /// Lets passes of up to `frames` frames take hints from this module.
    pub fn add_vace(&mut self, context: &Context, vace: Arc<Vace>, frames: usize) -> Result<()> {
        let latents = context.zeros(Dtype::F32, &self.grid.shape(frames, vace.config.channels))?;
        let scales = context.owned(Dtype::F32, &[self.network.config.width])?;
        self.forget_graphs();
        self.controller = Some(Controller { vace, latents, scales, scale: None });
        Ok(())
    }

    pub fn vace(&self) -> Option<&Vace> {
        self.controller.as_ref().map(|controller| &*controller.vace)
    }

    /// Gives the passes that predict a velocity hints of this scale, or none.
    pub fn set_control_scale(&mut self, context: &Context, scale: Option<f64>) -> Result<()> {
        let Some(controller) = self.controller.as_mut().filter(|own| own.scale != scale) else { return Ok(()) };
        let scales = vec![scale.unwrap_or(0.0) as f32; controller.scales.elements()];
        context.copy(&Tensor::from_f32(scales, controller.scales.shape()), &controller.scales)?;
        controller.scale = scale;
        Ok(())
    }

    /// While there is a control scale, the control for the caller to fill: f32 `[frames, channels, H, W]`.
    pub fn control(&self) -> Option<&Tensor> {
        self.controller.as_ref().filter(|own| own.scale.is_some()).map(|own| &own.latents)
    }

    fn upload_angles(&self, context: &Context, positions: &[f64], to: &Tensor) -> Result<()> {
        let pairs = self.rope.frame_channels / 2;
        let angle = |frame: usize, pair: usize| positions[frame] * ROPE_BASE.powf(-(pair as f64) / pairs as f64);
        context.copy(&rope_table(positions.len(), to.shape()[1], angle), &to.slice(0, 0..positions.len()))
    }

    /// The token ranges of these cache slots, with neighbours merged.
    fn spans(&self, slots: &[usize]) -> Vec<Span> {
        let tokens = self.grid.tokens();
        slots
            .chunk_by(|a, b| a + 1 == *b)
            .map(|run| Span { start: run[0] * tokens, count: run.len() * tokens })
            .collect()
    }

    /// A whole clip's pass on the input, for a step cache to run. `texts` has each guidance branch's prompt.
    pub fn cached_step<'a>(
        &'a self,
        context: &'a Context,
        timesteps: &[f64],
        positions: &[f64],
        texts: Vec<&'a TextKv>,
    ) -> Result<CachedStep<'a>> {
        context.copy(&timestep_features(timesteps, self.network.config.freq_width), &self.time_features)?;
        self.upload_angles(context, positions, &self.rope.frame_angles)?;
        Ok(CachedStep {
            context,
            network: &self.network,
            latents: &self.latents,
            time: self.network.embed_time(context, &self.time_features)?,
            shard: TokenShard::new(context, timesteps.len() * self.grid.tokens()),
            rope: &self.rope,
            control: self.controller.as_ref().filter(|own| own.gives_hints()).map(|own| Control {
                vace: &own.vace,
                latents: &own.latents,
                scale: &own.scales,
            }),
            texts,
        })
    }

    /// Runs the network on the input, with a timestep for each frame.
    pub fn run(
        &mut self,
        context: &Context,
        timesteps: &[f64],
        text: &TextKv,
        keys: Keys,
        velocity: Option<&Tensor>,
    ) -> Result<()> {
        let frames = timesteps.len();
        let (latents, time_features) = (self.input(frames), self.time_features.slice(0, 0..frames));
        context.copy(&timestep_features(timesteps, self.network.config.freq_width), &time_features)?;
        let velocity_address = velocity.map(|velocity| velocity.data().addr());
        let controller = self.controller.as_ref().filter(|own| velocity.is_some() && own.gives_hints());
        let control_latents = controller.map(|own| own.latents.slice(0, 0..frames));
        let mut key = GraphKey {
            frames,
            text_keys: text.keys,
            has_hints: controller.is_some(),
            generation: 0,
            writes: Vec::new(),
            reads: Vec::new(),
        };

        let is_paced = matches!(keys, Keys::Own { .. }) && self.network.config.paces(frames * self.grid.tokens());
        let (kv, kv_frames, key_rope): (Box<dyn KvSource>, _, _) = match keys {
            Keys::Own { positions, ranges } => {
                self.upload_angles(context, positions, &self.rope.frame_angles)?;
                (Box::new(NoKvCache { ranges }), frames, self.rope.clone())
            }
            Keys::Cached { kv, pass, relative } => {
                self.upload_angles(context, &pass.positions, &self.rope.frame_angles)?;
                let mut slots: Vec<usize> = pass.attends.iter().map(|entry| entry.slot).collect();
                slots.sort_unstable();
                (key.writes, key.reads) = (self.spans(&pass.writes), self.spans(&slots));
                for span in &key.writes {
                    key.generation = kv.reserve(context, *span)?;
                }
                let mut key_rope = self.rope.clone();
                key_rope.frame_angles = key_rope.frame_angles.slice(0, frames - pass.writes.len()..frames);
                if relative {
                    let mut positions = vec![0.0; self.slot_angles.shape()[0]];
                    pass.attends.iter().for_each(|entry| positions[entry.slot] = entry.position);
                    self.upload_angles(context, &positions, &self.slot_angles)?;
                    key_rope = self.identity_rope.clone();
                }
                let stored_rope =
                    relative.then(|| Rope { frame_angles: self.slot_angles.clone(), ..self.rope.clone() });
                (
                    Box::new(Cached { kv, writes: key.writes.clone(), reads: key.reads.clone(), stored_rope }),
                    pass.writes.len(),
                    key_rope,
                )
            }
        };
        let inputs = Inputs {
            latents: &latents,
            time_features: &time_features,
            text,
            query_rope: &self.rope,
            key_rope: &key_rope,
            kv: &*kv,
            kv_tokens: kv_frames * self.grid.tokens(),
            control: (controller.zip(control_latents.as_ref())).map(|(own, latents)| Control {
                vace: &own.vace,
                latents,
                scale: &own.scales,
            }),
            is_paced,
        };
        if is_paced {
            return self.network.forward(context, &inputs, velocity);
        }
        let graphs = self.graphs.entry((text.address(), velocity_address)).or_default();
        // SAFETY: the runner owns the network and every input buffer but the prompt's keys and values, the velocity and
        // the KV cache. The graphs are chosen by the addresses of the first two, which the runner's owner keeps until it
        // calls `forget_graphs`. The key has the cache's generation, which changes whenever its memory does. Only
        // a runner of one pass has a mask.
        unsafe { graphs.run(context, key, &|context| self.network.forward(context, &inputs, velocity)) }
    }
}

/// Self-attention against the KV cache.
struct Cached<'a> {
    kv: &'a Kv,
    writes: Vec<Span>,
    reads: Vec<Span>,
    /// The RoPE that stored keys get as they are read. Its table has a row for each cache slot.
    stored_rope: Option<Rope>,
}

impl KvSource for Cached<'_> {
    fn target(&self, context: &Context, layer: usize) -> Result<Option<Extent>> {
        (context.layout().sequence.count == 1).then(|| self.kv.target(context, layer, &self.writes)).transpose()
    }

    fn attend(
        &self,
        context: &Context,
        layer: usize,
        new: &Extent,
        queries: Option<Queries>,
        splitting: Splitting,
    ) -> Result<()> {
        let rotate = self.stored_rope.as_ref().map(|all| {
            move |context: &Context, row: usize, stored: &Tensor, out: &Tensor| {
                let frames =
                    all.frame_angles.slice(0, row / all.spatial_angles.shape()[0]..all.frame_angles.shape()[0]);
                let [stored, out] =
                    [stored, out].map(|keys| keys.reshape(&[keys.shape()[0], keys.shape()[1] * keys.shape()[2]]));
                Norm { rope: Some(&Rope { frame_angles: frames, ..all.clone() }), ..Norm::default() }
                    .apply(context, &stored, &out)
            }
        });
        let transform_keys = rotate.as_ref().map(|rotate| rotate as KeyTransform);
        let (Self { kv, writes, reads, .. }, asking) = (self, queries.map_or(0, |queries| queries.heads.shape()[0]));
        let sequences = &[KvSequence { kv, tokens: new.rows(), queries: asking, writes, reads }];
        context.attend_stored(KvAttention {
            layer,
            new,
            sequences,
            queries,
            ranges: None,
            transform_keys,
            splitting: Some(splitting),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::kept_channels;

    #[test]
    fn truncation_rounds_as_upstream() {
        let kept = |ratio| kept_channels(128, Some(ratio));
        assert_eq!(
            [kept(0.28125), kept(0.01), kept(32.5 / 128.0), kept(1.0), kept_channels(128, None)],
            [40, 8, 32, 128, 128]
        );
    }
}
