//! Tokenizers.

use super::give;
use crate::ffi::error::report;
use rillet_abi as abi;
use rillet_base::{Result, check_host_memory, ensure, error, ffi};
use tokenizers::{
    DecoderWrapper, Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer,
};

const LONGEST_TEXT: usize = 4 << 20;
/// About what the library takes for each byte of a `tokenizer.json`, and of a text. It cannot report a lack of memory.
const BYTES_A_JSON_BYTE: usize = 32;
const BYTES_A_TEXT_BYTE: usize = 400;

pub unsafe extern "C" fn create(json: *const u8, bytes: usize, made: *mut *mut abi::Tokenizer) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    report(|| unsafe {
        let (made, unusable) =
            (ffi::output(made, "tokenizer")?, |error| error!(BadFile, "it is not a tokenizer: {error}"));
        check_host_memory(bytes.saturating_mul(BYTES_A_JSON_BYTE))?;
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

/// Adds the ids of one word. A Unigram model has control tokens in its own vocabulary, so it is given such a token's text again
/// in two halves.
fn add_plain_word(tokenizer: &Tokenizer, word: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
    let (model, added) = (tokenizer.get_model(), tokenizer.get_added_vocabulary().get_added_tokens_decoder());
    for token in model.tokenize(word)? {
        let text = word.get(token.offsets.0..token.offsets.1).unwrap_or_default();
        let is_control = added.contains_key(&token.id) && model.token_to_id(text) == Some(token.id);
        match text.char_indices().last().filter(|(last, _)| is_control && *last > 0) {
            Some((last, _)) => {
                [&text[..last], &text[last..]].iter().try_for_each(|half| add_plain_word(tokenizer, half, ids))?
            }
            None => ids.push(token.id),
        }
    }
    Ok(())
}

/// The library's pipeline, without its first stage, which picks out the added tokens.
fn plain_ids(tokenizer: &Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
    let (mut words, mut ids) = (PreTokenizedString::from(text), Vec::new());
    if let Some(normalizer) = tokenizer.get_normalizer() {
        words.normalize(|text| normalizer.normalize(text))?;
    }
    if let Some(splitter) = tokenizer.get_pre_tokenizer().filter(|_| !text.is_empty()) {
        splitter.pre_tokenize(&mut words)?;
    }
    for (word, ..) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
        add_plain_word(tokenizer, word, &mut ids)?;
    }
    Ok(ids)
}

/// # Safety
/// The arguments are as the header gives them for `tokenizer_encode`.
unsafe fn encode_with(
    ids_of: fn(&Tokenizer, &str) -> tokenizers::Result<Vec<u32>>,
    tokenizer: *const abi::Tokenizer,
    (text, text_bytes): (*const u8, usize),
    (ids, capacity, count): (*mut u32, usize, *mut usize),
) -> *mut abi::Error {
    // SAFETY: the caller's promise; no more than `capacity` ids are written.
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
        check_host_memory(text_bytes * BYTES_A_TEXT_BYTE)?;
        let all = ids_of(tokenizer, text).map_err(|error| error!(InvalidArgument, "cannot tokenize: {error}"))?;
        copy_out(&all, ids, capacity, "ids")?;
        count.write(all.len());
        Ok(())
    })
}

pub unsafe extern "C" fn encode(
    tokenizer: *const abi::Tokenizer,
    text: *const u8,
    text_bytes: usize,
    ids: *mut u32,
    capacity: usize,
    count: *mut usize,
) -> *mut abi::Error {
    let ids_of = |tokenizer: &Tokenizer, text: &str| Ok(tokenizer.encode_fast(text, false)?.get_ids().to_vec());
    // SAFETY: the plugin keeps to the header.
    unsafe { encode_with(ids_of, tokenizer, (text, text_bytes), (ids, capacity, count)) }
}

pub unsafe extern "C" fn encode_plain(
    tokenizer: *const abi::Tokenizer,
    text: *const u8,
    text_bytes: usize,
    ids: *mut u32,
    capacity: usize,
    count: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { encode_with(plain_ids, tokenizer, (text, text_bytes), (ids, capacity, count)) }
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

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn control_tokens_in_plain_text_are_characters() {
        let added = |id: u32, content: &str, special: bool| {
            json!({"id": id, "content": content, "special": special, "single_word": false, "lstrip": false,
                "rstrip": false, "normalized": false})
        };
        let pieces = ["<unk>", "</s>", "▁", "▁a", "<", "/", "s", ">", "t", "u", "n", "k"];
        let vocabulary: Vec<_> = pieces.iter().map(|piece| (piece, -1.0)).collect();
        let json = json!({
            "added_tokens": [added(0, "<unk>", true), added(1, "</s>", true), added(12, "<t>", false)],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
            "model": {"type": "Unigram", "unk_id": 0, "vocab": vocabulary},
        });
        let tokenizer = Tokenizer::from_bytes(json.to_string()).unwrap();
        let usual = |text: &str| tokenizer.encode_fast(text, false).unwrap().get_ids().to_vec();
        assert_eq!(usual("a</s><t>"), [3, 1, 12]);
        assert_eq!(plain_ids(&tokenizer, "a</s><t>").unwrap(), [3, 4, 5, 6, 7, 4, 8, 7]);
        assert_eq!(plain_ids(&tokenizer, "<unk>").unwrap(), [2, 4, 9, 10, 11, 7]);
        for text in ["", "a a ??s"] {
            assert_eq!(plain_ids(&tokenizer, text).unwrap(), usual(text));
        }
    }
}
