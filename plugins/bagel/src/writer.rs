//! A reply as it is written: the tokens so far, and their text.

use crate::Bagel;
use crate::memory::Memory;
use rillet_nn::{Choice, Draw};
use rillet_sdk::{Dtype, Map, Result, Step, Tensor, Value, ensure, error};

/// Rows that are reserved at a time. A graph lasts until they are used up.
const ROOM_ROWS: usize = 1024;

#[derive(Clone)]
pub struct Rules {
    max_tokens: usize,
    temperature: f32,
    seed: i64,
    forced: Vec<u32>,
    pub keep_logits: bool,
    marks: [u32; 2],
}

pub struct Writer {
    pub rules: Rules,
    tokens: Vec<u32>,
    log_probs: Vec<f32>,
    logits: Vec<f32>,
    pub reply: String,
    /// Bytes of a character that is not yet whole.
    unfinished: Vec<u8>,
    /// Where the latest step's part of the reply starts.
    piece: usize,
    /// The outcome of a pass that no step has taken yet, with its logits if they are kept.
    pub chosen: Option<(Choice, Vec<f32>)>,
}

impl Rules {
    pub fn read(model: &Bagel, options: &Map, max_tokens: usize) -> Result<Self> {
        let (forced, size) = (options.list("forced_tokens").unwrap_or_default(), model.config.vocabulary);
        let forced: Vec<f64> = forced.iter().filter_map(Value::as_float).collect();
        ensure!(
            forced.iter().all(|id| *id < size as f64),
            InvalidArgument,
            "each of `forced_tokens` must be below {size}"
        );
        let temperature = options.need("temperature", Map::float)? as f32;
        Ok(Self {
            max_tokens,
            // Below this, the logits would overflow and the draw is certain anyway.
            temperature: if temperature < 1e-6 { 0.0 } else { temperature },
            seed: options.need("seed", Map::int)?,
            forced: forced.into_iter().map(|id| id as u32).collect(),
            keep_logits: options.flag("keep_logits"),
            marks: model.vocabulary()?.text_marks()?,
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

impl Writer {
    pub fn new(rules: Rules) -> Self {
        let (tokens, log_probs, logits, reply, unfinished) = Default::default();
        Self { rules, tokens, log_probs, logits, reply, unfinished, piece: 0, chosen: None }
    }

    pub fn is_done(&self) -> bool {
        self.tokens.len() == self.rules.max_tokens || self.tokens.last() == Some(&self.rules.marks[1])
    }

    /// The token that the next pass takes.
    pub fn next(&self) -> u32 {
        self.tokens.last().copied().unwrap_or(self.rules.marks[0])
    }

    /// What makes the rows so far a whole text block.
    pub fn closing(&self) -> Vec<u32> {
        match self.is_done() {
            _ if self.tokens.is_empty() => Vec::new(),
            true => vec![self.rules.marks[1]],
            false => vec![self.next(), self.rules.marks[1]],
        }
    }

    pub fn draw(&self) -> Draw {
        let (&Rules { temperature, seed, .. }, number) = (&self.rules, self.tokens.len());
        Draw { temperature, forced: self.rules.forced.get(number).copied(), seed, number }
    }

    /// For the next token, and for what would then close the reply.
    pub fn check_room(&self, model: &Bagel, memory: &Memory) -> Result<()> {
        memory.check_room(model, if self.tokens.len() + 1 == self.rules.max_tokens { 2 } else { 3 })
    }

    pub fn rows_to_reserve(&self, model: &Bagel, memory: &Memory) -> usize {
        (self.rules.max_tokens - self.tokens.len()).min(ROOM_ROWS).min(model.max_context - memory.rows())
    }

    /// Takes the outcome of the pass.
    pub fn advance(&mut self, model: &Bagel, memory: &mut Memory) -> Result<Step> {
        let (Choice { token, log_prob }, logits) = self.chosen.take().expect("a pass has run");
        ensure!(log_prob.is_finite(), NotFinite, "NaN or infinity in the logits; look for damaged weights");
        let bytes = model.vocabulary()?.tokenizer.decode(token)?;
        memory.commit([memory.position()]);
        self.tokens.push(token);
        self.log_probs.push(log_prob);
        self.logits.extend(logits);
        // The last choice is never fed, and is no part of the reply.
        let done = self.is_done();
        self.unfinished.extend(bytes.into_iter().filter(|_| !done));
        self.piece = self.reply.len();
        self.reply += &take_text(&mut self.unfinished, done);
        Ok(Step { ready: Some(c"text"), first: self.tokens.len() - 1, count: 1, steps_left: usize::from(!done), done })
    }

    /// None for a name that is not one of text.
    pub fn read(&self, name: &str) -> Option<Result<Tensor>> {
        let (passes, bytes) =
            (self.tokens.len(), |text: &str| Tensor::from_vec(text.as_bytes().to_vec(), Dtype::U8, &[text.len()]));
        Some(Ok(match name {
            "text" => bytes(&self.reply[self.piece..]),
            "reply" => bytes(&self.reply),
            "tokens" => Tensor::from_vec(self.tokens.iter().copied().map(i64::from).collect(), Dtype::I64, &[passes]),
            "token_log_probs" => Tensor::from_f32(self.log_probs.clone(), &[passes]),
            "logits" if self.rules.keep_logits => {
                Tensor::from_f32(self.logits.clone(), &[passes, self.logits.len() / passes.max(1)])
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
