//! A request as the argument that `kernels/attention/request.cuh` defines.

use rillet_kernels::Address;
use rillet_kernels::attention::{Extent, Heads, PIECE_WORDS, Piece, Request, Sequence, write_table};
use rillet_sdk::{Argument, Attention, Context, Packed, Result, Tensor};

/// The room for the table in a kernel's argument, unless the launch defines `INLINE_WORDS`.
pub const INLINE_WORDS: usize = 64;

/// The kernels' `Request`, with its inline table.
pub struct Encoded {
    header: Request,
    inline_table: Vec<u64>,
}

impl Argument for &Encoded {
    fn append(self, words: &mut Vec<u64>) {
        (self.header, self.inline_table.as_slice()).append(words);
    }
}

/// The sequences and then the extents, and how many tiles of `tile` queries there are.
fn table(request: &Attention, tile: usize) -> (Vec<u64>, usize) {
    let (mut words, mut tiles) = (Vec::new(), 0);
    for rillet_sdk::Sequence { queries, extents } in &request.sequences {
        let sequence = Sequence {
            first_query: queries.start,
            queries: queries.count,
            first_extent: extents.start,
            extents: extents.count,
            first_tile: tiles,
        };
        sequence.append(&mut words);
        tiles += queries.count.div_ceil(tile);
    }
    for extent in &request.extents {
        let tiles =
            |Packed { address, row }| Heads { address: Address(address), row_stride: row as isize, head_stride: 0 };
        let extent = Extent {
            keys: extent.packed.map_or((&extent.keys).into(), tiles),
            values: (&extent.values).into(),
            key_scales: (&extent.key_scales).into(),
            value_scales: (&extent.value_scales).into(),
            rows: extent.rows(),
        };
        extent.append(&mut words);
    }
    (words, tiles)
}

/// The workspace that the table needs: none if it fits in `room` words.
pub fn table_bytes(request: &Attention, room: usize) -> usize {
    let words = table(request, 1).0.len();
    if words <= room { 0 } else { size_of::<u64>() * words }
}

fn header(request: &Attention, table: Address) -> Request {
    Request {
        queries: (&request.queries).into(),
        query_scales: (&request.query_scales).into(),
        out: (&request.out).into(),
        bias: (&request.bias).into(),
        bias_key_stride: request.bias.as_ref().map_or(0, |bias| bias.strides()[2]),
        log_sum_exp: (&request.log_sum_exp).into(),
        ranges: (&request.ranges).into(),
        heads: request.queries.shape()[1],
        group: request.group(),
        sequence_count: request.sequences.len(),
        table,
    }
}

/// The argument of a kernel that reads neither sequences nor extents.
pub fn without_table(request: &Attention) -> Encoded {
    Encoded { header: header(request, Address::default()), inline_table: vec![0; INLINE_WORDS] }
}

/// The kernel's argument and its number of tiles. A table of more than `room` words is uploaded to `workspace`.
pub fn encode(
    context: &Context,
    request: &Attention,
    tile: usize,
    room: usize,
    workspace: &Tensor,
) -> Result<(Encoded, usize)> {
    let (mut table, tiles) = table(request, tile);
    if table.len() <= room {
        table.resize(room, 0);
        return Ok((Encoded { header: header(request, Address::default()), inline_table: table }, tiles));
    }
    for (index, words) in table.chunks(PIECE_WORDS).enumerate() {
        let start = index * size_of::<Piece>();
        let (to, mut piece) = (workspace.slice(0, start..start + size_of_val(words)), Piece::default());
        piece.words[..words.len()].copy_from_slice(words);
        let kernel = crate::specialize_naive(request, write_table()).shape([1; 3], [words.len(), 1, 1]);
        // SAFETY: one thread for each word of `to`.
        unsafe { context.launch(kernel.arg(&to).arg(piece)) }?;
    }
    Ok((Encoded { header: header(request, workspace.into()), inline_table: vec![0; room] }, tiles))
}
