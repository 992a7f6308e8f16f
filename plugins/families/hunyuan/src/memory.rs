//! Whether the model fits, worked out before any weight is read.

use crate::Hunyuan;
use crate::config::Config;
use rillet_nn::{AnyPart, MemoryEstimate, MemoryPlan, MoeConfig, WeightBits, amount};
use rillet_sdk::{Context, Dtype, Result, bail};

/// The values of the option `expert_bits`.
pub const EXPERT_BITS: [(usize, WeightBits); 3] =
    [(16, WeightBits::Whole), (8, WeightBits::Eight), (4, WeightBits::Four)];

/// About how many tensors of the transformer's width a layer holds at once, and how many of its largest the VAE does.
const LAYER_TENSORS: usize = 12;
const VAE_TENSORS: usize = 5;

/// The sizes of a request that decide its memory.
#[derive(Clone, Copy, Default)]
pub struct Workload {
    /// The tokens in its KV cache.
    pub cached_tokens: usize,
    /// The tokens of its largest forward pass.
    pub tokens: usize,
    /// The pixels of the largest image that the VAE encodes or decodes.
    pub pixels: usize,
    /// Whether the decoder will be wanted afterwards.
    pub decodes: bool,
}

impl Workload {
    /// The KV cache and the transformer's activations.
    fn transformer_bytes(self, config: &Config, dtype: Dtype) -> usize {
        let experts =
            config.layers.iter().map(|(mixture, _)| mixture.scratch_bytes(self.tokens, dtype)).max().unwrap_or(0);
        let cache = 2 * self.cached_tokens * config.layout().iter().product::<usize>();
        experts + (cache + LAYER_TENSORS * self.tokens * config.width) * dtype.size()
    }

    fn vae_bytes(self, config: &Config, dtype: Dtype) -> usize {
        VAE_TENSORS * 4 * self.pixels * config.vae.widths[0] * dtype.size()
    }

    fn estimate(self, context: &Context, model: &Hunyuan) -> MemoryEstimate {
        let (config, dtype) = (&model.config, context.dtype());
        let image_parts =
            [model.generation.footprint(), model.decoder.footprint()].into_iter().filter(|_| self.decodes);
        MemoryEstimate {
            parts: image_parts.chain([model.network.footprint()]).collect(),
            work: self.transformer_bytes(config, dtype),
            decoding: [self.vae_bytes(config, dtype); 2],
            ..MemoryEstimate::default()
        }
    }

    /// Keeps other models from planning with the request's memory for as long as the plan lives.
    pub fn reserve(self, context: &Context, model: &Hunyuan) -> Result<MemoryPlan> {
        model.planner.reserve(context, &self.estimate(context, model))
    }
}

/// The memory plan of a guided image of the base size.
pub fn typical_plan(context: &Context, model: &Hunyuan) -> Result<MemoryPlan> {
    let (config, pixels) = (&model.config, model.config.base_size.pow(2));
    let workload =
        Workload { cached_tokens: 0, tokens: 2 * pixels / config.vae.space.downsample.pow(2), pixels, decodes: true };
    model.planner.preview(context, &workload.estimate(context, model))
}

/// Refuses a request that cannot fit, with the `expert_bits` that would. Once the transformer is loaded, it leaves that
/// to the allocator.
pub fn check(context: &Context, model: &Hunyuan, parts: &[&str], workload: Workload) -> Result<()> {
    let (config, dtype) = (&model.config, context.dtype());
    if model.network.unloaded_bytes()? == 0 {
        return Ok(());
    }
    let weights = model
        .parts()
        .iter()
        .filter(|(name, _)| parts.contains(name))
        .map(|(_, part)| part.unloaded_bytes())
        .sum::<Result<usize>>()?;
    let weights = weights + if workload.decodes { model.decoder.unloaded_bytes().unwrap_or(0) } else { 0 };
    let network = model.network.footprint();
    let weights = weights - (network.bytes - network.when(model.streams));
    let needed = weights + workload.transformer_bytes(config, dtype) + workload.vae_bytes(config, dtype);
    let room = context.memory_room()?;
    let free = context.available_bytes()?.saturating_sub(room.limit_bytes.saturating_sub(room.unreserved_bytes));
    if needed <= free {
        return Ok(());
    }
    let whole = model.expert_dtype(context)?;
    let experts = |bits: Option<WeightBits>| {
        let each =
            config.layers.iter().map(|(mixture, _)| MoeConfig { bits: bits.unwrap_or(mixture.bits), ..*mixture });
        let (layout, own) = (context.layout(), |mixture: MoeConfig| mixture.shard(context).0.bytes(whole));
        let ranks = if layout.split_weights != 0 { layout.sequence.count } else { 1 };
        each.map(|mixture| mixture.check().ok().map(|()| own(mixture) / ranks)).sum::<Option<usize>>()
    };
    let rest = needed.saturating_sub(experts(None).unwrap_or(0));
    let settings: Vec<_> = EXPERT_BITS
        .iter()
        .filter_map(|(count, bits)| Some((count, rest + experts(Some(*bits))?)))
        .filter(|(_, bytes)| *bytes < needed)
        .collect();
    let fitting: Vec<_> = settings
        .iter()
        .filter(|(_, bytes)| *bytes <= free)
        .map(|(count, bytes)| format!("`expert_bits={count}` ({})", amount(*bytes)))
        .collect();
    let advice = match settings.last() {
        _ if model.streams => "its layers are streamed already".into(),
        _ if !fitting.is_empty() => format!("it would fit with {}", fitting.join(" or ")),
        Some((count, bytes)) => {
            format!("even with `expert_bits={count}` it needs {}; try `stream_layers`", amount(*bytes))
        }
        None => "its experts can be made no smaller".into(),
    };
    bail!(
        OutOfMemory,
        "the model needs {}, of which {} is weights, and {} is free; {advice}",
        amount(needed),
        amount(weights),
        amount(free)
    )
}
