//! Autoregressive decoding: one forward pass gives each of several sequences its next token. All that changes between
//! tokens goes through fixed buffers, so the pass is one CUDA graph.

use super::{Embedding, ForwardBatch, ForwardMode, KvContext};
use crate::{Choice, Draw, GEMV_ROWS, Linear, Norm, QkNormRope, Streamable, TokenSampler, indices};
use rillet_sdk::{Context, Dtype, Graphs, Result, Tensor};

/// The i32 words that are uploaded for each sequence: its slots, its sampling settings, its range of keys and its
/// token.
const SECTIONS: [usize; 4] = [4, Draw::WORDS, 2, 1];
/// KV slots are reserved this many at a time. A graph is recorded again when they are used up.
const RESERVED_TOKENS: usize = 1024;

/// The parts of a model that decoding runs.
pub struct LanguageModel<'a> {
    /// The token embeddings.
    pub embedding: &'a Embedding,
    /// Runs every layer on the hidden states, in place.
    pub layers: &'a dyn Fn(&Context, &ForwardBatch, &Tensor) -> Result<()>,
    /// The norm after the last layer.
    pub norm: Norm<'a>,
    /// The LM head, which must give f32 logits.
    pub head: &'a Streamable<Linear>,
    /// Each token's group, for [`Draw::banned_groups`]. It may be empty.
    pub token_groups: &'a [u8],
}

/// One sequence's input to a decoding step.
pub struct DecodeInput<'a> {
    /// The sequence so far. The step writes `token`'s key and value to its next slot, which the caller then commits.
    pub kv: &'a mut KvContext,
    /// The latest token, which is not yet in `kv`.
    pub token: u32,
    /// How to sample the next token.
    pub draw: Draw,
    /// The most tokens that the sequence may still add, which limits the KV memory that is reserved.
    pub tokens_left: usize,
    /// Whether to copy the logits to the host.
    pub wants_logits: bool,
    /// Whether to copy the final hidden state to the host.
    pub wants_hidden: bool,
}

/// One sequence's result of a decoding step.
pub struct DecodeOutput {
    /// The sampled token and its log-probability.
    pub choice: Choice,
    /// Empty unless [`DecodeInput::wants_logits`].
    pub logits: Vec<f32>,
    /// The LM head's input. Empty unless [`DecodeInput::wants_hidden`].
    pub hidden: Vec<f32>,
}

/// The device buffers and CUDA graphs of decoding, which are made at first use. One can serve a whole batch. It
/// belongs to one sampler, since a graph runs only on the context that recorded it.
#[derive(Default)]
pub struct TokenDecoder {
    buffers: Option<Buffers>,
    /// How many of the first ids can be sampled, if not all.
    candidates: Option<usize>,
}

struct Buffers {
    numbers: Tensor,
    rope: Tensor,
    hidden: Tensor,
    logits: Tensor,
    sampler: TokenSampler,
    /// Keyed by the generation of each sequence's KV store, which changes when its memory does.
    graphs: Graphs<Vec<u64>>,
}

/// The most text tokens of different requests that go through a layer at once. In 8 bits a larger batch would be
/// quantised, and a request's result would then depend on its batch.
pub fn max_batched_tokens(context: &Context) -> usize {
    if context.linear_quantization().is_some() { GEMV_ROWS } else { QkNormRope::MAX_TARGETS }
}

impl Buffers {
    fn new(
        context: &Context,
        batch_size: usize,
        [vocabulary, width]: [usize; 2],
        head_size: usize,
        token_groups: &[u8],
    ) -> Result<Self> {
        Ok(Self {
            numbers: context.owned(Dtype::I32, &[batch_size * SECTIONS.iter().sum::<usize>()])?,
            rope: context.owned(Dtype::F32, &[batch_size, head_size])?,
            hidden: context.owned(context.dtype(), &[batch_size, width])?,
            logits: context.owned(Dtype::F32, &[batch_size, vocabulary])?,
            sampler: TokenSampler::new(context, batch_size, vocabulary, token_groups)?,
            graphs: Graphs::default(),
        })
    }

    /// Uploads the step's integers in one copy, and gives a view of each of the [`SECTIONS`].
    fn upload(&self, context: &Context, embedding: &Embedding, inputs: &[DecodeInput]) -> Result<[Tensor; 4]> {
        let (count, mut sections) = (inputs.len(), SECTIONS.map(|_| Vec::new()));
        for (index, DecodeInput { kv, token, draw, .. }) in inputs.iter().enumerate() {
            sections[0].extend([index, index, kv.token_count() - kv.reserved.start, index].map(|number| number as i32));
            sections[1].extend(draw.words());
            sections[2].extend([0, kv.token_count() as i32 + 1]);
            sections[3].push(embedding.local_index(*token));
        }
        let length = count * SECTIONS.iter().sum::<usize>();
        context.copy(&indices(sections.concat(), &[length]), &self.numbers.slice(0, 0..length))?;
        Ok(std::array::from_fn(|which| {
            let start = count * SECTIONS[..which].iter().sum::<usize>();
            self.numbers.slice(0, start..start + count * SECTIONS[which]).reshape(&[count, SECTIONS[which]])
        }))
    }

    /// Embeds, runs the layers and samples, for at most [`max_batched_tokens`] sequences.
    ///
    /// # Safety
    /// As for [`TokenDecoder::run`].
    unsafe fn run(
        &mut self,
        context: &Context,
        language_model: &LanguageModel,
        inputs: &mut [DecodeInput],
        rope: &Tensor,
    ) -> Result<Vec<DecodeOutput>> {
        let reserve = |DecodeInput { kv, tokens_left, .. }: &mut DecodeInput| {
            if !kv.has_free_slot() {
                kv.reserve(context, RESERVED_TOKENS.min(*tokens_left))?;
            }
            kv.store.reserve(context, kv.reserved)
        };
        let (count, generations) = (inputs.len(), inputs.iter_mut().map(reserve).collect::<Result<_>>()?);
        let [slots, draws, key_ranges, ids] = self.upload(context, language_model.embedding, inputs)?;
        context.copy(rope, &self.rope.slice(0, 0..count))?;
        let sequences = inputs.iter().map(|input| (&*input.kv, 1)).collect();
        let batch = ForwardBatch {
            slots,
            rope: self.rope.clone(),
            key_ranges: Some(key_ranges),
            mode: ForwardMode::Decode,
            sequences,
            sharding: None,
        };
        let [hidden, logits] = [&self.hidden, &self.logits].map(|all| all.slice(0, 0..count));
        let forward = |context: &Context| {
            let x = context.activations(hidden.shape())?;
            language_model.embedding.look_up(context, &ids.at(1, 0), &x)?;
            (language_model.layers)(context, &batch, &x)?;
            language_model.norm.apply(context, &x, &hidden)?;
            let (head, candidates) = (language_model.head.get(context)?, logits.shape()[1]);
            if candidates == language_model.embedding.shape[0] {
                head.apply_into(context, &hidden, &logits)?;
            } else {
                context.copy(&head.apply(context, &hidden)?.slice(1, 0..candidates), &logits)?;
            }
            self.sampler.sample(context, &logits, &draws)
        };
        // SAFETY: the key gives the batch's size and each KV store's memory, the other buffers are this value's own,
        // and the caller keeps the weights in place.
        unsafe { self.graphs.run(context, generations, &forward) }?;
        let choices = self.sampler.choices(context, count)?;
        let decoded = |(index, (input, choice)): (usize, (&DecodeInput, Choice))| {
            let download = |is_wanted: bool, rows: &Tensor| match is_wanted {
                true => context.to_host(&rows.at(0, index), Dtype::F32).map(|row| row.to_vec()),
                false => Ok(Vec::new()),
            };
            let (logits, hidden) = (download(input.wants_logits, &logits)?, download(input.wants_hidden, &hidden)?);
            Ok(DecodeOutput { choice, logits, hidden })
        };
        inputs.iter().zip(choices).enumerate().map(decoded).collect()
    }
}

impl TokenDecoder {
    /// A decoder whose logits cover only the ids below `candidates`, for a model whose head is wider than its tokenizer.
    pub fn among_first(candidates: usize) -> Self {
        Self { buffers: None, candidates: Some(candidates) }
    }

    /// Gives each sequence its next token. `rope` is a host [`Rope::table`](super::Rope::table) with a row for each
    /// input. It waits for the device, since a step must say whether the reply has ended.
    ///
    /// # Safety
    /// A recorded graph is replayed in place of `language_model`. So every call on one decoder must give the same
    /// model, whose `layers` do the same work each time, and whose weights stay in place for as long as the inputs' KV
    /// contexts live.
    pub unsafe fn run(
        &mut self,
        context: &Context,
        language_model: &LanguageModel,
        inputs: &mut [DecodeInput],
        rope: &Tensor,
    ) -> Result<Vec<DecodeOutput>> {
        let (_range, mut decoded) = (context.trace(c"token"), Vec::new());
        let [vocabulary, width] = language_model.embedding.shape;
        for inputs in inputs.chunks_mut(max_batched_tokens(context)) {
            let buffers = match self.buffers.take().filter(|buffers| buffers.logits.shape()[0] >= inputs.len()) {
                Some(buffers) => buffers,
                None => Buffers::new(
                    context,
                    inputs.len().next_power_of_two(),
                    [vocabulary.min(self.candidates.unwrap_or(vocabulary)), width],
                    rope.shape()[1],
                    language_model.token_groups,
                )?,
            };
            let rope = rope.slice(0, decoded.len()..decoded.len() + inputs.len());
            // SAFETY: the caller makes the same promise.
            decoded.extend(unsafe { self.buffers.insert(buffers).run(context, language_model, inputs, &rope) }?);
        }
        Ok(decoded)
    }

    /// The number of CUDA graphs that are recorded now.
    pub fn graphs_recorded(&self) -> usize {
        self.buffers.as_ref().map_or(0, |buffers| buffers.graphs.recorded())
    }
}
