//! The language model. Each row goes through the weights of its own expert, and all share one attention.

use crate::config::Config;
use crate::pass::Share;
use rillet_nn::language::{Keys, Pass};
use rillet_nn::{Joined, Linear, Loader, Norm, Operand, SplitHeads, Sum, gather};
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;

pub struct Expert {
    layers: Vec<Layer>,
    norm: Tensor,
    epsilon: f32,
}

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
    pub embedding: Tensor,
    pub expert: Expert,
    pub head: Linear,
}

impl Layer {
    fn load(loader: &Loader, config: &Config, suffix: &str) -> Result<Self> {
        let Config { width, mlp_width, .. } = *config;
        let (attention, mlp, key_width) =
            (loader.at("self_attn"), loader.at(format!("mlp{suffix}")), config.key_heads * config.head_size());
        let norm = |loader: &Loader, name: &str, size| loader.floats(&format!("{name}{suffix}.weight"), &[size]);
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| format!("{name}_proj{suffix}"));
        let large = || Joined { large: true, spares_few_rows: suffix.is_empty(), ..Joined::default() };
        Ok(Self {
            input_norm: norm(loader, "input_layernorm", width)?,
            qkv: Linear::load_joined(
                &attention,
                Joined {
                    parts: &[(&q, width), (&k, key_width), (&v, key_width)],
                    inputs: &[width],
                    biased: true,
                    ..large()
                },
            )?,
            head_norms: [
                norm(&attention, "q_norm", config.head_size())?,
                norm(&attention, "k_norm", config.head_size())?,
            ],
            out: Linear::load_joined(&attention, Joined { parts: &[(&o, width)], inputs: &[width], ..large() })?,
            mlp_norm: norm(loader, "post_attention_layernorm", width)?,
            gate_and_up: Linear::load_joined(
                &mlp,
                Joined {
                    parts: &[("gate_proj", mlp_width), ("up_proj", mlp_width)],
                    inputs: &[width],
                    gated: true,
                    ..large()
                },
            )?,
            down: Linear::load_joined(
                &mlp,
                Joined { parts: &[("down_proj", width)], inputs: &[mlp_width], ..large() },
            )?,
        })
    }
}

impl Expert {
    /// `suffix` is in the name of each of its modules.
    pub fn load(loader: &Loader, config: &Config, suffix: &str, stage: &str) -> Result<Self> {
        let model = loader.at("language_model.model");
        Ok(Self {
            layers: model.layers(stage, "layers", config.layers, |loader| Layer::load(loader, config, suffix))?,
            norm: model.floats(&format!("norm{suffix}.weight"), &[config.width])?,
            epsilon: config.epsilon,
        })
    }

    pub fn norm(&self) -> Norm<'_> {
        Norm::rms(self.epsilon, &self.norm)
    }

    pub fn final_norm(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        Sum::new(x.clone()).normalize(context, self.norm())
    }

    fn input_of(&self, context: &Context, linear: &Linear, x: &Tensor, weight: &Tensor) -> Result<Operand> {
        linear.normalized_input(context, &mut Sum::new(x.clone()), Norm::rms(self.epsilon, weight))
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
            embedding: loader.matrix("language_model.model.embed_tokens.weight", &[vocabulary, width])?,
            expert: Expert::load(loader, config, "", "loading the network")?,
            head: Linear::load_joined(loader, head)?,
        })
    }
}

/// Runs these layers on `x`, in place. A pass that is only for the cache ends at the last keys.
pub fn run(
    context: &Context,
    config: &Config,
    pass: &Pass,
    shares: &[Share],
    x: &Tensor,
    layers: Range<usize>,
) -> Result<()> {
    let shape = [x.shape()[0], config.heads, config.head_size()];
    for index in layers {
        context.check_cancelled()?;
        let (queries, targets) = (context.activations(&shape)?, pass.targets(context, index)?);
        for (expert, rows) in shares {
            let layer = &expert.layers[index];
            let h = expert.input_of(context, &layer.qkv, &x.slice(0, rows.clone()), &layer.input_norm)?;
            let split = SplitHeads {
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
        if shares.len() > 1 {
            // Attention has its rows block by block, and `x` expert by expert.
            gather(context, &mixed.reshape(x.shape()), &pass.places.at(1, 0), &queries.reshape(x.shape()))?;
            mixed = queries;
        }
        for (expert, rows) in shares {
            let (layer, own) = (&expert.layers[index], x.slice(0, rows.clone()));
            layer.out.add_into(context, &mixed.reshape(x.shape()).slice(0, rows.clone()), &own)?;
            let hidden = layer
                .gate_and_up
                .apply(context, expert.input_of(context, &layer.gate_and_up, &own, &layer.mlp_norm)?)?;
            layer.down.add_into(context, &hidden, &own)?;
        }
    }
    Ok(())
}
