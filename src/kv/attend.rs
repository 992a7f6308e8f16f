//! Storing new keys and values, and attending to a cache.

use super::Kv;
use crate::attention::{Keys, Router, Splitting, Ulysses};
use crate::context::Context;
use rillet_base::{Attention, Extent, Result, Sequence, Span, Tensor, ensure, runs_of};

pub struct KvSequence<'a> {
    pub kv: &'a mut Kv,
    pub tokens: usize,
    pub queries: usize,
    pub writes: &'a [Span],
    pub reads: &'a [Span],
}

/// Takes a sequence's number, a token, the keys stored from that token on, and the place for their replacements.
pub type KeyTransform<'a> = &'a dyn Fn(usize, usize, &Tensor, &Tensor) -> Result<()>;

/// `rillet_kv_attention`
pub struct KvAttention<'a> {
    pub layer: usize,
    pub new: Extent,
    pub sequences: Vec<KvSequence<'a>>,
    /// The attention request, still without its sequences and extents.
    pub attention: Option<Attention>,
    pub transform: Option<KeyTransform<'a>>,
}

impl KvAttention<'_> {
    /// Each sequence's new tokens.
    fn begin(&mut self, context: &Context) -> Result<Vec<Extent>> {
        let (Extent { keys, values, .. }, lengths): (_, Vec<_>) =
            (&self.new, self.sequences.iter().map(|sequence| sequence.tokens).collect());
        let tokens = lengths.iter().fold(0usize, |sum, length| sum.saturating_add(*length));
        let fits = keys.rank() == 3 && keys.shape() == values.shape() && keys.shape()[0] == tokens;
        ensure!(fits, InvalidArgument, "keys {keys:?} and values {values:?} are not those of {tokens} tokens");
        self.sequences.iter_mut().try_for_each(|sequence| sequence.kv.use_from(context))?;
        Ok(runs_of(&lengths).map(|run| Extent::new(keys.slice(0, run.clone()), values.slice(0, run))).collect())
    }

    /// Writes each sequence's new tokens to its cache, and gives back the tokens that are not to be cached.
    fn store(&self, context: &Context, new: Vec<Extent>) -> Result<Vec<Option<Extent>>> {
        let store = |(KvSequence { kv, writes, .. }, new): (&KvSequence, Extent)| match writes {
            [] => Ok(Some(new)),
            _ => kv.store(context, self.layer, writes, &new).map(|()| None),
        };
        self.sequences.iter().zip(new).map(store).collect()
    }

    /// The cached extents that a sequence attends to. `narrow` takes the heads that are wanted.
    fn stored(&self, context: &Context, number: usize, narrow: impl Fn(Extent) -> Extent) -> Result<Vec<Extent>> {
        let (KvSequence { kv, reads, .. }, mut extents) = (&self.sequences[number], Vec::new());
        for span in *reads {
            for piece in kv.pieces(*span)? {
                let mut extent = narrow(kv.view(self.layer, &piece)?);
                if let Some(transform) = self.transform {
                    ensure!(extent.packed.is_none(), InvalidArgument, "an approximate store takes no `transform_keys`");
                    let keys = context.queue.scratch(extent.keys.dtype(), extent.keys.shape())?;
                    transform(number, piece.first_token, &extent.keys, &keys)?;
                    extent.keys = keys;
                }
                extents.push(extent);
            }
        }
        Ok(extents)
    }

    pub fn run(mut self, context: &Context) -> Result<()> {
        let new = self.begin(context)?;
        let (unstored, mut start) = (self.store(context, new)?, 0usize);
        let Some(mut attention) = self.attention.take() else { return Ok(()) };
        attention.sequences.clear();
        for (number, (KvSequence { queries, .. }, new)) in self.sequences.iter().zip(unstored).enumerate() {
            let first = attention.extents.len();
            attention
                .extents
                .extend(self.stored(context, number, |all| all)?.into_iter().chain(new.filter(|new| new.rows() > 0)));
            let extents = Span { start: first, count: attention.extents.len() - first };
            attention.sequences.push(Sequence { queries: Span { start, count: *queries }, extents });
            start = start.saturating_add(*queries);
        }
        Router::of(context).attend(context, &attention)
    }

    /// Tokens that are stored go to every block of the ring at once, so that what is cached never travels.
    pub fn run_split(mut self, context: &Context, splitting: &Splitting) -> Result<()> {
        if context.layout().sequence().count == 1 {
            return (splitting.make_queries)().and_then(|()| self.run(context));
        }
        let (own, mut new) = (self.begin(context)?, Vec::new());
        let (key_heads, queries) =
            (self.new.keys.shape()[1], self.attention.as_ref().map(|attention| &attention.queries));
        let mut ulysses =
            Ulysses::new(context, splitting, [queries.map_or(key_heads, |queries| queries.shape()[1]), key_heads])?;
        for ((KvSequence { kv, writes, .. }, own), split) in self.sequences.iter().zip(own).zip(&splitting.splits) {
            let suits = kv.split_heads || (writes.is_empty() && kv.packer.is_none() && kv.heads == key_heads);
            ensure!(
                suits,
                InvalidArgument,
                "only a store with `split_heads` takes split tokens, or is approximate beside them"
            );
            let place = if let [rows] = writes { kv.target(self.layer, *rows)? } else { None };
            new.push(ulysses.request_keys(&own, &split.keys, !writes.is_empty(), place)?);
        }
        let queries = ulysses.all_to_all(queries)?;
        let unstored = self.store(context, new)?;
        let Some((attention, queries)) = self.attention.as_ref().zip(queries) else { return Ok(()) };
        let keys = |(number, block): (usize, Option<Extent>)| {
            let narrow =
                |all: Extent| if self.sequences[number].kv.split_heads { all } else { ulysses.own_heads(&all) };
            Ok(Keys { held: self.stored(context, number, narrow)?, block })
        };
        let keys = unstored.into_iter().enumerate().map(keys).collect::<Result<_>>()?;
        ulysses.attend(attention, queries, keys)
    }
}
