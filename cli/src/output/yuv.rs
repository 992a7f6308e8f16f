//! Frames in limited-range YUV 4:2:0.

use super::Format;
use anyhow::Result;
use yuv::{BufferStoreMut, YuvConversionMode, YuvPlanarImageMut, YuvRange, YuvStandardMatrix, rgb_to_yuv420};

/// Players take taller video to be BT.709.
pub const MOST_SD_ROWS: usize = 576;

/// Whether the matrix is BT.709, or else BT.601. Y4M cannot name its matrix, so this is the one that players assume for the size.
pub fn is_bt709(format: Format) -> bool {
    format.height > MOST_SD_ROWS
}

/// The planes Y, U and V, one after another.
pub fn from_rgb(frame: &[u8], format @ Format { width, height, .. }: Format) -> Result<Vec<u8>> {
    let (chroma_width, chroma_bytes) = (width.div_ceil(2), width.div_ceil(2) * height.div_ceil(2));
    let mut planes = vec![0; width * height + 2 * chroma_bytes];
    let (y, chroma) = planes.split_at_mut(width * height);
    let (u, v) = chroma.split_at_mut(chroma_bytes);
    let mut image = YuvPlanarImageMut {
        y_plane: BufferStoreMut::Borrowed(y),
        y_stride: width as u32,
        u_plane: BufferStoreMut::Borrowed(u),
        u_stride: chroma_width as u32,
        v_plane: BufferStoreMut::Borrowed(v),
        v_stride: chroma_width as u32,
        width: width as u32,
        height: height as u32,
    };
    let matrix = if is_bt709(format) { YuvStandardMatrix::Bt709 } else { YuvStandardMatrix::Bt601 };
    rgb_to_yuv420(&mut image, frame, 3 * width as u32, YuvRange::Limited, matrix, YuvConversionMode::Balanced)?;
    Ok(planes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn green_has_the_values_of_the_matrix_that_players_assume() {
        let green = |height: usize| {
            let planes = from_rgb(&[0, 255, 0].repeat(2 * height), Format { width: 2, height, fps: 24 }).unwrap();
            [planes[0], planes[2 * height], planes[3 * height - 1]]
        };
        assert_eq!([green(576), green(704)], [[145, 54, 34], [173, 42, 26]]);
    }
}
