//! The scale of an FP8 output.

use rillet_kernels::attention::Heads;
use rillet_kernels::attention::packed::{
    PackedTile, THREADS, TILE_ROWS, output_scale_bf16, output_scale_packed, tiles,
};
use rillet_sdk::{Context, Dtype, Extent, Packed, Result, Tensor};

/// Writes to `scale` the f32 scale with which FP8 covers every value of these extents.
pub fn output_scale(context: &Context, extents: &[Extent], scale: &Tensor) -> Result<()> {
    context.zero(scale)?;
    for extent in extents.iter().filter(|extent| extent.rows() > 0) {
        let [rows, head_count, _] = extent.values.dims();
        let kernel = match extent.packed {
            Some(Packed { address, row }) => {
                let tiles = tiles(row, rows);
                let (first, count) =
                    (address + tiles.start * head_count * size_of::<PackedTile>(), tiles.len() * head_count);
                output_scale_packed().shape([count.div_ceil(THREADS), 1, 1], [THREADS, 1, 1]).arg(first).arg(count)
            }
            None => output_scale_bf16()
                .shape([rows.div_ceil(TILE_ROWS), head_count, 1], [THREADS, 1, 1])
                .arg(Heads::from(&extent.values))
                .arg(rows as i32),
        };
        // SAFETY: it reads the extent, which is bf16 unless it is packed, and writes one aligned float.
        unsafe {
            context.launch(kernel.define("T", Dtype::Bf16).define("VALUE", Dtype::Fp8).define("EXTENTS", 1).arg(scale))
        }?;
    }
    Ok(())
}
