//! Constrained decoding: the tokens that a reply may have next, and those that end it.

use crate::vocabulary::{Group, Vocabulary};
use rillet_nn::Draw;
use rillet_sdk::{Map, Result, error};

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

    /// Limits a draw to what may follow `tokens`, which are the prompt's last and then the reply's.
    pub fn constrain(&self, draw: Draw, vocabulary: &Vocabulary, tokens: &[u32]) -> Draw {
        let &Vocabulary { think, recaption, answer, image, size, end, .. } = vocabulary;
        let to_image = [recaption[1], answer[0], image[0], size];
        let under_way = (1..to_image.len()).find(|done| tokens.ends_with(&to_image[..*done]));
        let only = |token| Draw { forced: draw.forced.or(Some(token)), ..draw };
        match (tokens[tokens.len() - 1], under_way) {
            _ if !self.before_image => Draw { banned_groups: !Group::Text.bit(), ..draw },
            (_, Some(done)) => only(to_image[done]),
            (last, _) if last == think[1] => only(recaption[0]),
            // The likeliest aspect ratio is taken, even when sampling.
            (last, _) if last == size => Draw { banned_groups: !Group::Ratio.bit(), top_k: 1, ..draw },
            (last, _) if vocabulary.ratio_of(last).is_some() => only(end),
            _ => draw,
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
