//! A request as the words of `kernels/attention_request.cuh`.

use rillet_sdk::{Attention, Context, Result, Tensor, heads_argument};

/// The room for the table in a kernel's argument, unless the kernel defines another.
pub const INLINE_WORDS: usize = 64;
const PIECE_WORDS: usize = 256;

fn address(tensor: Option<&Tensor>) -> i64 {
    tensor.map_or(0, |tensor| tensor.data() as i64)
}

fn stride(tensor: Option<&Tensor>, axis: usize) -> i64 {
    tensor.map_or(0, |tensor| tensor.strides()[axis] as i64)
}

/// The sequences and the extents, and how many tiles of `tile` queries there are.
fn table(request: &Attention, tile: usize) -> (Vec<i64>, usize) {
    let (mut words, mut tiles) = (Vec::new(), 0);
    for rillet_sdk::Sequence { queries, extents } in &request.sequences {
        words.extend([queries.start, queries.count, extents.start, extents.count, tiles].map(|word| word as i64));
        tiles += queries.count.div_ceil(tile);
    }
    for extent in &request.extents {
        let tensors =
            [Some(&extent.keys), Some(&extent.values), extent.key_scales.as_ref(), extent.value_scales.as_ref()];
        words.extend(tensors.into_iter().flat_map(heads_argument).chain([extent.rows() as i64]));
    }
    (words, tiles)
}

pub fn table_bytes(request: &Attention, room: usize) -> usize {
    let words = table(request, 1).0.len();
    if words <= room { 0 } else { size_of::<i64>() * words }
}

/// The kernel's argument, without the sequences and the extents.
pub fn header(request: &Attention, room: usize) -> Vec<i64> {
    let bias = request.bias.as_ref();
    let tensors = [Some(&request.queries), request.query_scales.as_ref(), Some(&request.out), bias];
    let pointers = [stride(bias, 2), address(request.log_sum_exp.as_ref()), address(request.ranges.as_ref())];
    let counts = [request.queries.shape()[1], request.group(), request.sequences.len()].map(|count| count as i64);
    tensors.into_iter().flat_map(heads_argument).chain(pointers).chain(counts).chain(vec![0; 1 + room]).collect()
}

/// The kernel's argument and its number of tiles. A large table is written to `workspace`.
pub fn encode(
    context: &Context,
    request: &Attention,
    tile: usize,
    room: usize,
    workspace: &Tensor,
) -> Result<(Vec<i64>, usize)> {
    let (mut words, (table, tiles)) = (header(request, room), table(request, tile));
    let inline = words.len() - room;
    if table.len() <= room {
        words[inline..][..table.len()].copy_from_slice(&table);
        return Ok((words, tiles));
    }
    words[inline - 1] = address(Some(workspace));
    for (index, piece) in table.chunks(PIECE_WORDS).enumerate() {
        let start = size_of::<i64>() * index * PIECE_WORDS;
        let to = workspace.slice(0, start..start + size_of_val(piece));
        let padded = [piece, &[0; PIECE_WORDS][piece.len()..]].concat();
        let kernel = crate::plain_kernel(request, c"write_table").shape([1; 3], [piece.len(), 1, 1]);
        // SAFETY: one thread for each word of `to`.
        unsafe { context.launch(kernel.arg(&to).arg(padded.as_slice())) }?;
    }
    Ok((words, tiles))
}
