//! The 8-bit KV format of `attention/packed_kv.cuh`, which both backends with 8-bit attention keep.

use super::Heads;
use crate::Address;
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

    /// One extent to pack, and its place.
    struct Packing in "attention/pack_kv.cu" {
        keys: Heads,
        values: Heads,
        key_scales: Heads,
        value_scales: Heads,
        tiles: Address,
        first_row: i32,
        rows: i32,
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
/// The extents that one launch packs. A language model's context and delimiters make many short ones.
const MAX_EXTENTS: usize = 16;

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
    packing_all(&[(new, to)], values, keep, multiprocessors)
}

/// As [`packing`], for up to [`MAX_EXTENTS`] extents of one type.
fn packing_all(extents: &[(&Extent, Packed)], values: Dtype, keep: bool, multiprocessors: usize) -> Kernel {
    let describe = |(new, to): &(&Extent, Packed)| Packing {
        keys: (&new.keys).into(),
        values: (&new.values).into(),
        key_scales: (&new.key_scales).into(),
        value_scales: (&new.value_scales).into(),
        tiles: Address(to.address),
        first_row: to.row as i32,
        rows: new.rows() as i32,
    };
    let mut table: Vec<_> = extents.iter().map(describe).collect();
    table.resize(if extents.len() == 1 { 1 } else { MAX_EXTENTS }, Packing::default());
    let (keys, most_tiles) =
        (&extents[0].0.keys, extents.iter().map(|(new, to)| tiles(to.row, new.rows()).len()).max());
    // One wave for each extent, of two blocks to an SM.
    let blocks = most_tiles.unwrap_or(0).min((2 * multiprocessors / keys.shape()[1].max(1)).max(1));
    let kernel = pack_kv().define("T", keys.dtype()).define("VALUE", values).define("EXTENTS", table.len());
    kernel.shape([blocks, keys.shape()[1], extents.len()], [THREADS, 1, 1]).arg(table.as_slice()).arg(i32::from(keep))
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
    let (mut packed, mut missing, mut address) = (extents.to_vec(), Vec::new(), workspace.data().addr());
    for (extent, packed) in extents.iter().zip(&mut packed).filter(|(extent, _)| extent.packed.is_none()) {
        missing.push((extent, *packed.packed.insert(Packed { address, row: 0 })));
        address += missing_bytes(extent);
    }
    for alike in missing.chunk_by(|(a, _), (b, _)| a.keys.dtype() == b.keys.dtype()) {
        alike.chunks(MAX_EXTENTS).try_for_each(|some| launch(packing_all(some, values, false, multiprocessors)))?;
    }
    Ok((packed, address - workspace.data().addr()))
}
