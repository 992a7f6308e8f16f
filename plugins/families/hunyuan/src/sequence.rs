//! The token sequence, with its positions and its spans. Each piece of the template is encoded on its own.

use crate::Hunyuan;
use crate::conversation::{Conversation, Piece, Role};
use crate::reference::{Layout, Reference};
use crate::sizes::Resolution;
use crate::vocabulary::Vocabulary;
use rillet_nn::llm::{ControlTokens, token_of};
use rillet_sdk::{Result, ensure};
use std::ops::Range;
use std::sync::Arc;

/// y and x.
pub type Position = [usize; 2];

#[derive(Clone)]
pub struct Sequence<'a> {
    model: &'a Hunyuan,
    vocabulary: &'a Vocabulary,
    pub labels: Vec<u64>,
    pub positions: Vec<Position>,
    /// The rows that all see one another.
    pub spans: Vec<Range<usize>>,
    /// Each with the row of its `<timestep>`.
    pub references: Vec<(usize, Arc<Reference>)>,
    /// The rows that guidance replaces.
    conditions: Vec<Range<usize>>,
    drop_think: bool,
}

/// What a text stage wrote lacks its opening tag.
fn repaired(text: &str) -> String {
    let opened = text.starts_with("<think>") || text.starts_with("<recaption>");
    let closed = ["think", "recaption"].into_iter().find(|tag| !opened && text.contains(&format!("</{tag}>")));
    closed.map_or(text.to_owned(), |tag| format!("<{tag}>{text}"))
}

/// What is before a pair of tags, within it and after it.
fn around<'a>(text: &'a str, tag: &str) -> Option<[&'a str; 3]> {
    let (before, rest) = text.split_once(&format!("<{tag}>"))?;
    rest.split_once(&format!("</{tag}>")).map(|(inside, after)| [before, inside, after])
}

impl<'a> Sequence<'a> {
    /// It goes on from rows that have been computed; with none, from the start token.
    pub fn after(model: &'a Hunyuan, labels: &[u64]) -> Result<Self> {
        let (vocabulary, (positions, spans, references, conditions)) = (model.vocabulary()?, Default::default());
        let mut sequence =
            Self { model, vocabulary, labels: Vec::new(), positions, spans, references, conditions, drop_think: false };
        sequence.push(labels.iter().copied().chain(labels.is_empty().then_some(vocabulary.start.into())))?;
        Ok(sequence)
    }

    /// Up to where the assistant has given its reasoning, if any.
    pub fn new(
        model: &'a Hunyuan,
        Conversation { system, pieces, drop_think, control }: &Conversation,
        cot_text: &str,
    ) -> Result<Self> {
        let mut sequence = Self { drop_think: *drop_think, ..Self::after(model, &[])? };
        if !system.is_empty() {
            sequence.text(system, ControlTokens::Allowed).and_then(|()| sequence.template("\n\n"))?;
        }
        for turn in pieces.chunk_by(|a, b| a.0 == b.0) {
            sequence.template(if turn[0].0 == Role::User { "User: " } else { "Assistant: " })?;
            turn.iter().try_for_each(|(role, piece)| sequence.piece(*role, piece, *control))?;
            sequence.template("\n\n")?;
        }
        sequence.template("Assistant: ")?;
        sequence.reasoning(&repaired(cot_text)).map(|()| sequence)
    }

    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    fn push<Label: Into<u64>>(&mut self, labels: impl IntoIterator<Item = Label>) -> Result<()> {
        self.labels.extend(labels.into_iter().map(Into::into));
        let (rows, limit) = (self.rows(), self.model.config.max_positions);
        ensure!(
            rows <= limit,
            InvalidArgument,
            "the request needs {rows} tokens or more; the model's limit is {limit} (`max_context`)"
        );
        self.positions.extend((self.positions.len()..rows).map(|row| [row; 2]));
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
        let start = self.rows();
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
    pub fn piece(&mut self, role: Role, piece: &Piece, control: ControlTokens) -> Result<()> {
        match piece {
            Piece::Text(text) if role == Role::User => self.condition(text, control),
            Piece::Text(text) => self.reasoning(&repaired(text)),
            Piece::Picture(layout, content) => self.reference(*layout, content.as_ref()),
        }
    }

    /// A run of `<img>`, the first of which lie on a grid.
    fn points(&mut self, count: usize, [height, width]: [usize; 2]) -> Result<()> {
        let (start, area) = (self.rows(), height * width);
        self.push(std::iter::repeat_n(self.vocabulary.point, count))?;
        for (index, position) in self.positions[start..start + area].iter_mut().enumerate() {
            *position = [start + (area - height) / 2 + index / width, start + (area - width) / 2 + index % width];
        }
        Ok(())
    }

    /// A block up to the end of its latent. Gives the row of its `<timestep>`.
    fn latent(&mut self, resolution: Resolution, scalars: &[u32]) -> Result<usize> {
        let (Vocabulary { image, size, ratios, .. }, grid) =
            (self.vocabulary, resolution.grid(self.model.config.vae.space.downsample));
        self.push([image[0], *size, ratios[resolution.row]])?;
        let start = self.rows();
        self.push(scalars.iter().copied())?;
        self.points(grid[0] * grid[1], grid).map(|()| start)
    }

    fn reference(&mut self, layout: Layout, content: Option<&Arc<Reference>>) -> Result<()> {
        let start = self.latent(layout.resolution, &self.vocabulary.scalars[..1])?;
        self.push([self.vocabulary.separator])?;
        self.points(self.model.config.vision.rows, layout.patches)?;
        let span = start + 1..self.rows();
        if let Some(reference) = content {
            for (row, label) in self.labels.iter_mut().enumerate().skip(start) {
                *label = reference.fingerprint.label(
                    row - start,
                    token_of(*label),
                    span.contains(&row) && row + 1 < span.end,
                );
            }
            self.references.push((start, reference.clone()));
        }
        self.spans.push(span);
        self.push([self.vocabulary.image[1]])
    }

    /// Ends with the picture to make. Gives the rows that a step computes; those before them are the prefix.
    pub fn target(&mut self, resolution: Resolution) -> Result<Range<usize>> {
        let Vocabulary { scalars, image, .. } = self.vocabulary;
        self.template("<answer>")?;
        let active = self.latent(resolution, scalars)?..self.rows();
        self.spans.push(active.start + scalars.len()..active.end);
        self.push([image[1]])?;
        self.template("</answer>").and_then(|()| self.template("\n\n")).map(|()| active)
    }

    /// Ends with what starts the model on a `bot_task`.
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
        self.conditions.iter().for_each(|rows| labels[rows.clone()].fill(self.vocabulary.unconditional.into()));
        labels
    }

    /// How many keys a row sees.
    pub fn horizon(&self, row: usize) -> usize {
        self.spans.iter().find(|span| span.contains(&row)).map_or(row + 1, |span| span.end)
    }
}
