//! A request as launches of the two kernels, in the words of `kernels/attention_hopper.cuh`.

use crate::kernel_source;
use rillet_sdk::{Attention, Context, Extent, Kernel, Result, Sequence, Tensor, TensorMap, TensorMaps};
use std::ffi::CStr;

static BF16: &CStr = kernel_source!("attention_hopper.cuh", "attention_hopper_bf16.cu");
static EIGHT_BIT: &CStr = kernel_source!("packed_heads.cuh", "attention_hopper.cuh", "attention_hopper_packed.cu");

// What a launch's arguments have room for.
const MOST_SEQUENCES: usize = 12;
pub const MOST_BF16_EXTENTS: usize = 12;
pub const MOST_PACKED_EXTENTS: usize = 128;

const QUERY_TILE: usize = 192;
const KEY_TILE: usize = 128;
const THREADS: usize = 512;
/// Both kernels have a multiprocessor to themselves.
const SHARED_BYTES: usize = 210 << 10;

pub fn heads(tensor: Option<&Tensor>) -> [isize; 3] {
    tensor.map_or([0; 3], |tensor| [tensor.data() as isize, tensor.strides()[0], tensor.strides()[1]])
}

/// Two 32-bit fields.
fn word(low: usize, high: usize) -> usize {
    low | high << 32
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

    /// The kernel, with the request as its first argument.
    fn kernel(&self, context: &Context, source: &'static CStr, entry: &'static CStr, out_scale: &Tensor) -> Kernel {
        let Attention { queries, query_scales, out, out_scales, bias, log_sum_exp, ranges, .. } = self.request;
        let (mut fields, mut tiles, mut extents) = (Vec::new(), 0, 0);
        for sequence in &self.sequences {
            fields.extend([sequence.queries.start, sequence.queries.count, extents, sequence.extents.count, tiles]);
            (tiles, extents) = (tiles + sequence.queries.count.div_ceil(QUERY_TILE), extents + sequence.extents.count);
        }
        fields.resize(5 * MOST_SEQUENCES, 0);
        let tensors = [Some(queries), query_scales.as_ref(), Some(out), bias.as_ref()].into_iter().flat_map(heads);
        let vectors = [log_sum_exp.as_ref(), ranges.as_ref(), Some(out_scale), out_scales.as_ref()];
        let head_count = queries.shape()[1];
        let words: Vec<usize> = tensors
            .map(|word| word as usize)
            .chain(vectors.map(|vector| vector.map_or(0, |vector| vector.data().addr())))
            .chain([word(head_count, self.request.group()), word(tiles, self.sequences.len())])
            .chain(fields.chunks(2).map(|pair| word(pair[0], pair[1])))
            .collect();
        Kernel::new(source, entry)
            .define("OUT", out.dtype())
            .define("RANGES", u8::from(ranges.is_some()))
            .shape([(tiles * head_count).min(context.multiprocessors()), 1, 1], [THREADS, 1, 1])
            .shared(SHARED_BYTES)
            .arg(words.as_slice())
    }
}

pub fn bf16(context: &Context, request: &Attention, encoder: &TensorMaps, out_scale: &Tensor) -> Result<()> {
    for batch in Batch::all(request, MOST_BF16_EXTENTS) {
        let room = if batch.extents().count() <= 2 { 2 } else { MOST_BF16_EXTENTS };
        let (mut maps, mut rows) = (vec![TensorMap::default().0; 1 + 2 * room], vec![0; room]);
        maps[0] = encoder.describe(&request.queries, &[QUERY_TILE, 1])?.0;
        for (slot, extent) in
            batch.extents().map(|number| &request.extents[number]).enumerate().filter(|(_, extent)| extent.rows() > 0)
        {
            maps[1 + 2 * slot] = encoder.describe(&extent.keys, &[KEY_TILE, 1])?.0;
            maps[2 + 2 * slot] = encoder.describe(&extent.values, &[KEY_TILE, 1])?.0;
            rows[slot] = word(0, extent.rows());
        }
        let kernel = batch.kernel(context, BF16, c"attend_bf16", out_scale);
        let kernel = kernel.define("BIASED", u8::from(request.bias.is_some())).define("MOST_EXTENTS", room);
        // SAFETY: the core has checked the request, and `score` what this kernel needs beyond that.
        unsafe { context.launch(kernel.arg(rows.as_slice()).arg(request.scale).arg(maps.as_flattened())) }?;
    }
    Ok(())
}

/// `extents` are those of the request, all packed.
pub fn eight_bit(context: &Context, request: &Attention, extents: &[Extent], out_scale: &Tensor) -> Result<()> {
    for batch in Batch::all(request, MOST_PACKED_EXTENTS) {
        let room = if batch.extents().count() <= 2 { 2 } else { MOST_PACKED_EXTENTS };
        let words_of = |extent: &Extent| {
            let place = extent.packed.expect("every extent is packed");
            [place.address, word(place.row, extent.rows())]
        };
        let mut words: Vec<usize> = batch.extents().flat_map(|number| words_of(&extents[number])).collect();
        words.resize(2 * room, 0);
        let kernel = batch.kernel(context, EIGHT_BIT, c"attend_packed", out_scale);
        let kernel = kernel.define("QUERY", request.queries.dtype()).define("MOST_EXTENTS", room);
        // SAFETY: as in `bf16`.
        unsafe { context.launch(kernel.arg(words.as_slice()).arg(request.scale)) }?;
    }
    Ok(())
}
