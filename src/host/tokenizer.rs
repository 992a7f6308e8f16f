//! Tokenizers.

use super::give;
use crate::api::error::report;
use rillet_abi as abi;
use rillet_base::{Result, ensure, error, ffi};
use tokenizers::{DecoderWrapper, Tokenizer};

const LONGEST_TEXT: usize = 4 << 20;

pub unsafe extern "C" fn create(json: *const u8, bytes: usize, made: *mut *mut abi::Tokenizer) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    report(|| unsafe {
        let (made, unusable) =
            (ffi::output(made, "tokenizer")?, |error| error!(BadFile, "it is not a tokenizer: {error}"));
        let mut tokenizer = Tokenizer::from_bytes(ffi::slice(json, bytes, "the JSON")?).map_err(unusable)?;
        // Lengths are the family's business.
        tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
        made.write(give(tokenizer));
        Ok(())
    })
}

/// Writes as many of the values as fit.
///
/// # Safety
/// `to` is null, or has room for `capacity` values.
unsafe fn copy_out<T: Copy>(values: &[T], to: *mut T, capacity: usize, what: &str) -> Result<()> {
    for (index, value) in values.iter().take(capacity).enumerate() {
        // SAFETY: the index is below `capacity`.
        unsafe { ffi::output(to.wrapping_add(index), what) }?.write(*value);
    }
    Ok(())
}

pub unsafe extern "C" fn encode(
    tokenizer: *const abi::Tokenizer,
    text: *const u8,
    text_bytes: usize,
    ids: *mut u32,
    capacity: usize,
    count: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header; no more than `capacity` ids are written.
    report(|| unsafe {
        let (tokenizer, count) =
            (ffi::reference(tokenizer.cast::<Tokenizer>(), "the tokenizer")?, ffi::output(count, "count")?);
        ensure!(
            text_bytes <= LONGEST_TEXT,
            InvalidArgument,
            "a text of {text_bytes} bytes is too long; the most is {LONGEST_TEXT}"
        );
        let text = str::from_utf8(ffi::slice(text, text_bytes, "the text")?)
            .map_err(|_| error!(InvalidArgument, "the text is not UTF-8"))?;
        let encoding =
            tokenizer.encode_fast(text, false).map_err(|error| error!(InvalidArgument, "cannot tokenize: {error}"))?;
        copy_out(encoding.get_ids(), ids, capacity, "ids")?;
        count.write(encoding.len());
        Ok(())
    })
}

/// A byte-level vocabulary writes printable bytes as themselves, and the others in turn from U+0100 on.
fn byte_of(character: char) -> Option<u8> {
    let mut unprintable = (0..=255).filter(|byte| !matches!(byte, 33..=126 | 161..=172 | 174..=255));
    u8::try_from(character).ok().or_else(|| unprintable.nth(character as usize - 256))
}

/// The library gives only whole characters.
fn bytes_of(tokenizer: &Tokenizer, id: u32) -> Result<Vec<u8>> {
    let Some(token) = tokenizer.id_to_token(id) else { return Ok(Vec::new()) };
    match tokenizer.get_decoder() {
        _ if tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id) => Ok(token.into()),
        Some(DecoderWrapper::ByteLevel(_)) => {
            Ok(token.chars().map(byte_of).collect::<Option<_>>().unwrap_or(token.into()))
        }
        _ => tokenizer
            .decode(&[id], false)
            .map(Vec::from)
            .map_err(|error| error!(BadFile, "cannot decode {id}: {error}")),
    }
}

pub unsafe extern "C" fn decode(
    tokenizer: *const abi::Tokenizer,
    id: u32,
    bytes: *mut u8,
    capacity: usize,
    count: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header; no more than `capacity` bytes are written.
    report(|| unsafe {
        let (token, count) =
            (bytes_of(ffi::reference(tokenizer.cast(), "the tokenizer")?, id)?, ffi::output(count, "count")?);
        copy_out(&token, bytes, capacity, "bytes")?;
        count.write(token.len());
        Ok(())
    })
}

pub unsafe extern "C" fn release(tokenizer: *mut abi::Tokenizer) {
    // SAFETY: `create` made it.
    unsafe { super::release::<Tokenizer, _>(tokenizer) }
}
