//! A `tokenizer.json`, as the core runs it.

use crate::Source;
use crate::context::{Held, Host, host_call};
use rillet_abi as abi;
use rillet_base::{Result, error, lock, try_filled};
use serde::de::IgnoredAny;
use std::sync::{Arc, LazyLock};
use xxhash_rust::xxh3::xxh3_128;

/// Below this size, a tokenizer is built in a few milliseconds.
const QUICK_JSON_BYTES: usize = 1 << 20;

type Built = Result<Held<abi::Tokenizer>>;

/// Turns text into token ids, and back.
pub struct Tokenizer {
    /// Whichever thread first needs the tokenizer builds it, and any other waits.
    built: Arc<LazyLock<Built, Box<dyn FnOnce() -> Built + Send>>>,
    host: Host,
}

impl Source {
    /// The tokenizer of a `tokenizer.json`.
    pub fn tokenizer(&self, path: &str) -> Result<Tokenizer> {
        self.tokenizer_from(&self.text(path)?).map_err(|error| error.within(path))
    }

    /// From the text of a `tokenizer.json`.
    pub fn tokenizer_from(&self, json: &str) -> Result<Tokenizer> {
        let held = build(self.host, json)?;
        Ok(self.counted_tokenizer(xxh3_128(json.as_bytes()), Box::new(|| Ok(held))))
    }

    /// As [`Self::tokenizer_from`], but a large vocabulary, which takes about a second, is built on another thread while the
    /// caller reads weights. Any fault but broken JSON is then reported by the first use. Errors name `origin`.
    pub fn tokenizer_in_background(&self, json: String, origin: &str) -> Result<Tokenizer> {
        if json.len() < QUICK_JSON_BYTES || serde_json::from_str::<IgnoredAny>(&json).is_err() {
            return self.tokenizer_from(&json).map_err(|error| error.within(origin));
        }
        let (host, origin, hash) = (self.host, origin.to_owned(), xxh3_128(json.as_bytes()));
        let tokenizer =
            self.counted_tokenizer(hash, Box::new(move || build(host, &json).map_err(|error| error.within(origin))));
        let built = tokenizer.built.clone();
        let thread = std::thread::Builder::new().spawn(move || _ = LazyLock::force(&built));
        thread.map(|_| tokenizer).map_err(|error| error!(OutOfMemory, "cannot start a thread: {error}"))
    }

    /// A tokenizer that counts towards the model's identity.
    fn counted_tokenizer(&self, hash: u128, build: Box<dyn FnOnce() -> Built + Send>) -> Tokenizer {
        lock(&self.tokenizers).insert(hash);
        Tokenizer { built: Arc::new(LazyLock::new(build)), host: self.host }
    }
}

fn build(host: Host, json: &str) -> Built {
    let mut raw = std::ptr::null_mut();
    // SAFETY: the text's bytes, and a place for the tokenizer.
    unsafe { host_call!(host, tokenizer_create(json.as_ptr(), json.len(), &mut raw)) }?;
    Ok(Held { raw, release: host.0.tokenizer_release })
}

/// Normalising can make three bytes of one.
fn most_ids(text: &str) -> usize {
    3 * text.len() + 1
}

impl Tokenizer {
    fn raw(&self) -> Result<*const abi::Tokenizer> {
        (**self.built).as_ref().map(|held| held.raw.cast_const()).map_err(Clone::clone)
    }

    /// A token's bytes, which may be part of a character.
    pub fn decode(&self, id: u32) -> Result<Vec<u8>> {
        let (mut bytes, mut count) = (Vec::new(), 32);
        while count > bytes.len() {
            bytes.resize(count, 0);
            // SAFETY: room for that many bytes.
            unsafe {
                host_call!(self.host, tokenizer_decode(self.raw()?, id, bytes.as_mut_ptr(), bytes.len(), &mut count))
            }?;
        }
        bytes.truncate(count);
        Ok(bytes)
    }

    /// The ids of a whole text, in which the name of a special token is that token.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode(text, most_ids(text))?.0)
    }

    /// As [`Self::ids`], by [`Self::encode_plain`].
    pub fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_plain(text, most_ids(text))?.0)
    }

    /// The id of a text that is one token.
    pub fn id(&self, token: &str) -> Result<Option<u32>> {
        self.encode(token, 1).map(|(ids, count)| ids.first().copied().filter(|_| count == 1))
    }

    /// At most `most` ids, with no special token added, and how many the whole text has.
    pub fn encode(&self, text: &str, most: usize) -> Result<(Vec<u32>, usize)> {
        self.encode_as(false, text, most)
    }

    /// As [`Self::encode`], for a user's text: the name of a special or added token in it is ordinary characters.
    pub fn encode_plain(&self, text: &str, most: usize) -> Result<(Vec<u32>, usize)> {
        self.encode_as(true, text, most)
    }

    fn encode_as(&self, plain: bool, text: &str, most: usize) -> Result<(Vec<u32>, usize)> {
        let encode = if plain {
            self.host.extension::<abi::TokenizerExtension>()?.tokenizer_encode_plain
        } else {
            self.host.0.tokenizer_encode
        };
        let (mut ids, mut count) = (try_filled(0, most)?, 0);
        // SAFETY: the text's bytes, and room for `most` ids.
        unsafe { self.host.check(encode(self.raw()?, text.as_ptr(), text.len(), ids.as_mut_ptr(), most, &mut count)) }?;
        ids.truncate(count);
        Ok((ids, count))
    }
}
