//! Launches of the two attention kernels. `kernels/attention/hopper/scheduler.cuh` describes how they work.

use crate::split::Split;
use rillet_kernels::Address;
use rillet_kernels::attention::hopper::{self, MAX_SEQUENCES, Request, bf16, eight_bit};
use rillet_sdk::{Attention, Context, Extent, Kernel, Result, Sequence, Tensor, TensorMaps};

/// What differs between the two kernels' launches.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The extents that a launch's arguments have room for.
    pub extents: usize,
    /// See [`Split::choose`].
    split_overhead: usize,
}

pub const BF16: Limits = Limits { extents: 12, split_overhead: 3 };
/// Its key tiles take less time, and each split also quantises its queries and corrects for the means.
pub const EIGHT_BIT: Limits = Limits { extents: 128, split_overhead: 10 };

const QUERY_TILE: usize = 192;
const KEY_TILE: usize = 128;
/// The bf16 kernel takes narrower tiles too, where whole ones would be largely empty.
const BF16_KEY_TILES: [usize; 3] = [KEY_TILE, 96, 64];
const THREADS: usize = 512;
/// A block of either kernel has an SM to itself.
const SHARED_BYTES: usize = 225 << 10;

/// The parts of the workspace that every launch uses.
pub struct Scratch {
    pub partials: Tensor,
    pub out_scale: Tensor,
}

/// The workspace that the largest launch needs for the partial results of its split tiles.
pub fn partial_bytes(context: &Context, request: &Attention, limits: Limits) -> usize {
    Batch::all(request, limits).iter().map(|batch| batch.split(context).bytes()).max().unwrap_or(0)
}

/// The sequences of one launch.
struct Batch<'a> {
    request: &'a Attention,
    sequences: Vec<Sequence>,
    limits: Limits,
}

impl<'a> Batch<'a> {
    fn all(request: &'a Attention, limits: Limits) -> Vec<Self> {
        let mut batches: Vec<Self> = Vec::new();
        for sequence in request.sequences.iter().filter(|sequence| sequence.queries.count > 0) {
            let has_room = |batch: &&mut Self| {
                batch.sequences.len() < MAX_SEQUENCES
                    && batch.extents().count() + sequence.extents.count <= limits.extents
            };
            match batches.last_mut().filter(has_room) {
                Some(batch) => batch.sequences.push(*sequence),
                None => batches.push(Self { request, sequences: vec![*sequence], limits }),
            }
        }
        batches
    }

    /// The indices of the batch's extents in the request.
    fn extents(&self) -> impl Iterator<Item = usize> {
        self.sequences
            .iter()
            .flat_map(|sequence| sequence.extents.start..sequence.extents.start + sequence.extents.count)
    }

    fn bf16_key_tile(&self) -> usize {
        // A tile's fixed cost, in keys.
        const OVERHEAD: usize = 32;
        let tiles = |side: usize| {
            self.extents().map(|number| self.request.extents[number].rows().div_ceil(side)).sum::<usize>()
        };
        BF16_KEY_TILES.into_iter().min_by_key(|side| tiles(*side) * (side + OVERHEAD)).unwrap_or(KEY_TILE)
    }

    fn split(&self, context: &Context) -> Split {
        let tiles: usize = self.sequences.iter().map(|sequence| sequence.queries.count.div_ceil(QUERY_TILE)).sum();
        let keys = self.sequences.iter().map(|sequence| self.request.keys_of(sequence)).max().unwrap_or(0);
        let (tiles, blocks) = (tiles * self.request.queries.shape()[1], context.multiprocessors());
        // Ranges may mask nearly every key, and then splitting costs more than a last wave does.
        let key_tiles = if self.request.ranges.is_some() && tiles > blocks { 1 } else { keys.div_ceil(KEY_TILE) };
        Split::choose(tiles, key_tiles, blocks, self.limits.split_overhead)
    }

    fn argument(&self, split: &Split, scratch: &Scratch) -> Request {
        let Attention { queries, query_scales, out, out_scales, bias, log_sum_exp, ranges, .. } = self.request;
        let (mut sequences, mut tiles, mut extents) = ([hopper::Sequence::default(); MAX_SEQUENCES], 0, 0);
        for (slot, sequence) in sequences.iter_mut().zip(&self.sequences) {
            *slot = hopper::Sequence {
                first_query: sequence.queries.start as i32,
                queries: sequence.queries.count as i32,
                first_extent: extents as i32,
                extents: sequence.extents.count as i32,
                first_tile: tiles as i32,
                keys: self.request.keys_of(sequence) as i32,
            };
            (tiles, extents) = (tiles + sequence.queries.count.div_ceil(QUERY_TILE), extents + sequence.extents.count);
        }
        Request {
            queries: queries.into(),
            query_scales: query_scales.into(),
            out: out.into(),
            bias: bias.into(),
            log_sum_exp: log_sum_exp.into(),
            ranges: ranges.into(),
            out_scale: (&scratch.out_scale).into(),
            out_scales: out_scales.into(),
            partials: (&scratch.partials).into(),
            heads: queries.shape()[1] as i32,
            group: self.request.group() as i32,
            tiles: tiles as i32,
            sequence_count: self.sequences.len() as i32,
            whole_tiles: split.whole_tiles as i32,
            split_tiles: split.split_tiles as i32,
            splits: split.splits as i32,
            work_items: split.work_items() as i32,
            first_share: split.first_share as i32,
            spare_blocks: split.spare_blocks as i32,
            sequences,
        }
    }

    /// Launches an attention kernel and the `combine_splits` of its source. `other_arguments` appends the attention
    /// kernel's arguments after the request.
    ///
    /// # Safety
    /// The kernel can take the request, with those arguments.
    unsafe fn launch(
        &self,
        context: &Context,
        scratch: &Scratch,
        kernels: [Kernel; 2],
        key_tile: usize,
        other_arguments: impl FnOnce(Kernel) -> Kernel,
    ) -> Result<()> {
        let split = self.split(context);
        let argument = self.argument(&split, scratch);
        let [attend, combine] = kernels.map(|kernel| {
            kernel
                .define("KEY_TILE", key_tile)
                .define("OUT", self.request.out.dtype())
                .define("RANGES", u8::from(self.request.ranges.is_some()))
                .arg(argument)
        });
        let attend = attend.shape([split.work_items().min(context.multiprocessors()), 1, 1], [THREADS, 1, 1]);
        // SAFETY: the caller's promise, and the workspace has room for the partial results.
        unsafe {
            context.launch(other_arguments(attend.shared(SHARED_BYTES)))?;
            context.launch(combine.shape([split.split_tiles, 1, 1], [2 * QUERY_TILE, 1, 1]))
        }
    }
}

pub fn bf16(context: &Context, request: &Attention, encoder: &TensorMaps, scratch: &Scratch) -> Result<()> {
    for batch in Batch::all(request, BF16) {
        let room = if batch.extents().count() <= 2 { 2 } else { BF16.extents };
        let (mut kv_maps, mut rows) = (vec![bf16::KvMaps::default(); room], vec![bf16::Extent::default(); room]);
        let key_tile = batch.bf16_key_tile();
        let maps = bf16::Maps { queries: encoder.describe(&request.queries, &[QUERY_TILE, 1])? };
        for (slot, extent) in
            batch.extents().map(|number| &request.extents[number]).enumerate().filter(|(_, extent)| extent.rows() > 0)
        {
            kv_maps[slot].keys = encoder.describe(&extent.keys, &[key_tile, 1])?;
            kv_maps[slot].values = encoder.describe(&extent.values, &[key_tile, 1])?;
            rows[slot].rows = extent.rows() as i32;
        }
        let kernels = [bf16::attention_hopper_bf16(), bf16::combine_splits()]
            .map(|kernel| kernel.define("BIASED", u8::from(request.bias.is_some())).define("MAX_EXTENTS", room));
        // SAFETY: the core has checked the request, and `score` what this kernel needs beyond that.
        unsafe {
            batch.launch(context, scratch, kernels, key_tile, |kernel| {
                kernel.early(true).arg(rows.as_slice()).arg(request.scale).arg((maps, kv_maps.as_slice()))
            })
        }?;
    }
    Ok(())
}

/// `extents` are those of the request, all packed.
pub fn eight_bit(context: &Context, request: &Attention, extents: &[Extent], scratch: &Scratch) -> Result<()> {
    for batch in Batch::all(request, EIGHT_BIT) {
        let room = if batch.extents().count() <= 2 { 2 } else { EIGHT_BIT.extents };
        let describe = |extent: &Extent| {
            let packed = extent.packed.expect("every extent is packed");
            eight_bit::Extent {
                tiles: Address(packed.address),
                first_row: packed.row as i32,
                rows: extent.rows() as i32,
            }
        };
        let mut table: Vec<_> = batch.extents().map(|number| describe(&extents[number])).collect();
        table.resize(room, eight_bit::Extent::default());
        let kernels = [eight_bit::attention_hopper_8bit(), eight_bit::combine_splits()]
            .map(|kernel| kernel.define("QUERY", request.queries.dtype()).define("MAX_EXTENTS", room));
        // SAFETY: the core has checked the request, and `score` what this kernel needs beyond that.
        unsafe {
            batch.launch(context, scratch, kernels, KEY_TILE, |kernel| kernel.arg(table.as_slice()).arg(request.scale))
        }?;
    }
    Ok(())
}
