//! Generating a reply or a thought, a token at a time.

use crate::Bagel;
use crate::cached_context::CachedContext;
use rillet_nn::llm::{DecodeInput, DecodeOutput, LanguageModel, Sampling, TokenDecoder, Transcript};
use rillet_nn::mot;
use rillet_sdk::{Context, Map, Result, Saved, Step};

pub struct TextGenerator {
    pub transcript: Transcript,
    max_tokens: usize,
    delimiters: [u32; 2],
    /// Whether the reply reached `max_tokens`, so that its last token is not in the context.
    pub truncated: bool,
    /// The result of a forward pass that no step has taken yet.
    pub decoded: Option<DecodeOutput>,
}

impl TextGenerator {
    /// None for an image request without `think`.
    pub fn of(model: &Bagel, generates_image: bool, options: &Map) -> Result<Option<Self>> {
        let Some(writing) = (if generates_image { options.map("think") } else { Some(options) }) else {
            return Ok(None);
        };
        let transcript = Transcript::new(Sampling::read(options, model.config.llm.vocabulary)?);
        let (max_tokens, delimiters) =
            (writing.need("max_tokens", Map::count)?, model.vocabulary()?.text_delimiters()?);
        Ok(Some(Self { transcript, max_tokens, delimiters, truncated: false, decoded: None }))
    }

    pub fn save(&self) -> Result<Map> {
        Ok(self.transcript.save()?.with("cut", self.truncated))
    }

    pub fn restore(&mut self, model: &Bagel, transcript: Saved) -> Result<()> {
        // In state without this entry, the token that reached the limit is no part of the reply.
        self.truncated = transcript.0.flag("cut");
        self.transcript.restore(transcript, model.config.llm.vocabulary, self.max_tokens)
    }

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
    pub fn check_capacity(&self, model: &Bagel, cached: &CachedContext) -> Result<()> {
        cached.check_capacity(model, 3)
    }

    /// One forward pass for the next token of each reply.
    pub fn predict(
        context: &Context,
        model: &Bagel,
        token_decoder: &mut TokenDecoder,
        replies: &mut [(&mut Self, &mut CachedContext)],
    ) -> Result<()> {
        replies.iter().try_for_each(|(generator, cached)| generator.check_capacity(model, cached))?;
        let (config, network) = (&model.config, model.network(context)?);
        let rope = config.llm.rope.table(&replies.iter().map(|(_, cached)| [cached.position(); 3]).collect::<Vec<_>>());
        let inputs = replies.iter_mut().map(|(generator, cached)| DecodeInput {
            token: generator.next(),
            draw: generator.transcript.draw(),
            tokens_left: generator.tokens_left().min(model.max_context - cached.token_count()),
            wants_logits: Box::new(|_| generator.transcript.sampling.keep_logits),
            wants_hidden: false,
            kv: &mut cached.kv,
        });
        let language_model = LanguageModel {
            embedding: &network.embedding,
            layers: &|context, batch, x| {
                mot::forward(
                    context,
                    &config.llm,
                    batch,
                    &[(&network.expert, 0..x.shape()[0])],
                    x,
                    0..config.llm.layers,
                )
            },
            norm: network.expert.norm(),
            head: &network.head,
        };
        // SAFETY: the decoder belongs to a sampler of this model, which holds the network for as long as it lives.
        let decoded = unsafe { token_decoder.run(context, &language_model, &mut inputs.collect::<Vec<_>>(), &rope) }?;
        replies.iter_mut().zip(decoded).for_each(|((generator, _), decoded)| generator.decoded = Some(decoded));
        Ok(())
    }

    /// Adds the token that `predict` decoded to the reply.
    pub fn advance(&mut self, model: &Bagel, cached: &mut CachedContext) -> Result<Step> {
        let (decoded, fed) = (self.decoded.take().expect("a pass has run"), self.next());
        let stops = decoded.choice.token == self.delimiters[1];
        let bytes = if stops { Vec::new() } else { model.vocabulary()?.tokenizer.decode(decoded.choice.token)? };
        let step = self.transcript.push(&decoded, &bytes, stops || self.tokens_left() == 1)?;
        cached.commit(&[fed.into()], &[cached.position()]);
        self.truncated = step.done && !stops;
        Ok(step)
    }
}
