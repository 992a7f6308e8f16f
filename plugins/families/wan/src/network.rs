//! The diffusion transformer.

use rillet_nn::{GemmInput, Layers, Linear, Loader, Matrices, Norm, Residual, Rotation, combine};
use rillet_sdk::{Attention, Context, Cut, Dtype, Extent, Queries, Result, Split, Splitting, Tensor, abi, runs_of};
use std::ops::Range;

/// Latent rows and columns to a token.
pub const PATCH: usize = 2;

#[derive(Clone, Debug)]
pub struct Config {
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub layers: usize,
    /// The latents' channels, and then any conditioning's.
    pub in_channels: usize,
    pub out_channels: usize,
    pub freq_width: usize,
    pub text_width: usize,
    pub text_len: usize,
    pub epsilon: f32,
    pub qk_norm: bool,
    pub cross_norm: bool,
}

impl Config {
    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }
}

pub struct Network {
    pub config: Config,
    patch_embedding: Linear,
    text_embedding: [Linear; 2],
    time_embedding: [Linear; 2],
    time_projection: Linear,
    blocks: Layers<Block>,
    text_blocks: Layers<TextBlock>,
    head_modulation: Tensor,
    head: Linear,
}

#[derive(Clone)]
struct Block {
    modulation: Tensor,
    self_attention: Projections,
    norm3: Option<[Tensor; 2]>,
    cross_attention: CrossProjections,
    ffn: [Linear; 2],
}

#[derive(Clone)]
struct CrossProjections {
    q: Linear,
    o: Linear,
    norm_q: Option<Tensor>,
}

/// The rest of a block's cross-attention, which runs only for a new prompt.
#[derive(Clone)]
struct TextBlock {
    k: Linear,
    v: Linear,
    norm_k: Option<Tensor>,
}

#[derive(Clone)]
struct Projections {
    q: Linear,
    k: Linear,
    v: Linear,
    o: Linear,
    norm_q: Option<Tensor>,
    norm_k: Option<Tensor>,
}

/// A prompt as cross-attention sees it. The padding rows are all equal, so they are one key with a raised score.
pub struct Text {
    /// `[layers, keys then values, text_len, width]`
    rows: Tensor,
    /// `[text_len]`
    bias: Tensor,
    pub keys: usize,
}

/// Where self-attention's keys and values go, and what its queries see.
pub trait SelfAttention {
    /// How many of the last tokens give keys and values.
    fn new_tokens(&self) -> usize;
    /// Where they will be kept, if they can be made there.
    fn target(&self, context: &Context, layer: usize) -> Result<Option<Extent>>;
    /// Takes this rank's new keys and values, and attends with its queries if there are any.
    fn attend(
        &self,
        context: &Context,
        layer: usize,
        new: &Extent,
        queries: Option<Queries>,
        splitting: Splitting,
    ) -> Result<()>;
}

/// This rank's run of a pass's tokens, and of those that give keys.
struct Run {
    tokens: Range<usize>,
    keys: Range<usize>,
    split: [Split; 1],
}

impl Run {
    fn new(context: &Context, tokens: usize, new_tokens: usize) -> Self {
        let sequence = context.layout().sequence;
        let (queries, own) = (Cut::even(tokens, sequence.count), sequence.index..sequence.index + 1);
        let runs = runs_of(&queries.runs).map(|run| run.len().min(run.end.saturating_sub(tokens - new_tokens)));
        let keys = Cut { runs: runs.collect(), ..queries };
        Self { tokens: queries.runs_at(own.clone()), keys: keys.runs_at(own), split: [Split { queries, keys }] }
    }

    /// Its rows, where tables and angles are for those of every rank.
    fn of_tokens(&self, x: Tensor) -> Residual {
        Residual::new(x).within(self.tokens.start, self.split[0].queries.total())
    }

    fn of_keys(&self, x: Tensor) -> Residual {
        Residual::new(x).within(self.keys.start, self.split[0].keys.total())
    }
}

pub struct Inputs<'a> {
    /// f32 `[frames, in channels, H, W]`
    pub latents: &'a Tensor,
    /// `[frames, freq width]`
    pub time_features: &'a Tensor,
    pub text: &'a Text,
    pub query_rotation: &'a Rotation,
    pub key_rotation: &'a Rotation,
    pub attention: &'a dyn SelfAttention,
}

impl Inputs<'_> {
    fn splitting<'a>(&self, run: &'a Run) -> Splitting<'a> {
        Splitting { channels: Some(self.query_rotation.kept_channels), ..Splitting::new(&run.split) }
    }
}

/// A layer's number, and its self-attention.
type Layer<'a> = (usize, &'a Projections);

/// Reads `[1, count, width]`, with 1 added to the rows that scale, so that `1 + m` is never computed again.
fn modulation(loader: &Loader, count: usize, width: usize, scaling_rows: &[usize]) -> Result<Tensor> {
    loader.prepare(loader.floats("modulation", &[1, count, width])?, |stored| {
        let ones = (0..count * width).map(|index| f32::from(scaling_rows.contains(&(index / width)))).collect();
        let sum = loader.context.keep(&Tensor::from_f32(ones, &[count, width]), Dtype::F32)?;
        combine(loader.context, &[(1.0, &sum), (1.0, &stored)], &sum).map(|()| sum)
    })
}

fn square(loader: &Loader, config: &Config, name: &str) -> Result<Linear> {
    Linear::load_large(&loader.at(name), &[config.width; 2])
}

fn qk_norm(loader: &Loader, config: &Config, name: &str) -> Result<Option<Tensor>> {
    config.qk_norm.then(|| loader.at(name).floats("weight", &[config.width])).transpose()
}

impl Projections {
    fn load(loader: &Loader, config: &Config) -> Result<Self> {
        Ok(Self {
            q: square(loader, config, "q")?,
            k: square(loader, config, "k")?,
            v: square(loader, config, "v")?,
            o: square(loader, config, "o")?,
            norm_q: qk_norm(loader, config, "norm_q")?,
            norm_k: qk_norm(loader, config, "norm_k")?,
        })
    }
}

impl TextBlock {
    /// Guidance multiplies the error of the prompt's keys and values, which are made only once.
    fn load(loader: &Loader, config: &Config) -> Result<Self> {
        Ok(Self {
            k: square(loader, config, "k")?.unrounded(),
            v: square(loader, config, "v")?.unrounded(),
            norm_k: qk_norm(loader, config, "norm_k")?,
        })
    }
}

impl Matrices for TextBlock {
    const SPLITS: bool = false;

    fn matrices(&mut self) -> Vec<&mut Tensor> {
        [&mut self.k, &mut self.v].map(Linear::matrix).into()
    }
}

impl Block {
    fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let Config { width, ffn_width, .. } = *config;
        let norm3 = || Ok([loader.floats("norm3.weight", &[width])?, loader.floats("norm3.bias", &[width])?]);
        let cross = &loader.at("cross_attn");
        Ok(Self {
            modulation: modulation(loader, 6, width, &[1, 4])?,
            self_attention: Projections::load(&loader.at("self_attn"), config)?,
            norm3: config.cross_norm.then(norm3).transpose()?,
            cross_attention: CrossProjections {
                q: square(cross, config, "q")?,
                o: square(cross, config, "o")?,
                norm_q: qk_norm(cross, config, "norm_q")?,
            },
            ffn: [
                Linear::load_large(&loader.at("ffn.0"), &[ffn_width, width])?,
                Linear::load_large(&loader.at("ffn.2"), &[width, ffn_width])?,
            ],
        })
    }
}

impl Matrices for Block {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        let Self { self_attention: Projections { q, k, v, o, .. }, cross_attention: cross, ffn: [up, down], .. } = self;
        [q, k, v, o, &mut cross.q, &mut cross.o, up, down].map(Linear::matrix).into()
    }
}

impl Text {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        let rows = context.owned(context.dtype(), &[config.layers, 2, config.text_len, config.width])?;
        Ok(Self { rows, bias: context.owned(Dtype::F32, &[config.text_len])?, keys: 0 })
    }

    /// Tells it from any other that is alive.
    pub fn address(&self) -> usize {
        self.rows.data().addr()
    }

    fn of_layer(&self, layer: usize) -> [Tensor; 2] {
        [0, 1].map(|which| self.rows.at(0, layer).at(0, which).slice(0, 0..self.keys))
    }
}

impl Network {
    pub fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let Config { width, in_channels, out_channels, .. } = *config;
        let linear = |name: &str, outputs, inputs| Linear::load(&loader.at(name), &[outputs, inputs]);
        let giving_f32 = |name: &str, outputs| Linear::load_giving(&loader.at(name), &[outputs, width], Dtype::F32);
        Ok(Self {
            config: config.clone(),
            patch_embedding: Linear::load(&loader.at("patch_embedding"), &[width, in_channels, 1, PATCH, PATCH])?,
            text_embedding: [
                linear("text_embedding.0", width, config.text_width)?,
                linear("text_embedding.2", width, width)?,
            ],
            time_embedding: [
                linear("time_embedding.0", width, config.freq_width)?,
                giving_f32("time_embedding.2", width)?,
            ],
            time_projection: giving_f32("time_projection.1", 6 * width)?,
            blocks: Layers::load(loader, "loading the network", "blocks", config.layers, |loader, _| {
                Block::load(loader, config)
            })?,
            text_blocks: Layers::load(loader, "loading the prompt's layers", "blocks", config.layers, |loader, _| {
                TextBlock::load(&loader.at("cross_attn"), config)
            })?,
            head_modulation: modulation(&loader.at("head"), 2, width, &[1])?,
            head: giving_f32("head.head", PATCH * PATCH * out_channels)?,
        })
    }

    /// Norms over all channels and rotates, in place. `rows` says which tokens they are.
    fn finish_projection(
        &self,
        context: &Context,
        x: &Tensor,
        rows: impl Fn(Tensor) -> Residual,
        weight: &Option<Tensor>,
        rotation: Option<&Rotation>,
    ) -> Result<()> {
        let norm = weight.as_ref().map(|weight| Norm::rms(self.config.epsilon, weight));
        if norm.is_none() && rotation.is_none() {
            Ok(())
        } else {
            rows(x.clone()).finish_into(context, Norm { rotation, ..norm.unwrap_or_default() }, x)
        }
    }

    fn by_head(&self, x: &Tensor) -> Tensor {
        x.split(1, self.config.head_size())
    }

    /// Makes the keys and values of the encoder's `[tokens, text width]`, for every layer.
    pub fn set_text(&self, context: &Context, embeddings: &Tensor, text: &mut Text) -> Result<()> {
        let (tokens, Config { text_len, text_width, .. }) = (embeddings.shape()[0], &self.config);
        text.keys = (tokens + 1).min(*text_len);
        let padded = context.activations(&[text.keys, *text_width])?;
        context.zero(&padded)?;
        context.copy(embeddings, &padded.slice(0, 0..tokens))?;
        let bias = (0..*text_len).map(|key| if key == tokens { ((text_len - tokens) as f32).ln() } else { 0.0 });
        context.copy(&Tensor::from_f32(bias.collect(), &[*text_len]), &text.bias)?;

        let c = self.text_embedding[1].apply(context, &self.text_embedding[0].apply_with_gelu(context, &padded)?)?;
        for next in self.text_blocks.each(context, 0..self.config.layers) {
            let (layer, block) = next?;
            let [keys, values] = text.of_layer(layer);
            block.k.apply_into(context, &c, &keys)?;
            self.finish_projection(context, &keys, Residual::new, &block.norm_k, None)?;
            block.v.apply_into(context, &c, &values)?;
        }
        Ok(())
    }

    /// Writes the f32 velocity. With no place for it, the pass is for the cache alone, and ends at the last keys.
    pub fn forward(&self, context: &Context, inputs: &Inputs, velocity: Option<&Tensor>) -> Result<()> {
        let Config { width, epsilon, out_channels, .. } = self.config;
        let [frames, channels, height, columns] = inputs.latents.dims();
        let (rows, columns) = (height / PATCH, columns / PATCH);
        // Both as [frame, row, column, row in the patch, column in the patch, channel].
        let by_patch = |latents: &Tensor| latents.split(3, PATCH).split(2, PATCH).permute(&[0, 2, 4, 3, 5, 1]);

        let patches = context.stage(&by_patch(inputs.latents).permute(&[0, 1, 2, 5, 3, 4]), context.dtype())?;
        let patches = patches.reshape(&[frames * rows * columns, channels * PATCH * PATCH]);
        let run = Run::new(context, patches.shape()[0], inputs.attention.new_tokens());
        let mut x = run.of_tokens(self.patch_embedding.apply(context, &patches.slice(0, run.tokens.clone()))?);

        let silu = |x: Tensor| Residual::new(x).normalize(context, Norm::default().then_silu());
        let e = self.time_embedding[1]
            .apply(context, &silu(self.time_embedding[0].apply(context, inputs.time_features)?)?)?;
        let time = self.time_projection.apply(context, &silu(e.clone())?)?;

        for next in self.blocks.each(context, 0..self.config.layers) {
            let (layer, block) = next?;
            let modulation = context.scratch(Dtype::F32, &[frames, 6, width])?;
            combine(context, &[(1.0, &time), (1.0, &block.modulation)], &modulation)?;
            let m = [0, 1, 2, 3, 4, 5].map(|index| modulation.at(1, index));

            let h = block.self_attention.q.normalized_input(context, &mut x, Norm::layer(epsilon, &m[1], &m[0]))?;
            let weights = (layer, &block.self_attention);
            let new = self.keys_and_values(context, weights, &h, &run, inputs)?;
            if velocity.is_none() && layer + 1 == self.config.layers {
                context.check_finite(&new.keys, c"the cache")?;
                return inputs.attention.attend(context, layer, &new, None, inputs.splitting(&run));
            }
            x.add(context, self.attend_to_frames(context, weights, h, &new, &run, inputs)?, Some(&m[2]))?;

            let norm3 =
                block.norm3.as_ref().map(|[weight, bias]| Norm::layer(epsilon, weight, bias)).unwrap_or_default();
            let h = block.cross_attention.q.normalized_input(context, &mut x, norm3)?;
            let mixed = self.attend_to_text(context, layer, &block.cross_attention, h, inputs.text)?;
            block.cross_attention.o.add_into(context, mixed, &x.value(context)?)?;

            let h = block.ffn[0].normalized_input(context, &mut x, Norm::layer(epsilon, &m[4], &m[3]))?;
            let hidden = block.ffn[0].apply_with_gelu_for(context, h, &block.ffn[1])?;
            x.add(context, block.ffn[1].apply(context, hidden)?, Some(&m[5]))?;
        }

        let Some(velocity) = velocity else { return Ok(()) };
        let [shift, scale] = [0, 1].map(|index| {
            let sum = context.scratch(Dtype::F32, &[frames, width])?;
            combine(context, &[(1.0, &e), (1.0, &self.head_modulation.at(0, index))], &sum).map(|()| sum)
        });
        let y = context.scratch(Dtype::F32, &[frames * rows * columns, PATCH * PATCH * out_channels])?;
        self.head.apply_into(
            context,
            &x.normalize(context, Norm::layer(epsilon, &scale?, &shift?))?,
            &y.slice(0, run.tokens),
        )?;
        context.gather(context.layout().sequence, &y, &run.split[0].queries.runs)?;
        context.copy(&y.reshape(&[frames, rows, columns, PATCH, PATCH, out_channels]), &by_patch(velocity))?;
        context.check_finite(velocity, c"the network's output")
    }

    fn keys_and_values(
        &self,
        context: &Context,
        (layer, weights): Layer,
        h: &GemmInput,
        run: &Run,
        inputs: &Inputs,
    ) -> Result<Extent> {
        let h = h.rows(run.tokens.len() - run.keys.len()..run.tokens.len());
        let scratch = || context.activations(h.values.shape()).map(|rows| self.by_head(&rows));
        let new =
            inputs.attention.target(context, layer)?.map_or_else(|| Ok(Extent::new(scratch()?, scratch()?)), Ok)?;
        let [keys, values] = [&new.keys, &new.values].map(|place| place.reshape(h.values.shape()));
        weights.v.apply_into(context, &h, &values)?;
        weights.k.apply_into(context, &h, &keys)?;
        self.finish_projection(context, &keys, |keys| run.of_keys(keys), &weights.norm_k, Some(inputs.key_rotation))?;
        Ok(new)
    }

    fn attend_to_frames(
        &self,
        context: &Context,
        (layer, weights): Layer,
        h: GemmInput,
        new: &Extent,
        run: &Run,
        inputs: &Inputs,
    ) -> Result<Tensor> {
        let q = context.activations(h.values.shape())?;
        let make_queries = |context: &Context| {
            weights.q.apply_into(context, &h, &q)?;
            self.finish_projection(context, &q, |q| run.of_tokens(q), &weights.norm_q, Some(inputs.query_rotation))
        };
        // After that, `h` has been read for the last time, so it takes the result.
        let (heads, out, approximate) =
            (&self.by_head(&q), &self.by_head(&h.values), context.wants_fp8(abi::FP8_ATTENTION));
        let (queries, splitting) =
            (Queries { heads, out, out_scales: h.scales.as_ref(), approximate }, inputs.splitting(run));
        inputs.attention.attend(
            context,
            layer,
            new,
            Some(queries),
            Splitting { make_queries: Some(&make_queries), ..splitting },
        )?;
        weights.o.apply_into(context, &h, &q).map(|()| q)
    }

    fn attend_to_text(
        &self,
        context: &Context,
        layer: usize,
        weights: &CrossProjections,
        h: GemmInput,
        text: &Text,
    ) -> Result<GemmInput> {
        let q = weights.q.apply(context, &h)?;
        self.finish_projection(context, &q, Residual::new, &weights.norm_q, None)?;
        let [keys, values] = text.of_layer(layer).map(|rows| self.by_head(&rows));
        let bias = text.bias.strided(0, &[q.shape()[0], self.config.heads, text.keys], &[0, 0, 1]);
        let request = Attention::new(self.by_head(&q), vec![Extent::new(keys, values)], self.by_head(&h.values));
        context.attend(&Attention { bias: Some(bias), out_scales: h.scales.clone(), ..request })?;
        Ok(GemmInput { lengths: None, ..h })
    }
}
