//! The transformer: attention and a mixture of experts in each layer, for text and pictures alike.

use crate::config::Config;
use crate::sequence::Position;
use rillet_nn::llm::{Embedding, Keys, Pass};
use rillet_nn::parallel::{all_reduce, own_channels, own_heads, scaled};
use rillet_nn::{
    Experts, GATED_RUN, Joined, Layers, Linear, Loader, Matrices, Mixture, Norm, QkNormRope, Residual, Routed, Share,
    Streamable, angle_table,
};
use rillet_sdk::{Context, Dtype, Heads, Matmul, Result, Tensor, WeightRequest};
use std::sync::Arc;

const GATED: &str = "gate_and_up_proj";
const DOWN: &str = "down_proj";

pub struct Trunk {
    config: Arc<Config>,
    pub embedding: Embedding,
    layers: Layers<Layer>,
    norm: Tensor,
    pub head: Streamable<Linear>,
}

#[derive(Clone)]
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

/// Each key head and its value follow the queries that read them. A rank with only some of those queries reads two runs.
fn load_qkv(loader: &Loader, &Config { width, heads, key_heads, head_size, .. }: &Config) -> Result<Linear> {
    let (Heads { queries, keys }, readers) = (own_heads(loader.context, [heads, key_heads]), heads / key_heads);
    let (groups, first) = (scaled(&keys, readers + 2), queries.start + 2 * keys.start);
    let runs = if queries.len() < readers {
        vec![first..first + queries.len(), groups.end - 2..groups.end]
    } else {
        Vec::from([groups])
    };
    let runs: Vec<_> = runs.iter().map(|run| scaled(run, head_size)).collect();
    let (parts, share) = (&vec![("qkv_proj", (heads + 2 * key_heads) * head_size); runs.len()], Share::Outputs(&runs));
    Linear::load_joined(
        loader,
        Joined { parts, inputs: &[width], large: true, spares_few_rows: true, share, ..Joined::default() },
    )
}

impl Matrices for Layer {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        let linears = [&mut self.qkv, &mut self.out].into_iter().chain(&mut self.shared);
        linears.map(Linear::matrix).chain(self.experts.matrices()).collect()
    }
}

impl Layer {
    fn load(loader: &Loader, config: &Config, (mixture, shared): (Mixture, usize)) -> Result<Self> {
        let (Config { width, heads, key_heads, head_size, .. }, hidden) = (config, shared * mixture.hidden);
        let (attention, mlp, shared) = (loader.at("self_attn"), loader.at("mlp"), loader.at("mlp.shared_mlp"));
        // Near ties decide between experts, so a router is never rounded.
        let dtype = mlp.stored_dtype("gate.wg.weight")?.filter(|stored| *stored != Dtype::Bf16).map(|_| Dtype::F32);
        let mixed = scaled(&own_heads(loader.context, [*heads, *key_heads]).queries, *head_size);
        let (channels, sharing) =
            ([own_channels(loader.context, hidden, 2 * GATED_RUN)], |share| Joined { share, ..Joined::default() });
        Ok(Self {
            input_norm: loader.floats("input_layernorm.weight", &[*width])?,
            qkv: load_qkv(&attention, config)?,
            head_norms: [
                attention.floats("query_layernorm.weight", &[*head_size])?,
                attention.floats("key_layernorm.weight", &[*head_size])?,
            ],
            out: large(&attention, "o_proj", [*width, heads * head_size], sharing(Share::Inputs(&mixed)))?,
            mlp_norm: loader.floats("post_attention_layernorm.weight", &[*width])?,
            router: mlp.read(WeightRequest {
                name: "gate.wg.weight",
                shape: &[mixture.experts, *width],
                dtype,
                ..Default::default()
            })?,
            shared: [
                large(
                    &shared,
                    GATED,
                    [2 * hidden, *width],
                    Joined { gated: true, ..sharing(Share::Outputs(&channels)) },
                )?,
                large(&shared, DOWN, [*width, hidden], sharing(Share::Inputs(&channels[0])))?,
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

    fn add_mixture(&self, context: &Context, pass: &Pass, epsilon: f32, x: &Tensor) -> Result<()> {
        let rows = Residual::new(x.clone()).normalize(context, Norm::rms(epsilon, &self.mlp_norm))?;
        let (logits, input) = (self.route(context, &rows)?, self.shared[0].rounded(context, &rows)?);
        all_reduce(context, x, |sum| {
            self.shared[1].add_into(context, &self.shared[0].apply(context, &input)?, sum)?;
            let routed = Routed { rows, rounded: input.scales.is_some().then_some(input), logits };
            self.experts.add_across(context, routed, pass.dealt.as_ref().map(|dealt| &dealt.holdings[..]), sum)
        })
    }
}

impl Trunk {
    pub fn load(loader: &Loader, config: &Arc<Config>) -> Result<Self> {
        let (shape, count) = ([config.vocabulary, config.width], config.layers.len());
        let layer = |loader: &Loader, index: usize| Layer::load(loader, config, config.layers[index]);
        Ok(Self {
            config: config.clone(),
            embedding: Embedding::load(loader, "model.wte.weight", shape)?,
            layers: Layers::load(loader, "loading the network", "model.layers", count, layer)?,
            norm: loader.floats("model.ln_f.weight", &[config.width])?,
            head: Streamable::load(loader, |loader| {
                large(loader, "lm_head", shape, Joined { output: Some(Dtype::F32), ..Joined::default() })
            })?,
        })
    }

    /// For text only.
    pub fn final_norm(&self) -> Norm<'_> {
        Norm::rms(self.config.epsilon, &self.norm)
    }

    /// Runs every layer on `x`, in place. Unless the `result` is wanted, a pass that stores ends at the last keys.
    pub fn run(&self, context: &Context, pass: &Pass, x: &Tensor, result: bool) -> Result<()> {
        let (Config { heads, key_heads, head_size, epsilon, layers, .. }, rows) = (&*self.config, x.shape()[0]);
        let heads = own_heads(context, [*heads, *key_heads]).queries.len();
        for next in self.layers.each(context, 0..layers.len()) {
            let (index, layer) = next?;
            // A rank with no branch to run may still have experts.
            if pass.blocks.is_empty() {
                layer.add_mixture(context, pass, *epsilon, x)?;
                continue;
            }
            let (queries, targets) = (context.activations(&[rows, heads, *head_size])?, pass.targets(context, index)?);
            let h = layer.qkv.normalized_input(
                context,
                &mut Residual::new(x.clone()),
                Norm::rms(*epsilon, &layer.input_norm),
            )?;
            let split = QkNormRope {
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
            if pass.keys == Keys::Stored && !result && index + 1 == layers.len() {
                return pass.attend(context, index, &targets, None);
            }
            let mixed = context.activations(queries.shape())?;
            pass.attend(context, index, &targets, Some([&queries, &mixed]))?;
            all_reduce(context, x, |sum| layer.out.add_into(context, &mixed.reshape(&[rows, heads * head_size]), sum))?;
            layer.add_mixture(context, pass, *epsilon, x)?;
        }
        Ok(())
    }
}
