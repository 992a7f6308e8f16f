//! A context: rows of keys and values, and the position of each. Rows never change, so forks share them.

use crate::Bagel;
use crate::config::Config;
use crate::sizes::pair;
use rillet_sdk::{Context, Dtype, Extent, Kv, Map, Result, Span, Tensor, bail, ensure};

const LAST_POSITION: usize = 1_000_000_000;

pub struct Memory {
    pub kv: Kv,
    /// The rows of one picture are all at one position.
    positions: Vec<usize>,
    /// The last row of each picture, and its height and width.
    pictures: Vec<(usize, [usize; 2])>,
    /// The reserved rows that take the next ones.
    pub room: Span,
}

impl Memory {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        let kv = Kv::new(context, config.layers, config.key_heads, config.head_size(), false)?;
        Ok(Self { kv, positions: Vec::new(), pictures: Vec::new(), room: Span::default() })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        let mut kv = self.kv.fork(context)?;
        kv.truncate(context, self.rows())?;
        Ok(Self { kv, positions: self.positions.clone(), pictures: self.pictures.clone(), room: Span::default() })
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

    pub fn has_room(&self) -> bool {
        (self.room.start..self.room.start + self.room.count).contains(&self.rows())
    }

    /// Reserves rows of their own, so that none that a fork shares is copied.
    pub fn make_room(&mut self, context: &Context, model: &Bagel, count: usize) -> Result<()> {
        self.check_room(model, count)?;
        let room = Span { start: self.rows(), count };
        self.room = Span::default();
        self.kv.truncate(context, room.start)?;
        self.kv.reserve(context, room).map(|_| self.room = room)
    }

    /// Takes in rows that a pass has written to the room.
    pub fn commit(&mut self, positions: impl IntoIterator<Item = usize>) {
        self.positions.extend(positions);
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
        self.room = Span::default();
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
        self.kv.truncate(context, rows).map(|()| self.rewind(rows))
    }

    pub fn describe(&self) -> Map {
        Map::new().with("length", self.rows()).with("position", self.position())
    }

    pub fn export(&self, context: &Context, config: &Config) -> Result<Map> {
        let shape = [config.layers, self.rows(), config.key_heads, config.head_size()];
        let (keys, values) = (Tensor::host_zeros(Dtype::F32, &shape)?, Tensor::host_zeros(Dtype::F32, &shape)?);
        for layer in 0..config.layers {
            self.kv.read(
                context,
                layer,
                Span { start: 0, count: self.rows() },
                &Extent::new(keys.at(0, layer), values.at(0, layer)),
            )?;
        }
        let positions = Tensor::from_vec(self.positions.clone(), Dtype::I64, &[self.rows()]);
        Ok(Map::new()
            .with("keys", keys)
            .with("values", values)
            .with("positions", positions)
            .with("picture_size", self.picture_size().map(Vec::from)))
    }

    /// From what `export` gave; empty if the options have none of it.
    pub fn import(context: &Context, model: &Bagel, options: &Map) -> Result<Self> {
        let (config, mut memory) = (&model.config, Self::new(context, &model.config)?);
        if ["keys", "values", "positions", "position"].iter().all(|name| options.get(name).is_none()) {
            return Ok(memory);
        }
        let (keys, values) = (options.need("keys", Map::tensor)?, options.need("values", Map::tensor)?);
        let rows = keys.shape().get(1).copied().unwrap_or(1);
        let shape = [config.layers, rows, config.key_heads, config.head_size()];
        keys.check_floats("keys", &shape)
            .and(values.check_floats("values", &shape))
            .and(memory.check_room(model, rows))?;
        let positions: Vec<usize> = match (options.tensor("positions"), options.count("position")) {
            (Some(given), None) if given.dtype() == Dtype::I64 && given.shape() == [rows] => {
                context.to_host(given, Dtype::I64)?.to_vec()
            }
            (None, Some(next)) if rows > 0 => vec![next - 1; rows],
            _ => bail!(InvalidArgument, "with `keys`, give either `positions` as i64 [{rows}] or `position`"),
        };
        let sane = positions.is_sorted() && positions.last().is_none_or(|last| *last < LAST_POSITION);
        ensure!(sane, InvalidArgument, "`positions` must never fall, and lie from 0 to {LAST_POSITION}");
        memory.make_room(context, model, rows)?;
        for layer in 0..config.layers {
            memory.kv.write(context, layer, memory.room, &Extent::new(keys.at(0, layer), values.at(0, layer)))?;
        }
        memory.commit(positions);
        if options.get("picture_size").is_some() {
            memory.mark_picture(pair(options, "picture_size")?.map(|side| side as usize));
        }
        Ok(memory)
    }
}
