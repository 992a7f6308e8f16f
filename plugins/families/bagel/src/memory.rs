//! A context: rows of keys and values, and the position of each.

use crate::Bagel;
use crate::config::Config;
use crate::items::Image;
use crate::sizes::pair;
use rillet_nn::llm::{Fingerprint, KvContext, TOKEN_BITS, integers, refuse_unused};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure, numbers, plain};

const LAST_POSITION: usize = 1_000_000_000;
/// What an export's `tokens` has for a picture's row, and the label that such a row is imported with.
const PICTURE_TOKEN: i64 = -1;
const IMPORTED_PICTURE: u64 = 1 << TOKEN_BITS;

pub struct Memory {
    pub past: KvContext,
    /// The rows of one picture are all at one position.
    pub positions: Vec<usize>,
    /// The last row of each picture, and its height and width.
    pub pictures: Vec<(usize, [usize; 2])>,
    /// The last row of each picture whose pixels are known, so that an image request can put it through the VAE.
    pub pixels: Vec<(usize, Image)>,
}

/// That of a text's row is its token.
pub fn is_text(label: u64) -> bool {
    label >> TOKEN_BITS == 0
}

fn are_sane(positions: &[usize]) -> bool {
    positions.is_sorted() && positions.last().is_none_or(|last| *last < LAST_POSITION)
}

impl Memory {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        let past = KvContext::new(context, [config.layers, config.key_heads, config.head_size()])?;
        Ok(Self { past, positions: Vec::new(), pictures: Vec::new(), pixels: Vec::new() })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        let (positions, pictures, pixels) = (self.positions.clone(), self.pictures.clone(), self.pixels.clone());
        Ok(Self { past: self.past.fork(context)?, positions, pictures, pixels })
    }

    pub fn save(&self) -> Result<Map> {
        let pixels = self.pixels.iter().map(|(row, image)| Ok(image.save()?.with("row", *row)));
        Ok(self
            .past
            .save()
            .with("positions", numbers(&self.positions, Dtype::I64))
            .with("pictures", plain(&self.pictures))
            .with("pixels", pixels.collect::<Result<Vec<_>>>()?))
    }

    pub fn restore(context: &Context, model: &Bagel, state: Saved) -> Result<Self> {
        let past = KvContext::restore(
            context,
            [model.config.layers, model.config.key_heads, model.config.head_size()],
            state,
        )?;
        let positions = state.numbers("positions", Dtype::I64)?;
        state.check("positions", positions.len() == past.rows() && are_sane(&positions))?;
        let image = |saved: Saved| Ok((saved.plain("row")?, Image::restore(context, model, saved)?));
        let pixels = state.parts("pixels").into_iter().map(image).collect::<Result<_>>()?;
        let memory = Self { past, positions, pictures: state.plain("pictures")?, pixels };
        memory.check_room(model, 0).map(|()| memory)
    }

    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    /// That of the next block.
    pub fn position(&self) -> usize {
        self.positions.last().map_or(0, |last| last + 1)
    }

    pub fn check_room(&self, model: &Bagel, count: usize) -> Result<()> {
        model.check_room(self.rows(), count)
    }

    /// Takes in rows that a pass has written to the room.
    pub fn commit(&mut self, labels: &[u64], positions: &[usize]) {
        self.past.commit(labels.iter().copied());
        self.positions.extend(positions);
    }

    /// Takes as many of the following rows as the prefix cache has, and gives their number.
    pub fn recall(&mut self, context: &Context, labels: &[u64], positions: &[usize]) -> Result<usize> {
        self.past.recall(context, labels).inspect(|found| self.positions.extend(&positions[..*found]))
    }

    /// Notes that the latest rows are this picture.
    pub fn mark_picture(&mut self, image: &Image) {
        self.pictures.push((self.rows() - 1, image.sizes.base));
        self.pixels.push((self.rows() - 1, image.clone()));
    }

    /// Only a picture's rows share a position.
    pub fn has_picture(&self, rows: usize) -> bool {
        self.positions[..rows].windows(2).any(|two| two[0] == two[1])
    }

    pub fn picture_size(&self) -> Option<[usize; 2]> {
        self.pictures.last().map(|(_, size)| *size)
    }

    /// Goes back to a length that it has had.
    pub fn rewind(&mut self, rows: usize) {
        self.positions.truncate(rows);
        self.pictures.retain(|(row, _)| *row < rows);
        self.pixels.retain(|(row, _)| *row < rows);
        self.past.rewind(rows);
    }

    pub fn truncate(&mut self, context: &Context, rows: usize) -> Result<()> {
        ensure!(rows <= self.rows(), InvalidArgument, "the cache has {} rows, so {rows} cannot be kept", self.rows());
        if let Some(position) = self.positions.get(rows) {
            let [first, end] =
                [*position, position + 1].map(|bound| self.positions.partition_point(|other| *other < bound));
            ensure!(
                first == rows,
                InvalidArgument,
                "row {rows} is within a picture, whose rows saw one another; keep {first} or {end}"
            );
        }
        self.rewind(rows);
        self.past.truncate(context, rows)
    }

    pub fn describe(&self) -> Map {
        Map::new().with("length", self.rows()).with("position", self.position())
    }

    pub fn export(&self, context: &Context) -> Result<Map> {
        let positions = Tensor::from_vec(self.positions.clone(), Dtype::I64, &[self.rows()]);
        let token = |label: &u64| if is_text(*label) { *label as i64 } else { PICTURE_TOKEN };
        let pictures = self.pictures.iter().flat_map(|(row, [height, width])| [*row, *height, *width]).collect();
        Ok(self
            .past
            .export(context)?
            .with(
                "tokens",
                Tensor::from_vec(self.past.labels().iter().map(token).collect(), Dtype::I64, &[self.rows()]),
            )
            .with("pictures", Tensor::from_vec(pictures, Dtype::I64, &[self.pictures.len(), 3]))
            .with("positions", positions)
            .with("picture_size", self.picture_size().map(Vec::from)))
    }

    /// From what `export` gave; empty if the options have none of it.
    pub fn import(context: &Context, model: &Bagel, options: &Map) -> Result<Self> {
        let mut memory = Self::new(context, &model.config)?;
        memory.past.salt = Fingerprint::salt(options);
        if ["keys", "values", "positions", "position"].iter().all(|name| options.get(name).is_none()) {
            return refuse_unused(options, &["tokens", "pictures", "picture_size"], "without `keys`").map(|()| memory);
        }
        let rows = memory.past.rows_of(context, options)?;
        memory.check_room(model, rows)?;
        let positions: Vec<usize> = match (options.tensor("positions"), options.count("position")) {
            (Some(given), None) if given.dtype() == Dtype::I64 && given.shape() == [rows] => {
                context.to_host(given, Dtype::I64)?.to_vec()
            }
            // Each row then has a position of its own, so all are text.
            (None, Some(next)) if next == rows => (0..rows).collect(),
            (None, Some(next)) if rows > 0 => vec![next - 1; rows],
            _ => bail!(InvalidArgument, "with `keys`, give either `positions` as i64 [{rows}] or `position`"),
        };
        ensure!(
            are_sane(&positions),
            InvalidArgument,
            "`positions` must never fall, and lie from 0 to {LAST_POSITION}"
        );
        let known = PICTURE_TOKEN..model.config.vocabulary as i64;
        let tokens = options.tensor("tokens").map(|given| integers(context, "tokens", given, &[rows], known));
        let label = |token| if token == PICTURE_TOKEN { IMPORTED_PICTURE } else { token as u64 };
        // Rows that came without `positions` cannot be told apart, whatever their tokens.
        let tokens = tokens.transpose()?.filter(|_| options.get("position").is_none()).unwrap_or(vec![0; rows]);
        memory.past.import(context, options, tokens.into_iter().map(label).collect())?;
        memory.positions = positions;
        if let Some(given) = options.tensor("pictures") {
            let shape = [given.shape().first().copied().unwrap_or(1), 3];
            let numbers = integers(context, "pictures", given, &shape, 1..LAST_POSITION as i64)?;
            let picture = |[row, height, width]: &[i64; 3]| (*row as usize, [*height as usize, *width as usize]);
            memory.pictures = numbers.as_chunks().0.iter().map(picture).collect();
            let last_rows = memory.pictures.iter().map(|(row, _)| *row).chain([rows]);
            ensure!(
                last_rows.is_sorted_by(|row, next| row < next),
                InvalidArgument,
                "the rows in `pictures` must rise, and lie below {rows}"
            );
        } else if options.get("picture_size").is_some() {
            // Only a picture's rows share a position.
            let last = memory.positions.windows(2).rposition(|two| two[0] == two[1]).map_or(0, |row| row + 1);
            let size = pair(options, "picture_size")?.map(|side| side as usize);
            memory.pictures.extend((rows > 0).then_some((last, size)));
        }
        Ok(memory)
    }
}
