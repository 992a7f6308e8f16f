//! The tokens of one forward pass, packed from several sequences, and a layer's attention over them.

use super::KvContext;
use crate::ops::gemm_input::INT8_BLOCK;
use crate::parallel::{own_heads, owner_of, runs_branch};
use crate::{GemmInput, Linear, QkNormRope, RowFormat, gather};
use rillet_sdk::{
    Context, Cut, Dtype, Extent, KvAttention, KvSequence, Queries, Result, Span, Split, Splitting, Tensor, abi,
};
use std::ops::Range;

/// What a forward pass does with the keys and values of its new tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum ForwardMode {
    /// There is one sequence, whose keys and values are stored in the slots that its context has reserved.
    Prefill,
    /// The keys and values are attended to and then dropped, so the contexts stay as they were.
    Denoise,
    /// Each sequence has one new token, which is stored. Its slot is read on the device, so a CUDA graph can replay the
    /// pass.
    Decode,
}

/// The new tokens of several sequences, each of which follows a [`KvContext`].
pub struct ForwardBatch<'a> {
    /// i32 `[tokens, 4]`. For each token of the hidden states: its index among the queries, the sequence that stores
    /// its key and value (0 unless decoding), its slot there, and its row of `rope`.
    pub slots: Tensor,
    /// f32 `[positions, head size]`: the cosine and sine of each RoPE pair.
    pub rope: Tensor,
    /// The attention mask, as i32 `[queries, 2]`: the range of its sequence's keys that each query sees. Without it,
    /// all.
    pub key_ranges: Option<Tensor>,
    /// What becomes of the new keys and values.
    pub mode: ForwardMode,
    /// Each sequence's context, and its number of new tokens on this rank.
    pub sequences: Vec<(&'a KvContext, usize)>,
    /// How the tokens are split over ranks. None when every rank has them all.
    pub sharding: Option<TokenSharding>,
}

/// How a batch's tokens are split over guidance-parallel and sequence-parallel ranks.
pub struct TokenSharding {
    /// One for each sequence that this rank runs.
    splits: Vec<Split>,
    /// The number of tokens on each of the layout's `replicas`.
    pub tokens_per_replica: Vec<usize>,
}

impl TokenSharding {
    /// `sequences` has the guidance branch and the token count of every sequence, on whatever rank. Each also has
    /// `delimiters` tokens at either end, which all its ranks compute.
    pub fn new(context: &Context, sequences: &[(usize, usize)], delimiters: usize) -> Self {
        let (layout, mut splits) = (context.layout(), Vec::new());
        let (ranks, mut tokens_per_replica) = (layout.sequence.count, vec![0; layout.replicas.count]);
        for (branch, tokens) in sequences {
            let cut = Cut { front: delimiters, rear: delimiters, ..Cut::even(*tokens, ranks) };
            (0..ranks)
                .for_each(|rank| tokens_per_replica[owner_of(context, *branch) * ranks + rank] += cut.held_by(rank));
            splits.extend(runs_branch(context, *branch).then(|| Split { queries: cut.clone(), keys: cut }));
        }
        Self { splits, tokens_per_replica }
    }
}

impl ForwardBatch<'_> {
    /// The number of new tokens on this rank.
    pub fn token_count(&self) -> usize {
        self.slots.shape()[0]
    }

    /// Begins the attention of one layer, in a model with this many query heads. The batch must have a sequence.
    pub fn attention<'a>(&'a self, context: &'a Context, layer: usize, heads: usize) -> Result<PackedAttention<'a>> {
        let (first, tokens) = (self.sequences[0].0, self.token_count());
        let [_, key_heads, head_size] = first.layout;
        let queries =
            context.activations(&[tokens, own_heads(context, [heads, key_heads]).queries.len(), head_size])?;
        let targets = if self.mode == ForwardMode::Denoise {
            vec![first.scratch(context, tokens)?]
        } else {
            self.sequences
                .iter()
                .map(|(kv, _)| kv.store.target(context, layer, &[kv.reserved]))
                .collect::<Result<_>>()?
        };
        Ok(PackedAttention { context, batch: self, layer, queries, targets })
    }
}

/// The RMSNorm of each query head and key head, and how a model's fused QKV projection is read.
#[derive(Clone)]
pub struct QkNorm {
    /// f32 `[head size]`, for queries and for keys.
    pub weights: [Tensor; 2],
    /// The norm's epsilon.
    pub epsilon: f32,
    /// Whether RoPE comes before the norm.
    pub rope_first: bool,
    /// Whether the projection gives each KV head right after the query heads that read it. Else it gives Q, K, then V.
    pub grouped: bool,
}

/// One layer's grouped-query attention over a [`ForwardBatch`]. Give every token to [`Self::qk_norm_rope`], and then
/// call [`Self::attend`] or [`Self::store_kv`].
pub struct PackedAttention<'a> {
    context: &'a Context,
    batch: &'a ForwardBatch<'a>,
    layer: usize,
    /// `[tokens, this rank's heads, head size]`
    queries: Tensor,
    /// Where the new keys and values are written.
    targets: Vec<Extent>,
}

impl PackedAttention<'_> {
    /// Takes the QKV projection of these tokens. One kernel splits it into heads, applies QK-norm and RoPE, and writes
    /// the keys and values to their slots.
    pub fn qk_norm_rope(&self, qkv: &Tensor, tokens: &Range<usize>, norm: &QkNorm) -> Result<()> {
        QkNormRope {
            qkv,
            positions: &self.batch.slots.slice(0, tokens.clone()),
            angles: &self.batch.rope,
            norms: norm.weights.each_ref(),
            epsilon: norm.epsilon,
            grouped: norm.grouped,
            rope_first: norm.rope_first,
            queries: &self.queries,
            targets: &self.targets,
        }
        .run(self.context)
    }

    /// `softmax(Q Kᵀ / √d) V` over each sequence's context and its new tokens, as `[tokens, heads · head size]` in the
    /// queries' order. It is the input of the output projections `next`, and is written as rotated INT8 if they all take that.
    pub fn attend(&self, next: &[&Linear]) -> Result<GemmInput> {
        let (context, [tokens, heads, size]) = (self.context, self.queries.dims());
        let shape = [tokens, heads * size];
        let is_int8 = next.iter().all(|layer| layer.takes_groups(context, &shape));
        let format = if is_int8 { RowFormat::Int8Groups(INT8_BLOCK) } else { RowFormat::Floats };
        let out = GemmInput::new(context, format, &shape, |dtype, shape| context.scratch(dtype, shape))?;
        self.run(Some(&out)).map(|()| out)
    }

    /// As [`Self::attend`], for hidden states whose tokens are in another order than the queries. The result is in that
    /// order, and takes the queries' memory.
    pub fn attend_and_reorder(&self, next: &[&Linear]) -> Result<GemmInput> {
        let (context, attended, order) = (self.context, self.attend(next)?, self.batch.slots.at(1, 0));
        let [tokens, width] = attended.values.dims();
        let Some(scales) = &attended.scales else {
            let out = self.queries.reshape(&[tokens, width]);
            return gather(context, &attended.values, &order, &out).map(|()| (&out).into());
        };
        let values = self.queries.reinterpret(Dtype::U8, &[self.queries.bytes()]).slice(0, 0..tokens * width);
        let reordered_scales = context.scratch(Dtype::F32, scales.shape())?;
        // `gather` takes floats, and from f32 to f32 it keeps their bits.
        let [from, to] = [&attended.values, &values].map(|bytes| bytes.reinterpret(Dtype::F32, &[tokens, width / 4]));
        gather(context, &from, &order, &to)?;
        gather(context, scales, &order, &reordered_scales)?;
        let values = values.reinterpret(Dtype::I8, &[tokens, width]);
        Ok(GemmInput { values, scales: Some(reordered_scales), ..attended })
    }

    /// Only stores the keys and values. That is all that a prefill needs of its last layer.
    pub fn store_kv(&self) -> Result<()> {
        self.run(None)
    }

    fn run(&self, out: Option<&GemmInput>) -> Result<()> {
        let (Self { context, batch, layer, targets, .. }, mode) = (self, self.batch.mode);
        let Extent { keys, values, .. } = &targets[0];
        // A decoded token is in its context's store already.
        let new = &if mode == ForwardMode::Decode {
            Extent::new(keys.slice(0, 0..0), values.slice(0, 0..0))
        } else {
            targets[0].clone()
        };
        let end = |kv: &KvContext| {
            if mode == ForwardMode::Denoise { kv.token_count() } else { kv.reserved.start + kv.reserved.count }
        };
        let reads: Vec<_> = batch.sequences.iter().map(|(kv, _)| [Span { start: 0, count: end(kv) }]).collect();
        let sequences = batch.sequences.iter().zip(&reads).map(|((kv, tokens), reads)| KvSequence {
            kv: &kv.store,
            tokens: if mode == ForwardMode::Decode { 0 } else { *tokens },
            queries: out.map_or(0, |_| *tokens),
            writes: if mode == ForwardMode::Prefill { std::slice::from_ref(&kv.reserved) } else { &[] },
            reads,
        });
        let approximate = mode == ForwardMode::Denoise && context.wants_fp8(abi::FP8_ATTENTION);
        let out_scales = out.and_then(|out| out.scales.as_ref());
        let by_head = out.map(|out| out.values.reshape(self.queries.shape()));
        context.attend_stored(KvAttention {
            layer: *layer,
            new,
            sequences: &sequences.collect::<Vec<_>>(),
            queries: by_head.as_ref().map(|out| Queries { heads: &self.queries, out, out_scales, approximate }),
            ranges: batch.key_ranges.as_ref(),
            transform_keys: None,
            splitting: batch.sharding.as_ref().map(|sharding| Splitting::new(&sharding.splits)),
        })
    }
}
