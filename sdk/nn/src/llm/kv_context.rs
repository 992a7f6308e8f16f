//! Rows of keys and values, each with a label that says what it was made from. Rows never change, so forks share them,
//! and so do requests that start alike.

use crate::parallel::own_heads;
use rillet_sdk::{
    Context, Dtype, Extent, Heads, Kv, Map, Result, Saved, Span, Tensor, abi, ensure, numbers, plain, whole_rows,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::ops::Range;

/// A label has its token in this many low bits. Those of text have nothing else.
pub const TOKEN_BITS: u32 = 24;

pub struct KvContext {
    pub kv: Kv,
    /// The layers, the key heads and the head size.
    layout: [usize; 3],
    /// The key heads of this tensor rank.
    held: Range<usize>,
    labels: Vec<u64>,
    /// The reserved rows that take the next ones.
    pub room: Span,
    /// A caller's rows may be anything, so they and all that follows them stay out of the prefix cache.
    imported: bool,
    /// The prefix cache shares rows only among contexts with the same one.
    pub salt: Option<Fingerprint>,
}

pub fn token_of(label: u64) -> u32 {
    (label % (1 << TOKEN_BITS)) as u32
}

/// A SHA-256 digest: of all that the rows of a picture depend on, or of a `cache_salt`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Fingerprint([i64; 4]);

impl Fingerprint {
    pub fn of(parts: &[&[u8]]) -> Self {
        let digest = parts
            .iter()
            .fold(Sha256::new(), |hasher, part| hasher.chain_update(part.len().to_le_bytes()).chain_update(part))
            .finalize();
        Self(std::array::from_fn(|word| i64::from_le_bytes(digest.as_chunks().0[word])))
    }

    /// That of the option `cache_salt`.
    pub fn salt(options: &Map) -> Option<Self> {
        options.text("cache_salt").map(|salt| Self::of(&[salt.as_bytes()]))
    }

    /// Rows take its words in turn. A `tied` one sees the next.
    pub fn label(&self, row: usize, token: u32, tied: bool) -> u64 {
        (self.0[row % 4] as u64 >> (TOKEN_BITS + 1) | 1) << TOKEN_BITS
            | u64::from(token)
            | if tied { abi::LABEL_TIED } else { 0 }
    }
}

impl KvContext {
    pub fn new(context: &Context, layout @ [layers, heads, head_size]: [usize; 3]) -> Result<Self> {
        let held = own_heads(context, [heads; 2]).keys;
        let kv = Kv::new(context, layers, held.len(), head_size, false)?;
        Ok(Self { kv, layout, held, labels: Vec::new(), room: Span::default(), imported: false, salt: None })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        let mut kv = self.kv.fork(context)?;
        kv.truncate(context, self.rows())?;
        Ok(Self { kv, labels: self.labels.clone(), held: self.held.clone(), room: Span::default(), ..*self })
    }

    pub fn save(&self) -> Map {
        Map::new()
            .with("kv", self.kv.saved())
            .with("labels", numbers(&self.labels, Dtype::I64))
            .with("room", plain(&[self.room.start, self.room.count]))
            .with("imported", self.imported)
            .with("salt", plain(&self.salt))
    }

    pub fn restore(context: &Context, layout: [usize; 3], state: Saved) -> Result<Self> {
        let ([start, count], labels) = (state.plain::<[usize; 2]>("room")?, state.numbers("labels", Dtype::I64)?);
        let mut past = Self {
            labels,
            room: Span { start, count },
            imported: state.plain("imported")?,
            salt: state.plain("salt")?,
            ..Self::new(context, layout)?
        };
        let stored = state.store(context, "kv", &mut past.kv)?;
        state.check("kv", past.rows().max(start.saturating_add(count)) <= stored).map(|()| past)
    }

    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    pub fn labels(&self) -> &[u64] {
        &self.labels
    }

    /// Scratch for the keys and values of rows that are not kept.
    pub(super) fn passing(&self, context: &Context, rows: usize) -> Result<Extent> {
        let shape = [rows, self.held.len(), self.layout[2]];
        Ok(Extent::new(context.activations(&shape)?, context.activations(&shape)?))
    }

    pub fn has_room(&self) -> bool {
        (self.room.start..self.room.start + self.room.count).contains(&self.rows())
    }

    /// Reserves rows of their own, so that none that a fork shares is copied.
    pub fn make_room(&mut self, context: &Context, count: usize) -> Result<()> {
        let room = Span { start: self.rows(), count };
        self.truncate(context, room.start)?;
        self.kv.reserve(context, room).map(|_| self.room = room)
    }

    /// Takes in rows that a pass has written to the room.
    pub fn commit(&mut self, labels: impl IntoIterator<Item = u64>) {
        self.labels.extend(labels);
    }

    /// Goes back to a length that it has had.
    pub fn rewind(&mut self, rows: usize) {
        self.labels.truncate(rows);
        self.room = Span::default();
    }

    /// As `rewind`, and gives up the memory.
    pub fn truncate(&mut self, context: &Context, rows: usize) -> Result<()> {
        self.rewind(rows);
        self.kv.truncate(context, rows)
    }

    /// Keeps only the rows that a sequence with these labels starts with.
    pub fn keep_common(&mut self, context: &Context, labels: &[u64]) -> Result<()> {
        let same = self.labels.iter().zip(labels).take_while(|(own, other)| own == other).count();
        let rows = whole_rows(&labels[..same]);
        self.truncate(context, rows)?;
        self.imported &= rows > 0;
        Ok(())
    }

    /// The labels by which the prefix cache knows its rows and the `following` ones. A salt changes the bits above the token.
    fn salted_labels(&self, following: &[u64]) -> Vec<u64> {
        let mask = |row| self.salt.map_or(0, |salt| salt.label(row, 0, false));
        self.labels.iter().chain(following).enumerate().map(|(row, label)| label ^ mask(row)).collect()
    }

    /// Takes as many of the `following` rows as the prefix cache has, and gives their number.
    pub fn recall(&mut self, context: &Context, following: &[u64]) -> Result<usize> {
        if self.imported || following.is_empty() {
            return Ok(0);
        }
        let found = self.kv.recall(context, &self.salted_labels(following), self.rows())? - self.rows();
        self.room = Span::default();
        self.commit(following[..found].iter().copied());
        Ok(found)
    }

    /// Offers the rows to the prefix cache.
    pub fn share(&self, context: &Context) -> Result<()> {
        if self.imported { Ok(()) } else { self.kv.share(context, &self.salted_labels(&[])) }
    }

    fn shape(&self, rows: usize) -> [usize; 4] {
        [self.layout[0], rows, self.layout[1], self.layout[2]]
    }

    /// Gives `keys` and `values`, as host f32 `[layers, rows, key heads, head size]`, and the `model` that made them.
    pub fn export(&self, context: &Context) -> Result<Map> {
        let (shape, rows) = (self.shape(self.rows()), Span { start: 0, count: self.rows() });
        let (keys, values) = (Tensor::host_zeros(Dtype::F32, &shape)?, Tensor::host_zeros(Dtype::F32, &shape)?);
        let (tensor, mut done) = (context.layout().tensor, 0);
        for (member, heads) in
            (0..tensor.count).map(|member| (member, Heads::share([shape[2]; 2], tensor.count, member).keys))
        {
            // Ranks that outnumber the key heads repeat them.
            if std::mem::replace(&mut done, heads.end) == heads.end {
                continue;
            }
            for layer in 0..shape[0] {
                let both = context.activations(&[2, rows.count, heads.len(), shape[3]])?;
                if member == tensor.index {
                    self.kv.read(context, layer, rows, &Extent::new(both.at(0, 0), both.at(0, 1)))?;
                }
                context.broadcast(tensor, &both, member)?;
                (0..).zip([&keys, &values]).try_for_each(|(which, all)| {
                    context.copy(&both.at(0, which), &all.at(0, layer).slice(1, heads.clone()))
                })?;
            }
        }
        Ok(Map::new().with("keys", keys).with("values", values).with("model", context.model_identity()?))
    }

    /// Checks such options, and gives their rows.
    pub fn rows_of(&self, context: &Context, options: &Map) -> Result<usize> {
        if let Some(theirs) = options.text("model") {
            let own = context.model_identity()?;
            ensure!(
                theirs == own,
                InvalidArgument,
                "the rows were exported from another model: {theirs}, and this is {own}"
            );
        }
        let (keys, values) = (options.need("keys", Map::tensor)?, options.need("values", Map::tensor)?);
        let rows = keys.shape().get(1).copied().unwrap_or(1);
        keys.check_floats("keys", &self.shape(rows))
            .and(values.check_floats("values", &self.shape(rows)))
            .map(|()| rows)
    }

    /// Appends the rows of such options, with a label for each.
    pub fn import(&mut self, context: &Context, options: &Map, labels: Vec<u64>) -> Result<()> {
        let (keys, values) = (options.need("keys", Map::tensor)?, options.need("values", Map::tensor)?);
        let [keys, values] = [keys, values].map(|all| all.slice(2, self.held.clone()));
        self.make_room(context, labels.len())?;
        (0..self.layout[0]).try_for_each(|layer| {
            self.kv.write(context, layer, self.room, &Extent::new(keys.at(0, layer), values.at(0, layer)))
        })?;
        self.imported |= !labels.is_empty();
        self.commit(labels);
        Ok(())
    }
}
