//! A request as launches of the two kernels, in the words of `kernels/attention_hopper.cuh`.

use crate::kernel_source;
use crate::split::Split;
use rillet_sdk::{Attention, Context, Extent, Kernel, Result, Sequence, Tensor, TensorMap, TensorMaps, heads_argument};
use std::ffi::CStr;

static BF16: &CStr = kernel_source!("attention_hopper.cuh", "attention_hopper_bf16.cu");
static EIGHT_BIT: &CStr = kernel_source!("packed_heads.cuh", "attention_hopper.cuh", "attention_hopper_packed.cu");

// What a launch's arguments have room for.
const MOST_SEQUENCES: usize = 12;
pub const MOST_BF16_EXTENTS: usize = 12;
pub const MOST_PACKED_EXTENTS: usize = 128;

const QUERY_TILE: usize = 192;
const KEY_TILE: usize = 128;
/// The bf16 kernel takes narrower tiles too, where whole ones would be largely empty.
const BF16_KEY_TILES: [usize; 3] = [KEY_TILE, 96, 64];
const THREADS: usize = 512;
/// Both kernels have a multiprocessor to themselves.
const SHARED_BYTES: usize = 225 << 10;

/// Two 32-bit fields.
fn word(low: usize, high: usize) -> usize {
    low | high << 32
}

/// The parts of the workspace that every launch uses.
pub struct Scratch {
    pub partials: Tensor,
    pub out_scale: Tensor,
}

/// The most that any launch needs for its split tiles.
pub fn partial_bytes(context: &Context, request: &Attention, most_extents: usize) -> usize {
    Batch::all(request, most_extents).iter().map(|batch| batch.split(context).bytes()).max().unwrap_or(0)
}

/// The sequences of one launch.
struct Batch<'a> {
    request: &'a Attention,
    sequences: Vec<Sequence>,
}

impl<'a> Batch<'a> {
    fn all(request: &'a Attention, most_extents: usize) -> Vec<Self> {
        let mut batches: Vec<Self> = Vec::new();
        for sequence in request.sequences.iter().filter(|sequence| sequence.queries.count > 0) {
            let has_room = |batch: &&mut Self| {
                batch.sequences.len() < MOST_SEQUENCES
                    && batch.extents().count() + sequence.extents.count <= most_extents
            };
            match batches.last_mut().filter(has_room) {
                Some(batch) => batch.sequences.push(*sequence),
                None => batches.push(Self { request, sequences: vec![*sequence] }),
            }
        }
        batches
    }

    /// Their numbers in the request.
    fn extents(&self) -> impl Iterator<Item = usize> {
        self.sequences
            .iter()
            .flat_map(|sequence| sequence.extents.start..sequence.extents.start + sequence.extents.count)
    }

    fn bf16_key_tile(&self) -> usize {
        // Beyond its keys, a tile takes as long as this many do.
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
        // Ranges may hide nearly every key, and then the parts cost more than a last wave does.
        let key_tiles = if self.request.ranges.is_some() && tiles > blocks { 1 } else { keys.div_ceil(KEY_TILE) };
        Split::choose(tiles, key_tiles, blocks)
    }

    fn words(&self, split: &Split, scratch: &Scratch) -> Vec<usize> {
        let Attention { queries, query_scales, out, out_scales, bias, log_sum_exp, ranges, .. } = self.request;
        let (mut fields, mut tiles, mut extents) = (Vec::new(), 0, 0);
        for sequence in &self.sequences {
            fields.extend([
                sequence.queries.start,
                sequence.queries.count,
                extents,
                sequence.extents.count,
                tiles,
                self.request.keys_of(sequence),
            ]);
            (tiles, extents) = (tiles + sequence.queries.count.div_ceil(QUERY_TILE), extents + sequence.extents.count);
        }
        fields.resize(6 * MOST_SEQUENCES, 0);
        let tensors =
            [Some(queries), query_scales.as_ref(), Some(out), bias.as_ref()].into_iter().flat_map(heads_argument);
        let vectors = [
            log_sum_exp.as_ref(),
            ranges.as_ref(),
            Some(&scratch.out_scale),
            out_scales.as_ref(),
            Some(&scratch.partials),
        ];
        let counts = [
            queries.shape()[1],
            self.request.group(),
            tiles,
            self.sequences.len(),
            split.whole,
            split.rest,
            split.parts,
            split.items(),
        ];
        tensors
            .map(|word| word as usize)
            .chain(vectors.map(|vector| vector.map_or(0, |vector| vector.data().addr())))
            .chain(counts.chunks(2).chain(fields.chunks(2)).map(|pair| word(pair[0], pair[1])))
            .collect()
    }

    /// `kernel` gives an entry of the source, and `rest` adds the arguments that follow the request.
    ///
    /// # Safety
    /// The kernel can take the request, with those arguments.
    unsafe fn launch(
        &self,
        context: &Context,
        scratch: &Scratch,
        (entry, key_tile): (&'static CStr, usize),
        kernel: impl Fn(&'static CStr) -> Kernel,
        rest: impl FnOnce(Kernel) -> Kernel,
    ) -> Result<()> {
        let split = self.split(context);
        let words = self.words(&split, scratch);
        let kernel = |entry, blocks, threads| {
            kernel(entry)
                .define("KEY_TILE", key_tile)
                .define("OUT", self.request.out.dtype())
                .define("RANGES", u8::from(self.request.ranges.is_some()))
                .shape([blocks, 1, 1], [threads, 1, 1])
                .arg(words.as_slice())
        };
        // SAFETY: the caller's promise, and the workspace has room for the parts.
        unsafe {
            context.launch(rest(
                kernel(entry, split.items().min(context.multiprocessors()), THREADS).shared(SHARED_BYTES),
            ))?;
            context.launch(kernel(c"merge", split.rest, 2 * QUERY_TILE))
        }
    }
}

pub fn bf16(context: &Context, request: &Attention, encoder: &TensorMaps, scratch: &Scratch) -> Result<()> {
    for batch in Batch::all(request, MOST_BF16_EXTENTS) {
        let room = if batch.extents().count() <= 2 { 2 } else { MOST_BF16_EXTENTS };
        let (mut maps, mut rows) = (vec![TensorMap::default().0; 1 + 2 * room], vec![0; room]);
        let key_tile = batch.bf16_key_tile();
        maps[0] = encoder.describe(&request.queries, &[QUERY_TILE, 1])?.0;
        for (slot, extent) in
            batch.extents().map(|number| &request.extents[number]).enumerate().filter(|(_, extent)| extent.rows() > 0)
        {
            maps[1 + 2 * slot] = encoder.describe(&extent.keys, &[key_tile, 1])?.0;
            maps[2 + 2 * slot] = encoder.describe(&extent.values, &[key_tile, 1])?.0;
            rows[slot] = word(0, extent.rows());
        }

        let kernel = |entry| {
            Kernel::new(BF16, entry).define("BIASED", u8::from(request.bias.is_some())).define("MOST_EXTENTS", room)
        };
        // SAFETY: the core has checked the request, and `score` what this kernel needs beyond that.
        unsafe {
            batch.launch(context, scratch, (c"attend_bf16", key_tile), kernel, |kernel| {
                kernel.early(true).arg(rows.as_slice()).arg(request.scale).arg(maps.as_flattened())
            })
        }?;
    }
    Ok(())
}

/// `extents` are those of the request, all packed.
pub fn eight_bit(context: &Context, request: &Attention, extents: &[Extent], scratch: &Scratch) -> Result<()> {
    for batch in Batch::all(request, MOST_PACKED_EXTENTS) {
        let room = if batch.extents().count() <= 2 { 2 } else { MOST_PACKED_EXTENTS };
        let words_of = |extent: &Extent| {
            let place = extent.packed.expect("every extent is packed");
            [place.address, word(place.row, extent.rows())]
        };
        let mut words: Vec<usize> = batch.extents().flat_map(|number| words_of(&extents[number])).collect();
        words.resize(2 * room, 0);
        let kernel =
            |entry| Kernel::new(EIGHT_BIT, entry).define("QUERY", request.queries.dtype()).define("MOST_EXTENTS", room);
        // SAFETY: as in `bf16`.
        unsafe {
            batch.launch(context, scratch, (c"attend_packed", KEY_TILE), kernel, |kernel| {
                kernel.arg(words.as_slice()).arg(request.scale)
            })
        }?;
    }
    Ok(())
}
