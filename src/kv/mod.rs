//! The KV cache: a slot for each token, which the ABI calls a *row*, in reference-counted allocations called *extents*. It
//! knows nothing of sliding windows; the family says which tokens to write and to read.

mod attend;
mod prefix_cache;
mod rolling;
mod saved;

pub use attend::{KeyTransform, KvAttention, KvSequence};
pub use prefix_cache::PrefixCache;
pub use saved::KvForm;

use crate::attention::{Router, pack, packed_bytes};
use crate::collectives;
use crate::context::Context;
use crate::device::cuda::Stream;
use crate::loader::Backend;
use rillet_abi as abi;
use rillet_base::{Dtype, Extent, Group, Heads, Packed, Result, Span, Tensor, ensure, error};
use rolling::{Tiling, Version};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Attention slows with many extents.
const MOST_EXTENTS: usize = 8;

pub struct Kv {
    layers: usize,
    heads: usize,
    head_size: usize,
    /// Whether its heads are only this rank's part of those that Ulysses shares.
    split_heads: bool,
    /// The backend in whose own form the tokens are kept, if any.
    packer: Option<Backend>,
    /// Set for a rolling cache, if the place of each token in its memory is known.
    rolling: Option<Tiling>,
    extents: Vec<Storage>,
    generation: u64,
    /// Tokens from a file may have been computed in another precision, so no other request takes them.
    loaded: bool,
    /// Set only for a cache of saved state of format 1 whose packed tiles `restore` must lengthen.
    lacks_means: bool,
    /// The stream that last used the tokens. They may have been allocated on another.
    user: Option<Arc<Stream>>,
}

#[derive(Clone)]
struct Storage {
    count: usize,
    /// `[layers, keys then values, tokens, heads, head size]`, or packed `[layers, bytes]`. It may have more than `count` tokens.
    memory: Arc<Tensor>,
    /// Without one, memory that a fork shares is read-only, and is copied whole before a write.
    version: Option<Version>,
}

impl Storage {
    /// An extent that nothing shares.
    fn new(count: usize, memory: Tensor, rolling: Option<Tiling>) -> Self {
        Self { count, version: rolling.map(|tiling| Version::new(memory.clone(), tiling)), memory: memory.into() }
    }
}

/// A number that no two caches have, so that a CUDA graph of one is never taken for another's.
fn next_generation() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Part of one extent.
struct Piece {
    extent: usize,
    tokens: Range<usize>,
    first_token: usize,
}

impl Kv {
    pub fn new(context: &Context, layout: &abi::KvLayout) -> Result<Self> {
        let abi::KvLayout { layers, heads, head_size, .. } = *layout;
        ensure!(layers > 0 && heads > 0 && head_size > 0, InvalidArgument, "a KV layout has a side of 0");
        let (split_heads, ulysses) = (layout.split_heads != 0, context.layout().ulysses());
        let heads = if split_heads { Heads::share([heads; 2], ulysses.count, ulysses.index).keys.len() } else { heads };
        let packer = Router::of(context).packer(context, heads, head_size).filter(|_| layout.approximate != 0);
        let tiling = match packer {
            None => Tiling { axis: 2, tokens: 1, length: 1 },
            Some(packer) => Tiling {
                axis: 1,
                tokens: packer.table.packed_tile_rows,
                length: packed_bytes(context, packer, 1, heads, head_size),
            },
        };
        Ok(Self {
            rolling: (layout.rolling != 0 && tiling.tokens > 0).then_some(tiling),
            layers,
            heads,
            head_size,
            split_heads,
            packer,
            extents: Vec::new(),
            generation: next_generation(),
            loaded: false,
            lacks_means: false,
            user: None,
        })
    }

    fn tokens(&self) -> usize {
        self.extents.iter().map(|extent| extent.count).sum()
    }

    /// Lets the last user's work finish before another stream takes over.
    fn switch_stream(&mut self, context: &Context) -> Result<()> {
        let Some(cuda) = &context.queue.cuda else { return Ok(()) };
        match self.user.replace(cuda.stream.clone()) {
            Some(last) if !Arc::ptr_eq(&last, &cuda.stream) => last.wait(),
            _ => Ok(()),
        }
    }

    /// Makes the cache readable on a context's stream.
    fn use_from(&mut self, context: &Context) -> Result<()> {
        self.switch_stream(context)?;
        for extent in &mut self.extents {
            let Some(version) = extent.version.as_ref().filter(|version| !version.is_checked_out()) else { continue };
            context.forbid_recording("the first use of a rolling KV cache after a fork")?;
            if let Some(copy) = version.check_out(&context.queue)? {
                (*extent, self.generation) = (Storage::new(extent.count, copy, self.rolling), next_generation());
            }
        }
        Ok(())
    }

    fn wait_for_user(&self) -> Result<()> {
        self.user.as_ref().map_or(Ok(()), |stream| stream.wait())
    }

    pub fn fork(&self) -> Result<Self> {
        self.wait_for_user()?;
        Ok(Self { extents: self.extents.clone(), user: None, generation: next_generation(), ..*self })
    }

    /// The address and the size of each extent's memory.
    fn allocations(&self) -> impl Iterator<Item = (usize, usize)> {
        self.extents.iter().map(|extent| (extent.memory.data().addr(), extent.memory.bytes()))
    }

    /// The longest prefix that is kept on every rank and how many tokens it has, if that is more than the `held` ones.
    pub fn find_prefix(context: &Context, labels: &[u64], held: usize) -> Result<Option<(Self, usize)>> {
        let found = PrefixCache::of(context).find(context.model, labels, held)?;
        let Ok(world) = context.world() else { return Ok(found) };
        // Their memory differs, so they may have evicted differently.
        let tokens =
            world.all_gather_message(found.as_ref().map_or(0, |(_, tokens)| *tokens))?.into_iter().min().unwrap_or(0);
        found.filter(|_| tokens > 0).map(|(mut kv, _)| kv.truncate(tokens).map(|()| (kv, tokens))).transpose()
    }

    pub fn broadcast(&mut self, context: &Context, group: Group, from: usize) -> Result<()> {
        if group.count == 1 {
            return self
                .extents
                .iter()
                .try_for_each(|extent| collectives::broadcast(context, group, &extent.memory, from));
        }
        if from != group.index {
            self.reserve(context, Span { start: 0, count: self.tokens() })?;
        }
        self.use_from(context)?;
        self.extents.iter().try_for_each(|extent| collectives::broadcast(context, group, &extent.memory, from))?;
        // The cache that this one was forked from is the likelier to go on.
        let mut versions = self.extents.iter().flat_map(|extent| &extent.version);
        versions.try_for_each(|version| self.wait_for_user().map(|()| version.check_in()))
    }

    /// Offers the prefix cache a token for each label.
    pub fn share_prefix(&self, context: &Context, labels: &[u64]) -> Result<()> {
        let prefixes = PrefixCache::of(context);
        ensure!(
            labels.len() <= self.tokens(),
            InvalidArgument,
            "{} labels are more than the store's rows",
            labels.len()
        );
        if prefixes.is_off() || labels.is_empty() || self.loaded || self.rolling.is_some() {
            return Ok(());
        }
        // Tokens that were not finite must not reach other requests.
        context.queue.wait()?;
        let mut fork = self.fork()?;
        fork.truncate(labels.len()).map(|()| prefixes.store(context.model, &context.queue.account, labels, fork))
    }

    fn pieces(&self, span: Span) -> Result<Vec<Piece>> {
        let end = span.start.checked_add(span.count).filter(|end| *end <= self.tokens());
        let end =
            end.ok_or_else(|| error!(InvalidArgument, "{span:?} is not within the {} reserved rows", self.tokens()))?;
        let (mut pieces, mut base) = (Vec::new(), 0);
        for (extent, storage) in self.extents.iter().enumerate() {
            let (first_token, last) = (span.start.max(base), end.min(base + storage.count));
            if first_token < last {
                pieces.push(Piece { extent, tokens: first_token - base..last - base, first_token });
            }
            base += storage.count;
        }
        Ok(pieces)
    }

    /// The type and the shape of the memory that holds this many tokens.
    pub fn storage_shape(&self, context: &Context, tokens: usize) -> (Dtype, Vec<usize>) {
        match self.packer {
            Some(packer) => {
                (Dtype::U8, vec![self.layers, packed_bytes(context, packer, tokens, self.heads, self.head_size)])
            }
            None => (context.precision.dtype, vec![self.layers, 2, tokens, self.heads, self.head_size]),
        }
    }

    pub fn reserve(&mut self, context: &Context, span: Span) -> Result<u64> {
        self.use_from(context)?;
        let (queue, missing) = (&context.queue, span.start.saturating_add(span.count).saturating_sub(self.tokens()));
        if missing > 0 {
            context.forbid_recording("new KV rows")?;
            let (dtype, shape) = self.storage_shape(context, missing);
            let memory = queue.owned(dtype, &shape).map_err(|error| error.within("the KV cache"))?;
            queue.zero(&memory)?;
            if self.extents.len() >= MOST_EXTENTS && self.packer.is_none() {
                self.join_smallest(context)?;
            }
            self.extents.push(Storage::new(missing, memory, self.rolling));
            self.generation = next_generation();
        }
        for Piece { extent, tokens, .. } in self.pieces(span)? {
            let shared = &self.extents[extent];
            if let Some(version) = &shared.version {
                version.prepare_write(queue, &tokens)?;
            } else if Arc::strong_count(&shared.memory) > 1 {
                let memory = queue.owned(shared.memory.dtype(), shared.memory.shape())?;
                queue.copy(&shared.memory, &memory)?;
                // Once we let go, the other holder may write or free it.
                queue.wait()?;
                self.extents[extent] = Storage::new(shared.count, memory, self.rolling);
                self.generation = next_generation();
            } else if self.rolling.is_some() {
                // An extent that was loaded from a file has no version until nothing else shares it.
                self.extents[extent] = Storage::new(shared.count, (*shared.memory).clone(), self.rolling);
            }
        }
        Ok(self.generation)
    }

    fn join_smallest(&mut self, context: &Context) -> Result<()> {
        let size = |first: &usize| self.extents[*first].count + self.extents[first + 1].count;
        let Some(first) = (0..self.extents.len() - 1).min_by_key(size) else { return Ok(()) };
        let (count, mut done) = (size(&first), 0);
        let memory =
            context.queue.owned(context.precision.dtype, &[self.layers, 2, count, self.heads, self.head_size])?;
        for part in &self.extents[first..first + 2] {
            context.queue.copy(&part.memory.slice(2, 0..part.count), &memory.slice(2, done..done + part.count))?;
            done += part.count;
        }
        // Once we let go, the parts may be freed on another stream.
        context.queue.wait()?;
        self.extents.splice(first..first + 2, [Storage::new(count, memory, self.rolling)]);
        Ok(())
    }

    pub fn truncate(&mut self, tokens: usize) -> Result<()> {
        let kept = self.pieces(Span { start: 0, count: tokens.min(self.tokens()) })?;
        if kept.len() < self.extents.len() {
            self.wait_for_user()?;
        }
        if tokens < self.tokens() {
            self.extents.truncate(kept.len());
            self.extents.iter_mut().zip(kept).for_each(|(extent, piece)| extent.count = piece.tokens.len());
            self.generation = next_generation();
        }
        Ok(())
    }

    pub fn read(&mut self, context: &Context, layer: usize, span: Span, to: &Extent) -> Result<()> {
        ensure!(self.packer.is_none(), Unsupported, "rows that are kept in 8 bits cannot be read");
        let fits = [&to.keys, &to.values].iter().all(|x| x.shape() == [span.count, self.heads, self.head_size]);
        ensure!(fits, InvalidArgument, "{:?} and {:?} do not suit {span:?} of this store", to.keys, to.values);
        self.use_from(context)?;
        self.pieces(span)?.iter().try_for_each(|piece| {
            let (from, first) = (self.view(layer, piece)?, piece.first_token - span.start);
            context.queue.copy(&from.keys, &to.keys.slice(0, first..first + from.rows()))?;
            context.queue.copy(&from.values, &to.values.slice(0, first..first + from.rows()))
        })
    }

    fn view(&self, layer: usize, piece: &Piece) -> Result<Extent> {
        ensure!(layer < self.layers, InvalidArgument, "there is no layer {layer} in a store of {}", self.layers);
        let memory = self.extents[piece.extent].memory.at(0, layer);
        if self.packer.is_some() {
            // SAFETY: the tensors of a packed extent only give its shape, and are never read.
            let shape = unsafe {
                Tensor::from_raw(
                    memory.data(),
                    memory.device(),
                    Dtype::Fp8,
                    &[piece.tokens.len(), self.heads, self.head_size],
                    None,
                )
            };
            let packed = Some(Packed { address: memory.data().addr(), row: piece.tokens.start });
            return Ok(Extent { packed, ..Extent::new(shape.clone(), shape) });
        }
        let both = memory.slice(1, piece.tokens.clone());
        Ok(Extent::new(both.at(0, 0), both.at(0, 1)))
    }

    fn writable(&self, layer: usize, piece: &Piece) -> Result<Extent> {
        let Storage { memory, version, .. } = &self.extents[piece.extent];
        let is_own =
            version.as_ref().map_or(Arc::strong_count(memory) == 1, |version| version.is_writable(&piece.tokens));
        ensure!(is_own, State, "shared KV rows must be reserved first");
        self.view(layer, piece)
    }

    /// The tokens themselves, if they lie in one extent and are not packed.
    pub fn target(&self, layer: usize, span: Span) -> Result<Option<Extent>> {
        match &self.pieces(span)?[..] {
            [piece] if self.packer.is_none() => self.writable(layer, piece).map(Some),
            _ => Ok(None),
        }
    }

    fn store(&self, context: &Context, layer: usize, spans: &[Span], new: &Extent) -> Result<()> {
        let tokens = spans.iter().fold(0usize, |sum, span| sum.saturating_add(span.count));
        ensure!(tokens == new.rows(), InvalidArgument, "{} tokens cannot go into {tokens} rows", new.rows());
        let fits = |x: &Tensor| x.shape()[1..] == [self.heads, self.head_size] && x.dtype().is_float();
        ensure!(fits(&new.keys) && fits(&new.values), InvalidArgument, "keys {:?} do not suit this store", new.keys);
        let mut done = 0;
        for span in spans {
            for piece in self.pieces(*span)? {
                let (place, tokens) = (self.writable(layer, &piece)?, done..done + piece.tokens.len());
                let [keys, values] = [&new.keys, &new.values].map(|all| all.slice(0, tokens.clone()));
                match self.packer {
                    Some(packer) => {
                        pack(context, packer, &Extent { packed: place.packed, ..Extent::new(keys, values) })?
                    }
                    None => {
                        let mut moves = [(keys, place.keys), (values, place.values)]
                            .into_iter()
                            .filter(|(from, to)| from.data() != to.data());
                        moves.try_for_each(|(from, to)| context.queue.copy(&from, &to))?;
                    }
                }
                done = tokens.end;
            }
        }
        Ok(())
    }
}

impl Drop for Kv {
    fn drop(&mut self) {
        let _ = self.wait_for_user();
    }
}
