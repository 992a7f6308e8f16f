//! Qwen2's tokenizer, from either form of its files.

use crate::llm::{ControlTokens, TextLimits, special_id, text_ids};
use crate::read_config;
use rillet_sdk::{Result, Source, Tokenizer, ensure, error};
use serde_json::{Value as Json, json};

const PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Qwen2's tokenizer, and the ids of its delimiters.
pub struct Vocabulary {
    /// The tokenizer itself.
    pub tokenizer: Tokenizer,
    /// `<|im_start|>` and `<|im_end|>`, which go around a text.
    text_delimiters: Result<[u32; 2]>,
    /// `<|vision_start|>` and `<|vision_end|>`, which go around an image.
    image_delimiters: Result<[u32; 2]>,
    limits: TextLimits,
}

/// The `tokenizer.json` that `vocab.json` and `merges.txt` stand for.
fn assemble(source: &Source, path: impl Fn(&str) -> String) -> Result<Json> {
    let (merges, settings) = (source.text(&path("merges.txt"))?, read_config(source, &path("tokenizer_config.json"))?);
    let mut vocab = source.json(&path("vocab.json"))?;
    ensure!(vocab.is_object(), BadFile, "vocab.json must map tokens to ids");
    let merges: Vec<&str> = merges
        .lines()
        .enumerate()
        .filter(|(index, line)| !(line.is_empty() || *index == 0 && line.starts_with("#version")))
        .map(|pair| pair.1)
        .collect();
    let mut added = Vec::new();
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let (id, text) = id
            .parse::<u32>()
            .ok()
            .zip(token["content"].as_str())
            .ok_or_else(|| error!(BadFile, "tokenizer_config.json: the added token {id} is {token}"))?;
        // Without this entry the tokenizer would give the token a new id.
        vocab[text] = id.into();
        added.push(json!({"id": id, "content": text, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false}));
    }
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": false});
    Ok(json!({
        "version": "1.0", "added_tokens": added, "normalizer": {"type": "NFC"}, "decoder": bytes,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }))
}

impl Vocabulary {
    /// `path` gives each of the tokenizer's files its path in the source.
    pub fn open(source: &Source, path: impl Fn(&str) -> String, limits: TextLimits) -> Result<Self> {
        let has = |name| source.has(&path(name));
        let tokenizer = if has("tokenizer.json") {
            source.tokenizer(&path("tokenizer.json"))?
        } else {
            ensure!(
                has("vocab.json"),
                NotFound,
                "the model's folder has no tokenizer.json, and no vocab.json with merges.txt"
            );
            source
                .tokenizer_from(&assemble(source, &path)?.to_string())
                .map_err(|error| error.within("vocab.json and merges.txt"))?
        };
        let id = |name| special_id(&tokenizer, name, limits.vocabulary);
        let both = |first, second| Ok([id(first)?, id(second)?]);
        Ok(Self {
            text_delimiters: both("<|im_start|>", "<|im_end|>"),
            image_delimiters: both("<|vision_start|>", "<|vision_end|>"),
            tokenizer,
            limits,
        })
    }

    /// `<|im_start|>` and `<|im_end|>`.
    pub fn text_delimiters(&self) -> Result<[u32; 2]> {
        self.text_delimiters.clone()
    }

    /// `<|vision_start|>` and `<|vision_end|>`.
    pub fn image_delimiters(&self) -> Result<[u32; 2]> {
        self.image_delimiters.clone()
    }

    /// A text's ids.
    pub fn ids(&self, text: &str, control: ControlTokens) -> Result<Vec<u32>> {
        text_ids(&self.tokenizer, text, control, self.limits)
    }

    /// The text's ids between its two delimiters.
    pub fn block(&self, text: &str, control: ControlTokens) -> Result<Vec<u32>> {
        let ([start, end], ids) = (self.text_delimiters()?, self.ids(text, control)?);
        Ok([&[start], &ids[..], &[end]].concat())
    }
}
