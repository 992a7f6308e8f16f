//! A `tokenizer.json`, as the core runs it.

use crate::context::{Held, Host, host_call};
use rillet_abi as abi;
use rillet_base::{Result, try_filled};

pub struct Tokenizer {
    pub(crate) tokenizer: Held<abi::Tokenizer>,
    pub(crate) host: Host,
}

/// Normalising can make three bytes of one.
fn most_ids(text: &str) -> usize {
    3 * text.len() + 1
}

impl Tokenizer {
    /// A token's bytes, which may be part of a character.
    pub fn decode(&self, id: u32) -> Result<Vec<u8>> {
        let (mut bytes, mut count) = (Vec::new(), 32);
        while count > bytes.len() {
            bytes.resize(count, 0);
            // SAFETY: room for that many bytes.
            unsafe {
                host_call!(
                    self.host,
                    tokenizer_decode(self.tokenizer.raw, id, bytes.as_mut_ptr(), bytes.len(), &mut count)
                )
            }?;
        }
        bytes.truncate(count);
        Ok(bytes)
    }

    /// Those of a whole text.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode(text, most_ids(text))?.0)
    }

    /// As [`Self::ids`], by [`Self::encode_plain`].
    pub fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_plain(text, most_ids(text))?.0)
    }

    /// That of a text that is one token.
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
        unsafe {
            self.host.check(encode(self.tokenizer.raw, text.as_ptr(), text.len(), ids.as_mut_ptr(), most, &mut count))
        }?;
        ids.truncate(count);
        Ok((ids, count))
    }
}
