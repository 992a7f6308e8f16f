//! Decoding in overlapping tiles, which takes little memory and changes the image.

use crate::config::VaeConfig;
use crate::vae::Decoder;
use rillet_sdk::{Context, Dtype, Group, Result, Tensor, ensure};

/// Dense RGB.
struct Tile {
    values: Vec<f32>,
    size: [usize; 2],
}

impl Tile {
    /// Fades in, along an axis, from the end of the tile before it.
    fn blend(&mut self, before: &Self, axis: usize, overlap: usize) {
        let extent = overlap.min(self.size[axis]).min(before.size[axis]);
        for (index, value) in self.values.iter_mut().enumerate() {
            let mut place = [index / 3 / self.size[1], index / 3 % self.size[1]];
            if place[axis] < extent {
                let share = place[axis] as f32 / extent as f32;
                place[axis] += before.size[axis] - extent;
                *value = (1.0 - share) * before.values[3 * (place[0] * before.size[1] + place[1]) + index % 3]
                    + share * *value;
            }
        }
    }
}

/// As [`Decoder::decode`]. With more than one tile, the result is on the host. The `ranks` take the tiles in turn.
pub fn decode(
    context: &Context,
    decoder: &Decoder,
    config: &VaeConfig,
    latent: &Tensor,
    ranks: Option<Group>,
) -> Result<Tensor> {
    let ([_, height, width], factor) = (latent.dims(), config.space.downsample);
    ensure!(
        config.tile_pixels.is_multiple_of(4 * factor),
        Unsupported,
        "config.json: tiles need a `sample_size` that is a multiple of {}",
        4 * factor
    );
    let side = config.tile_pixels / factor;
    if height.max(width) <= side {
        return decoder.decode(context, latent);
    }
    let (stride, out, mut above) =
        (side / 4 * 3, Tensor::host_zeros(Dtype::F32, &[height * factor, width * factor, 3])?, Vec::new());
    let (rank, count) = ranks.map_or((0, 1), |ranks| (ranks.index, ranks.count));
    let corners = (0..height).step_by(stride).flat_map(|top| (0..width).step_by(stride).map(move |left| (top, left)));
    let decode = |(number, (top, left)): (usize, (usize, usize))| {
        let part = latent.slice(1, top..height.min(top + side)).slice(2, left..width.min(left + side));
        let pixels = context.owned(Dtype::F32, &[part.shape()[1] * factor, part.shape()[2] * factor, 3])?;
        if number % count == rank {
            context.copy(&decoder.decode(context, &part)?, &pixels)?;
        }
        Ok(pixels)
    };
    let mut decoded = corners.enumerate().map(decode).collect::<Result<Vec<_>>>()?.into_iter().enumerate();
    for top in (0..height).step_by(stride) {
        let mut row: Vec<Tile> = Vec::new();
        for (left, (number, pixels)) in (0..width).step_by(stride).zip(&mut decoded) {
            ranks.map_or(Ok(()), |ranks| context.broadcast(ranks, &pixels, number % count))?;
            let mut tile = Tile {
                values: context.to_host(&pixels, Dtype::F32)?.to_vec(),
                size: [pixels.shape()[0], pixels.shape()[1]],
            };
            for (axis, before) in [above.get(row.len()), row.last()].into_iter().enumerate() {
                before.into_iter().for_each(|before| tile.blend(before, axis, config.tile_pixels / 4));
            }
            let [down, across] = tile.size.map(|side| side.min(stride * factor));
            let kept = Tensor::from_f32(tile.values.clone(), pixels.shape()).slice(0, 0..down).slice(1, 0..across);
            context.copy(
                &kept,
                &out.slice(0, top * factor..top * factor + down).slice(1, left * factor..left * factor + across),
            )?;
            row.push(tile);
        }
        above = row;
    }
    Ok(out)
}
