//! A reply as it is generated: the tokens so far, and their text.

use super::DecodeOutput;
use crate::Draw;
use rillet_sdk::{Dtype, Map, Result, Saved, Step, Tensor, Value, ensure, error, numbers, plain, try_to_vec};

/// A request's options `temperature`, `top_k`, `top_p`, `seed`, `forced_tokens` and `keep_logits`.
#[derive(Clone)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    top_k: u32,
    top_p: f32,
    seed: i64,
    forced: Vec<u32>,
    /// Whether every step's logits are kept for the output `logits`.
    pub keep_logits: bool,
}

/// A reply so far, with the outputs that a text sampler gives of it.
pub struct Transcript {
    /// How its tokens are sampled.
    pub sampling: Sampling,
    /// The generated token ids.
    pub tokens: Vec<u32>,
    /// The text of `tokens`, up to the last whole character.
    pub reply: String,
    log_probs: Vec<f32>,
    logits: Vec<f32>,
    /// Bytes of a character that is not yet whole.
    unfinished: Vec<u8>,
    /// Where the latest step's part of the reply starts.
    piece: usize,
}

/// A text output: UTF-8 as u8 `[bytes]`.
pub fn text_tensor(text: &str) -> Tensor {
    Tensor::from_vec(text.as_bytes().to_vec(), Dtype::U8, &[text.len()])
}

/// Token ids as i64 `[tokens]`.
pub fn token_tensor(tokens: &[u32]) -> Tensor {
    Tensor::from_vec(tokens.iter().copied().map(i64::from).collect(), Dtype::I64, &[tokens.len()])
}

impl Sampling {
    /// Reads a request's options, for a model with this vocabulary size.
    pub fn read(options: &Map, vocabulary: usize) -> Result<Self> {
        let forced: Vec<f64> =
            options.list("forced_tokens").unwrap_or_default().iter().filter_map(Value::as_float).collect();
        ensure!(
            forced.iter().all(|id| *id < vocabulary as f64),
            InvalidArgument,
            "each of `forced_tokens` must be below {vocabulary}"
        );
        let temperature = options.need("temperature", Map::float)? as f32;
        Ok(Self {
            // Below this, the logits would overflow and the draw is certain anyway.
            temperature: if temperature < 1e-6 { 0.0 } else { temperature },
            top_k: options.count("top_k").map_or(0, |count| count.try_into().unwrap_or(u32::MAX)),
            top_p: options.float("top_p").unwrap_or(1.0) as f32,
            seed: options.need("seed", Map::int)?,
            forced: forced.into_iter().map(|id| id as u32).collect(),
            keep_logits: options.flag("keep_logits"),
        })
    }
}

/// Takes all but an unfinished character out of `bytes`, with U+FFFD for each invalid sequence.
fn take_text(bytes: &mut Vec<u8>, at_end: bool) -> String {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_go_on = !at_end && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let judged = bytes.len() - if may_go_on { tail.len() } else { 0 };
    String::from_utf8_lossy(&bytes.drain(..judged).collect::<Vec<_>>()).into_owned()
}

impl Transcript {
    /// An empty reply.
    pub fn new(sampling: Sampling) -> Self {
        let (tokens, log_probs, logits, reply, unfinished) = Default::default();
        Self { sampling, tokens, reply, log_probs, logits, unfinished, piece: 0 }
    }

    /// The state that [`Self::restore`] takes.
    pub fn save(&self) -> Result<Map> {
        Ok(Map::new()
            .with("tokens", numbers(&self.tokens, Dtype::I32))
            .with("log_probs", numbers(&self.log_probs, Dtype::F32))
            .with("logits", Tensor::from_f32(try_to_vec(&self.logits)?, &[self.logits.len()]))
            .with("reply", self.reply.as_str())
            .with("unfinished", plain(&self.unfinished))
            .with("piece", self.piece))
    }

    /// Takes saved state, which must suit this vocabulary size and limit.
    pub fn restore(&mut self, state: Saved, vocabulary: usize, max_tokens: usize) -> Result<()> {
        (self.tokens, self.log_probs) = (state.numbers("tokens", Dtype::I32)?, state.numbers("log_probs", Dtype::F32)?);
        (self.logits, self.reply) = (state.numbers("logits", Dtype::F32)?, state.plain("reply")?);
        (self.unfinished, self.piece) = (state.plain("unfinished")?, state.plain("piece")?);
        let count = self.tokens.len();
        state.check("tokens", count <= max_tokens && self.tokens.iter().all(|token| (*token as usize) < vocabulary))?;
        state.check("log_probs", self.log_probs.len() == count)?;
        state.check("logits", self.logits.len() == usize::from(self.sampling.keep_logits) * count * vocabulary)?;
        state.check("piece", self.reply.is_char_boundary(self.piece))
    }

    /// The sampling settings of the next token.
    pub fn draw(&self) -> Draw {
        let (&Sampling { temperature, top_k, top_p, seed, ref forced, .. }, number) =
            (&self.sampling, self.tokens.len());
        Draw { temperature, top_k, top_p, banned_groups: 0, forced: forced.get(number).copied(), seed, number }
    }

    /// The model's own latest choice: none if that token was forced.
    pub fn last_unforced(&self) -> Option<u32> {
        self.tokens.last().copied().filter(|_| self.tokens.len() > self.sampling.forced.len())
    }

    /// Adds a decoded token, whose text is `bytes`, and gives the sampler's step for it.
    pub fn push(
        &mut self,
        DecodeOutput { choice, logits, .. }: &DecodeOutput,
        bytes: &[u8],
        done: bool,
    ) -> Result<Step> {
        ensure!(choice.log_prob.is_finite(), NotFinite, "NaN or infinity in the logits; look for damaged weights");
        let logits = if self.sampling.keep_logits { &logits[..] } else { &[] };
        ensure!(self.logits.try_reserve(logits.len()).is_ok(), OutOfMemory, "no host memory for `keep_logits`");
        self.tokens.push(choice.token);
        self.log_probs.push(choice.log_prob);
        self.logits.extend(logits);
        self.unfinished.extend(bytes);
        self.piece = self.reply.len();
        self.reply += &take_text(&mut self.unfinished, done);
        Ok(Step { ready: Some(c"text"), first: self.tokens.len() - 1, count: 1, steps_left: usize::from(!done), done })
    }

    /// The output `text`, `reply`, `tokens`, `token_log_probs` or `logits`. None for any other name.
    pub fn read(&self, name: &str) -> Option<Result<Tensor>> {
        let count = self.tokens.len();
        Some(Ok(match name {
            "text" => text_tensor(&self.reply[self.piece..]),
            "reply" => text_tensor(&self.reply),
            "tokens" => token_tensor(&self.tokens),
            "token_log_probs" => Tensor::from_f32(self.log_probs.clone(), &[count]),
            "logits" if self.sampling.keep_logits => {
                let shape = [count, self.logits.len() / count.max(1)];
                return Some(try_to_vec(&self.logits).map(|logits| Tensor::from_f32(logits, &shape)));
            }
            "logits" => return Some(Err(error!(State, "`logits` needs the option `keep_logits`"))),
            _ => return None,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::take_text;

    #[test]
    fn text_in_pieces_equals_the_whole() {
        let bytes = b"a\xf0\x9f\xa6\x8a\xe5\xb0b\xff\x80\xc3\xa9\xf0\x9f";
        for size in 1..bytes.len() {
            let (mut held, mut text) = (Vec::new(), String::new());
            for piece in bytes.chunks(size) {
                held.extend(piece);
                text += &take_text(&mut held, false);
            }
            assert_eq!(text + &take_text(&mut held, true), "a🦊\u{fffd}b\u{fffd}\u{fffd}é\u{fffd}");
        }
    }
}
