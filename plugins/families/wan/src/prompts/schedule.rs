//! The prompt of each block, and which blocks start a shot.

use crate::inputs::{self, POSITIVE};
use crate::network::Config;
use rillet_nn::umt5::Umt5;
use rillet_sdk::{Context, Map, Result, Saved, Tensor, Value, error, plain};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub enum Prompt {
    Text(Arc<str>),
    /// The encoder's output, or a mix of several.
    Embeddings(Tensor),
}

impl PartialEq for Prompt {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(one), Self::Text(other)) => one == other,
            (Self::Embeddings(one), Self::Embeddings(other)) => one.data() == other.data(),
            _ => false,
        }
    }
}

impl Eq for Prompt {}

impl Hash for Prompt {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Text(text) => text.hash(state),
            Self::Embeddings(embeddings) => embeddings.data().hash(state),
        }
    }
}

impl Prompt {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// The distinct prompts of a saved state, which refers to them by number. Embeddings that several blocks share are so
/// stored once, and still compare equal after a restore.
#[derive(Default)]
pub struct SavedPrompts {
    listed: Vec<Prompt>,
    /// Each prompt's index in `listed`, while saving.
    numbers: HashMap<Prompt, usize>,
}

impl SavedPrompts {
    pub fn number_of(&mut self, prompt: &Prompt) -> usize {
        *self.numbers.entry(prompt.clone()).or_insert_with(|| {
            self.listed.push(prompt.clone());
            self.listed.len() - 1
        })
    }

    pub fn at(&self, number: usize) -> Result<Prompt> {
        self.listed.get(number).cloned().ok_or_else(|| error!(BadFile, "there is no prompt {number}"))
    }

    /// The prompt whose number is in the entry `name` of `state`, if that is set.
    pub fn named(&self, state: Saved, name: &str) -> Result<Option<Prompt>> {
        state.plain::<Option<usize>>(name)?.map(|number| self.at(number)).transpose()
    }

    pub fn save(self) -> Value {
        let as_options = |prompt| match prompt {
            Prompt::Text(text) => Map::new().with(POSITIVE[0], &*text),
            Prompt::Embeddings(embeddings) => Map::new().with(POSITIVE[1], embeddings),
        };
        self.listed.into_iter().map(as_options).collect::<Vec<_>>().into()
    }

    pub fn restore(context: &Context, config: &Config, saved: &[Saved]) -> Result<Self> {
        let read = |saved: &Saved| {
            inputs::prompt(context, saved.0, config, POSITIVE)?.ok_or_else(|| error!(BadFile, "a prompt is empty"))
        };
        Ok(Self { listed: saved.iter().map(read).collect::<Result<_>>()?, ..Self::default() })
    }
}

/// A block's prompt, and whether the block starts a new shot.
#[derive(Clone)]
pub struct BlockPrompt {
    pub prompt: Prompt,
    pub cut: bool,
}

/// The prompts of consecutive blocks from `first_block` on. The last one applies to every later block, and is never a
/// cut.
#[derive(Clone)]
pub struct PromptSchedule {
    first_block: usize,
    /// Shared, since each block keeps a copy for a restart.
    blocks: Arc<[BlockPrompt]>,
}

impl PromptSchedule {
    /// The same prompt for every block.
    pub fn constant(prompt: Prompt) -> Self {
        Self { first_block: 0, blocks: [BlockPrompt { prompt, cut: false }].into() }
    }

    /// One text for each block; there must be at least one. A text that starts with `prefix` starts a shot, unless it
    /// opens the video. With `precedes`, earlier frames come before the first text.
    pub fn from_texts<'a>(texts: impl Iterator<Item = &'a str>, prefix: &str, precedes: bool) -> Self {
        let rest_of = |text: &'a str| text.strip_prefix(prefix).filter(|_| !prefix.is_empty());
        let mut texts: Vec<&str> = texts.collect();
        if let Some(rest) = texts.last().copied().and_then(rest_of) {
            texts.push(rest);
        }
        let entry = |(index, text): (usize, &&'a str)| BlockPrompt {
            prompt: Prompt::Text((*text).into()),
            cut: (index > 0 || precedes) && index + 1 < texts.len() && rest_of(text).is_some(),
        };
        Self { first_block: 0, blocks: texts.iter().enumerate().map(entry).collect() }
    }

    /// `prompt` from `block` on. At a cut the first block's text gets the prefix that the model was trained with.
    pub fn steered(block: usize, prompt: Prompt, cut: bool, prefix: &str) -> Self {
        let rest = prompt.text().and_then(|text| text.strip_prefix(prefix)).filter(|_| !prefix.is_empty());
        let (cut, prompt) = (cut || rest.is_some(), rest.map_or(prompt.clone(), |rest| Prompt::Text(rest.into())));
        let opening =
            prompt.text().filter(|_| cut).map_or(prompt.clone(), |text| Prompt::Text(format!("{prefix}{text}").into()));
        Self {
            first_block: block,
            blocks: [BlockPrompt { prompt: opening, cut }, BlockPrompt { prompt, cut: false }].into(),
        }
    }

    /// The same prompts, with the first of them at `block`.
    pub fn starting_at(self, block: usize) -> Self {
        Self { first_block: block, ..self }
    }

    /// This schedule from `block` on, with a shot that starts there.
    pub fn cut_at(&self, block: usize, prefix: &str) -> Self {
        let mut schedule = Self::steered(block, self.at_block(block).prompt.clone(), true, prefix);
        let later = self.blocks.iter().skip(block.saturating_sub(self.first_block) + 1);
        if later.len() > 0 {
            schedule.blocks = schedule.blocks[..1].iter().chain(later).cloned().collect();
        }
        schedule
    }

    pub fn save(&self, prompts: &mut SavedPrompts) -> Map {
        let blocks: Vec<_> = self.blocks.iter().map(|entry| (prompts.number_of(&entry.prompt), entry.cut)).collect();
        Map::new().with("first_block", self.first_block).with("cues", plain(&blocks))
    }

    pub fn restore(state: Saved, prompts: &SavedPrompts) -> Result<Self> {
        let blocks: Vec<(usize, bool)> = state.plain("cues")?;
        state.check("cues", blocks.last().is_some_and(|(_, cut)| !cut))?;
        let blocks = blocks.into_iter().map(|(number, cut)| Ok(BlockPrompt { prompt: prompts.at(number)?, cut }));
        Ok(Self { first_block: state.plain("first_block")?, blocks: blocks.collect::<Result<_>>()? })
    }

    pub fn at_block(&self, block: usize) -> &BlockPrompt {
        &self.blocks[block.saturating_sub(self.first_block).min(self.blocks.len() - 1)]
    }

    /// Whether the schedule begins at `block` with a cut, as it does after an update that asked for one.
    pub fn opens_with_cut(&self, block: usize) -> bool {
        self.first_block == block && self.blocks[0].cut
    }

    pub fn last_prompt(&self) -> &Prompt {
        &self.at_block(usize::MAX).prompt
    }

    pub fn first_cut(&self) -> Option<usize> {
        self.blocks.iter().position(|entry| entry.cut).map(|index| self.first_block + index)
    }

    /// Whether any prompt is text. A text that is too long is an error.
    pub fn needs_encoder(&self) -> Result<bool> {
        let mut texts = self.blocks.iter().filter_map(|entry| entry.prompt.text()).peekable();
        let any = texts.peek().is_some();
        texts.try_for_each(Umt5::check_length).map(|()| any)
    }
}
