//! What language models share: a context, a pass over blocks of it, and a reply a token at a time.

mod embedding;
mod feed;
mod pass;
mod past;
mod transcript;

pub use embedding::Embedding;
pub use feed::{Chosen, Feed, Speaker, TokenFeed, most_shared_rows};
pub use pass::{Dealt, Keys, Pass};
pub use past::{Fingerprint, Past, TOKEN_BITS, token_of};
pub use transcript::{Sampling, Transcript, text_tensor, token_tensor};

use rillet_sdk::{Map, Result, Tokenizer, Value, bail, error};

/// That of a special token, which must be among the network's `count`.
pub fn special_id(tokenizer: &Tokenizer, name: &str, count: usize) -> Result<u32> {
    let id = tokenizer.id(name)?.filter(|id| (*id as usize) < count);
    id.ok_or_else(|| error!(BadFile, "the tokenizer has no token {name} among the network's {count}"))
}

/// Those of a text, which must all be among the network's `count`.
pub fn text_ids(tokenizer: &Tokenizer, text: &str, count: usize) -> Result<Vec<u32>> {
    let ids = tokenizer.ids(text)?;
    if let Some(stray) = ids.iter().find(|id| **id as usize >= count) {
        bail!(BadFile, "the tokenizer gives the id {stray}, but the network has {count}");
    }
    Ok(ids)
}

/// The tasks `tokenize` and `detokenize`.
pub fn run_tokenizer(tokenizer: &Tokenizer, task: &str, options: &Map) -> Result<Map> {
    if task == "tokenize" {
        return Ok(Map::new().with("ids", token_tensor(&tokenizer.ids(options.need("text", Map::text)?)?)));
    }
    let ids = options.need("ids", Map::list)?.iter().filter_map(Value::as_float);
    let bytes = ids.map(|id| tokenizer.decode(id as u32)).collect::<Result<Vec<_>>>()?.concat();
    Ok(Map::new().with("text", text_tensor(&String::from_utf8_lossy(&bytes))))
}
