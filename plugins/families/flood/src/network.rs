//! The transformer: its weights, and one step of some streams.

use crate::block::{Block, text_gains};
use crate::config::{Config, HEAD_SIZE, ROOT};
use crate::pass::{Modulation, StepBatch};
use crate::residual::{BlockTokens, Residual, StepBuffers};
use crate::text::TextKv;
use crate::window::{ACTIVE, MAX_WINDOW, Root};
use rillet_nn::{FusedLinear, Linear, Loader, Norm, combine, rope_table, timestep_features};
use rillet_sdk::{Context, Dtype, Lru, Result, Tensor, ensure};
use std::sync::{Arc, Mutex};

pub const EPSILON: f32 = 1e-6;
/// A frame's noise level is indexed by its age in steps, until it is clean.
pub const LEVELS: usize = ACTIVE + 1;

pub struct Network {
    pub config: Config,
    /// The type of the GEMMs' operands.
    pub dtype: Dtype,
    patch_embedding: Linear,
    pub text_embedding: [Linear; 2],
    pub blocks: Vec<Block>,
    /// `[blocks, width]`: the weights of cross-attention's two norms, multiplied.
    pub text_gains: Tensor,
    /// The RoPE table, with a row for each position in a window.
    pub angles: Tensor,
    /// `[levels, 2, width]`
    head_modulation: Tensor,
    /// In f32.
    pub head_weight: Tensor,
    pub head_bias: Tensor,
    /// The mean and the deviation of each value of a frame.
    statistics: [Vec<f32>; 2],
    /// Cross-attention's keys and values for recent prompts, by the digest of their embeddings.
    pub texts: Mutex<Lru<u128, Arc<TextKv>>>,
}

/// Loads modules that share an input as one GEMM, with weights and outputs of these types.
pub fn linear(
    loader: &Loader,
    modules: &[&str],
    outputs: usize,
    inputs: &[usize],
    [dtype, output]: [Dtype; 2],
) -> Result<Linear> {
    let parts: Vec<_> = modules.iter().map(|module| (*module, outputs)).collect();
    Linear::load_fused(
        loader,
        FusedLinear {
            parts: &parts,
            inputs,
            biased: true,
            dtype: Some(dtype),
            output: Some(output),
            ..Default::default()
        },
    )
}

/// The timestep embedding of each noise level, which AdaLN adds to each module's own modulation.
pub struct Time {
    /// `[levels, width]`
    embedded: Tensor,
    /// `[levels, 6 · width]`
    pub projected: Tensor,
}

impl Time {
    /// None in a dry run.
    fn load(loader: &Loader, &Config { width, frequencies, time_scale, .. }: &Config) -> Result<Option<Self>> {
        let layer = |name, outputs, inputs| linear(loader, &[name], outputs, &[inputs], [Dtype::F32; 2]);
        let (first, second) =
            (layer("time_embedding.0", width, frequencies)?, layer("time_embedding.2", width, width)?);
        let (projection, context) = (layer("time_projection.1", 6 * width, width)?, loader.context);
        if loader.is_dry_run() {
            return Ok(None);
        }
        let times: Vec<f64> = (0..LEVELS).map(|level| level as f64 / ACTIVE as f64 * time_scale).collect();
        let features = timestep_features(&times, frequencies);
        let hidden = first.apply(context, &context.stage(&features, Dtype::F32)?)?;
        let silu = |x: &Tensor| Norm::default().then_silu().apply(context, x, &hidden).map(|()| &hidden);
        let embedded = second.apply(context, silu(&hidden)?)?;
        Ok(Some(Self { projected: projection.apply(context, silu(&embedded)?)?, embedded }))
    }
}

/// `[levels, parts, width]`: a module's modulation plus `by_level`. Every third part, from the second on, is a scale,
/// and gets 1 more.
pub fn modulation(loader: &Loader, [parts, width]: [usize; 2], by_level: Option<Tensor>) -> Result<Tensor> {
    let (context, own) = (loader.context, loader.floats("modulation", &[1, parts, width])?);
    let Some(by_level) = by_level else { return Ok(own) };
    let ones =
        Tensor::from_f32((0..parts * width).map(|index| f32::from(index / width % 3 == 1)).collect(), &[parts, width]);
    let table = context.keep(&by_level.broadcast(&[LEVELS, parts, width]), Dtype::F32)?;
    combine(context, &[(1.0, &table), (1.0, &own), (1.0, &context.stage(&ones, Dtype::F32)?)], &table).map(|()| table)
}

/// A statistic of the root row, and then of the pose.
fn statistic(loader: &Loader, name: &str, pose: usize) -> Result<Vec<f32>> {
    let read = |name: &str, count| {
        let values =
            loader.prepare(loader.floats(name, &[count])?, |values| loader.context.to_host(&values, Dtype::F32));
        values.map(|values| values.to_vec::<f32>())
    };
    Ok([read(&format!("position_{name}"), ROOT)?, read(name, pose)?].concat())
}

impl Network {
    /// `text_cache_tokens` is how many prompt tokens' keys and values the network keeps.
    pub fn load(loader: &Loader, config: &Config, dtype: Dtype, text_cache_tokens: usize) -> Result<Self> {
        let (context, &Config { pose, width, text_width, layers, .. }) = (loader.context, config);
        let statistics = [statistic(loader, "mean", pose)?, statistic(loader, "std", pose)?];
        let path = &loader.checkpoint.file.path;
        ensure!(
            statistics[1].iter().take(ROOT).all(|deviation| deviation.is_normal()),
            BadFile,
            "{path}: `position_std` has a value that is 0 or not finite"
        );
        let time = Time::load(loader, config)?;
        let blocks = loader.layers("loading the network", "blocks", layers, |loader| {
            Block::load(loader, config, dtype, time.as_ref())
        })?;
        let angles = rope_table(MAX_WINDOW, HEAD_SIZE, |place, pair| {
            place as f64 * 10000f64.powf(-2.0 * pair as f64 / HEAD_SIZE as f64)
        });
        let text_layer = |name, inputs| linear(loader, &[name], width, &[inputs], [dtype; 2]);
        Ok(Self {
            config: config.clone(),
            dtype,
            patch_embedding: linear(loader, &["patch_embedding"], width, &[ROOT + pose, 1, 1, 1], [dtype, Dtype::F32])?
                .padded(loader, config.input_width())?,
            text_embedding: [text_layer("text_embedding.0", text_width)?, text_layer("text_embedding.2", width)?],
            text_gains: loader.prepare(angles.clone(), |_| text_gains(context, &blocks, width))?,
            blocks,
            angles: loader.prepare(angles, |angles| context.keep(&angles, Dtype::F32))?,
            head_modulation: modulation(
                &loader.at("head"),
                [2, width],
                time.map(|time| time.embedded.split(1, width)),
            )?,
            head_weight: loader.floats("head.head.weight", &[pose, width])?,
            head_bias: loader.floats("head.head.bias", &[pose])?,
            statistics,
            texts: Lru::new(text_cache_tokens).into(),
        })
    }

    pub fn normalized(&self, root: Root) -> Root {
        let [mean, deviation] = &self.statistics;
        std::array::from_fn(|index| (root[index] - mean[index]) / deviation[index])
    }

    /// A finished frame.
    pub fn frame(&self, root: Root, latent: &[f32]) -> Vec<f32> {
        let [mean, deviation] = self.statistics.each_ref().map(|values| &values[ROOT..]);
        root.into_iter()
            .chain(latent.iter().zip(deviation).zip(mean).map(|((z, deviation), mean)| z * deviation + mean))
            .collect()
    }

    /// One denoising step of each stream: the forward pass, guidance, and an Euler update of the active frames'
    /// latents.
    pub fn step(&self, context: &Context, pass: &StepBatch) -> Result<()> {
        let (shape, step) = (pass.shape, StepBuffers::begin(context, self, pass)?);
        let embedded = step.residual(shape.rows)?;
        self.patch_embedding.apply_into(context, &step.inputs, &embedded)?;
        let mut x = Residual::new(&step, embedded);
        for (index, block) in self.blocks.iter().enumerate() {
            block.forward(&step, &BlockTokens::new(shape, index, self.blocks.len()), &mut x)?;
        }
        let adaln = Modulation { shift: self.head_modulation.at(1, 0), scale: self.head_modulation.at(1, 1) };
        step.ops.euler_step(&x.finish(shape.active_rows(shape.passes), adaln)?)
    }
}
