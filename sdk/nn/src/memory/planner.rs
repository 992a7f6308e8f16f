//! The memory plan: what a model gives up, if anything, to stay within the device or the budget.

use rillet_sdk::{Context, Map, Result, ensure, lock};
use std::sync::Mutex;

/// Those of a network that are on the device at once when it is streamed: one in use, and one on its way.
const LAYERS_IN_HAND: usize = 2;
/// No budget counts CUDA's own memory or the gaps in its pools, which together reach 1 GB at the released sizes.
const MOST_HEADROOM: usize = 1_200_000_000;

/// What a part's weights take.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    pub bytes: usize,
    /// Of those, the layers that can be streamed.
    pub layer_bytes: usize,
    pub largest_layer: usize,
}

/// What a request takes, in bytes.
#[derive(Default)]
pub struct MemoryEstimate {
    /// The parts that stay.
    pub parts: Vec<Footprint>,
    /// If they stay, and while one is used and then released.
    pub encoders: [usize; 2],
    /// Caches and activations.
    pub work: usize,
    /// The decoder's state and activations: whole, and in tiles.
    pub decoding: [usize; 2],
}

#[derive(Clone, Copy, Default)]
pub struct MemoryStrategy {
    pub release_encoders: bool,
    pub tile_decoder: bool,
    pub stream_layers: bool,
}

#[derive(Clone, Copy)]
pub struct MemoryPlan {
    pub measures: MemoryStrategy,
    peak: usize,
    room: usize,
}

/// One model's plans.
pub struct MemoryPlanner {
    /// When the model was opened.
    available: usize,
    headroom: usize,
    /// The user's choice.
    stream_layers: Option<bool>,
    /// Those of every plan that has been adopted.
    taken: Mutex<Option<MemoryStrategy>>,
}

pub fn amount(bytes: usize) -> String {
    if bytes < 1_000_000_000 {
        format!("{:.1} MB", bytes as f64 / 1e6)
    } else {
        format!("{:.1} GB", bytes as f64 / 1e9)
    }
}

/// Sizes come from requests, so their products may be absurd.
pub fn bytes_of(factors: &[usize]) -> usize {
    factors.iter().fold(1usize, |product, factor| product.saturating_mul(*factor)).min(1 << 56)
}

impl Footprint {
    pub fn whole(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn when(self, streamed: bool) -> usize {
        let saved = self.layer_bytes.saturating_sub(LAYERS_IN_HAND * self.largest_layer);
        self.bytes - if streamed { saved } else { 0 }
    }
}

impl MemoryEstimate {
    fn weights(&self, streamed: bool) -> usize {
        self.parts.iter().map(|part| part.when(streamed)).sum()
    }

    fn peak(&self, MemoryStrategy { release_encoders, tile_decoder, stream_layers }: MemoryStrategy) -> usize {
        let varying = self.encoders[usize::from(release_encoders)] + self.decoding[usize::from(tile_decoder)];
        self.weights(stream_layers) + self.work + varying
    }
}

impl MemoryPlan {
    pub fn fits(&self) -> bool {
        self.peak <= self.room
    }

    pub fn describe(&self) -> Map {
        Map::new()
            .with("peak_bytes", self.peak)
            .with("available_bytes", self.room)
            .with("fits", self.fits())
            .with("release_encoders", self.measures.release_encoders)
            .with("tile_decoder", self.measures.tile_decoder)
            .with("stream_layers", self.measures.stream_layers)
    }
}

impl MemoryPlanner {
    pub fn new(context: &Context, stream_layers: Option<bool>) -> Result<Self> {
        let available = context.available_bytes()?.min(1 << 56);
        let headroom = if context.is_cuda() { MOST_HEADROOM.min(available / 8) } else { 0 };
        Ok(Self { available, headroom, stream_layers, taken: Mutex::default() })
    }

    /// The one that gives up least among those that fit, or else the one that takes least memory.
    pub fn plan(&self, needs: &MemoryEstimate) -> MemoryPlan {
        let plans =
            [(false, false, false), (true, false, false), (true, true, false), (true, false, true), (true, true, true)];
        let plans = plans.map(|(release_encoders, tile_decoder, stream_layers): (bool, bool, bool)| {
            let measures = MemoryStrategy {
                release_encoders: release_encoders && needs.encoders[1] < needs.encoders[0],
                tile_decoder: tile_decoder && needs.decoding[1] < needs.decoding[0],
                stream_layers: self
                    .stream_layers
                    .unwrap_or(stream_layers && needs.weights(true) < needs.weights(false)),
            };
            MemoryPlan { measures, peak: needs.peak(measures), room: self.available - self.headroom }
        });
        plans.into_iter().find(MemoryPlan::fits).unwrap_or(plans[plans.len() - 1])
    }

    /// For weights that are loaded before any request. If the usual one could never fit, the user has a smaller one in mind.
    fn plan_ahead(&self, usual: MemoryEstimate) -> MemoryPlan {
        let smaller = || {
            self.plan(&MemoryEstimate {
                work: self.available / 4,
                decoding: [0; 2],
                parts: usual.parts.clone(),
                ..usual
            })
        };
        Some(self.plan(&usual)).filter(MemoryPlan::fits).unwrap_or_else(smaller)
    }

    /// Whether to stream a network that is about to be read. One that cannot fit is refused.
    pub fn streams(&self, network: Footprint, usual: impl FnOnce() -> MemoryEstimate) -> Result<bool> {
        let streamed = self.stream_layers != Some(false);
        let least = network.when(streamed);
        ensure!(
            least <= self.available,
            OutOfMemory,
            "the weights need {}{}, and the device and the memory budget leave {}",
            amount(least),
            if streamed { " even with their layers streamed" } else { " without `stream_layers`" },
            amount(self.available)
        );
        Ok(self.measures(usual).stream_layers)
    }

    /// Makes a plan, which the parts that are loaded from now on keep to. So that one absurd request does not slow all
    /// later ones, it is refused here if its work is too large for any error in the estimate.
    pub fn adopt(&self, needs: &MemoryEstimate) -> Result<MemoryPlan> {
        ensure!(
            needs.work / 2 <= self.available,
            OutOfMemory,
            "the request's KV cache and activations need about {} bytes, and the device and the memory budget leave {}",
            needs.work,
            self.available
        );
        let plan = self.plan(needs);
        let mut taken = lock(&self.taken);
        let taken = taken.get_or_insert_default();
        taken.release_encoders |= plan.measures.release_encoders;
        taken.tile_decoder |= plan.measures.tile_decoder;
        taken.stream_layers |= plan.measures.stream_layers;
        Ok(plan)
    }

    /// The measures in force. Until a plan has been adopted, they are those for the `usual` request.
    pub fn measures(&self, usual: impl FnOnce() -> MemoryEstimate) -> MemoryStrategy {
        let taken = *lock(&self.taken);
        taken.unwrap_or_else(|| self.plan_ahead(usual()).measures)
    }
}
