//! The tokenizer, and the special tokens by their names.

use crate::config::Config;
use rillet_nn::llm::{ControlTokens, TextLimits, special_id, text_ids};
use rillet_sdk::{Result, Source, Tokenizer};

/// The rows of the table of resolutions that every release has a token for, and all of them.
const BASE_RATIOS: usize = 33;
const MAX_RATIOS: usize = 37;

/// The kinds of token that constrained decoding tells apart.
#[derive(Clone, Copy)]
pub enum Group {
    Text,
    /// An image's aspect ratio.
    Ratio,
    /// The other tokens that make up an image.
    Image,
}

impl Group {
    pub fn bit(self) -> u32 {
        1 << self as u32
    }
}

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    pub start: u32,
    pub end: u32,
    /// Each pair is an opening tag and its closing tag.
    pub image: [u32; 2],
    pub think: [u32; 2],
    pub recaption: [u32; 2],
    pub answer: [u32; 2],
    pub size: u32,
    pub ratios: Vec<u32>,
    /// `<img>`, which stands for a latent point or a patch.
    pub point: u32,
    pub separator: u32,
    pub unconditional: u32,
    /// `<timestep>`, and then those of `<guidance>` and `<timestep_r>` that the model takes.
    pub scalars: Vec<u32>,
    /// The [`Group`] of each id.
    pub groups: Vec<u8>,
    limits: TextLimits,
}

impl Vocabulary {
    pub fn open(source: &Source, config: &Config) -> Result<Self> {
        let (tokenizer, count) = (source.tokenizer("tokenizer.json")?, config.vocabulary);
        let id = |name: &str| special_id(&tokenizer, name, count);
        let (tags, ratio) = (
            |name: &str| Result::Ok([id(&format!("<{name}>"))?, id(&format!("</{name}>"))?]),
            |row| id(&format!("<img_ratio_{row}>")),
        );
        let ratios = if (BASE_RATIOS..MAX_RATIOS).all(|row| ratio(row).is_ok()) { MAX_RATIOS } else { BASE_RATIOS };
        let scalars = [("<timestep>", true), ("<guidance>", config.distilled), ("<timestep_r>", config.mean_flow)];
        let mut vocabulary = Self {
            start: id("<|startoftext|>")?,
            end: id("<|endoftext|>")?,
            image: [id("<boi>")?, id("<eoi>")?],
            think: tags("think")?,
            recaption: tags("recaption")?,
            answer: tags("answer")?,
            size: id(&format!("<img_size_{}>", config.base_size))?,
            ratios: (0..ratios).map(ratio).collect::<Result<_>>()?,
            point: id("<img>")?,
            separator: id("<joint_img_sep>")?,
            unconditional: id("<cfg>")?,
            scalars: scalars.iter().filter(|(_, taken)| *taken).map(|(name, _)| id(name)).collect::<Result<_>>()?,
            tokenizer,
            groups: vec![Group::Text as u8; count],
            limits: TextLimits { vocabulary: count, max_context: config.max_positions },
        };
        let Self { image, point, unconditional, scalars, separator, size, ratios, groups, .. } = &mut vocabulary;
        for token in [image[0], image[1], *point, *unconditional, scalars[0], *separator, *size] {
            groups[token as usize] = Group::Image as u8;
        }
        ratios.iter().for_each(|token| groups[*token as usize] = Group::Ratio as u8);
        Ok(vocabulary)
    }

    pub fn encode(&self, text: &str, control: ControlTokens) -> Result<Vec<u32>> {
        text_ids(&self.tokenizer, text, control, self.limits)
    }

    /// The row of the table of resolutions that a token stands for.
    pub fn ratio_of(&self, token: u32) -> Option<usize> {
        self.ratios.iter().position(|ratio| *ratio == token)
    }
}
