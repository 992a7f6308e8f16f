//! A context: rows of keys and values, and the position of each.

use crate::Bagel;
use crate::config::Config;
use crate::sizes::pair;
use rillet_nn::language::Past;
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure, numbers, plain};

const LAST_POSITION: usize = 1_000_000_000;

pub struct Memory {
    pub past: Past,
    /// The rows of one picture are all at one position.
    positions: Vec<usize>,
    /// The last row of each picture, and its height and width.
    pictures: Vec<(usize, [usize; 2])>,
}

fn are_sane(positions: &[usize]) -> bool {
    positions.is_sorted() && positions.last().is_none_or(|last| *last < LAST_POSITION)
}

impl Memory {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        let past = Past::new(context, [config.layers, config.key_heads, config.head_size()])?;
        Ok(Self { past, positions: Vec::new(), pictures: Vec::new() })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self { past: self.past.fork(context)?, positions: self.positions.clone(), pictures: self.pictures.clone() })
    }

    pub fn save(&self) -> Map {
        self.past.save().with("positions", numbers(&self.positions, Dtype::I64)).with("pictures", plain(&self.pictures))
    }

    pub fn restore(context: &Context, model: &Bagel, state: Saved) -> Result<Self> {
        let past =
            Past::restore(context, [model.config.layers, model.config.key_heads, model.config.head_size()], state)?;
        let positions = state.numbers("positions", Dtype::I64)?;
        state.check("positions", positions.len() == past.rows() && are_sane(&positions))?;
        let memory = Self { past, positions, pictures: state.plain("pictures")? };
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
        let (rows, limit) = (self.rows(), model.max_context);
        ensure!(
            rows + count <= limit,
            InvalidArgument,
            "a context of {rows} rows has no room for {count} more; the limit is {limit} (`max_context`)"
        );
        Ok(())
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

    /// Notes that the latest rows are a picture of this size.
    pub fn mark_picture(&mut self, size: [usize; 2]) {
        self.pictures.extend(self.rows().checked_sub(1).map(|row| (row, size)));
    }

    pub fn picture_size(&self) -> Option<[usize; 2]> {
        self.pictures.last().map(|(_, size)| *size)
    }

    /// Goes back to a length that it has had.
    pub fn rewind(&mut self, rows: usize) {
        self.positions.truncate(rows);
        self.pictures.retain(|(row, _)| *row < rows);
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
        Ok(self
            .past
            .export(context)?
            .with("positions", positions)
            .with("picture_size", self.picture_size().map(Vec::from)))
    }

    /// From what `export` gave; empty if the options have none of it.
    pub fn import(context: &Context, model: &Bagel, options: &Map) -> Result<Self> {
        let mut memory = Self::new(context, &model.config)?;
        if ["keys", "values", "positions", "position"].iter().all(|name| options.get(name).is_none()) {
            return Ok(memory);
        }
        let rows = memory.past.rows_of(options)?;
        memory.check_room(model, rows)?;
        let positions: Vec<usize> = match (options.tensor("positions"), options.count("position")) {
            (Some(given), None) if given.dtype() == Dtype::I64 && given.shape() == [rows] => {
                context.to_host(given, Dtype::I64)?.to_vec()
            }
            (None, Some(next)) if rows > 0 => vec![next - 1; rows],
            _ => bail!(InvalidArgument, "with `keys`, give either `positions` as i64 [{rows}] or `position`"),
        };
        ensure!(
            are_sane(&positions),
            InvalidArgument,
            "`positions` must never fall, and lie from 0 to {LAST_POSITION}"
        );
        memory.past.import(context, options, vec![0; rows])?;
        memory.positions = positions;
        if options.get("picture_size").is_some() {
            // Only a picture's rows share a position.
            let last = memory.positions.windows(2).rposition(|two| two[0] == two[1]).map_or(0, |row| row + 1);
            let size = pair(options, "picture_size")?.map(|side| side as usize);
            memory.pictures.extend((rows > 0).then_some((last, size)));
        }
        Ok(memory)
    }
}
