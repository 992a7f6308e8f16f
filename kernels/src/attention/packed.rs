//! The 8-bit KV format of `attention/packed_kv.cuh`, which both backends with 8-bit attention keep.

use super::Heads;
use crate::declare::{sources, structs};
use rillet_base::{Dtype, Extent, Kernel, Packed, Result, Tensor};
use std::ops::Range;

sources! {
    PACK_KV = [
        "common/swizzle.cuh",
        "attention/heads.cuh",
        "attention/packed_kv.cuh",
        "attention/pack_kv.cu",
    ] {
        /// Packs keys and values into [`PackedTile`]s.
        fn pack_kv;
        /// Raises an FP8 output's scale to cover packed values.
        fn output_scale_packed;
        /// Raises an FP8 output's scale to cover bf16 values.
        fn output_scale_bf16;
    }
}

structs! {
    /// The bf16 means of a tile's keys and of its values.
    struct Means in "attention/packed_kv.cuh" {
        key: [u16; 128],
        value: [u16; 128],
    };

    /// A tile's scales, and the hash of its means.
    struct TileHeader in "attention/packed_kv.cuh" {
        key_scale: f32,
        value_scale: f32,
        means_hash: u64,
    };

    /// The 8-bit keys and values of 128 tokens of one head, less their means.
    struct PackedTile in "attention/packed_kv.cuh" {
        keys: [u8; 128 * 128],
        values: [u8; 128 * 128],
        header: TileHeader,
        means: Means,
        value_mean_scale: f32,
        padding: [f32; 27],
    };
}

/// The channels of a head.
pub const HEAD_SIZE: usize = 128;
/// The tokens of a [`PackedTile`].
pub const TILE_ROWS: usize = 128;
/// The threads of a block of each kernel here.
pub const THREADS: usize = 512;
/// With fewer queries, packing the keys for one request takes longer than it saves.
pub const MIN_QUERIES_TO_PACK: usize = 1024;

/// The bytes of this many packed tokens.
pub fn bytes(rows: usize, heads: usize) -> usize {
    rows.div_ceil(TILE_ROWS).saturating_mul(heads * size_of::<PackedTile>())
}

/// The bytes that an extent needs to be packed: none if it already is.
pub fn missing_bytes(extent: &Extent) -> usize {
    if extent.packed.is_some() { 0 } else { bytes(extent.rows(), extent.keys.shape()[1]) }
}

/// The tiles that hold these rows of a head.
pub fn tiles(first_row: usize, rows: usize) -> Range<usize> {
    first_row / TILE_ROWS..(first_row + rows).div_ceil(TILE_ROWS)
}

/// The launch that packs `new` at `to`, with values of the type `values`. With `keep`, the other rows of the tiles that it touches
/// keep their values. The heads must be aligned to 16 bytes, and `to` must have tiles for these rows.
pub fn packing(new: &Extent, to: Packed, values: Dtype, keep: bool, multiprocessors: usize) -> Kernel {
    let ([rows, head_count, _], kernel) =
        (new.keys.dims(), pack_kv().define("T", new.keys.dtype()).define("VALUE", values));
    let kernel = kernel.arg(Heads::from(&new.keys)).arg(Heads::from(&new.values));
    let kernel = kernel.arg(Heads::from(&new.key_scales)).arg(Heads::from(&new.value_scales));
    // One wave, of two blocks to an SM.
    let blocks = tiles(to.row, rows).len().min((2 * multiprocessors / head_count.max(1)).max(1));
    let kernel = kernel.shape([blocks, head_count, 1], [THREADS, 1, 1]);
    kernel.arg(to.address).arg(to.row as i32).arg(rows as i32).arg(i32::from(keep))
}

/// Packs into `workspace` the extents that are not packed yet, which takes their [`missing_bytes`]. Returns all the extents, and the
/// bytes used.
pub fn pack_missing(
    extents: &[Extent],
    values: Dtype,
    workspace: &Tensor,
    multiprocessors: usize,
    launch: impl Fn(Kernel) -> Result<()>,
) -> Result<(Vec<Extent>, usize)> {
    let (mut extents, mut address) = (extents.to_vec(), workspace.data().addr());
    for extent in extents.iter_mut().filter(|extent| extent.packed.is_none()) {
        let place = Packed { address, row: 0 };
        launch(packing(extent, place, values, false, multiprocessors))?;
        address += missing_bytes(extent);
        extent.packed = Some(place);
    }
    Ok((extents, address - workspace.data().addr()))
}
