//! The 8-bit form of keys and values, which `kernels/packed_heads.cuh` defines, and the scale of an FP8 output.

use crate::kernel_source;

use rillet_sdk::{Context, Dtype, Extent, Kernel, Packed, Result, Tensor, heads_argument};
use std::ffi::CStr;
use std::ops::Range;

static SOURCE: &CStr = kernel_source!("packed_heads.cuh", "attention_hopper_pack.cu");

const TILE_ROWS: usize = 128;
const TILE_BYTES: usize = 2 * TILE_ROWS * crate::HEAD_SIZE + 128;
const THREADS: usize = 512;

pub fn bytes(rows: usize, heads: usize) -> usize {
    rows.div_ceil(TILE_ROWS).saturating_mul(heads * TILE_BYTES)
}

/// What an extent takes once packed, unless it already is.
pub fn missing_bytes(extent: &Extent) -> usize {
    if extent.packed.is_some() { 0 } else { bytes(extent.rows(), extent.keys.shape()[1]) }
}

fn tiles(first_row: usize, rows: usize) -> Range<usize> {
    first_row / TILE_ROWS..(first_row + rows).div_ceil(TILE_ROWS)
}

/// With `keep`, the other rows of the tiles that it touches stay.
pub fn pack(context: &Context, new: &Extent, to: Packed, keep: bool) -> Result<()> {
    let ([rows, head_count, _], kernel) = (new.keys.dims(), Kernel::new(SOURCE, c"pack").define("T", new.keys.dtype()));
    let tensors = [Some(&new.keys), Some(&new.values), new.key_scales.as_ref(), new.value_scales.as_ref()];
    let kernel = tensors.into_iter().fold(kernel, |kernel, tensor| kernel.arg(heads_argument(tensor).as_slice()));
    let kernel = kernel.shape([tiles(to.row, rows).len(), head_count, 1], [THREADS, 1, 1]);
    // SAFETY: the heads are aligned, and `to` has tiles for these rows.
    unsafe { context.launch(kernel.arg(to.address).arg(to.row as i32).arg(rows as i32).arg(i32::from(keep))) }
}

/// The same extents, with those that were plain packed into `workspace`, and how much of it they take.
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

/// Writes an f32 to `scale` at which FP8 holds every value of these extents.
pub fn cover(context: &Context, extents: &[Extent], scale: &Tensor) -> Result<()> {
    context.zero(scale)?;
    for extent in extents.iter().filter(|extent| extent.rows() > 0) {
        let [rows, head_count, _] = extent.values.dims();
        let kernel = match extent.packed {
            Some(Packed { address, row }) => {
                let tiles = tiles(row, rows);
                let (first, count) = (address + tiles.start * head_count * TILE_BYTES, tiles.len() * head_count);
                Kernel::new(SOURCE, c"cover_packed")
                    .shape([count.div_ceil(THREADS), 1, 1], [THREADS, 1, 1])
                    .arg(first)
                    .arg(count)
            }
            None => Kernel::new(SOURCE, c"cover_plain")
                .shape([rows.div_ceil(TILE_ROWS), head_count, 1], [THREADS, 1, 1])
                .arg(heads_argument(Some(&extent.values)).as_slice())
                .arg(rows as i32),
        };
        // SAFETY: it reads the extent, which is bf16 unless it is packed, and writes one aligned float.
        unsafe { context.launch(kernel.define("T", Dtype::Bf16).arg(scale)) }?;
    }
    Ok(())
}
