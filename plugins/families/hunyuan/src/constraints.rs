//! Constrained decoding: the tokens that a reply may have next, and those that end it.

use crate::vocabulary::Vocabulary;
use rillet_sdk::{Map, Result, error};

pub enum Allowed {
    Any,
    Only(u32),
    /// The likeliest aspect-ratio token, even when sampling.
    Ratio,
    /// Any token but those that make up an image.
    Words,
}

pub struct TokenConstraints {
    /// Whether the reply is reasoning that leads to an image. Else it is an answer.
    before_image: bool,
    stops: Vec<u32>,
}

impl TokenConstraints {
    /// From a `bot_task`, `auto_size` and `stop_tokens`.
    pub fn read(vocabulary: &Vocabulary, task: &str, options: &Map) -> Result<Self> {
        let Vocabulary { think, recaption, ratios, end, tokenizer, .. } = vocabulary;
        let named = |name| {
            tokenizer
                .id(name)?
                .ok_or_else(|| error!(InvalidArgument, "`stop_tokens` has `{name}`, which is not one token"))
        };
        let stops = match task {
            "auto" => options.texts("stop_tokens").map(named).collect::<Result<_>>()?,
            _ if task == "img_ratio" || options.flag("auto_size") => ratios.clone(),
            "think" => vec![think[1], recaption[1]],
            _ => vec![recaption[1]],
        };
        Ok(Self { before_image: task != "auto", stops: [&stops[..], &[*end]].concat() })
    }

    /// `tokens` is the prompt's last, and then the reply's.
    pub fn allowed(&self, vocabulary: &Vocabulary, tokens: &[u32]) -> Allowed {
        let &Vocabulary { think, recaption, answer, image, size, end, .. } = vocabulary;
        let to_image = [recaption[1], answer[0], image[0], size];
        let under_way = (1..to_image.len()).find(|done| tokens.ends_with(&to_image[..*done]));
        match (tokens[tokens.len() - 1], under_way) {
            _ if !self.before_image => Allowed::Words,
            (_, Some(done)) => Allowed::Only(to_image[done]),
            (last, _) if last == think[1] => Allowed::Only(recaption[0]),
            (last, _) if last == size => Allowed::Ratio,
            (last, _) if vocabulary.ratio_of(last).is_some() => Allowed::Only(end),
            _ => Allowed::Any,
        }
    }

    pub fn leads_to_image(&self) -> bool {
        self.before_image
    }

    pub fn stops_at(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// Whether a token that ends the reply is part of its text.
    pub fn shows_stop(&self, vocabulary: &Vocabulary, token: u32) -> bool {
        self.before_image && token != vocabulary.end
    }
}

impl Allowed {
    pub fn admits(&self, vocabulary: &Vocabulary, token: u32) -> bool {
        match self {
            Self::Any => true,
            Self::Only(only) => token == *only,
            Self::Ratio => vocabulary.ratios.contains(&token),
            Self::Words => !vocabulary.is_image_token(token),
        }
    }
}
