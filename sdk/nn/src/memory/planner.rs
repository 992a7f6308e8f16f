//! Memory planning: choosing what a model gives up, if anything, to stay within the device or the budget.
//!
//! The runtime owns the memory. A plan asks it how much is free of other models' allocations and reservations, and a request's
//! plan holds a reservation for as long as the request lives.

use rillet_sdk::abi::{MemoryDemand, MemoryRoom};
use rillet_sdk::{Context, Map, Reservation, Result, ensure, lock};
use std::sync::{Arc, Mutex, Weak};

/// The layers of an offloaded network that are on the device at once: one in use, and one being prefetched.
const RESIDENT_LAYERS: usize = 2;
/// Larger sizes are cut to this, so that their sums cannot overflow.
const MOST_BYTES: usize = 1 << 56;

/// The device memory that one part's weights take.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// All the weights.
    pub bytes: usize,
    /// The share of `bytes` in layers that can be offloaded.
    pub layer_bytes: usize,
    /// The bytes of the largest such layer.
    pub largest_layer: usize,
}

/// The device memory that a request takes, in bytes.
#[derive(Default)]
pub struct MemoryEstimate {
    /// The parts that stay loaded throughout.
    pub parts: Vec<Footprint>,
    /// The encoders: if they stay loaded, and if each is loaded for one use and then released.
    pub encoders: [usize; 2],
    /// The KV cache and the activations.
    pub work: usize,
    /// The decoder's state and activations: for whole frames, and in tiles.
    pub decoding: [usize; 2],
    /// The share of `work` that is scratch, if decoding starts only after the last step. With offloaded layers, the runtime has
    /// freed that by then.
    pub scratch_before_decoding: usize,
}

/// The ways in which a request trades time for memory.
#[derive(Clone, Copy, Default)]
pub struct MemoryStrategy {
    /// Load an encoder for each use, and release it afterwards.
    pub release_encoders: bool,
    /// Decode in tiles.
    pub tile_decoder: bool,
    /// Offload the network's layers, and prefetch each one as it is needed.
    pub stream_layers: bool,
}

/// A strategy, and the memory that it needs. The plan of a request holds its reservation, so keep it as long as the request.
#[derive(Clone)]
pub struct MemoryPlan {
    /// What the request gives up.
    pub strategy: MemoryStrategy,
    peak: usize,
    room: usize,
    _request: Option<Arc<LiveRequest>>,
}

struct LiveRequest {
    strategy: MemoryStrategy,
    _reservation: Reservation,
}

/// Plans the requests of one model.
pub struct MemoryPlanner {
    /// The user's choice.
    stream_layers: Option<bool>,
    requests: Mutex<Vec<Weak<LiveRequest>>>,
}

/// A number of bytes, in MB or GB, for a message.
pub fn amount(bytes: usize) -> String {
    if bytes < 1_000_000_000 {
        format!("{:.1} MB", bytes as f64 / 1e6)
    } else {
        format!("{:.1} GB", bytes as f64 / 1e9)
    }
}

/// The product of sizes, which saturates, since a request may ask for absurd ones.
pub fn bytes_of(factors: &[usize]) -> usize {
    factors.iter().fold(1usize, |product, factor| product.saturating_mul(*factor)).min(MOST_BYTES)
}

/// The memory that a plan may fill.
fn usable(room: MemoryRoom) -> usize {
    (room.unreserved_bytes - room.headroom_bytes).min(MOST_BYTES)
}

impl Footprint {
    /// The footprint of a part that has no layers to offload.
    pub fn whole(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// The bytes on the device, with the layers offloaded or not.
    pub fn when(self, offloaded: bool) -> usize {
        let saved = self.layer_bytes.saturating_sub(RESIDENT_LAYERS * self.largest_layer);
        self.bytes - if offloaded { saved } else { 0 }
    }
}

impl MemoryEstimate {
    fn weights(&self, offloaded: bool) -> usize {
        self.parts.iter().map(|part| part.when(offloaded)).sum()
    }

    fn peak(&self, MemoryStrategy { release_encoders, tile_decoder, stream_layers }: MemoryStrategy) -> usize {
        let freed = if stream_layers { self.scratch_before_decoding } else { 0 };
        let decoding = self.decoding[usize::from(tile_decoder)].saturating_sub(freed);
        self.weights(stream_layers) + self.work + self.encoders[usize::from(release_encoders)] + decoding
    }
}

impl MemoryPlan {
    /// Whether the estimated peak is within the memory that was free when the plan was made.
    pub fn fits(&self) -> bool {
        self.peak <= self.room
    }

    /// The entry `plan` of a description.
    pub fn describe(&self) -> Map {
        Map::new()
            .with("peak_bytes", self.peak)
            .with("available_bytes", self.room)
            .with("fits", self.fits())
            .with("release_encoders", self.strategy.release_encoders)
            .with("tile_decoder", self.strategy.tile_decoder)
            .with("stream_layers", self.strategy.stream_layers)
    }
}

impl MemoryPlanner {
    /// `stream_layers` is the user's choice about offloading, if there is one.
    pub fn new(context: &Context, stream_layers: Option<bool>) -> Result<Self> {
        // A core that is too old to plan with is refused now, and not at the first request.
        context.memory_room().map(|_| Self { stream_layers, requests: Mutex::default() })
    }

    /// From the fastest to the smallest. None has a measure that would save nothing.
    fn candidates(&self, estimate: &MemoryEstimate) -> [MemoryStrategy; 5] {
        [(false, false, false), (true, false, false), (true, true, false), (true, false, true), (true, true, true)].map(
            |(release_encoders, tile_decoder, offload): (bool, bool, bool)| MemoryStrategy {
                release_encoders: release_encoders && estimate.encoders[1] < estimate.encoders[0],
                tile_decoder: tile_decoder && estimate.decoding[1] < estimate.decoding[0],
                stream_layers: self
                    .stream_layers
                    .unwrap_or(offload && estimate.weights(true) < estimate.weights(false)),
            },
        )
    }

    fn plan_within(&self, room: usize, estimate: &MemoryEstimate) -> MemoryPlan {
        let candidates @ [.., smallest] = self.candidates(estimate);
        let strategy = candidates.into_iter().find(|strategy| estimate.peak(*strategy) <= room).unwrap_or(smallest);
        MemoryPlan { strategy, peak: estimate.peak(strategy), room, _request: None }
    }

    /// The fastest plan that fits now, or else the smallest. It reserves nothing.
    pub fn preview(&self, context: &Context, estimate: &MemoryEstimate) -> Result<MemoryPlan> {
        Ok(self.plan_within(usable(context.memory_room()?), estimate))
    }

    /// Plans a request as [`Self::preview`] does, and reserves its memory. The strategy is in force until the plan drops. A request
    /// is refused only if no error in the estimate could explain its size.
    pub fn reserve(&self, context: &Context, estimate: &MemoryEstimate) -> Result<MemoryPlan> {
        let candidates = self.candidates(estimate);
        let reservation = context.reserve_memory(&candidates.map(|strategy| MemoryDemand {
            shared_bytes: estimate.peak(strategy) - estimate.work,
            request_bytes: estimate.work,
        }))?;
        ensure!(
            estimate.work / 2 <= reservation.room.limit_bytes,
            OutOfMemory,
            "the request's KV cache and activations need about {} bytes, and the device and the memory budget leave {}",
            estimate.work,
            reservation.room.limit_bytes
        );
        let (strategy, room) = (candidates[reservation.chosen], usable(reservation.room));
        let (request, mut requests) =
            (Arc::new(LiveRequest { strategy, _reservation: reservation }), lock(&self.requests));
        requests.retain(|earlier| earlier.strong_count() > 0);
        requests.push(Arc::downgrade(&request));
        Ok(MemoryPlan { strategy, peak: estimate.peak(strategy), room, _request: Some(request) })
    }

    /// Every measure that some live request needs. With no request, it is the strategy for the `usual` one.
    pub fn strategy(&self, context: &Context, usual: impl FnOnce() -> MemoryEstimate) -> Result<MemoryStrategy> {
        let live =
            lock(&self.requests).iter().filter_map(Weak::upgrade).map(|request| request.strategy).reduce(|a, b| {
                MemoryStrategy {
                    release_encoders: a.release_encoders || b.release_encoders,
                    tile_decoder: a.tile_decoder || b.tile_decoder,
                    stream_layers: a.stream_layers || b.stream_layers,
                }
            });
        if let Some(strategy) = live {
            return Ok(strategy);
        }
        let (room, usual) = (context.memory_room()?, usual());
        let plan = self.plan_within(usable(room), &usual);
        if plan.fits() {
            return Ok(plan.strategy);
        }
        // The usual request could never run, so the user has a smaller one in mind.
        let smaller = MemoryEstimate { work: room.unreserved_bytes.min(MOST_BYTES) / 4, decoding: [0; 2], ..usual };
        Ok(self.plan_within(plan.room, &smaller).strategy)
    }

    /// Whether to offload the layers of a network that is about to be loaded. A network that cannot fit is refused.
    pub fn offloads(
        &self,
        context: &Context,
        network: Footprint,
        usual: impl FnOnce() -> MemoryEstimate,
    ) -> Result<bool> {
        let may_offload = self.stream_layers != Some(false);
        let (least, limit) = (network.when(may_offload), context.memory_room()?.limit_bytes);
        ensure!(
            least <= limit,
            OutOfMemory,
            "the weights need {}{}, and the device and the memory budget leave {}",
            amount(least),
            if may_offload { " even with their layers streamed" } else { " without `stream_layers`" },
            amount(limit)
        );
        Ok(self.strategy(context, usual)?.stream_layers)
    }
}
