//! A reply as it is written: the tokens so far, and their text.

use super::Chosen;
use crate::Draw;
use rillet_sdk::{Dtype, Map, Result, Saved, Step, Tensor, Value, ensure, error, numbers, plain, try_to_vec};

/// The options `temperature`, `seed`, `forced_tokens` and `keep_logits`.
#[derive(Clone)]
pub struct Sampling {
    pub temperature: f32,
    seed: i64,
    forced: Vec<u32>,
    pub keep_logits: bool,
}

pub struct Transcript {
    pub sampling: Sampling,
    pub tokens: Vec<u32>,
    pub reply: String,
    log_probs: Vec<f32>,
    logits: Vec<f32>,
    /// Bytes of a character that is not yet whole.
    unfinished: Vec<u8>,
    /// Where the latest step's part of the reply starts.
    piece: usize,
}

/// u8 `[bytes]`
pub fn text_tensor(text: &str) -> Tensor {
    Tensor::from_vec(text.as_bytes().to_vec(), Dtype::U8, &[text.len()])
}

/// i64 `[tokens]`
pub fn token_tensor(tokens: &[u32]) -> Tensor {
    Tensor::from_vec(tokens.iter().copied().map(i64::from).collect(), Dtype::I64, &[tokens.len()])
}

impl Sampling {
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
            seed: options.need("seed", Map::int)?,
            forced: forced.into_iter().map(|id| id as u32).collect(),
            keep_logits: options.flag("keep_logits"),
        })
    }
}

/// Takes all that can be judged out of `bytes`, with U+FFFD for each invalid sequence.
fn take_text(bytes: &mut Vec<u8>, at_end: bool) -> String {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_go_on = !at_end && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let judged = bytes.len() - if may_go_on { tail.len() } else { 0 };
    String::from_utf8_lossy(&bytes.drain(..judged).collect::<Vec<_>>()).into_owned()
}

impl Transcript {
    pub fn new(sampling: Sampling) -> Self {
        let (tokens, log_probs, logits, reply, unfinished) = Default::default();
        Self { sampling, tokens, reply, log_probs, logits, unfinished, piece: 0 }
    }

    pub fn save(&self) -> Result<Map> {
        Ok(Map::new()
            .with("tokens", numbers(&self.tokens, Dtype::I32))
            .with("log_probs", numbers(&self.log_probs, Dtype::F32))
            .with("logits", Tensor::from_f32(try_to_vec(&self.logits)?, &[self.logits.len()]))
            .with("reply", self.reply.as_str())
            .with("unfinished", plain(&self.unfinished))
            .with("piece", self.piece))
    }

    pub fn restore(&mut self, state: Saved, vocabulary: usize, most_tokens: usize) -> Result<()> {
        (self.tokens, self.log_probs) = (state.numbers("tokens", Dtype::I32)?, state.numbers("log_probs", Dtype::F32)?);
        (self.logits, self.reply) = (state.numbers("logits", Dtype::F32)?, state.plain("reply")?);
        (self.unfinished, self.piece) = (state.plain("unfinished")?, state.plain("piece")?);
        let passes = self.tokens.len();
        state
            .check("tokens", passes <= most_tokens && self.tokens.iter().all(|token| (*token as usize) < vocabulary))?;
        state.check("log_probs", self.log_probs.len() == passes)?;
        state.check("logits", self.logits.len() == usize::from(self.sampling.keep_logits) * passes * vocabulary)?;
        state.check("piece", self.reply.is_char_boundary(self.piece))
    }

    /// That of the next token.
    pub fn draw(&self) -> Draw {
        let (Sampling { temperature, seed, forced, .. }, number) = (&self.sampling, self.tokens.len());
        Draw { temperature: *temperature, forced: forced.get(number).copied(), seed: *seed, number }
    }

    /// The model's own latest choice: none if that token was forced.
    pub fn last_unforced(&self) -> Option<u32> {
        self.tokens.last().copied().filter(|_| self.tokens.len() > self.sampling.forced.len())
    }

    /// `bytes` is what the token adds to the reply.
    pub fn push(&mut self, Chosen { choice, logits, .. }: &Chosen, bytes: &[u8], done: bool) -> Result<Step> {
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

    /// None for a name that is not one of text.
    pub fn read(&self, name: &str) -> Option<Result<Tensor>> {
        let passes = self.tokens.len();
        Some(Ok(match name {
            "text" => text_tensor(&self.reply[self.piece..]),
            "reply" => text_tensor(&self.reply),
            "tokens" => token_tensor(&self.tokens),
            "token_log_probs" => Tensor::from_f32(self.log_probs.clone(), &[passes]),
            "logits" if self.sampling.keep_logits => {
                let shape = [passes, self.logits.len() / passes.max(1)];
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
