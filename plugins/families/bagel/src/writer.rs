//! A reply: what it is fed, and when it ends.

use crate::memory::Memory;
use crate::{Bagel, trunk};
use rillet_nn::llm::{Chosen, Feed, LanguageModel, Sampling, TokenFeed, Transcript};
use rillet_sdk::{Context, Map, Result, Saved, Step};

pub struct Writer {
    pub transcript: Transcript,
    max_tokens: usize,
    marks: [u32; 2],
    /// Whether the reply has reached its limit, with a last token that no pass has taken.
    pub cut: bool,
    /// The outcome of a pass that no step has taken yet.
    pub chosen: Option<Chosen>,
}

impl Writer {
    /// None for a request that only paints.
    pub fn of(model: &Bagel, paints: bool, options: &Map) -> Result<Option<Self>> {
        let Some(writing) = (if paints { options.map("think") } else { Some(options) }) else { return Ok(None) };
        let transcript = Transcript::new(Sampling::read(options, model.config.vocabulary)?);
        let (max_tokens, marks) = (writing.need("max_tokens", Map::count)?, model.vocabulary()?.text_marks()?);
        Ok(Some(Self { transcript, max_tokens, marks, cut: false, chosen: None }))
    }

    pub fn save(&self) -> Result<Map> {
        Ok(self.transcript.save()?.with("cut", self.cut))
    }

    pub fn restore(&mut self, model: &Bagel, transcript: Saved) -> Result<()> {
        // In state without this entry, the token that reached the limit is no part of the reply.
        self.cut = transcript.0.flag("cut");
        self.transcript.restore(transcript, model.config.vocabulary, self.max_tokens)
    }

    pub fn reset(&mut self) {
        (self.transcript, self.cut, self.chosen) = (Transcript::new(self.transcript.sampling.clone()), false, None);
    }

    fn passes_left(&self) -> usize {
        self.max_tokens - self.transcript.tokens.len()
    }

    /// None until the reply has ended.
    pub fn finish_reason(&self) -> Option<&'static str> {
        let stopped = self.transcript.tokens.last() == Some(&self.marks[1]);
        if stopped { Some("stop") } else { (self.passes_left() == 0).then_some("length") }
    }

    pub fn is_done(&self) -> bool {
        self.finish_reason().is_some()
    }

    /// The token that the next pass takes.
    pub fn next(&self) -> u32 {
        self.transcript.tokens.last().copied().unwrap_or(self.marks[0])
    }

    /// What makes the rows so far a whole text block.
    pub fn closing(&self) -> Vec<u32> {
        match self.is_done() && !self.cut {
            _ if self.transcript.tokens.is_empty() => Vec::new(),
            true => vec![self.marks[1]],
            false => vec![self.next(), self.marks[1]],
        }
    }

    /// For the next token, and for what would then close the reply.
    pub fn check_room(&self, model: &Bagel, memory: &Memory) -> Result<()> {
        memory.check_room(model, 3)
    }

    /// One pass for the next token of each.
    pub fn predict(
        context: &Context,
        model: &Bagel,
        feed: &mut TokenFeed,
        replies: &mut [(&mut Self, &mut Memory)],
    ) -> Result<()> {
        replies.iter().try_for_each(|(writer, memory)| writer.check_room(model, memory))?;
        let (config, network) = (&model.config, model.network(context)?);
        let angles = config.rope.table(&replies.iter().map(|(_, memory)| [memory.position(); 3]).collect::<Vec<_>>());
        let feeds = replies.iter_mut().map(|(writer, memory)| Feed {
            token: writer.next(),
            draw: writer.transcript.draw(),
            rows_left: writer.passes_left().min(model.max_context - memory.rows()),
            wants_logits: Box::new(|_| writer.transcript.sampling.keep_logits),
            wants_hidden: false,
            past: &mut memory.past,
        });
        let speaker = LanguageModel {
            embedding: &network.embedding,
            layers: &|context, pass, x| {
                trunk::run(context, config, pass, &[(&network.expert, 0..x.shape()[0])], x, 0..config.layers)
            },
            norm: network.expert.norm(),
            head: &network.head,
        };
        let chosen = feed.run(context, &speaker, &mut feeds.collect::<Vec<_>>(), &angles)?;
        replies.iter_mut().zip(chosen).for_each(|((writer, _), chosen)| writer.chosen = Some(chosen));
        Ok(())
    }

    /// Takes the outcome of the pass.
    pub fn advance(&mut self, model: &Bagel, memory: &mut Memory) -> Result<Step> {
        let (chosen, fed) = (self.chosen.take().expect("a pass has run"), self.next());
        let stops = chosen.choice.token == self.marks[1];
        let bytes = if stops { Vec::new() } else { model.vocabulary()?.tokenizer.decode(chosen.choice.token)? };
        let step = self.transcript.push(&chosen, &bytes, stops || self.passes_left() == 1)?;
        memory.commit(&[fed.into()], &[memory.position()]);
        self.cut = step.done && !stops;
        Ok(step)
    }
}
