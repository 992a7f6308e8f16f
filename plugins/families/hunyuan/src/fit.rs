//! Whether the model fits, worked out before any weight is read.

use crate::Hunyuan;
use crate::config::Config;
use rillet_nn::{AnyPart, Bits, MemoryEstimate, MemoryPlan, MemoryPlanner, Mixture, amount};
use rillet_sdk::{Context, Dtype, Result, bail};

/// The values of the option `expert_bits`.
pub const EXPERT_BITS: [(usize, Bits); 3] = [(16, Bits::Whole), (8, Bits::Eight), (4, Bits::Four)];

/// About how many tensors of the trunk's width a layer holds at once, and how many of its largest the VAE does.
const TRUNK_TENSORS: usize = 12;
const VAE_TENSORS: usize = 5;

/// What a request will do.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// Those that are kept.
    pub cached_rows: usize,
    /// Those of the largest pass.
    pub rows: usize,
    /// Those of the largest picture that the VAE encodes or decodes.
    pub pixels: usize,
    /// Whether the decoder will be wanted afterwards.
    pub decodes: bool,
}

impl Work {
    fn bytes(self, config: &Config, dtype: Dtype) -> usize {
        let experts =
            config.layers.iter().map(|(mixture, _)| mixture.scratch_bytes(self.rows, dtype)).max().unwrap_or(0);
        let cache = 2 * self.cached_rows * config.layout().iter().product::<usize>();
        experts
            + (cache + TRUNK_TENSORS * self.rows * config.width + VAE_TENSORS * 4 * self.pixels * config.vae.widths[0])
                * dtype.size()
    }
}

/// That of a guided picture of the usual size.
pub fn usual_plan(context: &Context, model: &Hunyuan) -> Result<MemoryPlan> {
    let (config, pixels) = (&model.config, model.config.base_size.pow(2));
    let work = Work { rows: 2 * pixels / config.vae.space.downsample.pow(2), pixels, ..Work::default() };
    let parts = vec![model.network.footprint(), model.generation.footprint(), model.decoder.footprint()];
    let needs = MemoryEstimate { parts, work: work.bytes(config, context.dtype()), ..MemoryEstimate::default() };
    Ok(MemoryPlanner::new(context, Some(model.streams))?.plan(&needs))
}

/// Once the network is in memory, an allocation that fails speaks for itself.
pub fn check(context: &Context, model: &Hunyuan, parts: &[&str], work: Work) -> Result<()> {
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
    let weights = weights + if work.decodes { model.decoder.unloaded_bytes().unwrap_or(0) } else { 0 };
    let network = model.network.footprint();
    let weights = weights - (network.bytes - network.when(model.streams));
    let (needed, free) = (weights + work.bytes(config, dtype), context.available_bytes()?);
    if needed <= free {
        return Ok(());
    }
    // The CPU keeps weights as they are stored.
    let whole = if context.is_cuda() { dtype } else { model.stored_dtype };
    let experts = |bits: Option<Bits>| {
        let each = config.layers.iter().map(|(mixture, _)| Mixture { bits: bits.unwrap_or(mixture.bits), ..*mixture });
        let (layout, own) = (context.layout(), |mixture: Mixture| mixture.own(context).0.bytes(whole));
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
