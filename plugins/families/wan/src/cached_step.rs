//! A whole clip's denoising step, in the pieces that a step cache runs or skips.

use crate::Wan;
use crate::network::{Conditions, Network, TextKv, Time, token_count};
use crate::vace::{Control, SideStack};
use rillet_nn::Rope;
use rillet_nn::layers::{SelfAttentionInputs, TokenShard};
use rillet_nn::parallel::{branch_tokens, runs_branch};
use rillet_nn::step_cache::{StepCache, StepModel, StepShape};
use rillet_sdk::{Context, Map, Result, Tensor};
use std::cell::RefCell;
use std::ops::Range;

// The polynomials of TeaCache (arXiv:2411.19108), which its authors fitted to the timestep embeddings of Wan 2.1's releases.
const TEA_TEXT_1_3B: [f64; 5] = [2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774];
const TEA_TEXT_14B: [f64; 5] = [-5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404];
const TEA_IMAGE_480P: [f64; 5] = [-302.33167, 223.948934, -52.546397, 5.8734844, -0.201973289];
const TEA_IMAGE_720P: [f64; 5] = [-114.36346466, 65.26524496, -18.82220707, 4.91518089, -0.23412683];
const WIDTH_1_3B: usize = 1536;

/// Reads the value of the option `cache`. A model that TeaCache has no polynomial for gets that of the most similar one.
pub fn read_step_cache(model: &Wan, options: &Map) -> Result<StepCache> {
    let config = model.network_config()?;
    let polynomial = match config.takes_images() {
        true if model.size[0] <= 480 => TEA_IMAGE_480P,
        true => TEA_IMAGE_720P,
        false if config.width <= WIDTH_1_3B => TEA_TEXT_1_3B,
        false => TEA_TEXT_14B,
    };
    let mut options = options.clone();
    // Each order takes gigabytes at a clip's size.
    if options.text("kind") == Some("taylor") && options.get("order").is_none() {
        options.set("order", 1usize);
    }
    StepCache::read(&options, config.layers, 2, polynomial)
}

pub struct CachedStep<'a> {
    pub context: &'a Context,
    pub network: &'a Network,
    /// The network's input.
    pub latents: &'a Tensor,
    pub time: Time,
    pub shard: TokenShard,
    pub rope: &'a Rope,
    pub control: Option<Control<'a>>,
    /// Each guidance branch's prompt.
    pub texts: Vec<&'a TextKv>,
}

impl CachedStep<'_> {
    /// Writes a branch's velocity from `hidden`, which is what the step cache gave.
    pub fn write_velocity(&self, hidden: &Tensor, branch: usize, velocity: &Tensor) -> Result<()> {
        let tokens = branch_tokens(self.context, 0..self.texts.len(), token_count(self.latents)).swap_remove(branch);
        let x = self.shard.residual(hidden.slice(0, tokens));
        self.network.write_velocity(self.context, x, &self.time, &self.shard, velocity)
    }
}

impl<'a> StepModel for &'a CachedStep<'a> {
    /// The hidden states of each branch that this rank runs.
    type Batch = Vec<(Tensor, RefCell<Conditions<'a>>)>;

    fn shape(&self) -> StepShape {
        let (config, branches) = (&self.network.config, self.texts.len());
        StepShape {
            layers: config.layers,
            width: config.width,
            branches,
            tokens: token_count(self.latents),
            extra_tokens: 0,
        }
    }

    fn embed(&self, branches: &[usize]) -> Result<(Tensor, Self::Batch)> {
        let CachedStep { context, network, latents, time, shard, rope, control, texts } = *self;
        let ranges = branch_tokens(context, branches.iter().copied(), token_count(latents));
        let hidden = context.activations(&[ranges.iter().map(Range::len).sum(), network.config.width])?;
        let embedded = network.embed_latents(context, latents, shard)?;
        let is_paced = network.config.paces(token_count(latents));
        let start = |(branch, tokens): (&usize, Range<usize>)| {
            let x = hidden.slice(0, tokens);
            context.copy(&embedded, &x)?;
            let start_side = |control| SideStack::start(context, control, &mut shard.residual(x.clone()), shard, rope);
            let (side, attention) = (control.map(start_side).transpose()?, SelfAttentionInputs::new(shard, Some(rope)));
            Ok((x, RefCell::new(Conditions { time, text: texts[*branch], attention, side, is_paced })))
        };
        let own = branches.iter().zip(ranges).filter(|(branch, _)| runs_branch(context, **branch));
        let batch = own.map(start).collect::<Result<_>>()?;
        Ok((hidden, batch))
    }

    fn run_layers(&self, batch: &Self::Batch, layers: Range<usize>) -> Result<()> {
        for (hidden, conditions) in batch {
            let mut x = self.shard.residual(hidden.clone());
            self.network.run_blocks(self.context, &mut x, &mut conditions.borrow_mut(), layers.clone())?;
            x.value(self.context)?;
        }
        Ok(())
    }

    /// The timestep modulates Wan's last norm, so that runs with the head, in every step.
    fn final_norm(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(hidden.clone())
    }

    /// The last frame's, since a given first frame stays at timestep 0.
    fn watched_embedding(&self) -> Option<Tensor> {
        Some(self.time.embedding.at(0, self.time.embedding.shape()[0] - 1))
    }
}
