//! One sequence's KV cache. Each token has a label that identifies its input. Stored tokens never change, so forks
//! share them, and so do requests that start alike, through the runtime's prefix cache.

use crate::parallel::own_heads;
use rillet_sdk::{
    Context, Dtype, Extent, Heads, Kv, Map, Result, Saved, Span, Tensor, abi, ensure, numbers, plain, whole_rows,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::ops::Range;

/// A label has its token id in this many low bits. A text token's label is just its id, and an image token's has part
/// of a [`Fingerprint`] above that.
pub const TOKEN_BITS: u32 = 24;

/// The keys and values of a sequence, in every layer. To append tokens, [`reserve`](Self::reserve) slots, run a forward
/// pass that fills them, and [`commit`](Self::commit) their labels.
pub struct KvContext {
    pub(super) store: Kv,
    /// The layers, the KV heads and the head size.
    pub(super) layout: [usize; 3],
    /// The KV heads of this tensor-parallel rank.
    local_heads: Range<usize>,
    labels: Vec<u64>,
    /// The slots that the next tokens are written to.
    pub(super) reserved: Span,
    /// A caller's keys and values may be anything, so they and all that follows them stay out of the prefix cache.
    imported: bool,
    /// The prefix cache shares tokens only among contexts with the same salt.
    pub salt: Option<Fingerprint>,
}

/// The token id in a label.
pub fn token_of(label: u64) -> u32 {
    (label % (1 << TOKEN_BITS)) as u32
}

/// A SHA-256 digest: of all that an image's tokens depend on, or of a `cache_salt`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Fingerprint([i64; 4]);

impl Fingerprint {
    /// The digest of these byte strings, with their lengths.
    pub fn of(parts: &[&[u8]]) -> Self {
        let digest = parts
            .iter()
            .fold(Sha256::new(), |hasher, part| hasher.chain_update(part.len().to_le_bytes()).chain_update(part))
            .finalize();
        Self(std::array::from_fn(|word| i64::from_le_bytes(digest.as_chunks().0[word])))
    }

    /// The digest of the option `cache_salt`, if it is given.
    pub fn salt(options: &Map) -> Option<Self> {
        options.text("cache_salt").map(|salt| Self::of(&[salt.as_bytes()]))
    }

    /// The label of token number `index` of the fingerprinted input. A `tied` token attends to the next one, so the
    /// prefix cache never cuts between them.
    pub fn label(&self, index: usize, token: u32, tied: bool) -> u64 {
        (self.0[index % 4] as u64 >> (TOKEN_BITS + 1) | 1) << TOKEN_BITS
            | u64::from(token)
            | if tied { abi::LABEL_TIED } else { 0 }
    }
}

impl KvContext {
    /// An empty context for `[layers, KV heads, head size]`, as counted over all ranks.
    pub fn new(context: &Context, layout @ [layers, heads, head_size]: [usize; 3]) -> Result<Self> {
        let local_heads = own_heads(context, [heads; 2]).keys;
        let store = Kv::new(context, layers, local_heads.len(), head_size, false)?;
        Ok(Self {
            store,
            layout,
            local_heads,
            labels: Vec::new(),
            reserved: Span::default(),
            imported: false,
            salt: None,
        })
    }

    /// A context that shares these tokens without a copy, and then grows on its own.
    pub fn fork(&self, context: &Context) -> Result<Self> {
        let mut store = self.store.fork(context)?;
        store.truncate(context, self.token_count())?;
        Ok(Self {
            store,
            labels: self.labels.clone(),
            local_heads: self.local_heads.clone(),
            reserved: Span::default(),
            ..*self
        })
    }

    /// The state that [`Self::restore`] takes.
    pub fn save(&self) -> Map {
        Map::new()
            .with("kv", self.store.saved())
            .with("labels", numbers(&self.labels, Dtype::I64))
            .with("room", plain(&[self.reserved.start, self.reserved.count]))
            .with("imported", self.imported)
            .with("salt", plain(&self.salt))
    }

    /// Restores a saved context, for a model of the same `layout`.
    pub fn restore(context: &Context, layout: [usize; 3], state: Saved) -> Result<Self> {
        let ([start, count], labels) = (state.plain::<[usize; 2]>("room")?, state.numbers("labels", Dtype::I64)?);
        let mut kv = Self {
            labels,
            reserved: Span { start, count },
            imported: state.plain("imported")?,
            salt: state.plain("salt")?,
            ..Self::new(context, layout)?
        };
        let stored = state.store(context, "kv", &mut kv.store)?;
        state.check("kv", kv.token_count().max(start.saturating_add(count)) <= stored).map(|()| kv)
    }

    /// The number of committed tokens.
    pub fn token_count(&self) -> usize {
        self.labels.len()
    }

    /// The label of each committed token.
    pub fn labels(&self) -> &[u64] {
        &self.labels
    }

    /// Scratch memory for keys and values that are not stored.
    pub(super) fn scratch(&self, context: &Context, tokens: usize) -> Result<Extent> {
        let shape = [tokens, self.local_heads.len(), self.layout[2]];
        Ok(Extent::new(context.activations(&shape)?, context.activations(&shape)?))
    }

    /// Whether a slot is reserved for the next token.
    pub fn has_free_slot(&self) -> bool {
        (self.reserved.start..self.reserved.start + self.reserved.count).contains(&self.token_count())
    }

    /// Reserves slots for `count` more tokens, in new memory, so that nothing that a fork shares is copied.
    pub fn reserve(&mut self, context: &Context, count: usize) -> Result<()> {
        let reserved = Span { start: self.token_count(), count };
        self.truncate(context, reserved.start)?;
        self.store.reserve(context, reserved).map(|_| self.reserved = reserved)
    }

    /// Adds tokens whose keys and values a forward pass has written to the reserved slots.
    pub fn commit(&mut self, labels: impl IntoIterator<Item = u64>) {
        self.labels.extend(labels);
    }

    /// Goes back to an earlier length, and keeps the memory.
    pub fn rewind(&mut self, tokens: usize) {
        self.labels.truncate(tokens);
        self.reserved = Span::default();
    }

    /// Goes back to an earlier length, and frees the memory beyond it.
    pub fn truncate(&mut self, context: &Context, tokens: usize) -> Result<()> {
        self.rewind(tokens);
        self.store.truncate(context, tokens)
    }

    /// Keeps only the prefix that it has in common with a sequence of these labels.
    pub fn keep_common(&mut self, context: &Context, labels: &[u64]) -> Result<()> {
        let same = self.labels.iter().zip(labels).take_while(|(own, other)| own == other).count();
        let tokens = whole_rows(&labels[..same]);
        self.truncate(context, tokens)?;
        self.imported &= tokens > 0;
        Ok(())
    }

    /// The prefix cache's key for the committed tokens and the `following` ones. A salt changes the bits above the
    /// token id.
    fn salted_labels(&self, following: &[u64]) -> Vec<u64> {
        let mask = |index| self.salt.map_or(0, |salt| salt.label(index, 0, false));
        self.labels.iter().chain(following).enumerate().map(|(index, label)| label ^ mask(index)).collect()
    }

    /// Commits as many of the `following` tokens as the prefix cache has, and gives their number.
    pub fn reuse_prefix(&mut self, context: &Context, following: &[u64]) -> Result<usize> {
        if self.imported || following.is_empty() {
            return Ok(0);
        }
        let found =
            self.store.recall(context, &self.salted_labels(following), self.token_count())? - self.token_count();
        self.reserved = Span::default();
        self.commit(following[..found].iter().copied());
        Ok(found)
    }

    /// Offers the committed tokens to the prefix cache.
    pub fn publish_prefix(&self, context: &Context) -> Result<()> {
        if self.imported { Ok(()) } else { self.store.share(context, &self.salted_labels(&[])) }
    }

    fn shape(&self, tokens: usize) -> [usize; 4] {
        [self.layout[0], tokens, self.layout[1], self.layout[2]]
    }

    /// Gives `keys` and `values`, as host f32 `[layers, rows, key heads, head size]`, and the `model` that made them.
    pub fn export(&self, context: &Context) -> Result<Map> {
        let (shape, tokens) = (self.shape(self.token_count()), Span { start: 0, count: self.token_count() });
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
                let both = context.activations(&[2, tokens.count, heads.len(), shape[3]])?;
                if member == tensor.index {
                    self.store.read(context, layer, tokens, &Extent::new(both.at(0, 0), both.at(0, 1)))?;
                }
                context.broadcast(tensor, &both, member)?;
                (0..).zip([&keys, &values]).try_for_each(|(which, all)| {
                    context.copy(&both.at(0, which), &all.at(0, layer).slice(1, heads.clone()))
                })?;
            }
        }
        Ok(Map::new().with("keys", keys).with("values", values).with("model", context.model_identity()?))
    }

    /// Checks options of the form that [`Self::export`] gives, and gives their number of tokens.
    pub fn check_import(&self, context: &Context, options: &Map) -> Result<usize> {
        if let Some(theirs) = options.text("model") {
            let own = context.model_identity()?;
            ensure!(
                theirs == own,
                InvalidArgument,
                "the tokens were exported from another model: {theirs}, and this is {own}"
            );
        }
        let (keys, values) = (options.need("keys", Map::tensor)?, options.need("values", Map::tensor)?);
        let tokens = keys.shape().get(1).copied().unwrap_or(1);
        keys.check_floats("keys", &self.shape(tokens))
            .and(values.check_floats("values", &self.shape(tokens)))
            .map(|()| tokens)
    }

    /// Appends the `keys` and `values` of options that [`Self::check_import`] has passed, with a label for each token.
    pub fn import(&mut self, context: &Context, options: &Map, labels: Vec<u64>) -> Result<()> {
        let (keys, values) = (options.need("keys", Map::tensor)?, options.need("values", Map::tensor)?);
        let [keys, values] = [keys, values].map(|all| all.slice(2, self.local_heads.clone()));
        self.reserve(context, labels.len())?;
        (0..self.layout[0]).try_for_each(|layer| {
            self.store.write(context, layer, self.reserved, &Extent::new(keys.at(0, layer), values.at(0, layer)))
        })?;
        self.imported |= !labels.is_empty();
        self.commit(labels);
        Ok(())
    }
}
