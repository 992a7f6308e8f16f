//! The umT5 text encoder (arXiv:2304.09151), with its tokenizer. A family usually holds it as a [`TextEncoder`].

mod clean;
mod encoder;
mod sentencepiece;

pub use clean::clean;
pub use encoder::TextEncoder;
pub use sentencepiece::open_tokenizer;

use crate::{Checkpoint, DryRun, Linear, LoadOverrides, Loader, Matrices, Norm, Residual, multiply};
use rillet_sdk::{
    Attention, Context, Dtype, Extent, Map, Result, Tensor, Tokenizer, WeightFile, WeightRequest, ensure,
};

const EPSILON: f32 = 1e-6;
const END_TOKEN: u32 = 1;
const BUCKETS: usize = 32;
/// The least distance of each bucket that holds more than one.
const BUCKET_STARTS: [usize; 8] = [8, 12, 16, 23, 32, 46, 64, 91];
/// The most bytes of a prompt. It is far more than the encoder can take in, and bounds the work of cleaning and
/// tokenizing.
const LONGEST_TEXT: usize = 1 << 20;

/// The encoder's files and sizes. It holds no weights: those are [`Layers`], or are read as they are needed.
pub struct Umt5 {
    /// The tensors, under Wan's names.
    pub checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    /// The width of the embeddings that the encoder returns.
    pub width: usize,
    vocabulary: usize,
    inner_width: usize,
    ffn_width: usize,
    heads: usize,
    layers: usize,
    most_tokens: usize,
}

/// The weights of every layer, on the device or offloaded.
pub struct Layers(crate::Layers<Layer>);

#[derive(Clone)]
struct Layer {
    norm1: Tensor,
    qkv: [Linear; 3],
    o: Linear,
    /// `[heads, 2 · most tokens − 1]`: the bias of each `key − query`, with 0 in the middle.
    biases: Tensor,
    norm2: Tensor,
    gate: Linear,
    fc1: Linear,
    fc2: Linear,
}

impl Matrices for Layer {
    const SPLITS: bool = false;

    fn matrices(&mut self) -> Vec<&mut Tensor> {
        let others = [&mut self.o, &mut self.gate, &mut self.fc1, &mut self.fc2];
        self.qkv.iter_mut().chain(others).map(Linear::matrix).collect()
    }
}

fn transformers_name(name: &str) -> String {
    const PARTS: [(&str, &str); 7] = [
        ("norm1.", "0.layer_norm."),
        ("norm2.", "1.layer_norm."),
        ("attn.", "0.SelfAttention."),
        ("pos_embedding.embedding.", "0.SelfAttention.relative_attention_bias."),
        ("ffn.gate.0.", "1.DenseReluDense.wi_0."),
        ("ffn.fc1.", "1.DenseReluDense.wi_1."),
        ("ffn.fc2.", "1.DenseReluDense.wo."),
    ];
    match name.strip_prefix("blocks.").and_then(|rest| rest.split_once('.')) {
        Some((layer, part)) => {
            let renamed = PARTS.iter().find_map(|(from, to)| Some(format!("{to}{}", part.strip_prefix(from)?)));
            format!("encoder.block.{layer}.layer.{}", renamed.as_deref().unwrap_or(part))
        }
        None if name == "norm.weight" => "encoder.final_layer_norm.weight".into(),
        None => name.replace("token_embedding.", "shared."),
    }
}

fn gguf_name(name: &str) -> String {
    const PARTS: [(&str, &str); 10] = [
        ("token_embedding.", "token_embd."),
        ("blocks.", "enc.blk."),
        (".norm1.", ".attn_norm."),
        (".norm2.", ".ffn_norm."),
        (".attn.", ".attn_"),
        (".pos_embedding.embedding.", ".attn_rel_b."),
        (".ffn.gate.0.", ".ffn_gate."),
        (".ffn.fc1.", ".ffn_up."),
        (".ffn.fc2.", ".ffn_down."),
        ("^norm.", "enc.output_norm."),
    ];
    PARTS.iter().fold(format!("^{name}"), |name, (from, to)| name.replace(from, to)).replace('^', "")
}

fn bucket(query: usize, key: usize) -> usize {
    let distance = query.abs_diff(key);
    let near = if distance < 8 { distance } else { 7 + BUCKET_STARTS.partition_point(|start| *start <= distance) };
    near + if key > query { BUCKETS / 2 } else { 0 }
}

impl Umt5 {
    /// Checks that the embeddings have the width that a network `takes`. `user` is that network's file, for the error
    /// message.
    pub fn check_width(&self, takes: usize, user: &str) -> Result<()> {
        let (path, gives) = (&self.checkpoint.file.path, self.width);
        ensure!(gives == takes, BadFile, "{path} gives text of width {gives}, but {user} takes {takes}");
        Ok(())
    }

    /// Opens a checkpoint whose tensor names are those of Wan, `transformers` or GGUF, and takes the sizes from its
    /// shapes. Prompts are cut to `most_tokens`.
    pub fn open(file: WeightFile, tokenizer: Tokenizer, most_tokens: usize) -> Result<Self> {
        let mut checkpoint = Checkpoint::new(file, &[], &["text_encoders.", "umt5xxl.", "transformer."])?;
        let layers = ["blocks.", "encoder.block.", "enc.blk."]
            .map(|prefix| checkpoint.count_layers(prefix))
            .into_iter()
            .fold(0, usize::max);
        if checkpoint.has("encoder.final_layer_norm.weight") || checkpoint.has("shared.weight") {
            checkpoint.set_alias(transformers_name);
        } else if checkpoint.has("token_embd.weight") {
            checkpoint.set_alias(gguf_name);
        }
        let [vocabulary, width] = checkpoint.shape("token_embedding.weight")?;
        let [inner_width, _] = checkpoint.shape("blocks.0.attn.q.weight")?;
        let [ffn_width, _] = checkpoint.shape("blocks.0.ffn.fc1.weight")?;
        let [_, heads] = checkpoint.shape("blocks.0.pos_embedding.embedding.weight")?;
        ensure!(
            inner_width.is_multiple_of(heads),
            BadFile,
            "{}: {heads} heads do not divide {inner_width}",
            checkpoint.file.path
        );
        Ok(Self { checkpoint, tokenizer, width, vocabulary, inner_width, ffn_width, heads, layers, most_tokens })
    }

    /// Checks every tensor without reading it.
    pub fn dry_run(&self, context: &Context) -> Result<DryRun> {
        let dry_run = self.checkpoint.dry_run(context, |loader| {
            self.embeddings(loader, &[])?;
            loader.floats("norm.weight", &[self.width])?;
            self.layers_from(loader)
        })?;
        self.checkpoint.report_unused(context, &dry_run.names, |name| {
            ["encoder.embed_tokens.weight", sentencepiece::COMFYUI_TENSOR].contains(&name)
        })?;
        Ok(dry_run)
    }

    /// Reads every layer into device memory.
    pub fn load(&self, context: &Context) -> Result<Layers> {
        self.layers_from(&self.checkpoint.loader(context))
    }

    /// As [`Self::load`], but offloads the layers.
    pub fn load_offloaded(&self, context: &Context) -> Result<Layers> {
        let (replacements, stale) = (&Map::new(), &Default::default());
        let overrides = LoadOverrides { cache: Default::default(), replacements, stale, offloads: true };
        let mut loader = self.checkpoint.loader(context);
        loader.overrides = Some(&overrides);
        self.layers_from(&loader)
    }

    fn layers_from(&self, loader: &Loader) -> Result<Layers> {
        crate::Layers::load(loader, "loading the text encoder", "blocks", self.layers, |loader, _| self.layer(loader))
            .map(Layers)
    }

    /// The table is large and a text needs few rows, so it is never loaded whole.
    fn embeddings(&self, loader: &Loader, ids: &[usize]) -> Result<Tensor> {
        let (shape, dtype) = (&[self.vocabulary, self.width], Some(loader.context.dtype()));
        loader.read(WeightRequest {
            name: "token_embedding.weight",
            shape,
            dtype,
            rows: Some(ids),
            ..Default::default()
        })
    }

    fn layer(&self, loader: &Loader) -> Result<Layer> {
        let Self { width, inner_width, ffn_width, heads, most_tokens, .. } = *self;
        let linear = |name: &str, outputs, inputs| match loader.context.wants_int8(rillet_sdk::abi::INT8_TEXT_ENCODER) {
            true => Linear::load_int8_weights(&loader.at(name), [outputs, inputs]),
            false => Linear::load_unbiased(&loader.at(name), &[outputs, inputs]),
        };
        let buckets: Vec<usize> = (0..2 * most_tokens - 1).map(|key| bucket(most_tokens - 1, key)).collect();
        Ok(Layer {
            norm1: loader.floats("norm1.weight", &[width])?,
            qkv: [
                linear("attn.q", inner_width, width)?,
                linear("attn.k", inner_width, width)?,
                linear("attn.v", inner_width, width)?,
            ],
            o: linear("attn.o", width, inner_width)?,
            biases: loader.read(WeightRequest {
                name: "pos_embedding.embedding.weight",
                shape: &[BUCKETS, heads],
                dtype: Some(Dtype::F32),
                rows: Some(&buckets),
                axes: Some(&[1, 0]),
                ..Default::default()
            })?,
            norm2: loader.floats("norm2.weight", &[width])?,
            gate: linear("ffn.gate.0", ffn_width, width)?,
            fc1: linear("ffn.fc1", ffn_width, width)?,
            fc2: linear("ffn.fc2", width, ffn_width)?,
        })
    }

    /// Refuses a prompt of more than 1 MiB.
    pub fn check_length(text: &str) -> Result<()> {
        ensure!(
            text.len() <= LONGEST_TEXT,
            InvalidArgument,
            "a prompt of {} bytes is too long; the most is {LONGEST_TEXT}",
            text.len()
        );
        Ok(())
    }

    /// Cleans the text, and returns its token ids with the end token. A text that has too many is cut, with a warning.
    pub fn tokenize(&self, context: &Context, text: &str) -> Result<Vec<usize>> {
        Self::check_length(text)?;
        let (ids, count) = self.tokenizer.encode_plain(&clean(text), self.most_tokens - 1)?;
        if count > ids.len() {
            context.warn(&format!("a prompt has {count} tokens; only the first {} are used", ids.len()));
        }
        let beyond = ids.iter().find(|id| **id as usize >= self.vocabulary);
        ensure!(
            beyond.is_none(),
            BadFile,
            "the tokenizer gave the id {beyond:?}, which {} lacks",
            self.checkpoint.file.path
        );
        Ok(ids.into_iter().chain([END_TOKEN]).map(|id| id as usize).collect())
    }

    /// Returns the embeddings `[ids, width]`, in scratch memory. Without `resident` layers, each layer is read, used
    /// and freed in turn.
    pub fn encode(&self, context: &Context, resident: Option<&Layers>, ids: &[usize]) -> Result<Tensor> {
        let (_range, loader) = (context.trace(c"encode text"), self.checkpoint.loader(context));
        let x = context.stage(&self.embeddings(&loader, ids)?, context.dtype())?;
        if let Some(Layers(layers)) = resident {
            layers.each(context, 0..self.layers).try_for_each(|next| self.run_layer(context, &next?.1, &x))?;
            layers.mark_idle(context)?;
        } else {
            for index in 0..self.layers {
                context.check_cancelled()?;
                self.run_layer(context, &self.layer(&loader.at("blocks").at(index))?, &x)?;
            }
        }
        Norm::rms(EPSILON, &loader.floats("norm.weight", &[self.width])?).apply(context, &x, &x)?;
        context.check_finite(&x, c"the text encoder's output").map(|()| x)
    }

    fn run_layer(&self, context: &Context, layer: &Layer, x: &Tensor) -> Result<()> {
        let (count, heads) = (x.shape()[0], self.heads);
        let by_head = |tensor: Tensor| tensor.split(1, self.inner_width / heads);
        let h = Residual::new(x.clone()).normalize(context, Norm::rms(EPSILON, &layer.norm1))?;
        let [q, k, v] = layer.qkv.each_ref().map(|linear| linear.apply(context, &h).map(by_head));
        let mixed = context.activations(&[count, self.inner_width])?;
        let bias =
            layer.biases.strided(self.most_tokens - 1, &[count, heads, count], &[-1, layer.biases.strides()[0], 1]);
        context.attend(&Attention {
            bias: Some(bias),
            scale: 1.0,
            ..Attention::new(q?, vec![Extent::new(k?, v?)], by_head(mixed.clone()))
        })?;
        layer.o.add_into(context, &mixed, x)?;

        Norm::rms(EPSILON, &layer.norm2).apply(context, x, &h)?;
        let hidden = layer.gate.apply_with_gelu(context, &h)?;
        multiply(context, &hidden, &layer.fc1.apply(context, &h)?)?;
        layer.fc2.add_into(context, &hidden, x)
    }
}
