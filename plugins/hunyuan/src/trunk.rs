//! The decoder: attention and a mixture of experts in each layer, for text and pictures alike.

use crate::config::Config;
use crate::sequence::Position;
use rillet_nn::language::{Keys, Pass};
use rillet_nn::{Experts, Joined, Linear, Loader, Mixture, Norm, Routed, SplitHeads, Sum, angle_table};
use rillet_sdk::{Context, Dtype, Matmul, Result, Tensor, WeightRequest};
use std::sync::Arc;

const GATED: &str = "gate_and_up_proj";
const DOWN: &str = "down_proj";

pub struct Trunk {
    config: Arc<Config>,
    pub embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    pub head: Linear,
}

struct Layer {
    input_norm: Tensor,
    qkv: Linear,
    head_norms: [Tensor; 2],
    out: Linear,
    mlp_norm: Tensor,
    router: Tensor,
    shared: [Linear; 2],
    experts: Experts,
}

/// Host f32 `[positions, head size]`. Pairs turn by y and by x in turn.
pub fn angles(config: &Config, positions: &[Position]) -> Tensor {
    let frequencies: Vec<f64> =
        (0..config.head_size / 2).map(|pair| config.theta.powf(-2.0 * pair as f64 / config.head_size as f64)).collect();
    angle_table(positions.len(), config.head_size, |row, pair| positions[row][pair % 2] as f64 * frequencies[pair])
}

fn large(loader: &Loader, module: &str, [outputs, inputs]: [usize; 2], rest: Joined) -> Result<Linear> {
    Linear::load_joined(
        loader,
        Joined { parts: &[(module, outputs)], inputs: &[inputs], large: true, spares_few_rows: true, ..rest },
    )
}

impl Layer {
    fn load(loader: &Loader, config: &Config, (mixture, shared): (Mixture, usize)) -> Result<Self> {
        let (Config { width, heads, key_heads, head_size, .. }, hidden) = (config, shared * mixture.hidden);
        let (attention, mlp, shared) = (loader.at("self_attn"), loader.at("mlp"), loader.at("mlp.shared_mlp"));
        // Near ties decide between experts, so a router is never rounded.
        let dtype = mlp.stored_dtype("gate.wg.weight")?.filter(|stored| *stored != Dtype::Bf16).map(|_| Dtype::F32);
        Ok(Self {
            input_norm: loader.floats("input_layernorm.weight", &[*width])?,
            qkv: large(&attention, "qkv_proj", [(heads + 2 * key_heads) * head_size, *width], Joined::default())?,
            head_norms: [
                attention.floats("query_layernorm.weight", &[*head_size])?,
                attention.floats("key_layernorm.weight", &[*head_size])?,
            ],
            out: large(&attention, "o_proj", [*width, heads * head_size], Joined::default())?,
            mlp_norm: loader.floats("post_attention_layernorm.weight", &[*width])?,
            router: mlp.read(WeightRequest {
                name: "gate.wg.weight",
                shape: &[mixture.experts, *width],
                dtype,
                ..Default::default()
            })?,
            shared: [
                large(&shared, GATED, [2 * hidden, *width], Joined { gated: true, ..Joined::default() })?,
                large(&shared, DOWN, [*width, hidden], Joined::default())?,
            ],
            experts: Experts::load(
                &mlp.at("experts"),
                mixture,
                [&format!("{GATED}.weight"), &format!("{DOWN}.weight")],
            )?,
        })
    }

    fn route(&self, context: &Context, h: &Tensor) -> Result<Tensor> {
        let logits = context.scratch(Dtype::F32, &[h.shape()[0], self.router.shape()[0]])?;
        let h = if self.router.dtype().size() > h.dtype().size() { context.stage(h, Dtype::F32)? } else { h.clone() };
        context.matmul(Matmul { constant_b: true, ..Matmul::new(&h, &self.router, &logits) }).map(|()| logits)
    }

    fn add_mixture(&self, context: &Context, epsilon: f32, x: &Tensor) -> Result<()> {
        let rows = Sum::new(x.clone()).normalize(context, Norm::rms(epsilon, &self.mlp_norm))?;
        let (logits, input) = (self.route(context, &rows)?, self.shared[0].rounded(context, &rows)?);
        self.shared[1].add_into(context, &self.shared[0].apply(context, &input)?, x)?;
        self.experts.add_into(context, Routed { rows, rounded: input.scales.is_some().then_some(input), logits }, x)
    }
}

impl Trunk {
    pub fn load(loader: &Loader, config: &Arc<Config>) -> Result<Self> {
        let (shape, count) = ([config.vocabulary, config.width], config.layers.len());
        let layer = |(index, sizes): (usize, &(Mixture, usize))| {
            loader.progress("loading the network", index, count)?;
            Layer::load(&loader.at("model.layers").at(index), config, *sizes)
        };
        Ok(Self {
            config: config.clone(),
            embedding: loader.matrix("model.wte.weight", &shape)?,
            layers: config.layers.iter().enumerate().map(layer).collect::<Result<_>>()?,
            norm: loader.floats("model.ln_f.weight", &[config.width])?,
            head: large(loader, "lm_head", shape, Joined { output: Some(Dtype::F32), ..Joined::default() })?,
        })
    }

    /// For text only.
    pub fn final_norm(&self) -> Norm<'_> {
        Norm::rms(self.config.epsilon, &self.norm)
    }

    /// Runs every layer on `x`, in place. Unless the `result` is wanted, a pass that stores ends at the last keys.
    pub fn run(&self, context: &Context, pass: &Pass, x: &Tensor, result: bool) -> Result<()> {
        let (Config { heads, head_size, epsilon, .. }, rows) = (&*self.config, x.shape()[0]);
        for (index, layer) in self.layers.iter().enumerate() {
            context.check_cancelled()?;
            let (queries, targets) = (context.activations(&[rows, *heads, *head_size])?, pass.targets(context, index)?);
            let h = layer.qkv.normalized_input(
                context,
                &mut Sum::new(x.clone()),
                Norm::rms(*epsilon, &layer.input_norm),
            )?;
            let split = SplitHeads {
                joined: &layer.qkv.apply(context, h)?,
                places: &pass.places,
                angles: &pass.angles,
                norms: layer.head_norms.each_ref(),
                epsilon: *epsilon,
                grouped: true,
                turn_first: true,
                queries: &queries,
                targets: &targets,
            };
            split.run(context)?;
            if pass.keys == Keys::Stored && !result && index + 1 == self.layers.len() {
                return pass.attend(context, index, &targets, None);
            }
            let mixed = context.activations(queries.shape())?;
            pass.attend(context, index, &targets, Some([&queries, &mixed]))?;
            layer.out.add_into(context, &mixed.reshape(&[rows, heads * head_size]), x)?;
            layer.add_mixture(context, *epsilon, x)?;
        }
        Ok(())
    }
}
