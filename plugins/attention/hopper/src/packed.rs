//! Packing keys and values into the 8-bit format of `kernels/attention/hopper/packed_kv.cuh`, and the scale of an FP8
//! output.

use rillet_kernels::attention::Heads;
use rillet_kernels::attention::hopper::{PackedTile, output_scale_bf16, output_scale_packed, pack_kv};
use rillet_sdk::{Context, Dtype, Extent, Packed, Result, Tensor};
use std::ops::Range;

pub const TILE_ROWS: usize = 128;
const TILE_BYTES: usize = size_of::<PackedTile>();
const THREADS: usize = 512;

pub fn bytes(rows: usize, heads: usize) -> usize {
    rows.div_ceil(TILE_ROWS).saturating_mul(heads * TILE_BYTES)
}

/// The bytes that an extent needs to be packed: none if it already is.
pub fn missing_bytes(extent: &Extent) -> usize {
    if extent.packed.is_some() { 0 } else { bytes(extent.rows(), extent.keys.shape()[1]) }
}

fn tiles(first_row: usize, rows: usize) -> Range<usize> {
    first_row / TILE_ROWS..(first_row + rows).div_ceil(TILE_ROWS)
}

/// Packs `new` at `to`. With `keep`, the other rows of the tiles that it touches keep their values.
pub fn pack(context: &Context, new: &Extent, to: Packed, keep: bool) -> Result<()> {
    let ([rows, head_count, _], kernel) = (new.keys.dims(), pack_kv().define("T", new.keys.dtype()));
    let kernel = kernel.arg(Heads::from(&new.keys)).arg(Heads::from(&new.values));
    let kernel = kernel.arg(Heads::from(&new.key_scales)).arg(Heads::from(&new.value_scales));
    let kernel = kernel.shape([tiles(to.row, rows).len(), head_count, 1], [THREADS, 1, 1]);
    // SAFETY: the heads are aligned, and `to` has tiles for these rows.
    unsafe { context.launch(kernel.arg(to.address).arg(to.row as i32).arg(rows as i32).arg(i32::from(keep))) }
}

/// Packs into `workspace` the extents that are not packed yet. Returns all the extents, and the bytes used.
pub fn pack_missing(context: &Context, extents: &[Extent], workspace: &Tensor) -> Result<(Vec<Extent>, usize)> {
    let (mut extents, mut address) = (extents.to_vec(), workspace.data().addr());
    for extent in extents.iter_mut().filter(|extent| extent.packed.is_none()) {
        let place = Packed { address, row: 0 };
        pack(context, extent, place, false)?;
        address += missing_bytes(extent);
        extent.packed = Some(place);
    }
    Ok((extents, address - workspace.data().addr()))
}

/// Writes to `scale` the f32 scale with which FP8 covers every value of these extents.
pub fn output_scale(context: &Context, extents: &[Extent], scale: &Tensor) -> Result<()> {
    context.zero(scale)?;
    for extent in extents.iter().filter(|extent| extent.rows() > 0) {
        let [rows, head_count, _] = extent.values.dims();
        let kernel = match extent.packed {
            Some(Packed { address, row }) => {
                let tiles = tiles(row, rows);
                let (first, count) = (address + tiles.start * head_count * TILE_BYTES, tiles.len() * head_count);
                output_scale_packed().shape([count.div_ceil(THREADS), 1, 1], [THREADS, 1, 1]).arg(first).arg(count)
            }
            None => output_scale_bf16()
                .shape([rows.div_ceil(TILE_ROWS), head_count, 1], [THREADS, 1, 1])
                .arg(Heads::from(&extent.values))
                .arg(rows as i32),
        };
        // SAFETY: it reads the extent, which is bf16 unless it is packed, and writes one aligned float.
        unsafe { context.launch(kernel.define("T", Dtype::Bf16).arg(scale)) }?;
    }
    Ok(())
}
