//! The token sequence, with its RoPE positions and its attention mask. Each part of the template is tokenised on its
//! own.

use crate::Hunyuan;
use crate::conversation::{Conversation, Role, Segment};
use crate::reference::{Layout, Reference};
use crate::sizes::Resolution;
use crate::vocabulary::Vocabulary;
use rillet_nn::llm::{ControlTokens, token_of};
use rillet_sdk::{Result, ensure};
use std::ops::Range;
use std::sync::Arc;

/// A token's 2D RoPE position: y and x.
pub type Position = [usize; 2];

#[derive(Clone)]
pub struct Sequence<'a> {
    model: &'a Hunyuan,
    vocabulary: &'a Vocabulary,
    pub labels: Vec<u64>,
    pub positions: Vec<Position>,
    /// The images' tokens, which attend to one another in both directions. All else is causal.
    pub spans: Vec<Range<usize>>,
    /// Each reference image, with the index of its `<timestep>` token.
    pub references: Vec<(usize, Arc<Reference>)>,
    /// The tokens that the unconditional branch replaces with `<cfg>`.
    conditions: Vec<Range<usize>>,
    drop_think: bool,
}

/// Adds the opening tag that generated reasoning lacks.
fn repaired(text: &str) -> String {
    let opened = text.starts_with("<think>") || text.starts_with("<recaption>");
    let closed = ["think", "recaption"].into_iter().find(|tag| !opened && text.contains(&format!("</{tag}>")));
    closed.map_or(text.to_owned(), |tag| format!("<{tag}>{text}"))
}

/// The text before a pair of tags, between them and after them.
fn around<'a>(text: &'a str, tag: &str) -> Option<[&'a str; 3]> {
    let (before, rest) = text.split_once(&format!("<{tag}>"))?;
    rest.split_once(&format!("</{tag}>")).map(|(inside, after)| [before, inside, after])
}

impl<'a> Sequence<'a> {
    /// A sequence that goes on from these labels; with none, from the start token.
    pub fn after(model: &'a Hunyuan, labels: &[u64]) -> Result<Self> {
        let (vocabulary, (positions, spans, references, conditions)) = (model.vocabulary()?, Default::default());
        let mut sequence =
            Self { model, vocabulary, labels: Vec::new(), positions, spans, references, conditions, drop_think: false };
        sequence.push(labels.iter().copied().chain(labels.is_empty().then_some(vocabulary.start.into())))?;
        Ok(sequence)
    }

    /// The conversation, up to the end of any reasoning by the assistant.
    pub fn new(
        model: &'a Hunyuan,
        Conversation { system, segments, drop_think, control }: &Conversation,
        cot_text: &str,
    ) -> Result<Self> {
        let mut sequence = Self { drop_think: *drop_think, ..Self::after(model, &[])? };
        if !system.is_empty() {
            sequence.text(system, ControlTokens::Allowed).and_then(|()| sequence.template("\n\n"))?;
        }
        for turn in segments.chunk_by(|a, b| a.0 == b.0) {
            sequence.template(if turn[0].0 == Role::User { "User: " } else { "Assistant: " })?;
            turn.iter().try_for_each(|(role, segment)| sequence.segment(*role, segment, *control))?;
            sequence.template("\n\n")?;
        }
        sequence.template("Assistant: ")?;
        sequence.reasoning(&repaired(cot_text)).map(|()| sequence)
    }

    pub fn token_count(&self) -> usize {
        self.labels.len()
    }

    fn push<Label: Into<u64>>(&mut self, labels: impl IntoIterator<Item = Label>) -> Result<()> {
        self.labels.extend(labels.into_iter().map(Into::into));
        let (tokens, limit) = (self.token_count(), self.model.config.max_positions);
        ensure!(
            tokens <= limit,
            InvalidArgument,
            "the request needs {tokens} tokens or more; the model's limit is {limit} (`max_context`)"
        );
        self.positions.extend((self.positions.len()..tokens).map(|index| [index; 2]));
        Ok(())
    }

    fn text(&mut self, text: &str, control: ControlTokens) -> Result<()> {
        self.push(self.vocabulary.encode(text, control)?)
    }

    /// Words that only the template `instruct` has.
    fn template(&mut self, text: &str) -> Result<()> {
        if self.model.config.instruct { self.text(text, ControlTokens::Allowed) } else { Ok(()) }
    }

    fn condition(&mut self, text: &str, control: ControlTokens) -> Result<()> {
        let start = self.token_count();
        self.text(text, control).map(|()| self.conditions.push(start..self.labels.len()))
    }

    fn reasoning(&mut self, mut text: &str) -> Result<()> {
        for (tag, [open, close]) in [("think", self.vocabulary.think), ("recaption", self.vocabulary.recaption)] {
            while let Some([before, inside, after]) = around(text, tag) {
                self.reasoning(before)?;
                if !(self.drop_think && tag == "think") {
                    self.push([open])
                        .and_then(|()| self.condition(inside, ControlTokens::Allowed))
                        .and_then(|()| self.push([close]))?;
                }
                text = after;
            }
        }
        self.condition(text, ControlTokens::Allowed)
    }

    /// `control` is for a user's text.
    pub fn segment(&mut self, role: Role, segment: &Segment, control: ControlTokens) -> Result<()> {
        match segment {
            Segment::Text(text) if role == Role::User => self.condition(text, control),
            Segment::Text(text) => self.reasoning(&repaired(text)),
            Segment::Image(layout, content) => self.reference(*layout, content.as_ref()),
        }
    }

    /// A run of `<img>`, the first of which lie on a grid.
    fn points(&mut self, count: usize, [height, width]: [usize; 2]) -> Result<()> {
        let (start, area) = (self.token_count(), height * width);
        self.push(std::iter::repeat_n(self.vocabulary.point, count))?;
        for (index, position) in self.positions[start..start + area].iter_mut().enumerate() {
            *position = [start + (area - height) / 2 + index / width, start + (area - width) / 2 + index % width];
        }
        Ok(())
    }

    /// Appends an image's header and its latent tokens. Gives the index of its `<timestep>` token.
    fn latent(&mut self, resolution: Resolution, scalars: &[u32]) -> Result<usize> {
        let (Vocabulary { image, size, ratios, .. }, grid) =
            (self.vocabulary, resolution.grid(self.model.config.vae.space.downsample));
        self.push([image[0], *size, ratios[resolution.row]])?;
        let start = self.token_count();
        self.push(scalars.iter().copied())?;
        self.points(grid[0] * grid[1], grid).map(|()| start)
    }

    fn reference(&mut self, layout: Layout, content: Option<&Arc<Reference>>) -> Result<()> {
        let start = self.latent(layout.resolution, &self.vocabulary.scalars[..1])?;
        self.push([self.vocabulary.separator])?;
        self.points(self.model.config.vision.tokens, layout.patches)?;
        let span = start + 1..self.token_count();
        if let Some(reference) = content {
            for (index, label) in self.labels.iter_mut().enumerate().skip(start) {
                *label = reference.fingerprint.label(
                    index - start,
                    token_of(*label),
                    span.contains(&index) && index + 1 < span.end,
                );
            }
            self.references.push((start, reference.clone()));
        }
        self.spans.push(span);
        self.push([self.vocabulary.image[1]])
    }

    /// Appends the image to generate. Gives the tokens that a denoising step computes; those before them are the
    /// prefix.
    pub fn target(&mut self, resolution: Resolution) -> Result<Range<usize>> {
        let Vocabulary { scalars, image, .. } = self.vocabulary;
        self.template("<answer>")?;
        let active = self.latent(resolution, scalars)?..self.token_count();
        self.spans.push(active.start + scalars.len()..active.end);
        self.push([image[1]])?;
        self.template("</answer>").and_then(|()| self.template("\n\n")).map(|()| active)
    }

    /// Appends the tokens that start the model on a `bot_task`.
    pub fn opening(&mut self, task: &str) -> Result<()> {
        let Vocabulary { think, recaption, image, size, .. } = self.vocabulary;
        match task {
            "think" | "think_recaption" => self.push([think[0]]),
            "recaption" => self.push([recaption[0]]),
            "img_ratio" => self.template("<answer>").and_then(|()| self.push([image[0], *size])),
            _ => Ok(()),
        }
    }

    /// The labels of the branch that guidance compares with.
    pub fn unconditional(&self) -> Vec<u64> {
        let mut labels = self.labels.clone();
        self.conditions.iter().for_each(|tokens| labels[tokens.clone()].fill(self.vocabulary.unconditional.into()));
        labels
    }

    /// How many keys the token at this index attends to.
    pub fn visible_keys(&self, index: usize) -> usize {
        self.spans.iter().find(|span| span.contains(&index)).map_or(index + 1, |span| span.end)
    }
}
