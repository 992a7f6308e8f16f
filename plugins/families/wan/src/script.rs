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
    /// The encoder's output, on the device.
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

/// The distinct prompts of a saved state, which names them by number. So embeddings that were one stay one.
#[derive(Default)]
pub struct Prompts {
    listed: Vec<Prompt>,
    /// Each one's place in `listed`, while saving.
    numbers: HashMap<Prompt, usize>,
}

impl Prompts {
    pub fn number_of(&mut self, prompt: &Prompt) -> usize {
        *self.numbers.entry(prompt.clone()).or_insert_with(|| {
            self.listed.push(prompt.clone());
            self.listed.len() - 1
        })
    }

    fn at(&self, number: usize) -> Result<Prompt> {
        self.listed.get(number).cloned().ok_or_else(|| error!(BadFile, "there is no prompt {number}"))
    }

    /// The one whose number is the entry `name`, if there is one.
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

#[derive(Clone)]
pub struct Cue {
    pub prompt: Prompt,
    pub cut: bool,
}

/// Cues for consecutive blocks. The last one holds for ever, and is never a cut.
#[derive(Clone)]
pub struct Script {
    first_block: usize,
    cues: Vec<Cue>,
}

impl Script {
    pub fn holding(prompt: Prompt) -> Self {
        Self { first_block: 0, cues: vec![Cue { prompt, cut: false }] }
    }

    /// One text a block, at least one. A text that starts with `prefix` starts a shot, unless it is the very first
    /// of a video that nothing `precedes`.
    pub fn from_texts<'a>(texts: impl Iterator<Item = &'a str>, prefix: &str, precedes: bool) -> Self {
        let rest_of = |text: &'a str| text.strip_prefix(prefix).filter(|_| !prefix.is_empty());
        let mut texts: Vec<&str> = texts.collect();
        if let Some(rest) = texts.last().copied().and_then(rest_of) {
            texts.push(rest);
        }
        let cue = |(index, text): (usize, &&'a str)| Cue {
            prompt: Prompt::Text((*text).into()),
            cut: (index > 0 || precedes) && index + 1 < texts.len() && rest_of(text).is_some(),
        };
        Self { first_block: 0, cues: texts.iter().enumerate().map(cue).collect() }
    }

    /// `prompt` from `block` on. At a cut the first block's text gets the prefix that the model was trained with.
    pub fn steered(block: usize, prompt: Prompt, cut: bool, prefix: &str) -> Self {
        let rest = prompt.text().and_then(|text| text.strip_prefix(prefix)).filter(|_| !prefix.is_empty());
        let (cut, prompt) = (cut || rest.is_some(), rest.map_or(prompt.clone(), |rest| Prompt::Text(rest.into())));
        let opening =
            prompt.text().filter(|_| cut).map_or(prompt.clone(), |text| Prompt::Text(format!("{prefix}{text}").into()));
        Self { first_block: block, cues: vec![Cue { prompt: opening, cut }, Cue { prompt, cut: false }] }
    }

    /// The same, with a shot that starts at `block`.
    pub fn cut_at(&self, block: usize, prefix: &str) -> Self {
        let mut script = Self::steered(block, self.cue(block).prompt.clone(), true, prefix);
        let later = self.cues.iter().skip(block.saturating_sub(self.first_block) + 1);
        if later.len() > 0 {
            script.cues.splice(1.., later.cloned());
        }
        script
    }

    pub fn save(&self, prompts: &mut Prompts) -> Map {
        let cues: Vec<_> = self.cues.iter().map(|cue| (prompts.number_of(&cue.prompt), cue.cut)).collect();
        Map::new().with("first_block", self.first_block).with("cues", plain(&cues))
    }

    pub fn restore(state: Saved, prompts: &Prompts) -> Result<Self> {
        let cues: Vec<(usize, bool)> = state.plain("cues")?;
        state.check("cues", cues.last().is_some_and(|(_, cut)| !cut))?;
        let cues = cues.into_iter().map(|(number, cut)| Ok(Cue { prompt: prompts.at(number)?, cut }));
        Ok(Self { first_block: state.plain("first_block")?, cues: cues.collect::<Result<_>>()? })
    }

    pub fn cue(&self, block: usize) -> &Cue {
        &self.cues[block.saturating_sub(self.first_block).min(self.cues.len() - 1)]
    }

    /// Whether it opens with a cut at `block`, as after an update that asked for one.
    pub fn opens_with_cut(&self, block: usize) -> bool {
        self.first_block == block && self.cues[0].cut
    }

    pub fn last_prompt(&self) -> &Prompt {
        &self.cue(usize::MAX).prompt
    }

    pub fn first_cut(&self) -> Option<usize> {
        self.cues.iter().position(|cue| cue.cut).map(|index| self.first_block + index)
    }

    /// Whether any prompt is text. One that is too long is an error.
    pub fn needs_encoder(&self) -> Result<bool> {
        let mut texts = self.cues.iter().filter_map(|cue| cue.prompt.text()).peekable();
        let any = texts.peek().is_some();
        texts.try_for_each(Umt5::check_length).map(|()| any)
    }
}
