//! From text to token ids, and back.

use super::{text_tensor, token_tensor};
use rillet_sdk::{Map, Result, Tokenizer, Value, bail, ensure, error};

/// A long text is first counted in chunks of this many bytes, so that one that cannot fit is refused at once.
const CHUNK_BYTES: usize = 1 << 15;
/// More than the tokens that cutting a text in two can add.
const TOKENS_PER_CUT: usize = 64;

/// What a control token's name, such as `<|im_end|>`, stands for in a text.
#[derive(Clone, Copy, PartialEq)]
pub enum ControlTokens {
    /// The name is tokenised as ordinary text.
    AsText,
    /// The name stands for the control token.
    Allowed,
}

impl ControlTokens {
    /// The rule for a user's text, from the option `allow_control_tokens`.
    pub fn read(options: &Map) -> Self {
        if options.flag("allow_control_tokens") { Self::Allowed } else { Self::AsText }
    }
}

/// The limits that a model puts on a tokenised text.
#[derive(Clone, Copy)]
pub struct TextLimits {
    /// Every token id must be below this.
    pub vocabulary: usize,
    /// The most tokens of a sequence.
    pub max_context: usize,
}

/// The id of the special token `name`, which must be below `count`, the model's vocabulary size.
pub fn special_id(tokenizer: &Tokenizer, name: &str, count: usize) -> Result<u32> {
    let id = tokenizer.id(name)?.filter(|id| (*id as usize) < count);
    id.ok_or_else(|| error!(BadFile, "the tokenizer has no token {name} among the network's {count}"))
}

/// Cuts a text between characters.
fn chunks(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = (1..=CHUNK_BYTES.min(text.len())).rfind(|end| text.is_char_boundary(*end))?;
        let chunk;
        (chunk, text) = text.split_at(end);
        Some(chunk)
    })
}

/// The ids of a text. The caller still checks that they fit beside the rest of its context.
pub fn text_ids(tokenizer: &Tokenizer, text: &str, control: ControlTokens, limits: TextLimits) -> Result<Vec<u32>> {
    let TextLimits { vocabulary: count, max_context } = limits;
    let encode = |text| if control == ControlTokens::Allowed { tokenizer.ids(text) } else { tokenizer.plain_ids(text) };
    if text.len() > CHUNK_BYTES.max(max_context) {
        let mut at_least = 0;
        for chunk in chunks(text) {
            at_least += encode(chunk)?.len().saturating_sub(TOKENS_PER_CUT);
            ensure!(
                at_least <= max_context,
                InvalidArgument,
                "a text of {} bytes is too long: it has {at_least} tokens or more, and the limit is {max_context} (`max_context`)",
                text.len()
            );
        }
    }
    let ids = encode(text)?;
    if let Some(stray) = ids.iter().find(|id| **id as usize >= count) {
        bail!(BadFile, "the tokenizer gives the id {stray}, but the network has {count}");
    }
    Ok(ids)
}

/// Runs the task `tokenize` or `detokenize`.
pub fn run_tokenizer(tokenizer: &Tokenizer, task: &str, options: &Map) -> Result<Map> {
    if task == "tokenize" {
        return Ok(Map::new().with("ids", token_tensor(&tokenizer.ids(options.need("text", Map::text)?)?)));
    }
    let ids = options.need("ids", Map::list)?.iter().filter_map(Value::as_float);
    let bytes = ids.map(|id| tokenizer.decode(id as u32)).collect::<Result<Vec<_>>>()?.concat();
    Ok(Map::new().with("text", text_tensor(&String::from_utf8_lossy(&bytes))))
}
