//! umT5's tokenizer in the forms that are no `tokenizer.json`: a `spiece.model`, the same as a tensor of ComfyUI's encoder, and a
//! GGUF's metadata. Each becomes the `tokenizer.json` that `transformers` would write of it.

use base64::Engine;
use prost::Message;
use rillet_sdk::{Context, Dtype, Result, Source, Tensor, Tokenizer, WeightFile, WeightRequest, bail, ensure, error};
use serde_json::json;

/// The tensor in which ComfyUI keeps the bytes of `spiece.model`.
pub const COMFYUI_TENSOR: &str = "spiece_model";
const GGUF_PREFIX: &str = "gguf/tokenizer.ggml.";
const UNIGRAM: i32 = 1;
// The types of pieces, which GGUF numbers as SentencePiece does.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;

/// The fields of SentencePiece's `ModelProto` that decide how a text is split.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = 1)]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = 2)]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = 3)]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = 1)]
    text: String,
    #[prost(float, tag = 2)]
    score: f32,
    #[prost(int32, tag = 3)]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = 3)]
    algorithm: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = 2)]
    charsmap: Vec<u8>,
    #[prost(bool, optional, tag = 3)]
    add_dummy_prefix: Option<bool>,
}

impl Model {
    fn parse(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).map_err(|error| error!(BadFile, "it is not a SentencePiece model: {error}"))
    }

    fn from_gguf(context: &Context, file: &WeightFile) -> Result<Self> {
        let read = |key: &str, dtype| read_tensor(context, file, &format!("{GGUF_PREFIX}{key}"), dtype);
        let need =
            |key: &str, dtype| read(key, dtype)?.ok_or_else(|| error!(BadFile, "it has no `tokenizer.ggml.{key}`"));
        let (texts, scores, kinds) =
            (need("tokens", Dtype::U8)?, need("scores", Dtype::F32)?, need("token_type", Dtype::I32)?);
        let (mut rest, mut pieces) = (texts.as_slice::<u8>(), Vec::new());
        for (score, kind) in scores.as_slice::<f32>().iter().zip(kinds.as_slice::<i32>()) {
            let next = rest
                .split_first_chunk()
                .and_then(|(length, rest)| rest.split_at_checked(usize::from_le_bytes(*length)));
            let (text, after) = next.ok_or_else(|| error!(BadFile, "it has fewer tokens than scores"))?;
            pieces.push(Piece { text: String::from_utf8_lossy(text).into_owned(), score: *score, kind: *kind });
            rest = after;
        }
        ensure!(rest.is_empty(), BadFile, "it has more tokens than scores");
        let normalizer = Normalizer {
            charsmap: read("precompiled_charsmap", Dtype::U8)?.map(|bytes| bytes.to_vec()).unwrap_or_default(),
            add_dummy_prefix: read("add_space_prefix", Dtype::U8)?.map(|flag| flag.as_slice::<u8>() != [0]),
        };
        Ok(Self { pieces, trainer: None, normalizer: Some(normalizer) })
    }

    /// The text of the `tokenizer.json`. A model's identity hashes it, so its bytes must not change. The publisher's
    /// file has no byte fallback, so this one has none, whatever the model says.
    fn to_json(&self) -> Result<String> {
        let algorithm = self.trainer.as_ref().and_then(|trainer| trainer.algorithm).unwrap_or(UNIGRAM);
        let unknown = self.pieces.iter().position(|piece| piece.kind == UNKNOWN);
        ensure!(algorithm == UNIGRAM && unknown.is_some(), BadFile, "it is not a Unigram model, as umT5's is");
        let specials = (self.pieces.iter().enumerate()).filter(|(_, piece)| [UNKNOWN, CONTROL].contains(&piece.kind)).map(
            |(id, piece)| {
                json!({"id": id, "content": piece.text, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
            },
        );
        let charsmap = self.normalizer.as_ref().map(|normalizer| &normalizer.charsmap).filter(|map| !map.is_empty());
        let charsmap = charsmap.map(
            |map| json!({"type": "Precompiled", "precompiled_charsmap": base64::engine::general_purpose::STANDARD.encode(map)}),
        );
        let spaces = json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "});
        let has_prefix = self.normalizer.as_ref().and_then(|normalizer| normalizer.add_dummy_prefix).unwrap_or(true);
        let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": if has_prefix { "always" } else { "never" }});
        let vocabulary: Vec<_> = self.pieces.iter().map(|piece| (&piece.text, f64::from(piece.score))).collect();
        let tokenizer = json!({
            "added_tokens": specials.collect::<Vec<_>>(),
            "normalizer": {"type": "Sequence", "normalizers": charsmap.into_iter().chain([spaces]).collect::<Vec<_>>()},
            "pre_tokenizer": metaspace,
            "decoder": metaspace,
            "model": {"type": "Unigram", "unk_id": unknown, "vocab": null},
        });
        // The vocabulary is written directly, since a `Value` of 256k pieces would make half a million allocations.
        // No token's text can match the placeholder, because a quote inside a string is escaped.
        let vocabulary = serde_json::to_string(&vocabulary).map_err(|error| error!(BadFile, "{error}"))?;
        Ok(tokenizer.to_string().replacen(r#""vocab":null"#, &format!(r#""vocab":{vocabulary}"#), 1))
    }
}

fn read_tensor(context: &Context, file: &WeightFile, name: &str, dtype: Dtype) -> Result<Option<Tensor>> {
    let Some((shape, _)) = file.tensors.get(name) else { return Ok(None) };
    let tensor = file.read(context, &WeightRequest { name, shape, dtype: Some(dtype), ..Default::default() })?;
    context.to_host(&tensor, dtype).map(Some)
}

/// Opens the tokenizer at `path`, a `tokenizer.json` or a `spiece.model`; or with no path, the one inside the encoder's
/// file. A large vocabulary is built in the background, and a fault in it is reported at first use.
pub fn open_tokenizer(
    context: &Context,
    source: &Source,
    path: Option<&str>,
    encoder: &WeightFile,
) -> Result<Tokenizer> {
    let (origin, model) = match path {
        Some(path) if !path.ends_with(".model") => return source.tokenizer_in_background(source.text(path)?, path),
        Some(path) => (path.to_owned(), Model::parse(&source.bytes(path)?)),
        None => {
            let model = match read_tensor(context, encoder, COMFYUI_TENSOR, Dtype::U8)? {
                Some(bytes) => Model::parse(bytes.as_slice()),
                None if encoder.tensors.contains_key(&format!("{GGUF_PREFIX}tokens")) => {
                    Model::from_gguf(context, encoder)
                }
                None => bail!(
                    NotFound,
                    "{} holds no tokenizer, and the model's folder has no tokenizer.json or spiece.model; add umT5's, or set the option `tokenizer_file`",
                    encoder.path
                ),
            };
            (format!("the tokenizer in {}", encoder.path), model)
        }
    };
    let json = model.and_then(|model| model.to_json()).map_err(|error| error.within(&origin))?;
    source.tokenizer_in_background(json, &origin)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vocabulary_is_written_as_a_json_value_would_be() {
        let pieces =
            [("<unk>", 0.0, UNKNOWN), (r#""vocab":null"#, 0.0, CONTROL), ("▁a\n", -3.1e-7, 1), ("b", -12.3, 1)];
        let expected = json!(pieces.map(|(text, score, _): (_, f32, _)| (text, f64::from(score))));
        let pieces = pieces.map(|(text, score, kind)| Piece { text: text.into(), score, kind }).into();
        let text = Model { pieces, trainer: None, normalizer: None }.to_json().unwrap();
        let mut parsed: serde_json::Value = serde_json::from_str(&text).unwrap();
        parsed["model"]["vocab"] = expected;
        assert_eq!(text, parsed.to_string());
    }
}
