//! The table of resolutions. A size is a height and a width.

const SQUARE_ROW: usize = 16;
const OTHER_SQUARES: [usize; 4] = [512, 640, 768, 896];
/// The rows from 33 on.
const PHOTO_SIZES: [[usize; 2]; 4] = [[1024, 768], [1280, 720], [768, 1024], [720, 1280]];

#[derive(Clone, Copy)]
pub struct Resolutions {
    pub base: usize,
    /// How many rows of the table the tokenizer has tokens for.
    pub rows: usize,
}

#[derive(Clone, Copy)]
pub struct Resolution {
    pub row: usize,
    pub size: [usize; 2],
}

pub fn aspect([height, width]: [usize; 2]) -> f64 {
    height as f64 / width as f64
}

impl Resolutions {
    pub fn at(self, row: usize) -> Resolution {
        let change = row.abs_diff(SQUARE_ROW) * self.base / 16;
        let (short, long) = (self.base.saturating_sub(change).max(self.base / 2), self.base + change);
        let size = match row {
            ..SQUARE_ROW => [short, long],
            SQUARE_ROW..=32 => [long, short],
            _ => PHOTO_SIZES[row - 33],
        };
        Resolution { row, size }
    }

    /// The resolution with the nearest aspect ratio, which is what a reference image gets.
    pub fn nearest(self, size: [usize; 2]) -> Resolution {
        let distance = |row: &Resolution| (aspect(row.size) - aspect(size)).abs();
        (0..self.rows)
            .map(|row| self.at(row))
            .min_by(|a, b| distance(a).total_cmp(&distance(b)))
            .expect("there are rows")
    }

    /// The resolution that a request for this size gets.
    pub fn snap(self, size @ [height, width]: [usize; 2]) -> Resolution {
        let (nearest, sides) = (self.nearest(size), [self.base].into_iter().chain(OTHER_SQUARES));
        let square =
            sides.min_by_key(|side| (side * side).abs_diff(height * width)).filter(|_| nearest.row == SQUARE_ROW);
        square.map_or(nearest, |side| Resolution { size: [side; 2], ..nearest })
    }
}

impl Resolution {
    /// The height and width in latent points.
    pub fn grid(self, downsample: usize) -> [usize; 2] {
        self.size.map(|side| side / downsample)
    }
}
