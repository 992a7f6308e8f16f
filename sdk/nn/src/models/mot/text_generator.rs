//! Generating a reply or a thought, a token at a time.

use super::{MotModel, forward};
use crate::llm::{DecodeInput, DecodeOutput, KvContext, LanguageModel, Sampling, TokenDecoder, Transcript};
use rillet_sdk::{Context, Map, Result, Saved, Step};

/// A reply in the making, and the context that it follows.
pub struct Reply<'a> {
    /// The reply so far.
    pub generator: &'a mut TextGenerator,
    /// The context, which lacks the generator's [`TextGenerator::next`] token.
    pub kv: &'a mut KvContext,
    /// That token's RoPE position.
    pub position: usize,
}

/// The state of one reply.
pub struct TextGenerator {
    /// The tokens so far, and their text.
    pub transcript: Transcript,
    max_tokens: usize,
    /// The token that the first pass takes, and the one that ends a reply.
    delimiters: [u32; 2],
    /// Whether the reply reached `max_tokens`, so that its last token is not in the context.
    pub truncated: bool,
    /// The result of a forward pass that no step has taken yet.
    pub decoded: Option<DecodeOutput>,
}

impl TextGenerator {
    /// `delimiters` are the token that the first pass takes, and the one that ends the reply.
    pub fn new(sampling: Sampling, max_tokens: usize, delimiters: [u32; 2]) -> Self {
        Self { transcript: Transcript::new(sampling), max_tokens, delimiters, truncated: false, decoded: None }
    }

    /// The state that [`Self::restore`] takes.
    pub fn save(&self) -> Result<Map> {
        Ok(self.transcript.save()?.with("cut", self.truncated))
    }

    /// Takes saved state, whose logits are this wide.
    pub fn restore(&mut self, vocabulary: usize, transcript: Saved) -> Result<()> {
        // In state without this entry, the token that reached the limit is no part of the reply.
        self.truncated = transcript.0.flag("cut");
        self.transcript.restore(transcript, vocabulary, self.max_tokens)
    }

    /// Goes back to an empty reply.
    pub fn reset(&mut self) {
        (self.transcript, self.truncated, self.decoded) =
            (Transcript::new(self.transcript.sampling.clone()), false, None);
    }

    fn tokens_left(&self) -> usize {
        self.max_tokens - self.transcript.tokens.len()
    }

    /// None until the reply has ended.
    pub fn finish_reason(&self) -> Option<&'static str> {
        let stopped = self.transcript.tokens.last() == Some(&self.delimiters[1]);
        if stopped { Some("stop") } else { (self.tokens_left() == 0).then_some("length") }
    }

    /// Whether the reply has ended.
    pub fn is_done(&self) -> bool {
        self.finish_reason().is_some()
    }

    /// The token that the next pass takes.
    pub fn next(&self) -> u32 {
        self.transcript.tokens.last().copied().unwrap_or(self.delimiters[0])
    }

    /// The tokens that would close the context's unfinished text.
    pub fn closing(&self) -> Vec<u32> {
        match self.is_done() && !self.truncated {
            _ if self.transcript.tokens.is_empty() => Vec::new(),
            true => vec![self.delimiters[1]],
            false => vec![self.next(), self.delimiters[1]],
        }
    }

    /// Checks that the context can take the next token, and what would then close the reply.
    pub fn check_capacity(model: &dyn MotModel, kv: &KvContext) -> Result<()> {
        model.check_capacity(kv.token_count(), 3)
    }

    /// One forward pass for the next token of each reply.
    ///
    /// # Safety
    /// Every call with one `token_decoder` gives the same model, whose network stays in place for as long as the replies' KV
    /// contexts live.
    pub unsafe fn predict(
        context: &Context,
        model: &dyn MotModel,
        token_decoder: &mut TokenDecoder,
        replies: &mut [Reply],
    ) -> Result<()> {
        replies.iter().try_for_each(|reply| Self::check_capacity(model, reply.kv))?;
        let (config, network) = (model.llm(), model.network(context)?);
        let rope = config.rope.table(&replies.iter().map(|reply| [reply.position; 3]).collect::<Vec<_>>());
        let inputs = replies.iter_mut().map(|Reply { generator, kv, .. }| DecodeInput {
            token: generator.next(),
            draw: generator.transcript.draw(),
            tokens_left: generator.tokens_left().min(model.max_context() - kv.token_count()),
            wants_logits: generator.transcript.sampling.keep_logits,
            wants_hidden: false,
            kv,
        });
        let language_model = LanguageModel {
            embedding: &network.embedding,
            layers: &|context, batch, x| {
                forward(context, config, batch, &[(&network.expert, 0..x.shape()[0])], x, 0..config.layers)
            },
            norm: network.expert.norm(),
            head: &network.head,
            token_groups: &[],
        };
        // SAFETY: the caller makes the same promise.
        let decoded = unsafe { token_decoder.run(context, &language_model, &mut inputs.collect::<Vec<_>>(), &rope) }?;
        replies.iter_mut().zip(decoded).for_each(|(reply, decoded)| reply.generator.decoded = Some(decoded));
        Ok(())
    }

    /// Adds the token that `predict` decoded to the reply, and the token that it was given to the context.
    pub fn advance(&mut self, model: &dyn MotModel, kv: &mut KvContext) -> Result<Step> {
        let (decoded, fed) = (self.decoded.take().expect("a pass has run"), self.next());
        let stops = decoded.choice.token == self.delimiters[1];
        let bytes = if stops { Vec::new() } else { model.vocabulary()?.tokenizer.decode(decoded.choice.token)? };
        let step = self.transcript.push(&decoded, &bytes, stops || self.tokens_left() == 1)?;
        kv.commit([fed.into()]);
        self.truncated = step.done && !stops;
        Ok(step)
    }
}
