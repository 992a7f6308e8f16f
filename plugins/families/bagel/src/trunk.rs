//! The language model. Each row goes through the weights of its own expert, and all share one attention.

use crate::config::Config;
use crate::pass::Run;
use rillet_nn::llm::{Embedding, Keys, Pass};
use rillet_nn::parallel::{all_reduce, own_channels, own_heads, scaled};
use rillet_nn::{
    GemmInput, Joined, Layers, Linear, Loader, Matrices, Norm, QkNormRope, Residual, Share, Streamable, gather,
};
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;

pub struct Expert {
    layers: Layers<Layer>,
    norm: Tensor,
    epsilon: f32,
}

#[derive(Clone)]
struct Layer {
    input_norm: Tensor,
    qkv: Linear,
    head_norms: [Tensor; 2],
    out: Linear,
    mlp_norm: Tensor,
    gate_and_up: Linear,
    down: Linear,
}

/// All that text needs.
pub struct Understanding {
    pub embedding: Embedding,
    pub expert: Expert,
    pub head: Streamable<Linear>,
}

impl Layer {
    fn load(loader: &Loader, config: &Config, suffix: &str) -> Result<Self> {
        let Config { width, mlp_width, .. } = *config;
        let (attention, mlp, key_width) =
            (loader.at("self_attn"), loader.at(format!("mlp{suffix}")), config.key_heads * config.head_size());
        let norm = |loader: &Loader, name: &str, size| loader.floats(&format!("{name}{suffix}.weight"), &[size]);
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| format!("{name}_proj{suffix}"));
        let large = || Joined { large: true, spares_few_rows: suffix.is_empty(), ..Joined::default() };
        let (heads, channels) = (
            own_heads(loader.context, [config.heads, config.key_heads]),
            own_channels(loader.context, mlp_width, config.mlp_unit()),
        );
        let [queries, keys] = [&heads.queries, &heads.keys].map(|heads| scaled(heads, config.head_size()));
        Ok(Self {
            input_norm: norm(loader, "input_layernorm", width)?,
            qkv: Linear::load_joined(
                &attention,
                Joined {
                    parts: &[(&q, width), (&k, key_width), (&v, key_width)],
                    inputs: &[width],
                    biased: true,
                    share: Share::Outputs(&[queries.clone(), keys.clone(), keys]),
                    ..large()
                },
            )?,
            head_norms: [
                norm(&attention, "q_norm", config.head_size())?,
                norm(&attention, "k_norm", config.head_size())?,
            ],
            out: Linear::load_joined(
                &attention,
                Joined { parts: &[(&o, width)], inputs: &[width], share: Share::Inputs(&queries), ..large() },
            )?,
            mlp_norm: norm(loader, "post_attention_layernorm", width)?,
            gate_and_up: Linear::load_joined(
                &mlp,
                Joined {
                    parts: &[("gate_proj", mlp_width), ("up_proj", mlp_width)],
                    inputs: &[width],
                    gated: true,
                    share: Share::Outputs(&[channels.clone(), channels.clone()]),
                    ..large()
                },
            )?,
            down: Linear::load_joined(
                &mlp,
                Joined {
                    parts: &[("down_proj", width)],
                    inputs: &[mlp_width],
                    share: Share::Inputs(&channels),
                    ..large()
                },
            )?,
        })
    }
}

impl Matrices for Layer {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        [&mut self.qkv, &mut self.out, &mut self.gate_and_up, &mut self.down].map(Linear::matrix).into()
    }
}

impl Expert {
    /// `suffix` is in the name of each of its modules.
    pub fn load(loader: &Loader, config: &Config, suffix: &str, stage: &str) -> Result<Self> {
        let model = loader.at("language_model.model");
        Ok(Self {
            layers: Layers::load(&model, stage, "layers", config.layers, |loader, _| {
                Layer::load(loader, config, suffix)
            })?,
            norm: model.floats(&format!("norm{suffix}.weight"), &[config.width])?,
            epsilon: config.epsilon,
        })
    }

    pub fn norm(&self) -> Norm<'_> {
        Norm::rms(self.epsilon, &self.norm)
    }

    pub fn final_norm(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        Residual::new(x.clone()).normalize(context, self.norm())
    }

    fn input_of(&self, context: &Context, linear: &Linear, x: &Tensor, weight: &Tensor) -> Result<GemmInput> {
        linear.normalized_input(context, &mut Residual::new(x.clone()), Norm::rms(self.epsilon, weight))
    }
}

impl Understanding {
    pub fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let Config { vocabulary, width, .. } = *config;
        let head = Joined {
            parts: &[("language_model.lm_head", vocabulary)],
            inputs: &[width],
            large: true,
            spares_few_rows: true,
            output: Some(Dtype::F32),
            ..Joined::default()
        };
        Ok(Self {
            embedding: Embedding::load(loader, "language_model.model.embed_tokens.weight", [vocabulary, width])?,
            expert: Expert::load(loader, config, "", "loading the network")?,
            head: Streamable::load(loader, |loader| Linear::load_joined(loader, head))?,
        })
    }
}

/// Runs these layers on `x`, in place. A pass that is only for the cache ends at the last keys.
pub fn run(
    context: &Context,
    config: &Config,
    pass: &Pass,
    runs: &[Run],
    x: &Tensor,
    layers: Range<usize>,
) -> Result<()> {
    let heads = own_heads(context, [config.heads, config.key_heads]).queries.len();
    let (shape, flat) = ([x.shape()[0], heads, config.head_size()], [x.shape()[0], heads * config.head_size()]);
    let by_expert: Vec<&[Run]> = runs.chunk_by(|one, next| std::ptr::eq(one.0, next.0)).collect();
    let mut cursors: Vec<_> = by_expert.iter().map(|runs| runs[0].0.layers.each(context, layers.clone())).collect();
    for index in layers.filter(|_| !pass.blocks.is_empty()) {
        let in_hand: Vec<_> = cursors.iter_mut().flat_map(Iterator::next).collect::<Result<_>>()?;
        let shares = || {
            in_hand
                .iter()
                .zip(&by_expert)
                .flat_map(|((_, layer), runs)| runs.iter().map(move |(expert, rows)| (expert, layer, rows)))
        };
        let (queries, targets) = (context.activations(&shape)?, pass.targets(context, index)?);
        for (expert, layer, rows) in shares() {
            let h = expert.input_of(context, &layer.qkv, &x.slice(0, rows.clone()), &layer.input_norm)?;
            let split = QkNormRope {
                joined: &layer.qkv.apply(context, h)?,
                places: &pass.places.slice(0, rows.clone()),
                angles: &pass.angles,
                norms: layer.head_norms.each_ref(),
                epsilon: config.epsilon,
                grouped: false,
                turn_first: false,
                queries: &queries,
                targets: &targets,
            };
            split.run(context)?;
        }
        if pass.keys == Keys::Stored && index + 1 == config.layers {
            return pass.attend(context, index, &targets, None);
        }
        let mut mixed = context.activations(&shape)?;
        pass.attend(context, index, &targets, Some([&queries, &mixed]))?;
        if runs.len() > 1 {
            // Attention has its rows block by block, and `x` expert by expert.
            gather(context, &mixed.reshape(&flat), &pass.places.at(1, 0), &queries.reshape(&flat))?;
            mixed = queries;
        }
        all_reduce(context, x, |sum| {
            shares().try_for_each(|(_, layer, rows)| {
                layer.out.add_into(context, &mixed.reshape(&flat).slice(0, rows.clone()), &sum.slice(0, rows.clone()))
            })
        })?;
        all_reduce(context, x, |sum| {
            shares().try_for_each(|(expert, layer, rows)| {
                let h = expert.input_of(context, &layer.gate_and_up, &x.slice(0, rows.clone()), &layer.mlp_norm)?;
                layer.down.add_into(context, &layer.gate_and_up.apply(context, h)?, &sum.slice(0, rows.clone()))
            })
        })?;
    }
    Ok(())
}
